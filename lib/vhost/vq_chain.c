/* From a guest's descriptor chain to a checked list of our own addresses. */
#include "vq.h"

#define MAX_REQUEST_BYTES (2 * GiB)

/* An indirect table may sit at any address. */
struct descriptor {
	uint64_t address;
	uint32_t bytes;
	uint16_t flags;
	uint16_t next;
} __attribute__((packed));

struct walk {
	struct vq *vq;
	struct vq_request *request;
	struct iovec *end;
	struct iovec *limit;
};

static inline struct descriptor copy_descriptor(const struct descriptor *in_guest)
{
	struct descriptor copy = *in_guest;

	atomic_signal_fence(memory_order_seq_cst); /* or the compiler may read the original again */
	return copy;
}

static inline bool broken(struct vq *vq, const char *why)
{
	vq_break(vq, why);
	return false;
}

static COLD bool borrow_long_list(struct vq *vq, struct vq_request *request, size_t count)
{
	struct iovec *list;
	unsigned index;

	if (request->has_long_list)
		return broken(vq, "a request has too many segments");
	if (!vq->free_long_lists)
		return false;
	index = __builtin_ctz(vq->free_long_lists);
	vq->free_long_lists &= ~BIT(index);
	list = vq->long_lists + (size_t)index * VQ_LONG_LIST_SEGMENTS;
	memcpy(list, request->segments, count * sizeof(*list));
	request->segments = list;
	request->has_long_list = true;
	return true;
}

void vq_return_long_list(struct vq_request *request)
{
	struct vq *vq = request->vq;

	vq->free_long_lists |= BIT((request->segments - vq->long_lists) / VQ_LONG_LIST_SEGMENTS);
	request->segments = vq_inline_segments(request);
	request->has_long_list = false;
}

/* A buffer may run on from one region into the next, which we map somewhere else. */
static inline bool add_buffer(struct walk *walk, uint64_t address, size_t bytes)
{
	while (bytes) {
		struct iovec piece = vq_translate(walk->vq, address, bytes);

		if (unlikely(piece.iov_len == 0))
			return broken(walk->vq, "a buffer lies outside guest memory");
		if (unlikely(walk->end == walk->limit)) {
			size_t count = walk->end - walk->request->segments;

			if (!borrow_long_list(walk->vq, walk->request, count))
				return false;
			walk->end = walk->request->segments + count;
			walk->limit = walk->request->segments + VQ_MAX_SEGMENTS;
		}
		*walk->end++ = piece;
		address += piece.iov_len;
		bytes -= piece.iov_len;
	}
	return true;
}

static inline const struct descriptor *open_table(struct vq *vq, const struct descriptor *pointer)
{
	struct iovec table = vq_translate(vq, pointer->address, pointer->bytes);

	if (unlikely(pointer->bytes == 0 || pointer->bytes % sizeof(struct descriptor) ||
		     (pointer->flags & VRING_DESC_F_NEXT) || table.iov_len != pointer->bytes)) {
		vq_break(vq, "an indirect table is malformed or lies outside guest memory");
		return NULL;
	}
	return table.iov_base;
}

/* Indirect tables are taken even if they were not negotiated, as some Windows drivers send them. */
bool vq_read_chain(struct vq *vq, struct vq_request *request)
{
	const struct descriptor *ring = (const struct descriptor *)vq->config.descriptors;
	const struct descriptor *table = ring;
	struct walk walk = { vq, request, request->segments,
			     request->segments + VQ_INLINE_SEGMENTS - VQ_SPARE_SEGMENTS };
	uint32_t table_size = vq->config.size, index = request->head;
	uint64_t readable_bytes = 0, writable_bytes = 0;
	size_t readable_count = 0;
	unsigned visits = 0;
	bool indirect = false;

	for (;;) {
		struct descriptor descriptor = copy_descriptor(&table[index]);

		if (unlikely(visits++ > VQ_MAX_SEGMENTS))
			return broken(vq, "a descriptor chain loops or is too long");
		if (descriptor.flags & VRING_DESC_F_INDIRECT) {
			if (unlikely(indirect))
				return broken(vq, "an indirect table points to another");
			table = open_table(vq, &descriptor);
			if (unlikely(!table))
				return false;
			table_size = descriptor.bytes / sizeof(descriptor);
			index = 0;
			indirect = true;
			continue;
		}
		if (unlikely(!add_buffer(&walk, descriptor.address, descriptor.bytes)))
			return false;
		if (descriptor.flags & VRING_DESC_F_WRITE) {
			writable_bytes += descriptor.bytes;
		} else if (unlikely(writable_bytes)) {
			return broken(vq, "a readable buffer follows a writable one");
		} else {
			readable_bytes += descriptor.bytes;
			readable_count = walk.end - request->segments;
		}
		if (!(descriptor.flags & VRING_DESC_F_NEXT))
			break;
		index = descriptor.next;
		if (unlikely(index >= table_size))
			return broken(vq, "a descriptor links to one outside its table");
	}
	if (unlikely(readable_bytes + writable_bytes > MAX_REQUEST_BYTES))
		return broken(vq, "a request is larger than 2 GiB");

	request->next = request->segments;
	request->writable = request->segments + readable_count;
	request->end = walk.end;
	request->descriptor_count = visits;
	request->readable_bytes = readable_bytes;
	request->writable_bytes = writable_bytes;
	return true;
}

void vq_split_segment(struct vq_request *request, struct iovec *segment, size_t bytes)
{
	memmove(segment + 1, segment, (request->end++ - segment) * sizeof(*segment));
	request->writable += segment < request->writable;
	segment[0].iov_len = bytes;
	segment[1].iov_base = (uint8_t *)segment[1].iov_base + bytes;
	segment[1].iov_len -= bytes;
}

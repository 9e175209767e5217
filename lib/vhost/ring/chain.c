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

static void move_to_list(struct vq_request *request, struct iovec *list, size_t length)
{
	memcpy(list, request->segments, (request->limit - request->segments) * sizeof(*list));
	request->writable = list + (request->writable - request->segments);
	request->segments = list;
	request->limit = list + length - VQ_SPARE_SEGMENTS;
	request->has_long_list = true;
}

static bool has_huge_list(const struct vq_request *request)
{
	return request->segments >= request->vq->huge_lists;
}

/* For a request whose list is full. False if it broke the queue, or must wait. */
static COLD bool grow_list(struct vq *vq, struct vq_request *request)
{
	size_t index;

	if (!request->has_long_list) {
		index = ((uint8_t *)request - vq->requests) / vq->request_stride;
		move_to_list(request, vq->long_lists + index * VQ_LONG_SEGMENTS, VQ_LONG_SEGMENTS);
		return true;
	}
	if (has_huge_list(request))
		return broken(vq, "a request has too many segments");
	if (!vq->free_huge_lists)
		return false;
	index = __builtin_ctz(vq->free_huge_lists);
	vq->free_huge_lists &= ~BIT(index);
	move_to_list(request, vq->huge_lists + index * VQ_HUGE_SEGMENTS, VQ_HUGE_SEGMENTS);
	return true;
}

void vq_return_long_list(struct vq_request *request)
{
	struct vq *vq = request->vq;

	if (has_huge_list(request))
		vq->free_huge_lists |= BIT((request->segments - vq->huge_lists) / VQ_HUGE_SEGMENTS);
	vq_use_inline_segments(request);
}

/* A buffer may be empty, or run on from one region into the next, which we map somewhere else. */
static COLD struct iovec *add_pieces(struct vq *vq, struct vq_request *request, struct iovec *end,
				     uint64_t address, size_t bytes)
{
	while (bytes) {
		struct iovec piece = { 0 };
		size_t room = vq_locate(vq, address, &piece.iov_base);

		piece.iov_len = MIN(bytes, room);
		if (room == 0) {
			vq_break(vq, "a buffer lies outside guest memory");
			return NULL;
		}
		if (end == request->limit) {
			size_t count = end - request->segments;

			if (!grow_list(vq, request))
				return NULL;
			end = request->segments + count;
		}
		*end++ = piece;
		address += piece.iov_len;
		bytes -= piece.iov_len;
	}
	return end;
}

/* False if the range is empty, or not all in one region. */
static inline bool find_whole(struct vq *vq, uint64_t address, size_t bytes, void **host)
{
	return bytes - 1 < vq_locate(vq, address, host);
}

/* False if it broke the queue, or must wait. */
static inline bool add_buffer(struct vq *vq, struct vq_request *request, struct iovec **end,
			      uint64_t address, size_t bytes)
{
	void *host;

	if (likely(find_whole(vq, address, bytes, &host) && *end != request->limit)) {
		*(*end)++ = (struct iovec){ host, bytes };
		return true;
	}
	*end = add_pieces(vq, request, *end, address, bytes);
	return *end;
}

static inline bool open_table(struct vq *vq, const struct descriptor *pointer, void **table)
{
	return likely(pointer->bytes % sizeof(struct descriptor) == 0 &&
		      !(pointer->flags & VRING_DESC_F_NEXT) &&
		      find_whole(vq, pointer->address, pointer->bytes, table)) ||
	       broken(vq, "an indirect table is malformed or lies outside guest memory");
}

/* Indirect tables are taken even if they were not negotiated, as some Windows drivers send them. */
__attribute__((noinline)) bool vq_read_chain(struct vq *vq, struct vq_request *request)
{
	void *table = vq->config.descriptors;
	uint32_t table_size = vq->config.size;
	size_t index = request->head;
	struct iovec *end = request->writable = request->segments;
	uint64_t bytes = 0;
	unsigned visits = 0, way = 0; /* VRING_DESC_F_WRITE from the first writable buffer on */
	bool indirect = false;

	for (;;) {
		struct descriptor descriptor = copy_descriptor((struct descriptor *)table + index);

		if (unlikely(visits++ > VQ_MAX_SEGMENTS))
			return broken(vq, "a descriptor chain loops or is too long");
		if ((descriptor.flags & (VRING_DESC_F_INDIRECT | VRING_DESC_F_WRITE)) != way) {
			if (descriptor.flags & VRING_DESC_F_INDIRECT) {
				if (unlikely(indirect))
					return broken(vq, "an indirect table points to another");
				if (!open_table(vq, &descriptor, &table))
					return false;
				table_size = descriptor.bytes / sizeof(descriptor);
				index = 0;
				indirect = true;
				continue;
			}
			if (likely(descriptor.bytes)) {
				if (unlikely(way))
					return broken(vq,
						      "a readable buffer follows a writable one");
				way = VRING_DESC_F_WRITE;
				request->readable_bytes = bytes;
				request->writable = end;
			}
		}
		if (!add_buffer(vq, request, &end, descriptor.address, descriptor.bytes))
			return false;
		bytes += descriptor.bytes;
		if (!(descriptor.flags & VRING_DESC_F_NEXT))
			break;
		index = descriptor.next;
		if (unlikely(index >= table_size))
			return broken(vq, "a descriptor links to one outside its table");
	}
	if (unlikely(bytes > MAX_REQUEST_BYTES))
		return broken(vq, "a request is larger than 2 GiB");
	if (unlikely(!way)) {
		request->readable_bytes = bytes;
		request->writable = end;
	}

	request->next = request->segments;
	request->end = end;
	request->descriptor_count = visits;
	request->writable_bytes = bytes - request->readable_bytes;
	return true;
}

static void split_segment(struct vq_request *request, struct iovec *segment, size_t bytes)
{
	memmove(segment + 1, segment, (request->end++ - segment) * sizeof(*segment));
	request->writable += segment < request->writable;
	segment[0].iov_len = bytes;
	segment[1].iov_base = (uint8_t *)segment[1].iov_base + bytes;
	segment[1].iov_len -= bytes;
}

uint32_t vq_end_segment_at(struct vq_request *request, size_t bytes)
{
	struct iovec *end = request->next;

	while (bytes && end->iov_len <= bytes)
		bytes -= end++->iov_len;
	if (bytes)
		split_segment(request, end++, bytes);
	return end - request->next;
}

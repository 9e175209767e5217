/* From a guest's descriptor chain to a checked list of our own addresses. */
#include "vq.h"

#define MAX_REQUEST_BYTES (2 * GiB)
#define TOO_LONG	  "a descriptor chain loops or is too long"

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
	request->next = request->segments = list;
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
		return broken(vq, TOO_LONG);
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

/* Returns how much of its region lies from a guest address on: 0 if it is in none. */
static size_t search_regions(struct vq *vq, uint64_t address, void **host)
{
	const struct mem_region *found = mem_find_guest(vq->config.mem, address);

	if (!found)
		return 0;
	*vq_likely_region(vq, address) =
		(struct vq_region){ found->guest_address, found->bytes, found->host };
	*host = found->host + (address - found->guest_address);
	return found->bytes - (address - found->guest_address);
}

/*
 * A buffer may be empty, in another region, or run on from one region into the next, which we map
 * somewhere else. NULL if it broke the queue, or must wait.
 */
static __attribute__((noinline)) struct iovec *add_pieces(struct vq *vq, struct vq_request *request,
							  struct iovec *end, uint64_t address,
							  size_t bytes)
{
	if (!bytes && ++request->empty_descriptors > VQ_MAX_SEGMENTS) {
		vq_break(vq, TOO_LONG);
		return NULL;
	}
	while (bytes) {
		struct iovec piece = { 0 };
		size_t room = search_regions(vq, address, &piece.iov_base);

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

static __attribute__((noinline)) void *search_for_table(struct vq *vq, uint64_t address,
							size_t bytes)
{
	void *table = NULL;

	return bytes - 1 < search_regions(vq, address, &table) ? table : NULL;
}

/* NULL if it is malformed. */
static inline void *open_table(struct vq *vq, struct descriptor pointer)
{
	void *table;

	if (unlikely(pointer.bytes % sizeof(pointer) || pointer.flags & VRING_DESC_F_NEXT))
		return NULL;
	return vq_locate(vq, pointer.address, pointer.bytes, &table)
		       ? table
		       : search_for_table(vq, pointer.address, pointer.bytes);
}

/*
 * Indirect tables are taken even if they were not negotiated, as some Windows drivers send them. A
 * chain that loops ends when it has filled the longest list, or has too many empty descriptors.
 */
__attribute__((noinline)) bool vq_read_chain(struct vq *vq, struct vq_request *request)
{
	const struct descriptor *table = (const void *)vq->config.descriptors;
	uint32_t table_size = vq->config.size;
	size_t index = request->head;
	struct iovec *end = request->next = request->writable = request->segments;
	uint64_t bytes = 0;
	unsigned way = 0; /* VRING_DESC_F_WRITE from the first writable buffer on */
	bool indirect = false;

	request->empty_descriptors = 0;
	for (;;) {
		struct descriptor descriptor = copy_descriptor(table + index);
		void *host;

		if ((descriptor.flags & (VRING_DESC_F_INDIRECT | VRING_DESC_F_WRITE)) != way) {
			if (descriptor.flags & VRING_DESC_F_INDIRECT) {
				if (unlikely(indirect))
					return broken(vq, "an indirect table points to another");
				table = open_table(vq, descriptor);
				if (unlikely(!table))
					return broken(vq, "an indirect table is malformed or lies "
							  "outside guest memory");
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
		bytes += descriptor.bytes;
		if (likely(vq_locate(vq, descriptor.address, descriptor.bytes, &host) &&
			   end != request->limit))
			*end++ = (struct iovec){ host, descriptor.bytes };
		else if (!(end = add_pieces(vq, request, end, descriptor.address,
					    descriptor.bytes)))
			return false;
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
	request->end = end;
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

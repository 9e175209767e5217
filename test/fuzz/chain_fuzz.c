/* Guest memory as input: a ring, its descriptors and indirect tables, and the in-flight records. */
#include <stdlib.h>

#include "support/unit.h"
#include "vhost/ring/vq.h"

#define RING_SIZE    16
#define REGION_BYTES 1024

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes);

static const struct vq_handler handler = { .request_bytes = sizeof(struct vq_request) };

static void require(bool condition)
{
	if (!condition)
		abort();
}

/* Takes a side of the request in two parts, and touches every byte so that ASan checks it. */
static void use(struct vq_request *request, uint32_t bytes, bool writable)
{
	uint32_t parts[] = { bytes / 3, bytes - bytes / 3 };

	for (unsigned i = 0; i < ARRAY_SIZE(parts); i++) {
		struct io_vec vec = vq_take(request, parts[i]);
		size_t total = 0;

		require(vec.count == 0 || (vec.iov >= request->writable) == writable);
		for (const struct iovec *segment = vec.iov; segment < vec.iov + vec.count;
		     segment++) {
			require(segment->iov_len > 0);
			memmove(segment->iov_base, segment->iov_base, segment->iov_len);
			total += segment->iov_len;
		}
		require(total == parts[i]);
	}
}

static void serve(void *vq)
{
	struct vq_request *requests[RING_SIZE + 1];
	unsigned count = 0;

	while ((requests[count] = vq_pull(vq)))
		require(++count <= RING_SIZE);
	while (count--) {
		use(requests[count], requests[count]->readable_bytes, false);
		use(requests[count], requests[count]->writable_bytes, true);
		require(requests[count]->next == requests[count]->end);
		vq_complete(requests[count], 0);
	}
}

/* Its own allocation, so that ASan guards its edges. */
static uint8_t *next_part(const uint8_t **input, size_t *left, size_t bytes)
{
	size_t given = MIN(bytes, *left);
	uint8_t *part = memcpy(calloc(1, bytes), *input, given);

	*input += given;
	*left -= given;
	return part;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	unit_start_reactors();
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes)
{
	uint8_t *low = next_part(&input, &bytes, REGION_BYTES);
	uint8_t *high = next_part(&input, &bytes, REGION_BYTES);
	uint8_t *records = next_part(&input, &bytes, inflight_queue_bytes(RING_SIZE));
	struct mem_region regions[] = {
		{ .bytes = REGION_BYTES, .host = low },
		{ .guest_address = REGION_BYTES, .bytes = REGION_BYTES, .host = high }
	};
	struct mem_table mem = { .count = ARRAY_SIZE(regions), .regions = regions };
	uint8_t log_bits = 0;
	struct shared_map log = { .start = &log_bits, .bytes = 1 };
	struct vq_counters counters = { 0 };
	struct vq *vq = vq_start(
		&(struct vq_config){
			.handler = &handler,
			.features = low[0] & 1 ? BIT(VIRTIO_RING_F_EVENT_IDX) : 0,
			.mem = &mem,
			.avail = (struct vring_avail *)low,
			.descriptors = (struct vring_desc *)(low + 48),
			.used = (struct vring_used *)(low + 800),
			.records = (inflight_t *)records,
			.dirty_log = low[0] & 2 ? &log : NULL,
			.counters = &counters,
			.size = RING_SIZE,
			.call_fd = -1,
			.kick_fd = -1,
			.error_fd = -1,
			.name = "fuzz",
		},
		NULL);

	if (vq) {
		reactor_call(0, serve, vq);
		require(vq_drain(vq));
		vq_free(vq);
	}
	free(low);
	free(high);
	free(records);
	return 0;
}

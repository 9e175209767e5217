/* Requests with a buffer in a memory region that the daemon has not mapped. They fail. */
#include "vq.h"

static bool has_unmapped_buffer(const struct vq_request *request)
{
	for (const struct iovec *segment = request->segments; segment < request->end; segment++)
		if (mem_find_host(request->vq->config.mem, segment->iov_base)->unmapped)
			return true;
	return false;
}

void vq_fail_unmapped(struct vq *vq)
{
	unsigned kept = 0;

	for (unsigned i = 0; i < vq->batch.count; i++) {
		struct vq_request *request = vq->batch.requests[i];

		if (vq->config.handler->fail_request && has_unmapped_buffer(request)) {
			log_warning("%s: a request failed: its buffer is in memory that is not on "
				    "tmpfs or hugetlbfs",
				    vq->config.name);
			vq->config.handler->fail_request(request);
		} else {
			vq->batch.requests[kept++] = request;
		}
	}
	vq->batch.count = kept;
}

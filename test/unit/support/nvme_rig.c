#include "nvme_rig.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>

#include "iommu_model.h"
#include "vscsi/bdev/nvme.h"

struct rig rig;

void rig_pause(uint64_t began_ns, const char *condition)
{
	unsigned round = 2;

	if (monotonic_ns() - began_ns > 60 * NS_PER_S) {
		fprintf(stderr, "waited a minute for %s\n", condition);
		abort();
	}
	control_pause(&round);
}

void rig_attach(void)
{
	struct bdev_nvme_config config = { "D", rig.model->address, .open = nvme_model_open };

	rig.drive = bdev_nvme_attach(&config, &rig.error);
	rig.disk = bdev_find("Dn1", NULL);
}

void rig_start(const struct model_config *config)
{
	if (!rig.memory) {
		rig.memory = mem_reserve(RIG_MEMORY_BYTES, NULL);
		rig.region = (struct mem_region){ .host = rig.memory, .bytes = RIG_MEMORY_BYTES };
		rig.table =
			(struct mem_table){ .dma_ready = true, .count = 1, .regions = &rig.region };
	}
	for (size_t i = 0, seed = unit_random(UINT32_MAX); i < RIG_MEMORY_BYTES / 8; i++)
		((uint64_t *)rig.memory)[i] = (i + seed) * 0x9e3779b97f4a7c15;
	/* Before the first drive, as when a guest has outlived the last one. */
	CU_ASSERT(dma_map(rig.memory, RIG_MEMORY_BYTES, &rig.region.iova, NULL) == 0);
	rig.model = nvme_model_create(config);
	rig_attach();
}

void rig_stop(void)
{
	struct error error;

	bdev_nvme_detach_all();
	CU_ASSERT_EQUAL(rig.model->counts.violations, 0);
	CU_ASSERT_PTR_NULL(bdev_next(NULL));
	nvme_model_free(rig.model);
	dma_unmap(rig.region.iova, RIG_MEMORY_BYTES);

	/* A new IOMMU is given whatever mappings were forgotten. */
	CU_ASSERT(iommu_model_join(&error) == 0 && iommu_model.pinned_bytes == 0);
	iommu_model_leave();
	nvme_policy.io_timeout_ns = NVME_DEFAULT_IO_TIMEOUT_NS;
	nvme_policy.admin_timeout_ns = NVME_DEFAULT_ADMIN_TIMEOUT_NS;
	nvme_policy.on_timeout = NVME_TIMEOUT_RESET;
	nvme_policy.retries = NVME_DEFAULT_RETRIES;
}

static void note_done(struct bdev_io *io)
{
	struct rig_io *request = container_of(io, struct rig_io, io);

	assert(!request->done && request->reactor == reactor_self());
	request->done = true;
}

void rig_prepare(struct rig_io *request, struct bdev *bdev, enum bdev_op op, uint64_t lba,
		 uint32_t nblocks, void *data)
{
	request->io =
		(struct bdev_io){ .op = op, .lba = lba, .nblocks = nblocks, .done = note_done };
	request->bdev = bdev;
	request->done = false;
	if (data) {
		request->io.data = io_vec_over(request->segments, data, nblocks * bdev->block_size);
		request->io.data.mem = &rig.table;
	}
}

void rig_submit_here(struct rig_io *request)
{
	request->reactor = reactor_self();
	if (bdev_submit(bdev_channel(request->bdev, reactor_self()), &request->io) == BDEV_DONE)
		note_done(&request->io);
}

static void submit(void *request)
{
	rig_submit_here(request);
}

void rig_submit(struct rig_io *request, unsigned reactor)
{
	reactor_call(reactor, submit, request);
}

enum bdev_status rig_wait(struct rig_io *request)
{
	rig_wait_until(request->done);
	return request->io.status;
}

enum bdev_status rig_run(struct bdev *bdev, enum bdev_op op, unsigned flags, uint64_t lba,
			 uint32_t nblocks, void *data)
{
	struct rig_io request;

	rig_prepare(&request, bdev, op, lba, nblocks, data);
	request.io.flags = flags;
	rig_submit(&request, 0);
	return rig_wait(&request);
}

enum bdev_status rig_flush(struct bdev *bdev)
{
	return rig_run(bdev, BDEV_FLUSH, 0, 0, 0, NULL);
}

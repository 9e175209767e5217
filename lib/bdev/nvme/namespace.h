/* A namespace as a block device, whichever transport reaches it. */
#pragma once

#include "bdev/driver.h"
#include "vscsi/nvme.h"

/* ---- Control ---- */

int bdev_nvme_check_name(const char *name, struct error *error); /* of a drive or a subsystem */

/* Its geometry, limits and UUID. */
struct bdev bdev_nvme_describe(const struct nvme_controller_info *info,
			       const struct nvme_namespace *ns, bool by_serial);

int bdev_nvme_check_unique(const struct bdev *bdev, const char *name, bool by_serial,
			   struct error *error);

static inline bool bdev_nvme_goes_by_serial(const struct nvme_namespace *ns, bool asked)
{
	return asked || !ns->format.identifier_type;
}

/* ---- Requests ---- */

/* How a disk's requests become commands. */
struct bdev_nvme_commands {
	bool has_pi;
	uint16_t zeroes_control, unmapping_zeroes_control;
	uint32_t missing_ops;
};

struct bdev_nvme_commands bdev_nvme_commands_of(const struct bdev *bdev,
						const struct nvme_namespace *ns);

void bdev_nvme_add_protection(struct nvme_request *request, const struct bdev_io *io);
void bdev_nvme_prepare_without_data(struct nvme_request *request,
				    const struct bdev_nvme_commands *commands,
				    const struct bdev_io *io);

/* Fills in the request in the scratch space, but for its `done`. The op must not be missing. */
static inline struct nvme_request *bdev_nvme_prepare(const struct bdev_nvme_commands *commands,
						     struct bdev_io *io)
{
	struct nvme_request *request = bdev_io_scratch(io, struct nvme_request);

	if (likely(io->op == BDEV_READ || io->op == BDEV_WRITE)) {
		request->opcode = io->op == BDEV_READ ? nvme_cmd_read : nvme_cmd_write;
		request->control = io->flags & BDEV_FUA ? NVME_IO_FUA : 0;
		request->data = &io->data;
		if (commands->has_pi)
			bdev_nvme_add_protection(request, io);
	} else {
		bdev_nvme_prepare_without_data(request, commands, io);
	}
	request->lba = io->device_lba;
	request->nblocks = io->nblocks;
	return request;
}

enum bdev_status bdev_nvme_translate(uint16_t status); /* of a failure */

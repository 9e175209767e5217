#include "namespace.h"

#include <string.h>

#define MAX_NAME_BYTES	   (NAME_BYTES - sizeof("n4294967295"))
#define MAX_COMMAND_BLOCKS 65536

/* ---- The device ---- */

int bdev_nvme_check_name(const char *name, struct error *error)
{
	int rc = name_check("drive", name, error);

	if (rc == 0 && strlen(name) > MAX_NAME_BYTES)
		return fail(error, EINVAL,
			    "A drive name must be at most %zu bytes long, as its disks' names add "
			    "to it.",
			    MAX_NAME_BYTES);
	return rc;
}

/* Guests store this: never change it. */
static void choose_uuid(uuid_t uuid, const struct nvme_controller_info *info,
			const struct nvme_namespace *ns, bool by_serial)
{
	if (bdev_nvme_goes_by_serial(ns, by_serial))
		bdev_derive_uuid(uuid, NULL, "nvme\n%s\n%s\n%u", info->model, info->serial, ns->id);
	else if (ns->format.identifier_type == NVME_NIDT_EUI64)
		bdev_derive_uuid(uuid, ns->format.identifier, "nvme eui64");
	else
		uuid_copy(uuid, ns->format.identifier);
}

int bdev_nvme_check_unique(const struct bdev *bdev, const char *name, bool by_serial,
			   struct error *error)
{
	const char *cure =
		by_serial ? "Their drives have one model and serial number, so attach only one."
			  : "If they are not two paths to one namespace, attach this drive with "
			    "identify_by_serial.";

	for (struct bdev *other = NULL; (other = bdev_next(other));)
		if (uuid_compare(bdev_own_uuid(other), bdev->uuid) == 0)
			return fail(error, EEXIST, "'%s' would have the same UUID as '%s'. %s",
				    name, other->name, cure);
	return 0;
}

static struct bdev_limits limits_of(const struct nvme_controller_info *info,
				    const struct nvme_namespace *ns)
{
	unsigned block_shift = ns->format.block_shift;

	return (struct bdev_limits){
		.max_blocks = info->max_transfer_bytes >> block_shift,
		.max_unmap_blocks = info->max_deallocate_blocks,
		.max_zero_blocks = MIN(info->max_zero_bytes >> block_shift, MAX_COMMAND_BLOCKS),
		.boundary_blocks = ns->boundary_blocks,
		.clears_across_boundary = true,
		.max_segments = info->max_segments,
		.address_align = info->segment_align,
		.length_align = info->segment_align,
		.whole_pages = info->max_segments == 0,
	};
}

struct bdev bdev_nvme_describe(const struct nvme_controller_info *info,
			       const struct nvme_namespace *ns, bool by_serial)
{
	uint32_t block_size = 1U << ns->format.block_shift;
	/* Not `unmap_zeroes`, whatever deallocated blocks read as: a drive may decline the hint. */
	struct bdev bdev = {
		.block_size = block_size,
		.physical_block_size = ns->physical_blocks * block_size,
		.unmap_granularity = ns->deallocate_granularity_blocks,
		.atomic_blocks = MIN(ns->atomic_blocks, BDEV_NEVER_SPLIT_BYTES / block_size),
		.pi_type = ns->format.pi_type,
		.numa_node = info->numa_node,
		.read_only = ns->read_only,
		.write_cache = info->write_cache,
		.can_unmap = info->can_deallocate,
		.limits = limits_of(info, ns),
		.nblocks = ns->nblocks,
	};

	choose_uuid(bdev.uuid, info, ns, by_serial);
	return bdev;
}

/* ---- Requests ---- */

struct bdev_nvme_commands bdev_nvme_commands_of(const struct bdev *bdev,
						const struct nvme_namespace *ns)
{
	/* The drive makes the tuples of zeroed blocks. */
	uint16_t zeroes = bdev->pi_type ? NVME_IO_PRINFO_PRACT : 0;
	uint32_t ops = BIT(BDEV_READ) | BIT(BDEV_WRITE) |
		       (bdev->write_cache ? BIT(BDEV_FLUSH) : 0) |
		       (bdev->can_unmap ? BIT(BDEV_UNMAP) : 0) |
		       (bdev->limits.max_zero_blocks ? BIT(BDEV_WRITE_ZEROES) : 0);

	return (struct bdev_nvme_commands){
		.has_pi = bdev->pi_type,
		.zeroes_control = zeroes,
		.unmapping_zeroes_control = zeroes | (ns->zeroes_can_deallocate ? NVME_IO_DEAC : 0),
		.missing_ops = ~ops,
	};
}

/* Whoever receives the data checks it: the drive for a write, and the core for a read. */
void bdev_nvme_add_protection(struct nvme_request *request, const struct bdev_io *io)
{
	unsigned checks = io->op == BDEV_WRITE ? io->flags : 0;

	request->tuples_iova = mem_iova(io->pi.tuples.mem, io->pi.tuples.iov->iov_base);
	request->ref_tag = io->pi.ref_tag;
	request->app_tag = checks & BDEV_CHECK_APP_TAG ? io->pi.app_tag : 0;
	request->app_mask = checks & BDEV_CHECK_APP_TAG ? io->pi.app_mask : 0;
	request->control |= (checks & BDEV_CHECK_GUARD ? NVME_IO_PRINFO_PRCHK_GUARD : 0) |
			    (checks & BDEV_CHECK_APP_TAG ? NVME_IO_PRINFO_PRCHK_APP : 0) |
			    (checks & BDEV_CHECK_REF_TAG ? NVME_IO_PRINFO_PRCHK_REF : 0);
}

void bdev_nvme_prepare_without_data(struct nvme_request *request,
				    const struct bdev_nvme_commands *commands,
				    const struct bdev_io *io)
{
	*request = (struct nvme_request){ .opcode = nvme_cmd_flush };
	if (io->op == BDEV_UNMAP) {
		request->opcode = nvme_cmd_dsm;
	} else if (io->op == BDEV_WRITE_ZEROES) {
		request->opcode = nvme_cmd_write_zeroes;
		request->control = io->flags & BDEV_MAY_UNMAP ? commands->unmapping_zeroes_control
							      : commands->zeroes_control;
		request->ref_tag = io->device_lba;
	}
}

COLD enum bdev_status bdev_nvme_translate(uint16_t status)
{
	switch (status) {
	case NVME_STATUS_NO_DEVICE:
		return BDEV_NO_DEVICE;
	case NVME_STATUS(GENERIC, LBA_RANGE):
		return BDEV_OUT_OF_RANGE;
	case NVME_STATUS(GENERIC, RESERVATION_CONFLICT):
		return BDEV_CONFLICT;
	case NVME_STATUS(GENERIC, CAP_EXCEEDED):
		return BDEV_NO_SPACE;
	case NVME_STATUS(GENERIC, NS_WRITE_PROTECTED):
	case NVME_STATUS(CMD_SPECIFIC, READ_ONLY):
		return BDEV_READ_ONLY;
	case NVME_STATUS(MEDIA, GUARD_CHECK):
		return BDEV_BAD_GUARD;
	case NVME_STATUS(MEDIA, APPTAG_CHECK):
		return BDEV_BAD_APP_TAG;
	case NVME_STATUS(MEDIA, REFTAG_CHECK):
		return BDEV_BAD_REF_TAG;
	default:
		return BDEV_IO_ERROR;
	}
}

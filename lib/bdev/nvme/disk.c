#include "disk.h"

#include <stdlib.h>
#include <string.h>

#include "bdev/loss.h"
#include "vscsi/bdev/blocking.h"

#define MAX_COMMAND_BLOCKS 65536

struct disk {
	struct bdev bdev;
	struct bdev_nvme_drive *drive;
	struct nvme_namespace *ns;
	_Atomic bool flush_failed;
	struct workqueue marker; /* a flush waits here until the loss that it reports is stored */
};

static struct disk *disk_of(struct bdev *bdev)
{
	return container_of(bdev, struct disk, bdev);
}

/* ---- Requests ---- */

/* A disk as one reactor uses it. */
struct port {
	struct nvme_channel *channel;
	bool has_pi;
	uint16_t zeroes_control, unmapping_zeroes_control;
	uint32_t missing_ops;
};

COLD static enum bdev_status translate(uint16_t status)
{
	switch (status) {
	case NVME_STATUS_NO_DEVICE:
		return BDEV_NO_DEVICE;
	case NVME_STATUS(GENERIC, LBA_RANGE):
		return BDEV_OUT_OF_RANGE;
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

static FLAT void finish(struct nvme_request *request, uint16_t status)
{
	bdev_complete(bdev_io_of_scratch(request),
		      likely(status == 0) ? BDEV_OK : translate(status));
}

/* In the scratch space of a flush that has ended. */
struct failed_flush {
	struct blocking_call call;
	struct disk *disk;
};

static void end_failed_flush(struct blocking_call *call)
{
	bdev_complete(bdev_io_of_scratch(call), BDEV_IO_ERROR);
}

static enum bdev_loss_cause evidence_of_loss(const struct disk *disk)
{
	if (disk->ns->lost_writes)
		return BDEV_LOSS_DRIVE_STOPPED;
	return disk->flush_failed ? BDEV_LOSS_FAILED_FLUSH : BDEV_LOSS_NONE;
}

/* Control, waits. */
static void mark_any_loss(struct disk *disk)
{
	enum bdev_loss_cause cause = evidence_of_loss(disk);

	if (cause != BDEV_LOSS_NONE)
		bdev_mark_loss(&disk->bdev, cause);
}

static void mark_for_flush(struct blocking_call *call)
{
	struct failed_flush *flush = container_of(call, struct failed_flush, call);

	control_lock();
	mark_any_loss(flush->disk);
	control_unlock();
}

static const struct blocking_ops failed_flush_ops = { .work = mark_for_flush,
						      .done = end_failed_flush };

static void finish_flush(struct nvme_request *request, uint16_t status)
{
	struct bdev_io *io = bdev_io_of_scratch(request);
	struct failed_flush *flush = bdev_io_scratch(io, struct failed_flush);
	struct disk *disk = disk_of(bdev_of_channel(io->chan));

	/* The driver's own verdicts follow a reset, which has found out whether anything is lost.
	 */
	if (status && status != NVME_STATUS_NO_DEVICE && status != NVME_STATUS_GAVE_UP)
		disk->flush_failed = true;
	if (likely(evidence_of_loss(disk) == BDEV_LOSS_NONE &&
		   !bdev_has_lost_writes(&disk->bdev))) {
		finish(request, status);
		return;
	}
	flush->disk = disk;
	blocking_call_start(&flush->call, &disk->marker, &failed_flush_ops);
}

/* Whoever receives the data checks it: the drive for a write, and the core for a read. */
static void add_protection(struct nvme_request *request, const struct bdev_io *io)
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

static void prepare_without_data(struct nvme_request *request, const struct port *port,
				 const struct bdev_io *io)
{
	*request = (struct nvme_request){ .done = finish };
	if (io->op == BDEV_FLUSH) {
		request->opcode = nvme_cmd_flush;
		request->done = finish_flush;
	} else if (io->op == BDEV_UNMAP) {
		request->opcode = nvme_cmd_dsm;
	} else if (io->op == BDEV_WRITE_ZEROES) {
		request->opcode = nvme_cmd_write_zeroes;
		request->control = io->flags & BDEV_MAY_UNMAP ? port->unmapping_zeroes_control
							      : port->zeroes_control;
		request->ref_tag = io->device_lba;
	}
}

static FLAT enum bdev_result submit(void *queue, struct bdev_io *io)
{
	struct nvme_request *request = bdev_io_scratch(io, struct nvme_request);
	const struct port *port = queue;

	if (likely(io->op == BDEV_READ || io->op == BDEV_WRITE)) {
		request->opcode = io->op == BDEV_READ ? nvme_cmd_read : nvme_cmd_write;
		request->control = io->flags & BDEV_FUA ? NVME_IO_FUA : 0;
		request->data = &io->data;
		request->done = finish;
		if (port->has_pi)
			add_protection(request, io);
	} else if (port->missing_ops & BIT(io->op)) {
		/* With no cache there is nothing to flush. */
		return bdev_done(io, io->op == BDEV_FLUSH ? BDEV_OK : BDEV_UNSUPPORTED);
	} else {
		prepare_without_data(request, port, io);
	}
	request->lba = io->device_lba;
	request->nblocks = io->nblocks;
	nvme_submit(port->channel, request);
	return BDEV_QUEUED;
}

/* ---- Life cycle ---- */

static void *open_port(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct nvme_namespace *ns = disk_of(bdev)->ns;
	struct port *port = xalloc(sizeof(*port));

	port->channel = nvme_channel(ns, reactor);
	port->has_pi = bdev->pi_type;
	/* The drive makes the tuples of zeroed blocks. */
	port->zeroes_control = bdev->pi_type ? NVME_IO_PRINFO_PRACT : 0;
	port->unmapping_zeroes_control =
		port->zeroes_control | (ns->zeroes_can_deallocate ? NVME_IO_DEAC : 0);
	port->missing_ops = BIT(BDEV_COPY) | BIT(BDEV_QUERY_EXTENT) |
			    (bdev->write_cache ? 0 : BIT(BDEV_FLUSH)) |
			    (bdev->can_unmap ? 0 : BIT(BDEV_UNMAP)) |
			    (bdev->limits.max_zero_blocks ? 0 : BIT(BDEV_WRITE_ZEROES));
	return port;
}

static void destroy(struct bdev *bdev)
{
	struct disk *disk = disk_of(bdev);

	workqueue_drain(&disk->marker);
	disk->ns->user = NULL;
	control_wake(bdev);
	free(disk);
}

static void forget_loss(struct bdev *bdev)
{
	disk_of(bdev)->flush_failed = false;
	disk_of(bdev)->ns->lost_writes = false;
}

static const struct bdev_driver driver = {
	.name = "nvme",
	.product = "NVMe disk",
	.submit = submit,
	.stores_pi = true,
	.open_queue = open_port,
	.close_queue = free,
	.forget_loss = forget_loss,
	.destroy = destroy,
};

static bool is_identified_by_serial(const struct disk *disk)
{
	return disk->drive->config.identify_by_serial || !disk->ns->format.identifier_type;
}

/* Guests store this: never change it. */
static void choose_uuid(uuid_t uuid, const struct disk *disk)
{
	const struct nvme_controller_info *info = nvme_info(disk->drive->controller);
	const struct nvme_format *format = &disk->ns->format;

	if (is_identified_by_serial(disk))
		bdev_derive_uuid(uuid, NULL, "nvme\n%s\n%s\n%u", info->model, info->serial,
				 disk->ns->id);
	else if (format->identifier_type == NVME_NIDT_EUI64)
		bdev_derive_uuid(uuid, format->identifier, "nvme eui64");
	else
		uuid_copy(uuid, format->identifier);
}

/* From all that the drive says: its identifiers may be every drive's, or go unused by choice. */
static void identify_storage(uuid_t storage, const struct disk *disk)
{
	const struct nvme_controller_info *info = nvme_info(disk->drive->controller);

	bdev_derive_uuid(storage, disk->ns->format.identifier, "nvme storage\n%s\n%s\n%u",
			 info->model, info->serial, disk->ns->id);
}

static int check_unique(const struct disk *disk, const char *name, struct error *error)
{
	const char *cure =
		is_identified_by_serial(disk)
			? "Their drives have one model and serial number, so attach only one."
			: "If they are not two paths to one namespace, attach this drive with "
			  "identify_by_serial.";

	for (struct bdev *other = NULL; (other = bdev_next(other));)
		if (uuid_compare(other->uuid, disk->bdev.uuid) == 0)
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
		.dma = true,
	};
}

/* Waits. The cache may hold a killed daemon's writes, which its guests have not flushed yet. */
static int publish(struct disk *disk, const char *name, struct error *error)
{
	const struct nvme_controller_info *info = nvme_info(disk->drive->controller);
	struct bdev *bdev = &disk->bdev;
	int rc = check_unique(disk, name, error) ?: bdev_check_unused(name, bdev->uuid, error);

	if (rc)
		return rc;
	memccpy(bdev->name, name, 0, NAME_BYTES);
	if (bdev->write_cache)
		rc = bdev_loss_open(bdev, -1, info->power_cycles, error);
	if (rc == 0 && bdev_was_interrupted(bdev))
		nvme_inherit_cached_writes(disk->ns);
	rc = rc ?: bdev_register(bdev, name, error);
	if (rc)
		return rc;
	bdev_nvme_show_state(bdev);
	bdev_flush(bdev);
	return 0;
}

int bdev_nvme_add_disk(struct bdev_nvme_drive *drive, struct nvme_namespace *ns,
		       struct error *error)
{
	const struct nvme_controller_info *info = nvme_info(drive->controller);
	char *name = xasprintf("%sn%u", drive->config.name, ns->id);
	uint32_t block_size = 1U << ns->format.block_shift;
	struct disk *disk = xalloc(sizeof(*disk));
	int rc;

	disk->drive = drive;
	disk->ns = ns;
	/* Not `unmap_zeroes`, whatever deallocated blocks read as: a drive may decline the hint. */
	disk->bdev = (struct bdev){
		.driver = &driver,
		.block_size = block_size,
		.physical_block_size = ns->physical_blocks * block_size,
		.unmap_granularity = ns->deallocate_granularity_blocks,
		.atomic_blocks = MIN(ns->atomic_blocks, BDEV_NEVER_SPLIT_BYTES / block_size),
		.pi_type = ns->format.pi_type,
		.numa_node = info->numa_node,
		.read_only = ns->read_only,
		.write_cache = info->write_cache,
		.can_unmap = info->can_deallocate,
		.wants_dma = true,
		.limits = limits_of(info, ns),
		.nblocks = ns->nblocks,
	};
	choose_uuid(disk->bdev.uuid, disk);
	identify_storage(disk->bdev.storage, disk);
	ns->user = &disk->bdev;
	rc = publish(disk, name, error);
	if (rc) {
		bdev_loss_close(&disk->bdev);
		destroy(&disk->bdev);
	}
	free(name);
	return rc;
}

void bdev_nvme_show_state(struct bdev *bdev)
{
	const struct nvme_controller_info *info = nvme_info(disk_of(bdev)->drive->controller);

	if (!bdev->core)
		return;
	if (info->state == NVME_RESETTING)
		bdev_enter_state(bdev, BDEV_STALLED, "%s", info->trouble.text);
	else
		bdev_leave_state(bdev, BDEV_STALLED);
	if (info->state == NVME_FAILED || info->state == NVME_REMOVED)
		bdev_enter_state(bdev, BDEV_FAILED, "%s", info->trouble.text);
	else
		bdev_leave_state(bdev, BDEV_FAILED);
}

void bdev_nvme_record_reset(struct bdev *bdev)
{
	/* Read first: a reset sets it only after it has set any evidence that it finds. */
	uint64_t power_cycles = nvme_info(disk_of(bdev)->drive->controller)->power_cycles;

	mark_any_loss(disk_of(bdev));
	bdev_note_power_cycles(bdev, power_cycles);
}

struct bdev_nvme_drive *bdev_nvme_drive_of(struct bdev *bdev)
{
	return disk_of(bdev)->drive;
}

const struct nvme_namespace *bdev_nvme_namespace_of(struct bdev *bdev)
{
	return disk_of(bdev)->ns;
}

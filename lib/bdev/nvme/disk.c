#include "disk.h"

#include <stdlib.h>
#include <string.h>

#include "bdev/loss.h"
#include "namespace.h"
#include "vscsi/bdev/blocking.h"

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
	struct bdev_nvme_commands commands;
};

static FLAT void finish(struct nvme_request *request, uint16_t status)
{
	bdev_complete(bdev_io_of_scratch(request),
		      likely(status == 0) ? BDEV_OK : bdev_nvme_translate(status));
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

	/*
	 * The driver's own verdicts follow a reset, which has found out whether anything is lost.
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

static FLAT enum bdev_result submit(void *queue, struct bdev_io *io)
{
	const struct port *port = queue;
	struct nvme_request *request;

	if (likely(io->op == BDEV_READ || io->op == BDEV_WRITE)) {
		request = bdev_nvme_prepare(&port->commands, io);
		request->done = finish;
	} else if (port->commands.missing_ops & BIT(io->op)) {
		/* With no cache there is nothing to flush. */
		return bdev_done(io, io->op == BDEV_FLUSH ? BDEV_OK : BDEV_UNSUPPORTED);
	} else {
		request = bdev_nvme_prepare(&port->commands, io);
		request->done = io->op == BDEV_FLUSH ? finish_flush : finish;
	}
	nvme_submit(port->channel, request);
	return BDEV_QUEUED;
}

/* ---- Life cycle ---- */

static void *open_port(struct bdev *bdev, unsigned reactor, struct error *error)
{
	struct nvme_namespace *ns = disk_of(bdev)->ns;
	struct port *port = xalloc(sizeof(*port));

	port->channel = nvme_channel(ns, reactor);
	port->commands = bdev_nvme_commands_of(bdev, ns);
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

/* From all that the drive says: its identifiers may be every drive's, or go unused by choice. */
static void identify_storage(uuid_t storage, const struct disk *disk)
{
	const struct nvme_controller_info *info = nvme_info(disk->drive->controller);

	bdev_derive_uuid(storage, disk->ns->format.identifier, "nvme storage\n%s\n%s\n%u",
			 info->model, info->serial, disk->ns->id);
}

/* Waits. The cache may hold a killed daemon's writes, which its guests have not flushed yet. */
static int publish(struct disk *disk, const char *name, struct error *error)
{
	const struct nvme_controller_info *info = nvme_info(disk->drive->controller);
	struct bdev *bdev = &disk->bdev;
	bool by_serial = bdev_nvme_goes_by_serial(disk->ns, disk->drive->config.identify_by_serial);
	int rc = bdev_nvme_check_unique(bdev, name, by_serial, error)
			 ?: bdev_check_unused(name, bdev->uuid, error);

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
	struct disk *disk = xalloc(sizeof(*disk));
	int rc;

	disk->drive = drive;
	disk->ns = ns;
	disk->bdev = bdev_nvme_describe(info, ns, drive->config.identify_by_serial);
	disk->bdev.driver = &driver;
	disk->bdev.wants_dma = disk->bdev.limits.dma = true;
	disk->bdev.never_hangs = true;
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

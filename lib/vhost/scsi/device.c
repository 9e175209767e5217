/* A controller as a virtio-scsi device. */
#include "device.h"

#include <stdlib.h>

static uint64_t features(struct vhost_ctrlr *ctrlr)
{
	return BIT(VIRTIO_SCSI_F_HOTPLUG) | BIT(VIRTIO_SCSI_F_CHANGE) | BIT(VIRTIO_SCSI_F_T10_PI);
}

static const struct vq_handler *handler(unsigned queue)
{
	if (queue == SCSI_CONTROL_QUEUE)
		return &virtio_scsi_control_handler;
	return queue == SCSI_EVENT_QUEUE ? &virtio_scsi_event_handler
					 : &virtio_scsi_command_handler;
}

static struct bdev *next_disk(struct vhost_ctrlr *ctrlr, const void **cursor)
{
	const struct scsi_lun_config *lun = scsi_port_next(scsi_ctrlr_of(ctrlr)->port, *cursor);

	*cursor = lun;
	return lun ? lun->bdev : NULL;
}

/* QEMU keeps this itself, with the same values. crosvm asks us. */
static void read_config(struct vhost_ctrlr *ctrlr, uint8_t bytes[VHOST_CONFIG_BYTES])
{
	static const struct virtio_scsi_config config = {
		/* crosvm takes GET_QUEUE_NUM's answer to include the control and event queues. */
		.num_queues = MAX_QUEUES - 2 * SCSI_FIRST_REQUEST_QUEUE,
		.seg_max = 126,
		.max_sectors = 0xffff,
		.cmd_per_lun = 128,
		.event_info_size = sizeof(struct virtio_scsi_event),
		.sense_size = VIRTIO_SCSI_SENSE_SIZE,
		.cdb_size = VIRTIO_SCSI_CDB_SIZE,
		.max_target = 255,
		.max_lun = 16383,
	};

	memcpy(bytes, &config, sizeof(config));
}

static void notify(struct vhost_ctrlr *ctrlr, enum device_event event)
{
	struct scsi_ctrlr *scsi = scsi_ctrlr_of(ctrlr);

	switch (event) {
	case DEVICE_RESUMING:
		scsi_port_resume(scsi->port);
		break;
	case DEVICE_SUSPENDED:
		scsi_port_suspend(scsi->port, session_is_migrating(ctrlr->session));
		break;
	case DEVICE_RECONNECTED:
		scsi->events_missed = true; /* disks may have come or gone meanwhile */
		break;
	case DEVICE_MIGRATING:
		scsi_port_migrating(scsi->port);
		break;
	case DEVICE_RESET:
		scsi_port_disconnect(scsi->port);
		virtio_scsi_forget_events(scsi);
		break;
	case DEVICE_TICK:
		virtio_scsi_deliver_events(scsi);
		break;
	}
}

static void destroy(struct vhost_ctrlr *ctrlr)
{
	struct scsi_ctrlr *scsi = scsi_ctrlr_of(ctrlr);

	workqueue_drain(&scsi->management);
	scsi_port_free(scsi->port);
	virtio_scsi_forget_events(scsi);
	free(scsi);
}

static const struct device_type scsi_type = {
	.first_request_queue = SCSI_FIRST_REQUEST_QUEUE,
	.features = features,
	.handler = handler,
	.next_disk = next_disk,
	.read_config = read_config,
	.notify = notify,
	.destroy = destroy,
};

struct vhost_ctrlr *vhost_scsi_create(const char *name, const cpu_set_t *cpus, struct error *error)
{
	struct scsi_ctrlr *scsi = xalloc(sizeof(*scsi));

	if (ctrlr_init(&scsi->ctrlr, &scsi_type, name, cpus, error)) {
		free(scsi);
		return NULL;
	}
	STAILQ_INIT(&scsi->events);
	scsi->port = scsi_port_create(name, virtio_scsi_post_event, scsi);
	scsi_port_keep_notes(scsi->port, virtio_scsi_note_of);
	ctrlr_publish(&scsi->ctrlr);
	return &scsi->ctrlr;
}

struct scsi_port *vhost_scsi_port(struct vhost_ctrlr *ctrlr)
{
	return ctrlr->type == &scsi_type ? scsi_ctrlr_of(ctrlr)->port : NULL;
}

/* The event queue: telling the guest that a disk has come, gone or grown. */
#include <stdlib.h>

#include "device.h"

#define MAX_PENDING_EVENTS 1024		      /* after that, the guest is told to look for itself */
#define CAPACITY_CHANGED   (0x2a | 0x09 << 8) /* ASC and ASCQ */

struct pending_event {
	struct virtio_scsi_event event;
	STAILQ_ENTRY(pending_event) link;
};

const struct vq_handler virtio_scsi_event_handler = {
	.request_bytes = sizeof(struct vq_request),
};

static void drop_first(struct scsi_ctrlr *scsi)
{
	struct pending_event *first = STAILQ_FIRST(&scsi->events);

	STAILQ_REMOVE_HEAD(&scsi->events, link);
	scsi->event_count--;
	free(first);
}

void virtio_scsi_forget_events(struct scsi_ctrlr *scsi)
{
	while (scsi->event_count)
		drop_first(scsi);
	scsi->events_missed = false;
}

/* False if the guest has no buffer for it. */
static bool send_event(struct vq *vq, const struct virtio_scsi_event *event)
{
	unsigned feature = event->event == VIRTIO_SCSI_T_PARAM_CHANGE ? VIRTIO_SCSI_F_CHANGE
								      : VIRTIO_SCSI_F_HOTPLUG;
	struct vq_request *request;
	struct io_vec buffer;

	if (!vq_has_feature(vq, feature))
		return true;
	request = vq_pull(vq);
	if (!request)
		return false;
	if (request->readable_bytes || request->writable_bytes < sizeof(*event)) {
		vq_reject(request, "an event buffer is too short, or not writable");
		return false;
	}
	buffer = vq_take(request, sizeof(*event));
	vq_write(&buffer, event, sizeof(*event));
	vq_complete(request, sizeof(*event));
	return true;
}

struct delivery {
	struct scsi_ctrlr *scsi;
	struct vq *vq;
	unsigned sent;
};

/* On the queue's reactor, while the caller holds the control lock for it. */
static void send_events(void *arg)
{
	static const struct virtio_scsi_event missed = { .event = VIRTIO_SCSI_T_EVENTS_MISSED };
	struct delivery *delivery = arg;
	struct pending_event *pending;

	STAILQ_FOREACH(pending, &delivery->scsi->events, link) {
		if (!send_event(delivery->vq, &pending->event))
			return;
		delivery->sent++;
	}
	if (delivery->scsi->events_missed && send_event(delivery->vq, &missed))
		delivery->scsi->events_missed = false;
}

/*
 * A guest may never post one, and each tick would then wait for the reactor in vain. It is safe to
 * look from here, as this queue is not polled, and changes only within a reactor_call().
 */
static bool lacks_buffers(struct vq *vq)
{
	return vq_has_feature(vq, VIRTIO_SCSI_F_HOTPLUG) && !vq_source_ops.has_work(&vq->source);
}

void virtio_scsi_deliver_events(struct scsi_ctrlr *scsi)
{
	struct delivery delivery = { scsi, ctrlr_vq(&scsi->ctrlr, SCSI_EVENT_QUEUE), 0 };

	if (!delivery.vq || (!scsi->event_count && !scsi->events_missed))
		return;
	if (lacks_buffers(delivery.vq))
		return;
	reactor_call(delivery.vq->config.reactor, send_events, &delivery);
	while (delivery.sent--)
		drop_first(scsi);
}

void virtio_scsi_post_event(void *arg, enum scsi_event event, unsigned target, unsigned lun)
{
	static const struct virtio_scsi_event forms[] = {
		[SCSI_LUN_ADDED] = { VIRTIO_SCSI_T_TRANSPORT_RESET,
				     .reason = VIRTIO_SCSI_EVT_RESET_RESCAN },
		[SCSI_LUN_REMOVED] = { VIRTIO_SCSI_T_TRANSPORT_RESET,
				       .reason = VIRTIO_SCSI_EVT_RESET_REMOVED },
		[SCSI_LUN_RESIZED] = { VIRTIO_SCSI_T_PARAM_CHANGE, .reason = CAPACITY_CHANGED },
	};
	struct scsi_ctrlr *scsi = arg;
	struct pending_event *pending;

	/* A VM that comes later scans for itself. */
	if (!scsi->ctrlr.session)
		return;
	if (scsi->event_count == MAX_PENDING_EVENTS) {
		if (!scsi->events_missed)
			log_warning("%s: the guest does not take news of its disks, and will be "
				    "told to rescan",
				    scsi->ctrlr.name);
		scsi->events_missed = true;
		return;
	}
	pending = xalloc(sizeof(*pending));
	pending->event = forms[event];
	/* Linux takes these bytes as they are, so they are as REPORT LUNS has them. */
	memcpy(pending->event.lun, (uint8_t[]){ 1, target, 0, lun }, 4);
	STAILQ_INSERT_TAIL(&scsi->events, pending, link);
	scsi->event_count++;
	virtio_scsi_deliver_events(scsi);
}

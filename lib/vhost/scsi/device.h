/* The virtio-scsi device, shared by its three kinds of queue. */
#pragma once

#include <linux/virtio_scsi.h>

#include "vhost/user/ctrlr.h"

enum {
	SCSI_CONTROL_QUEUE,
	SCSI_EVENT_QUEUE,
	SCSI_FIRST_REQUEST_QUEUE,
};

struct scsi_ctrlr {
	struct vhost_ctrlr ctrlr;
	struct scsi_port *port;
	/* Not the controller's workqueue, which may be waiting for the control queue to drain. */
	struct workqueue management;

	/* Control. Kept until the guest has a buffer for them, through pauses too. */
	STAILQ_HEAD(, pending_event) events;
	unsigned event_count;
	bool events_missed;
};

static inline struct scsi_ctrlr *scsi_ctrlr_of(struct vhost_ctrlr *ctrlr)
{
	return container_of(ctrlr, struct scsi_ctrlr, ctrlr);
}

/* Returns false for an address that no target can have. */
static inline bool virtio_scsi_decode_lun(const uint8_t address[8], unsigned *target, unsigned *lun)
{
	*target = address[1];
	*lun = (address[2] << 8 | address[3]) & 0x3fff;
	return address[0] == 1 && (address[2] == 0 || (address[2] & 0xc0) == 0x40);
}

extern const struct vq_handler virtio_scsi_command_handler;
extern const struct vq_handler virtio_scsi_control_handler;
extern const struct vq_handler virtio_scsi_event_handler;

scsi_note_fn virtio_scsi_note_of;

/* Control. */
scsi_event_fn virtio_scsi_post_event;
void virtio_scsi_deliver_events(struct scsi_ctrlr *scsi);
void virtio_scsi_forget_events(struct scsi_ctrlr *scsi);

/* Connecting, starting and stopping a device, in QEMU's order. */
#include <linux/vhost_types.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_config.h>
#include <linux/virtio_scsi.h>
#include <stdlib.h>
#include <sys/eventfd.h>

#include "vm.h"

#define SCSI_FEATURES (BIT(VIRTIO_SCSI_F_HOTPLUG) | BIT(VIRTIO_SCSI_F_CHANGE))
#define BLK_FEATURES                                                                               \
	(BIT(VIRTIO_BLK_F_SEG_MAX) | BIT(VIRTIO_BLK_F_RO) | BIT(VIRTIO_BLK_F_BLK_SIZE) |           \
	 BIT(VIRTIO_BLK_F_FLUSH) | BIT(VIRTIO_BLK_F_MQ) | BIT(VIRTIO_BLK_F_DISCARD))

struct offer {
	uint64_t features;
	uint64_t protocol_features;
};

/* ---- Negotiation ---- */

static int hear_offer(struct frontend *frontend, struct offer *offer, struct error *error)
{
	struct wire *wire = &frontend->wire;
	int result =
		frontend_wire_open(wire, frontend->socket_path, frontend->config.timeout_ms, error);

	if (result)
		return result;
	offer->features = frontend_wire_ask_u64(wire, WIRE_GET_FEATURES);
	if (!wire->failure && !(offer->features & WIRE_F_PROTOCOL_FEATURES))
		return fail(error, ENOTSUP, "the back end lacks vhost-user's protocol features");
	offer->protocol_features = frontend_wire_ask_u64(wire, WIRE_GET_PROTOCOL_FEATURES);
	return frontend_wire_check(wire, error);
}

static int choose_features(struct frontend *frontend, const struct offer *offer,
			   struct error *error)
{
	struct frontend_config *config = &frontend->config;
	bool has_config_space = offer->protocol_features & WIRE_PROTOCOL_CONFIG;
	bool blk = config->device == FRONTEND_DETECT ? has_config_space
						     : config->device == FRONTEND_BLK;
	uint64_t wanted = WIRE_F_PROTOCOL_FEATURES | BIT(VIRTIO_F_VERSION_1) |
			  (blk ? BLK_FEATURES : SCSI_FEATURES) |
			  (config->indirect ? BIT(VIRTIO_RING_F_INDIRECT_DESC) : 0) |
			  (config->event_idx ? BIT(VIRTIO_RING_F_EVENT_IDX) : 0) |
			  (config->protection ? BIT(VIRTIO_SCSI_F_T10_PI) : 0) |
			  (config->dirty_log ? BIT(VHOST_F_LOG_ALL) : 0);

	frontend->features = offer->features & wanted;
	frontend->protocol_features =
		offer->protocol_features &
		(WIRE_PROTOCOL_MQ | WIRE_PROTOCOL_LOG_SHMFD | (blk ? WIRE_PROTOCOL_CONFIG : 0) |
		 (config->inflight ? WIRE_PROTOCOL_INFLIGHT : 0));
	frontend->ring_count = config->queues + (blk ? 0 : SCSI_FIRST_REQUEST_RING);
	config->device = blk ? FRONTEND_BLK : FRONTEND_SCSI;
	config->indirect = frontend->features & BIT(VIRTIO_RING_F_INDIRECT_DESC);
	config->event_idx = frontend->features & BIT(VIRTIO_RING_F_EVENT_IDX);
	config->inflight = frontend->protocol_features & WIRE_PROTOCOL_INFLIGHT;

	if (blk && !has_config_space)
		return fail(error, ENOTSUP, "the back end is no vhost-user-blk device");
	if (config->protection && (blk || !(frontend->features & BIT(VIRTIO_SCSI_F_T10_PI))))
		return fail(error, ENOTSUP, "the back end does not carry protection information");
	if (config->dirty_log && !(frontend->features & BIT(VHOST_F_LOG_ALL) &&
				   frontend->protocol_features & WIRE_PROTOCOL_LOG_SHMFD))
		return fail(error, ENOTSUP, "the back end keeps no dirty log");
	return 0;
}

/* ---- Starting ---- */

static void send_state(struct wire *wire, enum wire_message message, unsigned ring, unsigned value)
{
	struct vhost_vring_state state = { ring, value };

	frontend_wire_send(wire, message, &state, sizeof(state), -1);
}

static int take_ownership(struct frontend *frontend, struct error *error)
{
	struct wire *wire = &frontend->wire;
	uint64_t most_rings = frontend->ring_count - frontend->config.queues + 1;

	frontend_wire_send_u64(wire, WIRE_SET_PROTOCOL_FEATURES, frontend->protocol_features, -1);
	if (frontend->protocol_features & WIRE_PROTOCOL_MQ)
		most_rings = frontend_wire_ask_u64(wire, WIRE_GET_QUEUE_NUM);
	if (!wire->failure && frontend->ring_count > most_rings)
		return fail(error, ENOTSUP, "the back end has only %lu rings; use fewer queues",
			    most_rings);
	frontend_wire_send(wire, WIRE_SET_OWNER, NULL, 0, -1);
	for (unsigned i = 0; i < frontend->ring_count; i++) {
		frontend_wire_send_u64(wire, WIRE_SET_VRING_CALL, i, frontend->rings[i].call_fd);
		frontend_wire_send_u64(wire, WIRE_SET_VRING_ERR, i, frontend->rings[i].error_fd);
	}
	return 0;
}

static void send_inflight(struct frontend *frontend)
{
	struct wire_inflight *inflight = &frontend->inflight;
	struct wire *wire = &frontend->wire;

	if (frontend->inflight_fd < 0) {
		*inflight = (struct wire_inflight){ .rings = frontend->ring_count,
						    .ring_size = frontend->ring_size };
		frontend_wire_send(wire, WIRE_GET_INFLIGHT_FD, inflight, sizeof(*inflight), -1);
		frontend->inflight_fd = frontend_wire_receive(wire, inflight, sizeof(*inflight));
	}
	frontend_wire_send(wire, WIRE_SET_INFLIGHT_FD, inflight, sizeof(*inflight),
			   frontend->inflight_fd);
}

static void send_memory_table(struct frontend *frontend)
{
	/* The count of regions; then guest address, size, our address and file offset. */
	uint64_t table[] = { 1, 0, frontend->memory_bytes, (uintptr_t)frontend->memory, 0 };

	frontend_wire_send(&frontend->wire, WIRE_SET_MEM_TABLE, table, sizeof(table),
			   frontend->memory_fd);
}

static void send_ring(struct frontend *frontend, unsigned index)
{
	struct frontend_queue *queue = &frontend->rings[index];
	struct wire *wire = &frontend->wire;
	struct vhost_vring_addr addresses = {
		.index = index,
		.flags = frontend->config.dirty_log << VHOST_VRING_F_LOG,
		.desc_user_addr = (uintptr_t)queue->ring.desc,
		.used_user_addr = (uintptr_t)queue->ring.used,
		.avail_user_addr = (uintptr_t)queue->ring.avail,
		.log_guest_addr = frontend_guest_address(frontend, queue->ring.used),
	};

	send_state(wire, WIRE_SET_VRING_NUM, index, frontend->ring_size);
	send_state(wire, WIRE_SET_VRING_BASE, index, frontend_used_index(queue));
	frontend_wire_send(wire, WIRE_SET_VRING_ADDR, &addresses, sizeof(addresses), -1);
	frontend_wire_send_u64(wire, WIRE_SET_VRING_KICK, index, queue->kick_fd);
}

static void send_log(struct frontend *frontend)
{
	uint64_t extent[] = { frontend->log_bytes, 0 };

	frontend_wire_send(&frontend->wire, WIRE_SET_LOG_BASE, extent, sizeof(extent),
			   frontend->log_fd);
	frontend_wire_receive(&frontend->wire, extent, sizeof(extent));
}

static void send_enable(struct frontend *frontend, bool enabled)
{
	for (unsigned i = 0; i < frontend->ring_count; i++)
		send_state(&frontend->wire, WIRE_SET_VRING_ENABLE, i, enabled);
}

static int start(struct frontend *frontend, struct error *error)
{
	struct wire *wire = &frontend->wire;
	int result = take_ownership(frontend, error);

	if (result)
		return result;
	frontend_wire_send_u64(wire, WIRE_SET_FEATURES, frontend->features, -1);
	if (frontend->config.inflight)
		send_inflight(frontend);
	frontend_wire_send_u64(wire, WIRE_SET_FEATURES, frontend->features, -1);
	send_memory_table(frontend);
	for (unsigned i = 0; i < frontend->ring_count; i++)
		send_ring(frontend, i);
	if (frontend->config.dirty_log)
		send_log(frontend);
	send_enable(frontend, true);
	for (unsigned i = 0; i < frontend->ring_count; i++)
		frontend_wire_send_u64(wire, WIRE_SET_VRING_CALL, i, frontend->rings[i].call_fd);
	/* Its answer shows that all before it was accepted. */
	frontend_wire_ask_u64(wire, WIRE_GET_FEATURES);
	for (unsigned i = 0; i < frontend->ring_count; i++)
		eventfd_write(frontend->rings[i].kick_fd, 1);
	return frontend_wire_check(wire, error);
}

/* ---- The life cycle ---- */

struct frontend *frontend_open(const char *socket_path, const struct frontend_config *config,
			       struct error *error)
{
	struct frontend *frontend = xalloc(sizeof(*frontend));
	struct offer offer;

	frontend->config = *config;
	frontend->socket_path = xstrdup(socket_path);
	frontend->memory_fd = frontend->inflight_fd = frontend->log_fd = -1;
	if (hear_offer(frontend, &offer, error) || choose_features(frontend, &offer, error) ||
	    frontend_memory_create(frontend, error) || start(frontend, error)) {
		frontend_close(frontend);
		return NULL;
	}
	return frontend;
}

static int resume(struct frontend *frontend, struct error *error)
{
	struct offer offer;
	int result = hear_offer(frontend, &offer, error);

	if (result)
		return result;
	if (frontend->features & ~offer.features ||
	    frontend->protocol_features & ~offer.protocol_features)
		return fail(error, ENOTSUP, "the new back end lacks features that are in use");
	return start(frontend, error);
}

int frontend_reconnect(struct frontend *frontend, struct error *error)
{
	int result;

	frontend_wire_close(&frontend->wire);
	result = resume(frontend, error);
	if (result)
		frontend_wire_close(&frontend->wire);
	return result;
}

int frontend_stop(struct frontend *frontend, struct error *error)
{
	struct wire *wire = &frontend->wire;

	send_enable(frontend, false);
	for (unsigned i = 0; i < frontend->ring_count; i++) {
		const struct frontend_queue *queue = &frontend->rings[i];
		struct vhost_vring_state taken;

		send_state(wire, WIRE_GET_VRING_BASE, i, 0);
		frontend_wire_receive(wire, &taken, sizeof(taken));
		if (!wire->failure &&
		    (taken.num != queue->next_avail || frontend_used_index(queue) != taken.num))
			return fail(error, EPROTO,
				    "ring %u was given requests up to index %u, but the back end "
				    "took them up to %u and completed them up to %u",
				    i, queue->next_avail, taken.num, frontend_used_index(queue));
	}
	return frontend_wire_check(wire, error);
}

void frontend_close(struct frontend *frontend)
{
	frontend_wire_close(&frontend->wire);
	frontend_memory_free(frontend);
	free(frontend->socket_path);
	free(frontend);
}

const struct frontend_config *frontend_config(const struct frontend *frontend)
{
	return &frontend->config;
}

int frontend_socket(const struct frontend *frontend)
{
	return frontend->wire.socket;
}

struct frontend_queue *frontend_queue(struct frontend *frontend, unsigned index)
{
	return &frontend->rings[frontend->ring_count - frontend->config.queues + index];
}

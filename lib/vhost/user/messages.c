/* What each vhost-user message means. One that breaks the protocol ends the connection. */
#include <fcntl.h>
#include <inttypes.h>
#include <linux/virtio_config.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include "ctrlr.h"
#include "vscsi/bdev/loss.h"

#define COMMON_FEATURES                                                                            \
	(BIT(VHOST_F_LOG_ALL) | BIT(VIRTIO_F_ANY_LAYOUT) | BIT(VIRTIO_RING_F_INDIRECT_DESC) |      \
	 BIT(VIRTIO_RING_F_EVENT_IDX) | BIT(VHOST_F_PROTOCOL_FEATURES) | BIT(VIRTIO_F_VERSION_1))
#define COMMON_PROTOCOL_FEATURES                                                                   \
	(BIT(VHOST_PROTOCOL_MQ) | BIT(VHOST_PROTOCOL_LOG_SHMFD) | BIT(VHOST_PROTOCOL_REPLY_ACK) |  \
	 BIT(VHOST_PROTOCOL_INFLIGHT_SHMFD) | BIT(VHOST_PROTOCOL_MEM_SLOTS) |                      \
	 BIT(VHOST_PROTOCOL_DEVICE_STATE))

#define REPLIED		    1
#define MMIO_CONFIG_OFFSET  0x100
#define MEMORY_HEADER_BYTES offsetof(union vhost_payload, memory.regions)
#define CONFIG_HEADER_BYTES offsetof(union vhost_payload, config.bytes)

struct exchange {
	struct session *session;
	struct vhost_message *message;
	union vhost_payload *payload;
	struct queue *queue; /* the one that the message is about, if any */
	struct error *error;
};

static int reply(struct exchange *exchange, size_t bytes)
{
	exchange->message->header.size = bytes;
	return REPLIED;
}

static int reply_u64(struct exchange *exchange, uint64_t value)
{
	exchange->payload->u64 = value;
	return reply(exchange, sizeof(value));
}

/* For a message with no reply of its own. */
static int acknowledge(struct exchange *exchange, bool failed)
{
	return exchange->message->header.flags & VHOST_FLAG_NEED_REPLY ? reply_u64(exchange, failed)
								       : 0;
}

static int ignore(struct exchange *exchange)
{
	return 0;
}

/* ---- Features ---- */

static uint64_t offered_features(struct session *session)
{
	return COMMON_FEATURES | session->ctrlr->type->features(session->ctrlr);
}

static uint64_t offered_protocol_features(const struct session *session)
{
	return COMMON_PROTOCOL_FEATURES | session->ctrlr->type->protocol_features;
}

static int get_features(struct exchange *exchange)
{
	return reply_u64(exchange, offered_features(exchange->session));
}

static int set_features(struct exchange *exchange)
{
	struct session *session = exchange->session;
	uint64_t features = exchange->payload->u64, unknown = features & ~offered_features(session);

	if (unknown)
		return fail(exchange->error, EINVAL,
			    "Features %#" PRIx64 " were not offered. Leave the QEMU device's "
			    "packed and iommu_platform options off.",
			    unknown);
	if (features & ~session->features & BIT(VHOST_F_LOG_ALL))
		session->ctrlr->type->notify(session->ctrlr, DEVICE_MIGRATING);
	session->features = features;
	return 0;
}

static int get_protocol_features(struct exchange *exchange)
{
	return reply_u64(exchange, offered_protocol_features(exchange->session));
}

static int set_protocol_features(struct exchange *exchange)
{
	uint64_t unknown = exchange->payload->u64 & ~offered_protocol_features(exchange->session);

	if (unknown)
		return fail(exchange->error, EINVAL,
			    "Protocol features %#" PRIx64 " were not offered.", unknown);
	exchange->session->protocol_features = exchange->payload->u64;
	return 0;
}

static int get_queue_num(struct exchange *exchange)
{
	return reply_u64(exchange,
			 MAX_QUEUES - exchange->session->ctrlr->type->first_request_queue);
}

static int reset_owner(struct exchange *exchange)
{
	for (unsigned i = 0; i < exchange->session->queue_count; i++)
		exchange->session->queues[i]->started = false;
	session_suspend_if_stopped(exchange->session);
	return 0;
}

/* ---- Memory ---- */

static int set_mem_table(struct exchange *exchange)
{
	struct vhost_message *message = exchange->message;
	uint32_t count = exchange->payload->memory.count;

	if (count != message->fd_count ||
	    message->header.size < MEMORY_HEADER_BYTES + count * sizeof(struct vhost_region))
		return fail(exchange->error, EINVAL,
			    "A table of %u memory regions came with %u files, in %u bytes.", count,
			    message->fd_count, message->header.size);
	return guest_memory_replace(&exchange->session->memory, exchange->payload->memory.regions,
				    message->fds, count, exchange->error);
}

static int get_max_mem_slots(struct exchange *exchange)
{
	return reply_u64(exchange, MAX_GUEST_REGIONS);
}

static int add_mem_reg(struct exchange *exchange)
{
	return guest_memory_add(&exchange->session->memory, exchange->payload->memory.regions,
				exchange->message->fds[0], exchange->error);
}

static int rem_mem_reg(struct exchange *exchange)
{
	return guest_memory_remove(&exchange->session->memory, exchange->payload->memory.regions,
				   exchange->error);
}

static int replace_map(struct exchange *exchange, struct shared_map **map, uint64_t offset,
		       uint64_t bytes)
{
	if (*map)
		shared_map_close(*map);
	*map = shared_map_open(exchange->message->fds[0], offset, bytes, exchange->error);
	if (!*map)
		return -EINVAL;
	(*map)->also_set = &exchange->session->shares_lost;
	return 0;
}

/* The protocol gives the reply no content. QEMU takes any, and rust-vmm wants the request's. */
static int set_log_base(struct exchange *exchange)
{
	return replace_map(exchange, &exchange->session->dirty_log,
			   exchange->payload->log.file_offset, exchange->payload->log.bytes)
		       ?: reply(exchange, sizeof(exchange->payload->log));
}

/* ---- In-flight records ---- */

static int check_inflight_shape(struct exchange *exchange)
{
	const struct vhost_inflight_area *area = &exchange->payload->inflight;

	if (!area->queue_count || area->queue_count > MAX_QUEUES || !area->queue_size ||
	    area->queue_size > VQ_MAX_SIZE)
		return fail(exchange->error, EINVAL,
			    "There can be no in-flight records for %u queues of size %u.",
			    area->queue_count, area->queue_size);
	return 0;
}

static int get_inflight_fd(struct exchange *exchange)
{
	struct vhost_message *message = exchange->message;
	int fd = check_inflight_shape(exchange)
			 ?: inflight_create_file(&exchange->payload->inflight, exchange->error);

	if (fd < 0)
		return fd;
	message->fds[message->fd_count++] = fd;
	message->sends_fd = true;
	return REPLIED;
}

static bool has_been_used(const struct session *session)
{
	size_t stride = inflight_queue_bytes(session->inflight_area.queue_size);

	for (unsigned i = 0; i < session->inflight_area.queue_count; i++)
		if (((inflight_t *)(session->inflight->start + i * stride))->version)
			return true;
	return false;
}

static int set_inflight_fd(struct exchange *exchange)
{
	const struct vhost_inflight_area *area = &exchange->payload->inflight;
	struct session *session = exchange->session;
	bool first = !session->inflight;

	if (check_inflight_shape(exchange))
		return -EINVAL;
	if (area->bytes < area->queue_count * inflight_queue_bytes(area->queue_size) ||
	    area->file_offset % alignof(struct inflight_queue))
		return fail(exchange->error, EINVAL,
			    "The in-flight records are too short for their queues, or misaligned.");
	if (replace_map(exchange, &session->inflight, area->file_offset, area->bytes))
		return -EINVAL;
	session->inflight_area = *area;
	if (first && has_been_used(session))
		session->ctrlr->type->notify(session->ctrlr, DEVICE_RECONNECTED);
	return 0;
}

/* ---- Queues ---- */

static int set_vring_num(struct exchange *exchange)
{
	unsigned size = exchange->payload->state.num;

	if (size == 0 || size > VQ_MAX_SIZE || !powerof2(size))
		return fail(exchange->error, EINVAL,
			    "A ring's size must be a power of two up to %d, not %u.", VQ_MAX_SIZE,
			    size);
	exchange->queue->size = size;
	return 0;
}

static int set_vring_addr(struct exchange *exchange)
{
	exchange->queue->address = exchange->payload->address;
	exchange->queue->has_address = true;
	return 0;
}

static int set_vring_base(struct exchange *exchange)
{
	struct session *session = exchange->session;
	struct queue *queue = exchange->queue;
	uint16_t base = exchange->payload->state.num;
	/* A paused queue goes on where it stopped. Another base is our only sign of a reset. */
	bool reset = queue->has_run && base != queue->base && !session_is_running(session);

	queue->base = base;
	if (reset) {
		for (unsigned i = 0; i < session->queue_count; i++)
			session->queues[i]->has_run = false;
		session->ctrlr->type->notify(session->ctrlr, DEVICE_RESET);
	}
	return 0;
}

static int get_vring_base(struct exchange *exchange)
{
	exchange->queue->started = exchange->queue->awaits_enable = false;
	exchange->queue->reactor = NO_REACTOR;
	session_suspend_if_stopped(exchange->session);
	exchange->payload->state.num = exchange->queue->base;
	return REPLIED;
}

static int set_vring_enable(struct exchange *exchange)
{
	exchange->queue->enabled = exchange->payload->state.num;
	exchange->queue->awaits_enable = false;
	if (!exchange->queue->enabled) {
		session_stop_queue(exchange->session, exchange->queue);
		/* cloud-hypervisor may say no more than this before its VM runs on another host. */
		session_suspend_if_stopped(exchange->session);
	}
	return 0;
}

/* Anything else could make a reactor wait. */
static bool is_eventfd(int fd)
{
	static const char expected[] = "anon_inode:[eventfd]";
	char path[32], target[sizeof(expected)];

	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	return readlink(path, target, sizeof(target)) == sizeof(expected) - 1 &&
	       !memcmp(target, expected, sizeof(expected) - 1);
}

/* The old descriptor goes back into the message, to be closed once no reactor uses it. */
static void swap_fd(struct vhost_message *message, int *kept)
{
	int old = *kept;

	*kept = message->fd_count ? message->fds[0] : -1;
	message->fds[0] = old;
	message->fd_count = 1;
}

static int swap_eventfd(struct exchange *exchange, int *kept)
{
	struct vhost_message *message = exchange->message;
	struct queue *queue = exchange->queue;

	if (message->fd_count != !(exchange->payload->u64 & VHOST_VRING_NO_FD) ||
	    (message->fd_count &&
	     (!is_eventfd(message->fds[0]) || fcntl(message->fds[0], F_SETFL, O_NONBLOCK))))
		return fail(exchange->error, EINVAL,
			    "A queue's notifier is missing, or is not an eventfd.");
	swap_fd(message, kept);
	if (queue->vq)
		vq_set_eventfds(queue->vq, queue->call_fd, queue->error_fd);
	return 0;
}

static bool has_started_queue(const struct session *session)
{
	for (unsigned i = 0; i < session->queue_count; i++)
		if (session->queues[i]->started)
			return true;
	return false;
}

/* The VM may come from a daemon whose last flush failed. */
static void reread_losses(struct vhost_ctrlr *ctrlr)
{
	struct bdev **disks, *disk;
	unsigned count = 0;

	for (const void *cursor = NULL; ctrlr->type->next_disk(ctrlr, &cursor);)
		count++;
	disks = xalloc(count * sizeof(struct bdev *));
	count = 0;
	for (const void *cursor = NULL; (disk = ctrlr->type->next_disk(ctrlr, &cursor));)
		disks[count++] = disk;
	bdev_reread_losses(disks, count);
	free(disks);
}

static int set_vring_kick(struct exchange *exchange)
{
	if (!has_started_queue(exchange->session))
		reread_losses(exchange->session->ctrlr);
	exchange->queue->started = true;
	exchange->queue->awaits_enable = !exchange->queue->enabled;
	return swap_eventfd(exchange, &exchange->queue->kick_fd);
}

static int set_vring_call(struct exchange *exchange)
{
	return swap_eventfd(exchange, &exchange->queue->call_fd);
}

static int set_vring_err(struct exchange *exchange)
{
	return swap_eventfd(exchange, &exchange->queue->error_fd);
}

/* ---- Configuration space ---- */

static int set_backend_req_fd(struct exchange *exchange)
{
	int domain;

	if (exchange->message->fd_count &&
	    (getsockopt(exchange->message->fds[0], SOL_SOCKET, SO_DOMAIN, &domain,
			&(socklen_t){ sizeof(domain) }) ||
	     domain != AF_UNIX))
		return fail(exchange->error, EINVAL,
			    "The channel for the back end's requests is not a UNIX socket.");
	swap_fd(exchange->message, &exchange->session->backend_fd);
	return 0;
}

static int check_config_size(struct exchange *exchange)
{
	uint32_t size = exchange->payload->config.size, sent = exchange->message->header.size;

	return sent == CONFIG_HEADER_BYTES + size
		       ? 0
		       : fail(exchange->error, EINVAL,
			      "%u bytes of configuration cannot be in a message of %u.", size,
			      sent);
}

/* The bytes that the message is about, within `window`. NULL if they lie outside it. */
static const uint8_t *find_config(struct exchange *exchange, uint8_t window[VHOST_CONFIG_WINDOW])
{
	struct vhost_ctrlr *ctrlr = exchange->session->ctrlr;
	uint64_t offset = exchange->payload->config.offset;

	if (offset + exchange->payload->config.size > VHOST_CONFIG_WINDOW)
		return NULL;
	ctrlr->type->read_config(ctrlr, window);
	/* Until 2026, cloud-hypervisor asked for the start by its offset in an MMIO device. */
	return offset == MMIO_CONFIG_OFFSET ? window : window + offset;
}

static int get_config(struct exchange *exchange)
{
	uint8_t window[VHOST_CONFIG_WINDOW] = { 0 };
	const uint8_t *config;

	if (check_config_size(exchange))
		return -EINVAL;
	config = find_config(exchange, window);
	if (!config)
		return reply(exchange, 0); /* which means failure */
	memcpy(exchange->payload->config.bytes, config, exchange->payload->config.size);
	return REPLIED;
}

/* crosvm passes on whatever its guest writes. No field can change. */
static int set_config(struct exchange *exchange)
{
	uint32_t offset = exchange->payload->config.offset, size = exchange->payload->config.size;
	uint8_t window[VHOST_CONFIG_WINDOW] = { 0 };
	const uint8_t *config;

	if (check_config_size(exchange))
		return -EINVAL;
	config = find_config(exchange, window);
	if (config && !memcmp(exchange->payload->config.bytes, config, size))
		return 0;
	log_warning("%s: the guest cannot change its device's configuration at offset %u",
		    exchange->session->ctrlr->name, offset);
	return acknowledge(exchange, true);
}

/* ---- Snapshots ---- */

/* A stopped device has no state outside its rings and its disks, so what is saved is empty. */
static int set_device_state_fd(struct exchange *exchange)
{
	uint32_t direction = exchange->payload->transfer.direction;
	bool failed = direction > VHOST_STATE_LOAD ||
		      exchange->payload->transfer.phase != VHOST_STATE_STOPPED;

	if (!failed && direction == VHOST_STATE_LOAD)
		swap_fd(exchange->message, &exchange->session->state_fd);
	return reply_u64(exchange, VHOST_STATE_NO_FD | failed);
}

static int check_device_state(struct exchange *exchange)
{
	struct session *session = exchange->session;
	int bytes = 0;

	if (session->state_fd >= 0 && !ioctl(session->state_fd, FIONREAD, &bytes) && bytes)
		log_error("%s: the VM's snapshot is refused, as another kind of back end made it",
			  session->ctrlr->name);
	swap_fd(exchange->message, &session->state_fd);
	return reply_u64(exchange, bytes != 0);
}

/* ---- Dispatch ---- */

enum trait {
	QUEUE_IN_STATE = 1 << 0, /* where the message names its queue */
	QUEUE_IN_U64 = 1 << 1,
	STOPS_QUEUE = 1 << 2,
	STOPS_ALL = 1 << 3,
	NEEDS_FD = 1 << 4,
	MAY_HAVE_FDS = 1 << 5,
	CHANGES_MEMORY = 1 << 6, /* perhaps as one step of several */
};

struct message_type {
	const char *name;
	int (*handle)(struct exchange *exchange);
	size_t least_bytes;
	unsigned traits;
};

#define U64				  sizeof(uint64_t)
#define STATE				  sizeof(struct vhost_vring_state)
#define ONE_REGION			  (MEMORY_HEADER_BYTES + sizeof(struct vhost_region))
#define INFLIGHT			  (offsetof(struct vhost_inflight_area, queue_size) + sizeof(uint16_t))
#define TYPE(name, handle, bytes, traits) [REQUEST_##name] = { #name, handle, bytes, traits }

static const struct message_type types[] = {
	TYPE(GET_FEATURES, get_features, 0, 0),
	TYPE(SET_FEATURES, set_features, U64, STOPS_ALL),
	TYPE(SET_OWNER, ignore, 0, 0),
	TYPE(RESET_OWNER, reset_owner, 0, STOPS_ALL),
	TYPE(SET_MEM_TABLE, set_mem_table, MEMORY_HEADER_BYTES, STOPS_ALL | MAY_HAVE_FDS),
	TYPE(SET_LOG_BASE, set_log_base, 2 * U64, STOPS_ALL | NEEDS_FD),
	TYPE(SET_LOG_FD, ignore, 0, MAY_HAVE_FDS),
	TYPE(SET_VRING_NUM, set_vring_num, STATE, QUEUE_IN_STATE | STOPS_QUEUE),
	TYPE(SET_VRING_ADDR, set_vring_addr, sizeof(struct vhost_vring_addr),
	     QUEUE_IN_STATE | STOPS_QUEUE),
	TYPE(SET_VRING_BASE, set_vring_base, STATE, QUEUE_IN_STATE | STOPS_QUEUE),
	TYPE(GET_VRING_BASE, get_vring_base, STATE, QUEUE_IN_STATE | STOPS_QUEUE),
	TYPE(SET_VRING_KICK, set_vring_kick, U64, QUEUE_IN_U64 | STOPS_QUEUE | MAY_HAVE_FDS),
	TYPE(SET_VRING_CALL, set_vring_call, U64, QUEUE_IN_U64 | MAY_HAVE_FDS),
	TYPE(SET_VRING_ERR, set_vring_err, U64, QUEUE_IN_U64 | MAY_HAVE_FDS),
	TYPE(GET_PROTOCOL_FEATURES, get_protocol_features, 0, 0),
	TYPE(SET_PROTOCOL_FEATURES, set_protocol_features, U64, 0),
	TYPE(GET_QUEUE_NUM, get_queue_num, 0, 0),
	TYPE(SET_VRING_ENABLE, set_vring_enable, STATE, QUEUE_IN_STATE),
	TYPE(SET_BACKEND_REQ_FD, set_backend_req_fd, 0, NEEDS_FD),
	TYPE(GET_CONFIG, get_config, CONFIG_HEADER_BYTES, 0),
	TYPE(SET_CONFIG, set_config, CONFIG_HEADER_BYTES, 0),
	TYPE(GET_INFLIGHT_FD, get_inflight_fd, INFLIGHT, 0),
	TYPE(SET_INFLIGHT_FD, set_inflight_fd, INFLIGHT, STOPS_ALL | NEEDS_FD),
	TYPE(GET_MAX_MEM_SLOTS, get_max_mem_slots, 0, 0),
	TYPE(ADD_MEM_REG, add_mem_reg, ONE_REGION, STOPS_ALL | NEEDS_FD | CHANGES_MEMORY),
	TYPE(REM_MEM_REG, rem_mem_reg, ONE_REGION, STOPS_ALL | MAY_HAVE_FDS | CHANGES_MEMORY),
	TYPE(SET_DEVICE_STATE_FD, set_device_state_fd, U64, NEEDS_FD),
	TYPE(CHECK_DEVICE_STATE, check_device_state, 0, 0),
};

static int check_form(const struct vhost_message *message, struct error *error)
{
	const struct vhost_header *header = &message->header;
	const struct message_type *type;

	if ((header->flags & VHOST_FLAG_VERSION_MASK) != VHOST_FLAG_VERSION)
		return fail(error, EPROTO, "The front end does not speak vhost-user version 1.");
	if (header->request >= ARRAY_SIZE(types) || !types[header->request].handle)
		return fail(error, EPROTO, "Message %u is not supported.", header->request);
	type = &types[header->request];
	if (header->size < type->least_bytes || header->size > sizeof(message->payload))
		return fail(error, EPROTO, "%s cannot be %u bytes long.", type->name, header->size);
	if (message->lost_fds)
		return fail(error, EMFILE,
			    "%s came with over %d files, or the daemon may open no more.",
			    type->name, VHOST_MAX_FDS);
	if (!(type->traits & MAY_HAVE_FDS) && message->fd_count != !!(type->traits & NEEDS_FD))
		return fail(error, EPROTO, "%s cannot come with %u files.", type->name,
			    message->fd_count);
	if ((type->traits & QUEUE_IN_STATE) && message->payload.state.index >= MAX_QUEUES)
		return fail(error, EPROTO, "There is no queue %u.", message->payload.state.index);
	return 0;
}

int session_handle(struct session *session, struct vhost_message *message, struct error *error)
{
	struct exchange exchange = { session, message, &message->payload, NULL, error };
	const struct message_type *type;
	int rc = check_form(message, error);

	if (rc)
		return rc;
	type = &types[message->header.request];
	log_debug(LOG_VHOST, "%s: %s %#" PRIx64, session->ctrlr->name, type->name,
		  message->payload.u64);
	if (type->traits & QUEUE_IN_STATE)
		exchange.queue = session_queue(session, message->payload.state.index);
	if (type->traits & QUEUE_IN_U64)
		exchange.queue =
			session_queue(session, message->payload.u64 & VHOST_VRING_INDEX_MASK);
	if (type->traits & STOPS_QUEUE)
		session_stop_queue(session, exchange.queue);
	if (type->traits & STOPS_ALL)
		session_stop_queues(session);

	rc = type->handle(&exchange);
	if (rc < 0 || session_start_queues(session, type->traits & CHANGES_MEMORY, error))
		return -EPROTO;
	if (rc != REPLIED)
		rc = acknowledge(&exchange, false);
	message->header.flags = VHOST_FLAG_VERSION | VHOST_FLAG_REPLY;
	return rc;
}

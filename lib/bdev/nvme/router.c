#include "router.h"

#include <stdlib.h>

/* How often requests look whether a controller has stopped, and how long a path is shunned. */
#define RECHECK_NS (50 * NS_PER_MS)

#define WRITING_OPS (BIT(BDEV_WRITE) | BIT(BDEV_UNMAP) | BIT(BDEV_WRITE_ZEROES))

/* The disk as one reactor uses it. */
struct router_port {
	alignas(CACHE_LINE) struct router *router;
	path_mask chosen; /* new requests take these */
	uint8_t current;  /* one of them */
	uint32_t turn_left;
	struct logged_write *slots;
	unsigned free_count;
	struct bdev_io_queue crowded; /* writes that wait for a slot */
	struct {
		struct nvme_channel *channel;
		counter_t outstanding;
	} paths[BDEV_NVME_MAX_PATHS];
	uint8_t free_slots[WRITE_LOG_SLOTS];
	struct routing routing;

	path_mask shunned;		 /* they have just failed a request */
	struct bdev_io_queue waiting;	 /* for a path, or behind an unanswered write */
	struct bdev_io_queue unanswered; /* writes, which keep their slots */
	struct timer timer;
};

/* A request's `tag`. */
union tag {
	uint32_t word;
	struct {
		uint8_t path;
		uint8_t slot;	    /* of a write */
		path_mask to_flush; /* after this path */
	};
};

static union tag tag_of(struct bdev_io *io)
{
	return (union tag){ bdev_io_scratch(io, struct nvme_request)->tag };
}

static bool is_write(const struct bdev_io *io)
{
	return WRITING_OPS & BIT(io->op);
}

/* ---- Choosing a path ---- */

path_mask routing_choose(const struct routing *routing, path_mask usable)
{
	path_mask best = usable & routing->optimized ?: usable;

	if (routing->policy.selector == BDEV_NVME_ACTIVE_PASSIVE)
		for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++)
			if (best & BIT(routing->order[i]))
				return BIT(routing->order[i]);
	return best;
}

static void choose_paths(struct router_port *port)
{
	port->chosen = routing_choose(&port->routing, port->routing.usable & ~port->shunned);
	port->current = port->chosen ? __builtin_ctz(port->chosen) : 0;
	port->turn_left = port->routing.policy.min_io;
}

static unsigned least_busy(const struct router_port *port)
{
	unsigned best = port->current;

	for (unsigned left = port->chosen; left; left &= left - 1)
		if (counter_read(&port->paths[__builtin_ctz(left)].outstanding) <
		    counter_read(&port->paths[best].outstanding))
			best = __builtin_ctz(left);
	return best;
}

static unsigned next_path(struct router_port *port)
{
	unsigned path = port->current;

	if (port->chosen == BIT(path))
		return path;
	if (port->routing.policy.selector == BDEV_NVME_QUEUE_DEPTH)
		return least_busy(port);
	if (--port->turn_left == 0) {
		port->turn_left = port->routing.policy.min_io;
		port->current = __builtin_ctz(port->chosen & ~(BIT(path + 1) - 1) ?: port->chosen);
	}
	return path;
}

/* ---- Sending ---- */

static void finish(struct nvme_request *request, uint16_t status);

static void log_write(struct router_port *port, struct nvme_request *request, union tag tag)
{
	const struct route *route = &port->routing.routes[tag.path];
	struct router *router = port->router;

	write_log_begin(&port->slots[tag.slot], request->lba, request->nblocks, route->controller,
			route->stop_ms);
	if (unlikely(!(router->written & BIT(tag.path))))
		router->written |= BIT(tag.path);
	/* A target that restarts loses its cache, and nothing tells that from a cut cable. */
	if (!router->write_back && request->opcode != nvme_cmd_dsm)
		request->control |= NVME_IO_FUA;
}

static void send(struct router_port *port, struct bdev_io *io, union tag tag)
{
	struct nvme_request *request = bdev_nvme_prepare(&port->router->commands, io);

	request->done = finish;
	request->tag = tag.word;
	if (is_write(io))
		log_write(port, request, tag);
	counter_add(&port->paths[tag.path].outstanding, 1);
	nvme_submit(port->paths[tag.path].channel, request);
}

static void send_flush(struct router_port *port, struct bdev_io *io, path_mask paths)
{
	send(port, io,
	     (union tag){ .path = __builtin_ctz(paths), .to_flush = paths & (paths - 1) });
}

/*
 * A flush covers only its own controller's writes. It is sent even after writes with FUA, because
 * some targets ignore that.
 */
COLD static enum bdev_result start_flush(struct router_port *port, struct bdev_io *io)
{
	path_mask written = port->router->written & port->routing.usable & ~port->shunned;
	path_mask paths = (written ?: BIT(port->current)) & port->routing.cached;

	if (!paths)
		return bdev_done(io, BDEV_OK);
	send_flush(port, io, paths);
	return BDEV_QUEUED;
}

static enum bdev_result keep(struct router_port *port, struct bdev_io_queue *queue,
			     struct bdev_io *io);

/* There is a path, and nothing to wait for. */
static enum bdev_result start(struct router_port *port, struct bdev_io *io)
{
	union tag tag = { 0 };

	if (unlikely(io->op == BDEV_FLUSH))
		return start_flush(port, io);
	if (is_write(io)) {
		if (unlikely(!port->free_count))
			return keep(port, &port->crowded, io);
		tag.slot = port->free_slots[--port->free_count];
	}
	tag.path = next_path(port);
	send(port, io, tag);
	return BDEV_QUEUED;
}

static void free_slot(struct router_port *port, struct bdev_io *io)
{
	write_log_end(&port->router->log, &port->slots[tag_of(io).slot]);
	port->free_slots[port->free_count++] = tag_of(io).slot;
}

/* ---- Waiting ---- */

static void recheck_soon(struct router_port *port)
{
	if (!port->timer.running)
		timer_start(&port->timer, reactor_now_ns() + RECHECK_NS);
}

COLD static enum bdev_result keep(struct router_port *port, struct bdev_io_queue *queue,
				  struct bdev_io *io)
{
	STAILQ_INSERT_TAIL(queue, io, link);
	bdev_cancel_watch(io->chan);
	if (port->router->log.unanswered)
		recheck_soon(port);
	return BDEV_QUEUED;
}

/* A VM that stops has its disks flushed. It may run on another host next, which has no such log. */
static enum write_conflict find_conflict(const struct router_port *port, struct bdev_io *io)
{
	const struct write_log *log = &port->router->log;

	if (io->op != BDEV_FLUSH)
		return write_log_find_conflict(log, io->device_lba, io->nblocks, reactor_now_ns());
	if (bdev_io_blocks_thread(io) &&
	    write_log_find_conflict(log, 0, INT64_MAX, reactor_now_ns()) == WRITE_MAY_LAND)
		return WRITE_MAY_LAND;
	return WRITE_NO_CONFLICT;
}

/* For a request that cannot be sent now. Sets its status if it need not wait. */
static bool may_end(const struct router_port *port, struct bdev_io *io)
{
	bool blocks_thread = bdev_io_blocks_thread(io);
	enum bdev_status status = port->chosen ? BDEV_OK : port->routing.without_path;

	/* With FUA, every write that has completed is durable already. */
	if (!port->chosen && blocks_thread && io->op == BDEV_FLUSH) {
		io->status = port->router->write_back ? BDEV_IO_ERROR : BDEV_OK;
		return true;
	}
	if (bdev_io_is_cancelled(io) || (!port->chosen && blocks_thread && port->routing.exiting))
		status = BDEV_CANCELLED;
	io->status = status;
	return status != BDEV_OK;
}

COLD static enum bdev_result start_or_wait(struct router_port *port, struct bdev_io *io)
{
	enum write_conflict conflict = find_conflict(port, io);

	if (conflict == WRITE_NO_CONFLICT && port->chosen)
		return start(port, io);
	if (conflict != WRITE_MAY_LAND && may_end(port, io))
		return BDEV_DONE;
	return keep(port, &port->waiting, io);
}

static void restart(struct router_port *port, struct bdev_io *io)
{
	if (start_or_wait(port, io) == BDEV_DONE)
		bdev_complete(io, io->status);
}

/* It must not even fail before its controller has stopped: its submitter would write again. */
static void restart_unanswered(struct router_port *port, struct bdev_io *io)
{
	union tag tag = tag_of(io);
	struct logged_write *slot = &port->slots[tag.slot];
	bool has_stopped = slot->stopped_ns <= reactor_now_ns();

	if (has_stopped && port->chosen) {
		slot->stopped_ns = WRITE_RESENT;
		tag.path = next_path(port);
		send(port, io, tag);
	} else if (has_stopped && may_end(port, io)) {
		free_slot(port, io);
		bdev_complete(io, io->status);
	} else {
		keep(port, &port->unanswered, io);
	}
}

static void restart_all(struct router_port *port, struct bdev_io_queue *queue,
			void (*restart_one)(struct router_port *, struct bdev_io *))
{
	struct bdev_io_queue batch = STAILQ_HEAD_INITIALIZER(batch);
	struct bdev_io *io;

	STAILQ_CONCAT(&batch, queue);
	while ((io = bdev_io_dequeue(&batch)))
		restart_one(port, io);
}

void router_resume(void *queue)
{
	struct router_port *port = queue;

	restart_all(port, &port->unanswered, restart_unanswered);
	restart_all(port, &port->crowded, restart);
	restart_all(port, &port->waiting, restart);
}

static void recheck(struct timer *timer)
{
	struct router_port *port = container_of(timer, struct router_port, timer);

	port->shunned = 0;
	choose_paths(port);
	router_resume(port);
}

FLAT enum bdev_result router_submit(void *queue, struct bdev_io *io)
{
	struct router_port *port = queue;

	if (unlikely(port->router->commands.missing_ops & BIT(io->op)))
		return bdev_done(io, BDEV_UNSUPPORTED);
	if (unlikely(!port->chosen || port->router->log.unanswered))
		return start_or_wait(port, io);
	return start(port, io);
}

/* ---- Completing ---- */

/* A namespace may have been detached from this controller alone. */
static bool is_path_error(uint16_t status)
{
	return status >> NVME_SCT_SHIFT == NVME_SCT_PATH || status == NVME_STATUS_NO_DEVICE;
}

/* The control side soon learns what is wrong with the path. Until then, others are tried. */
COLD static void fail_over(struct router_port *port, struct bdev_io *io, uint16_t status)
{
	struct logged_write *slot = &port->slots[tag_of(io).slot];

	port->shunned |= BIT(tag_of(io).path);
	choose_paths(port);
	recheck_soon(port);
	if (is_write(io) && status == NVME_STATUS_UNANSWERED)
		write_log_note_unanswered(&port->router->log, slot);
	if (is_write(io) && slot->stopped_ns != WRITE_SENT) {
		restart_unanswered(port, io);
		return;
	}
	if (is_write(io))
		free_slot(port, io);
	restart(port, io);
	restart_all(port, &port->crowded, restart);
}

/* If one of the remaining paths has failed meanwhile, the flush starts over. */
COLD static void continue_flush(struct router_port *port, struct bdev_io *io)
{
	path_mask paths = tag_of(io).to_flush;

	if (paths & ~port->routing.usable)
		restart(port, io);
	else
		send_flush(port, io, paths);
}

static FLAT void finish(struct nvme_request *request, uint16_t status)
{
	struct bdev_io *io = bdev_io_of_scratch(request);
	struct router_port *port = bdev_queue_of_channel(io->chan);
	union tag tag = tag_of(io);

	counter_add(&port->paths[tag.path].outstanding, -1);
	if (unlikely(status) && is_path_error(status)) {
		fail_over(port, io, status);
		return;
	}
	if (unlikely(tag.to_flush) && !status) {
		continue_flush(port, io);
		return;
	}
	if (is_write(io)) {
		free_slot(port, io);
		if (unlikely(!STAILQ_EMPTY(&port->crowded)))
			restart(port, bdev_io_dequeue(&port->crowded));
	}
	bdev_complete(io, likely(!status) ? BDEV_OK : bdev_nvme_translate(status));
}

/* ---- Control ---- */

struct change {
	struct router *router;
	const struct routing *routing;
};

static void apply(void *arg)
{
	const struct change *change = arg;
	struct router_port *port = &change->router->ports[reactor_self()];

	port->routing = *change->routing;
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		struct nvme_namespace *ns = port->routing.routes[i].ns;

		port->paths[i].channel = ns ? nvme_channel(ns, reactor_self()) : NULL;
	}
	choose_paths(port);
	router_resume(port);
}

void router_set(struct router *router, const struct routing *routing)
{
	reactors_call(apply, &(struct change){ router, routing });
}

bool router_uses_path(const struct router *router, unsigned index)
{
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++)
		if (counter_read(&router->ports[reactor].paths[index].outstanding))
			return true;
	return false;
}

void *router_port(struct router *router, unsigned reactor)
{
	return &router->ports[reactor];
}

void router_close_port(void *queue)
{
	timer_stop(&((struct router_port *)queue)->timer);
}

static void init_port(struct router_port *port, struct router *router, struct logged_write *slots)
{
	port->router = router;
	port->slots = slots;
	port->timer.expire = recheck;
	STAILQ_INIT(&port->crowded);
	STAILQ_INIT(&port->waiting);
	STAILQ_INIT(&port->unanswered);
	for (unsigned slot = WRITE_LOG_SLOTS; slot--;)
		port->free_slots[port->free_count++] = slot;
}

int router_open(struct router *router, const uuid_t storage, struct error *error)
{
	struct logged_write *blocks[MAX_REACTORS];
	int rc = write_log_open(&router->log, storage, blocks, error);

	router->ports = xalloc(reactor_count() * sizeof(*router->ports));
	for (unsigned reactor = 0; rc == 0 && reactor < reactor_count(); reactor++)
		init_port(&router->ports[reactor], router, blocks[reactor]);
	return rc;
}

void router_close(struct router *router)
{
	write_log_close(&router->log);
	free(router->ports);
}

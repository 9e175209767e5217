#include "router.h"

#include <stdlib.h>

/* How often requests look whether a controller has stopped, and how long a path is shunned. */
#define RECHECK_NS (50 * NS_PER_MS)

#define WRITING_OPS (BIT(BDEV_WRITE) | BIT(BDEV_UNMAP) | BIT(BDEV_WRITE_ZEROES))

/* Reservation commands are logged as writes to a block that no disk has. */
#define COMMAND_LBA  (INT64_MAX - 1)
#define COMMAND_SLOT (WRITE_LOG_SLOTS - 1)

/* One host's paths as one reactor uses them. */
struct host_paths {
	alignas(CACHE_LINE) path_mask chosen; /* new requests take these */
	path_mask shunned;		      /* they have just failed a request */
	uint8_t current;		      /* one of the chosen */
	uint32_t turn_left;
	struct nvme_channel *channels[BDEV_NVME_MAX_PATHS];
	struct routing routing;
};

/* The disk as one reactor uses it. */
struct router_port {
	alignas(CACHE_LINE) struct router *router;
	bool is_plain;	      /* host 0 is the only one, and has a path */
	uint16_t other_hosts; /* a bit for each */
	unsigned free_count;
	struct logged_write *slots;
	struct bdev_io_queue crowded; /* writes that wait for a slot */
	struct host_paths own;	      /* of host 0 */
	uint8_t free_slots[WRITE_LOG_SLOTS];
	counter_t outstanding[BDEV_MAX_HOSTS * BDEV_NVME_MAX_PATHS]; /* by route_of() */
	struct host_paths *others[BDEV_MAX_HOSTS];

	struct bdev_io_queue waiting;	 /* for a path, or behind an unanswered write */
	struct bdev_io_queue unanswered; /* writes, which keep their slots */
	struct timer timer;
};

/* A request's `tag`. */
union tag {
	uint32_t word;
	struct {
		uint8_t route;	    /* from route_of() */
		uint8_t slot;	    /* of a write */
		path_mask to_flush; /* after this path */
	};
};

static unsigned route_of(unsigned host, unsigned path)
{
	return host * BDEV_NVME_MAX_PATHS + path;
}

static union tag tag_of(struct bdev_io *io)
{
	return (union tag){ bdev_io_scratch(io, struct nvme_request)->tag };
}

static unsigned host_of(const struct bdev_io *io)
{
	return io->flags >> BDEV_HOST_SHIFT;
}

static struct host_paths *paths_of(struct router_port *port, unsigned host)
{
	return host ? port->others[host] : &port->own;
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

static void choose_paths(struct router_port *port, unsigned host)
{
	struct host_paths *paths = paths_of(port, host);

	paths->chosen = routing_choose(&paths->routing, paths->routing.usable & ~paths->shunned);
	paths->current = paths->chosen ? __builtin_ctz(paths->chosen) : 0;
	paths->turn_left = paths->routing.policy.min_io;
	port->is_plain = port->own.chosen && !port->other_hosts;
}

static unsigned least_busy(struct router_port *port, unsigned host)
{
	const counter_t *outstanding = &port->outstanding[route_of(host, 0)];
	const struct host_paths *paths = paths_of(port, host);
	unsigned best = paths->current;

	for (unsigned left = paths->chosen; left; left &= left - 1)
		if (counter_read(&outstanding[__builtin_ctz(left)]) <
		    counter_read(&outstanding[best]))
			best = __builtin_ctz(left);
	return best;
}

static unsigned next_path(struct router_port *port, unsigned host)
{
	struct host_paths *paths = paths_of(port, host);
	unsigned path = paths->current;

	if (paths->chosen == BIT(path))
		return path;
	if (paths->routing.policy.selector == BDEV_NVME_QUEUE_DEPTH)
		return least_busy(port, host);
	if (--paths->turn_left == 0) {
		paths->turn_left = paths->routing.policy.min_io;
		paths->current =
			__builtin_ctz(paths->chosen & ~(BIT(path + 1) - 1) ?: paths->chosen);
	}
	return path;
}

/* ---- Sending ---- */

static void finish(struct nvme_request *request, uint16_t status);

static void log_write(struct router_port *port, struct nvme_request *request, unsigned host,
		      unsigned path, unsigned slot)
{
	const struct routing *routing = &paths_of(port, host)->routing;
	const struct route *route = &routing->routes[path];
	struct router *router = port->router;

	write_log_begin(&port->slots[slot], request->lba, request->nblocks, route->controller,
			route->stop_ms);
	if (unlikely(!(router->written[host] & BIT(path))))
		router->written[host] |= BIT(path);
	/* A target that restarts loses its cache, and nothing tells that from a cut cable. */
	if (!router->write_back && routing->cached & BIT(path) && request->opcode != nvme_cmd_dsm)
		request->control |= NVME_IO_FUA;
}

static void send(struct router_port *port, struct bdev_io *io, unsigned host, unsigned path,
		 union tag tag)
{
	uint32_t refusals = bdev_io_scratch(io, struct nvme_request)->refusals;
	struct nvme_request *request = bdev_nvme_prepare(&port->router->commands, io);

	request->refusals = refusals;
	tag.route = route_of(host, path);
	request->done = finish;
	request->tag = tag.word;
	if (is_write(io))
		log_write(port, request, host, path, tag.slot);
	counter_add(&port->outstanding[route_of(host, path)], 1);
	nvme_submit(paths_of(port, host)->channels[path], request);
}

static void send_flush(struct router_port *port, struct bdev_io *io, unsigned host, path_mask paths)
{
	send(port, io, host, __builtin_ctz(paths), (union tag){ .to_flush = paths & (paths - 1) });
}

static enum bdev_result start_flush(struct router_port *port, struct bdev_io *io, unsigned host);

/* The daemon's own flush, as when a VM stops, goes on to each other host that has written. */
static enum bdev_result flush_later_hosts(struct router_port *port, struct bdev_io *io,
					  unsigned host)
{
	while (port->other_hosts && bdev_io_blocks_thread(io) && ++host < BDEV_MAX_HOSTS) {
		if (!port->others[host] || !port->router->written[host])
			continue;
		if (port->others[host]->chosen)
			return start_flush(port, io, host);
		if (port->router->write_back)
			return bdev_done(io, BDEV_IO_ERROR);
	}
	return bdev_done(io, BDEV_OK);
}

/*
 * A flush covers only its own controller's writes. It is sent even after writes with FUA, because
 * some targets ignore that.
 */
COLD static enum bdev_result start_flush(struct router_port *port, struct bdev_io *io,
					 unsigned host)
{
	const struct host_paths *paths = paths_of(port, host);
	path_mask written = port->router->written[host] & paths->routing.usable & ~paths->shunned;
	path_mask to_flush = (written ?: BIT(paths->current)) & paths->routing.cached;

	if (!to_flush)
		return flush_later_hosts(port, io, host);
	send_flush(port, io, host, to_flush);
	return BDEV_QUEUED;
}

static enum bdev_result keep(struct router_port *port, struct bdev_io_queue *queue,
			     struct bdev_io *io);

/* There is a path, and nothing to wait for. */
static enum bdev_result start(struct router_port *port, struct bdev_io *io, unsigned host)
{
	union tag tag = { 0 };

	if (unlikely(io->op == BDEV_FLUSH))
		return start_flush(port, io, host);
	if (is_write(io)) {
		if (unlikely(!port->free_count))
			return keep(port, &port->crowded, io);
		tag.slot = port->free_slots[--port->free_count];
	}
	send(port, io, host, next_path(port, host), tag);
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

/* Whether the request is to end unsent, and with which status. */
static bool may_end(struct router_port *port, struct bdev_io *io)
{
	const struct host_paths *paths = paths_of(port, host_of(io));
	bool blocks_thread = bdev_io_blocks_thread(io);
	enum bdev_status status = paths->chosen ? BDEV_OK : paths->routing.without_path;

	/* With FUA, every write that has completed is durable already. */
	if (!paths->chosen && blocks_thread && io->op == BDEV_FLUSH) {
		io->status = port->router->write_back ? BDEV_IO_ERROR : BDEV_OK;
		return true;
	}
	if (bdev_io_is_cancelled(io) || (!paths->chosen && blocks_thread && paths->routing.exiting))
		status = BDEV_CANCELLED;
	io->status = status;
	return status != BDEV_OK;
}

COLD static enum bdev_result start_or_wait(struct router_port *port, struct bdev_io *io)
{
	enum write_conflict conflict = find_conflict(port, io);

	if (conflict != WRITE_MAY_LAND && may_end(port, io))
		return BDEV_DONE;
	if (conflict == WRITE_NO_CONFLICT && paths_of(port, host_of(io))->chosen)
		return start(port, io, host_of(io));
	if (conflict != WRITE_NO_CONFLICT)
		recheck_soon(port);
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

	if (has_stopped && may_end(port, io)) {
		free_slot(port, io);
		bdev_complete(io, io->status);
	} else if (has_stopped && paths_of(port, host_of(io))->chosen) {
		slot->stopped_ns = WRITE_RESENT;
		send(port, io, host_of(io), next_path(port, host_of(io)), tag);
	} else {
		recheck_soon(port);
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

	for (unsigned host = 0; host < BDEV_MAX_HOSTS; host++) {
		if (!paths_of(port, host))
			continue;
		paths_of(port, host)->shunned = 0;
		choose_paths(port, host);
	}
	router_resume(port);
}

static FLAT __attribute__((noinline)) enum bdev_result submit_as_its_host(struct router_port *port,
									  struct bdev_io *io)
{
	if (unlikely(!paths_of(port, host_of(io))->chosen || port->router->log.unanswered))
		return start_or_wait(port, io);
	return start(port, io, host_of(io));
}

FLAT enum bdev_result router_submit(void *queue, struct bdev_io *io)
{
	struct router_port *port = queue;

	if (unlikely(port->router->commands.missing_ops & BIT(io->op)))
		return bdev_done(io, BDEV_UNSUPPORTED);
	bdev_io_scratch(io, struct nvme_request)->refusals = 0;
	if (unlikely(!port->is_plain || port->router->log.unanswered))
		return submit_as_its_host(port, io);
	return start(port, io, 0);
}

/* ---- Completing ---- */

/* A namespace may have been detached from this controller alone. */
static bool is_path_error(uint16_t status)
{
	return (status & ~NVME_SC_DNR) >> NVME_SCT_SHIFT == NVME_SCT_PATH ||
	       status == NVME_STATUS_NO_DEVICE;
}

/*
 * A target that answers with a path error is there, and may never say anything else. Do Not Retry
 * holds for all its controllers. Otherwise each path may refuse a request for about as long as a
 * command may take. A wait with no path does not count, and nor does a broken connection.
 */
COLD static bool may_fail_over(struct router_port *port, struct bdev_io *io, uint16_t status)
{
	struct nvme_request *request = bdev_io_scratch(io, struct nvme_request);
	unsigned paths = __builtin_popcount(paths_of(port, host_of(io))->routing.usable);
	uint64_t rounds = MAX(nvme_policy.retries, nvme_policy.io_timeout_ns / RECHECK_NS) + 1;

	if (status == NVME_STATUS_NOT_SENT || status == NVME_STATUS_UNANSWERED)
		return true;
	if (!(status & NVME_SC_DNR) && (!paths || ++request->refusals < rounds * paths))
		return true;
	log_warning("%s: command %#04x failed with the path error %#05x",
		    bdev_of_channel(io->chan)->name, request->opcode, status & ~NVME_SC_DNR);
	return false;
}

/* The control side soon learns what is wrong with the path. Until then, others are tried. */
static void shun(struct router_port *port, unsigned route)
{
	unsigned host = route / BDEV_NVME_MAX_PATHS;

	paths_of(port, host)->shunned |= BIT(route % BDEV_NVME_MAX_PATHS);
	choose_paths(port, host);
	recheck_soon(port);
}

COLD static void fail_over(struct router_port *port, struct bdev_io *io, uint16_t status)
{
	struct logged_write *slot = &port->slots[tag_of(io).slot];

	shun(port, tag_of(io).route);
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

/* A reservation may forbid a host to flush. The daemon's own flush is often not needed then. */
static bool may_skip_flush(struct router_port *port, struct bdev_io *io, unsigned host)
{
	const struct route *routes = paths_of(port, host)->routing.routes;
	const struct nvme_namespace *ns = routes[tag_of(io).route % BDEV_NVME_MAX_PATHS].ns;

	return bdev_io_blocks_thread(io) &&
	       (!port->router->write_back || (ns && !nvme_has_unflushed_writes(ns)));
}

/* If one of the remaining paths has failed meanwhile, the flush starts over. */
COLD static void continue_flush(struct router_port *port, struct bdev_io *io, uint16_t status)
{
	unsigned host = tag_of(io).route / BDEV_NVME_MAX_PATHS;
	path_mask paths = tag_of(io).to_flush;

	if (status == NVME_STATUS(GENERIC, RESERVATION_CONFLICT) && may_skip_flush(port, io, host))
		status = 0;
	if (status)
		bdev_complete(io, bdev_nvme_translate(status));
	else if (paths & ~paths_of(port, host)->routing.usable)
		restart(port, io);
	else if (paths)
		send_flush(port, io, host, paths);
	else if (flush_later_hosts(port, io, host) == BDEV_DONE)
		bdev_complete(io, io->status);
}

static FLAT void finish(struct nvme_request *request, uint16_t status)
{
	struct bdev_io *io = bdev_io_of_scratch(request);
	struct router_port *port = bdev_queue_of_channel(io->chan);
	union tag tag = tag_of(io);

	counter_add(&port->outstanding[tag.route], -1);
	if (unlikely(status) && is_path_error(status) && may_fail_over(port, io, status)) {
		fail_over(port, io, status);
		return;
	}
	if (unlikely(io->op == BDEV_FLUSH)) {
		continue_flush(port, io, status);
		return;
	}
	if (is_write(io)) {
		free_slot(port, io);
		while (unlikely(!STAILQ_EMPTY(&port->crowded)) && port->free_count)
			restart(port, bdev_io_dequeue(&port->crowded));
	}
	bdev_complete(io, likely(!status) ? BDEV_OK : bdev_nvme_translate(status));
}

/* ---- Reservation commands, which all go by the first reactor ---- */

struct command {
	struct nvme_request request;
	struct router *router;
	unsigned host;
	bool changes;
	uint16_t status;
	struct waiter waiter;
};

static void finish_command(struct nvme_request *request, uint16_t status)
{
	struct command *command = container_of(request, struct command, request);
	struct router *router = command->router;

	counter_add(&router->ports->outstanding[request->tag], -1);
	if (is_path_error(status))
		shun(router->ports, request->tag);
	if (command->changes && status == NVME_STATUS_UNANSWERED)
		write_log_note_unanswered(&router->log, router->command_slot);
	command->status = status;
	waiter_wake(&command->waiter);
}

static void start_command(struct message *message)
{
	struct command *command = container_of(message, struct command, waiter.message);
	struct router_port *port = command->router->ports;
	const struct host_paths *paths = paths_of(port, command->host);
	const struct route *route = &paths->routing.routes[paths->current];

	if (!paths->chosen) {
		waiter_wake(&command->waiter);
		return;
	}
	if (command->changes)
		write_log_begin(port->router->command_slot, COMMAND_LBA, 1, route->controller,
				route->stop_ms);
	command->request.done = finish_command;
	command->request.tag = route_of(command->host, paths->current);
	counter_add(&port->outstanding[command->request.tag], 1);
	nvme_submit(paths->channels[paths->current], &command->request);
}

bool router_command_may_land(const struct router *router)
{
	return write_log_find_conflict(&router->log, COMMAND_LBA, 1, monotonic_ns()) ==
	       WRITE_MAY_LAND;
}

uint16_t router_run_command(struct router *router, unsigned host, struct nvme_request request,
			    bool changes)
{
	struct command command = { request, router, host, changes, .status = NVME_STATUS_NOT_SENT };

	WITHOUT_CONTROL_LOCK(reactor_post_and_wait(0, &command.waiter, start_command));
	if (changes) {
		control_poll_until(!router_command_may_land(router));
		write_log_end(&router->log, router->command_slot);
	}
	return command.status;
}

/* ---- Control ---- */

struct change {
	struct router *router;
	unsigned host;
	const struct routing *routing;
	struct host_paths *paths; /* one for each reactor; NULL to remove the host */
};

static void apply(void *arg)
{
	const struct change *change = arg;
	struct router_port *port = &change->router->ports[reactor_self()];
	struct host_paths *paths = paths_of(port, change->host);

	paths->routing = *change->routing;
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		struct nvme_namespace *ns = paths->routing.routes[i].ns;

		paths->channels[i] = ns ? nvme_channel(ns, reactor_self()) : NULL;
	}
	choose_paths(port, change->host);
	router_resume(port);
}

void router_set(struct router *router, unsigned host, const struct routing *routing)
{
	reactors_call(apply, &(struct change){ router, host, .routing = routing });
}

static void set_host(void *arg)
{
	const struct change *change = arg;
	struct router_port *port = &change->router->ports[reactor_self()];

	port->others[change->host] = change->paths ? &change->paths[reactor_self()] : NULL;
	port->other_hosts ^= BIT(change->host);
	choose_paths(port, 0);
}

void router_add_host(struct router *router, unsigned host)
{
	struct host_paths *paths = xalloc(reactor_count() * sizeof(*paths));

	router->written[host] = 0;
	reactors_call(set_host, &(struct change){ router, host, .paths = paths });
}

void router_remove_host(struct router *router, unsigned host)
{
	struct host_paths *paths = router->ports[0].others[host];

	reactors_call(set_host, &(struct change){ router, host, .paths = NULL });
	free(paths);
}

bool router_uses_path(const struct router *router, unsigned host, unsigned index)
{
	for (unsigned reactor = 0; reactor < reactor_count(); reactor++)
		if (counter_read(&router->ports[reactor].outstanding[route_of(host, index)]))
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
	for (unsigned slot = COMMAND_SLOT; slot--;)
		port->free_slots[port->free_count++] = slot;
}

int router_open(struct router *router, const uuid_t storage, struct error *error)
{
	struct logged_write *blocks[MAX_REACTORS];
	int rc = write_log_open(&router->log, storage, blocks, error);

	router->ports = xalloc(reactor_count() * sizeof(*router->ports));
	for (unsigned reactor = 0; rc == 0 && reactor < reactor_count(); reactor++)
		init_port(&router->ports[reactor], router, blocks[reactor]);
	router->command_slot = rc ? NULL : &blocks[0][COMMAND_SLOT];
	return rc;
}

void router_close(struct router *router)
{
	write_log_close(&router->log);
	free(router->ports);
}

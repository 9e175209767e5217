/*
 * Linked into the daemon in place of VFIO, to count what an NVMe request costs. A guest and a model
 * drive take a turn before each pass of the reactor, on its thread, so no pass is spent waiting and
 * every run is the same. callgrind counts all that the reactor does between their turns.
 *
 * LOCKSTEP holds the depth, 1 for writes or 0 for reads, and the number of requests. The controller
 * is ./vhost.0. The counts are printed as a line of JSON, and the process then ends.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>
#include <valgrind/callgrind.h>

#include "mem/userfault.h"
#include "support/nvme_model.h"
#include "support/trap.h"
#include "vscsi/bdev.h"
#include "vscsi/frontend.h"
#include "vscsi/reactor.h"

#define REQUEST_BYTES	(4 * KiB)
#define GUEST_BYTES	(256 * MiB)
#define DISK_BLOCKS	(MODEL_DATA_BYTES / FRONTEND_SECTOR_BYTES)
#define WARM_UP_NS	(50 * NS_PER_MS) /* the control and event queues cool meanwhile */
#define WARM_UP_PASSES	100
#define CONNECT_TRIES	2000
#define ADMIN_DOORBELLS 2

static struct counts {
	uint64_t requests, passes, interrupts;
	uint64_t batches; /* passes that submitted anything */
	uint64_t doorbells[2];
} counts;

static struct nvme_model *model;
static struct frontend_queue *queue;
static struct frontend_disk disk;
static struct frontend_request requests[FRONTEND_MAX_RING_SIZE];
static unsigned depth, writes, wanted_requests;
static uint64_t warm_ns;
static bool counting;

static _Noreturn void give_up(const char *why)
{
	fprintf(stderr, "lockstep: %s\n", why);
	_exit(EXIT_FAILURE);
}

/* ---- Doorbells. The model would miss a write that another overwrote, so each one traps. ---- */

static uint32_t *doorbells(void)
{
	return (uint32_t *)(model->bar->start + PAGE_BYTES);
}

static void trap_doorbells(bool on)
{
	if (!RUNNING_ON_VALGRIND) /* which cannot single-step */
		mprotect(doorbells(), PAGE_BYTES, on ? PROT_READ : PROT_READ | PROT_WRITE);
}

static void before_write(void *address)
{
	size_t index = ((uintptr_t)address - (uintptr_t)doorbells()) / sizeof(uint32_t);

	if (index >= PAGE_BYTES / sizeof(uint32_t))
		abort();
	counts.doorbells[index % 2] += index >= ADMIN_DOORBELLS;
	trap_doorbells(false);
}

static void after_write(void)
{
	trap_doorbells(true);
}

/* ---- The turns of the guest and the drive ---- */

static void submit(struct frontend_request *request)
{
	uint32_t blocks = REQUEST_BYTES / FRONTEND_SECTOR_BYTES;

	frontend_prepare(request, writes ? FRONTEND_WRITE : FRONTEND_READ, &disk,
			 lrand48() % (DISK_BLOCKS / blocks) * blocks);
	frontend_add(queue, request->head);
	frontend_publish(queue);
}

static void play_guest(void)
{
	for (unsigned left = frontend_poll(queue); left; left--) {
		struct frontend_request *request = &requests[frontend_take(queue)];

		if (!frontend_succeeded(request))
			give_up("a request failed");
		counts.requests++;
		submit(request);
	}
}

static void play_drive(void)
{
	unsigned fetched = model->counts.fetched;

	nvme_model_step(model);
	counts.batches += model->counts.fetched != fetched;
	if (model->counts.violations)
		give_up("the driver broke a rule of the drive");
}

/* The drive is given a guest's page only once the balloon's check has passed. */
static void require_zero_copy(void)
{
	struct bdev_stats stats;

	for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev));) {
		bdev_get_stats(bdev, -1, &stats);
		if (stats.bounced_bytes)
			give_up("requests went through bounce buffers");
	}
}

static _Noreturn void report(void)
{
	CALLGRIND_DUMP_STATS;
	require_zero_copy();
	printf("{\"requests\": %lu, \"passes\": %lu, \"batches\": %lu, \"interrupts\": %lu, "
	       "\"sq_doorbells\": %lu, \"cq_doorbells\": %lu}\n",
	       counts.requests, counts.passes, counts.batches,
	       frontend_interrupts(queue) - counts.interrupts, counts.doorbells[0],
	       counts.doorbells[1]);
	fflush(stdout);
	_exit(EXIT_SUCCESS);
}

/* Timers run first in a pass, and this one is always due in the next. */
static __attribute__((noinline)) void take_turns(struct timer *timer)
{
	trap_doorbells(false);
	play_drive();
	play_guest();
	counts.passes++;
	if (counting && counts.requests >= wanted_requests)
		report();
	if (!counting && counts.passes > WARM_UP_PASSES && reactor_now_ns() > warm_ns) {
		counts = (struct counts){ .interrupts = frontend_interrupts(queue) };
		counting = true;
	}
	timer_start(timer, 0);
	trap_doorbells(counting);
}

static void between_passes(struct timer *timer)
{
	if (counting)
		CALLGRIND_TOGGLE_COLLECT;
	take_turns(timer);
	if (counting)
		CALLGRIND_TOGGLE_COLLECT;
}

/* ---- Setting up ---- */

/* valgrind has no userfaultfd. This guest discards nothing, and a request's checks are the same. */
int userfault_register(void *address, size_t bytes, struct error *error)
{
	return 0;
}

bool userfault_fill(void *address, size_t bytes)
{
	return true;
}

static void begin_on_reactor(void *unused)
{
	static struct timer timer = { .expire = between_passes };

	model->stopping = true;
	for (unsigned i = 0; i < depth; i++) {
		frontend_request_init(&requests[i], queue, i);
		submit(&requests[i]);
	}
	CALLGRIND_START_INSTRUMENTATION;
	warm_ns = monotonic_ns() + WARM_UP_NS;
	timer_start(&timer, 0);
}

static void *connect_guest(void *unused)
{
	const struct frontend_config config = {
		.queues = 1,
		.depth = depth,
		.request_bytes = REQUEST_BYTES,
		.segments = 1,
		.scatter_bytes = GUEST_BYTES,
		.timeout_ms = 100000,
		.indirect = true,
		.event_idx = true,
		.inflight = true,
	};
	struct frontend *frontend;
	struct error error;

	for (unsigned tries = 0; !(frontend = frontend_open("vhost.0", &config, &error)); tries++) {
		if (tries == CONNECT_TRIES)
			give_up(error.text);
		usleep(50000);
	}
	if (frontend_probe(frontend, 0, 0, &disk, &error))
		give_up(error.text);
	queue = frontend_queue(frontend, 0);
	trap_accesses(before_write, after_write);
	reactor_call(0, begin_on_reactor, NULL);
	return NULL;
}

struct nvme_function *nvme_vfio_open(const char *address, struct error *error)
{
	static const struct model_config config = {
		.queue_entries = 1024,
		.transfer_shift = 5,
		.write_cache = true,
		.namespaces = { { .id = 1, .nblocks = DISK_BLOCKS, .block_shift = 9 } },
	};
	char *text = getenv("LOCKSTEP");
	pthread_t guest;

	if (!text)
		give_up("LOCKSTEP is not set");
	depth = strtoul(text, &text, 10);
	writes = strtoul(text, &text, 10);
	wanted_requests = strtoul(text, &text, 10);
	model = nvme_model_create(&config);
	pthread_create(&guest, NULL, connect_guest, NULL);
	return nvme_model_open(model->address, error);
}

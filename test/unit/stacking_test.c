/*
 * The core for stacked devices: pausing and replacing, bounce buffers, the graph, and RAID on it.
 */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bdev/filter.h"
#include "support/initiator.h"
#include "support/unit.h"
#include "vhost/blk/device.h"
#include "vscsi/bdev/fault.h"
#include "vscsi/bdev/file.h"
#include "vscsi/bdev/raid.h"
#include "vscsi/bdev/split.h"
#include "vscsi/frontend.h"

#define BLOCK	512
#define BLOCKS	1024
#define WRITERS 40

/* It ends one request a pass on each reactor, cannot write zeroes, and only pretends to copy. */
struct disk {
	struct bdev bdev;
	struct disk_queue {
		struct disk *disk;
		struct bdev_io_queue accepted;
		struct poller poller;
	} queues[2];
	_Atomic unsigned started, ended, flushes;
	atomic_bool stalled;
	bool fails_flushes, full;
	uint8_t medium[BLOCKS * BLOCK];
};

static enum poll_result finish_one(struct poller *poller)
{
	struct disk_queue *queue = container_of(poller, struct disk_queue, poller);
	struct disk *disk = queue->disk;
	struct bdev_io *io = disk->stalled ? NULL : bdev_io_dequeue(&queue->accepted);

	if (!io)
		return STAILQ_EMPTY(&queue->accepted) ? POLL_DONE : POLL_WAITING;
	if (io->op == BDEV_WRITE)
		io_vec_read(&io->data, 0, disk->medium + io->device_lba * BLOCK, io->data.bytes);
	disk->ended++;
	bdev_complete(io, BDEV_OK);
	return POLL_PROGRESS;
}

static enum bdev_result submit(void *opaque, struct bdev_io *io)
{
	struct disk *disk = opaque;
	struct disk_queue *queue = &disk->queues[reactor_self()];

	if (io->op == BDEV_FLUSH) {
		disk->flushes++;
		return bdev_done(io, disk->fails_flushes ? BDEV_IO_ERROR : BDEV_OK);
	}
	if (io->op == BDEV_READ) {
		io_vec_write(&io->data, 0, disk->medium + io->device_lba * BLOCK, io->data.bytes);
		return BDEV_DONE;
	}
	if (io->op != BDEV_WRITE && io->op != BDEV_COPY)
		return bdev_done(io, BDEV_UNSUPPORTED);
	if (disk->full)
		return bdev_done(io, BDEV_NO_SPACE);
	disk->started++;
	STAILQ_INSERT_TAIL(&queue->accepted, io, link);
	poller_wake(&queue->poller);
	return BDEV_QUEUED;
}

static void close_queue(void *opaque)
{
	poller_cancel(&((struct disk *)opaque)->queues[reactor_self()].poller);
}

static void destroy(struct bdev *bdev)
{
	free(bdev);
}

static struct disk *create(const char *name)
{
	static const struct bdev_driver driver = {
		.name = "test", .submit = submit, .close_queue = close_queue, .destroy = destroy
	};
	struct disk *disk = xalloc(sizeof(*disk));

	disk->bdev = (struct bdev){ .driver = &driver,
				    .block_size = BLOCK,
				    .nblocks = BLOCKS,
				    .write_cache = true,
				    .limits.address_align = 2 };
	bdev_derive_uuid(disk->bdev.uuid, NULL, "%s", name);
	for (unsigned i = 0; i < 2; i++) {
		disk->queues[i] = (struct disk_queue){ .disk = disk, .poller.poll = finish_one };
		STAILQ_INIT(&disk->queues[i].accepted);
	}
	CU_ASSERT_FATAL(bdev_register(&disk->bdev, name, NULL) == 0);
	return disk;
}

/* ---- Writers on both reactors, each of which rewrites its own range until told to stop ---- */

#define WRITER_BLOCKS 16

static struct writer {
	struct bdev_io io;
	struct iovec segment;
	alignas(2) uint8_t data[WRITER_BLOCKS * BLOCK + 1]; /* used from byte 1, so it is bounced */
} writers[WRITERS];
static struct bdev *target;
static struct bdev_chan *channels[2];
static _Atomic unsigned running, failures;
static atomic_bool stopping;

static void write_again(struct bdev_io *io)
{
	struct writer *writer = container_of(io, struct writer, io);

	failures += io->status != BDEV_OK;
	if (stopping) {
		running--;
		return;
	}
	memset(writer->data, writer->data[0] + 1, sizeof(writer->data));
	failures += bdev_submit(channels[reactor_self()], io) != BDEV_QUEUED;
}

static void take_channel(void *unused)
{
	channels[reactor_self()] = bdev_channel(target, reactor_self());
}

static void start_here(void *unused)
{
	take_channel(NULL);
	for (size_t i = reactor_self(); i < WRITERS; i += 2) {
		writers[i].io = (struct bdev_io){
			.op = BDEV_WRITE,
			.lba = i * WRITER_BLOCKS,
			.nblocks = WRITER_BLOCKS,
			.data = io_vec_over(&writers[i].segment, writers[i].data + 1,
					    WRITER_BLOCKS * BLOCK),
			.done = write_again,
		};
		write_again(&writers[i].io);
	}
}

static void start_writers(struct bdev *bdev)
{
	target = bdev;
	running = WRITERS;
	failures = 0;
	stopping = false;
	reactors_call(start_here, NULL);
}

static void stop_writers_and_check(const struct disk *disk)
{
	stopping = true;
	control_poll_until(running == 0);
	CU_ASSERT(failures == 0);
	for (size_t i = 0; i < WRITERS; i++)
		CU_ASSERT(!memcmp(disk->medium + i * WRITER_BLOCKS * BLOCK, writers[i].data + 1,
				  (size_t)WRITER_BLOCKS * BLOCK));
}

/* ---- Tests ---- */

static void swap_back_and_forth(struct disk *from, struct disk *to)
{
	for (unsigned round = 0; round < 10; round++) {
		unsigned ended = from->ended;
		struct disk *left = from;
		struct bdev_pause *pause;

		control_poll_until(from->ended > ended + WRITERS);
		pause = bdev_pause(&from->bdev);
		ended = from->ended;
		CU_ASSERT(from->started == ended);
		memcpy(to->medium, from->medium, sizeof(to->medium));
		CU_ASSERT_FATAL(bdev_replace(&from->bdev, &to->bdev, NULL) == 0);
		bdev_resume(pause);
		reactors_call(NULL, NULL);
		CU_ASSERT(from->started == ended);
		from = to;
		to = left;
	}
	stop_writers_and_check(from);
}

static void follow(struct bdev_holder *holder, struct bdev *successor)
{
	target = successor;
	reactors_call(take_channel, NULL);
}

static void a_user_moves_to_another_device_under_io(void)
{
	struct disk *a = create("a"), *b = create("b");
	struct bdev_holder holder = { "the test", "", .replaced = follow };

	CU_ASSERT(bdev_hold(&a->bdev, &holder, NULL) == 0);
	start_writers(&a->bdev);
	swap_back_and_forth(a, b);
	bdev_release(target);
	bdev_delete_all();
}

static void a_base_is_replaced_under_forwarded_io(void)
{
	struct disk *a = create("a"), *b = create("b");

	start_writers(bdev_error_create(&a->bdev, (uuid_t){ 0 }, NULL));
	swap_back_and_forth(a, b);
	bdev_delete_all();
}

static void a_split_follows_its_base(void)
{
	struct disk *a = create("a"), *b = create("b");

	CU_ASSERT_FATAL(bdev_split_create(&a->bdev, 1, 0, NULL) == 0);
	start_writers(bdev_find("ap0", NULL));
	swap_back_and_forth(a, b);
	bdev_delete_all();
}

static void an_array_follows_its_member(void)
{
	struct disk *a = create("a"), *b = create("b");
	struct bdev *members[] = { &a->bdev, &create("c")->bdev };
	struct bdev_raid_config config = { .name = "array",
					   .level = BDEV_RAID_CONCAT,
					   .labels = BDEV_RAID_LABELS_UNCHECKED,
					   .strip_kib = 4,
					   .member_count = 2,
					   .members = members };

	start_writers(bdev_raid_create(&config, NULL));
	swap_back_and_forth(a, b);
	bdev_delete_all();
}

static void requests_wait_when_bounce_buffers_run_out(void)
{
	struct disk *disk = create("a");

	disk->stalled = true;
	start_writers(&disk->bdev);
	control_poll_until(disk->started >= 2 * 16);
	reactors_call(NULL, NULL);
	CU_ASSERT(disk->started == 2 * 16);
	disk->stalled = false;
	stop_writers_and_check(disk);
	bdev_delete_all();
}

static void release_target(struct bdev_holder *holder)
{
	bdev_release_holder(target, holder);
}

static void a_device_has_one_writer_or_many_stable_readers(void)
{
	struct bdev_holder writer = { "the test", "", .evict = release_target };
	struct bdev_holder clones[2] = { writer, writer }, backup = writer;

	target = &create("a")->bdev;
	clones[0].access = clones[1].access = BDEV_STABLE_READER;
	backup.access = BDEV_LIVE_READER;
	CU_ASSERT(bdev_hold(target, &backup, NULL) == 0);
	CU_ASSERT(bdev_hold(target, &writer, NULL) == 0 && target->holder == &writer);
	CU_ASSERT(bdev_hold(target, &clones[0], NULL) == -EBUSY);
	bdev_release(target);
	CU_ASSERT(bdev_hold(target, &clones[0], NULL) == 0);
	CU_ASSERT(bdev_hold(target, &clones[1], NULL) == 0);
	CU_ASSERT(bdev_hold(target, &writer, NULL) == -EBUSY);
	bdev_delete(target);
	CU_ASSERT(backup.evicted && clones[0].evicted && clones[1].evicted);
}

static enum bdev_status run(struct bdev *bdev, struct bdev_io io)
{
	enum bdev_status status;

	WITHOUT_CONTROL_LOCK(status = bdev_submit_and_wait(bdev, &io));
	return status;
}

static void raid_zeroes_exactly_its_range_and_flushes_every_member(void)
{
	static uint8_t got[3 * BLOCKS * BLOCK];
	size_t first = 13 * BLOCK, bytes = 1500 * BLOCK;
	struct iovec segment;

	for (unsigned level = 0; level <= BDEV_RAID_CONCAT; level++) {
		struct disk *disks[] = { create("a"), create("b"), create("c") };
		struct bdev *members[] = { &disks[0]->bdev, &disks[1]->bdev, &disks[2]->bdev };
		struct bdev_raid_config config = { .name = "array",
						   .level = level,
						   .labels = BDEV_RAID_LABELS_UNCHECKED,
						   .strip_kib = 4,
						   .member_count = 3,
						   .members = members };
		struct bdev *array = bdev_raid_create(&config, NULL);
		struct bdev_io all = { .op = BDEV_WRITE,
				       .nblocks = 3 * BLOCKS,
				       .data = io_vec_over(&segment, got, sizeof(got)) };

		CU_ASSERT_FATAL(array != NULL);
		memset(got, 0x5e, sizeof(got));
		CU_ASSERT(run(array, all) == BDEV_OK);
		CU_ASSERT(run(array, (struct bdev_io){ .op = BDEV_WRITE_ZEROES,
						       .lba = 13,
						       .nblocks = 1500 }) == BDEV_OK);
		all.op = BDEV_READ;
		CU_ASSERT(run(array, all) == BDEV_OK);
		CU_ASSERT(!memchr(got, 0, first) && is_zero(got + first, bytes));
		CU_ASSERT(!memchr(got + first + bytes, 0, sizeof(got) - first - bytes));
		disks[0]->fails_flushes = true;
		CU_ASSERT(bdev_flush(array) == BDEV_IO_ERROR);
		CU_ASSERT(disks[1]->flushes == 1 && disks[2]->flushes == 1);
		disks[0]->fails_flushes = false;
		bdev_delete_all();
	}
}

static int replace(struct bdev *old, struct bdev *successor, struct error *error)
{
	struct bdev_pause *pause = bdev_pause(old);
	int rc = bdev_replace(old, successor, error);

	bdev_resume(pause);
	return rc;
}

/* ---- One request at a time, on reactor 0 ---- */

static struct bdev_io single;
static atomic_bool single_ended;

static void end_single(struct bdev_io *io)
{
	single_ended = true;
}

static void submit_single(void *bdev)
{
	if (reactor_self() == 0 && bdev_submit(bdev_channel(bdev, 0), &single) == BDEV_DONE)
		end_single(&single);
}

static void start_single(struct bdev *bdev, struct bdev_io io)
{
	single = io;
	single.done = end_single;
	single_ended = false;
	reactors_call(submit_single, bdev);
}

static void cancel_single(void *unused)
{
	if (reactor_self() == 0)
		bdev_cancel(&single);
}

static void a_request_is_cancelled_during_a_pause(void)
{
	struct disk *disk = create("a");
	struct bdev *above = bdev_error_create(&disk->bdev, (uuid_t){ 0 }, NULL);
	struct bdev_pause *pause = bdev_pause(&disk->bdev);

	start_single(above, (struct bdev_io){ .op = BDEV_FLUSH });
	CU_ASSERT(!single_ended);
	reactors_call(cancel_single, NULL);
	control_poll_until(single_ended);
	bdev_resume(pause);
	CU_ASSERT(single.status == BDEV_CANCELLED && disk->flushes == 0);
	bdev_delete_all();
}

/* It ends the stall long after a pause that did not wait would have returned. */
static void unstall(void *disk)
{
	((struct disk *)disk)->stalled = false;
}

static void a_pause_waits_for_a_copy_from_the_device(void)
{
	struct disk *from = create("a"), *to = create("b");
	struct bdev_io copy = { .op = BDEV_COPY, .nblocks = 1 };
	struct periodic *unstaller;
	struct bdev_pause *pause;

	CU_ASSERT_FATAL(bdev_split_create(&from->bdev, 2, 0, NULL) == 0);
	copy.source.bdev = bdev_find("ap1", NULL);
	to->stalled = true;
	start_single(&to->bdev, copy);
	unstaller = periodic_start("unstall", 200, unstall, to);
	pause = bdev_pause(&from->bdev);
	CU_ASSERT(single_ended && single.status == BDEV_OK);
	control_poll_until(single_ended);
	periodic_stop(unstaller);
	CU_ASSERT(run(&to->bdev, copy) == BDEV_UNSUPPORTED);
	bdev_resume(pause);

	pause = bdev_pause(&to->bdev);
	CU_ASSERT(run(&to->bdev, copy) == BDEV_UNSUPPORTED);
	bdev_resume(pause);
	bdev_delete_all();
}

/* A pause of its source would last as long, and keep every VM there waiting. */
static void a_copy_does_not_wait_for_room(void)
{
	struct disk *from = create("a"), *to = create("b");

	to->full = true;
	start_single(&to->bdev,
		     (struct bdev_io){ .op = BDEV_COPY, .nblocks = 1, .source.bdev = &from->bdev });
	CU_ASSERT(single_ended && single.status == BDEV_UNSUPPORTED);
	reactors_call(cancel_single, NULL);
	control_poll_until(single_ended);
	bdev_delete_all();
}

/* ---- What guests see of a replacement ---- */

static const char *folder; /* for state files and sockets */

static void start_vhost(void)
{
	struct vhost_options options = { { 0600, OWN_GROUP }, .socket_dir = folder };

	CU_ASSERT_FATAL(vhost_init(&options, NULL) == 0);
}

static struct disk *create_unlike(const char *name)
{
	struct disk *disk = create(name);

	disk->bdev.physical_block_size = 8 * BLOCK;
	disk->bdev.rotational = disk->bdev.can_unmap = true;
	return disk;
}

struct description {
	uint8_t serial[64], limits[64], characteristics[64], capacity[32], reservation[24];
};

static struct description describe(struct initiator *vm)
{
	struct description seen = { 0 };

	CU_ASSERT(fetch_data(vm, "12 01 80 0040 00", seen.serial, 64) == SAW_GOOD);
	CU_ASSERT(fetch_data(vm, "12 01 b0 0040 00", seen.limits, 64) == SAW_GOOD);
	CU_ASSERT(fetch_data(vm, "12 01 b1 0040 00", seen.characteristics, 64) == SAW_GOOD);
	CU_ASSERT(fetch_data(vm, "9e 10 0000000000000000 00000020 0000", seen.capacity, 32) ==
		  SAW_GOOD);
	CU_ASSERT(fetch_data(vm, "5e 01 0000000000 0018 00", seen.reservation, 24) == SAW_GOOD);
	return seen;
}

static struct scsi_task waiting_write;

static void end_write(struct scsi_task *task)
{
	single_ended = true;
}

static void execute_write(void *port)
{
	if (reactor_self() == 0)
		single_ended = scsi_execute(port, 0, 0, &waiting_write);
}

static void a_logical_unit_follows_unseen(void)
{
	static const char write_10[] = "2a 00 00000000 00 0001 00";
	static uint8_t block[BLOCK] = { 0x5e };
	struct disk *a = create("a"), *b = create_unlike("b");
	struct description before, after;
	struct initiator vm, other;
	struct bdev_pause *pause;
	struct iovec segment;

	initiator_open(&vm, "vm", &a->bdev);
	CU_ASSERT(send_data(&vm, "5f 00 00 0000 00000018 00", (uint8_t[24]){ [15] = 1 }, 24) ==
		  SAW_GOOD);
	CU_ASSERT(send_data(&vm, "5f 01 01 0000 00000018 00", (uint8_t[24]){ [7] = 1 }, 24) ==
		  SAW_GOOD);
	before = describe(&vm);
	bdev_budget_set(bdev_own_budget(&a->bdev), BDEV_RATE_IOS, 100000);

	pause = bdev_pause(&a->bdev);
	waiting_write = (struct scsi_task){ .direction = SCSI_TO_DEVICE,
					    .data = io_vec_over(&segment, block, BLOCK),
					    .done = end_write };
	from_hex(write_10, waiting_write.cdb);
	reactors_call(execute_write, vm.port);
	CU_ASSERT(!single_ended);
	CU_ASSERT_FATAL(bdev_replace(&a->bdev, &b->bdev, NULL) == 0);
	bdev_resume(pause);
	control_poll_until(single_ended);
	CU_ASSERT(waiting_write.status == 0 && b->medium[0] == 0x5e && a->started == 0);
	bdev_delete(&a->bdev);

	after = describe(&vm);
	CU_ASSERT(!memcmp(&before, &after, sizeof(before)));
	CU_ASSERT(bdev_budget_get(bdev_own_budget(&b->bdev), BDEV_RATE_IOS) == 100000);
	CU_ASSERT(send_data(&vm, write_10, block, BLOCK) == SAW_GOOD);
	initiator_open(&other, "other", &b->bdev);
	CU_ASSERT(send_data(&other, write_10, block, BLOCK) == SAW_CONFLICT);
	scsi_port_free(vm.port);
	scsi_port_free(other.port);

	/* A unit that is opened anew finds the same identity and state. */
	initiator_open(&vm, "vm", &b->bdev);
	after = describe(&vm);
	CU_ASSERT(!memcmp(before.serial, after.serial, sizeof(before.serial)));
	CU_ASSERT(!memcmp(before.reservation, after.reservation, sizeof(before.reservation)));
	scsi_port_free(vm.port);
	bdev_delete_all();
}

static void a_blk_controller_follows_unseen(void)
{
	struct disk *a = create("a"), *b = create_unlike("b"), *larger = create_unlike("c");
	uint8_t before[VHOST_CONFIG_BYTES] = { 0 }, after[VHOST_CONFIG_BYTES] = { 0 };
	struct vhost_ctrlr *ctrlr;

	ctrlr = vhost_blk_create("vm", NULL, &a->bdev, false, NULL);
	ctrlr->type->read_config(ctrlr, before);
	CU_ASSERT_FATAL(replace(&a->bdev, &b->bdev, NULL) == 0);
	bdev_delete(&a->bdev);
	CU_ASSERT(vhost_blk_device(ctrlr, NULL) == &b->bdev &&
		  !blk_ctrlr_of(ctrlr)->config_changed);
	ctrlr->type->read_config(ctrlr, after);
	CU_ASSERT(!memcmp(before, after, sizeof(before)));

	CU_ASSERT(bdev_resize(&larger->bdev, BLOCKS + 1, NULL) == 0);
	CU_ASSERT(replace(&b->bdev, &larger->bdev, NULL) == 0);
	CU_ASSERT(blk_ctrlr_of(ctrlr)->config_changed);
	vhost_delete(ctrlr, NULL);
	CU_ASSERT(!larger->bdev.holder);
	bdev_delete_all();
}

#define VM_DEPTH 32

static struct frontend *connect_vm(const char *name, struct frontend_disk *disk)
{
	struct frontend_config config = { .queues = 1,
					  .depth = VM_DEPTH,
					  .request_bytes = BLOCK,
					  .segments = 1,
					  .timeout_ms = 60000,
					  .polling = true };
	char *path = xasprintf("%s/%s", folder, name);
	struct frontend *vm;
	int rc;

	WITHOUT_CONTROL_LOCK(vm = frontend_open(path, &config, NULL));
	free(path);
	CU_ASSERT_FATAL(vm != NULL);
	WITHOUT_CONTROL_LOCK(rc = frontend_probe(vm, 0, 0, disk, NULL));
	CU_ASSERT_FATAL(rc == 0);
	return vm;
}

/* Each round sends half of its writes before the pause, and half during it. */
static void swap_under_vm(struct vhost_ctrlr *ctrlr, struct disk *from)
{
	struct frontend_request requests[VM_DEPTH];
	struct frontend_queue *queue;
	struct frontend_disk seen;
	struct frontend *vm;

	CU_ASSERT_FATAL(vhost_start(ctrlr, NULL) == 0);
	vm = connect_vm(ctrlr->name, &seen);
	queue = frontend_queue(vm, 0);
	for (unsigned i = 0; i < VM_DEPTH; i++)
		frontend_request_init(&requests[i], queue, i);
	for (unsigned round = 1; round <= 10; round++) {
		struct disk *to = create((char[]){ 'a' + round, 0 });
		struct bdev_pause *pause = NULL;

		for (unsigned i = 0; i < VM_DEPTH; i++) {
			if (i == VM_DEPTH / 2)
				pause = bdev_pause(&from->bdev);
			frontend_prepare(&requests[i], FRONTEND_WRITE, &seen, i);
			*frontend_sector(&requests[i], &requests[i].out, 0) = round;
			frontend_add(queue, requests[i].head);
			frontend_publish(queue);
			frontend_announce(queue);
		}
		memcpy(to->medium, from->medium, sizeof(to->medium));
		CU_ASSERT_FATAL(bdev_replace(&from->bdev, &to->bdev, NULL) == 0);
		bdev_resume(pause);
		bdev_delete(&from->bdev);
		control_poll_until(frontend_poll(queue) == VM_DEPTH);
		for (size_t i = 0; i < VM_DEPTH; i++) {
			frontend_take(queue);
			CU_ASSERT(frontend_succeeded(&requests[i]) &&
				  to->medium[i * BLOCK] == round);
		}
		from = to;
	}
	WITHOUT_CONTROL_LOCK(frontend_close(vm));
	control_poll_until(vhost_check_unused(ctrlr, NULL) == 0);
	vhost_delete(ctrlr, NULL);
	bdev_delete_all();
}

static void a_vm_writes_through_replacements(void)
{
	struct vhost_ctrlr *scsi = vhost_scsi_create("scsi", NULL, NULL);
	struct disk *disk = create("unreserved");

	CU_ASSERT_FATAL(!scsi_port_add(vhost_scsi_port(scsi),
				       &(struct scsi_lun_config){ .bdev = &disk->bdev }, NULL));
	swap_under_vm(scsi, disk);
	disk = create("a");
	swap_under_vm(vhost_blk_create("blk", NULL, &disk->bdev, false, NULL), disk);
}

static void check_refused(struct bdev *old, struct bdev *successor, const char *why)
{
	struct error error = { 0 };

	CU_ASSERT(replace(old, successor, &error) == -EINVAL && strstr(error.text, why));
}

static void an_unfit_successor_is_refused(void)
{
	struct disk *a = create("a"), *b = create("b");

	check_refused(&a->bdev, bdev_error_create(&a->bdev, (uuid_t){ 0 }, NULL), "depends on");
	check_refused(&b->bdev, &b->bdev, "same storage");
	check_refused(&b->bdev, make_ram_disk("ram", BLOCKS, BLOCK, 0), "lose the data");
	bdev_delete_all();
}

/* ---- A stacked device that does not pass everything through ---- */

static struct layer {
	struct filter filter;
	struct filter_queue queues[2];
	unsigned flushes_at_end; /* of its base */
	bool ended_first;
} layer;

static enum bdev_result layer_submit(void *queue, struct bdev_io *io)
{
	if (io->op == BDEV_WRITE_ZEROES)
		return bdev_done(io, BDEV_UNSUPPORTED);
	return filter_pass(((struct filter_queue *)queue)->base, io);
}

static void *layer_open_queue(struct bdev *bdev, unsigned reactor, struct error *error)
{
	layer.queues[reactor].base = bdev_channel(layer.filter.base, reactor);
	return layer.filter.queues[reactor] = &layer.queues[reactor];
}

static void layer_destroy(struct bdev *bdev)
{
	layer.flushes_at_end = container_of(layer.filter.base, struct disk, bdev)->flushes;
	layer.ended_first = !layer.filter.holder.evicted;
	bdev_release(layer.filter.base);
}

static struct bdev *create_layer(struct disk *base)
{
	static const struct bdev_driver driver = { .name = "layer",
						   .submit = layer_submit,
						   .open_queue = layer_open_queue,
						   .base = filter_base,
						   .destroy = layer_destroy };

	layer = (struct layer){ .filter = { .bdev.driver = &driver, .base = &base->bdev } };
	return filter_register(&layer.filter, "layer", (uuid_t){ 0 }, NULL);
}

static void a_stacked_device_gets_zeroes_written_and_a_last_flush(void)
{
	struct disk *disk = create("a");
	struct bdev *above = create_layer(disk);
	size_t first = 3 * BLOCK, bytes = 700 * BLOCK;

	memset(disk->medium, 0x5e, sizeof(disk->medium));
	CU_ASSERT(
		run(above, (struct bdev_io){ .op = BDEV_WRITE_ZEROES, .lba = 3, .nblocks = 700 }) ==
		BDEV_OK);
	CU_ASSERT(is_zero(disk->medium + first, bytes));
	CU_ASSERT(disk->medium[first - 1] == 0x5e && disk->medium[first + bytes] == 0x5e);
	CU_ASSERT(bdev_delete(above) && layer.flushes_at_end == 1);

	disk->fails_flushes = true;
	CU_ASSERT(!bdev_delete(create_layer(disk)));
	bdev_delete_all();
}

static void a_device_is_deleted_before_a_newer_base(void)
{
	struct disk *old = create("a");

	create_layer(old);
	CU_ASSERT_FATAL(replace(&old->bdev, &create("b")->bdev, NULL) == 0);
	CU_ASSERT(bdev_delete_all() && layer.ended_first);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(a_user_moves_to_another_device_under_io),
		TEST(a_base_is_replaced_under_forwarded_io),
		TEST(requests_wait_when_bounce_buffers_run_out),
		TEST(a_device_has_one_writer_or_many_stable_readers),
		TEST(raid_zeroes_exactly_its_range_and_flushes_every_member),
		TEST(a_split_follows_its_base),
		TEST(an_array_follows_its_member),
		TEST(a_request_is_cancelled_during_a_pause),
		TEST(a_pause_waits_for_a_copy_from_the_device),
		TEST(a_copy_does_not_wait_for_room),
		TEST(a_logical_unit_follows_unseen),
		TEST(start_vhost),
		TEST(a_blk_controller_follows_unseen),
		TEST(a_vm_writes_through_replacements),
		TEST(vhost_shutdown),
		TEST(an_unfit_successor_is_refused),
		TEST(a_stacked_device_gets_zeroes_written_and_a_last_flush),
		TEST(a_device_is_deleted_before_a_newer_base),
		CU_TEST_INFO_NULL,
	};

	folder = use_temporary_state_dir();
	return unit_main("stacking", tests);
}

/* Moving a disk under writers on both reactors, with power cuts, and with a bad destination. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/core.h"
#include "bdev/move_record.h"
#include "support/initiator.h"
#include "support/power_cut_disk.h"
#include "support/unit.h"
#include "vscsi/bdev/move.h"
#include "vscsi/bdev/split.h"

#define BLOCK	    512
#define DISK_BYTES  (24 * MiB)
#define NBLOCKS	    (DISK_BYTES / BLOCK)
#define WRITERS	    16
#define MOST_BLOCKS 160 /* more than one buffer of a write-behind */

static const char *folder;
static struct cut_disk *from, *to;
static uint8_t expected[DISK_BYTES], found[DISK_BYTES + MiB];

/* ---- A guest. Unless they `overlap`, its writers take the stripes of the disk in turn. ---- */

static struct writer {
	struct bdev_io io;
	struct iovec segment;
	struct message message;
	unsigned short random[3];
	uint8_t data[MOST_BLOCKS * BLOCK];
} writers[WRITERS];

static struct bdev *_Atomic served;
static atomic_uint running, writes, errors;
static atomic_bool stopping;
static bool overlap;

static void write_next(struct message *message);

static void write_ended(struct bdev_io *io)
{
	struct writer *writer = container_of(io, struct writer, io);

	errors += io->status != BDEV_OK;
	writes++;
	reactor_post(reactor_self(), &writer->message, write_next);
}

static void write_next(struct message *message)
{
	struct writer *writer = container_of(message, struct writer, message);
	uint64_t round = nrand48(writer->random) % (NBLOCKS / MOST_BLOCKS / WRITERS);
	uint64_t stripe =
		round * WRITERS + (overlap ? nrand48(writer->random) % 8 : writer - writers);
	uint32_t nblocks =
		1 + nrand48(writer->random) % (nrand48(writer->random) % 8 ? 8 : MOST_BLOCKS);
	uint64_t lba = stripe * MOST_BLOCKS + nrand48(writer->random) % (MOST_BLOCKS - nblocks + 1);
	bool unmaps = nrand48(writer->random) % 512 == 0;

	if (stopping) {
		running--;
		return;
	}
	memset(writer->data, unmaps ? 0 : 1 + nrand48(writer->random) % 255, nblocks * BLOCK);
	if (!overlap)
		memcpy(expected + lba * BLOCK, writer->data, nblocks * BLOCK);
	writer->io = (struct bdev_io){
		.op = unmaps ? BDEV_UNMAP : BDEV_WRITE,
		.lba = lba,
		.nblocks = nblocks,
		.data = io_vec_over(&writer->segment, writer->data, nblocks * BLOCK),
		.done = write_ended,
	};
	if (bdev_submit(bdev_channel(served, reactor_self()), &writer->io) == BDEV_DONE)
		write_ended(&writer->io);
}

static void follow(struct bdev_holder *holder, struct bdev *successor)
{
	served = successor;
}

static struct bdev_holder guest = { "the guest", "guest", .replaced = follow };

static void await_writes(unsigned count)
{
	unsigned before = writes;

	control_poll_until(writes - before >= count);
}

static void start_guest(struct bdev *disk)
{
	CU_ASSERT_FATAL(bdev_hold(disk, &guest, NULL) == 0);
	served = disk;
	stopping = false;
	running = WRITERS;
	for (unsigned i = 0; i < WRITERS; i++) {
		unit_random_fill(writers[i].random, sizeof(writers[i].random));
		reactor_post(i % reactor_count(), &writers[i].message, write_next);
	}
}

static void stop_guest(struct cut_disk *where)
{
	await_writes(100);
	stopping = true;
	control_poll_until(!running);
	bdev_release(served);
	cut_disk_peek(where, 0, found, DISK_BYTES);
	CU_ASSERT(!errors && (overlap || memcmp(found, expected, DISK_BYTES) == 0));
}

/* ---- A configuration ---- */

static bool switched, refuses_in_pause, has_refused;
static unsigned commits, failing_commits;

static int check(struct bdev *source, struct bdev *destination, struct error *error)
{
	has_refused |= refuses_in_pause && source->core->pauses;
	return has_refused ? fail(error, EBUSY, "An entry is being changed.") : 0;
}

/* Any other call may save the configuration from here on. */
static void note_switch(struct bdev *source, struct bdev *destination)
{
	CU_ASSERT(!bdev_is_stale(destination, NULL));
	switched = true;
}

/* From here on either may be named, so a power cut must leave the destination whole. */
static int save(struct error *error)
{
	static uint8_t source[DISK_BYTES];

	if (!switched)
		return 0;
	commits++;
	cut_disk_load(to, cut_disk_image(to, CUT_POWER, unit_random(UINT32_MAX)));
	cut_disk_peek(from, 0, source, DISK_BYTES);
	cut_disk_peek(to, 0, found, DISK_BYTES + MiB);
	CU_ASSERT(memcmp(source, found, DISK_BYTES) == 0 && is_zero(found + DISK_BYTES, MiB));
	return commits <= failing_commits ? fail(error, EIO, "The folder is full.") : 0;
}

static void create_disks(void)
{
	static unsigned made;
	struct cut_disk_options options = { .nblocks = NBLOCKS,
					    .max_delay_passes = 4,
					    .seed = unit_random(UINT32_MAX),
					    .no_write_zeroes = made % 2,
					    .unmap = CUT_UNMAP_ZEROES };
	char name[16];

	snprintf(name, sizeof(name), "from%u", ++made);
	from = cut_disk_create(name, &options);
	cut_disk_peek(from, 0, expected, DISK_BYTES);
	options.nblocks += MiB / BLOCK;
	options.unmap = made % 3;
	snprintf(name, sizeof(name), "to%u", made);
	to = cut_disk_create(name, &options);
	switched = overlap = refuses_in_pause = has_refused = false;
	commits = failing_commits = 0;
}

static uint64_t start_move(uint64_t bytes_per_s)
{
	struct bdev_move_config config = { &from->bdev, &to->bdev, bytes_per_s,
					   .hooks = { check, note_switch, save } };
	uint64_t id = 0;

	CU_ASSERT_FATAL(bdev_move_start(&config, &id, NULL) == 0);
	return id;
}

static enum job_state outcome(uint64_t id)
{
	job_wait(id);
	return job_find(id, NULL)->state;
}

/* As the source promised, whatever the destination does with UNMAP. */
static void check_unmapping_zeroes(struct cut_disk *disk)
{
	struct bdev_io io = { .op = BDEV_UNMAP, .nblocks = MiB / BLOCK };

	WITHOUT_CONTROL_LOCK(bdev_submit_and_wait(&disk->bdev, &io));
	cut_disk_peek(disk, 0, found, MiB);
	CU_ASSERT(io.status == BDEV_OK && is_zero(found, MiB));
}

/* ---- Tests ---- */

static void no_write_is_lost_or_reordered(void)
{
	for (unsigned round = 0; round < (getenv("VSCSI_SOAK") ? 300 : 3); round++) {
		uuid_t uuid;

		create_disks();
		uuid_copy(uuid, from->bdev.uuid);
		overlap = round % 3 == 1;
		failing_commits = round == 0;
		start_guest(&from->bdev);
		CU_ASSERT(outcome(start_move(100 * MiB)) == JOB_DONE);
		CU_ASSERT(commits == 1 + failing_commits && !uuid_compare(to->bdev.uuid, uuid));
		CU_ASSERT(bdev_hold(&from->bdev, &(struct bdev_holder){ 0 }, NULL) == -ESTALE);
		stop_guest(to);
		check_unmapping_zeroes(to);
		bdev_delete_all();
	}
}

static void a_base_moves_under_its_parts(void)
{
	create_disks();
	CU_ASSERT_FATAL(bdev_split_create(&from->bdev, 1, 0, NULL) == 0);
	start_guest(bdev_next(&to->bdev));
	CU_ASSERT(outcome(start_move(200 * MiB)) == JOB_DONE);
	CU_ASSERT(bdev_base(served, 0) == &to->bdev);
	stop_guest(to);
	bdev_delete_all();
}

/* Slowly, so that the first pass gains little, and writes go to the destination too. */
static uint64_t start_move_with_write_behind(void)
{
	uint64_t id = start_move(100 * MiB);

	control_poll_until(to->blocks[BDEV_WRITE] > NBLOCKS * 5 / 4 || switched);
	job_set_rate(id, MiB, NULL);
	return id;
}

static void a_destination_that_hangs_and_fails_costs_the_guest_no_error(void)
{
	uint64_t id;

	do { /* until the guest has been quick enough to keep the move from ending */
		create_disks();
		start_guest(&from->bdev);
		id = start_move_with_write_behind();
		if (!switched) {
			unsigned before = writes;

			to->hanging_ops = CUT_ALL_OPS;
			/* A move that is past its last flush still switches. */
			control_poll_until(writes - before >= 2000 || switched);
			to->failing_ops = switched ? 0 : CUT_ALL_OPS;
			to->hanging_ops = 0;
			job_set_rate(id, 0, NULL);
		}
		CU_ASSERT(outcome(id) == (switched ? JOB_DONE : JOB_FAILED));
		CU_ASSERT(bdev_is_stale(&to->bdev, NULL) == !switched);
		stop_guest(switched ? to : from);
		to->failing_ops = 0;
		bdev_delete_all();
	} while (switched);
}

static bool has_hung;

static enum bdev_status hang_once_in_pause(struct cut_disk *disk, const struct bdev_io *io)
{
	if (io->op == BDEV_WRITE && bdev_channel(&from->bdev, reactor_self())->pauses &&
	    !has_hung) {
		disk->hanging_ops = BIT(BDEV_FLUSH);
		has_hung = true;
	}
	return BDEV_OK;
}

static void a_destination_that_hangs_in_the_pause_lets_the_guest_go_on(void)
{
	uint64_t id;

	create_disks();
	to->fault = hang_once_in_pause;
	start_guest(&from->bdev);
	id = start_move(GiB);
	control_poll_until(to->hanging_ops && to->requests[BDEV_FLUSH] >= 2);
	await_writes(1000);
	CU_ASSERT(!switched);
	to->hanging_ops = 0;
	CU_ASSERT(outcome(id) == JOB_DONE);
	stop_guest(to);
	bdev_delete_all();
}

static void a_switch_that_is_refused_leaves_the_destination_stale(void)
{
	uint64_t id;

	create_disks();
	refuses_in_pause = true;
	id = start_move(GiB);
	control_poll_until(has_refused);
	job_stop(id);
	CU_ASSERT(!switched && bdev_is_stale(&to->bdev, NULL));
	bdev_delete_all();
}

static void a_record_has_these_bytes(void)
{
	static const char line[] = "1 M 00000000-0000-0000-0000-000000000001 "
				   "00000000-0000-0000-0000-000000000002 3  a name\n";
	char *path = xasprintf("%s/00000000-0000-0000-0000-000000000009.moved", folder);
	const uuid_t storage = { [15] = 9 };
	const struct move_record *record;

	CU_ASSERT_FATAL(file_replace(path, line, strlen(line), NULL) == 0);
	move_records_load(folder);
	record = move_record_find(storage);
	CU_ASSERT(record->staleness == STALE_MOVED_AWAY && !strcmp(record->other, " a name"));
	CU_ASSERT(record->own_uuid[15] == 1 && record->identity.uuid[15] == 2);
	CU_ASSERT(record->identity.can_unmap && record->identity.unmap_zeroes);
	for (size_t bytes = 0; bytes < strcspn(line, "3") + 2; bytes += 13) {
		CU_ASSERT_FATAL(file_replace(path, line, bytes, NULL) == 0);
		move_records_load(folder);
		CU_ASSERT(move_record_find(storage)->staleness == STALE_DAMAGED_RECORD);
	}
	free(path);
}

static void no_lasting_device_is_made_until_the_folder_can_be_listed(void)
{
	static char link[PATH_MAX];
	const uuid_t storage = { [15] = 10 };

	snprintf(link, sizeof(link), "%s/link", folder);
	CU_ASSERT_FATAL(symlink(link, link) == 0);
	move_records_load(link);
	CU_ASSERT(move_record_look_up(storage, NULL) == -EIO);
	CU_ASSERT_FATAL(unlink(link) == 0);
	control_poll_until(move_record_look_up(storage, NULL) == 0);
	move_records_load(folder);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(no_write_is_lost_or_reordered),
		TEST(a_base_moves_under_its_parts),
		TEST(a_destination_that_hangs_and_fails_costs_the_guest_no_error),
		TEST(a_destination_that_hangs_in_the_pause_lets_the_guest_go_on),
		TEST(a_switch_that_is_refused_leaves_the_destination_stale),
		TEST(a_record_has_these_bytes),
		TEST(no_lasting_device_is_made_until_the_folder_can_be_listed),
		CU_TEST_INFO_NULL,
	};

	folder = use_temporary_state_dir();
	bdev_set_state_dir(folder);
	return unit_main("move", tests);
}

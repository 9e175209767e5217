#include "journal.h"

#include <fcntl.h>
#include <isa-l/crc64.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cluster.h"
#include "sequence.h"

/* ---- Stored: the notes, and /dev/shm/vscsid-<the unit's local ID> ---- */

#define VERSION 1

/* A note is an enum scsi_effect, or else names an entry by its kind and its run's number. */
#define FIRST_ENTRY_NOTE 0x4000
#define RUN_NUMBERS	 0x4000
#define RUNS_KEPT	 32

enum entry_state {
	FREE,
	PENDING,
	LANDED,
	LOST,
	UNKNOWN,
};

struct entry {
	uint32_t state;
	uint32_t run;
	struct scsi_intent intent;
};

/* Each crash that leaves an entry pending starts a new run. An old run's entries stay until their
 * commands are resubmitted.
 */
struct journal {
	uint32_t version;
	uint32_t run;
	struct entry entries[RUNS_KEPT][INTENT_KINDS];
};

_Static_assert(sizeof(struct journal) == 8 + RUNS_KEPT * INTENT_KINDS * 40, "a stored layout");

/* Volatile keeps the stores in order, which is enough: only a later process reads them. */
static volatile struct entry *entry_of(struct journal *journal, unsigned run, unsigned kind)
{
	return &journal->entries[run % RUNS_KEPT][kind];
}

uint64_t scsi_checksum(const void *data, size_t bytes)
{
	return crc64_ecma_refl(0, data, bytes);
}

/* ---- Commands ---- */

static volatile uint16_t *note_of(struct scsi_task *task)
{
	const struct scsi_port *port = task->chan->nexus->port;

	return port->note_of ? port->note_of(task) : NULL;
}

static void set_note(struct scsi_task *task, uint16_t value)
{
	volatile uint16_t *note = note_of(task);

	if (note)
		*note = value;
}

void scsi_note_effect(struct scsi_task *task, enum scsi_effect effect)
{
	set_note(task, effect);
}

void scsi_journal_begin(struct scsi_task *task, enum scsi_intent_kind kind,
			struct scsi_intent intent)
{
	struct journal *journal = task->chan->nexus->lu->journal;
	volatile struct entry *entry;

	if (!journal) {
		set_note(task, EFFECT_UNKNOWN);
		return;
	}
	entry = entry_of(journal, journal->run, kind);
	entry->run = journal->run;
	entry->intent = intent;
	entry->state = PENDING;
	set_note(task, FIRST_ENTRY_NOTE + journal->run % RUN_NUMBERS * INTENT_KINDS + kind);
}

void scsi_journal_end(struct scsi_task *task, enum scsi_intent_kind kind, enum scsi_effect effect)
{
	struct journal *journal = task->chan->nexus->lu->journal;

	set_note(task, effect);
	if (journal)
		entry_of(journal, journal->run, kind)->state = FREE;
}

enum scsi_effect scsi_earlier_effect(struct scsi_task *task)
{
	struct journal *journal = task->chan->nexus->lu->journal;
	volatile uint16_t *place = note_of(task);
	unsigned note = place ? *place : EFFECT_NONE;
	unsigned run = (note - FIRST_ENTRY_NOTE) / INTENT_KINDS;
	volatile struct entry *entry;
	enum scsi_effect effect;

	if (note < FIRST_ENTRY_NOTE)
		return MIN(note, EFFECT_UNKNOWN);
	if (!journal || run % RUNS_KEPT == journal->run % RUNS_KEPT)
		return EFFECT_UNKNOWN;
	entry = entry_of(journal, run, note % INTENT_KINDS);
	if (entry->run % RUN_NUMBERS != run)
		return EFFECT_UNKNOWN;
	effect = entry->state == LANDED ? EFFECT_LANDED
		 : entry->state == LOST ? EFFECT_NONE
					: EFFECT_UNKNOWN;
	if (effect == EFFECT_LANDED && note % INTENT_KINDS == INTENT_CHANGE &&
	    task->chan->nexus->lu->unconfirmed)
		effect = EFFECT_UNKNOWN;
	*place = effect;
	entry->state = FREE;
	return effect;
}

/* ---- After a crash ---- */

static enum entry_state judge(const struct scsi_intent *intent, const void *found, size_t bytes)
{
	uint64_t checksum = scsi_checksum(found, bytes);

	return checksum == intent->after ? LANDED : checksum == intent->before ? LOST : UNKNOWN;
}

static enum entry_state settle_write(struct scsi_lu *lu, const struct scsi_intent *intent)
{
	uint32_t nblocks =
		MIN(intent->range.nblocks, BDEV_SEQUENCE_BUFFER_BYTES / lu->bdev->block_size);
	uint32_t bytes = nblocks * lu->bdev->block_size;
	uint8_t *blocks = xalloc(BDEV_SEQUENCE_BUFFER_BYTES);
	enum entry_state state = UNKNOWN;
	struct iovec segment;
	struct bdev_io io = { .op = BDEV_READ,
			      .lba = intent->range.lba,
			      .nblocks = nblocks,
			      .data = io_vec_over(&segment, blocks, bytes) };

	if (nblocks && bdev_submit_and_wait(lu->bdev, &io) == BDEV_OK)
		state = judge(intent, blocks, bytes);
	free(blocks);
	/* It may have asked for FUA. */
	io = (struct bdev_io){ .op = BDEV_FLUSH };
	return state == LANDED && bdev_submit_and_wait(lu->bdev, &io) != BDEV_OK ? UNKNOWN : state;
}

/* Other daemons may have changed the record since, so it holds each one's last token. */
static enum entry_state settle_in_cluster(const struct scsi_cluster *cluster,
					  const struct scsi_intent *intent)
{
	uint64_t token = scsi_record_receipt(cluster->record, cluster->member.daemon);

	if (intent->before || (!token && cluster->record->receipt_count == MAX_RECEIPTS))
		return UNKNOWN;
	return token == intent->after ? LANDED : LOST;
}

/* The file may have been renamed into place and not yet made durable. */
static enum entry_state settle_change(struct scsi_lu *lu, const struct scsi_intent *intent)
{
	enum entry_state state = judge(intent, lu->state, sizeof(*lu->state));

	if (lu->cluster)
		return settle_in_cluster(lu->cluster, intent);
	return state == LANDED && scsi_state_sync() ? UNKNOWN : state;
}

static void settle(struct scsi_lu *lu, struct journal *journal)
{
	bool run_has_ended = false;

	for (unsigned kind = 0; kind < INTENT_KINDS; kind++) {
		volatile struct entry *entry = entry_of(journal, journal->run, kind);
		struct scsi_intent intent = entry->intent;

		if (entry->state == PENDING)
			entry->state =
				(kind == INTENT_WRITE ? settle_write : settle_change)(lu, &intent);
		run_has_ended |= entry->state != FREE;
	}
	if (!run_has_ended)
		return;
	for (unsigned kind = 0; kind < INTENT_KINDS; kind++)
		entry_of(journal, journal->run + 1, kind)->state = FREE;
	atomic_signal_fence(memory_order_seq_cst);
	journal->run++;
}

/* ---- The shared memory ---- */

static char *name_of(const struct scsi_lu *lu)
{
	char id[UUID_STR_LEN];

	uuid_unparse_lower(bdev_user_local_id(lu->user), id);
	return xasprintf("/vscsid-%s", id);
}

/* Anybody can make a file there. Its page is allocated now, so that no reactor's store can fail. */
static struct journal *map(const char *name)
{
	int fd = shm_open(name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	void *journal = MAP_FAILED;
	struct stat status;

	if (fd >= 0 && fstat(fd, &status) == 0) {
		errno = EPERM;
		if (status.st_uid == geteuid() && fallocate(fd, 0, 0, sizeof(struct journal)) == 0)
			journal = mmap(NULL, sizeof(struct journal), PROT_READ | PROT_WRITE,
				       MAP_SHARED | MAP_POPULATE, fd, 0);
	}
	if (journal == MAP_FAILED)
		log_warning("cannot map /dev/shm%s, so a COMPARE AND WRITE or reservation that a "
			    "crash interrupts will fail: %m",
			    name);
	close_if_open(fd);
	return journal == MAP_FAILED ? NULL : journal;
}

void scsi_journal_open(struct scsi_lu *lu)
{
	char *name = name_of(lu);
	struct journal *journal = map(name);

	free(name);
	if (journal && journal->version != VERSION) /* so that no note about a lost one fits */
		*journal = (struct journal){ .version = VERSION, .run = arc4random() };
	if (journal)
		settle(lu, journal);
	lu->journal = journal;
}

static bool is_awaited(struct journal *journal)
{
	for (unsigned run = 0; run < RUNS_KEPT; run++)
		for (unsigned kind = 0; kind < INTENT_KINDS; kind++)
			if (entry_of(journal, run, kind)->state != FREE)
				return true;
	return false;
}

void scsi_journal_close(struct scsi_lu *lu)
{
	char *name = name_of(lu);

	if (lu->journal) {
		if (!is_awaited(lu->journal))
			shm_unlink(name);
		munmap(lu->journal, sizeof(*lu->journal));
	}
	free(name);
}

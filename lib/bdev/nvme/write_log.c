/* Stored: /dev/shm/vscsid-nvme-1-<ID> is an array of slots. The 1 is its version. */
#include "write_log.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "bdev/driver.h"
#include "vscsi/reactor.h"

#define BLOCK_BYTES (WRITE_LOG_SLOTS * sizeof(struct logged_write))

_Static_assert(sizeof(struct logged_write) == 32, "a stored layout");

/* ---- Buckets, which take the disk's stretches in turn ---- */

#define BUCKETS	       2048
#define STRETCH_BLOCKS 256

static unsigned buckets_spanned(uint64_t lba, uint64_t nblocks)
{
	return MIN(howmany(lba % STRETCH_BLOCKS + nblocks, STRETCH_BLOCKS), BUCKETS);
}

static _Atomic unsigned *bucket(const struct write_log *log, uint64_t lba, unsigned index)
{
	return &log->buckets[(lba / STRETCH_BLOCKS + index) % BUCKETS];
}

static void count_unanswered(struct write_log *log, uint64_t lba, uint32_t nblocks, int change)
{
	for (unsigned i = 0; i < buckets_spanned(lba, nblocks); i++)
		*bucket(log, lba, i) += change;
	log->unanswered += change;
}

static bool may_conflict(const struct write_log *log, uint64_t lba, uint64_t nblocks)
{
	for (unsigned i = 0; log->unanswered && i < buckets_spanned(lba, nblocks); i++)
		if (*bucket(log, lba, i))
			return true;
	return false;
}

/* ---- Opening and closing ---- */

/* The slots are allocated now, so that no reactor's store can fail. */
static bool map(struct write_log *log, int fd, size_t blocks)
{
	void *slots = MAP_FAILED;

	if (fallocate(fd, 0, 0, (off_t)(blocks * BLOCK_BYTES)) == 0)
		slots = mmap(NULL, blocks * BLOCK_BYTES, PROT_READ | PROT_WRITE,
			     MAP_SHARED | MAP_POPULATE, fd, 0);
	if (slots == MAP_FAILED)
		return false;
	if (log->slots)
		munmap(log->slots, log->count * sizeof(*log->slots));
	log->slots = slots;
	log->count = blocks * WRITE_LOG_SLOTS;
	return true;
}

/* Its daemon is dead, and has sent nothing since before `now_ns`. False if the slot is free. */
static bool inherit(struct logged_write *slot, uint64_t now_ns)
{
	if (slot->nblocks && slot->stop_ms &&
	    (slot->stopped_ns <= WRITE_RESENT || slot->stopped_ns == NO_DEADLINE))
		slot->stopped_ns = now_ns + slot->stop_ms * NS_PER_MS;
	slot->stop_ms = 0;
	if (slot->nblocks && slot->stopped_ns > now_ns)
		return true;
	slot->nblocks = 0;
	slot->stopped_ns = WRITE_SENT;
	return false;
}

static bool is_free(const struct logged_write *block)
{
	for (unsigned i = 0; i < WRITE_LOG_SLOTS; i++)
		if (block[i].nblocks)
			return false;
	return true;
}

static size_t count_busy_blocks(const struct write_log *log)
{
	size_t busy = 0;

	for (size_t i = 0; i < log->count; i += WRITE_LOG_SLOTS)
		busy += !is_free(&log->slots[i]);
	return busy;
}

/* Anybody can make a file there. */
static bool load(struct write_log *log, int fd)
{
	uint64_t now_ns = monotonic_ns();
	struct stat status;
	size_t blocks;

	if (fstat(fd, &status) || status.st_uid != geteuid()) {
		errno = EPERM;
		return false;
	}
	blocks = MAX(status.st_size / BLOCK_BYTES, 1);
	if (!map(log, fd, blocks))
		return false;
	for (size_t i = 0; i < log->count; i++)
		if (inherit(&log->slots[i], now_ns))
			count_unanswered(log, log->slots[i].lba, log->slots[i].nblocks, 1);
	return map(log, fd, MAX(blocks, count_busy_blocks(log) + reactor_count()));
}

int write_log_open(struct write_log *log, const uuid_t storage, struct logged_write **blocks,
		   struct error *error)
{
	char text[UUID_STR_LEN];
	int fd, rc = 0;
	uuid_t id;

	bdev_derive_uuid(id, storage, "writes of %s", bdev_instance());
	uuid_unparse_lower(id, text);
	log->name = xasprintf("/vscsid-nvme-1-%s", text);
	log->buckets = xalloc(BUCKETS * sizeof(*log->buckets));
	fd = shm_open(log->name, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (fd < 0 || !load(log, fd))
		rc = fail(error, EIO,
			  "Cannot map /dev/shm%s, which keeps writes in order across a crash: %m.",
			  log->name);
	close_if_open(fd);
	for (size_t i = 0, given = 0; rc == 0 && given < reactor_count(); i += WRITE_LOG_SLOTS)
		if (is_free(&log->slots[i]))
			blocks[given++] = &log->slots[i];
	return rc;
}

void write_log_close(struct write_log *log)
{
	if (log->slots) {
		write_log_prune(log);
		if (!log->unanswered)
			shm_unlink(log->name);
		munmap(log->slots, log->count * sizeof(*log->slots));
	}
	free(log->name);
	free(log->buckets);
}

/* ---- Unanswered writes ---- */

uint64_t write_log_name_controller(const char *address, const char *port, uint16_t id)
{
	uint64_t name;
	uuid_t hash;

	bdev_derive_uuid(hash, NULL, "controller %u at %s %s", id, address, port);
	memcpy(&name, hash, sizeof(name));
	return name;
}

void write_log_note_unanswered(struct write_log *log, struct logged_write *slot)
{
	if (atomic_exchange(&slot->stopped_ns, NO_DEADLINE) == WRITE_SENT)
		count_unanswered(log, slot->lba, slot->nblocks, 1);
}

void write_log_end_unanswered(struct write_log *log, struct logged_write *slot)
{
	uint32_t nblocks = atomic_exchange(&slot->nblocks, 0);

	slot->stopped_ns = WRITE_SENT;
	count_unanswered(log, slot->lba, nblocks, -1);
}

void write_log_note_stop(struct write_log *log, uint64_t controller, uint64_t stopped_ns)
{
	for (size_t i = 0; log->unanswered && i < log->count; i++) {
		struct logged_write *slot = &log->slots[i];
		uint64_t known_ns = slot->stopped_ns;

		/* Its reactor may send it again meanwhile, if the known time comes. */
		if (known_ns > stopped_ns && slot->controller == controller)
			atomic_compare_exchange_strong(&slot->stopped_ns, &known_ns, stopped_ns);
	}
}

uint64_t write_log_last_stop_ns(const struct write_log *log)
{
	uint64_t last_ns = 0;

	for (size_t i = 0; log->unanswered && i < log->count; i++) {
		uint64_t stopped_ns = log->slots[i].stopped_ns;

		last_ns = MAX(last_ns, stopped_ns);
	}
	return last_ns;
}

void write_log_prune(struct write_log *log)
{
	uint64_t now_ns = monotonic_ns();

	for (size_t i = 0; log->unanswered && i < log->count; i++) {
		struct logged_write *slot = &log->slots[i];

		if (slot->nblocks && !slot->stop_ms && slot->stopped_ns <= now_ns)
			write_log_end(log, slot);
	}
}

enum write_conflict write_log_find_conflict(const struct write_log *log, uint64_t lba,
					    uint64_t nblocks, uint64_t now_ns)
{
	enum write_conflict conflict = WRITE_NO_CONFLICT;

	if (!may_conflict(log, lba, nblocks))
		return conflict;
	for (size_t i = 0; i < log->count; i++) {
		const struct logged_write *slot = &log->slots[i];
		uint64_t stopped_ns = slot->stopped_ns;

		if (stopped_ns == WRITE_SENT || slot->lba >= lba + nblocks ||
		    slot->lba + slot->nblocks <= lba)
			continue;
		if (stopped_ns > now_ns)
			return WRITE_MAY_LAND;
		if (slot->stop_ms)
			conflict = WRITE_IS_RETRIED;
	}
	return conflict;
}

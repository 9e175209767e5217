/*
 * The writes that a disk has sent and that are not answered yet. If their controller or this daemon
 * fails, they may still land until that controller has stopped, and nothing may overtake them. The
 * log is in shared memory, so the next daemon finds it.
 */
#pragma once

#include <uuid/uuid.h>

#include "vscsi/control.h"

#define WRITE_LOG_SLOTS 256 /* for each reactor */

/* Values of `stopped_ns`. Any other is a time, which is NO_DEADLINE until it is known. */
#define WRITE_SENT   0
#define WRITE_RESENT 1 /* after its first controller has stopped */

/* Stored. */
struct logged_write {
	_Atomic uint64_t lba;
	_Atomic uint32_t nblocks;    /* 0 if the slot is free */
	_Atomic uint32_t stop_ms;    /* of its controller; 0 for a write of an earlier daemon */
	_Atomic uint64_t controller; /* from write_log_name_controller() */
	_Atomic uint64_t stopped_ns;
};

struct write_log {
	_Atomic unsigned unanswered; /* slots whose `stopped_ns` is not WRITE_SENT */
	struct logged_write *slots;
	size_t count;
	char *name;
	/* Those slots, counted by where they write. Most requests then need not search the log. */
	_Atomic unsigned *buckets;
};

/* ---- Control ---- */

/* Gives each reactor its slots in `blocks`. */
int write_log_open(struct write_log *log, const uuid_t storage, struct logged_write **blocks,
		   struct error *error);
void write_log_close(struct write_log *log);

uint64_t write_log_name_controller(const char *address, const char *port, uint16_t id);

/* The controller has stopped by then at the latest. None of its requests is under way. */
void write_log_note_stop(struct write_log *log, uint64_t controller, uint64_t stopped_ns);

/* From when no unanswered write can land. NO_DEADLINE until that is known. */
uint64_t write_log_last_stop_ns(const struct write_log *log);

void write_log_prune(struct write_log *log); /* of earlier daemons' writes that cannot land now */

/* ---- On a reactor ---- */

/* Only a later process relies on the order of these stores. */
static inline void write_log_begin(struct logged_write *slot, uint64_t lba, uint32_t nblocks,
				   uint64_t controller, uint32_t stop_ms)
{
	atomic_store_explicit(&slot->lba, lba, memory_order_relaxed);
	atomic_store_explicit(&slot->controller, controller, memory_order_relaxed);
	atomic_store_explicit(&slot->stop_ms, stop_ms, memory_order_relaxed);
	atomic_store_explicit(&slot->nblocks, nblocks, memory_order_release);
}

void write_log_end_unanswered(struct write_log *log, struct logged_write *slot);

static inline void write_log_end(struct write_log *log, struct logged_write *slot)
{
	if (unlikely(slot->stopped_ns != WRITE_SENT))
		write_log_end_unanswered(log, slot);
	else
		atomic_store_explicit(&slot->nblocks, 0, memory_order_relaxed);
}

void write_log_note_unanswered(struct write_log *log, struct logged_write *slot);

/* From the least to the most that a request must wait for. */
enum write_conflict {
	WRITE_NO_CONFLICT,
	WRITE_IS_RETRIED, /* an unanswered write, whose controller has stopped, has yet to end */
	WRITE_MAY_LAND,
};

enum write_conflict write_log_find_conflict(const struct write_log *log, uint64_t lba,
					    uint64_t nblocks, uint64_t now_ns);

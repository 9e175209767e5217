/* A change to a record together with the data that it needs, from its lock to its commit. */
#pragma once

#include "store.h"

struct update {
	/* The caller sets the kind, the place and `shared_cluster`. `status` is the result. */
	struct change change;
	void (*done)(struct update *update);
	struct bdev_io *parent; /* the guest's request, or NULL */

	/*
	 * For CHANGE_WRITE: whole subclusters, part of one, or any range of those that have data.
	 * With no segment, it writes zeroes.
	 */
	uint32_t first_byte; /* in the cluster */
	struct io_vec data;

	/* private */
	struct request request;
	uint32_t *counted_in;
	uint64_t to_fill;
	uint32_t filled_bytes; /* of the first of those subclusters */
	bool reads_external;
	bool awaits_buffer;
	struct copy_buffers *buffers;
	uint8_t *buffer;
	STAILQ_ENTRY(update) link;
	struct update_batch *batch;
};

/* On any reactor. `done` runs there later. One that took the parent's cluster stays locked. */
void update_start(struct update *update);
void update_cancel(struct update *update); /* on its reactor; as bdev_cancel() */

/* ---- Control ---- */

/* For work in the background: a bounded number of updates, run together. */
#define BATCH_UPDATES 256

struct update_batch {
	struct lvol_store *store;
	unsigned count;
	uint64_t copied_bytes;
	struct update updates[BATCH_UPDATES];
	/* private */
	unsigned unfinished;
	atomic_bool ended;
	struct message message;
};

struct update_batch *batch_alloc(struct lvol_store *store); /* use free() */
void batch_reset(struct update_batch *batch);
bool batch_has_room(const struct update_batch *batch); /* for those of one more index */

/* These two may also run on a reactor, while the batch's thread waits for that. */
struct update *batch_add(struct update_batch *batch, enum change_kind kind, struct layer *layer,
			 uint32_t index, uint64_t subclusters);
/* Makes the layer hold `present` itself. `data` is the part of that which must be copied. */
void batch_add_copies(struct update_batch *batch, struct layer *layer, uint32_t index,
		      uint64_t present, uint64_t data);

/* Waits. Starts all, or once they have ended, unlocks those that stayed locked. */
void batch_run(struct update_batch *batch);
int batch_check(const struct update_batch *batch, struct error *error); /* its first failure */

struct copy_buffers *copy_buffers_create(unsigned count, bool dma, struct error *error);
void copy_buffers_free(struct copy_buffers *buffers); /* may be NULL */

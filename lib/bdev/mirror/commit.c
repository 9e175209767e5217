/*
 * Changing a mirror's record. A change of members goes to the state folder first, and then to the
 * labels, and only then do reactors act on it. So whichever member a start finds, the folder knows
 * whether a write was ever acknowledged without it.
 */
#include <stdlib.h>

#include "mirror.h"

/* ---- Members ---- */

void mirror_attach(struct member *member)
{
	struct mirror *mirror = member->mirror;

	mirror->attached |= BIT(member->slot);
	mirror->slots_changed = true;
	mirror->uses_folder |= !member->bdev->ephemeral && bdev_state_dir();
	member->was_attached = true;
	member->retry_ns = 0;
	member->reason.text[0] = '\0';
}

void mirror_drop(struct mirror *mirror, unsigned slots, const char *reason)
{
	unsigned in_sync = mirror_in_sync(mirror);

	if (!(in_sync & ~slots))
		slots &= ~lowest_bit(in_sync);
	FOR_EACH_SLOT(slot, slots & mirror->attached) {
		struct member *member = mirror->slots[slot];

		mirror->record.header.slots[slot].state = SLOT_BEHIND;
		regions_add_all(&mirror->record.missed[slot], &mirror->record.dirty);
		mirror->attached &= ~BIT(slot);
		mirror->slots_changed = true;
		error_set(&member->reason, "%s", reason);
		member_retry_later(member);
		log_error("%s: drops its member '%s': %s", mirror->bdev.name, member->bdev->name,
			  reason);
		mirror_stop_reading(mirror);
	}
}

static void drop_failed(struct mirror *mirror, const struct member_batch *batch, unsigned slots,
			const char *what)
{
	for (unsigned i = 0; i < batch->count; i++) {
		const struct member *member = batch->requests[i].member;
		struct error reason;

		if (!member_is_attached(member) || !(slots & BIT(member->slot)))
			continue;
		if (batch->requests[i].given_up)
			error_set(&reason, "It did not answer %s in time.", what);
		else
			error_set(&reason, "It failed %s: %s.", what,
				  bdev_status_text(member_batch_status(batch, i)));
		mirror_drop(mirror, BIT(member->slot), reason.text);
	}
}

/* If all that are in sync have failed, none of them is worse than another. */
static unsigned droppable(const struct mirror *mirror, unsigned failed)
{
	return mirror_in_sync(mirror) & ~failed ? failed : failed & ~mirror_in_sync(mirror);
}

/* ---- Storing ---- */

static void advance_record(struct mirror *mirror)
{
	struct mirror_record *record = &mirror->record;
	struct mirror_header *header = &record->header;

	header->sequence++;
	header->generation += mirror->slots_changed;
	FOR_EACH_SLOT(slot, mirror->attached) {
		header->slots[slot].generation = header->generation;
		strncpy(header->slots[slot].name, mirror->slots[slot]->bdev->name, NAME_BYTES);
	}
	FOR_EACH_SLOT(slot, record_slots_in(header, SLOT_BEHIND) & ~mirror->attached)
		regions_add_all(&record->missed[slot], &record->dirty);
	regions_keep_only(&mirror->intent, &record->dirty);
}

/* A change of members goes to both copies, so that damage to one cannot undo it. */
static int write_to_folder(struct mirror *mirror, unsigned copies, struct error *error)
{
	bool touched = false;
	int rc = 0;

	for (unsigned i = 0; i < copies && rc == 0; i++) {
		WITHOUT_CONTROL_LOCK(rc = folder_write(&mirror->record, mirror->next_folder_copy,
						       &touched, error));
		mirror->next_folder_copy ^= rc == 0;
	}
	mirror->has_folder_record |= touched;
	return rc;
}

/* With labels, the mirror can do without a record there, but not with an old one. */
static int save_in_folder(struct mirror *mirror, bool whole, struct error *error)
{
	bool gone = true;
	int rc;

	if (!mirror->uses_folder || (mirror->labelled && !whole))
		return 0;
	rc = write_to_folder(mirror, whole ? RECORD_COPIES : 1, error);
	if (rc == 0 || !mirror->labelled)
		return rc;
	if (mirror->has_folder_record)
		WITHOUT_CONTROL_LOCK(gone = folder_remove(mirror->record.header.id));
	if (!gone)
		return rc;
	mirror->has_folder_record = false;
	log_warning("%s: its next start will need all of its members: %s", mirror->bdev.name,
		    error->text);
	return 0;
}

static struct member_batch *prepare_labels(struct mirror *mirror)
{
	unsigned slots = mirror->labelled ? mirror->attached : 0;
	const struct mirror_header *header = &mirror->record.header;
	struct member_batch *batch = member_batch_create(mirror, MIRROR_SLOTS);
	void *copy = batch->memory = xalloc(__builtin_popcount(slots) * RECORD_COPY_BYTES);

	FOR_EACH_SLOT(slot, slots) {
		struct member *member = mirror->slots[slot];
		size_t bytes =
			mirror_record_encode(&mirror->record, header->slots[slot].member_id, copy);

		member_batch_add(
			batch, member,
			&(struct bdev_io){
				.op = BDEV_WRITE,
				.flags = BDEV_FUA,
				.lba = member->next_copy * RECORD_COPY_BYTES / header->block_size,
				.nblocks = bytes / header->block_size,
				.data = io_vec_over(&(struct iovec){ 0 }, copy, bytes) });
		copy += RECORD_COPY_BYTES;
	}
	return batch;
}

static enum bdev_status write_labels(struct mirror *mirror, struct error *error)
{
	struct mirror_header *header = &mirror->record.header;
	struct member_batch *batch = prepare_labels(mirror);
	unsigned failed = member_batch_run_on_slots(batch);
	enum bdev_status status = BDEV_OK;

	for (unsigned i = 0; i < batch->count; i++) {
		struct member *member = batch->requests[i].member;

		if (member_batch_status(batch, i) == BDEV_OK) {
			header->slots[member->slot].sequence = header->sequence;
			member->next_copy ^= 1;
		} else if (status == BDEV_OK || mirror_in_sync(mirror) & BIT(member->slot)) {
			status = member_batch_status(batch, i);
			error_set(error, "Cannot write the label of '%s': %s.", member->bdev->name,
				  bdev_status_text(status));
		}
	}
	drop_failed(mirror, batch, droppable(mirror, failed), "a write of its label");
	member_batch_free(batch);
	return status;
}

static void note_committed(struct mirror *mirror)
{
	mirror->slots_changed = false;
	mirror->intent = mirror->record.dirty;
}

enum bdev_status mirror_commit(struct mirror *mirror, struct error *error)
{
	enum bdev_status status;
	struct error cause;
	unsigned attached;

	do {
		attached = mirror->attached;
		advance_record(mirror);
		/* Writes then wait and are retried, as when the storage is full. */
		status = save_in_folder(mirror, mirror->slots_changed, &cause)
				 ? BDEV_NO_SPACE
				 : write_labels(mirror, &cause);
	} while (mirror->attached != attached);
	if (status == BDEV_OK) {
		note_committed(mirror);
	} else {
		log_error("%s: cannot store its record: %s", mirror->bdev.name, cause.text);
		fail(error, EIO, "%s", cause.text);
	}
	mirror_publish(mirror, status);
	return status;
}

/* The labels come first. Once they are newer, no other state folder can vouch for a member. */
int mirror_commit_to_all(struct mirror *mirror, struct error *error)
{
	advance_record(mirror);
	if (write_labels(mirror, error) != BDEV_OK || save_in_folder(mirror, true, error))
		return error_set_errnum(error, EIO);
	note_committed(mirror);
	return 0;
}

/* ---- Members that fail, or do not answer ---- */

static bool any_answers(struct mirror *mirror, unsigned slots)
{
	struct member_batch *batch = member_batch_create(mirror, MIRROR_SLOTS);
	void *block = batch->memory = xalloc((size_t)MIRROR_SLOTS * PAGE_BYTES);
	bool answers = false;

	FOR_EACH_SLOT(slot, slots)
		member_batch_add(
			batch, mirror->slots[slot],
			&(struct bdev_io){ .op = BDEV_READ,
					   .nblocks = 1,
					   .data = io_vec_over(&(struct iovec){ 0 },
							       block + (size_t)slot * PAGE_BYTES,
							       mirror->record.header.block_size) });
	member_batch_run_briefly(batch);
	for (unsigned i = 0; i < batch->count; i++)
		answers |= member_batch_status(batch, i) == BDEV_OK;
	member_batch_free(batch);
	return answers;
}

void mirror_drop_slow(struct mirror *mirror, unsigned slots)
{
	unsigned others = mirror_in_sync(mirror) & ~slots;

	if (!others || !any_answers(mirror, others))
		slots &= ~mirror_in_sync(mirror);
	mirror_drop(mirror, slots, "It did not answer a request in time.");
	if (mirror->slots_changed)
		mirror_commit(mirror, NULL);
}

void member_drop(struct member *member, const char *reason)
{
	struct mirror *mirror = member->mirror;

	refcount_get(&member->users);
	object_lock(&mirror->lock);
	if (member_is_attached(member)) {
		mirror_drop(mirror, BIT(member->slot), reason);
		mirror_commit(mirror, NULL);
	}
	object_unlock(&mirror->lock);
	refcount_put(&member->users);
}

bool mirror_flush_members(struct mirror *mirror, unsigned slots)
{
	struct member_batch *batch = member_batch_create(mirror, MIRROR_SLOTS);
	unsigned failed;

	FOR_EACH_SLOT(slot, slots & mirror->attached)
		member_batch_add(batch, mirror->slots[slot], &(struct bdev_io){ .op = BDEV_FLUSH });
	failed = member_batch_run_on_slots(batch);
	if (failed) {
		object_lock(&mirror->lock);
		drop_failed(mirror, batch, droppable(mirror, failed), "a flush");
		failed &= mirror->attached;
		if (failed)
			mirror_doubt(mirror, &mirror->record.dirty);
		mirror_commit(mirror, NULL);
		object_unlock(&mirror->lock);
	}
	member_batch_free(batch);
	return !failed;
}

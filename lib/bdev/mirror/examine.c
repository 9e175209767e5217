/* What a device holds, and how it stands to a mirror. */
#include <inttypes.h>

#include "mirror.h"

int member_check_fit(const struct member *member, struct error *error)
{
	const struct mirror_header *header = &member->mirror->record.header;
	uint64_t nblocks = header->nblocks + mirror_data_lba(member->mirror);
	const struct bdev *bdev = member->bdev;

	if (bdev == &member->mirror->bdev || bdev_is_above(member->bdev, &member->mirror->bdev))
		return fail(error, EINVAL, "'%s' cannot be a member of '%s', which it depends on.",
			    bdev->name, member->mirror->bdev.name);
	if (bdev->read_only)
		return fail(error, EINVAL, "'%s' is read-only, and a member must take writes.",
			    bdev->name);
	if (bdev->block_size != header->block_size)
		return fail(error, EINVAL, "'%s' has %u-byte blocks, and the mirror has %u.",
			    bdev->name, bdev->block_size, header->block_size);
	if (bdev->nblocks < nblocks)
		return fail(error, EINVAL,
			    "'%s' is too small: it has %" PRIu64 " blocks, and a member of this "
			    "mirror needs %" PRIu64 ".",
			    bdev->name, (uint64_t)bdev->nblocks, nblocks);
	return 0;
}

static enum bdev_status run_on_label(struct member_batch *batch, struct member *member,
				     enum bdev_op op)
{
	const struct bdev *bdev = member->bdev;
	uint32_t nblocks = MIN(RECORD_AREA_BYTES / bdev->block_size, bdev->nblocks);

	batch->memory = xalloc(RECORD_AREA_BYTES);
	member_batch_add(batch, member,
			 &(struct bdev_io){ .op = op,
					    .flags = op == BDEV_WRITE ? BDEV_FUA : 0,
					    .nblocks = nblocks,
					    .data = io_vec_over(&(struct iovec){ 0 }, batch->memory,
								nblocks * bdev->block_size) });
	member_batch_run_briefly(batch);
	return member_batch_status(batch, 0);
}

static void read_label(struct member *member, const void *area, struct finding *finding)
{
	unsigned copy;

	finding->content = mirror_record_decode(area, &finding->label, &copy);
	member->next_copy = finding->content == RECORD_FOUND && !copy;
	uuid_copy(finding->mirror_id, finding->label.header.id);
	uuid_copy(finding->member_id, finding->label.header.member_id);
}

/* A device in RAM has no note. It is only known for as long as the mirror holds it. */
static void read_note(struct member *member, struct finding *finding)
{
	int rc = member->was_attached ? 0 : -ENOENT;

	uuid_copy(finding->member_id, member->bdev->storage);
	uuid_copy(finding->mirror_id, member->mirror->record.header.id);
	if (!member->was_attached && !member->bdev->ephemeral && bdev_state_dir())
		WITHOUT_CONTROL_LOCK(
			rc = folder_read_note(finding->member_id, finding->mirror_id, NULL));
	finding->content = rc == 0 ? RECORD_FOUND : rc == -ENOENT ? RECORD_NONE : RECORD_DAMAGED;
}

/*
 * The flush is for a label that a killed daemon left in the cache: the other copy is about to be
 * overwritten.
 */
void member_examine(struct member *member, struct finding *finding)
{
	struct member_batch *read = member_batch_create(member->mirror, 1),
			    *flush = member_batch_create(member->mirror, 1);
	enum bdev_status status = run_on_label(read, member, BDEV_READ);

	finding->member = member;
	finding->usable = status == BDEV_OK;
	if (finding->usable) {
		member_batch_add(flush, member, &(struct bdev_io){ .op = BDEV_FLUSH });
		member_batch_run_briefly(flush);
		status = member_batch_status(flush, 0);
		finding->flushes = status == BDEV_OK;
		finding->usable = !member_batch_is_late(flush);
	}
	if (status != BDEV_OK)
		error_set(&member->reason, "'%s' cannot be %s: %s.", member->bdev->name,
			  flush->count ? "flushed" : "read",
			  member->late_requests ? "it does not answer" : bdev_status_text(status));
	if (!member->mirror->labelled)
		read_note(member, finding);
	else if (flush->count)
		read_label(member, read->memory, finding);
	member_batch_free(read);
	member_batch_free(flush);
}

bool finding_is_whole(const struct finding *finding)
{
	const struct mirror_header *own = &finding->label.header;
	int slot = record_find_slot(own, finding->member_id);

	return finding->content == RECORD_FOUND && slot >= 0 &&
	       own->slots[slot].state == SLOT_IN_SYNC;
}

enum standing member_standing(const struct finding *finding)
{
	const struct mirror *mirror = finding->member->mirror;
	const struct mirror_header *header = &mirror->record.header, *own = &finding->label.header;
	int slot = record_find_slot(header, finding->member_id);

	if (finding->content != RECORD_FOUND || uuid_compare(finding->mirror_id, header->id))
		return STANDING_STRANGER;
	if (slot < 0 || (mirror->slots[slot] && mirror->slots[slot] != finding->member))
		return STANDING_FORMER;
	if (!mirror->labelled)
		return STANDING_KNOWN;
	if (own->generation > header->slots[slot].generation)
		return finding_is_whole(finding) ? STANDING_DIVERGED : STANDING_ROLLED_BACK;
	return own->sequence < header->slots[slot].sequence ? STANDING_ROLLED_BACK : STANDING_KNOWN;
}

int member_wipe_label(struct member *member, struct error *error)
{
	struct member_batch *batch = member_batch_create(member->mirror, 1);
	enum bdev_status status =
		member->mirror->labelled ? run_on_label(batch, member, BDEV_WRITE) : BDEV_OK;

	member_batch_free(batch);
	member->next_copy = 0;
	if (status == BDEV_OK)
		return 0;
	return fail(error, EIO, "Cannot write the label of '%s': %s.", member->bdev->name,
		    bdev_status_text(status));
}

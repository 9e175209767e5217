/* RAID0 and concatenation: making an array from its members, and taking it apart. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/child.h"
#include "raid.h"

#define MAX_STRIP_KIB (GiB / KiB)

struct raid_dissolution {
	int rc;
	struct error *error;
};

/* ---- Taking apart ---- */

static void free_raid(struct raid *raid)
{
	for (unsigned i = 0; i < raid->member_count; i++)
		bdev_release(raid->members[i].bdev);
	bdev_children_free(raid->clears);
	bdev_children_free(raid->flushes);
	free(raid);
}

static void raid_destroy(struct bdev *bdev)
{
	struct raid *raid = raid_of(bdev);
	struct raid_dissolution *dissolution = raid->dissolution;

	for (unsigned i = 0; i < raid->member_count; i++)
		raid->members[i].holder.replaced = NULL;
	if (dissolution)
		WITHOUT_CONTROL_LOCK(dissolution->rc = raid_free_members(raid, dissolution->error));
	free_raid(raid);
}

bool bdev_raid_is_new(struct bdev *bdev)
{
	return raid_of(bdev)->needs_drafts;
}

int bdev_raid_dissolve(struct bdev *bdev, struct error *error)
{
	struct raid_dissolution dissolution = { .error = error };

	raid_of(bdev)->dissolution = &dissolution;
	bdev_delete(bdev);
	return dissolution.rc;
}

static void evict(struct bdev_holder *holder)
{
	struct raid *raid = container_of(holder, struct raid_member, holder)->raid;

	raid->lost_member = true;
	if (raid->registered)
		bdev_delete(&raid->bdev);
}

static void change_member(struct bdev_holder *holder, struct bdev *successor)
{
	struct raid_member *member = container_of(holder, struct raid_member, holder);

	member->bdev = successor;
	bdev_reopen_queues(&member->raid->bdev);
}

static struct bdev *raid_base(struct bdev *bdev, unsigned index)
{
	return index < raid_of(bdev)->member_count ? raid_of(bdev)->members[index].bdev : NULL;
}

static const struct bdev_driver raid_driver = {
	.name = "raid",
	.product = "Raid Volume",
	.submit = raid_submit,
	.open_queue = raid_open_queue,
	.close_queue = free,
	.base = raid_base,
	.passes_through = true,
	.destroy = raid_destroy,
};

bool bdev_raid_member(struct bdev *bdev, unsigned index, struct bdev_raid_extent *extent)
{
	const struct raid *raid = raid_of(bdev);

	if (index >= raid->member_count)
		return false;
	*extent = (struct bdev_raid_extent){ raid->members[index].bdev, raid->data_lba,
					     raid->members[index].data_blocks };
	return true;
}

/* ---- Making ---- */

static int check_pinned_size(const struct bdev_raid_config *config, unsigned index,
			     struct error *error)
{
	const struct bdev *member = config->members[index];
	uint64_t nblocks = config->member_blocks[index];

	if (bdev_raid_is_labelled(config->labels))
		return fail(error, EINVAL,
			    "An array with labels takes its members' sizes from them.");
	if (nblocks > member->nblocks)
		return fail(error, EINVAL,
			    "'%s' no longer has the %" PRIu64 " blocks that it gave its array. "
			    "Restore its size.",
			    member->name, nblocks);
	if (nblocks % (config->strip_kib * KiB / member->block_size))
		return fail(error, EINVAL, "'%s' must give its array a whole number of strips.",
			    member->name);
	return 0;
}

static int check_member(const struct bdev_raid_config *config, unsigned index, struct error *error)
{
	const struct bdev *member = config->members[index], *first = config->members[0];
	uint64_t least_bytes = config->strip_kib * KiB +
			       (bdev_raid_is_labelled(config->labels) ? RAID_LABEL_AREA_BYTES : 0);

	for (unsigned i = 0; i < index; i++)
		if (config->members[i] == member)
			return fail(error, EINVAL, "'%s' is named twice. Name each member once.",
				    member->name);
	if (member->block_size != first->block_size || member->pi_type != first->pi_type)
		return fail(
			error, EINVAL,
			"Members must be alike, but '%s' has %u-byte blocks and protection type "
			"%u, and '%s' has %u and %u.",
			first->name, first->block_size, first->pi_type, member->name,
			member->block_size, member->pi_type);
	if (config->member_blocks && check_pinned_size(config, index, error))
		return -EINVAL;
	if (member->nblocks * member->block_size < least_bytes)
		return fail(error, EINVAL,
			    "'%s' is too small: a member of this array needs at least %" PRIu64
			    " KiB.",
			    member->name, least_bytes / KiB);
	if (member->ephemeral != first->ephemeral && !config->may_mix)
		return fail(
			error, EINVAL,
			"'%s' is emptied by a restart and '%s' is not, so their array could not "
			"come back. Use members of one kind.",
			(member->ephemeral ? member : first)->name,
			(member->ephemeral ? first : member)->name);
	return 0;
}

static int check_config(const struct bdev_raid_config *config, struct error *error)
{
	int rc = bdev_check_unused(config->name, config->uuid, error);

	if (rc)
		return rc;
	if (config->member_count == 0 || config->member_count > BDEV_RAID_MAX_MEMBERS)
		return fail(error, EINVAL, "An array has 1 to %d members, not %u.",
			    BDEV_RAID_MAX_MEMBERS, config->member_count);
	if (!powerof2(config->strip_kib) || config->strip_kib > MAX_STRIP_KIB ||
	    config->strip_kib * KiB < config->members[0]->block_size)
		return fail(
			error, EINVAL,
			"A strip must be a power of two from one block to 1 GiB, not %u KiB. 64 "
			"is usual.",
			config->strip_kib);
	for (unsigned i = 0; i < config->member_count && rc == 0; i++)
		rc = check_member(config, i, error);
	return rc;
}

void raid_share_promises(struct bdev *bdev, const struct bdev *member, uint32_t aligned_blocks)
{
	bdev->physical_block_size = MAX(bdev->physical_block_size, member->physical_block_size);
	bdev->unmap_granularity = MAX(bdev->unmap_granularity, member->unmap_granularity);
	bdev->atomic_blocks = MIN(MIN(bdev->atomic_blocks, member->atomic_blocks), aligned_blocks);
	if (!powerof2(member->atomic_blocks))
		bdev->atomic_blocks = MIN(bdev->atomic_blocks, 1);
	if (member->aligned_lba != bdev->aligned_lba)
		bdev->aligned_lba = 0;
	if (member->numa_node != bdev->numa_node)
		bdev->numa_node = -1;
	if (member->compare != bdev->compare)
		bdev->compare = BDEV_COMPARE_NEVER;
	bdev->atomic_unaligned &= member->atomic_unaligned;
	bdev->read_only |= member->read_only;
	bdev->ephemeral &= member->ephemeral;
	bdev->write_cache |= member->write_cache;
	bdev->rotational |= member->rotational;
	bdev->wants_dma |= member->wants_dma;
	bdev->can_unmap &= member->can_unmap;
	bdev->unmap_zeroes &= member->unmap_zeroes;
}

static int add_member(struct raid *raid, struct bdev *bdev, struct error *error)
{
	struct raid_member *member = &raid->members[raid->member_count];
	int rc;

	*member = (struct raid_member){
		.bdev = bdev,
		.holder = { .kind = "the RAID device", .name = raid->bdev.name, .evict = evict },
		.raid = raid,
		.data_blocks = (bdev->nblocks - raid->data_lba) & -BIT(raid->strip_shift),
	};
	rc = bdev_hold(bdev, &member->holder, error);
	if (rc)
		return rc;
	raid->member_count++;
	raid_share_promises(&raid->bdev, bdev,
			    MIN(BIT(raid->strip_shift), RAID_LABEL_AREA_BYTES / bdev->block_size));
	return 0;
}

static void trim_to_smallest(struct raid *raid)
{
	uint64_t smallest = UINT64_MAX;

	for (unsigned i = 0; i < raid->member_count; i++)
		smallest = MIN(smallest, raid->members[i].data_blocks);
	for (unsigned i = 0; i < raid->member_count; i++)
		raid->members[i].data_blocks = smallest;
}

/* From the members', so that an array of RAM disks also has the same one after a restart. */
static void derive_uuid(struct raid *raid, uuid_t uuid)
{
	bdev_derive_uuid(uuid, NULL, "raid %u %" PRIu64 " %" PRIu64, raid->level,
			 BIT(raid->strip_shift), raid->data_lba);
	for (unsigned i = 0; i < raid->member_count; i++) {
		char text[UUID_STR_LEN];

		uuid_unparse_lower(uuid, text);
		bdev_derive_uuid(uuid, raid->members[i].bdev->uuid, "%s", text);
	}
}

static struct raid *gather(const struct bdev_raid_config *config, struct error *error)
{
	struct raid *raid = xalloc(sizeof(*raid) + config->member_count * sizeof(raid->members[0]));
	uint32_t block_size = config->members[0]->block_size;

	bdev_inherit(&raid->bdev, config->members[0]);
	raid->bdev.driver = &raid_driver;
	memccpy(raid->bdev.name, config->name, 0, NAME_BYTES);
	raid->level = config->level;
	raid->strip_shift = __builtin_ctzll(config->strip_kib * KiB / block_size);
	if (bdev_raid_is_labelled(config->labels))
		raid->data_lba = RAID_LABEL_AREA_BYTES / block_size;
	for (unsigned i = 0; i < config->member_count; i++) {
		if (add_member(raid, config->members[i], error)) {
			free_raid(raid);
			return NULL;
		}
		if (config->member_blocks)
			raid->members[i].data_blocks = config->member_blocks[i];
	}
	if (raid->level == BDEV_RAID_STRIPED)
		trim_to_smallest(raid);
	if (uuid_is_null(config->uuid))
		derive_uuid(raid, raid->label_uuid);
	else
		uuid_copy(raid->label_uuid, config->uuid);
	return raid;
}

static void lay_out(struct raid *raid)
{
	uint64_t nblocks = 0, edges = BIT(31);

	for (unsigned i = 0; i < raid->member_count; i++) {
		raid->members[i].array_lba = nblocks;
		edges |= nblocks;
		nblocks += raid->members[i].data_blocks;
	}
	raid->bdev.nblocks = nblocks;
	/* A concatenation splits requests only where members meet. */
	raid->bdev.limits.boundary_blocks =
		raid->level == BDEV_RAID_STRIPED ? BIT(raid->strip_shift) : edges & -edges;
	raid->bdev.limits.clears_across_boundary = true;
}

struct bdev *bdev_raid_create(const struct bdev_raid_config *config, struct error *error)
{
	struct raid *raid = check_config(config, error) ? NULL : gather(config, error);
	int rc;

	if (!raid)
		return NULL;
	rc = raid_create_children(raid, error);
	WITHOUT_CONTROL_LOCK(rc = rc ?: raid_check_labels(raid, config->labels, error) ?: raid_write_labels(raid, error));
	if (rc == 0 && raid->lost_member)
		rc = fail(error, ENODEV,
			  "A member of '%s' was deleted while the array was being made.",
			  config->name);
	lay_out(raid);
	uuid_copy(raid->bdev.uuid, uuid_is_null(config->uuid) ? raid->label_uuid : config->uuid);
	uuid_copy(raid->bdev.storage, raid->label_id); /* null without labels */
	if (rc || bdev_register(&raid->bdev, config->name, error)) {
		free_raid(raid);
		return NULL;
	}
	raid->registered = true;
	for (unsigned i = 0; i < raid->member_count; i++)
		raid->members[i].holder.replaced = change_member;
	if (!raid->data_lba)
		log_warning("%s has no labels, so the order of its members and its strip size are "
			    "not checked",
			    config->name);
	return &raid->bdev;
}

/* The label at the start of each member of an array, which guards against wrong assembly. */
#include <endian.h>
#include <inttypes.h>
#include <isa-l/crc.h>
#include <stdlib.h>
#include <string.h>

#include "raid.h"

#define MAGIC	   "VSCSRAID"
#define SPDK_MAGIC "SPDKRAID"
#define VERSION	   1

/* How much of a member is read to find that it is blank. Holes do not count. */
#define MOST_SCANNED_BYTES (256 * MiB)

#define START_AFRESH "To start a new array and lose what is there, set `labels` to \"overwrite\"."
#define SERVE_AS_IT_IS                                                                             \
	"If it is part of an SPDK array without a superblock, set `labels` to \"none\". "

/* Little-endian on the medium. The rest of the label area is zero. */
struct label {
	char magic[8];
	uint32_t version;
	uint32_t checksum; /* CRC-32C of the label with this field zero */
	uuid_t id;
	uuid_t uuid;
	uint64_t data_blocks;
	uint32_t block_size;
	uint32_t strip_blocks;
	uint32_t level;
	uint32_t member_count;
	uint32_t index;
	uint32_t in_use; /* 0 in a draft, and on a member that has been freed */
};

enum content {
	BLANK,
	DRAFT, /* as good as blank, unless another member has the finished label */
	LABELLED,
	DAMAGED,
	NEWER,
	SPDK_SUPERBLOCK,
	MIRROR,
	OTHER_DATA,
};

struct finding {
	enum content content;
	struct label label;
};

static uint32_t checksum(struct label label)
{
	label.checksum = 0;
	return htole32(~crc32_iscsi((uint8_t *)&label, sizeof(label), ~0U));
}

static struct label make_label(const struct raid *raid, unsigned index, bool in_use)
{
	struct label label = {
		.magic = MAGIC,
		.version = htole32(VERSION),
		.data_blocks = htole64(raid->members[index].data_blocks),
		.block_size = htole32(raid->bdev.block_size),
		.strip_blocks = htole32(BIT(raid->strip_shift)),
		.level = htole32(raid->level),
		.member_count = htole32(raid->member_count),
		.index = htole32(index),
		.in_use = htole32(in_use),
	};

	uuid_copy(label.id, raid->label_id);
	uuid_copy(label.uuid, raid->label_uuid);
	label.checksum = checksum(label);
	return label;
}

/* ---- Reading and writing ---- */

static int transfer(struct bdev *member, enum bdev_op op, uint64_t lba, void *area, uint32_t bytes,
		    struct error *error)
{
	struct iovec segment;
	struct bdev_io io = {
		.op = op,
		.flags = op == BDEV_WRITE ? BDEV_FUA : 0,
		.lba = lba,
		.nblocks = bytes / member->block_size,
		.data = io_vec_over(&segment, area, bytes),
	};

	if (bdev_submit_and_wait(member, &io) == BDEV_OK)
		return 0;
	return fail(error, EIO, "Cannot %s the RAID label of '%s'. Check that device and the log.",
		    op == BDEV_READ ? "read" : "write", member->name);
}

static enum content classify(const struct label *label, const uint8_t *area, size_t bytes)
{
	if (memcmp(label->magic, SPDK_MAGIC, sizeof(label->magic)) == 0)
		return SPDK_SUPERBLOCK;
	if (memcmp(label->magic, RAID_MIRROR_MAGIC, sizeof(label->magic)) == 0)
		return MIRROR;
	if (memcmp(label->magic, MAGIC, sizeof(label->magic)) != 0)
		return is_zero(area, bytes) ? BLANK : OTHER_DATA;
	if (le32toh(label->version) > VERSION)
		return NEWER;
	if (label->checksum != checksum(*label))
		return DAMAGED;
	if (label->in_use)
		return LABELLED;
	return is_zero(area + sizeof(*label), bytes - sizeof(*label)) ? DRAFT : OTHER_DATA;
}

/* Partition tables, file systems and other arrays all leave a mark at one end or the other. */
static int examine(struct bdev *member, struct finding *finding, struct error *error)
{
	uint64_t member_bytes = member->nblocks * member->block_size;
	uint32_t bytes = MIN(RAID_LABEL_AREA_BYTES, member_bytes);
	uint8_t *area = mem_reserve(bytes, error);
	int rc;

	if (!area)
		return -ENOMEM;
	rc = transfer(member, BDEV_READ, 0, area, bytes, error);
	memcpy(&finding->label, area, sizeof(finding->label));
	finding->content = classify(&finding->label, area, bytes);
	if (rc == 0 && finding->content == BLANK) {
		rc = transfer(member, BDEV_READ, (member_bytes - bytes) / member->block_size, area,
			      bytes, error);
		finding->content = is_zero(area, bytes) ? BLANK : OTHER_DATA;
	}
	mem_unreserve(area, bytes);
	return rc;
}

static uint32_t count_known_zeroes(struct bdev *member, uint64_t lba)
{
	struct bdev_io io = { .op = BDEV_QUERY_EXTENT,
			      .lba = lba,
			      .nblocks = MIN(member->nblocks - lba, UINT32_MAX) };

	return bdev_submit_and_wait(member, &io) == BDEV_OK && io.extent.zeroes ? io.extent.nblocks
										: 0;
}

/* An array without labels leaves no mark: its members may have data anywhere. */
static int check_blank_throughout(struct bdev *member, struct error *error)
{
	uint8_t *area = mem_reserve(RAID_LABEL_AREA_BYTES, error);
	uint64_t lba = 0, scanned_bytes = 0;
	bool blank = true;
	int rc = 0;

	if (!area)
		return -ENOMEM;
	while (!rc && blank && lba < member->nblocks && scanned_bytes < MOST_SCANNED_BYTES) {
		uint32_t nblocks = count_known_zeroes(member, lba);

		if (!nblocks) {
			nblocks = MIN(RAID_LABEL_AREA_BYTES / member->block_size,
				      member->nblocks - lba);
			rc = transfer(member, BDEV_READ, lba, area, nblocks * member->block_size,
				      error);
			blank = is_zero(area, (size_t)nblocks * member->block_size);
			scanned_bytes += RAID_LABEL_AREA_BYTES;
		}
		lba += nblocks;
	}
	mem_unreserve(area, RAID_LABEL_AREA_BYTES);
	if (rc || (blank && lba == member->nblocks))
		return rc;
	return fail(error, EINVAL, "'%s' %s data but no RAID label. " SERVE_AS_IT_IS START_AFRESH,
		    member->name, blank ? "is too large to scan, and may hold" : "holds");
}

static int write_all(const struct raid *raid, bool in_use, uint32_t bytes, struct error *error)
{
	uint8_t *area = mem_reserve(bytes, error);
	int rc = 0;

	if (!area)
		return -ENOMEM;
	for (unsigned i = 0; i < raid->member_count && rc == 0; i++) {
		struct label label = make_label(raid, i, in_use);

		memcpy(area, &label, sizeof(label));
		rc = transfer(raid->members[i].bdev, BDEV_WRITE, 0, area, bytes, error);
	}
	mem_unreserve(area, bytes);
	return rc;
}

/* Drafts first, so that a crash halfway cannot look like an array that has lost a member. */
int raid_write_labels(struct raid *raid, struct error *error)
{
	int rc = raid->needs_drafts ? write_all(raid, false, RAID_LABEL_AREA_BYTES, error) : 0;

	return rc == 0 && raid->needs_labels ? write_all(raid, true, PAGE_BYTES, error) : rc;
}

int raid_free_members(struct raid *raid, struct error *error)
{
	return raid->data_lba ? write_all(raid, false, PAGE_BYTES, error) : 0;
}

/* ---- Judging ---- */

static int refuse_unreadable(const char *name, enum content content, struct error *error)
{
	switch (content) {
	case DAMAGED:
		return fail(
			error, EINVAL,
			"The RAID label of '%s' is damaged. Restore its first block. " START_AFRESH,
			name);
	case NEWER:
		return fail(
			error, EINVAL,
			"'%s' has a RAID label from a later version of vscsid. Use that version.",
			name);
	case SPDK_SUPERBLOCK:
		return fail(
			error, EINVAL,
			"'%s' has an SPDK RAID superblock, which vscsid does not read. Copy the "
			"array's data off with SPDK. " START_AFRESH,
			name);
	case MIRROR:
		return fail(error, EINVAL,
			    "'%s' has the label of a mirror. Ask for raid1, with `labels` set to "
			    "\"auto\". " START_AFRESH,
			    name);
	default:
		return 0;
	}
}

static int check_shape(const struct raid *raid, const char *name, const struct label *label,
		       struct error *error)
{
	uint64_t strip_bytes = (uint64_t)le32toh(label->strip_blocks) * le32toh(label->block_size);

	if (le32toh(label->block_size) != raid->bdev.block_size)
		return fail(
			error, EINVAL,
			"'%s' joined its array with %u-byte blocks, not %u. Create it with those.",
			name, le32toh(label->block_size), raid->bdev.block_size);
	if (le32toh(label->level) != raid->level ||
	    le32toh(label->strip_blocks) != BIT(raid->strip_shift) ||
	    le32toh(label->member_count) != raid->member_count)
		return fail(error, EINVAL,
			    "'%s' belongs to a %s array of %u members with %" PRIu64 " KiB strips, "
			    "and any other layout would scramble its data. Ask for that "
			    "one. " START_AFRESH,
			    name, le32toh(label->level) == BDEV_RAID_CONCAT ? "concat" : "raid0",
			    le32toh(label->member_count), strip_bytes / KiB);
	return 0;
}

static int check_member(struct raid *raid, unsigned index, const struct finding *finding,
			const char *witness, struct error *error)
{
	struct raid_member *member = &raid->members[index];
	const struct label *label = &finding->label;
	const char *name = member->bdev->name;
	uint64_t data_blocks = le64toh(label->data_blocks);

	if (finding->content == LABELLED && uuid_compare(label->id, raid->label_id))
		return fail(error, EINVAL,
			    "'%s' and '%s' belong to different arrays. Name the members of "
			    "one. " START_AFRESH,
			    witness, name);
	if ((finding->content != LABELLED && finding->content != DRAFT) ||
	    uuid_compare(label->id, raid->label_id))
		return fail(error, EINVAL,
			    "'%s' belongs to an array, but '%s' %s. Name the missing "
			    "member. " START_AFRESH,
			    witness, name,
			    finding->content == OTHER_DATA ? "holds other data" : "is blank");
	if (le32toh(label->index) != index)
		return fail(
			error, EINVAL,
			"'%s' is given as member %u of the array, but it is member %u. List the "
			"members in the order that the array was made with.",
			name, index + 1, le32toh(label->index) + 1);
	if (data_blocks == 0 || data_blocks % BIT(raid->strip_shift) ||
	    data_blocks > member->bdev->nblocks - raid->data_lba ||
	    (index && raid->level == BDEV_RAID_STRIPED &&
	     data_blocks != raid->members[0].data_blocks))
		return fail(error, EINVAL,
			    "'%s' no longer has the %" PRIu64 " blocks that it gave its array. "
			    "Restore its size.",
			    name, data_blocks);
	member->data_blocks = data_blocks;
	raid->needs_labels |= finding->content == DRAFT;
	return 0;
}

static int assemble(struct raid *raid, const struct finding *findings, unsigned witness,
		    struct error *error)
{
	const char *name = raid->members[witness].bdev->name;
	int rc;

	if (!raid->data_lba)
		return fail(error, EINVAL,
			    "'%s' has a RAID label, which an array without labels would serve as "
			    "data. Set `labels` to \"auto\".",
			    name);
	uuid_copy(raid->label_id, findings[witness].label.id);
	uuid_copy(raid->label_uuid, findings[witness].label.uuid);
	rc = check_shape(raid, name, &findings[witness].label, error);
	for (unsigned i = 0; i < raid->member_count && rc == 0; i++)
		rc = check_member(raid, i, &findings[i], name, error);
	return rc;
}

static int start_afresh(struct raid *raid, struct error *error)
{
	if (raid->bdev.read_only)
		return fail(error, EROFS,
			    "A new array must label its members, and one of these is read-only.");
	uuid_generate_random(raid->label_id);
	raid->needs_drafts = raid->needs_labels = true;
	return 0;
}

/* As a null disk. */
static bool stores_nothing(const struct bdev *member)
{
	return member->ephemeral && !member->unmap_zeroes;
}

static int check_free(struct bdev *member, enum content content, bool throughout,
		      struct error *error)
{
	if (content == OTHER_DATA)
		return fail(error, EINVAL,
			    "'%s' holds data but no RAID label. " SERVE_AS_IT_IS START_AFRESH,
			    member->name);
	return content == BLANK && throughout && !stores_nothing(member)
		       ? check_blank_throughout(member, error)
		       : 0;
}

static int judge(struct raid *raid, const struct finding *findings, enum bdev_raid_labels labels,
		 struct error *error)
{
	int rc = 0;

	for (unsigned i = 0; i < raid->member_count; i++)
		if (findings[i].content == LABELLED)
			return assemble(raid, findings, i, error);
	if (!raid->data_lba)
		return 0;
	for (unsigned i = 0; i < raid->member_count && rc == 0; i++)
		rc = check_free(raid->members[i].bdev, findings[i].content,
				labels == BDEV_RAID_LABELS_AUTO, error);
	return rc ?: start_afresh(raid, error);
}

int raid_check_labels(struct raid *raid, enum bdev_raid_labels labels, struct error *error)
{
	struct finding *findings;
	int rc = 0;

	if (labels == BDEV_RAID_LABELS_UNCHECKED)
		return 0;
	if (labels == BDEV_RAID_LABELS_OVERWRITE)
		return start_afresh(raid, error);
	findings = xalloc(raid->member_count * sizeof(*findings));
	for (unsigned i = 0; i < raid->member_count && rc == 0; i++) {
		struct bdev *member = raid->members[i].bdev;

		rc = examine(member, &findings[i], error);
		if (rc == 0)
			rc = refuse_unreadable(member->name, findings[i].content, error);
	}
	if (rc == 0)
		rc = judge(raid, findings, labels, error);
	free(findings);
	return rc;
}

/* ---- One device, for a mirror ---- */

static int examine_outsider(struct bdev *member, struct finding *finding, struct error *error)
{
	int rc = examine(member, finding, error)
			 ?: refuse_unreadable(member->name, finding->content, error);

	if (rc == 0 && finding->content == LABELLED)
		return fail(error, EINVAL, "'%s' belongs to a raid0 or concat array. " START_AFRESH,
			    member->name);
	return rc;
}

int raid_check_unlabelled(struct bdev *member, struct error *error)
{
	return examine_outsider(member, &(struct finding){ 0 }, error);
}

int raid_check_blank(struct bdev *member, bool *zeroes, struct error *error)
{
	struct finding finding = { 0 };
	int rc = examine_outsider(member, &finding, error)
			 ?: check_free(member, finding.content, zeroes, error);

	if (zeroes)
		*zeroes = finding.content == BLANK;
	return rc;
}

int raid_free_member(struct bdev *member, struct error *error)
{
	struct label *draft = mem_reserve(RAID_LABEL_AREA_BYTES, error);
	int rc;

	if (!draft)
		return -ENOMEM;
	*draft = (struct label){ .magic = MAGIC, .version = htole32(VERSION) };
	draft->checksum = checksum(*draft);
	rc = transfer(member, BDEV_WRITE, 0, draft, RAID_LABEL_AREA_BYTES, error);
	mem_unreserve(draft, RAID_LABEL_AREA_BYTES);
	return rc;
}

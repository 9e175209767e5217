/* libblkid reads only files, so it is shown a sparse file with both ends of the device in it. */
#include "vscsi/bdev/signature.h"

#include <blkid/blkid.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define HEAD_BYTES  (5 * MiB) /* LUKS2 may have its second header at 4 MiB */
#define TAIL_BYTES  (2 * MiB) /* firmware RAID, md, ZFS and GPT keep labels there */
#define PIECE_BYTES MiB

/* What libblkid does not know. Each is at the start of the device. */
static const struct {
	const char *magic, *text;
} labels[] = {
	{ "VSCSRAID", "a member of a RAID array" },
	{ "VSCSLVOL", "a volume store" },
	{ "VSCSMIRR", "a member of a mirror" },
	{ "SPDKRAID", "a member of an SPDK RAID array" },
	{ "SPDKBLOB", "an SPDK volume store" },
	{ "QFI\xfb", "a qcow2 image" },
};

/* ---- The copy ---- */

static int copy_piece(struct bdev *bdev, uint64_t offset, uint32_t bytes, void *buffer, int fd,
		      struct error *error)
{
	struct iovec segment;
	struct bdev_io io = { .op = BDEV_READ,
			      .lba = offset / bdev->block_size,
			      .nblocks = bytes / bdev->block_size,
			      .data = io_vec_over(&segment, buffer, bytes) };

	if (bdev_submit_and_wait(bdev, &io) != BDEV_OK)
		return fail(error, EIO, "Cannot read '%s' to see what it holds: %s.", bdev->name,
			    bdev_status_text(io.status));
	if (pwrite(fd, buffer, bytes, (off_t)offset) != (ssize_t)bytes)
		return fail(error, ENOMEM, "There is no memory to see what '%s' holds.",
			    bdev->name);
	return 0;
}

static int copy_ends(struct bdev *bdev, uint64_t size, int fd, struct error *error)
{
	void *buffer = mem_reserve(PIECE_BYTES, error);
	int rc = 0;

	if (!buffer)
		return -ENOMEM;
	for (uint64_t offset = 0; !rc && offset < size; offset += PIECE_BYTES) {
		if (offset == HEAD_BYTES)
			offset = MAX(offset, size - TAIL_BYTES);
		rc = copy_piece(bdev, offset, MIN(PIECE_BYTES, size - offset), buffer, fd, error);
	}
	mem_unreserve(buffer, PIECE_BYTES);
	return rc;
}

/* ---- Looking at it ---- */

static bool find_label(int fd, struct bdev_signature *found)
{
	char head[16];

	if (pread(fd, head, sizeof(head), 0) != sizeof(head))
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(labels); i++)
		if (memcmp(head, labels[i].magic, strlen(labels[i].magic)) == 0)
			snprintf(found->text, sizeof(found->text), "%s", labels[i].text);
	return found->text[0];
}

static void describe(blkid_probe probe, struct bdev_signature *found)
{
	const char *type = "unknown", *usage = "", *what = "a partition table";

	if (blkid_probe_lookup_value(probe, "TYPE", &type, NULL) == 0) {
		blkid_probe_lookup_value(probe, "USAGE", &usage, NULL);
		what = strcmp(usage, "filesystem") ? "a signature" : "a file system";
	} else {
		blkid_probe_lookup_value(probe, "PTTYPE", &type, NULL);
	}
	snprintf(found->text, sizeof(found->text), "%s (%s)", what, type);
}

static bool ask_libblkid(int fd, uint32_t block_size, struct bdev_signature *found)
{
	blkid_probe probe = blkid_new_probe();
	int rc = -1;

	if (probe && blkid_probe_set_device(probe, fd, 0, 0) == 0) {
		blkid_probe_set_sectorsize(probe, block_size);
		blkid_probe_set_superblocks_flags(probe, BLKID_SUBLKS_TYPE | BLKID_SUBLKS_USAGE |
								 BLKID_SUBLKS_BADCSUM);
		blkid_probe_enable_partitions(probe, true);
		blkid_probe_set_partitions_flags(probe, BLKID_PARTS_FORCE_GPT);
		rc = blkid_do_probe(probe);
	}
	if (rc == 0)
		describe(probe, found);
	blkid_free_probe(probe);
	return rc >= 0;
}

static int find_signature(struct bdev *bdev, struct bdev_signature *found, struct error *error)
{
	uint64_t size = bdev->nblocks * bdev->block_size;
	int fd = memfd_create("signature", MFD_CLOEXEC);
	int rc;

	if (fd < 0)
		return fail(error, EIO, "Cannot see what '%s' holds: %m.", bdev->name);
	rc = copy_ends(bdev, size, fd, error);
	if (!rc && !find_label(fd, found) && !ask_libblkid(fd, bdev->block_size, found))
		rc = fail(error, EIO, "libblkid cannot tell what '%s' holds.", bdev->name);
	close(fd);
	return rc;
}

int bdev_find_signature(struct bdev *bdev, struct bdev_signature *found, struct error *error)
{
	int rc;

	*found = (struct bdev_signature){ 0 };
	WITHOUT_CONTROL_LOCK(rc = find_signature(bdev, found, error));
	return rc;
}

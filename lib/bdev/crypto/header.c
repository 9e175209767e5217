#include "header.h"

#include <string.h>

#define LUKS_MAGIC "LUKS\xba\xbe"

static void note_eviction(struct bdev_holder *holder)
{
	struct header_reader *reader = container_of(holder, struct header_reader, holder);

	reader->evicted = true;
}

int header_reader_open(struct header_reader *reader, struct bdev *base, const char *name,
		       struct error *error)
{
	*reader = (struct header_reader){
		.holder = { .kind = "the encrypted device", .name = name, .evict = note_eviction },
		.base = base,
	};
	return bdev_hold(base, &reader->holder, error);
}

int header_reader_close(struct header_reader *reader, struct error *error)
{
	bdev_release_holder(reader->base, &reader->holder);
	return reader->evicted ? fail(error, ENODEV, "'%s' is being deleted.", reader->base->name)
			       : 0;
}

int header_read(const struct header_reader *reader, uint64_t offset, void *to, uint32_t bytes,
		struct error *error)
{
	struct bdev *base = reader->base;
	struct iovec segment;
	struct bdev_io io = { .op = BDEV_READ,
			      .lba = offset / base->block_size,
			      .nblocks = bytes / base->block_size,
			      .data = io_vec_over(&segment, to, bytes) };

	if (bdev_submit_and_wait(base, &io) != BDEV_OK)
		return fail(error, EIO, "Cannot read the start of '%s': %s.", base->name,
			    bdev_status_text(io.status));
	return 0;
}

int header_is_luks(const struct header_reader *reader, struct error *error)
{
	alignas(PAGE_BYTES) char block[PAGE_BYTES] = "";

	return header_read(reader, 0, block, reader->base->block_size, error)
		       ?: !memcmp(block, LUKS_MAGIC, strlen(LUKS_MAGIC));
}

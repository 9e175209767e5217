#include "lvol_rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define WORDS (CUT_SECTOR / sizeof(uint64_t))

struct error rig_error;
_Atomic uint64_t rig_clock = 1;

void rig_require(bool holds, const char *text, const char *file, int line)
{
	if (holds)
		return;
	fprintf(stderr, "%s:%d: %s failed. The latest error: %s\n", file, line, text,
		rig_error.text);
	abort();
}

/* ---- Stores and volumes ---- */

struct lvol_store *rig_create_store(struct bdev *base, uint32_t cluster_bytes)
{
	struct lvol_store_config config = { "store", cluster_bytes, .max_volumes = 32 };

	return MUST_GET(lvol_store_create(base, &config, &rig_error));
}

struct lvol_store *rig_open_store(struct bdev *base)
{
	struct lvol_store *store = MUST_GET(lvol_store_open(base, false, &rig_error));

	MUST(lvol_store_claim(store, &rig_error));
	lvol_store_publish(store);
	return store;
}

struct lvol_store_info rig_store_info(struct lvol_store *store)
{
	struct lvol_store_info info;

	lvol_store_await_reclaim(store, NO_DEADLINE);
	lvol_store_describe(store, &info);
	return info;
}

struct lvol *rig_create(struct lvol_store *store, const char *name, uint64_t bytes, bool thin)
{
	return MUST_GET(
		lvol_create(store, &(struct lvol_config){ name, bytes, .thin = thin }, &rig_error));
}

struct lvol *rig_snapshot(struct lvol *volume, const char *name)
{
	struct lvol *snapshot;

	MUST(lvol_snapshot(&volume, &name, 1, &snapshot, &rig_error));
	return snapshot;
}

struct lvol_info rig_info(struct lvol *volume)
{
	struct lvol_info info;

	lvol_describe(MUST_GET(volume), &info);
	return info;
}

struct bdev *rig_bdev(struct lvol *volume)
{
	return MUST_GET(rig_info(volume).bdev);
}

int rig_inflate(struct lvol *volume, enum lvol_inflation_kind kind)
{
	struct lvol_inflation *inflation = lvol_inflation_begin(volume, kind, &rig_error);
	struct lvol_progress progress;
	int rc;

	if (!inflation)
		return -rig_error.errnum;
	while ((rc = lvol_inflation_step(inflation, &progress, &rig_error)) > 0)
		;
	lvol_inflation_end(inflation);
	return rc;
}

/* ---- Data ---- */

static uint64_t word_of(uint64_t offset, uint32_t stamp)
{
	return stamp ? (offset / CUT_SECTOR) << 32 | stamp : 0;
}

void stamp_fill(void *buffer, uint64_t offset, size_t bytes, uint32_t stamp)
{
	uint64_t *words = buffer;

	for (size_t i = 0; i < bytes / sizeof(*words); i++)
		words[i] = word_of(offset + i * sizeof(*words), stamp);
}

uint32_t stamp_of(const void *sector, uint64_t offset)
{
	const uint64_t *words = sector;
	bool uniform = memcmp(words, words + 1, (WORDS - 1) * sizeof(*words)) == 0;

	return uniform && words[0] == word_of(offset, words[0]) ? (uint32_t)words[0] : BAD_STAMP;
}

enum bdev_status rig_request(struct bdev *bdev, enum bdev_op op, uint8_t flags, uint64_t offset,
			     uint64_t bytes, uint32_t stamp)
{
	static unsigned turn;
	struct rig_io request;

	rig_io_prepare(&request, bdev, op, offset, bytes, stamp);
	request.io.flags |= flags;
	rig_io_start(&request, turn++ % reactor_count());
	return rig_io_finish(&request);
}

void rig_write(struct lvol *volume, uint64_t offset, uint64_t bytes, uint32_t stamp)
{
	MUST(rig_request(rig_bdev(volume), BDEV_WRITE, 0, offset, bytes, stamp));
}

void rig_unmap(struct lvol *volume, uint64_t offset, uint64_t bytes)
{
	MUST(rig_request(rig_bdev(volume), BDEV_UNMAP, 0, offset, bytes, 0));
}

void *rig_read(struct bdev *bdev, uint64_t offset, uint64_t bytes)
{
	struct rig_io request;

	rig_io_prepare(&request, bdev, BDEV_READ, offset, bytes, 0);
	rig_io_start(&request, 0);
	MUST(rig_io_wait(&request));
	return request.segment.iov_base;
}

bool rig_holds(struct lvol *volume, uint64_t offset, uint64_t bytes, uint32_t stamp)
{
	uint8_t *data = rig_read(rig_bdev(volume), offset, bytes);
	uint64_t at = 0;

	while (at < bytes && stamp_of(data + at, offset + at) == stamp)
		at += CUT_SECTOR;
	free(data);
	return at == bytes;
}

/* ---- Requests ---- */

static void submit(struct message *message);

static void note_end(struct bdev_io *io)
{
	struct rig_io *request = container_of(io, struct rig_io, io), *then = request->then;

	request->ended = rig_clock++;
	control_wake(request);
	if (then)
		reactor_post(reactor_self(), &then->message, submit);
}

static void submit(struct message *message)
{
	struct rig_io *request = container_of(message, struct rig_io, message);

	request->issued = rig_clock++;
	if (bdev_submit(bdev_channel(request->bdev, reactor_self()), &request->io) == BDEV_DONE)
		note_end(&request->io);
}

void rig_io_prepare(struct rig_io *request, struct bdev *bdev, enum bdev_op op, uint64_t offset,
		    uint64_t bytes, uint32_t stamp)
{
	*request = (struct rig_io){ .io = { .op = op,
					    .flags = BDEV_INDIVISIBLE,
					    .lba = offset / bdev->block_size,
					    .nblocks = bytes / bdev->block_size,
					    .done = note_end },
				    .bdev = bdev };
	if (op != BDEV_READ && op != BDEV_WRITE)
		return;
	request->io.data = io_vec_over(&request->segment, MUST_GET(malloc(bytes)), bytes);
	if (op == BDEV_WRITE)
		stamp_fill(request->segment.iov_base, offset, bytes, stamp);
	else
		memset(request->segment.iov_base, 0xee, bytes);
}

void rig_io_start(struct rig_io *request, unsigned reactor)
{
	reactor_post(reactor, &request->message, submit);
}

enum bdev_status rig_io_wait(struct rig_io *request)
{
	control_wait(request, request->ended);
	return request->io.status;
}

enum bdev_status rig_io_finish(struct rig_io *request)
{
	enum bdev_status status = rig_io_wait(request);

	free(request->segment.iov_base);
	request->segment.iov_base = NULL;
	return status;
}

/* Finding an image's holes, for QUERY_EXTENT. Whatever is in doubt counts as allocated. */
#include "rbd.h"
#include "vscsi/bdev/blocking.h"

/* Ceph is asked about each object, so a query looks only so far. */
#define CELL_BYTES (4 * MiB)
#define CELLS	   32

/* In the request's scratch space. */
struct query {
	struct blocking_call call;
	struct ceph_disk *disk;
	uint64_t start, end; /* `start` is that of the first cell */
	uint64_t used_cells; /* a bit for each */
};

/* Extents need not come in order. One that has been discarded since a snapshot counts too. */
static int note_extent(uint64_t offset, size_t bytes, int exists, void *arg)
{
	struct query *query = arg;
	uint64_t end = MIN(offset + bytes, query->end);

	for (uint64_t at = MAX(offset - offset % CELL_BYTES, query->start); at < end;
	     at += CELL_BYTES)
		query->used_cells |= BIT((at - query->start) / CELL_BYTES);
	return 0;
}

/*
 * It does not ask for whole objects, as librbd would then load the whole object map each time, and
 * in some versions misplace what it finds. Nor for a parent's, all of which librbd may list.
 */
static int find_used_cells(struct query *query)
{
	rbd_image_t image = query->disk->image;
	uint64_t image_bytes = 0, inherited_bytes = 0;
	int rc = libceph.rbd_get_size(image, &image_bytes)
			 ?: libceph.rbd_get_overlap(image, &inherited_bytes);

	if (rc || image_bytes < query->end)
		return rc ?: -ERANGE;
	note_extent(0, inherited_bytes, true, query);
	if (inherited_bytes >= query->end)
		return 0;
	return libceph.rbd_diff_iterate2(image, NULL, query->start, query->end - query->start,
					 false, false, note_extent, query);
}

static void look(struct blocking_call *call)
{
	struct query *query = container_of(call, struct query, call);
	struct ceph_disk *disk = query->disk;
	int rc;

	ceph_use(disk);
	rc = ceph_end_use(disk, ceph_lease_holds(disk) ? find_used_cells(query) : -ESUSPENDED);
	if (rc < 0)
		query->used_cells = BIT(CELLS) - 1;
}

static void answer(struct blocking_call *call)
{
	struct query *query = container_of(call, struct query, call);
	struct bdev_io *io = bdev_io_of_scratch(query);
	bool used = query->used_cells & 1;
	uint64_t alike =
		__builtin_ctzll((used ? ~query->used_cells : query->used_cells) | BIT(CELLS));
	uint64_t end = MIN(query->start + alike * CELL_BYTES, query->end);

	io->extent = (struct bdev_extent){ end / query->disk->bdev.block_size - io->device_lba,
					   .allocated = used, .zeroes = !used };
	bdev_complete(io, BDEV_OK);
}

enum bdev_result ceph_query_extent(struct ceph_disk *disk, struct bdev_io *io)
{
	static const struct blocking_ops ops = { .work = look, .done = answer };
	struct query *query = bdev_io_scratch(io, struct query);
	uint64_t offset = io->device_lba * disk->bdev.block_size;

	/* Its image may have been removed, which would look like one hole. */
	if (disk->unheld)
		return bdev_done(io, BDEV_UNSUPPORTED);
	*query = (struct query){ .disk = disk, .start = offset - offset % CELL_BYTES };
	query->end = MIN(offset + (uint64_t)io->nblocks * disk->bdev.block_size,
			 query->start + CELLS * CELL_BYTES);
	blocking_call_start(&query->call, &disk->queries, &ops);
	return BDEV_QUEUED;
}

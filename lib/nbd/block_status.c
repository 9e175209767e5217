/* BLOCK_STATUS: turns a device's extents into the protocol's descriptors. */
#include "export.h"

/* A reply may stop short, and the client then asks for the rest. */
#define MOST_QUERIES 1024

_Static_assert(MOST_QUERIES * sizeof(struct nbd_descriptor) <= NBD_BUFFER_BYTES, "they must fit");

static void query_from(struct nbd_io_request *request, uint64_t lba)
{
	const struct nbd_export *export = request->connection->export;

	request->io = (struct bdev_io){
		.op = BDEV_QUERY_EXTENT,
		.lba = lba,
		.nblocks = howmany(request->offset + request->bytes, export->block_size) - lba,
		.since = request->context == NBD_CONTEXT_CHANGES ? export->since : NULL,
	};
}

void nbd_prepare_query(struct nbd_io_request *request)
{
	request->descriptor_count = request->queries = 0;
	query_from(request, request->offset / request->connection->export->block_size);
}

static uint32_t state_of(const struct bdev_extent *extent, enum nbd_context context)
{
	if (context == NBD_CONTEXT_CHANGES)
		return extent->unchanged ? 0 : NBD_STATE_DIRTY;
	return (extent->allocated ? 0 : NBD_STATE_HOLE) | (extent->zeroes ? NBD_STATE_ZERO : 0);
}

bool nbd_add_extent(struct nbd_io_request *request)
{
	const struct bdev_io *io = &request->io;
	uint64_t block_size = request->connection->export->block_size;
	uint64_t next_lba = io->lba + io->extent.nblocks, end = request->offset + request->bytes;
	uint32_t bytes =
		MIN(next_lba * block_size, end) - MAX(io->lba * block_size, request->offset);
	uint32_t state = htobe32(state_of(&io->extent, request->context));
	struct nbd_descriptor *all = (struct nbd_descriptor *)request->buffer;
	uint32_t count = request->descriptor_count;

	if (count && all[count - 1].state == state)
		all[count - 1].bytes = htobe32(be32toh(all[count - 1].bytes) + bytes);
	else if (count && request->flags & NBD_REQ_ONE)
		return false;
	else
		all[request->descriptor_count++] = (struct nbd_descriptor){ htobe32(bytes), state };
	if (next_lba * block_size >= end || ++request->queries == MOST_QUERIES)
		return false;
	query_from(request, next_lba);
	return true;
}

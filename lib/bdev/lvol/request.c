#include "request.h"

void request_prepare(struct request *request, const struct bdev *bdev, enum bdev_op op,
		     uint64_t offset, uint64_t bytes)
{
	unsigned shift = __builtin_ctz(bdev->block_size);

	request->io.op = op;
	request->io.flags = BDEV_INDIVISIBLE;
	request->io.lba = offset >> shift;
	request->io.nblocks = bytes >> shift;
	request->io.pi.tuples.count = 0;
}

void request_cancel(struct request *request)
{
	request->io.flags &= ~BDEV_INDIVISIBLE;
	bdev_cancel(&request->io);
}

static void end_later(struct message *message)
{
	struct bdev_io *io = &container_of(message, struct request, message)->io;

	io->done(io);
}

void request_submit(struct request *request, struct bdev_chan *chan,
		    void (*done)(struct bdev_io *io))
{
	request->io.done = done;
	if (bdev_submit(chan, &request->io) == BDEV_DONE)
		reactor_post(reactor_self(), &request->message, end_later);
}

/* Requests that a store makes of the devices under it. */
#pragma once

#include "bdev/driver.h"
#include "vscsi/reactor.h"

struct request {
	struct bdev_io io;
	struct iovec segment;
	struct message message;
	void *context;
};

static inline struct request *request_of(struct bdev_io *io)
{
	return container_of(io, struct request, io);
}

/*
 * Both are multiples of the device's block size. It is BDEV_INDIVISIBLE, so it never waits for
 * room. The caller adds the data, if there is any.
 */
void request_prepare(struct request *request, const struct bdev *bdev, enum bdev_op op,
		     uint64_t offset, uint64_t bytes);

/* As bdev_cancel(). The request may then be left half done. */
void request_cancel(struct request *request);

/* On the channel's reactor. `done` always runs, and never inside this call. */
void request_submit(struct request *request, struct bdev_chan *chan,
		    void (*done)(struct bdev_io *io));

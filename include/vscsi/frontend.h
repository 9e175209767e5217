/* The other end of a vhost-user socket: plays QEMU, and Linux's virtio-scsi or -blk driver. */
#pragma once

#include <linux/virtio_ring.h>

#include "vscsi/util.h"

#define FRONTEND_MAX_RING_SIZE 1024 /* QEMU's limit */
#define FRONTEND_SECTOR_BYTES  512
#define FRONTEND_TUPLE_BYTES   8

/* ---- A VM with one device. One thread at a time, which need not be its queues'. ---- */

enum frontend_device {
	FRONTEND_DETECT, /* blk if the back end has a configuration space, and else SCSI */
	FRONTEND_SCSI,
	FRONTEND_BLK,
};

struct frontend_config {
	enum frontend_device device;
	unsigned queues;	/* for requests */
	unsigned depth;		/* requests a queue */
	uint32_t request_bytes; /* a multiple of `segments` sectors */
	unsigned segments;
	unsigned spare_buffers; /* per request, which uses them in turn */
	/* If not 0, each part of a request lies at a random place in this much memory. */
	uint64_t scatter_bytes;
	unsigned timeout_ms; /* for each answer from the back end */
	bool polling;	     /* no interrupts are wanted */
	bool huge_pages;
	/* Features to negotiate, if the back end offers them. */
	bool indirect;
	bool event_idx;
	bool inflight;
	/* Required. */
	bool protection;
	bool dirty_log;
};

struct frontend;

/* Connects and starts the device. */
struct frontend *frontend_open(const char *socket_path, const struct frontend_config *config,
			       struct error *error);
void frontend_close(struct frontend *frontend);

/* The configuration as it was negotiated. */
const struct frontend_config *frontend_config(const struct frontend *frontend);

/* Readable only when the back end has gone; -1 while there is no connection. */
int frontend_socket(const struct frontend *frontend);

/* One attempt to resume with the requests that are in flight. The queues may go on running. */
int frontend_reconnect(struct frontend *frontend, struct error *error);

/* Stops an idle device. Fails unless the back end took and completed each request once. */
int frontend_stop(struct frontend *frontend, struct error *error);

struct frontend_disk {
	uint64_t nblocks;
	uint16_t lun;
	uint8_t target;
	uint8_t block_shift;
	uint8_t pi_type;
	uint8_t designator[20]; /* by which a copy names it; set by frontend_identify() */
};

/* While the first queue is idle. A blk device ignores `target` and `lun`. */
int frontend_probe(struct frontend *frontend, unsigned target, unsigned lun,
		   struct frontend_disk *disk, struct error *error);
int frontend_identify(struct frontend *frontend, struct frontend_disk *disk, struct error *error);

/* ---- Queues. One thread at a time each. ---- */

struct frontend_queue {
	alignas(CACHE_LINE) struct vring ring;
	uint16_t next_avail;
	uint16_t next_used;
	uint16_t used_event;
	bool event_idx;
	bool polling;
	uint64_t unannounced; /* requests added since the back end was last asked about a kick */
	uint64_t kicks;
	uint64_t interrupts;
	int kick_fd;
	int call_fd; /* wait for it edge-triggered, and leave reading to frontend_interrupts() */
	int error_fd;
	struct frontend *frontend;
};

struct frontend_queue *frontend_queue(struct frontend *frontend, unsigned index);

void frontend_add(struct frontend_queue *queue, uint16_t head);
void frontend_publish(struct frontend_queue *queue);

/* Kicks if the back end needs that. It costs a fence, so it can wait until there is no work. */
void frontend_announce(struct frontend_queue *queue);

/* Returns how many completions are ready. Unless polling, asks for an interrupt for the next. */
unsigned frontend_poll(struct frontend_queue *queue);
uint32_t frontend_take(struct frontend_queue *queue); /* a head, as the back end gave it */

uint64_t frontend_interrupts(struct frontend_queue *queue); /* so far; makes a syscall */

/* ---- Requests ---- */

enum frontend_op {
	FRONTEND_READ,
	FRONTEND_WRITE,
	FRONTEND_WRITE_FUA, /* SCSI only */
	FRONTEND_FLUSH,
	FRONTEND_UNMAP,
	/* SCSI only, with one segment and no tuples. */
	FRONTEND_WRITE_SAME,
	FRONTEND_WRITE_ZEROES,	    /* WRITE SAME with a block of zeroes */
	FRONTEND_COMPARE_AND_WRITE, /* zeroes over zeroes */
	FRONTEND_COPY,		    /* from the neighbouring blocks */
	FRONTEND_OP_COUNT,
};

static inline bool frontend_is_write(enum frontend_op op)
{
	return op == FRONTEND_WRITE || op == FRONTEND_WRITE_FUA;
}

/* Data, and its protection tuples. */
struct frontend_buffer {
	uint8_t **segments;
	uint8_t *tuples;
};

/*
 * A request slot of a queue, with buffers of its own. In scattered memory its descriptors are
 * written for each use, as Linux does, and otherwise only when its op changes.
 */
struct frontend_request {
	uint8_t *header;
	uint8_t *cdb; /* NULL for blk */
	uint8_t *response;
	uint32_t bytes;
	uint16_t head;
	uint8_t op;
	uint8_t block_shift;
	uint8_t protect_flag; /* for the CDB */
	bool rewrites;
	uint32_t segment_bytes;
	uint32_t buffer_index;
	struct frontend_queue *queue;
	struct vring_desc *table; /* NULL without indirect descriptors */
	uint8_t *parameters;
	struct frontend_buffer in, out;
};

/* Once for each `index` below the depth. */
void frontend_request_init(struct frontend_request *request, struct frontend_queue *queue,
			   unsigned index);

/* Makes it ready for frontend_add(). It covers the configured request size from `lba`. */
void frontend_prepare(struct frontend_request *request, enum frontend_op op,
		      const struct frontend_disk *disk, uint64_t lba);

uint8_t *frontend_sector(const struct frontend_request *request,
			 const struct frontend_buffer *buffer, uint32_t sector);

/* Prefetches what is needed to check a completed request and prepare it again. */
void frontend_prefetch(const struct frontend_request *request);

/* False also if the back end wrote no status. */
bool frontend_succeeded(const struct frontend_request *request);

/* Says why a request failed. True if a guest would retry it; it is then ready to resend. */
bool frontend_explain(struct frontend_request *request, struct error *error);

/* A device, and the clients that it is served to. */
#pragma once

#include "connection.h"

/* How clients reach an export. The hooks are Control. */
struct nbd_transport {
	const char *holder_kind;
	int (*open)(struct nbd_export *export, struct error *error); /* waits */
	void (*resized)(struct nbd_export *export);		     /* may be NULL */
	void (*stop)(struct nbd_export *export);  /* waits; while clients are still served */
	void (*close)(struct nbd_export *export); /* waits; once they have gone */
};

/* The export's requests on its reactor. One reactor has them all, so that it can order them. */
struct nbd_queue {
	struct bdev_chan *chan;
	TAILQ_HEAD(, nbd_io_request) requests; /* in order of arrival */
	uint32_t running_bytes;
	uint32_t recent_bytes; /* started, and not yet made up for by passes */
	struct poller poller;
};

struct nbd_export {
	/* Constant. */
	char *path;
	const struct nbd_transport *transport;
	void *endpoint; /* the transport's own */
	struct bdev *since;
	uint16_t flags; /* enum nbd_export_flag */
	uint32_t block_size, preferred_bytes;
	bool unmap_zeroes;
	uint8_t read_checks; /* of protection information, as enum bdev_io_flag */
	unsigned reactor;

	_Atomic uint64_t bytes;
	_Atomic bool wants_dma;
	_Atomic bool stopping; /* requests fail from now on */
	struct nbd_queue queue;

	/* Control. */
	struct bdev *bdev;
	struct bdev_holder holder, since_holder;
	struct bdev_user *writer;
	bool served; /* not while it is being made or deleted */
	struct nbd_connection *connections[NBD_MAX_CONNECTIONS]; /* made as needed, and kept */
	LIST_ENTRY(nbd_export) link;
};

/* ---- export.c. Control. ---- */

int nbd_export_create(const struct nbd_config *config, const struct nbd_transport *transport,
		      struct error *error); /* waits */

/* One that has no client, or NULL. control_wake() is called on `connections` as one comes free. */
struct nbd_connection *nbd_free_connection(struct nbd_export *export);

/* ---- queue.c ---- */

void nbd_queue_init(struct nbd_export *export);

/* From any thread. Posts the request's `done` when it has its result. */
void nbd_queue_submit(struct nbd_io_request *request);

/* For reactor_call(), with the export. */
void nbd_queue_follow_device(void *arg);
void nbd_queue_cancel_waiting(void *arg);
void nbd_queue_close(void *arg);

/* ---- block_status.c. On the reactor. ---- */

void nbd_prepare_query(struct nbd_io_request *request);

/* Adds the query's result to the request's descriptors. True if it has prepared another query. */
bool nbd_add_extent(struct nbd_io_request *request);

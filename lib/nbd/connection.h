/*
 * One client. Its socket is read by one worker and written by another, so a reactor neither waits
 * for it nor copies its data.
 *
 * The receiver splits each command into requests that fit a buffer, and hands them to the export's
 * reactor. The sender answers them in the same order. When all requests are in use the receiver
 * stops reading, which bounds the memory that a client can take.
 */
#pragma once

#include "vscsi/io_buffer.h"
#include "vscsi/nbd.h"
#include "vscsi/reactor.h"
#include "wire.h"

#define NBD_MAX_PAYLOAD_BYTES (32 * MiB)
#define NBD_BUFFER_BYTES      (256 * KiB)
#define NBD_REQUESTS	      16

/* The metadata contexts. These are also their IDs on the wire. */
enum nbd_context {
	NBD_CONTEXT_ALLOCATION,
	NBD_CONTEXT_CHANGES,
	NBD_CONTEXT_COUNT,
};

/* All or part of a command. */
struct nbd_io_request {
	struct nbd_connection *connection;
	uint8_t *buffer; /* `offset` is as far into it as into its block */
	sem_t done;

	/* Set by the receiver, in the host's byte order. */
	uint16_t type, flags;
	uint64_t cookie, offset;
	uint32_t bytes;
	enum nbd_context context; /* for BLOCK_STATUS */
	bool last;		  /* of its command */

	/* The result. */
	enum nbd_error error;
	const char *cause;
	uint32_t descriptor_count; /* in the buffer */

	/* The reactor's. */
	struct message message;
	struct bdev_io io;
	struct iovec segment;
	enum {
		NBD_WAITING,
		NBD_READY,
		NBD_SUBMITTED
	} state;
	unsigned queries;
	TAILQ_ENTRY(nbd_io_request) link;
};

struct nbd_connection {
	struct nbd_export *export;
	int fd;		/* changes only under the control lock; -1 while there is no client */
	bool is_kernel; /* which has no handshake */
	struct workqueue receiver, sender;
	struct message start_receiving, start_sending;

	/* Agreed in the handshake. */
	bool structured;
	unsigned contexts; /* a bit for each */

	struct io_buffer buffers;
	struct nbd_io_request requests[NBD_REQUESTS]; /* a ring */
	unsigned next_request;			      /* the receiver's */
	sem_t free_requests;
	_Atomic bool broken; /* no more replies can be sent */
};

/* ---- connection.c ---- */

/* Control. Takes `fd`, and serves it until the client leaves. */
void nbd_connection_start(struct nbd_connection *connection, int fd, bool is_kernel);

/* These block, and return false if the client has gone. */
bool nbd_receive(struct nbd_connection *connection, void *to, size_t bytes);
bool nbd_send(struct nbd_connection *connection, const struct iovec *parts, unsigned count);

/* ---- The stages of a connection, each in a file of its own. They block. ---- */

bool nbd_handshake(struct nbd_connection *connection); /* true if transmission begins */
void nbd_receive_commands(struct nbd_connection *connection);
void nbd_send_replies(struct nbd_connection *connection);

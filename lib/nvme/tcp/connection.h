/*
 * One NVMe/TCP connection: commands go in, and completions come out. No call blocks, and one thread
 * at a time makes them: a control thread to connect and for the admin queue, and a reactor for I/O.
 */
#pragma once

#include <limits.h>

#include "pdu.h"

/* Of each direction's buffer. About this much moves in one call, so other work gets its turn. */
#define TCP_BATCH_BYTES (256 * KiB)

/* The data of a smaller read comes through the receive buffer. See receive.c. */
#define TCP_DIRECT_READ_BYTES (16 * KiB)

struct tcp_connection;

typedef void tcp_done_fn(struct tcp_connection *connection,
			 const struct nvme_completion *completion);

struct tcp_command {
	struct nvme_command entry; /* the caller fills in all but the data pointer */
	tcp_done_fn *done;
	struct io_cursor cursor; /* at `moved` */
	uint32_t bytes;
	uint32_t moved;	    /* received, or put in a batch */
	uint32_t solicited; /* how far the data may be sent */
	uint16_t tag;	    /* of the last R2T */
	bool active;
	bool reads;
	bool queued;  /* it is in `unsent` */
	bool damaged; /* some of its data had a wrong digest */
	/* Where it lies in the stream that we send. It starts at UINT64_MAX until it has a PDU. */
	uint64_t starts_at, ends_at;
	STAILQ_ENTRY(tcp_command) link;
	/* For a caller whose data is no vector yet. */
	struct iovec segment;
	struct nvme_dsm_range range;
};

struct tcp_sender {
	STAILQ_HEAD(, tcp_command) unsent;
	uint32_t data_left; /* of the PDU that the first of them has begun */
	uint32_t digest;
	uint64_t batched, sent; /* bytes, since the connection was made */
	uint8_t *buffer;	/* the batch's headers and digests, and data that has a digest */
	uint32_t buffer_used;
	unsigned first, count; /* of the batch's segments, those that are still to be sent */
	struct iovec segments[IOV_MAX];
};

struct tcp_receiver {
	uint8_t *buffer;
	uint32_t held;		     /* the start of a header or a digest, which is in the buffer */
	struct tcp_command *command; /* whose C2HData has begun */
	uint32_t data_left;
	uint32_t digest;
	bool succeeds;	      /* that command, when this PDU ends */
	unsigned large_reads; /* outstanding */
};

struct tcp_connection {
	int fd;
	bool established; /* the target has answered the ICReq */
	uint8_t digests;  /* PDU_HEADER_DIGEST and PDU_DATA_DIGEST */
	uint32_t data_alignment;
	uint32_t max_h2c_bytes;
	uint32_t in_capsule_bytes;
	uint32_t depth;
	struct tcp_command *commands; /* by the low bits of their IDs */
	_Atomic bool failed;	      /* after that no buffer is touched, and `fault` is constant */
	struct tcp_receiver receiver;
	struct tcp_sender sender;
	struct error fault;
	/* For a control thread that waits for a fabrics command. */
	bool answered;
	struct nvme_completion answer;
};

static inline unsigned tcp_digest_bytes(const struct tcp_connection *connection,
					enum pdu_flag which)
{
	return connection->digests & which ? PDU_DIGEST_BYTES : 0;
}

/* ---- connection.c ---- */

/* It has no socket yet. */
void tcp_connection_init(struct tcp_connection *connection, uint32_t depth, uint8_t digests);
void tcp_connection_destroy(struct tcp_connection *connection);

/* Takes a non-blocking socket, even on failure, and queues the ICReq. */
int tcp_connection_start(struct tcp_connection *connection, int fd, struct error *error);
void tcp_connection_close(struct tcp_connection *connection);

COLD void tcp_fail(struct tcp_connection *connection, int errnum, const char *format, ...)
	PRINTF_LIKE(3, 4);

/* After a system call on `segments` has failed. Fails the connection, unless a retry may work. */
COLD void tcp_note_errno(struct tcp_connection *connection, const struct iovec *segments,
			 unsigned count);

/* ---- send.c ---- */

/* `data` may be NULL. Its segments must last until the command is done. */
void tcp_enqueue(struct tcp_connection *connection, struct tcp_command *command,
		 const struct io_vec *data, tcp_done_fn *done);

void tcp_enqueue_initialize(struct tcp_connection *connection);
void tcp_enqueue_data(struct tcp_connection *connection, struct tcp_command *command);

/* Tells the target why we give up, if the socket takes that at once. */
void tcp_send_termination(struct tcp_connection *connection, enum pdu_error cause);

static inline bool tcp_has_unsent(const struct tcp_connection *connection)
{
	return connection->sender.count || !STAILQ_EMPTY(&connection->sender.unsent);
}

static inline bool tcp_may_have_left(const struct tcp_connection *connection,
				     const struct tcp_command *command)
{
	return command->starts_at < connection->sender.sent;
}

/* Sends one batch, with one system call. False if nothing was sent. */
bool tcp_send(struct tcp_connection *connection);

/* ---- receive.c ---- */

/* Calls `done` for the commands that have ended. False if nothing has come. */
bool tcp_receive(struct tcp_connection *connection);

/*
 * Just enough of an NVMe/TCP target for tests of the transport. It has no digests, no R2T and no
 * storage. A test changes `peer` under the control lock, which the peer's threads take too.
 */
#pragma once

#include "nvme/tcp/socket.h"

#define PEER_NQN	   "nqn.2016-06.io.vscsid:peer"
#define PEER_CONTROLLER_ID 7
#define PEER_QUEUES	   9 /* with the admin queue */

struct peer_queue {
	int fd; /* -1 unless it is connected */
	union tcp_address host;
	struct nvmf_connect_data connect;
	unsigned commands; /* after Connect */
	uint16_t last_id;  /* of those */
	int ended_by;	   /* an errno, or 0 if the host closed it in order */
};

struct tcp_peer {
	char port[8];
	struct peer_queue queues[PEER_QUEUES];
	unsigned keep_alives, shutdowns;

	/* What it answers. */
	struct nvme_id_ctrl identity;
	struct nvme_id_ns namespace; /* the only one, with the ID 1 */
	uint8_t log[16 * KiB];	     /* whichever is asked for */
	void (*on_log_read)(uint32_t offset);
	uint32_t connect_result;
	uint16_t connect_status, io_status;
	uint32_t granted_keep_alive_ms;
	unsigned io_queues;
	bool silent, holds_io, holds_io_connect;
};

extern struct tcp_peer peer;

/* All are Control, and wait. */
void peer_start(const char *loopback_address);
void peer_stop(void); /* once the host has closed its connections */
void peer_send_notice(uint8_t log);

/* Two ends of a TCP connection over loopback. Only the first is non-blocking. */
void peer_make_pair(int fds[2]);

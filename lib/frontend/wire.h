/* vhost-user messages, from the front end's side. */
#pragma once

#include "vscsi/util.h"

enum wire_message {
	WIRE_GET_FEATURES = 1,
	WIRE_SET_FEATURES = 2,
	WIRE_SET_OWNER = 3,
	WIRE_SET_MEM_TABLE = 5,
	WIRE_SET_LOG_BASE = 6,
	WIRE_SET_VRING_NUM = 8,
	WIRE_SET_VRING_ADDR = 9,
	WIRE_SET_VRING_BASE = 10,
	WIRE_GET_VRING_BASE = 11,
	WIRE_SET_VRING_KICK = 12,
	WIRE_SET_VRING_CALL = 13,
	WIRE_SET_VRING_ERR = 14,
	WIRE_GET_PROTOCOL_FEATURES = 15,
	WIRE_SET_PROTOCOL_FEATURES = 16,
	WIRE_GET_QUEUE_NUM = 17,
	WIRE_SET_VRING_ENABLE = 18,
	WIRE_GET_CONFIG = 24,
	WIRE_GET_INFLIGHT_FD = 31,
	WIRE_SET_INFLIGHT_FD = 32,
};

#define WIRE_F_PROTOCOL_FEATURES BIT(30)

#define WIRE_PROTOCOL_MQ	BIT(0)
#define WIRE_PROTOCOL_LOG_SHMFD BIT(1)
#define WIRE_PROTOCOL_CONFIG	BIT(9)
#define WIRE_PROTOCOL_INFLIGHT	BIT(12)

/* After a failure every call does nothing, so a conversation is checked once, at its end. */
struct wire {
	int socket;
	int failure; /* an errno */
	enum wire_message last;
};

int frontend_wire_open(struct wire *wire, const char *path, unsigned timeout_ms,
		       struct error *error);
void frontend_wire_close(struct wire *wire);
int frontend_wire_check(const struct wire *wire, struct error *error);

/* `fd` may be -1. */
void frontend_wire_send(struct wire *wire, enum wire_message message, const void *payload,
			size_t bytes, int fd);
void frontend_wire_send_u64(struct wire *wire, enum wire_message message, uint64_t value, int fd);

/* The reply to the last message; what it lacks is zeroed. Returns its descriptor, or -1. */
int frontend_wire_receive(struct wire *wire, void *payload, size_t bytes);
uint64_t frontend_wire_ask_u64(struct wire *wire, enum wire_message message);

/* The vhost-user messages that we take. No system header has them. */
#pragma once

#include <linux/vhost_types.h>

#include "vscsi/util.h"

enum vhost_request {
	REQUEST_GET_FEATURES = 1,
	REQUEST_SET_FEATURES = 2,
	REQUEST_SET_OWNER = 3,
	REQUEST_RESET_OWNER = 4,
	REQUEST_SET_MEM_TABLE = 5,
	REQUEST_SET_LOG_BASE = 6,
	REQUEST_SET_LOG_FD = 7,
	REQUEST_SET_VRING_NUM = 8,
	REQUEST_SET_VRING_ADDR = 9,
	REQUEST_SET_VRING_BASE = 10,
	REQUEST_GET_VRING_BASE = 11,
	REQUEST_SET_VRING_KICK = 12,
	REQUEST_SET_VRING_CALL = 13,
	REQUEST_SET_VRING_ERR = 14,
	REQUEST_GET_PROTOCOL_FEATURES = 15,
	REQUEST_SET_PROTOCOL_FEATURES = 16,
	REQUEST_GET_QUEUE_NUM = 17,
	REQUEST_SET_VRING_ENABLE = 18,
	REQUEST_SET_BACKEND_REQ_FD = 21,
	REQUEST_GET_CONFIG = 24,
	REQUEST_SET_CONFIG = 25,
	REQUEST_GET_INFLIGHT_FD = 31,
	REQUEST_SET_INFLIGHT_FD = 32,
	REQUEST_GET_MAX_MEM_SLOTS = 36,
	REQUEST_ADD_MEM_REG = 37,
	REQUEST_REM_MEM_REG = 38,
	REQUEST_SET_DEVICE_STATE_FD = 42,
	REQUEST_CHECK_DEVICE_STATE = 43,
};

#define VHOST_BACKEND_CONFIG_CHANGE 2

enum vhost_flag {
	VHOST_FLAG_VERSION = 0x1,
	VHOST_FLAG_VERSION_MASK = 0x3,
	VHOST_FLAG_REPLY = 0x4,
	VHOST_FLAG_NEED_REPLY = 0x8,
};

#define VHOST_F_PROTOCOL_FEATURES 30

enum vhost_protocol_feature {
	VHOST_PROTOCOL_MQ = 0,
	VHOST_PROTOCOL_LOG_SHMFD = 1,
	VHOST_PROTOCOL_REPLY_ACK = 3,
	VHOST_PROTOCOL_BACKEND_REQ = 5,
	VHOST_PROTOCOL_CONFIG = 9,
	VHOST_PROTOCOL_INFLIGHT_SHMFD = 12,
	VHOST_PROTOCOL_MEM_SLOTS = 15,
	VHOST_PROTOCOL_DEVICE_STATE = 19,
};

#define VHOST_VRING_INDEX_MASK 0xff
#define VHOST_VRING_NO_FD      0x100
#define VHOST_MAX_FDS	       32 /* QEMU sends up to 8, but rust-vmm and crosvm more */
#define VHOST_MAX_PAYLOAD      4096
#define VHOST_CONFIG_BYTES     256
#define VHOST_CONFIG_WINDOW    4096 /* how far rust-vmm and crosvm may ask for configuration */

#define VHOST_STATE_LOAD    1 /* a direction; 0 is to save */
#define VHOST_STATE_STOPPED 0 /* the only phase */
#define VHOST_STATE_NO_FD   0x100

struct vhost_header {
	uint32_t request;
	uint32_t flags;
	uint32_t size;
};

struct vhost_region {
	uint64_t guest_address;
	uint64_t bytes;
	uint64_t user_address; /* in the front end, which gives ring addresses that way */
	uint64_t file_offset;
};

struct vhost_inflight_area {
	uint64_t bytes;
	uint64_t file_offset;
	uint16_t queue_count;
	uint16_t queue_size;
};

union vhost_payload {
	uint64_t u64;
	struct vhost_vring_state state;
	struct vhost_vring_addr address;
	struct {
		uint32_t count;
		uint32_t padding;
		struct vhost_region regions[VHOST_MAX_FDS];
	} memory;
	struct {
		uint64_t bytes;
		uint64_t file_offset;
	} log;
	struct vhost_inflight_area inflight;
	struct {
		uint32_t offset;
		uint32_t size;
		uint32_t flags;
		uint8_t bytes[VHOST_MAX_PAYLOAD - 3 * sizeof(uint32_t)];
	} config;
	struct {
		uint32_t direction;
		uint32_t phase;
	} transfer;
};

struct vhost_message {
	struct vhost_header header;
	union vhost_payload payload;
	int fds[VHOST_MAX_FDS]; /* closed, unless -1, once the message is handled and answered */
	unsigned fd_count;
	bool lost_fds; /* more came than could be received */
	bool sends_fd; /* the first goes with the reply */
};

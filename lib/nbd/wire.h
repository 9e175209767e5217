/* The NBD protocol's numbers and messages. Every field is big-endian. */
#pragma once

#include <endian.h>
#include <stdint.h>

#define NBD_PACKED __attribute__((packed))

/* ---- The handshake ---- */

#define NBD_GREETING_MAGIC     UINT64_C(0x4e42444d41474943)
#define NBD_OPTION_MAGIC       UINT64_C(0x49484156454f5054)
#define NBD_OPTION_REPLY_MAGIC UINT64_C(0x3e889045565a9)

enum nbd_handshake_flag {
	NBD_FIXED_NEWSTYLE = 1 << 0,
	NBD_NO_ZEROES = 1 << 1,
};

enum nbd_option_type {
	NBD_OPT_EXPORT_NAME = 1,
	NBD_OPT_ABORT = 2,
	NBD_OPT_LIST = 3,
	NBD_OPT_INFO = 6,
	NBD_OPT_GO = 7,
	NBD_OPT_STRUCTURED_REPLY = 8,
	NBD_OPT_LIST_META_CONTEXT = 9,
	NBD_OPT_SET_META_CONTEXT = 10,
};

#define NBD_REP_ACK	     1
#define NBD_REP_SERVER	     2
#define NBD_REP_INFO	     3
#define NBD_REP_META_CONTEXT 4
#define NBD_REP_ERR_UNSUP    0x80000001
#define NBD_REP_ERR_INVALID  0x80000003
#define NBD_REP_ERR_UNKNOWN  0x80000006
#define NBD_REP_ERR_TOO_BIG  0x80000009

enum nbd_info_type {
	NBD_INFO_EXPORT = 0,
	NBD_INFO_BLOCK_SIZE = 3,
};

enum nbd_export_flag {
	NBD_HAS_FLAGS = 1 << 0,
	NBD_READ_ONLY = 1 << 1,
	NBD_SEND_FLUSH = 1 << 2,
	NBD_SEND_FUA = 1 << 3,
	NBD_ROTATIONAL = 1 << 4,
	NBD_SEND_TRIM = 1 << 5,
	NBD_SEND_WRITE_ZEROES = 1 << 6,
	NBD_CAN_MULTI_CONN = 1 << 8,
	NBD_SEND_FAST_ZERO = 1 << 11,
};

struct NBD_PACKED nbd_greeting {
	uint64_t magic, option_magic;
	uint16_t flags;
};

struct NBD_PACKED nbd_option_header {
	uint64_t magic;
	uint32_t option, bytes;
};

struct NBD_PACKED nbd_option_reply {
	uint64_t magic;
	uint32_t option, type, bytes;
};

struct NBD_PACKED nbd_size_and_flags {
	uint64_t bytes;
	uint16_t flags;
};

struct NBD_PACKED nbd_block_sizes {
	uint32_t minimum, preferred, maximum;
};

/* ---- Transmission ---- */

#define NBD_COMMAND_MAGIC      0x25609513
#define NBD_SIMPLE_REPLY_MAGIC 0x67446698
#define NBD_CHUNK_MAGIC	       0x668e33ef

enum nbd_command_type {
	NBD_COMMAND_READ = 0,
	NBD_COMMAND_WRITE = 1,
	NBD_COMMAND_DISC = 2,
	NBD_COMMAND_FLUSH = 3,
	NBD_COMMAND_TRIM = 4,
	NBD_COMMAND_WRITE_ZEROES = 6,
	NBD_COMMAND_BLOCK_STATUS = 7,
};

enum nbd_command_flag {
	NBD_FUA = 1 << 0,
	NBD_NO_HOLE = 1 << 1,
	NBD_REQ_ONE = 1 << 3,
	NBD_FAST_ZERO = 1 << 4,
};

enum nbd_error {
	NBD_OK = 0,
	NBD_EPERM = 1,
	NBD_EIO = 5,
	NBD_EINVAL = 22,
	NBD_ENOSPC = 28,
	NBD_ENOTSUP = 95,
	NBD_ESHUTDOWN = 108,
};

enum nbd_chunk_type {
	NBD_CHUNK_DATA = 1,
	NBD_CHUNK_HOLE = 2,
	NBD_CHUNK_BLOCK_STATUS = 5,
	NBD_CHUNK_ERROR = 1 << 15 | 1,
};

#define NBD_CHUNK_DONE 1

#define NBD_STATE_HOLE	1 /* these two in base:allocation */
#define NBD_STATE_ZERO	2
#define NBD_STATE_DIRTY 1 /* in qemu:dirty-bitmap */

struct NBD_PACKED nbd_command {
	uint32_t magic;
	uint16_t flags, type;
	uint64_t cookie, offset;
	uint32_t bytes;
};

struct NBD_PACKED nbd_simple_reply {
	uint32_t magic, error;
	uint64_t cookie;
};

struct NBD_PACKED nbd_chunk {
	uint32_t magic;
	uint16_t flags, type;
	uint64_t cookie;
	uint32_t bytes;
};

struct nbd_descriptor {
	uint32_t bytes, state;
};

/*
 * How the daemon talks to vscsi-unlock. The program gets a copy of the start of a volume as a file
 * of the volume's size, and one request on a socket. It sends one reply.
 */
#pragma once

#include "vscsi/secret.h"

#define LUKS_UNLOCK_PROGRAM "vscsi-unlock"

/* Its argument. Change it with the structures: an upgrade replaces the program under a daemon. */
#define LUKS_UNLOCK_PROTOCOL "--protocol=1"

#define LUKS_UNLOCK_SOCKET_FD 0
#define LUKS_UNLOCK_HEADER_FD 3

#define LUKS_MAX_KEY_BYTES    64
#define LUKS_MAX_HEADER_BYTES (136 * MiB) /* two copies of the metadata, and the key slots */
#define LUKS_MAX_CPU_SECONDS  60

struct luks_request {
	uint64_t copied_bytes;
	uint64_t max_memory_bytes;
	uint32_t passphrase_bytes;
	char passphrase[SECRET_MAX_BYTES];
};

struct luks_reply {
	struct error error;    /* its `errnum` is 0 on success */
	uint64_t header_bytes; /* if more than was copied, ask again with that much */
	uint64_t data_offset;  /* in bytes */
	uint64_t data_bytes;   /* 0: to the end */
	uint64_t first_tweak;
	uint32_t sector_bytes;
	uint32_t key_bytes;
	uint8_t allows_discards;
	uint8_t uuid[16];
	uint8_t key[LUKS_MAX_KEY_BYTES];
};

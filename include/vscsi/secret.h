/*
 * Memory for keys. It stays out of swap and of a debugger's dump, and is wiped as it is freed.
 * Keys also pass through registers, which a core file holds, so from the first such allocation on
 * the kernel dumps no core of this process. For any thread but a reactor.
 */
#pragma once

#include "vscsi/util.h"

/* Zeroed, and at least a page each. NULL if it cannot be kept out of swap. */
void *secret_alloc(size_t bytes, struct error *error);
void *secret_realloc(void *memory, size_t bytes);
void secret_free(void *memory); /* may be NULL */

/*
 * With AVX-512, memcpy() uses registers that little else overwrites. New threads inherit them, and
 * the dynamic linker saves them on the stack. Call this after copying what may hold a key.
 */
void secret_wipe_registers(void);

#define SECRET_MAX_BYTES (64 * KiB)

/* The content of a key file, exactly as it is, and then a NUL. Use secret_free(). */
struct secret {
	size_t bytes;
	uint8_t data[];
};

struct secret *secret_create(size_t bytes, struct error *error);
struct secret *secret_copy(const struct secret *secret, struct error *error);

/* Both block. The file must be closed to other users. */
struct secret *secret_read_file(const char *path, struct error *error);
struct secret *secret_read_credential(const char *name, struct error *error); /* systemd's */

/* Call it before any use of libgcrypt, which then allocates only secret memory. */
void secret_init_gcrypt(void);

/* AES-XTS between a request's vector and one flat buffer, a block at a time. */
#pragma once

#include <gcrypt.h>

#include "vscsi/bdev/crypto.h"

struct xts_format {
	uint32_t block_size;
	enum crypto_tweak_layout layout;
	/* Block n has the number first_tweak + n * tweak_step. */
	uint64_t first_tweak;
	uint32_t tweak_step;
};

/* For one thread at a time. */
struct xts {
	gcry_cipher_hd_t cipher;
	struct xts_format format;
};

int xts_open(struct xts *xts, const struct xts_format *format, const void *key, size_t key_bytes,
	     struct error *error);
void xts_close(struct xts *xts); /* also if it is only zeroed */

/* Both advance the cursor. Encrypting never writes to the vector, nor decrypting reads from it. */
void xts_encrypt(const struct xts *xts, uint64_t lba, uint32_t nblocks, struct io_cursor *plain,
		 uint8_t *ciphertext);
void xts_decrypt(const struct xts *xts, uint64_t lba, uint32_t nblocks, struct io_cursor *plain,
		 uint8_t *ciphertext); /* which it may overwrite */

#include "xts.h"

#include <endian.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define AES_128_KEY_BYTES 32 /* two keys */

int xts_open(struct xts *xts, const struct xts_format *format, const void *key, size_t key_bytes,
	     struct error *error)
{
	int algorithm = key_bytes == AES_128_KEY_BYTES ? GCRY_CIPHER_AES128 : GCRY_CIPHER_AES256;
	gcry_error_t cause;

	secret_init_gcrypt();
	xts->format = *format;
	cause = gcry_cipher_open(&xts->cipher, algorithm, GCRY_CIPHER_MODE_XTS, GCRY_CIPHER_SECURE)
			?: gcry_cipher_setkey(xts->cipher, key, key_bytes);
	if (cause)
		return fail(error, EIO, "libgcrypt cannot set up AES-XTS: %s.",
			    gcry_strerror(cause));
	return 0;
}

void xts_close(struct xts *xts)
{
	gcry_cipher_close(xts->cipher);
}

struct crypto_key_check crypto_key_check(const struct secret *key, enum crypto_tweak_layout layout)
{
	char *label = layout == CRYPTO_TWEAK_PLAIN64 ? "vscsid key check 1 plain64"
						     : "vscsid key check 1 software";
	gcry_buffer_t parts[] = { { .data = label, .len = strlen(label) },
				  { .data = (void *)key->data, .len = key->bytes } };
	struct crypto_key_check check;
	uint64_t digest[4];

	secret_init_gcrypt();
	if (gcry_md_hash_buffers(GCRY_MD_SHA256, 0, digest, parts, ARRAY_SIZE(parts)))
		abort();
	snprintf(check.text, sizeof(check.text), "%016" PRIx64, be64toh(digest[0]));
	return check;
}

/* ---- The I/O path ---- */

/* These calls fail only if libgcrypt has shut itself down. To go on could store plaintext. */
static inline void require(gcry_error_t cause)
{
	if (unlikely(cause))
		abort();
}

/*
 * Stored in one piece, as libgcrypt loads it. Two halves, like the library's own increment, would
 * make each block wait until the one before it has ended.
 */
static inline void set_tweak(const struct xts *xts, uint64_t lba)
{
	const struct xts_format *format = &xts->format;
	uint64_t number = htole64(format->first_tweak + lba * format->tweak_step);
	uint64_t first = format->layout == CRYPTO_TWEAK_PLAIN64 ? number : 0;
	uint64_t tweak __attribute__((vector_size(16))) = { first, number - first };

	require(gcry_cipher_setiv(xts->cipher, &tweak, sizeof(tweak)));
}

/* NULL, and the cursor stays, if the block is in pieces. */
static inline void *take_whole_block(struct io_cursor *cursor, size_t bytes)
{
	if (unlikely(cursor->segment->iov_len - cursor->offset < bytes))
		return NULL;
	return io_cursor_next(cursor, bytes).iov_base;
}

void xts_encrypt(const struct xts *xts, uint64_t lba, uint32_t nblocks, struct io_cursor *plain,
		 uint8_t *ciphertext)
{
	size_t bytes = xts->format.block_size;

	for (uint32_t i = 0; i < nblocks; i++, ciphertext += bytes) {
		const void *block = take_whole_block(plain, bytes);

		if (!block)
			io_cursor_read(plain, ciphertext, bytes);
		set_tweak(xts, lba + i);
		require(gcry_cipher_encrypt(xts->cipher, ciphertext, bytes, block ?: ciphertext,
					    bytes));
	}
}

void xts_decrypt(const struct xts *xts, uint64_t lba, uint32_t nblocks, struct io_cursor *plain,
		 uint8_t *ciphertext)
{
	size_t bytes = xts->format.block_size;

	for (uint32_t i = 0; i < nblocks; i++, ciphertext += bytes) {
		void *block = take_whole_block(plain, bytes);

		set_tweak(xts, lba + i);
		require(gcry_cipher_decrypt(xts->cipher, block ?: ciphertext, bytes, ciphertext,
					    bytes));
		if (!block)
			io_cursor_write(plain, ciphertext, bytes);
	}
}

/* Devices that encrypt their base with AES-XTS. A create call returns NULL on failure. */
#pragma once

#include "vscsi/bdev.h"
#include "vscsi/secret.h"

/* Where a block's number goes in its 16-byte tweak. It is little-endian, and the rest is zero. */
enum crypto_tweak_layout {
	CRYPTO_TWEAK_PLAIN64,  /* first: dm-crypt, and SPDK through DPDK */
	CRYPTO_TWEAK_SOFTWARE, /* last: SPDK's software module */
};

/* A null (all-zero) `uuid` means that the driver derives one. */
struct bdev_crypto_config {
	const char *name;
	uuid_t uuid;
	const struct secret *key; /* for the data and then the tweak: 32 or 64 bytes in all */
	enum crypto_tweak_layout layout;
};

/* Control, waits. The whole base is data, as in SPDK. It refuses a base that is a LUKS volume. */
struct bdev *bdev_crypto_create(struct bdev *base, const struct bdev_crypto_config *config,
				struct error *error);

/* Control. Whether all that is written to the device is encrypted, by it or on the way down. */
bool bdev_is_encrypted(struct bdev *bdev);
bool bdev_has_encrypted_data(struct bdev *bdev); /* Control; whether any is */

/* Tells keys and layouts apart, and gives no key away. Stored: never change it. */
struct crypto_key_check {
	char text[17];
};

struct crypto_key_check crypto_key_check(const struct secret *key, enum crypto_tweak_layout layout);

struct bdev_luks_config {
	const char *name;
	uuid_t uuid;
	const struct secret *passphrase;
	bool allow_discards;
};

/* Control, waits for as long as the key derivation takes. It never writes the header. */
struct bdev *bdev_luks_create(struct bdev *base, const struct bdev_luks_config *config,
			      struct error *error);

/* Control. At exit: every bdev_luks_create() that is deriving a key fails soon. */
void bdev_luks_give_up(void);

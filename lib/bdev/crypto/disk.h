/* The encrypting device itself, whichever way its key and layout were found. */
#pragma once

#include "xts.h"

struct crypto_volume {
	bool is_luks;
	const void *key;
	size_t key_bytes;
	struct xts_format format; /* its blocks are whole blocks of the base */
	uint64_t offset_bytes;	  /* the same */
	uint64_t bytes;		  /* 0: to the end of the base, also as that grows */
	bool passes_unmaps;
	uuid_t storage; /* may be null */
};

/* Control. It keeps nothing of `volume`. */
struct bdev *crypto_disk_create(struct bdev *base, const struct crypto_volume *volume,
				const char *name, const uuid_t uuid, struct error *error);

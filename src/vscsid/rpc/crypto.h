/* What the files of the encryption methods share. Control. */
#pragma once

#include "vscsi/bdev/crypto.h"
#include "vscsi/rpc.h"

#define CRYPTO_KEY_METHOD "accel_crypto_key_create"

/* Waits. The key of accel_crypto_key_create with this name. Use secret_free(). */
struct secret *crypto_key_read(const char *name, enum crypto_tweak_layout *layout,
			       struct error *error);
bool crypto_keys_exist(void);

/* Adds to a call that lacks it the "tweak_layout" that SPDK would use, if that is known. */
int crypto_default_layout(struct rpc_call *call);

/* Refuses a call without "decrypt" that would store on `to`, in clear, what `from` encrypts. */
int crypto_check_copy(struct rpc_call *call, struct bdev *from, struct bdev *to);

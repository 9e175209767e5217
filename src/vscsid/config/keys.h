/*
 * Keys. An entry says only where a key rests, and each user reads it from there as it starts. So a
 * missing key makes only its users wait, and they are retried. All Control.
 *
 * Declare a parameter that names a key with the type "key", or "crypto_key" for a key of
 * accel_crypto_key_create. A key cannot be removed while an entry has such a parameter.
 */
#pragma once

#include "entries.h"
#include "vscsi/secret.h"

/* Waits. The key that keyring_file_add_key has given this name. Use secret_free(). */
struct secret *keyring_read(const char *name, struct error *error);

/* Fails if the entry names a key that no entry declares. */
int keys_check_declared(const struct config_entry *entry, struct error *error);

/* ---- For the methods that declare keys, with "name" and either "path" or "credential" ---- */

void keys_define_types(void); /* before rpc_declare() */

struct config_entry *key_find(const char *method, const char *name, struct error *error);
int key_prepare(struct rpc_call *call);
int key_check_new(struct rpc_call *call);
struct secret *key_read(json_object *params, struct error *error); /* waits */

/* The entries that name it in a parameter of this type. `first` may be NULL. */
unsigned key_count_users(const struct config_entry *key, const char *type,
			 const struct config_entry **first);
int key_remove(struct config_entry *key, const char *type, struct error *error);

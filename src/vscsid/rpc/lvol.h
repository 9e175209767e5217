/*
 * What the methods of stores and volumes share. All Control.
 *
 * A store that has only been found is listed, but is not written and is in no entry. It is adopted
 * when something first uses it. Any store may close during a wait, so keep its UUID and not itself.
 */
#pragma once

#include "config/examine.h"
#include "vscsi/bdev/lvol.h"

#define STORE_METHOD   "bdev_lvol_open_lvstore"
#define LVOL_SIGNATURE "a volume store" /* as bdev_find_signature() has it */

struct uuid_text {
	char text[UUID_STR_LEN];
};

struct volume_alias {
	char text[2 * LVOL_NAME_BYTES];
};

static inline struct uuid_text uuid_text(const uuid_t uuid)
{
	struct uuid_text result;

	uuid_unparse_lower(uuid, result.text);
	return result;
}

static inline struct lvol_store_info store_info(struct lvol_store *store)
{
	struct lvol_store_info info;

	lvol_store_describe(store, &info);
	return info;
}

static inline struct lvol_info volume_info(struct lvol *volume)
{
	struct lvol_info info;

	lvol_describe(volume, &info);
	return info;
}

/* ---- lvol_names.c: finding stores and volumes ---- */

/* The tag of a store that is served. */
struct store_record {
	char name[LVOL_NAME_BYTES]; /* in its aliases and in its entry's key */
	bool adopted;
	bool busy;   /* it is being adopted or taken away */
	bool warned; /* that it is nearly full */
};

static inline struct store_record *store_record(struct lvol_store *store)
{
	return *lvol_store_tag(store);
}

/* These find only stores that are served. `previous` NULL starts and ends. */
struct lvol_store *store_next(struct lvol_store *previous);
struct lvol_store *store_by_name(const char *name);
struct lvol_store *store_by_uuid(const uuid_t uuid);
struct lvol_store *store_on(const struct bdev *base);

/* Entries, whether or not their stores are open. */
struct config_entry *store_entry_next(struct config_entry *previous);
struct config_entry *store_entry_by_name(const char *name);
struct config_entry *store_entry_by_uuid(const uuid_t uuid);
struct config_entry *store_entry(struct lvol_store *store); /* NULL unless it is adopted */

/* What a call names by "lvs_name" or by its parameter `uuid_key`. At least one is set. */
struct named_store {
	struct lvol_store *store;
	struct config_entry *entry;
};

int store_named(struct rpc_call *call, const char *uuid_key, struct named_store *named);

/* As that, but it must be open. */
struct lvol_store *open_store_named(struct rpc_call *call, const char *uuid_key);

struct volume_alias volume_alias(struct lvol *volume);
struct lvol *volume_find(const char *name); /* by alias or UUID, even if it is withheld */
struct lvol *volume_named(struct rpc_call *call, const char *name); /* or NULL, and an error */

/* Fails if a controller, a device or an entry uses it. `bdev` may be NULL. */
int volume_check_unused(const char *name, const struct bdev *bdev, struct error *error);

/* ---- lvol_serving.c: stores and their entries ---- */

/* From now on the store can be found. Its name and UUID must be free. */
void store_serve(struct lvol_store *store);

void store_declare(struct lvol_store *store); /* gives a claimed store its entry */
void store_publish(struct lvol_store *store); /* and brings aliases and the entry up to date */
void volume_publish(struct lvol *volume);     /* the latter, for one volume */

/* Waits. Gives the clones in an adopted store those of their base devices that are there. */
void store_attach_bases(const uuid_t uuid);

/* Waits. Adopts the store unless it is adopted already. NULL on failure. */
struct lvol_store *store_adopt(struct lvol_store *store, struct error *error);

/* Waits until the store is not busy. NULL if it has gone. */
struct lvol_store *store_at_rest(const uuid_t uuid);

bool store_is_open(const struct lvol_store *store); /* after a wait, for one that is not served */
void store_close(struct lvol_store *store);	    /* waits */
int store_destroy(struct lvol_store *store, struct error *error); /* waits */

/* Keeps a device alive while a call waits, without getting in the way of any user. */
int device_guard(struct bdev *bdev, struct bdev_holder *guard, struct error *error);

/* ---- lvol_discovery.c ---- */

/* Waits. The store that "lvs_name" or "uuid" names, adopted. NULL on failure. */
struct lvol_store *store_to_change(struct rpc_call *call);

/* In between, no other store takes the name. Fails if it is taken, unless on `old_base`. */
int store_reserve_name(const char *name, const struct bdev *old_base, struct error *error);
void store_release_name(const char *name);

/*
 * Waits. For a claimed store that is not yet served: closes each one that has only been found, and
 * has its name or one of its UUIDs. False if the store itself has been closed meanwhile.
 */
bool store_make_way(struct lvol_store *store);

bool device_has_user(const struct bdev *bdev); /* other than live readers */

void stores_note_device(const struct bdev *base); /* that holds a new store */

/* ---- lvol_bases.c ---- */

void store_note_bases(json_object *params); /* of a call that may become an entry */
void stores_list_bases(void); /* of their clones, in the entries of those that are open */

/* ---- lvol_listings.c ---- */

void volume_describe(struct bdev *bdev, json_object *params, json_object *driver_specific);

void stores_watch_use(void); /* from now on, warns of those that are nearly full */
bool stores_stop_watching(void);

/* ---- lvol_store.c ---- */

enum lvol_clear_method clear_method_of(json_object *params);

void store_amend_entry(struct config_entry *entry, const char *key, json_object *value);

/* Waits. For entries that are removed before their data is, so that a kill leaves none waiting. */
void keep_removals(void);

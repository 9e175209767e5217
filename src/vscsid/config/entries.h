/*
 * What the operator has declared, kept separate from what is running. Each call that makes or sets
 * something becomes an entry, and stays until the operator removes it. An entry that cannot run
 * waits, and is tried again. All Control.
 */
#pragma once

#include "vscsi/bdev.h"
#include "vscsi/rpc.h"

/* ---- Kinds: how the configuration treats a method ---- */

/* In the order of a saved file. */
enum entry_role {
	ENTRY_OPTIONS,
	ENTRY_KEY,
	ENTRY_CLUSTER,
	ENTRY_DEVICES,
	ENTRY_DISCOVERY, /* it adds entries of devices, by calls of its own */
	ENTRY_SETTINGS,	 /* of one disk, such as its rate limits */
	ENTRY_EXPORT,
	ENTRY_CONTROLLER,
	/* The parts of a controller. */
	ENTRY_COALESCING,
	ENTRY_LUN,
	ENTRY_SOCKET,
	ENTRY_ROLE_COUNT,
};

struct config_entry;

struct entry_kind {
	const char *method;
	enum entry_role role;

	/*
	 * What tells its entries apart. {param} stands for a parameter. For devices it is their
	 * name, in which a final # stands for any number.
	 */
	const char *key;

	const char *subsystem;	      /* for exports and controllers: where a saved file has them */
	const char *driver, *product; /* for devices: as their bdev_driver has them */
	bool opens_storage;	      /* so its failure need not be a mistake */

	/*
	 * For devices: its disks are found on its storage, and come and go while it runs. Its key
	 * is a name and a '/', with which their aliases begin. See examine.h.
	 */
	bool finds_disks;

	/*
	 * Optional. Checks and completes the parameters, so that they mean the same whenever the
	 * call runs. It touches no storage.
	 */
	int (*prepare)(struct rpc_call *call);

	/*
	 * Optional, for a further call with an entry's key. 1 if it adds to the entry, as a second
	 * path does to a drive; 0 if it does not; or -errno. It may complete the parameters.
	 */
	int (*check_addition)(const struct config_entry *entry, struct rpc_call *call);

	/* For discovery. Whether an entry that it adds could make this disk. */
	bool (*may_lead_to)(json_object *params, const char *disk);

	/* Optional; may wait. Takes secrets out of the parameters of a call that has yet to run. */
	int (*hide_secrets)(json_object *params, struct error *error);

	/* Optional. Whether the entry only reads its devices, and lets others write them. */
	bool (*only_reads)(json_object *params);

	/* Optional. Puts parameters in their saved form. False if they only repeat the defaults. */
	bool (*tidy)(json_object *params);

	/* Optional, for a controller that can outlive its entry. Appends calls for its settings. */
	void (*save_settings)(json_object *params, json_object *calls);

	/* Optional, for an entry whose disks come and go while it runs. Offers them again. */
	void (*rescan)(json_object *params); /* waits */

	/* Optional, for the same. Why one of its disks is not there, or NULL. */
	const char *(*why_missing)(const char *disk);

	const struct redundancy *redundancy; /* optional: see redundancy.h */

	/* The rest are optional, and for devices. `params` are those of the entry that made it. */
	void (*describe)(struct bdev *bdev, json_object *params, json_object *driver_specific);
	void (*refresh)(struct bdev *bdev, json_object *params); /* brings them up to date */
	void (*begin_stop)(void); /* at exit, while calls and VMs still run */
	bool (*stop)(void); /* waits; once no device is left. False if data may have been lost */
};

/* The kinds must stay valid for good. */
void entry_kinds_register(const struct entry_kind *added, size_t count);

/* At file scope. */
#define ENTRY_KINDS_REGISTER(kinds)                                                                \
	__attribute__((constructor)) static void register_##kinds(void)                            \
	{                                                                                          \
		entry_kinds_register(kinds, ARRAY_SIZE(kinds));                                    \
	}

/* ---- Entries ---- */

enum entry_state {
	ENTRY_NEW, /* the operator's call is under way, so nothing is declared yet */
	ENTRY_WAITING,
	ENTRY_RUNNING,
};

TAILQ_HEAD(entry_list, config_entry);

struct config_entry {
	char *key; /* first, for the search tree */
	const struct entry_kind *kind;
	json_object *params;	/* for ENTRY_SETTINGS, a list of calls */
	json_object *additions; /* the parameters of its further calls; may be NULL */
	enum entry_state state;
	TAILQ_ENTRY(config_entry) link; /* among those of its role */
	uint64_t position;		/* only goes up along that list */

	struct config_entry *parent; /* its controller or its cluster */
	struct entry_list children;
	TAILQ_ENTRY(config_entry) sibling_link;
	unsigned waiting_luns;

	struct disk_use *uses;
	unsigned use_count;
	TAILQ_HEAD(, declared_disk) disks; /* that it makes */
	unsigned depth;			   /* in its stack; 0 until that is checked */

	/* Running it. */
	json_object *origin; /* its step in the file that the daemon started from, or NULL */
	struct attempt *attempt;
	struct error *failure; /* of the last attempt */
	unsigned failures;
	uint64_t retry_ns;
	struct entry_list *queue; /* that it is on, or NULL */
	TAILQ_ENTRY(config_entry) queue_link;

	/* Saving it. */
	char *text;	  /* NULL if it has changed since it was last saved */
	const void *load; /* that has changed it and may yet fail, so `text` stays */
};

/* By the key that `params` give to `method`. NULL if there is none, or it is ENTRY_NEW. */
struct config_entry *entry_find(const char *method, json_object *params);
struct config_entry *entry_named(enum entry_role role, const char *key);
struct config_entry *entry_lookup(enum entry_role role, const char *key); /* even if ENTRY_NEW */
struct config_entry *entry_next(enum entry_role role,
				struct config_entry *previous); /* NULL starts and ends */

/*
 * Also removes all that needs it. Call it just before deleting what the entry has made, without
 * waiting in between. `entry` may be NULL.
 */
void entry_remove(struct config_entry *entry);

/* The parameters of its calls, from 0. All but the first are additions. */
size_t entry_call_count(const struct config_entry *entry);
json_object *entry_call(const struct config_entry *entry, size_t index);
void entry_drop_call(struct config_entry *entry, size_t index); /* not its only one */

/* What the entry made has vanished, such as a pulled drive. The entry waits, and is retried. */
void entry_lost(struct config_entry *entry, const char *cause);

/* Why it is not running, down to the first cause. */
struct error entry_reason(const struct config_entry *entry);

/* ---- Disks ---- */

/* What a disk was when it was last served. */
struct disk_record {
	uuid_t storage, uuid;
	uint64_t nblocks;
	uint32_t block_size;
	uint8_t pi_type;
	bool read_only;
};

struct disk_use {
	struct declared_disk *disk;
	struct config_entry *user;
	TAILQ_ENTRY(disk_use) link;
};

/* The name of a block device that an entry makes or needs. */
struct declared_disk {
	char *name;		    /* first, for the search tree */
	struct config_entry *maker; /* NULL while none is known */
	TAILQ_ENTRY(declared_disk) link;
	TAILQ_HEAD(, disk_use) uses;
	struct bdev *bdev;	    /* NULL unless it is running */
	bool ready;		    /* it has its settings, so entries may use it */
	struct disk_record *record; /* NULL if it has never been served, or has no storage */
	char *alias;		    /* that it last had; may be NULL */
	char *mismatch;		    /* how the storage last found differs from the record */
};

struct declared_disk *disk_next(struct declared_disk *previous); /* NULL starts and ends */

/* One that is declared and not running, or NULL. */
struct declared_disk *disk_find_waiting(const char *name);
struct declared_disk *disk_next_waiting(struct declared_disk *previous);

const char *disk_waiting_state(const struct declared_disk *disk); /* "waiting" or "withheld" */
struct error disk_waiting_reason(const struct declared_disk *disk);

/* The one that it will come back with. False, and `uuid` is null, if that is not known. */
bool disk_expected_uuid(const struct declared_disk *disk, uuid_t uuid);

/* Fails if a disk that is waiting has this UUID, unless the two have one maker. */
int disk_check_uuid(const char *name, const uuid_t uuid, struct error *error);

bool disk_name_is_taken(const char *name);
struct config_entry *disk_maker(const char *name); /* NULL if there is none */

/* The first entry that uses the disk, apart from its settings, or NULL. */
struct config_entry *disk_first_user(const char *name);

/* Fails if an entry on this disk would be stacked too deep. */
int disk_check_stackable(const char *name, struct error *error);

/* Copies `changes` into each setting of a waiting disk whose parameter `key` has this value. */
void disks_change_waiting_settings(const char *key, const char *value, json_object *changes);

/* The parameters of the first such setting, or NULL. */
json_object *disks_find_waiting_setting(const char *key, const char *value);

/* For a running disk whose settings a call on another has changed. */
void disk_refresh_settings(const char *name);

/* What the files of this folder share. All Control. */
#pragma once

#include <string.h>

#include "config.h"
#include "entries.h"

#define CONFIG_SOCKET_METHOD "vhost_start_scsi_controller"

/* ---- entries.c: the table ---- */

const struct entry_kind *entry_kind_of(const char *method); /* NULL if it declares nothing */
const struct entry_kind *entry_kind_at(size_t index);	    /* NULL after the last */
char *entry_key(const struct entry_kind *kind, json_object *params);

/* The entry that one with these parameters belongs to. False if it needs one that is missing. */
bool entry_find_parent(const struct entry_kind *kind, json_object *params,
		       struct config_entry **parent);

/* Both copy `params`. A new entry is ENTRY_NEW, and its key must be free. */
struct config_entry *entry_add(const struct entry_kind *kind, json_object *params);
void entry_set_call(struct config_entry *entry, const struct entry_kind *kind, json_object *params);

struct config_entry *entry_add_settings(const char *disk); /* with no calls yet */

/* A file may list a device before its base, but SPDK's client could not load it so. */
void entry_follow_its_bases(struct config_entry *entry);

int entry_check_depth(struct config_entry *entry, struct error *error);

void entry_set_state(struct config_entry *entry, enum entry_state state);

/* What it waits for besides its own storage: one of the two, or neither. */
struct blocker {
	const struct config_entry *entry;
	const struct declared_disk *disk;
};

struct blocker entry_blocker(const struct config_entry *entry);

static inline bool entry_is_blocked(const struct config_entry *entry)
{
	struct blocker blocker = entry_blocker(entry);

	return blocker.entry || blocker.disk;
}

static inline bool entry_numbers_its_disks(const struct entry_kind *kind)
{
	return kind->role == ENTRY_DEVICES && strchr(kind->key, '#');
}

static inline bool entry_names_its_disk(const struct entry_kind *kind)
{
	return kind->role == ENTRY_DEVICES && !entry_numbers_its_disks(kind) && !kind->finds_disks;
}

/* For messages: its key begins with the name of its disk, drive, cluster or controller. */
static inline int entry_name_length(const struct config_entry *entry)
{
	if (entry->kind->role == ENTRY_EXPORT) /* whose key is a path */
		return (int)strlen(entry->key);
	return (int)strcspn(entry->key, "/") - entry_numbers_its_disks(entry->kind);
}

/* A second call with its key changes it. For the other roles that would be a second object. */
static inline bool entry_is_setting(const struct entry_kind *kind)
{
	return kind->role == ENTRY_OPTIONS || kind->role == ENTRY_COALESCING ||
	       kind->role == ENTRY_SOCKET;
}

/* ---- additions.c: entries of several calls ---- */

int entry_check_addition(const struct config_entry *entry, struct rpc_call *call); /* may be NULL */
void entry_add_call(struct config_entry *entry, json_object *params);

/* Waits. As rpc_run(), and then the entry has the call. */
int entry_run_addition(struct config_entry *entry, struct rpc_call *call);

/* ---- disks.c: the names of block devices ---- */

struct declared_disk *disk_lookup(const char *name);
struct declared_disk *disk_declare(const char *name,
				   struct config_entry *maker); /* which may be NULL */
struct config_entry *disk_find_maker(struct declared_disk *disk);
void disk_set_alias(struct declared_disk *disk, const char *alias); /* it has a maker */
void disk_free_if_unused(struct declared_disk *disk);
void disk_rename(struct declared_disk *disk, const char *name); /* which no entry makes */
void disk_remove(struct declared_disk *disk); /* from its maker, with all that needs it */

/* Fails if an entry that is not running has a claim on what this call would use or make. */
int disks_check_claims(const struct entry_kind *kind, json_object *params,
		       const struct config_entry *self, struct error *error);

/* ---- settings.c: what is set on a disk ---- */

/* Keeps a call that sets something on a disk until that disk is there. */
int disk_defer_setting(const char *name, struct rpc_call *call);

void disk_suspend_settings(const char *name); /* as its disk is not there */

/* Makes those calls. */
void disk_apply_settings(struct declared_disk *disk);

/* The entries follow what a call has changed on a running disk. */
void disk_refresh(struct declared_disk *disk);

/* ---- watch.c: following the devices that come and go ---- */

/*
 * Gives a device that has just been made its settings, and wakes the entries that need it. Call it
 * again for a new alias.
 */
void disk_make_ready(struct declared_disk *disk);

/* Of a name that no entry makes. Returns whether there were any. */
bool disk_take_over_uses(struct declared_disk *disk, const char *alias);

void disks_watch(void);

/* ---- examine.c: looking for what new devices hold ---- */

void examine_soon(struct declared_disk *disk); /* which has just become ready */

/* In between, no device that these steps of a file will use is examined. */
json_object *examine_exclude(json_object *steps);
void examine_end_exclusion(json_object *excluded);

unsigned examinations_pending(void);
uint64_t examinations_begun(void);

/* False if all that are left have long found nothing, and no entry needs what they could. */
bool examinations_matter(void);

void examinations_await_all(uint64_t patience_ns);

/*
 * For those since examinations_begun() gave `begun`, but only briefly unless they find something.
 */
void examinations_await_finds(uint64_t begun, uint64_t patience_ns);

/* Both wait. The first returns 0 or an RPC error code. */
int examiner_before_call(struct rpc_call *call);
void examiner_after_call(void);

/* ---- records.c: a disk comes back as the same disk, or not at all ---- */

int record_check(struct declared_disk *disk, const struct bdev *bdev, struct error *difference);
void record_update(struct declared_disk *disk);
void record_forget(struct declared_disk *disk);
json_object *records_save(const struct config_entry *entry); /* NULL if it has none */
int records_load(struct config_entry *entry, json_object *records, struct error *error);

/* ---- attempts.c: running entries ---- */

struct attempt {
	struct config_entry *entry; /* NULL once its result is no longer wanted */
	bool by_operator;
	const char *accepted; /* the name of a disk that may differ from its record, or NULL */
};

extern _Thread_local struct attempt *current_attempt;

/* In between, devices that this thread makes are the entry's. An earlier attempt is abandoned. */
void attempt_begin(struct attempt *attempt);
void attempt_end(struct attempt *attempt);

/* Waits. As rpc_run(). If it succeeds, the entry is running, and has the call's parameters. */
int attempt_run(struct attempt *attempt, struct rpc_call *call);

void entry_move_to(struct config_entry *entry, struct entry_list *queue); /* which may be NULL */
void entry_wake(struct config_entry *entry); /* tries it soon, if it waits */
void entry_cancel_attempts(struct config_entry *entry);

void attempts_start(void);
bool attempts_are_on(void); /* from then until the stop */

/* How many entries have yet to be tried once, and when the last attempt ended. */
unsigned attempts_untried(uint64_t *last_end_ns);

/* ---- start.c ---- */

/* True if this stops the start. `origin` may be NULL. */
bool start_note_mistake(json_object *origin, const struct error *error);

/* ---- apply.c ---- */

/* A device also answers to its UUID. */
void config_use_own_names(struct rpc_call *call);

/* Puts a call in the form in which it is declared. Returns 0 or an RPC error code. */
int config_prepare(const struct entry_kind *kind, struct rpc_call *call);

/* The disk's name, if the call only changes a setting of a disk. */
const char *config_set_disk(const struct rpc_call *call);

/* Appends the call that opens the socket of the controller that `call` makes, if it wants that. */
void config_add_socket_call(const struct rpc_call *call, json_object *calls);

/* Appends the call that deletes what `call` has made, if there is one. */
void config_add_undo_call(const struct rpc_call *call, json_object *calls);
void config_undo(const struct rpc_call *call); /* waits; makes that call */

/* Waits a little for a retry that is under way, as that may have the storage open. */
struct config_entry *entry_find_at_rest(enum entry_role role, const char *key);

/*
 * Waits. The call replaces the entry's own if it succeeds. Its disks must be the recorded ones,
 * except the one that `accepted` may name.
 */
int entry_run_instead(struct config_entry *entry, struct rpc_call *call, const char *accepted);

/* ---- save.c ---- */

extern uint64_t config_changes; /* counts them */

/* Call it before each change to an entry's parameters or records. */
void entry_will_change(struct config_entry *entry);

/* What this thread changes in between is saved all at once, at the end. */
void save_hold_changes(const void *load);
void save_release_changes(void);
bool entry_is_held_by_other(const struct config_entry *entry); /* which may be NULL */

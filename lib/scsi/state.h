/* What guests have set on a logical unit, and the file that carries it over a restart. */
#pragma once

#include "wire.h"

#define MAX_REGISTRANTS 128
#define MAX_STOPPED	128

enum scsi_reservation_type {
	NOT_RESERVED = 0,
	WRITE_EXCLUSIVE = 1,
	EXCLUSIVE_ACCESS = 3,
	WRITE_EXCLUSIVE_REGISTRANTS_ONLY = 5,
	EXCLUSIVE_ACCESS_REGISTRANTS_ONLY = 6,
	WRITE_EXCLUSIVE_ALL_REGISTRANTS = 7,
	EXCLUSIVE_ACCESS_ALL_REGISTRANTS = 8,
};

static inline bool scsi_is_reservation_type(unsigned type)
{
	return type == WRITE_EXCLUSIVE || type == EXCLUSIVE_ACCESS ||
	       (type >= WRITE_EXCLUSIVE_REGISTRANTS_ONLY &&
		type <= EXCLUSIVE_ACCESS_ALL_REGISTRANTS);
}

enum scsi_cache_mode {
	CACHE_AS_DEVICE,
	CACHE_WRITE_BACK,
	CACHE_WRITE_THROUGH,
};

/* The next three are stored as they are, so a change to them needs a new version of the file. */
struct scsi_settings {
	uint8_t cache_mode;
	uint8_t write_protect;
	uint8_t descriptor_sense;
	uint8_t stopped; /* for every initiator: only version 1 of the file sets it */
	uint8_t check_app_tag;
	uint8_t unused;
	uint16_t app_tag;
};

struct scsi_registrant {
	uint64_t key;
	char initiator[NAME_BYTES];
};

/* Names are padded with zeroes, and so are the lists, so equal states have equal bytes. */
struct scsi_state {
	uuid_t server; /* the process that last served those who made `settings` and `reserver` */
	struct scsi_settings settings;
	char reserver[NAME_BYTES]; /* by RESERVE(6) or (10) */

	uint32_t generation;
	uint8_t type;
	uint8_t survives_reboot; /* APTPL */
	uint16_t registrant_count;
	char holder[NAME_BYTES]; /* empty if all registrants are */
	struct scsi_registrant registrants[MAX_REGISTRANTS];

	uint64_t stopped_for[MAX_STOPPED]; /* the CRC-64 of each such initiator's name */
};

/* ---- state_file.c. These block, and need no lock. ---- */

const unsigned char *scsi_this_server(void);

/* Leaves `state` alone and returns -ENOENT if the disk has no file. */
int scsi_state_load(const uuid_t disk, struct scsi_state *state, struct error *error);
void scsi_state_touch(void); /* asks the folder's file system something that it does not cache */
int scsi_state_sync(void);   /* makes the folder's entries durable */
bool scsi_state_exists(const uuid_t disk);
int scsi_state_save(const uuid_t disk, const struct scsi_state *state, struct error *error);

/*
 * An ID that every daemon with this state folder has for these disks, and no other daemon has. It
 * is made on first use.
 */
int scsi_state_group(const uuid_t layout, uuid_t group, struct error *error);

/* Opens or makes a file in the state folder. Returns a descriptor or -errno. */
int scsi_state_open(const char *name, int access_mode, struct error *error);

/* ---- state_locks.c. These block too. ---- */

struct scsi_state_lock {
	int folder_fd, disk_fd;
};

/* Keeps other daemons from saving this disk's state. */
int scsi_state_lock(const uuid_t disk, struct scsi_state_lock *lock, struct error *error);
void scsi_state_unlock(struct scsi_state_lock *lock);

/*
 * Daemons do not watch the file, so while one runs a VM on a disk, no other may fence that disk.
 * To start a VM, a daemon marks itself present, waits for saves in progress, and loads the file. To
 * fence, it takes the lock, creates the file if need be, checks that no other is present, and
 * saves. So either the fence fails or the newcomer reads it. A newcomer that finds no file need not
 * wait.
 */
int scsi_state_set_present(const uuid_t disk, bool present, struct error *error);
void scsi_state_await_saves(const uuid_t disk);
int scsi_state_check_alone(const uuid_t disk, struct error *error);

/* ---- stop.c ---- */

uint64_t scsi_stop_entry(const char *initiator); /* in `stopped_for` */
unsigned scsi_stopped_count(const struct scsi_state *state);
bool scsi_is_stopped(const struct scsi_state *state, const char *initiator);
void scsi_forget_stop(struct scsi_state *state, const char *initiator);

/* ---- reservations.c ---- */

const struct scsi_registrant *scsi_find_registrant(const struct scsi_state *state,
						   const char *initiator);
bool scsi_holds_reservation(const struct scsi_state *state, const char *initiator);

/* The COND_ bits that reservations of either kind set for an initiator. */
unsigned scsi_reservation_conditions(const struct scsi_state *state, const char *initiator);

/* True if it denies any access to an initiator that is not registered. */
static inline bool scsi_state_excludes(const struct scsi_state *state)
{
	return state->type || state->reserver[0] || state->settings.write_protect;
}

/*
 * What the parts of the mirror driver share.
 *
 * Reactors (io.c) only follow a view of the mirror. Whatever the view does not allow, they hold
 * back and report. Control code decides, makes the decision durable (commit.c), and publishes a new
 * view.
 */
#pragma once

#include "bdev/driver.h"
#include "record.h"
#include "vscsi/bdev/job.h"

#define MAX_DAMAGE_REPORTS 16

/* Each bit of a mask stands for a slot. */
#define FOR_EACH_SLOT(slot, mask)                                                                  \
	for (unsigned(slot), rest_##slot = (mask);                                                 \
	     rest_##slot && ((slot) = __builtin_ctz(rest_##slot), true);                           \
	     rest_##slot &= rest_##slot - 1)

/* A device that the mirror holds. Only one that is attached gets I/O. */
struct member {
	struct bdev *bdev;
	struct bdev_holder holder;
	struct mirror *mirror;
	TAILQ_ENTRY(member) link;
	int slot; /* -1 while it has none */

	/* Requests that nobody waits for any more. They could undo newer writes. */
	_Atomic unsigned late_requests;

	struct refcount users; /* jobs and calls, which keep it from being released */
	bool leaving;
	bool was_attached;
	unsigned next_copy;  /* of its label */
	struct error reason; /* why it is not in sync */
	unsigned failures;
	uint64_t retry_ns;
	uint64_t job;
	uint64_t repaired_blocks;
};

/* Blocks that one member could not read, and another could. */
struct damage {
	unsigned slots;
	struct block_range range;
};

struct mirror {
	struct bdev bdev;
	bool labelled;
	struct range_lock *range_lock;
	struct mirror_queue *queues[MAX_REACTORS];

	/* The rest is Control. */
	LIST_ENTRY(mirror) link;
	TAILQ_HEAD(member_list, member) members;
	struct refcount users;
	bool is_new, running, closing, is_scrubbing;
	struct dissolution *dissolution;

	/* Held from a change to these until it is committed and published. */
	struct object_lock lock;
	struct mirror_record record;
	struct member *slots[MIRROR_SLOTS]; /* NULL where the device is missing */
	unsigned attached;
	bool slots_changed;	 /* since the last commit that succeeded */
	struct regions intent;	 /* durably dirty, so reactors may write there */
	struct regions unsynced; /* members that are in sync may differ there */
	struct regions doubted;	 /* became so again since their resynchronisation began */
	uint64_t doubts;	 /* counts the additions to those */
	unsigned burst_regions;	 /* that writes have waited for lately */
	uint64_t burst_end_ns;	 /* when that count starts anew */
	struct transfer_pools *pools;
	struct object_lock cleaning;

	bool uses_folder;
	bool has_folder_record; /* which a start might believe */
	unsigned next_folder_copy;

	/* Guests wait for the first worker, so all that can be slow runs on the second. */
	struct workqueue urgent_work, upkeep_work;
	struct message alert, upkeep;
	atomic_bool alerted;
	bool upkeep_posted;
	uint64_t next_cleaning_ns, next_resync_ns;

	unsigned damage_count;
	struct damage damages[MAX_DAMAGE_REPORTS];
	SLIST_HEAD(, leftover) leftovers;
	uint64_t resync_job, repair_job;
	struct bdev_scrub_report scrub;
};

extern struct bdev_mirror_options mirror_options;
extern _Atomic uint64_t mirror_timeout_ns;

static inline struct mirror *mirror_of(struct bdev *bdev)
{
	return container_of(bdev, struct mirror, bdev);
}

static inline unsigned mirror_in_sync(const struct mirror *mirror)
{
	return record_slots_in(&mirror->record.header, SLOT_IN_SYNC);
}

static inline bool member_is_attached(const struct member *member)
{
	return member->slot >= 0 && member->mirror->attached & BIT(member->slot);
}

static inline unsigned lowest_bit(unsigned mask)
{
	return mask & -mask;
}

/* ---- mirror.c: the device ---- */

struct mirror *mirror_new(const char *name, bool labelled);
int mirror_register(struct mirror *mirror, const uuid_t uuid, struct error *error);
void mirror_free(struct mirror *mirror); /* waits; one that is not registered */
struct mirror *mirror_find_by_id(const uuid_t id);
uint64_t mirror_data_lba(const struct mirror *mirror);
void mirror_show_state(struct mirror *mirror);

/* ---- view.c: between control code and the reactors. None of these waits. ---- */

/* What a reactor has held back or noticed since it was last asked. */
struct reports {
	struct regions wanted;	/* writes wait for these to be dirty */
	struct regions doubted; /* a write failed there, and may have reached some members */
	bool flush_failed;	/* on every member */
	unsigned failed, slow;	/* slots */
	struct {
		uint8_t op, status;
	} failures[MIRROR_SLOTS];
	unsigned damage_count;
	struct damage damages[MAX_DAMAGE_REPORTS];
};

enum bdev_result mirror_submit(void *opaque, struct bdev_io *io);
void mirror_end_cancelled(void *queue);

int mirror_open_queues(struct mirror *mirror, struct error *error);
void mirror_close_queues(struct mirror *mirror);

void mirror_collect(struct mirror *mirror, struct reports *reports);
void mirror_stop_reading(struct mirror *mirror); /* from members that are no longer in sync */

/* Unless `status` is BDEV_OK, writes that wait for the last commit fail with it. */
void mirror_publish(struct mirror *mirror, enum bdev_status status);
void mirror_follow_replacement(struct member *member);
void mirror_review_direct_reads(struct mirror *mirror);

/*
 * Both take from `idle` the regions that have been written since the last call of the first. The
 * second also makes reactors ask before they next write to the rest.
 */
void mirror_find_idle(struct mirror *mirror, struct regions *idle);
void mirror_revoke_idle(struct mirror *mirror, struct regions *idle);

/* ---- requests.c: control code's own I/O. All of it waits. ---- */

struct member_request {
	struct bdev_io io;
	struct iovec segment;
	struct member *member;
	_Atomic enum {
		REQUEST_RUNNING,
		REQUEST_ENDED,
		REQUEST_LATE
	} stage;
	bool given_up;
};

struct member_batch {
	struct mirror *mirror;
	unsigned count;
	void *memory; /* optional; freed with it */
	struct member_request *requests;
};

struct member_batch *member_batch_create(struct mirror *mirror, unsigned most_requests);

/* Copies `io`, whose data is at most one segment. Its `lba` is the member's own. */
void member_batch_add(struct member_batch *batch, struct member *member, const struct bdev_io *io);

/* For one request a member. Returns the slots that have failed, or have lagged behind another. */
unsigned member_batch_run_on_slots(struct member_batch *batch);

/* Returns at the time-out at the latest. */
void member_batch_run_briefly(struct member_batch *batch);

enum bdev_status member_batch_status(const struct member_batch *batch,
				     unsigned index); /* late is BDEV_NO_DEVICE */
bool member_batch_is_late(const struct member_batch *batch);
void member_batch_free(struct member_batch *batch);

/*
 * As job_submit(), for one attached member and without the mirror's lock. Returns the first
 * failure. It gives up only once the member has been dropped, and then sets `*late`.
 */
enum bdev_status member_submit(struct member *member, struct job *job, struct job_request *requests,
			       unsigned count, bool *late);

/* Calls `release` once no request is late. */
void mirror_release_later(struct mirror *mirror, void (*release)(void *), void *object);
void mirror_release_leftovers(struct mirror *mirror);

/* ---- commit.c: changing the record. All of it waits, and needs the mirror's lock. ---- */

/* Drops the members that it fails on, unless it fails on all that are in sync. */
enum bdev_status mirror_commit(struct mirror *mirror, struct error *error);

/* For a start that the state folder cannot vouch for: every member must take the record. */
int mirror_commit_to_all(struct mirror *mirror, struct error *error);

/* Never the last member that is in sync. Commit afterwards. These two do not wait. */
void mirror_drop(struct mirror *mirror, unsigned slots, const char *reason);
void mirror_attach(struct member *member);

/* Drops and commits if another member that is in sync answers. */
void mirror_drop_slow(struct mirror *mirror, unsigned slots);

/* These two take the lock themselves, and commit. */
void member_drop(struct member *member, const char *reason);
bool mirror_flush_members(struct mirror *mirror, unsigned slots); /* false if one stays unflushed */

/* ---- intent.c: the write-intent bitmap, and the reactors' other reports ---- */

void mirror_alert(struct mirror *mirror); /* from a reactor */

void mirror_take_reports(struct mirror *mirror); /* waits; with the mirror's lock */

/* Members may differ in these dirty regions, until a job has resynchronised them. */
void mirror_doubt(struct mirror *mirror, const struct regions *regions);

/* Waits. Clears the regions that nobody has written since the last call. */
void mirror_clean(struct mirror *mirror);

/* ---- members.c ---- */

struct member *member_hold(struct mirror *mirror, struct bdev *bdev, struct error *error);
bool member_release_if_idle(struct member *member);
void member_allow_replacing(struct member *member, bool allowed);
void member_retry_later(struct member *member);

struct member *mirror_find_member(const struct mirror *mirror, const char *name);

/* ---- examine.c ---- */

/* What a member says about itself. */
struct finding {
	struct member *member;
	bool usable, flushes; /* if not, the member has the reason */
	enum record_content content;
	uuid_t mirror_id, member_id;
	struct mirror_record label; /* only with labels */
};

enum standing {
	STANDING_KNOWN,
	STANDING_ROLLED_BACK, /* it has lost some of what it was given */
	STANDING_DIVERGED,    /* it has been served apart from the mirror */
	STANDING_FORMER,
	STANDING_STRANGER,
};

int member_check_fit(const struct member *member, struct error *error);
void member_examine(struct member *member, struct finding *finding); /* waits */
enum standing member_standing(const struct finding *finding);
/* Whether its own label has it in sync. One that is partly rebuilt holds no state of the disk. */
bool finding_is_whole(const struct finding *finding);

int member_wipe_label(struct member *member, struct error *error); /* waits */

/* ---- join.c ---- */

int mirror_slot_named(const struct mirror *mirror,
		      const char *name); /* a missing member's, or -1 */

/* These need the mirror's lock, and a commit afterwards. */
void member_take_slot(const struct finding *finding);
int member_take_new_slot(const struct finding *finding, struct error *error); /* waits */
void mirror_forget_content(struct mirror *mirror, unsigned slot);

int member_join(struct member *member, enum bdev_mirror_consent consent,
		struct error *error); /* waits */

/* ---- upkeep.c ---- */

void mirror_tick(struct bdev *bdev);
void mirror_upkeep_soon(struct mirror *mirror);
void mirror_start_jobs(struct mirror *mirror);
void mirror_release_leavers(struct mirror *mirror); /* waits */

/* ---- compare.c and rebuild.c: making the members the same. All of it waits. ---- */

struct block_range mirror_region(const struct mirror *mirror, unsigned region);
uint64_t mirror_bytes_in(const struct mirror *mirror, const struct regions *regions);

/* Copies a range to `target`, from whichever members can read it. */
int mirror_salvage(struct member *target, struct job *job, struct block_range range,
		   struct error *error);

/* The bodies of jobs. */
int mirror_rebuild(struct job *job, void *arg, struct error *error);
int mirror_resync(struct job *job, void *arg, struct error *error);
int mirror_scrub(struct job *job, void *arg, struct error *error);
int mirror_repair(struct job *job, void *arg, struct error *error);

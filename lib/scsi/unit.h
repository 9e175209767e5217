/*
 * A logical unit holds a block device. An I_T_L nexus joins it to one port. The nexus has a channel
 * for each reactor, which holds all that an ordinary command needs. Only that reactor writes it.
 */
#pragma once

#include "state.h"
#include "vscsi/sharing.h"

#define SERIAL_BYTES 65
#define NAA_BYTES    16

/* Conditions that make commands fail. The table of commands says which ones each checks. */
enum scsi_condition {
	COND_ATTENTION = 1 << 0,
	COND_RESERVED = 1 << 1, /* by another's RESERVE(6) or (10), or a fence on the storage */
	COND_NO_READS = 1 << 2, /* these two by a persistent reservation */
	COND_NO_WRITES = 1 << 3,
	COND_STOPPED = 1 << 4,
	COND_READ_ONLY = 1 << 5,
	COND_WRITE_PROTECT = 1 << 6,
	COND_UNSURE = 1 << 7,	    /* another daemon may have a fence that we have not seen */
	COND_OUT_OF_TOUCH = 1 << 8, /* the same in a cluster, where readers are fenced too */
	COND_ARRIVING = 1 << 9,	    /* see ARRIVAL_FAILED */

	CHECKS_FOR_RESERVE_6 = COND_ATTENTION | COND_ARRIVING,
	CHECKS_FOR_RESERVE = CHECKS_FOR_RESERVE_6 | COND_RESERVED,
	CHECKS_FOR_QUERY = CHECKS_FOR_RESERVE | COND_NO_READS,
	CHECKS_FOR_CHANGE = CHECKS_FOR_RESERVE | COND_NO_WRITES,
	CHECKS_FOR_READ = CHECKS_FOR_QUERY | COND_STOPPED | COND_OUT_OF_TOUCH,
	CHECKS_FOR_WRITE = CHECKS_FOR_CHANGE | COND_STOPPED | COND_READ_ONLY | COND_WRITE_PROTECT |
			   COND_UNSURE | COND_OUT_OF_TOUCH,
};

enum scsi_wait {
	WAIT_FOR_LOCK,
	WAIT_FOR_SEQUENCE,
	WAIT_FOR_UNMAP_SEQUENCE,
	WAIT_COUNT,
};

/* The limit is per channel, so a hung disk or a busy guest cannot starve any other. */
#define GENERAL_SEQUENCES_PER_CHAN 4
/* One more for UNMAP, since the others may all be waiting for the room that it makes. */
#define SEQUENCES_PER_CHAN (GENERAL_SEQUENCES_PER_CHAN + 1)

/* A nexus as one reactor sees it. */
struct scsi_chan {
	alignas(CACHE_LINE) uint16_t conditions;
	uint16_t io_flags;    /* of every request: the number of its host */
	uint16_t write_flags; /* those, and BDEV_FUA while the guest has the cache off */
	uint8_t block_shift;
	uint8_t pi_type;
	uint8_t sequence_count;
	struct bdev_chan *bdev_chan;
	struct scsi_nexus *nexus;
	struct scsi_lu_chan *lu_chan;
	struct range_tracker tracker; /* of the commands that are running */

	struct tracked_requests parked[WAIT_COUNT];
	LIST_ENTRY(scsi_chan) link;
};

/* A logical unit as one reactor sees it. */
struct scsi_lu_chan {
	alignas(CACHE_LINE) const struct scsi_state *state;
	LIST_HEAD(, scsi_chan) nexus_chans;
};

struct scsi_identity {
	char serial[SERIAL_BYTES];
	uint8_t naa_bytes;
	uint8_t naa[NAA_BYTES];
};

struct scsi_lu {
	struct bdev *_Atomic bdev; /* bdev_replace() changes it */
	/*
	 * What guests are told: a copy of the first device, which only a resize or a move changes.
	 */
	struct bdev shown;

	/* Constant. */
	struct scsi_identity identity;
	struct range_lock *lock;
	struct journal *journal; /* NULL if it could not be made */

	/* Control. */
	struct bdev_holder holder;
	const struct scsi_state *state; /* replaced, never edited */
	LIST_HEAD(, scsi_nexus) nexuses;
	struct refcount refs;
	unsigned running_count; /* of nexuses */
	bool usable;		/* neither opening nor closing */
	bool closing;
	bool skipped_folder; /* it hung as a VM came or went, and the unit could do without it */
	unsigned unmovable;  /* see scsi_lu_forbid_moves() */
	struct object_lock file_lock; /* see scsi_lu_begin_blocking() */
	bool departing;		      /* `departure` is on its way */
	struct message departure;
	unsigned storage_conditions; /* COND_ bits caused by the storage's other users */
	bool stale;		     /* the state file could not be read when a VM arrived */
	bool out_of_touch;	     /* with its cluster */
	struct periodic *retrier;    /* see scsi_lu_keep_retrying() */

	struct object_lock change_lock; /* see cluster.h */

	/* Control, and replaced only under both locks. NULL if the state is in a file. */
	struct scsi_cluster *cluster;

	/* Under `file_lock`. */
	struct bdev_user *user;
	bool shared; /* other hosts may write the storage */
	bool has_group;
	bool present; /* to the daemons that share the state folder */

	/* Any thread. */
	struct workqueue workqueue;
	atomic_bool in_cluster;
	atomic_bool unconfirmed; /* the cluster may not know of an earlier run's last change */
	_Atomic uint64_t read_errors, write_errors;

	struct scsi_lu_chan chans[];
};

/* A nexus's part in reservations that the storage keeps. Control. */
struct scsi_offload {
	char name[NAME_BYTES]; /* its host identifier, as a registrant; empty if it has none */
	struct object_lock lock;
	unsigned host; /* 0 while it goes as the daemon */
	bool is_guess; /* that it needs a host of its own */

	/* What the VM knows of the state. */
	bool registered;
	uint8_t type;
	uint32_t generation;
	bool awaits_notice; /* of a release that it knows of already */

	/* The key that the VM has set, or found as it started. Any other is a twin's. */
	uint64_t key;
	bool knows_key;

	unsigned notices, new_notices; /* those that came before the last report, and since */
	bool refresh_posted;
	struct message refresh;
	struct refcount refreshes;
};

/* Whether a VM that has started has its registration, if it has one. The last two are retried. */
enum scsi_arrival {
	ARRIVAL_DONE,
	ARRIVAL_UNCHECKED, /* it had none to take over, by a record that may be out of date */
	ARRIVAL_FAILED,	   /* it gets BUSY, as a conflict would be an I/O error to its guest */
};

struct scsi_nexus {
	/* Constant. */
	struct scsi_lun_config config;
	struct scsi_port *port;
	struct scsi_lu *lu;
	uint64_t id; /* never 0, never used again */

	/* Control. */
	LIST_ENTRY(scsi_nexus) lu_link;
	TAILQ_ENTRY(scsi_nexus) port_link;
	struct scsi_offload offload;
	enum scsi_arrival arrival;
	bool leaving;
	bool running;

	/* Any thread. */
	_Atomic unsigned attentions;
	_Atomic uint64_t copy_results[256]; /* by list identifier; see copy.c */

	struct scsi_chan chans[];
};

/* Control code writes these pointers. A reactor may use what it finds until its pass ends. */
struct scsi_target {
	_Atomic unsigned lun_limit; /* above every LUN that it has had */
	unsigned lun_count;
	struct scsi_nexus *_Atomic luns[SCSI_MAX_LUNS];
};

struct scsi_port {
	struct scsi_target *_Atomic targets[SCSI_MAX_TARGETS];
	char name[NAME_BYTES];
	scsi_note_fn *note_of; /* NULL if commands are never sent again */

	/* Control. */
	scsi_event_fn *on_event;
	void *arg;
	TAILQ_HEAD(scsi_nexus_list, scsi_nexus) nexuses; /* in order, without those leaving */
	struct refcount leaving;			 /* nexuses that are being removed */
	struct refcount refs; /* one for its owner, and one for each scsi_port_add() that waits */
	bool deleted;
	bool connected;
	bool running;	/* its commands may come */
	bool arriving;	/* it has begun to run, and its units have yet to hear of that */
	bool migrating; /* or has migrated */

	alignas(CACHE_LINE) _Atomic uint64_t failures; /* reactors add to it */
};

static inline struct scsi_target *scsi_find_target(struct scsi_port *port, unsigned target)
{
	return likely(target < SCSI_MAX_TARGETS) ? port->targets[target] : NULL;
}

static inline struct scsi_nexus *scsi_find_lun(struct scsi_target *target, unsigned lun)
{
	return likely(target && lun < SCSI_MAX_LUNS) ? target->luns[lun] : NULL;
}

/* Orders the LUNs of a port. */
static inline unsigned scsi_address(const struct scsi_nexus *nexus)
{
	return nexus->config.target * SCSI_MAX_LUNS + nexus->config.lun;
}

static inline bool scsi_is_read_only(const struct scsi_nexus *nexus)
{
	return nexus->config.read_only || nexus->lu->shown.read_only;
}

/* ---- identity.c ---- */

int scsi_identity_make(struct scsi_identity *identity, const struct scsi_lun_config *config,
		       const uuid_t uuid, struct error *error);
bool scsi_identities_clash(const struct scsi_identity *a, const struct scsi_identity *b);

/* ---- unit.c. All Control. ---- */

/* Waits. A reference to the device's unit, which is made if need be. Returns 0 or -errno. */
int scsi_lu_open(struct bdev *bdev, const struct scsi_identity *identity, struct scsi_lu **lu,
		 struct error *error);
void scsi_lu_put(struct scsi_lu *lu); /* waits, if it is the last reference */

/* From now on, tries every second to clear `storage_conditions`, `stale`, `out_of_touch` and each
 * `arrival`. */
void scsi_lu_keep_retrying(struct scsi_lu *lu);

/* Counts the reasons why its device must not be replaced now. */
void scsi_lu_forbid_moves(struct scsi_lu *lu, int step);

/*
 * Waits, briefly. True if the state folder hangs, and no other daemon can have the unit's storage.
 * The unit then catches up by itself later.
 */
bool scsi_lu_skips_folder(struct scsi_lu *lu);

/* Fails if its device is being deleted. */
int scsi_lu_check_alive(const struct scsi_lu *lu, struct error *error);

/*
 * Between these two, the caller has `file_lock` in place of the control lock, and may use the
 * unit's files and marks. `state` and `storage_conditions` do not change meanwhile. The first
 * waits.
 */
void scsi_lu_begin_blocking(struct scsi_lu *lu);
void scsi_lu_end_blocking(struct scsi_lu *lu);

/* Updates every channel's conditions from the unit's state and unit attentions. */
void scsi_lu_publish(struct scsi_lu *lu);
void scsi_lu_set_state(struct scsi_lu *lu, struct scsi_state *state); /* takes it, and publishes */

/*
 * Other daemons can see whether a VM is running on a unit. They learn that the first has started
 * from a change with `arrives` set, and that the last has stopped soon after this call.
 */
void scsi_set_running(struct scsi_nexus *nexus, bool running);
void scsi_lu_count_running(struct scsi_lu *lu, int step);
void scsi_set_arrival(struct scsi_nexus *nexus, enum scsi_arrival arrival); /* and publishes */
extern const char scsi_departures; /* the key to wait on for any unit's `departing` to end */

/* On the channel's reactor, for a caller that has the control lock. */
void scsi_chan_refresh(struct scsi_chan *chan);

/* ---- storage.c: the other users of the storage ---- */

/*
 * Control, waits. Sets `storage_conditions`, which shuts VMs out while another user's fence stands.
 */
void scsi_storage_join(struct scsi_lu *lu);
void scsi_storage_leave(struct scsi_lu *lu);

/* Control, waits. Joins, and its cluster too. That gets `state`, or else the state file's. */
int scsi_storage_open(struct scsi_lu *lu, const struct scsi_state *state, struct error *error);

/*
 * Control, waits. Saves a cluster's state in the file, for a crash as the disk leaves its storage.
 */
int scsi_storage_prepare_move(struct scsi_lu *lu, struct error *error);

/* Control, waits. Takes its marks and state along, once storage under it has been replaced. */
void scsi_storage_follow(struct scsi_lu *lu);

/* Blocks. As bdev_fence(). */
int scsi_storage_fence(struct scsi_lu *lu, struct error *error);

/* ---- offload.c: storage that keeps persistent reservations itself ---- */

bool scsi_has_local_fences(const struct bdev *bdev); /* RESERVE and write protection */
bool scsi_is_offloaded(const struct scsi_lu *lu, const struct scsi_state *state);

/* Control, and all but the first wait. A VM that is registered there must go as its own host. */
void scsi_offload_init(struct scsi_nexus *nexus);
void scsi_offload_arrive(struct scsi_nexus *nexus);
void scsi_offload_leave(struct scsi_nexus *nexus);

void scsi_offload_retry(struct scsi_lu *lu); /* Control; the arrivals that have failed */

/* ---- state_probe.c ---- */

bool scsi_state_folder_answers(void); /* Control, waits up to 2 s */

/* ---- port.c ---- */

void scsi_announce(const struct scsi_nexus *nexus, enum scsi_event event); /* Control */

/* Control, waits. Takes the unit off every port. */
void scsi_remove_everywhere(struct scsi_lu *lu);

/* ---- manage.c ---- */

/* Control, waits; hold a reference. Loads what other daemons have saved. */
enum scsi_arrival scsi_lu_arrive(struct scsi_lu *lu, const struct scsi_port *port);

/* Control, waits; hold a reference. The port has disconnected, or no longer has the unit. */
void scsi_lu_leave(struct scsi_lu *lu, const struct scsi_port *port);

/* ---- change.c ---- */

/* What a change means for the other initiators. An attention of GOOD is none. */
struct scsi_notices {
	enum scsi_verdict to_others;
	enum scsi_verdict to_registered;
	enum scsi_verdict to_unregistered; /* those that the change removes */
	bool abort_unregistered;
};

struct scsi_change {
	/* Edits `state` and `notices`. It runs without a lock, and perhaps twice. */
	enum scsi_verdict (*edit)(struct scsi_change *change);
	const char *initiator;	/* a port's name, with its padding */
	bool read_only;		/* refuse the edit unless it leaves all as it is */
	struct scsi_task *task; /* the command that asks for it, if one does */
	bool arrives;		/* first make the unit present to other daemons */
	unsigned checks;

	struct scsi_state *state;
	struct scsi_notices notices;
};

/* Control, waits; hold a reference. The change is on disk and in force when this returns GOOD. */
enum scsi_verdict scsi_lu_change(struct scsi_lu *lu, struct scsi_change *change);

/* Control, waits. Reads the state file, and changes nothing. */
void scsi_lu_reload(struct scsi_lu *lu);

/* Checks the change's conditions against `before`, and runs its edit on a copy. Needs no lock. */
enum scsi_verdict scsi_edit(const struct scsi_lu *lu, struct scsi_change *change,
			    const struct scsi_state *before);
bool scsi_is_fence(const struct scsi_change *change, const struct scsi_state *before);

/* ---- cluster*.c: see cluster.h. All Control, and all but the first wait. ---- */

bool scsi_cluster_attach(struct scsi_lu *lu); /* sets `cluster`, if the storage keeps state */
void scsi_cluster_free(struct scsi_cluster *cluster); /* which may be NULL */
void scsi_cluster_catch_up(struct scsi_lu *lu);	      /* joins, or retries whatever has failed */

/* Takes the VM's part of the state over, if it has come from another daemon. Sets its `arrival`. */
enum scsi_arrival scsi_cluster_arrive(struct scsi_lu *lu, const char *name);
bool scsi_cluster_has_other_vms(struct scsi_lu *lu);

/* ---- attention.c ---- */

/* Control. Takes effect with the next scsi_lu_publish(). */
void scsi_raise_attention(struct scsi_nexus *nexus, enum scsi_verdict attention);
void scsi_raise_attentions(struct scsi_nexus *nexus, unsigned bits); /* another nexus's */

/* GOOD if there is none. Each is reported on one reactor only. */
enum scsi_verdict scsi_take_attention(struct scsi_chan *chan);
void scsi_drop_attention(struct scsi_nexus *nexus, enum scsi_verdict attention);

/* ---- task_set.c ---- */

static inline void scsi_task_set_add(struct scsi_chan *chan, struct scsi_task_entry *entry,
				     struct bdev_io *io, struct block_range range)
{
	*entry = (struct scsi_task_entry){ .request = { .io = io, .range = range },
					   .abort_outcome = SCSI_COMPLETED };
	range_track(&chan->tracker, &entry->request);
}

static inline void scsi_task_set_remove(struct scsi_chan *chan, struct scsi_task_entry *entry)
{
	range_untrack(&chan->tracker, &entry->request);
}

/* The command starts again from its CDB when it is woken. Returns false, for a handler. */
bool scsi_park(struct scsi_task *task, enum scsi_wait wait);
void scsi_wake_first(struct tracked_requests *parked);
void scsi_wake_unlocked(struct range_tracker *tracker);

struct scsi_selection {
	uint64_t nexus_id; /* 0 for all */
	bool by_tag;
	uint64_t tag;
	bool by_host; /* only those with a request of that host */
	unsigned host;
	bool only_forbidden; /* those that a fence would now keep from starting */
	bool skip_workqueue; /* skip commands on the workqueue, as the caller blocks it */
};

/* Control. Parked commands end now, and the others when their requests do. */
void scsi_abort(struct scsi_lu *lu, const struct scsi_selection *which,
		enum scsi_outcome abort_outcome);
bool scsi_has_commands(struct scsi_lu *lu, const struct scsi_selection *which);

/* Control, waits; hold a reference. */
void scsi_await_aborted(struct scsi_lu *lu, const struct scsi_selection *which);

/*
 * Volume stores: thin volumes, snapshots and clones on one block device. doc/volume-format.md says
 * how they are stored.
 *
 * Changes to one store run one at a time, are atomic, and are durable when they return. A caller
 * needs no reference: if its store or volume goes while it waits for its turn, it gets ENODEV.
 */
#pragma once

#include "vscsi/bdev.h"

#define LVOL_NAME_BYTES		   64 /* of a store or a volume, with the terminator */
#define LVOL_DEFAULT_CLUSTER_BYTES (4 * MiB)
#define LVOL_MAX_CLUSTERS	   (1U << 28) /* of a store, or of a volume */

/* A device holds a store if either of these offsets holds the magic. */
#define LVOL_MAGIC		  "VSCSLVOL"
#define LVOL_SECOND_SUPERBLOCK_AT (64 * KiB) /* the first is at 0 */

struct lvol_store;
struct lvol;

/* What is done to space that is freed. No volume's content depends on it. These are stored. */
enum lvol_clear_method {
	LVOL_CLEAR_DEFAULT, /* for a store, UNMAP; for a volume, its store's */
	LVOL_CLEAR_NONE,
	LVOL_CLEAR_UNMAP,
	LVOL_CLEAR_WRITE_ZEROES,
};

/* Each hook is Control, and must not wait. */
struct lvol_watcher {
	void (*published)(struct lvol *volume);	  /* its block device has just been registered */
	void (*closed)(struct lvol_store *store); /* for any reason; it is freed after this */
};

void lvol_watch(const struct lvol_watcher *chosen);

/* ---- Finding, opening and closing a store ---- */

struct lvol_label {
	uuid_t uuid;
	char name[LVOL_NAME_BYTES];
	uint32_t clusters;     /* opening takes time and memory by this */
	bool first_is_damaged; /* so something else may have been written over the store since */
};

/*
 * Control, waits. Reads only the superblocks, and needs no hold. Fails with ENOENT if there is no
 * store, EPROTONOSUPPORT for a later version, and EIO if both are damaged or cannot be read.
 */
int lvol_probe(struct bdev *base, struct lvol_label *label, struct error *error);

struct lvol_store_config {
	const char *name;
	uint32_t cluster_bytes; /* 0 for the default, or a power of two from 4 KiB to 1 GiB */
	enum lvol_clear_method clear_method;
	uint32_t max_volumes; /* with snapshots; 0 to go by the base's size */
};

/* Control, waits. Overwrites whatever `base` holds. The store is claimed. */
struct lvol_store *lvol_store_create(struct bdev *base, const struct lvol_store_config *config,
				     struct error *error);

/*
 * Control, waits. Holds `base` as a live reader, writes nothing, publishes nothing, and does not
 * compare the store's name or UUID with any other's. With `salvage`, it opens read-only, and
 * withholds no volume for lost records; the data that those described then reads as unwritten.
 */
struct lvol_store *lvol_store_open(struct bdev *base, bool salvage, struct error *error);

/*
 * Control, waits. Becomes the base's writer, and repairs what a crash or damage has left. Until
 * then writes and changes are refused. EBUSY if the base has another user; EACCES if other hosts
 * can reach it and another daemon owns the store; ESTALE if the store has changed since it was
 * opened, so that it must be opened again. A read-only store only keeps writers away; it is EPERM
 * in place of EACCES, unless it was opened for salvage.
 */
int lvol_store_claim(struct lvol_store *store, struct error *error);

/* Control, waits. Makes this daemon the owner of a store that is not open here. */
int lvol_store_take_over(struct bdev *base, struct error *error);

/* Control, waits. Both delete the volumes' block devices. Destroying erases the superblocks. */
void lvol_store_close(struct lvol_store *store);
int lvol_store_destroy(struct lvol_store *store, struct error *error);

/*
 * Control. Registers a block device, named by its UUID, for each volume that has none and is not
 * withheld. One that is refused has the reason in its `fault`, and is tried again by the next call.
 */
void lvol_store_publish(struct lvol_store *store);

/*
 * Control, waits. Offers `external` as the base of the clones that name its UUID, and publishes
 * them. The store never looks for a base by itself, since a forged store could name any device.
 * Fails if it is not what they were cloned from. If it is deleted, they are withheld again.
 */
int lvol_store_attach_external(struct lvol_store *store, struct bdev *external,
			       struct error *error);

/* ---- Listing. All are Control, and take constant time unless they search. ---- */

struct lvol_store_info {
	const unsigned char *uuid;
	const char *name;
	struct bdev *base;
	uint32_t block_size, cluster_bytes;
	uint32_t subcluster_bytes;     /* the unit of copy-on-write */
	uint64_t total_clusters;       /* for data */
	uint64_t free_clusters;	       /* neither in use nor reserved for a thick volume */
	uint64_t growth_clusters;      /* that lvol_store_grow() would add */
	uint32_t volumes, max_volumes; /* with snapshots, and deleted ones that remain */
	uint32_t damaged_blocks;       /* of metadata, of which the other copy is good */
	bool read_only;
	bool reclaiming; /* the space of deleted volumes is still being freed */
};

struct lvol_info {
	const unsigned char *uuid;
	const char *name;
	struct lvol_store *store;
	struct bdev *bdev; /* NULL until it is published, and while it is withheld */
	const char *fault; /* why it is withheld, or NULL */
	uint64_t bytes;
	uint64_t created; /* seconds since 1970 */
	bool thin, snapshot, read_only;
	struct lvol *parent; /* the nearest snapshot under it, or NULL */
	/* The device under its whole chain. The UUID is NULL if there is none. */
	const unsigned char *external_uuid;
	struct bdev *external; /* NULL until it is attached */
	/* Its own, without those of its snapshots. A thick volume's reserved clusters count too. */
	uint64_t allocated_clusters;
	uint64_t written_bytes; /* in those */
};

struct lvol_store *lvol_store_next(struct lvol_store *previous); /* NULL starts and ends */
void lvol_store_describe(struct lvol_store *store, struct lvol_store_info *info);
void **lvol_store_tag(struct lvol_store *store); /* for whoever opened it */

struct lvol *lvol_next(struct lvol_store *store, struct lvol *previous); /* oldest first */
struct lvol *lvol_find(struct lvol_store *store, const char *name);	 /* or NULL */
struct lvol *lvol_of_bdev(struct bdev *bdev);				 /* or NULL */
void lvol_describe(struct lvol *volume, struct lvol_info *info);

/* ---- Changing a claimed store. All are Control, and wait. New volumes are published. ---- */

int lvol_store_rename(struct lvol_store *store, const char *name, struct error *error);
int lvol_store_grow(struct lvol_store *store,
		    struct error *error); /* also runs as its base grows */

/* Until the space of deleted volumes is free, or monotonic_ns() reaches the deadline. */
void lvol_store_await_reclaim(struct lvol_store *store, uint64_t deadline_ns);

struct lvol_config {
	const char *name;
	uint64_t bytes; /* a multiple of the block size */
	bool thin;	/* or else its space is reserved */
	enum lvol_clear_method clear_method;
};

struct lvol *lvol_create(struct lvol_store *store, const struct lvol_config *config,
			 struct error *error);

/* Of `count` volumes of one store, at one instant. A thick volume becomes thin, as in SPDK. */
int lvol_snapshot(struct lvol *const *volumes, const char *const *names, unsigned count,
		  struct lvol **snapshots, struct error *error);

/* `source` is a snapshot, or a volume that has been made read-only and so becomes one. */
struct lvol *lvol_clone(struct lvol *source, const char *name, struct error *error);

/* Holds `external` as a stable reader. Its blocks are no larger than the store's. */
struct lvol *lvol_clone_external(struct lvol_store *store, struct bdev *external, const char *name,
				 struct error *error);

int lvol_rename(struct lvol *volume, const char *name, struct error *error);
int lvol_resize(struct lvol *volume, uint64_t bytes, struct error *error); /* never smaller */
int lvol_set_read_only(struct lvol *volume, struct error *error);	   /* for good */

/*
 * Evicts its users. A snapshot's children keep their content. The space is freed in the
 * background; that of a snapshot with several children, once only one is left.
 */
int lvol_delete(struct lvol *volume, struct error *error);

/*
 * Gives a volume the content of any snapshot in its store. It keeps its UUID, and grows if the
 * snapshot is larger. No snapshot is lost. EBUSY if it has any user.
 */
int lvol_revert(struct lvol *volume, struct lvol *snapshot, struct error *error);

/*
 * What a thin volume or a snapshot has not written itself reads from this parent from now on. The
 * parent is no larger. That changes content, so it is EBUSY if it or a descendant has a reader.
 * It is also EBUSY while it reads through a deleted snapshot, whose data it would lose.
 */
int lvol_set_parent(struct lvol *volume, struct lvol *snapshot, struct error *error);
int lvol_set_external_parent(struct lvol *volume, struct bdev *external, struct error *error);

/* ---- Copying inherited data into a volume, under I/O ---- */

enum lvol_inflation_kind {
	LVOL_INFLATE,  /* from all ancestors; it ends up thick, with no parent */
	LVOL_DECOUPLE, /* from its parent alone; it stays thin, as a child of its grandparent */
};

struct lvol_progress {
	uint64_t done_bytes, total_bytes; /* of the volume's size */
	uint64_t copied_bytes;
};

/*
 * Control, waits. A step copies a few MiB, and returns 1 while there is more to do, 0 once the
 * volume has its new parent, or -errno. What has been copied stays, so a new inflation after a
 * failure or a restart goes on from there. If the volume or its store goes, the next step fails.
 */
struct lvol_inflation *lvol_inflation_begin(struct lvol *volume, enum lvol_inflation_kind kind,
					    struct error *error);
int lvol_inflation_step(struct lvol_inflation *inflation, struct lvol_progress *progress,
			struct error *error);
void lvol_inflation_end(struct lvol_inflation *inflation); /* at any point */

/* ---- Allocation. For the whole chain, and for changed blocks, use BDEV_QUERY_EXTENT. ---- */

/*
 * Control. Describes the run that starts at `lba`, in bounded time. `unchanged` means that the
 * volume leaves it to its parent. Otherwise it has written the run, or zeroed it (`zeroes`).
 */
struct bdev_extent lvol_own_extent(struct lvol *volume, uint64_t lba);

/* ---- Checking ---- */

struct lvol_check {
	/* Control, and must not wait. Optional. Is called for the first 100 findings. */
	void (*found)(struct lvol_check *check, bool is_error, const char *text);
	/* Results. An error has cost data or a volume. Claiming the store repairs the others. */
	uint64_t errors, warnings;
	struct lvol_label label;
	uint32_t volumes;
	uint64_t total_clusters, used_clusters;
};

/* Control, waits. Reads all metadata, of an open store too, and writes nothing. */
int lvol_check(struct bdev *base, struct lvol_check *check, struct error *error);

/* Control, waits. Rewrites damaged metadata of a claimed store from memory, even both copies. */
int lvol_store_repair(struct lvol_store *store, struct error *error);

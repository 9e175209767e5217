/*
 * What the files of the volume store share. From the bottom up:
 *
 *   format.c, map.c, pool.c        the stored layout, and the map and free space in memory
 *   change.c, commit.c, space.c    the home reactor (home.h)
 *   update.c                       first writes and copies, on any reactor (update.h)
 *   io.c, extent.c, device.c       a volume's block device (device.h)
 *   tables.c, superblock.c         metadata as control threads read and write it
 *   layer.c, transaction.c         the catalog in memory, and changes to it
 *   load.c, check.c, store.c       opening, checking and closing a store
 *   volume.c, external.c, reclaim.c, inflate.c    changing volumes
 */
#pragma once

#include "home.h"
#include "vscsi/buffer_pool.h"

#define COPY_BUFFER_BYTES (64 * KiB)

/* Buffers for copy-on-write, and on each reactor the updates that wait for one. */
struct copy_buffers {
	struct buffer_pool *pool;
	struct buffer_queue {
		alignas(CACHE_LINE) STAILQ_HEAD(, update) waiting;
	} queues[];
};

/* A device that some layers are clones of. */
struct external {
	struct external_id id;
	struct bdev *_Atomic bdev;    /* NULL unless it is attached */
	struct copy_buffers *buffers; /* its own, so that it holds up nobody else if it hangs */

	/* Control. */
	struct lvol_store *store;
	struct bdev *held; /* until it has been released */
	struct bdev_holder holder;
	struct refcount readers; /* inflations */
	bool has_clones, evicting;
	LIST_ENTRY(external) link;
};

struct layer {
	struct lvol_store *store;
	uint32_t number; /* from 1 */
	atomic_bool is_volume;
	atomic_bool merging;   /* some of its parent's records are moving into it just now */
	atomic_bool unsettled; /* the device may not hold its records as memory does */
	struct layer *_Atomic parent;
	struct external *_Atomic external; /* under its whole chain */
	struct cache cache;
	_Atomic uint8_t clear_method;

	/* The home writes these. */
	alignas(CACHE_LINE) counter_t records;
	counter_t clusters, subclusters, reserved_clusters;

	/* Control. */
	struct catalog_entry entry;
	struct lvol *volume; /* NULL once it is deleted */
	bool lost;	     /* its entry, and `entry` stands in for it */
	bool incomplete;     /* some of its records are lost, and it has tombstones for them */
	bool over_lost;	     /* either goes for it or an ancestor, so it is withheld */
	bool inflating;
	unsigned pins; /* by inflations of it or its descendants, whose chains must not change */
	LIST_HEAD(, layer) children;
	LIST_ENTRY(layer) sibling_link;
	TAILQ_ENTRY(layer) link;

	/* What the open transaction makes of it. */
	struct staged_layer {
		bool listed;
		bool pauses;		/* its device, and those of its descendants */
		bool has_new_ancestors; /* so their caches are out of date */
		struct catalog_entry entry;
		struct lvol *volume;
		struct cache cache; /* if its size changes */
		STAILQ_ENTRY(layer) link;
	} staged;
};

/* A volume or snapshot as its users know it. It moves to a new layer at a snapshot or revert. */
struct lvol {
	struct lvol_store *store;
	struct layer *layer; /* NULL once it is deleted */
	struct device *device;
	bool deleting;
	char *refusal; /* why its device could not be registered */
	TAILQ_ENTRY(lvol) link;
};

/* One reactor's part of a store. */
struct shard {
	alignas(CACHE_LINE) struct bdev_chan *base;
	uint32_t *in_flight; /* one of `counts`: requests to clusters that they have not locked */
	uint32_t counts[2];
	LIST_HEAD(, piece) updating; /* of volumes' requests */
};

TAILQ_HEAD(lvol_list, lvol);

struct lvol_store {
	/* The device may not hold what memory does, so no space is reused and no change is made. */
	atomic_bool unsettled;
	atomic_bool writes_stopped; /* that goes for the superblocks too, and so for every layer */
	struct shard *shards;
	struct copy_buffers *buffers;
	struct map map;
	struct superblock super;

	alignas(CACHE_LINE) struct home home;
	_Atomic uint64_t sequence; /* the next to be written */
	_Atomic uint8_t *stale;	   /* for each table block, a bit for each copy to be rewritten */

	atomic_bool settling_posted;

	/* Control. */
	struct bdev *base;
	struct bdev_holder holder;
	struct bdev_user *user;
	bool listed, claimed, read_only, salvaging, closing;
	bool committing, publish_later;
	bool reclaiming, reclaim_wanted, growth_posted;
	unsigned stale_superblocks; /* a bit for each */
	bool first_superblock_is_damaged;
	uint32_t damaged_blocks;
	uint64_t next_repair_ns;
	uint64_t retry_ns; /* after a repair that has left damage; otherwise 0 */
	struct refcount references;
	struct object_lock lock;	/* for a whole change */
	struct object_lock tables_lock; /* never held during a pause, as writes may wait for it */
	struct layer *layers;		/* by number */
	uint32_t layer_count;
	uint64_t cached_clusters; /* the sum of the lengths of the layers' caches */
	TAILQ_HEAD(, layer) used_layers;
	STAILQ_HEAD(, layer) staged;
	struct lvol_list volumes, deleted_volumes;
	LIST_HEAD(, external) externals;
	LIST_HEAD(, lvol_inflation) inflations;
	struct workqueue settler, reclaimer, grower;
	struct message settling, reclaim, growth;
	void *tag;
	TAILQ_ENTRY(lvol_store) link;
};

#define BOTH_COPIES (BIT(COPIES) - 1)

static inline struct shard *store_shard(const struct lvol_store *store)
{
	return &store->shards[reactor_self()];
}

/* Whether writes to the layer must wait for store_settle(). Usually it does not read the layer. */
static inline bool awaits_settling(const struct lvol_store *store, const struct layer *layer)
{
	return store->unsettled && (store->writes_stopped || layer->unsettled);
}

static inline uint32_t block_of_slot(const struct lvol_store *store, uint32_t slot)
{
	return store->super.catalog_blocks + (slot - 1) / RECORDS_PER_BLOCK;
}

/* For a record that the device may have, or lack, unlike memory. */
static inline void mark_record_stale(struct lvol_store *store, uint32_t slot)
{
	uint32_t block = block_of_slot(store, slot);

	store->stale[block] = BOTH_COPIES;
	store->stale[format_partner_block(&store->super, block)] = BOTH_COPIES;
}

static inline uint64_t cluster_offset(const struct lvol_store *store, uint32_t cluster)
{
	return (uint64_t)cluster * store->super.cluster_bytes;
}

/* Whether a power cut might garble whole sectors that are being written, and so both copies. */
static inline bool writes_copies_in_turn(const struct bdev *base)
{
	return base->rotational || base->pi_type || base->physical_block_size > base->block_size;
}

/* ---- findings.c ---- */

#define MOST_FINDINGS 100

struct findings {
	uint64_t errors, warnings;
	bool needs_salvage; /* nothing tells which volumes lack data */
	struct finding {
		bool is_error;
		char *text;
	} list[MOST_FINDINGS];
};

void findings_add(struct findings *findings, bool is_error, const char *format, ...)
	PRINTF_LIKE(3, 4);
void findings_add_superblocks(struct findings *findings, unsigned stale);
void findings_add_withheld(struct findings *findings, const struct lvol_store *store);
void findings_free(struct findings *findings);

/* ---- tables.c, superblock.c and transfer.c. Control, and most wait. ---- */

/* The better copy of each sector of a block, or NULL where neither is valid. */
struct table_block {
	uint32_t number;
	unsigned stale; /* a bit for each copy that differs from that */
	const struct sector *sectors[SECTORS_PER_BLOCK];
};

struct table_reader {
	struct findings *findings;
	void (*visit)(struct table_reader *reader, const struct table_block *block);
};

/* `visit` runs without the control lock. */
int tables_read(struct lvol_store *store, uint32_t first, uint32_t end, struct table_reader *reader,
		struct error *error);

/* `*stale` gets a bit for each copy that is not the one returned. */
int superblock_read(struct lvol_store *store, struct superblock *super, unsigned *stale,
		    struct error *error);

/* These need `tables_lock`, once the store is listed. */
int superblock_write(struct lvol_store *store, struct superblock super, struct error *error);
int superblocks_erase(struct lvol_store *store, struct error *error);
int tables_format(struct lvol_store *store, const struct superblock *super, uint32_t first,
		  struct error *error);
int catalog_rewrite_stale(struct lvol_store *store, struct error *error);
int store_settle(struct lvol_store *store, struct error *error); /* makes the device agree */

int store_flush(struct lvol_store *store, struct error *error);
void store_count_damage(struct lvol_store *store);
int store_check_undamaged(const struct lvol_store *store, struct error *error); /* by that count */
void store_settle_soon(struct lvol_store *store); /* from any thread */
void store_repair_soon(struct lvol_store *store); /* the same, if a write has left damage */

/* ---- layer.c. Control. ---- */

struct layer *layer_at(struct lvol_store *store, uint32_t number);
void layer_set_parent(struct layer *layer, struct layer *parent);
void layer_spread_to_descendants(struct layer *layer); /* `external` and `over_lost` */
struct layer *layer_next_in_tree(const struct layer *root, const struct layer *layer);
struct layer *layer_visible_parent(const struct layer *layer);
bool layer_descends_from(const struct layer *layer, const struct layer *ancestor); /* or is it */
int layer_open_cache(struct lvol_store *store, struct cache *cache, uint64_t bytes,
		     struct error *error);
void layer_close_cache(struct lvol_store *store, struct cache *cache);
uint32_t entry_reserved_clusters(const struct lvol_store *store, const struct catalog_entry *entry);

#define LAYER_FOREACH_IN_TREE(each, root)                                                          \
	for (struct layer * (each) = (root); each; (each) = layer_next_in_tree(root, each))

/* ---- transaction.c. Control, with the store entered. ---- */

/* From the first of these until the commit or abort, nothing may wait. */
struct staged_layer *transaction_edit(struct layer *layer);
struct layer *transaction_add(struct lvol_store *store, struct error *error); /* a free one */
void transaction_abort(struct lvol_store *store);
int transaction_commit(struct lvol_store *store,
		       struct error *error); /* waits; aborts if it fails */

/* ---- load.c ---- */

int store_allocate_tables(struct lvol_store *store, struct error *error); /* for its superblock */
int store_load(struct lvol_store *store, struct findings *findings,
	       struct error *error); /* waits */

/* ---- store.c. Control, and most wait. ---- */

/* A store with no content, that holds `base` as a live reader. */
struct lvol_store *store_begin(struct bdev *base, struct error *error);
void store_discard(struct lvol_store *store); /* one that was never listed */

int store_enter(struct lvol_store *store, struct error *error); /* takes its turn */
int store_enter_to_change(struct lvol_store *store, struct error *error);
void store_leave(struct lvol_store *store);
void store_put(struct lvol_store *store); /* a reference */
void store_describe_label(const struct lvol_store *store, struct lvol_label *label);
void store_note_published(struct lvol *volume);

/* ---- grow.c. Control. ---- */

struct superblock store_grown(const struct lvol_store *store); /* to fill its base */
void store_follow_size(struct bdev_holder *holder);

/* ---- volume.c. Control. ---- */

struct lvol *volume_alloc(struct lvol_store *store);
void volume_free(struct lvol *volume);
const char *volume_withholding(const struct lvol *volume);  /* why it can have no device, or NULL */
int volume_enter(struct lvol *volume, struct error *error); /* waits; enters its store to change */
int volume_check_available(const struct lvol *volume, struct error *error);

/* Waits, with the store entered. Commits whatever is staged, too. */
int layer_reparent(struct layer *layer, const struct layer *parent, struct external_id external,
		   struct error *error);

/* ---- external.c. Control. ---- */

struct external *external_get(struct lvol_store *store, const struct external_id *id);

/* A device to be cloned. It is read before the store is entered, as it may hang. */
struct external_offer {
	struct bdev *bdev;
	struct external_id id;
	struct bdev_holder holder;
	char store_name[LVOL_NAME_BYTES];
};

int external_offer_begin(struct external_offer *offer, struct lvol_store *store, struct bdev *bdev,
			 struct error *error);
int external_offer_identify(struct external_offer *offer, const struct lvol_store *store,
			    struct error *error); /* waits */
int external_offer_accept(struct external_offer *offer, struct lvol_store *store,
			  struct error *error);	       /* with the store entered */
void external_offer_end(struct external_offer *offer); /* also if beginning failed */

void externals_collect(struct lvol_store *store); /* frees those that no layer names */

/* ---- reclaim.c ---- */

void reclaim_start(struct lvol_store *store); /* Control */

/* ---- inflate.c ---- */

void inflations_abandon(struct lvol_store *store); /* Control, as it closes */

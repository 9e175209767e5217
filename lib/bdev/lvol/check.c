/* Reporting on a store without changing it, and repairing one that is in use. */
#include "store.h"

static void summarise(const struct lvol_store *store, struct lvol_check *check)
{
	const struct lvol *volume;

	store_describe_label(store, &check->label);
	check->volumes = 0;
	TAILQ_FOREACH(volume, &store->volumes, link)
		check->volumes++;
	check->total_clusters = format_data_clusters(&store->super);
	check->used_clusters =
		check->total_clusters - counter_read(&store->home.clusters.available);
}

/* Its records were checked against each other as it was opened, and they keep changing. */
static int check_live_tables(struct lvol_store *store, struct findings *findings,
			     struct error *error)
{
	struct table_reader reader = { .findings = findings };
	struct superblock super;
	unsigned stale;
	int rc;

	object_lock(&store->tables_lock);
	rc = superblock_read(store, &super, &stale, error);
	object_unlock(&store->tables_lock);
	if (rc)
		return rc;
	findings_add_superblocks(findings, stale);
	findings_add_withheld(findings, store);
	return tables_read(store, 0, format_table_blocks(&store->super), &reader, error);
}

static int check_live(struct lvol_store *store, struct lvol_check *check, struct findings *findings,
		      struct error *error)
{
	int rc = store_enter(store, error);

	if (rc)
		return rc;
	rc = check_live_tables(store, findings, error);
	summarise(store, check);
	store_leave(store);
	return rc;
}

static int check_closed(struct bdev *base, struct lvol_check *check, struct findings *findings,
			struct error *error)
{
	struct lvol_store *store = store_begin(base, error);
	int rc;

	if (!store)
		return -ENODEV;
	store->read_only = true;
	rc = store_load(store, findings, error);
	if (rc == 0)
		summarise(store, check);
	store_discard(store);
	return rc;
}

int lvol_check(struct bdev *base, struct lvol_check *check, struct error *error)
{
	struct lvol_store *store = lvol_store_next(NULL);
	struct findings findings = { 0 };
	int rc;

	while (store && (store->base != base || !store->claimed || store->read_only))
		store = lvol_store_next(store);
	rc = store ? check_live(store, check, &findings, error)
		   : check_closed(base, check, &findings, error);
	check->errors = findings.errors;
	check->warnings = findings.warnings;
	for (unsigned i = 0; i < MOST_FINDINGS && findings.list[i].text && check->found; i++)
		WITHOUT_WAITING(
			check->found(check, findings.list[i].is_error, findings.list[i].text));
	findings_free(&findings);
	return rc;
}

/* ---- Repairing ---- */

struct repair {
	struct table_reader reader;
	struct lvol_store *store;
};

static void mark_damage(struct table_reader *reader, const struct table_block *block)
{
	container_of(reader, struct repair, reader)->store->stale[block->number] |= block->stale;
}

static int repair_tables(struct lvol_store *store, struct error *error)
{
	struct findings findings = { 0 };
	struct repair repair = { { &findings, mark_damage }, store };
	struct superblock super;
	unsigned stale;
	int rc = tables_read(store, 0, format_table_blocks(&store->super), &repair.reader, error);

	findings_free(&findings);
	object_lock(&store->tables_lock);
	if (rc == 0 && superblock_read(store, &super, &stale, NULL) == 0)
		store->stale_superblocks |= stale;
	rc = rc ?: store_settle(store, error) ?: store_check_undamaged(store, error);
	object_unlock(&store->tables_lock);
	store_repair_soon(store);
	return rc;
}

int lvol_store_repair(struct lvol_store *store, struct error *error)
{
	int rc = store_enter_to_change(store, error);

	if (rc)
		return rc;
	rc = repair_tables(store, error);
	store_leave(store);
	return rc;
}

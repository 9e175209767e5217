/* Attached NVMe drives, whose block devices are kept in step with their namespaces. */
#include <stdlib.h>
#include <string.h>

#include "disk.h"
#include "namespace.h"

struct drive {
	struct bdev_nvme_drive shown;
	char *name, *address;
	bool listed; /* not while it is being attached or detached */
	struct refcount refs;
	struct object_lock disks_lock; /* for adding and deleting its disks */
	bool update_posted;
	struct message update;
	/*
	 * Updates cannot run in the controller's monitor: they wait for I/O that may need a reset.
	 */
	struct workqueue workqueue;
	TAILQ_ENTRY(drive) link;
};

static TAILQ_HEAD(, drive) drives = TAILQ_HEAD_INITIALIZER(drives);

/* Frees the drives that have left by themselves, as a workqueue cannot free itself. */
static struct workqueue cleaner;

static struct drive *drive_of(struct bdev_nvme_drive *shown)
{
	return container_of(shown, struct drive, shown);
}

static struct nvme_namespace *next_of(struct drive *drive, struct nvme_namespace *previous)
{
	return nvme_next_namespace(drive->shown.controller, previous);
}

/* ---- Disks ---- */

static struct nvme_namespace *find_unwanted(struct drive *drive, bool all)
{
	for (struct nvme_namespace *ns = NULL; (ns = next_of(drive, ns));)
		if (ns->user && (all || ns->gone))
			return ns;
	return NULL;
}

static bool has_disk(struct drive *drive, const struct bdev *disk)
{
	for (struct nvme_namespace *ns = NULL; (ns = next_of(drive, ns));)
		if (ns->user == disk)
			return true;
	return false;
}

/* Waits. Deletes all disks, or those whose namespaces are gone. False if a flush failed. */
static bool delete_disks(struct drive *drive, bool all)
{
	struct nvme_namespace *ns;
	bool flushed = true;

	while ((ns = find_unwanted(drive, all))) {
		struct bdev *disk = ns->user;

		flushed &= bdev_delete(disk);
		/* That returns at once if another thread has begun to delete it. */
		control_wait(disk, !has_disk(drive, disk));
	}
	return flushed;
}

static unsigned count_disks(struct drive *drive)
{
	unsigned count = 0;

	for (struct nvme_namespace *ns = NULL; (ns = next_of(drive, ns));)
		count += ns->user != NULL;
	return count;
}

/*
 * Waits. Goes on after a failure, and reports the last. A namespace that is withheld, as it is not
 * the disk that it was, fails only a drive that has no other.
 */
static int add_and_grow_disks(struct drive *drive, struct error *error)
{
	unsigned room = (drive->shown.config.max_disks ?: UINT32_MAX) - count_disks(drive);
	bool withheld = false;
	int rc = 0;

	for (struct nvme_namespace *ns = NULL; (ns = next_of(drive, ns));) {
		if (ns->gone || ns->refusal.text[0])
			continue;
		if (ns->user) {
			rc = bdev_resize(ns->user, ns->nblocks, error) ?: rc;
		} else if (room) {
			int added = bdev_nvme_add_disk(&drive->shown, ns, error);

			withheld |= added == -EMEDIUMTYPE;
			rc = added && added != -EMEDIUMTYPE ? added : rc;
			room -= ns->user != NULL;
		}
	}
	return rc ?: withheld && !count_disks(drive) ? -EMEDIUMTYPE : 0;
}

static void log_new_refusals(struct drive *drive)
{
	for (struct nvme_namespace *ns = NULL; (ns = next_of(drive, ns));) {
		if (ns->refusal.text[0] && !ns->refusal_logged)
			log_warning("%s: namespace %u cannot be used. %s", drive->name, ns->id,
				    ns->refusal.text);
		ns->refusal_logged = true;
	}
}

/* ---- Leaving ---- */

/* Waits. False if a flush failed. */
static bool close_drive(struct drive *drive)
{
	bool was_listed = drive->listed, flushed = true;

	drive->listed = false;
	refcount_drain(&drive->refs);
	if (drive->shown.controller) {
		flushed = delete_disks(drive, true);
		nvme_close(drive->shown.controller);
	}
	if (was_listed)
		log_notice("%s: detached", drive->name);
	return flushed;
}

/* Waits. Not from the drive's own workqueue. */
static void free_drive(struct drive *drive)
{
	workqueue_drain(&drive->workqueue);
	TAILQ_REMOVE(&drives, drive, link);
	control_wake(&drives);
	free(drive->name);
	free(drive->address);
	free(drive);
}

static void free_departed(struct message *message)
{
	control_lock();
	free_drive(container_of(message, struct drive, update));
	control_unlock();
}

/* ---- Changes in the controller ---- */

static void update_disks(struct message *message)
{
	struct drive *drive = container_of(message, struct drive, update);
	const struct nvme_controller_info *info;
	struct error error;
	bool leaves;

	control_lock();
	object_lock(&drive->disks_lock);
	drive->update_posted = false;
	for (struct nvme_namespace *ns = NULL; (ns = next_of(drive, ns));)
		if (ns->user)
			bdev_nvme_record_reset(ns->user);
	info = nvme_info(drive->shown.controller);
	leaves = info->state == NVME_REMOVED || info->wanted_back;
	if (drive->listed && !leaves && info->state != NVME_RESETTING) {
		log_new_refusals(drive);
		delete_disks(drive, false);
		if (add_and_grow_disks(drive, &error))
			log_warning("%s: a namespace is not served as it is. %s", drive->name,
				    error.text);
	}
	object_unlock(&drive->disks_lock);
	refcount_put(&drive->refs);
	/* If another update is queued behind this one, closing would wait for it for ever. */
	if (drive->listed && leaves && !drive->update_posted) {
		if (drive->shown.config.departed)
			drive->shown.config.departed(drive->name);
		close_drive(drive);
		workqueue_post(&cleaner, &drive->update, free_departed);
	}
	control_unlock();
}

static void on_change(void *arg)
{
	struct drive *drive = arg;

	if (!drive->shown.controller)
		return;
	for (struct nvme_namespace *ns = NULL; (ns = next_of(drive, ns));)
		if (ns->user)
			bdev_nvme_show_state(ns->user);
	if (!drive->listed || drive->update_posted)
		return;
	drive->update_posted = true;
	refcount_get(&drive->refs);
	workqueue_post(&drive->workqueue, &drive->update, update_disks);
}

/* ---- Attaching and detaching ---- */

static int check_new(const struct bdev_nvme_config *config, struct error *error)
{
	int rc = bdev_nvme_check_name(config->name, error);
	struct drive *other;

	if (rc)
		return rc;
	TAILQ_FOREACH(other, &drives, link) {
		if (!strcmp(other->address, config->address))
			return fail(
				error, EEXIST,
				"The drive at %s is attached already, as '%s'. Detach it first.",
				other->address, other->name);
		if (!strcmp(other->name, config->name))
			return fail(error, EEXIST,
				    "A drive named '%s' is attached already. Choose another name.",
				    other->name);
	}
	return 0;
}

static int open_controller(struct drive *drive, struct error *error)
{
	struct nvme_controller_config config = {
		.name = drive->name,
		.max_queues = drive->shown.config.max_queues,
		.changed = on_change,
		.arg = drive,
	};
	struct nvme_function *function;

	WITHOUT_CONTROL_LOCK(function = drive->shown.config.open(drive->address, error));
	if (function)
		drive->shown.controller = nvme_open(function, &config, error);
	return drive->shown.controller ? 0 : -ENODEV;
}

/* A drive with no namespaces may get some, but one with only unusable ones is a mistake. */
static int check_usable(struct drive *drive, struct error *error)
{
	const struct nvme_namespace *first = next_of(drive, NULL);

	if (!first || count_disks(drive))
		return 0;
	return fail(error, ENOTSUP, "Namespace %u of the drive at %s cannot be used. %s", first->id,
		    drive->address, first->refusal.text);
}

struct bdev_nvme_drive *bdev_nvme_attach(const struct bdev_nvme_config *config, struct error *error)
{
	struct drive *drive;

	if (check_new(config, error))
		return NULL;
	drive = xalloc(sizeof(*drive));
	drive->shown.config = *config;
	drive->shown.config.name = drive->name = xstrdup(config->name);
	drive->shown.config.address = drive->address = xstrdup(config->address);
	TAILQ_INSERT_TAIL(&drives, drive, link);

	if (open_controller(drive, error) || add_and_grow_disks(drive, error) ||
	    check_usable(drive, error)) {
		bdev_nvme_detach(&drive->shown);
		return NULL;
	}
	drive->listed = true;
	control_wake(&drives);
	log_new_refusals(drive);
	on_change(drive); /* of what happened meanwhile */
	log_notice("%s: attached the drive at %s, with %u of %u reactors on a queue of their own",
		   drive->name, drive->address, nvme_info(drive->shown.controller)->queue_count,
		   reactor_count());
	return &drive->shown;
}

bool bdev_nvme_detach(struct bdev_nvme_drive *shown)
{
	bool flushed = close_drive(drive_of(shown));

	free_drive(drive_of(shown));
	return flushed;
}

bool bdev_nvme_detach_all(void)
{
	bool flushed = true;

	for (;;) {
		/* Other threads may still be attaching or detaching some. */
		control_wait(&drives, TAILQ_EMPTY(&drives) || bdev_nvme_next(NULL));
		if (TAILQ_EMPTY(&drives))
			return flushed;
		flushed &= bdev_nvme_detach(bdev_nvme_next(NULL));
	}
}

/* ---- Finding and using ---- */

struct bdev_nvme_drive *bdev_nvme_next(struct bdev_nvme_drive *previous)
{
	struct drive *next = previous ? TAILQ_NEXT(drive_of(previous), link) : TAILQ_FIRST(&drives);

	while (next && !next->listed)
		next = TAILQ_NEXT(next, link);
	return next ? &next->shown : NULL;
}

struct bdev_nvme_drive *bdev_nvme_find(const char *name, struct error *error)
{
	for (struct bdev_nvme_drive *drive = NULL; (drive = bdev_nvme_next(drive));)
		if (!strcmp(drive->config.name, name))
			return drive;
	error_set(error, "There is no drive named '%s'. bdev_nvme_get_controllers lists them.",
		  name);
	return NULL;
}

void bdev_nvme_rescan(struct bdev_nvme_drive *drive)
{
	refcount_get(&drive_of(drive)->refs);
	object_lock(&drive_of(drive)->disks_lock);
	add_and_grow_disks(drive_of(drive), &(struct error){ 0 });
	object_unlock(&drive_of(drive)->disks_lock);
	refcount_put(&drive_of(drive)->refs);
}

int bdev_nvme_reset(struct bdev_nvme_drive *drive, struct error *error)
{
	int rc;

	refcount_get(&drive_of(drive)->refs);
	rc = nvme_reset(drive->controller, error);
	refcount_put(&drive_of(drive)->refs);
	return rc;
}

int bdev_nvme_read_health(struct bdev_nvme_drive *drive, struct nvme_smart_log *log,
			  struct error *error)
{
	int rc;

	refcount_get(&drive_of(drive)->refs);
	rc = nvme_read_health(drive->controller, log, error);
	refcount_put(&drive_of(drive)->refs);
	return rc;
}

/* Attached subsystems, whose block devices are kept in step with their paths' namespaces. */
#include <stdlib.h>
#include <string.h>

#include "multipath.h"

static TAILQ_HEAD(, subsystem) subsystems = TAILQ_HEAD_INITIALIZER(subsystems);

uint64_t subsystems_exit_ns;

/* ---- Disks ---- */

static struct multipath_disk *find_disk(struct subsystem *subsystem, uint32_t nsid)
{
	struct multipath_disk *disk;

	TAILQ_FOREACH(disk, &subsystem->disks, link)
		if (disk->nsid == nsid)
			break;
	return disk;
}

static bool has_room(const struct subsystem *subsystem)
{
	const struct multipath_disk *disk;
	unsigned count = 0;

	TAILQ_FOREACH(disk, &subsystem->disks, link)
		count++;
	return count < (subsystem->shown.config.max_disks ?: UINT32_MAX);
}

static void add_disk(struct path *path, struct nvme_namespace *ns)
{
	struct error error = { 0 };

	if (ns->refusal.text[0])
		error_set(&error, "Namespace %u cannot be used. %s", ns->id, ns->refusal.text);
	else if (!ns->nblocks || multipath_add_disk(path, ns, &error) == 0)
		return;
	/* A withheld disk has been logged already. */
	if (!ns->refusal_logged && error.errnum != EMEDIUMTYPE)
		log_warning("%s: %s", path->label, error.text);
	ns->refusal_logged = true;
	path->subsystem->refusal = error;
}

static void add_disks(struct path *path)
{
	for (struct nvme_namespace *ns = NULL;
	     (ns = nvme_next_namespace(path->shown.controller, ns));)
		if (!ns->gone && !ns->user && !find_disk(path->subsystem, ns->id) &&
		    has_room(path->subsystem))
			add_disk(path, ns);
}

void subsystem_update(struct subsystem *subsystem)
{
	struct bdev_nvme_path **paths = subsystem->shown.paths;
	struct multipath_disk *disk;

	TAILQ_FOREACH(disk, &subsystem->disks, link)
		multipath_follow_paths(disk);
	subsystem->refusal.text[0] = '\0';
	for (unsigned i = 0; paths[i]; i++)
		if (subsystem->listed && !subsystems_exit_ns && paths[i]->controller)
			add_disks(path_of(paths[i]));
	control_wake(subsystem);
}

static struct multipath_disk *find_unwanted(struct subsystem *subsystem)
{
	struct multipath_disk *disk;

	TAILQ_FOREACH(disk, &subsystem->disks, link)
		if (disk->unwanted)
			break;
	return disk;
}

static void delete_unwanted(struct message *message)
{
	struct subsystem *subsystem = container_of(message, struct subsystem, deletion);
	struct multipath_disk *disk;

	control_lock();
	subsystem->deletion_posted = false;
	while ((disk = find_unwanted(subsystem))) {
		uint32_t nsid = disk->nsid;

		subsystem->flush_failed |= !bdev_delete(&disk->bdev) && !subsystem->listed;
		/* That returns at once if another thread has begun to delete it. */
		control_wait(subsystem, !(disk = find_disk(subsystem, nsid)) || !disk->unwanted);
	}
	subsystem_update(subsystem); /* another namespace may have taken the ID */
	control_unlock();
}

void subsystem_delete_unwanted_disks(struct subsystem *subsystem)
{
	if (!subsystem->deletion_posted)
		workqueue_post(&subsystem->deleter, &subsystem->deletion, delete_unwanted);
	subsystem->deletion_posted = true;
}

struct bdev *bdev_nvme_next_disk(struct bdev_nvme_subsystem *subsystem, struct bdev *previous)
{
	struct multipath_disk *disk = previous ? TAILQ_NEXT(disk_of(previous), link)
					       : TAILQ_FIRST(&subsystem_of(subsystem)->disks);

	while (disk && disk->unwanted)
		disk = TAILQ_NEXT(disk, link);
	return disk ? &disk->bdev : NULL;
}

void bdev_nvme_rescan_subsystem(struct bdev_nvme_subsystem *subsystem)
{
	subsystem_update(subsystem_of(subsystem));
}

struct error bdev_nvme_explain_absence(struct bdev_nvme_subsystem *subsystem)
{
	struct error why = subsystem_of(subsystem)->refusal;

	for (unsigned i = 0; subsystem->paths[i] && !why.text[0]; i++)
		if (!subsystem->paths[i]->controller)
			error_set(&why, "%s is down. %s", path_of(subsystem->paths[i])->label,
				  subsystem->paths[i]->trouble.text);
	return why;
}

static bool has_untried_path(const struct bdev_nvme_subsystem *shown)
{
	for (unsigned i = 0; shown->paths[i]; i++)
		if (!shown->paths[i]->attempts && !path_of(shown->paths[i])->cancelled)
			return true;
	return false;
}

void bdev_nvme_await_disks(struct bdev_nvme_subsystem *subsystem)
{
	struct subsystem *self = subsystem_of(subsystem);

	control_wait(self,
		     !self->listed || !TAILQ_EMPTY(&self->disks) || !has_untried_path(subsystem));
}

/* ---- Attaching and detaching ---- */

struct bdev_nvme_subsystem *
bdev_nvme_create_subsystem(const struct bdev_nvme_subsystem_config *config, struct error *error)
{
	struct subsystem *subsystem;

	if (bdev_nvme_check_name(config->name, error))
		return NULL;
	TAILQ_FOREACH(subsystem, &subsystems, link) {
		if (!strcmp(subsystem->name, config->name)) {
			error_set(error, "'%s' is still being detached.", config->name);
			return NULL;
		}
	}
	subsystem = xalloc(sizeof(*subsystem));
	subsystem->shown.config = *config;
	subsystem->shown.config.name = subsystem->name = xstrdup(config->name);
	subsystem->shown.config.nqn = subsystem->nqn = xstrdup(config->nqn);
	subsystem->listed = true;
	TAILQ_INIT(&subsystem->disks);
	TAILQ_INIT(&subsystem->hosts);
	TAILQ_INSERT_TAIL(&subsystems, subsystem, link);
	return &subsystem->shown;
}

/* The disks go first: their last flushes need the paths. */
bool bdev_nvme_detach_subsystem(struct bdev_nvme_subsystem *subsystem)
{
	struct subsystem *self = subsystem_of(subsystem);
	struct multipath_disk *disk;
	bool flushed;

	self->listed = false;
	TAILQ_FOREACH(disk, &self->disks, link)
		disk->unwanted = true;
	subsystem_update(self);
	subsystem_delete_unwanted_disks(self);
	workqueue_drain(&self->deleter);
	while (subsystem->paths[0])
		bdev_nvme_remove_path(subsystem->paths[0]);
	refcount_drain(&subsystem->refs);

	flushed = !self->flush_failed;
	if (self->was_connected)
		log_notice("%s: detached", self->name);
	TAILQ_REMOVE(&subsystems, self, link);
	control_wake(&subsystems);
	free(self->name);
	free(self->nqn);
	free(self);
	return flushed;
}

bool bdev_nvme_detach_subsystems(void)
{
	struct bdev_nvme_subsystem *subsystem;
	bool flushed = true;

	while ((subsystem = bdev_nvme_next_subsystem(NULL)))
		flushed &= bdev_nvme_detach_subsystem(subsystem);
	control_wait(&subsystems, TAILQ_EMPTY(&subsystems));
	return flushed;
}

static void stop_connecting(struct subsystem *subsystem)
{
	struct host *host;

	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		if (subsystem->by_index[i])
			subsystem->by_index[i]->cancelled = true;
		control_wake(subsystem->by_index[i]);
	}
	subsystem_update(subsystem);
	TAILQ_FOREACH(host, &subsystem->hosts, link)
		stop_connecting(&host->subsystem);
}

void bdev_nvme_stop_connecting(void)
{
	struct subsystem *subsystem;

	subsystems_exit_ns = monotonic_ns();
	TAILQ_FOREACH(subsystem, &subsystems, link)
		stop_connecting(subsystem);
}

/* ---- Finding ---- */

struct bdev_nvme_subsystem *bdev_nvme_next_subsystem(struct bdev_nvme_subsystem *previous)
{
	struct subsystem *next =
		previous ? TAILQ_NEXT(subsystem_of(previous), link) : TAILQ_FIRST(&subsystems);

	while (next && !next->listed)
		next = TAILQ_NEXT(next, link);
	return next ? &next->shown : NULL;
}

struct bdev_nvme_subsystem *bdev_nvme_find_subsystem(const char *name)
{
	struct bdev_nvme_subsystem *subsystem = NULL;

	while ((subsystem = bdev_nvme_next_subsystem(subsystem)) &&
	       strcmp(subsystem->config.name, name) != 0)
		;
	return subsystem;
}

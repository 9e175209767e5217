/* The connections that a VM has under its own host identifier. */
#include <stdlib.h>

#include "multipath.h"

static struct host *find_host(const struct multipath_disk *disk, unsigned number)
{
	struct host *host;

	TAILQ_FOREACH(host, &disk->subsystem->hosts, link)
		if (host->origin == disk && host->disk.host_number == number)
			break;
	return host;
}

/* ---- Following the subsystem and the disk ---- */

static void copy_path(struct host *host, const struct path *path)
{
	struct bdev_nvme_path_config config = path->shown.config;

	uuid_copy(config.tcp.host_id, host->config.id);
	config.tcp.host_port = NULL; /* the daemon's own connections have those */
	path_start(&host->subsystem, path->index, &config);
}

void hosts_add_path(const struct path *path)
{
	struct host *host;

	TAILQ_FOREACH(host, &path->subsystem->hosts, link)
		if (!host->closing)
			copy_path(host, path);
}

void hosts_remove_path(const struct path *path)
{
	struct subsystem *subsystem = path->subsystem;
	struct host *host;

	object_lock(&subsystem->hosts_lock);
	TAILQ_FOREACH(host, &subsystem->hosts, link)
		if (host->subsystem.by_index[path->index])
			bdev_nvme_remove_path(&host->subsystem.by_index[path->index]->shown);
	object_unlock(&subsystem->hosts_lock);
}

void hosts_follow_disk(struct multipath_disk *disk)
{
	struct host *host;

	TAILQ_FOREACH(host, &disk->subsystem->hosts, link) {
		if (host->origin != disk)
			continue;
		host->disk.bdev.nblocks = disk->bdev.nblocks;
		host->disk.policy = disk->policy;
		host->disk.preferred = disk->preferred;
		host->disk.unwanted = disk->unwanted;
		multipath_follow_paths(&host->disk);
	}
}

/* Each controller is told of a release, and the VM must hear of it once. */
void host_pass_on_notices(struct host *host)
{
	path_mask usable = host->disk.routing.usable;
	bool has_news = usable & ~host->usable;
	unsigned notices = 0;

	host->usable = usable;
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		struct nvme_namespace *ns = host->disk.members[i].ns;

		if (!ns || !ns->reservation_notices)
			continue;
		if (ns->reservation_notices & BIT(NVME_RESV_NOTIFY_RNLPT_RESERVATION_RELEASED) &&
		    (usable & -usable) == BIT(i))
			notices |= BDEV_NOTICE_RELEASED;
		if (ns->reservation_notices & BIT(NVME_RESV_NOTIFY_RNLPT_RESERVATION_PREEMPTED))
			notices |= BDEV_NOTICE_CLEARED;
		if (ns->reservation_notices & BIT(NVME_RESV_NOTIFY_RNLPT_REGISTRATION_PREEMPTED))
			notices |= BDEV_NOTICE_PREEMPTED;
		ns->reservation_notices = 0;
		has_news = true;
	}
	if (has_news && !host->closing)
		WITHOUT_WAITING(host->config.changed(host->config.arg, notices));
}

/* ---- Opening and closing ---- */

static void copy_disk(struct host *host, unsigned number)
{
	const struct multipath_disk *origin = host->origin;

	host->disk = (struct multipath_disk){
		.bdev = origin->bdev,
		.subsystem = &host->subsystem,
		.nsid = origin->nsid,
		.identity = origin->identity,
		.router = origin->router,
		.host = host,
		.host_number = number,
		.reservation_capabilities = origin->reservation_capabilities,
	};
	host->disk.bdev.core = NULL;
	uuid_copy(host->disk.first_uuid, origin->first_uuid);
	TAILQ_INSERT_TAIL(&host->subsystem.disks, &host->disk, link);
}

int host_open(struct bdev *bdev, const struct bdev_host_config *config, struct error *error)
{
	struct multipath_disk *disk = disk_of(bdev);
	struct subsystem *subsystem = disk->subsystem;
	unsigned number = 1;
	struct host *host;

	if (subsystem->shown.paths[0] &&
	    uuid_compare(config->id, subsystem->shown.paths[0]->config.tcp.host_id) == 0)
		return fail(error, EINVAL, "Its hostid is the daemon's, which all other VMs use.");
	while (find_host(disk, number))
		number++;
	if (number == BDEV_MAX_HOSTS)
		return fail(
			error, ENOSPC,
			"%d VMs of this daemon use the reservations of '%s', which is the most.",
			BDEV_MAX_HOSTS - 1, bdev->name);
	host = xalloc(sizeof(*host));
	host->config = *config;
	host->origin = disk;
	host->subsystem.shown.config = subsystem->shown.config;
	host->subsystem.name = xasprintf("%s for %s", bdev->name, config->name);
	host->subsystem.nqn = subsystem->nqn;
	TAILQ_INIT(&host->subsystem.disks);
	TAILQ_INIT(&host->subsystem.hosts);
	copy_disk(host, number);
	router_add_host(disk->router, number);
	TAILQ_INSERT_TAIL(&subsystem->hosts, host, link);
	for (unsigned i = 0; subsystem->shown.paths[i]; i++)
		copy_path(host, path_of(subsystem->shown.paths[i]));
	hosts_follow_disk(disk);
	return (int)number;
}

void host_close(struct bdev *bdev, unsigned number)
{
	struct multipath_disk *disk = disk_of(bdev);
	struct host *host = find_host(disk, number);

	host->closing = true;
	object_lock(&disk->subsystem->hosts_lock);
	while (host->subsystem.shown.paths[0])
		bdev_nvme_remove_path(host->subsystem.shown.paths[0]);
	TAILQ_REMOVE(&disk->subsystem->hosts, host, link);
	object_unlock(&disk->subsystem->hosts_lock);
	router_remove_host(disk->router, number);
	free(host->subsystem.name);
	free(host);
}

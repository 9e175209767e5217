/* The block device of a namespace over TCP: which paths lead to it, and what state it is in. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "bdev/marks.h"
#include "multipath.h"

/* By then the VMs' own requests have been put back, and only stacked devices' are left. */
#define PATIENCE_AT_EXIT_NS (2 * NS_PER_S)

#define RESERVATION_TYPES 0x7e /* in a namespace's capabilities */

static struct nvme_controller *controller_at(const struct multipath_disk *disk, unsigned index)
{
	const struct path *path = disk->subsystem->by_index[index];

	return path ? path->shown.controller : NULL;
}

/* ---- Joining paths ---- */

static struct namespace_identity identity_of(const struct nvme_namespace *ns)
{
	struct namespace_identity identity;

	memcpy(identity.uuid, ns->uuid, sizeof(identity.uuid));
	memcpy(identity.nguid, ns->nguid, sizeof(identity.nguid));
	memcpy(identity.eui64, ns->eui64, sizeof(identity.eui64));
	return identity;
}

static struct nvme_namespace *find_namespace(struct nvme_controller *controller, uint32_t nsid)
{
	struct nvme_namespace *ns = NULL;

	while ((ns = nvme_next_namespace(controller, ns)) && (ns->id != nsid || ns->gone))
		;
	return ns;
}

static bool has_other_member(const struct multipath_disk *disk, unsigned index)
{
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++)
		if (i != index && disk->members[i].membership == MEMBERSHIP_JOINED)
			return true;
	return false;
}

static bool can_do_less(const struct bdev *offered, const struct bdev *bdev)
{
	const struct bdev_limits *new = &offered->limits, *old = &bdev->limits;

	return new->max_blocks < old->max_blocks || new->max_zero_blocks < old->max_zero_blocks ||
	       offered->can_unmap < bdev->can_unmap ||
	       (bdev->can_unmap && new->max_unmap_blocks < old->max_unmap_blocks);
}

/* NULL if the namespace is this disk. */
static const char *find_difference(const struct multipath_disk *disk, unsigned index,
				   const struct nvme_namespace *ns)
{
	struct bdev offered = bdev_nvme_describe(nvme_info(controller_at(disk, index)), ns,
						 disk->subsystem->shown.config.identify_by_serial);
	struct namespace_identity identity = identity_of(ns);
	bool is_unnamed = is_zero(&identity, sizeof(identity));

	if (memcmp(&identity, &disk->identity, sizeof(identity)) != 0 ||
	    uuid_compare(offered.uuid, disk->first_uuid) != 0)
		return "has other identifiers, so it is other storage";
	if (has_other_member(disk, index) && (is_unnamed || !ns->shared))
		return is_unnamed
			       ? "has no UUID, NGUID or EUI-64 to show that it is the same storage"
			       : "is private to its controller";
	if (offered.block_size != disk->bdev.block_size || offered.nblocks < disk->bdev.nblocks)
		return "is smaller, or has another block size";
	if (disk->bdev.driver->hosts &&
	    disk->reservation_capabilities & ~ns->reservation_capabilities)
		return "lacks reservations that the disk has";
	return can_do_less(&offered, &disk->bdev) ? "takes smaller or fewer commands" : NULL;
}

static void leave(struct member *member)
{
	if (member->ns)
		member->ns->user = NULL;
	member->ns = NULL;
}

static void join(struct multipath_disk *disk, unsigned index, struct nvme_namespace *ns)
{
	disk->members[index] = (struct member){ .membership = MEMBERSHIP_JOINED, .ns = ns };
	ns->user = &disk->bdev;
	/* A subsystem gives out a controller's ID again only when that controller has gone. */
	write_log_note_stop(&disk->router->log, disk->subsystem->by_index[index]->controller_name,
			    monotonic_ns());
}

/* A restarted target may list its namespaces late, so a member that comes back without it stays. */
static void try_to_join(struct multipath_disk *disk, unsigned index)
{
	struct nvme_namespace *ns = find_namespace(controller_at(disk, index), disk->nsid);
	struct member *member = &disk->members[index];
	const char *earlier = member->refusal;

	member->refusal = NULL;
	if (ns && !ns->nblocks && !ns->refusal.text[0])
		return; /* ANA hides it */
	if (ns)
		member->refusal =
			ns->refusal.text[0] ? "cannot be used" : find_difference(disk, index, ns);
	if (member->refusal && member->refusal != earlier)
		log_error("%s: not used for %s: its namespace %u %s",
			  disk->subsystem->by_index[index]->label, disk->bdev.name, disk->nsid,
			  member->refusal);
	if (ns && !member->refusal)
		join(disk, index, ns);
	else if (member->membership == MEMBERSHIP_UNKNOWN)
		member->membership = MEMBERSHIP_ABSENT;
}

void multipath_release_path(struct multipath_disk *disk, const struct path *path)
{
	leave(&disk->members[path->index]);
	disk->router->written[disk->host_number] &= ~BIT(path->index);
}

/* ---- Routing ---- */

static bool is_usable(const struct multipath_disk *disk, unsigned index)
{
	const struct nvme_namespace *ns = disk->members[index].ns;

	return controller_at(disk, index) && ns && !ns->gone &&
	       (ns->ana_state == NVME_ANA_STATE_OPTIMIZED ||
		ns->ana_state == NVME_ANA_STATE_NONOPTIMIZED);
}

static void add_route(struct routing *routing, const struct multipath_disk *disk, unsigned index)
{
	const struct nvme_controller_info *info = nvme_info(controller_at(disk, index));
	struct route *route = &routing->routes[index];

	route->ns = disk->members[index].ns;
	route->controller = disk->subsystem->by_index[index]->controller_name;
	route->stop_ms = MIN(info->stop_ns / NS_PER_MS + 1, UINT32_MAX);
	routing->usable |= BIT(index);
	routing->optimized |= route->ns->ana_state == NVME_ANA_STATE_OPTIMIZED ? BIT(index) : 0;
	routing->cached |= info->write_cache ? BIT(index) : 0;
}

static void order_paths(struct routing *routing, const struct multipath_disk *disk)
{
	struct bdev_nvme_path *const *paths = disk->subsystem->shown.paths;
	unsigned count = 0;

	if (disk->preferred >= 0)
		routing->order[count++] = disk->preferred;
	for (unsigned i = 0; paths[i]; i++)
		if ((int)path_of(paths[i])->index != disk->preferred)
			routing->order[count++] = path_of(paths[i])->index;
}

/* Whether the path may yet lead to the disk. */
static bool is_awaited(const struct multipath_disk *disk, unsigned index)
{
	const struct path *path = disk->subsystem->by_index[index];

	return path && !path->removed && !bdev_nvme_path_is_lost(&path->shown) &&
	       disk->members[index].membership != MEMBERSHIP_ABSENT;
}

/* How requests end now, if there is no path: BDEV_OK if they wait. */
static enum bdev_status status_without_path(const struct multipath_disk *disk)
{
	uint64_t now_ns = monotonic_ns(), waited_s = (now_ns - disk->pathless_since_ns) / NS_PER_S;
	enum bdev_status status = BDEV_NO_DEVICE;

	if (subsystems_exit_ns)
		return disk->unwanted || now_ns - subsystems_exit_ns >= PATIENCE_AT_EXIT_NS
			       ? BDEV_CANCELLED
			       : BDEV_OK;
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS && !disk->unwanted; i++) {
		if (!is_awaited(disk, i))
			continue;
		if (!disk->pathless_since_ns ||
		    waited_s <
			    (disk->subsystem->by_index[i]->shown.config.fast_fail_s ?: UINT64_MAX))
			return BDEV_OK;
		status = BDEV_IO_ERROR;
	}
	return status;
}

static struct error explain_pathless(const struct multipath_disk *disk)
{
	struct error why = { 0 };

	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS && !why.text[0]; i++) {
		const struct path *path = disk->subsystem->by_index[i];
		const struct member *member = &disk->members[i];

		if (!is_awaited(disk, i))
			continue;
		if (!path->shown.controller)
			why = path->shown.trouble;
		else
			error_set(&why, "At %s, namespace %u %s.", path->shown.config.tcp.address,
				  disk->nsid, member->refusal ?: "is missing or inaccessible");
	}
	return why;
}

static void show_state(struct multipath_disk *disk)
{
	bool waits = disk->routing.without_path == BDEV_OK;

	if (!disk->bdev.core || disk->unwanted)
		return;
	if (!disk->routing.usable)
		bdev_enter_state(&disk->bdev, waits ? BDEV_STALLED : BDEV_FAILED,
				 "It has no path, so requests %s until one returns. %s",
				 waits ? "wait" : "fail", explain_pathless(disk).text);
	if (disk->routing.usable || !waits)
		bdev_leave_state(&disk->bdev, BDEV_STALLED);
	if (disk->routing.usable || waits)
		bdev_leave_state(&disk->bdev, BDEV_FAILED);
}

/* Or the wait would look like a hang. */
static void explain_wait_to_close(struct multipath_disk *disk)
{
	uint64_t now_ns = monotonic_ns(), stop_ns;

	if (!(subsystems_exit_ns || disk->unwanted) || disk->host || disk->has_explained_wait)
		return;
	stop_ns = write_log_last_stop_ns(&disk->router->log);
	if (stop_ns <= now_ns || stop_ns == NO_DEADLINE)
		return;
	disk->has_explained_wait = true;
	log_notice("%s: closing it waits up to %" PRIu64 " s, until a write that the target never "
		   "answered can no longer land",
		   disk->bdev.name, (uint64_t)howmany(stop_ns - now_ns, NS_PER_S));
}

static void route(struct multipath_disk *disk)
{
	struct routing routing;

	memset(&routing, 0, sizeof(routing)); /* with its padding, to be compared */
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++)
		if (is_usable(disk, i))
			add_route(&routing, disk, i);
	order_paths(&routing, disk);
	routing.policy = disk->policy;
	disk->pathless_since_ns = routing.usable ? 0 : disk->pathless_since_ns ?: monotonic_ns();
	routing.without_path = status_without_path(disk);
	routing.exiting = subsystems_exit_ns;
	/* NOLINTNEXTLINE(bugprone-suspicious-memory-comparison) */
	if (memcmp(&routing, &disk->routing, sizeof(routing)) != 0)
		router_set(disk->router, disk->host_number, &routing);
	memcpy(&disk->routing, &routing, sizeof(routing));

	if (disk->subsystem->shown.config.no_failback && routing.usable)
		disk->preferred = __builtin_ctz(routing_choose(&routing, routing.usable));
	if (routing.without_path == BDEV_NO_DEVICE && !disk->unwanted && !disk->host) {
		disk->unwanted = true;
		subsystem_delete_unwanted_disks(disk->subsystem);
	}
	show_state(disk);
	explain_wait_to_close(disk);
	hosts_follow_disk(disk);
}

/* Each controller learns of a new size in its own time. */
static void grow(struct multipath_disk *disk)
{
	uint64_t nblocks = UINT64_MAX;
	struct error error;

	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++)
		if (is_usable(disk, i))
			nblocks = MIN(nblocks, disk->members[i].ns->nblocks);
	if (disk->bdev.core && !disk->unwanted && nblocks != UINT64_MAX &&
	    nblocks > disk->bdev.nblocks && bdev_resize(&disk->bdev, nblocks, &error))
		log_warning("%s: it cannot grow. %s", disk->bdev.name, error.text);
}

void multipath_follow_paths(struct multipath_disk *disk)
{
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		struct member *member = &disk->members[i];

		if (member->ns && member->ns->gone) {
			member->membership = MEMBERSHIP_ABSENT;
			if (!(disk->routing.usable & BIT(i)) &&
			    !router_uses_path(disk->router, disk->host_number, i))
				leave(member);
		}
		if (!member->ns && controller_at(disk, i))
			try_to_join(disk, i);
	}
	route(disk);
	grow(disk);
	if (disk->host)
		host_pass_on_notices(disk->host);
}

/* ---- Fences that only this daemon would know of. None is granted. ---- */

static bool is_shared(struct bdev *bdev)
{
	return true;
}

static int set_mark(struct bdev *bdev, const struct bdev_mark *mark, struct error *error)
{
	if (mark->kind == BDEV_MARK_IN_USE)
		return 0;
	return fail(
		error, ENOTSUP,
		"Other hosts may use '%s', and would not obey: %s. If none does, attach it with "
		"exclusive.",
		bdev->name,
		bdev->driver->hosts
			? "the target enforces only persistent reservations of the whole namespace"
			: "the namespace has no reservations");
}

static void clear_mark(struct bdev *bdev, const struct bdev_mark *mark)
{
}

static int find_rival(struct bdev *bdev, const struct bdev_mark *mark, bool *is_set,
		      struct error *error)
{
	return 0;
}

static const struct bdev_mark_ops marks = { is_shared, set_mark, clear_mark, find_rival };

/* ---- Life cycle ---- */

static void *open_port(struct bdev *bdev, unsigned reactor, struct error *error)
{
	return router_port(disk_of(bdev)->router, reactor);
}

static void tick(struct bdev *bdev)
{
	struct multipath_disk *disk = disk_of(bdev);

	write_log_prune(&disk->router->log);
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++)
		if (disk->members[i].ns && disk->members[i].ns->gone)
			multipath_follow_paths(disk);
	route(disk);
}

static void stop_holding(struct bdev *bdev)
{
	disk_of(bdev)->unwanted = true;
	route(disk_of(bdev));
}

static void destroy(struct bdev *bdev)
{
	struct multipath_disk *disk = disk_of(bdev);

	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++)
		leave(&disk->members[i]);
	TAILQ_REMOVE(&disk->subsystem->disks, disk, link);
	control_wake(disk->subsystem);
	router_close(disk->router);
	free(disk->router);
	free(disk);
}

#define DRIVER                                                                                     \
	.name = "nvme", .product = "NVMe disk", .submit = router_submit, .open_queue = open_port,  \
	.close_queue = router_close_port, .end_cancelled = router_resume, .tick = tick,            \
	.stop_holding = stop_holding, .destroy = destroy

static const struct bdev_driver exclusive_driver = { DRIVER };
static const struct bdev_driver shared_driver = { DRIVER, .marks = &marks };
static const struct bdev_driver reservable_driver = { DRIVER, .marks = &marks,
						      .hosts = &bdev_nvme_host_ops };

static void describe(struct multipath_disk *disk, const struct nvme_controller_info *info,
		     const struct nvme_namespace *ns)
{
	const struct bdev_nvme_subsystem_config *config = &disk->subsystem->shown.config;
	struct bdev *bdev = &disk->bdev;

	*bdev = bdev_nvme_describe(info, ns, config->identify_by_serial);
	bdev->driver = config->exclusive				  ? &exclusive_driver
		       : ns->reservation_capabilities & RESERVATION_TYPES ? &reservable_driver
									  : &shared_driver;
	bdev->compare = config->exclusive ? BDEV_COMPARE_BY_CALLER : BDEV_COMPARE_NEVER;
	/* A later path may have a cache, and the flush as a VM stops awaits unanswered writes. */
	bdev->write_cache = true;
	/* Not from the serial number, which Linux's target makes up at each start. */
	bdev_derive_uuid(bdev->storage, bdev->uuid, "nvme subsystem\n%s\n%u", config->nqn, ns->id);

	uuid_copy(disk->first_uuid, bdev->uuid);
	disk->nsid = ns->id;
	disk->reservation_capabilities = ns->reservation_capabilities;
	disk->identity = identity_of(ns);
	disk->policy = config->policy;
	disk->preferred = -1;
	disk->router->commands = bdev_nvme_commands_of(bdev, ns);
	disk->router->write_back = config->write_back;
}

int multipath_add_disk(struct path *path, struct nvme_namespace *ns, struct error *error)
{
	struct subsystem *subsystem = path->subsystem;
	bool by_serial = bdev_nvme_goes_by_serial(ns, subsystem->shown.config.identify_by_serial);
	struct multipath_disk *disk = xalloc(sizeof(*disk));
	struct bdev *bdev = &disk->bdev;
	int rc;

	disk->subsystem = subsystem;
	disk->router = xalloc(sizeof(*disk->router));
	TAILQ_INSERT_TAIL(&subsystem->disks, disk, link);
	describe(disk, nvme_info(path->shown.controller), ns);
	snprintf(bdev->name, sizeof(bdev->name), "%sn%u", subsystem->name, ns->id);
	rc = bdev_nvme_check_unique(bdev, bdev->name, by_serial, error)
		     ?: router_open(disk->router, bdev->storage, error);
	if (rc == 0) {
		join(disk, path->index, ns);
		multipath_follow_paths(disk);
		rc = bdev_register(bdev, bdev->name, error);
	}
	if (rc)
		destroy(bdev);
	else
		show_state(disk);
	return rc;
}

/* ---- For its users ---- */

struct bdev_nvme_subsystem *bdev_nvme_subsystem_of(struct bdev *bdev)
{
	return bdev->driver->submit == router_submit ? &disk_of(bdev)->subsystem->shown : NULL;
}

uint32_t bdev_nvme_nsid_of(struct bdev *bdev)
{
	return disk_of(bdev)->nsid;
}

struct bdev_nvme_io_path bdev_nvme_io_path(struct bdev *bdev, struct bdev_nvme_path *path)
{
	const struct multipath_disk *disk = disk_of(bdev);
	unsigned index = path_of(path)->index;

	return (struct bdev_nvme_io_path){
		.ns = path->controller ? find_namespace(path->controller, disk->nsid) : NULL,
		.accessible = disk->routing.usable & BIT(index),
		.current = routing_choose(&disk->routing, disk->routing.usable) & BIT(index),
		.refusal = path->controller ? disk->members[index].refusal : NULL,
	};
}

struct bdev_nvme_policy bdev_nvme_policy_of(struct bdev *bdev)
{
	return disk_of(bdev)->policy;
}

void bdev_nvme_set_policy(struct bdev *bdev, struct bdev_nvme_policy policy)
{
	disk_of(bdev)->policy = policy;
	route(disk_of(bdev));
}

void bdev_nvme_prefer_path(struct bdev *bdev, struct bdev_nvme_path *path)
{
	disk_of(bdev)->preferred = (int)path_of(path)->index;
	route(disk_of(bdev));
}

unsigned bdev_nvme_unanswered_writes(struct bdev *bdev)
{
	return disk_of(bdev)->router->log.unanswered;
}

/* A path to a subsystem. Its worker connects it, follows its changes, and connects it again. */
#include <stdlib.h>
#include <string.h>

#include "multipath.h"

static bool is_same(const char *one, const char *other)
{
	return !strcmp(one ?: "", other ?: "");
}

bool bdev_nvme_path_is_lost(const struct bdev_nvme_path *path)
{
	const struct path *self = container_of(path, const struct path, shown);
	uint64_t timeout_ns = path->config.loss_timeout_s * NS_PER_S;

	return !path->controller && timeout_ns &&
	       monotonic_ns() - self->down_since_ns >= timeout_ns;
}

/* ---- Connecting ---- */

static void on_change(void *arg)
{
	struct path *path = arg;

	path->changed = true;
	control_wake(path);
}

/* An editor ends a file with a line break. */
static int read_key(const struct path *path, const char *name, struct secret **secret,
		    const char **text, struct error *error)
{
	if (!name)
		return 0;
	*secret = path->shown.config.read_key(name, error);
	if (!*secret)
		return -ENOKEY;
	(*secret)->data[strcspn((char *)(*secret)->data, "\r\n")] = '\0';
	*text = (char *)(*secret)->data;
	return 0;
}

static struct nvme_controller *open_controller(struct path *path, struct error *error)
{
	const struct bdev_nvme_path_config *config = &path->shown.config;
	struct nvme_controller_config own = { .name = path->label,
					      .max_queues = config->max_queues,
					      .changed = on_change,
					      .arg = path };
	struct secret *host_key = NULL, *controller_key = NULL;
	struct nvme_controller *controller = NULL;
	struct nvme_tcp_config tcp = config->tcp;

	tcp.cancelled = &path->cancelled;
	if (!read_key(path, config->host_key, &host_key, &tcp.host_secret, error) &&
	    !read_key(path, config->controller_key, &controller_key, &tcp.controller_secret, error))
		controller = nvme_tcp_open(&tcp, &own, error);
	secret_free(host_key);
	secret_free(controller_key);
	return controller;
}

/* Two targets may have been given one NQN, and copies of one namespace. */
static int check_same_subsystem(const struct path *path, const struct nvme_controller_info *info,
				struct error *error)
{
	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++) {
		const struct path *other = path->subsystem->by_index[i];
		const struct nvme_controller_info *known;

		if (!other || !other->shown.controller)
			continue;
		known = nvme_info(other->shown.controller);
		if (!is_same(info->serial, known->serial) || !is_same(info->model, known->model))
			return fail(
				error, EINVAL,
				"It has another model or serial number than %s, so it is another "
				"subsystem.",
				other->label);
		if (!info->multi_controller || !known->multi_controller)
			return fail(error, EINVAL, "The subsystem can have only one controller.");
		if (info->controller_id == known->controller_id)
			return fail(
				error, EINVAL,
				"It has the same controller ID as %s, so it is another subsystem. "
				"Give each head of a cluster its own range of IDs.",
				other->label);
	}
	return 0;
}

/* The operator who attaches a path hears of its first attempt from the call. */
static void note_failure(struct path *path, const struct error *error)
{
	bool is_news = path->shown.attempts == 1 || !is_same(error->text, path->shown.trouble.text);

	if (path->shown.attempts && is_news && !path->cancelled)
		log_error("%s: cannot connect. %s", path->label, error->text);
	path->shown.trouble = *error;
}

static void connect_path(struct path *path)
{
	const struct nvme_tcp_config *tcp = &path->shown.config.tcp;
	struct error error = { 0 };
	struct nvme_controller *controller = open_controller(path, &error);
	uint16_t id = controller ? nvme_info(controller)->controller_id : 0;

	if (!controller || check_same_subsystem(path, nvme_info(controller), &error)) {
		note_failure(path, &error);
		if (controller)
			nvme_close(controller);
		return;
	}
	path->shown.controller = controller;
	path->shown.controller_id = id;
	path->controller_name = write_log_name_controller(tcp->address, tcp->port, id);
	path->subsystem->was_connected = true;
	log_notice("%s: connected to controller %u", path->label, id);
}

/* ---- Disconnecting ---- */

static bool carries_requests(const struct path *path)
{
	const struct multipath_disk *disk;

	TAILQ_FOREACH(disk, &path->subsystem->disks, link)
		if (router_uses_path(disk->router, disk->host_number, path->index))
			return true;
	return false;
}

static void disconnect_path(struct path *path)
{
	struct nvme_controller *controller = path->shown.controller;
	const struct nvme_controller_info *info = nvme_info(controller);
	uint64_t stop_ns = info->stop_ns;
	struct multipath_disk *disk;

	path->shown.trouble = info->trouble;
	if (info->state == NVME_RUNNING)
		error_set(&path->shown.trouble, "The path is being reset or removed.");
	else
		log_error("%s: the path has failed. %s", path->label, info->trouble.text);
	path->shown.controller = NULL;
	path->shown.disconnections++;
	path->down_since_ns = monotonic_ns();
	subsystem_update(path->subsystem);
	control_poll_until(!carries_requests(path));
	reactors_call(NULL, NULL); /* the last of them may still be logging itself as unanswered */

	/* Only a failed controller leaves writes unanswered, and that has sent its last byte. */
	TAILQ_FOREACH(disk, &path->subsystem->disks, link) {
		write_log_note_stop(&disk->router->log, path->controller_name,
				    monotonic_ns() + stop_ns);
		multipath_release_path(disk, path);
	}
	object_lock(&path->controller_lock);
	nvme_close(controller);
	object_unlock(&path->controller_lock);
}

/* ---- The worker ---- */

static bool should_stay(const struct path *path)
{
	return nvme_info(path->shown.controller)->state == NVME_RUNNING && !path->removed &&
	       !path->must_reconnect;
}

static void serve(struct path *path)
{
	for (;;) {
		control_wait(path, path->changed || !should_stay(path));
		if (!should_stay(path))
			break;
		path->changed = false;
		subsystem_update(path->subsystem);
	}
	disconnect_path(path);
}

/* The delay counts from the last attempt, so a path that has long been up is retried at once. */
static void work(struct message *message)
{
	struct path *path = container_of(message, struct path, work);

	control_lock();
	while (!path->cancelled) {
		uint64_t retry_ns;

		path->must_reconnect = false;
		connect_path(path);
		retry_ns = monotonic_ns() + path->shown.config.reconnect_delay_s * NS_PER_S;
		subsystem_update(path->subsystem);
		path->shown.attempts++;
		control_wake(path->subsystem);
		if (path->shown.controller)
			serve(path);
		control_wait_deadline(path, path->cancelled || path->must_reconnect, retry_ns);
	}
	control_unlock();
}

/* ---- Adding and removing ---- */

static void for_each_text(struct bdev_nvme_path_config *config, void (*treat)(const char **text))
{
	const char **texts[] = { &config->tcp.address,	    &config->tcp.port,
				 &config->tcp.host_address, &config->tcp.host_port,
				 &config->tcp.hostnqn,	    &config->host_key,
				 &config->controller_key };

	for (unsigned i = 0; i < ARRAY_SIZE(texts); i++)
		if (*texts[i])
			treat(texts[i]);
}

static void copy_text(const char **text)
{
	*text = xstrdup(*text);
}

static void free_text(const char **text)
{
	free((char *)*text);
}

struct path *path_start(struct subsystem *subsystem, unsigned index,
			const struct bdev_nvme_path_config *config)
{
	struct path *path = xalloc(sizeof(*path));
	unsigned place = 0;

	while (subsystem->shown.paths[place])
		place++;
	path->shown.config = *config;
	for_each_text(&path->shown.config, copy_text);
	path->shown.config.tcp.subnqn = subsystem->nqn;
	error_set(&path->shown.trouble, "The target has not answered yet.");
	path->subsystem = subsystem;
	path->index = index;
	path->cancelled = subsystems_exit_ns;
	path->label = xasprintf("%s at %s port %s", subsystem->name, config->tcp.address,
				config->tcp.port);
	path->down_since_ns = monotonic_ns();
	subsystem->by_index[index] = path;
	subsystem->shown.paths[place] = &path->shown;
	workqueue_post(&path->worker, &path->work, work);
	return path;
}

struct bdev_nvme_path *bdev_nvme_add_path(struct bdev_nvme_subsystem *subsystem,
					  const struct bdev_nvme_path_config *config,
					  struct error *error)
{
	struct subsystem *self = subsystem_of(subsystem);
	unsigned index = 0;
	struct path *path;

	while (index < BDEV_NVME_MAX_PATHS && self->by_index[index])
		index++;
	if (index == BDEV_NVME_MAX_PATHS) {
		error_set(error, "'%s' has %d paths, which is the most.", self->name,
			  BDEV_NVME_MAX_PATHS);
		return NULL;
	}
	path = path_start(self, index, config);
	hosts_add_path(path);
	return &path->shown;
}

static void unlist(struct path *path)
{
	struct bdev_nvme_path **paths = path->subsystem->shown.paths;
	struct multipath_disk *disk;
	unsigned kept = 0;

	for (unsigned i = 0; i < BDEV_NVME_MAX_PATHS; i++)
		if (paths[i] != &path->shown)
			paths[kept++] = paths[i];
	paths[kept] = NULL;
	TAILQ_FOREACH(disk, &path->subsystem->disks, link)
		if (disk->preferred == (int)path->index)
			disk->preferred = -1;
}

void bdev_nvme_remove_path(struct bdev_nvme_path *path)
{
	struct path *self = path_of(path);
	struct subsystem *subsystem = self->subsystem;
	struct multipath_disk *disk;

	refcount_get(&subsystem->shown.refs);
	unlist(self);
	self->removed = true;
	self->cancelled = true;
	control_wake(self);
	control_wake(subsystem);
	hosts_remove_path(self);
	workqueue_drain(&self->worker);
	refcount_drain(&self->refs);
	subsystem->by_index[self->index] = NULL;
	TAILQ_FOREACH(disk, &subsystem->disks, link)
		disk->members[self->index] = (struct member){ 0 };
	subsystem_update(subsystem);
	for_each_text(&path->config, free_text);
	free(self->label);
	free(self);
	refcount_put(&subsystem->shown.refs);
}

/* ---- Calls that wait for it ---- */

static int check_connected(const struct path *path, struct error *error)
{
	const struct multipath_disk *disk;

	if (path->cancelled)
		return fail(error, ECANCELED, "%s was detached meanwhile.", path->label);
	if (!path->shown.controller)
		return fail(error, path->shown.trouble.errnum ?: EIO, "Cannot connect %s. %s",
			    path->label, path->shown.trouble.text);
	TAILQ_FOREACH(disk, &path->subsystem->disks, link)
		if (disk->members[path->index].refusal)
			return fail(error, EINVAL, "%s is no path to '%s': its namespace %u %s.",
				    path->label, disk->bdev.name, disk->nsid,
				    disk->members[path->index].refusal);
	if (!TAILQ_EMPTY(&path->subsystem->disks) || !path->subsystem->refusal.text[0])
		return 0;
	*error = path->subsystem->refusal;
	return -(error->errnum ?: EINVAL);
}

int bdev_nvme_await_path(struct bdev_nvme_path *path, struct error *error)
{
	struct path *self = path_of(path);
	uint64_t attempts = path->attempts;
	int rc;

	refcount_get(&self->refs);
	control_wait(self->subsystem, path->attempts != attempts || self->cancelled);
	rc = check_connected(self, error);
	refcount_put(&self->refs);
	return rc;
}

int bdev_nvme_reconnect_path(struct bdev_nvme_path *path, struct error *error)
{
	path_of(path)->must_reconnect = true;
	control_wake(path_of(path));
	return bdev_nvme_await_path(path, error);
}

int bdev_nvme_read_path_health(struct bdev_nvme_path *path, struct nvme_smart_log *log,
			       struct nvme_controller_info *info, struct error *error)
{
	struct path *self = path_of(path);
	int rc;

	refcount_get(&self->refs);
	object_lock(&self->controller_lock);
	if (path->controller) {
		*info = *nvme_info(path->controller);
		rc = nvme_read_health(path->controller, log, error);
	} else {
		rc = fail(error, ENOTCONN, "%s is down. %s", self->label, path->trouble.text);
	}
	object_unlock(&self->controller_lock);
	refcount_put(&self->refs);
	return rc;
}

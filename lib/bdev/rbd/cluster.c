/* Connecting to a Ceph cluster, with the settings that the driver's promises rest on. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rbd.h"

static const struct ceph_option fixed_options[] = {
	/* A cache would go stale while another host has the VM, and die with the daemon. */
	{ "rbd_cache", "false" },
	{ "rbd_persistent_cache_mode", "disabled" },
	/* A guest that changed a buffer on its way out would break the message's checksum. */
	{ "rbd_disable_zero_copy_writes", "true" },
	/* Whoever loses the exclusive lock by force must not write again. */
	{ "rbd_blocklist_on_break_lock", "true" },
	/* librados prints a key that it cannot decode. */
	{ "log_to_stderr", "false" },
	{ "err_to_stderr", "false" },
};

static int set_options(rados_t cluster, const struct ceph_option *options, size_t count,
		       struct error *error)
{
	for (size_t i = 0; i < count; i++) {
		int rc = libceph.rados_conf_set(cluster, options[i].name, options[i].value);

		if (rc)
			return fail(error, EINVAL,
				    rc == -ENOENT ? "Ceph has no option '%s'."
						  : "Ceph refuses the value of its option '%s'.",
				    options[i].name);
	}
	return 0;
}

static void set_seconds(rados_t cluster, const char *option, unsigned seconds)
{
	char text[16];

	snprintf(text, sizeof(text), "%u", seconds);
	libceph.rados_conf_set(cluster, option, text);
}

void ceph_set_timeout(rados_t cluster, unsigned seconds)
{
	set_seconds(cluster, "rados_osd_op_timeout", seconds);
}

static bool knows_monitors(rados_t cluster)
{
	char nothing[1];

	return libceph.rados_conf_get(cluster, "mon_host", nothing, sizeof(nothing)) ==
	       -ENAMETOOLONG;
}

/* What is set outranks what is read, in either order. */
static int configure(rados_t cluster, const struct ceph_access *access, struct error *error)
{
	int rc = set_options(cluster, access->options, access->option_count, error);

	if (rc == 0 && access->keyring)
		rc = set_options(cluster, &(struct ceph_option){ "keyring", access->keyring }, 1,
				 error);
	if (rc == 0)
		rc = set_options(cluster, fixed_options, ARRAY_SIZE(fixed_options), error);
	if (rc)
		return rc;
	set_seconds(cluster, "client_mount_timeout", access->timeout_s);
	set_seconds(cluster, "rados_mon_op_timeout", access->timeout_s);
	ceph_set_timeout(cluster, access->timeout_s);
	if (!access->config_file && knows_monitors(cluster))
		return 0;
	rc = libceph.rados_conf_read_file(cluster, access->config_file);
	if (rc)
		return fail(error, EINVAL,
			    "Cannot read %s: %s. Provide it, or name the monitors with the option "
			    "mon_host.",
			    access->config_file ?: "Ceph's configuration, /etc/ceph/ceph.conf",
			    strerror(-rc));
	return 0;
}

static int explain_refusal(const struct ceph_access *access, int rc, struct error *error)
{
	if (rc == -ETIMEDOUT)
		return fail(error, ETIMEDOUT,
			    "No Ceph monitor answered in %u s. Check mon_host, and that the "
			    "monitors are running.",
			    access->timeout_s);
	if (rc == -EACCES || rc == -EPERM)
		return fail(error, EACCES,
			    "Ceph does not admit client.%s. Check the user's name and key.",
			    access->user);
	return fail(error, EINVAL,
		    "Cannot connect to Ceph as client.%s: %s. Check mon_host, and that the daemon "
		    "can read a valid key or keyring for that user.",
		    access->user, strerror(-rc));
}

/* Unless a cluster has a name, its own or its file's, librados ignores every change of setting. */
static int create_handle(const struct ceph_access *access, rados_t *cluster)
{
	char *client = xasprintf("client.%s", access->user);
	int rc = libceph.rados_create2(cluster, access->config_file ? NULL : "ceph", client, 0);

	free(client);
	return rc;
}

static int connect_here(const struct ceph_access *access, rados_t *cluster, struct error *error)
{
	int rc = create_handle(access, cluster);

	if (rc)
		return explain_refusal(access, rc, error);
	rc = configure(*cluster, access, error);
	if (rc == 0 && (rc = libceph.rados_connect(*cluster)) != 0)
		rc = explain_refusal(access, rc, error);
	if (rc) {
		libceph.rados_shutdown(*cluster);
		*cluster = NULL;
	}
	return rc;
}

/* The threads that librados starts inherit this one's cores. */
int ceph_connect(const struct ceph_access *access, rados_t *cluster, struct error *error)
{
	cpu_set_t own;
	int rc = ceph_load(error);

	if (rc)
		return rc;
	sched_getaffinity(0, sizeof(own), &own);
	if (CPU_COUNT(&access->cpus) && sched_setaffinity(0, sizeof(access->cpus), &access->cpus))
		return fail(error, EINVAL, "This process may use none of the cores in core_mask.");
	rc = connect_here(access, cluster, error);
	sched_setaffinity(0, sizeof(own), &own);
	return rc;
}

struct ceph_access *ceph_copy_access(const struct ceph_access *access)
{
	struct ceph_access *copy = xalloc(sizeof(*copy));

	*copy = *access;
	copy->user = xstrdup(access->user);
	copy->config_file = access->config_file ? xstrdup(access->config_file) : NULL;
	copy->keyring = access->keyring ? xstrdup(access->keyring) : NULL;
	copy->options = xalloc((access->option_count + 1) * sizeof(*copy->options));
	for (size_t i = 0; i < access->option_count; i++)
		copy->options[i] = (struct ceph_option){ xstrdup(access->options[i].name),
							 xstrdup(access->options[i].value) };
	return copy;
}

void ceph_free_access(struct ceph_access *access)
{
	for (size_t i = 0; i < access->option_count; i++) {
		free((void *)access->options[i].name);
		free((void *)access->options[i].value);
	}
	free(access->options);
	free((void *)access->user);
	free((void *)access->config_file);
	free((void *)access->keyring);
	free(access);
}

int ceph_check_access(const struct ceph_access *access, struct error *error)
{
	rados_t cluster;
	int rc;

	control_unlock();
	rc = ceph_connect(access, &cluster, error);
	if (rc == 0)
		libceph.rados_shutdown(cluster);
	control_lock();
	return rc;
}

int ceph_failure(const struct ceph_disk *disk, const char *action, int rc, struct error *error)
{
	const char *cure = "";

	if (rc == -ETIMEDOUT)
		cure = " Check the cluster's health with `ceph status`.";
	else if (rc == -EPERM || rc == -EACCES)
		cure = " The Ceph user needs the capabilities mon 'profile rbd' and osd 'profile "
		       "rbd'.";
	return fail(error, -rc, "Cannot %s %s: %s.%s", action, disk->spec, strerror(-rc), cure);
}

static int check_override(const struct ceph_disk *disk, const rbd_config_option_t *option,
			  struct error *error)
{
	for (size_t i = 0; i < ARRAY_SIZE(fixed_options); i++)
		if (!strcmp(option->name, fixed_options[i].name) &&
		    strcmp(option->value, fixed_options[i].value) != 0)
			return fail(error, EINVAL,
				    "%s has %s set to %s, which is not safe for a disk that moves "
				    "between hosts. Undo that with `rbd config %s remove`.",
				    disk->spec, option->name, option->value,
				    option->source == RBD_CONFIG_SOURCE_POOL ? "pool" : "image");
	return 0;
}

int ceph_check_overrides(const struct ceph_disk *disk, struct error *error)
{
	rbd_config_option_t *options = NULL;
	int count = 1, rc;

	do {
		free(options);
		options = xalloc(count * sizeof(*options));
		rc = libceph.rbd_config_image_list(disk->image, options, &count);
	} while (rc == -ERANGE);
	if (rc < 0) {
		free(options);
		return ceph_failure(disk, "read the settings of", rc, error);
	}
	rc = 0;
	for (int i = 0; i < count && rc == 0; i++)
		rc = check_override(disk, &options[i], error);
	libceph.rbd_config_image_list_cleanup(options, count);
	free(options);
	return rc;
}

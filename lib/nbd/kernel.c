/* An export as /dev/nbdN. The kernel is one more client, on a socket pair. */
#include <fcntl.h>
#include <linux/fs.h>
#include <linux/major.h>
#include <linux/nbd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#include "export.h"

struct device {
	struct nbd_export *export;
	int fd;
	struct workqueue runner, resizer;
	struct message run, resize;
	_Atomic bool resize_posted;
};

int nbd_find_idle_device(int number)
{
	char path[64];

	for (;; number++) {
		snprintf(path, sizeof(path), "/dev/nbd%d", number);
		if (access(path, F_OK))
			return -1;
		snprintf(path, sizeof(path), "/sys/block/nbd%d/pid", number);
		if (access(path, F_OK))
			return number;
	}
}

/* ---- Calls to the kernel, all of which may block ---- */

static int explain(const char *path, int errnum, struct error *error)
{
	if (errnum == EPERM || errnum == EACCES)
		return fail(error, EPERM,
			    "The daemon may not set up %s, which takes CAP_SYS_ADMIN and access to "
			    "the device. Use nbd_export_create, and then nbd-client as root.",
			    path);
	if (errnum == EBUSY)
		return fail(error, EBUSY,
			    "%s is in use, or is still open from its last use. Choose another.",
			    path);
	return fail(error, errnum, "Cannot set up %s: %s.", path, strerror(errnum));
}

static int open_device(const char *path, struct error *error)
{
	struct stat status;
	int fd;

	if (stat(path, &status) || !S_ISBLK(status.st_mode) || major(status.st_rdev) != NBD_MAJOR)
		return fail(error, ENODEV,
			    "%s is not an NBD device. Name one such as /dev/nbd0, after 'modprobe "
			    "nbd'.",
			    path);
	fd = open(path, O_RDWR | O_CLOEXEC);
	return fd < 0 ? explain(path, errno, error) : fd;
}

static int set_size(const struct device *device)
{
	return ioctl(device->fd, NBD_SET_SIZE, (unsigned long)device->export->bytes);
}

/* Giving it the socket comes first, since that is what fails if the device is another's. */
static int configure(const struct device *device, int socket_fd, struct error *error)
{
	const struct nbd_export *export = device->export;

	/* EINVAL is the answer for a device that was set up by netlink. */
	if (ioctl(device->fd, NBD_SET_SOCK, (unsigned long)socket_fd))
		return explain(export->path, errno == EINVAL ? EBUSY : errno, error);
	/* With no time-out, a disk that stalls makes requests wait and not fail. */
	if (ioctl(device->fd, NBD_SET_BLKSIZE, (unsigned long)export->block_size) ||
	    set_size(device) || ioctl(device->fd, NBD_SET_TIMEOUT, 0UL) ||
	    ioctl(device->fd, NBD_SET_FLAGS, (unsigned long)export->flags))
		return explain(export->path, errno, error);
	return 0;
}

/* Returns our end of the socket pair, or -errno. */
static int connect_device(struct device *device, struct error *error)
{
	int pair[2], rc;

	device->fd = open_device(device->export->path, error);
	if (device->fd < 0)
		return device->fd;
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair))
		return explain(device->export->path, errno, error);
	rc = configure(device, pair[1], error);
	close(pair[1]);
	if (rc)
		close(pair[0]);
	return rc ?: pair[0];
}

/* Returns only when the connection has ended. */
static void run(struct message *message)
{
	ioctl(container_of(message, struct device, run)->fd, NBD_DO_IT);
}

static void resize(struct message *message)
{
	struct device *device = container_of(message, struct device, resize);

	device->resize_posted = false;
	if (set_size(device))
		log_error("%s: cannot tell the kernel of the new size: %m", device->export->path);
}

/* The kernel shows the size once the device is ready for use. */
static bool has_started(const struct device *device)
{
	uint64_t bytes = 0;

	return ioctl(device->fd, BLKGETSIZE64, &bytes) == 0 && bytes;
}

static void write_back_and_disconnect(const struct device *device)
{
	if (fsync(device->fd))
		log_error("%s: cannot write back what the kernel has cached: %m",
			  device->export->path);
	ioctl(device->fd, NBD_DISCONNECT);
}

/* ---- The transport ---- */

static void close_device(struct nbd_export *export)
{
	struct device *device = export->endpoint;

	workqueue_drain(&device->resizer);
	workqueue_drain(&device->runner);
	WITHOUT_CONTROL_LOCK(close_if_open(device->fd));
	free(device);
}

static int start_device(struct nbd_export *export, struct error *error)
{
	struct device *device = xalloc(sizeof(*device));
	int fd;

	export->endpoint = device;
	device->export = export;
	WITHOUT_CONTROL_LOCK(fd = connect_device(device, error));
	if (fd >= 0) {
		workqueue_post(&device->runner, &device->run, run);
		control_poll_until(has_started(device) || workqueue_is_idle(&device->runner));
		if (!workqueue_is_idle(&device->runner)) {
			nbd_connection_start(nbd_free_connection(export), fd, true);
			return 0;
		}
		close(fd);
		fd = fail(error, EIO, "The kernel did not start %s. Its log says why.",
			  export->path);
	}
	close_device(export);
	return fd;
}

static void follow_size(struct nbd_export *export)
{
	struct device *device = export->endpoint;

	if (!atomic_exchange(&device->resize_posted, true))
		workqueue_post(&device->resizer, &device->resize, resize);
}

static void stop_device(struct nbd_export *export)
{
	struct device *device = export->endpoint;

	if (!workqueue_is_idle(&device->runner))
		WITHOUT_CONTROL_LOCK(write_back_and_disconnect(device));
}

int nbd_export_to_kernel(const struct nbd_config *config, struct error *error)
{
	static const struct nbd_transport transport = { .holder_kind = "the NBD device",
							.open = start_device,
							.resized = follow_size,
							.stop = stop_device,
							.close = close_device };

	return nbd_export_create(config, &transport, error);
}

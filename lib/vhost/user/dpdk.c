/*
 * The only user of DPDK. librte_vhost would read all VMs' messages on one thread, with blocking
 * calls, so that one VM could hold up the rest. It has no call to hand a connection over, and none
 * to wake that thread. So mk/dpdk.mk links four of DPDK's system calls to the functions below, and
 * fails the build if DPDK no longer makes them. Each socket is checked again as it is opened.
 */
#include "dpdk.h"

#include <fcntl.h>
#include <poll.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_log.h>
#include <rte_vhost.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define DEFAULT_HEAP_MIB 8
#define MAX_EVENTS	 32
#define CALIBRATION_NS	 NS_PER_MS

int dpdk_accept(int socket, struct sockaddr *peer, socklen_t *peer_bytes);
int dpdk_listen(int socket, int backlog);
int dpdk_poll(struct pollfd *fds, nfds_t count, int timeout_ms);
int dpdk_nanosleep(const struct timespec *duration, struct timespec *left);

static void (*report_connection)(const char *path, int socket);
static int epoll_fd, wake_fd;
static _Thread_local bool starting, listen_intercepted;

/* ---- In place of DPDK's system calls ---- */

/* Always fails, so that the library never has a connection to read from. */
int dpdk_accept(int socket, struct sockaddr *peer, socklen_t *peer_bytes)
{
	struct sockaddr_un own = { 0 };

	getsockname(socket, (struct sockaddr *)&own, &(socklen_t){ sizeof(own) });
	report_connection(own.sun_path, socket);
	errno = EAGAIN;
	return -1;
}

static int watch(int fd)
{
	return epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd,
			 &(struct epoll_event){ EPOLLIN, { .fd = fd } });
}

int dpdk_listen(int socket, int backlog)
{
	listen_intercepted = true;
	return fcntl(socket, F_SETFL, O_NONBLOCK) ?: listen(socket, backlog) ?: watch(socket);
}

/*
 * DPDK 22.11 would see a new socket only after its time-out of a second, and have the kernel go
 * through all sockets for each connection. 24.11 uses epoll itself.
 */
int dpdk_poll(struct pollfd *fds, nfds_t count, int timeout_ms)
{
	struct epoll_event events[MAX_EVENTS];
	int woken = epoll_wait(epoll_fd, events, MAX_EVENTS, timeout_ms), ready = 0;

	for (struct pollfd *polled = fds; polled < fds + count; polled++) {
		polled->revents = 0;
		for (int i = 0; i < woken; i++)
			if (events[i].data.fd == polled->fd)
				polled->revents = POLLIN;
		ready += polled->revents != 0;
	}
	eventfd_read(wake_fd, &(eventfd_t){ 0 });
	return ready;
}

/* EAL sleeps for 100 ms to measure the TSC's rate. Nothing here uses rte_get_tsc_hz(). */
int dpdk_nanosleep(const struct timespec *duration, struct timespec *left)
{
	return nanosleep(starting ? &(struct timespec){ .tv_nsec = CALIBRATION_NS } : duration,
			 left);
}

/* ---- Sockets ---- */

bool dpdk_open_socket(const char *path)
{
	listen_intercepted = false;
	if (rte_vhost_driver_register(path, 0) || rte_vhost_driver_start(path))
		return false;
	/*
	 * The build sees that the library calls listen() somewhere, but not that it does so here.
	 */
	if (!listen_intercepted) {
		log_error("%s: this DPDK opens sockets in a way that vscsid does not know", path);
		errno = ENOTSUP;
	}
	return listen_intercepted;
}

void dpdk_close_socket(const char *path)
{
	rte_vhost_driver_unregister(path);
	eventfd_write(wake_fd, 1); /* only the library's thread frees the socket's slot */
}

/* ---- EAL ---- */

static ssize_t log_library_line(void *unused, const char *text, size_t bytes)
{
	log_debug(LOG_VHOST, "DPDK: %.*s", (int)bytes - (bytes && text[bytes - 1] == '\n'), text);
	return bytes;
}

/* EAL's one logical core, which does nothing here, may run wherever the caller may. */
static char *describe_affinity(void)
{
	char *list = NULL;
	cpu_set_t cpus;
	size_t bytes;
	FILE *out = open_memstream(&list, &bytes);

	sched_getaffinity(0, sizeof(cpus), &cpus);
	fputs("--lcores=0@", out);
	for (int cpu = 0, count = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &cpus))
			fprintf(out, "%c%d", count++ ? ',' : '(', cpu);
	fputs(")", out);
	fclose(out);
	return list;
}

static int start_eal(unsigned heap_mib, struct error *error)
{
	char *heap = xasprintf("-m%u", heap_mib ?: DEFAULT_HEAP_MIB), *cores = describe_affinity();
	char *arguments[] = { "vscsid",
			      "--no-huge",
			      "--no-pci",
			      "--no-shconf",
			      "--no-telemetry",
			      "--log-level=*:warning",
			      heap,
			      cores };
	int rc;

	rte_openlog_stream(
		fopencookie(NULL, "w", (cookie_io_functions_t){ .write = log_library_line }));
	optind = 1;
	starting = true;
	rc = rte_eal_init(ARRAY_SIZE(arguments), arguments);
	starting = false;
	free(heap);
	free(cores);
	if (rc < 0)
		return fail(error, EIO, "DPDK did not start: %s. Run with -L vhost to see why.",
			    rte_strerror(rte_errno));
	return 0;
}

int dpdk_start(unsigned heap_mib, void (*on_connection)(const char *path, int socket),
	       struct error *error)
{
	report_connection = on_connection;
	wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
	epoll_fd = epoll_create1(EPOLL_CLOEXEC);
	if (wake_fd < 0 || epoll_fd < 0 || watch(wake_fd))
		return fail(error, EMFILE, "Cannot prepare to wait for VMs: %m.");
	return start_eal(heap_mib, error);
}

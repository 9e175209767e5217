/* The order in which the daemon starts and stops. Each stage undoes its own work. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include "config/config.h"
#include "config/devices.h"
#include "config/keys.h"
#include "host/cpus.h"
#include "host/paths.h"
#include "options.h"
#include "service_status.h"
#include "spdk/replay.h"
#include "vscsi/bdev/move.h"
#include "vscsi/scsi.h"
#include "vscsi/vhost.h"

extern const char method_declarations[]; /* see mk/rpc.mk */

static struct options options;
static sigset_t stop_signals;
static bool storage_hangs; /* a thread is still stuck opening a disk */

static char *rpc_socket;
static char socket_dir[PATH_MAX];

/* Before any thread starts, so that all inherit it. */
static void take_over_signals(void)
{
	signal(SIGPIPE, SIG_IGN);
	signal(SIGXFSZ, SIG_IGN);
	signal(SIGHUP, SIG_IGN); /* a closed terminal, or a reload, must not stop VMs */
	sigemptyset(&stop_signals);
	sigaddset(&stop_signals, SIGTERM);
	sigaddset(&stop_signals, SIGINT);
	sigaddset(&stop_signals, SIGQUIT);
	sigprocmask(SIG_BLOCK, &stop_signals, NULL);
}

/* The same after a restart, and different for any two live daemons. Disks' identities use it. */
static void name_instance(void)
{
	FILE *file = fopen("/etc/machine-id", "re");
	char machine[HOST_NAME_MAX + 1] = "";
	char *instance;

	if (!file || fscanf(file, "%64s", machine) != 1)
		gethostname(machine, sizeof(machine)); /* containers often have no ID */
	if (file)
		fclose(file);
	instance = xasprintf("%s:%s", machine, rpc_socket);
	bdev_set_instance(instance);
	free(instance);
}

static int find_paths(struct error *error)
{
	const char *sockets = options.socket_dir ?: ".";
	char *default_socket = NULL;
	struct stat status;

	if (!realpath(sockets, socket_dir) || stat(socket_dir, &status) || !S_ISDIR(status.st_mode))
		return fail(error, ENOTDIR,
			    "%s is not a folder that this user can reach. Make it, or name another "
			    "with -S.",
			    sockets);
	if (!options.rpc_socket && !(default_socket = path_default_rpc_socket(error)))
		return -EACCES;
	rpc_socket = path_in_real_folder(options.rpc_socket ?: default_socket, error);
	free(default_socket);
	return rpc_socket ? 0 : -ENOENT;
}

static int load_first_config(struct error *error)
{
	bool kept =
		options.kept_config && (access(options.kept_config, F_OK) == 0 || errno != ENOENT);
	const char *path = kept ? options.kept_config : options.config;

	if (kept && options.config)
		log_notice("starting from %s, not from %s", path, options.config);
	return config_start(path, error);
}

static int serve(struct error *error)
{
	int rc = load_first_config(error);
	int received;

	if (!rc)
		rc = config_keep_start(error);
	if (!rc)
		rc = rpc_serve(spdk_run_call, config_keep, error);
	if (!rc) {
		log_notice(VERSION_TEXT " is ready: cores %s, RPC socket %s",
			   cpus_format(&options.cpus).text, rpc_socket);
		service_status_start();
		sigwait(&stop_signals, &received);
		log_notice("stopping on SIG%s", sigabbrev_np(received));
		control_lock();
		/* A running call may be waiting for requests that a device holds back. */
		devices_begin_stop();
		bdev_moves_stop_switching();
		control_unlock();
		rpc_stop();
		service_status_stop();
	}
	storage_hangs = !config_stop();
	config_keep_stop();
	return rc;
}

static int run_with_devices(struct error *error)
{
	struct vhost_options vhost = { .socket_dir = socket_dir,
				       .socket_access = options.socket_access,
				       .heap_mib = options.heap_mib };
	int rc;

	name_instance();
	path_set_socket_dir(socket_dir);
	path_set_state_dir(options.state_dir);
	scsi_set_state_dir(path_state_dir());
	bdev_set_state_dir(path_state_dir());
	control_lock();
	rc = vhost_init(&vhost, error);
	control_unlock();
	if (rc)
		return rc;

	rc = serve(error);

	control_lock();
	devices_begin_stop(); /* again, as a last call may have made one hold more */
	vhost_shutdown();
	if (!devices_stop() && !rc)
		rc = fail(error, EIO, "A device failed to flush, so recent writes may be lost.");
	control_unlock();
	return rc;
}

static int run_with_reactors(struct error *error)
{
	unsigned cpus[CPU_SETSIZE];
	struct reactor_options reactors = { .cpus = cpus,
					    .always_poll = options.always_poll,
					    .poll_us = options.poll_us };
	int rc = options.huge_dir ? mem_use_huge_dir(options.huge_dir, error) : 0;

	for (unsigned cpu = 0; cpu < CPU_SETSIZE; cpu++)
		if (CPU_ISSET(cpu, &options.cpus))
			cpus[reactors.count++] = cpu;
	if (!rc)
		rc = reactors_start(&reactors, error);
	if (rc)
		return rc;
	rc = run_with_devices(error);
	reactors_stop();
	return rc;
}

static int run_with_pid_file(struct error *error)
{
	int fd, rc;

	if (!options.pid_file)
		return run_with_reactors(error);
	fd = path_lock(options.pid_file, error);
	if (fd < 0)
		return fd;
	if (fchmod(fd, 0644) || ftruncate(fd, 0) || dprintf(fd, "%d\n", getpid()) < 0)
		rc = fail(error, EIO, "Cannot write %s: %m.", options.pid_file);
	else
		rc = run_with_reactors(error);
	path_unlock(options.pid_file, fd);
	return rc;
}

static int run(struct error *error)
{
	int rc;

	umask(077); /* DPDK makes the sockets, and they must start private */
	raise_limit(RLIMIT_NOFILE);
	raise_limit(RLIMIT_MEMLOCK);
	take_over_signals();
	if (cpus_reserve(&options.cpus, error) || find_paths(error))
		return -EINVAL;
	log_start();
	/* First, so that a second daemon changes nothing. */
	rc = rpc_listen(rpc_socket, error);
	if (rc)
		return rc;
	rc = options.kept_config ? config_keep_claim(options.kept_config, error) : 0;
	if (!rc) {
		rc = run_with_pid_file(error);
		config_keep_release();
	}
	rpc_close();
	return rc;
}

int main(int argc, char **argv)
{
	struct error error;
	int rc;

	options_parse(argc, argv, &options);
	devices_define_types();
	keys_define_types();
	rc = rpc_declare(method_declarations, &error);
	if (!rc && options.config_to_check)
		rc = config_check_file(options.config_to_check, &error);
	else if (!rc)
		rc = run(&error);
	if (rc)
		log_error("%s", error.text);
	log_stop();
	/* That thread may wake inside a library that exit() has taken apart. */
	if (storage_hangs || scsi_state_dir_hangs())
		_exit(rc ? EXIT_FAILURE : EXIT_SUCCESS);
	return rc ? EXIT_FAILURE : EXIT_SUCCESS;
}

/*
 * A LUKS header is untrusted, and its key derivation takes as much time and memory as it likes. In
 * a process of its own that can be bounded and stopped, and leaves no key material behind.
 */
#include "unlocker.h"

#include <libgen.h>
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "vscsi/bdev/crypto.h"

#define CHECK_EVERY_MS 50
#define MOST_AT_ONCE   4
#define MOST_MEMORY    (4 * GiB) /* cryptsetup's own limit */

static sem_t turns;
static uint64_t memory_each;
static char *program;
static atomic_bool giving_up;

void bdev_luks_give_up(void)
{
	giving_up = true;
}

/* Together they take half of the memory, unless that is too little for cryptsetup's default. */
static void set_up(void)
{
	uint64_t memory = mem_limit() / 2;
	char self[PATH_MAX] = "";

	memory_each = MIN(MOST_MEMORY, MAX(memory / MOST_AT_ONCE, MIN(memory, GiB)));
	sem_init(&turns, 0, MIN(MOST_AT_ONCE, memory / memory_each));
	program = xasprintf("%s/" LUKS_UNLOCK_PROGRAM,
			    readlink("/proc/self/exe", self, sizeof(self) - 1) > 0 ? dirname(self)
										   : "");
}

static int check_wanted(const atomic_bool *unwanted, struct error *error)
{
	return *unwanted || giving_up ? fail(error, ECANCELED, "Unlocking was called off.") : 0;
}

static int spawn(int socket_fd, int header_fd, pid_t *pid, struct error *error)
{
	char *arguments[] = { program, LUKS_UNLOCK_PROTOCOL, NULL };
	posix_spawn_file_actions_t actions;
	int rc;

	posix_spawn_file_actions_init(&actions);
	posix_spawn_file_actions_adddup2(&actions, socket_fd, LUKS_UNLOCK_SOCKET_FD);
	posix_spawn_file_actions_adddup2(&actions, header_fd, LUKS_UNLOCK_HEADER_FD);
	posix_spawn_file_actions_addclosefrom_np(&actions, LUKS_UNLOCK_HEADER_FD + 1);
	rc = posix_spawn(pid, program, &actions, NULL, arguments, environ);
	posix_spawn_file_actions_destroy(&actions);
	return rc ? fail(error, EIO, "Cannot run %s: %s.", program, strerror(rc)) : 0;
}

static int explain_silence(int status, struct luks_reply *reply, struct error *error)
{
	if (WIFSIGNALED(status) && WTERMSIG(status) == SIGXCPU) {
		fail(&reply->error, ETIME,
		     "Its key derivation takes over %d s of CPU time. Give it a cheaper key slot.",
		     LUKS_MAX_CPU_SECONDS);
		return 0;
	}
	if (WIFSIGNALED(status))
		return fail(error, EIO, "%s was ended by SIG%s.", program,
			    sigabbrev_np(WTERMSIG(status)));
	return fail(error, EIO, "%s gave no answer. If it has been upgraded, restart the daemon.",
		    program);
}

static int await_reply(pid_t pid, int fd, struct luks_reply *reply, const atomic_bool *unwanted,
		       struct error *error)
{
	bool answered;
	int rc, status = 0;

	while (!(rc = check_wanted(unwanted, error)) &&
	       poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, CHECK_EVERY_MS) <= 0)
		;
	answered = !rc && recv(fd, reply, sizeof(*reply), 0) == sizeof(*reply);
	if (rc)
		kill(pid, SIGKILL);
	waitpid(pid, &status, 0);
	return rc || answered ? rc : explain_silence(status, reply, error);
}

static int ask(int header_fd, const struct luks_request *request, struct luks_reply *reply,
	       const atomic_bool *unwanted, struct error *error)
{
	size_t bytes = offsetof(struct luks_request, passphrase) + request->passphrase_bytes;
	int ends[2], rc;
	pid_t pid = 0;

	if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends))
		return fail(error, EIO, "Cannot make a socket for %s: %m.", program);
	if (send(ends[0], request, bytes, MSG_DONTWAIT) < 0)
		rc = fail(error, EIO, "Cannot send to %s: %m.", program);
	else
		rc = spawn(ends[1], header_fd, &pid, error);
	close(ends[1]);
	rc = rc ?: await_reply(pid, ends[0], reply, unwanted, error);
	close(ends[0]);
	return rc;
}

static bool take_turn(void)
{
	uint64_t deadline_ns = monotonic_ns() + CHECK_EVERY_MS * NS_PER_MS;
	struct timespec deadline = { deadline_ns / NS_PER_S, deadline_ns % NS_PER_S };

	return sem_clockwait(&turns, CLOCK_MONOTONIC, &deadline) == 0;
}

int unlocker_run(int header_fd, struct luks_request *request, struct luks_reply *reply,
		 const atomic_bool *unwanted, struct error *error)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int rc;

	pthread_once(&once, set_up);
	request->max_memory_bytes = memory_each;
	while (!take_turn())
		if (check_wanted(unwanted, error))
			return -ECANCELED;
	rc = ask(header_fd, request, reply, unwanted, error);
	sem_post(&turns);
	return rc;
}

/* --keep-config: the file follows every change. */
#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

#include "host/paths.h"
#include "plan.h"
#include "private.h"
#include "vscsi/secret.h"

#define RETRY_NS (2 * NS_PER_S)

static char *path, *lock_path;
static int claim = -1;

/* Under the control lock. */
static bool keeping, posted;
static struct workqueue workqueue;
static struct message reminder;

/* Taken before the control lock, so that an older state never replaces a newer one. */
static pthread_mutex_t writer = PTHREAD_MUTEX_INITIALIZER;
static char *written;
static uint64_t written_changes = UINT64_MAX;

static int take_claim(struct error *error)
{
	if (claim < 0)
		claim = path_lock(lock_path, error);
	return MIN(claim, 0);
}

int config_keep_claim(const char *file, struct error *error)
{
	int rc;

	/* The file is replaced, so a symbolic link must be followed first. */
	path = realpath(file, NULL) ?: path_absolute(file);
	lock_path = xasprintf("%s.lock", path);
	rc = take_claim(error);
	/*
	 * A full file system must not stop the start. Nothing is written until the lock is taken.
	 */
	return (rc == -ENOSPC || rc == -EDQUOT || rc == -EROFS) && access(path, F_OK) == 0 ? 0 : rc;
}

void config_keep_release(void)
{
	if (claim >= 0)
		path_unlock(lock_path, claim);
}

static void forget_written(void)
{
	if (written) /* the first is the operator's own text, which may hold keys */
		explicit_bzero(written, strlen(written));
	secret_wipe_registers();
	free(written);
	written = NULL;
}

/* Takes `text`. */
static int write_if_changed(char *text, struct error *error)
{
	int rc = 0;

	if (!written || strcmp(text, written) != 0)
		rc = take_claim(error) ?: file_replace(path, text, strlen(text), error);
	forget_written();
	if (rc)
		free(text);
	else
		written = text;
	return rc;
}

static int save(struct error *error)
{
	uint64_t changes;
	char *text;
	int rc = 0;

	pthread_mutex_lock(&writer);
	control_lock();
	changes = config_changes;
	text = keeping && changes != written_changes ? config_text() : NULL;
	control_unlock();
	if (text) {
		rc = write_if_changed(text, error);
		written_changes = rc ? UINT64_MAX : changes;
	}
	pthread_mutex_unlock(&writer);
	return rc;
}

int config_keep(struct error *error)
{
	if (!path || save(error) == 0)
		return 0;
	control_lock();
	config_keep_soon();
	control_unlock();
	return fail(
		error, EIO,
		"The change is made, but a restart would lose it. %s It is saved as soon as that "
		"is mended.",
		error->text);
}

bool config_is_kept(void)
{
	return path;
}

int config_keep_again(struct error *error)
{
	int rc;

	control_unlock();
	pthread_mutex_lock(&writer);
	forget_written();
	written_changes = UINT64_MAX;
	pthread_mutex_unlock(&writer);
	rc = save(error);
	control_lock();
	return rc ?: keeping ? 0 : fail(error, ECANCELED, "The daemon is stopping.");
}

static void keep_until_saved(struct message *message)
{
	struct error error;
	bool failed = false;

	control_lock();
	posted = false;
	control_unlock();
	while (save(&error)) {
		uint64_t retry_ns = monotonic_ns() + RETRY_NS;

		if (!failed)
			log_error("the configuration is not saved: %s", error.text);
		failed = true;
		control_lock();
		control_wait_deadline(&keeping, !keeping, retry_ns);
		control_unlock();
	}
}

void config_keep_soon(void)
{
	if (keeping && !posted) {
		posted = true;
		workqueue_post(&workqueue, &reminder, keep_until_saved);
	}
}

/* A failed write stops the start only if the file does not exist yet. */
int config_keep_start(struct error *error)
{
	struct printbuf *text = printbuf_new();
	bool exists = path && config_read_file(path, text, NULL) == 0;

	written = exists ? xstrdup(text->buf) : NULL;
	rpc_text_free(text);
	control_lock();
	keeping = path;
	if (exists)
		config_keep_soon();
	control_unlock();
	return exists ? 0 : save(error);
}

void config_keep_stop(void)
{
	struct error error;

	if (save(&error))
		log_error("the configuration is not saved: %s", error.text);
	control_lock();
	keeping = false;
	control_wake(&keeping);
	workqueue_drain(&workqueue);
	control_unlock();
}

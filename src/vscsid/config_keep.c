/* --keep-config: the file follows every change. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "config.h"
#include "paths.h"
#include "vscsi/reactor.h"

static char *path, *lock_path;
static int claim;

/* Under the control lock. */
static bool keeping, posted;
static struct strand strand;
static struct message reminder;

/* Taken before the control lock, so that an older state never replaces a newer. */
static pthread_mutex_t writer = PTHREAD_MUTEX_INITIALIZER;
static char *written;

int config_keep_claim(const char *file, struct error *error)
{
	/* The file is replaced, so a symbolic link must be followed first. */
	path = realpath(file, NULL) ?: path_absolute(file);
	lock_path = xasprintf("%s.lock", path);
	claim = path_lock(lock_path, error);
	return MIN(claim, 0);
}

void config_keep_release(void)
{
	if (path)
		path_unlock(lock_path, claim);
}

/* Takes `config`. */
static int write_if_changed(json_object *config, struct error *error)
{
	int style =
		JSON_C_TO_STRING_PRETTY | JSON_C_TO_STRING_SPACED | JSON_C_TO_STRING_NOSLASHESCAPE;
	char *text;
	int rc = 0;

	text = xasprintf("%s\n", json_object_to_json_string_ext(config, style));
	json_object_put(config);
	if (!written || strcmp(text, written) != 0)
		rc = file_replace(path, text, strlen(text), error);
	free(written);
	written = rc ? NULL : text;
	if (rc)
		free(text);
	return rc;
}

static int save(struct error *error)
{
	json_object *config;
	int rc;

	pthread_mutex_lock(&writer);
	control_lock();
	config = keeping ? config_snapshot() : NULL;
	control_unlock();
	rc = config ? write_if_changed(config, error) : 0;
	pthread_mutex_unlock(&writer);
	return rc;
}

int config_keep(struct error *error)
{
	if (!path || save(error) == 0)
		return 0;
	log_error("the configuration is not saved: %s", error->text);
	return fail(error, EIO,
		    "The change is made, but a restart would lose it. %s Mend that, and the next "
		    "change saves everything.",
		    error->text);
}

static void keep_now(struct message *message)
{
	struct error error;

	control_lock();
	posted = false;
	control_unlock();
	config_keep(&error);
}

void config_keep_soon(void)
{
	if (keeping && !posted) {
		posted = true;
		strand_post(&strand, &reminder, keep_now);
	}
}

int config_keep_start(struct error *error)
{
	control_lock();
	keeping = path;
	control_unlock();
	return save(error);
}

void config_keep_stop(void)
{
	control_lock();
	control_wait_until(strand_is_idle(&strand));
	keeping = false;
	control_unlock();
}

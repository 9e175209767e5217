#include "loss.h"

#include <stdlib.h>

#include "core.h"
#include "loss_record.h"
#include "marks.h"
#include "move_record.h"
#include "vscsi/bdev/loss.h"

#define RETRY_MS 1000

struct bdev_loss {
	struct bdev *bdev;
	_Atomic bool marked;
	bool interrupted;
	struct refcount refs;

	struct object_lock lock; /* for the fields below */
	struct loss_record record;
	struct loss_file file; /* has no path if there is no state folder */
	bool unsaved;	       /* the file lacks the mark */
	struct periodic *retry;
};

static const char *state_dir;

void bdev_set_state_dir(const char *path)
{
	state_dir = path;
	move_records_load(path);
}

const char *bdev_state_dir(void)
{
	return state_dir;
}

bool bdev_was_interrupted(const struct bdev *bdev)
{
	return bdev->loss && bdev->loss->interrupted;
}

bool bdev_has_lost_writes(const struct bdev *bdev)
{
	return bdev->loss && bdev->loss->marked;
}

/* ---- The file ---- */

static void claim(struct bdev_loss *loss)
{
	refcount_get(&loss->refs);
	object_lock(&loss->lock);
}

static void unclaim(struct bdev_loss *loss)
{
	object_unlock(&loss->lock);
	refcount_put(&loss->refs);
}

static int save(struct bdev_loss *loss, struct loss_record record, bool durable,
		struct error *error)
{
	int rc;

	WITHOUT_CONTROL_LOCK(
		rc = loss->file.path ? loss_record_write(&loss->file, &record, durable, error) : 0);
	return rc;
}

static void retry_saving(void *arg)
{
	struct bdev_loss *loss = arg;

	claim(loss);
	if (loss->unsaved && save(loss, loss->record, true, NULL) == 0) {
		loss->unsaved = false;
		log_notice("%s: the mark of lost writes is saved now", loss->bdev->name);
	}
	unclaim(loss);
}

static void save_mark(struct bdev_loss *loss)
{
	struct error error;

	loss->unsaved = save(loss, loss->record, true, &error) != 0;
	if (!loss->unsaved)
		return;
	log_error("%s: a restart would forget that writes were lost, until this is mended. %s",
		  loss->bdev->name, error.text);
	if (!loss->retry)
		loss->retry = periodic_start("loss_retry", RETRY_MS, retry_saving, loss);
}

static void save_use(struct bdev_loss *loss)
{
	struct error error;

	if (save(loss, loss->record, false, &error))
		log_warning("%s: writes that are lost during a restart may go unnoticed. %s",
			    loss->bdev->name, error.text);
}

/* ---- The state ---- */

static const char *describe(enum bdev_loss_cause cause)
{
	switch (cause) {
	case BDEV_LOSS_FAILED_FLUSH:
		return "A flush of its storage failed";
	case BDEV_LOSS_FAILED_WRITEBACK:
		return "Its file system failed to write data back around a crash of the daemon";
	case BDEV_LOSS_DRIVE_STOPPED:
		return "Its drive stopped without saving its cache";
	case BDEV_LOSS_POWER_CYCLE:
		return "Its drive lost power before the cache was flushed";
	default:
		return "Its record in the state folder is damaged, or from a later version";
	}
}

void bdev_loss_show(struct bdev *bdev)
{
	if (bdev_has_lost_writes(bdev))
		bdev_enter_state(bdev, BDEV_LOST_WRITES,
				 "%s, so completed writes may be lost and every flush fails. Check "
				 "the guests' data, then call bdev_accept_loss on '%s'.",
				 describe(bdev->loss->record.cause), bdev->name);
	else
		bdev_leave_state(bdev, BDEV_LOST_WRITES);
}

static void set_cause(struct bdev *bdev, enum bdev_loss_cause cause)
{
	bdev->loss->record.cause = cause;
	bdev->loss->marked = cause != BDEV_LOSS_NONE;
	bdev->loss->unsaved &= bdev->loss->marked;
	if (bdev->core)
		bdev_loss_show(bdev);
}

/* Several disks may serve one shared file. */
static void set_cause_of_storage(struct bdev *bdev, enum bdev_loss_cause cause)
{
	set_cause(bdev, cause);
	for (struct bdev *other = NULL; (other = bdev_next(other));)
		if (other->loss && uuid_compare(other->storage, bdev->storage) == 0)
			set_cause(other, cause);
}

/* ---- Marking and accepting ---- */

bool bdev_mark_loss(struct bdev *bdev, enum bdev_loss_cause cause)
{
	struct bdev_loss *loss = bdev->loss;

	if (!loss)
		return false;
	claim(loss);
	if (!loss->marked) {
		loss->record.cause = cause;
		save_mark(loss);
		set_cause_of_storage(bdev, cause);
	}
	unclaim(loss);
	return !loss->unsaved;
}

void bdev_note_power_cycles(struct bdev *bdev, uint64_t power_cycles)
{
	struct bdev_loss *loss = bdev->loss;

	if (!loss || bdev->read_only || loss->record.power_cycles == power_cycles)
		return;
	claim(loss);
	loss->record.power_cycles = power_cycles;
	save_use(loss);
	unclaim(loss);
}

static struct bdev *find_marked(struct bdev *bdev)
{
	struct bdev *marked = bdev_has_lost_writes(bdev) ? bdev : NULL, *base;

	for (unsigned i = 0; !marked && (base = bdev_base(bdev, i)); i++)
		marked = find_marked(base);
	return marked;
}

static int clear_mark(struct bdev *bdev, struct error *error)
{
	struct bdev_loss *loss = bdev->loss;
	struct loss_record cleared;
	int rc;

	claim(loss);
	if (bdev->driver->forget_loss)
		bdev->driver->forget_loss(bdev);
	cleared = loss->record;
	cleared.cause = BDEV_LOSS_NONE;
	rc = save(loss, cleared, true, error);
	if (rc == 0)
		set_cause_of_storage(bdev, BDEV_LOSS_NONE);
	unclaim(loss);
	return rc;
}

int bdev_accept_loss(struct bdev *bdev, struct error *error)
{
	struct bdev *marked = find_marked(bdev);

	if (!marked)
		return 0;
	/* The other splits of that device belong to other VMs, whose loss this would hide. */
	if (marked != bdev)
		return fail(
			error, EINVAL,
			"The writes were lost by '%s', under '%s'. Check all that is stacked on "
			"it, then accept the loss there.",
			marked->name, bdev->name);
	/* This collects the failures that the storage has yet to report, so they count too. */
	bdev_flush(bdev);
	return clear_mark(bdev, error);
}

/* ---- Marks that another daemon has made ---- */

/* Counts the unmarked shared storage under a device. With `found`, also lists it and holds it. */
static unsigned find_shared(struct bdev *bdev, struct bdev_loss **found)
{
	const struct bdev_mark_ops *marks = bdev->driver->marks;
	struct bdev_loss *loss = bdev->loss;
	unsigned count =
		loss && loss->file.path && !loss->marked && marks && marks->is_shared(bdev);
	struct bdev *base;

	if (count && found) {
		refcount_get(&loss->refs);
		*found = loss;
	}
	for (unsigned i = 0; (base = bdev_base(bdev, i)); i++)
		count += find_shared(base, found ? found + count : NULL);
	return count;
}

static void reread(struct bdev_loss *loss)
{
	struct loss_record record;
	struct error error;
	int rc;

	claim(loss);
	WITHOUT_CONTROL_LOCK(rc = loss_record_read(&loss->file, &record, &error));
	if (rc)
		log_error("%s: writes that another daemon lost may go unnoticed. %s",
			  loss->bdev->name, error.text);
	else if (record.cause != BDEV_LOSS_NONE && !loss->marked)
		set_cause_of_storage(loss->bdev, record.cause);
	unclaim(loss);
}

void bdev_reread_losses(struct bdev *const *bdevs, unsigned count)
{
	struct bdev_loss **found;
	unsigned total = 0;

	for (unsigned i = 0; i < count; i++)
		total += find_shared(bdevs[i], NULL);
	found = xalloc(total * sizeof(struct bdev_loss *));
	for (unsigned i = 0, listed = 0; i < count; i++)
		listed += find_shared(bdevs[i], found + listed);
	for (unsigned i = 0; i < total; i++) {
		reread(found[i]);
		refcount_put(&found[i]->refs);
	}
	free(found);
}

/* ---- Opening and closing ---- */

static int load(struct bdev_loss *loss, uuid_t boot_id, struct error *error)
{
	char text[UUID_STR_LEN] = "";
	int rc;

	control_unlock();
	file_read_line("/proc/sys/kernel/random/boot_id", text, sizeof(text));
	uuid_parse(text, boot_id);
	rc = loss_record_read(&loss->file, &loss->record, error);
	control_lock();
	/* A clean stop removes the record, and no guest outlives a reboot of the host. */
	loss->interrupted = !uuid_is_null(boot_id) && !uuid_compare(boot_id, loss->record.boot_id);
	loss->marked = loss->record.cause != BDEV_LOSS_NONE;
	return rc;
}

static bool has_lost_power(const struct bdev_loss *loss, uint64_t power_cycles)
{
	return loss->interrupted && power_cycles && loss->record.power_cycles &&
	       power_cycles != loss->record.power_cycles;
}

int bdev_loss_open(struct bdev *bdev, int storage_fd, uint64_t power_cycles, struct error *error)
{
	struct bdev_loss *loss = xalloc(sizeof(*loss));
	char storage[UUID_STR_LEN];
	uuid_t boot_id = { 0 };
	bool lost_power;
	int rc;

	*loss = (struct bdev_loss){ .bdev = bdev,
				    .record.cause = BDEV_LOSS_NONE,
				    .file.storage_fd = storage_fd };
	bdev->loss = loss;
	if (!state_dir)
		return 0;
	uuid_unparse_lower(bdev->storage, storage);
	loss->file.path = xasprintf("%s/writes/%s", state_dir, storage);
	rc = load(loss, boot_id, error);
	if (rc)
		return rc;

	lost_power = !loss->marked && has_lost_power(loss, power_cycles);
	uuid_copy(loss->record.boot_id, boot_id);
	loss->record.power_cycles = power_cycles;
	if (lost_power)
		bdev_mark_loss(bdev, BDEV_LOSS_POWER_CYCLE);
	else if (!bdev->read_only)
		save_use(loss);
	return 0;
}

void bdev_loss_close(struct bdev *bdev)
{
	struct bdev_loss *loss = bdev->loss;
	bool flushed;

	if (!loss)
		return;
	refcount_drain(&loss->refs);
	bdev->loss = NULL;
	if (loss->retry)
		periodic_stop(loss->retry);
	retry_saving(loss);

	/* A device that was registered has had its last flush, which worked or left a mark. */
	flushed = !loss->marked && (bdev->core || !loss->interrupted);
	if (flushed)
		WITHOUT_CONTROL_LOCK(loss_record_remove(&loss->file));
	free(loss->file.path);
	free(loss);
}

/*
 * Noticing that a disk's file has been deleted, moved or replaced. Each file system has a workqueue
 * that looks its paths up, so a hung one delays no other. inotify would miss other hosts' changes.
 */
#include <stdlib.h>
#include <unistd.h>

#include "file.h"

#define TICKS_PER_LOOKUP 2

struct file_system {
	dev_t device;
	unsigned users;
	struct workqueue workqueue;
	LIST_ENTRY(file_system) link;
};

static LIST_HEAD(, file_system) file_systems; /* Control */

static bool same_file(const struct stat *a, const struct stat *b)
{
	return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A failure that says nothing about the file leaves the last finding as it is. */
static enum file_place find_place(const struct file_disk *disk)
{
	struct stat at_path, ours;
	bool found = stat(disk->real_path, &at_path) == 0;

	if (found && same_file(&at_path, &disk->status))
		return FILE_AT_PATH;
	if (!found && errno != ENOENT && errno != ENOTDIR && errno != ESTALE)
		return disk->watch.place;
	if (fstat(disk->fd, &ours))
		return errno == ESTALE ? FILE_DELETED : disk->watch.place;
	/* overlayfs may renumber a file as it is opened for writing. */
	if (found && same_file(&at_path, &ours))
		return FILE_AT_PATH;
	return ours.st_nlink ? FILE_MOVED : FILE_DELETED;
}

static void look_up(struct message *message)
{
	struct file_disk *disk = container_of(message, struct file_disk, watch.message);

	disk->watch.place = find_place(disk);
	disk->watch.looking = false;
	control_wake(&disk->watch);
}

static void report(struct file_disk *disk, enum file_place place)
{
	if (place == FILE_AT_PATH)
		bdev_leave_state(&disk->bdev, BDEV_UNLINKED);
	else if (place == FILE_MOVED)
		bdev_enter_state(
			&disk->bdev, BDEV_UNLINKED,
			"Its file is no longer at %s, where the next start will look. Move "
			"it back, or create the disk again.",
			disk->real_path);
	else
		bdev_enter_state(
			&disk->bdev, BDEV_UNLINKED,
			"%s has been deleted or replaced, and the disk's data will be lost "
			"when it is closed. Pause its VMs and copy /proc/%d/fd/%d.",
			disk->real_path, getpid(), disk->fd);
}

static struct file_system *join_file_system(dev_t device)
{
	struct file_system *system;

	LIST_FOREACH(system, &file_systems, link)
		if (system->device == device)
			break;
	if (!system) {
		system = xalloc(sizeof(*system));
		system->device = device;
		LIST_INSERT_HEAD(&file_systems, system, link);
	}
	system->users++;
	return system;
}

void file_watch_tick(struct bdev *bdev)
{
	struct file_disk *disk = file_disk_of(bdev);
	struct file_watch *watch = &disk->watch;

	if (file_is_device(disk) || watch->looking)
		return;
	if (watch->reported != watch->place) {
		watch->reported = watch->place;
		report(disk, watch->reported);
	}
	if (watch->ticks++ % TICKS_PER_LOOKUP)
		return;
	if (!watch->system)
		watch->system = join_file_system(disk->status.st_dev);
	watch->looking = true;
	workqueue_post(&watch->system->workqueue, &watch->message, look_up);
}

void file_watch_stop(struct file_disk *disk)
{
	struct file_system *system = disk->watch.system;

	control_wait(&disk->watch, !disk->watch.looking);
	if (!system || --system->users)
		return;
	LIST_REMOVE(system, link);
	workqueue_drain(&system->workqueue);
	free(system);
}

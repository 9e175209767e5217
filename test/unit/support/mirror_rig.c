#include "mirror_rig.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct mirror_rig rig;

static char *paths[1 + RIG_MEMBERS];

static char *path_of(const uuid_t uuid)
{
	char name[UUID_STR_LEN];

	uuid_unparse_lower(uuid, name);
	return xasprintf("%s/mirrors/%s", rig.folder, name);
}

static bool create(unsigned present, struct bdev_mirror_config config)
{
	struct bdev *members[RIG_MEMBERS];

	config.name = "mirror";
	config.members = members;
	for (unsigned i = 0; i < rig.count; i++) {
		if (present & BIT(i))
			members[config.member_count++] = &rig.disks[i]->bdev;
		else
			config.missing = "another";
	}
	rig.bdev = bdev_mirror_create(&config, &rig.error);
	if (rig.bdev && bdev_mirror_is_new(rig.bdev)) {
		free(paths[0]);
		paths[0] = path_of(mirror_of(rig.bdev)->record.header.id);
	}
	return rig.bdev;
}

void rig_open(unsigned count, bool labelled, struct cut_disk_options options)
{
	static const uint8_t zeroes[RIG_BYTES];

	rig = (struct mirror_rig){ labelled, count, .folder = "/dev/shm/vscsi-mirror.XXXXXX" };
	assert(mkdtemp(rig.folder));
	bdev_set_state_dir(rig.folder);
	options.nblocks = rig_offset(RIG_BLOCKS) / RIG_BLOCK;
	for (unsigned i = 0; i < count; i++) {
		options.seed++;
		rig.disks[i] = cut_disk_create((char[]){ (char)('a' + i), 0 }, &options);
		paths[1 + i] = path_of(rig.disks[i]->bdev.storage);
	}
	cut_disk_poke(rig.disks[0], rig_offset(0), zeroes, sizeof(zeroes));
	assert(create(BIT(count) - 1, (struct bdev_mirror_config){
					      .labels = labelled ? BDEV_RAID_LABELS_OVERWRITE
								 : BDEV_RAID_LABELS_NONE,
					      .region_bytes = RIG_REGION_BLOCKS * RIG_BLOCK }));
	rig_await_jobs();
	rig_clean();
}

void rig_close(void)
{
	char *folder = xasprintf("%s/mirrors", rig.folder);

	rig_stop();
	rig_lose_folder();
	rmdir(folder);
	free(folder);
	assert(rmdir(rig.folder) == 0);
	for (unsigned i = 0; i <= rig.count; i++) {
		free(paths[i]);
		paths[i] = NULL;
	}
	bdev_delete_all();
	rig_set_timeout(BDEV_MIRROR_TIMEOUT_MS);
}

bool rig_start(unsigned present, bool force)
{
	return create(present, (struct bdev_mirror_config){
				       .labels = rig.labelled ? BDEV_RAID_LABELS_AUTO
							      : BDEV_RAID_LABELS_UNCHECKED,
				       .force = force });
}

void rig_stop(void)
{
	if (rig.bdev)
		bdev_delete(rig.bdev);
	rig.bdev = NULL;
}

void rig_lose_folder(void)
{
	for (unsigned i = 0; i <= rig.count; i++)
		unlink(paths[i]);
}

int rig_add(unsigned disk, enum bdev_mirror_consent consent)
{
	int rc;

	control_poll_until((rc = bdev_mirror_add(rig.bdev, &rig.disks[disk]->bdev, consent,
						 &rig.error)) != -EBUSY);
	return rc;
}

struct bdev_mirror_member rig_member(unsigned disk)
{
	struct bdev_mirror_member member;

	for (unsigned i = 0; bdev_mirror_member(rig.bdev, i, &member); i++)
		if (member.name && member.name[0] == (char)('a' + disk))
			return member;
	return (struct bdev_mirror_member){ .state = BDEV_MEMBER_REMOVED, .reason = "" };
}

static uint64_t running_job(void)
{
	for (const struct job_info *job = NULL; (job = job_next(job));)
		if (job->state == JOB_RUNNING)
			return job->id;
	return 0;
}

void rig_await_jobs(void)
{
	uint64_t job;

	workqueue_drain(&mirror_of(rig.bdev)->urgent_work);
	while ((job = running_job()))
		job_wait(job);
}

void rig_clean(void)
{
	mirror_clean(mirror_of(rig.bdev));
	mirror_clean(mirror_of(rig.bdev));
}

void rig_set_timeout(uint32_t timeout_ms)
{
	struct bdev_mirror_options options = bdev_mirror_get_options();

	options.timeout_ms = timeout_ms;
	bdev_mirror_set_options(&options);
}

uint64_t rig_offset(uint64_t lba)
{
	return (rig.labelled ? MiB : 0) + lba * RIG_BLOCK;
}

bool rig_disks_agree(unsigned disks)
{
	static uint8_t first[RIG_BYTES], other[RIG_BYTES];
	bool same = true;

	cut_disk_peek(rig.disks[__builtin_ctz(disks)], rig_offset(0), first, RIG_BYTES);
	FOR_EACH_SLOT(i, disks) {
		cut_disk_peek(rig.disks[i], rig_offset(0), other, RIG_BYTES);
		same &= memcmp(first, other, RIG_BYTES) == 0;
	}
	return same;
}

/* ---- Images ---- */

static void read_files(struct rig_file *files)
{
	for (unsigned i = 0; i <= (rig.labelled ? 0 : rig.count); i++) {
		int fd = open(paths[i], O_RDONLY);

		files[i].bytes = fd < 0 ? -1 : read(fd, files[i].content, RECORD_AREA_BYTES);
		close_if_open(fd);
	}
}

static bool files_equal(const struct rig_file *a, const struct rig_file *b)
{
	for (unsigned i = 0; i <= (rig.labelled ? 0 : rig.count); i++)
		if (a[i].bytes != b[i].bytes ||
		    memcmp(a[i].content, b[i].content, MAX(a[i].bytes, 0)) != 0)
			return false;
	return true;
}

/* The mirror may be writing the files, so they are read until they are of one moment. */
struct rig_image *rig_take_image(enum cut_kind kind, uint64_t seed)
{
	static struct rig_file again[1 + RIG_MEMBERS];
	struct rig_image *image = malloc(sizeof(*image));

	assert(image);
	cut_disks_lock();
	for (unsigned i = 0; i < RIG_MEMBERS; i++)
		image->disks[i] =
			i < rig.count ? cut_disk_image(rig.disks[i], kind, seed + i) : NULL;
	do {
		read_files(image->files);
		read_files(again);
	} while (!files_equal(image->files, again));
	cut_disks_unlock();
	return image;
}

void rig_load_image(const struct rig_image *image)
{
	for (unsigned i = 0; i < rig.count; i++)
		cut_disk_load(rig.disks[i], cut_image_copy(image->disks[i], CUT_KILL, 0));
	rig_lose_folder();
	for (unsigned i = 0; i <= (rig.labelled ? 0 : rig.count); i++)
		if (image->files[i].bytes >= 0)
			assert(!file_replace(paths[i], image->files[i].content,
					     image->files[i].bytes, NULL));
}

void rig_free_image(struct rig_image *image)
{
	for (unsigned i = 0; i < RIG_MEMBERS; i++)
		cut_image_free(image->disks[i]);
	free(image);
}

#include "mirror_bed.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

struct mirror_bed bed;

static char *paths[1 + BED_MEMBERS];

static char *path_of(const uuid_t uuid)
{
	char name[UUID_STR_LEN];

	uuid_unparse_lower(uuid, name);
	return xasprintf("%s/mirrors/%s", bed.folder, name);
}

static bool create(unsigned present, struct bdev_mirror_config config)
{
	struct bdev *members[BED_MEMBERS];

	config.name = "mirror";
	config.members = members;
	for (unsigned i = 0; i < bed.count; i++) {
		if (present & BIT(i))
			members[config.member_count++] = &bed.disks[i]->bdev;
		else
			config.missing = "another";
	}
	bed.bdev = bdev_mirror_create(&config, &bed.error);
	if (bed.bdev && bdev_mirror_is_new(bed.bdev)) {
		free(paths[0]);
		paths[0] = path_of(mirror_of(bed.bdev)->record.header.id);
	}
	return bed.bdev;
}

void bed_open(unsigned count, bool labelled, struct cut_disk_options options)
{
	static const uint8_t zeroes[BED_BYTES];

	bed = (struct mirror_bed){ labelled, count, .folder = "/dev/shm/vscsi-mirror.XXXXXX" };
	assert(mkdtemp(bed.folder));
	bdev_set_state_dir(bed.folder);
	options.nblocks = bed_offset(BED_BLOCKS) / BED_BLOCK;
	for (unsigned i = 0; i < count; i++) {
		options.seed++;
		bed.disks[i] = cut_disk_create((char[]){ (char)('a' + i), 0 }, &options);
		paths[1 + i] = path_of(bed.disks[i]->bdev.storage);
	}
	cut_disk_poke(bed.disks[0], bed_offset(0), zeroes, sizeof(zeroes));
	assert(create(BIT(count) - 1, (struct bdev_mirror_config){
					      .labels = labelled ? BDEV_RAID_LABELS_OVERWRITE
								 : BDEV_RAID_LABELS_NONE,
					      .region_bytes = BED_REGION_BLOCKS * BED_BLOCK }));
	bed_await_jobs();
	bed_clean();
}

void bed_close(void)
{
	char *folder = xasprintf("%s/mirrors", bed.folder);

	bed_stop();
	bed_lose_folder();
	rmdir(folder);
	free(folder);
	assert(rmdir(bed.folder) == 0);
	for (unsigned i = 0; i <= bed.count; i++) {
		free(paths[i]);
		paths[i] = NULL;
	}
	bdev_delete_all();
	bed_set_timeout(BDEV_MIRROR_TIMEOUT_MS);
}

bool bed_start(unsigned present, bool force)
{
	return create(present, (struct bdev_mirror_config){
				       .labels = bed.labelled ? BDEV_RAID_LABELS_AUTO
							      : BDEV_RAID_LABELS_UNCHECKED,
				       .force = force });
}

void bed_stop(void)
{
	if (bed.bdev)
		bdev_delete(bed.bdev);
	bed.bdev = NULL;
}

void bed_lose_folder(void)
{
	for (unsigned i = 0; i <= bed.count; i++)
		unlink(paths[i]);
}

int bed_add(unsigned disk, enum bdev_mirror_consent consent)
{
	int rc;

	control_poll_until((rc = bdev_mirror_add(bed.bdev, &bed.disks[disk]->bdev, consent,
						 &bed.error)) != -EBUSY);
	return rc;
}

struct bdev_mirror_member bed_member(unsigned disk)
{
	struct bdev_mirror_member member;

	for (unsigned i = 0; bdev_mirror_member(bed.bdev, i, &member); i++)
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

void bed_await_jobs(void)
{
	uint64_t job;

	workqueue_drain(&mirror_of(bed.bdev)->urgent_work);
	while ((job = running_job()))
		job_wait(job);
}

void bed_clean(void)
{
	mirror_clean(mirror_of(bed.bdev));
	mirror_clean(mirror_of(bed.bdev));
}

void bed_set_timeout(uint32_t timeout_ms)
{
	struct bdev_mirror_options options = bdev_mirror_get_options();

	options.timeout_ms = timeout_ms;
	bdev_mirror_set_options(&options);
}

uint64_t bed_offset(uint64_t lba)
{
	return (bed.labelled ? MiB : 0) + lba * BED_BLOCK;
}

bool bed_disks_agree(unsigned disks)
{
	static uint8_t first[BED_BYTES], other[BED_BYTES];
	bool same = true;

	cut_disk_peek(bed.disks[__builtin_ctz(disks)], bed_offset(0), first, BED_BYTES);
	FOR_EACH_SLOT(i, disks) {
		cut_disk_peek(bed.disks[i], bed_offset(0), other, BED_BYTES);
		same &= memcmp(first, other, BED_BYTES) == 0;
	}
	return same;
}

/* ---- Images ---- */

static void read_files(struct bed_file *files)
{
	for (unsigned i = 0; i <= (bed.labelled ? 0 : bed.count); i++) {
		int fd = open(paths[i], O_RDONLY);

		files[i].bytes = fd < 0 ? -1 : read(fd, files[i].content, RECORD_AREA_BYTES);
		close_if_open(fd);
	}
}

static bool files_equal(const struct bed_file *a, const struct bed_file *b)
{
	for (unsigned i = 0; i <= (bed.labelled ? 0 : bed.count); i++)
		if (a[i].bytes != b[i].bytes ||
		    memcmp(a[i].content, b[i].content, MAX(a[i].bytes, 0)) != 0)
			return false;
	return true;
}

/* The mirror may be writing the files, so they are read until they are of one moment. */
struct bed_image *bed_take_image(enum cut_kind kind, uint64_t seed)
{
	static struct bed_file again[1 + BED_MEMBERS];
	struct bed_image *image = malloc(sizeof(*image));

	assert(image);
	cut_disks_lock();
	for (unsigned i = 0; i < BED_MEMBERS; i++)
		image->disks[i] =
			i < bed.count ? cut_disk_image(bed.disks[i], kind, seed + i) : NULL;
	do {
		read_files(image->files);
		read_files(again);
	} while (!files_equal(image->files, again));
	cut_disks_unlock();
	return image;
}

void bed_load_image(const struct bed_image *image)
{
	for (unsigned i = 0; i < bed.count; i++)
		cut_disk_load(bed.disks[i], cut_image_copy(image->disks[i], CUT_KILL, 0));
	bed_lose_folder();
	for (unsigned i = 0; i <= (bed.labelled ? 0 : bed.count); i++)
		if (image->files[i].bytes >= 0)
			assert(!file_replace(paths[i], image->files[i].content,
					     image->files[i].bytes, NULL));
}

void bed_free_image(struct bed_image *image)
{
	for (unsigned i = 0; i < BED_MEMBERS; i++)
		cut_image_free(image->disks[i]);
	free(image);
}

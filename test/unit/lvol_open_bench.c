/*
 * Times the opening of a full store with 1,000 volumes, and measures its memory.
 *
 *   lvol_open_bench FILE [TiB]
 *
 * It creates FILE as a sparse file, and removes it afterwards. Only its
 * metadata is written. The records are in random order, as in a store that has long been in use.
 */
#include <fcntl.h>
#include <inttypes.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "bdev/lvol/format.h"
#include "support/lvol_rig.h"
#include "support/unit.h"
#include "vscsi/bdev/file.h"

#define VOLUMES	   1000
#define RUN_BLOCKS 256

static struct bdev *create_base(uint64_t bytes, const char *path)
{
	int fd = open(path, O_WRONLY | O_CREAT | O_EXCL, 0600);

	MUST(fd < 0 || ftruncate(fd, bytes) || close(fd));
	return MUST_GET(bdev_file_create(&(struct bdev_file_config){ .name = "base", .path = path },
					 &rig_error));
}

static void transfer(struct bdev *base, enum bdev_op op, uint64_t offset, void *data,
		     uint32_t bytes)
{
	struct iovec segment;
	struct bdev_io io = { .op = op,
			      .lba = offset / base->block_size,
			      .nblocks = bytes / base->block_size,
			      .data = io_vec_over(&segment, data, bytes) };

	WITHOUT_CONTROL_LOCK(MUST(bdev_submit_and_wait(base, &io)));
}

static uint32_t *shuffle(uint32_t count)
{
	uint32_t *order = xalloc(count * sizeof(*order));

	for (uint32_t i = 0; i < count; i++) {
		uint32_t other = unit_random(i + 1);

		order[i] = order[other];
		order[other] = i;
	}
	return order;
}

static void fill_map(struct bdev *base, const struct superblock *super)
{
	uint32_t count = format_data_clusters(super), *order = shuffle(count), next = 0;
	uint32_t first_cluster = super->clusters - count, end = format_table_blocks(super);
	struct sector *sectors =
		MUST_GET(mem_reserve(RUN_BLOCKS * (size_t)BLOCK_BYTES, &rig_error));

	for (uint32_t block = super->catalog_blocks, run; next < count; block += run) {
		run = MIN(RUN_BLOCKS, end - block);
		memset(sectors, 0, run * (size_t)BLOCK_BYTES);
		for (uint32_t i = 0; i < run * RECORDS_PER_BLOCK && next < count; i++, next++)
			sectors[i / RECORDS_PER_SECTOR].records[i % RECORDS_PER_SECTOR] =
				(struct stored_record){ UINT64_MAX, UINT64_MAX,
							1 + order[next] % VOLUMES,
							order[next] / VOLUMES,
							first_cluster + next };
		for (uint32_t i = 0; i < run; i++)
			format_seal_block(super, block + i, 1,
					  sectors + (size_t)i * SECTORS_PER_BLOCK);
		for (unsigned copy = 0; copy < COPIES; copy++)
			transfer(base, BDEV_WRITE, format_block_offset(super, block, copy), sectors,
				 run * BLOCK_BYTES);
	}
	mem_unreserve(sectors, RUN_BLOCKS * (size_t)BLOCK_BYTES);
	free(order);
}

static void make_store(struct bdev *base)
{
	struct lvol_store *store = MUST_GET(lvol_store_create(
		base, &(struct lvol_store_config){ .name = "store" }, &rig_error));
	uint64_t clusters = howmany(rig_store_info(store).total_clusters, VOLUMES);
	struct superblock *super = MUST_GET(mem_reserve(BLOCK_BYTES, &rig_error));

	for (unsigned i = 0; i < VOLUMES; i++) {
		char name[16];

		snprintf(name, sizeof(name), "v%u", i);
		rig_create(store, name, clusters * LVOL_DEFAULT_CLUSTER_BYTES, true);
	}
	lvol_store_close(store);
	transfer(base, BDEV_READ, 0, super, BLOCK_BYTES);
	fill_map(base, super);
	mem_unreserve(super, BLOCK_BYTES);
}

static double resident_mib(void)
{
	char text[128];

	MUST(!file_read_line("/proc/self/statm", text, sizeof(text)));
	return strtod(strchr(text, ' '), NULL) * PAGE_BYTES / MiB;
}

int main(int argc, char **argv)
{
	uint64_t tib = argc > 2 ? strtoull(argv[2], NULL, 10) : 16, began_ns;
	const char *path = argv[1];
	struct lvol_store *store;
	struct bdev *base;
	double before_mib;

	if (!path) {
		fprintf(stderr, "Usage: lvol_open_bench FILE [TiB]\n");
		return 2;
	}
	unit_start_reactors();
	control_lock();
	base = create_base(tib * 1024 * GiB - MiB, path); /* ext4's limit is just under 16 TiB */
	make_store(base);
	malloc_trim(0);
	before_mib = resident_mib();
	began_ns = monotonic_ns();
	store = rig_open_store(base);
	printf("Opened, claimed and published %" PRIu64
	       " TiB in %.3f s, with %.1f MiB of RAM a TiB.\n",
	       tib, (double)(monotonic_ns() - began_ns) / NS_PER_S,
	       (resident_mib() - before_mib) / tib);
	MUST(rig_store_info(store).free_clusters != 0 || rig_store_info(store).volumes != VOLUMES);
	bdev_delete_all();
	control_unlock();
	reactors_stop();
	return unlink(path) != 0;
}

/* Reading a file in memory without waiting. */
#include "vscsi/resident_map.h"

#include <fcntl.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/unit.h"

#define PAGES 100 /* a whole group of the bitmap, and a part of one */

static uint8_t content[PAGES][PAGE_BYTES];
static struct resident_map *map;
static int fd;

static bool can_read(unsigned page)
{
	uint8_t copy[PAGE_BYTES];
	struct iovec segment;
	struct io_vec to = io_vec_over(&segment, copy, sizeof(copy));

	if (!resident_map_read(map, page * PAGE_BYTES, &to))
		return false;
	CU_ASSERT(memcmp(copy, content[page], PAGE_BYTES) == 0);
	return true;
}

static void fill(unsigned page)
{
	resident_map_fill(map, page * PAGE_BYTES, PAGE_BYTES);
}

static void punch(unsigned page)
{
	CU_ASSERT_FATAL(fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, page * PAGE_BYTES,
				  PAGE_BYTES) == 0);
}

static void begin(void)
{
	fd = memfd_create("file", 0);
	unit_random_fill(content, sizeof(content));
	CU_ASSERT_FATAL(write(fd, content, sizeof(content)) == sizeof(content));
	map = resident_map_open(fd, sizeof(content));
	CU_ASSERT_PTR_NOT_NULL_FATAL(map);
}

static void end(void)
{
	resident_map_close(map);
	close(fd);
}

static void one_miss_fills_its_neighbours(void)
{
	begin();
	fill(70);
	for (unsigned page = 0; page < PAGES; page++)
		CU_ASSERT_EQUAL(can_read(page), page >= 64);
	end();
}

static void every_page_between_holes_can_be_filled(void)
{
	begin();
	for (unsigned page = 3; page < PAGES; page += 10)
		punch(page);
	for (unsigned page = PAGES; page--;)
		fill(page);
	for (unsigned page = 0; page < PAGES; page++)
		CU_ASSERT_EQUAL(can_read(page), page % 10 != 3);
	end();
}

static void a_hole_raises_one_signal_at_most(void)
{
	struct sigaction handler;

	begin();
	fill(5);
	punch(5);
	CU_ASSERT_FALSE(can_read(5));
	fill(5);
	sigaction(SIGBUS, &(struct sigaction){ .sa_handler = SIG_DFL }, &handler);
	CU_ASSERT_FALSE(can_read(5));
	sigaction(SIGBUS, &handler, NULL);

	CU_ASSERT(pwrite(fd, content[5], PAGE_BYTES, 5 * PAGE_BYTES) == PAGE_BYTES);
	fill(5);
	CU_ASSERT_TRUE(can_read(5));
	end();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(one_miss_fills_its_neighbours),
		TEST(every_page_between_holes_can_be_filled),
		TEST(a_hole_raises_one_signal_at_most),
		CU_TEST_INFO_NULL,
	};

	return unit_main("resident_map", tests);
}

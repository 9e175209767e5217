/* The drives' address space. Nothing is at these addresses, so huge ranges cost nothing. */
#include <pthread.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

#include "support/iommu_model.h"
#include "support/unit.h"

static uint8_t *const memory = (uint8_t *)0x7e0000000000;
static struct error error;

static void addresses_come_from_the_iommus_ranges(void)
{
	uint64_t first, second, third;

	CU_ASSERT_FATAL(iommu_model_join(&error) == 0);
	CU_ASSERT(dma_map(memory, 4096, &first, &error) == 0 && first == 0x100000000);
	CU_ASSERT(dma_map(memory, 200 * MiB, &second, &error) == 0 && second == 0x100200000);
	CU_ASSERT(iommu_model_translate(second + 199 * MiB, 4096) == memory + 199 * MiB);
	CU_ASSERT_PTR_NULL(iommu_model_translate(first + 4096, 1));

	CU_ASSERT_EQUAL(dma_map(memory, 508 * GiB, &third, &error), -ENOSPC);
	CU_ASSERT_PTR_NOT_NULL(strstr(error.text, "no 520192 MiB of addresses left"));
	CU_ASSERT_EQUAL(dma_map(memory + 1, 4096, &third, &error), -EINVAL);

	dma_unmap(first, 4096);
	CU_ASSERT(dma_map(memory, 8192, &third, &error) == 0 && third == first);
	dma_unmap(second, 200 * MiB);
	dma_unmap(third, 8192);
	CU_ASSERT_EQUAL(iommu_model.pinned_bytes, 0);
	iommu_model_leave();
}

static void mappings_outlive_every_drive(void)
{
	uint64_t early, late;

	CU_ASSERT_FATAL(iommu_model_join(&error) == 0);
	CU_ASSERT(dma_map(memory, 100 * MiB, &early, &error) == 0);
	iommu_model_leave();
	CU_ASSERT(dma_map(memory + GiB, 4096, &late, &error) == 0);
	CU_ASSERT_PTR_NULL(iommu_model_translate(early, 1));

	CU_ASSERT_FATAL(iommu_model_join(&error) == 0);
	CU_ASSERT(iommu_model_translate(early + 99 * MiB, 1) == memory + 99 * MiB);
	CU_ASSERT(iommu_model_translate(late, 1) == memory + GiB);
	iommu_model_leave();
	dma_unmap(early, 100 * MiB);
	dma_unmap(late, 4096);
}

static void an_iommu_that_cannot_reach_a_mapping_is_refused(void)
{
	uint64_t iova;

	CU_ASSERT(dma_map(memory, 2 * GiB, &iova, &error) == 0);
	iommu_model.ranges[1].last = 5 * GiB - 1;
	CU_ASSERT_EQUAL(iommu_model_join(&error), -ERANGE);
	iommu_model.ranges[1].last = 512 * GiB - 1;
	dma_unmap(iova, 2 * GiB);
}

static void the_locked_memory_limit_is_named(void)
{
	uint64_t iova;

	CU_ASSERT_FATAL(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ 65536, 65536 }) == 0);
	CU_ASSERT_FATAL(iommu_model_join(&error) == 0);
	iommu_model.limit_bytes = 150 * MiB;
	CU_ASSERT_EQUAL(dma_map(memory, 200 * MiB, &iova, &error), -ENOMEM);
	CU_ASSERT_PTR_NOT_NULL(strstr(error.text, "locked-memory limit is 64 KiB"));
	CU_ASSERT_PTR_NOT_NULL(strstr(error.text, "ulimit -l"));
	CU_ASSERT_EQUAL(iommu_model.pinned_bytes, 0);
	iommu_model.limit_bytes = SIZE_MAX;
	iommu_model_leave();
}

static _Atomic bool hurry, huge_is_mapped;

static void dawdle(void *address)
{
	if (!hurry)
		usleep(100000);
}

static void *map_huge(void *iova)
{
	huge_is_mapped = dma_map(memory, 48 * GiB, iova, NULL) == 0;
	return NULL;
}

static void a_huge_mapping_holds_up_no_other(void)
{
	uint64_t huge, small;
	pthread_t thread;

	CU_ASSERT_FATAL(iommu_model_join(&error) == 0);
	iommu_model.before_map = dawdle;
	pthread_create(&thread, NULL, map_huge, &huge);
	control_poll_until(iommu_model.pinned_bytes);
	CU_ASSERT(dma_map(memory + 64 * GiB, 4096, &small, &error) == 0);
	dma_unmap(small, 4096);
	CU_ASSERT(iommu_model.pinned_bytes < 48 * GiB);

	hurry = true;
	pthread_join(thread, NULL);
	CU_ASSERT(huge_is_mapped && iommu_model.pinned_bytes == 48 * GiB);
	dma_unmap(huge, 48 * GiB);
	iommu_model_leave();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(addresses_come_from_the_iommus_ranges),
		TEST(mappings_outlive_every_drive),
		TEST(an_iommu_that_cannot_reach_a_mapping_is_refused),
		TEST(the_locked_memory_limit_is_named),
		TEST(a_huge_mapping_holds_up_no_other),
		CU_TEST_INFO_NULL,
	};

	return unit_main("dma", tests);
}

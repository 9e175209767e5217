/* PRP lists and SGLs, spelled out. */
#include <string.h>

#include "nvme/pcie/data_pointer.h"
#include "support/unit.h"

#define LIST_IOVA 0x500000400

static uint8_t memory[2 * MiB] __attribute__((aligned(4096)));
static struct mem_region regions[] = {
	{ .host = memory, .bytes = MiB, .iova = 0x100000000 },
	{ .host = memory + MiB, .bytes = MiB, .iova = 0x7000000000 },
};
static const struct mem_table table = { .dma_ready = true, .count = 2, .regions = regions };

static struct nvme_command command;
static uint64_t list[NVME_LIST_BYTES / 8 + 1];

/* Takes pairs of an offset and a length. */
#define DESCRIBE(...)                                                                              \
	describe((size_t[]){ __VA_ARGS__ }, ARRAY_SIZE(((size_t[]){ __VA_ARGS__ })) / 2)
#define LIST_IS(...)                                                                               \
	(memcmp(list, (uint64_t[]){ __VA_ARGS__, 0 }, sizeof((uint64_t[]){ __VA_ARGS__, 0 })) == 0)

static void describe(const size_t *pairs, uint32_t count)
{
	struct iovec segments[NVME_MAX_SGL_SEGMENTS];
	struct io_vec data = { .iov = segments, .count = count, .mem = &table };

	for (uint32_t i = 0; i < count; i++) {
		segments[i] = (struct iovec){ memory + pairs[2 * i], pairs[2 * i + 1] };
		data.bytes += pairs[2 * i + 1];
	}
	memset(&command, 0, sizeof(command));
	memset(list, 0, sizeof(list));
	nvme_describe(&command, &data, &(struct nvme_list){ list, LIST_IOVA });
}

static bool pointer_is(uint8_t flags, uint64_t first, uint64_t second)
{
	return command.flags == flags && command.prp[0] == first && command.prp[1] == second;
}

static void one_page_needs_one_prp(void)
{
	DESCRIBE(0x3000, 4096);
	CU_ASSERT(pointer_is(0, 0x100003000, 0));
	DESCRIBE(MiB + 0xe00, 512);
	CU_ASSERT(pointer_is(0, 0x7000000e00, 0));
}

static void the_second_prp_is_data_for_two_pages(void)
{
	DESCRIBE(0x3000, 8192);
	CU_ASSERT(pointer_is(0, 0x100003000, 0x100004000));
	DESCRIBE(0x3ffc, 512);
	CU_ASSERT(pointer_is(0, 0x100003ffc, 0x100004000));
	DESCRIBE(0x3c38, 968, MiB, 3128);
	CU_ASSERT(pointer_is(0, 0x100003c38, 0x7000000000));
}

static void three_pages_need_a_list(void)
{
	DESCRIBE(0x3004, 8192);
	CU_ASSERT(pointer_is(0, 0x100003004, LIST_IOVA));
	CU_ASSERT(LIST_IS(0x100004000, 0x100005000));
	DESCRIBE(0x9800, 2048, MiB + 0x2000, 8192, 0x1000, 512);
	CU_ASSERT(pointer_is(0, 0x100009800, LIST_IOVA));
	CU_ASSERT(LIST_IS(0x7000002000, 0x7000003000, 0x100001000));
}

static void the_longest_transfer_just_fills_the_list(void)
{
	DESCRIBE(4, NVME_MAX_TRANSFER_BYTES);
	CU_ASSERT(pointer_is(0, 0x100000004, LIST_IOVA));
	CU_ASSERT(list[0] == 0x100001000 && list[127] == 0x100080000 && list[128] == 0);
}

static void an_odd_address_needs_an_sgl(void)
{
	DESCRIBE(0x3001, 512);
	CU_ASSERT(pointer_is(0x40, 0x100003001, 512));
}

static void segments_that_meet_inside_a_page_need_an_sgl(void)
{
	DESCRIBE(0x3000, 968, MiB, 3128);
	CU_ASSERT(pointer_is(0x40, LIST_IOVA, 0x3000000000000020));
	CU_ASSERT(LIST_IS(0x100003000, 968, 0x7000000000, 3128));
	DESCRIBE(0x3000, 4096, 0x5000, 4096, 0x8200, 512);
	CU_ASSERT(pointer_is(0x40, LIST_IOVA, 0x3000000000000030));
	CU_ASSERT(LIST_IS(0x100003000, 4096, 0x100005000, 4096, 0x100008200, 512));
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(one_page_needs_one_prp),
		TEST(the_second_prp_is_data_for_two_pages),
		TEST(three_pages_need_a_list),
		TEST(the_longest_transfer_just_fills_the_list),
		TEST(an_odd_address_needs_an_sgl),
		TEST(segments_that_meet_inside_a_page_need_an_sgl),
		CU_TEST_INFO_NULL,
	};

	return unit_main("nvme_data_pointer", tests);
}

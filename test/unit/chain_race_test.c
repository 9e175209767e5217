/*
 * A guest changes a descriptor while its chain is being read. No thread could be sure to hit that
 * moment, so each access to the table traps, and the change is tried after every one of them.
 */
#include <stdlib.h>
#include <sys/mman.h>

#include "support/trap.h"
#include "support/unit.h"
#include "vhost/ring/vq.h"

#define GUEST_BYTES (2 * PAGE_BYTES) /* the table's page, and one for buffers */
#define CHAIN	    3

static const struct vring_desc sound[] = {
	{ PAGE_BYTES, 51, VRING_DESC_F_NEXT, 1 },
	{ PAGE_BYTES + 512, 108, VRING_DESC_F_WRITE | VRING_DESC_F_NEXT, 2 },
	{ PAGE_BYTES + 1024, 512, VRING_DESC_F_WRITE, 0 },
	{ 0, CHAIN * sizeof(struct vring_desc), VRING_DESC_F_INDIRECT, 0 }, /* of those above */
};

/* Each makes a chain that must be refused, or changes nothing that counts. */
static const struct change {
	size_t offset;
	uint16_t value;
} changes[] = {
	{ offsetof(struct vring_desc, addr) + 4, 1 },
	{ offsetof(struct vring_desc, len) + 2, 1 },
	{ offsetof(struct vring_desc, flags), VRING_DESC_F_INDIRECT | VRING_DESC_F_NEXT },
	{ offsetof(struct vring_desc, next), 0xffff },
};

static uint8_t *guest;
static volatile struct {
	size_t offset;
	uint16_t value;
	unsigned accesses_left; /* until the change is made */
} race;

static void before_access(void *address)
{
	if ((uintptr_t)address - (uintptr_t)guest >= PAGE_BYTES)
		abort();
	mprotect(guest, PAGE_BYTES, PROT_READ | PROT_WRITE);
}

static void after_access(void)
{
	if (--race.accesses_left)
		mprotect(guest, PAGE_BYTES, PROT_NONE);
	else
		*(uint16_t *)(guest + race.offset) = race.value;
}

static bool is_the_sound_chain(const struct vq_request *request)
{
	bool same = request->end == request->segments + CHAIN &&
		    request->writable == request->segments + 1 &&
		    request->readable_bytes == sound[0].len &&
		    request->writable_bytes == sound[1].len + sound[2].len;

	for (unsigned i = 0; same && i < CHAIN; i++)
		same = request->segments[i].iov_base == guest + sound[i].addr &&
		       request->segments[i].iov_len == sound[i].len;
	return same;
}

/* Whether the chain was taken. If so, it must be as it was before the change. */
static bool read_chain(uint16_t head)
{
	struct mem_region region = { .bytes = GUEST_BYTES, .host = guest };
	struct mem_table mem = { .count = 1, .regions = &region };
	struct vq vq = { .config = { .mem = &mem,
				     .descriptors = (struct vring_desc *)guest,
				     .size = ARRAY_SIZE(sound),
				     .error_fd = -1,
				     .name = "race" } };
	struct iovec segments[VQ_INLINE_SEGMENTS];
	struct vq_request request = { .segments = segments,
				      .limit = segments + ARRAY_SIZE(segments),
				      .head = head };
	bool taken;

	memcpy(guest, sound, sizeof(sound));
	mprotect(guest, PAGE_BYTES, PROT_NONE);
	taken = vq_read_chain(&vq, &request);
	mprotect(guest, PAGE_BYTES, PROT_READ | PROT_WRITE);
	CU_ASSERT(taken ? is_the_sound_chain(&request) : vq.broken);
	return taken;
}

/* Returns how often the chain was refused. */
static unsigned change_after_each_access(uint16_t head, size_t offset, uint16_t value)
{
	unsigned refusals = 0, accesses = 0;

	do {
		race.offset = offset;
		race.value = value;
		race.accesses_left = ++accesses;
		refusals += !read_chain(head);
	} while (!race.accesses_left);
	CU_ASSERT(accesses > CHAIN);
	return refusals;
}

static void change_each_field(uint16_t head)
{
	unsigned refusals = 0;

	for (size_t at = 0; at < sizeof(sound); at += sizeof(*sound))
		for (unsigned i = 0; i < ARRAY_SIZE(changes); i++)
			refusals += change_after_each_access(head, at + changes[i].offset,
							     changes[i].value);
	CU_ASSERT(refusals > 0);
}

static void a_direct_chain_is_refused_or_taken_as_it_was(void)
{
	change_each_field(0);
}

static void an_indirect_chain_is_refused_or_taken_as_it_was(void)
{
	change_each_field(CHAIN);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(a_direct_chain_is_refused_or_taken_as_it_was),
		TEST(an_indirect_chain_is_refused_or_taken_as_it_was),
		CU_TEST_INFO_NULL,
	};

	guest = mmap(NULL, GUEST_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	trap_accesses(before_access, after_access);
	return unit_main("chain_race", tests);
}

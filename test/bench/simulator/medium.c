/*
 * The start of the drive, which keeps what is written to it. SPDK reads its volumes' metadata back.
 */
#include <string.h>

#include "simulator.h"

static uint8_t *medium;

uint64_t medium_start(void)
{
	size_t bytes = setting("SIMULATOR_KEPT_MIB") * MiB;

	medium = bytes ? xalloc(bytes) : NULL;
	return bytes / 512;
}

static void *mapped(uint64_t iova, size_t bytes)
{
	void *memory = iommu_translate(iova, bytes);

	if (!memory)
		give_up("a command's data is not mapped for DMA");
	return memory;
}

/* Its list of pages must fit in one page. */
void medium_transfer(const struct command *command, uint64_t lba, bool is_write)
{
	size_t left = ((uint16_t)command->dword12 + 1) * (size_t)512;
	size_t in_first = MIN(left, PAGE_BYTES - command->prp[0] % PAGE_BYTES);
	size_t more_pages = howmany(left - in_first, PAGE_BYTES);
	const uint64_t *pages = more_pages > 1
					? mapped(command->prp[1], more_pages * sizeof(*pages))
					: &command->prp[1];
	uint8_t *kept = medium + lba * 512;

	for (size_t page = 0; left; page++) {
		size_t bytes = page ? MIN(left, PAGE_BYTES) : in_first;
		void *data = mapped(page ? pages[page - 1] : command->prp[0], bytes);

		memcpy(is_write ? kept : data, is_write ? data : kept, bytes);
		kept += bytes;
		left -= bytes;
	}
}

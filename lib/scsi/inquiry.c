/* INQUIRY and its pages of vital product data. */
#include "command.h"

#define VENDOR	 "VSCSI   "
#define PRODUCT	 "Virtual disk    "
#define REVISION "0001"

#define STANDARD_BYTES 96
#define PAGE_BUFFER    256
#define NO_UNIT	       0x7f /* peripheral qualifier 3, type unknown */

static void describe_product(uint8_t data[STANDARD_BYTES])
{
	data[2] = 0x06; /* SPC-4 */
	data[3] = 0x12; /* HISUP, and the response format */
	data[4] = STANDARD_BYTES - 5;
	data[7] = 0x02; /* CMDQUE */
	memcpy(data + 8, VENDOR PRODUCT REVISION, 28);
	put16(data + 58, 0x00a0); /* SAM-5 */
	put16(data + 60, 0x0460); /* SPC-4 */
	put16(data + 62, 0x04c0); /* SBC-3 */
}

/* Each fills a zeroed page from byte 4 on, and returns the page's whole length. */
typedef unsigned page_fn(const struct scsi_lu *lu, uint8_t *page);

static page_fn supported_pages;

static unsigned serial_number(const struct scsi_lu *lu, uint8_t *page)
{
	return (uint8_t *)stpcpy((char *)page + 4, lu->identity.serial) - page;
}

static uint8_t *add_designator(uint8_t *to, uint16_t kind, const void *designator, size_t bytes)
{
	put16(to, kind);
	to[3] = bytes;
	return mempcpy(to + 4, designator, bytes);
}

static unsigned identification(const struct scsi_lu *lu, uint8_t *page)
{
	static const uint8_t port[4] = { [3] = RELATIVE_TARGET_PORT };
	char text[sizeof(VENDOR) + SERIAL_BYTES];
	size_t text_bytes = stpcpy(stpcpy(text, VENDOR), lu->identity.serial) - text;
	uint8_t *end = page + 4;

	end = add_designator(end, NAA_DESIGNATOR, lu->identity.naa, lu->identity.naa_bytes);
	end = add_designator(end, 0x0201 /* ASCII; T10 vendor ID */, text, text_bytes);
	end = add_designator(end, 0x0114 /* binary; relative target port */, port, sizeof(port));
	return end - page;
}

static unsigned extended_inquiry(const struct scsi_lu *lu, uint8_t *page)
{
	/* The type, and which of the guard, application tag and reference tag are checked. */
	if (lu->shown.pi_type)
		page[4] = lu->shown.pi_type == 1 ? 0x07 : 0x20 | 0x06;
	page[5] = 0x01;			 /* SIMPSUP */
	page[6] = lu->shown.write_cache; /* V_SUP */
	return 64;
}

/* No optimal length: Linux would take it as its largest request, and no length is better. */
static unsigned block_limits(const struct scsi_lu *lu, uint8_t *page)
{
	const struct bdev *bdev = &lu->shown;
	uint32_t granularity = MAX(bdev->unmap_granularity, 1);

	page[4] = 0x01; /* WRITE SAME needs a length */
	page[5] = scsi_max_compare_blocks(bdev);
	put16(page + 6, scsi_blocks_per_physical(bdev));
	put32(page + 8, SCSI_MAX_TRANSFER_BYTES / bdev->block_size);
	if (bdev->can_unmap) {
		put32(page + 20, MAX_UNMAP_BLOCKS);
		put32(page + 24, MAX_UNMAP_DESCRIPTORS);
		put32(page + 28, granularity);
		/* The device tells how its physical blocks are aligned, and no more. */
		if (granularity <= scsi_blocks_per_physical(bdev))
			put32(page + 32, 1U << 31 | bdev->aligned_lba % granularity);
	}
	put64(page + 36, MAX_WRITE_SAME_BLOCKS);
	put32(page + 44, scsi_max_atomic_blocks(bdev));
	/*
	 * The page cannot say "within one unit". Given any smaller granularity, Linux would merge
	 * writes across the edge of a unit.
	 */
	if (!bdev->atomic_unaligned) {
		put32(page + 48, scsi_max_atomic_blocks(bdev)); /* the alignment */
		put32(page + 52, scsi_max_atomic_blocks(bdev)); /* the granularity */
	}
	return 64;
}

static unsigned characteristics(const struct scsi_lu *lu, uint8_t *page)
{
	put16(page + 4, lu->shown.rotational ? 0 /* speed unknown */ : 1);
	return 64;
}

static unsigned provisioning(const struct scsi_lu *lu, uint8_t *page)
{
	if (lu->shown.can_unmap) {
		page[5] = 0xe0 /* by UNMAP and either WRITE SAME */ | lu->shown.unmap_zeroes << 2;
		page[6] = 0x02; /* thin */
	}
	return 8;
}

static const struct {
	uint8_t code;
	page_fn *fill;
} pages[] = {
	{ 0x00, supported_pages },  { 0x80, serial_number }, { 0x83, identification },
	{ 0x86, extended_inquiry }, { 0xb0, block_limits },  { 0xb1, characteristics },
	{ 0xb2, provisioning },
};

static unsigned supported_pages(const struct scsi_lu *lu, uint8_t *page)
{
	for (unsigned i = 0; i < ARRAY_SIZE(pages); i++)
		page[4 + i] = pages[i].code;
	return 4 + ARRAY_SIZE(pages);
}

static bool wants_page(const struct scsi_task *task)
{
	return task->cdb[1] & 0x01;
}

static bool reply_page(struct scsi_task *task)
{
	for (unsigned i = 0; i < ARRAY_SIZE(pages); i++) {
		if (pages[i].code == task->cdb[2]) {
			uint8_t page[PAGE_BUFFER] = { [1] = pages[i].code };
			unsigned bytes = pages[i].fill(task->chan->nexus->lu, page);

			put16(page + 2, bytes - 4);
			return scsi_reply(task, get16(task->cdb + 3), page, bytes);
		}
	}
	return scsi_bad_cdb_field(task, 2);
}

bool scsi_inquiry(struct scsi_task *task)
{
	uint8_t data[STANDARD_BYTES] = { 0 };

	if (wants_page(task))
		return reply_page(task);
	if (task->cdb[2])
		return scsi_bad_cdb_field(task, 2);
	describe_product(data);
	data[5] = 0x08 /* 3PC */ | (task->chan->pi_type ? 0x01 : 0);
	return scsi_reply(task, get16(task->cdb + 3), data, sizeof(data));
}

bool scsi_inquire_absent(struct scsi_task *task)
{
	uint8_t data[STANDARD_BYTES] = { NO_UNIT };

	if (wants_page(task) || task->cdb[2])
		return scsi_end(task, LOGICAL_UNIT_NOT_SUPPORTED);
	describe_product(data);
	return scsi_reply(task, get16(task->cdb + 3), data, sizeof(data));
}

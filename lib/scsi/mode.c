/* MODE SENSE and MODE SELECT. */
#include "sequence.h"

#define ALL_PAGES	0x3f
#define ALL_SUBPAGES	0xff
#define SUBPAGE_FORMAT	0x40
#define MOST_PAGE_BYTES 40
#define MOST_LIST_BYTES 1024

#define WCE	0x04 /* caching page, byte 2 */
#define D_SENSE 0x04 /* control page, byte 2 */
#define SWP	0x08 /* byte 4 */
#define ATO	0x80 /* byte 5 */
#define ATMPE	0x20

enum page_control {
	CURRENT_VALUES,
	CHANGEABLE_VALUES,
	DEFAULT_VALUES,
	SAVED_VALUES,
};

struct mode_page {
	uint8_t code;
	uint8_t subpage;
	uint8_t bytes;
	bool needs_protection;
	uint8_t changeable[MOST_PAGE_BYTES];
	void (*get)(uint8_t *page, const struct scsi_settings *settings, const struct bdev *bdev);
	void (*set)(const uint8_t *page, struct scsi_settings *settings, const struct bdev *bdev);
};

static void get_caching(uint8_t *page, const struct scsi_settings *settings,
			const struct bdev *bdev)
{
	bool on = settings->cache_mode == CACHE_AS_DEVICE
			  ? bdev->write_cache
			  : settings->cache_mode == CACHE_WRITE_BACK;

	page[2] = on ? WCE : 0;
}

static void set_caching(const uint8_t *page, struct scsi_settings *settings,
			const struct bdev *bdev)
{
	bool on = page[2] & WCE;

	settings->cache_mode = on == bdev->write_cache ? CACHE_AS_DEVICE
			       : on		       ? CACHE_WRITE_BACK
						       : CACHE_WRITE_THROUGH;
}

static void get_control(uint8_t *page, const struct scsi_settings *settings,
			const struct bdev *bdev)
{
	page[2] = 0x20 /* a task set for each initiator */ |
		  (settings->descriptor_sense ? D_SENSE : 0);
	page[3] = 0x10; /* commands may be reordered */
	page[4] = settings->write_protect ? SWP : 0;
	page[5] = (bdev->pi_type ? ATO : 0) | (settings->check_app_tag ? ATMPE : 0);
	put16(page + 8, 0xffff); /* no limit on being busy */
}

static void set_control(const uint8_t *page, struct scsi_settings *settings,
			const struct bdev *bdev)
{
	settings->descriptor_sense = !!(page[2] & D_SENSE);
	settings->write_protect = !!(page[4] & SWP);
	settings->check_app_tag = !!(page[5] & ATMPE);
}

/* One descriptor, for the whole disk. */
static void get_app_tag(uint8_t *page, const struct scsi_settings *settings,
			const struct bdev *bdev)
{
	page[16] = 0x80; /* LAST */
	put16(page + 22, settings->app_tag);
	put64(page + 32, bdev->nblocks);
}

static void set_app_tag(const uint8_t *page, struct scsi_settings *settings,
			const struct bdev *bdev)
{
	settings->app_tag = get16(page + 22);
}

static const struct mode_page pages[] = {
	{ .code = 0x01, .bytes = 12 }, /* error recovery, of which there is none to tune */
	{ 0x08, 0, 20, false, { [2] = WCE }, get_caching, set_caching },
	{ 0x0a, 0, 12, false, { [2] = D_SENSE, [4] = SWP, [5] = ATMPE }, get_control, set_control },
	{ 0x0a, 2, 40, true, { [22] = 0xff, [23] = 0xff }, get_app_tag, set_app_tag },
};

#define PAGES_END (pages + ARRAY_SIZE(pages))

static bool is_asked_for(const struct mode_page *page, const struct bdev *bdev, uint8_t code,
			 uint8_t subpage)
{
	return (code == ALL_PAGES || code == page->code) &&
	       (subpage == ALL_SUBPAGES || subpage == page->subpage) &&
	       (bdev->pi_type || !page->needs_protection);
}

static void fill_page(uint8_t data[MOST_PAGE_BYTES], const struct mode_page *page,
		      enum page_control control, const struct scsi_settings *settings,
		      const struct bdev *bdev)
{
	static const struct scsi_settings defaults;

	memset(data, 0, MOST_PAGE_BYTES);
	if (control == CHANGEABLE_VALUES) {
		memcpy(data, page->changeable, MOST_PAGE_BYTES);
		data[4] &= scsi_has_local_fences(bdev) ? 0xff : ~SWP;
		data[5] &= bdev->pi_type ? 0xff : ~ATMPE;
	} else if (page->get) {
		page->get(data, control == DEFAULT_VALUES ? &defaults : settings, bdev);
	}
	if (page->subpage) {
		data[0] = page->code | SUBPAGE_FORMAT;
		data[1] = page->subpage;
		put16(data + 2, page->bytes - 4);
	} else {
		data[0] = page->code;
		data[1] = page->bytes - 2;
	}
}

static unsigned header_bytes(const uint8_t *cdb)
{
	return cdb_bytes(cdb) == 6 ? 4 : 8;
}

/* ---- MODE SENSE ---- */

static unsigned add_block_descriptor(struct scsi_reply *reply, const struct bdev *bdev)
{
	const uint8_t *cdb = reply->task->cdb;
	unsigned bytes = cdb[1] & 0x08 /* DBD */ ? 0 : cdb[1] & 0x10 /* LLBAA */ ? 16 : 8;
	uint64_t nblocks = bdev->nblocks;
	uint8_t descriptor[16] = { 0 };

	if (bytes == 16) {
		put64(descriptor, nblocks);
		put32(descriptor + 12, bdev->block_size);
	} else {
		put32(descriptor, MIN(nblocks, UINT32_MAX));
		put32(descriptor + 4, bdev->block_size);
	}
	scsi_reply_add(reply, descriptor, bytes);
	return bytes;
}

static bool end_with_header(struct scsi_reply *reply, unsigned descriptor_bytes)
{
	const struct scsi_task *task = reply->task;
	bool is_protected = task->chan->conditions & (COND_READ_ONLY | COND_WRITE_PROTECT);
	uint8_t traits = is_protected << 7 | 0x10 /* DPOFUA */;
	uint8_t short_header[4] = { reply->bytes - 1, 0, traits, descriptor_bytes };
	uint8_t long_header[8] = { 0, reply->bytes - 2, 0, traits, descriptor_bytes == 16, 0,
				   0, descriptor_bytes };

	return scsi_reply_end(reply, cdb_bytes(task->cdb) == 6 ? short_header : long_header,
			      header_bytes(task->cdb));
}

static bool has_page(const struct bdev *bdev, uint8_t code, uint8_t subpage)
{
	for (const struct mode_page *page = pages; page < PAGES_END; page++)
		if (is_asked_for(page, bdev, code, subpage))
			return true;
	return false;
}

bool scsi_mode_sense(struct scsi_task *task)
{
	const struct bdev *bdev = scsi_bdev(task);
	enum page_control control = task->cdb[2] >> 6;
	uint8_t code = task->cdb[2] & ALL_PAGES, subpage = task->cdb[3];
	struct scsi_reply reply;
	unsigned descriptor_bytes;

	if (!has_page(bdev, code, ALL_SUBPAGES))
		return scsi_bad_cdb_field(task, 2);
	if (!has_page(bdev, code, subpage))
		return scsi_bad_cdb_field(task, 3);
	if (control == SAVED_VALUES)
		return scsi_end(task, SAVING_NOT_SUPPORTED);

	reply = scsi_reply_start(task, cdb_length(task->cdb), header_bytes(task->cdb));
	descriptor_bytes = add_block_descriptor(&reply, bdev);
	for (const struct mode_page *page = pages; page < PAGES_END; page++) {
		uint8_t data[MOST_PAGE_BYTES];

		if (is_asked_for(page, bdev, code, subpage)) {
			fill_page(data, page, control, &scsi_state(task)->settings, bdev);
			scsi_reply_add(&reply, data, page->bytes);
		}
	}
	return end_with_header(&reply, descriptor_bytes);
}

/* ---- MODE SELECT ---- */

struct mode_list {
	const uint8_t *data;
	unsigned bytes;
	unsigned offset; /* of what comes next, or of the field at fault */
	const struct bdev *bdev;
};

static enum scsi_verdict bad_field(struct mode_list *list, unsigned field)
{
	list->offset += field;
	return INVALID_FIELD_IN_PARAMETER_LIST;
}

/* Neither the size of the disk nor that of its blocks can be changed. */
static enum scsi_verdict take_block_descriptor(struct mode_list *list, unsigned bytes)
{
	const uint8_t *descriptor = list->data + list->offset;
	uint64_t nblocks;

	if (bytes > list->bytes - list->offset)
		return PARAMETER_LIST_LENGTH_ERROR;
	nblocks = bytes == 16 ? get64(descriptor) : get32(descriptor);
	if (nblocks && nblocks != list->bdev->nblocks &&
	    nblocks != (bytes == 16 ? UINT64_MAX : UINT32_MAX))
		return bad_field(list, 0);
	if (get32(descriptor + bytes - 4) != list->bdev->block_size)
		return bad_field(list, bytes - 4);
	list->offset += bytes;
	return GOOD;
}

static enum scsi_verdict take_header(struct mode_list *list, unsigned bytes)
{
	unsigned descriptor_bytes;

	if (list->bytes < bytes)
		return PARAMETER_LIST_LENGTH_ERROR;
	descriptor_bytes = bytes == 4 ? list->data[3] : get16(list->data + 6);
	if (descriptor_bytes && descriptor_bytes != (bytes == 8 && list->data[4] & 0x01 ? 16 : 8))
		return bad_field(list, bytes == 4 ? 3 : 6);
	list->offset = bytes;
	return descriptor_bytes ? take_block_descriptor(list, descriptor_bytes) : GOOD;
}

static enum scsi_verdict take_page(struct mode_list *list, struct scsi_settings *settings)
{
	const uint8_t *data = list->data + list->offset;
	unsigned left = list->bytes - list->offset, header = data[0] & SUBPAGE_FORMAT ? 4 : 2;
	uint8_t current[MOST_PAGE_BYTES], changeable[MOST_PAGE_BYTES];
	const struct mode_page *page = pages;
	uint8_t code = data[0] & ALL_PAGES, subpage;

	if (left < header)
		return PARAMETER_LIST_LENGTH_ERROR;
	subpage = header == 4 ? data[1] : 0;
	while (page < PAGES_END && (page->code != code || page->subpage != subpage))
		page++;
	if (page == PAGES_END || !is_asked_for(page, list->bdev, code, subpage) ||
	    (header == 4 && !subpage))
		return bad_field(list, 0);
	if ((header == 4 ? get16(data + 2) : data[1]) != page->bytes - header)
		return bad_field(list, header / 2);
	if (left < page->bytes)
		return PARAMETER_LIST_LENGTH_ERROR;

	fill_page(current, page, CURRENT_VALUES, settings, list->bdev);
	fill_page(changeable, page, CHANGEABLE_VALUES, settings, list->bdev);
	for (unsigned i = header; i < page->bytes; i++)
		if ((data[i] ^ current[i]) & ~changeable[i])
			return bad_field(list, i);
	if (page->set)
		page->set(data, settings, list->bdev);
	list->offset += page->bytes;
	return GOOD;
}

static enum scsi_verdict take_list(const struct scsi_sequence *seq, struct scsi_settings *settings,
				   unsigned *fault)
{
	const uint8_t *cdb = seq->task->cdb;
	struct mode_list list = { seq->base.buffer, cdb_length(cdb), 0, scsi_bdev(seq->task) };
	enum scsi_verdict verdict = take_header(&list, header_bytes(cdb));

	while (verdict == GOOD && list.offset < list.bytes)
		verdict = take_page(&list, settings);
	*fault = list.offset;
	return verdict;
}

static enum scsi_verdict apply_list(struct scsi_change *change)
{
	struct scsi_settings *settings = &change->state->settings, before = *settings;
	unsigned fault;
	enum scsi_verdict verdict = take_list(scsi_sequence_of(change), settings, &fault);

	if (memcmp(&before, settings, sizeof(before)) != 0)
		change->notices.to_others = MODE_PARAMETERS_CHANGED;
	return verdict;
}

/* With the cache off or the disk protected, the guest will not flush what it wrote before. */
static void flush_if_needed(struct scsi_sequence *seq)
{
	if (seq->task->chan->conditions & COND_WRITE_PROTECT)
		scsi_sequence_flush(seq, seq->task->chan, scsi_sequence_finish);
	else
		scsi_sequence_finish_write(seq);
}

static void select_modes(struct scsi_sequence *seq)
{
	struct scsi_task *task = seq->task;
	struct scsi_settings trial = scsi_state(task)->settings;
	enum scsi_verdict verdict;
	unsigned fault;

	io_vec_read(&task->data, 0, seq->base.buffer, cdb_length(task->cdb));
	verdict = take_list(seq, &trial, &fault);
	if (verdict == GOOD) {
		scsi_sequence_change(seq, apply_list, CHECKS_FOR_CHANGE, flush_if_needed);
		return;
	}
	if (verdict == INVALID_FIELD_IN_PARAMETER_LIST)
		scsi_bad_parameter(task, fault);
	else
		scsi_end(task, verdict);
	scsi_sequence_finish(seq);
}

bool scsi_mode_select(struct scsi_task *task)
{
	uint32_t bytes = cdb_length(task->cdb);

	if (bytes && !(task->cdb[1] & 0x10 /* PF */))
		return scsi_bad_cdb_field(task, 1);
	if (bytes > MOST_LIST_BYTES)
		return scsi_end(task, PARAMETER_LIST_LENGTH_ERROR);
	return !scsi_use_buffer(task, SCSI_TO_DEVICE, bytes) || bytes == 0 ||
	       scsi_sequence_start(task, NO_BLOCKS, select_modes);
}

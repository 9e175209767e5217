/* Requests, shaped as Linux's drivers shape them. */
#include <endian.h>
#include <linux/virtio_blk.h>
#include <linux/virtio_scsi.h>
#include <scsi/scsi.h>
#include <string.h>

#include "vm.h"

#define READ_16		  0x88
#define WRITE_16	  0x8a
#define UNMAP		  0x42
#define EXTENDED_COPY	  0x83
#define COMPARE_AND_WRITE 0x89
#define WRITE_SAME_16	  0x93

#define CDB_FUA		 0x08
#define CDB_PROTECT	 0x20
#define UNMAP_LIST_BYTES 24
#define COPY_LIST_BYTES	 76
#define FLAT_LUN	 0x4000
#define STATUS_BUSY	 0x08
#define STATUS_SET_FULL	 0x28
#define NO_STATUS	 0xff
#define NO_OP		 FRONTEND_OP_COUNT

/* A header, tuples and a response, beside the data. */
#define OTHER_DESCRIPTORS(config) (2 + (config)->protection)

/* Each part has its own pair of cache lines, as CPUs fetch lines in pairs. */
struct control {
	alignas(2 * CACHE_LINE) uint8_t header[CACHE_LINE];
	uint8_t parameters[CACHE_LINE];
	uint8_t response[2 * CACHE_LINE];
	struct vring_desc table[];
};

/* ---- Memory ---- */

unsigned frontend_descriptors_per_request(const struct frontend_config *config)
{
	return config->indirect ? 1 : config->segments + OTHER_DESCRIPTORS(config);
}

static size_t table_bytes(const struct frontend_config *config)
{
	return (config->segments + OTHER_DESCRIPTORS(config)) * sizeof(struct vring_desc);
}

static size_t control_bytes(const struct frontend_config *config)
{
	return roundup(sizeof(struct control) + table_bytes(config), alignof(struct control));
}

static size_t tuple_bytes(const struct frontend_config *config)
{
	size_t most_blocks = config->request_bytes / FRONTEND_SECTOR_BYTES;

	return config->protection ? roundup(most_blocks * FRONTEND_TUPLE_BYTES, 2 * CACHE_LINE) : 0;
}

size_t frontend_small_bytes_per_request(const struct frontend_config *config)
{
	return control_bytes(config) + 2 * tuple_bytes(config);
}

/* In each direction. */
static size_t buffer_count(const struct frontend_config *config)
{
	return config->spare_buffers + 1;
}

size_t frontend_data_bytes_per_request(const struct frontend_config *config)
{
	return 2 * buffer_count(config) * roundup(config->request_bytes, PAGE_BYTES);
}

size_t frontend_segments_per_request(const struct frontend_config *config)
{
	return 2 * buffer_count(config) * config->segments;
}

size_t frontend_pieces_per_request(const struct frontend_config *config)
{
	return frontend_segments_per_request(config) + 2; /* the header, and the table */
}

size_t frontend_largest_piece_bytes(const struct frontend_config *config)
{
	return MAX(config->request_bytes / config->segments, control_bytes(config));
}

/* Compact segments lie in reverse order, so that no back end can join them. */
static void allocate_segments(struct frontend *frontend)
{
	const struct frontend_config *config = &frontend->config;
	size_t bytes = config->request_bytes / config->segments;
	uint8_t *compact = config->scatter_bytes
				   ? NULL
				   : frontend_allocate_pages(frontend, config->request_bytes);

	for (unsigned left = config->segments; left--;)
		*frontend->next_segment++ =
			compact ? compact + left * bytes
				: frontend_allocate_scattered(frontend, bytes, PAGE_BYTES);
}

static struct frontend_buffer allocate_buffers(struct frontend *frontend)
{
	struct frontend_buffer first = {
		.segments = frontend->next_segment,
		.tuples = frontend_allocate_small(frontend, tuple_bytes(&frontend->config)),
	};

	for (size_t i = 0; i < buffer_count(&frontend->config); i++)
		allocate_segments(frontend);
	return first;
}

static struct control *allocate_control(struct frontend *frontend)
{
	if (!frontend->config.scatter_bytes)
		return frontend_allocate_small(frontend, control_bytes(&frontend->config));
	return frontend_allocate_scattered(frontend, sizeof(struct control),
					   sizeof(struct control));
}

static struct vring_desc *allocate_table(struct frontend *frontend, struct control *control)
{
	if (!frontend->config.scatter_bytes)
		return control->table;
	return frontend_allocate_scattered(frontend, table_bytes(&frontend->config), CACHE_LINE);
}

void frontend_request_init(struct frontend_request *request, struct frontend_queue *queue,
			   unsigned index)
{
	struct frontend *frontend = queue->frontend;
	const struct frontend_config *config = &frontend->config;
	struct control *control = allocate_control(frontend);
	size_t cdb_offset = config->protection ? offsetof(struct virtio_scsi_cmd_req_pi, cdb)
					       : offsetof(struct virtio_scsi_cmd_req, cdb);

	*request = (struct frontend_request){
		.header = control->header,
		.cdb = config->device == FRONTEND_SCSI ? control->header + cdb_offset : NULL,
		.response = control->response,
		.bytes = config->request_bytes,
		.head = index * frontend_descriptors_per_request(config),
		.op = NO_OP,
		.protect_flag = config->protection ? CDB_PROTECT : 0,
		.rewrites = config->scatter_bytes || config->spare_buffers,
		.segment_bytes = config->request_bytes / config->segments,
		.queue = queue,
		.table = config->indirect ? allocate_table(frontend, control) : NULL,
		.parameters = control->parameters,
	};
	request->in = allocate_buffers(frontend);
	request->out = allocate_buffers(frontend);
	if (request->cdb)
		((struct virtio_scsi_cmd_req *)request->header)->tag = (uintptr_t)request;
}

static void take_next_buffers(struct frontend_request *request)
{
	const struct frontend_config *config = &request->queue->frontend->config;
	uint32_t next =
		request->buffer_index < config->spare_buffers ? request->buffer_index + 1 : 0;
	ptrdiff_t distance = ((ptrdiff_t)next - request->buffer_index) * config->segments;

	request->buffer_index = next;
	request->in.segments += distance;
	request->out.segments += distance;
}

uint8_t *frontend_sector(const struct frontend_request *request,
			 const struct frontend_buffer *buffer, uint32_t sector)
{
	uint32_t offset = sector * FRONTEND_SECTOR_BYTES;

	return buffer->segments[offset / request->segment_bytes] + offset % request->segment_bytes;
}

/* ---- Descriptor chains ---- */

struct chain {
	const struct frontend_request *request;
	struct vring_desc *descriptors;
	unsigned next;
};

static void append(struct chain *chain, const void *start, uint32_t bytes, uint16_t flags)
{
	chain->descriptors[chain->next] = (struct vring_desc){
		.addr = frontend_guest_address(chain->request->queue->frontend, start),
		.len = bytes,
		.flags = flags | VRING_DESC_F_NEXT,
		.next = chain->next + 1,
	};
	chain->next++;
}

static uint32_t protection_bytes(const struct frontend_request *request)
{
	return (request->bytes >> request->block_shift) * FRONTEND_TUPLE_BYTES;
}

static void append_buffer(struct chain *chain, const struct frontend_buffer *buffer, uint16_t flags)
{
	const struct frontend_request *request = chain->request;

	if (request->protect_flag)
		append(chain, buffer->tuples, protection_bytes(request), flags);
	for (unsigned i = 0; i < request->queue->frontend->config.segments; i++)
		append(chain, buffer->segments[i], request->segment_bytes, flags);
}

static struct chain begin_chain(const struct frontend_request *request)
{
	struct chain chain = { request, request->table, 0 };

	if (!request->table)
		chain = (struct chain){ request, request->queue->ring.desc, request->head };
	append(&chain, request->header,
	       request->cdb ? request->cdb + VIRTIO_SCSI_CDB_SIZE - request->header
			    : (ptrdiff_t)sizeof(struct virtio_blk_outhdr),
	       0);
	return chain;
}

static void end_chain(struct chain *chain)
{
	const struct frontend_request *request = chain->request;
	struct vring_desc *in_ring = &request->queue->ring.desc[request->head];
	struct vring_desc pointer;

	chain->descriptors[chain->next - 1].flags &= ~VRING_DESC_F_NEXT;
	if (!request->table)
		return;
	pointer = (struct vring_desc){
		.addr = frontend_guest_address(request->queue->frontend, request->table),
		.len = chain->next * sizeof(struct vring_desc),
		.flags = VRING_DESC_F_INDIRECT,
	};
	if (request->rewrites || in_ring->addr != pointer.addr || in_ring->len != pointer.len)
		*in_ring = pointer;
}

static void append_scsi_response(struct chain *chain)
{
	append(chain, chain->request->response, sizeof(struct virtio_scsi_cmd_resp),
	       VRING_DESC_F_WRITE);
}

/* What the commands other than WRITE send. */
static void append_parameters(struct chain *chain)
{
	const struct frontend_request *request = chain->request;
	const uint8_t *zeroes = request->queue->frontend->zeroes;

	if (request->op == FRONTEND_UNMAP)
		append(chain, request->parameters,
		       request->cdb ? UNMAP_LIST_BYTES
				    : sizeof(struct virtio_blk_discard_write_zeroes),
		       0);
	else if (request->op == FRONTEND_WRITE_SAME)
		append(chain, request->out.segments[0], BIT(request->block_shift), 0);
	else if (request->op == FRONTEND_WRITE_ZEROES)
		append(chain, zeroes, BIT(request->block_shift), 0);
	else if (request->op == FRONTEND_COMPARE_AND_WRITE)
		append(chain, zeroes, 2 * request->bytes, 0);
	else if (request->op == FRONTEND_COPY)
		append(chain, request->in.segments[0], COPY_LIST_BYTES, 0);
}

static void build_chain(const struct frontend_request *request)
{
	struct chain chain = begin_chain(request);

	if (frontend_is_write(request->op))
		append_buffer(&chain, &request->out, 0);
	else if (request->op >= FRONTEND_UNMAP)
		append_parameters(&chain);
	if (request->cdb)
		append_scsi_response(&chain);
	if (request->op == FRONTEND_READ)
		append_buffer(&chain, &request->in, VRING_DESC_F_WRITE);
	if (!request->cdb)
		append(&chain, request->response, 1, VRING_DESC_F_WRITE);
	end_chain(&chain);
}

/* ---- Headers ---- */

static void put_be16(uint8_t *to, uint16_t value)
{
	memcpy(to, &(uint16_t){ htobe16(value) }, sizeof(value));
}

static void put_be32(uint8_t *to, uint32_t value)
{
	memcpy(to, &(uint32_t){ htobe32(value) }, sizeof(value));
}

static void put_be64(uint8_t *to, uint64_t value)
{
	memcpy(to, &(uint64_t){ htobe64(value) }, sizeof(value));
}

static void clear_status(const struct frontend_request *request)
{
	struct virtio_scsi_cmd_resp *response = (void *)request->response;

	if (request->cdb)
		response->response = response->status = NO_STATUS;
	else
		*request->response = NO_STATUS;
}

static void begin_scsi_header(const struct frontend_request *request,
			      const struct frontend_disk *disk)
{
	put_be32(request->header, 1 << 24 | disk->target << 16 | FLAT_LUN | disk->lun);
	memset(request->cdb, 0, 16);
}

static void write_transfer_cdb(const struct frontend_request *request,
			       const struct frontend_disk *disk, uint64_t lba, uint32_t nblocks)
{
	bool reading = request->op == FRONTEND_READ;
	uint8_t *cdb = request->cdb;

	cdb[1] = request->protect_flag | (request->op == FRONTEND_WRITE_FUA ? CDB_FUA : 0);
	if (likely(disk->nblocks <= UINT32_MAX && nblocks <= UINT16_MAX)) {
		cdb[0] = reading ? READ_10 : WRITE_10;
		put_be32(cdb + 2, lba);
		put_be16(cdb + 7, nblocks);
	} else {
		cdb[0] = reading ? READ_16 : WRITE_16;
		put_be64(cdb + 2, lba);
		put_be32(cdb + 10, nblocks);
	}
}

static void write_unmap(const struct frontend_request *request, uint64_t lba, uint32_t nblocks)
{
	request->cdb[0] = UNMAP;
	put_be16(request->cdb + 7, UNMAP_LIST_BYTES);
	put_be16(request->parameters, UNMAP_LIST_BYTES - 2);
	put_be16(request->parameters + 2, UNMAP_LIST_BYTES - 8);
	put_be64(request->parameters + 8, lba);
	put_be32(request->parameters + 16, nblocks);
}

/* A header with no list identifier, one disk named by its designator, and one segment. */
static void write_copy(const struct frontend_request *request, const struct frontend_disk *disk,
		       uint64_t lba, uint32_t nblocks)
{
	static const uint8_t blank[COPY_LIST_BYTES] = {
		[1] = 0x18, [3] = 32, [11] = 28, [16] = 0xe4, [48] = 0x02, [51] = 24,
	};
	uint8_t *list = memcpy(request->in.segments[0], blank, sizeof(blank));

	request->cdb[0] = EXTENDED_COPY;
	put_be32(request->cdb + 10, COPY_LIST_BYTES);
	memcpy(list + 20, disk->designator, sizeof(disk->designator));
	put_be32(list + 44, BIT(disk->block_shift));
	put_be16(list + 58, nblocks);
	put_be64(list + 60, lba ? lba - nblocks : nblocks);
	put_be64(list + 68, lba);
}

static __attribute__((noinline)) void write_rare_cdb(const struct frontend_request *request,
						     const struct frontend_disk *disk, uint64_t lba,
						     uint32_t nblocks)
{
	if (request->op == FRONTEND_FLUSH) {
		request->cdb[0] = SYNCHRONIZE_CACHE;
	} else if (request->op == FRONTEND_UNMAP) {
		write_unmap(request, lba, nblocks);
	} else if (request->op == FRONTEND_COPY) {
		write_copy(request, disk, lba, nblocks);
	} else {
		request->cdb[0] = request->op == FRONTEND_COMPARE_AND_WRITE ? COMPARE_AND_WRITE
									    : WRITE_SAME_16;
		put_be64(request->cdb + 2, lba);
		put_be32(request->cdb + 10, nblocks);
	}
}

static void write_scsi_header(const struct frontend_request *request,
			      const struct frontend_disk *disk, uint64_t lba)
{
	uint32_t nblocks = request->bytes >> disk->block_shift;

	begin_scsi_header(request, disk);
	if (likely(request->op <= FRONTEND_WRITE_FUA))
		write_transfer_cdb(request, disk, lba, nblocks);
	else
		write_rare_cdb(request, disk, lba, nblocks);
}

static void write_blk_header(const struct frontend_request *request, uint64_t sector)
{
	static const uint32_t types[FRONTEND_OP_COUNT] = {
		[FRONTEND_READ] = VIRTIO_BLK_T_IN,
		[FRONTEND_WRITE] = VIRTIO_BLK_T_OUT,
		[FRONTEND_FLUSH] = VIRTIO_BLK_T_FLUSH,
		[FRONTEND_UNMAP] = VIRTIO_BLK_T_DISCARD,
	};
	struct virtio_blk_outhdr *header = (void *)request->header;
	struct virtio_blk_discard_write_zeroes *range = (void *)request->parameters;

	header->type = types[request->op];
	header->sector = request->op <= FRONTEND_WRITE ? sector : 0;
	if (unlikely(request->op == FRONTEND_UNMAP)) {
		range->sector = sector;
		range->num_sectors = request->bytes / FRONTEND_SECTOR_BYTES;
	}
}

static void describe(struct frontend_request *request, enum frontend_op op, uint8_t block_shift)
{
	struct virtio_scsi_cmd_req_pi *header = (void *)request->header;

	request->op = op;
	request->block_shift = block_shift;
	build_chain(request);
	if (request->protect_flag) {
		header->pi_bytesin = op == FRONTEND_READ ? protection_bytes(request) : 0;
		header->pi_bytesout = frontend_is_write(op) ? protection_bytes(request) : 0;
	}
}

void frontend_prepare(struct frontend_request *request, enum frontend_op op,
		      const struct frontend_disk *disk, uint64_t lba)
{
	if (request->rewrites)
		take_next_buffers(request);
	if (request->rewrites || op != request->op || disk->block_shift != request->block_shift)
		describe(request, op, disk->block_shift);
	if (request->cdb)
		write_scsi_header(request, disk, lba);
	else
		write_blk_header(request, (lba << disk->block_shift) / FRONTEND_SECTOR_BYTES);
	clear_status(request);
}

void frontend_prepare_query(struct frontend_request *request, const struct frontend_disk *disk,
			    uint32_t bytes)
{
	struct chain chain = begin_chain(request);

	append_scsi_response(&chain);
	append(&chain, request->in.segments[0], bytes, VRING_DESC_F_WRITE);
	end_chain(&chain);
	begin_scsi_header(request, disk);
	clear_status(request);
}

/* ---- Results ---- */

void frontend_prefetch(const struct frontend_request *request)
{
	prefetch_to_write(request->response);
	prefetch_to_write(request->header);
	if (!request->rewrites)
		return;
	prefetch_to_write(&request->queue->ring.desc[request->head]);
	for (size_t offset = 0;
	     request->table && offset < table_bytes(&request->queue->frontend->config);
	     offset += CACHE_LINE)
		prefetch_to_write((uint8_t *)request->table + offset);
}

bool frontend_succeeded(const struct frontend_request *request)
{
	const struct virtio_scsi_cmd_resp *response = (const void *)request->response;

	if (!request->cdb)
		return *request->response == VIRTIO_BLK_S_OK;
	return response->response == VIRTIO_SCSI_S_OK && response->status == GOOD &&
	       (!response->resid || request->op > FRONTEND_WRITE_FUA);
}

static bool explain_scsi(const struct virtio_scsi_cmd_resp *response, struct error *error)
{
	const uint8_t *sense = response->sense;
	bool descriptors = (sense[0] & 0x7f) >= 0x72;
	uint8_t key = sense[descriptors ? 1 : 2] & 0xf;
	const uint8_t *code = sense + (descriptors ? 2 : 12);

	if (response->response == VIRTIO_SCSI_S_BAD_TARGET) {
		error_set(error, "there is no such target");
	} else if (response->response != VIRTIO_SCSI_S_OK) {
		error_set(error, "virtio-scsi response %u", response->response);
	} else if (response->status == GOOD) {
		error_set(error, "%u bytes were not transferred", response->resid);
	} else if (!response->sense_len) {
		error_set(error, "SCSI status 0x%02x", response->status);
		return response->status == STATUS_BUSY || response->status == STATUS_SET_FULL;
	} else {
		error_set(error, "sense %x/%02x/%02x", key, code[0], code[1]);
		return key == UNIT_ATTENTION;
	}
	return false;
}

bool frontend_explain(struct frontend_request *request, struct error *error)
{
	const struct virtio_scsi_cmd_resp *response = (const void *)request->response;
	bool again = false;

	if ((request->cdb ? response->response : *request->response) == NO_STATUS)
		error_set(error, "it was completed with no status, perhaps for a second time");
	else if (request->cdb)
		again = explain_scsi(response, error);
	else
		error_set(error, "virtio-blk status %u", *request->response);
	clear_status(request);
	return again;
}

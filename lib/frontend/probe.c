/* Learning a disk's size and name. */
#include <endian.h>
#include <linux/virtio_blk.h>
#include <string.h>
#include <unistd.h>

#include "vm.h"

#define MOST_ATTEMPTS 16 /* each may meet another unit attention */
#define PAUSE_US      50

#define IDENTIFICATION_BYTES 255
#define UNIT_NAA	     0x03 /* a designator's association and type */

struct capacity_data {
	uint64_t last_lba;
	uint32_t block_size;
	uint8_t protection; /* bit 0: enabled; bits 1 to 3: the type less one */
	uint8_t others[19];
};

static int set_block_size(struct frontend_disk *disk, uint32_t block_size, struct error *error)
{
	if (block_size < FRONTEND_SECTOR_BYTES || !powerof2(block_size))
		return fail(error, ENOTSUP, "blocks of %u bytes are not supported", block_size);
	disk->block_shift = __builtin_ctz(block_size);
	return 0;
}

static int probe_blk(struct frontend *frontend, struct frontend_disk *disk, struct error *error)
{
	struct __attribute__((packed)) {
		uint32_t offset, bytes, flags;
		struct virtio_blk_config space;
	} message = { .bytes = offsetof(struct virtio_blk_config, physical_block_exp) };
	size_t bytes = offsetof(typeof(message), space) + message.bytes;
	bool has_block_size = frontend->features & BIT(VIRTIO_BLK_F_BLK_SIZE);
	int result;

	frontend_wire_send(&frontend->wire, WIRE_GET_CONFIG, &message, bytes, -1);
	frontend_wire_receive(&frontend->wire, &message, bytes);
	result = frontend_wire_check(&frontend->wire, error);
	if (result)
		return result;
	result = set_block_size(
		disk, has_block_size ? message.space.blk_size : FRONTEND_SECTOR_BYTES, error);
	disk->nblocks = message.space.capacity * FRONTEND_SECTOR_BYTES >> disk->block_shift;
	return result;
}

static int execute(struct frontend_request *request, struct error *error)
{
	struct frontend_queue *queue = request->queue;
	uint64_t deadline_ns = monotonic_ns() + queue->frontend->config.timeout_ms * NS_PER_MS;

	for (unsigned attempt = 0; attempt < MOST_ATTEMPTS; attempt++) {
		frontend_add(queue, request->head);
		frontend_publish(queue);
		frontend_announce(queue);
		while (!frontend_poll(queue)) {
			if (monotonic_ns() > deadline_ns)
				return fail(error, ETIMEDOUT, "it got no answer");
			usleep(PAUSE_US);
		}
		frontend_take(queue);
		if (frontend_succeeded(request))
			return 0;
		if (!frontend_explain(request, error))
			break;
	}
	return -EIO;
}

static int probe_scsi(struct frontend *frontend, struct frontend_disk *disk, struct error *error)
{
	static const uint8_t read_capacity[16] = { 0x9e,
						   0x10, [13] = sizeof(struct capacity_data) };
	struct frontend_request *request = &frontend->probe;
	const struct capacity_data *data;
	struct error cause;

	if (!request->queue)
		frontend_request_init(request, frontend_queue(frontend, 0), 0);
	frontend_prepare_query(request, disk, sizeof(*data));
	memcpy(request->cdb, read_capacity, sizeof(read_capacity));
	if (execute(request, &cause))
		return fail(error, EIO, "READ CAPACITY failed on target %u, LUN %u: %s",
			    disk->target, disk->lun, cause.text);
	data = (const void *)request->in.segments[0];
	disk->nblocks = be64toh(data->last_lba) + 1;
	disk->pi_type = data->protection & 1 ? (data->protection >> 1 & 7) + 1 : 0;
	return set_block_size(disk, be32toh(data->block_size), error);
}

int frontend_identify(struct frontend *frontend, struct frontend_disk *disk, struct error *error)
{
	static const uint8_t inquiry[] = { 0x12, 0x01, 0x83, 0, IDENTIFICATION_BYTES };
	struct frontend_request *request = &frontend->probe;
	const uint8_t *page = request->in.segments[0], *end;
	struct error cause;

	frontend_prepare_query(request, disk, IDENTIFICATION_BYTES);
	memcpy(request->cdb, inquiry, sizeof(inquiry));
	if (execute(request, &cause))
		return fail(error, EIO, "INQUIRY failed on target %u, LUN %u: %s", disk->target,
			    disk->lun, cause.text);
	end = page + MIN(4 + (page[2] << 8 | page[3]), IDENTIFICATION_BYTES);
	for (const uint8_t *at = page + 4; at + 4 <= end; at += 4 + at[3]) {
		if ((at[1] & 0x3f) == UNIT_NAA && 4U + at[3] <= sizeof(disk->designator)) {
			memcpy(disk->designator, at, 4 + at[3]);
			return 0;
		}
	}
	return fail(error, ENOTSUP, "target %u has no NAA identifier for a copy to name it by",
		    disk->target);
}

int frontend_probe(struct frontend *frontend, unsigned target, unsigned lun,
		   struct frontend_disk *disk, struct error *error)
{
	*disk = (struct frontend_disk){ .target = target, .lun = lun };
	return frontend->config.device == FRONTEND_BLK ? probe_blk(frontend, disk, error)
						       : probe_scsi(frontend, disk, error);
}

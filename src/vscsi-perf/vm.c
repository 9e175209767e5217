/* Setting a VM up for its job. */
#include <stdlib.h>

#include "load.h"

static int check_device(const struct vm *vm, struct error *error)
{
	const struct job *job = vm->job;

	if (frontend_config(vm->frontend)->device != FRONTEND_BLK)
		return 0;
	if (job->target_count > 1 || job->targets[0] || job->lun)
		return fail(error, EINVAL, "a blk device has no targets or LUNs");
	if (job->fua_percent)
		return fail(error, EINVAL, "a blk device has no FUA; use --flushes");
	if (job->write_op != FRONTEND_WRITE)
		return fail(error, EINVAL, "--write-with needs a SCSI device");
	return 0;
}

static int check_disk(const struct vm *vm, const struct disk *disk, struct error *error)
{
	const struct frontend_config *config = &vm->job->config;
	uint32_t block_size = 1U << disk->geometry.block_shift;
	unsigned slots = config->queues * config->depth;

	if (config->request_bytes % block_size)
		return fail(error, EINVAL, "--size must be a multiple of the block size, %u",
			    block_size);
	if (!disk->units)
		return fail(error, EINVAL, "the disk or --span is smaller than one request");
	if ((vm->job->verify || vm->job->prefill) && disk->units < slots)
		return fail(error, EINVAL,
			    "the disk or --span must hold all %u requests at once; lower --depth",
			    slots);
	if (config->protection && disk->geometry.pi_type != 1 && disk->geometry.pi_type != 3)
		return fail(error, EINVAL, "--protection needs a disk of protection type 1 or 3");
	if (config->protection && disk->unit_blocks != vm->disks[0].unit_blocks)
		return fail(error, EINVAL, "--protection needs targets of one block size");
	return 0;
}

static int prepare_write_op(struct vm *vm, struct disk *disk, struct error *error)
{
	enum frontend_op op = vm->job->write_op;

	if (op == FRONTEND_COMPARE_AND_WRITE && disk->unit_blocks > UINT8_MAX)
		return fail(error, EINVAL, "a compare has at most 255 blocks; lower --size");
	if (op != FRONTEND_COPY)
		return 0;
	if (disk->unit_blocks > UINT16_MAX || disk->units < 2)
		return fail(error, EINVAL,
			    "a copy has at most 65,535 blocks and half the disk; lower --size");
	return frontend_identify(vm->frontend, &disk->geometry, error);
}

static int open_disk(struct vm *vm, unsigned index, struct error *error)
{
	const struct job *job = vm->job;
	struct disk *disk = &vm->disks[index];
	uint64_t bytes;
	int result =
		frontend_probe(vm->frontend, job->targets[index], job->lun, &disk->geometry, error);

	if (result)
		return result;
	bytes = disk->geometry.nblocks << disk->geometry.block_shift;
	disk->units =
		(job->span_bytes ? MIN(bytes, job->span_bytes) : bytes) / job->config.request_bytes;
	disk->unit_blocks = job->config.request_bytes >> disk->geometry.block_shift;
	arc4random_buf(&disk->stamp_base, sizeof(disk->stamp_base));
	result = check_disk(vm, disk, error) ?: prepare_write_op(vm, disk, error);
	if (result || !job->verify)
		return result;
	disk->generations = calloc(disk->units, sizeof(*disk->generations));
	if (!disk->generations)
		return fail(error, ENOMEM, "there is no memory to verify so much; use --span");
	return 0;
}

int vm_open(struct vm *vm, uint64_t seed, struct error *error)
{
	const struct job *job = vm->job;
	int result;

	vm->disks = xalloc(job->target_count * sizeof(*vm->disks));
	vm->frontend = frontend_open(vm->socket_path, &job->config, error);
	if (!vm->frontend)
		return -EIO;
	result = check_device(vm, error);
	for (unsigned i = 0; !result && i < job->target_count; i++)
		result = open_disk(vm, i, error);
	if (result || !job->config.depth)
		return result;

	vm->stream_count = job->config.queues;
	vm->streams = xalloc(vm->stream_count * sizeof(*vm->streams));
	for (unsigned i = 0; i < vm->stream_count; i++)
		stream_init(&vm->streams[i], vm, i, seed);
	return 0;
}

void vm_close(struct vm *vm)
{
	for (unsigned i = 0; i < vm->stream_count; i++)
		stream_free(&vm->streams[i]);
	for (unsigned i = 0; vm->disks && i < vm->job->target_count; i++)
		free(vm->disks[i].generations);
	if (vm->frontend)
		frontend_close(vm->frontend);
	free(vm->streams);
	free(vm->disks);
}

int vm_blame(const struct vm *vm, const struct error *cause, struct error *error)
{
	return fail(error, EIO, "%s: %s", vm->socket_path, cause->text);
}

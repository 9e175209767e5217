/*
 * A front end's messages as input, to a SCSI or a blk controller with a RAM disk. The input may
 * start from a running queue, and writes guest memory between messages, so requests run too.
 */
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

#include "support/unit.h"
#include "vhost/user/ctrlr.h"
#include "vscsi/bdev/memory.h"

#define MEMORY_BYTES (16 * KiB)
#define FUZZED_QUEUE 2

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes);

static struct vhost_ctrlr *ctrlrs[2];
static int memory_fd;
static uint8_t *memory;

struct input {
	const uint8_t *next;
	size_t left;
};

/* Zeroes once the input has run out. */
static void take(struct input *input, void *to, size_t bytes)
{
	size_t given = MIN(bytes, input->left);

	memset(mempcpy(to, input->next, given), 0, bytes - given);
	input->next += given;
	input->left -= given;
}

static bool deliver(struct session *session, struct vhost_message message, int fd,
		    unsigned fd_count)
{
	struct error error;
	int rc;

	message.header.flags ^= VHOST_FLAG_VERSION;
	while (message.fd_count < fd_count)
		message.fds[message.fd_count++] = fd >= 0 ? dup(fd) : eventfd(0, 0);
	rc = session_handle(session, &message, &error);
	for (unsigned i = 0; i < message.fd_count; i++)
		if (message.fds[i] >= 0)
			close(message.fds[i]);
	return rc >= 0;
}

static void start_a_queue(struct session *session, uint64_t features)
{
	const struct vhost_message steps[] = {
		{ .header = { REQUEST_SET_FEATURES, 0, 8 }, .payload.u64 = features },
		{ .header = { REQUEST_SET_VRING_NUM, 0, 8 }, .payload.state = { FUZZED_QUEUE, 8 } },
		{ .header = { REQUEST_SET_VRING_ADDR, 0, 40 },
		  .payload.address = { FUZZED_QUEUE, .desc_user_addr = 32,
				       .used_user_addr = 1024 } },
		{ .header = { REQUEST_SET_VRING_KICK, 0, 8 },
		  .payload.u64 = FUZZED_QUEUE | VHOST_VRING_NO_FD },
	};
	const struct vhost_message table = {
		.header = { REQUEST_SET_MEM_TABLE, 0, 40 },
		.payload.memory = { .count = 1, .regions = { { .bytes = MEMORY_BYTES } } },
	};

	if (!deliver(session, table, memory_fd, 1))
		abort();
	for (unsigned i = 0; i < ARRAY_SIZE(steps); i++)
		if (!deliver(session, steps[i], -1, 0))
			abort();
}

static bool run_step(struct session *session, struct input *input)
{
	struct {
		uint8_t request, flags, size, fds;
	} step;
	struct vhost_message message = { 0 };

	take(input, &step, sizeof(step));
	if (step.request == 0) {
		take(input, memory + step.flags * sizeof(uint32_t), step.size);
		for (unsigned i = 0; i < session->queue_count; i++)
			if (session->queues[i]->vq)
				vq_catch_up(session->queues[i]->vq);
		return true;
	}
	message.header = (struct vhost_header){ step.request, step.flags, step.size };
	take(input, &message.payload, step.size);
	return deliver(session, message, step.fds & 0x80 ? memory_fd : -1,
		       (step.fds & 0xf) % (VHOST_MAX_FDS + 1));
}

static struct bdev *make_disk(const char *name)
{
	return bdev_malloc_create(
		&(struct bdev_memory_config){ .name = name, .nblocks = 256, .block_size = 512 },
		NULL);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
	unit_start_reactors();
	memory_fd = memfd_create("guest", 0);
	if (ftruncate(memory_fd, MEMORY_BYTES))
		abort();
	memory = mmap(NULL, MEMORY_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, memory_fd, 0);

	control_lock();
	scsi_set_state_dir("/dev/null/nowhere");
	if (vhost_init(&(struct vhost_options){ .socket_dir = "/dev/null" }, NULL))
		abort();
	ctrlrs[0] = vhost_scsi_create("scsi", NULL, NULL);
	ctrlrs[1] = vhost_blk_create("blk", NULL, make_disk("b"), false, NULL);
	if (scsi_port_add(vhost_scsi_port(ctrlrs[0]),
			  &(struct scsi_lun_config){ .bdev = make_disk("s") }, NULL))
		abort();
	control_unlock();
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t bytes)
{
	struct input input = { data, bytes };
	struct session *session;
	uint8_t choice;

	take(&input, &choice, sizeof(choice));
	memset(memory, 0, MEMORY_BYTES);
	control_lock();
	session = session_open(ctrlrs[choice & 1], NULL);
	if (choice & 2)
		start_a_queue(session, choice & 4 ? BIT(VIRTIO_RING_F_EVENT_IDX) : 0);
	while (input.left && run_step(session, &input))
		;
	session_close(session);
	control_unlock();
	return 0;
}

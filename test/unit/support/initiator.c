#include "initiator.h"
#include "vscsi/bdev/memory.h"

#include <ftw.h>
#include <semaphore.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define REPLY_BUFFER_BYTES 1024
#define UNTOUCHED	   0xa5

size_t from_hex(const char *hex, uint8_t *bytes)
{
	size_t count = 0;

	for (hex += strspn(hex, " "); *hex; hex += 2, hex += strspn(hex, " "))
		bytes[count++] = strtoul((char[]){ hex[0], hex[1], 0 }, NULL, 16);
	return count;
}

static char state_dir[] = P_tmpdir "/vscsi-state.XXXXXX";

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place)
{
	return remove(path);
}

static void remove_state_dir(void)
{
	nftw(state_dir, remove_entry, 4, FTW_DEPTH | FTW_PHYS);
}

const char *use_temporary_state_dir(void)
{
	if (!mkdtemp(state_dir) || atexit(remove_state_dir))
		abort();
	scsi_set_state_dir(state_dir);
	return state_dir;
}

static void give_up(const struct error *error)
{
	fprintf(stderr, "%s\n", error->text);
	abort();
}

struct bdev *make_ram_disk(const char *name, uint64_t nblocks, uint32_t block_size, uint8_t pi_type)
{
	struct bdev_memory_config config = {
		.name = name, .nblocks = nblocks, .block_size = block_size, .pi_type = pi_type
	};
	struct error error;
	struct bdev *disk;

	memcpy(config.uuid, name, MIN(strlen(name), sizeof(config.uuid)));
	disk = bdev_malloc_create(&config, &error);
	if (!disk)
		give_up(&error);
	return disk;
}

void initiator_open(struct initiator *initiator, const char *name, struct bdev *disk)
{
	struct error error;

	*initiator = (struct initiator){ .port = scsi_port_create(name, NULL, NULL) };
	if (scsi_port_add(initiator->port, &(struct scsi_lun_config){ .bdev = disk }, &error))
		give_up(&error);
	scsi_port_resume(initiator->port);
}

static sem_t finished;

static void note_finished(struct scsi_task *task)
{
	sem_post(&finished);
}

static void execute(void *arg)
{
	struct initiator *initiator = arg;

	if (scsi_execute(initiator->port, initiator->target, initiator->lun, &initiator->task))
		sem_post(&finished);
}

static uint32_t summarise(const struct scsi_task *task)
{
	const uint8_t *sense = task->sense;

	if (task->outcome != SCSI_COMPLETED)
		return SAW_OUTCOME(task->outcome);
	if (task->sense_bytes == 0)
		return task->status << 24;
	if (sense[0] == 0x72)
		return task->status << 24 | sense[1] << 16 | sense[2] << 8 | sense[3];
	return task->status << 24 | sense[2] << 16 | sense[12] << 8 | sense[13];
}

uint32_t initiator_run(struct initiator *initiator, const uint8_t cdb[SCSI_CDB_BYTES],
		       enum scsi_direction direction, void *buffer, uint32_t bytes)
{
	static struct iovec segments[2];
	static unsigned turn;
	struct scsi_task *task = &initiator->task;
	uint32_t first_bytes = bytes / 3 + 1;

	memset(task, UNTOUCHED, sizeof(*task)); /* as a transport does not clear it */
	memcpy(task->cdb, cdb, SCSI_CDB_BYTES);
	task->direction = bytes ? direction : SCSI_NO_DATA;
	task->data = (struct io_vec){ segments, MIN(bytes, 2), bytes, NULL };
	if (bytes) {
		segments[0] = (struct iovec){ buffer, first_bytes };
		segments[1] =
			(struct iovec){ (uint8_t *)buffer + first_bytes, bytes - first_bytes };
	}
	task->pi = initiator->pi;
	task->done = note_finished;
	initiator->pi = (struct io_vec){ 0 };

	if (turn == 0)
		sem_init(&finished, 0, 0);
	control_unlock();
	reactor_call(turn++ % reactor_count(), execute, initiator);
	while (sem_wait(&finished))
		;
	control_lock();
	return summarise(task);
}

static uint32_t run_hex(struct initiator *initiator, const char *hex, enum scsi_direction direction,
			void *buffer, uint32_t bytes)
{
	uint8_t cdb[SCSI_CDB_BYTES] = { 0 };

	from_hex(hex, cdb);
	return initiator_run(initiator, cdb, direction, buffer, bytes);
}

uint32_t send_cdb(struct initiator *initiator, const char *cdb)
{
	return run_hex(initiator, cdb, SCSI_NO_DATA, NULL, 0);
}

uint32_t send_data(struct initiator *initiator, const char *cdb, const void *data, uint32_t bytes)
{
	return run_hex(initiator, cdb, SCSI_TO_DEVICE, (void *)data, bytes);
}

uint32_t send_list(struct initiator *initiator, const char *cdb, const char *list)
{
	uint8_t data[REPLY_BUFFER_BYTES];

	return send_data(initiator, cdb, data, from_hex(list, data));
}

uint32_t fetch_data(struct initiator *initiator, const char *cdb, void *data, uint32_t bytes)
{
	memset(data, UNTOUCHED, bytes);
	return run_hex(initiator, cdb, SCSI_FROM_DEVICE, data, bytes);
}

static bool is_hex(const uint8_t *data, size_t bytes, const char *hex)
{
	uint8_t expected[REPLY_BUFFER_BYTES];

	if (from_hex(hex, expected) == bytes && memcmp(data, expected, bytes) == 0)
		return true;
	printf("\nexpected %s\n     got ", hex);
	for (size_t i = 0; i < bytes; i++)
		printf("%02x", data[i]);
	printf("\n");
	return false;
}

bool replies(struct initiator *initiator, const char *cdb, const char *reply)
{
	uint8_t data[REPLY_BUFFER_BYTES];
	bool good = fetch_data(initiator, cdb, data, sizeof(data)) == SAW_GOOD;
	size_t bytes = sizeof(data) - initiator->task.residual_bytes;

	for (size_t i = bytes; i < sizeof(data); i++)
		good &= data[i] == UNTOUCHED;
	return is_hex(data, bytes, reply) && good;
}

bool sense_is(const struct initiator *initiator, const char *sense)
{
	return is_hex(initiator->task.sense, initiator->task.sense_bytes, sense);
}

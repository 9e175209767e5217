/* The admin commands of a plain NVMe 1.3 drive: one namespace, no SGLs and no volatile cache. */
#include <string.h>

#include "simulator.h"

enum opcode {
	DELETE_SQ = 0x00,
	CREATE_SQ = 0x01,
	GET_LOG = 0x02,
	DELETE_CQ = 0x04,
	CREATE_CQ = 0x05,
	IDENTIFY = 0x06,
	SET_FEATURE = 0x09,
	GET_FEATURE = 0x0a,
	AWAIT_EVENT = 0x0c,
};

enum identity {
	NAMESPACE,
	CONTROLLER,
	NAMESPACE_LIST,
	NAMESPACE_DESCRIPTORS,
};

#define FEATURE_QUEUE_COUNT 0x07
#define EUI64		    "SIMULATE"

static void put(uint8_t *page, size_t offset, uint64_t value, size_t bytes)
{
	memcpy(page + offset, &value, bytes);
}

static void put_text(uint8_t *page, size_t offset, const char *text, size_t bytes)
{
	memset(page + offset, ' ', bytes);
	memcpy(page + offset, text, strnlen(text, bytes));
}

static int send_to_host(const struct command *command, const uint8_t *data, size_t bytes)
{
	size_t first_bytes = MIN(bytes, PAGE_BYTES - command->prp[0] % PAGE_BYTES);
	void *first = iommu_translate(command->prp[0], first_bytes);
	void *second =
		first_bytes < bytes ? iommu_translate(command->prp[1], bytes - first_bytes) : first;

	if (!first || !second || bytes > PAGE_BYTES)
		return STATUS_INVALID_FIELD;
	memcpy(first, data, first_bytes);
	memcpy(second, data + first_bytes, bytes - first_bytes);
	return 0;
}

static void identify_controller(uint8_t *page)
{
	put_text(page, 4, "1", 20);
	put_text(page, 24, "Simulated drive", 40);
	put_text(page, 64, "1.0", 8);
	page[77] = 5;		   /* transfers of up to 128 KiB */
	put(page, 80, 0x10300, 4); /* the version */
	put(page, 512, 0x4466, 2); /* the sizes of queue entries */
	put(page, 516, 1, 4);	   /* namespaces */
}

static void identify_namespace(uint8_t *page)
{
	for (size_t offset = 0; offset < 24; offset += 8) /* size, capacity and use */
		put(page, offset, DRIVE_BLOCKS, 8);
	put_text(page, 120, EUI64, 8);
	page[130] = 9; /* blocks of 512 bytes */
}

static int identify(const struct command *command, uint8_t *page)
{
	switch ((uint8_t)command->dword10) {
	case NAMESPACE:
		identify_namespace(page);
		break;
	case CONTROLLER:
		identify_controller(page);
		break;
	case NAMESPACE_LIST:
		page[0] = command->namespace == 0;
		break;
	case NAMESPACE_DESCRIPTORS:
		put(page, 0, 0x0801, 2);
		put_text(page, 4, EUI64, 8);
		break;
	default:
		return STATUS_INVALID_FIELD;
	}
	return send_to_host(command, page, PAGE_BYTES);
}

static int change_queue(const struct command *command)
{
	uint32_t id = (uint16_t)command->dword10, entries = (command->dword10 >> 16) + 1;
	bool submits = command->opcode == CREATE_SQ;
	void *memory = iommu_translate(
		command->prp[0],
		entries * (submits ? sizeof(struct command) : sizeof(struct completion_entry)));

	if (id == 0 || id >= DRIVE_QUEUES)
		return STATUS_INVALID_FIELD;
	if (command->opcode == DELETE_SQ || command->opcode == DELETE_CQ) {
		drive_create_sq(id, NULL, 0);
		return 0;
	}
	if (!memory || entries > DRIVE_QUEUE_ENTRIES || (submits && command->dword11 >> 16 != id))
		return STATUS_INVALID_FIELD;
	if (submits)
		drive_create_sq(id, memory, entries);
	else
		drive_create_cq(id, memory, entries);
	return 0;
}

int admin_execute(const struct command *command, uint32_t *result)
{
	uint8_t page[PAGE_BYTES] = { 0 };

	switch (command->opcode) {
	case DELETE_SQ:
	case CREATE_SQ:
	case DELETE_CQ:
	case CREATE_CQ:
		return change_queue(command);
	case GET_LOG:
		return send_to_host(command, page,
				    ((command->dword10 >> 16) + 1) * sizeof(uint32_t));
	case IDENTIFY:
		return identify(command, page);
	case SET_FEATURE:
	case GET_FEATURE:
		if ((uint8_t)command->dword10 == FEATURE_QUEUE_COUNT)
			*result = (DRIVE_QUEUES - 2) << 16 | (DRIVE_QUEUES - 2);
		return 0;
	case AWAIT_EVENT:
		return -1;
	default:
		return STATUS_INVALID_OPCODE;
	}
}

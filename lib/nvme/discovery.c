/* The discovery log: which subsystems a target has, and at which addresses. */
#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>

#include "controller.h"

#define MAX_RECORDS    4096
#define ATTEMPTS       10 /* to read a log that keeps changing */
#define RECORD_BYTES   sizeof(struct nvmf_disc_log_entry)
#define RECORDS_A_READ (PAGE_BYTES / RECORD_BYTES)
#define SECURITY_MASK  3 /* of a record's requirements */

/* From a field that is padded with spaces or zeroes. False unless it is one word that fits. */
static bool copy_word(char *word, size_t size, const char *field, size_t field_bytes)
{
	size_t length = strnlen(field, field_bytes);

	while (length && field[length - 1] == ' ')
		length--;
	if (length == 0 || length >= size)
		return false;
	for (size_t i = 0; i < length; i++)
		if ((uint8_t)field[i] <= ' ' || field[i] == '\x7f')
			return false;
	memcpy(word, field, length);
	word[length] = '\0';
	return true;
}

static bool decode_address(struct nvme_discovery_entry *entry,
			   const struct nvmf_disc_log_entry *record)
{
	int family = record->adrfam == NVMF_ADDR_FAMILY_IP4   ? AF_INET
		     : record->adrfam == NVMF_ADDR_FAMILY_IP6 ? AF_INET6
							      : AF_UNSPEC;
	char port[sizeof("65535")];
	unsigned long number;

	if (!copy_word(entry->address, sizeof(entry->address), record->traddr,
		       sizeof(record->traddr)) ||
	    inet_pton(family, entry->address, &(struct in6_addr){ 0 }) != 1 ||
	    !copy_word(port, sizeof(port), record->trsvcid, sizeof(record->trsvcid)) ||
	    port[strspn(port, "0123456789")])
		return false;
	entry->port = number = strtoul(port, NULL, 10);
	return number && number <= UINT16_MAX;
}

static bool decode(struct nvme_discovery_entry *entry, const struct nvmf_disc_log_entry *record)
{
	entry->subtype = record->subtype;
	entry->needs_tls = (record->treq & SECURITY_MASK) == NVMF_TREQ_REQUIRED &&
			   record->tsas.tcp.sectype != NVMF_TCP_SECTYPE_NONE;
	return record->trtype == NVMF_TRTYPE_TCP && record->subtype >= NVME_NQN_DISC &&
	       record->subtype <= NVME_NQN_CURR && decode_address(entry, record) &&
	       copy_word(entry->subsystem_nqn, sizeof(entry->subsystem_nqn), record->subnqn,
			 sizeof(record->subnqn));
}

static int read_header(struct nvme_controller *controller, struct nvmf_discovery_log *header,
		       struct error *error)
{
	int rc = nvme_get_log(controller, NVME_LOG_LID_DISCOVER, 0, sizeof(*header), error);

	if (rc)
		return rc;
	memcpy(header, controller->admin.buffer, sizeof(*header));
	if (header->recfmt)
		return fail(error, EPROTO, "The discovery log has the unknown format %u.",
			    header->recfmt);
	if (header->numrec > MAX_RECORDS)
		return fail(error, EPROTO, "The discovery log has more than %d records.",
			    MAX_RECORDS);
	return 0;
}

/* Returns how many of them are of use, or -errno. */
static int read_records(struct nvme_controller *controller, size_t records,
			struct nvme_discovery_entry *entries, struct error *error)
{
	const struct nvmf_disc_log_entry *page = controller->admin.buffer;
	int count = 0;

	for (size_t first = 0; first < records; first += RECORDS_A_READ) {
		size_t some = MIN(records - first, RECORDS_A_READ);
		int rc = nvme_get_log(controller, NVME_LOG_LID_DISCOVER,
				      sizeof(struct nvmf_discovery_log) + first * RECORD_BYTES,
				      some * RECORD_BYTES, error);

		if (rc)
			return rc;
		for (size_t i = 0; i < some; i++)
			count += decode(&entries[count], &page[i]);
	}
	return count;
}

/* -ESTALE if the log changed meanwhile. A read past the end of one that shrank may be rejected. */
static int read_once(struct nvme_controller *controller, struct nvme_discovery_entry **entries,
		     struct error *error)
{
	struct nvmf_discovery_log before, after;
	int rc = read_header(controller, &before, error), count;

	if (rc)
		return rc;
	*entries = xalloc((before.numrec + 1) * sizeof(**entries));
	count = read_records(controller, before.numrec, *entries, error);
	rc = read_header(controller, &after, error);
	if (rc == 0 && after.genctr != before.genctr)
		rc = fail(error, ESTALE, "The discovery log changes faster than it can be read.");
	if (rc || count < 0) {
		free(*entries);
		*entries = NULL;
	}
	return rc ?: count;
}

int nvme_read_discovery_log(struct nvme_controller *controller,
			    struct nvme_discovery_entry **entries, struct error *error)
{
	int count = -ESTALE;

	*entries = NULL;
	object_lock(&controller->lock);
	for (unsigned i = 0; i < ATTEMPTS && count == -ESTALE; i++)
		count = read_once(controller, entries, error);
	object_unlock(&controller->lock);
	return count;
}

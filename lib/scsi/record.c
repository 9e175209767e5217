/* Editing a unit's record, and translating between it and one daemon's view. */
#include "record.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define DAEMON_DIGITS 16

/* ---- Names. A controller's is part of a socket's path, so it is short and has no '/'. ---- */

struct scsi_name scsi_qualify(const char *name, uint64_t daemon)
{
	struct scsi_name qualified = { "" };

	if (!name[0] || strchr(name, '/'))
		memccpy(qualified.text, name, 0, NAME_BYTES - 1);
	else
		snprintf(qualified.text, NAME_BYTES, "%.*s/%016" PRIx64,
			 NAME_BYTES - DAEMON_DIGITS - 2, name, daemon);
	return qualified;
}

bool scsi_split_name(const char *qualified, struct scsi_name *plain, uint64_t *daemon)
{
	const char *slash = strchr(qualified, '/');

	if (!slash || slash == qualified ||
	    strspn(slash + 1, "0123456789abcdef") != DAEMON_DIGITS || slash[1 + DAEMON_DIGITS])
		return false;
	*plain = (struct scsi_name){ "" };
	memcpy(plain->text, qualified, slash - qualified);
	*daemon = strtoull(slash + 1, NULL, 16);
	return true;
}

static struct scsi_name unqualify(const char *name, uint64_t daemon)
{
	struct scsi_name plain;
	uint64_t its_daemon;

	return scsi_split_name(name, &plain, &its_daemon) && its_daemon == daemon
		       ? plain
		       : scsi_qualify(name, daemon);
}

/* ---- Views ---- */

static void translate(struct scsi_state *state, uint64_t daemon,
		      struct scsi_name (*rename)(const char *name, uint64_t daemon))
{
	memcpy(state->reserver, rename(state->reserver, daemon).text, NAME_BYTES);
	memcpy(state->holder, rename(state->holder, daemon).text, NAME_BYTES);
	for (unsigned i = 0; i < state->registrant_count; i++) {
		char *name = state->registrants[i].initiator;

		memcpy(name, rename(name, daemon).text, NAME_BYTES);
	}
	/* Only the daemon's own then match their names' checksums. */
	for (unsigned i = scsi_stopped_count(state); i-- > 0;)
		state->stopped_for[i] ^= daemon;
}

/* Names tell where each initiator is, so there is no other server to leave the state to. */
void scsi_record_view(const struct scsi_record *record, uint64_t daemon, struct scsi_state *view)
{
	*view = record->state;
	translate(view, daemon, unqualify);
	uuid_copy(view->server, scsi_this_server());
}

static void ensure_listed(struct scsi_record *record, const char *name)
{
	if (name[0] && !scsi_record_find(record, name))
		scsi_record_add(record, name);
}

void scsi_record_set_view(struct scsi_record *record, uint64_t daemon,
			  const struct scsi_state *view)
{
	struct scsi_state *state = &record->state;

	*state = *view;
	translate(state, daemon, scsi_qualify);
	uuid_clear(state->server);
	ensure_listed(record, state->reserver);
	for (unsigned i = 0; i < state->registrant_count; i++)
		ensure_listed(record, state->registrants[i].initiator);
}

/* ---- Initiators ---- */

const struct scsi_initiator *scsi_record_find(const struct scsi_record *record, const char *name)
{
	for (unsigned i = 0; i < record->initiator_count; i++)
		if (!strcmp(record->initiators[i].name, name))
			return &record->initiators[i];
	return NULL;
}

static void remove_initiator(struct scsi_record *record, unsigned index)
{
	memmove(&record->initiators[index], &record->initiators[index + 1],
		(--record->initiator_count - index) * sizeof(record->initiators[0]));
}

static unsigned oldest_without_claim(const struct scsi_record *record)
{
	unsigned index = 0;

	while (index < MAX_INITIATORS - 1 &&
	       (scsi_find_registrant(&record->state, record->initiators[index].name) ||
		!strcmp(record->state.reserver, record->initiators[index].name)))
		index++;
	return index;
}

/* One that is listed already becomes the newest. */
struct scsi_initiator *scsi_record_add(struct scsi_record *record, const char *name)
{
	const struct scsi_initiator *found = scsi_record_find(record, name);
	struct scsi_initiator entry = found ? *found : (struct scsi_initiator){ 0 };

	memccpy(entry.name, name, 0, NAME_BYTES - 1);
	if (found)
		remove_initiator(record, found - record->initiators);
	else if (record->initiator_count == MAX_INITIATORS)
		remove_initiator(record, oldest_without_claim(record));
	record->initiators[record->initiator_count] = entry;
	return &record->initiators[record->initiator_count++];
}

static void replace_name(char *name, const struct scsi_name *old, const struct scsi_name *new)
{
	if (!strcmp(name, old->text))
		memcpy(name, new->text, NAME_BYTES);
}

void scsi_record_move(struct scsi_record *record, const char *plain, uint64_t from, uint64_t to)
{
	struct scsi_name old = scsi_qualify(plain, from), new = scsi_qualify(plain, to);
	const struct scsi_initiator *displaced = scsi_record_find(record, new.text);
	struct scsi_state *state = &record->state;

	if (displaced)
		remove_initiator(record, displaced - record->initiators);
	for (unsigned i = 0; i < record->initiator_count; i++)
		replace_name(record->initiators[i].name, &old, &new);
	replace_name(state->reserver, &old, &new);
	replace_name(state->holder, &old, &new);
	for (unsigned i = 0; i < state->registrant_count; i++)
		replace_name(state->registrants[i].initiator, &old, &new);
	for (unsigned i = 0; i < MAX_STOPPED; i++)
		if (state->stopped_for[i] == (scsi_stop_entry(plain) ^ from))
			state->stopped_for[i] ^= from ^ to;
}

/* ---- Receipts ---- */

static unsigned find_receipt(const struct scsi_record *record, uint64_t daemon)
{
	unsigned index = 0;

	while (index < record->receipt_count && record->receipts[index].daemon != daemon)
		index++;
	return index;
}

uint64_t scsi_record_receipt(const struct scsi_record *record, uint64_t daemon)
{
	unsigned index = find_receipt(record, daemon);

	return index < record->receipt_count ? record->receipts[index].token : 0;
}

void scsi_record_set_receipt(struct scsi_record *record, struct scsi_receipt receipt)
{
	unsigned index = find_receipt(record, receipt.daemon) % MAX_RECEIPTS;

	if (index < record->receipt_count)
		memmove(&record->receipts[index], &record->receipts[index + 1],
			(--record->receipt_count - index) * sizeof(receipt));
	record->receipts[record->receipt_count++] = receipt;
}

/*
 * Which VM is which, in a cluster. A VM that starts under a name that the record has for another
 * daemon has either come from there or is a namesake. Only that daemon can tell.
 */
#include <stdlib.h>

#include "cluster.h"

#define MOST_ANSWERS 256

/* Daemons exchange these. The low bits are the VM's unit attentions. */
enum answer {
	ANSWER_ATTENTIONS = 0xffff,
	ANSWER_CONNECTED = 1 << 16,
	ANSWER_RUNNING = 1 << 17,
	ANSWER_MIGRATED = 1 << 18, /* it stopped during a migration */
};

/* An empty name stands for any. */
uint32_t scsi_cluster_answer(struct bdev_member *member, const char *name)
{
	const struct scsi_lu *lu = container_of(member, struct scsi_cluster, member)->lu;
	const struct scsi_nexus *nexus;
	uint32_t answer = 0;

	LIST_FOREACH(nexus, &lu->nexuses, lu_link) {
		const struct scsi_port *port = nexus->port;

		if (!name[0] || !strcmp(port->name, name))
			answer |= nexus->attentions | (port->connected ? ANSWER_CONNECTED : 0) |
				  (port->running ? ANSWER_RUNNING : 0) |
				  (!port->running && port->migrating ? ANSWER_MIGRATED : 0);
	}
	return answer;
}

struct answers {
	struct bdev_answer all[MOST_ANSWERS];
	int count;
};

static int ask(struct scsi_cluster *cluster, const char *name, struct answers *answers,
	       struct error *error)
{
	WITHOUT_CONTROL_LOCK(answers->count = cluster->ops->ask(&cluster->member, name,
								answers->all, MOST_ANSWERS, error));
	return MIN(answers->count, 0);
}

/* 0 from a daemon that is gone. */
static uint32_t answer_of(const struct answers *answers, uint64_t daemon)
{
	for (int i = 0; i < answers->count; i++)
		if (answers->all[i].daemon == daemon)
			return answers->all[i].value;
	return 0;
}

bool scsi_cluster_has_other_vms(struct scsi_lu *lu)
{
	struct answers answers = { 0 };
	bool found;

	object_lock(&lu->change_lock);
	found = lu->cluster && ask(lu->cluster, "", &answers, NULL);
	object_unlock(&lu->change_lock);
	for (int i = 0; i < answers.count; i++)
		found |= (answers.all[i].value & ANSWER_CONNECTED) != 0;
	return found;
}

/* ---- Namesakes ---- */

/* Fills in the other daemons that the record has this name for, and returns their number. */
static unsigned find_namesakes(const struct scsi_cluster *cluster, const struct scsi_record *record,
			       const char *name, uint64_t daemons[MAX_INITIATORS])
{
	struct scsi_name plain;
	unsigned count = 0;

	for (unsigned i = 0; i < record->initiator_count; i++)
		count += scsi_split_name(record->initiators[i].name, &plain, &daemons[count]) &&
			 daemons[count] != cluster->member.daemon && !strcmp(plain.text, name);
	return count;
}

bool scsi_cluster_has_namesake(const struct scsi_cluster *cluster, const struct scsi_record *record,
			       const char *name)
{
	uint64_t daemons[MAX_INITIATORS];

	return find_namesakes(cluster, record, name, daemons);
}

static bool is_listed(const struct scsi_cluster *cluster, const char *name)
{
	return scsi_record_find(cluster->record, scsi_qualify(name, cluster->member.daemon).text);
}

/* A VM that is listed is never taken for its namesake, even while that is paused or down. */
static int list_apart(struct scsi_cluster *cluster, const char *name, struct error *error)
{
	struct scsi_record *draft;

	if (is_listed(cluster, name))
		return 0;
	draft = scsi_cluster_draft(cluster);
	scsi_record_add(draft, scsi_qualify(name, cluster->member.daemon).text);
	return scsi_cluster_store(cluster, draft, "", error);
}

static bool find_unlisted_namesake(const struct scsi_cluster *cluster, struct scsi_name *name)
{
	const struct scsi_nexus *nexus;

	LIST_FOREACH(nexus, &cluster->lu->nexuses, lu_link) {
		const struct scsi_port *port = nexus->port;

		memcpy(name->text, port->name, NAME_BYTES);
		if (port->running && !port->arriving && nexus->arrival == ARRIVAL_DONE &&
		    !is_listed(cluster, port->name) &&
		    scsi_cluster_has_namesake(cluster, cluster->record, port->name))
			return true;
	}
	return false;
}

void scsi_cluster_note_namesakes(struct scsi_cluster *cluster)
{
	struct scsi_name name;
	int rc = 0;

	while (rc == 0 && find_unlisted_namesake(cluster, &name)) {
		rc = list_apart(cluster, name.text, NULL);
		if (rc == -ESTALE)
			rc = scsi_cluster_load(cluster, NULL);
	}
}

/* ---- Arriving ---- */

struct arrival {
	struct scsi_cluster *cluster;
	const char *name;
	struct answers answers;
	uint64_t asked_serial;
	bool has_moved;
};

/* Sets `*source` to the daemon that the VM has come from, if it has. */
static bool find_source(const struct arrival *arrival, uint64_t *source)
{
	uint64_t daemons[MAX_INITIATORS];
	unsigned count =
		find_namesakes(arrival->cluster, arrival->cluster->record, arrival->name, daemons);

	for (unsigned i = 0; i < count; i++) {
		*source = daemons[i];
		if (answer_of(&arrival->answers, *source) & ANSWER_MIGRATED)
			return true;
	}
	return count == 1 && !is_listed(arrival->cluster, arrival->name) &&
	       !(answer_of(&arrival->answers, *source) & ANSWER_RUNNING);
}

/* The source may also have been given some since it answered. */
static void inherit_attentions(const struct arrival *arrival, uint64_t source)
{
	struct scsi_cluster *cluster = arrival->cluster;
	const struct scsi_initiator *entry = scsi_record_find(
		cluster->record, scsi_qualify(arrival->name, cluster->member.daemon).text);
	struct scsi_nexus *nexus;

	LIST_FOREACH(nexus, &cluster->lu->nexuses, lu_link) {
		if (strcmp(nexus->port->name, arrival->name) != 0)
			continue;
		scsi_raise_attentions(nexus,
				      answer_of(&arrival->answers, source) & ANSWER_ATTENTIONS);
		scsi_raise_notices(nexus, entry->notices, arrival->asked_serial);
	}
	scsi_lu_publish(cluster->lu);
}

static int settle_in(struct arrival *arrival, struct error *error)
{
	struct scsi_cluster *cluster = arrival->cluster;
	struct scsi_record *draft;
	uint64_t source = 0;
	int rc = scsi_cluster_load(cluster, error);

	if (rc || !scsi_cluster_has_namesake(cluster, cluster->record, arrival->name))
		return rc;
	if (!find_source(arrival, &source))
		return list_apart(cluster, arrival->name, error);
	draft = scsi_cluster_draft(cluster);
	scsi_record_move(draft, arrival->name, source, cluster->member.daemon);
	rc = scsi_cluster_store(cluster, draft, "", error);
	arrival->has_moved = rc == 0;
	if (arrival->has_moved)
		inherit_attentions(arrival, source);
	return rc;
}

/* Most VMs have no namesake, and start without a word to the storage. */
static int admit(struct scsi_cluster *cluster, const char *name, struct error *error)
{
	struct arrival arrival = { cluster, name, .asked_serial = cluster->record->serial };
	struct scsi_lu *lu = cluster->lu;
	int rc;

	if (!scsi_cluster_has_namesake(cluster, cluster->record, name) ||
	    scsi_find_registrant(lu->state, name) || !strcmp(lu->state->reserver, name) ||
	    lu->shown.read_only)
		return 0;
	if (!cluster->joined)
		return fail(error, EAGAIN, "The daemon has yet to join the others that serve it.");
	rc = ask(cluster, name, &arrival.answers, error);
	if (rc)
		return rc;
	object_lock(&lu->file_lock);
	do
		rc = settle_in(&arrival, error);
	while (rc == -ESTALE);
	object_unlock(&lu->file_lock);
	if (arrival.has_moved && scsi_cluster_spread(cluster, error))
		log_error("%s: disk %s: other daemons may not know that the VM has moved. %s", name,
			  lu->bdev->name, error->text);
	return rc;
}

static enum scsi_arrival try_to_arrive(struct scsi_cluster *cluster, const char *name,
				       struct error *error)
{
	bool is_current = cluster->joined && !cluster->unreadable &&
			  cluster->ops->is_current(&cluster->member);

	if ((cluster->joined && scsi_cluster_import(cluster, NULL, error)) ||
	    admit(cluster, name, error))
		return ARRIVAL_FAILED;
	return is_current ? ARRIVAL_DONE : ARRIVAL_UNCHECKED;
}

enum scsi_arrival scsi_cluster_arrive(struct scsi_lu *lu, const char *name)
{
	enum scsi_arrival arrival = ARRIVAL_DONE;
	struct scsi_nexus *nexus;
	struct error error;
	bool is_news = true;

	object_lock(&lu->change_lock);
	if (lu->cluster)
		arrival = try_to_arrive(lu->cluster, name, &error);
	LIST_FOREACH(nexus, &lu->nexuses, lu_link) {
		if (strcmp(nexus->port->name, name) != 0)
			continue;
		is_news = nexus->arrival != arrival;
		scsi_set_arrival(nexus, arrival);
	}
	if (is_news && arrival == ARRIVAL_FAILED)
		log_error("%s: disk %s: the VM gets BUSY until its reservations can follow it. %s",
			  name, lu->bdev->name, error.text);
	object_unlock(&lu->change_lock);
	return arrival;
}

/* Nexuses come and go during each wait, so this goes by their IDs. */
void scsi_cluster_arrive_again(struct scsi_lu *lu)
{
	for (uint64_t below = UINT64_MAX;;) {
		const struct scsi_nexus *nexus;
		struct scsi_name name;

		LIST_FOREACH(nexus, &lu->nexuses, lu_link) /* the newest is first */
			if (nexus->running && nexus->arrival != ARRIVAL_DONE && nexus->id < below)
				break;
		if (!nexus)
			return;
		below = nexus->id;
		memcpy(name.text, nexus->port->name, NAME_BYTES);
		scsi_cluster_arrive(lu, name.text);
	}
}

/* The messages of one authentication. The target's are checked before any field is used. */
#include "auth.h"

#include <string.h>

#include "vscsi/secret.h"

enum message_type {
	COMMON = 0,
	DHCHAP = 1
};

enum message_id {
	NEGOTIATE = 0,
	CHALLENGE = 1,
	REPLY = 2,
	SUCCESS1 = 3,
	SUCCESS2 = 4,
	FAILURE2 = 0xf0, /* ours */
	FAILURE1 = 0xf1, /* the target's */
};

enum explanation {
	FAILED = 1,
	HASH_UNUSABLE = 4,
	GROUP_UNUSABLE = 5,
	INCORRECT_PAYLOAD = 6,
	INCORRECT_MESSAGE = 7,
};

#define AUTHENTICATION_FAILURE 1  /* the only reason code */
#define FIXED_BYTES	       16 /* of a struct dhchap_message, before its values */
#define ALL_HASHES	       (BIT(DHCHAP_HASH_IDS) - 2)
#define ALL_GROUPS	       (BIT(DHCHAP_GROUP_IDS) - 1)

struct header {
	uint8_t type, id;
	uint16_t reserved;
	uint16_t transaction;
};

struct negotiate {
	struct header header;
	uint8_t secure_channel, protocol_count;
	uint8_t protocol, reserved, hash_count, group_count;
	uint8_t hashes[30], groups[30];
};

/* Challenge, Reply, Success1 and Success2. Each leaves zero what it does not have. */
struct dhchap_message {
	struct header header;
	uint8_t hash_bytes, reserved;
	union {
		uint8_t hash;  /* Challenge */
		uint8_t valid; /* Reply: it has a challenge. Success1: it has a response. */
	};
	uint8_t group;
	uint16_t dh_bytes;
	uint32_t sequence;
	uint8_t values[NVME_AUTH_MESSAGE_BYTES - FIXED_BYTES];
};

struct failure {
	struct header header;
	uint8_t reason, explanation;
};

_Static_assert(sizeof(struct negotiate) == 72, "wire format");
_Static_assert(offsetof(struct dhchap_message, values) == FIXED_BYTES, "wire format");

union any_message {
	struct header header;
	struct dhchap_message dhchap;
	struct failure failure;
};

struct transaction {
	struct nvme_auth *auth;
	struct nvme_auth_link *link;
	struct dhchap_session session;
	uint8_t expected[DHCHAP_MAX_HASH_BYTES]; /* of the target */
	union any_message in;
	struct dhchap_message out;
};

/* ---- Settings ---- */

static int copy_nqn(char to[NVME_NQN_BYTES], const char *nqn, struct error *error)
{
	if (!nqn[0] || !memccpy(to, nqn, 0, NVME_NQN_BYTES))
		return fail(error, EINVAL, "An NQN must have 1 to %d bytes.", NVME_NQN_BYTES - 1);
	return 0;
}

static int copy_secret(struct dhchap_secret **secret, const char *text, struct error *error)
{
	if (!text)
		return 0;
	*secret = secret_alloc(sizeof(**secret), error);
	return *secret ? dhchap_parse_secret(*secret, text, error)
		       : error_set_errnum(error, ENOMEM);
}

int nvme_auth_init(struct nvme_auth *auth, const struct nvme_tcp_config *config,
		   struct error *error)
{
	int rc = copy_nqn(auth->hostnqn, config->hostnqn, error)
			 ?: copy_nqn(auth->subnqn, config->subnqn, error);

	auth->hashes = config->digests ? config->digests & ALL_HASHES : ALL_HASHES;
	auth->groups = config->dh_groups ? config->dh_groups & ALL_GROUPS : ALL_GROUPS;
	if (rc == 0 && config->controller_secret && !config->host_secret)
		rc = fail(error, EINVAL, "A dhchap_ctrlr_key needs a dhchap_key too.");
	rc = rc ?: copy_secret(&auth->host_secret, config->host_secret, error);
	return rc ?: copy_secret(&auth->controller_secret, config->controller_secret, error);
}

void nvme_auth_destroy(struct nvme_auth *auth)
{
	secret_free(auth->host_secret);
	secret_free(auth->controller_secret);
}

/* ---- Messages ---- */

static struct header header_of(const struct transaction *t, enum message_type type,
			       enum message_id id)
{
	return (struct header){ .type = type, .id = id, .transaction = t->auth->transaction };
}

static int send_message(struct transaction *t, void *message, size_t bytes, struct error *error)
{
	return t->link->carry(t->link, true, message, bytes, error);
}

static int reject(struct transaction *t, enum explanation explanation, const char *what,
		  struct error *error)
{
	struct failure failure = { header_of(t, COMMON, FAILURE2), AUTHENTICATION_FAILURE,
				   explanation };

	send_message(t, &failure, sizeof(failure), NULL);
	return fail(error, EACCES, "Authentication failed: the target %s.", what);
}

static int explain_refusal(const struct failure *failure, struct error *error)
{
	switch (failure->explanation) {
	case FAILED:
		return fail(error, EACCES,
			    "Authentication failed: the target refused it. Check that both sides "
			    "have the same keys for this host NQN.");
	case HASH_UNUSABLE:
	case GROUP_UNUSABLE:
		return fail(error, EACCES, "Authentication failed: the target takes no %s of ours.",
			    failure->explanation == HASH_UNUSABLE ? "hash" : "DH group");
	default:
		return fail(error, EACCES,
			    "Authentication failed: the target refused it, with explanation %u.",
			    failure->explanation);
	}
}

static int receive(struct transaction *t, enum message_id id, struct error *error)
{
	const struct header *header = &t->in.header;
	int rc;

	memset(&t->in, 0, sizeof(t->in));
	rc = t->link->carry(t->link, false, &t->in, sizeof(t->in), error);
	if (rc)
		return rc;
	if (header->type == COMMON && header->id == FAILURE1)
		return explain_refusal(&t->in.failure, error);
	if (header->type != DHCHAP || header->id != id ||
	    header->transaction != t->auth->transaction)
		return reject(t, INCORRECT_MESSAGE, "sent a message out of turn", error);
	return 0;
}

/* ---- The steps ---- */

/* The strongest comes first. */
static uint8_t list_ids(uint8_t *list, unsigned mask)
{
	uint8_t count = 0;

	for (int id = CHAR_BIT - 1; id >= 0; id--)
		if (mask & BIT(id))
			list[count++] = id;
	return count;
}

static bool is_offered(unsigned mask, uint8_t id)
{
	return id < CHAR_BIT && mask & BIT(id);
}

static int negotiate(struct transaction *t, struct error *error)
{
	struct negotiate message = {
		.header = header_of(t, COMMON, NEGOTIATE),
		.protocol_count = 1,
		.protocol = DHCHAP,
	};

	message.hash_count = list_ids(message.hashes, t->auth->hashes);
	message.group_count = list_ids(message.groups, t->auth->groups);
	return send_message(t, &message, sizeof(message), error);
}

static int receive_challenge(struct transaction *t, struct error *error)
{
	const struct dhchap_message *challenge = &t->in.dhchap;
	int rc = receive(t, CHALLENGE, error);

	if (rc)
		return rc;
	if (!is_offered(t->auth->hashes, challenge->hash))
		return reject(t, HASH_UNUSABLE, "chose a hash that we did not offer", error);
	if (!is_offered(t->auth->groups, challenge->group))
		return reject(t, GROUP_UNUSABLE, "chose a DH group that we did not offer", error);
	if (challenge->hash_bytes != dhchap_hash_bytes(challenge->hash) ||
	    challenge->dh_bytes > dhchap_group_bytes(challenge->group) ||
	    (challenge->group && !challenge->dh_bytes))
		return reject(t, INCORRECT_PAYLOAD, "sent a challenge with wrong lengths", error);
	t->session.hash = challenge->hash;
	t->session.transaction = t->auth->transaction;
	return 0;
}

/* Zero would mean that there is no challenge. */
static uint32_t next_sequence(struct nvme_auth *auth)
{
	if (!auth->sequence)
		dhchap_random(&auth->sequence, sizeof(auth->sequence));
	return ++auth->sequence ?: ++auth->sequence;
}

/* Its values are our response, our challenge or zeroes, and our public key. */
static int send_reply(struct transaction *t, struct error *error)
{
	const struct dhchap_message *challenge = &t->in.dhchap;
	struct dhchap_message *reply = &t->out;
	uint8_t *ours = reply->values + challenge->hash_bytes;
	struct nvme_auth *auth = t->auth;
	bool agreed = true;

	reply->header = header_of(t, DHCHAP, REPLY);
	reply->hash_bytes = challenge->hash_bytes;
	reply->dh_bytes = dhchap_group_bytes(challenge->group);
	if (challenge->group)
		WITHOUT_CONTROL_LOCK(
			agreed = dhchap_agree(&t->session, challenge->group,
					      challenge->values + challenge->hash_bytes,
					      challenge->dh_bytes, ours + reply->hash_bytes));
	if (!agreed)
		return reject(t, INCORRECT_PAYLOAD, "sent a public key outside its DH group",
			      error);
	dhchap_respond(&t->session, auth->host_secret,
		       &(struct dhchap_challenge){ challenge->values, challenge->sequence,
						   "HostHost", auth->hostnqn, auth->subnqn },
		       reply->values);
	if (auth->controller_secret) {
		reply->valid = 1;
		reply->sequence = next_sequence(auth);
		dhchap_random(ours, reply->hash_bytes);
		dhchap_respond(&t->session, auth->controller_secret,
			       &(struct dhchap_challenge){ ours, reply->sequence, "Controller",
							   auth->subnqn, auth->hostnqn },
			       t->expected);
	}
	return send_message(t, reply, FIXED_BYTES + 2 * reply->hash_bytes + reply->dh_bytes, error);
}

static int conclude(struct transaction *t, struct error *error)
{
	struct dhchap_message ours = { .header = header_of(t, DHCHAP, SUCCESS2) };
	const struct dhchap_message *theirs = &t->in.dhchap;
	size_t bytes = dhchap_hash_bytes(t->session.hash);
	int rc = receive(t, SUCCESS1, error);

	if (rc || !t->auth->controller_secret)
		return rc;
	/* Each challenge is tried once, so the time that this takes gives nothing away. */
	if (theirs->valid != 1 || theirs->hash_bytes != bytes ||
	    memcmp(theirs->values, t->expected, bytes) != 0)
		return reject(t, FAILED, "did not prove that it has the dhchap_ctrlr_key", error);
	return send_message(t, &ours, FIXED_BYTES, error);
}

int nvme_authenticate(struct nvme_auth *auth, struct nvme_auth_link *link, struct error *error)
{
	struct transaction t = { .auth = auth, .link = link };
	int rc;

	secret_init_gcrypt();
	auth->transaction++;
	rc = negotiate(&t, error) ?: receive_challenge(&t, error);
	rc = rc ?: send_reply(&t, error);
	rc = rc ?: conclude(&t, error);
	explicit_bzero(&t, sizeof(t));
	return rc;
}

/* DH-HMAC-CHAP, with the test as the target. Its private key is 1, so its public key is 2. */
#include <gcrypt.h>
#include <string.h>

#include "nvme/tcp/auth.h"
#include "support/unit.h"

/* The bytes 0, 1, 2 and so on. */
#define PLAIN_32 "DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"
#define HASHED_48                                                                                  \
	"DHHC-1:02:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vcSEgBQ==:"
#define HASHED_64                                                                                  \
	"DHHC-1:03:"                                                                               \
	"AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8gISIjJCUmJygpKissLS4vMDEyMzQ1Njc4OTo7PD0+"     \
	"P4zODhA=:"

/* Offsets in a message. */
enum {
	TYPE,
	ID,
	TRANSACTION = 4,
	HASH_BYTES = 6,
	HASH = 8,
	GROUP,
	DH_BYTES,
	SEQUENCE = 12,
	VALUES = 16
};
enum {
	VALID = HASH,
	EXPLANATION = 7
};
enum {
	NEGOTIATE,
	CHALLENGE,
	REPLY,
	SUCCESS1,
	SUCCESS2,
	FAILURE2 = 0xf0,
	FAILURE1
};

static struct target {
	struct nvme_tcp_config host;
	const char *secret; /* its own; NULL if it proves nothing */
	uint8_t hash, group;
	struct {
		uint8_t id, offset, value;
	} tampering;
	uint8_t negotiate[72], reply[NVME_AUTH_MESSAGE_BYTES];
	uint8_t last[16]; /* the start of the host's last message */
	bool host_was_right;
} target;

static struct error error;

static void respond(const char *text, const struct dhchap_challenge *challenge, uint8_t *response)
{
	static const int algorithms[] = { 0, GCRY_MD_SHA256, GCRY_MD_SHA384, GCRY_MD_SHA512 };
	struct dhchap_session session = { target.hash, .transaction = 1, .has_key = target.group };
	struct dhchap_secret secret;

	gcry_md_hash_buffer(algorithms[target.hash], session.key,
			    target.reply + VALUES + 2 * dhchap_hash_bytes(target.hash),
			    dhchap_group_bytes(target.group));
	CU_ASSERT_EQUAL(dhchap_parse_secret(&secret, text, NULL), 0);
	dhchap_respond(&session, &secret, challenge, response);
}

static void make_challenge(uint8_t *message)
{
	message[ID] = CHALLENGE;
	message[HASH] = target.hash;
	message[GROUP] = target.group;
	memcpy(message + SEQUENCE, "\4\3\2\1", 4); /* NOLINT(bugprone-not-null-terminated-result) */
	memset(message + VALUES, 0x11, message[HASH_BYTES]);
	message[DH_BYTES] = target.group != 0;
	message[VALUES + message[HASH_BYTES]] = 2;
}

static void make_success(uint8_t *message)
{
	struct dhchap_challenge theirs = { target.reply + VALUES + message[HASH_BYTES], 0,
					   "Controller", "nqn.target", "nqn.host" };
	uint8_t ours[DHCHAP_MAX_HASH_BYTES], expected[DHCHAP_MAX_HASH_BYTES];

	memset(ours, 0x11, sizeof(ours));
	respond(target.host.host_secret,
		&(struct dhchap_challenge){ ours, 0x01020304, "HostHost", "nqn.host",
					    "nqn.target" },
		expected);
	target.host_was_right = !memcmp(expected, target.reply + VALUES, message[HASH_BYTES]);
	message[ID] = SUCCESS1;
	message[VALID] = target.secret != NULL;
	memcpy(&theirs.sequence, target.reply + SEQUENCE, sizeof(theirs.sequence));
	if (target.secret)
		respond(target.secret, &theirs, message + VALUES);
}

static int carry(struct nvme_auth_link *link, bool sends, void *buffer, uint32_t bytes,
		 struct error *unused)
{
	uint8_t *message = buffer;

	if (sends) {
		memcpy(target.last, message, MIN(bytes, sizeof(target.last)));
		if (message[ID] == NEGOTIATE || message[ID] == REPLY)
			memcpy(message[ID] == REPLY ? target.reply : target.negotiate, message,
			       bytes);
		return 0;
	}
	message[TYPE] = message[TRANSACTION] = 1;
	message[HASH_BYTES] = dhchap_hash_bytes(target.hash);
	if (target.last[ID] == NEGOTIATE)
		make_challenge(message);
	else
		make_success(message);
	if (message[ID] == target.tampering.id)
		message[target.tampering.offset] = target.tampering.value;
	if (message[ID] == FAILURE1)
		message[TYPE] = 0;
	return 0;
}

static void begin(const char *host_secret, const char *controller_secret)
{
	target = (struct target){
		.host = { .hostnqn = "nqn.host",
			  .subnqn = "nqn.target",
			  .host_secret = host_secret,
			  .controller_secret = controller_secret },
		.secret = controller_secret,
		.hash = 1,
	};
}

static int authenticate(void)
{
	struct nvme_auth auth = { 0 };
	int rc = nvme_auth_init(&auth, &target.host, &error)
			 ?: nvme_authenticate(&auth, &(struct nvme_auth_link){ carry }, &error);

	nvme_auth_destroy(&auth);
	return rc;
}

static void secrets_are_checked_and_never_quoted(void)
{
	const char *const bad[] = {
		"",
		"DHHC-1:00:",
		"DHHC-1:00::",
		"DHHC-1:04:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:",
		"DHHC-2:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:",
		"DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR",
		"DHHC-1:00:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaS:",
		"DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAFVLu+w=:",
		HASHED_64 HASHED_64,
	};

	CU_ASSERT(!nvme_check_secret(PLAIN_32, NULL) && !nvme_check_secret(HASHED_48, NULL) &&
		  !nvme_check_secret(HASHED_64, NULL));
	for (unsigned i = 0; i < ARRAY_SIZE(bad); i++)
		CU_ASSERT(nvme_check_secret(bad[i], &error) == -EINVAL &&
			  !strstr(error.text, "AAEC"));
}

/* The answers are from Python's hmac. */
static void responses_have_these_bytes(void)
{
	begin(PLAIN_32, NULL);
	target.host.digests = BIT(1) | BIT(3);
	target.host.dh_groups = BIT(0) | BIT(2);
	CU_ASSERT_EQUAL(authenticate(), 0);
	CU_ASSERT(!memcmp(target.negotiate,
			  (uint8_t[72]){ [4] = 1, [7] = 1, 1, 0, 2, 2, 3, 1, [42] = 2, 0 }, 72));
	CU_ASSERT(!memcmp(target.reply, (uint8_t[16]){ 1, 2, 0, 0, 1, 0, 32 }, 16));
	CU_ASSERT(!memcmp(target.reply + VALUES, "\x7b\x15\x70\x36\x53\xd1\xca\xb2", 8));
	CU_ASSERT_EQUAL(target.last[ID], REPLY);

	begin(HASHED_48, NULL);
	CU_ASSERT_EQUAL(authenticate(), 0);
	CU_ASSERT(!memcmp(target.reply + VALUES, "\xc3\x29\xed\xc7\x5d\x25\x65\x0e", 8));
}

static void both_sides_prove_themselves_in_every_group(void)
{
	for (uint8_t group = 0; group < DHCHAP_GROUP_IDS; group++) {
		begin(HASHED_64, HASHED_48);
		target.hash = 1 + group % 3;
		target.group = group;
		CU_ASSERT(authenticate() == 0 && target.host_was_right);
		CU_ASSERT_EQUAL(target.last[ID], SUCCESS2);
	}
}

static void a_target_without_the_secret_is_refused(void)
{
	const char *const secrets[] = { NULL, PLAIN_32, HASHED_64 };

	for (unsigned i = 0; i < ARRAY_SIZE(secrets); i++) {
		begin(PLAIN_32, HASHED_48);
		target.secret = secrets[i];
		CU_ASSERT(authenticate() == -EACCES && strstr(error.text, "did not prove"));
		CU_ASSERT_EQUAL(target.last[ID], FAILURE2);
	}
}

static void bad_messages_are_refused(void)
{
	const struct {
		uint8_t id, offset, value, explanation;
	} cases[] = {
		{ CHALLENGE, TYPE, 2, 7 },	     { CHALLENGE, ID, SUCCESS1 + 1, 7 },
		{ CHALLENGE, TRANSACTION, 9, 7 },    { CHALLENGE, HASH, 0, 4 },
		{ CHALLENGE, HASH, 200, 4 },	     { CHALLENGE, HASH, 2, 4 },
		{ CHALLENGE, GROUP, 0, 5 },	     { CHALLENGE, GROUP, 6, 5 },
		{ CHALLENGE, HASH_BYTES, 255, 6 },   { CHALLENGE, DH_BYTES, 0, 6 },
		{ CHALLENGE, DH_BYTES + 1, 255, 6 }, { CHALLENGE, VALUES + 32, 0, 6 },
		{ CHALLENGE, VALUES + 32, 1, 6 },    { SUCCESS1, TRANSACTION, 9, 7 },
		{ SUCCESS1, HASH_BYTES, 0, 1 },	     { SUCCESS1, VALID, 0, 1 },
	};

	for (unsigned i = 0; i < ARRAY_SIZE(cases); i++) {
		begin(PLAIN_32, HASHED_48);
		target.host.digests = BIT(1);
		target.host.dh_groups = BIT(1);
		target.group = 1;
		memcpy(&target.tampering, &cases[i], sizeof(target.tampering));
		CU_ASSERT_EQUAL(authenticate(), -EACCES);
		CU_ASSERT(target.last[ID] == FAILURE2 &&
			  target.last[EXPLANATION] == cases[i].explanation);
	}
}

static void the_targets_refusal_is_reported(void)
{
	begin(PLAIN_32, NULL);
	memcpy(&target.tampering, (uint8_t[]){ SUCCESS1, ID, FAILURE1 }, sizeof(target.tampering));
	CU_ASSERT(authenticate() == -EACCES && strstr(error.text, "the target refused it"));
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(secrets_are_checked_and_never_quoted),
		TEST(responses_have_these_bytes),
		TEST(both_sides_prove_themselves_in_every_group),
		TEST(a_target_without_the_secret_is_refused),
		TEST(bad_messages_are_refused),
		TEST(the_targets_refusal_is_reported),
		CU_TEST_INFO_NULL,
	};

	return unit_main("nvme_tcp_auth", tests);
}

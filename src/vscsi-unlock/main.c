/* Unlocks one LUKS header for the daemon. vscsi/bdev/luks_unlock.h has the protocol. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>

#include "header.h"

#define HEADER_PATH "/proc/self/fd/" RTE_STR(LUKS_UNLOCK_HEADER_FD)

static const char usage[] =
	"Usage: " LUKS_UNLOCK_PROGRAM " " LUKS_UNLOCK_PROTOCOL "\n"
	"\n"
	"Derives the key of a LUKS volume for vscsid. Only the daemon runs it.\n";

static char last_complaint[256];

static void note_complaint(int level, const char *text, void *unused)
{
	if (level == CRYPT_LOG_ERROR)
		snprintf(last_complaint, sizeof(last_complaint), " %.*s", (int)strcspn(text, "\n"),
			 text);
}

/* It ends with the daemon, and the kernel picks it first if memory runs out. */
static void limit_self(void)
{
	FILE *score = fopen("/proc/self/oom_score_adj", "we");

	if (score) {
		fputs("1000", score);
		fclose(score);
	}
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	setrlimit(RLIMIT_CPU, &(struct rlimit){ LUKS_MAX_CPU_SECONDS, LUKS_MAX_CPU_SECONDS + 5 });
}

static int try_slot(struct crypt_device *device, int slot, const struct luks_request *request,
		    struct luks_reply *reply)
{
	size_t key_bytes = sizeof(reply->key);
	struct crypt_pbkdf_type kdf = { 0 };
	int rc;

	crypt_keyslot_get_pbkdf(device, slot, &kdf);
	if (kdf.max_memory_kb * KiB > request->max_memory_bytes)
		return fail(
			&reply->error, EOPNOTSUPP,
			"Its key slot %d needs %ju MiB of memory, and the limit here is %ju MiB. "
			"Give it a cheaper key slot.",
			slot, (uintmax_t)(kdf.max_memory_kb / KiB),
			(uintmax_t)(request->max_memory_bytes / MiB));
	rc = crypt_volume_key_get(device, slot, (char *)reply->key, &key_bytes, request->passphrase,
				  request->passphrase_bytes);
	if (rc < 0 && rc != -EPERM)
		return fail(&reply->error, rc == -ENOMEM ? ENOMEM : EINVAL,
			    "Its key slot %d cannot be used: %s.%s", slot, strerror(-rc),
			    last_complaint);
	if (rc >= 0)
		reply->key_bytes = key_bytes;
	return MIN(rc, 0);
}

static bool holds_data_key(struct crypt_device *device, int slot)
{
	crypt_keyslot_info status = crypt_keyslot_status(device, slot);

	return status == CRYPT_SLOT_ACTIVE || status == CRYPT_SLOT_ACTIVE_LAST;
}

/* The preferred slots go first, so that a cheap one for the daemon can spare it the others. */
static int try_slots(struct crypt_device *device, const struct luks_request *request,
		     struct luks_reply *reply)
{
	static const crypt_keyslot_priority order[] = { CRYPT_SLOT_PRIORITY_PREFER,
							CRYPT_SLOT_PRIORITY_NORMAL };
	bool has_newline = request->passphrase[request->passphrase_bytes - 1] == '\n';

	fail(&reply->error, EKEYREJECTED, "The passphrase opens none of its key slots.%s",
	     has_newline ? " The line break at the end of the key file counts." : "");
	for (size_t i = 0; i < ARRAY_SIZE(order); i++)
		for (int slot = 0; slot < crypt_keyslot_max(crypt_get_type(device)); slot++)
			if (holds_data_key(device, slot) &&
			    crypt_keyslot_get_priority(device, slot) == order[i] &&
			    try_slot(device, slot, request, reply) == 0)
				return 0;
	return -EKEYREJECTED;
}

static void unlock(const struct luks_request *request, struct luks_reply *reply)
{
	struct crypt_device *device = NULL;

	crypt_set_log_callback(NULL, note_complaint, NULL);
	crypt_metadata_locking(NULL, 0); /* the copy is private */
	if (crypt_init(&device, HEADER_PATH) || crypt_load(device, CRYPT_LUKS, NULL))
		fail(&reply->error, EINVAL, "It has no valid LUKS header.%s", last_complaint);
	else if (header_describe(device, reply) == 0 &&
		 reply->header_bytes <= request->copied_bytes &&
		 try_slots(device, request, reply) == 0)
		reply->error.errnum = 0;
	crypt_free(device);
}

static bool serve(struct luks_request *request, struct luks_reply *reply)
{
	if (!request || !reply || recv(LUKS_UNLOCK_SOCKET_FD, request, sizeof(*request), 0) <= 0 ||
	    request->passphrase_bytes - 1 >= sizeof(request->passphrase))
		return false;
	unlock(request, reply);
	return send(LUKS_UNLOCK_SOCKET_FD, reply, sizeof(*reply), 0) > 0;
}

int main(int argc, char **argv)
{
	struct luks_request *request;
	struct luks_reply *reply;
	bool served;

	if (argc != 2 || strcmp(argv[1], LUKS_UNLOCK_PROTOCOL) != 0) {
		bool asked = argc == 2 && !strcmp(argv[1], "--help");

		fputs(usage, asked ? stdout : stderr);
		return asked ? 0 : 2;
	}
	limit_self();
	request = secret_alloc(sizeof(*request), NULL);
	reply = secret_alloc(sizeof(*reply), NULL);
	served = serve(request, reply);
	secret_free(request);
	secret_free(reply);
	return !served;
}

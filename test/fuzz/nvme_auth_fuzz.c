/* A target's two messages of DH-HMAC-CHAP as input, and the text of a secret. */
#include <stdlib.h>
#include <string.h>

#include "nvme/tcp/auth.h"

#define SECRET "DHHC-1:01:AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh+KfiaR:"

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes);

struct script {
	struct nvme_auth_link link;
	const uint8_t *next;
	size_t left;
	unsigned messages;
};

/* The challenge is the first half. An input of zeroes makes well-formed messages. */
static int carry(struct nvme_auth_link *link, bool sends, void *buffer, uint32_t bytes,
		 struct error *error)
{
	static const uint8_t usual[2][9] = { { 1, 1, 0, 0, 1, 0, 32, 0, 1 },
					     { 1, 3, 0, 0, 1, 0, 32, 0, 1 } };
	struct script *script = container_of(link, struct script, link);
	size_t given = MIN(bytes, script->messages ? script->left : script->left / 2);
	uint8_t *message = buffer;

	if (bytes > NVME_AUTH_MESSAGE_BYTES)
		abort();
	if (sends)
		return 0;
	memcpy(message, script->next, given);
	for (size_t i = 0; i < sizeof(usual[0]); i++)
		message[i] ^= usual[script->messages][i];
	script->next += given;
	script->left -= given;
	script->messages++;
	return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes)
{
	/* The larger groups differ only in taking longer. */
	struct nvme_tcp_config config = {
		.hostnqn = "nqn.host",
		.subnqn = "nqn.target",
		.host_secret = SECRET,
		.controller_secret = bytes % 2 ? SECRET : NULL,
		.dh_groups = BIT(0) | BIT(1),
	};
	char *text = strndup((const char *)input, bytes);
	struct script script = { { carry }, input, bytes, 0 };
	struct nvme_auth auth = { 0 };
	struct error error;

	nvme_check_secret(text, &error);
	free(text);
	control_lock();
	if (nvme_auth_init(&auth, &config, &error))
		abort();
	/* No input can answer a random challenge. */
	if (nvme_authenticate(&auth, &script.link, &error) == 0 && config.controller_secret)
		abort();
	control_unlock();
	nvme_auth_destroy(&auth);
	return 0;
}

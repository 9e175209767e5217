/* The arithmetic of DH-HMAC-CHAP. Hashes and groups go by the specification's IDs. */
#pragma once

#include "vscsi/nvme.h"

#define DHCHAP_HASH_IDS	       4 /* none, SHA-256, SHA-384, SHA-512 */
#define DHCHAP_GROUP_IDS       6 /* none, ffdhe2048, 3072, 4096, 6144, 8192 */
#define DHCHAP_MAX_HASH_BYTES  64
#define DHCHAP_MAX_GROUP_BYTES 1024

struct dhchap_secret {
	uint8_t bytes;
	uint8_t hash; /* that ties it to its owner's NQN */
	uint8_t value[DHCHAP_MAX_HASH_BYTES];
};

int dhchap_parse_secret(struct dhchap_secret *secret, const char *text, struct error *error);

/* The rest need secret_init_gcrypt(). */
size_t dhchap_hash_bytes(uint8_t hash);
size_t dhchap_group_bytes(uint8_t group);
void dhchap_random(void *buffer, size_t bytes);

struct dhchap_session {
	uint8_t hash;
	uint16_t transaction;
	bool has_key;
	uint8_t key[DHCHAP_MAX_HASH_BYTES]; /* the hash of the Diffie-Hellman secret */
};

/*
 * Gives the session its key, and fills dhchap_group_bytes() of `ours`. False if their public key is
 * not usable. It takes up to a tenth of a second.
 */
bool dhchap_agree(struct dhchap_session *session, uint8_t group, const uint8_t *theirs,
		  size_t their_bytes, uint8_t *ours);

struct dhchap_challenge {
	const uint8_t *value;
	uint32_t sequence;
	const char *role; /* of the side that responds */
	const char *responder_nqn, *challenger_nqn;
};

void dhchap_respond(const struct dhchap_session *session, const struct dhchap_secret *secret,
		    const struct dhchap_challenge *challenge, uint8_t *response);

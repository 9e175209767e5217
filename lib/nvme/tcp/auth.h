/* DH-HMAC-CHAP, the host's side. */
#pragma once

#include "dhchap.h"

#define NVME_AUTH_MESSAGE_BYTES 4096

/* Who the two sides are, and how they prove it. */
struct nvme_auth {
	char hostnqn[NVME_NQN_BYTES], subnqn[NVME_NQN_BYTES];
	struct dhchap_secret *host_secret, *controller_secret; /* either may be NULL */
	unsigned hashes, groups; /* that we offer: a bit for each ID */
	uint16_t transaction;
	uint32_t sequence;
};

int nvme_auth_init(struct nvme_auth *auth, const struct nvme_tcp_config *config,
		   struct error *error);
void nvme_auth_destroy(struct nvme_auth *auth); /* also after a failure */

/* The queue that is to be authenticated. */
struct nvme_auth_link {
	/* Sends a message, or receives the target's, of at most `bytes`. */
	int (*carry)(struct nvme_auth_link *link, bool sends, void *message, uint32_t bytes,
		     struct error *error);
};

/*
 * Control, waits. With a controller secret, it succeeds only if the target proves that it has it.
 */
int nvme_authenticate(struct nvme_auth *auth, struct nvme_auth_link *link, struct error *error);

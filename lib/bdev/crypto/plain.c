/* A base that is ciphertext from its first block to its last, as SPDK's are. */
#include "disk.h"
#include "header.h"
#include "vscsi/control.h"

static int refuse_luks(struct bdev *base, const char *name, struct error *error)
{
	struct header_reader reader;
	int rc = header_reader_open(&reader, base, name, error);

	if (rc)
		return rc;
	WITHOUT_CONTROL_LOCK(rc = header_is_luks(&reader, error));
	if (rc > 0)
		rc = fail(
			error, EINVAL,
			"'%s' is a LUKS volume, and a write would destroy its header. Open it with "
			"bdev_luks_create.",
			base->name);
	return header_reader_close(&reader, error) ?: rc;
}

struct bdev *bdev_crypto_create(struct bdev *base, const struct bdev_crypto_config *config,
				struct error *error)
{
	struct crypto_volume volume = {
		.key = config->key->data,
		.key_bytes = config->key->bytes,
		.format = { .block_size = base->block_size,
			    .layout = config->layout,
			    .tweak_step = 1 },
		.passes_unmaps = true,
	};

	if (refuse_luks(base, config->name, error))
		return NULL;
	return crypto_disk_create(base, &volume, config->name, config->uuid, error);
}

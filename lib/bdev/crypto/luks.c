/* LUKS volumes: from a base and a passphrase to a key and a layout. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "bdev/driver.h"
#include "disk.h"
#include "header.h"
#include "unlocker.h"
#include "vscsi/control.h"

#define FIRST_COPY_BYTES (8 * MiB) /* both copies of the metadata, and usually every key slot */
#define STEP_BYTES	 MiB
#define TWEAK_UNIT	 512 /* dm-crypt counts these, whatever the sector size */
#define DIGEST_BYTES	 32

/* In secret memory. */
struct unlocking {
	struct luks_reply reply;
	uint8_t digest[DIGEST_BYTES]; /* of the header and the passphrase */
	struct luks_request request;
};

/* ---- Refusals, so that a waiting disk does not derive a key at every retry ---- */

#define REMEMBERED 256

static pthread_mutex_t refusals_lock = PTHREAD_MUTEX_INITIALIZER;
static struct refusal {
	uint8_t digest[DIGEST_BYTES];
	struct error error;
} * refusals; /* in secret memory, as a digest would test guesses quickly */
static unsigned refusal_count;

static bool recall_refusal(struct unlocking *unlocking)
{
	bool found = false;

	pthread_mutex_lock(&refusals_lock);
	for (unsigned i = 0; i < MIN(refusal_count, REMEMBERED) && !found; i++) {
		found = !memcmp(refusals[i].digest, unlocking->digest, DIGEST_BYTES);
		if (found)
			unlocking->reply.error = refusals[i].error;
	}
	pthread_mutex_unlock(&refusals_lock);
	return found;
}

static void remember_refusal(const struct unlocking *unlocking)
{
	pthread_mutex_lock(&refusals_lock);
	refusals = refusals ?: secret_alloc(REMEMBERED * sizeof(*refusals), NULL);
	if (refusals) {
		struct refusal *refusal = &refusals[refusal_count++ % REMEMBERED];

		memcpy(refusal->digest, unlocking->digest, DIGEST_BYTES);
		refusal->error = unlocking->reply.error;
	}
	pthread_mutex_unlock(&refusals_lock);
}

/* ---- Unlocking, without the control lock ---- */

static uint64_t bytes_of(const struct bdev *bdev)
{
	return bdev->nblocks * bdev->block_size;
}

/* libcryptsetup wants a file, and a base may have none. */
static int copy_header(const struct header_reader *reader, int fd, uint64_t bytes,
		       gcry_md_hd_t digest, struct error *error)
{
	uint8_t *piece = mem_reserve(STEP_BYTES, error);
	int rc = 0;

	if (!piece)
		return -ENOMEM;
	for (uint64_t at = 0; at < bytes && rc == 0; at += STEP_BYTES) {
		ssize_t length = MIN(bytes - at, STEP_BYTES);

		rc = header_read(reader, at, piece, length, error);
		if (rc || is_zero(piece, length))
			continue;
		gcry_md_write(digest, &at, sizeof(at));
		gcry_md_write(digest, piece, length);
		if (pwrite(fd, piece, length, at) != length)
			rc = fail(error, ENOMEM, "Cannot copy a LUKS header: %m.");
	}
	mem_unreserve(piece, STEP_BYTES);
	return rc;
}

static int prepare_copy(const struct header_reader *reader, int fd, struct unlocking *unlocking,
			struct error *error)
{
	const struct luks_request *request = &unlocking->request;
	uint64_t base_bytes = bytes_of(reader->base);
	gcry_md_hd_t digest;
	int rc;

	secret_init_gcrypt();
	if (fd < 0 || ftruncate(fd, base_bytes) ||
	    gcry_md_open(&digest, GCRY_MD_SHA256, GCRY_MD_FLAG_SECURE))
		return fail(error, ENOMEM, "Cannot copy a LUKS header: %m.");
	gcry_md_write(digest, &base_bytes, sizeof(base_bytes));
	rc = copy_header(reader, fd, request->copied_bytes, digest, error);
	gcry_md_write(digest, request->passphrase, request->passphrase_bytes);
	memcpy(unlocking->digest, gcry_md_read(digest, 0), DIGEST_BYTES);
	gcry_md_close(digest);
	return rc;
}

static int try_with_copy(const struct header_reader *reader, uint64_t bytes,
			 struct unlocking *unlocking, struct error *error)
{
	struct error *refusal = &unlocking->reply.error;
	int fd = memfd_create("LUKS header", MFD_CLOEXEC), rc;

	unlocking->request.copied_bytes = MIN(roundup(bytes, STEP_BYTES), bytes_of(reader->base));
	rc = prepare_copy(reader, fd, unlocking, error);
	if (rc == 0 && !recall_refusal(unlocking)) {
		rc = unlocker_run(fd, &unlocking->request, &unlocking->reply, &reader->evicted,
				  error);
		refusal->text[sizeof(refusal->text) - 1] = '\0';
		if (rc == 0 && refusal->errnum && refusal->errnum != ENOMEM)
			remember_refusal(unlocking);
	}
	close_if_open(fd);
	if (rc == 0 && refusal->errnum)
		return fail(error, refusal->errnum, "Cannot unlock '%s'. %s", reader->base->name,
			    refusal->text);
	return rc;
}

static int unlock(const struct header_reader *reader, struct unlocking *unlocking,
		  struct error *error)
{
	int rc = try_with_copy(reader, FIRST_COPY_BYTES, unlocking, error);
	uint64_t needed = unlocking->reply.header_bytes;

	if (rc || needed <= unlocking->request.copied_bytes)
		return rc;
	return try_with_copy(reader, MIN(needed, LUKS_MAX_HEADER_BYTES), unlocking, error);
}

/* ---- The device ---- */

static int check_layout(const struct bdev *base, const struct luks_reply *reply,
			struct error *error)
{
	uint64_t room = bytes_of(base) - MIN(bytes_of(base), reply->data_offset);

	if (bdev_check_block_size(reply->sector_bytes, NULL) ||
	    (reply->key_bytes != 32 && reply->key_bytes != 64) ||
	    reply->data_offset < reply->header_bytes)
		return fail(error, EINVAL,
			    "The LUKS header on '%s' is damaged, or is for data on another device.",
			    base->name);
	if (reply->sector_bytes < base->block_size || reply->data_offset % base->block_size)
		return fail(
			error, EINVAL,
			"The LUKS volume on '%s' has %u-byte sectors from byte %ju on, which are "
			"not whole %u-byte blocks. Give its base 512-byte blocks.",
			base->name, reply->sector_bytes, (uintmax_t)reply->data_offset,
			base->block_size);
	if (room < MAX(reply->data_bytes, reply->sector_bytes) ||
	    reply->data_bytes % reply->sector_bytes)
		return fail(error, EINVAL, "'%s' is too small for the LUKS volume on it.",
			    base->name);
	return 0;
}

static struct bdev *create_unlocked(struct bdev *base, const struct bdev_luks_config *config,
				    const struct luks_reply *reply, struct error *error)
{
	struct crypto_volume volume = {
		.is_luks = true,
		.key = reply->key,
		.key_bytes = reply->key_bytes,
		.format = { .block_size = reply->sector_bytes,
			    .layout = CRYPTO_TWEAK_PLAIN64,
			    .first_tweak = reply->first_tweak,
			    .tweak_step = reply->sector_bytes / TWEAK_UNIT },
		.offset_bytes = reply->data_offset,
		.bytes = reply->data_bytes,
		.passes_unmaps = config->allow_discards || reply->allows_discards,
	};
	char header_uuid[UUID_STR_LEN];

	if (check_layout(base, reply, error))
		return NULL;
	/* Copies and clones of an image have the same header. */
	uuid_unparse_lower(reply->uuid, header_uuid);
	bdev_derive_uuid(volume.storage, base->uuid, "luks %s", header_uuid);
	return crypto_disk_create(base, &volume, config->name, config->uuid, error);
}

struct bdev *bdev_luks_create(struct bdev *base, const struct bdev_luks_config *config,
			      struct error *error)
{
	struct unlocking *unlocking = secret_alloc(sizeof(*unlocking), error);
	struct header_reader reader;
	struct bdev *bdev = NULL;
	int rc;

	if (unlocking && bdev_check_unused(config->name, config->uuid, error) == 0 &&
	    header_reader_open(&reader, base, config->name, error) == 0) {
		unlocking->request.passphrase_bytes = config->passphrase->bytes;
		memcpy(unlocking->request.passphrase, config->passphrase->data,
		       config->passphrase->bytes);
		WITHOUT_CONTROL_LOCK(rc = unlock(&reader, unlocking, error));
		if (header_reader_close(&reader, error) == 0 && rc == 0)
			bdev = create_unlocked(base, config, &unlocking->reply, error);
	}
	secret_free(unlocking);
	return bdev;
}

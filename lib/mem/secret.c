#include "vscsi/secret.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include "vscsi/mem.h"

struct allocation {
	size_t bytes; /* with this header */
	alignas(CACHE_LINE) uint8_t memory[];
};

/* Copies zeroes through the same registers. A short copy and a long one use different ones. */
void secret_wipe_registers(void)
{
	void *(*volatile copy)(void *, const void *, size_t) = memcpy; /* never inlined */
	uint8_t zeroes[KiB] = { 0 }, sink[KiB];

	copy(sink, zeroes, KiB / 2);
	copy(sink, zeroes, KiB);
}

static bool keep_out_of_swap(void *memory, size_t bytes)
{
	struct sysinfo host;

	return mlock2(memory, bytes, MLOCK_ONFAULT) == 0 ||
	       (sysinfo(&host) == 0 && host.totalswap == 0);
}

void *secret_alloc(size_t bytes, struct error *error)
{
	size_t total = sizeof(struct allocation) + bytes;
	struct allocation *allocation = mem_reserve(total, error);

	prctl(PR_SET_DUMPABLE, 0);
	if (!allocation)
		return NULL;
	if (madvise(allocation, total, MADV_DONTDUMP) || !keep_out_of_swap(allocation, total)) {
		mem_unreserve(allocation, total);
		fail(error, ENOMEM,
		     "A key cannot be kept out of swap. Raise the daemon's limit on locked "
		     "memory.");
		return NULL;
	}
	allocation->bytes = total;
	return allocation->memory;
}

static size_t size_of(void *memory)
{
	return container_of(memory, struct allocation, memory)->bytes - sizeof(struct allocation);
}

void *secret_realloc(void *memory, size_t bytes)
{
	void *moved = secret_alloc(bytes, NULL);

	if (moved && memory) {
		memcpy(moved, memory, MIN(bytes, size_of(memory)));
		secret_free(memory);
	}
	return moved;
}

void secret_free(void *memory)
{
	struct allocation *allocation;

	if (!memory)
		return;
	allocation = container_of(memory, struct allocation, memory);
	explicit_bzero(memory, size_of(memory));
	secret_wipe_registers();
	mem_unreserve(allocation, allocation->bytes);
}

struct secret *secret_create(size_t bytes, struct error *error)
{
	struct secret *secret = secret_alloc(sizeof(*secret) + bytes + 1, error);

	if (secret)
		secret->bytes = bytes;
	return secret;
}

struct secret *secret_copy(const struct secret *secret, struct error *error)
{
	struct secret *copy = secret_create(secret->bytes, error);

	if (copy)
		memcpy(copy->data, secret->data, secret->bytes);
	return copy;
}

/* ---- Files ---- */

static int check_file(int fd, const char *path, mode_t forbidden, struct error *error)
{
	struct stat status;

	if (fd < 0 || fstat(fd, &status))
		return fail(error, ENOKEY, "Cannot open the key file %s: %m.", path);
	if (!S_ISREG(status.st_mode) || status.st_size == 0 ||
	    status.st_size > (off_t)SECRET_MAX_BYTES)
		return fail(error, ENOKEY,
			    "The key file %s must be a plain file of 1 byte to 64 KiB.", path);
	if (status.st_mode & forbidden)
		return fail(error, EPERM,
			    "Other users have access to the key file %s. Give it mode 0600.", path);
	return (int)status.st_size;
}

static struct secret *read_file(const char *path, mode_t forbidden, struct error *error)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
	int bytes = check_file(fd, path, forbidden, error);
	struct secret *secret = bytes > 0 ? secret_create(bytes, error) : NULL;

	if (secret && read(fd, secret->data, bytes) != bytes) {
		fail(error, ENOKEY, "Cannot read all of the key file %s.", path);
		secret_free(secret);
		secret = NULL;
	}
	close_if_open(fd);
	return secret;
}

struct secret *secret_read_file(const char *path, struct error *error)
{
	return read_file(path, S_IRWXG | S_IRWXO, error);
}

struct secret *secret_read_credential(const char *name, struct error *error)
{
	const char *folder = getenv("CREDENTIALS_DIRECTORY");
	struct secret *secret;
	char *path;

	if (!folder) {
		fail(error, ENOKEY,
		     "systemd has given the daemon no credentials. Add '%s' to its unit with "
		     "LoadCredential=, and restart it.",
		     name);
		return NULL;
	}
	path = xasprintf("%s/%s", folder, name);
	/* systemd grants access by an ACL, which shows in the group's bits. */
	secret = read_file(path, S_IRWXO, error);
	free(path);
	return secret;
}

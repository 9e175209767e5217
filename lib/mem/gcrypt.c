/* libgcrypt, with its key schedules in secret memory. */
#include <gcrypt.h>
#include <pthread.h>

#include "vscsi/secret.h"

static void *allocate(size_t bytes)
{
	return secret_alloc(bytes, NULL);
}

static int is_secure(const void *memory)
{
	return true;
}

static void initialise(void)
{
	gcry_set_allocation_handler(allocate, allocate, is_secure, secret_realloc, secret_free);
	gcry_check_version(NULL);
	gcry_control(GCRYCTL_INITIALIZATION_FINISHED, 0);
}

void secret_init_gcrypt(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;

	pthread_once(&once, initialise);
}

#include "library.h"

#include <dlfcn.h>
#include <pthread.h>

struct ceph_functions libceph;

static bool find_functions(void *library)
{
#define CEPH_ENTRY(name) { #name, (void **)&libceph.name },
	static const struct {
		const char *name;
		void **address;
	} entries[] = { CEPH_FUNCTIONS(CEPH_ENTRY) };

	for (size_t i = 0; i < ARRAY_SIZE(entries); i++) {
		*entries[i].address = dlsym(library, entries[i].name);
		if (!*entries[i].address)
			return false;
	}
	return true;
}

int ceph_load(struct error *error)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
	static bool loaded;
	int rc = 0;

	pthread_mutex_lock(&lock);
	if (!loaded) {
		void *library = dlopen("librbd.so.1", RTLD_NOW);

		loaded = library && find_functions(library);
	}
	if (!loaded)
		rc = fail(error, ENOENT, "Cannot load librbd: %s. Install librbd1 16 or later.",
			  dlerror());
	pthread_mutex_unlock(&lock);
	return rc;
}

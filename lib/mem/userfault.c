#include "userfault.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <pthread.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* One for all mappings, as there may be thousands. It is never closed. */
static _Atomic int userfault_fd = -1;

static int open_userfault(void)
{
	struct uffdio_api api = {
		.api = UFFD_API,
		.features = UFFD_FEATURE_SIGBUS | UFFD_FEATURE_MINOR_SHMEM,
	};
	int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);

	if (fd < 0 || ioctl(fd, UFFDIO_API, &api) == 0)
		return fd;
	close(fd);
	return -1;
}

static bool have_userfault(void)
{
	static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

	pthread_mutex_lock(&lock);
	if (userfault_fd < 0)
		userfault_fd = open_userfault();
	pthread_mutex_unlock(&lock);
	return userfault_fd >= 0;
}

int userfault_register(void *address, size_t bytes, struct error *error)
{
	/* MINOR also turns off fault-around, and hugetlb's sharing of page tables. */
	struct uffdio_register request = {
		.range = { (uintptr_t)address, bytes },
		.mode = UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_MINOR,
	};

	if (have_userfault() && ioctl(userfault_fd, UFFDIO_REGISTER, &request) == 0)
		return 0;
	return fail(error, ENOTSUP,
		    "Cannot use userfaultfd to notice pages that a balloon discards: %m. It needs "
		    "Linux 5.14, and any seccomp filter must allow that system call.");
}

bool userfault_fill(void *address, size_t bytes)
{
	struct uffdio_continue request = { .range = { (uintptr_t)address, bytes } };

	return ioctl(userfault_fd, UFFDIO_CONTINUE, &request) == 0;
}

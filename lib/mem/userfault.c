#include "userfault.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int userfault_register(void *address, size_t bytes, struct error *error)
{
	struct uffdio_api api = {
		.api = UFFD_API,
		.features = UFFD_FEATURE_SIGBUS | UFFD_FEATURE_MINOR_SHMEM,
	};
	/* MINOR also turns off fault-around, and hugetlb's sharing of page tables. */
	struct uffdio_register request = {
		.range = { (uintptr_t)address, bytes },
		.mode = UFFDIO_REGISTER_MODE_MISSING | UFFDIO_REGISTER_MODE_MINOR,
	};
	int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | UFFD_USER_MODE_ONLY);

	if (fd >= 0 && !ioctl(fd, UFFDIO_API, &api) && !ioctl(fd, UFFDIO_REGISTER, &request))
		return fd;
	error_set(error,
		  "Cannot use userfaultfd to notice pages that a balloon discards: %m. It needs "
		  "Linux 5.14, and any seccomp filter must allow that system call.");
	close_if_open(fd);
	return -ENOTSUP;
}

bool userfault_fill(int fd, void *address, size_t bytes)
{
	struct uffdio_continue request = { .range = { (uintptr_t)address, bytes } };

	return ioctl(fd, UFFDIO_CONTINUE, &request) == 0;
}

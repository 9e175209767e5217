/*
 * VFIO's ioctls. The device's descriptor is a memfd that holds BAR 0 and the configuration space.
 */
#include <fcntl.h>
#include <linux/pci_regs.h>
#include <linux/vfio.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "simulator.h"

#define CONFIG_OFFSET DRIVE_BAR_BYTES
#define IOVA_BITS     48
#define MOST_MAPPINGS 65535 /* as in Linux */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct vfio_iommu_type1_dma_map mappings[MOST_MAPPINGS];
static unsigned mapping_count;
static int device_fd;

_Noreturn void give_up(const char *why)
{
	fprintf(stderr, "simulator: %s\n", why);
	_exit(EXIT_FAILURE);
}

unsigned long setting(const char *name)
{
	const char *text = getenv(name);

	if (!text)
		give_up(xasprintf("%s is not set", name));
	return strtoul(text, NULL, 10);
}

void start_thread(void *(*function)(void *))
{
	pthread_attr_t attributes;
	pthread_t thread;
	sigset_t signals;
	cpu_set_t cores;

	CPU_ZERO(&cores);
	CPU_SET(setting("SIMULATOR_CORE"), &cores);
	sigfillset(&signals);
	pthread_attr_init(&attributes);
	pthread_attr_setaffinity_np(&attributes, sizeof(cores), &cores);
	pthread_attr_setsigmask_np(&attributes, &signals);
	if (pthread_create(&thread, &attributes, function, NULL))
		give_up("cannot start a thread");
	pthread_attr_destroy(&attributes);
}

/* ---- The IOMMU ---- */

void *iommu_translate(uint64_t iova, size_t bytes)
{
	void *address = NULL;

	pthread_mutex_lock(&lock);
	for (unsigned i = 0; i < mapping_count; i++)
		if (iova >= mappings[i].iova && iova + bytes <= mappings[i].iova + mappings[i].size)
			address = (void *)(uintptr_t)(mappings[i].vaddr + iova - mappings[i].iova);
	pthread_mutex_unlock(&lock);
	return address;
}

static int map(const struct vfio_iommu_type1_dma_map *request)
{
	int result = -ENOSPC;

	/* Pinning faults the pages in, so that no request has to. */
	if (madvise((void *)(uintptr_t)request->vaddr, request->size, MADV_POPULATE_WRITE))
		return -EFAULT;
	pthread_mutex_lock(&lock);
	if (mapping_count < MOST_MAPPINGS) {
		mappings[mapping_count++] = *request;
		result = 0;
	}
	pthread_mutex_unlock(&lock);
	return result;
}

static int unmap(const struct vfio_iommu_type1_dma_unmap *request)
{
	pthread_mutex_lock(&lock);
	for (unsigned i = mapping_count; i--;)
		if (mappings[i].iova - request->iova < request->size)
			mappings[i] = mappings[--mapping_count];
	pthread_mutex_unlock(&lock);
	return 0;
}

static int describe_iommu(struct vfio_iommu_type1_info *info)
{
	const struct vfio_iommu_type1_info_cap_iova_range capability = {
		.header = { .id = VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE, .version = 1 },
		.nr_iovas = 1,
	};
	const struct vfio_iova_range range = { .end = BIT(IOVA_BITS) - 1 };

	if (info->argsz < sizeof(*info) + sizeof(capability) + sizeof(range))
		return -EINVAL;
	info->flags = VFIO_IOMMU_INFO_PGSIZES | VFIO_IOMMU_INFO_CAPS;
	info->iova_pgsizes = PAGE_BYTES | 2 * MiB;
	info->cap_offset = sizeof(*info);
	memcpy(mempcpy(info + 1, &capability, sizeof(capability)), &range, sizeof(range));
	return 0;
}

/* ---- The device ---- */

static void create_device(void)
{
	size_t bytes = CONFIG_OFFSET + PCI_CFG_SPACE_EXP_SIZE;
	uint8_t *memory = MAP_FAILED;

	device_fd = memfd_create("drive", MFD_CLOEXEC);
	if (device_fd >= 0 && ftruncate(device_fd, bytes) == 0)
		memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, device_fd, 0);
	if (memory == MAP_FAILED)
		give_up("cannot make the drive's registers");
	memory[CONFIG_OFFSET + PCI_COMMAND] = PCI_COMMAND_MEMORY;
	drive_start(memory);
	guests_start();
}

static int open_device(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	int fd;

	pthread_once(&once, create_device);
	fd = fcntl(device_fd, F_DUPFD_CLOEXEC, 0);
	return fd < 0 ? -errno : fd;
}

static int describe_device(struct vfio_device_info *info)
{
	info->flags = VFIO_DEVICE_FLAGS_PCI;
	info->num_regions = VFIO_PCI_NUM_REGIONS;
	info->num_irqs = VFIO_PCI_NUM_IRQS;
	return 0;
}

static int describe_region(struct vfio_region_info *region)
{
	*region = (struct vfio_region_info){ .argsz = sizeof(*region), .index = region->index };
	if (region->index == VFIO_PCI_BAR0_REGION_INDEX) {
		region->flags = VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE |
				VFIO_REGION_INFO_FLAG_MMAP;
		region->size = DRIVE_BAR_BYTES;
	} else if (region->index == VFIO_PCI_CONFIG_REGION_INDEX) {
		region->flags = VFIO_REGION_INFO_FLAG_READ | VFIO_REGION_INFO_FLAG_WRITE;
		region->offset = CONFIG_OFFSET;
		region->size = PCI_CFG_SPACE_EXP_SIZE;
	}
	return 0;
}

static int describe_interrupt(struct vfio_irq_info *info)
{
	info->flags = VFIO_IRQ_INFO_EVENTFD;
	info->count = 1;
	return 0;
}

static int answer(unsigned long request, void *argument)
{
	switch (request) {
	case VFIO_GET_API_VERSION:
		return VFIO_API_VERSION;
	case VFIO_CHECK_EXTENSION:
		return (uintptr_t)argument == VFIO_TYPE1_IOMMU ||
		       (uintptr_t)argument == VFIO_TYPE1v2_IOMMU;
	case VFIO_GROUP_GET_STATUS:
		((struct vfio_group_status *)argument)->flags = VFIO_GROUP_FLAGS_VIABLE;
		return 0;
	case VFIO_SET_IOMMU:
	case VFIO_GROUP_SET_CONTAINER:
	case VFIO_GROUP_UNSET_CONTAINER:
	case VFIO_DEVICE_SET_IRQS:
		return 0;
	case VFIO_IOMMU_GET_INFO:
		return describe_iommu(argument);
	case VFIO_IOMMU_MAP_DMA:
		return map(argument);
	case VFIO_IOMMU_UNMAP_DMA:
		return unmap(argument);
	case VFIO_GROUP_GET_DEVICE_FD:
		return open_device();
	case VFIO_DEVICE_GET_INFO:
		return describe_device(argument);
	case VFIO_DEVICE_GET_REGION_INFO:
		return describe_region(argument);
	case VFIO_DEVICE_GET_IRQ_INFO:
		return describe_interrupt(argument);
	default:
		return -EINVAL;
	}
}

__attribute__((visibility("default"))) int ioctl(int fd, unsigned long request, ...)
{
	va_list arguments;
	void *argument;
	int result;

	va_start(arguments, request);
	argument = va_arg(arguments, void *);
	va_end(arguments);
	if (_IOC_TYPE(request) != VFIO_TYPE)
		return syscall(SYS_ioctl, fd, request, argument);
	/*
	 * The container's ioctls share numbers with the device's, but none of those that we answer.
	 */
	result = answer(request, argument);
	if (result < 0)
		errno = -result;
	return MAX(result, -1);
}

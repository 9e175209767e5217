#include "vfio_group.h"

#include <fcntl.h>
#include <linux/vfio.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "vscsi/mem.h"

#define CONTAINER_PATH "/dev/vfio/vfio"
#define IOMMUFD_PATH   "/dev/iommu"

struct vfio_group {
	char *path;
	int fd;
	unsigned users;
	LIST_ENTRY(vfio_group) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, vfio_group) groups;
static int container = -1; /* open while there are groups */

/* ---- The container ---- */

static int map(void *address, uint64_t iova, size_t bytes)
{
	struct vfio_iommu_type1_dma_map request = {
		.argsz = sizeof(request),
		.flags = VFIO_DMA_MAP_FLAG_READ | VFIO_DMA_MAP_FLAG_WRITE,
		.vaddr = (uintptr_t)address,
		.iova = iova,
		.size = bytes,
	};

	return ioctl(container, VFIO_IOMMU_MAP_DMA, &request) ? -errno : 0;
}

static void unmap(uint64_t iova, size_t bytes)
{
	struct vfio_iommu_type1_dma_unmap request = {
		.argsz = sizeof(request),
		.iova = iova,
		.size = bytes,
	};

	if (ioctl(container, VFIO_IOMMU_UNMAP_DMA, &request))
		log_error("cannot take memory away from the drives: %m");
}

static void read_ranges(struct iommu *iommu)
{
	union {
		struct vfio_iommu_type1_info info;
		uint8_t bytes[PAGE_BYTES];
	} reply = { .bytes = { 0 } };
	struct vfio_iommu_type1_info_cap_iova_range found;

	reply.info.argsz = sizeof(reply);
	if (ioctl(container, VFIO_IOMMU_GET_INFO, &reply))
		return;
	/* Copied out, as the kernel does not align the chain. */
	for (uint32_t offset = reply.info.cap_offset; offset; offset = found.header.next) {
		memcpy(&found, reply.bytes + offset, sizeof(found));
		if (found.header.id != VFIO_IOMMU_TYPE1_INFO_CAP_IOVA_RANGE)
			continue;
		_Static_assert(sizeof(struct iova_range) == sizeof(struct vfio_iova_range),
			       "alike");
		iommu->range_count = MIN(found.nr_iovas, ARRAY_SIZE(iommu->ranges));
		memcpy(iommu->ranges, reply.bytes + offset + sizeof(found),
		       iommu->range_count * sizeof(*iommu->ranges));
	}
}

int nvme_vfio_publish_iommu(struct error *error)
{
	struct iommu iommu = { .map = map, .unmap = unmap };
	int rc;

	pthread_mutex_lock(&lock);
	read_ranges(&iommu);
	if (iommu.range_count)
		rc = dma_use_iommu(&iommu, error);
	else
		rc = fail(
			error, ENOTSUP,
			"VFIO does not say which addresses the IOMMU has. Use Linux 5.4 or later.");
	pthread_mutex_unlock(&lock);
	return rc;
}

/* On a kernel that has no container, iommufd takes its place and answers the same calls. */
static const char *container_path(void)
{
	return access(CONTAINER_PATH, F_OK) && access(IOMMUFD_PATH, F_OK) == 0 ? IOMMUFD_PATH
									       : CONTAINER_PATH;
}

static int open_node(const char *path, struct error *error)
{
	int fd = open(path, O_RDWR | O_CLOEXEC);

	if (fd >= 0)
		return fd;
	if (errno == EACCES || errno == EPERM)
		return fail(error, EACCES,
			    "This user may not open %s. Run 'vscsi-setup bind --user USER "
			    "ADDRESS' as root.",
			    path);
	if (errno == EBUSY)
		return fail(error, EBUSY,
			    "Another process uses the drive, or a device in its IOMMU group (%s). "
			    "'vscsi-setup status' shows which.",
			    path);
	return fail(error, ENODEV,
		    "Cannot open %s: %m. Run 'vscsi-setup bind ADDRESS'. The kernel must have "
		    "VFIO's groups (CONFIG_VFIO_GROUP).",
		    path);
}

/* ---- Groups ---- */

static int enter_container(struct vfio_group *group, bool first, struct error *error)
{
	struct vfio_group_status status = { .argsz = sizeof(status) };

	if (ioctl(group->fd, VFIO_GROUP_GET_STATUS, &status) ||
	    !(status.flags & VFIO_GROUP_FLAGS_VIABLE))
		return fail(error, EBUSY,
			    "The drive shares its IOMMU group with a device that a kernel driver "
			    "has. Bind all of /sys/kernel/iommu_groups/%s/devices to vfio-pci, or "
			    "move the drive to another slot.",
			    basename(group->path));
	if (ioctl(group->fd, VFIO_GROUP_SET_CONTAINER, &container) ||
	    (first && ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU)))
		return fail(
			error, EIO,
			"VFIO cannot put the drive behind the IOMMU: %m. Check that the module "
			"vfio_iommu_type1 or iommufd is loaded and interrupt remapping is on; the "
			"kernel's log has the cause.");
	return 0;
}

static void close_group(struct vfio_group *group)
{
	LIST_REMOVE(group, link);
	if (LIST_EMPTY(&groups))
		dma_forget_iommu();
	close_if_open(group->fd);
	if (LIST_EMPTY(&groups) && container >= 0) {
		close(container);
		container = -1;
	}
	free(group->path);
	free(group);
}

static struct vfio_group *open_group(const char *number, struct error *error)
{
	struct vfio_group *group = xalloc(sizeof(*group));
	bool first = LIST_EMPTY(&groups);

	LIST_INSERT_HEAD(&groups, group, link);
	group->path = xasprintf("/dev/vfio/%s", number);
	if (first)
		container = open_node(container_path(), error);
	group->fd = container < 0 ? -1 : open_node(group->path, error);
	if (group->fd >= 0 && enter_container(group, first, error) == 0)
		return group;
	close_group(group);
	return NULL;
}

struct vfio_group *nvme_vfio_join(const char *number, struct error *error)
{
	struct vfio_group *group;

	pthread_mutex_lock(&lock);
	LIST_FOREACH(group, &groups, link)
		if (!strcmp(basename(group->path), number))
			break;
	if (!group)
		group = open_group(number, error);
	if (group)
		group->users++;
	pthread_mutex_unlock(&lock);
	return group;
}

void nvme_vfio_leave(struct vfio_group *group)
{
	pthread_mutex_lock(&lock);
	if (--group->users == 0)
		close_group(group);
	pthread_mutex_unlock(&lock);
}

int nvme_vfio_group_fd(const struct vfio_group *group)
{
	return group->fd;
}

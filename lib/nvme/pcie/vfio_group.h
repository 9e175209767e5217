/* IOMMU groups. They all share one VFIO container, which is the drives' address space. */
#pragma once

#include "vscsi/util.h"

struct vfio_group;

/* Both block. Functions in one group share it. */
struct vfio_group *nvme_vfio_join(const char *number, struct error *error);
void nvme_vfio_leave(struct vfio_group *group);

/*
 * Blocks. Lets memory be mapped for a device that has just been opened. Not sooner: with iommufd,
 * only an open device narrows the addresses that may be used.
 */
int nvme_vfio_publish_iommu(struct error *error);

int nvme_vfio_group_fd(const struct vfio_group *group);

/* An IOMMU of 39 bits that, like VFIO's, exists only while it has devices. */
#pragma once

#include "vscsi/mem.h"

struct iommu_model {
	struct iova_range ranges[2];
	_Atomic size_t limit_bytes; /* of pinned memory */
	_Atomic size_t pinned_bytes;
	void (*before_map)(void *address); /* may be NULL */
};

extern struct iommu_model iommu_model;

int iommu_model_join(struct error *error);
void iommu_model_leave(void);

/* NULL if a device would fault. */
void *iommu_model_translate(uint64_t iova, size_t bytes);

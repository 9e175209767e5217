#include "iommu_model.h"

#include <assert.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>

struct iommu_model iommu_model = {
	.ranges = { { 0, 0xfedfffff }, { 0xfef00000, 0x7fffffffff } },
	.limit_bytes = SIZE_MAX,
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct mem_region entries[1024];
static unsigned count, devices;

static bool in_a_range(uint64_t iova, size_t bytes)
{
	for (unsigned i = 0; i < ARRAY_SIZE(iommu_model.ranges); i++)
		if (iova >= iommu_model.ranges[i].first &&
		    iova + bytes - 1 <= iommu_model.ranges[i].last)
			return true;
	return false;
}

static int map(void *address, uint64_t iova, size_t bytes)
{
	if (iommu_model.before_map)
		iommu_model.before_map(address);
	assert(in_a_range(iova, bytes) && ((uintptr_t)address | iova | bytes) % 4096 == 0);
	if (iommu_model.pinned_bytes + bytes > iommu_model.limit_bytes)
		return -ENOMEM;
	/*
	 * As pinning does, where there is memory. A device that uses a discarded page gets SIGBUS.
	 */
	if (madvise(address, bytes, MADV_POPULATE_WRITE) && errno == EFAULT)
		return -EFAULT;

	pthread_mutex_lock(&lock);
	for (unsigned i = 0; i < count; i++)
		assert(iova >= entries[i].iova + entries[i].bytes ||
		       iova + bytes <= entries[i].iova);
	assert(count < ARRAY_SIZE(entries));
	entries[count++] = (struct mem_region){ .host = address, .iova = iova, .bytes = bytes };
	iommu_model.pinned_bytes += bytes;
	pthread_mutex_unlock(&lock);
	return 0;
}

static void unmap(uint64_t iova, size_t bytes)
{
	unsigned i = 0;

	pthread_mutex_lock(&lock);
	while (i < count && entries[i].iova != iova)
		i++;
	assert(i < count && entries[i].bytes == bytes);
	entries[i] = entries[--count];
	iommu_model.pinned_bytes -= bytes;
	pthread_mutex_unlock(&lock);
}

void *iommu_model_translate(uint64_t iova, size_t bytes)
{
	uint8_t *address = NULL;

	pthread_mutex_lock(&lock);
	for (unsigned i = 0; i < count && !address; i++)
		if (iova >= entries[i].iova && iova + bytes <= entries[i].iova + entries[i].bytes)
			address = entries[i].host + (iova - entries[i].iova);
	pthread_mutex_unlock(&lock);
	return address;
}

int iommu_model_join(struct error *error)
{
	struct iommu iommu = { .map = map, .unmap = unmap, .range_count = 2 };
	int rc;

	memcpy(iommu.ranges, iommu_model.ranges, sizeof(iommu_model.ranges));
	pthread_mutex_lock(&lock);
	devices++;
	pthread_mutex_unlock(&lock);
	rc = dma_use_iommu(&iommu, error);
	if (rc)
		iommu_model_leave();
	return rc;
}

void iommu_model_leave(void)
{
	bool last;

	pthread_mutex_lock(&lock);
	last = --devices == 0;
	if (last)
		iommu_model.pinned_bytes = count = 0;
	pthread_mutex_unlock(&lock);
	if (last)
		dma_forget_iommu();
}

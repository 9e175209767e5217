/*
 * The drives' address space. The record of it is kept here and not in the IOMMU, which comes with
 * the first drive and goes with the last.
 */
#include "dma.h"

#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#define SUPERPAGE_BYTES (2 * MiB)
/* Below lie the interrupt window and most of what firmware reserves. */
#define LOWEST_IOVA (4 * GiB)

enum step_state {
	UNWANTED,
	WANTED, /* as soon as there is an IOMMU */
	PINNED,
};

struct dma_mapping {
	struct dma_range range;
	uint64_t iova;
	TAILQ_ENTRY(dma_mapping) link;
	uint8_t steps[]; /* the state of each */
};

/* While there is no IOMMU, keep to the addresses that the narrowest has. */
static const struct iommu no_iommu = { .range_count = 1, .ranges = { { 0, BIT(39) - 1 } } };

static const struct iommu *current = &no_iommu;
static struct iommu present;
static TAILQ_HEAD(, dma_mapping) mappings = TAILQ_HEAD_INITIALIZER(mappings); /* by address */

/* ---- A fair lock: a plain mutex would go straight back to the thread that pins ---- */

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t turn_ended = PTHREAD_COND_INITIALIZER;
static unsigned next_ticket, serving;

static void take_turn(void)
{
	pthread_mutex_lock(&mutex);
	for (unsigned ticket = next_ticket++; ticket != serving;)
		pthread_cond_wait(&turn_ended, &mutex);
	pthread_mutex_unlock(&mutex);
}

static void end_turn(void)
{
	pthread_mutex_lock(&mutex);
	serving++;
	pthread_cond_broadcast(&turn_ended);
	pthread_mutex_unlock(&mutex);
}

static void let_others_in(void)
{
	end_turn();
	take_turn();
}

/* ---- Addresses ---- */

/* First fit. An unmapped page follows each mapping, so that an overrun faults. */
static bool place_in_range(struct dma_mapping *mapping, const struct iova_range *range)
{
	uint64_t align = mapping->range.bytes >= SUPERPAGE_BYTES ? SUPERPAGE_BYTES : PAGE_BYTES;
	uint64_t iova = roundup(MAX(range->first, LOWEST_IOVA), align);
	struct dma_mapping *next;

	TAILQ_FOREACH(next, &mappings, link) {
		if (iova + mapping->range.bytes < next->iova)
			break;
		iova = MAX(iova, roundup(next->iova + next->range.bytes + PAGE_BYTES, align));
	}
	if (iova > range->last || mapping->range.bytes - 1 > range->last - iova)
		return false;
	mapping->iova = iova;
	if (next)
		TAILQ_INSERT_BEFORE(next, mapping, link);
	else
		TAILQ_INSERT_TAIL(&mappings, mapping, link);
	return true;
}

static int place(struct dma_mapping *mapping, struct error *error)
{
	for (unsigned i = 0; i < current->range_count; i++)
		if (place_in_range(mapping, &current->ranges[i]))
			return 0;
	return fail(error, ENOSPC,
		    "The IOMMU has no %" PRIu64 " MiB of addresses left. Give the guests that use "
		    "NVMe drives less memory, or spread them over several daemons.",
		    howmany(mapping->range.bytes, MiB));
}

static bool reaches(const struct iommu *iommu, const struct dma_mapping *mapping)
{
	for (unsigned i = 0; i < iommu->range_count; i++)
		if (mapping->iova >= iommu->ranges[i].first &&
		    mapping->iova + mapping->range.bytes - 1 <= iommu->ranges[i].last)
			return true;
	return false;
}

/* ---- Pinning ---- */

static int explain(int errnum, const struct dma_mapping *mapping, struct error *error)
{
	struct rlimit limit;

	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (errnum == ENOMEM && limit.rlim_cur != RLIM_INFINITY)
		return fail(error, ENOMEM,
			    "Cannot pin %" PRIu64 " KiB more for DMA: the locked-memory limit is "
			    "%" PRIu64 " KiB. It must cover all memory of the guests that use NVMe "
			    "drives. Raise it with 'ulimit -l' or LimitMEMLOCK= in the service.",
			    mapping->range.bytes / KiB, limit.rlim_cur / KiB);
	if (errnum == ENOSPC)
		return fail(error, ENOSPC,
			    "VFIO allows no more DMA mappings. Raise the dma_entry_limit parameter "
			    "of the module vfio_iommu_type1.");
	return fail(error, errnum, "Cannot pin %" PRIu64 " KiB for DMA: %s.",
		    mapping->range.bytes / KiB, strerror(errnum));
}

static size_t step_count(const struct dma_mapping *mapping)
{
	return howmany(mapping->range.bytes, mapping->range.step_bytes);
}

static size_t step_bytes(const struct dma_mapping *mapping, size_t step)
{
	const struct dma_range *range = &mapping->range;

	return MIN(range->step_bytes, range->bytes - step * range->step_bytes);
}

static int pin(struct dma_mapping *mapping, size_t step, struct error *error)
{
	size_t offset = step * mapping->range.step_bytes;
	int rc = current->map(mapping->range.address + offset, mapping->iova + offset,
			      step_bytes(mapping, step));

	if (rc)
		return explain(-rc, mapping, error);
	mapping->steps[step] = PINNED;
	return 0;
}

static void unpin(struct dma_mapping *mapping, size_t step)
{
	if (mapping->steps[step] == PINNED)
		current->unmap(mapping->iova + step * mapping->range.step_bytes,
			       step_bytes(mapping, step));
	mapping->steps[step] = UNWANTED;
}

static void unpin_and_free(struct dma_mapping *mapping)
{
	for (size_t step = 0; step < step_count(mapping); step++) {
		unpin(mapping, step);
		let_others_in();
	}
	TAILQ_REMOVE(&mappings, mapping, link);
	free(mapping);
}

int dma_reserve(const struct dma_range *range, struct dma_mapping **reserved, uint64_t *iova,
		struct error *error)
{
	struct dma_mapping *mapping;
	int rc;

	if (range->bytes == 0 || ((uintptr_t)range->address | range->bytes) % PAGE_BYTES)
		return fail(error, EINVAL, "Memory for DMA must be made of whole pages.");
	mapping = xalloc(sizeof(*mapping) + howmany(range->bytes, range->step_bytes));
	mapping->range = *range;

	take_turn();
	rc = place(mapping, error);
	end_turn();
	if (rc) {
		free(mapping);
		return rc;
	}
	*reserved = mapping;
	*iova = mapping->iova;
	return 0;
}

int dma_pin_step(struct dma_mapping *mapping, size_t step, struct error *error)
{
	int rc = 0;

	take_turn();
	if (current->map)
		rc = pin(mapping, step, error);
	else
		mapping->steps[step] = WANTED;
	end_turn();
	return rc;
}

void dma_unpin_step(struct dma_mapping *mapping, size_t step)
{
	take_turn();
	unpin(mapping, step);
	end_turn();
}

int dma_map(void *address, size_t bytes, uint64_t *iova, struct error *error)
{
	const struct dma_range range = { address, bytes, DMA_STEP_BYTES, NULL };
	struct dma_mapping *mapping;
	uint64_t start;
	int rc = dma_reserve(&range, &mapping, &start, error);

	if (rc)
		return rc;
	for (size_t step = 0; step < step_count(mapping) && rc == 0; step++)
		rc = dma_pin_step(mapping, step, error);
	if (rc)
		dma_unmap(start, bytes);
	else
		*iova = start;
	return rc;
}

void dma_unmap(uint64_t iova, size_t bytes)
{
	struct dma_mapping *mapping;

	take_turn();
	TAILQ_FOREACH(mapping, &mappings, link)
		if (mapping->iova == iova && mapping->range.bytes == bytes)
			break;
	if (mapping)
		unpin_and_free(mapping);
	else
		log_error("no DMA mapping of %zu bytes is at %#" PRIx64, bytes, iova);
	end_turn();
}

/* ---- The IOMMU's coming and going ---- */

static struct dma_mapping *first_wanted(size_t *step)
{
	struct dma_mapping *mapping;

	TAILQ_FOREACH(mapping, &mappings, link) {
		const uint8_t *found = memchr(mapping->steps, WANTED, step_count(mapping));

		if (found) {
			*step = found - mapping->steps;
			break;
		}
	}
	return mapping;
}

static int pin_all(struct error *error)
{
	struct dma_mapping *mapping;
	size_t step;

	while ((mapping = first_wanted(&step))) {
		const struct dma_range *range = &mapping->range;
		int rc = pin(mapping, step, error);

		/* A VM has discarded a page meanwhile. That is no fault of the drive. */
		if (rc == -EFAULT && range->step_lost) {
			mapping->steps[step] = UNWANTED;
			rc = range->step_lost(range->address + step * range->step_bytes,
					      step_bytes(mapping, step));
		}
		if (rc)
			return rc;
		let_others_in();
	}
	return 0;
}

int dma_use_iommu(const struct iommu *iommu, struct error *error)
{
	struct dma_mapping *mapping;
	int rc;

	take_turn();
	TAILQ_FOREACH(mapping, &mappings, link)
		if (!reaches(iommu, mapping))
			break;
	if (mapping) {
		rc = fail(error, ERANGE,
			  "The drive's IOMMU cannot reach addresses that are already in use. "
			  "Attach this drive before any guest connects.");
	} else {
		present = *iommu;
		current = &present;
		rc = pin_all(error);
	}
	end_turn();
	return rc;
}

void dma_forget_iommu(void)
{
	struct dma_mapping *mapping;

	take_turn();
	current = &no_iommu;
	TAILQ_FOREACH(mapping, &mappings, link)
		for (size_t step = 0; step < step_count(mapping); step++)
			if (mapping->steps[step] == PINNED)
				mapping->steps[step] = WANTED;
	end_turn();
}

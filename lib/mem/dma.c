/*
 * The drives' address space. The record of it is kept here and not in the IOMMU, which comes with
 * the first drive and goes with the last.
 */
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "vscsi/mem.h"

/* Pinning goes by steps of this size, and others get their turn in between. */
#define STEP_BYTES	(64 * MiB)
#define SUPERPAGE_BYTES (2 * MiB)
/* Below lie the interrupt window and most of what firmware reserves. */
#define LOWEST_IOVA (4 * GiB)

struct mapping {
	uint8_t *address;
	uint64_t iova;
	size_t bytes;
	size_t wanted_bytes; /* how much of it the IOMMU should have, */
	size_t pinned_bytes; /* and how much it has */
	TAILQ_ENTRY(mapping) link;
};

/* While there is no IOMMU, keep to the addresses that the narrowest has. */
static const struct iommu no_iommu = { .range_count = 1, .ranges = { { 0, BIT(39) - 1 } } };

static const struct iommu *current = &no_iommu;
static struct iommu present;
static TAILQ_HEAD(, mapping) mappings = TAILQ_HEAD_INITIALIZER(mappings); /* by address */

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
static bool place_in_range(struct mapping *mapping, const struct iova_range *range)
{
	uint64_t align = mapping->bytes >= SUPERPAGE_BYTES ? SUPERPAGE_BYTES : PAGE_BYTES;
	uint64_t iova = roundup(MAX(range->first, LOWEST_IOVA), align);
	struct mapping *next;

	TAILQ_FOREACH(next, &mappings, link) {
		if (iova + mapping->bytes < next->iova)
			break;
		iova = MAX(iova, roundup(next->iova + next->bytes + PAGE_BYTES, align));
	}
	if (iova > range->last || mapping->bytes - 1 > range->last - iova)
		return false;
	mapping->iova = iova;
	if (next)
		TAILQ_INSERT_BEFORE(next, mapping, link);
	else
		TAILQ_INSERT_TAIL(&mappings, mapping, link);
	return true;
}

static int place(struct mapping *mapping, struct error *error)
{
	for (unsigned i = 0; i < current->range_count; i++)
		if (place_in_range(mapping, &current->ranges[i]))
			return 0;
	return fail(error, ENOSPC,
		    "The IOMMU has no %" PRIu64 " MiB of addresses left. Give the guests that use "
		    "NVMe drives less memory, or spread them over several daemons.",
		    howmany(mapping->bytes, MiB));
}

static bool reaches(const struct iommu *iommu, const struct mapping *mapping)
{
	for (unsigned i = 0; i < iommu->range_count; i++)
		if (mapping->iova >= iommu->ranges[i].first &&
		    mapping->iova + mapping->bytes - 1 <= iommu->ranges[i].last)
			return true;
	return false;
}

/* ---- Pinning ---- */

static int explain(int errnum, const struct mapping *mapping, struct error *error)
{
	struct rlimit limit;

	getrlimit(RLIMIT_MEMLOCK, &limit);
	if (errnum == ENOMEM && limit.rlim_cur != RLIM_INFINITY)
		return fail(error, ENOMEM,
			    "Cannot pin %" PRIu64 " KiB more for DMA: the locked-memory limit is "
			    "%" PRIu64 " KiB. It must cover all memory of the guests that use NVMe "
			    "drives. Raise it with 'ulimit -l' or LimitMEMLOCK= in the service.",
			    mapping->bytes / KiB, limit.rlim_cur / KiB);
	if (errnum == ENOSPC)
		return fail(error, ENOSPC,
			    "VFIO allows no more DMA mappings. Raise the dma_entry_limit parameter "
			    "of the module vfio_iommu_type1.");
	return fail(error, errnum, "Cannot pin %" PRIu64 " KiB for DMA: %s.", mapping->bytes / KiB,
		    strerror(errnum));
}

static bool needs_pinning(const struct mapping *mapping)
{
	return current->map && mapping->pinned_bytes < mapping->wanted_bytes;
}

static int pin_step(struct mapping *mapping, struct error *error)
{
	size_t offset = mapping->pinned_bytes;
	size_t bytes = MIN(STEP_BYTES, mapping->bytes - offset);
	int rc = current->map(mapping->address + offset, mapping->iova + offset, bytes);

	if (rc)
		return explain(-rc, mapping, error);
	mapping->pinned_bytes += bytes;
	return 0;
}

static void unpin_and_free(struct mapping *mapping)
{
	mapping->wanted_bytes = 0;
	while (mapping->pinned_bytes) {
		size_t offset = (mapping->pinned_bytes - 1) / STEP_BYTES * STEP_BYTES;

		current->unmap(mapping->iova + offset, mapping->pinned_bytes - offset);
		mapping->pinned_bytes = offset;
		let_others_in();
	}
	TAILQ_REMOVE(&mappings, mapping, link);
	free(mapping);
}

int dma_map(void *address, size_t bytes, uint64_t *iova, struct error *error)
{
	struct mapping *mapping;
	int rc;

	if (bytes == 0 || ((uintptr_t)address | bytes) % PAGE_BYTES)
		return fail(error, EINVAL, "Memory for DMA must be made of whole pages.");
	mapping = xalloc(sizeof(*mapping));
	*mapping = (struct mapping){ .address = address, .bytes = bytes, .wanted_bytes = bytes };

	take_turn();
	rc = place(mapping, error);
	if (rc) {
		end_turn();
		free(mapping);
		return rc;
	}
	while (needs_pinning(mapping) && (rc = pin_step(mapping, error)) == 0)
		let_others_in();
	if (rc)
		unpin_and_free(mapping);
	else
		*iova = mapping->iova;
	end_turn();
	return rc;
}

void dma_unmap(uint64_t iova, size_t bytes)
{
	struct mapping *mapping;

	take_turn();
	TAILQ_FOREACH(mapping, &mappings, link)
		if (mapping->iova == iova && mapping->bytes == bytes)
			break;
	if (mapping)
		unpin_and_free(mapping);
	else
		log_error("no DMA mapping of %zu bytes is at %#" PRIx64, bytes, iova);
	end_turn();
}

/* ---- The IOMMU's coming and going ---- */

static struct mapping *first_unpinned(void)
{
	struct mapping *mapping;

	TAILQ_FOREACH(mapping, &mappings, link)
		if (needs_pinning(mapping))
			break;
	return mapping;
}

static int pin_all(struct error *error)
{
	struct mapping *mapping;

	while ((mapping = first_unpinned())) {
		int rc = pin_step(mapping, error);

		/* A front end has taken its memory away. That must cost only its own I/O. */
		if (rc == -EFAULT)
			mapping->wanted_bytes = mapping->pinned_bytes;
		else if (rc)
			return rc;
		let_others_in();
	}
	return 0;
}

int dma_use_iommu(const struct iommu *iommu, struct error *error)
{
	struct mapping *mapping;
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
	struct mapping *mapping;

	take_turn();
	current = &no_iommu;
	TAILQ_FOREACH(mapping, &mappings, link)
		mapping->pinned_bytes = 0;
	end_turn();
}

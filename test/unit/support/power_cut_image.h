/*
 * The content of a power-cut disk: what is durable, and the writes in its cache. Images share their
 * data, so a copy costs little. Any thread may use an image, but only one at a time.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CUT_SECTOR 512

enum cut_kind {
	CUT_KILL,  /* every write is kept, and those that were not durable still are not */
	CUT_POWER, /* any of those are dropped, and one may be torn between blocks */
};

struct cut_image *cut_image_create(uint64_t bytes, uint32_t block_size, bool zeroed);
struct cut_image *cut_image_copy(const struct cut_image *image, enum cut_kind kind, uint64_t seed);
void cut_image_free(struct cut_image *image); /* may be NULL */

void cut_image_read(const struct cut_image *image, uint64_t offset, void *buffer, size_t bytes);
bool cut_image_is_hole(const struct cut_image *image, uint64_t offset);

/* Whether a buffer of whole sectors holds any sector of the data that disks start with. */
bool cut_is_stale(const void *buffer, size_t bytes);
void cut_fill_stale(void *buffer, uint64_t offset, size_t bytes);

/* Uniform below `bound`. Any `*state` will do as a seed. */
uint64_t cut_random(uint64_t *state, uint64_t bound);

/* ---- For the disk ---- */

/* Whole sectors; `data` is NULL for zeroes. Returns the write's number. They count up from 1. */
uint64_t cut_image_write(struct cut_image *image, uint64_t offset, const void *data, size_t bytes,
			 bool hole);
void cut_image_complete(struct cut_image *image, uint64_t write, bool durable);

/* A flush covers the writes that had completed when it began. */
uint64_t cut_image_begin_flush(struct cut_image *image);
void cut_image_end_flush(struct cut_image *image, uint64_t began);

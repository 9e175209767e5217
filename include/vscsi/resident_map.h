/*
 * A tmpfs file, mapped for a thread that must not wait. Only pages that are in memory can be read:
 * a hole, or a page that has been swapped out, fails at once. That costs a signal only the first
 * time after a filled page has gone.
 */
#pragma once

#include "vscsi/mem.h"

/* NULL if the kernel does not allow it. These three may block. */
struct resident_map *resident_map_open(int fd, uint64_t bytes);
void resident_map_close(struct resident_map *map);

/* Makes the range readable, except for its holes. Some nearby pages become readable too. */
void resident_map_fill(const struct resident_map *map, uint64_t offset, size_t bytes);

/* On failure, `to` may hold a part of the data. */
bool resident_map_read(const struct resident_map *map, uint64_t offset, const struct io_vec *to);

/* What ThreadSanitizer has to be told. */
#pragma once

#include <stddef.h>

void AnnotateBenignRaceSized(const char *file, int line, const volatile void *memory, size_t bytes,
			     const char *description);

/* It is a guest that orders two reactors' use of this memory, from a process that goes unseen. */
static inline void mark_ordered_by_guest(void *memory, size_t bytes)
{
#ifdef __SANITIZE_THREAD__
	AnnotateBenignRaceSized(__FILE__, __LINE__, memory, bytes, "ordered by a guest");
#endif
}

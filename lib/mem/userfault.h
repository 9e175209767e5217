/* Mappings whose page tables the kernel never fills by itself. */
#pragma once

#include "vscsi/util.h"

/*
 * From now on an access to a page with no entry raises SIGBUS, even if the file has that page.
 * Returns a descriptor, which must stay open as long as the mapping, or -errno.
 */
int userfault_register(void *address, size_t bytes, struct error *error);

/* Makes entries for the pages that the file has now. False if it lacks one, or one has an entry. */
bool userfault_fill(int fd, void *address, size_t bytes);

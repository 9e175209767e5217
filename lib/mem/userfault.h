/* Mappings whose page tables the kernel never fills by itself. */
#pragma once

#include "vscsi/util.h"

/*
 * Until it is unmapped, an access to a page with no entry raises SIGBUS, even if the file has it.
 */
int userfault_register(void *address, size_t bytes, struct error *error);

/* Makes entries for the pages that the file has now. False if it lacks one, or one has an entry. */
bool userfault_fill(void *address, size_t bytes);

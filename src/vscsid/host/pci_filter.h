/* Which drives may be attached: the flags -A, -B and -u. Set it before any thread starts. */
#pragma once

#include "vscsi/util.h"

int pci_filter_add(const char *address, bool allowed, struct error *error);
void pci_filter_block_all(void);

/* `address` is as nvme_parse_address() gives it. */
int pci_filter_check(const char *address, struct error *error);

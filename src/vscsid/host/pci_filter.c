#include "pci_filter.h"

#include <string.h>

#include "vscsi/nvme.h"

struct listed_address {
	char text[NVME_ADDRESS_BYTES];
	SLIST_ENTRY(listed_address) link;
};

static SLIST_HEAD(, listed_address) listed;
static bool list_allows, all_blocked;

int pci_filter_add(const char *address, bool allowed, struct error *error)
{
	struct listed_address *entry;

	if (!SLIST_EMPTY(&listed) && allowed != list_allows)
		return fail(error, EINVAL, "-A and -B contradict each other. Use one of them.");
	list_allows = allowed;
	entry = xalloc(sizeof(*entry));
	SLIST_INSERT_HEAD(&listed, entry, link);
	return nvme_parse_address(address, entry->text, error);
}

void pci_filter_block_all(void)
{
	all_blocked = true;
}

int pci_filter_check(const char *address, struct error *error)
{
	const struct listed_address *entry;
	bool is_listed = false;

	SLIST_FOREACH(entry, &listed, link)
		is_listed |= !strcmp(entry->text, address);
	if (!all_blocked && is_listed == list_allows)
		return 0;
	return fail(error, EPERM, "The daemon's flag %s keeps it off %s. Change that flag.",
		    all_blocked	  ? "--no-pci"
		    : list_allows ? "--pci-allowed"
				  : "--pci-blocked",
		    address);
}

/* PCI addresses as people type them. */
#include <ctype.h>
#include <regex.h>
#include <stdio.h>
#include <string.h>

#include "vscsi/nvme.h"

int nvme_parse_address(const char *text, char address[NVME_ADDRESS_BYTES], struct error *error)
{
	regex_t pattern;
	bool valid;

	regcomp(&pattern, "^([0-9a-f]{4,8}:)?[0-9a-f]{2}:[01][0-9a-f]\\.[0-7]$",
		REG_EXTENDED | REG_ICASE | REG_NOSUB);
	valid = regexec(&pattern, text, 0, NULL, 0) == 0;
	regfree(&pattern);
	if (!valid)
		return fail(error, EINVAL,
			    "'%.40s' is not a PCI address such as 0000:01:00.0. 'vscsi-setup "
			    "status' lists the drives.",
			    text);
	snprintf(address, NVME_ADDRESS_BYTES, "%s%s",
		 strlen(text) == strlen("01:00.0") ? "0000:" : "", text);
	for (char *c = address; *c; c++)
		*c = tolower(*c);
	return 0;
}

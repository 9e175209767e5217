/* A disk's serial number and NAA identifier. Guests store both: never change how they are made. */
#include <ctype.h>
#include <stdio.h>
#include <strings.h>

#include "unit.h"

/* NAA 6, IEEE Registered Extended, with a locally administered company ID: 02-56-53. */
#define NAA_PREFIX	0x60256530
#define NAA_PREFIX_MASK 0xfffffff0

static int choose_serial(struct scsi_identity *identity, const char *serial, struct error *error)
{
	size_t length = strlen(serial);
	bool valid =
		length && length < SERIAL_BYTES && serial[0] != ' ' && serial[length - 1] != ' ';

	for (size_t i = 0; i < length; i++)
		valid &= serial[i] >= ' ' && serial[i] <= '~';
	if (!valid)
		return fail(error, EINVAL,
			    "A serial number must be 1 to %d printable ASCII characters, with no "
			    "space at either end.",
			    SERIAL_BYTES - 1);
	memcpy(identity->serial, serial, length);
	return 0;
}

static unsigned hex_value(char digit)
{
	return isdigit(digit) ? digit - '0' : tolower(digit) - 'a' + 10;
}

static int choose_wwn(struct scsi_identity *identity, const char *wwn, struct error *error)
{
	size_t digits;

	wwn += !strncasecmp(wwn, "0x", 2) ? 2 : !strncasecmp(wwn, "naa.", 4) ? 4 : 0;
	digits = strspn(wwn, "0123456789abcdefABCDEF");
	if (wwn[digits] ||
	    !((digits == 16 && strchr("235", wwn[0])) || (digits == 32 && wwn[0] == '6')))
		return fail(
			error, EINVAL,
			"A WWN must be an NAA identifier: 16 hex digits that start with 2, 3 or "
			"5, or 32 that start with 6.");
	identity->naa_bytes = digits / 2;
	for (size_t i = 0; i < digits / 2; i++)
		identity->naa[i] = hex_value(wwn[2 * i]) << 4 | hex_value(wwn[2 * i + 1]);
	return 0;
}

int scsi_identity_make(struct scsi_identity *identity, const struct scsi_lun_config *config,
		       const uuid_t uuid, struct error *error)
{
	*identity = (struct scsi_identity){ 0 };
	if (!config->serial)
		for (size_t i = 0; i < sizeof(uuid_t); i++)
			snprintf(identity->serial + 2 * i, 3, "%02x", uuid[i]);
	else if (choose_serial(identity, config->serial, error))
		return -EINVAL;

	if (config->wwn)
		return choose_wwn(identity, config->wwn, error);
	/* Hashed, as chosen UUIDs may differ only in the bits that the prefix covers. */
	uuid_generate_sha1(identity->naa, uuid, "naa", 3);
	put32(identity->naa, NAA_PREFIX | (get32(identity->naa) & ~NAA_PREFIX_MASK));
	identity->naa_bytes = NAA_BYTES;
	return 0;
}

bool scsi_identities_clash(const struct scsi_identity *a, const struct scsi_identity *b)
{
	return !strcmp(a->serial, b->serial) || !memcmp(a->naa, b->naa, NAA_BYTES);
}

bool scsi_lun_clashes(const struct scsi_lun_config *config, const struct scsi_lun_config *absent,
		      const uuid_t absent_uuid)
{
	struct scsi_identity one, other;

	return !scsi_identity_make(&one, config, config->bdev->uuid, NULL) &&
	       !scsi_identity_make(&other, absent, absent_uuid, NULL) &&
	       scsi_identities_clash(&one, &other);
}

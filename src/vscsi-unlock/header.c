#include "header.h"

#include <json-c/json.h>
#include <stdio.h>
#include <string.h>
#include <uuid/uuid.h>

#define SECTOR_BYTES 512

static json_object *member(json_object *object, const char *key)
{
	return json_object_object_get(object, key);
}

static int check_cipher(struct crypt_device *device, struct error *error)
{
	int key_bytes = crypt_get_volume_key_size(device);
	char cipher[80];

	snprintf(cipher, sizeof(cipher), "%.32s-%.32s", crypt_get_cipher(device) ?: "",
		 crypt_get_cipher_mode(device) ?: "");
	if (strcmp(cipher, "aes-xts-plain64") == 0 && (key_bytes == 32 || key_bytes == 64))
		return 0;
	return fail(
		error, EOPNOTSUPP,
		"It uses %s with a %d-bit key, and vscsid has only aes-xts-plain64 with 256 or 512 "
		"bits. Change that with cryptsetup reencrypt.",
		cipher, key_bytes * 8);
}

/* libcryptsetup's other calls describe one segment, as if it were the whole. */
static int check_segments(json_object *metadata, struct luks_reply *reply)
{
	json_object *required =
		member(member(member(metadata, "config"), "requirements"), "mandatory");
	json_object *segments = member(metadata, "segments"), *segment = member(segments, "0");
	const char *type = json_object_get_string(member(segment, "type")) ?: "";
	const char *size = json_object_get_string(member(segment, "size")) ?: "";

	if (json_object_is_type(required, json_type_array) && json_object_array_length(required))
		return fail(
			&reply->error, EOPNOTSUPP,
			"It requires %.64s, which vscsid lacks. If it is being re-encrypted, let "
			"cryptsetup finish.",
			json_object_get_string(json_object_array_get_idx(required, 0)));
	if (strcmp(type, "crypt") != 0 || json_object_object_length(segments) != 1)
		return fail(&reply->error, EOPNOTSUPP, "Its data is not one encrypted segment.");
	if (member(segment, "integrity"))
		return fail(&reply->error, EOPNOTSUPP,
			    "It has integrity protection, which vscsid lacks.");
	if (strcmp(size, "dynamic") != 0 &&
	    (json_parse_uint64(size, &reply->data_bytes) || !reply->data_bytes))
		return fail(&reply->error, EINVAL, "Its header gives the data no size.");
	return 0;
}

static int describe_luks2(struct crypt_device *device, struct luks_reply *reply)
{
	json_object *metadata;
	const char *text;
	uint32_t flags;
	int rc;

	if (crypt_dump_json(device, &text, 0) ||
	    crypt_persistent_flags_get(device, CRYPT_FLAGS_ACTIVATION, &flags))
		return fail(&reply->error, EINVAL, "Its header is damaged.");
	reply->allows_discards = !!(flags & CRYPT_ACTIVATE_ALLOW_DISCARDS);
	metadata = json_tokener_parse(text);
	rc = check_segments(metadata, reply);
	json_object_put(metadata);
	return rc;
}

static int measure_key_slots(struct crypt_device *device, struct luks_reply *reply)
{
	uint64_t offset, bytes;

	for (int slot = 0; slot < crypt_keyslot_max(crypt_get_type(device)); slot++)
		if (crypt_keyslot_status(device, slot) != CRYPT_SLOT_INACTIVE &&
		    crypt_keyslot_area(device, slot, &offset, &bytes) == 0)
			reply->header_bytes = MAX(reply->header_bytes, offset + bytes);
	if (reply->header_bytes > LUKS_MAX_HEADER_BYTES)
		return fail(&reply->error, EOPNOTSUPP,
			    "Its key slots lie beyond the first %ju MiB.",
			    (uintmax_t)(LUKS_MAX_HEADER_BYTES / MiB));
	return reply->header_bytes ? 0 : fail(&reply->error, ENOKEY, "It has no key slot.");
}

int header_describe(struct crypt_device *device, struct luks_reply *reply)
{
	int rc = strcmp(crypt_get_type(device), CRYPT_LUKS2) ? 0 : describe_luks2(device, reply);

	reply->data_offset = crypt_get_data_offset(device) * SECTOR_BYTES;
	reply->first_tweak = crypt_get_iv_offset(device);
	reply->sector_bytes = crypt_get_sector_size(device);
	uuid_parse(crypt_get_uuid(device) ?: "", reply->uuid);
	return rc ?: measure_key_slots(device, reply) ?: check_cipher(device, &reply->error);
}

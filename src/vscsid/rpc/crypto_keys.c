/* Keys for AES-XTS, by SPDK's calls. One that a call carries is moved to the state folder. */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "config/config.h"
#include "config/keys.h"
#include "crypto.h"
#include "host/paths.h"
#include "vscsi/control.h"

#define DESTROY	      "accel_crypto_key_destroy"
#define MAX_KEY_BYTES 64

/* ---- Forms of a key ---- */

/* Appends digits to `key`, and skips white space. No library call does it without a copy. */
static bool append_hex(struct secret *key, size_t *digits, const char *text, size_t length)
{
	for (const unsigned char *c = (const void *)text; length--; c++) {
		if (isspace(*c))
			continue;
		if (!isxdigit(*c) || *digits / 2 == MAX_KEY_BYTES)
			return false;
		key->data[*digits / 2] <<= 4;
		key->data[(*digits)++ / 2] |= isdigit(*c) ? *c - '0' : tolower(*c) - 'a' + 10;
	}
	return true;
}

/* Takes `key`. */
static struct secret *checked(struct secret *key, const char *form, struct error *error)
{
	if (key->bytes != MAX_KEY_BYTES && key->bytes != MAX_KEY_BYTES / 2)
		fail(error, EINVAL, "%s", form);
	else if (!memcmp(key->data, key->data + key->bytes / 2, key->bytes / 2))
		fail(error, EINVAL, "The two halves of an AES_XTS key must differ.");
	else
		return key;
	secret_free(key);
	return NULL;
}

static struct secret *key_in_call(json_object *params, struct error *error)
{
	const char *first = rpc_string(params, "key") ?: "";
	const char *second = rpc_string(params, "key2") ?: "";
	struct secret *key = secret_create(MAX_KEY_BYTES, error);
	size_t half = 0, digits;
	bool is_hex;

	if (!key)
		return NULL;
	is_hex = append_hex(key, &half, first, strlen(first));
	digits = half;
	is_hex &= append_hex(key, &digits, second, strlen(second));
	key->bytes = is_hex && digits == 2 * half ? half : 0;
	return checked(key, "`key` and `key2` must both have 32 hex digits, or both 64.", error);
}

/* Random bytes are never all hex digits, so the two forms cannot be confused. */
static struct secret *key_in_file(json_object *params, struct error *error)
{
	struct secret *file = key_read(params, error);
	struct secret *key = file ? secret_create(MAX_KEY_BYTES, error) : NULL;
	size_t digits = 0;

	if (key && append_hex(key, &digits, (const char *)file->data, file->bytes)) {
		key->bytes = digits % 2 ? 0 : digits / 2;
	} else if (key) {
		memcpy(key->data, file->data, MIN(file->bytes, MAX_KEY_BYTES));
		key->bytes = file->bytes;
	}
	secret_free(file);
	return key ? checked(key, "An AES_XTS key file must hold 32 or 64 bytes, raw or in hex.",
			     error)
		   : NULL;
}

struct secret *crypto_key_read(const char *name, enum crypto_tweak_layout *layout,
			       struct error *error)
{
	const struct config_entry *key = key_find(CRYPTO_KEY_METHOD, name, error);

	if (!key)
		return NULL;
	*layout = strcmp(rpc_string(key->params, "tweak_layout"), "plain64") ? CRYPTO_TWEAK_SOFTWARE
									     : CRYPTO_TWEAK_PLAIN64;
	return key_in_file(key->params, error);
}

/* ---- The state folder ---- */

/* Daemons may share a state folder, and each may destroy only its own keys. */
static char *own_folder(void)
{
	char text[UUID_STR_LEN];
	uuid_t uuid;

	bdev_derive_uuid(uuid, NULL, "keys of %s", bdev_instance());
	uuid_unparse_lower(uuid, text);
	return xasprintf("%s/keys/%s", path_state_dir(), text);
}

/* A new key with an old name gets a file of its own, as a saved configuration may need the old. */
static char *path_for(const char *folder, const char *name, const struct secret *key)
{
	return xasprintf("%s/%s.%s", folder, name,
			 crypto_key_check(key, CRYPTO_TWEAK_SOFTWARE).text);
}

/* In hex, which no key can be mistaken for. Returns 1 if the file is new, or else 0 or -errno. */
static int write_key(const char *folder, const char *path, const struct secret *key,
		     struct error *error)
{
	struct secret *text;
	int rc;

	if (access(path, R_OK) == 0)
		return 0;
	text = secret_create(2 * key->bytes, error);
	if (!text)
		return -ENOMEM;
	for (size_t i = 0; i < text->bytes; i++)
		text->data[i] = "0123456789abcdef"[key->data[i / 2] >> (i % 2 ? 0 : 4) & 0xf];
	rc = make_folders(folder, error) ?: file_replace(path, text->data, text->bytes, error);
	secret_free(text);
	return rc ?: 1;
}

/* Waits. Puts a "path" in the place of "key" and "key2". Returns as write_key() does. */
static int store_key(json_object *params, struct error *error)
{
	struct secret *key = key_in_call(params, error);
	char *folder, *path;
	int rc;

	if (!key)
		return -EINVAL;
	folder = own_folder();
	path = path_for(folder, rpc_string(params, "name"), key);
	WITHOUT_CONTROL_LOCK(rc = write_key(folder, path, key, error));
	json_object_object_del(params, "key");
	json_object_object_del(params, "key2");
	rpc_add_string(params, "path", path);
	secret_free(key);
	free(folder);
	free(path);
	return rc;
}

static bool carries_key(json_object *params)
{
	return rpc_member(params, "key") || rpc_member(params, "key2");
}

static int hide_key(json_object *params, struct error *error)
{
	int rc = carries_key(params) ? store_key(params, error) : 0;

	return MIN(rc, 0);
}

/* ---- Methods ---- */

static int check_mode(struct rpc_call *call)
{
	const char *cipher = rpc_string(call->params, "cipher") ?: "AES_XTS";
	const char *mode = rpc_string(call->params, "tweak_mode") ?: "SIMPLE_LBA";

	if (strcmp(cipher, "AES_XTS") != 0)
		return fail(&call->error, EINVAL, "vscsid has the cipher AES_XTS, but not %s.",
			    cipher);
	if (strcmp(mode, "SIMPLE_LBA") != 0)
		return fail(&call->error, EINVAL,
			    "vscsid has the tweak_mode SIMPLE_LBA, but not %s.", mode);
	rpc_add_string(call->params, "cipher", "AES_XTS");
	return crypto_default_layout(call);
}

static int prepare(struct rpc_call *call)
{
	struct secret *key;
	int rc = check_mode(call);

	if (rc || !carries_key(call->params))
		return rc ?: key_prepare(call);
	if (rpc_member(call->params, "path") || rpc_member(call->params, "credential"))
		return fail(&call->error, EINVAL, "Give the key itself, or where it is, not both.");
	key = key_in_call(call->params, &call->error);
	secret_free(key);
	return key ? name_check("key", rpc_string(call->params, "name"), &call->error) : -EINVAL;
}

static int check_readable(struct rpc_call *call)
{
	struct secret *key = key_in_file(call->params, &call->error);

	secret_free(key);
	return key ? 0 : -EINVAL;
}

static int create_key(struct rpc_call *call)
{
	int rc = key_check_new(call);

	if (rc == 0 && carries_key(call->params))
		rc = store_key(call->params, &call->error);
	else if (rc == 0 && !config_is_source_of(call))
		rc = check_readable(call);
	if (rc >= 0 && call->undo) {
		json_object *undo = rpc_add_call(call->undo, DESTROY);

		rpc_add_string(undo, "key_name", rpc_string(call->params, "name"));
		rpc_add_bool(undo, "keep_file", rc == 0);
	}
	return MIN(rc, 0);
}

static struct config_entry *next_key(struct config_entry *key)
{
	do
		key = entry_next(ENTRY_KEY, key);
	while (key &&
	       (key->state == ENTRY_NEW || strcmp(key->kind->method, CRYPTO_KEY_METHOD) != 0));
	return key;
}

bool crypto_keys_exist(void)
{
	return next_key(NULL);
}

static bool is_own_and_unused(const char *path)
{
	char *folder = own_folder();
	size_t length = strlen(folder);
	bool is_own = !strncmp(path, folder, length) && strrchr(path, '/') == path + length;

	free(folder);
	for (struct config_entry *key = NULL; is_own && (key = entry_next(ENTRY_KEY, key));)
		is_own = strcmp(rpc_string(key->params, "path") ?: "", path) != 0;
	return is_own;
}

static int remove_file(const char *path, struct error *error)
{
	if (unlink(path) ? errno != ENOENT : !sync_parent_folder(path))
		return fail(error, EIO, "The key is forgotten, but its file %s stays: %m.", path);
	return 0;
}

static int destroy_key(struct rpc_call *call)
{
	struct config_entry *key =
		key_find(CRYPTO_KEY_METHOD, rpc_string(call->params, "key_name"), &call->error);
	char *path;
	int rc;

	if (!key)
		return -ENOKEY;
	path = xstrdup(rpc_string(key->params, "path") ?: "");
	rc = key_remove(key, "crypto_key", &call->error);
	if (rc == 0 && !rpc_bool(call->params, "keep_file") && is_own_and_unused(path))
		WITHOUT_CONTROL_LOCK(rc = remove_file(path, &call->error));
	free(path);
	return rc;
}

static int get_keys(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "key_name");
	const struct config_entry *wanted =
		name ? key_find(CRYPTO_KEY_METHOD, name, &call->error) : NULL;

	if (name && !wanted)
		return -ENOKEY;
	call->result = json_object_new_array();
	for (struct config_entry *key = NULL; (key = next_key(key));)
		if (!wanted || key == wanted)
			rpc_add_copies(rpc_add_object(call->result, NULL), key->params);
	return 0;
}

static const struct entry_kind kinds[] = {
	{
		.method = CRYPTO_KEY_METHOD,
		.role = ENTRY_KEY,
		.key = "{name}/accel",
		.prepare = prepare,
		.hide_secrets = hide_key,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ CRYPTO_KEY_METHOD, create_key },
	{ DESTROY, destroy_key },
	{ "accel_crypto_keys_get", get_keys },
};
RPC_REGISTER(handlers)

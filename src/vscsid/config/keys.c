#include "keys.h"

#include <stdlib.h>

#include "host/paths.h"
#include "private.h"

void keys_define_types(void)
{
	rpc_define_type("key", "string", "the name of a key");
	rpc_define_type("crypto_key", "string", "the name of a key");
}

struct config_entry *key_find(const char *method, const char *name, struct error *error)
{
	json_object *params = json_object_new_object();
	struct config_entry *key;

	rpc_add_string(params, "name", name);
	key = entry_find(method, params);
	json_object_put(params);
	/* Not the name, which may be a key that was put in its place by mistake. */
	if (!key)
		fail(error, ENOKEY, "There is no key of that name. Add it with %s.", method);
	return key;
}

int key_prepare(struct rpc_call *call)
{
	const char *path = rpc_string(call->params, "path");
	const char *credential = rpc_string(call->params, "credential");
	int rc = name_check("key", rpc_string(call->params, "name"), &call->error);
	char *absolute;

	if (rc)
		return rc;
	if (!path == !credential)
		return fail(&call->error, EINVAL,
			    "Give either the key's `path` or its `credential`.");
	if (credential)
		return name_check("credential", credential, &call->error);
	absolute = path_absolute(path);
	rpc_add_string(call->params, "path", absolute);
	free(absolute);
	return 0;
}

int key_check_new(struct rpc_call *call)
{
	const struct config_entry *twin = entry_find(call->method, call->params);

	if (twin && twin->state == ENTRY_RUNNING)
		return fail(&call->error, EEXIST,
			    "A key named '%s' exists already. Choose another name.",
			    rpc_string(call->params, "name"));
	return 0;
}

struct secret *key_read(json_object *params, struct error *error)
{
	const char *path = rpc_string(params, "path");
	char *source = xstrdup(path ?: rpc_string(params, "credential"));
	struct secret *secret;

	WITHOUT_CONTROL_LOCK(secret = path ? secret_read_file(source, error)
					   : secret_read_credential(source, error));
	free(source);
	return secret;
}

struct secret *keyring_read(const char *name, struct error *error)
{
	const struct config_entry *key = key_find("keyring_file_add_key", name, error);

	return key ? key_read(key->params, error) : NULL;
}

/* ---- Users ---- */

static bool has_type(const struct config_entry *entry, const char *param, const char *type)
{
	json_object *declared = rpc_declared_param(entry->kind->method, param);

	return !strcmp(rpc_string(declared, "type") ?: "", type);
}

static bool uses(const struct config_entry *entry, const char *type, const char *name)
{
	for (size_t i = 0; entry->kind->method && i < entry_call_count(entry); i++) {
		json_object_object_foreach(entry_call(entry, i), param, value) {
			if (has_type(entry, param, type) &&
			    !strcmp(json_object_get_string(value), name))
				return true;
		}
	}
	return false;
}

int keys_check_declared(const struct config_entry *entry, struct error *error)
{
	for (size_t i = 0; entry->kind->method && i < entry_call_count(entry); i++) {
		json_object_object_foreach(entry_call(entry, i), param, value) {
			const char *method = has_type(entry, param, "key") ? "keyring_file_add_key"
					     : has_type(entry, param, "crypto_key")
						     ? "accel_crypto_key_create"
						     : NULL;

			if (method && !key_find(method, json_object_get_string(value), error))
				return -ENOKEY;
		}
	}
	return 0;
}

unsigned key_count_users(const struct config_entry *key, const char *type,
			 const struct config_entry **first)
{
	unsigned count = 0;

	for (enum entry_role role = ENTRY_KEY + 1; role < ENTRY_CONTROLLER; role++)
		for (struct config_entry *entry = NULL; (entry = entry_next(role, entry));)
			if (uses(entry, type, rpc_string(key->params, "name")) && !count++ && first)
				*first = entry;
	return count;
}

int key_remove(struct config_entry *key, const char *type, struct error *error)
{
	const struct config_entry *user;

	if (key_count_users(key, type, &user))
		return fail(error, EBUSY,
			    "'%.*s' needs the key '%s' whenever it starts. Delete that first.",
			    entry_name_length(user), user->key, rpc_string(key->params, "name"));
	entry_remove(key);
	return 0;
}

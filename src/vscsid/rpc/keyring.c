/* The keyring: names for key files and credentials. */
#include <string.h>

#include "config/config.h"
#include "config/keys.h"

#define ADD_KEY "keyring_file_add_key"

static int add_key(struct rpc_call *call)
{
	int rc = key_check_new(call);
	struct secret *secret;

	/* A configuration's key may come later. Its users wait for it. */
	if (rc || config_is_source_of(call))
		return rc;
	secret = key_read(call->params, &call->error);
	secret_free(secret);
	return secret ? 0 : -EINVAL;
}

static int remove_key(struct rpc_call *call)
{
	struct config_entry *key =
		key_find(ADD_KEY, rpc_string(call->params, "name"), &call->error);

	return key ? key_remove(key, "key", &call->error) : -ENOKEY;
}

static int get_keys(struct rpc_call *call)
{
	call->result = json_object_new_array();
	for (struct config_entry *key = NULL; (key = entry_next(ENTRY_KEY, key));) {
		json_object *listed;

		if (key->state == ENTRY_NEW || strcmp(key->kind->method, ADD_KEY) != 0)
			continue;
		listed = rpc_add_object(call->result, NULL);
		rpc_add_copies(listed, key->params);
		rpc_add_string(listed, "module", "keyring_file");
		rpc_add_bool(listed, "removed", false);
		rpc_add_bool(listed, "probed", false);
		rpc_add_number(listed, "refcnt", 1 + key_count_users(key, "key", NULL));
	}
	return 0;
}

static const struct entry_kind kinds[] = {
	{ .method = ADD_KEY, .role = ENTRY_KEY, .key = "{name}/keyring", .prepare = key_prepare },
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ ADD_KEY, add_key },
	{ "keyring_file_remove_key", remove_key },
	{ "keyring_get_keys", get_keys },
};
RPC_REGISTER(handlers)

/* The methods of encrypted devices. */
#include "crypto.h"

#include <string.h>

#include "config/devices.h"
#include "config/keys.h"

/* A call that repeats a waiting entry is held to that entry's key too. */
static const char *expected_check(struct rpc_call *call)
{
	const struct config_entry *waiting = entry_find(call->method, call->params);

	if (rpc_member(call->params, "key_check") || !waiting || waiting->state != ENTRY_WAITING)
		return rpc_string(call->params, "key_check");
	return rpc_string(waiting->params, "key_check");
}

/* The base has no header, so only the configuration can tell a wrong key. */
static int pin_key(struct rpc_call *call, const struct bdev_crypto_config *config)
{
	struct crypto_key_check check = crypto_key_check(config->key, config->layout);
	const char *expected = expected_check(call);

	if (expected && strcmp(expected, check.text) != 0)
		return fail(&call->error, EKEYREJECTED,
			    "The key '%s' or its tweak layout is not the one that '%s' was served "
			    "with. Put the old one back, or delete the device and create it anew.",
			    rpc_string(call->params, "key_name"), config->name);
	rpc_add_string(call->params, "key_check", check.text);
	return 0;
}

/* The base is looked up after the key, as reading that waits. */
static int create_crypto(struct rpc_call *call)
{
	struct bdev_crypto_config config = { .name = rpc_string(call->params, "name") };
	struct secret *key =
		crypto_key_read(rpc_string(call->params, "key_name"), &config.layout, &call->error);
	struct bdev *base = key ? device_named(call, "base_bdev_name", NULL) : NULL;
	int rc = -EINVAL;

	config.key = key;
	rpc_uuid(call->params, "uuid", config.uuid);
	if (base)
		rc = pin_key(call, &config)
			     ?: device_created(bdev_crypto_create(base, &config, &call->error),
					       call);
	secret_free(key);
	return rc;
}

static int create_luks(struct rpc_call *call)
{
	struct secret *passphrase =
		keyring_read(rpc_string(call->params, "key_name"), &call->error);
	struct bdev *base = passphrase ? device_named(call, "base_bdev_name", NULL) : NULL;
	struct bdev_luks_config config = {
		.name = rpc_string(call->params, "name"),
		.passphrase = passphrase,
		.allow_discards = rpc_bool(call->params, "allow_discards"),
	};
	int rc = -EINVAL;

	rpc_uuid(call->params, "uuid", config.uuid);
	if (base)
		rc = device_created(bdev_luks_create(base, &config, &call->error), call);
	secret_free(passphrase);
	return rc;
}

static int delete_crypto(struct rpc_call *call)
{
	return device_delete(call, "crypto");
}

static int delete_luks(struct rpc_call *call)
{
	return device_delete(call, "luks");
}

int crypto_check_copy(struct rpc_call *call, struct bdev *from, struct bdev *to)
{
	if (!bdev_has_encrypted_data(from) || bdev_is_encrypted(to) ||
	    rpc_bool(call->params, "decrypt"))
		return 0;
	return fail(&call->error, EINVAL,
		    "'%s' is encrypted, and '%s' would hold its data in clear. Encrypt that too, "
		    "or pass `decrypt`.",
		    from->name, to->name);
}

static void describe(struct bdev *bdev, json_object *params, json_object *specific)
{
	rpc_add_copies(rpc_add_object(specific, bdev_driver_name(bdev)), params);
}

static const struct entry_kind kinds[] = {
	{
		.method = "bdev_crypto_create",
		.role = ENTRY_DEVICES,
		.key = "{name}",
		.driver = "crypto",
		.product = "crypto",
		.opens_storage = true,
		.describe = describe,
	},
	{
		.method = "bdev_luks_create",
		.role = ENTRY_DEVICES,
		.key = "{name}",
		.driver = "luks",
		.product = "luks",
		.opens_storage = true,
		.describe = describe,
		.begin_stop = bdev_luks_give_up,
	},
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ "bdev_crypto_create", create_crypto },
	{ "bdev_crypto_delete", delete_crypto },
	{ "bdev_luks_create", create_luks },
	{ "bdev_luks_delete", delete_luks },
};
RPC_REGISTER(handlers)

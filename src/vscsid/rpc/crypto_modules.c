/*
 * SPDK's choice of an accel module. Nothing here runs one, but the choice decides the tweak layout
 * of keys that are created later, so it is kept with the configuration.
 */
#include <string.h>

#include "config/config.h"
#include "config/entries.h"
#include "crypto.h"

#define ASSIGN	  "accel_assign_opc"
#define SCAN_DPDK "dpdk_cryptodev_scan_accel_module"
#define SCAN_MLX5 "mlx5_scan_accel_module"
#define NOTE	  "accel_modules"

static bool matters(json_object *params)
{
	const char *op = rpc_string(params, "opname");

	if (!op)
		return !rpc_bool(params, "forget");
	return *rpc_string(params, "module") && (!strcmp(op, "encrypt") || !strcmp(op, "decrypt"));
}

static json_object *declared(const char *key)
{
	const struct config_entry *entry = entry_named(ENTRY_OPTIONS, key);

	return entry && matters(entry->params) ? entry->params : NULL;
}

/*
 * Unless it is told otherwise, SPDK prefers any module that has been scanned to its own software.
 */
static const char *module_for(const char *assignment)
{
	if (declared(assignment))
		return rpc_string(declared(assignment), "module");
	return declared("accel/mlx5")	? "mlx5"
	       : declared("accel/dpdk") ? "dpdk_cryptodev"
					: "software";
}

int crypto_default_layout(struct rpc_call *call)
{
	const char *module = module_for("accel/op/encrypt");
	const char *other = module_for("accel/op/decrypt");
	bool is_software = !strcmp(module, "software");

	if (rpc_member(call->params, "tweak_layout"))
		return 0;
	if (strcmp(module, other) != 0)
		return fail(&call->error, EINVAL,
			    "The accel modules '%.64s' and '%.64s' are to encrypt and to decrypt. "
			    "Assign "
			    "both to one.",
			    module, other);
	if (!is_software && strcmp(module, "dpdk_cryptodev") != 0)
		return fail(
			&call->error, EINVAL,
			"vscsid cannot reproduce what the accel module '%.64s' writes, only what "
			"software and dpdk_cryptodev do.",
			module);
	if (!is_software && call->afterwards && !rpc_member(call->notes, NOTE))
		return fail(
			&call->error, EINVAL,
			"The daemon was told of dpdk_cryptodev, but this configuration does not "
			"name it. Give the key a `tweak_layout`.");
	rpc_add_string(call->params, "tweak_layout", is_software ? "software" : "plain64");
	return 0;
}

static int check_order(struct rpc_call *call)
{
	const struct config_entry *same = entry_find(call->method, call->params);

	if (!matters(call->params))
		return 0;
	if (call->notes)
		rpc_add_bool(call->notes, NOTE, true);
	if (crypto_keys_exist() && !(same && json_object_equal(same->params, call->params)))
		return fail(&call->error, EINVAL,
			    "As in SPDK, this must come before " CRYPTO_KEY_METHOD
			    ". Give later keys a `tweak_layout` instead.");
	return 0;
}

/* Its entry is all the state that there is. */
static int choose(struct rpc_call *call)
{
	const struct config_entry *old = entry_find(call->method, call->params);
	json_object *undo = call->undo ? rpc_add_call(call->undo, call->method) : NULL;

	if (undo)
		rpc_add_copies(undo, old ? old->params : call->params);
	if (undo && !old && rpc_member(undo, "module"))
		rpc_add_string(undo, "module", "");
	else if (undo && !old)
		rpc_add_bool(undo, "forget", true);
	return 0;
}

#define KIND(its_method, its_key)                                                                  \
	{                                                                                          \
		.method = (its_method), .role = ENTRY_OPTIONS, .key = (its_key),                   \
		.prepare = check_order, .tidy = matters,                                           \
	}

static const struct entry_kind kinds[] = {
	KIND(ASSIGN, "accel/op/{opname}"),
	KIND(SCAN_DPDK, "accel/dpdk"),
	KIND(SCAN_MLX5, "accel/mlx5"),
};
ENTRY_KINDS_REGISTER(kinds)

static const struct rpc_handler handlers[] = {
	{ ASSIGN, choose },
	{ SCAN_DPDK, choose },
	{ SCAN_MLX5, choose },
};
RPC_REGISTER(handlers)

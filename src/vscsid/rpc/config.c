/* The subsystems of a configuration, and the methods that save and load it. */
#include <stdlib.h>
#include <string.h>

#include "config/config.h"

static json_object *parse_config(void)
{
	char *text = config_text();
	json_object *config = json_tokener_parse(text);

	free(text);
	return config;
}

static int get_subsystems(struct rpc_call *call)
{
	call->result = json_object_new_array();
	for (const struct config_subsystem *each = config_subsystems; each->name; each++) {
		json_object *entry = rpc_add_object(call->result, NULL), *depends_on;

		rpc_add_string(entry, "subsystem", each->name);
		depends_on = rpc_add_array(entry, "depends_on");
		if (each->depends_on)
			rpc_add_string(depends_on, NULL, each->depends_on);
	}
	return 0;
}

static int get_config(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");
	json_object *config = parse_config();

	RPC_FOREACH(subsystem, rpc_member(config, "subsystems")) {
		if (!strcmp(rpc_string(subsystem, "subsystem"), name))
			call->result = json_object_get(rpc_member(subsystem, "config"));
	}
	json_object_put(config);
	/* SPDK's client could not load entries that have disks' records. */
	RPC_FOREACH(entry, call->result) {
		json_object_object_del(entry, CONFIG_RECORDS_KEY);
	}
	if (!call->result)
		return fail(&call->error, EINVAL,
			    "There is no subsystem '%s'. framework_get_subsystems lists them.",
			    name);
	return 0;
}

static int save_config(struct rpc_call *call)
{
	call->result = parse_config();
	return 0;
}

static int load_config(struct rpc_call *call)
{
	const char *text = rpc_string(call->params, "text");

	call->result = json_object_new_array();
	return config_load(text, strlen(text), call->result, &call->error);
}

static int accept_change(struct rpc_call *call)
{
	return config_accept_change(rpc_string(call->params, "name"),
				    rpc_member(call->params, "params"), &call->error);
}

static const struct rpc_handler handlers[] = {
	{ "framework_get_subsystems", get_subsystems }, { "framework_get_config", get_config },
	{ "framework_save_config", save_config },	{ "framework_load_config", load_config },
	{ "bdev_accept_change", accept_change },
};
RPC_REGISTER(handlers)

/* The subsystems of a configuration, and the methods that save and load it. */
#include <string.h>

#include "config.h"
#include "controllers_save.h"
#include "devices.h"

static const struct subsystem {
	const char *name;
	const char *depends_on;
	void (*save)(json_object *calls);
} subsystems[] = {
	{ "bdev", NULL, devices_save },
	{ "scsi", "bdev", NULL },
	{ "vhost_scsi", "scsi", controllers_save_scsi },
	{ "vhost_blk", "bdev", controllers_save_blk },
};

static json_object *calls_of(const struct subsystem *subsystem)
{
	json_object *calls = json_object_new_array();

	if (subsystem->save)
		subsystem->save(calls);
	return calls;
}

json_object *config_snapshot(void)
{
	json_object *config = json_object_new_object();
	json_object *list = rpc_add_array(config, "subsystems");

	for (size_t i = 0; i < ARRAY_SIZE(subsystems); i++) {
		json_object *entry = rpc_add_object(list, NULL);

		rpc_add_string(entry, "subsystem", subsystems[i].name);
		rpc_add(entry, "config", calls_of(&subsystems[i]));
	}
	rpc_add_number(config, CONFIG_FORMAT_KEY, CONFIG_FORMAT);
	return config;
}

static int get_subsystems(struct rpc_call *call)
{
	call->result = json_object_new_array();
	for (size_t i = 0; i < ARRAY_SIZE(subsystems); i++) {
		json_object *entry = rpc_add_object(call->result, NULL), *depends_on;

		rpc_add_string(entry, "subsystem", subsystems[i].name);
		depends_on = rpc_add_array(entry, "depends_on");
		if (subsystems[i].depends_on)
			rpc_add_string(depends_on, NULL, subsystems[i].depends_on);
	}
	return 0;
}

static int get_config(struct rpc_call *call)
{
	const char *name = rpc_string(call->params, "name");

	for (size_t i = 0; i < ARRAY_SIZE(subsystems); i++) {
		if (!strcmp(subsystems[i].name, name)) {
			call->result = calls_of(&subsystems[i]);
			return 0;
		}
	}
	return fail(&call->error, EINVAL,
		    "There is no subsystem '%s'. framework_get_subsystems lists them.", name);
}

static int save_config(struct rpc_call *call)
{
	call->result = config_snapshot();
	return 0;
}

static int load_config(struct rpc_call *call)
{
	const char *text = rpc_string(call->params, "text");

	call->result = json_object_new_array();
	return config_load(text, strlen(text), call->result, &call->error);
}

static const struct rpc_handler handlers[] = {
	{ "framework_get_subsystems", get_subsystems },
	{ "framework_get_config", get_config },
	{ "framework_save_config", save_config },
	{ "framework_load_config", load_config },
};
RPC_REGISTER(handlers)

#include "saved.h"

#include <fnmatch.h>
#include <string.h>

bool spdk_is_tuning_call(const char *method)
{
	json_object *declaration = rpc_declaration(method);

	/* The pattern is for the modules that a later SPDK adds. */
	return declaration ? rpc_bool(declaration, "ignored")
			   : fnmatch("*_set_options", method, 0) == 0;
}

json_object *spdk_translate_tuning_call(const char *method, json_object *params)
{
	json_object *wanted = rpc_member(params, "bdev_auto_examine"), *step;

	if (strcmp(method, SPDK_FIRST_DEVICE_CALL) != 0 ||
	    !json_object_is_type(wanted, json_type_boolean))
		return NULL;
	step = json_object_new_object();
	rpc_add_string(step, "method", EXAMINE_OPTIONS_METHOD);
	rpc_add(rpc_add_object(step, "params"), "auto_examine", json_object_get(wanted));
	return step;
}

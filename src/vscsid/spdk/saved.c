#include "saved.h"

#include <fnmatch.h>

bool spdk_is_tuning_call(const char *method)
{
	json_object *declaration = rpc_declaration(method);

	/* The pattern is for the modules that a later SPDK adds. */
	return declaration ? rpc_bool(declaration, "ignored")
			   : fnmatch("*_set_options", method, 0) == 0;
}

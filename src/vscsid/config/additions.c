/* Entries of several calls, such as a drive with one call for each of its paths. */
#include "private.h"

size_t entry_call_count(const struct config_entry *entry)
{
	return 1 + rpc_length(entry->additions);
}

json_object *entry_call(const struct config_entry *entry, size_t index)
{
	return index ? json_object_array_get_idx(entry->additions, index - 1) : entry->params;
}

void entry_drop_call(struct config_entry *entry, size_t index)
{
	entry_will_change(entry);
	if (index == 0)
		entry_set_call(entry, entry->kind, entry_call(entry, ++index));
	json_object_array_del_idx(entry->additions, index - 1, 1);
}

int entry_check_addition(const struct config_entry *entry, struct rpc_call *call)
{
	const struct entry_kind *kind = entry ? entry->kind : NULL;

	if (!kind || !kind->check_addition || strcmp(kind->method, call->method) != 0)
		return 0;
	return kind->check_addition(entry, call);
}

void entry_add_call(struct config_entry *entry, json_object *params)
{
	entry_will_change(entry);
	entry->additions = entry->additions ?: json_object_new_array();
	rpc_add_copies(rpc_add_object(entry->additions, NULL), params);
}

int entry_run_addition(struct config_entry *entry, struct rpc_call *call)
{
	int rc;

	if (entry->state != ENTRY_RUNNING)
		return rpc_fail(call,
				fail(&call->error, EBUSY, "'%.*s' is still starting. Try again.",
				     entry_name_length(entry), entry->key));
	rc = rpc_run(call);
	/* The handler has failed if the entry was removed while it waited. */
	if (rc == 0)
		entry_add_call(entry, call->params);
	return rc;
}

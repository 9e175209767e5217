#include "controller_state.h"

static const struct config_entry *first_waiting(const struct config_entry *controller)
{
	const struct config_entry *part;

	if (controller->state == ENTRY_WAITING)
		return controller;
	TAILQ_FOREACH(part, &controller->children, sibling_link)
		if (part->state == ENTRY_WAITING)
			return part;
	return NULL;
}

const char *controller_state(const char *name, struct error *reason)
{
	const struct config_entry *controller = entry_named(ENTRY_CONTROLLER, name);
	const struct config_entry *waiting = controller ? first_waiting(controller) : NULL;
	const struct config_entry *socket = entry_named(ENTRY_SOCKET, name);

	if (!controller) {
		error_set(reason,
			  "Its disk was deleted. vhost_create_blk_controller gives it another.");
		return "degraded";
	}
	*reason = waiting ? entry_reason(waiting) : (struct error){ 0 };
	if (!waiting)
		return "online";
	return socket && socket->state == ENTRY_RUNNING ? "degraded" : "waiting";
}

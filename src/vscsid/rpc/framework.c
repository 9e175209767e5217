/* The daemon itself: its version, methods, log and end. */
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "vscsi/rpc.h"
#include "vscsi/version.h"

static const char *const level_names[] = {
	[LOG_LEVEL_ERROR] = "ERROR", [LOG_LEVEL_WARNING] = "WARNING", [LOG_LEVEL_NOTICE] = "NOTICE",
	[LOG_LEVEL_INFO] = "INFO",   [LOG_LEVEL_DEBUG] = "DEBUG",
};

/* Nothing to wait for: the daemon serves no call until it has started. */
static int wait_init(struct rpc_call *call)
{
	return 0;
}

static int get_methods(struct rpc_call *call)
{
	call->result = json_object_new_array();
	json_object_object_foreach(rpc_declarations(), method, declaration) {
		(void)declaration;
		rpc_add_string(call->result, NULL, method);
	}
	return 0;
}

static int get_version(struct rpc_call *call)
{
	json_object *fields;

	call->result = json_object_new_object();
	rpc_add_string(call->result, "version", VERSION_TEXT);
	fields = rpc_add_object(call->result, "fields");
	rpc_add_number(fields, "major", VSCSI_VERSION_MAJOR);
	rpc_add_number(fields, "minor", VSCSI_VERSION_MINOR);
	rpc_add_number(fields, "patch", VSCSI_VERSION_PATCH);
	rpc_add_string(fields, "suffix", "");
	return 0;
}

static int kill_instance(struct rpc_call *call)
{
	static const int signals[] = { SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGKILL };
	const char *wanted = rpc_string(call->params, "sig_name");

	for (size_t i = 0; i < ARRAY_SIZE(signals); i++) {
		char name[16], number[16];

		snprintf(name, sizeof(name), "SIG%s", sigabbrev_np(signals[i]));
		snprintf(number, sizeof(number), "%d", signals[i]);
		if (!strcasecmp(wanted, name) || !strcmp(wanted, number)) {
			kill(getpid(), signals[i] == SIGKILL ? SIGKILL : SIGTERM);
			return 0;
		}
	}
	return fail(&call->error, EINVAL,
		    "vscsid does not take the signal '%s'. Use SIGTERM, SIGINT, SIGHUP, SIGQUIT or "
		    "SIGKILL.",
		    wanted);
}

static int set_level(struct rpc_call *call)
{
	const char *wanted = rpc_string(call->params, "level");

	for (unsigned level = 0; level < ARRAY_SIZE(level_names); level++) {
		if (!strcasecmp(level_names[level], wanted)) {
			log_set_level(level);
			return 0;
		}
	}
	return fail(&call->error, EINVAL,
		    "There is no log level '%s'. Use ERROR, WARNING, NOTICE, INFO or DEBUG.",
		    wanted);
}

static int get_level(struct rpc_call *call)
{
	call->result = json_object_new_string(level_names[log_get_level()]);
	return 0;
}

static int set_flag(struct rpc_call *call)
{
	return log_set_flag(rpc_string(call->params, "flag"), true, &call->error);
}

static int clear_flag(struct rpc_call *call)
{
	return log_set_flag(rpc_string(call->params, "flag"), false, &call->error);
}

static int get_flags(struct rpc_call *call)
{
	call->result = json_object_new_object();
	for (unsigned flag = 0; flag < LOG_FLAG_COUNT; flag++)
		rpc_add_bool(call->result, log_flag_name(flag), log_flag_is_set(flag));
	return 0;
}

static const struct rpc_handler handlers[] = {
	{ "framework_wait_init", wait_init }, { "rpc_get_methods", get_methods },
	{ "spdk_get_version", get_version },  { "spdk_kill_instance", kill_instance },
	{ "log_set_level", set_level },	      { "log_get_level", get_level },
	{ "log_set_print_level", set_level }, { "log_get_print_level", get_level },
	{ "log_set_flag", set_flag },	      { "log_clear_flag", clear_flag },
	{ "log_get_flags", get_flags },
};
RPC_REGISTER(handlers)

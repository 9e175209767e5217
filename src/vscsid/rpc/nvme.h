/* What the files of the NVMe methods share. All Control. */
#pragma once

#include "config/devices.h"
#include "vscsi/bdev/nvme_tcp.h"

#define NVME_ATTACH "bdev_nvme_attach_controller"

/* Whether the daemon makes the call by itself, and so nobody waits to hear of a failure. */
static inline bool nvme_is_starting(const struct rpc_call *call)
{
	return call->afterwards && !call->undo;
}

/* ---- nvme.c ---- */

struct config_entry *nvme_entry_of(const char *drive); /* NULL if there is none */
void nvme_add_model(json_object *to, const struct nvme_controller_info *info);
void nvme_add_identity(json_object *path, const struct nvme_controller_info *info);

/* ---- nvme_tcp_params.c ---- */

bool nvme_is_tcp(json_object *params);
void nvme_drop_tcp_params(json_object *params);

/* Both check the parameters, and put them in their usual spelling. */
int nvme_prepare_address(struct rpc_call *call); /* as far as one is given */
int nvme_prepare_path(struct rpc_call *call);

/* Whether the path has each part of the address that `wanted` gives. */
bool nvme_path_matches(json_object *path, json_object *wanted);

int nvme_parse_policy(json_object *params, const char *min_io_key, struct bdev_nvme_policy *policy,
		      struct error *error);
void nvme_add_policy(json_object *to, const char *policy_key, const char *min_io_key,
		     struct bdev_nvme_policy policy);

/* Of prepared parameters, to which their texts point. */
struct bdev_nvme_subsystem_config nvme_subsystem_config(json_object *params);
struct bdev_nvme_path_config nvme_path_config(json_object *params);

const char *nvme_host_nqn(void);

/* The part of bdev_nvme_set_options that is for TCP. */
int nvme_set_tcp_options(struct rpc_call *call);
void nvme_add_tcp_options(json_object *params);
bool nvme_tidy_tcp_options(json_object *params); /* false if all are the defaults */

/* ---- nvme_tcp.c ---- */

int nvme_tcp_check_addition(const struct config_entry *entry, struct rpc_call *call);
int nvme_tcp_attach(struct rpc_call *call);
int nvme_tcp_detach(struct rpc_call *call, struct config_entry *entry);
int nvme_tcp_reset(struct rpc_call *call, struct bdev_nvme_subsystem *subsystem);
const char *nvme_tcp_why_missing(const char *disk);

/* NULL if there is no such path. */
struct bdev_nvme_path *nvme_find_path(struct bdev_nvme_subsystem *subsystem, json_object *params);
struct bdev_nvme_path *nvme_find_controller(struct bdev_nvme_subsystem *subsystem, int64_t id,
					    struct error *error);

/* ---- nvme_paths.c ---- */

void nvme_add_trid(json_object *to, const struct nvme_tcp_config *tcp);
void nvme_list_subsystem(json_object *list, struct bdev_nvme_subsystem *subsystem);
void nvme_describe_paths(struct bdev *bdev, json_object *specific);

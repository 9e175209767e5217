/* Sends a multipath disk's requests down its paths, and keeps those that must wait. */
#pragma once

#include "namespace.h"
#include "vscsi/bdev/nvme_tcp.h"
#include "write_log.h"

/* A path keeps its index for life. A mask has a bit for each index. */
typedef uint16_t path_mask;

/* What the control side tells each reactor about one host's paths. */
struct routing {
	struct route {
		struct nvme_namespace *ns; /* NULL unless the path is usable */
		uint64_t controller;	   /* for the write log */
		uint32_t stop_ms;
	} routes[BDEV_NVME_MAX_PATHS];
	uint8_t order[BDEV_NVME_MAX_PATHS]; /* all indexes, the preferred first */
	path_mask usable, optimized;
	path_mask cached; /* their controllers have a volatile cache */
	struct bdev_nvme_policy policy;
	enum bdev_status without_path; /* how requests end then; BDEV_OK if they wait */
	bool exiting;		       /* no thread waits for a path then */
};

/* What a disk's reactors share. */
struct router {
	struct write_log log;
	struct bdev_nvme_commands commands;
	bool write_back;
	/* For each host, the paths that have carried writes, which a flush must follow. */
	_Atomic path_mask written[BDEV_MAX_HOSTS];
	struct logged_write *command_slot; /* for a reservation command */
	struct router_port *ports;
};

/* ---- Control ---- */

int router_open(struct router *router, const uuid_t storage, struct error *error);
void router_close(struct router *router); /* also after a failure to open */
void router_set(struct router *router, unsigned host, const struct routing *routing);

/* Whether a request is under way on it. */
bool router_uses_path(const struct router *router, unsigned host, unsigned index);

/* Host 0 is always there. One that is removed has no request left. */
void router_add_host(struct router *router, unsigned host);
void router_remove_host(struct router *router, unsigned host);

/*
 * Waits. Sends a reservation command once, and returns its status; NVME_STATUS_NOT_SENT if there is
 * no path. One that `changes` anything is logged as a write is, and only one may run at a time. If
 * it goes unanswered, this returns when its controller has stopped.
 */
uint16_t router_run_command(struct router *router, unsigned host, struct nvme_request request,
			    bool changes);
bool router_command_may_land(const struct router *router); /* also one of an earlier daemon */

/* The paths that new requests take, if only those in `usable` can be used. */
path_mask routing_choose(const struct routing *routing, path_mask usable);

/* ---- For the disk's struct bdev_driver ---- */

void *router_port(struct router *router, unsigned reactor);
enum bdev_result router_submit(void *queue, struct bdev_io *io);
void router_resume(void *queue);
void router_close_port(void *queue);

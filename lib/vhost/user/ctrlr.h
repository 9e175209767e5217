/* A controller, the device that it presents, and the session of its VM. All Control. */
#pragma once

#include "guest_memory.h"
#include "transport.h"
#include "vhost/ring/vq.h"
#include "vscsi/vhost.h"

#define MAX_QUEUES 256

enum device_event {
	DEVICE_RESUMING,    /* its first queue is about to start; may wait */
	DEVICE_SUSPENDED,   /* its last queue has stopped */
	DEVICE_RECONNECTED, /* the VM was running against an earlier daemon */
	DEVICE_MIGRATING,
	DEVICE_RESET, /* the guest or the VM has gone, and no request is left; may wait */
	DEVICE_TICK,  /* now and then, while a VM is connected */
};

/* What makes a controller SCSI or blk. */
struct device_type {
	uint64_t protocol_features;
	unsigned first_request_queue;
	uint64_t (*features)(struct vhost_ctrlr *ctrlr);
	const struct vq_handler *(*handler)(unsigned queue);
	/* Its disks in turn. `*cursor` starts as NULL. */
	struct bdev *(*next_disk)(struct vhost_ctrlr *ctrlr, const void **cursor);
	void (*read_config)(struct vhost_ctrlr *ctrlr, uint8_t config[VHOST_CONFIG_BYTES]);
	void (*notify)(struct vhost_ctrlr *ctrlr, enum device_event event);
	void (*destroy)(struct vhost_ctrlr *ctrlr); /* waits */
};

/* The first member of each device's own controller. */
struct vhost_ctrlr {
	const struct device_type *type;
	char name[NAME_BYTES];
	char *socket_path;
	cpu_set_t cpus;
	struct vq_coalescing coalescing;
	struct listener *listener;
	bool daemon_leaving;
	unsigned sessions_so_far;
	TAILQ_ENTRY(vhost_ctrlr) link;

	/*
	 * Only this workqueue changes the session, so it stays the same while work there waits.
	 */
	struct workqueue workqueue;
	struct session *session;
	struct message maintenance;
	bool maintenance_posted;

	/* Reactors add to it. A SCSI controller's port counts the commands that reach it. */
	alignas(CACHE_LINE) _Atomic uint64_t failed_requests;
};

#define NO_REACTOR (-1)

struct stall_watch {
	uint64_t finished;
	uint64_t since_ns; /* when it was last seen idle or finishing a request */
	bool reported;
};

/* What the front end has said of one virtqueue. */
struct queue {
	struct vq_counters counters;
	struct vq *vq; /* while it runs */
	struct vhost_vring_addr address;
	uint16_t size;
	uint16_t base; /* as reported to the front end, and from it */
	bool has_address;
	bool has_run;
	bool started; /* from its kick descriptor until GET_VRING_BASE */
	bool enabled;
	bool awaits_enable; /* started, and the front end has yet to say whether it is enabled */
	int kick_fd, call_fd, error_fd;
	int reactor; /* where it runs, or is to run */
	int memory_node;
	uint64_t measured_work;	  /* `counters.work` when load was last measured */
	unsigned periods_to_stay; /* busy periods before it may move, after a cancelled move */
	struct stall_watch watch;
};

struct session {
	struct vhost_ctrlr *ctrlr;
	struct connection *connection;
	unsigned id;
	uint64_t features;
	uint64_t protocol_features;
	bool resumed;		  /* the device has heard so, since all queues were last stopped */
	uint64_t silent_since_ns; /* 0 unless queues run; of no use once `sharing_checked` */
	bool sharing_checked;
	struct guest_memory memory;
	struct shared_map *dirty_log;
	struct shared_map *inflight;
	struct vhost_inflight_area inflight_area;
	_Atomic bool shares_lost; /* the log or the records */
	int backend_fd;
	int state_fd; /* from which the device's saved state is being loaded */
	unsigned queue_count;
	struct queue *queues[MAX_QUEUES]; /* all below `queue_count` exist */
};

/* ctrlr.c. On failure the device frees what it allocated. */
int ctrlr_init(struct vhost_ctrlr *ctrlr, const struct device_type *type, const char *name,
	       const cpu_set_t *cpus, struct error *error);
void ctrlr_publish(struct vhost_ctrlr *ctrlr);

static inline struct vq *ctrlr_vq(const struct vhost_ctrlr *ctrlr, unsigned index)
{
	const struct session *session = ctrlr->session;

	return session && index < session->queue_count ? session->queues[index]->vq : NULL;
}

/* On a reactor. */
static inline void ctrlr_count_failure(const struct vq *vq)
{
	((struct vhost_ctrlr *)vq->config.device)->failed_requests++;
}

/* session.c. On the controller's workqueue; they wait. */
extern const struct listener_ops session_listener_ops;

struct session *session_open(struct vhost_ctrlr *ctrlr, struct connection *connection);
void session_close(struct session *session);
void session_drop(struct session *session, const char *why);
bool session_wants_dma(struct session *session);
void session_map_for_dma(struct session *session);
struct queue *session_queue(struct session *session, unsigned index);
bool session_is_running(const struct session *session);
bool session_is_migrating(const struct session *session);
void session_stop_queue(struct session *session, struct queue *queue);
bool session_try_stop_queue(struct session *session, struct queue *queue, uint64_t deadline_ns);
void session_stop_queues(struct session *session);
void session_suspend_if_stopped(struct session *session);

/* Starts each queue that should run. `may_defer` lets one wait for memory that is yet to come. */
int session_start_queues(struct session *session, bool may_defer, struct error *error);

/* Waits, on any control thread, until no session has a running queue. */
void sessions_await_stop(void);

/* maintenance.c. Does not wait: it posts any work to the workqueue. */
void maintenance_tick(struct session *session);

/* messages.c. Returns 1 if `message` has been made into its reply, 0 if it has none, or -errno. */
int session_handle(struct session *session, struct vhost_message *message, struct error *error);

/* balance.c */
void balance_place(struct vhost_ctrlr *ctrlr, struct queue *queue, const void *ring);
void balance_cancel_move(struct queue *queue);
void balance_tick(void);

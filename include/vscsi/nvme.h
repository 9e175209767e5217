/*
 * A polled driver for one NVMe controller, on PCIe or over TCP. It retries and gives up by itself:
 * every request ends in bounded time, and only when the controller can no longer reach its buffer.
 * After a fault it resets a PCIe drive. A controller over TCP is one association, and fails for
 * good: its user chooses another path, and opens a new controller.
 */
#pragma once

#include <nvme/types.h>

#include "vscsi/mem.h"
#include "vscsi/reactor.h"

/* ---- PCI functions: VFIO's, or a test's model ---- */

#define NVME_ADDRESS_BYTES 20

struct nvme_function;

/* These may block, and are called without the control lock unless marked. */
struct nvme_function_ops {
	/* Control. An absent device reads as all ones. */
	uint32_t (*read)(struct nvme_function *function, unsigned offset);
	void (*write)(struct nvme_function *function, unsigned offset, uint32_t value);
	/* Control. Whether the kernel has asked to unbind the device. */
	bool (*is_wanted_back)(struct nvme_function *function);

	/* A reset of the link or the firmware hides the registers until this is called. */
	void (*enable_memory)(struct nvme_function *function);

	/* Both are true if they took effect. An absent device counts as no bus master. */
	bool (*set_bus_master)(struct nvme_function *function, bool on);
	bool (*reset)(struct nvme_function *function);
	void (*close)(struct nvme_function *function);
};

struct nvme_function {
	const struct nvme_function_ops *ops;
	uint8_t *bar; /* doorbells are written straight into it */
	size_t bar_bytes;
	uint16_t vendor_id, device_id;
	int numa_node;
};

/* Takes 0000:01:00.0 or 01:00.0, and spells it as the kernel does. */
int nvme_parse_address(const char *text, char address[NVME_ADDRESS_BYTES], struct error *error);

/* Blocks, so not under the control lock. */
struct nvme_function *nvme_vfio_open(const char *address, struct error *error);

/* ---- Paths over TCP ---- */

#define NVME_NQN_BYTES	   224 /* with the terminator */
#define NVME_IP_BYTES	   64  /* the same, with room for an IPv6 zone */
#define NVME_DISCOVERY_NQN "nqn.2014-08.org.nvmexpress.discovery"

/* nvme_tcp_open() copies it, and its texts. */
struct nvme_tcp_config {
	const char *address, *port; /* IPv4 or IPv6, in digits */
	/* Either may be NULL. The admin queue has `host_port`, and I/O queue N that port plus N. */
	const char *host_address, *host_port;
	const char *subnqn, *hostnqn;
	uint8_t host_id[16];		 /* reservations go by this */
	bool header_digest, data_digest; /* a target that declines one is refused */
	uint64_t connect_timeout_ns;	 /* for each step of connecting a queue */
	uint32_t keep_alive_ms;		 /* the time-out to ask for; not 0 */
	uint32_t quiesce_ms; /* assumed of a controller that reports no command quiesce time */
	/*
	 * For DH-HMAC-CHAP: "DHHC-1:..." or NULL. With `controller_secret`, a target that does not
	 * prove that it has that secret is refused.
	 */
	const char *host_secret, *controller_secret;
	/* To offer: a bit for each of the specification's IDs, or 0 for all. */
	unsigned digests, dh_groups;
	/* Optional. Once it is true, the opening fails within 100 ms. */
	const _Atomic bool *cancelled;
};

/* Checks the form of a secret. The error never quotes it. */
int nvme_check_secret(const char *text, struct error *error);

/* ---- What to do about commands that hang or fail; for all controllers ---- */

enum nvme_timeout_action {
	NVME_TIMEOUT_LOG,
	NVME_TIMEOUT_RESET,
	NVME_TIMEOUT_ABORT, /* and reset if that does not end the command */
};

struct nvme_policy {
	_Atomic uint64_t io_timeout_ns;
	_Atomic uint64_t admin_timeout_ns;
	_Atomic enum nvme_timeout_action on_timeout;
	_Atomic uint32_t retries;
};

#define NVME_DEFAULT_IO_TIMEOUT_NS    (30 * NS_PER_S)
#define NVME_DEFAULT_ADMIN_TIMEOUT_NS (60 * NS_PER_S)
#define NVME_DEFAULT_RETRIES	      3

extern struct nvme_policy nvme_policy;

/* ---- Controllers ---- */

struct nvme_controller;

enum nvme_state {
	NVME_RUNNING,
	NVME_RESETTING,
	NVME_FAILED,  /* requests fail, until a reset succeeds; over TCP, for good */
	NVME_REMOVED, /* requests fail */
};

struct nvme_controller_info {
	enum nvme_state state;
	struct error trouble; /* why it is not running, as a sentence */
	bool wanted_back;     /* the kernel waits for the controller to be closed */
	uint64_t resets;
	uint64_t power_cycles; /* as of the last reset; 0 if the drive does not say */
	char model[41], serial[21], firmware[9];
	uint16_t vendor_id, controller_id;
	uint32_t version;
	int numa_node;
	unsigned queue_count; /* one for each reactor, unless they must share */
	unsigned queue_depth;
	bool write_cache;
	bool can_deallocate;
	uint32_t max_transfer_bytes;
	uint32_t max_deallocate_blocks;
	uint32_t max_zero_bytes; /* 0 if it lacks Write Zeroes */
	uint32_t max_segments;	 /* 0 if it lacks SGLs, and segments must meet at page edges */
	uint32_t segment_align;

	/* Over TCP only, where segments may have any number, size and alignment. */
	unsigned queue_limit; /* of I/O connections, which busy reactors add */
	bool reports_ana;
	bool multi_controller;	    /* its subsystem may have other controllers */
	uint32_t keep_alive_ms;	    /* the time-out that the target granted */
	uint64_t discovery_changes; /* events that said that the discovery log has changed */
	/*
	 * The controller may go on executing commands for this long after the host last sent
	 * anything. Nothing is sent once it is NVME_FAILED or closed, or the process has died.
	 */
	uint64_t stop_ns;
};

struct nvme_controller_config {
	const char *name;    /* for messages; must outlive the controller */
	unsigned max_queues; /* 0 for no limit */
	/*
	 * Control; must not wait. Something has changed: the state, `wanted_back`, the namespaces,
	 * their ANA states or reservation notices, or `discovery_changes`.
	 */
	void (*changed)(void *arg);
	void *arg;
};

/* Control, waits. Takes ownership of the PCI function, even on failure. */
struct nvme_controller *nvme_open(struct nvme_function *function,
				  const struct nvme_controller_config *config, struct error *error);

/*
 * Control, waits. Connects the admin queue; each I/O queue connects at its first request. With
 * NVME_DISCOVERY_NQN the controller has no namespaces. `error->errnum` is EACCES if the target
 * refuses this host or either side fails to authenticate, and EINVAL if `path` is malformed.
 */
struct nvme_controller *nvme_tcp_open(const struct nvme_tcp_config *path,
				      const struct nvme_controller_config *config,
				      struct error *error);

/* Control, waits. Shuts the drive down cleanly. No request or other call may be running. */
void nvme_close(struct nvme_controller *controller);

const struct nvme_controller_info *
nvme_info(const struct nvme_controller *controller); /* Control */

/* Control, waits. PCIe only. */
int nvme_reset(struct nvme_controller *controller, struct error *error);

/* Control, waits. */
int nvme_read_health(struct nvme_controller *controller, struct nvme_smart_log *log,
		     struct error *error);

/* A port of a subsystem, over TCP. */
struct nvme_discovery_entry {
	char address[NVME_IP_BYTES];
	uint16_t port;
	char subsystem_nqn[NVME_NQN_BYTES];
	uint8_t subtype; /* NVME_NQN_NVME; or _DISC or _CURR for a discovery service */
	bool needs_tls;
};

/*
 * Control, waits. Returns how many entries there are, or -errno. Leaves out those of other
 * transports, and malformed ones. The caller frees `*entries`.
 */
int nvme_read_discovery_log(struct nvme_controller *controller,
			    struct nvme_discovery_entry **entries, struct error *error);

/* ---- Namespaces ---- */

/* What must stay the same for a namespace to be the same storage. It has no padding. */
struct nvme_format {
	uint8_t identifier[16];
	uint8_t identifier_type; /* NVME_NIDT_UUID, _NGUID or _EUI64; 0 if it has none */
	uint8_t block_shift;
	uint8_t pi_type; /* 0, 1 or 3, in 8 bytes of separate metadata */
};

struct nvme_namespace {
	uint32_t id;
	_Atomic bool gone; /* detached, reformatted or shrunk: requests fail for good */
	/* A reset may have dropped completed writes from the drive's cache. The user clears it. */
	_Atomic bool lost_writes;
	_Atomic uint8_t ana_state; /* NVME_ANA_STATE_*; optimized if the controller reports none */
	struct nvme_format format;

	/* Control. */
	uint64_t nblocks; /* may grow; 0, with no format, if ANA has hidden it so far */
	uint8_t uuid[16], nguid[16], eui64[8]; /* each is zeroes if it has none */
	uint32_t physical_blocks, atomic_blocks, deallocate_granularity_blocks;
	uint32_t boundary_blocks; /* a transfer across a multiple of this is slow; 0 if none */
	uint32_t ana_group;
	uint8_t reservation_capabilities; /* NVME_NS_RESCAP_*; 0 if it has no reservations */
	/* A bit for each NVME_RESV_NOTIFY_RNLPT_*; the user clears it. */
	uint8_t reservation_notices;
	bool shared; /* other controllers may have it too */
	bool read_only;
	bool zeroes_can_deallocate;
	struct error refusal; /* why it cannot be used; empty if it can */
	bool refusal_logged;  /* for the user */
	void *user;	      /* while this is set, the namespace is not freed */

	/* private */
	struct nvme_channel *channels;
	TAILQ_ENTRY(nvme_namespace) link;
};

/* Control. NULL starts and ends. */
struct nvme_namespace *nvme_next_namespace(struct nvme_controller *controller,
					   struct nvme_namespace *previous);

/* Control, before any request. The drive's cache may hold writes of an earlier user. */
void nvme_inherit_cached_writes(struct nvme_namespace *ns);

bool nvme_has_unflushed_writes(const struct nvme_namespace *ns); /* from any thread */

/* ---- Requests ---- */

/* A namespace as one reactor uses it. */
struct nvme_channel *nvme_channel(struct nvme_namespace *ns, unsigned reactor);

/*
 * The caller owns the storage, and sets only what its opcode needs. Over TCP, the opcodes
 * nvme_cmd_resv_* work too, with `dword10`, `dword11` and `data`.
 */
struct nvme_request {
	uint8_t opcode;	  /* nvme_cmd_read, _write, _flush, _write_zeroes, or _dsm to deallocate */
	uint16_t control; /* NVME_IO_* */
	uint32_t nblocks;
	union {
		uint64_t lba;
		struct {
			uint32_t dword10, dword11;
		};
		uint64_t covered_writes; /* private, of a flush */
	};
	const struct io_vec *data; /* within the limits; for PCIe, ready for DMA */
	/* `status` is 0, or a status code type and code. Never runs inside nvme_submit(). */
	void (*done)(struct nvme_request *request, uint16_t status);

	/* With protection only. */
	union {
		uint64_t tuples_iova;
		uint32_t refusals; /* the caller's, over TCP, which carries no protection */
	};
	uint32_t ref_tag;
	uint16_t app_tag, app_mask;

	/* private */
	struct nvme_channel *channel;
	uint16_t status;
	uint16_t attempts;
	uint32_t tag; /* the caller's */
	union {
		struct message message;
		STAILQ_ENTRY(nvme_request) link;
	};
};

#define NVME_STATUS(type, code) (NVME_SCT_##type << NVME_SCT_SHIFT | NVME_SC_##code)
/* Statuses that the driver itself reports. */
#define NVME_STATUS_NO_DEVICE NVME_STATUS(GENERIC, INVALID_NS)
#define NVME_STATUS_GAVE_UP   NVME_STATUS(PATH, CMD_ABORTED_BY_HOST)
/*
 * Over TCP, when the controller has failed. After the second, some of the command may have left the
 * host, so it may still take effect: see `stop_ns`. The target's own statuses of type NVME_SCT_PATH
 * are passed on with no retry. Those about ANA make the driver read the ANA log again, and the
 * others keep NVME_SC_DNR.
 */
#define NVME_STATUS_NOT_SENT   (NVME_SCT_PATH << NVME_SCT_SHIFT | 0x7e)
#define NVME_STATUS_UNANSWERED (NVME_SCT_PATH << NVME_SCT_SHIFT | 0x7f)

/* On the channel's reactor. Never fails for want of room. A batch shares one doorbell or send. */
void nvme_submit(struct nvme_channel *channel, struct nvme_request *request);

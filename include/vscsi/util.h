/* Small things that every library uses: macros, errors, the log, socket paths, files. */
#pragma once

#include <errno.h>
#include <rte_branch_prediction.h>
#include <rte_common.h>
#include <rte_prefetch.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/param.h>
#include <sys/queue.h>

/* EAL's also checks the type, and so refuses pointers to const and to void. */
#undef container_of
#define container_of(ptr, type, member) ((type *)((char *)(ptr)-offsetof(type, member)))

#define ARRAY_SIZE(array)	(sizeof(array) / sizeof((array)[0]))
#define BIT(n)			(UINT64_C(1) << (n))
#define COLD			__attribute__((cold, noinline))
#define FLAT			__attribute__((flatten)) /* inlines all that is not COLD, across files */
#define PRINTF_LIKE(text, args) __attribute__((format(printf, text, args)))

#define KiB	  UINT64_C(1024)
#define MiB	  (1024 * KiB)
#define GiB	  (1024 * MiB)
#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S  UINT64_C(1000000000)

#define CACHE_LINE RTE_CACHE_LINE_SIZE
#define PAGE_BYTES 4096 /* the unit of NVMe's and vhost's formats, so not rte_mem_page_size() */

/*
 * Not rte_prefetch0(), whose volatile operand costs an instruction to compute an indexed address.
 * Without the empty statement, GCC drops calls to a function that only prefetches.
 * That statement stops loops from being unrolled, so use rte_prefetch0() over a range.
 */
static inline void prefetch_to_read(const volatile void *address)
{
	__builtin_prefetch((const void *)address);
	__asm__ volatile("");
}

/* For what is read once, and should not push other lines out of the caches. */
static inline void prefetch_to_read_once(const void *address)
{
	rte_prefetch_non_temporal(address);
}

/* This is `prefetchw` only with -mprfchw. Older x86-64 CPUs ignore that instruction. */
static inline void prefetch_to_write(const void *address)
{
	rte_prefetch0_write(address);
	__asm__ volatile("");
}

uint64_t monotonic_ns(void);
bool is_zero(const void *memory, size_t bytes);
void raise_limit(int resource); /* an RLIMIT_*, as far as this process may */

/* For small control-plane objects: zeroed, aligned to a cache line, never NULL. Use free(). */
void *xalloc(size_t bytes) __attribute__((malloc, returns_nonnull));
char *xstrdup(const char *text) __attribute__((malloc, returns_nonnull));
char *xasprintf(const char *format, ...) PRINTF_LIKE(1, 2) __attribute__((returns_nonnull));

/* A statistic that one thread writes and any may read. */
typedef _Atomic uint64_t counter_t;

static inline uint64_t counter_read(const counter_t *counter)
{
	return atomic_load_explicit(counter, memory_order_relaxed);
}

static inline void counter_set(counter_t *counter, uint64_t value)
{
	atomic_store_explicit(counter, value, memory_order_relaxed);
}

static inline void counter_add(counter_t *counter, uint64_t amount)
{
	counter_set(counter, counter_read(counter) + amount);
}

/*
 * Errors. A control call returns 0 or -errno (or a pointer or NULL), and on failure leaves in
 * `struct error` a sentence for the user that names the cause and, where there is one, the cure.
 */
struct error {
	char text[512];
	int errnum; /* from fail(), for a caller that gets only NULL; 0 after error_set() */
};

void error_set(struct error *error, const char *format, ...) PRINTF_LIKE(2, 3);

static inline int error_set_errnum(struct error *error, int errnum)
{
	if (error)
		error->errnum = errnum;
	return -errnum;
}

#define fail(error, errnum, ...) (error_set(error, __VA_ARGS__), error_set_errnum(error, errnum))

/* Names become paths, log text and keys: 1 to 127 printable bytes, no '/', not "." or "..". */
#define NAME_BYTES 128
int name_check(const char *kind, const char *name, struct error *error);

/*
 * The log: one line an event, with control characters escaped. It never blocks once started, and
 * each call site is rate-limited, so any thread may log what a guest can provoke. Start a line with
 * "%s" and the name of the VM or disk that it is about: each name has its own limit.
 */
enum log_level {
	LOG_LEVEL_ERROR,
	LOG_LEVEL_WARNING,
	LOG_LEVEL_NOTICE,
	LOG_LEVEL_INFO,
	LOG_LEVEL_DEBUG,
};

struct log_site {
	_Atomic uint64_t window_end_ns;
	_Atomic unsigned lines;	  /* in that window */
	_Atomic unsigned dropped; /* since the last that was not */
};

void log_start(void);
void log_stop(void); /* returns when all lines are out */
void log_set_level(enum log_level level);
enum log_level log_get_level(void);

/* A flag turns on one component's debug lines, whatever the level. "all" names them all. */
enum log_flag {
	LOG_BDEV,
	LOG_NVME,
	LOG_REACTOR,
	LOG_RPC,
	LOG_SCSI,
	LOG_VHOST,
	LOG_FLAG_COUNT,
};

int log_set_flag(const char *name, bool on, struct error *error);
const char *log_flag_name(enum log_flag flag);
bool log_flag_is_set(enum log_flag flag);

void log_line(struct log_site *site, enum log_level level, const char *format, ...)
	PRINTF_LIKE(3, 4) __attribute__((cold));

#define LOG_IF(wanted, level, ...)                                                                 \
	do {                                                                                       \
		static struct log_site site_;                                                      \
		if ((wanted) || log_get_level() >= (level))                                        \
			log_line(&site_, level, __VA_ARGS__);                                      \
	} while (0)
#define log_error(...)	     LOG_IF(false, LOG_LEVEL_ERROR, __VA_ARGS__)
#define log_warning(...)     LOG_IF(false, LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_notice(...)	     LOG_IF(false, LOG_LEVEL_NOTICE, __VA_ARGS__)
#define log_info(...)	     LOG_IF(false, LOG_LEVEL_INFO, __VA_ARGS__)
#define log_debug(flag, ...) LOG_IF(log_flag_is_set(flag), LOG_LEVEL_DEBUG, __VA_ARGS__)

/*
 * Takes the right to listen on a UNIX socket path, and removes a dead process's socket from it.
 * Fails if a live process has it, or it is something else. Returns a claim for
 * socket_path_release(), or -errno.
 */
int socket_path_claim(const char *path, struct error *error);
void socket_path_release(const char *path, int claim); /* also removes the socket */

/* On a claimed path, with mode 0600. Returns a non-blocking socket, or -errno. */
int socket_listen_privately(const char *path, struct error *error);

/* After each accept(), with 0 or its errno. Logs one error for each run of failures. */
void socket_note_accept(const char *path, int cause, bool *failing);

void close_if_open(int fd); /* does nothing if `fd` is negative */

/* The first line of a small file, without its newline. False if it is missing or empty. */
bool file_read_line(const char *path, char *text, size_t size);

/* Makes the file's name durable. Blocks. */
bool sync_parent_folder(const char *path);

/* Replaces a file whole, and durably: a crash leaves the old content or the new. Blocks. */
int file_replace(const char *path, const void *content, size_t bytes, struct error *error);

/* Makes a folder and its missing parents, mode 0700. */
int make_folders(const char *path, struct error *error);

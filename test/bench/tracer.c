/*
 * Linked into the daemon in place of ThreadSanitizer's library, so that the compiler's hooks note
 * each cache line that a reactor reads or writes. sharing.py maps the same file, which TRACE names.
 */
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "vscsi/reactor.h"

#define TRACED_REACTORS 2
#define MOST_LINES	BIT(16)

struct line {
	uint64_t number;
	uint32_t reader, writer; /* where in the program; 0 if there was none */
};

static struct trace {
	volatile uint64_t on;
	volatile uint64_t stores[TRACED_REACTORS];
	struct line lines[TRACED_REACTORS][MOST_LINES];
} * trace;

extern const char program_start[] __asm__("__executable_start");

static struct line *find_line(uint64_t number)
{
	for (uint64_t probe = 0; probe < MOST_LINES; probe++) {
		uint64_t hash = number * 0x9e3779b97f4a7c15 >> 32;
		struct line *line = &trace->lines[reactor_self()][(hash + probe) % MOST_LINES];

		if (!line->number || line->number == number) {
			line->number = number;
			return line;
		}
	}
	abort();
}

static void note(const volatile void *address, size_t bytes, bool writes, const char *caller)
{
	uintptr_t first = (uintptr_t)address, last = first + bytes - 1;
	bool on_reactor = reactor_now_ns();

	if (!on_reactor || !trace->on || !bytes)
		return;
	trace->stores[reactor_self()] += writes;
	for (uint64_t number = first / CACHE_LINE; number <= last / CACHE_LINE; number++) {
		struct line *line = find_line(number);

		*(writes ? &line->writer : &line->reader) = caller - 1 - program_start;
	}
}

#define READ(address, bytes)  note(address, bytes, false, __builtin_return_address(0))
#define WRITE(address, bytes) note(address, bytes, true, __builtin_return_address(0))

#define DEFINE(prefix, type, name, ...)                                                            \
	type hook_##name(__VA_ARGS__) __asm__(#prefix #name);                                      \
	type hook_##name(__VA_ARGS__)
#define HOOK(type, name, ...) DEFINE(__tsan_, type, name, __VA_ARGS__)

/* clang-format off */
HOOK(void, init, void)
{
	if (trace)
		return;
	trace = mmap(NULL, sizeof(*trace), PROT_READ | PROT_WRITE, MAP_SHARED,
		     open(getenv("TRACE") ?: "", O_RDWR | O_CLOEXEC), 0);
	if (trace == MAP_FAILED)
		abort();
}

HOOK(void, func_entry, void *caller) {}
HOOK(void, func_exit, void) {}
DEFINE(Annotate, void, BenignRaceSized, void) {}

/* ---- Plain accesses ---- */

#define ACCESS_HOOKS(bytes) \
	HOOK(void, read##bytes, void *at) { READ(at, bytes); } \
	HOOK(void, write##bytes, void *at) { WRITE(at, bytes); }

ACCESS_HOOKS(1) ACCESS_HOOKS(2) ACCESS_HOOKS(4) ACCESS_HOOKS(8) ACCESS_HOOKS(16)

HOOK(void, read_range, void *at, size_t bytes) { READ(at, bytes); }
HOOK(void, write_range, void *at, size_t bytes) { WRITE(at, bytes); }

/* ---- The C library's, by the linker's --wrap ---- */

void *real_memmove(void *to, const void *from, size_t bytes) __asm__("__real_memmove");
void *real_memset(void *to, int value, size_t bytes) __asm__("__real_memset");

#define COPY_HOOK(name) \
	DEFINE(__wrap_, void *, name, void *to, const void *from, size_t bytes) \
	{ READ(from, bytes); WRITE(to, bytes); return real_memmove(to, from, bytes); }

COPY_HOOK(memcpy) COPY_HOOK(memmove)

DEFINE(__wrap_, void *, memset, void *to, int value, size_t bytes)
{ WRITE(to, bytes); return real_memset(to, value, bytes); }

/* ---- Atomics, which the hooks must also carry out ---- */

#define STRONGEST __ATOMIC_SEQ_CST

#define CHANGE_HOOK(bits, name, builtin) \
	HOOK(uint##bits##_t, atomic##bits##_##name, uint##bits##_t *at, uint##bits##_t value) \
	{ WRITE(at, sizeof(*at)); return builtin(at, value, STRONGEST); }

#define COMPARE_HOOK(bits, strength) \
	HOOK(int, atomic##bits##_compare_exchange_##strength, uint##bits##_t *at, \
	     uint##bits##_t *expected, uint##bits##_t value) \
	{ \
		WRITE(at, sizeof(*at)); \
		return __atomic_compare_exchange_n(at, expected, value, false, STRONGEST, STRONGEST); \
	}

#define ATOMIC_HOOKS(bits) \
	HOOK(uint##bits##_t, atomic##bits##_load, uint##bits##_t *at) \
	{ READ(at, sizeof(*at)); return __atomic_load_n(at, STRONGEST); } \
	CHANGE_HOOK(bits, store, __atomic_exchange_n) \
	CHANGE_HOOK(bits, exchange, __atomic_exchange_n) \
	CHANGE_HOOK(bits, fetch_add, __atomic_fetch_add) \
	CHANGE_HOOK(bits, fetch_sub, __atomic_fetch_sub) \
	CHANGE_HOOK(bits, fetch_and, __atomic_fetch_and) \
	CHANGE_HOOK(bits, fetch_or, __atomic_fetch_or) \
	CHANGE_HOOK(bits, fetch_xor, __atomic_fetch_xor) \
	COMPARE_HOOK(bits, strong) COMPARE_HOOK(bits, weak)

ATOMIC_HOOKS(8) ATOMIC_HOOKS(16) ATOMIC_HOOKS(32) ATOMIC_HOOKS(64)

HOOK(void, atomic_thread_fence, void) { __atomic_thread_fence(STRONGEST); }
HOOK(void, atomic_signal_fence, void) {}
/* clang-format on */

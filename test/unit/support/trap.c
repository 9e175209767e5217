#include "trap.h"

#include <signal.h>
#include <stddef.h>

#define TRAP_FLAG 0x100 /* the processor stops after one instruction */

static void (*before_access)(void *address);
static void (*after_access)(void);

static void on_fault(int signal_number, siginfo_t *info, void *context)
{
	before_access(info->si_addr);
	((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] |= TRAP_FLAG;
}

static void on_step(int signal_number, siginfo_t *info, void *context)
{
	((ucontext_t *)context)->uc_mcontext.gregs[REG_EFL] &= ~TRAP_FLAG;
	after_access();
}

void trap_accesses(void (*before)(void *address), void (*after)(void))
{
	before_access = before;
	after_access = after;
	sigaction(SIGSEGV, &(struct sigaction){ .sa_sigaction = on_fault, .sa_flags = SA_SIGINFO },
		  NULL);
	sigaction(SIGTRAP, &(struct sigaction){ .sa_sigaction = on_step, .sa_flags = SA_SIGINFO },
		  NULL);
}

#include "unit.h"

#include <stdio.h>
#include <stdlib.h>

static unsigned short random_state[3] = { 0x330e, 1, 0 };

uint64_t unit_random(uint64_t bound)
{
	uint64_t high = nrand48(random_state);

	return (high << 31 | nrand48(random_state)) % bound;
}

void unit_random_fill(void *buffer, size_t bytes)
{
	for (size_t i = 0; i < bytes; i++)
		((uint8_t *)buffer)[i] = nrand48(random_state) >> 8;
}

void unit_start_reactors(void)
{
	unsigned cpus[2] = { 0, 0 }, found = 0;
	struct error error;
	cpu_set_t allowed;

	sched_getaffinity(0, sizeof(allowed), &allowed);
	for (unsigned cpu = 0; cpu < CPU_SETSIZE && found < 2; cpu++)
		if (CPU_ISSET(cpu, &allowed))
			cpus[1] = cpus[found++] = cpu;
	if (reactors_start(&(struct reactor_options){ .count = 2, .cpus = cpus }, &error)) {
		fprintf(stderr, "%s\n", error.text);
		exit(1);
	}
}

int unit_main(const char *suite, CU_TestInfo *tests)
{
	CU_SuiteInfo suites[] = { { .pName = suite, .pTests = tests }, CU_SUITE_INFO_NULL };
	const char *seed = getenv("VSCSI_SEED");
	bool passed;

	if (seed)
		random_state[1] = strtoul(seed, NULL, 0);
	unit_start_reactors();
	if (CU_initialize_registry() || CU_register_suites(suites))
		return 1;

	control_lock();
	CU_basic_run_tests();
	control_unlock();

	passed = CU_get_number_of_tests_run() > 0 && CU_get_number_of_failures() == 0;
	CU_cleanup_registry();
	reactors_stop();
	return passed ? 0 : 1;
}

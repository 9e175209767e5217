/* What every unit-test program shares. */
#pragma once

#include <CUnit/Basic.h>

#include "vscsi/reactor.h"

#define TEST(function)                                                                             \
	{                                                                                          \
#function, function                                                                \
	}

/*
 * Runs the tests, which end with CU_TEST_INFO_NULL, with two reactors started and the control lock
 * held. Returns the program's exit status.
 */
int unit_main(const char *suite, CU_TestInfo *tests);

/* For a program with a main() of another kind. On two cores if the process has two. */
void unit_start_reactors(void);

/* Seeded from $VSCSI_SEED or a constant, so that a failure repeats. Uniform below `bound`. */
uint64_t unit_random(uint64_t bound);
void unit_random_fill(void *buffer, size_t bytes);

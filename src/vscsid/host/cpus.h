/* Sets of cores, as users write them. */
#pragma once

#include "vscsi/reactor.h"

/* A hex mask, with or without 0x, or a list such as [0,2-3]. It may not be empty. */
int cpus_parse(const char *text, cpu_set_t *cpus, struct error *error);

struct cpus_text {
	char text[sizeof("0x") + CPU_SETSIZE / 4];
};

struct cpus_text cpus_format(const cpu_set_t *cpus); /* as a hex mask */

/*
 * Checks the reactors' cores, or picks one if the set is empty, and moves this thread and those
 * that it will start to the other cores, if there are any.
 */
int cpus_reserve(cpu_set_t *for_reactors, struct error *error);

/* The flags of SPDK's that vscsid has no use for. */
#pragma once

#include <getopt.h>

#include "vscsi/util.h"

#define SPDK_SHORT_OPTIONS "de:gi:n:p:R"

/* A list for getopt_long(): `own`, and then these. Use free(). */
struct option *options_with_spdks(const struct option *own, size_t count);

/* Passes over one of them, or refuses it by name. Anything else is a mistake that getopt named. */
int options_apply_spdks(int option, struct error *error);

/* One notice, if any was passed over. */
void options_report_spdks(void);

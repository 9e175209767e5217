/* The flags of SPDK's that vscsid has no use for. */
#pragma once

#include <getopt.h>

#include "vscsi/util.h"

#define SPDK_SHORT_OPTIONS "de:gi:n:p:R"

/* A list for getopt_long(): `own`, and then these. Use free(). */
struct option *options_with_spdks(const struct option *own, size_t count);

/* Ignores or refuses one of SPDK's flags. Any other is a mistake that getopt has reported. */
int options_apply_spdks(int option, struct error *error);

/* Logs one notice if any flag was ignored. */
void options_report_spdks(void);

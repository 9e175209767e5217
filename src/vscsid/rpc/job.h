/* For the methods that start a job. */
#pragma once

#include "vscsi/rpc.h"

/* The parameter "mbytes_per_sec", as struct job_spec wants it. */
static inline uint64_t job_rate_of(const struct rpc_call *call)
{
	return rpc_number(call->params, "mbytes_per_sec") * MiB;
}

/* SPDK's client loads a file by making its calls in turn, on one connection. */
#pragma once

#include "vscsi/rpc.h"

/* Control, waits. As config_apply(), but in such a load a device may come before its base. */
int spdk_run_call(struct rpc_call *call);

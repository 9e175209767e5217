/* DPDK's EAL, and the sockets that librte_vhost listens on. */
#pragma once

#include "vscsi/util.h"

/* `on_connection` runs on the library's thread while a connection waits, and has to accept it. */
int dpdk_start(unsigned heap_mib, void (*on_connection)(const char *path, int socket),
	       struct error *error);

/* False, with errno set, on failure. */
bool dpdk_open_socket(const char *path);

/*
 * Also after a failed dpdk_open_socket(). Waits for any `on_connection` that is running for `path`.
 */
void dpdk_close_socket(const char *path);

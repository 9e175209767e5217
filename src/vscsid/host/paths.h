/* Where the daemon's files go. Every path returned is the caller's to free. */
#pragma once

#include "vscsi/util.h"

/* Keeps symbolic links, which may be what makes a name last, as in /dev/disk/by-id. */
char *path_absolute(const char *path);

/* Resolves the folder, so that all spellings of a socket's path agree. NULL on failure. */
char *path_in_real_folder(const char *path, struct error *error);

/* A relative path is in the folder of the controllers' sockets. `folder` must last. */
void path_set_socket_dir(const char *folder);
char *path_in_socket_dir(const char *path);

/* Makes its private folder too. scripts/rpc.py looks in the same places. NULL on failure. */
char *path_default_rpc_socket(struct error *error);

/* `chosen` may be NULL for the default. The answer is not the caller's to free. */
void path_set_state_dir(const char *chosen);
const char *path_state_dir(void);

/* Creates a plain file and locks it against other daemons. Returns its descriptor or -errno. */
int path_lock(const char *path, struct error *error);
void path_unlock(const char *path, int fd); /* and removes it */

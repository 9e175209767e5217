/* --socket-mode and --socket-group: who may connect to the controllers. */
#pragma once

#include "vscsi/vhost.h"

/* Either text may be NULL, for its default. */
int socket_access_parse(const char *mode, const char *group, struct socket_access *access,
			struct error *error);

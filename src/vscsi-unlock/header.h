/* What a LUKS header says about its data. */
#pragma once

#include <libcryptsetup.h>

#include "vscsi/bdev/luks_unlock.h"

/* Fills in all but the key. Refuses, by name, whatever the daemon cannot serve. */
int header_describe(struct crypt_device *device, struct luks_reply *reply);

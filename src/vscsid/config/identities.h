/*
 * A device that has another identity than its own, as after a move, has an entry that says so. That
 * comes before all devices in a file, so the device has it from the start. All Control.
 */
#pragma once

#include "entries.h"
#include "vscsi/bdev/identity.h"

#define IDENTITY_METHOD "bdev_set_identity"

bool identity_parse(json_object *params, struct bdev_identity *identity); /* false if it has none */
void identity_print(const struct bdev_identity *identity, json_object *params);

bool identity_find(const char *name, struct bdev_identity *identity); /* false if there is none */
void identity_declare(const struct bdev *bdev);			      /* if it has been given one */
void identity_forget(const char *name);
void identity_note_change(const struct bdev *bdev); /* in its record, after bdev_set_identity() */

/* What is wrong with a device that exists. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "core.h"
#include "vscsi/bdev/identity.h"

const char *bdev_state_name(enum bdev_state state)
{
	static const char *const names[BDEV_STATE_COUNT] = {
		[BDEV_ONLINE] = "online",     [BDEV_DEGRADED] = "degraded",
		[BDEV_STALLED] = "stalled",   [BDEV_FULL] = "full",
		[BDEV_UNLINKED] = "unlinked", [BDEV_LOST_WRITES] = "lost_writes",
		[BDEV_FAILED] = "failed",
	};

	return names[state];
}

void bdev_enter_state(struct bdev *bdev, enum bdev_state state, const char *format, ...)
{
	char **reason = &bdev->core->reasons[state];
	struct error cause;
	va_list args;

	va_start(args, format);
	vsnprintf(cause.text, sizeof(cause.text), format, args);
	va_end(args);
	if (!*reason)
		log_error("%s: %s: %s", bdev_shown_name(bdev), bdev_state_name(state), cause.text);
	free(*reason);
	*reason = xstrdup(cause.text);
}

void bdev_leave_state(struct bdev *bdev, enum bdev_state state)
{
	char **reason = &bdev->core->reasons[state];

	if (*reason)
		log_notice("%s: no longer in the state %s", bdev_shown_name(bdev),
			   bdev_state_name(state));
	free(*reason);
	*reason = NULL;
}

void bdev_states_free(struct bdev_core *core)
{
	for (unsigned state = 0; state < BDEV_STATE_COUNT; state++)
		free(core->reasons[state]);
}

struct bdev_condition bdev_condition(struct bdev *bdev)
{
	struct bdev_condition worst = { BDEV_ONLINE, bdev, "" };
	struct bdev *base;

	for (unsigned state = 0; state < BDEV_STATE_COUNT; state++)
		if (bdev->core->reasons[state])
			worst = (struct bdev_condition){ state, bdev, bdev->core->reasons[state] };
	for (unsigned i = 0; bdev->driver->base && (base = bdev->driver->base(bdev, i)); i++) {
		struct bdev_condition below = bdev_condition(base);

		if (below.state > worst.state)
			worst = below;
	}
	return worst;
}

#include "service_status.h"

#include <stdlib.h>
#include <string.h>
#include <systemd/sd-daemon.h>

#include "config/config.h"
#include "config/controller_state.h"

#define PERIOD_MS  500
#define MOST_NAMED 3

struct summary {
	unsigned disks, disks_online, controllers, controllers_online, troubles;
	struct printbuf *named;
};

static struct periodic *periodic;
static char *last_sent;

/* Returns whether it is online. Only the first trouble has room for its reason. */
static bool note(struct summary *summary, const char *name, const char *state, const char *reason)
{
	if (!strcmp(state, "online"))
		return true;
	if (summary->troubles++ == 0)
		sprintbuf(summary->named, ". %s: %s (%s)", name, state, reason);
	else if (summary->troubles <= MOST_NAMED)
		sprintbuf(summary->named, "; %s: %s", name, state);
	return false;
}

static void survey(struct summary *summary)
{
	struct error reason;

	for (struct declared_disk *disk = NULL; (disk = disk_next_waiting(disk)); summary->disks++)
		note(summary, disk->name, disk_waiting_state(disk), disk_waiting_reason(disk).text);
	for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev)); summary->disks++) {
		struct bdev_condition condition = bdev_condition(bdev);

		summary->disks_online += note(summary, bdev->name, bdev_state_name(condition.state),
					      condition.reason);
	}
	for (struct config_entry *each = NULL; (each = entry_next(ENTRY_CONTROLLER, each));) {
		if (each->state == ENTRY_NEW)
			continue;
		summary->controllers++;
		summary->controllers_online +=
			note(summary, each->key, controller_state(each->key, &reason), reason.text);
	}
}

static char *describe(void)
{
	struct summary summary = { .named = printbuf_new() };
	char *text;

	survey(&summary);
	if (summary.troubles > MOST_NAMED)
		sprintbuf(summary.named, "; and %u more", summary.troubles - MOST_NAMED);
	text = xasprintf("%u of %u disks and %u of %u controllers online%s", summary.disks_online,
			 summary.disks, summary.controllers_online, summary.controllers,
			 summary.named->buf);
	printbuf_free(summary.named);
	/* A path may have a line break, which would start another of systemd's variables. */
	for (char *c = text; *c; c++)
		if ((unsigned char)*c < ' ')
			*c = ' ';
	return text;
}

static void notify(const char *variable, const char *value)
{
	WITHOUT_CONTROL_LOCK(sd_notifyf(false, "%s%s", variable, value));
}

static void report(void *unused)
{
	static bool ready;
	char *status;

	/* VMs that start at boot wait for this, so slow storage is given time. */
	if (!ready && (ready = config_has_settled()))
		notify("READY=", "1");
	status = describe();
	if (!last_sent || strcmp(status, last_sent) != 0)
		notify("STATUS=", status);
	free(last_sent);
	last_sent = status;
}

void service_status_start(void)
{
	if (!getenv("NOTIFY_SOCKET"))
		return;
	control_lock();
	report(NULL);
	periodic = periodic_start("status", PERIOD_MS, report, NULL);
	control_unlock();
	if (!periodic)
		sd_notify(false, "READY=1");
}

void service_status_stop(void)
{
	control_lock();
	if (periodic)
		periodic_stop(periodic);
	control_unlock();
}

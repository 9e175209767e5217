/*
 * vscsi-perf, with the drive on its thread. A client of ./guests.sock sends the arguments, each
 * ending in a zero byte, and shuts its side down. It gets all that vscsi-perf would print, and then
 * a line with the number of reads and writes that the drive has completed meanwhile.
 */
#include <getopt.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "../../../src/vscsi-perf/run.h"
#include "simulator.h"

#define MOST_ARGUMENTS 4096

static int listener;

static int read_arguments(int fd, char **arguments)
{
	static char text[MiB];
	ssize_t bytes = recv(fd, text, sizeof(text) - 1, MSG_WAITALL);
	int count = 0;

	for (ssize_t start = 0, at = 0; at < bytes && count < MOST_ARGUMENTS; at++) {
		if (!text[at]) {
			arguments[count++] = text + start;
			start = at + 1;
		}
	}
	arguments[count] = NULL;
	return count;
}

static void serve_client(int fd)
{
	static const struct companion drive = { drive_take_over, drive_poll, drive_hand_back };
	static char *arguments[MOST_ARGUMENTS + 1];
	int count = read_arguments(fd, arguments);
	uint64_t completed_before = drive_completed();
	FILE *client = fdopen(fd, "w");
	struct options options;
	struct run run = {
		.options = &options,
		.companion = &drive,
		.report = client,
		.messages = client,
		.leaves_signals = true,
	};

	setlinebuf(client);
	optind = 0;
	options_parse(&options, count, arguments);
	if (run_and_report(&run))
		fprintf(client, "%lu\n", drive_completed() - completed_before);
	options_free(&options);
	fclose(client);
}

static void *serve(void *unused)
{
	int fd;

	while ((fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC)) >= 0)
		serve_client(fd);
	give_up("cannot accept a client");
}

void guests_start(void)
{
	const struct sockaddr_un address = { AF_UNIX, "guests.sock" };

	listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (bind(listener, (const struct sockaddr *)&address, sizeof(address)) ||
	    listen(listener, 1))
		give_up("cannot listen on guests.sock");
	start_thread(serve);
}

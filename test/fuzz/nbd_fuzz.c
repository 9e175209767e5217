/*
 * Sends an NBD export whatever a client might. An input is a struct fuzz_header, and then the bytes
 * to send. So that commands are reached often, it can ask for a valid handshake to go first.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "nbd/export.h"
#include "support/initiator.h"
#include "support/unit.h"

#define DISK_BLOCKS	 256
#define MOST_INPUT_BYTES (16 * KiB) /* so that it fits in the socket before anything reads it */

struct fuzz_header {
	uint8_t writable : 1;
	uint8_t skips_to_options : 1;
	uint8_t skips_to_commands : 1;
	uint8_t structured : 1;
	uint8_t tidy_commands : 1;
	uint8_t hangs_up : 1; /* without reading the replies */
};

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes);

static struct nbd_export *exports[2];

static void require(bool promise, const char *what)
{
	if (!promise) {
		fprintf(stderr, "broken promise: %s\n", what);
		abort();
	}
}

static int open_nothing(struct nbd_export *export, struct error *error)
{
	return 0;
}

static void start(void)
{
	static const struct nbd_transport transport = { "the export", .open = open_nothing };

	unit_start_reactors();
	log_set_level(LOG_LEVEL_ERROR);
	control_lock();
	for (unsigned writable = 0; writable < 2; writable++) {
		const char *name = writable ? "writable" : "read-only";
		struct nbd_config config = { name, make_ram_disk(name, DISK_BLOCKS, 4096, 0),
					     .writable = writable };

		require(nbd_export_create(&config, &transport, NULL) == 0, "it is exported");
		exports[writable] = nbd_find(name);
	}
	control_unlock();
}

static void put_option(FILE *stream, uint32_t option, const char *data, uint32_t bytes)
{
	struct nbd_option_header header = { htobe64(NBD_OPTION_MAGIC), htobe32(option),
					    htobe32(bytes) };

	fwrite(&header, sizeof(header), 1, stream);
	fwrite(data, 1, bytes, stream);
}

static void put_handshake(FILE *stream, struct fuzz_header header)
{
	static const char query[] = "\0\0\0\0\0\0\0\1\0\0\0\017base:allocation";

	if (header.skips_to_options || header.skips_to_commands)
		fwrite(&(uint32_t){ htobe32(NBD_FIXED_NEWSTYLE) }, sizeof(uint32_t), 1, stream);
	if (header.structured) {
		put_option(stream, NBD_OPT_STRUCTURED_REPLY, "", 0);
		put_option(stream, NBD_OPT_SET_META_CONTEXT, query, sizeof(query) - 1);
	}
	if (header.skips_to_commands)
		put_option(stream, NBD_OPT_GO, "\0\0\0\0\0\0", 6);
}

/* Gives each command its magic number, and a type and a range that are nearly valid. */
static size_t put_tidy_commands(FILE *stream, const uint8_t *input, size_t bytes)
{
	struct nbd_command command;
	size_t used = 0;

	while (bytes - used >= sizeof(command)) {
		uint32_t payload_bytes;

		memcpy(&command, input + used, sizeof(command));
		used += sizeof(command);
		command.magic = htobe32(NBD_COMMAND_MAGIC);
		command.flags &= htobe16(0x1f);
		command.type &= htobe16(0x7);
		command.offset &= htobe64(0xfffff);
		command.bytes &= htobe32(0xfffff);
		fwrite(&command, sizeof(command), 1, stream);
		payload_bytes =
			be16toh(command.type) == NBD_COMMAND_WRITE ? be32toh(command.bytes) : 0;
		used += fwrite(input + used, 1, MIN(payload_bytes, bytes - used), stream);
	}
	return used;
}

static void send_input(int fd, struct fuzz_header header, const uint8_t *input, size_t bytes)
{
	FILE *stream = fdopen(dup(fd), "w");
	size_t used = 0;

	put_handshake(stream, header);
	if (header.tidy_commands)
		used = put_tidy_commands(stream, input, bytes);
	fwrite(input + used, 1, bytes - used, stream);
	fclose(stream);
	shutdown(fd, SHUT_WR);
}

static void check_unchanged(struct bdev *disk)
{
	struct bdev_stats stats;

	bdev_get_stats(disk, -1, &stats);
	require(!stats.op[BDEV_WRITE].requests && !stats.op[BDEV_UNMAP].requests &&
			!stats.op[BDEV_WRITE_ZEROES].requests,
		"a read-only export changes nothing");
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes)
{
	static uint8_t replies[64 * KiB];
	struct fuzz_header header;
	struct nbd_export *export;
	struct bdev_stats stats;
	int pair[2];

	if (!exports[0])
		start();
	if (bytes < sizeof(header) || bytes > MOST_INPUT_BYTES)
		return 0;
	memcpy(&header, input, sizeof(header));
	export = exports[header.writable];
	require(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0, "there is a socket pair");
	send_input(pair[0], header, input + sizeof(header), bytes - sizeof(header));

	control_lock();
	nbd_connection_start(nbd_free_connection(export), pair[1], false);
	WITHOUT_CONTROL_LOCK(
		while (read(pair[0], replies, sizeof(replies)) > 0 && !header.hangs_up));
	close(pair[0]);
	control_wait(export->connections, nbd_connection_count(export) == 0);
	check_unchanged(exports[false]->bdev);
	bdev_get_stats(export->bdev, -1, &stats);
	require(!stats.errors, "no bad request reaches the device");
	control_unlock();
	return 0;
}

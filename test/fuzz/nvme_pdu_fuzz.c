/*
 * What an NVMe/TCP target sends, as input. The first byte chooses the digests and how the stream is
 * cut. The rest are steps: raw bytes, or a header whose framing and digest are made right.
 */
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "nvme/tcp/connection.h"

#define FILLER 0xdd /* all data that a step makes up */

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes);

static const struct {
	uint8_t opcode;
	uint32_t bytes;
} plan[] = {
	{ nvme_cmd_read, 64 },	{ nvme_cmd_read, TCP_DIRECT_READ_BYTES },
	{ nvme_cmd_write, 64 }, { nvme_cmd_write, 16 * KiB },
	{ nvme_cmd_flush, 0 },
};

static struct tcp_connection connection;
static struct iovec segments[ARRAY_SIZE(plan)][2];
static int target;
static size_t piece_bytes;
static bool only_filler; /* so far */

static void require(bool condition)
{
	if (!condition)
		abort();
}

static void free_segments(unsigned id)
{
	for (unsigned i = 0; i < 2; i++) {
		free(segments[id][i].iov_base);
		segments[id][i].iov_base = NULL;
	}
}

/* Frees the buffer, so that ASan sees any later use. */
static void done(struct tcp_connection *unused, const struct nvme_completion *completion)
{
	unsigned id = completion->id;

	require(id < ARRAY_SIZE(plan) && segments[id][0].iov_base);
	if (plan[id].opcode == nvme_cmd_read && !nvme_status_of(completion) && only_filler)
		for (unsigned i = 0; i < 2; i++)
			require(!memchr(segments[id][i].iov_base, 0, segments[id][i].iov_len));
	free_segments(id);
}

static void submit(unsigned id)
{
	for (unsigned i = 0; i < 2; i++)
		segments[id][i] =
			(struct iovec){ calloc(1, plan[id].bytes / 2 ?: 1), plan[id].bytes / 2 };
	connection.commands[id].entry =
		(struct nvme_command){ .opcode = plan[id].opcode, .id = id };
	tcp_enqueue(&connection, &connection.commands[id],
		    &(struct io_vec){ segments[id], 2, plan[id].bytes, NULL }, done);
}

static void run_host(void)
{
	static uint8_t sink[64 * KiB];

	tcp_receive(&connection);
	while (tcp_has_unsent(&connection) && tcp_send(&connection))
		recv(target, sink, sizeof(sink), 0);
}

static void give(const void *data, size_t bytes)
{
	size_t most = bytes > 256 ? 64 * piece_bytes : piece_bytes;

	for (size_t at = 0; at < bytes && !connection.failed; at += most) {
		send(target, (const uint8_t *)data + at, MIN(most, bytes - at), 0);
		run_host();
	}
}

static void give_with_digest(const void *data, size_t bytes, enum pdu_flag which)
{
	give(data, bytes);
	give(&(uint32_t){ pdu_digest(0, data, bytes) }, tcp_digest_bytes(&connection, which));
}

/* A type, flags, a command, and an offset and a length in units that suit that command. */
static void give_pdu(const uint8_t step[5])
{
	static uint8_t data[UINT8_MAX * KiB];
	uint8_t header_bytes = 24 + tcp_digest_bytes(&connection, PDU_HEADER_DIGEST);
	uint32_t unit = step[2] % 2 ? KiB : 4;
	struct pdu_transfer pdu = {
		{ step[0], step[1] ^ connection.digests, 24, header_bytes, header_bytes },
		.command_id = step[2],
		.offset = step[3] * unit,
		.bytes = step[4] * unit,
	};

	if (step[0] == PDU_C2H_DATA)
		pdu.header.total_bytes +=
			pdu.bytes + tcp_digest_bytes(&connection, PDU_DATA_DIGEST);
	if (step[0] == PDU_CAPSULE_RESP)
		pdu.reserved = step[2] | (uint32_t)step[3] << 17; /* the ID and the status */
	give_with_digest(&pdu, sizeof(pdu), PDU_HEADER_DIGEST);
	if (step[0] == PDU_C2H_DATA && !connection.failed)
		give_with_digest(memset(data, FILLER, pdu.bytes), pdu.bytes, PDU_DATA_DIGEST);
}

static void begin(uint8_t choices)
{
	struct pdu_initialize answer = { { PDU_IC_RESP, 0, sizeof(answer), 0, sizeof(answer) },
					 .digests = choices & 3,
					 .limit = PDU_MIN_H2C_DATA };
	int fds[2];

	require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, fds) == 0);
	target = fds[1];
	piece_bytes = 3 + (choices >> 3) * 8;
	only_filler = true;
	memset(&connection, 0, sizeof(connection));
	tcp_connection_init(&connection, ARRAY_SIZE(plan), answer.digests);
	require(tcp_connection_start(&connection, fds[0], NULL) == 0);
	run_host();
	if (choices & 4)
		return;
	send(target, &answer, sizeof(answer), 0);
	run_host();
	for (unsigned id = 0; id < ARRAY_SIZE(plan); id++)
		submit(id);
	run_host();
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t bytes)
{
	if (!bytes)
		return 0;
	begin(input[0]);
	for (size_t at = 1; at + 5 <= bytes && !connection.failed;) {
		if (input[at] <= PDU_R2T) {
			give_pdu(input + at);
			at += 5;
		} else {
			size_t raw = MIN(input[at], bytes - at - 1);

			only_filler = false;
			give(input + at + 1, raw);
			at += 1 + raw;
		}
	}
	for (unsigned id = 0; id < ARRAY_SIZE(plan); id++)
		free_segments(id);
	tcp_connection_destroy(&connection);
	close(target);
	return 0;
}

/* One NVMe/TCP connection, with the test as its target. */
#include <poll.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "nvme/tcp/connection.h"
#include "support/tcp_peer.h"
#include "support/unit.h"

#define DEPTH	     8
#define MAX_BYTES    (600 * KiB)
#define MAX_SEGMENTS 3000
#define BOTH_DIGESTS (PDU_HEADER_DIGEST | PDU_DATA_DIGEST)
#define PENDING	     0xffff
#define UNTOUCHED    0xa5

static struct tcp_connection connection;
static int target;
static uint8_t digests;
static uint16_t statuses[DEPTH];
static uint8_t buffers[DEPTH][MAX_BYTES], content[MAX_BYTES];
static struct iovec segments[DEPTH][MAX_SEGMENTS];

/* ---- The target's side. Each step lets the host run, so no socket's buffer is too small. ---- */

static void run_host(void)
{
	if (tcp_has_unsent(&connection))
		tcp_send(&connection);
	tcp_receive(&connection);
}

#define RUN_HOST_UNTIL(condition)                                                                  \
	for (uint64_t end_ns = monotonic_ns() + 60 * NS_PER_S; !(condition); run_host())           \
	assert(monotonic_ns() < end_ns)

static void take(void *buffer, size_t bytes)
{
	for (size_t at = 0; at < bytes; run_host()) {
		ssize_t got = recv(target, (uint8_t *)buffer + at, bytes - at, MSG_DONTWAIT);

		assert(got > 0 || !connection.failed);
		at += MAX(got, 0);
	}
}

/* In pieces of any size, so that a PDU is cut at every kind of place. */
static void give(const void *buffer, size_t bytes)
{
	for (size_t at = 0; at < bytes && !connection.failed; run_host()) {
		size_t most = 1 + unit_random(unit_random(2) ? 20 : 100000);
		ssize_t sent = send(target, (const uint8_t *)buffer + at, MIN(most, bytes - at),
				    MSG_DONTWAIT);

		at += MAX(sent, 0);
	}
}

static void give_digest(enum pdu_flag which, const void *data, size_t bytes)
{
	if (digests & which)
		give(&(uint32_t){ pdu_digest(0, data, bytes) }, PDU_DIGEST_BYTES);
}

static void take_digest(enum pdu_flag which, const void *data, size_t bytes)
{
	uint32_t digest;

	if (digests & which) {
		take(&digest, sizeof(digest));
		CU_ASSERT_EQUAL(digest, pdu_digest(0, data, bytes));
	}
}

static void give_header(const void *pdu)
{
	give(pdu, sizeof(struct pdu_transfer));
	give_digest(PDU_HEADER_DIGEST, pdu, sizeof(struct pdu_transfer));
}

static struct pdu_header header_of(enum pdu_type type, uint32_t data_bytes)
{
	uint8_t bytes = 24 + (digests & PDU_HEADER_DIGEST ? 4 : 0);

	if (!data_bytes)
		return (struct pdu_header){ type, digests & PDU_HEADER_DIGEST, 24, 0, bytes };
	return (struct pdu_header){ type, digests, 24, bytes,
				    bytes + data_bytes + (digests & PDU_DATA_DIGEST ? 4 : 0) };
}

static struct pdu_transfer data_header(uint16_t id, uint32_t offset, uint32_t bytes)
{
	return (struct pdu_transfer){ header_of(PDU_C2H_DATA, bytes), id, 0, offset, bytes, 0 };
}

static void give_data(uint16_t id, uint32_t offset, uint32_t bytes, uint8_t flags)
{
	struct pdu_transfer pdu = data_header(id, offset, bytes);

	pdu.header.flags |= flags;
	give_header(&pdu);
	give(content + offset, bytes);
	give_digest(PDU_DATA_DIGEST, content + offset, bytes);
}

static void give_r2t(uint16_t id, uint32_t offset, uint32_t bytes)
{
	give_header(&(struct pdu_transfer){ header_of(PDU_R2T, 0), id, 0x1234, offset, bytes, 0 });
}

static void give_response(uint16_t id, uint16_t status)
{
	give_header(&(struct pdu_response){ header_of(PDU_CAPSULE_RESP, 0),
					    { .id = id, .status_and_phase = status << 1 } });
}

/* Checks its framing, and returns how much data it had. */
static uint32_t take_pdu(void *pdu, size_t header_bytes, uint8_t *data)
{
	const struct pdu_header *header = pdu;
	size_t taken = header_bytes + (digests & PDU_HEADER_DIGEST ? 4 : 0);
	uint8_t padding[PDU_MAX_HEADER_BYTES];
	uint32_t bytes;

	take(pdu, header_bytes);
	take_digest(PDU_HEADER_DIGEST, pdu, header_bytes);
	CU_ASSERT_EQUAL(header->header_bytes, header_bytes);
	CU_ASSERT_EQUAL(header->flags & BOTH_DIGESTS,
			header->data_offset ? digests : digests & PDU_HEADER_DIGEST);
	if (!header->data_offset) {
		CU_ASSERT_EQUAL(header->total_bytes, taken);
		return 0;
	}
	CU_ASSERT_EQUAL(header->data_offset % connection.data_alignment, 0);
	take(padding, header->data_offset - taken);
	CU_ASSERT(is_zero(padding, header->data_offset - taken));
	bytes = header->total_bytes - header->data_offset - (digests & PDU_DATA_DIGEST ? 4 : 0);
	take(data, bytes);
	take_digest(PDU_DATA_DIGEST, data, bytes);
	return bytes;
}

static uint32_t take_capsule(void)
{
	struct pdu_command pdu;
	uint32_t bytes = take_pdu(&pdu, sizeof(pdu), content);

	CU_ASSERT_EQUAL(pdu.header.type, PDU_CAPSULE_CMD);
	CU_ASSERT_EQUAL(pdu.command.sgl.type, bytes ? PDU_SGL_IN_CAPSULE : PDU_SGL_TRANSPORT);
	return bytes;
}

static void solicit(uint16_t id, uint32_t offset, uint32_t bytes)
{
	give_r2t(id, offset, bytes);
	for (uint32_t end = offset + bytes; offset < end; offset += bytes) {
		struct pdu_transfer pdu;

		bytes = take_pdu(&pdu, sizeof(pdu), content + offset);
		CU_ASSERT(pdu.header.type == PDU_H2C_DATA && pdu.command_id == id &&
			  pdu.tag == 0x1234 && pdu.offset == offset && pdu.bytes == bytes);
		CU_ASSERT_EQUAL_FATAL(bytes, MIN(end - offset, connection.max_h2c_bytes));
		CU_ASSERT_EQUAL(!!(pdu.header.flags & PDU_LAST), offset + bytes == end);
	}
}

/* ---- The host's side ---- */

static void greet(uint8_t wanted, struct pdu_initialize answer)
{
	struct pdu_initialize request;
	int fds[2];

	peer_make_pair(fds);
	target = fds[1];
	digests = wanted;
	memset(&connection, 0, sizeof(connection));
	tcp_connection_init(&connection, DEPTH, wanted);
	CU_ASSERT_EQUAL_FATAL(tcp_connection_start(&connection, fds[0], NULL), 0);
	take(&request, sizeof(request));
	CU_ASSERT(!memcmp(&request, (uint8_t[128]){ 0, 0, 128, 0, 128, [11] = wanted }, 128));
	answer.header = (struct pdu_header){ PDU_IC_RESP, 0, 128, 0, 128 };
	give(&answer, sizeof(answer));
	RUN_HOST_UNTIL(connection.established || connection.failed);
}

static void begin(uint8_t wanted)
{
	greet(wanted, (struct pdu_initialize){ .digests = wanted, .limit = MiB });
}

static void end(void)
{
	tcp_connection_destroy(&connection);
	close(target);
}

static void note_status(struct tcp_connection *unused, const struct nvme_completion *completion)
{
	statuses[completion->id] = nvme_status_of(completion);
}

static void submit_vector(uint16_t id, uint8_t opcode, const struct io_vec *data)
{
	statuses[id] = PENDING;
	connection.commands[id].entry = (struct nvme_command){ .opcode = opcode, .id = id };
	tcp_enqueue(&connection, &connection.commands[id], data, note_status);
}

/* Its segments run backwards through its buffer, so that no two can be joined. */
static struct io_vec submit(uint16_t id, uint8_t opcode, uint32_t bytes)
{
	struct io_vec data = { .iov = segments[id], .bytes = bytes };
	size_t longest = unit_random(2) ? 2 * PAGE_BYTES : 4 * bytes / MAX_SEGMENTS + 1;

	for (uint32_t left = bytes; left; data.count++) {
		size_t length = 1 + unit_random(longest);

		length = data.count == MAX_SEGMENTS - 1 ? left : MIN(length, left);
		left -= length;
		data.iov[data.count] = (struct iovec){ buffers[id] + left, length };
	}
	memset(buffers[id], UNTOUCHED, MIN(bytes + PAGE_BYTES, MAX_BYTES));
	if (opcode == nvme_cmd_write)
		unit_random_fill(buffers[id], bytes);
	submit_vector(id, opcode, &data);
	return data;
}

static uint16_t status_of(uint16_t id)
{
	RUN_HOST_UNTIL(statuses[id] != PENDING || connection.failed);
	return statuses[id];
}

static bool has_content(const struct io_vec *data)
{
	static uint8_t flat[MAX_BYTES];

	io_vec_read(data, 0, flat, data->bytes);
	return !memcmp(flat, content, data->bytes);
}

static uint32_t random_bytes(void)
{
	return 512 * (1 + unit_random(unit_random(3) ? 16 : MAX_BYTES / 512));
}

/* ---- An honest target ---- */

/* The digest of 32 zeroes is in RFC 3720. */
static void a_capsule_has_these_bytes(void)
{
	uint8_t zeroes[32] = { 0 }, wire[72 + 32 + 4];
	struct iovec segment;
	struct io_vec data = io_vec_over(&segment, zeroes, sizeof(zeroes));

	begin(PDU_DATA_DIGEST);
	submit_vector(5, nvme_cmd_write, &data);
	take(wire, sizeof(wire));
	CU_ASSERT(!memcmp(wire,
			  (uint8_t[108]){ 4, 2, 72, 72, 108, [8] = 1, 0x40,
					  5, [40] = 32, [47] = 1, [104] = 0xaa, 0x36, 0x91, 0x8a },
			  sizeof(wire)));
	end();
}

static void write_once(void)
{
	uint32_t bytes = random_bytes();
	struct io_vec data = submit(1, nvme_cmd_write, bytes);
	uint32_t at = take_capsule();

	CU_ASSERT_EQUAL(at, bytes <= connection.in_capsule_bytes ? bytes : 0);
	for (uint32_t some; at < bytes; at += some) {
		some = unit_random(2) ? bytes - at : 4 + unit_random(bytes - at) / 4 * 4;
		solicit(1, at, some);
	}
	give_response(1, 0);
	CU_ASSERT(status_of(1) == 0 && has_content(&data));
}

static void writes_arrive_whole(void)
{
	for (unsigned round = 0; round < 24; round++) {
		greet(round % 4, (struct pdu_initialize){ .digests = round % 4,
							  .alignment = unit_random(32),
							  .limit = 4096 << unit_random(9) });
		connection.in_capsule_bytes = 4096 * unit_random(3);
		for (unsigned i = 0; i < 4; i++)
			write_once();
		end();
	}
}

/* Their PDUs are interleaved. */
static void read_several(void)
{
	struct io_vec data[DEPTH];
	uint32_t given[DEPTH] = { 0 };

	for (uint16_t id = 0; id < DEPTH; id++)
		data[id] = submit(id, nvme_cmd_read, random_bytes());
	for (uint16_t id = 0; id < DEPTH; id++)
		take_capsule();
	for (unsigned left = DEPTH; left;) {
		uint16_t id = unit_random(DEPTH);
		uint32_t rest = data[id].bytes - given[id];
		uint32_t bytes = !rest || unit_random(2) ? rest : 1 + unit_random(rest);
		bool last = bytes == rest, responds = unit_random(2);

		if (!bytes)
			continue;
		CU_ASSERT_EQUAL(statuses[id], PENDING);
		give_data(id, given[id], bytes,
			  !last ? 0 : PDU_LAST | (responds ? 0 : PDU_SUCCESS));
		if (last && responds)
			give_response(id, 0);
		given[id] += bytes;
		left -= last;
	}
	for (uint16_t id = 0; id < DEPTH; id++)
		CU_ASSERT(status_of(id) == 0 && has_content(&data[id]));
}

static void reads_arrive_whole(void)
{
	unit_random_fill(content, sizeof(content));
	for (unsigned round = 0; round < 24; round++) {
		begin(round % 4);
		read_several();
		end();
	}
}

static void a_batch_takes_one_send(void)
{
	struct iovec segment;
	struct io_vec data = io_vec_over(&segment, buffers[0], 512);

	begin(0);
	for (uint16_t id = 0; id < DEPTH; id++)
		submit_vector(id, id % 2 ? nvme_cmd_read : nvme_cmd_write, &data);
	CU_ASSERT(!tcp_may_have_left(&connection, &connection.commands[0]));
	CU_ASSERT(tcp_send(&connection) && !tcp_has_unsent(&connection));
	CU_ASSERT(tcp_may_have_left(&connection, &connection.commands[DEPTH - 1]));
	end();
}

/* All of it is in the socket before the host looks. */
static void a_large_read_bypasses_our_buffer(void)
{
	struct pdu_transfer pdu;
	struct io_vec data;

	begin(0);
	data = submit(0, nvme_cmd_read, TCP_DIRECT_READ_BYTES);
	take_capsule();
	memset(connection.receiver.buffer, 0, TCP_BATCH_BYTES);
	memset(content, 1, data.bytes);
	pdu = data_header(0, 0, data.bytes);
	pdu.header.flags = PDU_LAST | PDU_SUCCESS;
	CU_ASSERT(writev(target, (struct iovec[]){ { &pdu, sizeof(pdu) }, { content, data.bytes } },
			 2) == pdu.header.total_bytes);
	CU_ASSERT(status_of(0) == 0 && has_content(&data));
	CU_ASSERT(is_zero(connection.receiver.buffer + 128, TCP_BATCH_BYTES - 128));
	end();
}

/* ---- Guests ---- */

static void a_buffer_that_changes_in_flight_keeps_its_digest_right(void)
{
	struct iovec twice[] = { { buffers[1], 32 * KiB }, { buffers[1], 32 * KiB } };

	begin(BOTH_DIGESTS);
	setsockopt(connection.fd, SOL_SOCKET, SO_SNDBUF, &(int){ 4096 }, sizeof(int));
	connection.in_capsule_bytes = MAX_BYTES;
	submit(0, nvme_cmd_write, MAX_BYTES);
	while (tcp_send(&connection))
		;
	CU_ASSERT(tcp_has_unsent(&connection));
	memset(buffers[0], 7, MAX_BYTES);
	take_capsule();

	submit_vector(1, nvme_cmd_read, &(struct io_vec){ twice, 2, 64 * KiB, NULL });
	take_capsule();
	give_data(1, 0, 64 * KiB, PDU_LAST | PDU_SUCCESS);
	CU_ASSERT_EQUAL(status_of(1), 0);
	end();
}

static void use_vanished_memory(uint8_t opcode)
{
	int fd = memfd_create("guest", 0);
	struct shared_map *map =
		ftruncate(fd, 64 * KiB) ? NULL : shared_map_open(fd, 0, 64 * KiB, NULL);
	struct iovec segment;
	struct io_vec data, neighbour;

	assert(map);
	CU_ASSERT_EQUAL(ftruncate(fd, 24 * KiB), 0);
	data = io_vec_over(&segment, map->start, map->bytes);
	submit_vector(0, opcode, &data);
	take_capsule();
	if (opcode == nvme_cmd_read)
		give_data(0, 0, data.bytes, PDU_LAST);
	else
		solicit(0, 0, data.bytes);
	give_response(0, 0);
	CU_ASSERT(status_of(0) == 0 && map->lost);

	neighbour = submit(1, nvme_cmd_write, 512);
	take_capsule();
	give_response(1, 0);
	CU_ASSERT(status_of(1) == 0 && has_content(&neighbour));
	shared_map_close(map);
	close(fd);
}

static void memory_that_vanishes_harms_no_other_command(void)
{
	for (uint8_t wanted = 0; wanted < 4; wanted += 3) {
		begin(wanted);
		use_vanished_memory(nvme_cmd_read);
		use_vanished_memory(nvme_cmd_write);
		end();
	}
}

/* ---- A target that lies ---- */

enum {
	A_READ,
	A_WRITE,
	A_FLUSH,
	UNUSED_ID
};

static void begin_three_commands(uint8_t wanted)
{
	begin(wanted);
	connection.in_capsule_bytes = 0;
	submit(A_READ, nvme_cmd_read, 1024);
	submit(A_WRITE, nvme_cmd_write, 1024);
	submit_vector(A_FLUSH, nvme_cmd_flush, NULL);
	for (unsigned i = 0; i < 3; i++)
		take_capsule();
	memset(content, 1, 4096);
}

static void expect_termination(enum pdu_error cause)
{
	struct pdu_terminate pdu;

	RUN_HOST_UNTIL(connection.failed);
	CU_ASSERT_EQUAL(recv(target, &pdu, sizeof(pdu), MSG_WAITALL), sizeof(pdu));
	CU_ASSERT(pdu.header.type == PDU_H2C_TERM_REQ && pdu.error == cause);
	CU_ASSERT(statuses[A_READ] == PENDING && statuses[A_WRITE] == PENDING);
	CU_ASSERT_EQUAL(buffers[A_READ][1024], UNTOUCHED);
	end();
}

#define REFUSES(cause, ...)                                                                        \
	for (uint8_t wanted = 0; wanted < 4; wanted += 3) {                                        \
		begin_three_commands(wanted);                                                      \
		__VA_ARGS__;                                                                       \
		expect_termination(cause);                                                         \
	}

static void data_outside_its_command_is_refused(void)
{
	REFUSES(PDU_OUT_OF_RANGE, give_data(A_READ, 0, 1028, 0));
	REFUSES(PDU_OUT_OF_RANGE, give_data(A_READ, 512, 512, 0));
	REFUSES(PDU_OUT_OF_RANGE, give_data(A_READ, 0, 512, 0), give_data(A_READ, 0, 512, 0));
	REFUSES(PDU_OUT_OF_RANGE, give_data(A_READ, 0, 1024, 0), give_data(A_READ, 1024, 4, 0));
	REFUSES(PDU_OUT_OF_RANGE, give_data(A_WRITE, 0, 512, 0));
	REFUSES(PDU_OUT_OF_RANGE, give_data(A_FLUSH, 0, 4, 0));
	REFUSES(PDU_OUT_OF_RANGE, give_r2t(A_READ, 0, 512));
	REFUSES(PDU_OUT_OF_RANGE, give_r2t(A_WRITE, 0, 1028));
	REFUSES(PDU_OUT_OF_RANGE, give_r2t(A_WRITE, 0, 0));
	REFUSES(PDU_OUT_OF_RANGE, give_r2t(A_WRITE, UINT32_MAX - 3, 8));
	REFUSES(PDU_INVALID_FIELD, give_data(UNUSED_ID, 0, 512, 0));
	REFUSES(PDU_INVALID_FIELD, give_data(A_READ + NVME_MAX_QUEUE_ENTRIES, 0, 512, 0));
	REFUSES(PDU_INVALID_FIELD, give_response(DEPTH, 0));
	REFUSES(PDU_INVALID_FIELD, give_response(A_FLUSH, 0), give_response(A_FLUSH, 0));
}

static void a_short_transfer_never_succeeds(void)
{
	REFUSES(PDU_OUT_OF_SEQUENCE, give_response(A_READ, 0));
	REFUSES(PDU_OUT_OF_SEQUENCE, give_data(A_READ, 0, 1020, PDU_LAST),
		give_response(A_READ, 0));
	REFUSES(PDU_OUT_OF_SEQUENCE, give_data(A_READ, 0, 512, PDU_LAST | PDU_SUCCESS));
	REFUSES(PDU_OUT_OF_SEQUENCE, give_response(A_WRITE, 0));
	REFUSES(PDU_OUT_OF_SEQUENCE, solicit(A_WRITE, 0, 512), give_response(A_WRITE, 0));

	begin_three_commands(0);
	give_data(A_READ, 0, 512, 0);
	give_response(A_READ, NVME_SC_INTERNAL);
	give_response(A_WRITE, NVME_SC_LBA_RANGE);
	CU_ASSERT(status_of(A_READ) == NVME_SC_INTERNAL && status_of(A_WRITE) == NVME_SC_LBA_RANGE);
	end();
}

static void malformed_headers_are_refused(void)
{
	struct pdu_transfer pdu;

#define WITH(change) pdu = data_header(A_READ, 0, 512), (change), give_header(&pdu)
	REFUSES(PDU_INVALID_FIELD, WITH(pdu.header.type = PDU_H2C_DATA));
	REFUSES(PDU_INVALID_FIELD, WITH(pdu.header.type = PDU_IC_RESP));
	REFUSES(PDU_INVALID_FIELD, WITH(pdu.header.type = PDU_CAPSULE_RESP));
	REFUSES(PDU_INVALID_FIELD, WITH(pdu.header.header_bytes = 28));
	REFUSES(PDU_INVALID_FIELD, WITH(pdu.header.data_offset = 20));
	REFUSES(PDU_INVALID_FIELD, WITH(pdu.header.total_bytes += 4));
	REFUSES(PDU_INVALID_FIELD, WITH(pdu.header.flags ^= PDU_HEADER_DIGEST));
	REFUSES(PDU_INVALID_FIELD, WITH(pdu.header.flags ^= PDU_DATA_DIGEST));
	REFUSES(PDU_INVALID_FIELD, WITH(pdu.header.flags |= PDU_SUCCESS));
}

/* Its buffer would be given back while the batch still points to it. */
static void an_answer_to_a_command_that_is_being_sent_is_refused(void)
{
	struct pdu_response early;

	begin(0);
	setsockopt(connection.fd, SOL_SOCKET, SO_SNDBUF, &(int){ 4096 }, sizeof(int));
	connection.in_capsule_bytes = MAX_BYTES;
	submit(0, nvme_cmd_write, MAX_BYTES);
	tcp_send(&connection);
	early = (struct pdu_response){ header_of(PDU_CAPSULE_RESP, 0), { .status_and_phase = 12 } };
	give_header(&early);
	CU_ASSERT(status_of(0) == PENDING && strstr(connection.fault.text, "is being sent"));
	end();
}

static void wrong_digests_are_noticed(void)
{
	struct pdu_transfer pdu;

	begin_three_commands(BOTH_DIGESTS);
	pdu = data_header(A_READ, 0, 512);
	give(&pdu, sizeof(pdu));
	give("none", PDU_DIGEST_BYTES);
	expect_termination(PDU_BAD_HEADER_DIGEST);

	begin_three_commands(BOTH_DIGESTS);
	give_header(&pdu);
	give(content, 512 + PDU_DIGEST_BYTES);
	give_data(A_READ, 512, 512, PDU_LAST | PDU_SUCCESS);
	give_response(A_FLUSH, 0);
	CU_ASSERT(status_of(A_READ) == NVME_SC_TRAN_TPORT_ERROR && status_of(A_FLUSH) == 0);
	end();
}

static void bad_parameters_are_refused(void)
{
	const struct pdu_initialize answers[] = {
		{ .digests = 1, .limit = 4096, .version = 1 },
		{ .digests = 1, .limit = 4096, .alignment = 32 },
		{ .digests = 1, .limit = 4092 },
		{ .digests = 1, .limit = 4098 },
		{ .digests = 3, .limit = 4096 },
		{ .digests = 0, .limit = 4096 },
	};

	for (unsigned i = 0; i < ARRAY_SIZE(answers); i++) {
		greet(PDU_HEADER_DIGEST, answers[i]);
		CU_ASSERT(connection.failed && !connection.established);
		end();
	}
}

static void a_termination_is_reported(void)
{
	begin(BOTH_DIGESTS);
	give(&(struct pdu_terminate){ { PDU_C2H_TERM_REQ, 0, 24, 0, 24 }, .error = 5 }, 24);
	RUN_HOST_UNTIL(connection.failed);
	CU_ASSERT_PTR_NOT_NULL(strstr(connection.fault.text, "fatal error 0x5"));
	end();
}

/* The kernel closes the sockets of a killed process in the same way. */
static void what_the_kernel_still_holds_is_dropped_at_a_close(void)
{
	size_t arrived = 0;
	ssize_t bytes;

	begin(0);
	connection.in_capsule_bytes = MAX_BYTES;
	for (uint16_t id = 0; id < DEPTH; id++)
		submit(id, nvme_cmd_write, MAX_BYTES);
	while (tcp_has_unsent(&connection) && tcp_send(&connection))
		;
	tcp_connection_close(&connection);
	while ((bytes = recv(target, content, sizeof(content), 0)) > 0)
		arrived += bytes;
	CU_ASSERT(bytes < 0 && errno == ECONNRESET);
	CU_ASSERT(sizeof(struct pdu_initialize) + arrived < connection.sender.sent);
	end();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(a_capsule_has_these_bytes),
		TEST(writes_arrive_whole),
		TEST(reads_arrive_whole),
		TEST(a_batch_takes_one_send),
		TEST(a_large_read_bypasses_our_buffer),
		TEST(a_buffer_that_changes_in_flight_keeps_its_digest_right),
		TEST(memory_that_vanishes_harms_no_other_command),
		TEST(data_outside_its_command_is_refused),
		TEST(a_short_transfer_never_succeeds),
		TEST(malformed_headers_are_refused),
		TEST(an_answer_to_a_command_that_is_being_sent_is_refused),
		TEST(wrong_digests_are_noticed),
		TEST(bad_parameters_are_refused),
		TEST(a_termination_is_reported),
		TEST(what_the_kernel_still_holds_is_dropped_at_a_close),
		CU_TEST_INFO_NULL,
	};

	return unit_main("nvme_tcp_connection", tests);
}

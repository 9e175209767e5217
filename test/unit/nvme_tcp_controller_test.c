/* A controller over TCP: connecting, failing, and what it believes of its target. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "nvme/tcp/association.h"
#include "support/nvme_rig.h"
#include "support/tcp_peer.h"

#define HOST_NQN "nqn.2016-06.io.vscsid:host"
#define PENDING	 0xffff

static struct nvme_tcp_config path;
static struct nvme_controller *controller;
static const struct nvme_controller_info *info;
static struct nvme_namespace *ns;
static struct error error;
static unsigned changes;

static void count_change(void *unused)
{
	changes++;
}

static void begin_at(const char *address)
{
	peer_start(address);
	path = (struct nvme_tcp_config){
		.address = address,
		.port = peer.port,
		.subnqn = PEER_NQN,
		.hostnqn = HOST_NQN,
		.host_id = { 1, 2, 3 },
		.connect_timeout_ns = 60 * NS_PER_S,
		.keep_alive_ms = 60000,
		.quiesce_ms = 2000,
	};
}

static void begin(void)
{
	begin_at("127.0.0.1");
}

static bool try_open(void)
{
	changes = 0;
	controller = nvme_tcp_open(
		&path, &(struct nvme_controller_config){ .name = "T", .changed = count_change },
		&error);
	info = controller ? nvme_info(controller) : NULL;
	ns = controller ? nvme_next_namespace(controller, NULL) : NULL;
	return controller;
}

static void open_path(void)
{
	bool opened = try_open();

	assert(opened);
}

static void end(void)
{
	if (controller)
		nvme_close(controller);
	peer_stop();
	nvme_policy.io_timeout_ns = NVME_DEFAULT_IO_TIMEOUT_NS;
}

static bool has_failed_with(const char *text)
{
	rig_wait_until(info->state == NVME_FAILED);
	return changes && strstr(info->trouble.text, text);
}

/* ---- Requests ---- */

struct io {
	struct nvme_request request;
	struct message message;
	struct io_vec data;
	struct iovec segment;
	uint8_t block[512];
	_Atomic uint16_t status;
};

static void note_status(struct nvme_request *request, uint16_t status)
{
	container_of(request, struct io, request)->status = status;
}

static void submit_here(struct message *message)
{
	nvme_submit(nvme_channel(ns, reactor_self()),
		    &container_of(message, struct io, message)->request);
}

static void submit(struct io *io, unsigned reactor, uint8_t opcode)
{
	*io = (struct io){
		.request = { opcode, .nblocks = 1, .data = &io->data, .done = note_status },
		.status = PENDING,
	};
	io->data = io_vec_over(&io->segment, io->block, sizeof(io->block));
	reactor_post(reactor, &io->message, submit_here);
}

static uint16_t status_of(struct io *io)
{
	rig_wait_until(io->status != PENDING);
	return io->status;
}

static uint16_t run(unsigned reactor, uint8_t opcode)
{
	struct io io;

	submit(&io, reactor, opcode);
	return status_of(&io);
}

/* ---- Connecting ---- */

static void only_a_reactor_that_uses_it_connects(void)
{
	begin();
	open_path();
	CU_ASSERT(info->queue_count == 2 && info->queue_depth == 63 && ns->nblocks == 1000);
	CU_ASSERT_EQUAL(ns->ana_state, NVME_ANA_STATE_OPTIMIZED);
	CU_ASSERT(peer.queues[1].fd < 0 && peer.queues[2].fd < 0);
	CU_ASSERT_EQUAL(run(1, nvme_cmd_read), 0);
	CU_ASSERT(peer.queues[1].fd < 0 && peer.queues[2].commands == 1);
	CU_ASSERT(peer.queues[0].connect.cntlid == 0xffff &&
		  peer.queues[2].connect.cntlid == PEER_CONTROLLER_ID);
	CU_ASSERT(!memcmp(peer.queues[2].connect.hostid, path.host_id, 16));
	CU_ASSERT_STRING_EQUAL(peer.queues[2].connect.hostnqn, HOST_NQN);
	end();
	CU_ASSERT_EQUAL(peer.shutdowns, 1);
}

static void reactors_share_a_queue_if_they_must(void)
{
	begin_at("::1");
	peer.io_queues = 1;
	open_path();
	CU_ASSERT(run(1, nvme_cmd_write) == 0 && run(0, nvme_cmd_dsm) == 0);
	CU_ASSERT_EQUAL(peer.queues[1].commands, 2);
	end();
}

#define DEPTH 63 /* the peer's */

static struct io crowd[12 * DEPTH];

/* The peer answers none of them. A queue asks for more only once it has a connection to fill. */
static void submit_crowd(unsigned first, unsigned count)
{
	peer.holds_io = true;
	for (unsigned i = first; i < first + count; i++)
		submit(&crowd[i], 0, nvme_cmd_write);
	reactor_call(0, NULL, NULL);
}

/* Returns how many of them the peer may yet execute. */
static unsigned cut_crowd_off(unsigned queue, unsigned count)
{
	unsigned unanswered = 0;

	shutdown(peer.queues[queue].fd, SHUT_WR);
	for (unsigned i = 0; i < count; i++) {
		unanswered += status_of(&crowd[i]) == NVME_STATUS_UNANSWERED;
		CU_ASSERT(crowd[i].status == NVME_STATUS_UNANSWERED ||
			  crowd[i].status == NVME_STATUS_NOT_SENT);
	}
	CU_ASSERT(has_failed_with("closed"));
	return unanswered;
}

static void a_queue_that_keeps_filling_gets_more_connections(void)
{
	/* Queue 2 is the other reactor's. */
	for (unsigned granted = 3; granted < PEER_QUEUES; granted += 5) {
		unsigned most = MIN(granted - 1, TCP_QUEUE_CONNECTIONS), count = DEPTH;

		begin();
		peer.io_queues = granted;
		open_path();
		submit_crowd(0, count);
		rig_wait_until(peer.queues[1].commands == DEPTH);
		for (unsigned have = 1; have <= most; have++) {
			CU_ASSERT(peer.queues[have + 2].fd < 0);
			submit_crowd(count, have * DEPTH + 1);
			count += have * DEPTH + 1;
			rig_wait_until(have == most || peer.queues[have + 2].commands == DEPTH);
		}
		peer.holds_io = false;
		CU_ASSERT_EQUAL(run(1, nvme_cmd_read), 0); /* so the watch has had its turn */
		CU_ASSERT(peer.queues[2].commands == 1 && peer.queues[most + 2].fd < 0);
		CU_ASSERT_EQUAL(cut_crowd_off(most + 1, count), most * DEPTH);
		end();
	}
}

static void a_path_outlasts_the_refusal_of_a_further_connection(void)
{
	begin();
	peer.io_queues = 4;
	open_path();
	CU_ASSERT_EQUAL(run(0, nvme_cmd_read), 0);
	peer.connect_status = NVME_STATUS(CMD_SPECIFIC, CONNECT_CTRL_BUSY);
	submit_crowd(0, 2 * DEPTH + 1);
	rig_wait_until(info->queue_limit == 2 && peer.queues[1].commands == 1 + DEPTH);
	peer.connect_status = 0;
	peer.holds_io = false;
	CU_ASSERT(run(1, nvme_cmd_read) == 0 && info->state == NVME_RUNNING);
	CU_ASSERT_EQUAL(cut_crowd_off(1, 2 * DEPTH + 1), DEPTH);
	end();
}

/* Binds two ports in a row, as the driver does, and returns the first. */
static unsigned reserve_ports(int fds[2])
{
	struct sockaddr_in address = { AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK + 1) } };

	for (;; close(fds[0]), close(fds[1]), address.sin_port = 0) {
		for (unsigned i = 0; i < 2; i++) {
			fds[i] = socket(AF_INET, SOCK_STREAM, 0);
			setsockopt(fds[i], SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int));
		}
		if (bind(fds[0], &address, sizeof(address)) ||
		    getsockname(fds[0], &address, &(socklen_t){ sizeof(address) }))
			abort();
		address.sin_port = htons(ntohs(address.sin_port) + 1);
		if (address.sin_port && bind(fds[1], &address, sizeof(address)) == 0)
			return ntohs(address.sin_port) - 1;
	}
}

static void the_hosts_address_and_port_are_used(void)
{
	int fds[2];
	unsigned port = reserve_ports(fds);
	char *text = xasprintf("%u", port);

	begin();
	path.host_address = "127.0.0.2";
	path.host_port = text;
	open_path();
	CU_ASSERT_EQUAL(run(0, nvme_cmd_flush), 0);
	for (unsigned i = 0; i < 2; i++) {
		CU_ASSERT_EQUAL(ntohl(peer.queues[i].host.ipv4.sin_addr.s_addr),
				INADDR_LOOPBACK + 1);
		CU_ASSERT_EQUAL(ntohs(peer.queues[i].host.ipv4.sin_port), port + i);
	}
	end();
	close(fds[0]);
	close(fds[1]);
	free(text);
}

#define REFUSED(wanted_errnum, wanted_text, ...)                                                   \
	do {                                                                                       \
		begin();                                                                           \
		__VA_ARGS__;                                                                       \
		CU_ASSERT(!try_open() && error.errnum == (wanted_errnum) &&                        \
			  strstr(error.text, wanted_text));                                        \
		end();                                                                             \
	} while (0)

static void a_refusal_names_its_cause(void)
{
	static const _Atomic bool cancelled = true;
	const char *secret = "DHHC-1:00:AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAACtVQoZ:";

	REFUSED(EINVAL, "not an IP address", path.address = "localhost");
	REFUSED(EINVAL, "same IP version", path.host_address = "::1");
	REFUSED(EINVAL, "An NQN", path.hostnqn = "");
	REFUSED(EINVAL, "needs a dhchap_key", path.controller_secret = secret);
	REFUSED(ENOTSUP, "declines the data digest", path.data_digest = true);
	REFUSED(EACCES, "does not let the host", peer.connect_status = 0x184);
	REFUSED(ENOENT, "no subsystem", peer.connect_status = 0x182, peer.connect_result = 0x10100);
	REFUSED(EACCES, "demands authentication", peer.connect_result |= 1 << 17);
	REFUSED(EACCES, "demands TLS", peer.connect_result |= 1 << 18);
	REFUSED(EACCES, "Authentication Send", path.host_secret = path.controller_secret = secret);
	REFUSED(ETIMEDOUT, "has not answered", peer.silent = true,
		path.connect_timeout_ns = NS_PER_MS);
	REFUSED(ECANCELED, "cancelled", peer.silent = true, path.cancelled = &cancelled);
}

static void bad_identify_data_is_refused(void)
{
	REFUSED(EPROTO, "reserved ID", peer.connect_result = peer.identity.cntlid = 0xfff0);
	REFUSED(EPROTO, "two IDs", peer.identity.cntlid++);
	REFUSED(EPROTO, "another subsystem", memset(peer.identity.subnqn, 'n', NVME_NQN_LENGTH));
	REFUSED(ENOTSUP, "no keep-alive timer", peer.identity.kas = 0);
	REFUSED(EPROTO, "timer off", peer.granted_keep_alive_ms = 0);
	REFUSED(EPROTO, "no room", peer.identity.ioccsz = 3);

	for (unsigned i = 0; i < 3; i++) {
		begin();
		peer.namespace.nsze = i == 0 ? BIT(54) : 1000;
		peer.namespace.lbaf[0] =
			(struct nvme_lbaf){ .ms = i == 1 ? 8 : 0, i == 2 ? 200 : 9 };
		peer.namespace.dps = 1;
		open_path();
		CU_ASSERT(ns->refusal.text[0]);
		end();
	}
}

/* ---- Failing ---- */

static uint64_t stop_ms(uint32_t granted_ms, uint16_t granularity, bool by_traffic,
			uint16_t quiesce_ms)
{
	uint64_t stop_ns;

	begin();
	peer.granted_keep_alive_ms = granted_ms;
	peer.identity.kas = granularity;
	peer.identity.ctratt = by_traffic << 6;
	memcpy((uint8_t *)&peer.identity + 386, &quiesce_ms, sizeof(quiesce_ms));
	open_path();
	stop_ns = info->stop_ns;
	end();
	return stop_ns / NS_PER_MS;
}

static void the_time_to_stop_follows_the_specification(void)
{
	CU_ASSERT_EQUAL(stop_ms(60000, 1, false, 300), 120300);
	CU_ASSERT_EQUAL(stop_ms(60000, 1, true, 300), 180300);
	CU_ASSERT_EQUAL(stop_ms(60000, 1, false, 0), 122000);
	CU_ASSERT_EQUAL(stop_ms(90000, 1, false, 300), 180300);
	CU_ASSERT_EQUAL(stop_ms(60000, 500, false, 300), 200300);
}

static void a_broken_connection_ends_the_requests_of_all(void)
{
	struct io sent, unsent;

	begin();
	open_path();
	peer.holds_io = true;
	submit(&sent, 0, nvme_cmd_write);
	rig_wait_until(peer.queues[1].commands == 1);
	peer.holds_io_connect = true;
	submit(&unsent, 1, nvme_cmd_write);
	rig_wait_until(peer.queues[2].fd >= 0);
	shutdown(peer.queues[1].fd, SHUT_WR);
	CU_ASSERT_EQUAL(status_of(&sent), NVME_STATUS_UNANSWERED);
	CU_ASSERT_EQUAL(status_of(&unsent), NVME_STATUS_NOT_SENT);
	CU_ASSERT(has_failed_with("closed"));
	CU_ASSERT_EQUAL(run(0, nvme_cmd_read), NVME_STATUS_NOT_SENT);
	rig_wait_until(peer.queues[0].fd < 0 && peer.queues[1].fd < 0 && peer.queues[2].fd < 0);
	CU_ASSERT_EQUAL(peer.queues[0].ended_by, ECONNRESET);
	end();
}

/* They are held back for more, which may never come, or may end the connection. */
static void answers_count_whatever_follows_them(void)
{
	for (unsigned breaks = 0; breaks < 2; breaks++) {
		struct pdu_response pdus[3] = { 0 };
		struct io ios[3];

		begin();
		open_path();
		peer.holds_io = true;
		for (unsigned i = 0; i < 3; i++) {
			submit(&ios[i], 0, nvme_cmd_write);
			rig_wait_until(peer.queues[1].commands == i + 1);
			pdus[i].header = (struct pdu_header){ PDU_CAPSULE_RESP, 0, sizeof(*pdus), 0,
							      sizeof(*pdus) };
			pdus[i].completion.id = peer.queues[1].last_id;
		}
		pdus[2].header.type = PDU_IC_REQ;
		send(peer.queues[1].fd, pdus, (2 + breaks) * sizeof(*pdus), 0);
		CU_ASSERT(status_of(&ios[0]) == 0 && status_of(&ios[1]) == 0);
		if (!breaks) {
			CU_ASSERT_EQUAL(ios[2].status, PENDING);
			shutdown(peer.queues[1].fd, SHUT_WR);
		}
		CU_ASSERT_EQUAL(status_of(&ios[2]), NVME_STATUS_UNANSWERED);
		end();
	}
}

static void the_loss_of_an_idle_connection_is_noticed(void)
{
	for (unsigned queue = 0; queue < 2; queue++) {
		begin();
		open_path();
		CU_ASSERT_EQUAL(run(0, nvme_cmd_read), 0);
		shutdown(peer.queues[queue].fd, SHUT_WR);
		CU_ASSERT(has_failed_with("closed"));
		end();
	}
}

/* Even while an I/O queue hangs in Connect. */
static void keep_alives_go_on_until_one_is_not_answered(void)
{
	struct io io;
	unsigned before;

	begin();
	path.keep_alive_ms = 1000;
	peer.holds_io_connect = true;
	open_path();
	submit(&io, 0, nvme_cmd_read);
	rig_wait_until(peer.keep_alives == 2);
	peer.silent = true;
	before = peer.queues[0].commands;
	CU_ASSERT(has_failed_with("keep-alive"));
	CU_ASSERT_EQUAL(status_of(&io), NVME_STATUS_NOT_SENT);
	end();
	CU_ASSERT_EQUAL(peer.queues[0].commands, before + 1);
}

static bool is_asleep(unsigned reactor)
{
	struct reactor_info about;

	reactor_describe(reactor, &about);
	return about.asleep;
}

static void a_silent_target_lets_the_reactor_sleep_until_the_time_out(void)
{
	struct io io;

	begin();
	open_path();
	peer.holds_io = true;
	submit(&io, 0, nvme_cmd_write);
	rig_wait_until(peer.queues[1].commands == 1);
	rig_wait_until(is_asleep(0));
	CU_ASSERT_EQUAL(io.status, PENDING);
	nvme_policy.io_timeout_ns = NS_PER_MS;
	CU_ASSERT_EQUAL(status_of(&io), NVME_STATUS_UNANSWERED);
	CU_ASSERT(has_failed_with("time out"));
	end();
}

static void path_errors_are_not_retried_and_ours_cannot_be_forged(void)
{
	begin();
	open_path();
	peer.io_status = NVME_STATUS(PATH, CTRL_PATH_ERROR);
	CU_ASSERT(run(0, nvme_cmd_read) == peer.io_status && peer.queues[1].commands == 1);
	peer.io_status = NVME_STATUS_NOT_SENT;
	CU_ASSERT_EQUAL(run(0, nvme_cmd_write), NVME_STATUS(PATH, ANA_INTERNAL_PATH_ERROR));
	peer.io_status = NVME_STATUS(GENERIC, RESERVATION_CONFLICT);
	CU_ASSERT(run(0, nvme_cmd_resv_acquire) == peer.io_status && peer.queues[1].commands == 3);
	peer.io_status = NVME_STATUS(GENERIC, TRAN_TPORT_ERROR);
	CU_ASSERT_EQUAL(run(0, nvme_cmd_read), peer.io_status);
	CU_ASSERT_EQUAL(peer.queues[1].commands, 4 + NVME_DEFAULT_RETRIES);
	end();
}

/* ---- ANA ---- */

static void set_ana_log(uint16_t groups, uint32_t group, uint32_t ids, uint8_t state)
{
	struct nvme_ana_log *log = (void *)peer.log;

	peer.identity.cmic = NVME_CTRL_CMIC_MULTI_ANA_REPORTING;
	log->ngrps = groups;
	log->descs[0] = (struct nvme_ana_group_desc){ group, ids, .state = state };
	log->descs[0].nsids[0] = 1;
}

static void ana_follows_events_and_statuses(void)
{
	begin();
	set_ana_log(1, 1, 1, NVME_ANA_STATE_NONOPTIMIZED);
	open_path();
	CU_ASSERT(ns->ana_state == NVME_ANA_STATE_NONOPTIMIZED && ns->ana_group == 1);

	set_ana_log(1, 2, 1, NVME_ANA_STATE_OPTIMIZED);
	peer_send_notice(NVME_LOG_LID_ANA);
	rig_wait_until(changes == 1);
	CU_ASSERT(ns->ana_state == NVME_ANA_STATE_OPTIMIZED && ns->ana_group == 2);

	set_ana_log(1, 2, 1, NVME_ANA_STATE_INACCESSIBLE);
	peer.io_status = NVME_STATUS(PATH, ANA_INACCESSIBLE);
	CU_ASSERT_EQUAL(run(0, nvme_cmd_read), peer.io_status);
	rig_wait_until(changes == 2);
	CU_ASSERT_EQUAL(ns->ana_state, NVME_ANA_STATE_INACCESSIBLE);
	end();
}

static void a_namespace_that_ana_hides_is_kept(void)
{
	begin();
	set_ana_log(1, 1, 1, NVME_ANA_STATE_INACCESSIBLE);
	peer.namespace.nsze = 0;
	open_path();
	CU_ASSERT_FATAL(ns && ns->nblocks == 0);

	set_ana_log(1, 1, 1, NVME_ANA_STATE_OPTIMIZED);
	peer.namespace.nsze = 1000;
	peer_send_notice(NVME_LOG_LID_ANA);
	rig_wait_until(changes == 1);
	CU_ASSERT(ns->nblocks == 1000 && run(0, nvme_cmd_read) == 0);

	peer.namespace.nsze = 0;
	peer_send_notice(NVME_LOG_LID_CHANGED_NS);
	rig_wait_until(changes == 2);
	CU_ASSERT(ns->nblocks == 1000 && !ns->gone);
	end();
}

static void a_malformed_ana_log_is_refused(void)
{
	REFUSED(EPROTO, "ANA log", set_ana_log(3, 1, 1, NVME_ANA_STATE_OPTIMIZED));
	REFUSED(EPROTO, "ANA log", set_ana_log(1, 1, 0x40000001, NVME_ANA_STATE_OPTIMIZED));
	REFUSED(EPROTO, "ANA log", set_ana_log(1, 1, 1, 9));

	begin();
	set_ana_log(1, 1, 1, NVME_ANA_STATE_OPTIMIZED);
	open_path();
	set_ana_log(1, 1, 1, 0);
	peer_send_notice(NVME_LOG_LID_ANA);
	CU_ASSERT(has_failed_with("ANA log"));
	end();
}

/* ---- Discovery ---- */

#define DISCOVERY_LOG ((struct nvmf_discovery_log *)peer.log)

static struct nvmf_disc_log_entry *add_record(uint8_t family, const char *address, const char *port)
{
	struct nvmf_disc_log_entry *record = &DISCOVERY_LOG->entries[DISCOVERY_LOG->numrec++];

	*record = (struct nvmf_disc_log_entry){ NVMF_TRTYPE_TCP, family, NVME_NQN_NVME,
						.subnqn = PEER_NQN };
	memset(record->traddr, ' ', sizeof(record->traddr));
	memcpy(record->traddr, address,
	       strlen(address)); /* NOLINT(bugprone-not-null-terminated-result) */
	memccpy(record->trsvcid, port, 0, sizeof(record->trsvcid));
	return record;
}

static void change_log_once(uint32_t offset)
{
	if (offset) {
		add_record(NVMF_ADDR_FAMILY_IP6, "2001:db8::1", "4421");
		DISCOVERY_LOG->genctr++;
		peer.on_log_read = NULL;
	}
}

static void discovery_gives_only_sound_entries(void)
{
	struct nvme_discovery_entry *entries;

	begin();
	path.subnqn = NVME_DISCOVERY_NQN;
	add_record(NVMF_ADDR_FAMILY_IP4, "192.0.2.1", "4420")->trtype = NVMF_TRTYPE_RDMA;
	add_record(NVMF_ADDR_FAMILY_IP4, "192.0.2.1", "4420")->subnqn[3] = '\n';
	memset(add_record(NVMF_ADDR_FAMILY_IP4, "192.0.2.1", "4420")->subnqn, 'n', NVME_NQN_LENGTH);
	add_record(NVMF_ADDR_FAMILY_IP6, "192.0.2.1", "4420");
	add_record(NVMF_ADDR_FAMILY_IP4, "example.org", "4420");
	add_record(NVMF_ADDR_FAMILY_IP4, "192.0.2.1", "65536");
	add_record(NVMF_ADDR_FAMILY_IP4, "192.0.2.1", "-1");
	add_record(NVMF_ADDR_FAMILY_IP4, "192.0.2.2", "4420 ");
	peer.on_log_read = change_log_once;
	open_path();
	CU_ASSERT(!ns && info->queue_count == 0);
	CU_ASSERT_EQUAL_FATAL(nvme_read_discovery_log(controller, &entries, &error), 2);
	CU_ASSERT(!strcmp(entries[0].address, "192.0.2.2") && entries[0].port == 4420);
	CU_ASSERT(!strcmp(entries[1].address, "2001:db8::1") && entries[1].port == 4421);
	CU_ASSERT_STRING_EQUAL(entries[1].subsystem_nqn, PEER_NQN);
	free(entries);

	peer_send_notice(NVME_LOG_LID_CHANGED_NS);
	peer_send_notice(NVME_LOG_LID_DISCOVER);
	rig_wait_until(info->discovery_changes == 1);
	CU_ASSERT(changes == 1 && !nvme_next_namespace(controller, NULL));

	DISCOVERY_LOG->numrec = BIT(54);
	CU_ASSERT_EQUAL(nvme_read_discovery_log(controller, &entries, &error), -EPROTO);
	end();
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(only_a_reactor_that_uses_it_connects),
		TEST(reactors_share_a_queue_if_they_must),
		TEST(a_queue_that_keeps_filling_gets_more_connections),
		TEST(a_path_outlasts_the_refusal_of_a_further_connection),
		TEST(the_hosts_address_and_port_are_used),
		TEST(a_refusal_names_its_cause),
		TEST(bad_identify_data_is_refused),
		TEST(the_time_to_stop_follows_the_specification),
		TEST(a_broken_connection_ends_the_requests_of_all),
		TEST(answers_count_whatever_follows_them),
		TEST(the_loss_of_an_idle_connection_is_noticed),
		TEST(keep_alives_go_on_until_one_is_not_answered),
		TEST(a_silent_target_lets_the_reactor_sleep_until_the_time_out),
		TEST(path_errors_are_not_retried_and_ours_cannot_be_forged),
		TEST(ana_follows_events_and_statuses),
		TEST(a_namespace_that_ana_hides_is_kept),
		TEST(a_malformed_ana_log_is_refused),
		TEST(discovery_gives_only_sound_entries),
		CU_TEST_INFO_NULL,
	};

	return unit_main("nvme_tcp_controller", tests);
}

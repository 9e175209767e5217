/* Messages, timers, pollers, sources, sleeping and waking, and workqueues. */
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "support/unit.h"

#define PATIENCE_NS (30 * NS_PER_S)

/* Whether the condition comes true. A reactor that never gets there fails instead of hanging. */
#define EVENTUALLY(condition)                                                                      \
	({                                                                                         \
		uint64_t end_ns = monotonic_ns() + PATIENCE_NS;                                    \
		bool met;                                                                          \
                                                                                                   \
		control_poll_until((met = (condition)) || monotonic_ns() > end_ns);                \
		met;                                                                               \
	})

static bool is_asleep(unsigned reactor)
{
	struct reactor_info info;

	reactor_describe(reactor, &info);
	return info.asleep;
}

/* What reactor 0 has done, a letter for each step. */
static char trace[64];
static _Atomic unsigned trace_length;

static void note(char step)
{
	if (trace_length < sizeof(trace) - 1) {
		trace[trace_length] = step;
		trace_length++;
	}
}

/* Runs `begin` on reactor 0, and compares all that follows until the reactor sleeps. */
static bool traces(void (*begin)(void *), const char *expected)
{
	trace_length = 0;
	reactor_call(0, begin, NULL);
	return EVENTUALLY(trace_length >= strlen(expected) && is_asleep(0)) &&
	       trace_length == strlen(expected) && !memcmp(trace, expected, trace_length);
}

/* ---- Messages ---- */

#define SENDERS	 3
#define MESSAGES 2000

static struct sender {
	struct workqueue thread;
	struct message start;
	struct numbered {
		struct message message;
		struct sender *sender;
	} messages[MESSAGES];
	unsigned in_order; /* the receiver's */
} senders[SENDERS];

static struct workqueue *receiving_workqueue; /* NULL to send to reactor 0 */
static unsigned received;		      /* not atomic: messages run one at a time */

static void receive(struct message *message)
{
	struct numbered *numbered = container_of(message, struct numbered, message);
	struct sender *sender = numbered->sender;

	sender->in_order += numbered == &sender->messages[sender->in_order];
	received += on_reactor() == !receiving_workqueue && !control_is_held();
}

static void send_all(struct message *start)
{
	struct sender *sender = container_of(start, struct sender, start);

	for (struct numbered *each = sender->messages; each < sender->messages + MESSAGES; each++) {
		each->sender = sender;
		if (receiving_workqueue)
			workqueue_post(receiving_workqueue, &each->message, receive);
		else
			reactor_post(0, &each->message, receive);
	}
}

static void check_delivery(struct workqueue *workqueue)
{
	memset(senders, 0, sizeof(senders));
	received = 0;
	receiving_workqueue = workqueue;
	for (unsigned i = 0; i < SENDERS; i++)
		workqueue_post(&senders[i].thread, &senders[i].start, send_all);
	for (unsigned i = 0; i < SENDERS; i++)
		workqueue_drain(&senders[i].thread);
	if (workqueue)
		workqueue_drain(workqueue);
	else
		reactor_call(0, NULL, NULL);
	CU_ASSERT_EQUAL(received, SENDERS * MESSAGES);
	for (unsigned i = 0; i < SENDERS; i++)
		CU_ASSERT_EQUAL(senders[i].in_order, MESSAGES);
}

static void a_reactor_gets_the_messages_of_each_sender_in_order(void)
{
	check_delivery(NULL);
}

static void count_visit(void *visits)
{
	((unsigned *)visits)[reactor_self()] += on_reactor();
}

static void a_call_wakes_each_reactor_and_runs_there(void)
{
	unsigned visits[2] = { 0 };

	CU_ASSERT(EVENTUALLY(is_asleep(0) && is_asleep(1)));
	reactors_call(count_visit, visits);
	CU_ASSERT(visits[0] == 1 && visits[1] == 1 && !on_reactor());
}

/* ---- Timers ---- */

static struct test_timer {
	struct timer timer;
	uint64_t due_ns;
} timers[4];

static void expire(struct timer *timer)
{
	struct test_timer *own = container_of(timer, struct test_timer, timer);

	note(monotonic_ns() >= own->due_ns ? 'a' + (own - timers) : '!');
}

static void set_timer(unsigned index, unsigned ms)
{
	timers[index].timer.expire = expire;
	timers[index].due_ns = reactor_now_ns() + ms * NS_PER_MS;
	timer_start(&timers[index].timer, timers[index].due_ns);
}

static void set_unordered_timers(void *unused)
{
	set_timer(0, 9);
	set_timer(1, 3);
	set_timer(2, 6);
	set_timer(3, 6);
}

static void timers_expire_in_order_and_never_early(void)
{
	CU_ASSERT(traces(set_unordered_timers, "bcda"));
}

static void stop_and_restart_timers(void *unused)
{
	set_unordered_timers(NULL);
	timer_stop(&timers[2].timer);
	timer_stop(&timers[2].timer);
	set_timer(1, 12);
}

static void a_timer_can_be_stopped_or_restarted(void)
{
	CU_ASSERT(traces(stop_and_restart_timers, "dab"));
}

/* ---- Pollers ---- */

static struct test_poller {
	struct poller poller;
	unsigned runs_left;
	struct poller *wakes; /* once */
} pollers[2];

static enum poll_result run_poller(struct poller *poller)
{
	struct test_poller *own = container_of(poller, struct test_poller, poller);

	note('p' + (own - pollers));
	if (own->wakes)
		poller_wake(own->wakes);
	own->wakes = NULL;
	return own->runs_left && --own->runs_left ? POLL_WAITING : POLL_DONE;
}

static struct poller *set_poller(unsigned index, unsigned runs, struct poller *wakes)
{
	pollers[index] = (struct test_poller){ { .poll = run_poller }, runs, wakes };
	return &pollers[index].poller;
}

static void wake_two_pollers(void *unused)
{
	poller_wake(set_poller(0, 3, NULL));
	poller_wake(set_poller(1, 2, NULL));
	poller_wake(&pollers[0].poller);
}

static void a_poller_runs_once_a_pass_until_it_is_done(void)
{
	CU_ASSERT(traces(wake_two_pollers, "pqpqp"));
}

static struct message next_pass;

static void note_pass(struct message *message)
{
	note('|');
}

static void wake_pollers_that_wake_each_other(void *unused)
{
	poller_wake(set_poller(0, 1, set_poller(1, 1, &pollers[0].poller)));
	reactor_post(0, &next_pass, note_pass);
}

static void a_woken_poller_runs_in_this_pass_unless_it_has_already(void)
{
	CU_ASSERT(traces(wake_pollers_that_wake_each_other, "pq|p"));
}

static void wake_two_and_cancel_one(void *unused)
{
	wake_two_pollers(NULL);
	poller_cancel(&pollers[0].poller);
}

static void a_cancelled_poller_does_not_run(void)
{
	CU_ASSERT(traces(wake_two_and_cancel_one, "qq"));
}

static void restart_at_once(struct timer *timer)
{
	note('t');
	if (trace_length < 4)
		timer_start(timer, 0);
}

static void start_eager_timer_and_poller(void *unused)
{
	timers[0].timer.expire = restart_at_once;
	timer_start(&timers[0].timer, 0);
	poller_wake(set_poller(0, 2, NULL));
}

static void a_timer_that_restarts_itself_cannot_hold_the_reactor(void)
{
	CU_ASSERT(traces(start_eager_timer_and_poller, "tptpt"));
}

/* ---- Sources ---- */

#define SOURCES 20

static struct test_source {
	struct source source;
	_Atomic unsigned offered, taken, polls;
	_Atomic bool armed;
	bool offers_when_armed; /* once, and without a kick */
} sources[SOURCES];

static struct test_source *own_source(struct source *source)
{
	return container_of(source, struct test_source, source);
}

static unsigned take_work(struct source *source)
{
	struct test_source *own = own_source(source);
	unsigned found = own->offered - own->taken;

	own->polls++;
	own->taken += found;
	return found;
}

static bool has_work(struct source *source)
{
	return own_source(source)->offered != own_source(source)->taken;
}

static void set_armed(struct source *source, bool armed)
{
	struct test_source *own = own_source(source);

	if (armed && own->offers_when_armed) {
		own->offers_when_armed = false;
		own->offered++;
	}
	own->armed = armed;
}

static void first_stage(struct source *source)
{
	note('1');
}

static void second_stage(struct source *source)
{
	note('2');
}

static void third_stage(struct source *source)
{
	note('3');
}

static const struct source_ops source_ops = {
	.poll = take_work,
	.stages = { first_stage, second_stage, third_stage },
	.has_work = has_work,
	.set_armed = set_armed,
};

static void add_sources(void *unused)
{
	for (unsigned i = 0; i < SOURCES; i++)
		source_add(&sources[i].source);
}

static void remove_sources(void *unused)
{
	for (unsigned i = 0; i < SOURCES; i++) {
		source_remove(&sources[i].source);
		close_if_open(sources[i].source.eventfd);
	}
}

static void prepare_sources(void)
{
	for (unsigned i = 0; i < SOURCES; i++)
		sources[i] = (struct test_source){
			.source = { .ops = &source_ops, .eventfd = eventfd(0, EFD_NONBLOCK) },
		};
}

static bool all_are_armed(void)
{
	for (unsigned i = 0; i < SOURCES; i++)
		if (!sources[i].armed)
			return false;
	return true;
}

static void sources_with_little_work_share_their_stages(void)
{
	prepare_sources();
	sources[0].offered = sources[1].offered = SOURCE_BATCH / 2;
	sources[2].offered = 1;
	CU_ASSERT(traces(add_sources, "112233123"));
	reactor_call(0, remove_sources, NULL);
}

static void idle_sources_are_armed_and_a_kick_wakes_the_reactor(void)
{
	prepare_sources();
	reactor_call(0, add_sources, NULL);
	for (unsigned round = 1; round <= 3; round++) {
		CU_ASSERT(EVENTUALLY(all_are_armed() && is_asleep(0)));
		sources[7].offered++;
		eventfd_write(sources[7].source.eventfd, 1);
		CU_ASSERT(EVENTUALLY(sources[7].taken == round));
	}
	reactor_call(0, remove_sources, NULL);
}

static void work_that_comes_just_before_the_arming_is_found(void)
{
	prepare_sources();
	sources[SOURCES - 1].offers_when_armed = true;
	CU_ASSERT(traces(add_sources, "123"));
	reactor_call(0, remove_sources, NULL);
}

static void a_source_without_an_eventfd_is_polled_for_ever(void)
{
	struct test_source *last = &sources[SOURCES - 1];
	unsigned polls;

	prepare_sources();
	close(sources[0].source.eventfd);
	sources[0].source.eventfd = -1;
	reactor_call(0, add_sources, NULL);
	CU_ASSERT(EVENTUALLY(last->armed));
	polls = sources[0].polls;
	CU_ASSERT(EVENTUALLY(sources[0].polls > polls + 1000));
	CU_ASSERT(!sources[0].armed && !is_asleep(0));

	/* A reactor that is awake finds the work of idle sources without their kicks. */
	last->offered++;
	CU_ASSERT(EVENTUALLY(last->taken == 1));
	reactor_call(0, remove_sources, NULL);
}

/* ---- Signalling ---- */

struct signal {
	int eventfd;
	bool sent;
};

static void send_signal(void *arg)
{
	struct signal *signal = arg;

	signal->sent = reactor_signal(signal->eventfd);
}

static void a_full_eventfd_does_not_hold_the_reactor(void)
{
	struct signal signal = { .eventfd = eventfd(0, 0) };
	eventfd_t value = 0;

	reactor_call(0, send_signal, &signal);
	CU_ASSERT(signal.sent && eventfd_read(signal.eventfd, &value) == 0 && value == 1);
	eventfd_write(signal.eventfd, UINT64_MAX - 1);
	reactor_call(0, send_signal, &signal);
	CU_ASSERT(!signal.sent);
	close(signal.eventfd);
}

/* ---- Workqueues ---- */

static void a_workqueue_runs_one_message_at_a_time_in_order(void)
{
	check_delivery(&(struct workqueue){ 0 });
}

static sem_t gate;
static _Atomic unsigned at_gate;

static void wait_at_gate(struct message *message)
{
	at_gate++;
	TEMP_FAILURE_RETRY(sem_wait(&gate));
}

static void a_blocked_workqueue_holds_up_no_other(void)
{
	struct workqueue workqueues[30] = { 0 };
	struct message messages[ARRAY_SIZE(workqueues)];

	sem_init(&gate, 0, 0);
	for (unsigned i = 0; i < ARRAY_SIZE(workqueues); i++)
		workqueue_post(&workqueues[i], &messages[i], wait_at_gate);
	CU_ASSERT(EVENTUALLY(at_gate == ARRAY_SIZE(workqueues)));
	CU_ASSERT(!workqueue_is_idle(&workqueues[0]));
	for (unsigned i = 0; i < ARRAY_SIZE(workqueues); i++)
		sem_post(&gate);
	for (unsigned i = 0; i < ARRAY_SIZE(workqueues); i++)
		workqueue_drain(&workqueues[i]);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(a_reactor_gets_the_messages_of_each_sender_in_order),
		TEST(a_call_wakes_each_reactor_and_runs_there),
		TEST(timers_expire_in_order_and_never_early),
		TEST(a_timer_can_be_stopped_or_restarted),
		TEST(a_poller_runs_once_a_pass_until_it_is_done),
		TEST(a_woken_poller_runs_in_this_pass_unless_it_has_already),
		TEST(a_cancelled_poller_does_not_run),
		TEST(a_timer_that_restarts_itself_cannot_hold_the_reactor),
		TEST(sources_with_little_work_share_their_stages),
		TEST(idle_sources_are_armed_and_a_kick_wakes_the_reactor),
		TEST(work_that_comes_just_before_the_arming_is_found),
		TEST(a_source_without_an_eventfd_is_polled_for_ever),
		TEST(a_full_eventfd_does_not_hold_the_reactor),
		TEST(a_workqueue_runs_one_message_at_a_time_in_order),
		TEST(a_blocked_workqueue_holds_up_no_other),
		CU_TEST_INFO_NULL,
	};

	return unit_main("reactor", tests);
}

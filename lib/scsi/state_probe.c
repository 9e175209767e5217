/* Finding out whether the state folder hangs, on a worker that nobody has to wait for. */
#include "unit.h"

#define PATIENCE_NS (2 * NS_PER_S)

static struct workqueue prober;
static struct message probe;
static atomic_bool under_way;
static uint64_t deadline_ns;

static void run_probe(struct message *message)
{
	scsi_state_touch();
	under_way = false;
	control_wake(&under_way);
}

bool scsi_state_dir_hangs(void)
{
	return under_way;
}

bool scsi_state_folder_answers(void)
{
	uint64_t ours;

	if (!atomic_exchange(&under_way, true)) {
		deadline_ns = monotonic_ns() + PATIENCE_NS;
		workqueue_post(&prober, &probe, run_probe);
	}
	ours = deadline_ns; /* a later probe may start before this thread wakes */
	return control_wait_deadline(&under_way, !under_way || deadline_ns != ours, ours);
}

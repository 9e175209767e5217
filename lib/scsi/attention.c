/* Unit attentions: each is a bit in the nexus. COND_ATTENTION tells reactors to look. */
#include "unit.h"

/* In the order that they are reported. Daemons exchange their bits, so add only at the end. */
static const enum scsi_verdict attentions[] = {
	DEVICE_RESET_OCCURRED,	 NEXUS_LOSS_OCCURRED,	RESERVATIONS_PREEMPTED,
	REGISTRATIONS_PREEMPTED, RESERVATIONS_RELEASED, MODE_PARAMETERS_CHANGED,
	CAPACITY_CHANGED,	 REPORTED_LUNS_CHANGED,
};

static unsigned bit_of(enum scsi_verdict attention)
{
	for (unsigned i = 0; i < ARRAY_SIZE(attentions); i++)
		if (attentions[i] == attention)
			return 1U << i;
	return 0;
}

void scsi_raise_attention(struct scsi_nexus *nexus, enum scsi_verdict attention)
{
	atomic_fetch_or(&nexus->attentions, bit_of(attention));
}

void scsi_raise_attentions(struct scsi_nexus *nexus, unsigned bits)
{
	atomic_fetch_or(&nexus->attentions, bits & (BIT(ARRAY_SIZE(attentions)) - 1));
}

void scsi_drop_attention(struct scsi_nexus *nexus, enum scsi_verdict attention)
{
	atomic_fetch_and(&nexus->attentions, ~bit_of(attention));
}

enum scsi_verdict scsi_take_attention(struct scsi_chan *chan)
{
	unsigned pending = chan->nexus->attentions;

	while (pending)
		if (atomic_compare_exchange_weak(&chan->nexus->attentions, &pending,
						 pending & (pending - 1)))
			return attentions[__builtin_ctz(pending)];
	chan->conditions &= ~COND_ATTENTION;
	return GOOD;
}

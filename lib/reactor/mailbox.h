/* Many senders, one receiver, no locks. */
#pragma once

#include "vscsi/reactor.h"

/* Sequentially consistent, so that a sender and a reactor going to sleep cannot miss each other. */
static inline void mailbox_put(struct mailbox *mailbox, struct message *message)
{
	message->next = atomic_load_explicit(&mailbox->newest, memory_order_relaxed);
	while (!atomic_compare_exchange_weak(&mailbox->newest, &message->next, message))
		;
}

static inline bool mailbox_is_empty(struct mailbox *mailbox)
{
	return !atomic_load(&mailbox->newest);
}

/* Oldest first. */
static inline struct message *mailbox_take_all(struct mailbox *mailbox)
{
	struct message *message = atomic_exchange(&mailbox->newest, NULL), *oldest = NULL;

	while (message) {
		struct message *older = message->next;

		message->next = oldest;
		oldest = message;
		message = older;
	}
	return oldest;
}

/* Returns how many ran. */
static inline unsigned mailbox_run_all(struct mailbox *mailbox)
{
	unsigned count = 0;

	for (struct message *message = mailbox_take_all(mailbox), *next; message; message = next) {
		next = message->next;
		message->run(message);
		count++;
	}
	return count;
}

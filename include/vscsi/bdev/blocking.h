/* Making a call that may block on a worker thread, and then going on with it on the reactor. */
#pragma once

#include "vscsi/reactor.h"

struct blocking_call;

struct blocking_ops {
	void (*work)(struct blocking_call *call); /* on a worker, without the control lock */
	void (*done)(struct blocking_call *call); /* afterwards, on the caller's reactor */
	bool asynchronous; /* `work` only starts it, and blocking_call_return() ends it */
};

/* Embedded in the operation that it belongs to, so that a call cannot fail. */
struct blocking_call {
	struct message message;
	const struct blocking_ops *ops;
	unsigned reactor;
};

/* On a reactor. Enough by itself for a call that another one's `work` starts, as in a batch. */
static inline void blocking_call_init(struct blocking_call *call, const struct blocking_ops *ops)
{
	call->ops = ops;
	call->reactor = reactor_self();
}

/* On a reactor. The calls on one workqueue run one at a time, in order. */
void blocking_call_start(struct blocking_call *call, struct workqueue *workqueue,
			 const struct blocking_ops *ops);

/* On a worker that was handed the call in some other way than by a workqueue. */
void blocking_call_run(struct blocking_call *call);

/* From any thread. The call may be gone when this returns. */
void blocking_call_return(struct blocking_call *call);

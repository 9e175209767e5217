#include "vscsi/bdev/blocking.h"

static void run_done(struct message *message)
{
	struct blocking_call *call = container_of(message, struct blocking_call, message);

	call->ops->done(call);
}

void blocking_call_return(struct blocking_call *call)
{
	reactor_post(call->reactor, &call->message, run_done);
}

void blocking_call_run(struct blocking_call *call)
{
	const struct blocking_ops *ops = call->ops;

	ops->work(call);
	if (!ops->asynchronous)
		blocking_call_return(call);
}

static void run_work(struct message *message)
{
	blocking_call_run(container_of(message, struct blocking_call, message));
}

void blocking_call_start(struct blocking_call *call, struct workqueue *workqueue,
			 const struct blocking_ops *ops)
{
	blocking_call_init(call, ops);
	workqueue_post(workqueue, &call->message, run_work);
}

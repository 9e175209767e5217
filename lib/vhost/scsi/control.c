/* The control queue: task management, which may have to wait, and so is done on a workqueue. */
#include "device.h"

struct control {
	struct vq_request request;
	struct io_vec answer;
	struct virtio_scsi_ctrl_tmf_req tmf;
	uint8_t response;
	struct message message;
};

static const enum scsi_tmf functions[] = {
	[VIRTIO_SCSI_T_TMF_ABORT_TASK] = SCSI_ABORT_TASK,
	[VIRTIO_SCSI_T_TMF_ABORT_TASK_SET] = SCSI_ABORT_TASK_SET,
	[VIRTIO_SCSI_T_TMF_CLEAR_ACA] = SCSI_CLEAR_ACA,
	[VIRTIO_SCSI_T_TMF_CLEAR_TASK_SET] = SCSI_CLEAR_TASK_SET,
	[VIRTIO_SCSI_T_TMF_I_T_NEXUS_RESET] = SCSI_I_T_NEXUS_RESET,
	[VIRTIO_SCSI_T_TMF_LOGICAL_UNIT_RESET] = SCSI_LOGICAL_UNIT_RESET,
	[VIRTIO_SCSI_T_TMF_QUERY_TASK] = SCSI_QUERY_TASK,
	[VIRTIO_SCSI_T_TMF_QUERY_TASK_SET] = SCSI_QUERY_TASK_SET,
};

static const uint8_t responses[] = {
	[SCSI_TMF_COMPLETE] = VIRTIO_SCSI_S_OK,
	[SCSI_TMF_SUCCEEDED] = VIRTIO_SCSI_S_FUNCTION_SUCCEEDED,
	[SCSI_TMF_REJECTED] = VIRTIO_SCSI_S_FUNCTION_REJECTED,
	[SCSI_TMF_NO_TARGET] = VIRTIO_SCSI_S_BAD_TARGET,
	[SCSI_TMF_INCORRECT_LUN] = VIRTIO_SCSI_S_INCORRECT_LUN,
};

/* No request queue stops meanwhile, as the session drains this queue first. */
static void catch_up_request_queues(struct vhost_ctrlr *ctrlr)
{
	for (unsigned i = SCSI_FIRST_REQUEST_QUEUE; i < MAX_QUEUES; i++) {
		struct vq *vq = ctrlr_vq(ctrlr, i);
		uint64_t posted = vq ? vq_catch_up(vq) : 0;

		control_poll_until(!vq || counter_read(&vq->config.counters->started) >= posted ||
				   !vq_has_work(vq));
	}
}

static uint8_t manage(struct scsi_ctrlr *scsi, const struct virtio_scsi_ctrl_tmf_req *tmf)
{
	enum scsi_tmf_result result;
	unsigned target, lun;

	if (!virtio_scsi_decode_lun(tmf->lun, &target, &lun))
		return VIRTIO_SCSI_S_BAD_TARGET;
	if (tmf->subtype >= ARRAY_SIZE(functions))
		return VIRTIO_SCSI_S_FUNCTION_REJECTED;
	/*
	 * Catching up before makes the function cover commands that are still in a ring. Catching
	 * up after puts their answers ahead of its own.
	 */
	catch_up_request_queues(&scsi->ctrlr);
	result = scsi_manage(scsi->port, functions[tmf->subtype], target, lun, tmf->tag);
	catch_up_request_queues(&scsi->ctrlr);
	return responses[result];
}

static void answer_tmf(struct message *message)
{
	struct control *control = container_of(message, struct control, message);

	vq_write(&control->answer, &control->response, sizeof(control->response));
	vq_complete(&control->request, sizeof(control->response));
}

static void run_tmf(struct message *message)
{
	struct control *control = container_of(message, struct control, message);
	const struct vq_config *queue = &control->request.vq->config;

	control_lock();
	control->response = manage(scsi_ctrlr_of(queue->device), &control->tmf);
	control_unlock();
	reactor_post(queue->reactor, message, answer_tmf);
}

static void start_control(struct scsi_ctrlr *scsi, struct control *control)
{
	/* We have no asynchronous notifications, so a query or subscription gets none. */
	static const struct virtio_scsi_ctrl_an_resp no_events = { .response = VIRTIO_SCSI_S_OK };
	struct vq_request *request = &control->request;
	struct io_vec question = vq_take(request, request->readable_bytes);
	size_t bytes = io_vec_read(&question, 0, &control->tmf, sizeof(control->tmf));
	uint32_t type = bytes >= sizeof(control->tmf.type) ? control->tmf.type : UINT32_MAX;

	control->answer = vq_take(request, request->writable_bytes);
	if (type == VIRTIO_SCSI_T_TMF && bytes == sizeof(control->tmf) && control->answer.bytes) {
		workqueue_post(&scsi->management, &control->message, run_tmf);
	} else if ((type == VIRTIO_SCSI_T_AN_QUERY || type == VIRTIO_SCSI_T_AN_SUBSCRIBE) &&
		   bytes >= sizeof(struct virtio_scsi_ctrl_an_req) &&
		   control->answer.bytes >= sizeof(no_events)) {
		vq_write(&control->answer, &no_events, sizeof(no_events));
		vq_complete(request, sizeof(no_events));
	} else {
		vq_reject(request, "a control request is too short, or of an unknown type");
	}
}

static void start_controls(struct vq *vq, struct vq_request *const *requests, unsigned count)
{
	for (unsigned i = 0; i < count; i++)
		start_control(scsi_ctrlr_of(vq->config.device),
			      container_of(requests[i], struct control, request));
}

const struct vq_handler virtio_scsi_control_handler = {
	.request_bytes = sizeof(struct control),
	.start = start_controls,
};

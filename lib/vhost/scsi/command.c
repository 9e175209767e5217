/* Request queues: a virtio-scsi command in, a SCSI task out, and its answer back. */
#include "device.h"

#define RESPONSE_BYTES sizeof(struct virtio_scsi_cmd_resp)

/* A response up to its sense data. In whole words, so that it is three stores. */
struct response_head {
	uint32_t sense_bytes;
	uint32_t residual_bytes;
	uint32_t verdict; /* the qualifier, the status and the response */
} __attribute__((packed));

_Static_assert(sizeof(struct response_head) == offsetof(struct virtio_scsi_cmd_resp, sense),
	       "wire format");

struct command {
	struct vq_request request;
	struct io_vec response;
	struct scsi_task task;
	struct virtio_scsi_cmd_req_pi spare_header;
};

static const uint8_t responses[] = {
	[SCSI_COMPLETED] = VIRTIO_SCSI_S_OK,	[SCSI_NO_TARGET] = VIRTIO_SCSI_S_BAD_TARGET,
	[SCSI_OVERRUN] = VIRTIO_SCSI_S_OVERRUN, [SCSI_ABORTED] = VIRTIO_SCSI_S_ABORTED,
	[SCSI_RESET] = VIRTIO_SCSI_S_RESET,
};

volatile uint16_t *virtio_scsi_note_of(struct scsi_task *task)
{
	const struct vq_request *request = &container_of(task, struct command, task)->request;

	return &request->vq->config.records->entries[request->head].note;
}

/* For sense data, or a response in several pieces. */
static COLD void respond_in_full(struct command *command, uint32_t sense_bytes,
				 uint32_t residual_bytes, uint32_t verdict)
{
	const struct response_head head = { sense_bytes, residual_bytes, verdict };

	io_vec_write(&command->response, 0, &head, sizeof(head));
	io_vec_write(&command->response, sizeof(head), command->task.sense, sense_bytes);
}

static inline void respond(struct command *command, uint8_t response, uint8_t status,
			   uint32_t sense_bytes, uint32_t residual_bytes)
{
	uint32_t written_bytes = command->request.writable_bytes;
	uint32_t verdict = status << 16 | response << 24;

	if (likely(command->response.count == 1 && !sense_bytes))
		*(struct response_head *)command->response.iov->iov_base =
			(struct response_head){ 0, residual_bytes, verdict };
	else
		respond_in_full(command, sense_bytes, residual_bytes, verdict);
	if (unlikely(residual_bytes))
		written_bytes -= MIN(residual_bytes, written_bytes - RESPONSE_BYTES);
	vq_complete(&command->request, written_bytes);
}

static __attribute__((noinline)) void finish_otherwise(struct command *command)
{
	const struct scsi_task *task = &command->task;

	if (task->outcome == SCSI_CANCELLED)
		vq_put_back(&command->request);
	else
		respond(command, responses[task->outcome], task->status, task->sense_bytes,
			task->residual_bytes);
}

static void finish(struct scsi_task *task)
{
	struct command *command = container_of(task, struct command, task);

	if (likely(task->outcome == SCSI_COMPLETED && !task->status && !task->sense_bytes &&
		   !task->residual_bytes))
		respond(command, VIRTIO_SCSI_S_OK, 0, 0, 0);
	else
		finish_otherwise(command);
}

static inline size_t header_bytes(bool with_pi)
{
	return with_pi ? sizeof(struct virtio_scsi_cmd_req_pi) : sizeof(struct virtio_scsi_cmd_req);
}

/* Copies what we use of the header. Returns how many bytes of tuples the command has. */
static inline uint32_t read_header(struct command *command, bool with_pi, uint8_t address[8])
{
	struct scsi_task *task = &command->task;
	const struct virtio_scsi_cmd_req_pi *header =
		vq_take_header(&command->request, &command->spare_header, header_bytes(with_pi));
	uint32_t pi_bytes = 0;

	/* The two forms differ only in the lengths before the CDB. */
	memcpy(address, header->lun, sizeof(header->lun));
	task->tag = header->tag;
	memcpy(task->cdb, (const uint8_t *)header + header_bytes(with_pi) - sizeof(header->cdb),
	       sizeof(task->cdb));
	if (with_pi)
		pi_bytes = task->direction == SCSI_TO_DEVICE ? header->pi_bytesout
							     : header->pi_bytesin;
	vq_header_copied();
	return pi_bytes;
}

/* Readable: header, tuples, data. Writable: response, tuples, data. */
static inline __attribute__((always_inline)) void
start_command(struct command *command, struct scsi_port *port, bool with_pi)
{
	struct vq_request *request = &command->request;
	uint32_t out_bytes = request->readable_bytes - header_bytes(with_pi);
	uint32_t in_bytes = request->writable_bytes - RESPONSE_BYTES;
	struct scsi_task *task = &command->task;
	unsigned target, lun;
	uint8_t address[8];
	uint32_t pi_bytes;

	if (unlikely(request->readable_bytes < header_bytes(with_pi) ||
		     request->writable_bytes < RESPONSE_BYTES)) {
		vq_reject(request, "a command is too short for its header or its response");
		return;
	}
	task->direction = out_bytes ? SCSI_TO_DEVICE : in_bytes ? SCSI_FROM_DEVICE : SCSI_NO_DATA;
	pi_bytes = read_header(command, with_pi, address);
	if (unlikely((out_bytes && in_bytes) || pi_bytes > out_bytes + in_bytes)) {
		log_warning("%s: a command failed: it has data both ways, or more tuples than data",
			    request->vq->config.name);
		ctrlr_count_failure(request->vq);
		vq_take(request, out_bytes);
		command->response = vq_take(request, RESPONSE_BYTES);
		respond(command, VIRTIO_SCSI_S_FAILURE, 0, 0, out_bytes + in_bytes);
		return;
	}
	if (!out_bytes)
		command->response = vq_take(request, RESPONSE_BYTES);
	task->pi = vq_take(request, pi_bytes);
	task->data = vq_take_rest(request, out_bytes ? request->writable : request->end,
				  out_bytes + in_bytes - pi_bytes);
	if (out_bytes)
		command->response = vq_take(request, RESPONSE_BYTES);

	task->done = finish;
	if (unlikely(!virtio_scsi_decode_lun(address, &target, &lun)))
		respond(command, VIRTIO_SCSI_S_BAD_TARGET, 0, 0, task->data.bytes);
	else if (scsi_execute(port, target, lun, task))
		finish(task);
}

static void start_commands(struct vq *vq, struct vq_request *const *requests, unsigned count)
{
	struct scsi_port *port = scsi_ctrlr_of(vq->config.device)->port;

	for (struct vq_request *const *end = requests + count; requests < end; requests++) {
		struct command *command = container_of(*requests, struct command, request);

		/* With a constant, the compiler drops all that concerns the other form. */
		if (vq_has_feature(vq, VIRTIO_SCSI_F_T10_PI))
			start_command(command, port, true);
		else
			start_command(command, port, false);
	}
}

static void cancel_command(struct vq_request *request)
{
	scsi_cancel(&container_of(request, struct command, request)->task);
}

static void fail_command(struct vq_request *request)
{
	struct command *command = container_of(request, struct command, request);

	if (request->writable_bytes < RESPONSE_BYTES) {
		vq_reject(request, "a command is too short for its response");
		return;
	}
	ctrlr_count_failure(request->vq);
	request->next = request->writable;
	command->response = vq_take(request, RESPONSE_BYTES);
	respond(command, VIRTIO_SCSI_S_FAILURE, 0, 0, request->writable_bytes - RESPONSE_BYTES);
}

const struct vq_handler virtio_scsi_command_handler = {
	.request_bytes = sizeof(struct command),
	.start = start_commands,
	.cancel = cancel_command,
	.fail_request = fail_command,
};

/* The model's registers, queues and life cycle. */
#include "nvme_model.h"

#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "iommu_model.h"

#define BAR_BYTES 0x4000
#define UNRUNG	  UINT32_MAX /* what a doorbell holds once the model has seen it */
#define NAP_US	  100

enum {
	CAP,
	CAP_HIGH,
	VS,
	INTMS,
	CC = 5,
	CSTS = 7,
	AQA = 9,
	ASQ,
	ASQ_HIGH,
	ACQ,
	ACQ_HIGH,
	CRTO = 26
};

static struct nvme_model *models[8];

static struct nvme_model *lock(struct nvme_function *function)
{
	struct nvme_model *model = container_of(function, struct nvme_model, function);

	pthread_mutex_lock(&model->lock);
	return model;
}

static void unlock(struct nvme_model *model)
{
	pthread_mutex_unlock(&model->lock);
}

bool model_check(struct nvme_model *model, bool holds, const char *rule)
{
	if (!holds) {
		fprintf(stderr, "the driver broke the model's rule: %s\n", rule);
		model->counts.violations++;
	}
	return holds;
}

void *model_reach(struct nvme_model *model, uint64_t iova, size_t bytes)
{
	void *mapped = iommu_model_translate(iova, bytes);

	return model_require(model, model->bus_master && mapped) ? mapped : NULL;
}

/* ---- Queues ---- */

static uint32_t take_doorbell(struct nvme_model *model, unsigned index)
{
	size_t offset = 0x1000 + ((size_t)index << (2 + model->config.doorbell_shift));

	return atomic_exchange((_Atomic uint32_t *)(model->bar->start + offset), UNRUNG);
}

static void follow_cq_doorbell(struct nvme_model *model, unsigned queue)
{
	struct model_ring *cq = &model->cq[queue];
	uint32_t head = take_doorbell(model, 2 * queue + 1);

	if (head == UNRUNG || !model_require(model, head < cq->entries))
		return;
	model_require(model, (head + cq->entries - cq->head) % cq->entries <=
				     (cq->tail + cq->entries - cq->head) % cq->entries);
	cq->head = head;
	model->counts.cq_doorbells += queue != 0;
}

void model_post(struct nvme_model *model, unsigned queue, uint16_t id, uint16_t status,
		uint32_t result)
{
	struct model_ring *cq = &model->cq[queue];
	uint16_t *entry = model_reach(model, cq->iova + cq->tail * 16, 16);

	follow_cq_doorbell(model, queue);
	if (!entry || !model_require(model, (cq->tail + 1) % cq->entries != cq->head))
		return;
	memcpy(entry, (uint16_t[]){ result, result >> 16, 0, 0, model->sq[queue].head, queue, id },
	       14);
	atomic_store((_Atomic uint16_t *)&entry[7], status << 1 | cq->phase);
	cq->tail = (cq->tail + 1) % cq->entries;
	cq->phase ^= cq->tail == 0;
}

static bool use_up(_Atomic unsigned *count)
{
	return *count && (*count)--;
}

static void accept_command(struct nvme_model *model, unsigned queue, const uint32_t *dword)
{
	struct model_command *command = &model->pending[model->pending_count];

	model_require(model, !(dword[0] & 0x3f00) && !dword[2] && !dword[3] && !dword[13]);
	if (queue == 0) {
		if (!use_up(&model->faults.admin_losses))
			model_execute_admin(model, dword);
		return;
	}
	for (const struct model_command *other = model->pending; other < command; other++)
		model_require(model,
			      other->queue != queue || other->dword[0] >> 16 != dword[0] >> 16);
	*command = (struct model_command){ .queue = queue, .lost = use_up(&model->faults.losses) };
	memcpy(command->dword, dword, 64);
	if (atomic_exchange(&model->faults.completes_twice, false)) {
		command->lost = true;
		model_post(model, queue, model->last_completed_id, 0, 0);
	}
	model->pending_count++;
	model->counts.fetched++;
}

static void fetch(struct nvme_model *model, unsigned queue)
{
	struct model_ring *sq = &model->sq[queue];
	uint32_t tail = take_doorbell(model, 2 * queue);

	follow_cq_doorbell(model, queue);
	if (tail == UNRUNG || !model_require(model, tail < sq->entries && tail != sq->head))
		return;
	model->counts.sq_doorbells += queue != 0;
	while (sq->head != tail) {
		const uint32_t *dword = model_reach(model, sq->iova + sq->head * 64, 64);

		sq->head = (sq->head + 1) % sq->entries;
		if (dword)
			accept_command(model, queue, dword);
	}
}

static void execute(struct nvme_model *model, const struct model_command *command)
{
	uint16_t status = use_up(&model->faults.failures) ? model->faults.failure_status
							  : model_execute_io(model, command->dword);

	model->counts.by_opcode[command->dword[0] & 0xff]++;
	model_post(model, command->queue, command->dword[0] >> 16, status, 0);
	model->last_completed_id = command->dword[0] >> 16;
	model->counts.executed++;
}

static void execute_pending(struct nvme_model *model)
{
	unsigned kept = 0;

	for (unsigned i = 0; i < model->pending_count; i++) {
		struct model_command *command = &model->pending[i];

		if (command->lost || (model->config.reorders && nrand48(model->random_state) % 2))
			model->pending[kept++] = *command;
		else
			execute(model, command);
	}
	model->pending_count = kept;
}

/* ---- States ---- */

static bool has_waited(const struct nvme_model *model)
{
	return monotonic_ns() - model->changed_ns >= model->config.ready_ms * NS_PER_MS;
}

static void forget_everything(struct nvme_model *model)
{
	/* A lost read is not dead: it lands at the last moment that it may. */
	for (unsigned i = 0; i < model->pending_count; i++)
		if (model->bus_master && (model->pending[i].dword[0] & 0xff) == 0x02)
			model_execute_io(model, model->pending[i].dword);
	for (unsigned i = 0; i < MODEL_NAMESPACES; i++)
		model_copy_store(&model->stores[i], false);
	memset(model->sq, 0, sizeof(model->sq));
	memset(model->cq, 0, sizeof(model->cq));
	model->pending_count = model->granted_queues = 0;
	model->wanted_events = model->event = model->unread_log = 0;
	model->event_command_id = -1;
	model->ready = model->shut_down = false;
	model->faults.fatal = false;
}

static void become_ready(struct nvme_model *model)
{
	const uint32_t *registers = model->registers;

	memset(model->bar->start + 0x1000, 0xff, BAR_BYTES - 0x1000);
	model->sq[0] = (struct model_ring){ .iova = model_qword(&registers[ASQ]),
					    .entries = (registers[AQA] & 0xfff) + 1 };
	model->cq[0] = (struct model_ring){ .iova = model_qword(&registers[ACQ]),
					    .entries = (registers[AQA] >> 16) + 1,
					    .phase = true };
	model->ready = true;
	model->counts.enables++;
}

static void shut_down(struct nvme_model *model)
{
	bool has_queues = false;

	for (unsigned i = 0; i < MODEL_NAMESPACES; i++)
		model_copy_store(&model->stores[i], true);
	for (unsigned queue = 1; queue < MODEL_QUEUES; queue++)
		has_queues |= model->cq[queue].entries != 0;
	model->counts.orderly_shutdowns += !has_queues;
	model->shut_down = true;
}

static void step(struct nvme_model *model)
{
	const struct model_faults *faults = &model->faults;
	bool enabled = model->registers[CC] & 1;

	if (enabled && !model->ready && has_waited(model) && !faults->ignores_enable)
		become_ready(model);
	if (!enabled && model->ready && has_waited(model) && !faults->ignores_disable)
		forget_everything(model);
	if (!enabled || !model->ready || faults->fatal || model->shut_down || !model->bus_master)
		return;
	if (model->registers[CC] & 0xc000) {
		if (has_waited(model) && !faults->ignores_shutdown)
			shut_down(model);
		return;
	}
	for (unsigned queue = 0; queue < MODEL_QUEUES; queue++)
		if (model->sq[queue].entries)
			fetch(model, queue);
	if (!faults->stalls)
		execute_pending(model);
	if (model->event && model->event_command_id >= 0 && !model->unread_log) {
		model_post(model, 0, model->event_command_id, 0, model->event);
		model->unread_log = model->event >> 16;
		model->event_command_id = -1;
		model->event = 0;
	}
}

void nvme_model_step(struct nvme_model *model)
{
	lock(&model->function);
	if (!model->removed)
		step(model);
	unlock(model);
}

static void *run(void *arg)
{
	struct nvme_model *model = arg;

	while (!model->stopping) {
		nvme_model_step(model);
		usleep(NAP_US);
	}
	return NULL;
}

/* ---- The PCI function ---- */

static uint32_t read_register(struct nvme_function *function, unsigned offset)
{
	struct nvme_model *model = lock(function);
	uint32_t value;

	model_require(model, offset % 4 == 0);
	model_require(model,
		      offset <= 4 * ACQ_HIGH || (offset == 4 * CRTO && model->config.ready_units));
	model_require(model, offset != 4 * CSTS || monotonic_ns() >= model->deaf_until_ns);
	model->registers[CSTS] = model->ready | model->faults.fatal << 1 | model->shut_down << 3;
	value = model->registers[offset / 4];
	if ((offset == 4 * CSTS && use_up(&model->faults.absent_reads)) || model->removed ||
	    model->memory_disabled)
		value = UINT32_MAX;
	unlock(model);
	return value;
}

static void check_configuration(struct nvme_model *model, uint32_t value)
{
	const uint32_t *registers = model->registers;

	if (value & 1 && !(registers[CC] & 1)) {
		model_require(model, !model->ready && model->bus_master && value == 0x00460001);
		model_require(model, (registers[ASQ] | registers[ACQ]) % 4096 == 0);
	} else if (!(value & 1) && registers[CC] & 1) {
		model_require(model, model->ready || model->faults.ignores_enable);
		model->deaf_until_ns = monotonic_ns() + model->config.deaf_ms * NS_PER_MS;
	}
	if (value != registers[CC])
		model->changed_ns = monotonic_ns();
}

static void write_register(struct nvme_function *function, unsigned offset, uint32_t value)
{
	struct nvme_model *model = lock(function);
	unsigned index = offset / 4;

	if (!model->removed && !model->memory_disabled) {
		model_require(model, offset % 4 == 0 && index <= ACQ_HIGH);
		if (index == CC)
			check_configuration(model, value);
		else if (index != INTMS)
			model_require(model,
				      index >= AQA && !model->ready && !(model->registers[CC] & 1));
		model->registers[index] = value;
	}
	unlock(model);
}

static bool is_wanted_back(struct nvme_function *function)
{
	return container_of(function, struct nvme_model, function)->faults.wanted_back;
}

static void enable_memory(struct nvme_function *function)
{
	struct nvme_model *model = lock(function);

	if (!model->faults.absent_reads)
		model->memory_disabled = false;
	unlock(model);
}

static bool set_bus_master(struct nvme_function *function, bool on)
{
	struct nvme_model *model = lock(function);
	bool obeys = !model->faults.ignores_bus_master;

	/* The commands that it still has would reach memory again. */
	model_require(model, !on || !model->ready);
	if (obeys)
		model->bus_master = on;
	unlock(model);
	return obeys;
}

static bool reset_function(struct nvme_function *function)
{
	struct nvme_model *model = lock(function);
	bool obeys = !model->removed && !model->faults.ignores_function_reset;

	if (obeys) {
		forget_everything(model);
		model->registers[CC] = 0;
	}
	model->counts.function_resets++;
	unlock(model);
	return obeys;
}

static void close_function(struct nvme_function *function)
{
	struct nvme_model *model = container_of(function, struct nvme_model, function);

	model->stopping = true;
	pthread_join(model->thread, NULL);
	model_require(model, !model->bus_master);
	forget_everything(model);
	shared_map_close(model->bar);
	close(model->bar_fd);
	iommu_model_leave();
	model->counts.open = false;
}

static const struct nvme_function_ops ops = {
	.read = read_register,
	.write = write_register,
	.is_wanted_back = is_wanted_back,
	.enable_memory = enable_memory,
	.set_bus_master = set_bus_master,
	.reset = reset_function,
	.close = close_function,
};

/* ---- For tests ---- */

struct nvme_function *nvme_model_open(const char *address, struct error *error)
{
	struct nvme_model *model = models[strtoul(address, NULL, 10)];
	const struct model_config *config = &model->config;

	if (model->removed) {
		error_set(error, "There is no drive there.");
		return NULL;
	}
	if (iommu_model_join(error))
		return NULL;
	model->bar_fd = memfd_create("bar", MFD_CLOEXEC);
	if (ftruncate(model->bar_fd, BAR_BYTES))
		abort();
	model->bar = shared_map_open_device(model->bar_fd, 0, BAR_BYTES, error);
	model->function = (struct nvme_function){
		&ops, model->bar->start, BAR_BYTES, config->vendor_id, config->device_id, -1
	};
	model->registers[CAP] = (config->queue_entries - 1) | 1 << 16 | 1 << 24;
	model->registers[CAP_HIGH] = config->doorbell_shift | (1 ^ config->command_sets) << 5 |
				     (config->ready_units != 0) << 27 |
				     config->min_page_shift << 16 | config->min_page_shift << 20;
	model->registers[CRTO] = config->ready_units;
	model->registers[VS] = config->version_1_0 ? 0x10000 : 0x10400;
	model->registers[CC] = config->left_starting;
	model->changed_ns = monotonic_ns();
	model->stopping = false;
	model->counts.open = true;
	pthread_create(&model->thread, NULL, run, model);
	pthread_setname_np(model->thread, "model");
	return &model->function;
}

struct nvme_model *nvme_model_create(const struct model_config *config)
{
	struct nvme_model *model = xalloc(sizeof(*model));
	unsigned index = 0;

	while (models[index])
		index++;
	models[index] = model;
	snprintf(model->address, sizeof(model->address), "%hu", (unsigned short)index);
	model->config = *config;
	model->config.queue_entries = config->queue_entries ?: 256;
	model->config.queues = config->queues ?: MODEL_QUEUES - 1;
	model->event_command_id = -1;
	model->power_cycles = 1;
	pthread_mutex_init(&model->lock, NULL);
	for (unsigned i = 0; i < MODEL_NAMESPACES; i++) {
		struct model_store *store = &model->stores[i];

		store->cached = mem_reserve(MODEL_STORE_BYTES, NULL);
		store->medium = mem_reserve(MODEL_STORE_BYTES, NULL);
		memset(store->cached + MODEL_DATA_BYTES, 0xff, MODEL_DATA_BYTES / 64);
		memset(store->medium + MODEL_DATA_BYTES, 0xff, MODEL_DATA_BYTES / 64);
	}
	return model;
}

void nvme_model_free(struct nvme_model *model)
{
	assert(!model->counts.open);
	models[strtoul(model->address, NULL, 10)] = NULL;
	for (unsigned i = 0; i < MODEL_NAMESPACES; i++) {
		mem_unreserve(model->stores[i].cached, MODEL_STORE_BYTES);
		mem_unreserve(model->stores[i].medium, MODEL_STORE_BYTES);
	}
	free(model);
}

void nvme_model_remove(struct nvme_model *model)
{
	lock(&model->function);
	model->removed = true;
	model->bus_master = false;
	if (ftruncate(model->bar_fd, 0))
		abort();
	unlock(model);
}

void nvme_model_insert(struct nvme_model *model)
{
	assert(!model->counts.open);
	model->removed = false;
	model->power_cycles++;
}

void nvme_model_reset_link(struct nvme_model *model, bool cycles_power)
{
	lock(&model->function);
	model->bus_master = false;
	model->memory_disabled = true;
	forget_everything(model);
	model->registers[CC] = 0;
	model->power_cycles += cycles_power;
	unlock(model);
}

void nvme_model_change_namespace(struct nvme_model *model, unsigned index,
				 const struct model_namespace *ns, bool announce)
{
	lock(&model->function);
	model->config.namespaces[index] = *ns;
	if (announce && model->wanted_events & 0x100)
		model->event = 0x040002;
	unlock(model);
}

void nvme_model_warn_of_health(struct nvme_model *model)
{
	lock(&model->function);
	if (model->wanted_events & 0x04)
		model->event = 0x020001;
	unlock(model);
}

void nvme_model_report_error(struct nvme_model *model, uint8_t kind)
{
	lock(&model->function);
	model->event = 0x010000 | kind << 8;
	unlock(model);
}

bool nvme_model_medium_has(struct nvme_model *model, unsigned index, uint64_t offset,
			   const void *data, size_t bytes)
{
	bool has;

	lock(&model->function);
	has = memcmp(model->stores[index].medium + offset, data, bytes) == 0;
	unlock(model);
	return has;
}

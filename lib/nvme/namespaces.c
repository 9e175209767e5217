/* Finding a controller's namespaces, and following their changes. */
#include <stdlib.h>
#include <string.h>

#include "controller.h"

#define VERSION_1_3	    0x10300
#define MAX_NAMESPACES	    4096
#define PI_BYTES	    8
#define MIN_BLOCK_SHIFT	    9
#define MAX_BLOCK_SHIFT	    12
#define VENDOR_STRIPE_BYTE  3
#define MAX_STRIPE_EXPONENT 16

struct nvme_channel *nvme_channel(struct nvme_namespace *ns, unsigned reactor)
{
	return &ns->channels[reactor];
}

struct nvme_namespace *nvme_next_namespace(struct nvme_controller *controller,
					   struct nvme_namespace *previous)
{
	return previous ? TAILQ_NEXT(previous, link) : TAILQ_FIRST(&controller->namespaces);
}

/* ---- Decoding ---- */

/* Of the identifiers that a namespace has, the one of the highest type counts. */
static void offer_identifier(struct nvme_namespace *ns, uint8_t type, const uint8_t *identifier)
{
	uint8_t *own = type == NVME_NIDT_EUI64	 ? ns->eui64
		       : type == NVME_NIDT_NGUID ? ns->nguid
						 : ns->uuid;
	size_t bytes = type == NVME_NIDT_EUI64 ? sizeof(ns->eui64) : sizeof(ns->uuid);
	struct nvme_format *format = &ns->format;

	if (!type || is_zero(identifier, bytes) || !is_zero(own, bytes))
		return;
	memcpy(own, identifier, bytes);
	if (type > format->identifier_type) {
		format->identifier_type = type;
		memcpy(format->identifier, identifier, bytes);
	}
}

/* Each is a type, a length, two reserved bytes and a value, with no alignment. */
static void decode_descriptors(struct nvme_namespace *ns, const uint8_t *page)
{
	const size_t header_bytes = sizeof(struct nvme_ns_id_desc);

	for (size_t at = 0; at + header_bytes + NVME_NIDT_UUID_LEN <= PAGE_BYTES && page[at + 1];
	     at += header_bytes + page[at + 1]) {
		const uint8_t type = page[at], *value = page + at + header_bytes;

		if (type <= NVME_NIDT_UUID)
			offer_identifier(ns, type, value);
		else if (type == NVME_NIDT_CSI && *value != NVME_CSI_NVM)
			error_set(&ns->refusal,
				  "It has command set %u (zoned or key-value), and not NVM.",
				  *value);
	}
}

static int decode_format(struct nvme_format *format, const struct nvme_id_ns *identity,
			 bool is_fabric, struct error *error)
{
	unsigned index =
		(identity->flbas & NVME_NS_FLBAS_LOWER_MASK) |
		(identity->nlbaf < 16 ? 0 : identity->flbas & NVME_NS_FLBAS_HIGHER_MASK) >> 1;
	const struct nvme_lbaf *layout = &identity->lbaf[index];
	unsigned pi_type = identity->dps & NVME_NS_DPS_PI_MASK;

	if (index > identity->nlbaf || layout->ds < MIN_BLOCK_SHIFT || layout->ds > MAX_BLOCK_SHIFT)
		return fail(error, ENOTSUP,
			    "Its blocks are not of 512 to 4096 bytes. Format it with such blocks.");
	format->block_shift = layout->ds;
	if (identity->nsze > (uint64_t)INT64_MAX >> layout->ds)
		return fail(error, ENOTSUP, "It claims to have 8 EiB or more.");
	if (layout->ms == 0)
		return 0;
	if (is_fabric)
		return fail(error, ENOTSUP,
			    "Its blocks have metadata, which vscsid does not carry over TCP. "
			    "Format it with none.");
	if (identity->flbas & NVME_NS_FLBAS_META_EXT)
		return fail(error, ENOTSUP,
			    "Its metadata is interleaved with the data. Format it with separate "
			    "metadata (nvme format --ms=0), or with none.");
	if (layout->ms != PI_BYTES || (pi_type != 1 && pi_type != 3))
		return fail(error, ENOTSUP,
			    "It has %u bytes of metadata with protection type %u. Format it with 8 "
			    "bytes and type 1 or 3, or with no metadata.",
			    layout->ms, pi_type);
	format->pi_type = pi_type;
	return 0;
}

static uint32_t largest_power_of_two_dividing(uint32_t value)
{
	return value & -value;
}

static uint32_t decode_boundary(const struct nvme_controller *controller,
				const struct nvme_id_ns *identity, unsigned block_shift)
{
	unsigned exponent = controller->identity.vs[VENDOR_STRIPE_BYTE];

	if (identity->noiob || !(controller->quirks & NVME_QUIRK_VENDOR_STRIPE) || exponent == 0 ||
	    exponent > MAX_STRIPE_EXPONENT)
		return identity->noiob;
	return PAGE_BYTES << exponent >> block_shift;
}

/* A power of two, such that an aligned write of that size crosses no boundary and is never cut. */
static uint32_t decode_atomic_blocks(const struct nvme_controller *controller,
				     const struct nvme_id_ns *identity,
				     const struct nvme_namespace *ns)
{
	bool own = identity->nsfeat & NVME_NS_FEAT_NATOMIC;
	/* Not the controller's AWUPF: it counts blocks, but does not say of which format. */
	uint32_t promised = own ? identity->nawupf + 1 : 1;
	uint32_t edges = BIT(31 - __builtin_clz(promised)) | ns->boundary_blocks |
			 controller->info.max_transfer_bytes >> ns->format.block_shift;

	if (own && identity->nabspf)
		edges |= (identity->nabspf + 1) | identity->nabo;
	return largest_power_of_two_dividing(edges);
}

static void decode(struct nvme_namespace *ns, const struct nvme_controller *controller,
		   const struct nvme_id_ns *identity)
{
	bool has_hints = identity->nsfeat & NVME_NS_FEAT_IO_OPT;

	ns->nblocks = identity->nsze;
	ns->ana_group = controller->info.reports_ana ? identity->anagrpid : 0;
	if (!ns->nblocks)
		return;
	ns->shared = identity->nmic & NVME_NS_NMIC_SHARED;
	if (controller->identity.oncs & NVME_CTRL_ONCS_RESERVATIONS)
		ns->reservation_capabilities = identity->rescap;
	offer_identifier(ns, NVME_NIDT_EUI64, identity->eui64);
	offer_identifier(ns, NVME_NIDT_NGUID, identity->nguid);
	if (decode_format(&ns->format, identity, controller->transport->is_fabric, &ns->refusal))
		return;
	ns->read_only = identity->nsattr & NVME_NS_NSATTR_WRITE_PROTECTED;
	ns->zeroes_can_deallocate =
		identity->dlfeat & NVME_NS_DLFEAT_WRITE_ZEROES &&
		(identity->dlfeat & NVME_NS_DLFEAT_RB) == NVME_NS_DLFEAT_RB_ALL_0S;
	ns->deallocate_granularity_blocks = has_hints ? identity->npdg + 1 : 1;
	ns->boundary_blocks = decode_boundary(controller, identity, ns->format.block_shift);
	ns->atomic_blocks = decode_atomic_blocks(controller, identity, ns);
	/* File systems take a physical block to be written whole. */
	ns->physical_blocks = largest_power_of_two_dividing(ns->atomic_blocks |
							    (has_hints ? identity->npwg + 1 : 1));
}

/* Leaves `nblocks` 0 if the namespace is not active, or if ANA hides it: then it has a group. */
static int identify(struct nvme_controller *controller, struct nvme_namespace *found,
		    struct error *error)
{
	const void *page = controller->admin.buffer;
	int rc = nvme_identify(controller, NVME_IDENTIFY_CNS_NS, found->id, error);

	if (rc)
		return rc == -ENXIO ? 0 : rc;
	decode(found, controller, page);
	if (!found->nblocks || controller->info.version < VERSION_1_3 ||
	    !nvme_has_modern_identify(controller) ||
	    controller->quirks & NVME_QUIRK_NO_DESCRIPTOR_LIST)
		return 0;
	rc = nvme_identify(controller, NVME_IDENTIFY_CNS_NS_DESC_LIST, found->id, error);
	if (rc == 0)
		decode_descriptors(found, page);
	if (rc == -ENXIO)
		found->nblocks = found->ana_group = 0;
	return rc == -ENXIO || rc == -ENOTSUP ? 0 : rc;
}

/* ---- Scanning ---- */

static void add(struct nvme_controller *controller, const struct nvme_namespace *found)
{
	struct nvme_namespace *ns = xalloc(sizeof(*ns));

	*ns = *found;
	ns->ana_state = controller->info.reports_ana ? NVME_ANA_STATE_INACCESSIBLE
						     : NVME_ANA_STATE_OPTIMIZED;
	ns->channels = xalloc(reactor_count() * sizeof(*ns->channels));
	for (unsigned i = 0; i < reactor_count(); i++)
		nvme_channel_init(&ns->channels[i], ns, i,
				  controller->queues[i % controller->info.queue_count]);
	TAILQ_INSERT_TAIL(&controller->namespaces, ns, link);
}

/* Nobody has had cause to submit to it, so no reactor reads it. */
static void reveal(struct nvme_namespace *hidden, struct nvme_namespace *found)
{
	found->ana_state = hidden->ana_state;
	found->user = hidden->user;
	found->channels = hidden->channels;
	found->link = hidden->link;
	*hidden = *found;
}

static void merge(struct nvme_controller *controller, struct nvme_namespace *found)
{
	struct nvme_namespace *known;

	TAILQ_FOREACH(known, &controller->namespaces, link) {
		if (known->id != found->id || known->gone)
			continue;
		if (!found->nblocks && found->ana_group)
			return;
		if (!known->nblocks && found->nblocks) {
			reveal(known, found);
			return;
		}
		if (found->nblocks && found->nblocks >= known->nblocks &&
		    !memcmp(&known->format, &found->format, sizeof(known->format)) &&
		    !strcmp(known->refusal.text, found->refusal.text)) {
			known->nblocks = found->nblocks;
			return;
		}
		known->gone = true;
	}
	if (found->nblocks || found->ana_group)
		add(controller, found);
}

/* Returns how many IDs may be active, or -errno. */
static int list_ids(struct nvme_controller *controller, uint32_t *ids, struct error *error)
{
	const struct nvme_ns_list *list = controller->admin.buffer;
	uint32_t count = 0, last = 0;

	while (nvme_has_modern_identify(controller)) {
		int rc = nvme_identify(controller, NVME_IDENTIFY_CNS_NS_ACTIVE_LIST, last, error);

		if (rc == -ENOTSUP)
			break;
		if (rc)
			return rc;
		for (unsigned i = 0; i < ARRAY_SIZE(list->ns); i++) {
			if (list->ns[i] <= last || count == MAX_NAMESPACES)
				return count;
			last = ids[count++] = list->ns[i];
		}
	}
	/* An old drive has no list. */
	while (last < controller->identity.nn && count < MAX_NAMESPACES)
		ids[count++] = ++last;
	return count;
}

static void release(struct nvme_controller *controller, struct nvme_namespace *ns)
{
	TAILQ_REMOVE(&controller->namespaces, ns, link);
	free(ns->channels);
	free(ns);
}

static void drop_unlisted(struct nvme_controller *controller, const uint32_t *ids, int count)
{
	for (struct nvme_namespace *known = TAILQ_FIRST(&controller->namespaces), *next; known;
	     known = next) {
		int i = 0;

		next = TAILQ_NEXT(known, link);
		while (i < count && ids[i] != known->id)
			i++;
		if (i == count)
			known->gone = true;
		if (known->gone && !known->user)
			release(controller, known);
	}
}

int nvme_scan_namespaces(struct nvme_controller *controller, struct error *error)
{
	uint32_t *ids = xalloc(MAX_NAMESPACES * sizeof(*ids));
	int count = list_ids(controller, ids, error);
	int rc = MIN(count, 0);

	if (rc == 0)
		drop_unlisted(controller, ids, count);
	/* One that cannot be identified stays as it was. */
	for (int i = 0; i < count && rc != -EIO; i++) {
		struct nvme_namespace found = { .id = ids[i] };
		int failure = identify(controller, &found, error);

		if (failure)
			rc = failure;
		else
			merge(controller, &found);
	}
	free(ids);
	return rc;
}

void nvme_free_namespaces(struct nvme_controller *controller)
{
	for (struct nvme_namespace *ns = TAILQ_FIRST(&controller->namespaces), *next; ns;
	     ns = next) {
		next = TAILQ_NEXT(ns, link);
		release(controller, ns);
	}
}

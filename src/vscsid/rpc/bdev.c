/* Listings of all block devices. */
#include "config/config.h"
#include "qos.h"
#include "vscsi/bdev/identity.h"

static void add_io_types(const struct bdev *bdev, json_object *types)
{
	rpc_add_bool(types, "read", true);
	rpc_add_bool(types, "write", !bdev->read_only);
	rpc_add_bool(types, "unmap", !bdev->read_only && bdev->can_unmap);
	rpc_add_bool(types, "flush", true);
	rpc_add_bool(types, "reset", true);
	rpc_add_bool(types, "nvme_admin", false);
	rpc_add_bool(types, "nvme_io", false);
	rpc_add_bool(types, "write_zeroes", !bdev->read_only);
	rpc_add_bool(types, "compare", true);
	rpc_add_bool(types, "compare_and_write",
		     !bdev->read_only && bdev->compare != BDEV_COMPARE_NEVER);
	rpc_add_bool(types, "copy", !bdev->read_only);
}

static void add_state(struct bdev *bdev, json_object *entry)
{
	struct bdev_condition condition = bdev_condition(bdev);

	rpc_add_string(entry, "state", bdev_state_name(condition.state));
	if (condition.source == bdev)
		rpc_add_string(entry, "reason", condition.reason);
	else
		rpc_add_format(entry, "reason", "Under it, '%s': %s", condition.source->name,
			       condition.reason);
}

static void add_bases(struct bdev *bdev, json_object *names)
{
	const struct bdev *base;

	for (unsigned i = 0; (base = bdev_base(bdev, i)); i++)
		rpc_add_string(names, NULL, base->name);
}

static void describe(struct bdev *bdev, json_object *entry)
{
	struct error why;

	rpc_add_string(entry, "name", bdev->name);
	add_state(bdev, entry);
	if (bdev->alias)
		rpc_add_string(rpc_add_array(entry, "aliases"), NULL, bdev->alias);
	else
		rpc_add_uuid(rpc_add_array(entry, "aliases"), NULL, bdev->uuid);
	rpc_add_string(entry, "product_name", bdev_product_name(bdev));
	rpc_add_number(entry, "block_size", bdev->block_size);
	rpc_add_number(entry, "physical_block_size", bdev->physical_block_size ?: bdev->block_size);
	rpc_add_number(entry, "num_blocks", bdev->nblocks);
	rpc_add_uuid(entry, "uuid", bdev->uuid);
	if (bdev->numa_node >= 0)
		rpc_add_number(entry, "numa_id", bdev->numa_node);
	if (bdev->pi_type) {
		rpc_add_number(entry, "md_size", BDEV_PI_BYTES);
		rpc_add_bool(entry, "md_interleave", false);
		rpc_add_number(entry, "dif_type", bdev->pi_type);
	}
	if (bdev_base(bdev, 0))
		add_bases(bdev, rpc_add_array(entry, "stacked_on"));
	qos_describe(bdev, entry);
	rpc_add(entry, "full_timeout_sec", json_object_new_int(bdev_full_timeout(bdev)));
	rpc_add_bool(entry, "claimed", bdev->holder);
	if (bdev->holder)
		rpc_add_format(entry, "claimed_by", "%s '%s'", bdev->holder->kind,
			       bdev->holder->name);
	if (bdev_is_stale(bdev, &why))
		rpc_add_string(entry, "stale", why.text);
	rpc_add_bool(entry, "zoned", false);
	add_io_types(bdev, rpc_add_object(entry, "supported_io_types"));
	device_describe(bdev, rpc_add_object(entry, "driver_specific"));
}

/* As it was when it was last served, if it ever was. */
static void describe_waiting(const struct declared_disk *disk, json_object *entry)
{
	const struct disk_record *record = disk->record;
	const struct config_entry *maker = disk->maker;
	json_object *aliases;

	rpc_add_string(entry, "name", disk->name);
	rpc_add_string(entry, "state", disk_waiting_state(disk));
	rpc_add_string(entry, "reason", disk_waiting_reason(disk).text);
	aliases = rpc_add_array(entry, "aliases");
	rpc_add_string(entry, "product_name", maker->kind->product);
	rpc_add_number(entry, "block_size", record ? record->block_size : 0);
	rpc_add_number(entry, "num_blocks", record ? record->nblocks : 0);
	if (disk->alias)
		rpc_add_string(aliases, NULL, disk->alias);
	else if (record)
		rpc_add_uuid(aliases, NULL, record->uuid);
	if (record)
		rpc_add_uuid(entry, "uuid", record->uuid);
	if (maker->use_count)
		rpc_add_array(entry, "stacked_on");
	for (unsigned i = 0; i < maker->use_count; i++)
		rpc_add_string(rpc_member(entry, "stacked_on"), NULL, maker->uses[i].disk->name);
	rpc_add_object(entry, "driver_specific");
}

/* In the configuration's order, since the order in which disks open varies from start to start. */
static void list_all(json_object *list)
{
	for (struct declared_disk *disk = NULL; (disk = disk_next(disk));) {
		if (disk->bdev)
			describe(disk->bdev, rpc_add_object(list, NULL));
		else
			describe_waiting(disk, rpc_add_object(list, NULL));
	}
	/* Also list devices that are being created or deleted, and so have no entry. */
	for (struct bdev *bdev = NULL; (bdev = bdev_next(bdev));)
		if (!disk_maker(bdev->name))
			describe(bdev, rpc_add_object(list, NULL));
}

static int get_bdevs(struct rpc_call *call)
{
	uint64_t timeout_ns = rpc_number(call->params, "timeout") * NS_PER_MS;
	uint64_t deadline_ns = monotonic_ns() + timeout_ns;
	const char *name = rpc_string(call->params, "name");
	struct declared_disk *waiting;
	struct bdev *bdev;

	call->result = json_object_new_array();
	if (!name) {
		list_all(call->result);
		return 0;
	}
	control_wait_deadline(&rpc_wait_key, bdev_find(name, NULL) || rpc_is_stopping(),
			      deadline_ns);
	bdev = device_find(name, &call->error);
	/* Whoever gives a time-out is waiting for a device to use. */
	waiting = timeout_ns ? NULL : disk_find_waiting(name);
	if (bdev)
		describe(bdev, rpc_add_object(call->result, NULL));
	else if (waiting)
		describe_waiting(waiting, rpc_add_object(call->result, NULL));
	return bdev || waiting ? 0 : -ENODEV;
}

static int wait_for_examine(struct rpc_call *call)
{
	config_await_settling();
	return 0;
}

static const struct rpc_handler handlers[] = {
	{ "bdev_get_bdevs", get_bdevs },
	{ "bdev_wait_for_examine", wait_for_examine },
};
RPC_REGISTER(handlers)

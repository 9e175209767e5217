/* A controller as a virtio-blk device. */
#include "device.h"

#include <stdio.h>
#include <stdlib.h>

#define MAX_DATA_SEGMENTS 126 /* so that a request fits QEMU's default ring without a table */

static uint64_t features(struct vhost_ctrlr *ctrlr)
{
	const struct blk_ctrlr *blk = blk_ctrlr_of(ctrlr);

	return BIT(VIRTIO_BLK_F_SEG_MAX) | BIT(VIRTIO_BLK_F_BLK_SIZE) | BIT(VIRTIO_BLK_F_TOPOLOGY) |
	       BIT(VIRTIO_BLK_F_MQ) | BIT(VIRTIO_BLK_F_FLUSH) |
	       (blk->read_only ? BIT(VIRTIO_BLK_F_RO) : BIT(VIRTIO_BLK_F_WRITE_ZEROES)) |
	       (blk->can_discard ? BIT(VIRTIO_BLK_F_DISCARD) : 0);
}

static const struct vq_handler *handler(unsigned queue)
{
	return &virtio_blk_handler;
}

static struct bdev *next_disk(struct vhost_ctrlr *ctrlr, const void **cursor)
{
	struct bdev *bdev = *cursor ? NULL : blk_ctrlr_of(ctrlr)->held;

	*cursor = bdev;
	return bdev;
}

static void read_config(struct vhost_ctrlr *ctrlr, uint8_t bytes[VHOST_CONFIG_BYTES])
{
	struct blk_ctrlr *blk = blk_ctrlr_of(ctrlr);
	const struct bdev *bdev = blk->serving;
	struct virtio_blk_config config = {
		.seg_max = MAX_DATA_SEGMENTS,
		.blk_size = blk->block_size,
		.num_queues = MAX_QUEUES,
		.max_discard_sectors = BLK_MAX_RANGE_SECTORS,
		.max_discard_seg = 1,
		.max_write_zeroes_sectors = BLK_MAX_RANGE_SECTORS,
		.max_write_zeroes_seg = 1,
	};

	if (bdev) {
		const struct bdev *shown = &blk->shown;
		uint32_t block_sectors = bdev->block_size / BLK_SECTOR_BYTES;

		config.capacity = bdev->nblocks * block_sectors;
		config.min_io_size = shown->physical_block_size / bdev->block_size;
		config.physical_block_exp = __builtin_ctz(config.min_io_size);
		config.alignment_offset = shown->aligned_lba;
		config.discard_sector_alignment = shown->unmap_granularity * block_sectors;
		config.write_zeroes_may_unmap = shown->can_unmap;
	}
	memcpy(bytes, &config, sizeof(config));
	blk->config_changed = false;
}

/* QEMU ignores this while the device is stopped, so it is said again after each start. */
static void announce_change(struct blk_ctrlr *blk)
{
	static const struct vhost_message change = { .header = { VHOST_BACKEND_CONFIG_CHANGE,
								 VHOST_FLAG_VERSION, 0 } };
	const struct session *session = blk->ctrlr.session;

	if (blk->config_changed && !blk->change_announced && session && session->resumed &&
	    session->backend_fd >= 0)
		blk->change_announced = vhost_send(session->backend_fd, &change);
}

static void note_change(struct bdev_holder *holder)
{
	struct blk_ctrlr *blk = container_of(holder, struct blk_ctrlr, holder);

	blk->config_changed = true;
	blk->change_announced = false;
	announce_change(blk);
}

static void check_block_size(const struct blk_ctrlr *blk)
{
	if (virtio_blk_hides_block_size(blk, blk->ctrlr.session->features))
		log_error("%s: the disk has %u-byte blocks, but the VM has not negotiated BLK_SIZE "
			  "and takes them to be 512 bytes. Its requests for part of a block will "
			  "fail. Give it a disk with 512-byte blocks",
			  blk->ctrlr.name, blk->block_size);
}

static void notify(struct vhost_ctrlr *ctrlr, enum device_event event)
{
	struct blk_ctrlr *blk = blk_ctrlr_of(ctrlr);

	if (event == DEVICE_RESUMING) {
		blk->change_announced = false;
		check_block_size(blk);
	} else if (event == DEVICE_RECONNECTED) {
		note_change(&blk->holder);
	} else if (event == DEVICE_TICK) {
		announce_change(blk);
	}
}

static bool is_drained(struct blk_ctrlr *blk)
{
	bool drained = true;

	/* Newer requests fail within their pass, so any that outlast one are on the device. */
	for (unsigned i = 0; i < MAX_QUEUES; i++) {
		struct vq *vq = ctrlr_vq(&blk->ctrlr, i);

		if (vq && !vq_is_idle(vq)) {
			vq_cancel_waiting(vq);
			drained = false;
		}
	}
	return drained;
}

static void let_go(struct bdev_holder *holder)
{
	struct blk_ctrlr *blk = container_of(holder, struct blk_ctrlr, holder);

	if (!atomic_exchange(&blk->serving, NULL))
		return;
	holder->replaced = NULL;
	note_change(holder);
	control_poll_until(is_drained(blk));
	blk->nblocks = blk->held->nblocks;
	bdev_release_unfenced(blk->user);
	blk->held = NULL;
	control_wake(blk);
}

static void evict(struct bdev_holder *holder)
{
	struct blk_ctrlr *blk = container_of(holder, struct blk_ctrlr, holder);

	if (blk->serving && blk->ctrlr.session)
		log_warning("%s: disk %s " BDEV_GONE_UNDER_VM, blk->ctrlr.name, blk->held->name);
	let_go(holder);
}

static void destroy(struct vhost_ctrlr *ctrlr)
{
	struct blk_ctrlr *blk = blk_ctrlr_of(ctrlr);

	control_wait(blk, !blk->attaching);
	let_go(&blk->holder);
	control_wait(blk, !blk->held);
	free(blk);
}

static const struct device_type blk_type = {
	.protocol_features = BIT(VHOST_PROTOCOL_CONFIG) | BIT(VHOST_PROTOCOL_BACKEND_REQ),
	.features = features,
	.handler = handler,
	.next_disk = next_disk,
	.read_config = read_config,
	.notify = notify,
	.destroy = destroy,
};

/* The field has room for 80 of the UUID's bits. Guests store it, so it must never change. */
static void make_serial(char serial[VIRTIO_BLK_ID_BYTES], const uuid_t uuid)
{
	char text[VIRTIO_BLK_ID_BYTES + 1];

	for (unsigned i = 0; i < VIRTIO_BLK_ID_BYTES / 2; i++)
		sprintf(text + 2 * i, "%02x", uuid[i] ^ (i < 6 ? uuid[i + 10] : 0));
	memcpy(serial, text, VIRTIO_BLK_ID_BYTES);
}

static void change_disk(struct bdev_holder *holder, struct bdev *successor)
{
	struct blk_ctrlr *blk = container_of(holder, struct blk_ctrlr, holder);

	bdev_user_move(blk->user, successor);
	blk->serving = blk->held = successor;
}

static void serve(struct blk_ctrlr *blk, struct bdev *bdev)
{
	if (!blk->ctrlr.session) {
		blk->read_only = blk->asked_read_only || bdev->read_only;
		blk->can_discard = bdev->can_unmap && !blk->read_only;
		blk->block_size = bdev->block_size;
	}
	if (!blk->serial_chosen)
		make_serial(blk->serial, bdev->uuid);
	blk->shown = *bdev;
	blk->holder.replaced = change_disk;
	blk->serving = blk->held = bdev;
}

struct vhost_ctrlr *vhost_blk_create(const char *name, const cpu_set_t *cpus, struct bdev *bdev,
				     bool read_only, struct error *error)
{
	struct blk_ctrlr *blk = xalloc(sizeof(*blk));

	blk->holder = (struct bdev_holder){ "the blk controller", blk->ctrlr.name,
					    .resized = note_change, .evict = evict };
	if (ctrlr_init(&blk->ctrlr, &blk_type, name, cpus, error) == 0)
		blk->user = bdev_hold_unfenced(bdev, &blk->holder, error);
	/* Again, as the name may have been taken during the wait. */
	if (!blk->user || ctrlr_init(&blk->ctrlr, &blk_type, name, cpus, error)) {
		if (blk->user)
			bdev_release_unfenced(blk->user);
		free(blk);
		return NULL;
	}
	blk->asked_read_only = read_only;
	serve(blk, bdev);
	ctrlr_publish(&blk->ctrlr);
	return &blk->ctrlr;
}

/* How the disk falls short of what the connected VM was told, or NULL. */
static const char *shortfall(const struct blk_ctrlr *blk, const struct bdev *bdev)
{
	if (bdev->block_size != blk->block_size)
		return "has another block size";
	if (bdev->nblocks < blk->nblocks)
		return "is smaller";
	if (bdev->read_only && !blk->read_only)
		return "is read-only";
	return blk->can_discard && !bdev->can_unmap ? "cannot discard" : NULL;
}

static int check_fit(const struct blk_ctrlr *blk, const struct bdev *bdev, struct error *error)
{
	const struct vhost_ctrlr *ctrlr = &blk->ctrlr;

	if (ctrlr->session && shortfall(blk, bdev))
		return fail(error, EINVAL,
			    "'%s' cannot replace the disk that the VM on '%s' knows: it %s. Stop "
			    "the VM, or unplug its device, first.",
			    bdev->name, ctrlr->name, shortfall(blk, bdev));
	return 0;
}

int vhost_blk_attach(struct vhost_ctrlr *ctrlr, struct bdev *bdev, const char *serial,
		     struct error *error)
{
	struct blk_ctrlr *blk = blk_ctrlr_of(ctrlr);
	int rc;

	if (ctrlr->type != &blk_type)
		return fail(error, EINVAL,
			    "'%s' is a SCSI controller. Use vhost_scsi_controller_add_target.",
			    ctrlr->name);
	if (blk->attaching)
		return fail(error, EBUSY, "The controller '%s' is taking a disk already.",
			    ctrlr->name);
	if (blk->held)
		return fail(error, EBUSY, "The controller '%s' has the disk '%s' already.",
			    ctrlr->name, blk->held->name);
	blk->attaching = true;
	blk->user = bdev_hold_unfenced(bdev, &blk->holder, error);
	rc = blk->user ? check_fit(blk, bdev, error) : -EBUSY;
	if (rc == 0 && serial)
		rc = vhost_blk_set_serial(ctrlr, serial, error);
	if (rc && blk->user)
		bdev_release_unfenced(blk->user);
	blk->attaching = false;
	control_wake(blk);
	if (rc)
		return rc;
	serve(blk, bdev);
	if (ctrlr->session)
		note_change(&blk->holder);
	return 0;
}

int vhost_blk_set_serial(struct vhost_ctrlr *ctrlr, const char *serial, struct error *error)
{
	struct blk_ctrlr *blk = blk_ctrlr_of(ctrlr);
	size_t length = strlen(serial);
	bool valid = length && length <= VIRTIO_BLK_ID_BYTES;

	for (size_t i = 0; i < length; i++)
		valid &= serial[i] >= ' ' && serial[i] <= '~';
	if (!valid)
		return fail(error, EINVAL,
			    "A blk serial number must be 1 to %d printable ASCII characters.",
			    VIRTIO_BLK_ID_BYTES);
	memset(blk->serial, 0, sizeof(blk->serial));
	memcpy(blk->serial, serial, length);
	blk->serial_chosen = true;
	return 0;
}

const char *vhost_blk_serial(struct vhost_ctrlr *ctrlr)
{
	return blk_ctrlr_of(ctrlr)->serial_chosen ? blk_ctrlr_of(ctrlr)->serial : NULL;
}

struct bdev *vhost_blk_device(struct vhost_ctrlr *ctrlr, bool *read_only)
{
	if (ctrlr->type != &blk_type)
		return NULL;
	if (read_only)
		*read_only = blk_ctrlr_of(ctrlr)->read_only;
	return blk_ctrlr_of(ctrlr)->serving;
}

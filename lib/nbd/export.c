/* An export's life, and how it follows its device. */
#include "export.h"

#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "vscsi/bdev/identity.h"
#include "vscsi/sharing.h"

static LIST_HEAD(, nbd_export) exports;
static unsigned export_count;

struct nbd_export *nbd_find(const char *path)
{
	struct nbd_export *export;

	LIST_FOREACH(export, &exports, link)
		if (export->served && !strcmp(export->path, path))
			break;
	return export;
}

/* ---- Connections ---- */

struct nbd_connection *nbd_free_connection(struct nbd_export *export)
{
	for (unsigned i = 0; i < NBD_MAX_CONNECTIONS; i++) {
		if (!export->connections[i]) {
			export->connections[i] = xalloc(sizeof(*export->connections[i]));
			export->connections[i]->export = export;
			export->connections[i]->fd = -1;
		}
		if (export->connections[i]->fd < 0)
			return export->connections[i];
	}
	return NULL;
}

unsigned nbd_connection_count(const struct nbd_export *export)
{
	unsigned count = 0;

	for (unsigned i = 0; i < NBD_MAX_CONNECTIONS; i++)
		count += export->connections[i] && export->connections[i]->fd >= 0;
	return count;
}

static bool is_drained(struct nbd_export *export)
{
	reactor_call(export->reactor, nbd_queue_cancel_waiting, export);
	return nbd_connection_count(export) == 0;
}

static void drop_clients(struct nbd_export *export)
{
	export->stopping = true;
	for (unsigned i = 0; i < NBD_MAX_CONNECTIONS && export->connections[i]; i++)
		if (export->connections[i]->fd >= 0)
			shutdown(export->connections[i]->fd, SHUT_RDWR);
	control_poll_until(is_drained(export));
	for (unsigned i = 0; i < NBD_MAX_CONNECTIONS && export->connections[i]; i++)
		workqueue_drain(&export->connections[i]->receiver);
	reactor_call(export->reactor, nbd_queue_close, export);
}

/* ---- Ending ---- */

static void stop_serving(struct nbd_export *export)
{
	export->served = false;
	export->holder.replaced = NULL;
	export->transport->stop(export);
	drop_clients(export);
	export->transport->close(export);
}

static void destroy(struct nbd_export *export)
{
	if (export->since)
		bdev_release_holder(export->since, &export->since_holder);
	if (export->writer)
		bdev_release_unfenced(export->writer);
	else if (export->flags & NBD_READ_ONLY)
		bdev_release_holder(export->bdev, &export->holder);
	LIST_REMOVE(export, link);
	export_count--;
	for (unsigned i = 0; i < NBD_MAX_CONNECTIONS; i++)
		free(export->connections[i]);
	free(export->path);
	free(export);
}

int nbd_export_delete(struct nbd_export *export, struct error *error)
{
	int rc = 0;

	stop_serving(export);
	/* Some clients, such as nbdcopy, do not flush unless they are told to. */
	if (export->writer && bdev_flush(export->bdev) != BDEV_OK)
		rc = fail(error, EIO,
			  "%s is deleted, but '%s' failed to flush, so what its clients wrote may "
			  "be lost.",
			  export->path, export->bdev->name);
	destroy(export);
	return rc;
}

/* ---- Following the device ---- */

/* One that is still being made notices by itself. The device's deletion does the flush. */
static void evict(struct nbd_export *export)
{
	if (!export->served)
		return;
	stop_serving(export);
	destroy(export);
}

static void evict_from_device(struct bdev_holder *holder)
{
	evict(container_of(holder, struct nbd_export, holder));
}

static void evict_from_since(struct bdev_holder *holder)
{
	evict(container_of(holder, struct nbd_export, since_holder));
}

static void follow_size(struct bdev_holder *holder)
{
	struct nbd_export *export = container_of(holder, struct nbd_export, holder);

	export->bytes = export->bdev->nblocks * export->block_size;
	if (export->served && export->transport->resized)
		export->transport->resized(export);
}

static void change_device(struct bdev_holder *holder, struct bdev *successor)
{
	struct nbd_export *export = container_of(holder, struct nbd_export, holder);

	if (export->writer)
		bdev_user_move(export->writer, successor);
	export->bdev = successor;
	export->wants_dma = successor->wants_dma;
	reactor_call(export->reactor, nbd_queue_follow_device, export);
}

/* ---- Beginning ---- */

/* Nothing is cached here, and a flush covers the whole device, so connections always agree. */
static uint16_t flags_for(const struct bdev *bdev, bool writable)
{
	uint16_t flags =
		NBD_HAS_FLAGS | NBD_CAN_MULTI_CONN | (bdev->rotational ? NBD_ROTATIONAL : 0);

	if (!writable)
		return flags | NBD_READ_ONLY;
	return flags | NBD_SEND_FLUSH | NBD_SEND_FUA | NBD_SEND_WRITE_ZEROES | NBD_SEND_FAST_ZERO |
	       (bdev->can_unmap ? NBD_SEND_TRIM : 0);
}

static struct nbd_export *allocate(const struct nbd_config *config,
				   const struct nbd_transport *transport)
{
	static unsigned next_reactor;
	struct nbd_export *export = xalloc(sizeof(*export));
	struct bdev *bdev = config->bdev;

	export->path = xstrdup(config->path);
	export->transport = transport;
	export->bdev = bdev;
	export->flags = flags_for(bdev, config->writable);
	export->block_size = bdev->block_size;
	export->preferred_bytes = MAX(bdev->physical_block_size, PAGE_BYTES);
	export->unmap_zeroes = bdev->can_unmap && bdev->unmap_zeroes;
	export->read_checks = BDEV_CHECK_GUARD | (bdev->pi_type == 1 ? BDEV_CHECK_REF_TAG : 0);
	export->bytes = bdev->nblocks * bdev->block_size;
	export->wants_dma = bdev->wants_dma;
	export->reactor = next_reactor++ % reactor_count();
	export->holder = (struct bdev_holder){
		transport->holder_kind,
		export->path,
		.resized = follow_size,
		.evict = evict_from_device,
		.access = config->writable ? BDEV_WRITER : BDEV_LIVE_READER,
	};
	export->since_holder =
		(struct bdev_holder){ transport->holder_kind, export->path,
				      .evict = evict_from_since, .access = BDEV_LIVE_READER };
	nbd_queue_init(export);
	LIST_INSERT_HEAD(&exports, export, link);
	export_count++;
	return export;
}

static int check(const struct nbd_config *config, struct error *error)
{
	if (export_count == NBD_MAX_EXPORTS)
		return fail(error, ENOSPC, "A daemon has at most %d NBD exports. Delete one first.",
			    NBD_MAX_EXPORTS);
	if (nbd_find(config->path))
		return fail(error, EEXIST, "%s serves '%s' already. Delete that export first.",
			    config->path, bdev_shown_name(nbd_find(config->path)->bdev));
	if (config->writable && config->bdev->read_only)
		return fail(error, EROFS, "'%s' is read-only, so its export cannot be writable.",
			    bdev_shown_name(config->bdev));
	return config->since ? bdev_check_comparable(config->bdev, config->since, error) : 0;
}

static int hold_devices(struct nbd_export *export, const struct nbd_config *config,
			struct error *error)
{
	int rc = config->since ? bdev_hold(config->since, &export->since_holder, error) : 0;

	if (rc)
		return rc;
	export->since = config->since;
	if (!config->writable)
		return bdev_hold(export->bdev, &export->holder, error);
	export->writer = bdev_hold_unfenced(export->bdev, &export->holder, error);
	return export->writer ? 0 : -EBUSY;
}

int nbd_export_create(const struct nbd_config *config, const struct nbd_transport *transport,
		      struct error *error)
{
	int rc = check(config, error);
	struct nbd_export *export;

	if (rc)
		return rc;
	export = allocate(config, transport);
	rc = hold_devices(export, config, error) ?: transport->open(export, error);
	if (!rc && (export->holder.evicted || export->since_holder.evicted)) {
		rc = fail(error, ENODEV, "A device of %s is being deleted.", export->path);
		stop_serving(export);
	}
	if (rc) {
		destroy(export);
		return rc;
	}
	/* A successor would not know what has changed since a snapshot. */
	export->holder.replaced = export->since ? NULL : change_device;
	export->served = true;
	return 0;
}

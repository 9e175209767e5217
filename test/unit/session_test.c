/* Two narrow windows, each held open by the test: in opening a socket, and in starting a queue. */
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "support/unit.h"
#include "vhost/user/ctrlr.h"
#include "vscsi/bdev/memory.h"

#define MEMORY_BYTES (16 * KiB)

static char folder[] = "/tmp/vscsi.XXXXXX";
static int caller;
static _Atomic unsigned connections;

static void start_library(void)
{
	CU_ASSERT_PTR_NOT_NULL_FATAL(mkdtemp(folder));
	CU_ASSERT_FATAL(!vhost_init(&(struct vhost_options){ .socket_dir = folder }, NULL));
}

static void stop_library(void)
{
	vhost_shutdown();
	CU_ASSERT_EQUAL(rmdir(folder), 0);
}

/* In place of the C library's: a VM connects, and then the socket's group cannot be set. */
int lchown(const char *file, uid_t owner, gid_t group)
{
	struct sockaddr_un address = { .sun_family = AF_UNIX };

	memcpy(address.sun_path, file, strlen(file));
	caller = socket(AF_UNIX, SOCK_STREAM, 0);
	CU_ASSERT_EQUAL(connect(caller, (struct sockaddr *)&address, sizeof(address)), 0);
	usleep(100000); /* in which the connection could be taken */
	errno = EPERM;
	return -1;
}

static void count(void *owner, struct connection *connection)
{
	connections++;
}

static void a_listener_that_fails_to_open_reports_no_connection(void)
{
	static const struct listener_ops ops = { .connected = count, .closed = count };
	char *path = xasprintf("%s/vm", folder), byte;
	struct workqueue workqueue = { 0 };
	struct error error;

	CU_ASSERT_PTR_NULL(listener_open(path, &(struct socket_access){ 0600, OWN_GROUP }, &ops,
					 NULL, &workqueue, &error));
	CU_ASSERT_PTR_NOT_NULL(strstr(error.text, "not permitted"));
	CU_ASSERT_FATAL(workqueue_is_idle(&workqueue) && connections == 0);
	CU_ASSERT(read(caller, &byte, 1) <= 0);
	close(caller);
	free(path);
}

/* As if the daemon had been told to stop while the session waited for the device. */
static void leave_on_resuming(struct vhost_ctrlr *ctrlr, enum device_event event)
{
	ctrlr->daemon_leaving |= event == DEVICE_RESUMING;
}

static void no_queue_starts_once_the_daemon_is_leaving(void)
{
	struct bdev_memory_config disk = { "disk", .nblocks = 8, .block_size = 512 };
	struct vhost_ctrlr *ctrlr =
		vhost_blk_create("vm", NULL, bdev_null_create(&disk, NULL), false, NULL);
	const struct device_type *real = ctrlr->type;
	struct device_type type = *real;
	struct session *session = session_open(ctrlr, NULL);
	struct queue *queue = session_queue(session, 0);
	int fd = memfd_create("guest", 0);

	type.notify = leave_on_resuming;
	ctrlr->type = &type;
	CU_ASSERT_FATAL(!ftruncate(fd, MEMORY_BYTES) &&
			!guest_memory_add(&session->memory,
					  &(struct vhost_region){ .bytes = MEMORY_BYTES }, fd,
					  NULL));
	queue->address =
		(struct vhost_vring_addr){ .desc_user_addr = 4096, .used_user_addr = 8192 };
	queue->size = 8;
	queue->has_address = queue->started = true;

	CU_ASSERT_EQUAL(session_start_queues(session, false, NULL), 0);
	CU_ASSERT(ctrlr->daemon_leaving && !session_is_running(session));
	session_close(session);
	ctrlr->type = real;
	vhost_delete(ctrlr, NULL);
	bdev_delete_all();
	close(fd);
}

int main(void)
{
	CU_TestInfo tests[] = {
		TEST(start_library),
		TEST(a_listener_that_fails_to_open_reports_no_connection),
		TEST(no_queue_starts_once_the_daemon_is_leaving),
		TEST(stop_library),
		CU_TEST_INFO_NULL,
	};

	return unit_main("sessions", tests);
}

/* A PCI function, through VFIO. */
#include <fcntl.h>
#include <limits.h>
#include <linux/pci_regs.h>
#include <linux/vfio.h>
#include <rte_io.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "vfio_group.h"
#include "vscsi/nvme.h"

#define PCI_DEVICES "/sys/bus/pci/devices"
#define CLASS_NVME  0x010802

struct vfio_function {
	struct nvme_function function;
	struct vfio_group *group;
	int fd;
	int request_fd; /* the kernel signals it when it wants the device back */
	uint64_t config_offset;
	struct shared_map *bar;
};

static struct vfio_function *vfio_of(struct nvme_function *function)
{
	return container_of(function, struct vfio_function, function);
}

/* ---- Operations ---- */

static void write_register(struct nvme_function *function, unsigned offset, uint32_t value)
{
	rte_write32(value, function->bar + offset);
}

static bool is_wanted_back(struct nvme_function *function)
{
	eventfd_t count;

	return eventfd_read(vfio_of(function)->request_fd, &count) == 0;
}

static uint16_t read_command(const struct vfio_function *vfio)
{
	uint16_t command;

	if (pread(vfio->fd, &command, sizeof(command), vfio->config_offset + PCI_COMMAND) < 0)
		return UINT16_MAX;
	return command;
}

/* VFIO emulates some bits of the command register, so they tell nothing of an absent device. */
static bool is_absent(uint16_t command)
{
	const uint16_t reserved = 0xf800;

	return (command & reserved) == reserved;
}

/*
 * A reset behind the kernel's back clears Memory Enable and the BARs. VFIO restores the BARs when
 * that bit is set again, but takes our mapping away if it is written as clear. So every write sets
 * it.
 */
static bool change_command(const struct vfio_function *vfio, uint16_t set, uint16_t clear)
{
	uint16_t command = read_command(vfio);

	if (is_absent(command))
		return false;
	set |= PCI_COMMAND_MEMORY | PCI_COMMAND_INTX_DISABLE;
	command = (command | set) & ~clear;
	if (pwrite(vfio->fd, &command, sizeof(command), vfio->config_offset + PCI_COMMAND) < 0)
		return false;
	/* The answer also follows whatever the device had already sent towards memory. */
	return (read_command(vfio) & (set | clear)) == set;
}

static bool decodes_memory(const struct vfio_function *vfio)
{
	uint16_t command = read_command(vfio);

	return !is_absent(command) && command & PCI_COMMAND_MEMORY;
}

static uint32_t read_register(struct nvme_function *function, unsigned offset)
{
	uint32_t value = rte_read32(function->bar + offset);
	const struct vfio_function *vfio = vfio_of(function);

	/* A lost mapping reads as zeroes, and behind some bridges so does an absent device. */
	return value == 0 && (vfio->bar->lost || !decodes_memory(vfio)) ? UINT32_MAX : value;
}

static void enable_memory(struct nvme_function *function)
{
	change_command(vfio_of(function), 0, 0);
}

static bool set_bus_master(struct nvme_function *function, bool on)
{
	const struct vfio_function *vfio = vfio_of(function);

	if (is_absent(read_command(vfio)))
		return !on;
	return on ? change_command(vfio, PCI_COMMAND_MASTER, 0)
		  : change_command(vfio, 0, PCI_COMMAND_MASTER);
}

static bool reset(struct nvme_function *function)
{
	const struct vfio_function *vfio = vfio_of(function);

	/* The kernel would wait a minute for an absent device to come back. */
	return !is_absent(read_command(vfio)) && ioctl(vfio->fd, VFIO_DEVICE_RESET) == 0;
}

static void close_function(struct nvme_function *function)
{
	struct vfio_function *vfio = vfio_of(function);

	if (vfio->bar)
		shared_map_close(vfio->bar);
	close_if_open(vfio->fd);
	close_if_open(vfio->request_fd);
	nvme_vfio_leave(vfio->group);
	free(vfio);
}

static const struct nvme_function_ops vfio_ops = {
	.read = read_register,
	.write = write_register,
	.is_wanted_back = is_wanted_back,
	.enable_memory = enable_memory,
	.set_bus_master = set_bus_master,
	.reset = reset,
	.close = close_function,
};

/* ---- What sysfs says ---- */

/* -1 if there is no such attribute. */
static long read_attribute(const char *address, const char *name)
{
	char *path = xasprintf(PCI_DEVICES "/%s/%s", address, name);
	char text[32];
	long value = file_read_line(path, text, sizeof(text)) ? strtol(text, NULL, 0) : -1;

	free(path);
	return value;
}

/* The last part of a link's target; empty if there is no link. */
static const char *read_link(const char *address, const char *name, char target[PATH_MAX])
{
	char *path = xasprintf(PCI_DEVICES "/%s/%s", address, name);
	ssize_t length = readlink(path, target, PATH_MAX - 1);

	target[MAX(length, 0)] = '\0';
	free(path);
	return basename(target);
}

/* VFIO would spend a minute on resetting a drive that is listed but gone. */
static bool answers(const char *address)
{
	char *path = xasprintf(PCI_DEVICES "/%s/config", address);
	int fd = open(path, O_RDONLY | O_CLOEXEC);
	uint16_t command;
	bool absent = fd >= 0 && pread(fd, &command, sizeof(command), PCI_COMMAND) > 0 &&
		      is_absent(command);

	close_if_open(fd);
	free(path);
	return !absent;
}

static bool is_behind_iommu(const char *group)
{
	char *unprotected = xasprintf("/dev/vfio/noiommu-%s", group);
	bool behind = group[0] && access(unprotected, F_OK) != 0;

	free(unprotected);
	return behind;
}

static int report_silence(const char *address, struct error *error)
{
	return fail(error, ENODEV, "%s does not answer. Check that it is in place.", address);
}

static int check_device(const char *address, const char *group, struct error *error)
{
	long class_code = read_attribute(address, "class");
	char target[PATH_MAX];
	const char *driver = read_link(address, "driver", target);

	if (class_code != CLASS_NVME)
		return fail(error, ENODEV, "%s %s. 'vscsi-setup status' lists the drives.",
			    class_code < 0 ? "There is no PCI device at"
					   : "There is no NVMe drive at",
			    address);
	if (!is_behind_iommu(group))
		return fail(
			error, ENOTSUP,
			"%s is not behind an IOMMU, and VFIO's no-IOMMU mode is unsafe for guests' "
			"memory. Turn on VT-d or AMD-Vi in the firmware, and on Intel boot with "
			"intel_iommu=on.",
			address);
	if (strcmp(driver, "vfio-pci") != 0)
		return fail(error, EBUSY,
			    "%s is bound to %s%.64s, not to vfio-pci. Run 'vscsi-setup bind %s' "
			    "as root.",
			    address, driver[0] ? "the kernel's driver " : "no driver", driver,
			    address);
	return answers(address) ? 0 : report_silence(address, error);
}

/* ---- Opening ---- */

static int get_region(const struct vfio_function *vfio, uint32_t index,
		      struct vfio_region_info *region)
{
	*region = (struct vfio_region_info){ .argsz = sizeof(*region), .index = index };
	return ioctl(vfio->fd, VFIO_DEVICE_GET_REGION_INFO, region);
}

static int listen_for_requests(struct vfio_function *vfio)
{
	struct vfio_irq_set *set = xalloc(sizeof(*set) + sizeof(vfio->request_fd));
	int rc;

	vfio->request_fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
	*set = (struct vfio_irq_set){
		.argsz = sizeof(*set) + sizeof(vfio->request_fd),
		.flags = VFIO_IRQ_SET_DATA_EVENTFD | VFIO_IRQ_SET_ACTION_TRIGGER,
		.index = VFIO_PCI_REQ_IRQ_INDEX,
		.count = 1,
	};
	memcpy(set->data, &vfio->request_fd, sizeof(vfio->request_fd));
	rc = vfio->request_fd < 0 ? -1 : ioctl(vfio->fd, VFIO_DEVICE_SET_IRQS, set);
	free(set);
	return rc;
}

static int open_device(struct vfio_function *vfio, const char *address, struct error *error)
{
	struct vfio_region_info config, bar;

	vfio->fd = ioctl(nvme_vfio_group_fd(vfio->group), VFIO_GROUP_GET_DEVICE_FD, address);
	if (vfio->fd < 0 || get_region(vfio, VFIO_PCI_CONFIG_REGION_INDEX, &config) ||
	    get_region(vfio, VFIO_PCI_BAR0_REGION_INDEX, &bar) || listen_for_requests(vfio))
		return fail(error, EIO, "VFIO cannot open %s: %m. The kernel's log has the cause.",
			    address);
	vfio->config_offset = config.offset;
	if (!change_command(vfio, 0, PCI_COMMAND_MASTER))
		return report_silence(address, error);
	vfio->bar = shared_map_open_device(vfio->fd, bar.offset, bar.size, error);
	if (!vfio->bar)
		return -EIO;
	vfio->function = (struct nvme_function){
		.ops = &vfio_ops,
		.bar = vfio->bar->start,
		.bar_bytes = bar.size,
		.vendor_id = read_attribute(address, "vendor"),
		.device_id = read_attribute(address, "device"),
		.numa_node = read_attribute(address, "numa_node"),
	};
	return 0;
}

struct nvme_function *nvme_vfio_open(const char *address, struct error *error)
{
	char target[PATH_MAX];
	const char *number = read_link(address, "iommu_group", target);
	struct vfio_function *vfio;
	struct vfio_group *group;

	if (check_device(address, number, error))
		return NULL;
	group = nvme_vfio_join(number, error);
	if (!group)
		return NULL;
	vfio = xalloc(sizeof(*vfio));
	*vfio = (struct vfio_function){ .group = group, .fd = -1, .request_fd = -1 };
	if (open_device(vfio, address, error) == 0 && nvme_vfio_publish_iommu(error) == 0)
		return &vfio->function;
	close_function(&vfio->function);
	return NULL;
}

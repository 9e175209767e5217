"""Disks and controllers, in calls that SPDK takes too."""

BLOCKS_PER_MIB = 2048


class Layout:
    def __init__(self):
        self.calls = {"bdev": [], "vhost_scsi": [], "vhost_blk": []}
        self.controllers = []
        self.needs_prefill = False

    def config(self):
        return {"subsystems": [{"subsystem": s, "config": c} for s, c in self.calls.items() if c]}

    def sockets(self, daemon):
        return [daemon.socket(name) for name in self.controllers]

    def call(self, subsystem, method, /, **params):
        self.calls[subsystem].append({"method": method, "params": params})

    def disk(self, method, /, **params):
        name = f"disk{len(self.calls['bdev'])}"
        self.call("bdev", method, name=name, **params)
        return name

    def null(self, mib):
        return self.disk("bdev_null_create", num_blocks=mib * BLOCKS_PER_MIB, block_size=512)

    def ram(self, mib, block_size=512, **params):
        self.needs_prefill = True
        blocks = (mib << 20) // block_size
        return self.disk("bdev_malloc_create", num_blocks=blocks, block_size=block_size, **params)

    def file(self, engine, path):
        return self.disk(f"bdev_{engine}_create", filename=path, block_size=512)

    def nvme(self, address):
        return self.disk("bdev_nvme_attach_controller", trtype="pcie", traddr=address) + "n1"

    def raid0(self, members):
        return self.disk(
            "bdev_raid_create", raid_level="raid0", strip_size_kb=64, base_bdevs=members
        )

    def split(self, base, count):
        self.call("bdev", "bdev_split_create", base_bdev=base, split_count=count)
        return [f"{base}p{index}" for index in range(count)]

    def _name_controller(self):
        self.controllers.append(f"vhost.{len(self.controllers)}")
        return self.controllers[-1]

    def scsi(self, *disks):
        """A controller for each."""
        for disk in disks:
            name = self._name_controller()
            target = {"scsi_target_num": 0, "bdev_name": disk}
            self.call("vhost_scsi", "vhost_create_scsi_controller", ctrlr=name, delay=True)
            self.call("vhost_scsi", "vhost_scsi_controller_add_target", ctrlr=name, **target)
            self.call("vhost_scsi", "vhost_start_scsi_controller", ctrlr=name)
        return self

    def blk(self, disk):
        name = self._name_controller()
        self.call("vhost_blk", "vhost_create_blk_controller", ctrlr=name, dev_name=disk)
        return self


# Kinds of disk: functions that add one to a layout, and return its name.


def null(layout, bed):
    return layout.null(bed.disk_mib)


def ram(layout, bed):
    return layout.ram(bed.disk_mib)


def ram_with(**params):
    return lambda layout, bed: layout.ram(bed.disk_mib, **params)


def raid0(layout, bed):
    return layout.raid0([layout.ram(bed.disk_mib // 4) for _ in range(4)])


def file(engine, place):
    return lambda layout, bed: layout.file(engine, bed.file(place))


def nvme(layout, bed):
    return layout.nvme(bed.nvme)


def serving(bed, make_disk, vms=1, blk=False):
    """One disk: whole for one VM, or split among several."""
    layout = Layout()
    disk = make_disk(layout, bed)
    if blk:
        return layout.blk(disk)
    return layout.scsi(*(layout.split(disk, vms) if vms > 1 else [disk]))

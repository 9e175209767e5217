"""Disks and controllers, in calls that SPDK takes too."""

import copy
import math

BLOCKS_PER_MIB = 2048


class Layout:
    def __init__(self, purpose=None):
        self.purpose = purpose  # keeps equal layouts from sharing a daemon
        self.calls = {"bdev": [], "vhost_scsi": [], "vhost_blk": []}
        self.our_params = {}  # by disk: more, which only vscsid is given
        self.controllers = []
        self.drives = []
        self.simulated = False  # the drive is
        self.targets = 1  # on each controller
        self.needs_prefill = False

    def config(self, ours=True):
        calls = copy.deepcopy(self.calls)
        for call in calls["bdev"] if ours else ():
            if call["method"].endswith("_create"):
                call["params"] |= self.our_params.get(call["params"].get("name"), {})
        return {"subsystems": [{"subsystem": s, "config": c} for s, c in calls.items() if c]}

    def sockets(self, daemon):
        return [daemon.socket(name) for name in self.controllers]

    def job(self, daemon):
        """vscsi-perf's arguments for every disk."""
        return ["--targets", f"0-{self.targets - 1}", *self.sockets(daemon)]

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
        self.drives.append(address)
        return self.disk("bdev_nvme_attach_controller", trtype="pcie", traddr=address) + "n1"

    def raid0(self, members):
        return self.disk(
            "bdev_raid_create", raid_level="raid0", strip_size_kb=64, base_bdevs=members
        )

    def split(self, base, count):
        if count == 1:
            return [base]
        self.call("bdev", "bdev_split_create", base_bdev=base, split_count=count)
        return [f"{base}p{index}" for index in range(count)]

    def _name_controller(self):
        self.controllers.append(f"vhost.{len(self.controllers)}")
        return self.controllers[-1]

    def scsi(self, *disks, disks_each=1, limits=None):
        """As many controllers as it takes. `limits` are the rate limits of each disk."""
        self.targets = disks_each
        for disk in disks if limits else ():
            self.call("bdev", "bdev_set_qos_limit", name=disk, **limits)
        for first in range(0, len(disks), disks_each):
            name = self._name_controller()
            self.call("vhost_scsi", "vhost_create_scsi_controller", ctrlr=name, delay=True)
            for number, disk in enumerate(disks[first : first + disks_each]):
                target = {"ctrlr": name, "scsi_target_num": number, "bdev_name": disk}
                self.call("vhost_scsi", "vhost_scsi_controller_add_target", **target)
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


def protected(block_size=512):
    return ram_with(block_size=block_size, md_size=8, dif_type=1)


def zeroes(layout, bed):
    """A RAM disk that has not been written."""
    disk = ram(layout, bed)
    layout.needs_prefill = False
    return disk


def raid0(layout, bed):
    return layout.raid0([layout.ram(bed.disk_mib // 4) for _ in range(4)])


def file(engine, place):
    return lambda layout, bed: layout.file(engine, bed.file(place))


def nvme(layout, bed):
    return layout.nvme(bed.options.nvme[0])


def model(layout, bed):
    """For a daemon that has a model in place of any drive."""
    return layout.nvme("0000:01:00.0")


def serving(bed, make_disk, vms=1, blk=False, limits=None, purpose=None):
    """One disk: whole for one VM, or split among several."""
    layout = Layout(purpose)
    disk = make_disk(layout, bed)
    if blk:
        return layout.blk(disk)
    return layout.scsi(*layout.split(disk, vms), limits=limits)


def on_drives(bed, vms, disks_each=1, most_drives=None, limits=None):
    """The VMs' disks are dealt out over the drives, or are parts of a RAM disk if there is none."""
    layout, count = Layout(), vms * disks_each
    addresses = bed.options.nvme[: most_drives or count]
    bases = [layout.nvme(address) for address in addresses] or [ram(layout, bed)]
    parts = [layout.split(base, math.ceil(count / len(bases))) for base in bases]
    disks = [disk for row in zip(*parts, strict=True) for disk in row]
    return layout.scsi(*disks[:count], disks_each=disks_each, limits=limits)

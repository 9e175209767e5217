"""A mirror of two members. Ours has labels and a bitmap, and the peer's has neither."""

from . import simulated
from .cells import several
from .nvme_path import on_simulated_drive
from .speed import iops
from .workload import raced


def mirror(layout, members):
    """The simulated drive stores nothing, and both RAM disks are blank."""
    disk = layout.disk("bdev_raid_create", raid_level="raid1", base_bdevs=members)
    layout.our_params[disk] = {"labels": "overwrite", "assume_clean": True}
    return disk


def on_ram(layout, bed):
    return mirror(layout, [layout.ram(bed.disk_mib // 2) for _ in range(2)])


def on_halves(layout, bed):
    """There is only one simulated drive, so for both sides its two halves stand for two drives."""
    return mirror(layout, layout.split(layout.nvme(simulated.ADDRESS), 2))


def on_drives(vms, depth, *flags):
    return on_simulated_drive(vms, "--depth", depth, *flags, make_disk=on_halves, zero_copy=False)


WORKLOADS = []
for kind, share in ("write", 100), ("read", 0):
    writes = "--writes", share
    WORKLOADS += [
        raced(f"mirror-ram-{kind}", f"mirror of RAM disks, {kind}s", iops(on_ram, *writes)),
        *(
            raced(
                f"mirror-nvme-{vms}x{depth}-{kind}",
                f"mirror on simulated NVMe, {several(vms, 'VM')} at depth {depth}, {kind}s",
                on_drives(vms, depth, *writes),
            )
            for vms, depth in ((1, 128), (48, 8))
        ),
    ]

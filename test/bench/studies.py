"""The published studies, on the drives of --nvme or else on RAM, with --reactors reactors."""

from . import cells, layouts
from .cells import DEPTHS, MIXES, SIZES, bytes_text, several, size_name

HELD_IOPS = 20_000
EIGHT_DISKS_OUTSTANDING = 8 * 16


def vms(count, **properties):
    return lambda bed: layouts.on_drives(bed, count, **properties)


def core_scaling(cell, reactors):
    for count in range(1, reactors + 1):
        for mix in MIXES:
            yield cell(
                "cores",
                mix,
                count,
                f"48 VMs on {several(count, 'reactor')}",
                vms(48),
                reactors=count,
            )


def maximum(cell):
    for mix in MIXES:
        for depth in 1, 8, 32:
            yield cell("maximum", mix, depth, f"48 VMs at depth {depth}", vms(48), "-d", depth)


def held(cell):
    for count in 24, 48, 96:
        layout = vms(count, limits={"rw_ios_per_sec": HELD_IOPS})
        for mix in MIXES:
            title = f"{count} VMs held to {HELD_IOPS:,} IOPS at depth 1"
            yield cell("held", mix, count, title, layout, "--depth", 1)


def halves(cell):
    layout = vms(2, most_drives=1)
    for mix in MIXES:
        for depth in 1, 8, 32:
            title = f"two VMs on the halves of a disk at depth {depth}"
            yield cell("halves", mix, depth, title, layout, "--depth", depth)


def curves(cell):
    for mix in "read", "write":
        for size in SIZES:
            title = f"one VM, requests of {bytes_text(size)}"
            yield cell("size", mix, size, title, vms(1), "--size", size)
        for depth in DEPTHS:
            yield cell("depth", mix, depth, f"one VM at depth {depth}", vms(1), "--depth", depth)


def eight_disks(cell):
    layout = vms(1, disks_each=8)
    for size in 4 << 10, 64 << 10:
        for mix in "read", "write":
            for queues in 1, 4:
                title = f"eight disks, {bytes_text(size)} sequential, {several(queues, 'queue')}"
                flags = "--queues", queues, "--depth", EIGHT_DISKS_OUTSTANDING // queues
                flags += "--sequential", "--size", size
                yield cell(f"eight-disks-{size_name(size)}", mix, queues, title, layout, *flags)


def workloads(options):
    def cell(panel, mix, x, title, layout, *flags, reactors=options.reactors):
        measure = cells.load(layout, "-w", MIXES[mix], *flags, reactors=reactors, in_detail=True)
        needs = ("overwrite_drives",) if options.nvme and MIXES[mix] else ()
        return cells.cell("study", panel, mix, x, f"{title}, {mix}", measure, needs=needs)

    others = maximum, held, halves, curves, eight_disks
    return [*core_scaling(cell, options.reactors), *(c for study in others for c in study(cell))]

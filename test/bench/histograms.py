"""A disk's latency histograms on, as they are by default, against off."""

from . import cost, layouts
from .workload import Workload


def layout_of(bed, make_disk, vms, on):
    layout = layouts.Layout()
    disks = layout.split(make_disk(layout, bed), vms)
    for disk in () if on else disks:
        layout.call("bdev", "bdev_enable_histogram", name=disk, enable=False)
    return layout.scsi(*disks)


def timed(vms, depth):
    def measure(bed, target, on):
        layout = layout_of(bed, layouts.null, vms, on)
        with bed.fresh_daemon(target, layout) as daemon:
            return {"IOPS": bed.load("--depth", depth, *layout.sockets(daemon))["total"]["iops"]}

    return measure


def counted(depth, requests):
    def measure(bed, _target, on):
        costs = cost.count_instructions((depth, 0, requests), layout_of(bed, layouts.model, 1, on))
        return {"instructions an I/O": costs.total()}

    return measure


def on_against_off(name, title, measure, **options):
    off = "off", lambda bed, target: measure(bed, target, False)
    return Workload(name, title, lambda *run: measure(*run, True), baseline=off, **options)


WORKLOADS = [
    on_against_off("histograms-null", "null disk, depth 32", timed(1, 32)),
    on_against_off("histograms-48-vms", "48 VMs on a null disk, depth 1", timed(48, 1)),
    on_against_off("histograms-cost", "NVMe model, depth 32", counted(32, 8000), counted=True),
    on_against_off(
        "histograms-cost-depth-1", "the same at depth 1", counted(1, 2000), counted=True
    ),
]

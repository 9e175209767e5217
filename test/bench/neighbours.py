"""What one VM's huge requests or slow drive cost another VM on the same reactor."""

import contextlib

from support.storage import MIB, Host, image, noise, overwrite, run

from . import layouts
from .workload import Workload

HUGE = "--size", "32m", "--depth", 8
BUSY = "--depth", 64, "--writes", 50  # for a worker that shares the reactor's core
DEEPER_THAN_THE_DRIVE = "--depth", 256
DRIVE_DELAY_S = 0.002


def beside(bed, target, make_disk, flags):
    layout = layouts.Layout()
    layout.scsi(layout.ram(bed.disk_mib // 4), make_disk(layout, bed))
    with bed.fresh_daemon(target, layout) as daemon:
        quiet, noisy = layout.sockets(daemon)
        # At a rate, so that waits are not outnumbered by the answers between them.
        report = bed.load("--depth", 1, "--rate", 1000, quiet, "--and", *flags, noisy)
    latency = report["sockets"][0]["latency_us"]
    return {"median latency, us": latency["p50"], "p99 latency, us": latency["p99"]}


def huge_reads(make_disk):
    return lambda bed, target: beside(bed, target, make_disk, HUGE)


def small_requests(make_disk):
    return lambda bed, target: beside(bed, target, make_disk, BUSY)


def slow_drive(engine):
    def measure(bed, target):
        with contextlib.closing(Host()) as host:
            backing, _ = host.fuse(mib=32, delay_s=DRIVE_DELAY_S)
            path = image(host.ext4(host.loop(backing)) / "disk", 16)
            overwrite(path, 0, noise(16 * MIB))
            run("sync", path)
            return beside(
                bed, target, lambda layout, _: layout.file(engine, str(path)), DEEPER_THAN_THE_DRIVE
            )

    return measure


def workloads():
    title = "a VM on a RAM disk, beside"
    yield Workload("neighbour-ram", f"{title} 32 MiB reads of RAM", huge_reads(layouts.ram))
    for engine in "aio", "uring":
        for place in "tmpfs", "disk":
            yield Workload(
                f"neighbour-{place}-{engine}",
                f"{title} 32 MiB reads of a file on {place}, {engine}",
                huge_reads(layouts.file(engine, place)),
            )
            yield Workload(
                f"neighbour-busy-{place}-{engine}",
                f"{title} 4 KiB reads and writes of a file on {place}, {engine}",
                small_requests(layouts.file(engine, place)),
            )
        yield Workload(
            f"neighbour-slow-{engine}",
            f"{title} ext4 on a drive that takes 2 ms, {engine}",
            slow_drive(engine),
        )


WORKLOADS = list(workloads())

"""Copies by NBD, raced against qemu-nbd on the same file, and what they cost a VM."""

import concurrent.futures
import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from support.daemon import wait_until

from . import layouts
from .bed import Bed
from .workload import Workload

# Each server bypasses the page cache where the file system can.
QEMU_CACHE_FLAGS = {"tmpfs": [], "disk": ["--cache=none", "--aio=io_uring"]}

COMMANDS = {
    ("nbdcopy", "out"): "nbdcopy {export} null:",
    ("nbdcopy", "in"): "nbdcopy --flush {image} {export}",
    ("qemu-img", "out"): "qemu-img convert -f raw -O raw {export} {image}",
    ("qemu-img", "in"): "qemu-img convert -n -t writeback -f raw -O raw {image} {export}",
}

BUSY = "--depth", 32
QUIET = "--depth", 1, "--rate", 1000
STREAMING = "--depth", 8, "--size", "512k"  # it fills the reactor, and leaves its own core idle


def uri(socket):
    return f"nbd+unix:///?socket={socket}"


def exporting(layout, disk):
    layout.calls["nbd"] = []
    layout.call("nbd", "nbd_export_create", bdev_name=disk, path="disk.nbd", writable=True)
    return layout


@contextlib.contextmanager
def vscsid(bed, place):
    layout = layouts.Layout()
    with bed.fresh_daemon(bed.ours, exporting(layout, layout.file("uring", bed.file(place)))) as it:
        yield uri(it.dir / "disk.nbd")


@contextlib.contextmanager
def qemu_nbd(bed, place):
    bed.end_kept_daemons()
    with tempfile.TemporaryDirectory() as folder:
        socket, started = Path(folder, "disk.nbd"), Path(folder, "pid")
        flags = ["--persistent", "--shared=16", "--format=raw", *QEMU_CACHE_FLAGS[place]]
        flags += [f"--socket={socket}", f"--pid-file={started}"]
        with subprocess.Popen(["qemu-nbd", *flags, bed.file(place)]) as server:
            try:
                wait_until(lambda: started.exists() or server.poll() is not None, "qemu-nbd")
                yield uri(socket)
            finally:
                server.terminate()


@contextlib.contextmanager
def copier(bed, command):
    """Gives a function that makes one copy, to or from an image in memory."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        image = shutil.copy(bed.file("tmpfs"), folder)
        yield lambda export: subprocess.run(
            [word.format(image=image, export=export) for word in command.split()], check=True
        )


def copy_rate(bed, copy, goes_on):
    """In MiB/s, over whole copies."""
    start, copies = time.monotonic(), 0
    while not copies or goes_on(time.monotonic() - start):
        copy()
        copies += 1
    return copies * bed.disk_mib / (time.monotonic() - start)


def copying(server, place, command):
    def measure(bed, _):
        with copier(bed, command) as copy, server(bed, place) as export:
            return {"MiB/s": copy_rate(bed, lambda: copy(export), lambda s: s < bed.seconds)}

    return measure


@contextlib.contextmanager
def off_the_reactors_core(bed):
    """For this thread, and the programs that it starts."""
    os.sched_setaffinity(0, bed.cores[1:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, bed.cores)


def load_with_priority(bed, *arguments):
    """It sleeps between requests, and no thread of the copy keeps it waiting when it wakes."""
    os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    return bed.load("--completion", "sleep", *arguments)


def vm_beside(command, load, flags, by_qemu=False):
    """With no command, nothing is copied."""

    def measure(bed, target):
        layout = layouts.Layout()
        layout.scsi(layout.ram(bed.disk_mib // 4))
        if not by_qemu:
            exporting(layout, layout.file("uring", bed.file("tmpfs")))
        with contextlib.ExitStack() as stack:
            copy = stack.enter_context(copier(bed, command))
            daemon = stack.enter_context(bed.fresh_daemon(target, layout))
            stack.enter_context(off_the_reactors_core(bed))
            export = uri(daemon.dir / "disk.nbd")
            if by_qemu:
                export = stack.enter_context(qemu_nbd(bed, "tmpfs"))
            pool = stack.enter_context(concurrent.futures.ThreadPoolExecutor())
            vm = pool.submit(load, bed, *flags, *layout.sockets(daemon))
            rate = command and copy_rate(bed, lambda: copy(export), lambda _: not vm.done())
            total = vm.result()["total"]
        return {
            "IOPS": total["iops"],
            "median latency, us": total["latency_us"]["p50"],
            "p99 latency, us": total["latency_us"]["p99"],
            "the copy, MiB/s": rate or 0,
        }

    return measure


def workloads():
    for (tool, way), command in COMMANDS.items():
        for place in QEMU_CACHE_FLAGS:
            yield Workload(
                f"nbd-{tool}-{way}-{place}",
                f"{tool} {'into' if way == 'in' else 'out of'} an export of a file on {place}",
                copying(vscsid, place, command),
                baseline=("qemu-nbd", copying(qemu_nbd, place, command)),
            )
    for way in "out", "in":
        command = COMMANDS["nbdcopy", way]
        for name, flags in ("busy", BUSY), ("quiet", QUIET):
            yield Workload(
                f"nbd-{name}-vm-{way}",
                f"a {name} VM on a RAM disk, during a copy {way}",
                vm_beside(command, Bed.load, flags),
                baseline=("qemu-nbd", vm_beside(command, Bed.load, flags, by_qemu=True)),
            )
        for name, flags in ("streaming", STREAMING), ("quiet", QUIET):
            yield Workload(
                f"nbd-{name}-priority-{way}",
                f"a {name} VM whose load has priority, while its reactor serves a copy {way}",
                vm_beside(command, load_with_priority, flags),
                baseline=("alone", vm_beside(None, load_with_priority, flags)),
            )


WORKLOADS = list(workloads())

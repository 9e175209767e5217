"""IOPS from one reactor: 4 KiB random reads at depth 32 with interrupts wanted, unless stated."""

import contextlib
import json
import os
import subprocess
import tempfile

from support.daemon import wait_until

from . import layouts
from .workload import Workload, raced


@contextlib.contextmanager
def served(bed, target, layout, reactors=1):
    """A fresh daemon and its sockets."""
    with bed.fresh_daemon(target, layout, reactors) as daemon:
        yield daemon, layout.sockets(daemon)


def iops(make_disk, *flags, vms=1, blk=False, realistic=True):
    """Both sides' guests have 4 KiB pages."""

    def measure(bed, target):
        layout = layouts.serving(bed, make_disk, vms, blk, purpose=measure)
        # Filling a RAM disk takes longer than a run. Only one daemon at a time may have a file.
        start = bed.kept_daemon if layout.needs_prefill else bed.fresh_daemon
        with start(target, layout) as daemon:
            report = bed.load(
                *flags, *layout.sockets(daemon), huge_pages=False, realistic=realistic
            )
        return {"IOPS": report["total"]["iops"]}

    return measure


def fio(engine):
    def measure(bed, _):
        job = {
            "name": "bench",
            "filename": bed.file("disk"),
            "ioengine": engine,
            "direct": 1,
            "rw": "randread",
            "bs": "4k",
            "iodepth": 32,
            "time_based": 1,
            "runtime": f"{round(bed.seconds * 1000)}ms",
            "cpus_allowed": bed.cores[0],
            "output-format": "json",
        }
        report = subprocess.check_output(["fio", *(f"--{k}={v}" for k, v in job.items())])
        return {"IOPS": json.loads(report)["jobs"][0]["read"]["iops"]}

    return measure


def storage_daemon(bed, _):
    with tempfile.TemporaryDirectory(prefix="vscsi.") as folder:
        command = ["taskset", "-c", str(bed.cores[0]), "qemu-storage-daemon"]
        command += ["--object", "iothread,id=io", "--pidfile", f"{folder}/ready"]
        command += ["--blockdev", f"null-co,node-name=disk,size={bed.disk_mib << 20}"]
        command += [
            "--export",
            "vhost-user-blk,id=export,node-name=disk,iothread=io,"
            f"addr.type=unix,addr.path={folder}/blk",
        ]
        with subprocess.Popen(command) as process:
            try:
                wait_until(lambda: os.path.exists(f"{folder}/ready") or process.poll())
                return {"IOPS": bed.load(f"{folder}/blk")["total"]["iops"]}
            finally:
                process.kill()


POLLING = "--depth", 1, "--completion", "poll"

WORKLOADS = [
    raced("null", "null disk", iops(layouts.null)),
    raced("null-batched", "null disk, batched and compact", iops(layouts.null, realistic=False)),
    raced("ram-read", "RAM disk, reads", iops(layouts.ram)),
    raced("ram-write", "RAM disk, writes", iops(layouts.ram, "--writes", 100)),
    raced("ram-mixed", "RAM disk, 70% reads", iops(layouts.ram, "--writes", 30)),
    raced("48-vms", "48 VMs on splits of a RAM disk", iops(layouts.ram, vms=48)),
    raced("48-vms-depth-1", "48 VMs at depth 1", iops(layouts.ram, "--depth", 1, vms=48)),
    raced("raid0", "RAID0 over four RAM disks", iops(layouts.raid0)),
    raced("blk", "vhost-user-blk, RAM disk", iops(layouts.ram, blk=True)),
    Workload(
        "blk-qemu",
        "vhost-user-blk, null disk",
        iops(layouts.null, blk=True),
        baseline=("qemu-storage-daemon", storage_daemon),
    ),
    raced("null-depth-1", "null disk, depth 1, guest polling", iops(layouts.null, *POLLING)),
    raced("ram-depth-1", "RAM disk, depth 1, guest polling", iops(layouts.ram, *POLLING)),
    raced("ram-64k", "RAM disk, 64 KiB reads", iops(layouts.ram, "--size", "64k")),
]

for engine, fio_engine in ("aio", "libaio"), ("uring", "io_uring"):
    on_tmpfs, on_disk = (iops(layouts.file(engine, place)) for place in ("tmpfs", "disk"))
    title = f"file on the disk, direct, {engine}"
    WORKLOADS += [
        raced(f"tmpfs-{engine}", f"file on tmpfs, {engine}", on_tmpfs),
        raced(f"disk-{engine}", title, on_disk),
        Workload(f"disk-{engine}-fio", title, on_disk, baseline=("fio", fio(fio_engine))),
    ]

PROTECTION = []
for kind, share in ("read", 0), ("write", 100):
    for size, suffix in (512, ""), (4096, "-4k"):
        plain = iops(layouts.ram_with(block_size=size), "--writes", share)
        protected = iops(layouts.protected(size), "--writes", share, "--protection")
        name, title = f"pi-{kind}{suffix}", f"RAM disk, protected {kind}s of {size}-byte blocks"
        PROTECTION.append(Workload(name, title, protected, baseline=("unprotected", plain)))
        if size == 512:
            title += "; the peer's are unprotected"
            PROTECTION.append(Workload(f"{name}-peer", title, protected, peer_measure=plain))

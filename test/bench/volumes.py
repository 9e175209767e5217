"""Volumes and snapshots: their speed, their pauses, and opening a large store."""

import contextlib
import os
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from support.daemon import frozen
from support.frontend import ScsiFrontend, wait_all
from support.perf import run_perf
from support.usage import resident_kib

from . import simulated
from .bed import built
from .density import timed
from .layouts import Layout
from .nvme_path import require_zero_copy
from .workload import Workload, raced

CLUSTER_MIB = 4
METADATA_MIB = 12  # SPDK's on the simulated drive, which keeps so much; no volume's data is there
PREFILL = "--prefill", "--size", "128k", "--depth", 8, "--warmup", 0, "--time", 0.001
LARGE_TIB, LARGE_VOLUMES = 16, 1000


def add_store(layout, base, **params):
    """SPDK would otherwise clear the whole device."""
    params |= {"bdev_name": base, "lvs_name": "pool", "clear_method": "none"}
    layout.call("bdev", "bdev_lvol_create_lvstore", **params)


def add_volumes(layout, count, mib, thin=False):
    for number in range(count):
        params = {"lvol_name": f"v{number}", "size_in_mib": mib, "thin_provision": thin}
        layout.call("bdev", "bdev_lvol_create", lvs_name="pool", **params)
    return [f"pool/v{number}" for number in range(count)]


def snapshot(daemon, name):
    return daemon.rpc("bdev_lvol_snapshot", lvol_name="pool/v0", snapshot_name=name)


# ---- On the simulated drive ----


def guests(bed, daemon, *arguments):
    return simulated.Guests(daemon, *bed.load_flags(), "--cpus", bed.load_cores[0], *arguments)


@contextlib.contextmanager
def on_drive(bed, target, vms, splits=False):
    """Gives the daemon and its sockets. Each disk is written through, so reads reach the drive."""
    layout = Layout()
    layout.simulated = True
    drive = layout.nvme(simulated.ADDRESS)
    if not splits:
        add_store(layout, drive, num_md_pages_per_cluster_ratio=1)
    layout.scsi(*(layout.split(drive, vms) if splits else add_volumes(layout, vms, bed.disk_mib)))
    bed.end_kept_daemons()
    daemon = target.daemon(layout)
    with simulated.give_drive(daemon, 10, bed.load_cores[0], 0 if splits else METADATA_MIB):
        if not splits:
            with guests(bed, daemon, *PREFILL, *layout.sockets(daemon)) as filling:
                filling.wait()
        yield daemon, layout.sockets(daemon)
    if target is not bed.ours:
        simulated.PEERS_LOCK.unlink(missing_ok=True)


def read_iops(bed, target, daemon, *arguments):
    daemon.rpc("bdev_reset_iostat")
    with guests(bed, daemon, "--span", f"{bed.disk_mib}m", *arguments) as load:
        bed.record_profile()
        report = load.wait()
    if target is bed.ours:
        require_zero_copy(daemon)
    if not 0 < report["total"]["requests"] <= report["drive_commands"]:
        raise RuntimeError(f"the drive saw only {report['drive_commands']} commands")
    return {"IOPS": report["total"]["iops"]}


def many_vms(splits=False):
    def measure(bed, target):
        with on_drive(bed, target, 48, splits) as (daemon, sockets):
            return read_iops(bed, target, daemon, "--depth", 8, *sockets)

    return measure


def under_snapshots(count):
    """Random writes go on between the snapshots, so that each of them holds some of the data."""

    def measure(bed, target):
        with on_drive(bed, target, 1) as (daemon, sockets):
            writes = "--time", 2, "--writes", 100, "--rate", 4 * bed.disk_mib
            with guests(bed, daemon, *writes, *sockets) as load:
                for number in range(count):
                    snapshot(daemon, f"s{number}")
                    time.sleep(1.5 / count)
                load.wait()
            return read_iops(bed, target, daemon, "--depth", 128, *sockets)

    return measure


def pauses(bed, target):
    """The neighbour's longest wait shows the machine's own noise too."""
    with on_drive(bed, target, 2) as (daemon, sockets):
        snapshot(daemon, "first")  # which makes it thin
        daemon.rpc("bdev_lvol_resize", name="pool/v0", size_in_mib=1 << 20)
        calls_s = []
        with guests(bed, daemon, "--time", 2, "--depth", 1, "--span", "1m", *sockets) as load:
            for number in range(20):
                calls_s.append(timed(lambda name=f"s{number}": snapshot(daemon, name)))
                daemon.rpc(
                    "bdev_lvol_clone", snapshot_name=f"pool/s{number}", clone_name=f"c{number}"
                )
            own, other = (vm["latency_us"]["max"] / 1000 for vm in load.wait()["sockets"])
    return {
        "its VM's longest wait, ms": own,
        "the neighbour's, ms": other,
        "a snapshot call, ms": 1000 * statistics.median(calls_s),
    }


# ---- On a file ----


@contextlib.contextmanager
def sparse_file(folder, size):
    with tempfile.TemporaryDirectory(prefix="vscsi-bench.", dir=folder) as made:
        path = Path(made, "store").resolve()
        path.touch()
        os.truncate(path, size)
        yield str(path)


def time_writes(daemon, vm, lbas):
    """They are all in the ring before the daemon runs, so Python's own speed does not count."""
    ring = vm.queues[0]
    with frozen(daemon.process):
        goal = (ring.used_index + len(lbas)) % 65536
        writes = [vm.submit_write(lba, b"\1" * 4096) for lba in lbas]
        start = time.perf_counter()
    while ring.used_index != goal and daemon.process.poll() is None:
        pass
    elapsed_s = time.perf_counter() - start
    for reply in wait_all(writes):
        reply.check()
    return elapsed_s


def first_writes(place):
    """One to each cluster, 32 at a time."""

    def measure(bed, target):
        clusters = bed.disk_mib // CLUSTER_MIB
        lbas = [(cluster * CLUSTER_MIB << 11) + 8 for cluster in range(clusters)]
        random.Random(0).shuffle(lbas)
        folder = "/dev/shm" if place == "tmpfs" else bed.options.dir
        with sparse_file(folder, (2 * bed.disk_mib + 64) << 20) as path:
            layout = Layout()
            add_store(layout, base := layout.file("aio", path))
            layout.scsi(*add_volumes(layout, 1, bed.disk_mib, thin=True))
            with bed.fresh_daemon(target, layout) as daemon:
                (socket,) = layout.sockets(daemon)
                run_perf(*PREFILL, socket)
                snapshot(daemon, "s")
                daemon.rpc("bdev_reset_iostat")
                with ScsiFrontend(socket) as vm:
                    vm.clear_unit_attentions()
                    batches = (lbas[at : at + 32] for at in range(0, clusters, 32))
                    elapsed_s = sum(time_writes(daemon, vm, batch) for batch in batches)
                stats = {one["name"]: one for one in daemon.rpc("bdev_get_iostat")["bdevs"]}
        written_kib = stats[base]["bytes_written"] / 1024
        return {"IOPS": clusters / elapsed_s, "KiB written for each": written_kib / clusters}

    return measure


def make_large_store(bed, target, path):
    """SPDK's thick volumes take their clusters at once. Ours only set them aside."""
    layout, ours = Layout(), target is bed.ours
    add_store(layout, layout.file("aio", path), num_md_pages_per_cluster_ratio=1)
    with bed.fresh_daemon(target, layout) as daemon, daemon.connect() as rpc:
        clusters = rpc.call("bdev_lvol_get_lvstores")[0]["free_clusters"]
        size = {"size_in_mib": (clusters // LARGE_VOLUMES + ours) * CLUSTER_MIB}
        for number in range(LARGE_VOLUMES):
            name = {"lvs_name": "pool", "lvol_name": f"v{number}"}
            rpc.call("bdev_lvol_create", **name, **size, thin_provision=ours)
        daemon.kill()
    if ours:
        subprocess.run([built("build/test/fill_store"), path, str(LARGE_VOLUMES)], check=True)


def open_large_store(bed, target):
    """Until a volume can be given to a VM."""

    def open_it():
        daemon.rpc("bdev_aio_create", name="disk0", filename=path, block_size=512)
        daemon.rpc("bdev_wait_for_examine")
        daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="pool/v0")

    with sparse_file("/dev/shm", LARGE_TIB << 40) as path:
        make_large_store(bed, target, path)
        with bed.fresh_daemon(target, Layout()) as daemon:
            before_kib = resident_kib(daemon.pid)
            elapsed_s = timed(open_it)
            grown_kib = resident_kib(daemon.pid) - before_kib
            (store,) = daemon.rpc("bdev_lvol_get_lvstores")
            listed = daemon.rpc("bdev_lvol_get_lvols")
    if store["free_clusters"] > LARGE_VOLUMES or len(listed) != LARGE_VOLUMES:
        raise RuntimeError(f"it is not full, or has only {len(listed)} volumes: {store}")
    return {"opening, s": elapsed_s, "resident MiB a TiB": grown_kib / 1024 / LARGE_TIB}


MANY = "simulated NVMe, 48 VMs on volumes at depth 8"
DEEP = "simulated NVMe, reads under 100 snapshots at depth 128"
FIRST = "first 4 KiB writes after a snapshot, in a file on"

WORKLOADS = [
    raced("lvol-48x8", MANY, many_vms()),
    Workload("lvol-48x8-splits", MANY, many_vms(), baseline=("splits", many_vms(splits=True))),
    raced("lvol-snapshots", DEEP, under_snapshots(100)),
    Workload(
        "lvol-snapshots-none", DEEP, under_snapshots(100), baseline=("none", under_snapshots(0))
    ),
    raced("lvol-first-write", f"{FIRST} tmpfs", first_writes("tmpfs")),
    raced("lvol-first-write-disk", f"{FIRST} the disk", first_writes("disk"), most_runs=3),
    raced("lvol-pause", "20 snapshots and clones of a 1 TiB volume that a VM reads", pauses),
    raced(
        "lvol-open",
        "opening a full 16 TiB store of 1,000 volumes on tmpfs, after a kill",
        open_large_store,
        most_runs=3,
    ),
]

"""What idle VMs cost, how the daemon scales, and how it shares itself among VMs."""

import functools
import os
import statistics
import subprocess
import time

from support.daemon import wait_until
from support.perf import Perf, run_perf
from support.usage import cpu_seconds, resident_kib

from . import layouts
from .bed import built
from .speed import served
from .targets import Ours
from .workload import Workload, raced

HELD_IOPS = 20_000
TARGETS_PER_CONTROLLER = 250


def timed(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


# ---- Idle ----


def idle_memory(bed, target):
    with target.daemon(layouts.serving(bed, layouts.null)) as daemon:
        return {"resident MiB": resident_kib(daemon.pid) / 1024}


def idle_vms(make_disk):
    def measure(bed, target):
        layout = layouts.serving(bed, make_disk, 96)
        with target.daemon(layout) as daemon:
            alone_kib = resident_kib(daemon.pid)
            with bed.idle_vms(layout.sockets(daemon)):
                time.sleep(bed.seconds / 4)
                before_s = cpu_seconds(daemon.pid)
                elapsed_s = timed(lambda: time.sleep(bed.seconds))
                return {
                    "% of a core": 100 * (cpu_seconds(daemon.pid) - before_s) / elapsed_s,
                    "resident KiB a VM": (resident_kib(daemon.pid) - alone_kib) / 96,
                }

    return measure


def idle_on_the_model(bed, _target):
    program = built("build/test/vscsid-on-model")
    return idle_vms(layouts.model)(bed, Ours(bed.cores, program))


def paced(rate):
    def measure(bed, target):
        with served(bed, target, layouts.serving(bed, layouts.null)) as (_, sockets):
            total = bed.load("--depth", 1, "--rate", rate, *sockets)["total"]
        return {
            "median latency, us": total["latency_us"]["p50"],
            "p99 latency, us": total["latency_us"]["p99"],
            "kicks an I/O": total["kicks_per_io"],
        }

    return measure


def wake_on_a_running_core(bed, target):
    """A halted core takes long to wake, above all a virtual one, and that is not the daemon's."""
    spin = ["chrt", "--idle", "0", "sh", "-c", "while :; do :; done"]
    with subprocess.Popen(spin) as spinner:
        try:
            os.sched_setaffinity(spinner.pid, bed.cores[:1])
            return paced(100)(bed, target)
        finally:
            spinner.kill()


def busy_vm(others_connected):
    def measure(bed, target):
        with served(bed, target, layouts.serving(bed, layouts.null, 96)) as (_, sockets):
            idle = ["--and", "--depth", 0, *sockets[1:]] if others_connected else []
            return {"IOPS": bed.load(sockets[0], *idle)["total"]["iops"]}

    return measure


# ---- Scale ----


def many_controllers(bed, target):
    layout = layouts.Layout()
    layout.scsi(*(layout.null(bed.disk_mib) for _ in range(500)))
    start = time.perf_counter()
    with served(bed, target, layout) as (daemon, sockets):
        started = time.perf_counter()
        with Perf(
            "--time", bed.seconds, "--warmup", 0, "-d", 1, "--cpus", bed.load_cores[0], *sockets
        ) as perf:
            connected, resident = time.perf_counter(), resident_kib(daemon.pid)
            report = perf.wait()
    return {
        "start, s": started - start,
        "connect, s": connected - started,
        "resident MiB": resident / 1024,
        "IOPS at depth 1": report["total"]["iops"],
        "IOPS of the slowest VM": min(vm["iops"] for vm in report["sockets"]),
    }


def add_disks(daemon, count):
    with daemon.connect() as rpc:
        for index in range(count):
            controller, target = divmod(index, TARGETS_PER_CONTROLLER)
            name, controller = f"disk{index}", f"vhost.{controller}"
            if not target:
                rpc.call("vhost_create_scsi_controller", ctrlr=controller)
            rpc.call("bdev_null_create", name=name, num_blocks=2048, block_size=512)
            rpc.call(
                "vhost_scsi_controller_add_target",
                ctrlr=controller,
                scsi_target_num=target,
                bdev_name=name,
            )


def cost_per_disk(count):
    def measure(bed, target):
        with target.daemon(layouts.Layout()) as daemon:
            empty_kib = resident_kib(daemon.pid)
            set_up_s = timed(lambda: add_disks(daemon, count))
            resident = resident_kib(daemon.pid) - empty_kib
            listings = "bdev_get_bdevs", "vhost_get_controllers"
            list_s = timed(lambda: [daemon.rpc(method) for method in listings])
            save_s = timed(daemon.save_config)
        return {
            "set-up, us a disk": 1e6 * set_up_s / count,
            "save_config, us a disk": 1e6 * save_s / count,
            "listing, us a disk": 1e6 * list_s / count,
            "resident KiB a disk": resident / count,
        }

    return measure


def on_reactors(count):
    """Checking CRCs is work for the core alone. The load sleeps, as it may have no core."""

    def measure(bed, target):
        with served(bed, target, layouts.serving(bed, layouts.protected()), count) as (_, sockets):
            flags = (
                "--queues",
                4,
                "--size",
                "256k",
                "--span",
                "4m",
                "--protection",
                "--completion",
                "sleep",
            )
            report = run_perf("--time", bed.seconds, *flags, *sockets)
        return {"MiB/s": report["total"]["mib_per_s"]}

    return measure


def restart(bed, target, vms=48, iops_each=1000):
    layout = layouts.serving(bed, layouts.null, vms)

    def unserved(names):
        stats = daemon.rpc("bdev_get_iostat", names=names)["bdevs"]
        return [disk["name"] for disk in stats if not disk["num_read_ops"]]

    def start_and_serve(left):
        """Listing every disk again and again would slow the daemon, so it watches one."""
        daemon.start()
        while left:
            wait_until(lambda last=left[-1:]: perf.check() or not unserved(last), "I/O")
            left = unserved(left)

    flags = "--time", 0, "--depth", 1, "--rate", iops_each, "--completion", "sleep", "--reconnect"
    with served(bed, target, layout) as (daemon, sockets), Perf(*flags, *sockets) as perf:
        disks = [
            name for name, disk in daemon.bdevs().items() if "split" in disk["driver_specific"]
        ]
        assert len(disks) == vms
        daemon.kill()
        elapsed_s = timed(lambda: start_and_serve(disks))
        perf.finish()
    return {"exec to I/O on all, ms": 1000 * elapsed_s}


# ---- Sharing ----


def equal_shares(bed, target):
    with served(bed, target, layouts.serving(bed, layouts.ram, 48)) as (_, sockets):
        rates = [vm["iops"] for vm in bed.load(*sockets)["sockets"]]
    return {
        "fastest less slowest, % of mean": 100 * (max(rates) - min(rates)) / statistics.mean(rates)
    }


def beside_flood(*flood):
    def measure(bed, target):
        with served(bed, target, layouts.serving(bed, layouts.ram, 2)) as (_, (quiet, loud)):
            report = bed.load("--depth", 1, quiet, "--and", *bed.guest_flags(), *flood, loud)
        return {
            "p99 latency at depth 1, us": report["sockets"][0]["latency_us"]["p99"],
            "IOPS of the flood": report["sockets"][1]["iops"],
        }

    return measure


def held(vms, depth=1):
    def measure(bed, target):
        layout = layouts.Layout()
        disks = [layout.null(bed.disk_mib) for _ in range(vms)]
        with served(bed, target, layout.scsi(*disks)) as (daemon, sockets):
            for disk in disks:
                daemon.rpc("bdev_set_qos_limit", name=disk, rw_ios_per_sec=HELD_IOPS)
            report = bed.load("--depth", depth, *sockets)
        worst = max(abs(vm["iops"] / HELD_IOPS - 1) for vm in report["sockets"])
        return {
            "IOPS": report["total"]["iops"],
            "worst VM's error, %": 100 * worst,
            "p99 latency, us (50 is even)": report["total"]["latency_us"]["p99"],
        }

    return measure


BACK_ENDS = {
    "null": layouts.null,
    "ram": layouts.ram,
    "aio": layouts.file("aio", "disk"),
    "uring": layouts.file("uring", "disk"),
}

WORKLOADS = [
    raced("idle-memory", "the idle daemon with one null disk", idle_memory),
    *(
        raced(f"idle-{name}", f"96 idle VMs on splits of one {name} disk", idle_vms(make_disk))
        for name, make_disk in BACK_ENDS.items()
    ),
    raced("idle-nvme", "the same on a drive", idle_vms(layouts.nvme), needs=("nvme",)),
    Workload("idle-nvme-model", "the same on the model of a drive", idle_on_the_model),
    raced("wake", "requests 10 ms apart, each of which ends a sleep", paced(100)),
    Workload("wake-no-halt", "the same if the core never halts", wake_on_a_running_core),
    raced("kicks", "20,000 IOPS at depth 1", paced(20_000)),
    Workload(
        "busy-beside-idle",
        "one busy VM beside 95 idle ones, null disk",
        busy_vm(others_connected=True),
        baseline=("alone", busy_vm(others_connected=False)),
    ),
    Workload("500-controllers", "500 VMs on null disks", many_controllers),
    Workload(
        "5000-disks",
        "5,000 disks; a ratio of 1 is linear growth",
        cost_per_disk(5000),
        baseline=("1,000 disks", cost_per_disk(1000)),
    ),
    Workload(
        "two-reactors",
        "one VM with four queues, 256 KiB reads of a small protected RAM disk",
        on_reactors(2),
        baseline=("one reactor", on_reactors(1)),
    ),
    Workload("restart", "SIGKILL and a restart under 48 VMs", restart),
    Workload(
        "restart-1000",
        "the same under 1,000 VMs",
        functools.partial(restart, vms=1000, iops_each=10),
    ),
    raced("equal-shares", "48 equal VMs on splits of a RAM disk", equal_shares),
    raced("flood-deep", "a VM beside one at depth 128", beside_flood("--depth", 128)),
    raced("flood-large", "a VM beside one with 1 MiB reads", beside_flood("--size", "1m")),
    *(raced(f"held-{vms}", f"{vms} VMs held to 20,000 IOPS", held(vms)) for vms in (24, 48, 96)),
    raced("held-96-depth-4", "the same at depth 4", held(96, depth=4)),
]

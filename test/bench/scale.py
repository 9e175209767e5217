"""What thousands of queues, LUNs and disks cost."""

import contextlib
import statistics

from support.frontend import ScsiFrontend
from support.perf import Perf

from . import layouts
from .density import timed
from .speed import served
from .workload import Workload

IDLE_VMS, QUEUES_EACH = 48, 126  # with the control and event queues, 6,144 in all
LUNS_EACH = 256


def first_request(idle_vms):
    """Its requests are 10 ms apart, so each finds its queue idle."""

    def measure(bed, target):
        layout = layouts.serving(bed, layouts.null, 2 + IDLE_VMS)
        with served(bed, target, layout) as (_, (rare, busy, *others)):
            idle = "--time", 0, "--warmup", 0, "--depth", 0, "--queues", QUEUES_EACH
            with Perf(*idle, *others[:idle_vms]) if idle_vms else contextlib.nullcontext():
                report = bed.load("--depth", 1, "--rate", 100, rare, "--and", busy)
        latency = report["sockets"][0]["latency_us"]
        return {
            "median latency, us": latency["p50"],
            "p99 latency, us": latency["p99"],
            "IOPS of the busy VM": report["sockets"][1]["iops"],
        }

    return measure


def null_disks(count):
    layout = layouts.Layout()
    return layout, [layout.null(1) for _ in range(count)]


def connect(count):
    def measure(bed, target):
        layout, disks = null_disks(count)
        layout.call("vhost_scsi", "vhost_create_scsi_controller", ctrlr="vm")
        for index, disk in enumerate(disks):
            number, lun = divmod(index, LUNS_EACH)
            place = {"ctrlr": "vm", "scsi_target_num": number, "lun": lun, "bdev_name": disk}
            layout.call("vhost_scsi", "vhost_scsi_controller_add_target", **place)

        def first_command():
            vm = stack.enter_context(ScsiFrontend(daemon.socket("vm")))
            vm.clear_unit_attentions()

        with target.daemon(layout) as daemon, contextlib.ExitStack() as stack:
            elapsed_s = timed(first_command)
        return {"connecting, us a LUN": 1e6 * elapsed_s / count, "connecting, s": elapsed_s}

    return measure


def kept_change(bed, target):
    layout, disks = null_disks(10_000)
    daemon = target.daemon(layout.scsi(*disks, disks_each=250))
    daemon.flags += ["--keep-config", daemon.dir / "kept.json"]
    with daemon, daemon.connect() as rpc:
        times_s = [
            timed(lambda disk=disk: rpc.call("bdev_set_qos_limit", name=disk, rw_ios_per_sec=1000))
            for disk in disks[:21]
        ]
        return {
            "one change, ms": 1000 * statistics.median(times_s),
            "the file, MB": (daemon.dir / "kept.json").stat().st_size / 1e6,
        }


WORKLOADS = [
    Workload(
        "first-request",
        "a request on an idle queue, beside a busy VM and 6,144 idle queues",
        first_request(IDLE_VMS),
        baseline=("no idle queues", first_request(0)),
    ),
    Workload(
        "16384-luns",
        "a VM with 16,384 LUNs connects; a ratio of 1 is linear growth",
        connect(16_384),
        baseline=("4,096 LUNs", connect(4096)),
        most_runs=3,
    ),
    Workload(
        "kept-change",
        "one change to a kept configuration of 10,000 disks",
        kept_change,
        most_runs=3,
    ),
]

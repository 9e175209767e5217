"""An image on a Ceph cluster of our own, on loopback and in RAM, beside fio's rbd engine.

The cluster runs on the same cores as both sides, so fio and the load are pinned to none.
"""

import functools
import json
import os
import subprocess

from support.ceph import POOL, USER, Cluster
from support.daemon import Daemon
from support.perf import run_perf

from .workload import Workload

IMAGE_MIB = 256


@functools.cache
def cluster_and_image(bed):
    cluster = bed.stack.enter_context(Cluster())
    image = cluster.image(IMAGE_MIB)
    cluster.admin.write(image, 0, os.urandom(1 << 20) * IMAGE_MIB)
    return cluster, image


def ours(writes, share_cores):
    """By default the reactor keeps its core to itself, and so takes it from the cluster."""

    def measure(bed, target):
        cluster, image = cluster_and_image(bed)
        flags = ["--poll-time", 1] if share_cores else []
        cores = {"core_mask": target.mask(len(bed.cores))} if share_cores else {}
        timing = "--time", bed.seconds, "--warmup", bed.seconds / 4
        load = "--completion", "sleep", "--writes", 100 * writes
        bed.end_kept_daemons()
        with Daemon(*flags, mask=target.mask(1)) as daemon:
            daemon.rpc("bdev_rbd_register_cluster", name="c", **cluster.files(), **cores)
            disk = daemon.rpc(
                "bdev_rbd_create", cluster_name="c", pool_name=POOL, rbd_name=image, block_size=512
            )
            report = run_perf(*timing, *load, daemon.controller("vm", disk))
        return {"IOPS": report["total"]["iops"]}

    return measure


def fio(writes):
    def measure(bed, _):
        cluster, image = cluster_and_image(bed)
        direction = "write" if writes else "read"
        job = {
            "name": "bench",
            "ioengine": "rbd",
            "clientname": USER,
            "pool": POOL,
            "rbdname": image,
            "direct": 1,  # which turns librbd's cache off, as ours is
            "rw": f"rand{direction}",
            "bs": "4k",
            "iodepth": 32,
            "time_based": 1,
            "ramp_time": f"{round(bed.seconds * 250)}ms",
            "runtime": f"{round(bed.seconds * 1000)}ms",
            "output-format": "json",
        }
        report = subprocess.check_output(
            ["fio", *(f"--{key}={value}" for key, value in job.items())],
            env=os.environ | {"CEPH_CONF": str(cluster.config_file)},
        )
        return {"IOPS": json.loads(report)["jobs"][0][direction]["iops"]}

    return measure


WORKLOADS = [
    Workload(name, f"Ceph image, {title}", ours(writes, share_cores), baseline=("fio", fio(writes)))
    for name, title, writes, share_cores in [
        ("rbd-fio", "reads, sharing every core as fio does", False, True),
        ("rbd-fio-write", "writes, sharing every core as fio does", True, True),
        ("rbd-fio-polling", "reads, with a core kept for the reactor", False, False),
    ]
]

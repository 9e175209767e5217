"""An image on a Ceph cluster of our own, on loopback and in RAM, beside fio's rbd engine.

The cluster runs on the same cores as both sides, so fio and the load are pinned to none.
"""

import functools
import json
import os
import subprocess

from support.ceph import POOL, USER, Cluster
from support.perf import run_perf

from .layouts import Layout
from .workload import Workload

IMAGE_MIB = 256


@functools.cache
def cluster_and_image(bed):
    cluster = bed.stack.enter_context(Cluster())
    image = cluster.image(IMAGE_MIB)
    cluster.admin.write(image, 0, os.urandom(1 << 20) * IMAGE_MIB)
    return cluster, image


def ours(writes):
    def measure(bed, target):
        cluster, image = cluster_and_image(bed)
        layout = Layout()
        layout.scsi(
            layout.disk(
                "bdev_rbd_create",
                **cluster.disk(image),
            )
        )
        timing = "--time", bed.seconds, "--warmup", bed.seconds / 4
        load = "--completion", "sleep", "--writes", 100 * writes
        with bed.fresh_daemon(target, layout) as daemon:
            report = run_perf(*timing, *load, *layout.sockets(daemon))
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
    Workload(name, f"Ceph image, {kind}", ours(writes), baseline=("fio", fio(writes)))
    for name, kind, writes in [("rbd-fio", "reads", False), ("rbd-fio-write", "writes", True)]
]

"""The daemon's counters at one moment, for vscsi-top and the exporter."""

import argparse
import base64
import dataclasses
import math
import struct
from collections import Counter

from .client import Client, Json
from .inventory import Inventory, take_inventory
from .shell import seconds

# Requests, by the nanosecond at which their bucket ends.
Histogram = Counter[int]

# Each type of request, and the key of its bytes in bdev_get_iostat.
OPS = {
    "read": "bytes_read",
    "write": "bytes_written",
    "unmap": "bytes_unmapped",
    "write_zeroes": "bytes_zeroed",
    "copy": "bytes_copied",
    "write_same": "bytes_written_same",
    "compare_and_write": "bytes_compared",
    "flush": None,
}


def decode_histogram(encoded: Json | None) -> Histogram:
    histogram = Histogram()
    if encoded:
        per_range = 1 << encoded["granularity"]
        counts = base64.b64decode(encoded["histogram"])
        for bucket, count in enumerate(struct.unpack(f"<{len(counts) // 8}Q", counts)):
            if count:
                ranges, step = divmod(bucket, per_range)
                ranges += encoded["min_range"]
                histogram[(per_range + step + 1) << (ranges - 1) if ranges else step + 1] = count
    return histogram


@dataclasses.dataclass
class Snapshot(Inventory):
    time_ns: int
    reactors: dict[int, Json]  # by core
    iostat: dict[str, Json]  # a disk that is waiting or withheld has none
    has_disk_histograms: bool
    jobs: list[Json]


def take_snapshot(client: Client, most_disks_with_histograms: float = math.inf) -> Snapshot:
    """The same few calls, however many VMs and disks there are."""
    inventory = take_inventory(client)
    histograms = len(inventory.disks) <= most_disks_with_histograms
    threads = client.call("thread_get_stats", {"histograms": True})["threads"]
    iostat = client.call("bdev_get_iostat", {"histograms": histograms})
    for thread in threads:
        for queue in thread["queues"]:
            vm = inventory.vms.get(queue["ctrlr"])
            if vm and queue["queue"] >= vm.first_request_queue:
                vm.queues[queue["queue"]] = queue
    return Snapshot(
        **vars(inventory),
        time_ns=iostat["ticks"],
        reactors={thread["lcore"]: thread for thread in threads},
        iostat={disk["name"]: disk for disk in iostat["bdevs"]},
        has_disk_histograms=histograms,
        jobs=client.call("job_get_jobs"),
    )


def add_connection_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-s", dest="socket", help="the daemon's RPC socket, if it was started with -r")
    add("-t", dest="timeout", type=seconds, default=10, help="seconds to wait for a reply (10)")

"""The daemon's counters at one moment, for vscsi-top and the exporter."""

import argparse
import base64
import dataclasses
import struct
from collections import Counter

from .client import Client, Json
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
SCSI_FIRST_REQUEST_QUEUE = 2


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
class Vm:
    """A controller, and the VM that is connected to it if there is one."""

    connected: bool
    disks: list[str]
    first_request_queue: int
    queues: dict[int, Json] = dataclasses.field(default_factory=dict)  # the request queues

    @classmethod
    def from_listing(cls, listing: Json) -> "Vm":
        connected, device = bool(listing["sessions"]), listing["backend_specific"]
        if "block" in device:
            return cls(connected, list(filter(None, [device["block"]["bdev"]])), 0)
        disks = [lun["bdev_name"] for target in device["scsi"] for lun in target["luns"]]
        return cls(connected, list(dict.fromkeys(disks)), SCSI_FIRST_REQUEST_QUEUE)


@dataclasses.dataclass
class Snapshot:
    time_ns: int
    reactors: dict[int, Json]  # by core
    vms: dict[str, Vm]
    disks: dict[str, Json]


def take_snapshot(client: Client) -> Snapshot:
    """Three calls, however many VMs and disks there are."""
    vms = {one["ctrlr"]: Vm.from_listing(one) for one in client.call("vhost_get_controllers")}
    threads = client.call("thread_get_stats", {"histograms": True})["threads"]
    iostat = client.call("bdev_get_iostat", {"histograms": True})
    for thread in threads:
        for queue in thread["queues"]:
            vm = vms.get(queue["ctrlr"])
            if vm and queue["queue"] >= vm.first_request_queue:
                vm.queues[queue["queue"]] = queue
    return Snapshot(
        iostat["ticks"],
        {thread["lcore"]: thread for thread in threads},
        vms,
        {disk["name"]: disk for disk in iostat["bdevs"]},
    )


def add_connection_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-s", dest="socket", help="the daemon's RPC socket, if it was started with -r")
    add("-t", dest="timeout", type=seconds, default=10, help="seconds to wait for a reply (10)")

"""What the tests of the vhost layer share."""

import contextlib
import os
import random

from .daemon import wait_until
from .perf import verified_load
from .usage import descriptor_count, shared_mappings

SOAK = bool(os.environ.get("VSCSI_SOAK"))
FOREVER_US = 3_600_000_000
LATENCIES = "avg_read", "p99_read", "avg_write", "p99_write"


def pattern(seed, size=4096):
    return random.Random(seed).randbytes(size)


def file_disk(daemon, name, path, engine="uring", mib=16, **params):
    with open(path, "ab") as file:
        file.truncate(mib << 20)
    return daemon.rpc(f"bdev_{engine}_create", name=name, filename=str(path), **params)


def delayed(daemon, base, usual_us=0, rare_us=0):
    """Stacks a delay device on `base`, and returns its name."""
    latencies = {f"{kind}_latency": rare_us if "p99" in kind else usual_us for kind in LATENCIES}
    return daemon.rpc("bdev_delay_create", name=f"slow-{base}", base_bdev_name=base, **latencies)


def set_delay(daemon, disk, latency_us):
    for kind in LATENCIES:
        daemon.rpc(
            "bdev_delay_update_latency",
            delay_bdev_name=disk,
            latency_type=kind,
            latency_us=latency_us,
        )


@contextlib.contextmanager
def hanging(daemon, disk):
    """Inside, a delay device completes nothing."""
    set_delay(daemon, disk, FOREVER_US)
    try:
        yield
    finally:
        if daemon.process:
            set_delay(daemon, disk, 0)


def sessions(daemon, controller):
    return daemon.rpc("vhost_get_controllers", name=controller)[0]["sessions"]


def queue_reactors(daemon, controller):
    """The core that serves each request queue of a SCSI controller."""
    (session,) = sessions(daemon, controller)
    return [queue["lcore"] for queue in session["queues"] if queue["queue"] >= 2]


def in_flight(daemon, controller):
    """The requests that the daemon has taken, and not completed."""
    return sum(session["inflight_task_cnt"] for session in sessions(daemon, controller))


def wait_in_flight(daemon, controller, count):
    wait_until(lambda: in_flight(daemon, controller) == count, f"{count} requests in flight")


def wait_vacant(daemon, controller):
    wait_until(lambda: not sessions(daemon, controller), f"{controller} to be free")


def transfers(daemon, disk):
    """The reads and writes that it has completed."""
    (stats,) = daemon.rpc("bdev_get_iostat", names=[disk])["bdevs"]
    return stats["num_read_ops"] + stats["num_write_ops"]


def wait_served(daemon, disk, load, count=50):
    """Until `load`, a running vscsi-perf, has had so many more requests done on `disk`."""
    goal = transfers(daemon, disk) + count
    wait_until(lambda: load.check() or transfers(daemon, disk) >= goal, f"I/O on {disk}")


@contextlib.contextmanager
def neighbour(daemon):
    """A VM with verified I/O on every reactor. Gives a function that checks that it is served."""
    disk = daemon.malloc("neighbour", mib=2)
    socket = daemon.controller("neighbour", disk)
    with verified_load("--queues", 2, "--depth", 4, "--rate", 4000, socket) as load:
        yield lambda: wait_served(daemon, disk, load, 8)
        assert load.finish()["total"]["verified_reads"]


@contextlib.contextmanager
def leaving_nothing(daemon):
    """Afterwards the daemon's descriptors and shared mappings must go back to what they were."""
    descriptors, mappings = descriptor_count(daemon.pid), shared_mappings(daemon.pid)
    yield
    wait_until(lambda: len(shared_mappings(daemon.pid)) <= len(mappings), "mappings to go")
    wait_until(lambda: descriptor_count(daemon.pid) <= descriptors, "descriptors to close")

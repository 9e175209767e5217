"""What the tests of the vhost layer share."""

import collections
import contextlib
import os

from . import storage
from .calls import delay_device, in_flight, iostat, sessions, set_delay
from .daemon import wait_until
from .perf import verified_load
from .usage import descriptors, shared_mappings

SOAK = bool(os.environ.get("VSCSI_SOAK"))
FOREVER_US = 3_600_000_000


def pattern(seed, size=4096):
    return storage.noise(size, seed)


def file_disk(daemon, name, path, engine="uring", mib=16, **params):
    return storage.serve(daemon, engine, storage.image(path, mib), name, **params)


def blk_controller(daemon, disk, name="vm", **params):
    """Returns its socket."""
    daemon.rpc("vhost_create_blk_controller", ctrlr=name, dev_name=disk, **params)
    return daemon.socket(name)


def null_disk(daemon, name="disk"):
    return daemon.rpc("bdev_null_create", name=name, num_blocks=1 << 20, block_size=512)


def delayed(daemon, base, usual_us=0, rare_us=0):
    return delay_device(daemon, base, usual_us, rare_us, name=f"slow-{base}")


@contextlib.contextmanager
def hanging(daemon, disk):
    """Inside, a delay device completes nothing."""
    set_delay(daemon, disk, FOREVER_US)
    try:
        yield
    finally:
        if daemon.process:
            set_delay(daemon, disk, 0)


def queue_reactors(daemon, controller):
    """The core that serves each request queue of a SCSI controller."""
    (session,) = sessions(daemon, controller)
    return [queue["lcore"] for queue in session["queues"] if queue["queue"] >= 2]


def wait_in_flight(daemon, controller, count):
    wait_until(lambda: in_flight(daemon, controller) == count, f"{count} requests in flight")


def transfers(daemon, disk):
    """The reads and writes that it has completed."""
    stats = iostat(daemon, disk)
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

    def held():
        return collections.Counter(
            [*descriptors(daemon.pid).values(), *shared_mappings(daemon.pid)]
        )

    before = held()
    yield
    with contextlib.suppress(TimeoutError):
        wait_until(lambda: held().total() <= before.total(), timeout=30)
        return
    raise AssertionError(f"the daemon still holds {held() - before}")

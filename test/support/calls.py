"""RPC calls that tests with and without guests share."""

from .daemon import wait_until


def iostat(daemon, name="disk"):
    return daemon.rpc("bdev_get_iostat", names=[name])["bdevs"][0]


def limit(daemon, disk, **rates):
    daemon.rpc("bdev_set_qos_limit", name=disk, **rates)


def sessions(daemon, controller):
    return daemon.rpc("vhost_get_controllers", name=controller)[0]["sessions"]


def in_flight(daemon, controller):
    """The requests that the daemon has taken, and not completed."""
    return sum(session["inflight_task_cnt"] for session in sessions(daemon, controller))


def wait_vacant(daemon, controller):
    wait_until(lambda: not sessions(daemon, controller), f"{controller} to be free")


def delay_device(daemon, base, average_us=0, p99_us=0, name="slow"):
    latencies = {
        f"{figure}_{op}_latency": us
        for figure, us in [("avg", average_us), ("p99", p99_us)]
        for op in ["read", "write"]
    }
    return daemon.rpc("bdev_delay_create", name=name, base_bdev_name=base, **latencies)


def set_delay(daemon, disk, latency_us):
    for kind in "avg_read", "p99_read", "avg_write", "p99_write":
        daemon.rpc(
            "bdev_delay_update_latency",
            delay_bdev_name=disk,
            latency_type=kind,
            latency_us=latency_us,
        )

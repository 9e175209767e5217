"""What a scrape by Prometheus costs."""

import time

from support.daemon import wait_until
from support.monitors import exporter_process, get
from support.perf import Perf
from support.usage import cpu_seconds

from . import layouts
from .density import TARGETS_PER_CONTROLLER, add_disks
from .workload import Workload


def all_are_used(daemon):
    disks = daemon.rpc("bdev_get_iostat")["bdevs"]
    return all(disk["num_read_ops"] and disk["num_write_ops"] for disk in disks)


def scrape(count):
    """Every disk has had reads and writes. The VMs are idle, so all CPU time is the scrape's."""

    def measure(bed, target):
        with target.daemon(layouts.Layout()) as daemon:
            add_disks(daemon, count)
            sockets = [one["socket"] for one in daemon.rpc("vhost_get_controllers")]
            targets = f"0-{TARGETS_PER_CONTROLLER - 1}"
            with Perf("--time", 0, "--writes", 50, "--targets", targets, *sockets):
                wait_until(lambda: all_are_used(daemon), "I/O on every disk")
            with bed.idle_vms(sockets), exporter_process(daemon) as (exporter, url):
                before = cpu_seconds(daemon.pid), cpu_seconds(exporter.pid)
                start = time.perf_counter()
                body = get(url)
                return {
                    "scrape, s": time.perf_counter() - start,
                    "MB": len(body) / 1e6,
                    "the daemon's CPU, s": cpu_seconds(daemon.pid) - before[0],
                    "the exporter's CPU, s": cpu_seconds(exporter.pid) - before[1],
                }

    return measure


WORKLOADS = [
    Workload("scrape-1000", "a scrape of 1,000 used disks, with their histograms", scrape(1000)),
    Workload("scrape-10000", "a scrape of 10,000 used disks", scrape(10_000), most_runs=1),
]

"""How long starting up and rpc.py take."""

import subprocess
import sys
import time

from . import layouts
from .workload import raced


def start_up(make_disk, vms=1):
    def measure(bed, target):
        bed.end_kept_daemons()
        daemon = target.daemon(layouts.serving(bed, make_disk, vms))
        start = time.perf_counter()
        with daemon:
            return {"exec to ready, ms": 1000 * (time.perf_counter() - start)}

    return measure


def client(bed, target):
    figures = {}
    with bed.kept_daemon(target, layouts.serving(bed, layouts.null, 8)) as daemon:
        for method in "bdev_get_bdevs", "save_config":
            command = ["taskset", "-c", bed.load_cores[0], sys.executable, target.client]
            command += ["-s", daemon.rpc_socket, method]
            start = time.perf_counter()
            subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
            figures[f"{method}, ms"] = 1000 * (time.perf_counter() - start)
    return figures


WORKLOADS = [
    raced("start-null", "starting with a null disk", start_up(layouts.null)),
    raced("start-ram", "starting with a RAM disk", start_up(layouts.ram)),
    raced("start-96-vms", "starting with 96 controllers", start_up(layouts.null, 96)),
    raced("rpc-py", "each side's own rpc.py, with eight controllers", client),
]

"""The race with a client that is not ours: SPDK's bdevperf, as a virtio-user initiator."""

import json
import math
import re
import subprocess
import tempfile

from . import layouts
from .targets import SPDK_FLAGS, spdk_environment
from .workload import raced


def write_config(daemon, socket):
    params = {"name": "disk", "trtype": "user", "traddr": str(socket), "dev_type": "scsi"}
    call = {"method": "bdev_virtio_attach_controller", "params": params | {"vq_count": 1}}
    path = daemon.dir / "bdevperf.json"
    path.write_text(json.dumps({"subsystems": [{"subsystem": "bdev", "config": [call]}]}))
    return path


def iops(make_disk, pattern):
    def measure(bed, target):
        layout = layouts.serving(bed, make_disk)
        with (
            bed.fresh_daemon(target, layout) as daemon,
            tempfile.TemporaryDirectory(dir=bed.huge_dir) as huge_dir,
        ):
            command = [bed.options.bdevperf, *SPDK_FLAGS, "-m", hex(1 << bed.load_cores[0])]
            command += ["--no-pci", "--no-rpc-server", "--huge-dir", huge_dir]
            command += ["--single-file-segments", "--mem-size", 512]
            command += ["--json", write_config(daemon, *layout.sockets(daemon))]
            command += ["-q", 32, "-o", 4096, "-w", pattern, "-t", math.ceil(bed.seconds)]
            done = subprocess.run(
                list(map(str, command)),
                capture_output=True,
                text=True,
                env=spdk_environment(daemon),
            )
        total = re.search(r"Total\s*:\s*([\d.]+)", done.stdout)
        if done.returncode or not total:
            raise RuntimeError(f"bdevperf failed:\n{done.stdout}{done.stderr}")
        return {"IOPS": float(total[1])}

    return measure


WORKLOADS = [
    raced(f"bdevperf-{name}", f"{title}, from bdevperf", iops(disk, pattern), needs=("bdevperf",))
    for name, title, disk, pattern in [
        ("null", "null disk", layouts.null, "randread"),
        ("ram-read", "RAM disk, reads", layouts.ram, "randread"),
        ("ram-write", "RAM disk, writes", layouts.ram, "randwrite"),
    ]
]

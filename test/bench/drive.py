"""One VM on an NVMe drive: a real one, or QEMU's, with everything inside an emulated host."""

import sys
import tempfile
from shlex import join

from support.nvme_bed import DRIVES, NvmeGuest

from . import layouts, results
from .workload import Workload, raced

GUEST_MEMORY_MIB = 3072  # mostly hugepages for the peer
GUEST_PATIENCE_S = 3600


def on_drive(bed, target):
    loads = {"IOPS": (), "IOPS at depth 1": ("--depth", 1)}
    if bed.options.overwrite_drives:
        loads["IOPS of writes"] = "--writes", 100
    layout = layouts.serving(bed, layouts.nvme)
    with bed.fresh_daemon(target, layout) as daemon:
        job = layout.job(daemon)
        return {name: bed.load(*flags, *job)["total"]["iops"] for name, flags in loads.items()}


class Emulated(Workload):
    """Runs this harness in a guest that has an IOMMU and a drive."""

    def run(self, bed):
        bed.end_kept_daemons()
        options = bed.options
        command = [sys.executable, "-B", "-m", "bench", "drive-given", "--disk-mib", 1]
        command += ["--nvme", DRIVES["plain"].address, "--overwrite-drives"]
        command += ["--pairs", options.pairs, "--seconds", options.seconds]
        command += ["--peer", options.peer] if options.peer else []
        with (
            tempfile.TemporaryDirectory(prefix="vscsi.") as folder,
            NvmeGuest(folder, ["plain"], 48, GUEST_MEMORY_MIB) as guest,
        ):
            guest.show_logs = False
            guest.bind("plain")
            command += ["--json", guest.shared / "results.json"]
            status, output = guest.run(join(map(str, command)), GUEST_PATIENCE_S)
            if status:
                raise RuntimeError(
                    f"{output}The emulated CPU has no AVX; was the peer built with it?"
                )
            return results.load(guest.shared / "results.json")["drive-given"]["runs"]


WORKLOADS = [
    raced("drive-given", "one VM on the first drive", on_drive, needs=("nvme",)),
    Emulated("drive-emulated", "EMULATION: QEMU's NVMe drive and CPUs", on_drive),
]

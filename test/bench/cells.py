"""The cells of a sweep or a study: short runs, many of which share one daemon a side."""

import time

from support.usage import cpu_seconds

from .workload import Workload

MIXES = {"read": 0, "write": 100, "mixed": 30}  # the percentage of writes
SIZES = [512, 2 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 2 << 20]
DEPTHS = [1, 2, 4, 8, 16, 32, 64, 128]


def size_name(size):
    """As vscsi-perf takes it."""
    return f"{size >> 20}m" if size >= 1 << 20 else f"{size >> 10}k" if size >= 1 << 10 else "512"


def bytes_text(size):
    return size_name(size).replace("k", " KiB").replace("m", " MiB") + " B" * (size < 1 << 10)


def several(count, thing):
    return f"{count} {thing}{'s' * (count > 1)}"


def cores_used(pid, seconds):
    start_s, before_s = time.perf_counter(), cpu_seconds(pid)
    time.sleep(seconds)
    return (cpu_seconds(pid) - before_s) / (time.perf_counter() - start_s)


def load(make_layout, *flags, reactors=1, huge_pages=None, in_detail=False):
    """`make_layout(bed)` gives the disks and VMs, and `flags` are vscsi-perf's."""

    def measure(bed, target):
        layout = make_layout(bed)
        with (
            bed.kept_daemon(target, layout, reactors) as daemon,
            bed.start_load(*flags, *layout.job(daemon), huge_pages=huge_pages) as perf,
        ):
            cores = in_detail and cores_used(daemon.pid, 0.9 * bed.seconds)
            total = perf.wait()["total"]
        if not in_detail:
            return {"IOPS": total["iops"]}
        return {
            "IOPS": total["iops"],
            "MiB/s": total["mib_per_s"],
            "mean latency, us": total["latency_us"]["mean"],
            "p99 latency, us": total["latency_us"]["p99"],
            "cycles an I/O": cores * bed.hertz / max(total["iops"], 1),
        }

    return measure


def cell(group, panel, curve, x, title, measure, **properties):
    label = size_name(x) if panel == "size" else x
    return Workload(
        f"{group}-{panel}-{curve}-{label}",
        title,
        measure,
        point={"panel": panel, "curve": curve, "x": x},
        **{"peer_measure": measure} | properties,
    )

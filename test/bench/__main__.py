"""Chooses the workloads, runs them, and prints and keeps their figures."""

import contextlib
import fnmatch
import signal
import subprocess
import sys
import time

from support.daemon import RpcError
from support.perf import PerfFailed

from . import (
    bdevperf,
    ceph,
    control,
    cost,
    density,
    drive,
    encryption,
    histograms,
    jobs,
    mirrors,
    nbd,
    neighbours,
    nvme_path,
    nvme_tcp,
    results,
    scale,
    scraping,
    sharing,
    speed,
    studies,
    sweep,
    volumes,
)
from . import options as command_line
from .bed import Bed

FAILURES = PerfFailed, RpcError, RuntimeError, AssertionError, OSError, subprocess.SubprocessError

# What the project sets itself goals for.
GOALS = (
    "table nvme-cost nvme-cost-depth-1 null-batched ram-read ram-write ram-mixed 48-vms raid0 blk "
    "tmpfs-* disk-*-fio sweep-file-aio-disk bdevperf-null scale scrape-10000 tcp-8x32 tcp-8x8-64k"
)


def catalogue(options):
    """Each workload, with what its result says of it."""
    groups = {
        "table": nvme_path.TABLE,
        "between": nvme_path.BETWEEN,
        "tcp": nvme_tcp.WORKLOADS,
        "disks": speed.WORKLOADS,
        "encryption": encryption.WORKLOADS,
        "mirrors": mirrors.WORKLOADS,
        "volumes": volumes.WORKLOADS,
        "jobs": jobs.WORKLOADS,
        "protection": speed.PROTECTION,
        "density": density.WORKLOADS + scraping.WORKLOADS,
        "scale": scale.WORKLOADS,
        "cost": cost.WORKLOADS,
        "drive": drive.WORKLOADS,
        "sharing": sharing.WORKLOADS,
        "histograms": histograms.WORKLOADS,
        "neighbours": neighbours.WORKLOADS,
        "nbd": nbd.WORKLOADS,
        "sweep": sweep.WORKLOADS,
        "control": control.WORKLOADS,
        "studies": studies.workloads(options),
        "bdevperf": bdevperf.WORKLOADS,
        "ceph": ceph.WORKLOADS,
    }
    return [
        ({"title": workload.title, "group": group, "rank": rank, "point": workload.point}, workload)
        for group, workloads in groups.items()
        for rank, workload in enumerate(workloads)
    ]


def lacking(workload, options):
    """The options that it needs and was not given."""
    missing = [need for need in workload.needs if not getattr(options, need)]
    return " and ".join("--" + need.replace("_", "-") for need in missing)


def select(parser, options):
    everything, names = catalogue(options), set()
    patterns = options.names or ["*" if options.list else "table"]
    for pattern in " ".join(GOALS if name == "goals" else name for name in patterns).split():
        matches = [
            w
            for about, w in everything
            if pattern == about["group"] or fnmatch.fnmatch(w.name, pattern)
        ]
        if not matches:
            parser.error(f"no workload matches '{pattern}'; see --list")
        if not options.list and all(lacking(workload, options) for workload in matches):
            parser.error(f"{pattern} needs {lacking(matches[0], options)}")
        names.update(workload.name for workload in matches)
    return [(about, workload) for about, workload in everything if workload.name in names]


def run_one(bed, about, workload):
    result = about | bed.describe() | {"runs": workload.run(bed)}
    for name in results.figure_names(result):
        print(results.line(name, results.figure(result, name)))
    if bed.options.json:
        results.add_to_file(bed.options.json, workload.name, result)
    return result


def run_all(options, chosen):
    done, failed, start = {}, [], time.monotonic()
    print(f"Medians of {options.pairs} runs of {options.seconds:g} s.")
    with contextlib.ExitStack() as stack:
        bed = Bed(options, stack)
        try:
            for about, workload in chosen:
                print(f"{workload.name}: {workload.title}", flush=True)
                if missing := lacking(workload, options):
                    print(f"    not run: it needs {missing}")
                    continue
                try:
                    done[workload.name] = run_one(bed, about, workload)
                except FAILURES as error:
                    print(f"    FAILED: {error}")
                    failed.append(workload.name)
        finally:
            bed.end_kept_daemons()
    if cells := results.worst_first(results.in_group(done, "sweep")):
        print("The sweep's IOPS, worst first:", *(results.line(*cell) for cell in cells), sep="\n")
    print(f"Took {time.monotonic() - start:.0f} s.", *(f"FAILED: {n}" for n in failed), sep="\n")
    return 1 if failed else 0


def main():
    parser = command_line.make_parser()
    options = command_line.parse(parser)
    chosen = select(parser, options)
    if options.list:
        for about, workload in chosen:
            print(f"{about['group']:<12}{workload.name:<36}{workload.title}")
        return 0
    # Unwind, so that daemons are stopped and hugepages are put back.
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    try:
        return run_all(options, chosen)
    except RuntimeError as error:
        return f"bench: {error}"


sys.exit(main())

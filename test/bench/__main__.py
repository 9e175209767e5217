"""Measures vscsid, turn about with a peer that takes SPDK's flags and calls if one is given."""

import argparse
import contextlib
import fnmatch
import json
import os
import signal
import statistics
import sys
from pathlib import Path

from support.daemon import ROOT
from support.perf import PerfFailed

from . import cost, density, speed
from .bed import Bed

WORKLOADS = speed.WORKLOADS + density.WORKLOADS + cost.WORKLOADS


def parse_arguments():
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="a name or a pattern (default: all)")
    add("--list", action="store_true", help="name the workloads, and run none")
    add("--peer", type=Path, metavar="PATH", help="the daemon to race; needs root for hugepages")
    add("--pairs", type=int, default=7, help="runs of each side (default: 7)")
    add("--seconds", type=float, default=2, help="to measure for in each run (default: 2)")
    add("--disk-mib", type=int, default=1024, help="the size of a disk (default: 1024)")
    add("--dir", type=Path, default=ROOT / "build", help="for a file on a disk (default: build)")
    add("--nvme", metavar="ADDRESS", help="a drive bound to VFIO, for idle-nvme; it is only read")
    add("--json", type=Path, metavar="FILE", help="also write every run's figures here")
    options = parser.parse_args()

    if options.pairs < 1 or options.seconds <= 0:
        parser.error("--pairs and --seconds must be positive")
    if options.peer and not os.access(options.peer, os.X_OK):
        parser.error(f"the peer {options.peer} is not a program")
    if len(os.sched_getaffinity(0)) < 2:
        parser.error("two cores are needed: one for the reactor and one for the load")
    for pattern in options.names:
        if not fnmatch.filter([workload.name for workload in WORKLOADS], pattern):
            parser.error(f"no workload matches '{pattern}'; see --list")
    if "idle-nvme" in options.names and not options.nvme:
        parser.error("idle-nvme needs --nvme")
    return options


def selected(options):
    return [
        workload
        for workload in WORKLOADS
        if any(fnmatch.fnmatch(workload.name, pattern) for pattern in options.names or ["*"])
        and (workload.name != "idle-nvme" or options.nvme or options.list)
    ]


def sides_of(workload, bed):
    """What is measured in turn, by name. Ours is the first."""
    sides = {"vscsid": lambda: workload.measure(bed, bed.ours)}
    if workload.baseline:
        name, measure = workload.baseline
        sides[name] = lambda: measure(bed, bed.ours)
    elif bed.peer and workload.peer_measure:
        sides["peer"] = lambda: workload.peer_measure(bed, bed.peer)
    return sides


def take_turns(sides, pairs):
    """Each side goes first in every other pair, so that a drift favours neither."""
    runs = {name: [] for name in sides}
    for pair in range(pairs):
        for name in reversed(sides) if pair % 2 else sides:
            runs[name].append(sides[name]())
    return runs


def number(value):
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def print_figures(runs):
    ours = runs["vscsid"]
    for figure in ours[0]:
        line = f"    {figure:<48}{number(statistics.median(run[figure] for run in ours)):>12}"
        for name, theirs in list(runs.items())[1:]:
            pairs = [(a[figure], b[figure]) for a, b in zip(ours, theirs, strict=True)]
            line += f"   {name} {number(statistics.median(b for _, b in pairs))}"
            if ratios := [a / b for a, b in pairs if b]:
                spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
                line += f"   ratio {statistics.median(ratios):.2f} ({spread})"
        print(line, flush=True)


def run_all(options):
    results, failures = {}, 0
    with contextlib.ExitStack() as stack:
        bed = Bed(options, stack)
        print(f"Medians of {options.pairs} runs of {options.seconds:g} s. {bed.describe()}")
        for workload in selected(options):
            print(f"{workload.name}: {workload.title}", flush=True)
            try:
                pairs = 1 if workload.counted else options.pairs
                results[workload.name] = take_turns(sides_of(workload, bed), pairs)
                print_figures(results[workload.name])
            except (PerfFailed, RuntimeError, AssertionError, OSError) as error:
                print(f"    FAILED: {error}", flush=True)
                failures += 1
            if options.json:
                options.json.write_text(json.dumps(results, indent=2) + "\n")
    return 1 if failures else 0


def main():
    options = parse_arguments()
    if options.list:
        for workload in selected(options):
            print(f"{workload.name:<20}{workload.title}")
        return 0
    # Unwind, so that daemons are stopped and hugepages are put back.
    for ending in signal.SIGTERM, signal.SIGHUP:
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    return run_all(options)


sys.exit(main())

"""The command line."""

import argparse
import os
from pathlib import Path

from support.daemon import ROOT

DESCRIPTION = "Measures vscsid, turn about with a peer that takes SPDK's flags and calls."


def program(text):
    if not os.access(text, os.X_OK) or os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return Path(text).resolve()


def positive(kind):
    def number(text):
        if not 0 < (value := kind(text)) < 1e9:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number")
        return value

    return number


def make_parser():
    parser = argparse.ArgumentParser(prog="bench", description=DESCRIPTION)
    count = {"type": positive(int), "metavar": "N"}
    path = {"type": program, "metavar": "PATH"}

    add = parser.add_argument
    add("names", nargs="*", metavar="WORKLOAD", help="a group, name or pattern (default: table)")
    add("--list", action="store_true", help="name the workloads, and run none")
    add("--pairs", **count, default=7, help="runs of each side (default: 7)")
    add("--seconds", type=positive(float), default=0.5, help="of each run (default: 0.5)")
    add("--json", type=Path, metavar="FILE", help="add every run's figures to this file")
    add("--perf-record", metavar="FILE", help="profile the reactor's core into FILE.SIDE")
    add("--functions", action="store_true", help="list instructions by function, in 'cost'")

    add = parser.add_argument_group("other programs").add_argument
    add("--peer", **path, help="the daemon to race; needs root for hugepages")
    add("--peer-rpc", **path, help="its rpc.py (default: ../../scripts/rpc.py from its folder)")
    add("--bdevperf", **path, help="SPDK's load generator")

    add = parser.add_argument_group("the host").add_argument
    add("--reactors", **count, default=1, help="for the studies (default: 1)")
    add("--load-cores", **count, default=1, help="for vscsi-perf (default: 1)")
    add("--disk-mib", **count, default=1024, help="the size of a disk (default: 1024)")
    add("--guest-mib", **count, default=2048, help="memory of all guests together (default: 2048)")
    add("--dir", type=Path, default=ROOT / "build", help="for a file on a disk (default: build)")
    add("--nvme", action="append", default=[], metavar="ADDRESS", help="a drive bound to VFIO")
    add("--overwrite-drives", action="store_true", help="write too, and destroy the drives' data")
    return parser


def parse(parser):
    options = parser.parse_intermixed_args()
    needed, cores = options.reactors + options.load_cores, len(os.sched_getaffinity(0))
    if needed > cores:
        parser.error(f"the reactors and the load need {needed} cores, and there are {cores}")
    if options.peer and not options.peer_rpc:
        options.peer_rpc = options.peer.parent / "../../scripts/rpc.py"
    return options

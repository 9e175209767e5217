"""The cache lines that two reactors share while they serve one VM's disk. See tracer.c."""

import collections
import mmap
import re
import struct
import subprocess
from pathlib import Path

from support.daemon import Daemon, wait_until
from support.perf import verified_load
from support.vhost import queue_reactors, transfers

from . import layouts
from .bed import built
from .workload import Workload

HEADER = struct.Struct("3Q")  # whether tracing is on, and each reactor's stores
LINE = struct.Struct("QII")
TABLE_BYTES = LINE.size << 16
LINE_BYTES = 64
WINDOW_STORES = 200_000  # of each reactor
REQUESTS = 3000


def record(daemon, trace):
    """
    Returns whether the queues stayed on two reactors. Tracing is off during calls, whose messages
    do go from one reactor to the other.
    """
    placed = queue_reactors(daemon, "vhost.0")
    if len(set(placed)) != 2:
        return False
    (disk,) = daemon.bdevs()
    trace[:], requests = bytes(len(trace)), 0
    while requests < REQUESTS:
        before = transfers(daemon, disk)
        trace_a_while(trace)
        requests += transfers(daemon, disk) - before
        if queue_reactors(daemon, "vhost.0") != placed:
            return False
    return True


def trace_a_while(trace):
    trace[: HEADER.size] = HEADER.pack(1, 0, 0)
    wait_until(lambda: min(HEADER.unpack_from(trace)[1:]) > WINDOW_STORES, "both reactors to work")
    trace[0] = 0


def registers(pid):
    """The lines of the model's doorbells. A drive's are not memory, and are never cached."""
    maps = re.findall(r"^(\w+)-(\w+) .*memfd:bar", Path(f"/proc/{pid}/maps").read_text(), re.M)
    return {n for ends in maps for n in range(*(int(end, 16) // LINE_BYTES for end in ends))}


def lines_of(trace, reactor, ignored):
    start = HEADER.size + reactor * TABLE_BYTES
    entries = LINE.iter_unpack(trace[start : start + TABLE_BYTES])
    return {n: (reader, writer) for n, reader, writer in entries if n and n not in ignored}


def run_traced(program, layout):
    """Each reactor's lines, with where in the program it read and wrote them."""
    daemon = Daemon(config=layout.config(), program=program, env={"TRACE": "trace"})
    with (daemon.dir / "trace").open("w+b") as file:
        file.truncate(HEADER.size + 2 * TABLE_BYTES)
        trace = mmap.mmap(file.fileno(), 0)
    # A verifying load gives each request blocks of its own.
    with trace, daemon, verified_load("--queues", 2, *layout.sockets(daemon)) as load:
        wait_until(lambda: record(daemon, trace), "the queues to stay on two reactors")
        load.finish()
        return [lines_of(trace, reactor, registers(daemon.pid)) for reactor in (0, 1)]


def source_line(program, offset):
    command = ["addr2line", "--inlines", "-e", program, hex(offset)]
    places = subprocess.check_output(command, text=True)
    return re.search(r"\blib/\S+|$", places)[0] or places.strip()


def shared_lines(make_disk, limits=None):
    def measure(bed, _):
        program = built("build/tsan/test/vscsid-traced", "FLAVOUR=tsan")
        first, second = run_traced(program, layouts.serving(bed, make_disk, limits=limits))
        both, one = collections.Counter(), collections.Counter()
        for number in first.keys() & second.keys():
            if writers := [lines[number][1] for lines in (first, second) if lines[number][1]]:
                (both if len(writers) == 2 else one)[writers[0]] += 1
        return {
            "lines that both write": both.total(),
            "lines that one writes and the other reads": one.total(),
            "lines written": sum(bool(w) for lines in (first, second) for _, w in lines.values()),
            **{f"  written at {source_line(program, at)}": n for at, n in (both + one).items()},
        }

    return measure


WORKLOADS = [
    Workload(f"sharing-{name}", f"two queues on two reactors, {title}", measure, counted=True)
    for name, title, measure in [
        ("ram", "RAM disk", shared_lines(layouts.ram)),
        ("nvme", "NVMe model", shared_lines(layouts.model)),
        (
            "limited",
            "under a rate limit, whose budget they must share",
            shared_lines(layouts.ram, {"rw_ios_per_sec": 10_000_000}),
        ),
    ]
]

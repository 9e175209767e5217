"""What a 4 KiB NVMe request costs in instructions and doorbell writes. See lockstep.c."""

import collections
import json
import re
import subprocess
import tempfile
from pathlib import Path

from support.daemon import ROOT, Daemon

from . import layouts
from .bed import built
from .workload import Workload

PROGRAM = ROOT / "build/test/vscsid-in-lockstep"
CALLGRIND = (
    "valgrind --quiet --tool=callgrind --instr-atstart=no --collect-atstart=no --fair-sched=yes "
    "--dump-instr=yes --dump-line=no --compress-strings=no --compress-pos=no"
)
LEAST_LISTED = 0.5
# It runs 20 times a second whatever the load, so its share would show only valgrind's slowness.
PERIODIC = "queue.c nvme_check_deadlines"


def run_in_lockstep(settings, layout, prefix=()):
    """Returns the counts."""
    built(PROGRAM.relative_to(ROOT))
    environment = {"LOCKSTEP": " ".join(map(str, settings))}
    daemon = Daemon(
        config=layout.config(), reactors=1, program=PROGRAM, prefix=prefix, env=environment
    )
    try:
        daemon.spawn()
        if daemon.wait():
            raise RuntimeError(daemon.log())
        return json.loads(re.search(r'\{"requests".*', daemon.log())[0])
    finally:
        daemon.close()


def read_profile(text):
    """Yields each instruction's object, function and address, and how often it ran."""
    names, lines = {}, iter(text.splitlines())
    for line in lines:
        if line.startswith("calls="):
            next(lines)  # the callee's cost, which is listed with the callee too
        elif line.startswith(("ob=", "fn=")):
            names[line[:2]] = line[3:]
        elif line.startswith("0x"):
            address, count = line.split()
            yield Path(names["ob"]), names["fn"], address, int(count)


def locate(addresses):
    """The innermost library function that each address is in, as its layer and its name."""
    command = ["addr2line", "--addresses", "--functions", "--inlines", "--pretty-print"]
    text = subprocess.check_output([*command, "-e", PROGRAM], input="\n".join(addresses), text=True)
    for frames in re.split(r"^0x\w+: ", text, flags=re.MULTILINE)[1:]:
        frame = re.search(r"(\w+)\S* at \S*\blib/(\w+)/([\w./]+):", frames)
        if frame:
            yield frame[2], f"{frame[3]} {frame[1]}"
        else:
            yield "rig" if "lockstep.c" in frames else "other", frames.split()[0]


def count_instructions(settings, layout):
    """Instructions a request, by layer and function."""
    with tempfile.TemporaryDirectory(prefix="vscsi.") as folder:
        prefix = [*CALLGRIND.split(), f"--callgrind-out-file={folder}/profile"]
        requests = run_in_lockstep(settings, layout, prefix)["requests"]
        profile = list(read_profile(Path(folder, "profile.1").read_text()))
    ours = [address for program, _, address, _ in profile if program == PROGRAM]
    places = dict(zip(ours, locate(ours), strict=True))
    costs = collections.Counter()
    for program, function, address, count in profile:
        place = places[address] if program == PROGRAM else ("system libraries", function)
        if place[0] != "rig" and place[1] != PERIODIC:
            costs[place] += count / requests
    return costs


def cost(depth, writes=False, requests=8000):
    def measure(bed, _target):
        settings, layout = (depth, int(writes), requests), layouts.serving(None, layouts.model)
        counts, costs = run_in_lockstep(settings, layout), count_instructions(settings, layout)
        doorbells = counts["sq_doorbells"] + counts["cq_doorbells"]
        layers = collections.Counter()
        for (layer, _), instructions in costs.items():
            layers[layer] += instructions
        listed = costs.most_common() if bed.options.functions else ()
        return {
            "instructions an I/O": costs.total(),
            "doorbell writes an I/O": doorbells / counts["requests"],
            "doorbell writes a batch": doorbells / counts["batches"],
            "I/Os a batch": counts["requests"] / counts["batches"],
            "passes an I/O": counts["passes"] / counts["requests"],
            "interrupts an I/O": counts["interrupts"] / counts["requests"],
            **{f"in {layer}": instructions for layer, instructions in layers.most_common()},
            **{f"  {name}": n for (_, name), n in listed if n >= LEAST_LISTED},
        }

    return measure


WORKLOADS = [
    Workload("nvme-cost", "NVMe model, reads at depth 32", cost(32), counted=True),
    Workload("nvme-cost-write", "the same for writes", cost(32, writes=True), counted=True),
    Workload("nvme-cost-depth-1", "reads at depth 1", cost(1, requests=2000), counted=True),
]

"""What a move at its default pace costs its own VM and another, and how fast an idle disk moves."""

import time
from pathlib import Path

from support import jobs
from support.calls import sessions

from . import layouts, simulated
from .workload import Workload

MIB = 1 << 20
SLICE_S = 0.25


class Moves:
    """One VM's disk goes to a spare one. Another VM has a third, on the same reactor."""

    def __init__(self, bed, on_drive):
        self.layout = layouts.Layout()
        if on_drive:
            self.disk, other, self.spare = self.layout.split(self.layout.nvme(simulated.ADDRESS), 3)
            self.layout.simulated = True
        else:
            self.disk, other, self.spare = (self.layout.ram(bed.disk_mib) for _ in range(3))
        self.layout.scsi(self.disk, other)

    def start(self, daemon):
        return daemon.rpc("bdev_move_start", name=self.disk, destination=self.spare)


def copy_rate(job):
    return job["done_bytes"] / MIB * 1000 / max(job["elapsed_ms"], 1)


def iops_over(seconds, daemon, socket):
    def sample():
        (session,) = sessions(daemon, Path(socket).name)
        return sum(queue["requests"] for queue in session["queues"]), time.monotonic()

    before, began_s = sample()
    time.sleep(seconds)
    after, ended_s = sample()
    return (after - before) / (ended_s - began_s)


def compare(bed, moves, daemon, vm):
    """Before, during and after a move. Two daemons would differ by more than it costs."""
    socket = moves.layout.sockets(daemon)[vm]
    alone = iops_over(bed.seconds / 2, daemon, socket)
    job_id = moves.start(daemon)
    jobs.under_way(daemon, job_id)
    beside = iops_over(bed.seconds, daemon, socket)
    job = jobs.job(daemon, job_id)
    if job["state"] != "running":
        raise RuntimeError(f"the move did not last; give a larger --disk-mib: {job}")
    daemon.rpc("job_cancel", id=job_id)
    jobs.ended(daemon, job_id)
    alone = (alone + iops_over(bed.seconds / 2, daemon, socket)) / 2
    return {"IOPS against no job": beside / alone, "IOPS": beside, "copied, MiB/s": copy_rate(job)}


def cost(on_drive, vm, flags):
    def measure(bed, target):
        moves = Moves(bed, on_drive)
        if not on_drive:
            with (
                bed.fresh_daemon(target, moves.layout) as daemon,
                bed.start_load("--time", 0, *flags, moves.layout.sockets(daemon)[vm]) as load,
            ):
                figures = compare(bed, moves, daemon, vm)
                load.finish()
                return figures
        bed.end_kept_daemons()
        core, seconds = bed.load_cores[0], 2.6 * bed.seconds + 0.5
        with simulated.give_drive(target.daemon(moves.layout), 10, core) as daemon:
            arguments = *bed.load_flags(), "--time", seconds, "--cpus", core, *flags
            with simulated.Guests(daemon, *arguments, moves.layout.sockets(daemon)[vm]) as guests:
                end_s = time.monotonic() + seconds
                figures = compare(bed, moves, daemon, vm)
                if time.monotonic() > end_s:
                    raise RuntimeError("the load ended before the measurement")
                guests.wait()
                return figures

    return measure


def whole_move(bed, target):
    """To its end, as it then sends the guest's writes to both disks."""
    moves = Moves(bed, on_drive=False)
    with (
        bed.fresh_daemon(target, moves.layout) as daemon,
        bed.start_load("--time", 0, "--writes", 100, moves.layout.sockets(daemon)[0]) as load,
    ):
        socket = moves.layout.sockets(daemon)[0]
        alone = iops_over(bed.seconds, daemon, socket)
        job, slices = jobs.job(daemon, moves.start(daemon)), []
        while not slices or job["state"] == "running":
            slices.append(iops_over(SLICE_S, daemon, socket))
            job = jobs.job(daemon, job["id"])
        alone = max(alone, iops_over(bed.seconds, daemon, socket))
        load.finish()
    if job["state"] != "done":
        raise RuntimeError(f"the move failed: {job}")
    return {
        "IOPS against no job": sum(slices) / len(slices) / alone,
        "in its worst quarter second": min(slices) / alone,
        "seconds": job["elapsed_ms"] / 1000,
    }


def idle(bed, target):
    moves = Moves(bed, on_drive=False)
    with bed.fresh_daemon(target, moves.layout) as daemon:
        return {"MiB/s": copy_rate(jobs.finish(daemon, moves.start(daemon)))}


def workloads():
    yield Workload("move-idle", "moving an idle RAM disk", idle)
    yield Workload(
        "move-ram-write-whole",
        "a RAM disk is moved to the end, and its VM writes all over it",
        whole_move,
        most_runs=1,
    )
    for place, on_drive in ("ram", False), ("nvme", True):
        where = "a part of the simulated drive" if on_drive else "a RAM disk"
        for name, vm, writes, who in [
            ("read", 0, 0, "its VM reads"),
            ("write", 0, 100, "its VM writes"),
            ("neighbour", 1, 30, "another VM reads and writes"),
        ]:
            yield Workload(
                f"move-{place}-{name}",
                f"{where} is moved, and {who}",
                cost(on_drive, vm, ("--writes", writes)),
            )


WORKLOADS = list(workloads())

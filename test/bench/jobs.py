"""What a move at its default pace costs its own VM and another, and how fast an idle disk moves."""

from support import jobs

from . import layouts, simulated
from .workload import Workload

MIB = 1 << 20


class Moves:
    """One VM's disk goes to a spare one. Another VM has a third, on the same reactor."""

    def __init__(self, bed, on_drive):
        self.layout, self.seconds = layouts.Layout(), bed.seconds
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


def under_load(moves, daemon, load, moving):
    """`load` begins once it is entered. A move that ends early would flatter the figure."""
    with load as guests:
        job_id = moving and moves.start(daemon)
        figures = {"IOPS": guests.wait()["total"]["iops"], "copied, MiB/s": 0}
    if moving:
        job = jobs.job(daemon, job_id)
        if job["state"] == "failed" or job["elapsed_ms"] < 900 * moves.seconds:
            raise RuntimeError(f"the move did not last; give a larger --disk-mib: {job}")
        figures["copied, MiB/s"] = copy_rate(job)
    return figures


def cost(on_drive, vm, flags, moving):
    def measure(bed, target):
        moves = Moves(bed, on_drive)
        if not on_drive:
            with bed.fresh_daemon(target, moves.layout) as daemon:
                load = bed.start_load(*flags, moves.layout.sockets(daemon)[vm])
                return under_load(moves, daemon, load, moving)
        bed.end_kept_daemons()
        core = bed.load_cores[0]
        with simulated.give_drive(target.daemon(moves.layout), 10, core) as daemon:
            arguments = *bed.load_flags(), "--cpus", core, *flags, moves.layout.sockets(daemon)[vm]
            return under_load(moves, daemon, simulated.Guests(daemon, *arguments), moving)

    return measure


def whole_move(moving):
    """To its end, as it then sends the guest's writes to both disks."""

    def measure(bed, target):
        moves = Moves(bed, on_drive=False)
        with bed.fresh_daemon(target, moves.layout) as daemon:
            arguments = "--writes", 100, moves.layout.sockets(daemon)[0]
            if not moving:
                return {"IOPS": bed.load(*arguments)["total"]["iops"]}
            with bed.start_load("--time", 0, *arguments) as load:
                daemon.cli("job_wait", moves.start(daemon))
                return {"IOPS": load.finish()["total"]["iops"]}

    return measure


def idle(bed, target):
    moves = Moves(bed, on_drive=False)
    with bed.fresh_daemon(target, moves.layout) as daemon:
        return {"MiB/s": copy_rate(jobs.finish(daemon, moves.start(daemon)))}


def workloads():
    yield Workload("move-idle", "moving an idle RAM disk", idle)
    yield Workload(
        "move-ram-write-whole",
        "a RAM disk is moved to the end, and its VM writes all over it",
        whole_move(moving=True),
        baseline=("no job", whole_move(moving=False)),
        most_runs=1,
    )
    for place, on_drive in ("ram", False), ("nvme", True):
        where = "a part of the simulated drive" if on_drive else "a RAM disk"
        for name, vm, writes, who in [
            ("read", 0, 0, "its VM reads"),
            ("write", 0, 100, "its VM writes"),
            ("neighbour", 1, 30, "another VM reads and writes"),
        ]:
            flags = "--writes", writes
            yield Workload(
                f"move-{place}-{name}",
                f"{where} is moved, and {who}",
                cost(on_drive, vm, flags, moving=True),
                baseline=("no job", cost(on_drive, vm, flags, moving=False)),
            )


WORKLOADS = list(workloads())

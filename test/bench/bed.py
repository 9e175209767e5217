"""The machine as the benchmarks use it: cores, hugepages, files, and the daemons that race."""

import dataclasses
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from support.daemon import Daemon
from support.perf import Perf, run_perf

HUGEPAGES = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
PEER_HUGEPAGES = 1024  # for its pools and for the guests, beside the disk


@dataclasses.dataclass
class Workload:
    """`measure(bed, target)` does one run on a fresh daemon, and returns its figures by name."""

    name: str
    title: str
    measure: Callable
    peer_measure: Callable | None = None
    baseline: tuple[str, Callable] | None = None  # compared with in place of the peer
    counted: bool = False  # not timed, so one run is enough


def raced(name, title, measure):
    return Workload(name, title, measure, peer_measure=measure)


class Ours:
    """With its default options."""

    def __init__(self, cores):
        self.cores = cores

    def daemon(self, layout, reactors=1):
        return Daemon(config=layout.config(), mask=self.mask(reactors))

    def mask(self, reactors):
        return hex(sum(1 << core for core in self.cores[:reactors]))


class PeerDaemon(Daemon):
    def stop(self):
        """How it ends is no part of the race."""
        self.kill()


class Peer(Ours):
    """At its best: on hugepages, and with buffer pools that last for all its controllers."""

    def __init__(self, cores, program, huge_dir):
        super().__init__(cores)
        self.program = program.resolve()
        self.flags = "--huge-dir", huge_dir, "--huge-unlink", "--no-pci"

    def daemon(self, layout, reactors=1):
        config = layout.config()
        if (count := len(layout.controllers)) > 16:
            pools = {"small_pool_count": 8192 + 384 * count, "large_pool_count": 1024 + 48 * count}
            call = {"method": "iobuf_set_options", "params": pools}
            config["subsystems"].insert(0, {"subsystem": "iobuf", "config": [call]})
        return PeerDaemon(
            *self.flags, config=config, mask=self.mask(reactors), program=self.program
        )


def provide_hugepages(count, stack):
    """Returns a hugetlbfs mount with so many free pages. `stack` undoes it all."""
    if os.geteuid():
        sys.exit("bench: racing a peer needs root, to give it hugepages")
    total = HUGEPAGES / "nr_hugepages"
    before = int(total.read_text())
    missing = count - int((HUGEPAGES / "free_hugepages").read_text())
    if missing > 0:
        stack.callback(total.write_text, str(before))
        total.write_text(str(before + missing))
        if int(total.read_text()) < before + missing:
            sys.exit(f"bench: the kernel cannot find {missing} more hugepages; free some memory")
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="vscsi-huge."))
    subprocess.run(["mount", "-t", "hugetlbfs", "-o", "pagesize=2M", "none", folder], check=True)
    stack.callback(subprocess.run, ["umount", folder], check=True)
    return folder


class Bed:
    def __init__(self, options, stack):
        self.seconds = options.seconds
        self.disk_mib = options.disk_mib
        self.nvme = options.nvme
        self.cores = sorted(os.sched_getaffinity(0))
        self.ours = Ours(self.cores)
        self.peer = None
        if options.peer:
            huge_dir = provide_hugepages(PEER_HUGEPAGES + self.disk_mib // 2, stack)
            self.peer = Peer(self.cores, options.peer, huge_dir)
        self._folders = {"tmpfs": "/dev/shm", "disk": options.dir}
        self._files = {}
        self._stack = stack

    def describe(self):
        pages = "hugepages" if self.peer else "4 KiB pages"
        return f"Reactor on core {self.cores[0]}, load on core {self.cores[1]}, guests on {pages}."

    def file(self, place):
        """A fully written file, on "tmpfs" or on "disk"."""
        if place not in self._files:
            folder = tempfile.TemporaryDirectory(prefix="vscsi-bench.", dir=self._folders[place])
            path = Path(self._stack.enter_context(folder), "disk").resolve()
            content = os.urandom(1 << 20)
            with path.open("wb") as file:
                file.writelines(content for _ in range(self.disk_mib))
                file.flush()
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._files[place] = str(path)
        return self._files[place]

    def guest_flags(self):
        return ["--huge-pages"] if self.peer else []

    def prefill(self, sockets):
        """So that reads touch real memory."""
        run_perf("--prefill", "--size", "64k", "--depth", 8, "--warmup", 0, "-t", 0.001, *sockets)

    def load(self, *arguments):
        """One timed run on the load's core. Returns vscsi-perf's report."""
        timing = "--time", self.seconds, "--warmup", self.seconds / 4
        return run_perf("--cpus", self.cores[1], *timing, *self.guest_flags(), *arguments)

    def idle_vms(self, sockets):
        return Perf("--time", 0, "--warmup", 0, "--depth", 0, *sockets)

"""The machine as the benchmarks use it: cores, hugepages, files, and the load."""

import contextlib
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

from support.daemon import ROOT
from support.perf import Perf, run_perf

from .targets import Ours, Peer

HUGEPAGES = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
SPARE_HUGEPAGES = 1024  # for the peer's pools, beside the disk and the guests
LONGEST_WARMUP_S = 0.1


def provide_hugepages(count, stack):
    """Returns a hugetlbfs mount with so many free pages. `stack` undoes it all."""
    if os.geteuid():
        raise RuntimeError("only root can provide the hugepages that this needs")
    total = HUGEPAGES / "nr_hugepages"
    before = int(total.read_text())
    missing = count - int((HUGEPAGES / "free_hugepages").read_text())
    if missing > 0:
        stack.callback(total.write_text, str(before))
        total.write_text(str(before + missing))
        if int(total.read_text()) < before + missing:
            raise RuntimeError(f"the kernel cannot find {missing} more hugepages; free some memory")
    folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="vscsi-huge."))
    subprocess.run(["mount", "-t", "hugetlbfs", "-o", "pagesize=2M", "none", folder], check=True)
    stack.callback(subprocess.run, ["umount", folder], check=True)
    return folder


def built(path, *variables):
    """A program that `make` does not build by default."""
    subprocess.run(["make", "--silent", *variables, path], cwd=ROOT, check=True)
    return ROOT / path


def cpu_info(field):
    return re.search(rf"^{field}\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[1]


class Bed:
    """Reactors take the first cores, and the load takes the next."""

    def __init__(self, options, stack):
        self.options = options
        self.seconds = options.seconds
        self.disk_mib = options.disk_mib
        self.stack = stack
        self.cores = sorted(os.sched_getaffinity(0))
        self.load_cores = self.cores[options.reactors :][: options.load_cores]
        self.hertz = float(cpu_info("cpu MHz")) * 1e6
        self.ours = Ours(self.cores)
        self.side = None  # the name of the one whose turn it is
        self.peer = None
        if options.peer:
            self.peer = Peer(self.cores, options.peer, options.peer_rpc, self.huge_dir)
        self._folders = {"tmpfs": "/dev/shm", "disk": options.dir}
        self._files = {}

    @functools.cached_property
    def huge_dir(self):
        return provide_hugepages(
            SPARE_HUGEPAGES + (self.disk_mib + self.options.guest_mib) // 2, self.stack
        )

    def describe(self):
        return {
            "processor": cpu_info("model name"),
            "seconds": self.seconds,
            "disk_mib": self.disk_mib,
            "guest_mib": self.options.guest_mib,
            "drives": len(self.options.nvme),
            "load_cores": len(self.load_cores),
            "guest_pages": "2 MiB" if self.peer else "4 KiB",
        }

    def file(self, place):
        """A fully written file, on "tmpfs" or on "disk"."""
        if place not in self._files:
            folder = tempfile.TemporaryDirectory(prefix="vscsi-bench.", dir=self._folders[place])
            path = Path(self.stack.enter_context(folder), "disk").resolve()
            content = os.urandom(1 << 20)
            with path.open("wb") as file:
                file.writelines(content for _ in range(self.disk_mib))
                file.flush()
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            self._files[place] = str(path)
        return self._files[place]

    # ---- Daemons ----

    @contextlib.contextmanager
    def fresh_daemon(self, target, layout, reactors=1):
        self.end_kept_daemons()
        with self._started(target, layout, reactors) as daemon:
            yield daemon

    def kept_daemon(self, target, layout, reactors=1):
        """One for as many runs in a row as have this layout. Two daemons cannot share a drive."""
        if layout.drives:
            return self.fresh_daemon(target, layout, reactors)
        return target.kept((vars(layout), reactors), self._started(target, layout, reactors))

    def end_kept_daemons(self):
        with contextlib.ExitStack() as stack:
            for target in filter(None, (self.ours, self.peer)):
                stack.callback(target.end_kept)

    @contextlib.contextmanager
    def _started(self, target, layout, reactors):
        with target.daemon(layout, reactors) as daemon:
            if layout.needs_prefill:  # so that reads touch real memory
                flags = "--prefill", "--size", "64k", "--depth", 4, "--warmup", 0, "--time", 0.001
                run_perf(*self._pinning(), *flags, *layout.job(daemon))
            yield daemon

    # ---- The load ----

    def _pinning(self):
        return "--cpus", ",".join(map(str, self.load_cores))

    def guest_flags(self, huge_pages=None):
        """Hugepages in a race, unless told."""
        wanted = self.peer if huge_pages is None else huge_pages
        return ["--huge-pages"] if wanted and self.huge_dir else []

    def load_flags(self, huge_pages=None, realistic=True):
        timing = "--time", self.seconds, "--warmup", min(self.seconds / 4, LONGEST_WARMUP_S)
        habits = ("--batch", 1, "--scatter", f"{self.options.guest_mib}m") if realistic else ()
        return *timing, *habits, *self.guest_flags(huge_pages)

    def start_load(self, *arguments, **guests):
        return Perf(*self._pinning(), *self.load_flags(**guests), *arguments)

    def load(self, *arguments, **guests):
        """One timed run. Returns vscsi-perf's report."""
        with self.start_load(*arguments, **guests) as perf:
            self.record_profile()
            return perf.wait()

    def record_profile(self):
        """If asked to, for half of a measurement that has just begun: perf is slow to start."""
        if path := self.options.perf_record:
            command = ["taskset", "-c", self.load_cores[0], "perf", "record", "--quiet"]
            command += ["--cpu", self.cores[0], "--output", f"{path}.{self.side}"]
            subprocess.run(list(map(str, [*command, "sleep", self.seconds / 2])), check=True)

    def idle_vms(self, sockets):
        return Perf("--time", 0, "--warmup", 0, "--depth", 0, *sockets)

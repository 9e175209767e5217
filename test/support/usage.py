"""What a process uses, from /proc."""

import contextlib
import ctypes
import os
import re
import time
from pathlib import Path


def resident_kib(pid):
    """Hugepages included."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"^(?:VmRSS|HugetlbPages):\s+(\d+)", status, re.MULTILINE)))


def anonymous_kib(pid):
    return int(re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def cpu_seconds(pid):
    """Of all its threads, also those that have ended, but for that of a model drive."""
    clock = ctypes.c_int()
    assert ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)) == 0
    model_ns = 0
    for thread in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (thread / "comm").read_text() == "model\n":
                model_ns += int((thread / "schedstat").read_text().split()[0])
                break
    return (time.clock_gettime_ns(clock.value) - model_ns) / 1e9


def is_asleep(tid):
    """Never true of a thread that spins, even if it is waiting for a core."""
    return "State:\tS" in Path(f"/proc/{tid}/status").read_text()


def thread_names(pid):
    names = []
    for path in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(OSError):  # it has just ended
            names.append((path / "comm").read_text().strip())
    return names


def descriptors(pid):
    """What each is open on, by number."""
    targets = {}
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            targets[int(link.name)] = os.readlink(link)
    return targets


def shared_mappings(pid):
    """Its mappings of memfds: guest memory, dirty logs and in-flight regions."""
    return re.findall(r"/memfd:.*", Path(f"/proc/{pid}/maps").read_text())


def process_io(place):
    """The I/O counters of a folder under /proc."""
    lines = Path(f"/proc/{place}/io").read_text().splitlines()
    return {name: int(count) for name, count in (line.split(": ") for line in lines)}


def reactor_work(daemon):
    """What the first reactor's own thread has had the kernel do: page faults, and I/O by /proc."""
    tid = daemon.rpc("framework_get_reactors")["reactors"][0]["tid"]
    task = f"{daemon.pid}/task/{tid}"
    faults = Path(f"/proc/{task}/stat").read_text().rpartition(")")[2].split()[7]
    return process_io(task) | {"faults": int(faults)}

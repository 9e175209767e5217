"""What a process uses, from /proc."""

import contextlib
import os
import re
from pathlib import Path


def resident_kib(pid):
    """Hugepages included."""
    status = Path(f"/proc/{pid}/status").read_text()
    return sum(map(int, re.findall(r"^(?:VmRSS|HugetlbPages):\s+(\d+)", status, re.MULTILINE)))


def cpu_seconds(pid):
    """Of the threads that it has now."""
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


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

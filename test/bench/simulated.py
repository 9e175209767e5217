"""A daemon, ours or the peer, that finds a simulated drive behind VFIO. See simulator/."""

import contextlib
import functools
import json
import os
import socket
from pathlib import Path
from shlex import quote

from support.perf import PerfFailed

from .bed import built

ADDRESS = "0000:01:00.0"
DEVICE = f"sys/bus/pci/devices/{ADDRESS}"
FILES = {
    "dev/vfio/vfio": "",
    "dev/vfio/0": "",
    "sys/module/vfio/parameters/enable_unsafe_noiommu_mode": "N",
    "sys/module/vfio_pci/refcnt": "0",
    "sys/kernel/iommu_groups/0/type": "unmanaged",
    "sys/bus/pci/drivers/vfio-pci/bind": "",
    f"{DEVICE}/class": "0x010802",
    f"{DEVICE}/vendor": "0x1234",
    f"{DEVICE}/device": "0x0001",
    f"{DEVICE}/subsystem_vendor": "0x1234",
    f"{DEVICE}/subsystem_device": "0x0001",
    f"{DEVICE}/numa_node": "0",
    f"{DEVICE}/resource": "0xfe000000 0xfe00ffff 0x200" + "\n0x0 0x0 0x0" * 6,
}
LINKS = {
    f"{DEVICE}/driver": "/sys/bus/pci/drivers/vfio-pci",
    f"{DEVICE}/iommu_group": "/sys/kernel/iommu_groups/0",
}
PEERS_LOCK = Path(f"/var/tmp/spdk_pci_lock_{ADDRESS}")  # which it leaves when it is killed
LOG_SHOWN = 2000
SHADOWED = "dev", "sys/module", "sys/kernel", "sys/bus"


@functools.cache
def library():
    return built("build/test/simulator.so")


def write_tree(root):
    """Each shadowed folder has our entries, and links to the host's others under `root`/host."""
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    for name, destination in LINKS.items():
        (root / name).symlink_to(destination)
    for folder in SHADOWED:
        for name in set(os.listdir(Path("/", folder))) - set(os.listdir(root / folder)):
            (root / folder / name).symlink_to(root / "host" / folder / name)
    for folder in "host/dev", "host/sys":
        (root / folder).mkdir(parents=True)


def give_drive(daemon, latency_us, core, kept_mib=0):
    """Before it starts. It gets a mount namespace of its own, which shows no real drive."""
    root = daemon.dir / "root"
    write_tree(root)
    steps = [f"mount --rbind /{top} {quote(f'{root}/host/{top}')}" for top in ("dev", "sys")]
    steps += [f"mount --bind {quote(f'{root}/{folder}')} /{folder}" for folder in SHADOWED]
    steps += [f'LD_PRELOAD={quote(str(library()))} exec "$@"']
    unshare = ["unshare", "--mount", "--propagation=private"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    daemon.prefix = [*unshare, "sh", "-ec", "\n".join(steps), "sh"]
    daemon.env |= {"SIMULATOR_LATENCY_US": str(latency_us), "SIMULATOR_CORE": str(core)}
    daemon.env["SIMULATOR_KEPT_MIB"] = str(kept_mib)
    return daemon


class Guests:
    """Like support.perf.Perf, but in the daemon's process. The report has `drive_commands` too."""

    def __init__(self, daemon, *arguments):
        self.daemon = daemon
        self.arguments = "vscsi-perf", "--json", *arguments

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.socket(socket.AF_UNIX))
            connection.connect(str(self.daemon.dir / "guests.sock"))
            connection.sendall("".join(f"{argument}\0" for argument in self.arguments).encode())
            connection.shutdown(socket.SHUT_WR)
            self.output = stack.enter_context(connection.makefile())
            if "measuring" not in (line := self.output.readline()):
                raise PerfFailed(line + self.daemon.log()[-LOG_SHOWN:])
            self.close = stack.pop_all().close
        return self

    def __exit__(self, *_):
        self.close()

    def wait(self):
        text = self.output.read()
        report, _, commands = text.rstrip().rpartition("\n")
        if not commands.isdigit():
            raise PerfFailed(text + self.daemon.log()[-LOG_SHOWN:])
        return json.loads(report) | {"drive_commands": int(commands)}

"""A guest with an IOMMU and QEMU's NVMe drives, for the daemon to run inside."""

import dataclasses
import re
from pathlib import Path
from shlex import quote

from support.qemu import Guest, device, vhost_scsi
from support.qemu_load import EXT4_PROGRAMS

MIB = 1 << 20


@dataclasses.dataclass
class Drive:
    """Its root port makes its bus, so drives are listed in the order of their addresses."""

    address: str
    namespaces: dict  # the properties of each by its ID, and `mib`
    properties: dict = dataclasses.field(default_factory=dict)


def namespace(mib, block_size=512, **properties):
    return dict(
        mib=mib, logical_block_size=block_size, physical_block_size=block_size, **properties
    )


WIDE_UUID = "0f3c1a52-7d44-4b09-9e61-5a8c2b7d90e3"

DRIVES = {
    "plain": Drive("0000:01:00.0", {1: namespace(96), 3: namespace(16, 4096, uuid=WIDE_UUID)}),
    "guarded": Drive(
        "0000:02:00.0",
        {
            1: namespace(8, 4096, ms=8, pi=1),
            2: namespace(8, 512, ms=8, pi=3, pil=1),
            3: namespace(8, 512, ms=8, pi=1, mset=1),
        },
        {"mdts": 3, "max_ioqpairs": 1},
    ),
    # Two functions of one device, and so in one IOMMU group.
    "member0": Drive("0000:03:00.0", {1: namespace(8)}, {"multifunction": True}),
    "member1": Drive("0000:03:00.1", {1: namespace(8)}, {"mdts": 2}),
    "member2": Drive("0000:04:00.0", {1: namespace(8)}),
    "member3": Drive("0000:05:00.0", {1: namespace(8)}),
    "spare": Drive("0000:06:00.0", {1: namespace(16)}),
    "ejected": Drive("0000:07:00.0", {1: namespace(8)}),
    "pulled": Drive("0000:08:00.0", {1: namespace(8)}),
    # On a host bridge that bypasses the IOMMU.
    "exposed": Drive("0000:81:00.0", {1: namespace(8)}),
}


def image_path(folder, drive, nsid):
    return Path(folder) / f"{drive}{nsid}.img"


def port_arguments(bus):
    if bus < 0x80:
        return device("pcie-root-port", id=f"port{bus}", chassis=bus, addr=hex(0x10 + bus))
    bridge = device("pxb-pcie", id="bypass", bus_nr=bus - 1, bypass_iommu=True)
    return bridge + device("pcie-root-port", id=f"port{bus}", chassis=bus, bus="bypass")


def drive_arguments(folder, name):
    drive = DRIVES[name]
    bus, function = int(drive.address[5:7], 16), drive.address[-1]
    arguments = port_arguments(bus) if function == "0" else []
    arguments += device(
        "nvme", id=name, serial=name, bus=f"port{bus}", addr=f"0.{function}", **drive.properties
    )
    for nsid, settings in drive.namespaces.items():
        properties, path = dict(settings), image_path(folder, name, nsid)
        blocks = properties.pop("mib") * MIB // properties["logical_block_size"]
        with path.open("wb") as image:
            image.truncate(blocks * (properties["logical_block_size"] + properties.get("ms", 0)))
        arguments += ["-drive", f"file={path},id={path.stem},if=none,format=raw,discard=unmap"]
        arguments += device("nvme-ns", bus=name, drive=path.stem, nsid=nsid, **properties)
    return arguments


def inner_guest(folder, socket_path, reporting):
    """Its clock counts instructions, or a guest this slow would do little but take timer ticks."""
    # Without free-page reporting, this is the balloon that libvirt gives every domain.
    balloon = device("virtio-balloon-pci", **{"free-page-reporting": reporting})
    arguments = [*vhost_scsi(socket_path), *balloon, "-icount", "shift=2"]
    return Guest(folder, arguments, cpus=1, programs=EXT4_PROGRAMS, timeout=600)


class NvmeGuest(Guest):
    """The drives' images are in `shared`, so both sides can read them."""

    def __init__(self, folder, drives, address_bits, memory_mib):
        iommu = device("intel-iommu", intremap=True, **{"aw-bits": address_bits})
        super().__init__(
            folder,
            iommu,
            root="host",
            machine="q35,kernel-irqchip=split",
            memory_mib=memory_mib,
            kernel_arguments="intel_iommu=on",
            modules=(),
            timeout=280,
        )
        self.error_log = self.folder / "guest-errors"
        self.command += ["-d", "guest_errors", "-D", self.error_log]
        for name in drives:
            self.command += drive_arguments(self.shared, name)
        self.logs_seen = ["", "", ""]

    def wait_booted(self):
        super().wait_booted()
        self.take_errors()  # the firmware's

    def take_errors(self):
        """What QEMU and the IOMMU's driver have complained of since the last call."""
        faults = "".join(re.findall(r"DMAR: .*fault.*\n", self.console()))
        logs = [self.error_log.read_text(), self.messages(), faults]
        fresh = "".join(log[len(old) :] for log, old in zip(logs, self.logs_seen, strict=True))
        self.logs_seen = logs
        return fresh.splitlines()

    def bind(self, *drives):
        self.check(f"scripts/setup.sh bind {' '.join(DRIVES[name].address for name in drives)}")

    def scenario(self, name, module="nvme_scenarios"):
        """The command that runs a function of a module in this folder."""
        return f"python -m support.{module} {name} {quote(str(self.shared))}"

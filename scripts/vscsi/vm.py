"""What attaches a controller to a VM: QEMU's arguments, or libvirt's XML."""

import json
import os
import re
import shlex

from .client import Client, Failure, Json

QEMU = "qemu-system-x86_64"
QEMU_NAMESPACE = "http://libvirt.org/schemas/domain/qemu/1.0"
SCSI_RECONNECTS_FROM = (8, 2)
RECONNECT_IN_MS_FROM = (9, 2)


def installed_qemu_version() -> str:
    import subprocess

    try:
        return subprocess.check_output([QEMU, "--version"], text=True)
    except (OSError, subprocess.CalledProcessError):
        raise Failure(f"Cannot ask {QEMU} for its version. Give it with --qemu-version.") from None


def parse_version(text: str) -> tuple[int, int]:
    if not (match := re.search(r"(\d+)(?:\.(\d+))?", text)):
        raise Failure(f"'{text}' is not a version of QEMU. Give one such as 10.0.")
    return int(match[1]), int(match[2] or 0)


class Attachment:
    def __init__(self, controller: Json, qemu_version: tuple[int, int]) -> None:
        self.socket: str = controller["socket"]
        self.is_scsi = "scsi" in controller["backend_specific"]
        self.driver = "vhost-user-scsi-pci" if self.is_scsi else "vhost-user-blk-pci"
        # One for each name, in the few characters that QEMU allows.
        self.id = "vscsi-" + re.sub(
            r"[^A-Za-z0-9.-]", lambda found: f"_{ord(found[0]):x}_", controller["ctrlr"]
        )
        self.qemu_version = qemu_version

    def chardev(self) -> str:
        text = f"socket,id={self.id},path={self.socket.replace(',', ',,')}"
        if self.qemu_version >= RECONNECT_IN_MS_FROM:
            return text + ",reconnect-ms=100"
        if self.qemu_version >= SCSI_RECONNECTS_FROM or not self.is_scsi:
            return text + ",reconnect=1"
        return text


def qemu_arguments(attachment: Attachment, memory: str | None) -> str:
    words = []
    if memory:
        words += ["-m", memory, "-object", f"memory-backend-memfd,id=ram,size={memory},share=on"]
        words += ["-machine", "memory-backend=ram"]
    words += ["-chardev", attachment.chardev()]
    words += ["-device", f"{attachment.driver},chardev={attachment.id}"]
    return shlex.join(words)


def libvirt_xml(attachment: Attachment, with_memory: bool, target: str) -> str:
    from xml.sax.saxutils import quoteattr

    lines = []
    if with_memory:
        lines += [
            "<!-- inside <domain> -->",
            "<memoryBacking>",
            '  <source type="memfd"/>',
            '  <access mode="shared"/>',
            "</memoryBacking>",
        ]
    if attachment.is_scsi:
        # libvirt has no element for it. In any other form than JSON, QEMU would make the device
        # before libvirt's own, in a PCI slot that one of those is to have.
        device = json.dumps({"driver": attachment.driver, "chardev": attachment.id})
        words = ["-chardev", attachment.chardev(), "-device", device]
        lines += [
            "<!-- inside <domain> -->",
            f'<qemu:commandline xmlns:qemu="{QEMU_NAMESPACE}">',
            *(f"  <qemu:arg value={quoteattr(word)}/>" for word in words),
            "</qemu:commandline>",
        ]
    else:
        lines += [
            "<!-- inside <devices> -->",
            '<disk type="vhostuser" device="disk">',
            '  <driver name="qemu" type="raw"/>',
            f'  <source type="unix" path={quoteattr(attachment.socket)}>',
            '    <reconnect enabled="yes" timeout="1"/>',
            "  </source>",
            f'  <target dev={quoteattr(target)} bus="virtio"/>',
            "</disk>",
        ]
    return "\n".join(lines)


def qemu_args(client: Client, params: Json) -> None:
    memory = params.get("memory", "1G")
    if not re.fullmatch(r"[1-9]\d*[MGT]", memory):
        raise Failure(f"'{memory}' is not a size of memory. Give one such as 512M or 4G.")
    listing = client.call("vhost_get_controllers", {"name": params["ctrlr"]})
    if listing is None:
        return
    if listing[0]["state"] == "waiting":
        raise Failure(f"'{params['ctrlr']}' is waiting, and has no socket. {listing[0]['reason']}")
    version = parse_version(params.get("qemu_version") or installed_qemu_version())
    attachment = Attachment(listing[0], version)
    if not os.path.exists(attachment.socket):
        raise Failure(
            f"There is no socket at {attachment.socket}. If the controller was made with --delay, "
            "open it with vhost_start_scsi_controller."
        )
    with_memory = not params.get("no_memory")
    if params.get("libvirt"):
        print(libvirt_xml(attachment, with_memory, params.get("target", "vdb")))
    else:
        print(qemu_arguments(attachment, memory if with_memory else None))

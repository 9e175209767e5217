"""A guest under libvirt's embedded QEMU driver, which keeps all that it has in one folder."""

import contextlib
import functools
import json
import os
import re
import shutil
import socket
import subprocess
from xml.sax.saxutils import escape

from support.daemon import PATIENCE_S, wait_until
from support.qemu import DISK_MODULES, KERNEL_ARGUMENTS
from support.qemu_channels import GuestError, GuestTimeout, Shell
from support.qemu_images import initramfs
from support.qemu_packages import Kernel
from support.qemu_stall import report_stall

NOBODY = 65534
ANSWER = re.compile(rb'\{"(return|id|error)":.*\}\n')

DOMAIN = """<domain type="qemu">
  <name>guest</name>
  <memory unit="MiB">256</memory>
  <os>
    <type arch="x86_64" machine="q35">hvm</type>
    <kernel>{folder}/kernel</kernel>
    <initrd>{folder}/initrd</initrd>
    <cmdline>{kernel_arguments}</cmdline>
  </os>
  <features><acpi/></features>
  <cpu mode="maximum"/>
  {in_domain}
  <devices>
    <controller type="usb" model="none"/>
    <serial type="file"><source path="{folder}/console.log"/></serial>
    <channel type="unix">
      <source mode="connect" path="{folder}/shell"/>
      <target type="virtio" name="shell"/>
    </channel>
    {in_devices}
  </devices>
</domain>
"""


def ask_monitor(virsh, log, command, arguments, timeout):
    start = log.stat().st_size
    request = json.dumps({"execute": command, "arguments": arguments})
    print(f"qemu-monitor-command guest '{request}'", file=virsh.stdin, flush=True)
    try:
        answer = wait_until(lambda: ANSWER.search(log.read_bytes(), start), command, timeout)
    except TimeoutError as error:
        raise GuestTimeout(error) from None
    reply = json.loads(answer[0])
    if "error" in reply:
        raise GuestError(f"{command}: {reply['error']['desc']}")
    return reply["return"]


@contextlib.contextmanager
def libvirt_guest(folder, in_domain, in_devices):
    """Yields a function that runs a command in the guest. `folder` holds the sockets too."""
    shutil.copy(Kernel().elf, folder / "kernel")
    shutil.copy(initramfs(), folder / "initrd")
    arguments = escape(KERNEL_ARGUMENTS)
    (folder / "guest.xml").write_text(
        DOMAIN.format(
            folder=folder,
            kernel_arguments=arguments,
            in_domain=in_domain,
            in_devices=in_devices,
        )
    )
    (folder / "libvirt/etc").mkdir(parents=True)
    (folder / "libvirt/etc/qemu.conf").write_text('stdio_handler = "file"\nmax_core = 0\n')
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(str(folder / "shell"))
    listener.listen()
    listener.settimeout(0)

    # As root it would want the system's libvirt user, cgroups and folders.
    prefix = []
    if os.geteuid() == 0:
        prefix = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        for path in [folder, *folder.rglob("*")]:
            os.chown(path, NOBODY, NOBODY, follow_symlinks=False)
    log = folder / "virsh.log"
    shell = Shell(
        lambda: report_stall(functools.partial(ask_monitor, virsh, log), in_domain + in_devices)
    )
    shell.close()
    with (
        listener,
        log.open("w") as output,
        subprocess.Popen(
            [*prefix, "virsh", "--connect", f"qemu:///embed?root={folder}/libvirt"],
            cwd=folder,
            env={"PATH": "/usr/bin:/usr/sbin", "HOME": str(folder), "LC_ALL": "C"},
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            text=True,
        ) as virsh,
    ):

        def run(command):
            result = shell.run(f"set -e\n{command}", PATIENCE_S, command)
            assert result.status == 0, result.output
            return result.output

        try:
            print("create guest.xml --validate", file=virsh.stdin, flush=True)
            wait_until(lambda: "created from" in log.read_text() or "error" in log.read_text())
            assert "created from" in log.read_text(), log.read_text()
            shell.socket, _ = listener.accept()
            shell.wait_ready(PATIENCE_S)
            run(f"modprobe -a {' '.join(DISK_MODULES)}")
            yield run
        finally:
            virsh.communicate("destroy guest\n")
            shell.close()

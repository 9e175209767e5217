"""Asks a person before a command takes disks from running VMs."""

import os
import sys

from .client import Client, Failure, Json
from .inventory import Inventory, take_inventory
from .text import printable

DETACH = "bdev_nvme_detach_controller"


def outermost_sudo(pid: int, parent: int) -> int:
    """The process that was started to run `pid`: itself, or the sudo around it."""
    try:
        with open(f"/proc/{parent}/stat", "rb") as stat:
            name, _, fields = stat.read().partition(b"(")[2].rpartition(b")")
    except OSError:
        return pid
    return outermost_sudo(parent, int(fields.split()[1])) if name == b"sudo" else pid


def was_typed() -> bool:
    """
    A script that is run at a terminal has that terminal too. But only an interactive shell gives
    each command a process group of its own.
    """
    if not (os.isatty(0) and os.isatty(2)):
        return False
    command = outermost_sudo(os.getpid(), os.getppid())
    return os.getpgid(command) == command


def doomed_disks(inventory: Inventory, method: str, params: Json) -> set[str]:
    if method == DETACH:
        drive = inventory.drives.get(params["name"])
        keeps_a_path = drive and any(not path.matches(params) for path in drive.paths)
        return set(drive.disks if drive and not keeps_a_path else [])
    if "base_bdev" in params:
        base = inventory.find_disk(params["base_bdev"])
        return {name for name, one in inventory.disks.items() if base in one.get("stacked_on", [])}
    return set(filter(None, [inventory.find_disk(params["name"])]))


def confirm_deletion(client: Client, method: str, params: Json) -> None:
    """Raises a Failure if the answer is no."""
    deletes = method == DETACH or (method.startswith("bdev_") and method.endswith("_delete"))
    if method == "bdev_lvol_delete":
        deletes = params.get("force", False)  # or else the daemon refuses
    if not deletes or not was_typed():
        return
    inventory = take_inventory(client)
    users = inventory.vms_on(doomed_disks(inventory, method, params))
    losses = [
        printable(f"  {vm} loses {', '.join(map(inventory.shown_name, disks))}")
        for vm, disks in users.items()
        if inventory.vms[vm].connected
    ]
    if not losses:
        return
    lines = "This takes disks from running VMs:", *losses, "Go ahead? [y/N] "
    print(*lines, sep="\n", end="", file=sys.stderr, flush=True)
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise Failure("Nothing was changed.")

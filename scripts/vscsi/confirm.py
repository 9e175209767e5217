"""Asks a person before a command takes disks from running VMs."""

import os
import sys

from .client import Client, Failure, Json
from .inventory import Inventory, take_inventory
from .text import printable

DETACH = "bdev_nvme_detach_controller"
STORE_REMOVALS = "bdev_lvol_delete_lvstore", "bdev_lvol_close_lvstore"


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
    if method in STORE_REMOVALS:
        return {
            volume["uuid"]
            for name, store in inventory.stores.items()
            if name == params.get("lvs_name")
            or store.listing["uuid"] == params.get("uuid", "").lower()
            for volume in store.volumes
        }
    if "base_bdev" in params:
        base = inventory.find_disk(params["base_bdev"])
        return {name for name, one in inventory.disks.items() if base in one.get("stacked_on", [])}
    return set(filter(None, [inventory.find_disk(params["name"])]))


def cannot_outlive(disk: Json, gone: set[str]) -> bool:
    array = disk.get("driver_specific", {}).get("raid", {})
    if array.get("raid_level") == "raid1":
        in_sync = {one["name"] for one in array["base_bdevs_list"] if one["state"] == "in_sync"}
        return bool(in_sync) and in_sync <= gone
    return not gone.isdisjoint(disk.get("stacked_on", []))


def with_dependents(inventory: Inventory, gone: set[str]) -> set[str]:
    more = {name for name, disk in inventory.disks.items() if cannot_outlive(disk, gone)}
    return gone if more <= gone else with_dependents(inventory, gone | more)


def confirm_deletion(client: Client, method: str, params: Json) -> None:
    """Raises a Failure if the answer is no."""
    deletes = method == DETACH or (method.startswith("bdev_") and method.endswith("_delete"))
    if method in ("bdev_lvol_delete", *STORE_REMOVALS):
        deletes = params.get("force", False)  # or else the daemon refuses
    if not deletes or not was_typed():
        return
    inventory = take_inventory(client)
    gone = with_dependents(inventory, doomed_disks(inventory, method, params))
    losses = [
        printable(f"  {name} loses {', '.join(lost)}")
        for name, vm in inventory.vms.items()
        if vm.connected and (lost := [inventory.shown_name(one) for one in vm.disks if one in gone])
    ]
    if not losses:
        return
    lines = "This takes disks from running VMs:", *losses, "Go ahead? [y/N] "
    print(*lines, sep="\n", end="", file=sys.stderr, flush=True)
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise Failure("Nothing was changed.")

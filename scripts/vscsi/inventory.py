"""The daemon's disks, drives and VMs, and how they depend on each other."""

import dataclasses
from collections.abc import Iterator

from .client import Client, Json
from .volumes import Store, take_stores

ONLINE = "online"
SCSI_FIRST_REQUEST_QUEUE = 2

# By the state that SPDK's listing gives a drive's controller.
DRIVE_TROUBLES = {
    "resetting": ("stalled", "It is being reset."),
    "failed": ("failed", "It could not be reset. See the log, and try bdev_nvme_reset_controller."),
    "deleting": ("failed", "It has been removed."),
}


@dataclasses.dataclass
class Vm:
    """A controller, and the VM that is connected to it if there is one."""

    state: str
    reason: str
    connected: bool
    failed_requests: int
    disks: list[str]
    first_request_queue: int
    queues: dict[int, Json] = dataclasses.field(default_factory=dict)  # the request queues

    @classmethod
    def from_listing(cls, listing: Json) -> "Vm":
        device = listing["backend_specific"]
        if "block" in device:
            disks = [device["block"]["bdev"]]
        else:
            disks = [lun["bdev_name"] for target in device["scsi"] for lun in target["luns"]]
            disks += [lun["bdev_name"] for lun in listing.get("waiting_luns", [])]
        return cls(
            listing["state"],
            listing["reason"],
            bool(listing["sessions"]),
            listing.get("failed_requests", 0),
            list(dict.fromkeys(filter(None, disks))),
            0 if "block" in device else SCSI_FIRST_REQUEST_QUEUE,
        )


@dataclasses.dataclass
class Path:
    """One way to a subsystem over TCP."""

    address: str
    connected: bool
    reason: str
    resets: int
    trid: Json

    def matches(self, params: Json) -> bool:
        """False only if a call with these parameters is sure to mean other paths."""
        keys = ["trsvcid", "traddr"] if self.trid["adrfam"] == "IPv4" else ["trsvcid"]
        return all(params.get(key, self.trid[key]) == self.trid[key] for key in keys)

    @classmethod
    def from_listing(cls, listing: Json) -> "Path":
        trid = listing["trid"]
        host = f"[{trid['traddr']}]" if trid["adrfam"] == "IPv6" else trid["traddr"]
        address = f"{host}:{trid['trsvcid']}"
        if source := listing["host"]["addr"]:
            address += f" from {source}"
        connected = listing["state"] == "enabled"
        return cls(address, connected, listing["reason"], listing["resets"], trid)


@dataclasses.dataclass
class Drive:
    state: str
    reason: str
    disks: list[str]
    resets: int = 0
    paths: list[Path] = dataclasses.field(default_factory=list)

    @classmethod
    def from_listing(cls, listing: Json) -> "Drive":
        disks = [one["bdev_name"] for one in listing["namespaces"] if one["bdev_name"]]
        drive = cls(listing["state"], listing["reason"], disks)
        for controller in listing["ctrlrs"]:
            drive.resets += controller["resets"]
            if controller["trid"]["trtype"] == "TCP":
                drive.paths.append(Path.from_listing(controller))
            elif drive.state == ONLINE and controller["state"] in DRIVE_TROUBLES:
                drive.state, drive.reason = DRIVE_TROUBLES[controller["state"]]
        return drive


@dataclasses.dataclass
class Inventory:
    vms: dict[str, Vm]
    disks: dict[str, Json]  # as bdev_get_bdevs lists them
    drives: dict[str, Drive]
    stores: dict[str, Store]

    def find_disk(self, name_or_uuid: str) -> str | None:
        if name_or_uuid in self.disks:
            return name_or_uuid
        for name, disk in self.disks.items():
            if disk.get("uuid") == name_or_uuid.lower() or name_or_uuid in disk["aliases"]:
                return name
        return None

    def shown_name(self, disk: str) -> str:
        """A volume's own name is its UUID, and people know it by its alias."""
        aliases = self.disks.get(disk, {}).get("aliases", [])
        return next((alias for alias in aliases if "/" in alias), disk)

    def stack(self, disk: str, above: tuple[str, ...] = ()) -> Iterator[tuple[int, str]]:
        """The disk and all that are under it, each with its depth."""
        yield len(above), disk
        for base in self.disks.get(disk, {}).get("stacked_on", []):
            if base not in above:  # while a base is deleted, its name can be used again
                yield from self.stack(base, (*above, disk))

    def drives_under(self, disk: str) -> list[str]:
        stack = {name for _, name in self.stack(disk)}
        return [name for name, drive in self.drives.items() if stack.intersection(drive.disks)]

    def path_uses(self, disk: str) -> Iterator[tuple[Path, str]]:
        """For a disk over TCP, each path and what it is to that disk."""
        listed = self.disks[disk]["driver_specific"].get("nvme", [])
        paths = next((one.paths for one in self.drives.values() if disk in one.disks), [])
        # The two listings differ if a path was added or removed between them.
        for path, use in zip(paths, listed, strict=False) if len(paths) == len(listed) else ():
            words = ("current", "active"), ("accessible", "standby"), ("connected", "inaccessible")
            yield path, next((word for key, word in words if use[key]), "down")

    def vms_on(self, disk: str) -> dict[str, list[str]]:
        """For each controller that uses it, its own disks that do."""
        needs = {
            name: [own for own in vm.disks if any(one == disk for _, one in self.stack(own))]
            for name, vm in self.vms.items()
        }
        return {name: own for name, own in needs.items() if own}


def take_inventory(client: Client) -> Inventory:
    return Inventory(
        {one["ctrlr"]: Vm.from_listing(one) for one in client.call("vhost_get_controllers")},
        {one["name"]: one for one in client.call("bdev_get_bdevs")},
        {one["name"]: Drive.from_listing(one) for one in client.call("bdev_nvme_get_controllers")},
        take_stores(client),
    )


def size_of(disk: Json) -> int:
    return int(disk["num_blocks"] * disk["block_size"])

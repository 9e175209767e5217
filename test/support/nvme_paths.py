"""Attaching subsystems over TCP, and what the daemon shows of their paths."""

from support.daemon import wait_until

DISK = "sann1"


def path_params(target, port, name="san", **more):
    return {"name": name, "subnqn": target.nqn, **port.address, **more}


def attach(daemon, target, *ports, **more):
    """Returns the names of the disks."""
    for port in ports:
        disks = daemon.rpc("bdev_nvme_attach_controller", **path_params(target, port, **more))
    return disks


def refusal(daemon, target, port, **more):
    return daemon.error("bdev_nvme_attach_controller", **path_params(target, port) | more).message


def io_paths(daemon, disk=DISK):
    return daemon.rpc("bdev_nvme_get_io_paths", name=disk)["poll_groups"][0]["io_paths"]


def ports_that_are(daemon, quality, disk=DISK):
    """`quality` is current, connected or accessible."""
    return [int(path["transport"]["trsvcid"]) for path in io_paths(daemon, disk) if path[quality]]


def wait_for_paths(daemon, quality, *ports, disk=DISK):
    wanted = [port.number for port in ports]
    wait_until(
        lambda: (
            daemon.bdevs().get(disk, {}).get("driver_specific")
            and ports_that_are(daemon, quality, disk) == wanted
        ),
        f"just the paths {wanted} to be {quality}",
    )


def unanswered_writes(daemon, disk=DISK):
    return daemon.bdevs()[disk]["driver_specific"]["unanswered_writes"]

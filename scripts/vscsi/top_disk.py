"""vscsi-top's view of one disk, as lines of text."""

import textwrap
from collections.abc import Iterable, Iterator

from .activity import Activity, Interval
from .client import Json
from .inventory import ONLINE, Inventory, size_of
from .text import count, duration, printable, size
from .top_screen import Line, Style
from .volumes import kind_of, origin_of

TITLE_WIDTH = 12
LEAST_TEXT_WIDTH = 20

LIMITS = {
    "rw_ios_per_sec": "IOPS",
    "rw_mbytes_per_sec": "MiB/s",
    "r_mbytes_per_sec": "MiB/s read",
    "w_mbytes_per_sec": "MiB/s written",
}
# From bit 0 of the health log's Critical Warning.
WARNINGS = [
    "few spare blocks",
    "too hot or cold",
    "unreliable",
    "read-only",
    "its cache's backup has failed",
]


def state_text(state: str, reason: str) -> str:
    return f"{state}: {reason}" if reason else state


def kind_text(disk: Json) -> str:
    parts = [disk["product_name"]]
    if disk["num_blocks"]:
        parts.append(f"{size(size_of(disk))} in blocks of {disk['block_size']}")
    if not disk.get("supported_io_types", {}).get("write", True):
        parts.append("read-only")
    for specific in disk["driver_specific"].values():
        if not isinstance(specific, dict):
            continue
        if "filename" in specific:
            parts.append(specific["filename"])
        elif "rbd_name" in specific:
            parts.append(f"{specific['pool_name']}/{specific['rbd_name']}")
    return ", ".join(parts)


def space_lines(inventory: Inventory, disk: str) -> Iterator[str]:
    for name, store in inventory.stores.items():
        whole = f"{name} has used {size(store.used)} of {size(store.size)}"
        if store.listing["base_bdev"] == disk:
            yield f"the store {whole}"
        for volume in (one for one in store.volumes if one["uuid"] == disk):
            origin = f" from {origin_of(volume)}" * bool(origin_of(volume))
            yield f"{kind_of(volume)}{origin}, {size(store.used_by(volume))} of its own; {whole}"


def base_lines(inventory: Inventory, disk: str) -> Iterator[str]:
    for depth, name in inventory.stack(disk):
        if depth:
            base = inventory.disks.get(name)
            about = f"{base['state']}, {kind_text(base)}" if base else "missing"
            yield f"{'  ' * (depth - 1)}{inventory.shown_name(name)}: {about}"


def vm_lines(inventory: Inventory, disk: str) -> Iterator[str]:
    for name, own in inventory.vms_on(disk).items():
        vm = inventory.vms[name]
        parts = ["connected" if vm.connected else "no VM", f"errors: {count(vm.failed_requests)}"]
        if own != [disk]:
            parts.append(f"through {', '.join(map(inventory.shown_name, own))}")
        if vm.state != ONLINE:
            parts.append(state_text(vm.state, vm.reason))
        yield f"{name}: {', '.join(parts)}"


def rates_text(rates: Json) -> str:
    return ", ".join(f"{rates[key]} {unit}" for key, unit in LIMITS.items() if rates.get(key))


def limit_lines(inventory: Inventory, disk: str) -> Iterator[str]:
    """A limit on a device under it holds it back too."""
    for depth, name in inventory.stack(disk):
        listing, place = inventory.disks.get(name, {}), f" on {name}" if depth else ""
        if rates := rates_text(listing.get("assigned_rate_limits", {})):
            yield rates + place
        if rates := rates_text(group := listing.get("qos_group", {})):
            yield f"{rates}{place}, shared by the group {group['name']}"


def throttle_lines(disk: Activity) -> Iterator[str]:
    if disk.throttled_iops:
        yield (
            f"{count(disk.throttled_iops)} requests a second wait for a limit, "
            f"{duration(disk.throttled_ns)} on average"
        )


def latency_lines(ops: Iterable[Activity]) -> Iterator[str]:
    for op in ops:
        p50, p99, most = (duration(op.latency_ns(percentile)) for percentile in (50, 99, 100))
        yield f"{op.name:<7} {count(op.iops):>5} IOPS   p50 {p50:<7} p99 {p99:<7} max {most}"


def health_lines(log: Json) -> Iterator[str]:
    yield f"{log['model_number']}, serial number {log['serial_number']}, at {log['traddr']}"
    yield (
        f"{log['temperature_celsius']} C, {log['percentage_used']}% worn, "
        f"{log['available_spare_percentage']}% spare, media errors: {count(log['media_errors'])}"
    )
    if bits := log["critical_warning"]:
        causes = [words for bit, words in enumerate(WARNINGS) if bits >> bit & 1]
        yield ", ".join([f"critical warning 0x{bits:02x}", *causes])


def drive_lines(inventory: Inventory, disk: str, logs: dict[str, Json]) -> Iterator[str]:
    for name in inventory.drives_under(disk):
        drive = inventory.drives[name]
        yield f"{name}: resets: {drive.resets}, {state_text(drive.state, drive.reason)}"
        lines = health_lines(logs[name]) if name in logs else ["It has not reported its health."]
        yield from (f"  {line}" for line in lines)


def path_lines(inventory: Inventory, disk: str) -> Iterator[str]:
    for _, name in inventory.stack(disk):
        for path, use in inventory.path_uses(name) if name in inventory.disks else ():
            yield f"{name} at {path.address}: {state_text(use, path.reason)}"


def section(title: str, texts: Iterable[str], width: int) -> Iterator[Line]:
    for text in texts:
        for line in textwrap.wrap(printable(text), max(width - TITLE_WIDTH, LEAST_TEXT_WIDTH)):
            yield title.ljust(TITLE_WIDTH) + line, Style.PLAIN
            title = ""


def disk_page(interval: Interval, name: str, logs: dict[str, Json], width: int) -> list[Line]:
    """`logs` are the health logs of drives. A section with nothing to say is left out."""
    inventory, activity = interval.after, interval.disks[name]
    disk = inventory.disks[name]
    rates = f"read {size(activity.read_rate)}/s, write {size(activity.write_rate)}/s"
    serves = name in inventory.iostat
    sections: dict[str, Iterable[str]] = {
        "State": [state_text(disk["state"], disk["reason"])],
        "Kind": [kind_text(disk)],
        "UUID": [disk.get("uuid") or ""],
        "Space": space_lines(inventory, name),
        "Stacked on": base_lines(inventory, name),
        "VMs": list(vm_lines(inventory, name)) or ["none"],
        "Limits": list(limit_lines(inventory, name)) or ["none"] * serves,
        "Limited": throttle_lines(activity),
        "Traffic": [f"{count(activity.iops)} IOPS, {rates}"] * serves,
        "Latency": latency_lines(interval.ops(name)),
        "Errors": [count(activity.errors)] * serves,
        "Paths": path_lines(inventory, name),
        "Drive": drive_lines(inventory, name, logs),
    }
    lines = [(printable(f"vscsi-top   disk {activity.alias}"), Style.STRONG), ("", Style.PLAIN)]
    for title, texts in sections.items():
        lines += section(title, texts, width)
    return lines

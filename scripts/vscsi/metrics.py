"""A snapshot as Prometheus metrics."""

import threading
from collections.abc import Callable, Iterable, Iterator

from .client import Client, Failure, Json
from .exposition import Values, counter, family, gauge, label, latency_histogram, latency_summary
from .health import HealthReader
from .inventory import ONLINE, Drive, size_of
from .jobs import RUNNING
from .snapshot import OPS, Snapshot, take_snapshot
from .volumes import kind_of

HEALTH_PATIENCE_S = 0.5

Entries = dict[str, Json]  # by their labels


def each(entries: Entries, key: str) -> Values:
    return ((labels, int(entry[key])) for labels, entry in entries.items())


def divided(values: Values, unit: float) -> Values:
    return ((labels, value / unit) for labels, value in values)


def states(subject: str, values: Iterable[tuple[str, str, str]]) -> str:
    """Of names, states and reasons."""
    series = (
        (f"{label(subject, name)},{label('state', state)},{label('reason', reason)}", 1)
        for name, state, reason in values
    )
    return gauge(f"vscsi_{subject}_state", "1, with its state and the reason as labels.", series)


def request_metrics(subject: str, entries: Entries) -> Iterator[str]:
    """Of reactors or queues."""
    answered = each(entries, "requests")
    yield counter(f"vscsi_{subject}_requests_total", "Guests' requests answered.", answered)
    yield latency_histogram(
        f"vscsi_{subject}_latency_seconds",
        ((at, one.get("latency_histogram"), one["latency_ticks"]) for at, one in entries.items()),
    )


def reactor_metrics(snapshot: Snapshot) -> Iterator[str]:
    reactors = {label("core", core): one for core, one in snapshot.reactors.items()}
    busy = divided(each(reactors, "busy"), 1e9)
    yield counter("vscsi_reactor_busy_seconds_total", "Time spent on work.", busy)
    yield from request_metrics("reactor", reactors)


def vm_metrics(snapshot: Snapshot) -> Iterator[str]:
    vms = {label("vm", name): vm for name, vm in snapshot.vms.items()}.items()
    connected = ((labels, int(vm.connected)) for labels, vm in vms)
    failed = ((labels, vm.failed_requests) for labels, vm in vms)
    disks = ((f"{labels},{label('disk', disk)}", 1) for labels, vm in vms for disk in vm.disks)
    yield states("vm", ((name, vm.state, vm.reason) for name, vm in snapshot.vms.items()))
    yield gauge("vscsi_vm_connected", "1 if the controller has a VM.", connected)
    yield counter("vscsi_vm_errors_total", "Requests that the VM saw fail.", failed)
    yield gauge("vscsi_vm_disk_info", "The disks of each controller.", disks)


def queue_metrics(snapshot: Snapshot) -> Iterator[str]:
    queues = {
        f"{label('vm', name)},{label('queue', index)}": queue
        for name, vm in snapshot.vms.items()
        for index, queue in vm.queues.items()
    }
    yield from request_metrics("queue", queues)
    for make, name, key, meaning in [
        (counter, "interrupts_total", "interrupts", "Interrupts sent to the guest."),
        (gauge, "in_flight", "in_flight", "Requests taken and not answered."),
        (gauge, "broken", "broken", "1 if it is stopped until a reset."),
        (gauge, "core", "lcore", "The core that serves it."),
    ]:
        yield make(f"vscsi_queue_{name}", meaning, each(queues, key))


def disk_metrics(snapshot: Snapshot) -> Iterator[str]:
    disks = snapshot.disks.items()
    sizes = ((label("disk", name), size_of(disk)) for name, disk in disks if disk["num_blocks"])
    yield states("disk", ((name, disk["state"], disk["reason"]) for name, disk in disks))
    yield gauge("vscsi_disk_size_bytes", "Its capacity.", sizes)


def disk_io_metrics(snapshot: Snapshot) -> Iterator[str]:
    def count(name: str, meaning: str, values: Values) -> str:
        kept = values if snapshot.has_disk_histograms else (one for one in values if one[1])
        return counter(f"vscsi_disk_{name}_total", meaning, kept)

    disks = {label("disk", name): stats for name, stats in snapshot.iostat.items()}
    errors = ((labels, disk["io_error"].get("failed", 0)) for labels, disk in disks.items())
    waited = divided(each(disks, "throttled_ns"), 1e9)
    # Never left out: a series that starts at 1 shows no increase, so an alert would miss it.
    yield counter("vscsi_disk_errors_total", "Requests that failed.", errors)
    yield count("bounced_bytes", "Bytes copied on their way.", each(disks, "bytes_bounced"))
    yield count("throttled_requests", "Requests held by a limit.", each(disks, "throttled_ops"))
    yield count("throttled_seconds", "The sum of their waits.", waited)

    ops = [
        (f'{labels},op="{op}"', op, disk, requests)
        for labels, disk in disks.items()
        for op in OPS
        if (requests := disk[f"num_{op}_ops"]) or snapshot.has_disk_histograms
    ]
    sizes = ((labels, disk[key]) for labels, op, disk, _ in ops if (key := OPS[op]))
    yield count("requests", "Requests that succeeded.", ((one[0], one[3]) for one in ops))
    yield count("bytes", "Bytes that those requests covered.", sizes)
    yield disk_latency(ops, snapshot.has_disk_histograms)


def disk_latency(ops: list[tuple[str, str, Json, int]], with_buckets: bool) -> str:
    name = "vscsi_disk_latency_seconds"
    if with_buckets:
        histograms = (
            (labels, disk["latency_histograms"].get(op), disk[f"{op}_latency_ticks"])
            for labels, op, disk, _ in ops
        )
        return latency_histogram(name, histograms)
    sums = ((labels, requests, disk[f"{op}_latency_ticks"]) for labels, op, disk, requests in ops)
    return latency_summary(name, sums)


def store_metrics(snapshot: Snapshot) -> Iterator[str]:
    listings = ((name, store.listing) for name, store in snapshot.stores.items())
    stores = [(label("store", name), one) for name, one in snapshot.stores.items() if one.size]
    open_listings = {labels: store.listing for labels, store in stores}
    yield states("store", ((name, one["state"], one["reason"]) for name, one in listings))
    for name, meaning, values in [
        ("size_bytes", "Its room for data.", ((at, one.size) for at, one in stores)),
        ("used_bytes", "Taken, or set aside.", ((at, one.used) for at, one in stores)),
        ("promised_bytes", "Its writable volumes' sizes.", ((at, s.promised) for at, s in stores)),
        ("warn_ratio", "Its threshold.", divided(each(open_listings, "warn_percent"), 100)),
        ("damaged_blocks", "Of its metadata.", each(open_listings, "damaged_blocks")),
    ]:
        yield gauge(f"vscsi_store_{name}", meaning, values)


def volume_metrics(snapshot: Snapshot) -> Iterator[str]:
    volumes = {
        ",".join(
            map(
                label, ("store", "volume", "kind", "disk"), (name, v["name"], kind_of(v), v["uuid"])
            )
        ): v | {"used_bytes": store.used_by(v)}
        for name, store in snapshot.stores.items()
        for v in store.volumes
    }
    yield gauge("vscsi_volume_size_bytes", "Its capacity.", each(volumes, "size_bytes"))
    yield gauge("vscsi_volume_used_bytes", "Its own clusters.", each(volumes, "used_bytes"))


def drive_metrics(drives: dict[str, Drive], health: dict[str, Json]) -> Iterator[str]:
    resets = ((label("drive", name), drive.resets) for name, drive in drives.items())
    logs = {label("drive", name): log for name, log in health.items()}
    yield states("drive", ((name, one.state, one.reason) for name, one in drives.items()))
    yield counter("vscsi_drive_resets_total", "Resets since it was attached.", resets)
    for name, key, unit, meaning in [
        ("temperature_celsius", "temperature_celsius", 1, "Its composite temperature."),
        ("wear_ratio", "percentage_used", 100, "How much of its rated life is used."),
        ("spare_ratio", "available_spare_percentage", 100, "How much spare capacity is left."),
        ("critical_warning", "critical_warning", 1, "The warning bits of its health log."),
    ]:
        yield gauge(f"vscsi_drive_{name}", meaning, divided(each(logs, key), unit))
    errors = each(logs, "media_errors")
    yield counter("vscsi_drive_media_errors_total", "Data errors that it could not mend.", errors)


def job_metrics(snapshot: Snapshot) -> Iterator[str]:
    listed = {
        f"{label('id', job['id'])},{label('kind', job['kind'])},{label('disk', job['name'])}": job
        for job in snapshot.jobs
    }
    running = {labels: job for labels, job in listed.items() if job["state"] == RUNNING}
    in_state = ((f"{at},{label('state', job['state'])}", 1) for at, job in listed.items())
    yield gauge("vscsi_job_state", "1, with its state as a label.", in_state)
    yield gauge("vscsi_job_done_bytes", "How far a running job is.", each(running, "done_bytes"))
    yield gauge(
        "vscsi_job_size_bytes", "How far it has to go in all.", each(running, "total_bytes")
    )


def path_metrics(snapshot: Snapshot) -> Iterator[str]:
    paths = {
        f"{label('drive', name)},{label('path', path.address)}": path
        for name, drive in snapshot.drives.items()
        for path in drive.paths
    }
    connected = ((labels, int(path.connected)) for labels, path in paths.items())
    resets = ((labels, path.resets) for labels, path in paths.items())
    disks = [disk for one in snapshot.drives.values() if one.paths for disk in one.disks]
    uses = (
        (f"{label('disk', disk)},{label('path', path.address)},{label('state', use)}", 1)
        for disk in disks
        if disk in snapshot.disks
        for path, use in snapshot.path_uses(disk)
    )
    yield gauge("vscsi_path_connected", "1 if the path over TCP is up.", connected)
    yield counter("vscsi_path_disconnections_total", "Times that it went down.", resets)
    yield gauge("vscsi_disk_path_state", "1, with what the path is to the disk as a label.", uses)


def up(answered: bool) -> str:
    return family("vscsi_up", "gauge", "1 if the daemon answered.", [f"vscsi_up {answered:d}\n"])


class Scraper:
    """Asks the daemon at each scrape, so it outlasts a restart."""

    def __init__(self, client: Client, detail_limit: int, say: Callable[[str], None]) -> None:
        self.client, self.detail_limit, self.say = client, detail_limit, say
        self.health = HealthReader(client.path)
        self.one_at_a_time = threading.Lock()
        self.trouble = ""

    def _snapshot(self) -> Snapshot | None:
        try:
            snapshot, trouble = take_snapshot(self.client, self.detail_limit), ""
        except Failure as failure:
            snapshot, trouble = None, str(failure)
        if trouble != self.trouble:
            self.say(trouble or "The daemon answers again.")
        self.trouble = trouble
        return snapshot

    def _families(self) -> Iterator[str]:
        snapshot = self._snapshot()
        yield up(bool(snapshot))
        if not snapshot:
            return
        for metrics in reactor_metrics, vm_metrics, queue_metrics, disk_metrics, disk_io_metrics:
            yield from metrics(snapshot)
        yield from job_metrics(snapshot)
        yield from store_metrics(snapshot)
        yield from volume_metrics(snapshot)
        yield from path_metrics(snapshot)
        online = [
            name for name, one in snapshot.drives.items() if one.state in (ONLINE, "degraded")
        ]
        yield from drive_metrics(snapshot.drives, self.health.read(online, HEALTH_PATIENCE_S))

    def scrape(self) -> str:
        with self.one_at_a_time:
            return "".join(self._families())

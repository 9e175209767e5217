"""What happened between two snapshots."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator

from .client import Json
from .inventory import ONLINE, Vm
from .snapshot import OPS, Histogram, Snapshot, decode_histogram
from .volumes import Store, kind_of


@dataclasses.dataclass
class Activity:
    """Of a reactor, VM, queue or disk. A figure that it does not have is None."""

    name: str
    iops: float = 0
    histogram: Histogram = dataclasses.field(default_factory=Histogram)
    read_rate: float | None = None  # bytes a second
    write_rate: float | None = None
    in_flight: int | None = None
    errors: int | None = None  # since the counters began
    load: float = 0  # of a reactor, from 0 to 1
    throttled_iops: float = 0  # requests a second that a rate limit held back
    throttled_ns: float = 0  # the mean wait of those
    shared: bool = False
    note: str = ""
    alias: str = ""  # shown in place of the name
    size: int | None = None  # of a store or a volume, in bytes
    used: int | None = None
    disks: list["Activity"] = dataclasses.field(default_factory=list)

    def latency_ns(self, percentile: int) -> int | None:
        """The end of the bucket that holds it."""
        wanted, seen = self.histogram.total() * percentile, 0
        for end_ns, requests in sorted(self.histogram.items()):
            seen += requests
            if seen * 100 >= wanted:
                return end_ns
        return None


def growth(key: str, before: Json, after: Json) -> int:
    """A counter that has fallen has started again from zero."""
    old, new = int(before[key]), int(after[key])
    return new - old if new >= old else new


def histogram_growth(before: Json | None, after: Json | None) -> Histogram:
    if before == after:
        return Histogram()
    old, new = decode_histogram(before), decode_histogram(after)
    return new - old if old <= new else new


def merged(histograms: Iterable[Histogram]) -> Histogram:
    total = Histogram()
    for histogram in histograms:
        total.update(histogram)
    return total


def troubles(snapshot: Snapshot) -> Iterator[str]:
    """Causes come before what they affect."""
    for kind, name, state, reason in [
        *(("drive", name, one.state, one.reason) for name, one in snapshot.drives.items()),
        *(
            ("store", name, one.listing["state"], one.listing["reason"])
            for name, one in snapshot.stores.items()
        ),
        *(
            ("disk", snapshot.shown_name(name), one["state"], one["reason"])
            for name, one in snapshot.disks.items()
        ),
        *(("VM", name, one.state, one.reason) for name, one in snapshot.vms.items()),
    ]:
        if state != ONLINE:
            yield f"{kind} {name}: {state}: {reason}"


def vm_note(vm: Vm, disks: list[Activity]) -> str:
    """The gravest that applies."""
    if any(queue["broken"] for queue in vm.queues.values()):
        return "broken"
    if vm.state != ONLINE:
        return vm.state
    if not vm.connected:
        return "no VM"
    return "limited" if any(disk.throttled_iops for disk in disks) else ""


class Interval:
    """What is new in the later snapshot has no past, and so shows as idle until the next."""

    def __init__(self, before: Snapshot, after: Snapshot) -> None:
        self.before, self.after = before, after
        self.troubles = list(troubles(after))
        self.seconds = max(after.time_ns - before.time_ns, 1) / 1e9
        self.connected = sum(vm.connected for vm in after.vms.values())
        self.reactors = [
            self._reactor(core, before.reactors.get(core, now), now)
            for core, now in after.reactors.items()
        ]
        users = Counter(disk for vm in after.vms.values() for disk in vm.disks)
        self.disks = {name: self._disk(name, users[name] > 1) for name in after.disks}
        self.stores = [self._store(name, store) for name, store in after.stores.items()]
        self.queues: list[Activity] = []
        self.vms = [
            self._vm(name, before.vms.get(name, now), now) for name, now in after.vms.items()
        ]
        self.total = self._sum("", self.reactors, users)
        self.total.errors = sum(vm.failed_requests for vm in after.vms.values())

    def _requests(self, name: str, before: Json, after: Json) -> Activity:
        return Activity(
            name,
            growth("requests", before, after) / self.seconds,
            histogram_growth(before.get("latency_histogram"), after.get("latency_histogram")),
        )

    def _reactor(self, core: int, before: Json, after: Json) -> Activity:
        reactor = self._requests(str(core), before, after)
        # Not growth("idle"): the pass that is under way counts as idle until it has ended.
        elapsed = after["busy"] + after["idle"] - before["busy"] - before["idle"]
        reactor.load = min(growth("busy", before, after) / elapsed, 1) if elapsed > 0 else 0
        return reactor

    def _disk_io(self, name: str, before: Json, after: Json) -> Activity:
        old, new = before["latency_histograms"], after["latency_histograms"]
        throttled = growth("throttled_ops", before, after)
        return Activity(
            name,
            sum(growth(f"num_{op}_ops", before, after) for op in OPS) / self.seconds,
            merged(histogram_growth(old.get(op), new[op]) for op in new),
            read_rate=growth("bytes_read", before, after) / self.seconds,
            write_rate=growth("bytes_written", before, after) / self.seconds,
            errors=after["io_error"].get("failed", 0),
            throttled_iops=throttled / self.seconds,
            throttled_ns=growth("throttled_ns", before, after) / throttled if throttled else 0,
        )

    def _disk(self, name: str, shared: bool) -> Activity:
        now, state = self.after.iostat.get(name), self.after.disks[name]["state"]
        disk = (
            self._disk_io(name, self.before.iostat.get(name, now), now) if now else Activity(name)
        )
        disk.shared, disk.alias = shared, self.after.shown_name(name)
        if state != ONLINE:
            disk.note = state
        elif disk.throttled_iops:
            disk.note = "limited"
        elif shared:
            disk.note = "shared"
        return disk

    def _store(self, name: str, store: Store) -> Activity:
        volumes = [
            dataclasses.replace(
                self.disks.get(one["uuid"], Activity(one["uuid"])),
                alias=one["name"],
                size=one["size_bytes"],
                used=store.used_by(one),
                note="withheld" if one["is_degraded"] else kind_of(one),
            )
            for one in store.volumes
        ]
        total = self._sum(name, volumes, (one.name for one in volumes))
        state = store.listing["state"]
        total.size, total.used, total.disks = store.size, store.used, volumes
        total.note = f"{store.used / max(store.size, 1):.0%} used" if state == ONLINE else state
        return total

    def ops(self, disk: str) -> Iterator[Activity]:
        """Each type of request that the disk has had."""
        after = self.after.iostat.get(disk, {})
        before = self.before.iostat.get(disk, after)
        for op in OPS:
            if after.get(requests := f"num_{op}_ops"):
                histograms = (one["latency_histograms"].get(op) for one in (before, after))
                iops = growth(requests, before, after) / self.seconds
                yield Activity(op, iops, histogram_growth(*histograms))

    def _queue(self, vm: str, before: Json, after: Json) -> Activity:
        queue = self._requests(f"{vm} queue {after['queue']}", before, after)
        queue.in_flight = after["in_flight"]
        queue.note = "broken" if after["broken"] else f"core {after['lcore']}"
        return queue

    def _sum(self, name: str, parts: list[Activity], disk_names: Iterable[str]) -> Activity:
        disks = [self.disks[disk] for disk in disk_names if disk in self.disks]
        return Activity(
            name,
            sum(part.iops for part in parts),
            merged(part.histogram for part in parts),
            read_rate=sum(disk.read_rate or 0 for disk in disks),
            write_rate=sum(disk.write_rate or 0 for disk in disks),
            disks=disks,
        )

    def _vm(self, name: str, before: Vm, after: Vm) -> Activity:
        queues = [
            self._queue(name, before.queues.get(index, now), now)
            for index, now in sorted(after.queues.items())
        ]
        self.queues += queues
        vm = self._sum(name, queues, after.disks)
        vm.in_flight = sum(queue.in_flight or 0 for queue in queues) if after.connected else None
        vm.errors, vm.note = after.failed_requests, vm_note(after, vm.disks)
        # The disk's counters do not tell whose bytes they are.
        if any(disk.shared for disk in vm.disks):
            vm.read_rate = vm.write_rate = None
        return vm

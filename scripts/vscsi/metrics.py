"""A snapshot as Prometheus metrics."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from .client import Client, Failure, Json
from .snapshot import OPS, Snapshot, decode_histogram, take_snapshot

# Buckets end at powers of two of nanoseconds, 1 us to 17 s, as some of the daemon's own do.
LEAST_POWER, GREATEST_POWER = 10, 34
BOUNDS = [*(repr(2**power / 1e9) for power in range(LEAST_POWER, GREATEST_POWER + 1)), "+Inf"]

Labels = tuple[Any, ...]
Values = Iterable[tuple[Labels, float]]


def cumulative_buckets(encoded: Json) -> list[tuple[str, float]]:
    counts = [0] * len(BOUNDS)
    for end_ns, requests in decode_histogram(encoded).items():
        power = (end_ns - 1).bit_length()
        counts[min(max(power - LEAST_POWER, 0), len(BOUNDS) - 1)] += requests
    return list(zip(BOUNDS, itertools.accumulate(counts), strict=True))


class Families:
    """Makes those that share the start of their name, and their labels."""

    def __init__(self, subject: str, *labels: str) -> None:
        self.prefix, self.labels = f"vscsi_{subject}_", labels

    def _plain(self, kind: Any, name: str, meaning: str, values: Values) -> Metric:
        family = kind(self.prefix + name, meaning, labels=self.labels)
        for labels, value in values:
            family.add_metric(list(map(str, labels)), value)
        return family  # type: ignore[no-any-return]

    def counter(self, name: str, meaning: str, values: Values) -> Metric:
        return self._plain(CounterMetricFamily, name, meaning, values)

    def gauge(self, name: str, meaning: str, values: Values) -> Metric:
        return self._plain(GaugeMetricFamily, name, meaning, values)

    def latency(self, values: Iterable[tuple[Labels, Json | None, int]]) -> Metric:
        """Of histograms and their total nanoseconds. One that was never used has no series."""
        name = self.prefix + "latency_seconds"
        family = HistogramMetricFamily(name, "How long requests took.", labels=self.labels)
        for labels, encoded, total_ns in values:
            if encoded:
                buckets = cumulative_buckets(encoded)
                family.add_metric(list(map(str, labels)), buckets, total_ns / 1e9)
        return family

    def requests(self, entries: dict[Labels, Json]) -> Iterator[Metric]:
        """Of reactors or queues."""
        yield self.counter("requests", "Guests' requests answered.", each(entries, "requests"))
        yield self.latency(
            (labels, one.get("latency_histogram"), one["latency_ticks"])
            for labels, one in entries.items()
        )


def each(entries: dict[Labels, Json], key: str, unit: float = 1) -> Values:
    return ((labels, entry[key] / unit) for labels, entry in entries.items())


def reactor_metrics(snapshot: Snapshot) -> Iterator[Metric]:
    reactors: dict[Labels, Json] = {(core,): one for core, one in snapshot.reactors.items()}
    make = Families("reactor", "core")
    yield make.counter("busy_seconds", "Time spent on work.", each(reactors, "busy", 1e9))
    yield from make.requests(reactors)


def vm_metrics(snapshot: Snapshot) -> Iterator[Metric]:
    vms = snapshot.vms.items()
    connected = (((name,), vm.connected) for name, vm in vms)
    disks = (((name, disk), 1) for name, vm in vms for disk in vm.disks)
    yield Families("vm", "vm").gauge("connected", "1 if the controller has a VM.", connected)
    yield Families("vm", "vm", "disk").gauge("disk_info", "The disks of each controller.", disks)

    queues: dict[Labels, Json] = {
        (name, index): queue for name, vm in vms for index, queue in vm.queues.items()
    }
    make = Families("queue", "vm", "queue")
    yield from make.requests(queues)
    yield make.counter("interrupts", "Interrupts sent to the guest.", each(queues, "interrupts"))
    yield make.gauge("in_flight", "Requests taken and not answered.", each(queues, "in_flight"))
    yield make.gauge("broken", "1 if it is stopped until a reset.", each(queues, "broken"))
    yield make.gauge("core", "The core that serves it.", each(queues, "lcore"))


def disk_metrics(snapshot: Snapshot) -> Iterator[Metric]:
    disks: dict[Labels, Json] = {(name,): disk for name, disk in snapshot.disks.items()}
    errors = ((labels, disk["io_error"].get("failed", 0)) for labels, disk in disks.items())
    make = Families("disk", "disk")
    yield make.counter("errors", "Requests that failed.", errors)
    yield make.counter("bounced_bytes", "Bytes copied on their way.", each(disks, "bytes_bounced"))

    pairs = [((name, op), op, disk) for name, disk in snapshot.disks.items() for op in OPS]
    requests = ((labels, disk[f"num_{op}_ops"]) for labels, op, disk in pairs)
    sizes = ((labels, disk[key]) for labels, op, disk in pairs if (key := OPS[op]))
    make = Families("disk", "disk", "op")
    yield make.counter("requests", "Requests that succeeded.", requests)
    yield make.counter("bytes", "Bytes that those requests covered.", sizes)
    yield make.latency(
        (labels, disk["latency_histograms"].get(op), disk[f"{op}_latency_ticks"])
        for labels, op, disk in pairs
    )


class DaemonCollector:
    """Asks the daemon at each scrape, so it keeps nothing and outlasts a restart."""

    def __init__(self, client: Client, say: Callable[[str], None]) -> None:
        self.client, self.say = client, say
        self.one_at_a_time = threading.Lock()
        self.trouble = ""

    def snapshot(self) -> Snapshot | None:
        with self.one_at_a_time:
            try:
                snapshot, trouble = take_snapshot(self.client), ""
            except Failure as failure:
                snapshot, trouble = None, str(failure)
            if trouble != self.trouble:
                self.say(trouble or "The daemon answers again.")
            self.trouble = trouble
        return snapshot

    def collect(self) -> Iterator[Metric]:
        snapshot = self.snapshot()
        yield GaugeMetricFamily("vscsi_up", "1 if the daemon answered.", int(bool(snapshot)))
        if snapshot:
            yield from reactor_metrics(snapshot)
            yield from vm_metrics(snapshot)
            yield from disk_metrics(snapshot)

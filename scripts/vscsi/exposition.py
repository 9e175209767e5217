"""
Prometheus's text format. Its client library makes an object of each sample, which takes several
times as long as all the rest of a large scrape.
"""

import itertools
from collections.abc import Iterable, Iterator

from .client import Json
from .snapshot import decode_histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Buckets end at powers of two of nanoseconds, 1 us to 17 s, as some of the daemon's own do.
LEAST_POWER, GREATEST_POWER = 10, 34
BOUNDS = [*(repr(2**power / 1e9) for power in range(LEAST_POWER, GREATEST_POWER + 1)), "+Inf"]
LATENCY = "How long requests took."

Values = Iterable[tuple[str, float]]  # each with its labels


def label(name: str, value: object) -> str:
    """Several are joined with commas."""
    text = str(value).replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
    return f'{name}="{text}"'


def family(name: str, kind: str, meaning: str, lines: Iterable[str]) -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n" + "".join(lines)


def samples(name: str, values: Values) -> list[str]:
    return [f"{name}{{{labels}}} {value}\n" for labels, value in values]


def counter(name: str, meaning: str, values: Values) -> str:
    return family(name, "counter", meaning, samples(name, values))


def gauge(name: str, meaning: str, values: Values) -> str:
    return family(name, "gauge", meaning, samples(name, values))


def totals(name: str, labels: str, requests: int, total_ns: int) -> str:
    return f"{name}_count{{{labels}}} {requests}\n{name}_sum{{{labels}}} {total_ns / 1e9}\n"


def histogram_lines(name: str, labels: str, encoded: Json, total_ns: int) -> Iterator[str]:
    counts = [0] * len(BOUNDS)
    for end_ns, requests in decode_histogram(encoded).items():
        power = (end_ns - 1).bit_length()
        counts[min(max(power - LEAST_POWER, 0), len(BOUNDS) - 1)] += requests
    for bound, requests in zip(BOUNDS, itertools.accumulate(counts), strict=True):
        yield f'{name}_bucket{{{labels},le="{bound}"}} {requests}\n'
    yield totals(name, labels, sum(counts), total_ns)


def latency_histogram(name: str, values: Iterable[tuple[str, Json | None, int]]) -> str:
    """Of labels, histograms and total nanoseconds. One that was never used has no series."""
    lines = (
        line
        for labels, encoded, total_ns in values
        if encoded
        for line in histogram_lines(name, labels, encoded, total_ns)
    )
    return family(name, "histogram", LATENCY, lines)


def latency_summary(name: str, values: Iterable[tuple[str, int, int]]) -> str:
    """The same with counts of requests, and so with no buckets."""
    lines = (totals(name, labels, requests, ns) for labels, requests, ns in values if ns)
    return family(name, "summary", LATENCY, lines)

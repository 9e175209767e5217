"""vscsi-top's screen, as lines of text."""

import dataclasses
import enum
import re
from collections.abc import Callable
from typing import Any

from . import jobs
from .activity import Activity, Interval
from .text import count, duration, fit_name, printable, size, width_of

LEAST_NAME_WIDTH = 14
BAR_WIDTH = 10


class Style(enum.Enum):
    PLAIN = enum.auto()
    STRONG = enum.auto()
    HEADING = enum.auto()
    SELECTED = enum.auto()


Line = tuple[str, Style]

# ---- The table ----


@dataclasses.dataclass
class Column:
    title: str
    width: int
    rank: int  # on a narrow screen the highest go first
    show: Callable[[Activity], str]


COLUMNS = [
    Column("SIZE", 9, 1, lambda row: size(row.size)),
    Column("USED", 9, -1, lambda row: size(row.used)),
    Column("IOPS", 7, 0, lambda row: count(row.iops)),
    Column("READ/s", 9, 2, lambda row: size(row.read_rate)),
    Column("WRITE/s", 9, 3, lambda row: size(row.write_rate)),
    Column("P50", 8, 7, lambda row: duration(row.latency_ns(50))),
    Column("P99", 8, 1, lambda row: duration(row.latency_ns(99))),
    Column("DEPTH", 6, 6, lambda row: count(row.in_flight)),
    Column("ERRORS", 7, 4, lambda row: count(row.errors)),
    Column("", 12, 5, lambda row: row.note),
]


def natural(name: str) -> list[Any]:
    """Puts vm2 before vm10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


ORDERS: dict[str, Callable[[Activity], float]] = {
    "iops": lambda row: -row.iops,
    "bandwidth": lambda row: -(row.read_rate or 0) - (row.write_rate or 0),
    "p99": lambda row: -(row.latency_ns(99) or 0),
    "name": lambda row: 0,
}
VIEWS = {"vms": "VM / DISK", "disks": "DISK", "queues": "QUEUE", "volumes": "STORE / VOLUME"}
NOT_IN_VIEW = {
    "vms": ["SIZE", "USED"],
    "disks": ["SIZE", "USED", "DEPTH"],
    "queues": ["SIZE", "USED", "READ/s", "WRITE/s", "ERRORS"],
    "volumes": ["P50", "P99", "DEPTH", "ERRORS"],
}


@dataclasses.dataclass
class Row:
    label: str
    activity: Activity
    style: Style = Style.PLAIN
    disk: str | None = None  # what Enter shows
    under: str | None = None  # the VM or the store that a disk is listed under

    @property
    def key(self) -> tuple[str | None, str]:
        return self.under, self.label


def table_rows(interval: Interval, view: str, order: str) -> list[Row]:
    def in_order(activities: list[Activity]) -> list[Activity]:
        return sorted(
            activities, key=lambda one: (ORDERS[order](one), natural(one.alias or one.name))
        )

    if view == "queues":
        return [Row(printable(one.name), one) for one in in_order(interval.queues)]
    if view == "disks":
        disks = in_order(list(interval.disks.values()))
        return [Row(printable(one.alias), one, disk=one.name) for one in disks]
    rows = []
    for top in in_order(interval.stores if view == "volumes" else interval.vms):
        disks = in_order(top.disks)
        rows.append(Row(printable(top.name), top, Style.STRONG, disks[0].name if disks else None))
        rows += [
            Row("  " + printable(one.alias), one, disk=one.name, under=top.name) for one in disks
        ]
    return rows


def table(rows: list[Row], shown: slice, view: str, width: int) -> list[Line]:
    columns = [column for column in COLUMNS if column.title not in NOT_IN_VIEW[view]]
    longest = max([LEAST_NAME_WIDTH, *(width_of(row.label) for row in rows)])
    for_names = min(longest, max(LEAST_NAME_WIDTH, width * 3 // 10))
    while columns[1:] and sum(column.width for column in columns) > width - for_names:
        columns.remove(max(columns, key=lambda column: column.rank))
    name_width = max(min(longest, width - sum(column.width for column in columns)), 1)

    def line(name: str, cells: list[str]) -> str:
        aligned = (cell.rjust(column.width) for cell, column in zip(cells, columns, strict=True))
        return fit_name(name, name_width) + "".join(aligned)

    lines = [(line(VIEWS[view], [column.title for column in columns]), Style.HEADING)]
    for row in rows[shown]:
        lines.append((line(row.label, [one.show(row.activity) for one in columns]), row.style))
    return lines


# ---- What is above it ----


def summary(interval: Interval) -> list[Line]:
    total = interval.total
    return [
        (
            f"vscsi-top   VMs: {interval.connected} of {len(interval.vms)} connected   "
            f"disks: {len(interval.disks)}   errors: {count(total.errors)}",
            Style.STRONG,
        ),
        (
            f"{count(total.iops)} IOPS   p99 {duration(total.latency_ns(99))}   "
            f"read {size(total.read_rate)}/s   write {size(total.write_rate)}/s",
            Style.PLAIN,
        ),
    ]


def trouble_lines(interval: Interval, most_lines: int | None = None) -> list[Line]:
    """Of all that is not online."""
    lines = [printable(trouble) for trouble in interval.troubles]
    if most_lines and len(lines) > most_lines:
        rest = f"{len(lines) - most_lines + 1} more are not online; vscsi-top -n 1 lists them all"
        lines[most_lines - 1 :] = [rest]
    return [(line, Style.STRONG) for line in lines[:most_lines]]


def job_lines(interval: Interval, most_lines: int | None = None) -> list[Line]:
    shown = jobs.worth_showing(interval.after.jobs)[:most_lines]
    return [(jobs.progress_line(job), Style.PLAIN) for job in shown]


def reactor_in_full(reactor: Activity) -> str:
    bar = "|" * round(reactor.load * BAR_WIDTH)
    return (
        f"core {reactor.name:>3} [{bar:<{BAR_WIDTH}}]{reactor.load:5.0%} "
        f"{count(reactor.iops):>6} IOPS  p99 {duration(reactor.latency_ns(99)):<6}"
    )


def reactor_in_short(reactor: Activity) -> str:
    return f"{reactor.name:>3}:{reactor.load:4.0%}"


def reactor_lines(reactors: list[Activity], width: int, most_lines: int) -> list[Line]:
    """Side by side, in full if there is room."""
    for describe in reactor_in_full, reactor_in_short:
        cells = [describe(reactor) for reactor in reactors]
        across = max((width + 2) // (len(cells[0]) + 2), 1)
        lines = ["  ".join(cells[i : i + across]) for i in range(0, len(cells), across)]
        if len(lines) <= most_lines and len(cells[0]) <= width:
            break
    return [(line, Style.PLAIN) for line in lines[:most_lines]]

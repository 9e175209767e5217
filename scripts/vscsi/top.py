"""Show a running vscsid's VMs, disks, IOPS, bandwidth, latency and reactor load, live."""

import argparse
import contextlib
import curses
import itertools
import locale
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator

from .activity import Interval
from .client import Client, Failure
from .health import HealthReader
from .shell import seconds
from .snapshot import add_connection_options, take_snapshot
from .top_disk import disk_page
from .top_display import Display
from .top_screen import (
    ORDERS,
    VIEWS,
    Line,
    job_lines,
    reactor_lines,
    summary,
    table,
    table_rows,
    trouble_lines,
)
from .version import add_version_option

FIRST_INTERVAL_S = 0.25  # so that the screen fills at once
KEY_WAIT_MS = 100
ESCAPE_WAIT_MS = 50
HEALTH_PATIENCE_S = 1
BATCH_WIDTH = 200
KEYS = (
    "Keys: q quits, v or Tab changes the view, s the order; arrows, PgUp, PgDn, Home, End move; "
    "Enter shows one disk, and goes back."
)


def intervals(client: Client, first_s: float, period_s: float) -> Iterator[Interval]:
    """Ends only by a Failure."""
    before = take_snapshot(client)
    for wait_s in itertools.chain([first_s], itertools.repeat(period_s)):
        time.sleep(wait_s)
        after = take_snapshot(client)
        yield Interval(before, after)
        before = after


class Watcher(threading.Thread):
    """Asks on a thread of its own, so that keys work while the daemon does not answer."""

    def __init__(self, client: Client, period_s: float) -> None:
        super().__init__(daemon=True)
        self.client, self.period_s = client, period_s
        self.latest: Interval | str = "Asking the daemon."

    def run(self) -> None:
        while True:
            try:
                first_s = min(FIRST_INTERVAL_S, self.period_s)
                for interval in intervals(self.client, first_s, self.period_s):
                    self.latest = interval
            except Failure as failure:
                self.latest = f"Waiting for the daemon. {failure}"
                time.sleep(min(self.period_s, 1))


def watch(window: curses.window, client: Client, options: argparse.Namespace) -> None:
    watcher = Watcher(client, options.delay)
    display = Display(window, HealthReader(client.path), options.view, options.sort, options.disk)
    with contextlib.suppress(curses.error):  # not every terminal can
        curses.use_default_colors()
        curses.curs_set(0)
    curses.set_escdelay(ESCAPE_WAIT_MS)
    window.timeout(KEY_WAIT_MS)
    watcher.start()
    # A terminal that has gone gives no key, at once and for ever.
    while (key := window.getch()) != ord("q") and watcher.is_alive() and sys.stdin.isatty():
        display.press(key)
        if display.shown is not watcher.latest:
            display.show(watcher.latest)
        elif key == -1:
            continue
        display.draw()


def report(interval: Interval, health: HealthReader, options: argparse.Namespace) -> list[Line]:
    if options.disk is not None:
        if not (disk := interval.after.find_disk(options.disk)):
            raise Failure(f"There is no disk named '{options.disk}'. --view disks lists them.")
        logs = health.read(interval.after.drives_under(disk), HEALTH_PATIENCE_S)
        return disk_page(interval, disk, logs, BATCH_WIDTH)
    rows = table_rows(interval, options.view, options.sort)
    lines = summary(interval) + reactor_lines(interval.reactors, 80, len(interval.reactors))
    lines += trouble_lines(interval) + job_lines(interval)
    return lines + table(rows, slice(None), options.view, BATCH_WIDTH)


def print_reports(client: Client, options: argparse.Namespace) -> None:
    reports = itertools.islice(intervals(client, options.delay, options.delay), options.count or 1)
    health = HealthReader(client.path)
    for number, interval in enumerate(reports):
        lines = report(interval, health, options)
        print("\n" * bool(number) + "\n".join(line.rstrip() for line, _ in lines), flush=True)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, epilog=KEYS)
    add_connection_options(parser)
    add = parser.add_argument
    add("-d", dest="delay", type=seconds, default=1, help="seconds between updates (1)")
    add("-n", dest="count", type=positive, help="print so many reports as plain text, and exit")
    add("--view", choices=VIEWS, default="vms", help="what the table lists (vms)")
    add("--sort", choices=ORDERS, default="iops", help="the order of its rows (iops)")
    add("--disk", metavar="NAME", help="show all about one disk, by its name or UUID")
    add_version_option(parser, "vscsi-top")
    options = parser.parse_args()
    client = Client(options.socket, options.timeout)
    with contextlib.suppress(locale.Error):  # one that this host lacks, as ssh may bring
        locale.setlocale(locale.LC_CTYPE, "")
    try:
        if options.count or not (sys.stdin.isatty() and sys.stdout.isatty()):
            signal.signal(signal.SIGPIPE, signal.SIG_DFL)
            print_reports(client, options)
        else:
            for stale in "LINES", "COLUMNS":  # with these, curses would not follow a resize
                os.environ.pop(stale, None)
            curses.wrapper(watch, client, options)
    except Failure as failure:
        print(f"{parser.prog}: {failure}", file=sys.stderr)
        return 1
    except curses.error as error:
        print(
            f"{parser.prog}: Cannot draw on the terminal '{os.environ.get('TERM', '')}': {error}. "
            "Set TERM, or print plain text with -n.",
            file=sys.stderr,
        )
        return 1
    except KeyboardInterrupt:
        return 130
    return 0

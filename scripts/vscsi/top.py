"""Show a running vscsid's VMs, disks, IOPS, bandwidth, latency and reactor load, live."""

import argparse
import contextlib
import curses
import itertools
import locale
import os
import signal
import sys
import textwrap
import threading
import time
from collections.abc import Iterable, Iterator

from .activity import Interval
from .client import Client, Failure
from .shell import seconds
from .snapshot import add_connection_options, take_snapshot
from .top_screen import (
    ORDERS,
    VIEWS,
    Line,
    Row,
    Style,
    clip,
    printable,
    reactor_lines,
    summary,
    table,
    table_rows,
    width_of,
)

FIRST_INTERVAL_S = 0.25  # so that the screen fills at once
KEY_WAIT_MS = 100
BATCH_WIDTH = 200
KEYS = (
    "Keys: q quits, v or Tab changes the view, s the order; arrows, PgUp, PgDn, Home, End scroll."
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


def following(choice: str, choices: Iterable[str]) -> str:
    names = list(choices)
    return names[(names.index(choice) + 1) % len(names)]


class Display:
    def __init__(self, window: curses.window, view: str, order: str) -> None:
        self.window, self.view, self.order = window, view, order
        self.shown: Interval | str | None = None
        self.rows: list[Row] = []
        self.first_row = 0
        self.page_rows = 1

    def compose(self, interval: Interval, width: int, height: int) -> list[Line]:
        """A short screen gives up what is above the table first."""
        lines = summary(interval)[: height // 4]
        lines += reactor_lines(interval.reactors, width, height // 5)
        if height >= 16:
            lines.append(("", Style.PLAIN))
        self.page_rows = max(height - len(lines) - 2, 1)
        self.first_row = max(min(self.first_row, len(self.rows) - self.page_rows), 0)
        end = min(self.first_row + self.page_rows, len(self.rows))
        lines += table(self.rows, slice(self.first_row, end), self.view, width)
        lines += [("", Style.PLAIN)] * (height - len(lines) - 1)
        place = f"{self.first_row + 1}-{end} of {len(self.rows)}" if self.rows else "none"
        keys = f"q quit   v view: {self.view}   s sort: {self.order}   rows: {place}"
        return [*lines, (keys, Style.HEADING)]

    def draw(self) -> None:
        height, width = self.window.getmaxyx()
        if isinstance(self.shown, Interval):
            lines = self.compose(self.shown, width, height)
        else:
            text = textwrap.wrap(printable(f"{self.shown} Press q to quit."), width)
            lines = [(line, Style.PLAIN) for line in text]
        looks = {Style.STRONG: curses.A_BOLD, Style.HEADING: curses.A_REVERSE}
        self.window.erase()
        for y, (line, style) in enumerate(lines[:height]):
            padded = clip(line, width) + " " * (width - width_of(line))
            # curses writes the last cell of the screen, and then reports an error.
            with contextlib.suppress(curses.error):
                self.window.addstr(y, 0, padded, looks.get(style, curses.A_NORMAL))
        self.window.refresh()

    def show(self, latest: Interval | str) -> None:
        self.shown = latest
        if isinstance(latest, Interval):
            self.rows = table_rows(latest, self.view, self.order)

    def press(self, key: int) -> None:
        moves = {
            curses.KEY_UP: -1,
            curses.KEY_DOWN: 1,
            curses.KEY_PPAGE: -self.page_rows,
            curses.KEY_NPAGE: self.page_rows,
            curses.KEY_HOME: -len(self.rows),
            curses.KEY_END: len(self.rows),
        }
        self.first_row += moves.get(key, 0)
        if key in (ord("v"), ord("\t")):
            self.view, self.first_row, self.shown = following(self.view, VIEWS), 0, None
        elif key == ord("s"):
            self.order, self.first_row, self.shown = following(self.order, ORDERS), 0, None


def watch(window: curses.window, client: Client, options: argparse.Namespace) -> None:
    watcher, display = Watcher(client, options.delay), Display(window, options.view, options.sort)
    with contextlib.suppress(curses.error):  # not every terminal can
        curses.use_default_colors()
        curses.curs_set(0)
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


def print_reports(client: Client, options: argparse.Namespace) -> None:
    reports = itertools.islice(intervals(client, options.delay, options.delay), options.count or 1)
    for number, interval in enumerate(reports):
        rows = table_rows(interval, options.view, options.sort)
        lines = summary(interval) + reactor_lines(interval.reactors, 80, len(interval.reactors))
        lines += table(rows, slice(None), options.view, BATCH_WIDTH)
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

"""vscsi-top at a terminal: what is on the screen, and what the keys do."""

import contextlib
import curses
import textwrap
from collections.abc import Iterable

from .activity import Interval
from .health import HealthReader
from .text import clip, printable, width_of
from .top_disk import disk_page
from .top_screen import (
    ORDERS,
    VIEWS,
    Line,
    Row,
    Style,
    job_lines,
    reactor_lines,
    summary,
    table,
    table_rows,
    trouble_lines,
)

BLANK = "", Style.PLAIN
LOOKS = {
    Style.PLAIN: curses.A_NORMAL,
    Style.STRONG: curses.A_BOLD,
    Style.HEADING: curses.A_REVERSE,
    Style.SELECTED: curses.A_BOLD | curses.A_UNDERLINE,
}
ENTER_KEYS = ord("\n"), curses.KEY_ENTER
BACK_KEYS = *ENTER_KEYS, ord("\x1b"), curses.KEY_BACKSPACE, curses.KEY_LEFT


def following(choice: str, choices: Iterable[str]) -> str:
    names = list(choices)
    return names[(names.index(choice) + 1) % len(names)]


def within(value: int, least: int, most: int) -> int:
    return max(min(value, most), least)


def movement(key: int, page_rows: int, all_rows: int) -> int:
    return {
        curses.KEY_UP: -1,
        curses.KEY_DOWN: 1,
        curses.KEY_PPAGE: -page_rows,
        curses.KEY_NPAGE: page_rows,
        curses.KEY_HOME: -all_rows,
        curses.KEY_END: all_rows,
    }.get(key, 0)


def with_footer(lines: list[Line], footer: str, height: int) -> list[Line]:
    return [*lines, *[BLANK] * (height - len(lines) - 1), (footer, Style.HEADING)]


class TableScreen:
    def __init__(self, view: str, order: str) -> None:
        self.view, self.order = view, order
        self.views = list(VIEWS)
        self.rows: list[Row] = []
        self.selected = self.first_row = 0
        self.page_rows = 1

    def show(self, interval: Interval) -> None:
        """The selection follows its row as the order changes, unless it is at the top."""
        key = self.rows[self.selected].key if self.selected else None
        self.views = [
            one for one in VIEWS if one != "volumes" or interval.stores or one == self.view
        ]
        self.rows = table_rows(interval, self.view, self.order)
        index = next((i for i, row in enumerate(self.rows) if row.key == key), self.selected)
        self.selected = within(index, 0, len(self.rows) - 1)

    def selected_disk(self) -> str | None:
        return self.rows[self.selected].disk if self.rows else None

    def compose(self, interval: Interval, width: int, height: int) -> list[Line]:
        """A short screen gives up what is above the table first."""
        lines = summary(interval)[: height // 4]
        lines += reactor_lines(interval.reactors, width, height // 5)
        lines += trouble_lines(interval, height // 6)
        lines += job_lines(interval, height // 8)
        lines += [BLANK] * (height >= 16)
        self.page_rows = max(height - len(lines) - 2, 1)
        first = within(self.first_row, self.selected - self.page_rows + 1, self.selected)
        self.first_row = first = within(first, 0, len(self.rows) - self.page_rows)
        end = min(first + self.page_rows, len(self.rows))
        heading, *body = table(self.rows, slice(first, end), self.view, width)
        if body:
            body[self.selected - first] = body[self.selected - first][0], Style.SELECTED
        place = f"{first + 1}-{end} of {len(self.rows)}" if self.rows else "none"
        keys = f"q quit   Enter disk   v view: {self.view}   s sort: {self.order}   rows: {place}"
        return with_footer([*lines, heading, *body], keys, height)

    def press(self, key: int) -> None:
        moved = self.selected + movement(key, self.page_rows, len(self.rows))
        self.selected = within(moved, 0, len(self.rows) - 1)
        if key in (ord("v"), ord("\t")):
            self.view, self.selected = following(self.view, self.views), 0
        elif key == ord("s"):
            self.order, self.selected = following(self.order, ORDERS), 0


class DiskScreen:
    def __init__(self, name_or_uuid: str, health: HealthReader) -> None:
        self.name_or_uuid, self.health = name_or_uuid, health
        self.first_row = self.all_rows = 0
        self.page_rows = 1

    def compose(self, interval: Interval, width: int, height: int) -> list[Line]:
        if disk := interval.after.find_disk(self.name_or_uuid):
            logs = self.health.read(interval.after.drives_under(disk), patience_s=0)
            lines = disk_page(interval, disk, logs, width)
        else:
            lines = [(printable(f"There is no disk named '{self.name_or_uuid}'."), Style.PLAIN)]
        self.page_rows, self.all_rows = max(height - 1, 1), len(lines)
        self.first_row = first = within(self.first_row, 0, len(lines) - self.page_rows)
        page = lines[first : first + self.page_rows]
        keys = f"q quit   Enter back   rows: {first + 1}-{first + len(page)} of {len(lines)}"
        return with_footer(page, keys, height)

    def press(self, key: int) -> None:
        self.first_row += movement(key, self.page_rows, self.all_rows)


class Display:
    def __init__(
        self, window: curses.window, health: HealthReader, view: str, order: str, disk: str | None
    ) -> None:
        self.window, self.health = window, health
        self.table = TableScreen(view, order)
        self.disk = None if disk is None else DiskScreen(disk, health)
        self.shown: Interval | str | None = None

    def draw(self) -> None:
        height, width = self.window.getmaxyx()
        if isinstance(self.shown, Interval):
            lines = (self.disk or self.table).compose(self.shown, width, height)
        else:
            text = textwrap.wrap(printable(f"{self.shown} Press q to quit."), width)
            lines = [(line, Style.PLAIN) for line in text]
        self.window.erase()
        for y, (line, style) in enumerate(lines[:height]):
            padded = clip(line, width) + " " * (width - width_of(line))
            # curses writes the last cell of the screen, and then reports an error.
            with contextlib.suppress(curses.error):
                self.window.addstr(y, 0, padded, LOOKS[style])
        self.window.refresh()

    def show(self, latest: Interval | str) -> None:
        self.shown = latest
        if isinstance(latest, Interval):
            self.table.show(latest)

    def press(self, key: int) -> None:
        if self.disk and key in BACK_KEYS:
            self.disk = None
        elif self.disk:
            self.disk.press(key)
        elif key in ENTER_KEYS and (disk := self.table.selected_disk()):
            self.disk = DiskScreen(disk, self.health)
        else:
            layout = self.table.view, self.table.order
            self.table.press(key)
            if layout != (self.table.view, self.table.order):
                self.shown = None  # so that the rows are made anew

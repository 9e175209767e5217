"""Names and figures as text for a terminal."""

import locale
import unicodedata


def printable(text: str) -> str:
    """With escapes for all that a terminal would act on, or cannot show."""
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return text.encode(locale.getencoding(), "backslashreplace").decode(locale.getencoding())


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    spacing = [c for c in text if unicodedata.category(c) not in ("Mn", "Me")]
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in spacing)


def clip(text: str, width: int) -> str:
    while text and width_of(text) > width:
        text = text[:-1]
    return text


def fit_name(name: str, width: int) -> str:
    """Cuts the middle out, as names tend to differ at their ends."""
    if width_of(name) > width:
        tail = clip(name[::-1], width // 2)[::-1]
        name = clip(name, width - width_of(tail) - 1) + "~" + tail
    return name + " " * (width - width_of(name))


def scaled(value: float | None, step: int, units: list[str]) -> str:
    """To three digits."""
    if value is None:
        return "-"
    power = 0
    while value >= 999.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    decimals = 0 if power == 0 or value >= 99.95 else 1 if value >= 9.995 else 2
    return f"{value:.{decimals}f}{units[power]}"


def count(value: float | None) -> str:
    return scaled(value, 1000, ["", "k", "M", "G", "T"])


def size(value: float | None) -> str:
    return scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def duration(ns: float | None) -> str:
    return scaled(ns, 1000, ["ns", "us", "ms", "s"])

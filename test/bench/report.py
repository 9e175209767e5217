"""Draws plots beside a Markdown page, and fills in its tables, from files of results."""

import argparse
import re
from pathlib import Path

from support.daemon import ROOT

from . import plots, results, tables


def fill_in(text, name, table):
    """Replaces what stands between the table's two marks. Prints it if the page has none."""
    begin, end = f"<!-- bench: {name} -->", "<!-- end -->"
    marked = f"{begin}\n\n{table}\n\n{end}"
    text, count = re.subn(f"{begin}.*?{end}", lambda _: marked, text, flags=re.DOTALL)
    if not count:
        print(f"{marked}\n")
    return text


def main():
    parser = argparse.ArgumentParser(prog="bench.report", description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="from --json; later ones win")
    add("--page", type=Path, default=ROOT / "doc/performance.md", help="(doc/performance.md)")
    add("--peer-name", default="SPDK", metavar="NAME", help="(SPDK)")
    options = parser.parse_args()
    try:
        merged = {name: r for path in options.files for name, r in results.load(path).items()}
        text = options.page.read_text()
    except (OSError, ValueError) as error:
        parser.error(str(error))

    merged = dict(sorted(merged.items(), key=lambda item: item[1]["rank"]))
    for name, table in tables.make_all(merged, options.peer_name).items():
        text = fill_in(text, name, table)
    options.page.write_text(text)
    for path in plots.draw_all(merged, options.peer_name, options.page.parent):
        print(f"Drew {path}")


main()

#!/usr/bin/env python3
"""Rewrite the end of doc/rpc.md, given as the argument, from the methods' declarations."""

import sys
from collections.abc import Iterator
from pathlib import Path

from vscsi import syntax
from vscsi.client import Json

MARKER = "<!-- `make rpc-reference` writes the rest from src/vscsid/rpc/*.json. -->\n"


def table(params: list[Json]) -> Iterator[str]:
    yield "| Parameter | Type | Command line | Meaning |\n|---|---|---|---|"
    for param in params:
        kind = param["type"] + (", required" if param.get("required") else "")
        names = [name if name[0] == "-" else f"<{name}>" for name in syntax.spellings(param)]
        cells = [f"`{param['name']}`", kind, f"`{' '.join(names)}`", escape(syntax.describe(param))]
        yield f"| {' | '.join(cells)} |"
    yield ""


def escape(text: str) -> str:
    return text.replace("<", "&lt;").replace("|", "\\|")


def section(method: Json) -> Iterator[str]:
    yield f"### {method['name']}\n"
    yield escape(method["help"]) + (" In `vscsi-rpc` only.\n" if method.get("client") else "\n")
    yield f"    vscsi-rpc {method['example']}\n"
    params = method.get("params", [])
    ignored = [f"`{one['name']}`" for one in params if one.get("ignored")]
    fixed = [f"`{one['name']}` as `{syntax.only_value(one)}`" for one in params if "only" in one]
    if real := [one for one in params if not one.get("ignored") and "only" not in one]:
        yield from table(real)
    if ignored:
        yield f"Accepted with no effect: {', '.join(ignored)}.\n"
    if fixed:
        yield f"Accepted with one value only: {', '.join(fixed)}.\n"


def reference() -> Iterator[str]:
    for group in syntax.load_groups():
        yield f"## {group['title']}\n"
        for method in group["methods"]:
            yield from section(method)


if __name__ == "__main__":
    page = Path(sys.argv[1])
    head = page.read_text(encoding="utf-8").partition(MARKER)[0]
    page.write_text(head + MARKER + "\n" + "\n".join(reference()), encoding="utf-8")

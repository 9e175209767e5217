"""Commands' syntax, from the methods' declarations."""

import argparse
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from .client import Json

METHODS_DIR = os.path.join(os.path.dirname(os.path.dirname(os.path.realpath(__file__))), "methods")
MIB = 1 << 20


def load_groups() -> list[Json]:
    groups = []
    for name in sorted(os.listdir(METHODS_DIR)):
        if name.endswith(".json"):
            with open(os.path.join(METHODS_DIR, name), encoding="utf-8") as file:
                groups.append(json.load(file))
    return groups


def spellings(param: Json) -> list[str]:
    """A parameter's flags, or its name as a positional argument."""
    return str(param.get("cli", "--" + param["name"].replace("_", "-"))).split()


def only_value(param: Json) -> str:
    return json.dumps(param["only"])


def describe(param: Json) -> str:
    if "only" in param:
        return f"For SPDK's clients: only {only_value(param)} is supported."
    if param.get("ignored"):
        return "For SPDK's clients: it has no effect."
    notes = [param["help"]]
    if "choices" in param:
        notes.append(f"One of: {', '.join(map(str, param['choices']))}.")
    if param["type"] in ("strings", "devices", "counts"):
        notes.append(f"Separated by {'commas' if param.get('separator') == ',' else 'spaces'}.")
    return " ".join(notes)


def converter(param: Json) -> Callable[[str], Any]:
    if "int" in param["type"]:
        return int
    if param["type"] == "counts":
        return lambda text: [int(word) for word in text.split()]
    if param["type"] in ("strings", "devices"):
        return lambda text: text.split("," if param.get("separator") == "," else None)
    return json.loads if param["type"] == "object" else str


class AddPair(argparse.Action):
    """Gathers a repeated flag into an object."""

    def __call__(self, parser: Any, namespace: Any, text: Any, flag: str | None = None) -> None:
        name, equals, value = text.partition("=")
        if not equals:
            parser.error(f"{flag} takes NAME=VALUE")
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | {name: value})


def add_argument(parser: argparse.ArgumentParser, param: Json) -> None:
    names = spellings(param)
    required = param.get("required", False)
    options: Json = {"help": describe(param).replace("%", "%%"), "default": None}
    if param.get("cli_pairs"):
        options |= {"action": AddPair, "metavar": "NAME=VALUE"}
    elif param["type"] != "boolean":
        options["type"] = converter(param)
    elif required or param.get("negatable"):
        options["action"] = argparse.BooleanOptionalAction
    else:
        options |= {"action": "store_const", "const": param.get("cli_value", True)}

    if names[0].startswith("-"):
        parser.add_argument(*names, dest=param["name"], required=required, **options)
    else:
        options |= {} if required else {"nargs": "?"}
        parser.add_argument(param["name"], metavar=names[0], **options)


class Command:
    def __init__(self, declaration: Json) -> None:
        self.declaration = declaration
        self.parser = argparse.ArgumentParser(
            prog=f"{os.path.basename(sys.argv[0])} {declaration['name']}",
            description=declaration["help"],
            epilog=f"example:\n  {os.path.basename(sys.argv[0])} {declaration['example']}",
            formatter_class=HelpFormatter,
        )
        for param in declaration.get("params", []):
            add_argument(self.parser, param)

    def parse(self, words: list[str]) -> Json:
        given = vars(self.parser.parse_intermixed_args(list(map(with_hyphens, words))))
        params = {name: value for name, value in given.items() if value is not None}
        for param in self.declaration.get("params", []):
            if param.get("cli_in_mib"):
                if params["block_size"] <= 0:
                    self.parser.error("block_size must be a number of bytes, such as 512")
                params[param["name"]] = params[param["name"]] * MIB // params["block_size"]
        return params


class HelpFormatter(argparse.HelpFormatter):
    """Wraps prose, and leaves lists and examples as they are."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        return text if "\n" in text else super()._fill_text(text, width, indent)


def with_hyphens(word: str) -> str:
    """Older SPDK clients spelled some flags with underscores."""
    flag, equals, value = word.partition("=")
    return flag.replace("_", "-") + equals + value if word.startswith("--") else word

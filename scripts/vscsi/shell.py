"""Configure a running vscsid. With no command, read commands from standard input, one a line."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from . import config
from .client import Client, DryRun, Failure, Json
from .syntax import Command, HelpFormatter, load_groups

CLIENT_COMMANDS = {
    "save_config": config.save_config,
    "save_subsystem_config": config.save_subsystem_config,
    "load_config": config.load_config,
    "load_subsystem_config": config.load_config,
}


def print_result(result: Any, style: str | None) -> None:
    if style == "words":
        print(shlex.join(result))
    elif style == "bare" and isinstance(result, str):
        print(result)
    elif style:
        print(json.dumps(result, indent=2))


class Shell:
    """Builds only the parsers that it needs, to start quickly."""

    def __init__(self, groups: list[Json], client: Client) -> None:
        self.declarations = {one["name"]: one for group in groups for one in group["methods"]}
        self.commands: dict[str, Command] = {}
        self.client = client

    def command(self, name: str) -> Command:
        if name not in self.declarations:
            import difflib

            near = difflib.get_close_matches(name, self.declarations, 1)
            hint = f"Did you mean {near[0]}?" if near else "--help lists them."
            raise Failure(f"There is no command '{name}'. {hint}")
        if name not in self.commands:
            self.commands[name] = Command(self.declarations[name])
        return self.commands[name]

    def run(self, name: str, *words: str) -> None:
        command = self.command(name)
        params = command.parse(list(words))
        if name in CLIENT_COMMANDS:
            CLIENT_COMMANDS[name](self.client, params)
        elif (result := self.client.call(name, params)) is not None:
            print_result(result, command.declaration.get("print"))

    def run_script(self) -> None:
        for number, raw in enumerate(sys.stdin.buffer, 1):
            try:
                line = raw.decode("utf-8-sig").strip()
                if line and not line.startswith("#"):
                    self.run(*shlex.split(line))
                    sys.stdout.flush()
            except (Failure, ValueError) as failure:
                raise Failure(f"line {number}: {failure}") from None
            except SystemExit as ending:
                if ending.code:
                    raise Failure(f"line {number}: The command was not understood.") from None


def list_commands(groups: list[Json]) -> Iterator[str]:
    for group in groups:
        yield f"{group['title']}:"
        yield from (f"  {method['example']}" for method in group["methods"])
        yield ""
    yield "Each is shown with example arguments. COMMAND --help explains them."


def seconds(text: str) -> float:
    if not 0 < float(text) < 1e9:
        raise ValueError(text)
    return float(text)


def main_parser(groups: list[Json]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        usage="%(prog)s [OPTION]... [COMMAND [ARGUMENT]...]",
        description=__doc__,
        epilog="\n".join(list_commands(groups)),
        formatter_class=HelpFormatter,
    )
    add = parser.add_argument
    add("-s", dest="socket", help="the daemon's RPC socket, if it was started with -r")
    add("-t", dest="timeout", type=seconds, default=60, help="seconds to wait for a reply (60)")
    add("-r", dest="retries", type=int, default=0, help="times to retry connecting, 0.2 s apart")
    add("-v", dest="verbose", action="store_true", help="show requests and replies")
    add("--dry-run", "--dry_run", action="store_true", help="show the request, and send nothing")
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main() -> int:
    groups = load_groups()
    parser = main_parser(groups)
    options = parser.parse_args()
    kind = DryRun if options.dry_run else Client
    shell = Shell(groups, kind(options.socket, options.timeout, options.retries, options.verbose))
    try:
        if options.words:
            shell.run(*options.words)
        elif sys.stdin.isatty():
            parser.print_help()
            return 1
        else:
            shell.run_script()
        sys.stdout.flush()
    except Failure as failure:
        print(f"{parser.prog}: {failure}", file=sys.stderr)
        return 1
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
    return 0

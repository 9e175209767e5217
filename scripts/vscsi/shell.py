"""Configure a running vscsid. With no command, read commands from standard input, one a line."""

import argparse
import json
import os
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from . import config, vm, volumes
from .client import Client, DryRun, Failure, Json
from .syntax import Command, HelpFormatter, load_groups
from .version import add_version_option


def wait_for_job(client: Client, params: Json) -> None:
    from . import jobs

    jobs.wait(client, params)


def is_watched() -> bool:
    from .confirm import was_typed

    return sys.stdout.isatty() and was_typed()


CLIENT_COMMANDS = {
    "job_wait": wait_for_job,
    "save_config": config.save_config,
    "save_subsystem_config": config.save_subsystem_config,
    "load_config": config.load_config,
    "load_subsystem_config": config.load_config,
    "qemu_args": vm.qemu_args,
    "bdev_lvol_list": volumes.list_volumes,
}

REFUSED_OPTIONS = {
    "-p": "vscsid listens on a UNIX socket only. Name it with -s.",
    "--plugin": "vscsid has no methods beyond those that --help lists.",
    "--go-client": "This client is in Python.",
}


def print_result(result: Any, style: str | None) -> None:
    if style == "words":
        print(shlex.join(result))
    elif style == "check":
        volumes.print_check(result)
    elif style == "bare" and isinstance(result, str):
        print(result)
    elif style:
        print(json.dumps(result, indent=2))


def words_of(raw_line: bytes) -> list[str]:
    line = raw_line.decode("utf-8-sig").strip()
    return [] if line.startswith("#") else shlex.split(line)


def client_for(options: argparse.Namespace) -> Client:
    for flag, instead in REFUSED_OPTIONS.items():
        if getattr(options, flag):
            raise Failure(f"SPDK's option {flag} is not supported. {instead}")
    kind = DryRun if options.dry_run else Client
    return kind(options.socket, options.timeout, options.retries, options.verbose != "ERROR")


class Shell:
    """Builds only the parsers that it needs, to start quickly."""

    def __init__(self, groups: list[Json], client: Client) -> None:
        self.declarations = {one["name"]: one for group in groups for one in group["methods"]}
        self.commands: dict[str, Command] = {}
        self.tuning = {name for group in groups for name in group.get("ignored", [])}
        self.client = client
        self.batch: list[tuple[str, Json]] | None = None

    def command(self, name: str) -> Command:
        if name not in self.declarations:
            from .suggestions import explain_unknown

            raise Failure(explain_unknown(name, self.declarations))
        if name not in self.commands:
            self.commands[name] = Command(self.declarations[name])
        return self.commands[name]

    def run(self, name: str, *words: str, ask_first: bool = False) -> None:
        if name in self.tuning:
            self.client.call(name)
            print(f"Passed over {name}, which only tunes SPDK.", file=sys.stderr)
            return
        command = self.command(name)
        params = command.parse(list(words))
        if ask_first:
            from .confirm import confirm_deletion

            confirm_deletion(self.client, name, params)
        if self.batch is not None:
            if name in CLIENT_COMMANDS:
                raise Failure(f"{name} cannot be part of a batch. Leave out -b.")
            self.batch.append((name, params))
        elif name in CLIENT_COMMANDS:
            CLIENT_COMMANDS[name](self.client, params)
        elif (result := self.client.call(name, params)) is not None:
            style = command.declaration.get("print")
            if style == "rebuild":
                if is_watched():
                    self.follow_rebuild(params)
            elif style != "job" or result is not True:  # or the call has waited for its job
                print_result(result, style)
                if style == "job" and is_watched():
                    wait_for_job(self.client, {"id": result})

    def follow_rebuild(self, params: Json) -> None:
        """The call answers as SPDK's does, without the job's ID."""
        mirror, member = (
            self.client.call("bdev_get_bdevs", {"name": params[key]})[0]
            for key in ("raid_bdev", "base_bdev")
        )
        for listed in mirror["driver_specific"]["raid"]["base_bdevs_list"]:
            if listed["name"] == member["name"] and "job" in listed:
                wait_for_job(self.client, {"id": listed["job"]})

    def run_script(self) -> None:
        for number, raw in enumerate(sys.stdin.buffer, 1):
            try:
                if words := words_of(raw):
                    self.run(*words)
                    sys.stdout.flush()
            except (Failure, ValueError) as failure:
                raise Failure(f"line {number}: {failure}") from None
            except SystemExit as ending:
                if ending.code:
                    raise Failure(f"line {number}: The command was not understood.") from None

    def run_batch(self) -> None:
        self.batch = []
        self.run_script()
        for result in self.client.call_batch(self.batch) if self.batch else []:
            if result is not None:
                print_result(result, "json")

    def serve(self, parser: argparse.ArgumentParser, defaults: argparse.Namespace) -> None:
        """For a shell's coproc: each line is a whole command line, and gets a status line."""
        for raw in sys.stdin.buffer:
            failed = False
            try:
                options = parser.parse_args(words_of(raw), argparse.Namespace(**vars(defaults)))
                self.client = client_for(options)
                if options.words:
                    self.run(*options.words)
            except (Failure, ValueError) as failure:
                print(failure)
                failed = True
            except SystemExit as ending:
                failed = bool(ending.code)
            print(f"**STATUS={failed:d}", flush=True)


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
    add("--verbose", choices=["DEBUG", "INFO", "ERROR"], default="ERROR", help="INFO is -v")
    add("-v", dest="verbose", action="store_const", const="INFO", help="show requests and replies")
    add(
        "-b",
        "--batch-mode",
        action=argparse.BooleanOptionalAction,
        help="send the commands on standard input as one request",
    )
    add("--server", action="store_true", help="end each input line's output with **STATUS=0 or 1")
    for flag in REFUSED_OPTIONS:
        action = "store_true" if flag == "--go-client" else "store"
        add(flag, dest=flag, action=action, help=argparse.SUPPRESS)
    add("--dry-run", "--dry_run", action="store_true", help="show the request, and send nothing")
    add("-y", "--yes", action="store_true", help="do not ask before taking disks from running VMs")
    add_version_option(parser, "vscsi-rpc")
    add("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def main() -> int:
    groups = load_groups()
    parser = main_parser(groups)
    options = parser.parse_args()
    try:
        shell = Shell(groups, client_for(options))
        if options.words:
            ask_first = os.isatty(0) and not (options.yes or options.dry_run)
            shell.run(*options.words, ask_first=ask_first)
        elif options.server:
            shell.serve(parser, options)
        elif sys.stdin.isatty():
            parser.print_help()
            return 1
        elif options.batch_mode:
            shell.run_batch()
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

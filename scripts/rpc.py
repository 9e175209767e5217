#!/usr/bin/env python3
"""Configure a running vscsid. With no command, read commands from standard input, one a line."""

import argparse
import json
import os
import shlex
import socket
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

Json = dict[str, Any]

METHODS_DIR = os.path.join(os.path.dirname(os.path.realpath(__file__)), "methods")
RETRY_S = 0.2
MIB = 1 << 20


class Failure(Exception):
    """A sentence for the user."""


# ---- Commands' syntax, from the declarations ----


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
    if param["type"] in ("strings", "devices"):
        notes.append(f"Separated by {'commas' if param.get('separator') == ',' else 'spaces'}.")
    return " ".join(notes)


def converter(param: Json) -> Callable[[str], Any]:
    if "int" in param["type"]:
        return int
    if param["type"] in ("strings", "devices"):
        return lambda text: text.split("," if param.get("separator") == "," else None)
    return json.loads if param["type"] == "object" else str


def add_argument(parser: argparse.ArgumentParser, param: Json) -> None:
    names = spellings(param)
    required = param.get("required", False)
    options: Json = {"help": describe(param).replace("%", "%%"), "default": None}
    if param["type"] != "boolean":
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


# ---- Talking to the daemon ----


def default_socket() -> str:
    """Looks where the daemon would put it, and trusts only a folder that is private."""
    runtime, temporary = (os.environ.get(name, "") for name in ("XDG_RUNTIME_DIR", "TMPDIR"))
    folders = [f"{runtime}/vscsid"] if os.path.isabs(runtime) else []
    folders.append(f"{temporary if os.path.isabs(temporary) else '/tmp'}/vscsid-{os.geteuid()}")
    for folder in folders:
        if os.path.exists(f"{folder}/rpc.sock"):
            status = os.lstat(folder)
            if status.st_uid == os.geteuid() and stat.filemode(status.st_mode) == "drwx------":
                return f"{folder}/rpc.sock"
    raise FileNotFoundError(f"there is no rpc.sock in a private folder at {' or '.join(folders)}")


class Client:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.last_id = 0

    def connect(self) -> socket.socket:
        retries = self.options.retries
        while True:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(self.options.timeout)
            try:
                connection.connect(self.options.socket or default_socket())
                return connection
            except OSError as error:
                connection.close()
                if retries <= 0:
                    raise Failure(
                        f"Cannot connect to {self.options.socket or 'the daemon'}: "
                        f"{error.strerror or error}. Start vscsid as this user, or name its RPC "
                        "socket with -s."
                    ) from None
            retries -= 1
            time.sleep(RETRY_S)

    def exchange(self, request: Json) -> bytes:
        """A connection for each call, as piped commands may come hours apart."""
        with self.connect() as connection, connection.makefile("rb") as replies:
            try:
                try:
                    connection.sendall(json.dumps(request).encode())
                except ConnectionError:
                    return replies.readline()  # it was refused part way, with a reason
                return replies.readline()
            except ConnectionError:
                return b""
            except TimeoutError:
                raise Failure(
                    f"No reply in {self.options.timeout:g} s. The call may yet take effect. "
                    "Wait longer with -t."
                ) from None

    def call(self, method: str, params: Json) -> Any:
        if self.options.dry_run:
            print("Request:\n" + json.dumps({"method": method, "params": params}, indent=2))
            return None
        self.last_id += 1
        request = {"jsonrpc": "2.0", "id": self.last_id, "method": method}
        if params:
            request["params"] = params
        if self.options.verbose:
            print("request:", json.dumps(request), file=sys.stderr)
        line = self.exchange(request).decode(errors="replace")
        if self.options.verbose:
            print("response:", line.strip(), file=sys.stderr)
        if not line and method == "spdk_kill_instance":
            return True
        try:
            reply = json.loads(line)
        except ValueError:
            raise Failure("The daemon hung up without a reply. See its log.") from None
        if "error" in reply:
            raise Failure(f"{reply['error']['message']} (error {reply['error']['code']})")
        return reply["result"]


# ---- Commands that are not plain calls ----


def print_config(config: Any, params: Json) -> None:
    indent = params.get("indent", 2)
    print(json.dumps(config, indent=indent if indent >= 0 else None))


def with_dependencies(client: Client, names: list[str]) -> set[str]:
    needs: dict[str, set[str]] = {}
    for entry in client.call("framework_get_subsystems", {}):
        name = entry["subsystem"]
        needs[name] = {name}.union(*(needs[other] for other in entry["depends_on"]))
    for name in names:
        if name not in needs:
            raise Failure(f"There is no subsystem '{name}'. Choose from {', '.join(needs)}.")
    return set().union(*(needs[name] for name in names))


def save_config(client: Client, params: Json) -> None:
    config = client.call("framework_save_config", {})
    if config is None:
        return
    if "subsystems" in params:
        wanted = with_dependencies(client, params["subsystems"])
        config["subsystems"] = [one for one in config["subsystems"] if one["subsystem"] in wanted]
    print_config(config, params)


def save_subsystem_config(client: Client, params: Json) -> None:
    calls = client.call("framework_get_config", {"name": params["name"]})
    if calls is not None:
        print_config({"subsystem": params["name"], "config": calls}, params)


def read_config(source: str | None) -> str:
    if source is None:
        return sys.stdin.buffer.read().decode()
    if source.lstrip().startswith("{"):
        return source
    with open(source, "rb") as file:
        return file.read().decode()


def load_config(client: Client, params: Json) -> None:
    """The daemon parses the text, so that a file means the same here and with its -c."""
    source = params.get("json_conf")
    what = source if source and not source.lstrip().startswith("{") else "the configuration"
    try:
        passed_over = client.call("framework_load_config", {"text": read_config(source)})
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Failure(f"Cannot load {what}: line {line}: the text is not UTF-8.") from None
    except OSError as error:
        raise Failure(f"Cannot load {what}: {error.strerror}.") from None
    except Failure as failure:
        raise Failure(f"Cannot load {what}: {failure}") from None
    if passed_over:
        print("Passed over calls that only tune SPDK:", ", ".join(passed_over), file=sys.stderr)


CLIENT_COMMANDS = {
    "save_config": save_config,
    "save_subsystem_config": save_subsystem_config,
    "load_config": load_config,
    "load_subsystem_config": load_config,
}


# ---- The program ----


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
    shell = Shell(groups, Client(options))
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


if __name__ == "__main__":
    sys.exit(main())

"""The commands that save and load configurations."""

import json
import sys
from typing import Any

from .client import Client, Failure, Json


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
    """With the whole configuration's other keys, which mark it as saved by vscsid."""
    config = client.call("framework_save_config", {})
    if config is None:
        return
    with_dependencies(client, [params["name"]])
    entries = {one["subsystem"]: one for one in config.pop("subsystems")}
    print_config(entries[params["name"]] | config, params)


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

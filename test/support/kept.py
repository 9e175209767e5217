"""A daemon that keeps its configuration, and the states of what it has declared."""

import json

from .daemon import wait_until
from .frontend import ScsiFrontend

KEEP = ("--keep-config", "kept.json")


def config_of(*calls):
    entries = [{"method": method, "params": params} for method, params in calls]
    return json.dumps({"subsystems": [{"subsystem": "bdev", "config": entries}]})


def kept_text(daemon):
    return (daemon.dir / "kept.json").read_text()


def kept_calls(daemon):
    subsystems = json.loads(kept_text(daemon))["subsystems"]
    return [call for subsystem in subsystems for call in subsystem["config"]]


def controllers(daemon):
    return {each["ctrlr"]: each for each in daemon.rpc("vhost_get_controllers")}


def troubles(daemon):
    """The state of each disk and controller that is not online."""
    listed = daemon.bdevs() | controllers(daemon)
    return {name: each["state"] for name, each in listed.items() if each["state"] != "online"}


def wait_for_troubles(daemon, **expected):
    try:
        wait_until(lambda: troubles(daemon) == expected)
    except TimeoutError:
        assert troubles(daemon) == expected


def visit(daemon, controller, targets=(0,)):
    """A VM that has just connected to a SCSI controller."""
    vm = ScsiFrontend(daemon.socket(controller))
    for target in targets:
        vm.clear_unit_attentions(target=target)
    return vm

"""SPDK's own client against the daemon, and its command lines against ours."""

import argparse
import importlib
import json
import pkgutil
import re
import subprocess

import pytest
import spdk.cli
from support.daemon import ROOT
from support.spdk_client import OUR_RPC, PLAIN, SCRIPTS, SPDK_RPC, drive, steps

GROUPS = [json.loads(path.read_text()) for path in ROOT.glob("scripts/methods/*.json")]
OURS = {method["name"] for group in GROUPS for method in group["methods"]}

# Our client refuses these by name. They are for NVMe over Fabrics.
FABRICS_FLAGS = {"--dhchap-ctrlr-key", "--dhchap-key", "--psk", "-k"}
MULTIPATH_FLAGS = {"--min-io", "--policy", "--selector"}


@pytest.fixture(scope="module")
def shared():
    """SPDK's parser for each command that both have."""
    commands = argparse.ArgumentParser().add_subparsers()
    for module in pkgutil.iter_modules(spdk.cli.__path__):
        importlib.import_module(f"spdk.cli.{module.name}").add_parser(commands)
    return {name: parser for name, parser in commands.choices.items() if name in OURS}


def flags_in(help_text):
    listed = re.findall(r"^  (-.*?)(?:  |$)", help_text, re.MULTILINE)
    return set(re.findall(r"(?:^|, )(--?[\w-]+)", "\n".join(listed), re.MULTILINE))


def test_the_scripts_use_every_shared_command(shared):
    used = {line.split()[0] for script in SCRIPTS for line, _ in steps(script)}
    assert set(shared) == used


def test_our_client_has_spdks_flags(shared):
    lines = "".join(f"{name} --help\n" for name in shared)
    pages = subprocess.check_output([*OUR_RPC, "--server"], input=lines, text=True)
    missing = {
        (name, flag)
        for (name, parser), page in zip(shared.items(), pages.split("**STATUS=0"), strict=False)
        for flag in flags_in(parser.format_help()) - flags_in(page)
    }
    assert missing == {
        *(("bdev_nvme_attach_controller", flag) for flag in FABRICS_FLAGS | MULTIPATH_FLAGS),
        *(("bdev_nvme_set_options", flag) for flag in MULTIPATH_FLAGS),
    }


@pytest.mark.parametrize("client", [SPDK_RPC, OUR_RPC], ids=["spdk", "own"])
def test_both_clients_drive_the_commands_and_print_the_same(start_daemon, client):
    daemon = start_daemon(reactors=1)
    daemon.image("aio.img")
    daemon.image("uring.img")

    def subsystem(disk):
        params = {"name": disk, "num_blocks": 8, "block_size": 512}
        return {"subsystem": "bdev", "config": [{"method": "bdev_null_create", "params": params}]}

    (daemon.dir / "part.json").write_text(json.dumps(subsystem("part")))
    (daemon.dir / "whole.json").write_text(json.dumps({"subsystems": [subsystem("whole")]}))
    drive(daemon, PLAIN, client)
    assert daemon.wait() == 0


@pytest.mark.parametrize("client", [SPDK_RPC, OUR_RPC], ids=["spdk", "own"])
def test_tuning_batches_and_failures_in_scripts(start_daemon, client):
    daemon = start_daemon("--wait-for-rpc", reactors=1)

    def run(*options, script):
        command = [*client, "-s", daemon.rpc_socket, *options]
        return subprocess.run(command, input=script, capture_output=True, text=True)

    tuning = "iobuf_set_options --small-pool-count 16384\nframework_start_init\n"
    assert run("--verbose", "ERROR", script=tuning + "bdev_null_create A 1 512\n").stdout == "A\n"

    batch = run("-b", script="bdev_null_delete A\nbdev_null_delete A\nbdev_null_create B 1 512\n")
    assert batch.returncode == 1 and "no block device named 'A'" in batch.stdout + batch.stderr
    assert list(daemon.bdevs()) == ["B"]

    lines = ["bdev_null_delete C", "nonesuch", "bdev_null_delete B"]
    served = run("--server", script="".join(f"-s {daemon.rpc_socket} {line}\n" for line in lines))
    assert re.findall(r"\*\*STATUS=(\d)", served.stdout) == ["1", "1", "0"]
    assert "no block device named 'C'" in served.stdout


@pytest.mark.parametrize("words", [["-p", "5260"], ["--plugin", "mine"], ["--go-client"]])
def test_the_other_options_are_refused_by_name(words):
    done = subprocess.run([*OUR_RPC, *words, "bdev_get_bdevs"], capture_output=True, text=True)
    assert done.returncode == 1 and f"option {words[0]} is not supported" in done.stderr

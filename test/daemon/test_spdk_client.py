"""SPDK's own client against the daemon, and its command lines against ours."""

import argparse
import errno
import importlib
import json
import pkgutil
import re
import subprocess

import pytest
import spdk.cli
from support.daemon import ROOT
from support.keys import key_file
from support.spdk_client import OUR_RPC, PLAIN, SCRIPTS, SPDK_RPC, VOLUMES, drive, steps

GROUPS = [json.loads(path.read_text()) for path in ROOT.glob("src/vscsid/rpc/*.json")]
OURS = {method["name"] for group in GROUPS for method in group["methods"]}


@pytest.fixture(scope="module")
def spdks():
    """SPDK's parser for each of its commands."""
    commands = argparse.ArgumentParser().add_subparsers()
    for module in pkgutil.iter_modules(spdk.cli.__path__):
        importlib.import_module(f"spdk.cli.{module.name}").add_parser(commands)
    return commands.choices


@pytest.fixture(scope="module")
def shared(spdks):
    return {name: parser for name, parser in spdks.items() if name in OURS}


def flags_in(help_text):
    listed = re.findall(r"^  (-.*?)(?:  |$)", help_text, re.MULTILINE)
    return set(re.findall(r"(?:^|, )(--?[\w-]+)", "\n".join(listed), re.MULTILINE))


def test_the_scripts_use_every_shared_command(shared):
    used = {line.split()[0] for script in SCRIPTS for line, _ in steps(script)}
    assert set(shared) == used


def test_our_client_says_which_of_spdks_commands_are_not_here(spdks):
    lacking = set(spdks).difference(OURS, *(group.get("ignored", []) for group in GROUPS))
    assert "bdev_ocf_create" in lacking
    answers = subprocess.check_output([*OUR_RPC, "--server"], input="\n".join(lacking), text=True)
    assert set(re.findall(r"vscsid does not have SPDK's (\w+)", answers)) == lacking


def test_our_client_has_spdks_flags(shared):
    lines = "".join(f"{name} --help\n" for name in shared)
    pages = subprocess.check_output([*OUR_RPC, "--server"], input=lines, text=True)
    missing = {
        (name, flag)
        for (name, parser), page in zip(shared.items(), pages.split("**STATUS=0"), strict=False)
        for flag in flags_in(parser.format_help()) - flags_in(page)
    }
    assert not missing


@pytest.mark.parametrize("client", [SPDK_RPC, OUR_RPC], ids=["spdk", "own"])
def test_both_clients_drive_the_commands_and_print_the_same(start_daemon, client):
    daemon = start_daemon(reactors=1)
    daemon.image("aio.img")
    daemon.image("uring.img")
    key_file(daemon.dir / "key", b"secret")

    def subsystem(disk):
        params = {"name": disk, "num_blocks": 8, "block_size": 512}
        return {"subsystem": "bdev", "config": [{"method": "bdev_null_create", "params": params}]}

    (daemon.dir / "part.json").write_text(json.dumps(subsystem("part")))
    (daemon.dir / "whole.json").write_text(json.dumps({"subsystems": [subsystem("whole")]}))
    drive(daemon, PLAIN, client)
    assert daemon.wait() == 0


@pytest.mark.parametrize("client", [SPDK_RPC, OUR_RPC], ids=["spdk", "own"])
def test_both_clients_drive_the_volume_commands(daemon, client):
    drive(daemon, VOLUMES, client)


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


def test_errors_have_spdks_words_and_codes(daemon):
    """Ubicloud goes by the code, or if that is -32602 by the words."""
    daemon.controller("scsi", daemon.malloc("used"))
    aio = {"name": "aio", "filename": daemon.image("aio.img")}
    blk = {"ctrlr": "blk", "dev_name": "aio"}
    target = {"ctrlr": "scsi", "scsi_target_num": 0}
    daemon.rpc("bdev_aio_create", **aio)
    daemon.rpc("vhost_create_blk_controller", **blk)
    raid = {"name": "used", "raid_level": "concat", "base_bdevs": [daemon.malloc("free")]}
    exists, absent, busy = "File exists", "No such device", "Device or resource busy"
    invalid = "Invalid argument"
    for method, params, code, words in [
        ("vhost_create_blk_controller", blk, -32602, exists),
        ("vhost_create_blk_controller", blk | {"ctrlr": "new"}, -32602, busy),
        ("vhost_create_blk_controller", {"ctrlr": "new", "dev_name": "none"}, -32602, absent),
        ("vhost_create_scsi_controller", {"ctrlr": "scsi"}, -32602, exists),
        ("vhost_create_scsi_controller", {"ctrlr": 1}, -32602, invalid),
        ("vhost_delete_controller", {"ctrlr": "none"}, -32602, absent),
        ("vhost_scsi_controller_add_target", target | {"bdev_name": "free"}, -32602, exists),
        ("vhost_scsi_controller_remove_target", target | {"scsi_target_num": 1}, -32602, absent),
        ("vhost_scsi_controller_remove_target", target | {"ctrlr": "none"}, -32602, absent),
        ("vhost_scsi_controller_remove_target", target | {"ctrlr": "blk"}, -32602, invalid),
        ("bdev_aio_create", aio, -errno.EEXIST, exists),
        ("bdev_aio_create", aio | {"name": "new"}, -errno.EBUSY, busy),
        ("bdev_aio_create", {"name": "new", "filename": "/none"}, -errno.ENOENT, "No such file"),
        ("bdev_aio_delete", {"name": "none"}, -errno.ENODEV, absent),
        ("bdev_malloc_create", {"num_blocks": 1 << 40, "block_size": 512}, -errno.ENOMEM, "Cannot"),
        ("bdev_error_create", {"base_name": "used"}, -errno.EBUSY, busy),
        ("bdev_raid_create", raid, -errno.EEXIST, exists),
        ("bdev_set_qos_limit", {"name": "none", "rw_ios_per_sec": 0}, -errno.ENODEV, absent),
    ]:
        error = daemon.error(method, **params)
        spdks, _, ours = error.message.partition(": ")
        assert (error.code, spdks[: len(words)]) == (code, words), error
        assert ours.endswith("."), error

"""Deleting a disk under a running VM: the log's warning, and the client's question."""

import re
import shlex
import sys

import pytest
from support.daemon import RPC_PY, wait_until
from support.frontend import BlkFrontend, ScsiFrontend
from support.mirrors import mirror, wait_whole
from support.monitors import Terminal
from support.volumes import make_store, volume


def serve_parts_of_a_pool(daemon):
    """Two VMs share a part, one has a part as blk, and one part's controller has no VM."""
    daemon.rpc("bdev_split_create", base_bdev=daemon.malloc("pool"), split_count=3)
    daemon.controller("web", "poolp0")
    daemon.controller("twin", "poolp0")
    daemon.rpc("vhost_create_blk_controller", ctrlr="db", dev_name="poolp1")
    daemon.controller("off", "poolp2")


def test_the_log_names_each_vm_that_loses_a_disk(daemon):
    serve_parts_of_a_pool(daemon)
    with (
        ScsiFrontend(daemon.socket("web")),
        ScsiFrontend(daemon.socket("twin")),
        BlkFrontend(daemon.socket("db")),
        ScsiFrontend(daemon.controller("other", daemon.malloc("own"))),
    ):
        daemon.rpc("vhost_scsi_controller_remove_target", ctrlr="other", scsi_target_num=0)
        daemon.rpc("bdev_malloc_delete", name="own")
        daemon.rpc("bdev_malloc_delete", name="pool")
    wait_until(lambda: "web: the VM has disconnected" in daemon.log())
    warned = re.findall(r"warning: (\w+): disk (\w+) is deleted while", daemon.log())
    assert sorted(warned) == [("db", "poolp1"), ("twin", "poolp0"), ("web", "poolp0")]


@pytest.fixture
def enter(daemon):
    """Types a line at an interactive shell, in which `$rpc` is the client. Gives the terminal."""
    client = f"rpc={sys.executable} {RPC_PY} -s {daemon.rpc_socket}"
    shell = "env", client, "PS1=status $? >", "HISTFILE=", "bash", "--norc"
    with Terminal(daemon.dir, *shell) as terminal:

        def type_line(line):
            terminal.press(line, "Enter")
            return terminal

        terminal.wait_for("^status 0 >$")
        yield type_line


def test_at_a_terminal_the_client_asks_first(daemon, enter):
    serve_parts_of_a_pool(daemon)
    uuid = daemon.bdevs()["pool"]["uuid"]
    question = r"VMs:\n  web loses poolp0\n  db loses poolp1\nGo ahead\? \[y/N\]\s*\Z"
    with ScsiFrontend(daemon.socket("web")), BlkFrontend(daemon.socket("db")):
        enter("$rpc bdev_split_delete pool").wait_for(question)
        enter("").wait_for("Nothing was changed.\nstatus 1 >$")
        assert "poolp0" in daemon.bdevs()
        enter(f"$rpc bdev_malloc_delete {uuid}").wait_for(question)
        enter("y").wait_for(r"\] y\nstatus 0 >$")
        assert not daemon.bdevs()


def test_it_asks_about_a_store_and_only_the_last_member_of_a_mirror(daemon, enter):
    mirror(daemon, [daemon.malloc("a"), daemon.malloc("b")])
    wait_whole(daemon)
    make_store(daemon, "mirror")
    volume(daemon, "root")
    with ScsiFrontend(daemon.controller("web", "pool/root")):
        enter("$rpc bdev_malloc_delete a; echo ended").wait_for("^ended\nstatus 0 >$")
        for command in "bdev_malloc_delete b", "bdev_lvol_delete_lvstore -l pool -f":
            asked = rf"{command}\n.*\n  web loses pool/root\nGo ahead\? \[y/N\]\s*\Z"
            enter(f"$rpc {command}").wait_for(asked)
            enter("").wait_for(r"Nothing was changed.\nstatus 1 >\s*\Z")


def test_it_asks_no_script_and_only_about_running_vms(daemon, enter):
    lines = {
        "told": "$rpc -y bdev_malloc_delete told",
        "script": "sh -c " + shlex.quote("$rpc bdev_malloc_delete script; true"),
        "piped": "echo bdev_malloc_delete piped | $rpc",
        "redirected": "$rpc bdev_malloc_delete redirected < /dev/null",
        "unused": "$rpc bdev_malloc_delete unused",
    }
    *used, unused = [daemon.malloc(name, mib=1) for name in lines]
    daemon.controller("off", unused)
    with ScsiFrontend(daemon.controller("web", *used)):
        for name, line in lines.items():
            enter(f"{line}; echo ended {name}").wait_for(f"^ended {name}\nstatus 0 >$")
    assert not daemon.bdevs()


def test_sudo_is_looked_through(daemon, enter):
    """A shell of that name stands in for it."""
    (daemon.dir / "sudo").symlink_to("/bin/sh")
    command = f"{daemon.dir}/sudo -c '$rpc bdev_malloc_delete disk; true'"
    with ScsiFrontend(daemon.controller("web", daemon.malloc("disk", mib=1))):
        enter(command).wait_for("Go ahead")
        enter("no").wait_for("Nothing was changed.\nstatus 0 >$")
        (daemon.dir / "script").write_text(f"{command}\necho ended")
        enter(f"sh {daemon.dir}/script").wait_for("^ended$")
    assert not daemon.bdevs()

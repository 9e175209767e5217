"""What a service manager, and a QEMU of another user, need from the daemon."""

import os
import re
import shlex
import shutil
import socket
import stat
import subprocess

import pytest
from support.daemon import BIN, PATIENCE_S, ROOT

DAEMON_USER, VM_GROUP = 60001, 60002


def under_umask(mask):
    return ["sh", "-c", f'umask {mask}; exec "$@"', "-"]


def access(path):
    return stat.filemode(path.stat().st_mode), path.stat().st_gid


def test_readiness_comes_once_the_configuration_is_served(new_daemon):
    config = [
        ("bdev_null_create", {"name": "disk", "num_blocks": 2048, "block_size": 512}),
        ("vhost_create_blk_controller", {"ctrlr": "vm", "dev_name": "disk"}),
    ]
    daemon = new_daemon(config=config)
    daemon.env["NOTIFY_SOCKET"] = str(daemon.dir / "manager")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(daemon.env["NOTIFY_SOCKET"])
        manager.settimeout(PATIENCE_S)
        daemon.spawn()
        assert manager.recv(100) == b"READY=1"
        assert daemon.socket("vm").is_socket()
        assert manager.recv(100) == b"STATUS=1 of 1 disks and 1 of 1 controllers online"
        daemon.stop()

        daemon.config = config[1:]
        daemon.refusal()
        manager.setblocking(False)
        with pytest.raises(BlockingIOError):
            manager.recv(100)


@pytest.mark.parametrize(
    ("umask", "flags", "mode", "group"),
    [
        ("000", [], "srw-------", os.getegid()),
        ("077", ["--socket-mode", "0666"], "srw-rw-rw-", os.getegid()),
        ("000", ["--socket-group", VM_GROUP], "srw-rw----", VM_GROUP),
    ],
)
def test_sockets_have_their_mode_and_group_in_every_life(start_daemon, umask, flags, mode, group):
    daemon = start_daemon(*flags, "-f", "pid", prefix=under_umask(umask))
    path = daemon.controller("vm")
    assert access(path) == (mode, group)
    daemon.restart(kill=True)
    assert access(path) == (mode, group)
    assert access(daemon.rpc_socket) == ("srw-------", os.getegid())
    assert access(daemon.dir / "pid")[0] == "-rw-r--r--"
    # So a socket is private between its making and its change of mode.
    with open(f"/proc/{daemon.pid}/status") as status:
        assert "Umask:\t0077\n" in status


def test_a_group_that_the_user_is_not_in_is_refused_at_once(new_daemon):
    daemon = new_daemon("--socket-group", VM_GROUP)
    daemon.program = shutil.copy(BIN / "vscsid", daemon.dir)
    os.chown(daemon.dir, DAEMON_USER, DAEMON_USER)
    daemon.prefix = [
        "setpriv",
        f"--reuid={DAEMON_USER}",
        f"--regid={DAEMON_USER}",
        "--clear-groups",
    ]
    assert f"not in the group '{VM_GROUP}'" in daemon.refusal()


def test_a_drive_that_cannot_be_bound_stops_neither_the_others_nor_the_service(tmp_path):
    setup = tmp_path / "setup"
    setup.write_text('#!/bin/sh\nshift 3\ncase "$*" in *dead*) exit 1; esac\necho "$@"\n')
    setup.chmod(0o755)
    unit = (ROOT / "packaging/vscsid.service").read_text().replace("\\\n", " ")
    prefixes, command = re.search(r"^ExecStartPre=([-+]*)(.*)", unit, re.MULTILINE).groups()
    assert "-" in prefixes
    command = command.replace("$$", "$").replace("/usr/bin/vscsi-setup", str(setup))
    for drives, bound in [("", ""), ("a b", "a b\n"), ("a dead b", "a\nb\n")]:
        words = shlex.split(command.replace("$DRIVES", drives))
        assert subprocess.run(words, capture_output=True, text=True).stdout == bound

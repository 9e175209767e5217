"""The program: its flags, sockets, files, threads, and how it starts and ends."""

import os
import re
import resource
import shutil
import signal
import stat
import subprocess
from pathlib import Path

import pytest
from support.daemon import BIN, ROOT, RPC_PY, wait_until
from support.frontend import ScsiFrontend

CORES = sorted(os.sched_getaffinity(0))
NOBODY = 65534


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def cores_of_reactors(daemon):
    return [reactor["lcore"] for reactor in daemon.rpc("framework_get_reactors")["reactors"]]


def without_flags(daemon, rpc_socket):
    daemon.base_flags = []
    daemon.rpc_socket = daemon.dir / rpc_socket
    return daemon


def client_without_flags(daemon, *args, program=RPC_PY):
    command = [*daemon.prefix, "/usr/bin/python3", program, *args]
    return subprocess.run(command, env=daemon.env, capture_output=True, text=True)


def test_help_and_the_manual_name_the_same_flags():
    shown = subprocess.check_output([BIN / "vscsid", "--help"], text=True)
    manual = (ROOT / "doc/daemon.md").read_text()
    table = "".join(re.findall(r"^\| `-.*?\|", manual, re.MULTILINE))
    assert set(re.findall(r"--[a-z-]+", shown)) == set(re.findall(r"--[a-z-]+", table))


def test_version(daemon):
    shown = subprocess.check_output([BIN / "vscsid", "--version"], text=True)
    version = daemon.rpc("spdk_get_version")
    assert shown.strip() == version["version"]
    assert shown == "vscsid v{major}.{minor}.{patch}\n".format(**version["fields"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        *[
            (["-m", mask], "is not a set of cores")
            for mask in ["0", "", "0x", "g", "[]", "[1-0]", "[0,]", "[0", "[-1]", "[1024]", "0,1"]
        ],
        (["-m", "[1023]"], "may not use core 1023"),
        (["-s", "12x"], "-s takes a size"),
        (["-L", "nonesuch"], "no log flag 'nonesuch'"),
        (["--nonesuch"], "--nonesuch"),
        (["-A", "01:00.0", "-B", "02:00.0"], "-A and -B contradict"),
        (["-B", "nvme0"], "nvme0"),
        (["config.json"], "Give a configuration with -c"),
        (["--no-huge", "--huge-dir", "."], "contradict"),
        (["--huge-dir", "."], "hugetlbfs"),
        *[(["--socket-mode", mode], "an octal mode") for mode in ["", "rw", "668", "-6", "1660"]],
        (["--socket-mode", "060"], "must let the owner write"),
        (["--socket-group", "no-such-group"], "no group 'no-such-group'"),
        (["--poll-time", "0"], "takes 1 to 1000000 microseconds"),
        (["--poll-time", "2ms"], "takes 1 to 1000000 microseconds"),
        (["-S", "missing"], "missing is not a folder"),
        (["-r", "missing/rpc"], "Cannot reach the folder of missing/rpc"),
        (["-r", "x" * 108], "Use a shorter"),
        (["-r", "log"], "is not a socket"),
        (["-f", "missing/pid"], "Cannot create missing/pid"),
        (["-c", "missing.json"], "Cannot load missing.json: No such file"),
        (["-c", "a.json", "-c", "b.json"], "Keep one"),
    ],
)
def test_bad_flags_are_explained_and_leave_no_socket(new_daemon, flags, words):
    daemon = without_flags(new_daemon(*flags), "vscsid/rpc.sock")
    assert words in daemon.refusal()
    assert not list(daemon.dir.rglob("*.sock*"))


def test_spdks_flags(start_daemon):
    flags = ["-f", "pid", "-s", "64M", "--no-huge", "-L", "rpc"]
    daemon = start_daemon(*flags, mask=f"[{CORES[0]},{CORES[1]}-{CORES[1]}]")
    assert cores_of_reactors(daemon) == CORES[:2]
    assert (daemon.dir / "pid").read_text() == f"{daemon.pid}\n"
    wait_until(lambda: "debug: framework_get_reactors" in daemon.log())


def test_only_reactors_run_on_the_cores_of_the_mask(start_daemon):
    daemon = start_daemon(mask=f"{1 << CORES[1]:x}")
    daemon.controller("vm")
    (reactor,) = daemon.rpc("framework_get_reactors")["reactors"]
    assert os.sched_getaffinity(reactor["tid"]) == {CORES[1]}
    for tid in map(int, os.listdir(f"/proc/{daemon.pid}/task")):
        try:
            assert tid == reactor["tid"] or CORES[1] not in os.sched_getaffinity(tid)
        except ProcessLookupError:
            continue  # it served one of the calls above


def test_the_default_is_the_first_core_that_it_may_use(new_daemon):
    daemon = new_daemon(prefix=["taskset", "-c", str(CORES[1])])
    assert cores_of_reactors(without_flags(daemon, "vscsid/rpc.sock").start()) == [CORES[1]]


def test_the_limit_on_descriptors_is_raised(start_daemon):
    daemon = start_daemon(prefix=["prlimit", "--nofile=200:900"])
    assert resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE) == (900, 900)


@pytest.mark.parametrize("runtime_dir", [True, False])
def test_an_unprivileged_user_needs_no_flags(new_daemon, runtime_dir):
    user = os.geteuid() or NOBODY
    daemon = new_daemon()
    without_flags(daemon, "vscsid/rpc.sock" if runtime_dir else f"vscsid-{user}/rpc.sock")
    if not runtime_dir:
        del daemon.env["XDG_RUNTIME_DIR"]
    # The checkout may be closed to that user.
    daemon.program = shutil.copy(BIN / "vscsid", daemon.dir / "program")
    client = shutil.copytree(RPC_PY.parent, daemon.dir / "scripts") / RPC_PY.name
    if user != os.geteuid():
        for path in [daemon.dir, *daemon.dir.rglob("*")]:
            os.chown(path, user, user)
        daemon.prefix = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
    daemon.start()

    assert (mode(daemon.rpc_socket.parent), mode(daemon.rpc_socket)) == (0o700, 0o600)
    made = client_without_flags(daemon, "bdev_malloc_create", "8", "512", program=client)
    assert made.stdout == "Malloc0\n", made.stderr
    assert daemon.controller("vm", "Malloc0").stat().st_uid == user


def test_a_runtime_folder_that_others_can_enter_is_not_trusted(new_daemon):
    daemon = without_flags(new_daemon(), "vscsid/rpc.sock").start()
    daemon.rpc_socket.parent.chmod(0o755)
    assert "private folder" in client_without_flags(daemon, "bdev_get_bdevs").stderr
    daemon.stop()
    assert "with mode 0700" in daemon.refusal()


def test_a_second_daemon_changes_nothing(start_daemon, new_daemon):
    first = start_daemon("-f", "pid", "--keep-config", "kept.json")
    socket_inode = first.controller("vm").stat().st_ino
    kept = (first.dir / "kept.json").read_text()
    others = ["-r", "other.sock", "-S", first.dir]
    for flags, words in [
        (["-r", first.rpc_socket, "-f", first.dir / "pid"], "Another running process"),
        ([*others, "-f", first.dir / "pid"], "Another running daemon"),
        ([*others, "--keep-config", first.dir / "kept.json"], "Another running daemon"),
        ([*others, "-c", first.dir / "kept.json"], "Another running process"),
    ]:
        assert words in without_flags(new_daemon(*flags), "other.sock").refusal()

    assert (first.dir / "pid").read_text() == f"{first.pid}\n"
    assert (first.dir / "kept.json").read_text() == kept
    assert first.socket("vm").stat().st_ino == socket_inode
    assert first.rpc("vhost_get_controllers")[0]["ctrlr"] == "vm"


def test_disks_keep_their_identity_over_a_crash_and_differ_between_daemons(start_daemon):
    config = [
        ("bdev_malloc_create", {"name": "M", "num_blocks": 64, "block_size": 512}),
        ("vhost_create_scsi_controller", {"ctrlr": "vm"}),
    ]
    first, second = start_daemon("-f", "pid", config=config), start_daemon(config=config)
    uuid = first.bdevs()["M"]["uuid"]
    assert second.bdevs()["M"]["uuid"] != uuid

    first.kill()
    assert first.rpc_socket.exists() and first.socket("vm").exists()
    first.base_flags = ["-r", "./rpc.sock"]
    assert first.start().bdevs()["M"]["uuid"] == uuid


@pytest.mark.parametrize("how", ["SIGTERM", "SIGINT", "call"])
def test_it_stops_cleanly_with_clients_attached(start_daemon, how):
    daemon = start_daemon("-f", "pid")
    daemon.controller("vm", daemon.malloc("M"))
    with daemon.connect() as half, daemon.connect() as waiting:
        half.send(b'{"method": ')
        wait = {"method": "bdev_get_bdevs", "params": {"name": "never", "timeout": 10**9}}
        waiting.send(wait | {"id": 1})
        assert daemon.rpc("framework_wait_init")
        if how == "call":
            assert daemon.rpc("spdk_kill_instance", sig_name="SIGTERM") is True
        else:
            daemon.process.send_signal(signal.Signals[how])
        assert daemon.wait() == 0
    left = {path.name for path in daemon.dir.iterdir() if not path.is_dir()}
    assert left == {"log"}


def test_it_stops_while_a_call_waits_for_a_held_request(daemon):
    daemon.rpc("bdev_error_create", base_name=daemon.malloc("M"))
    disk = "EE_M"
    daemon.rpc("bdev_error_inject_error", name=disk, io_type="read", error_type="pending")
    with ScsiFrontend(daemon.controller("vm", disk)) as vm, daemon.connect() as remover:
        vm.clear_unit_attentions()
        vm.submit_read(0, 1)
        vm.command("00 00 00 00 00 00")  # so the read has been taken
        remove = {"method": "vhost_scsi_controller_remove_target", "id": 1}
        remover.send(remove | {"params": {"ctrlr": "vm", "scsi_target_num": 0}})
        wait_until(lambda: not daemon.rpc("scsi_get_devices"))
        daemon.stop()
        assert remover.receive()["result"] is True


@pytest.mark.parametrize(
    ("flags", "variable", "folder"),
    [
        (["--state-dir", "given"], "STATE_DIRECTORY", "given"),
        ([], "STATE_DIRECTORY", "base"),
        ([], "XDG_STATE_HOME", "base/vscsid"),
        ([], "HOME", "base/.local/state/vscsid"),
    ],
)
def test_where_reservations_are_kept(new_daemon, flags, variable, folder):
    daemon = new_daemon(*flags, env={"STATE_DIRECTORY": "", "XDG_STATE_HOME": ""})
    daemon.env[variable] = str(daemon.dir / "base")
    daemon.start()
    with ScsiFrontend(daemon.controller("vm", daemon.malloc("M"))) as vm:
        vm.clear_unit_attentions()
        register = bytes.fromhex("0000000000000000 0000000000000001 00000000 01 000000")
        vm.command("5f 00 00 00 00 00 00 00 18 00", data_out=register).check()
    assert any(path.is_file() for path in (daemon.dir / folder).iterdir())


def test_sigkill_by_call(daemon):
    assert "SIGSTOP" in daemon.error("spdk_kill_instance", sig_name="SIGSTOP").message
    daemon.cli("spdk_kill_instance", "SIGKILL")
    assert daemon.wait() == -signal.SIGKILL


def test_signals_from_writes_are_ignored(daemon):
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    ignored = int(re.search(r"SigIgn:\s*(\w+)", status)[1], 16)
    assert ignored >> (signal.SIGPIPE - 1) & 1
    assert ignored >> (signal.SIGXFSZ - 1) & 1


def test_always_poll_keeps_idle_reactors_awake(start_daemon):
    def asleep(daemon):
        return daemon.rpc("framework_get_reactors")["reactors"][0]["in_interrupt"]

    sleeper = start_daemon(reactors=1)
    wait_until(lambda: asleep(sleeper))
    poller = start_daemon("--always-poll", reactors=1)
    assert not any(asleep(poller) for _ in range(20))

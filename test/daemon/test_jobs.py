"""The list of jobs, waiting for one, and wiping."""

import os
import sys
from pathlib import Path

from support import jobs
from support.daemon import RPC_PY
from support.monitors import Terminal

MIB = 1 << 20


def used_file(daemon, name, mib=8):
    path = Path(daemon.image(f"{name}.img", mib))
    path.write_bytes(os.urandom(mib * MIB))
    daemon.rpc("bdev_aio_create", name=name, filename=str(path), block_size=512)
    return path


def hold_writes(daemon, name):
    hold = {"io_type": "write", "error_type": "pending", "num": 1000}
    daemon.rpc("bdev_error_inject_error", name=f"EE_{name}", **hold)


def slow_wipe(daemon, name="slow"):
    """Of a disk whose writes wait for let_go()."""
    used_file(daemon, name)
    daemon.rpc("bdev_error_create", base_name=name)
    hold_writes(daemon, name)
    return daemon.rpc("bdev_wipe", name=f"EE_{name}")


def let_go(daemon, name="slow"):
    daemon.rpc("bdev_error_inject_error", name=f"EE_{name}", io_type="clear", error_type="failure")


def test_a_wipe_clears_one_part_and_is_refused_on_a_disk_in_use(daemon):
    path = used_file(daemon, "disk")
    before = path.read_bytes()
    daemon.rpc("bdev_split_create", base_bdev="disk", split_count=2)
    daemon.controller("vm", "diskp0")
    for name in "disk", "diskp0":
        assert "is in use" in daemon.error("bdev_wipe", name=name).message

    done = jobs.finish(daemon, daemon.rpc("bdev_wipe", name="diskp1"))
    expected = {"kind": "wipe", "name": "diskp1", "done_bytes": 4 * MIB, "percent": 100}
    assert done.items() >= expected.items()
    assert path.read_bytes() == before[: 4 * MIB] + bytes(4 * MIB)
    assert not daemon.bdevs()["diskp1"]["claimed"]


def test_a_wipe_is_refused_while_another_daemon_uses_the_file(start_daemon):
    here, there = start_daemon(), start_daemon()
    path = here.image("shared.img")
    for daemon in here, there:
        daemon.rpc("bdev_aio_create", name="disk", filename=path, shared=True)
    there.controller("vm", "disk")
    assert "another disk or daemon" in here.error("bdev_wipe", name="disk").message


def test_waiting_gives_the_outcome_as_the_exit_status(daemon):
    cancelled = slow_wipe(daemon)
    daemon.rpc("vhost_create_scsi_controller", ctrlr="vm")
    add = {"ctrlr": "vm", "scsi_target_num": 0, "bdev_name": "EE_slow"}
    assert "the wipe of" in daemon.error("vhost_scsi_controller_add_target", **add).message
    daemon.cli("job_cancel", cancelled)
    let_go(daemon)
    waited = daemon.cli("job_wait", cancelled, check=False)
    assert (waited.returncode, "was cancelled" in waited.stderr) == (1, True)
    assert "has ended already" in daemon.error("job_cancel", id=cancelled).message

    daemon.rpc("bdev_error_inject_error", name="EE_slow", io_type="flush", error_type="failure")
    waited = daemon.cli("job_wait", daemon.rpc("bdev_wipe", name="EE_slow"), check=False)
    assert (waited.returncode, "A flush of 'EE_slow' failed" in waited.stderr) == (1, True)

    waited = daemon.cli("job_wait", daemon.cli("bdev_wipe", "EE_slow").stdout.strip())
    assert waited.stdout + waited.stderr == ""
    states = [job["state"] for job in daemon.rpc("job_get_jobs")]
    assert states == ["cancelled", "failed", "done"]
    assert "no job 9" in daemon.cli("job_wait", 9, check=False).stderr


def test_a_terminal_shows_a_progress_bar(daemon):
    command = sys.executable, RPC_PY, "-s", daemon.rpc_socket, "job_wait", slow_wipe(daemon)
    with Terminal(daemon.dir, *command) as terminal:
        terminal.wait_for(r"^job 1 \[ {20}\] +0% of 8.00MiB .* wipe EE_slow$")
        let_go(daemon)
        terminal.wait_for(r"^job 1 \[#{20}\] 100% .*\nexit status 0")


def test_a_typed_command_follows_its_job_until_interrupted(daemon):
    used_file(daemon, "slow")
    daemon.rpc("bdev_error_create", base_name="slow")
    hold_writes(daemon, "slow")
    with Terminal(daemon.dir, "bash", "--norc", "-i") as terminal:
        terminal.press(
            f"{sys.executable} {RPC_PY} -s {daemon.rpc_socket} bdev_wipe EE_slow", "Enter"
        )
        terminal.wait_for(r"^job 1 \[ +\]")
        terminal.press("C-c")
        terminal.wait_for("The job goes on")
    assert jobs.job(daemon, 1)["state"] == "running"


def test_deleting_the_device_or_stopping_the_daemon_cancels_a_job(daemon):
    job_id = slow_wipe(daemon)
    daemon.rpc("bdev_aio_delete", name="slow")
    assert jobs.job(daemon, job_id)["state"] == "cancelled"
    slow_wipe(daemon, "other")
    daemon.stop()

"""A state folder that hangs stops only what needs it."""

import contextlib
import fcntl
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import scsi
from support.daemon import RpcError, frozen, wait_until
from support.frontend import BlkFrontend, Response, ScsiFrontend, Tmf
from support.scsi import is_fenced

UUID = "0b5e55ed-0000-4000-8000-000000000001"
BUSY = 0x08
FLOCK = "73"  # the number of that system call

pytestmark = pytest.mark.threads


def threads_in(daemon, syscall):
    count = 0
    for task in Path(f"/proc/{daemon.pid}/task").iterdir():
        with contextlib.suppress(OSError):
            count += (task / "syscall").read_text().split()[0] == syscall
    return count


@contextlib.contextmanager
def hanging_file(path):
    """Opening it waits, as on a dead file server: we hold a lease, and ignore the recall."""
    with path.open("rb") as file:
        fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        yield lambda: fcntl.fcntl(file, fcntl.F_GETLEASE) != fcntl.F_WRLCK


def others_are_served(daemon):
    daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=daemon.malloc("plain"))
    with BlkFrontend(daemon.socket("blk")) as vm:
        vm.write(0, bytes(512))
    with ScsiFrontend(daemon.controller("other", daemon.malloc("other"))) as vm:
        assert not is_fenced(vm)
        assert vm.tmf(Tmf.LOGICAL_UNIT_RESET) == Response.OK
        vm.stop()


def leave_a_reservation(daemon):
    with ScsiFrontend(daemon.controller("holder", daemon.malloc("ram", uuid=UUID))) as vm:
        scsi.reserve_out(vm, scsi.REGISTER, new_key=1).wait().check()
        scsi.reserve_out(vm, scsi.RESERVE, key=1, kind=1).wait().check()
        vm.hang_up()


def test_a_held_lock_delays_only_disks_that_have_saved_state(daemon):
    leave_a_reservation(daemon)
    with (
        ScsiFrontend(daemon.controller("vm", daemon.malloc("own"))) as vm,
        ThreadPoolExecutor() as pool,
    ):
        with (daemon.state_dir / "reservations.lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            adding = pool.submit(scsi.add_disk, daemon, "vm", 1, "ram")
            wait_until(lambda: threads_in(daemon, FLOCK))
            others_are_served(daemon)
            assert not is_fenced(vm) and not adding.done()
        adding.result()
        assert is_fenced(vm, target=1)


@pytest.mark.parametrize("meanwhile", ["nothing", "controller", "disk", "address"])
def test_anything_may_change_while_a_disk_is_being_added(daemon, meanwhile):
    leave_a_reservation(daemon)
    scsi.remove_disk(daemon, "holder", 0)
    daemon.controller("vm")
    with ThreadPoolExecutor() as pool:
        with hanging_file(daemon.state_dir / f"{UUID}.lu") as is_waited_for:
            adding = pool.submit(scsi.add_disk, daemon, "vm", 0, "ram")
            wait_until(is_waited_for)
            second = pool.submit(scsi.add_disk, daemon, "holder", 0, "ram")
            others_are_served(daemon)
            if meanwhile == "controller":
                daemon.rpc("vhost_delete_controller", ctrlr="vm")
            elif meanwhile == "address":
                with pytest.raises(RpcError, match="has such an entry already"):
                    scsi.add_disk(daemon, "vm", 0, daemon.malloc("quicker"))
            elif meanwhile == "disk":
                deleting = pool.submit(daemon.rpc, "bdev_malloc_delete", name="ram")
                wait_until(lambda: "ram" not in daemon.bdevs())
            assert not adding.done()

        if meanwhile in ["nothing", "address"]:
            adding.result()
            with ScsiFrontend(daemon.socket("vm")) as vm:
                assert is_fenced(vm)
        else:
            with pytest.raises(RpcError, match="was deleted while"):
                adding.result()
        assert isinstance(second.exception(), RpcError) == (meanwhile == "disk")
        assert meanwhile != "disk" or deleting.result()


def test_a_running_vm_pauses_resets_and_leaves_while_its_state_file_hangs(daemon):
    leave_a_reservation(daemon)
    with (
        ScsiFrontend(daemon.socket("holder")) as vm,
        hanging_file(daemon.state_dir / f"{UUID}.lu") as is_waited_for,
    ):
        assert not is_fenced(vm)
        assert vm.tmf(Tmf.LOGICAL_UNIT_RESET) == Response.OK
        vm.stop()
        vm.hang_up()
        assert not is_waited_for()


def test_vms_without_state_start_and_the_daemon_stops_while_the_folder_hangs(
    host, start_daemon, tmp_path
):
    file, server = host.fuse()
    folder = tmp_path / "state"
    folder.symlink_to(tmp_path)
    daemon = start_daemon("--state-dir", folder)
    late = daemon.controller("late", daemon.malloc("late"))
    with ScsiFrontend(daemon.controller("early", daemon.malloc("early"))) as early:
        assert not is_fenced(early)
        folder.unlink()
        folder.symlink_to(file.parent)
        with frozen(server), ScsiFrontend(late) as vm:
            assert not is_fenced(vm)
            daemon.stop()
    assert "late: the state folder does not answer" in daemon.log()


def test_a_vm_that_arrives_to_an_unreadable_file_writes_nothing_until_it_is_read(start_daemon):
    here = start_daemon()
    there = start_daemon("--state-dir", here.state_dir)
    there.controller("vm", there.malloc("ram", uuid=UUID))
    leave_a_reservation(here)
    file = here.state_dir / f"{UUID}.lu"
    saved = file.read_bytes()
    file.write_bytes(saved[:100])
    with ScsiFrontend(there.socket("vm")) as vm:
        assert vm.submit_write(0, bytes(512)).wait().status == BUSY
        file.write_bytes(saved)
        wait_until(lambda: vm.submit_write(0, bytes(512)).wait().status != BUSY)
        assert is_fenced(vm)


def test_nothing_is_declared_on_a_disk_whose_base_is_being_deleted(daemon):
    parts = daemon.rpc("bdev_split_create", base_bdev=daemon.malloc("ram"), split_count=3)
    daemon.state_dir.mkdir(exist_ok=True)
    daemon.controller("vm")
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        # Whichever end the deletion starts at, it waits there.
        for target in 0, 2:
            file = daemon.state_dir / f"{daemon.bdevs()[parts[target]]['uuid']}.lu"
            file.touch()
            is_waited_for = stack.enter_context(hanging_file(file))
            pool.submit(scsi.add_disk, daemon, "vm", target, parts[target])
            wait_until(is_waited_for)
        pool.submit(daemon.rpc, "bdev_malloc_delete", name="ram")
        wait_until(lambda: "ram" not in daemon.bdevs())
        daemon.error("vhost_create_blk_controller", ctrlr="late", dev_name=parts[1])
    assert "late" not in str(daemon.save_config())

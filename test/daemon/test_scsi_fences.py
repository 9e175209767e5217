"""Fences among daemons and disks that share nothing but the storage."""

import fcntl
import os
import shutil
import struct
import uuid

import pytest
from support import scsi, storage
from support.daemon import frozen, wait_until
from support.frontend import ScsiFrontend
from support.scsi import REFUSED, is_fenced

BUSY = 0x08
WRITE_PROTECT = "0a0a 20 10 08 00 0000 ffff 0000"


@pytest.fixture
def path(tmp_path):
    return storage.image(tmp_path / "shared.img")


def serve(daemon, path, name="disk", shared=True):
    return storage.serve(daemon, "aio", path, name, shared=shared)


def vm_on(daemon, bdev, name="vm"):
    return ScsiFrontend(daemon.controller(name, bdev))


def reserve(vm, kind=1):
    scsi.reserve_out(vm, scsi.REGISTER_AND_IGNORE, new_key=0xA).wait().check()
    return scsi.reserve_out(vm, scsi.RESERVE, key=0xA, kind=kind).wait()


def fences(path):
    return [name for name in os.listxattr(path) if name.startswith("user.vscsi.fence.")]


def stack(daemon, path, kind):
    serve(daemon, path)
    if kind == "split":
        return daemon.rpc("bdev_split_create", base_bdev="disk", split_count=2)[1]
    if kind == "array":
        storage.array(daemon, [serve(daemon, daemon.image("own", 8), "own"), "disk"], labels="none")
        return "array"
    return "disk"


@pytest.mark.parametrize("kind", ["plain", "split", "array", "one daemon"])
def test_every_fence_is_refused_while_a_stranger_serves_the_file(start_daemon, path, kind):
    here = start_daemon()
    there = here if kind == "one daemon" else start_daemon()
    with vm_on(here, stack(here, path, kind)) as a:
        with vm_on(there, serve(there, path, "twin"), "b") as b:
            assert reserve(a).sense_code == REFUSED
            preempt = scsi.reserve_out(a, scsi.PREEMPT_AND_ABORT, key=0xA, new_key=0xA, kind=1)
            assert preempt.wait().sense_code == REFUSED
            assert b.command("16").sense_code == REFUSED
            assert scsi.select_page(a, WRITE_PROTECT).wait().sense_code == REFUSED
            assert not is_fenced(a) and not is_fenced(b) and not fences(path)
            scsi.remove_disk(there, "b", 0)
        reserve(a).check()
    here.stop()
    assert "would not enforce this" in here.log()


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["persistent", "RESERVE(6)", "split", "not shared"])
def test_a_newcomer_is_shut_out_even_while_the_holders_daemon_is_dead(start_daemon, path, kind):
    here, there = start_daemon(), start_daemon()
    disk = serve(here, path, shared=False) if kind == "not shared" else stack(here, path, kind)
    with vm_on(here, disk) as a:
        (a.command("16") if kind == "RESERVE(6)" else reserve(a)).check()
        here.config = here.save_config()
        if kind != "not shared":
            here.kill()
        # Under the same name, which means nothing in another state folder.
        with vm_on(there, serve(there, path)) as b:
            assert is_fenced(b) and b.command("16").status == scsi.CONFLICT
            if kind != "not shared":
                here.start()
                a.reconnect()
            assert not is_fenced(a) and is_fenced(b)

            if kind == "RESERVE(6)":
                a.command("17").check()
            else:
                scsi.reserve_out(a, scsi.RELEASE, key=0xA, kind=1).wait().check()
            wait_until(lambda: not is_fenced(b))
    there.stop()
    assert "is reserved through another disk, or a daemon" in there.log()


def test_a_blk_controller_and_a_fence_exclude_each_other(start_daemon, path):
    here, there = start_daemon(), start_daemon()
    blk = {"ctrlr": "blk", "dev_name": serve(there, path)}
    with vm_on(here, serve(here, path)) as vm:
        there.rpc("vhost_create_blk_controller", **blk)
        assert reserve(vm).sense_code == REFUSED
        there.rpc("vhost_delete_controller", ctrlr="blk")
        reserve(vm).check()
        assert "is reserved through" in there.error("vhost_create_blk_controller", **blk).message


def test_a_preempt_is_not_refused_for_one_that_is_shut_out(start_daemon, path):
    here, there = start_daemon(), start_daemon()
    with vm_on(here, serve(here, path)) as a, vm_on(here, "disk", "b") as b:
        reserve(a).check()
        with vm_on(there, serve(there, path)) as stranger:
            scsi.reserve_out(b, scsi.REGISTER, new_key=0xB).wait().check()
            scsi.reserve_out(b, scsi.PREEMPT_AND_ABORT, key=0xB, new_key=0xA, kind=1).wait().check()
            a.clear_unit_attentions()
            assert is_fenced(a) and is_fenced(stranger) and not is_fenced(b)


def test_parts_of_a_file_are_reserved_one_by_one_and_follow_their_vms(start_daemon, path):
    source = start_daemon()
    destination = start_daemon("--state-dir", source.state_dir)
    for daemon in (source, destination):
        stack(daemon, path, "split")
        daemon.controller("a", "diskp0")
        daemon.controller("b", "diskp1")
    with ScsiFrontend(source.socket("a")) as a, ScsiFrontend(destination.socket("b")) as b:
        reserve(a).check()
        reserve(b).check()
        a.start_logging()
        a.migrate(destination.socket("a"))
        destination.restart(kill=True)
        a.reconnect()
        b.reconnect()
        with vm_on(destination, "diskp0", "c") as c:
            assert is_fenced(c) and not is_fenced(a) and not is_fenced(b)


def test_a_copy_of_the_state_folder_is_a_stranger_and_a_copy_of_the_file_is_free(
    start_daemon, path, tmp_path
):
    here, there = start_daemon(), start_daemon()
    with vm_on(here, serve(here, path)) as a:
        reserve(a).check()
        shutil.copytree(here.state_dir, there.state_dir, symlinks=True, dirs_exist_ok=True)
        copy = shutil.copy2(path, tmp_path / "copy.img")
        assert fences(copy)
        with vm_on(there, serve(there, path)) as b, vm_on(there, serve(there, copy, "c"), "c") as c:
            assert is_fenced(b) and not is_fenced(c)


def test_the_mark_is_matched_to_the_saved_state_at_a_start(daemon, path):
    with vm_on(daemon, serve(daemon, path)) as vm:
        reserve(vm).check()
        (name,) = fences(path)
        os.removexattr(path, name)  # as 0.1.0 leaves it
        daemon.restart(kill=True)
        assert fences(path) == [name]
        next(daemon.state_dir.glob("*.lu")).unlink()
        daemon.restart(kill=True)
        assert not fences(path)


def test_a_shared_block_device_refuses_fences_and_an_unshared_one_keeps_them(start_daemon, host):
    here, there, device = start_daemon(), start_daemon(), host.loop()
    with vm_on(here, serve(here, device)) as vm:
        assert reserve(vm).sense_code == REFUSED
    here.rpc("bdev_aio_delete", name="disk")
    with vm_on(here, serve(here, device, shared=False), "again") as vm:
        reserve(vm).check()
        with vm_on(there, serve(there, device)) as stranger:
            assert is_fenced(stranger)
    here.stop()
    assert "is a shared block device, and cannot tell" in here.log()


def test_stored_marks_are_pinned(daemon, path):
    disk, link_text = uuid.UUID(int=7), "1 00000000-0000-4000-8000-000000000009"
    daemon.state_dir.mkdir(exist_ok=True)
    link = daemon.state_dir / f"{disk}.id"
    link.symlink_to(link_text)
    group = uuid.uuid5(disk, f"{link_text} {link.lstat().st_ino}")
    user = uuid.uuid5(group, f"user of {disk}")
    slot, byte = (int.from_bytes(each.bytes[:8], "little") for each in (group, user))
    storage.serve(daemon, "aio", path, uuid=str(disk), shared=True)
    with vm_on(daemon, "disk") as vm, open(path) as file:
        reserve(vm).check()
        assert fences(path) == [f"user.vscsi.fence.{path.stat().st_ino}.1.{user}.0.{'f' * 16}"]
        query = struct.pack("hhqqi4x", fcntl.F_WRLCK, 0, 1 << 62, 0, 0)
        _, _, start, length, _ = struct.unpack(
            "hhqqi4x", fcntl.fcntl(file, fcntl.F_OFD_GETLK, query)
        )
        assert (start, length) == ((1 << 62) + (slot % (1 << 40) << 20) + byte % (1 << 20), 1)


def test_a_vm_that_a_fence_could_overlook_writes_nothing(start_daemon, path):
    here = start_daemon()
    there = start_daemon("--state-dir", here.state_dir)
    lock, aside = here.state_dir / "presence.lock", here.state_dir / "aside"
    with vm_on(here, serve(here, path)) as a:
        assert not is_fenced(a)
        lock.rename(aside)
        lock.mkdir()
        with vm_on(there, serve(there, path), "b") as b:
            b.clear_unit_attentions()
            assert b.submit_write(0, bytes(512)).wait().status == BUSY
            with frozen(there.process):  # or its retry could make a new file in between
                lock.rmdir()
                aside.rename(lock)
            wait_until(lambda: b.submit_write(0, bytes(512)).wait().status != BUSY)
            assert not is_fenced(b) and reserve(a).sense_code == REFUSED
    wait_until(lambda: "could fence it without seeing them" in there.log())

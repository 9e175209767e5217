"""Commands that must not take effect twice, with the daemon killed at each of their steps."""

import struct
from pathlib import Path

import pytest
from support import scsi, storage
from support.calls import delay_device, set_delay
from support.daemon import wait_until
from support.frontend import ScsiFrontend, Tmf
from support.scsi import MISCOMPARE, REFUSED, is_fenced, note_offset, queue_records
from support.strace import killed_at
from support.vhost import FOREVER_US, wait_in_flight

OLD, NEW, THIRD = bytes(512), b"n" * 512, b"t" * 512
LBA = 7
STEPS = ["reading", "write held", "write landed"]


class Bed:
    """Two VMs on a file, under devices that can hold a read or a write."""

    def __init__(self, daemon, path, **params):
        self.daemon, self.path = daemon, storage.image(path)
        storage.serve(daemon, "aio", self.path, **params)
        storage.faulty(daemon, delay_device(daemon, "disk"))
        self.a = ScsiFrontend(daemon.controller("a", "EE_slow"))
        self.b = ScsiFrontend(daemon.controller("b", "EE_slow"))
        daemon.config = daemon.save_config()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.a.close()
        self.b.close()

    def block(self):
        return storage.content(self.path, LBA * 512, 512)

    def swap_and_kill(self, vm, step, old=OLD, new=NEW):
        daemon = self.daemon
        if step == "reading":
            set_delay(daemon, "slow", FOREVER_US)
        else:
            daemon.rpc(
                "bdev_error_inject_error", name="EE_slow", io_type="write", error_type="pending"
            )
        request = scsi.compare_and_write(vm, LBA, old, new)
        wait_in_flight(daemon, vm.path.name, 1)
        if step != "reading":
            wait_until(lambda: scsi.inflight_note(vm, request), "the comparison")
        daemon.kill()
        if step == "write landed":  # as the kernel ends a dead process's writes
            storage.overwrite(self.path, LBA * 512, new)
        assert not request.done()
        return request

    def journal(self):
        maps = Path(f"/proc/{self.daemon.pid}/maps").read_text().split()
        (name,) = {word for word in maps if word.startswith("/dev/shm/vscsid-")}
        return Path(name)


@pytest.fixture
def bed(daemon, tmp_path):
    with Bed(daemon, tmp_path / "disk.img") as bed:
        yield bed


# ---- COMPARE AND WRITE ----


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("rival", ["none", "same swap", "undoes it", "fences"])
def test_compare_and_write_is_true_whatever_another_vm_does_first(bed, step, rival):
    landed = step == "write landed"
    request = bed.swap_and_kill(bed.a, step)
    bed.daemon.start()
    bed.b.reconnect()
    if rival == "same swap":
        assert scsi.compare_and_write(bed.b, LBA, OLD, NEW).wait().ok != landed
    elif rival == "undoes it":
        bed.b.write(LBA, OLD)
    elif rival == "fences":
        bed.b.command("16").check()
    before = bed.block()

    bed.a.reconnect()
    reply = request.wait()
    if landed:
        assert reply.ok and reply.residual == 0 and bed.block() == before
    elif rival == "same swap":
        assert reply.sense_code == MISCOMPARE
    elif rival == "fences":
        assert reply.status == scsi.CONFLICT and bed.block() == OLD
    else:
        assert reply.ok and bed.block() == NEW


def test_a_result_waits_for_its_vm_through_more_kills_and_a_clean_stop(bed):
    first = bed.swap_and_kill(bed.a, "write landed")
    bed.daemon.start()
    bed.b.reconnect()
    second = bed.swap_and_kill(bed.b, "write held", NEW, THIRD)
    bed.daemon.start()
    bed.daemon.stop()
    bed.daemon.start()
    bed.b.reconnect()
    assert second.wait().ok
    bed.a.reconnect()
    assert first.wait().ok and bed.block() == THIRD
    # The head is used again, and its note must be gone.
    assert scsi.compare_and_write(bed.a, LBA, OLD, NEW).wait().sense_code == MISCOMPARE
    journal = bed.journal()
    bed.daemon.stop()
    assert not journal.exists()


@pytest.mark.parametrize("cause", ["another writer", "no journal", "version 1", "shared"])
def test_a_result_that_cannot_be_known_is_an_error(daemon, tmp_path, cause):
    with Bed(daemon, tmp_path / "disk.img", shared=cause == "shared") as bed:
        journal = bed.journal()
        request = bed.swap_and_kill(bed.a, "write landed")
        if cause == "another writer":
            storage.overwrite(bed.path, LBA * 512, THIRD)
        elif cause == "no journal":
            journal.unlink()
        elif cause == "version 1":
            journal.unlink()
            struct.pack_into("<H", bed.a.inflight.map, queue_records(bed.a) + 8, 1)
            struct.pack_into("<H", bed.a.inflight.map, note_offset(bed.a, request), 0)
        daemon.start()
        bed.a.reconnect()
        assert request.wait().sense_code == REFUSED
    daemon.stop()
    assert "nothing can show whether it took effect" in daemon.log()


def test_a_write_is_replayed_from_records_of_version_1(bed):
    bed.daemon.rpc("bdev_error_inject_error", name="EE_slow", io_type="write", error_type="pending")
    request = bed.a.submit_write(LBA, NEW)
    wait_in_flight(bed.daemon, "a", 1)
    bed.daemon.kill()
    start = queue_records(bed.a)
    assert bed.a.inflight.map[start + 8 : start + 10] == b"\2\0"
    bed.a.inflight.map[start + 8 : start + 10] = b"\1\0"
    entry = start + 16 + 16 * request.head
    bed.a.inflight.map[entry : entry + 16] = bytes.fromhex("01 0000000000 0000 0500000000000000")
    bed.daemon.start()
    bed.a.reconnect()
    assert request.wait().ok and bed.block() == NEW


def test_the_stored_journal_and_note_are_pinned(bed):
    journal = bed.journal()
    request = bed.swap_and_kill(bed.a, "write held")
    storage.overwrite(bed.path, LBA * 512, THIRD)
    # Run 0x4021 has a pending write of one block at 7, to contents with THIRD's CRC-64.
    entry = bytes.fromhex("01000000 21400000 0700000000000000 0100000000000000 0000000000000000")
    entry += bytes.fromhex("1334bb75362497c9")
    journal.write_bytes((bytes.fromhex("01000000 21400000") + bytes(80) + entry).ljust(2568, b"\0"))
    struct.pack_into("<H", bed.a.inflight.map, note_offset(bed.a, request), 0x4042)
    bed.daemon.start()
    bed.a.reconnect()
    assert request.wait().ok and bed.block() == THIRD


# ---- Reservations ----


def kill_point(daemon, step):
    return {
        "draft written": ("fsync",),
        "about to rename": ("/^rename",),
        "renamed": ("fsync", daemon.state_dir),
        "saved": ("close", daemon.state_dir / "saves.lock"),
    }[step]


@pytest.mark.threads
@pytest.mark.parametrize("step", ["draft written", "about to rename", "renamed", "saved"])
@pytest.mark.parametrize("preempted", [False, True])
def test_a_preempt_is_true_whatever_another_vm_does_first(bed, step, preempted):
    daemon, a, b = bed.daemon, bed.a, bed.b
    landed = step in ("renamed", "saved")
    scsi.reserve_out(a, scsi.REGISTER, new_key=0xA).wait().check()
    scsi.reserve_out(b, scsi.REGISTER, new_key=0xB).wait().check()
    scsi.reserve_out(b, scsi.RESERVE, key=0xB, kind=1).wait().check()
    with killed_at(daemon, *kill_point(daemon, step)):
        request = scsi.reserve_out(a, scsi.PREEMPT_AND_ABORT, key=0xA, new_key=0xB, kind=1)
    assert not request.done()
    daemon.start()
    b.reconnect()
    assert is_fenced(b) == landed
    if preempted:
        scsi.reserve_out(b, scsi.REGISTER_AND_IGNORE, new_key=0xB).wait().check()
        scsi.reserve_out(b, scsi.PREEMPT, key=0xB, new_key=0xA, kind=1).wait().check()

    a.reconnect()
    if preempted and not landed:
        assert request.wait().sense_code == (6, 0x2A, 5)  # registrations preempted
    else:
        assert request.wait().ok and request.wait().residual == 0
    a.clear_unit_attentions()
    b.clear_unit_attentions()
    assert (is_fenced(a), is_fenced(b)) == (preempted, not preempted)


def test_a_reserve_that_a_reset_has_since_ended_is_not_taken_again(bed):
    with killed_at(bed.daemon, *kill_point(bed.daemon, "saved")):
        request = bed.a.submit("16")
    bed.daemon.start()
    bed.b.reconnect()
    assert is_fenced(bed.b)
    bed.b.tmf(Tmf.LOGICAL_UNIT_RESET)
    bed.a.reconnect()
    assert request.wait().ok
    bed.b.clear_unit_attentions()
    assert not is_fenced(bed.b)

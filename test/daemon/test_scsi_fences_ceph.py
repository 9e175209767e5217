"""One logical unit among daemons that share nothing but a Ceph image."""

import contextlib
import datetime
import functools
import re
import socket
import struct
import time
import uuid
import zlib
from pathlib import Path

import pytest
from support import scsi
from support.ceph import Cluster
from support.ceph_client import LAYERING
from support.daemon import RpcError, frozen, wait_until
from support.frontend import Response, ScsiFrontend, wait_all
from support.jobs import move
from support.keys import encrypt
from support.qemu_load import rounds
from support.scsi import (
    CLEAR,
    CONFLICT,
    PREEMPT,
    PREEMPT_AND_ABORT,
    REFUSED,
    REGISTER,
    RELEASE,
    RESERVE,
    is_fenced,
)
from support.vhost import wait_in_flight

A, B, C = (bytes([letter]) * 512 for letter in b"abc")
BUSY = 0x08
WRITE_PROTECTION = "0a0a 20 10 08 00 0000 ffff 0000"
CLEARED, RELEASED, PREEMPTED = ((6, 0x2A, qualifier) for qualifier in (3, 4, 5))
NAMESPACE = uuid.UUID("6b1f53c2-0d7e-4a91-9c35-e84277a0b61d")


@pytest.fixture(scope="module")
def ceph():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def start_daemon(start_daemon):
    """With reactors that sleep, so that Ceph gets the cores."""
    return functools.partial(start_daemon, "--poll-time", 1)


@pytest.fixture
def image(ceph):
    return ceph.image(features=LAYERING)


@pytest.fixture
def attach():
    with contextlib.ExitStack() as stack:
        yield lambda daemon, name, disk="disk": stack.enter_context(
            ScsiFrontend(daemon.controller(name, disk))
        )


@pytest.fixture
def host(ceph, image, start_daemon):
    """Starts a daemon that has the image. A short time-out may strike on a busy machine."""

    def start(user="vscsid", **params):
        daemon = start_daemon()

        def create():
            try:
                return daemon.rpc(
                    "bdev_rbd_create", name="disk", **ceph.disk(image, user), **params
                )
            except RpcError as error:
                assert "timed out" in error.message or "answered in" in error.message

        wait_until(create, "the image to open")
        return daemon

    return start


def out(vm, action, key=0, new_key=0, kind=0):
    """Sends it again while the daemon reconnects, as a guest does."""

    def attempt():
        reply = scsi.reserve_out(vm, action, key=key, new_key=new_key, kind=kind).wait()
        return reply.status != BUSY and reply

    return wait_until(attempt, "the disk not to be busy")


def register(*vms):
    for key, vm in enumerate(vms, 1):
        out(vm, REGISTER, new_key=key).check()


def keys(vm):
    """(generation, keys)"""
    data = scsi.reserve_in(vm, 0)
    generation, length = struct.unpack_from(">II", data)
    return generation, list(struct.unpack_from(f">{length // 8}Q", data, 8))


def can_read(vm):
    reply = vm.submit_read(0, 1).wait()
    assert reply.ok or reply.status == CONFLICT, reply
    return reply.ok


def days_blocklisted(ceph, address):
    dump = ceph.admin.command("osd dump")["blocklist"]
    (until,) = (time for entry, time in dump.items() if entry.endswith(address))
    return (datetime.datetime.fromisoformat(until).timestamp() - time.time()) / 86400


# ---- One unit ----


def test_every_type_and_action_holds_across_hosts(host, attach):
    here, there = host(), host()
    a, b, stranger = attach(here, "a"), attach(there, "b"), attach(there, "stranger")
    register(a, b)
    for kind in 1, 3, 5, 6, 7, 8:
        out(a, RESERVE, 1, kind=kind).check()
        assert not is_fenced(a) and is_fenced(stranger) and is_fenced(b) == (kind < 5)
        assert can_read(stranger) == (kind in (1, 5, 7)) and can_read(b) == (kind != 3)
        assert out(b, RESERVE, 2, kind=kind).ok == (kind > 6)
        out(a, RELEASE, 1, kind=kind).check()
        assert b.clear_unit_attentions() == [RELEASED] * (kind >= 5)
        assert not a.clear_unit_attentions() and not is_fenced(stranger)

    out(a, RESERVE, 1, kind=1).check()
    out(b, PREEMPT, 2, 1, kind=3).check()
    assert a.clear_unit_attentions() == [PREEMPTED] and not can_read(a)
    out(a, scsi.REGISTER_AND_IGNORE, 77, 9).check()
    assert keys(a) == keys(b) == keys(stranger) == (4, [2, 9])
    assert scsi.reserve_in(a, 3)[8:112] == scsi.reserve_in(b, 3)[8:112]
    out(a, CLEAR, 9).check()
    assert b.clear_unit_attentions() == [CLEARED] and not stranger.clear_unit_attentions()

    a.command("16").check()
    assert is_fenced(b)
    a.close()
    wait_until(lambda: not is_fenced(b), "RESERVE(6) to end with its VM")
    assert not list(here.state_dir.glob("*.lu"))


def test_racing_hosts_lose_no_change_and_only_one_preempts(host, attach):
    a, b = attach(host(), "a"), attach(host(), "b")
    for turn in range(5):
        pairs = (a, 1, 2), (b, 2, 1)
        ignore = scsi.REGISTER_AND_IGNORE
        racing = [scsi.reserve_out(vm, ignore, new_key=own) for vm, own, _ in pairs]
        assert all(reply.ok for reply in wait_all(racing))
        racing = [
            scsi.reserve_out(vm, PREEMPT_AND_ABORT, key=own, new_key=other, kind=5)
            for vm, own, other in pairs
        ]
        (winner,) = (key for key, reply in enumerate(wait_all(racing), 1) if reply.ok)
        a.clear_unit_attentions(), b.clear_unit_attentions()
        assert keys(a) == keys(b) == (3 * turn + 3, [winner])


def test_preempt_and_abort_ends_commands_on_the_other_host(ceph, image, host, attach):
    """Through encryption on a split. Each part of the image is a unit of its own."""
    here, there = host(), host()
    for daemon in here, there:
        daemon.rpc("bdev_split_create", base_bdev="disk", split_count=2)
        encrypt(daemon, "diskp0", bytes(range(64)))
    a, b = attach(here, "a", "crypt"), attach(there, "b", "crypt")
    neighbour = attach(here, "neighbour", "diskp1")
    register(a, b)
    out(a, RESERVE, 1, kind=5).check()
    here.rpc("bdev_set_qos_limit", name="crypt", w_mbytes_per_sec=1)
    writes = [a.submit_write(0, A * 2048) for _ in range(8)]
    wait_until(lambda: writes[0].done())
    out(b, PREEMPT_AND_ABORT, 2, 1, kind=5).check()
    assert writes[-1].done() and writes[-1].wait().response == Response.ABORTED
    assert a.clear_unit_attentions() == [PREEMPTED] and is_fenced(a) and not is_fenced(neighbour)


def test_mode_settings_are_shared_until_the_last_vm_on_any_host_goes(host, attach):
    here, there = host(), host()
    a, b = attach(here, "a"), attach(there, "b")
    scsi.select_page(a, WRITE_PROTECTION).wait().check()
    assert b.clear_unit_attentions() == [(6, 0x2A, 1)] and not a.clear_unit_attentions()
    scsi.remove_disk(here, "a", 0)
    assert b.submit_write(0, B).wait().sense_code == (7, 0x27, 2)
    scsi.remove_disk(there, "b", 0)
    attach(here, "c").write(0, C)


def test_reservations_and_attentions_follow_a_migrating_vm(host, attach):
    source, destination = host(), host()
    vm, other = attach(source, "vm"), attach(source, "other")
    register(vm, other)
    out(other, RESERVE, 2, kind=5).check()
    out(other, RELEASE, 2, kind=5).check()
    vm.start_logging()
    vm.migrate(destination.controller("vm", "disk"))
    assert vm.clear_unit_attentions() == [RELEASED]
    out(vm, RESERVE, 1, kind=3).check()
    vm.stop_logging()
    vm.migrate(source.socket("vm"))  # as if paused
    assert not vm.clear_unit_attentions() and not is_fenced(vm) and not can_read(other)
    assert keys(vm) == (2, [1, 2])


def written(vm):
    """Whether a write succeeds, once it is neither busy nor aborted."""

    def attempt():
        reply = vm.submit_write(0, A).wait()
        return reply.response == Response.OK and reply.status != BUSY and reply

    return wait_until(attempt, "an answer to a write").ok


def test_a_vm_whose_registration_cannot_follow_it_yet_gets_busy(ceph, image, host, attach):
    source, destination = host(), host()
    vm, there = attach(source, "vm"), destination.controller("vm", "disk")
    register(vm)
    out(vm, RESERVE, 1, kind=3).check()
    name = f"vscsid.unit.{source.bdevs()['disk']['uuid']}"
    record = ceph.admin.attribute(image, name)
    ceph.admin.set_attribute(image, name, b"damaged")
    vm.start_logging()
    vm.migrate(there)
    assert vm.submit_write(0, A).wait().status == vm.submit_read(0, 1).wait().status == BUSY
    assert scsi.reserve_out(vm, REGISTER, new_key=2).wait().status == BUSY
    wait_until(lambda: "gets BUSY until" in destination.log(), "the error")
    ceph.admin.set_attribute(image, name, record)
    assert written(vm) and keys(vm) == (1, [1])


def test_a_registration_follows_its_vm_to_a_daemon_that_has_missed_it(ceph, host, attach):
    """The stopped monitor keeps the destination from reconnecting until the VM is there."""
    source, destination = host(timeout_sec=1), host(timeout_sec=1)
    vm, there = attach(source, "vm"), destination.controller("vm", "disk")
    with contextlib.ExitStack() as thaw:
        with frozen(destination.process):
            register(vm)
            out(vm, RESERVE, 1, kind=3).check()
            thaw.enter_context(frozen(ceph.mon))
        vm.start_logging()
        vm.migrate(there)
        vm.command(bytes(6))
    assert written(vm) and keys(vm) == (1, [1])


def test_controllers_of_one_name_on_two_hosts_are_two_initiators(host, attach):
    one, two = attach(host(), "vhost.0"), attach(host(), "vhost.0")
    register(one)
    out(one, RESERVE, 1, kind=5).check()
    assert is_fenced(two)
    one.stop()
    two.stop()
    two.start()  # while its namesake is paused, as a migration's source would be
    assert is_fenced(two)
    one.start()
    out(two, REGISTER, new_key=2).check()
    out(two, PREEMPT_AND_ABORT, 2, 1, kind=5).check()
    assert one.clear_unit_attentions() == [PREEMPTED] and is_fenced(one) and not is_fenced(two)


@pytest.mark.parametrize("cancelled", [True, False])
def test_only_a_stop_during_a_migration_hands_a_reservation_on(host, attach, cancelled):
    holder, namesake = attach(host(), "vhost.0"), attach(host(), "vhost.0")
    register(holder)
    out(holder, RESERVE, 1, kind=5).check()
    namesake.stop()
    holder.start_logging()
    if cancelled:
        holder.stop_logging()
    else:
        holder.stop()
        holder.start()
    holder.stop()
    namesake.start()
    assert is_fenced(namesake) == cancelled


# ---- Daemons that are stopped or killed ----


@pytest.mark.parametrize("expires", [False, True])
def test_a_frozen_daemon_is_cut_off_and_comes_back_fenced(ceph, image, host, attach, expires):
    stalled, healthy = host(timeout_sec=1), host(timeout_sec=1)
    victim, friend, b = attach(stalled, "victim"), attach(stalled, "friend"), attach(healthy, "b")
    register(victim, friend, b)
    out(victim, RESERVE, 1, kind=6).check()
    before = ceph.blocklist()
    with frozen(stalled.process):
        late, read = victim.submit_write(0, C), victim.submit_read(0, 1)
        innocent = friend.submit_write(1, A)
        out(b, PREEMPT_AND_ABORT, 3, 1, kind=6).check()
        b.write(0, B)
        (address,) = ceph.blocklist() - before
        assert days_blocklisted(ceph, address) > 300
        if expires:
            ceph.admin.command("osd blocklist", blocklistop="rm", addr=address)
            ceph.admin.spread_osd_map()
    assert not late.wait().ok and not read.wait().ok and B not in read.wait().data
    innocent.wait().check()
    wait_until(lambda: victim.submit_write(0, C).wait().status == CONFLICT, "the conflict")
    assert not can_read(victim) and friend.read(0, 1) == B
    assert stalled.bdevs()["disk"]["state"] == "online"

    out(victim, REGISTER, new_key=1).check()
    out(b, PREEMPT, 3, 2, kind=6).check()
    assert friend.clear_unit_attentions() == [PREEMPTED] and not is_fenced(victim)


@pytest.mark.soak
@pytest.mark.parametrize("how", ["its host", *rounds([], ["its address", "the attribute"])])
def test_an_operator_keeps_out_a_daemon_that_was_cut_off(ceph, image, host, attach, how):
    """The operator's entries have expired, and no reservation stands in the late write's way."""
    stalled, healthy = host(timeout_sec=1), host(timeout_sec=1)
    a, b, before = attach(stalled, "a"), attach(healthy, "b"), ceph.blocklist()
    with frozen(stalled.process):
        late = a.submit_write(0, C)
        register(b)
        b.close()
        healthy.stop()
        (address,) = ceph.blocklist() - before
        if how == "the attribute":
            ceph.admin.remove_attribute(image, re.search(r"rmxattr \S+ (\S+)", healthy.log())[1])
        elif how == "its host":
            with ceph.blocklisted("127.0.0.1"):
                pass
        else:
            ceph.admin.command("osd blocklist", blocklistop="rm", addr=address)
            with ceph.blocklisted(address):
                pass
        ceph.admin.write(image, 0, B)
    assert late.wait().sense_code == (4, 0x3E, 1)
    assert ceph.admin.read(image, 0, 512) == B


def test_a_write_that_librbd_held_during_a_freeze_never_lands(ceph, image, host, attach):
    """The stopped OSD and a tight throttle keep the last write in the frozen daemon."""
    stalled, healthy = host(), host(timeout_sec=1)
    stalled.rpc("bdev_rbd_delete", name="disk")
    stalled.rpc("bdev_rbd_create", name="disk", **ceph.disk(image, objecter_inflight_ops="2"))
    a, b = attach(stalled, "a"), attach(healthy, "b")
    register(a, b)
    out(a, RESERVE, 1, kind=5).check()
    with contextlib.ExitStack() as thaw:
        with frozen(ceph.osd):
            writes = [a.submit_write(0, C) for _ in range(8)]
            wait_in_flight(stalled, "a", 8)
            thaw.enter_context(frozen(stalled.process))
        out(b, PREEMPT_AND_ABORT, 2, 1, kind=5).check()
        b.write(0, B)
    assert not wait_all(writes)[-1].ok
    wait_until(lambda: a.submit_write(0, C).wait().status == CONFLICT, "the conflict")
    assert b.read(0, 1) == B


def test_a_fence_that_cannot_blocklist_is_refused(host, attach):
    stalled, weak = host(), host("no-fencing", timeout_sec=1)
    a, b = attach(stalled, "a"), attach(weak, "b")
    register(b)
    with frozen(stalled.process):
        assert out(b, RESERVE, 1, kind=1).sense_code == REFUSED
    wait_until(lambda: "profile rbd" in weak.log(), "the error")
    assert not is_fenced(a)
    assert scsi.reserve_in(a, 1)[4:8] == bytes(4)


def test_a_reader_whose_key_cannot_watch_is_fenced_too(host, attach):
    reader = attach(host("reader", read_only=True, timeout_sec=2), "reader")
    vm = attach(host(), "vm")
    assert can_read(reader)
    register(vm)
    out(vm, RESERVE, 1, kind=1).check()
    assert can_read(reader)
    out(vm, PREEMPT, 1, 1, kind=3).check()
    vm.write(0, B)
    reply = reader.submit_read(0, 1).wait()
    assert not reply.ok and B not in reply.data and not can_read(reader)
    out(vm, RELEASE, 1, kind=3).check()
    wait_until(lambda: can_read(reader), "the reader to see the release")


@pytest.mark.parametrize("stored", [True, False])
def test_a_command_that_a_kill_interrupts_takes_effect_once(ceph, image, host, attach, stored):
    """A frozen peer holds a registration after it is stored, and a fence before."""
    killed, peer = host(), host()
    a, b = attach(killed, "a"), attach(peer, "b")
    register(a, b)
    killed.config = killed.save_config()
    with frozen(peer.process):
        if stored:
            before = ceph.admin.attribute(image, "vscsid.stamp")
            request = scsi.reserve_out(a, REGISTER, key=1, new_key=5)
            wait_until(lambda: ceph.admin.attribute(image, "vscsid.stamp") != before, "the change")
        else:
            request = scsi.reserve_out(a, PREEMPT_AND_ABORT, key=1, new_key=2, kind=5)
            wait_in_flight(killed, "a", 1)
        killed.kill()
    killed.start()
    out(b, scsi.REGISTER_AND_IGNORE, new_key=2).check()
    a.reconnect()
    request.wait().check()
    assert keys(a) == (4, [5, 2] if stored else [1])


def test_a_writer_whose_lock_is_taken_stays_blocklisted(ceph, start_daemon, attach):
    """librbd's hour would not do: its daemon could thaw after that, and send what librbd had."""
    image, hung, heir = ceph.image(), start_daemon(), start_daemon()
    hung.rpc("bdev_rbd_create", name="disk", **ceph.disk(image))
    (address,) = ceph.admin.watchers(image)
    old = attach(hung, "old")
    old.write(0, A)
    heir.rpc("bdev_rbd_create", name="disk", **ceph.disk(image), timeout_sec=rounds(3, 15))
    with frozen(hung.process):
        attach(heir, "new").write(0, B)
        assert days_blocklisted(ceph, address) > 300
    assert not old.submit_write(0, C).wait().ok
    assert ceph.admin.read(image, 0, 512) == B


@pytest.mark.parametrize("owner", ["another program", "version 1"])
def test_only_a_daemon_loses_the_lock_for_a_year(ceph, start_daemon, attach, owner):
    image, heir, before = ceph.image(), start_daemon(), ceph.blocklist()
    with ceph.client() as silent:
        silent.own(image)
        if owner == "version 1":
            silent.lock(image, "vscsid.writers", f"1 {uuid.uuid4()}")
    heir.rpc("bdev_rbd_create", name="disk", **ceph.disk(image))
    attach(heir, "new").write(0, B)
    (address,) = ceph.blocklist() - before
    assert round(days_blocklisted(ceph, address)) == (365 if owner == "version 1" else 0)


@pytest.mark.parametrize("reserved", [False, True])
def test_the_owner_of_the_lock_comes_back_only_to_a_reservation(
    ceph, start_daemon, attach, reserved
):
    """Any change cuts it off. Without a reservation, its writes would undo its heir's."""
    image, hung, heir = ceph.image(), start_daemon(), start_daemon()
    hung.rpc("bdev_rbd_create", name="disk", **ceph.disk(image))
    heir.rpc("bdev_rbd_create", name="disk", **ceph.disk(image), timeout_sec=rounds(2, 15))
    old, new = attach(hung, "old"), attach(heir, "new")
    register(old)
    if reserved:
        out(old, RESERVE, 1, kind=5).check()
    old.write(0, A)
    with frozen(hung.process):
        late = old.submit_write(0, C)
        out(new, REGISTER, new_key=2).check()
        if reserved:
            out(new, PREEMPT_AND_ABORT, 2, 1, kind=5).check()
        new.write(0, B)
    assert not late.wait().ok
    if reserved:
        wait_until(lambda: old.submit_write(0, C).wait().status == CONFLICT, "the conflict")
    assert ceph.admin.read(image, 0, 512) == B


# ---- Other users of the image ----


def test_a_blk_controller_and_a_fence_exclude_each_other(host, attach):
    here, there = host(), host()
    vm = attach(here, "vm")
    there.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name="disk")
    assert vm.command("16").sense_code == REFUSED
    wait_until(lambda: "blk controller" in here.log(), "the error")
    there.rpc("vhost_delete_controller", ctrlr="blk")
    vm.command("16").check()
    refusal = there.error("vhost_create_blk_controller", ctrlr="blk", dev_name="disk")
    assert "is reserved" in refusal.message
    vm.command("17").check()
    there.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name="disk")


def test_a_writer_of_version_1_and_a_fence_exclude_each_other(ceph, image, host, attach):
    daemon, lock = host(), (image, "vscsid.writers", f"1 {uuid.uuid4()}")
    vm = attach(daemon, "vm")
    ceph.admin.lock(*lock)
    assert vm.command("16").sense_code == REFUSED
    wait_until(lambda: "vscsid 0.1.0" in daemon.log(), "the error")
    ceph.admin.unlock(*lock)
    vm.command("16").check()
    with pytest.raises(OSError, match="busy"):
        ceph.admin.lock(*lock)
    vm.command("17").check()
    ceph.admin.lock(*lock)


def version_1_file(holder, key):
    """Write Exclusive, with APTPL."""
    name = holder.encode().ljust(128, b"\0")
    rest = bytes(64 + 16 + 16 + 8 + 128) + struct.pack("<IBBH", 7, 1, 1, 1) + name
    rest += struct.pack("<Q", key) + name
    return b"vscsi-lu" + struct.pack("<II", 1, zlib.crc32(rest)) + rest


def test_the_file_and_the_lock_of_version_1_carry_over(ceph, image, host, start_daemon, attach):
    other, upgraded = host(), start_daemon()
    machine = Path("/etc/machine-id")
    instance = (machine.exists() and machine.read_text().strip()) or socket.gethostname()
    writer = f"writer {instance}:{upgraded.rpc_socket} on {socket.gethostname()}"
    before = ceph.blocklist()
    with ceph.client() as dead:
        dead.lock(image, "vscsid.writers", f"1 {uuid.uuid5(NAMESPACE, writer)}")
    upgraded.state_dir.mkdir(exist_ok=True)
    file = upgraded.state_dir / f"{other.bdevs()['disk']['uuid']}.lu"
    file.write_bytes(version_1_file("vm", 0xA1))
    stranger = attach(other, "stranger")

    upgraded.rpc("bdev_rbd_create", name="disk", **ceph.disk(image))
    assert len(ceph.blocklist() - before) == 1
    vm = attach(upgraded, "vm")
    assert is_fenced(stranger) and not is_fenced(vm) and keys(stranger) == (7, [0xA1])
    out(vm, CLEAR, 0xA1).check()
    upgraded.config = upgraded.save_config()
    upgraded.restart()
    vm.reconnect()
    assert keys(vm) == (8, []) and not is_fenced(stranger)


def test_a_damaged_record_keeps_the_disk_from_being_added(ceph, image, host):
    daemon = host()
    ceph.admin.set_attribute(image, f"vscsid.unit.{daemon.bdevs()['disk']['uuid']}", b"vscsi-pr")
    with pytest.raises(RpcError, match="are damaged"):
        daemon.controller("vm", "disk")


def serve(daemon, ceph, image):
    daemon.rpc("bdev_rbd_create", name="disk", **ceph.disk(image))
    return daemon.controller("vm", "disk")


def test_a_compare_and_write_that_ceph_had_at_a_kill_is_an_error(ceph, daemon):
    with ScsiFrontend(serve(daemon, ceph, ceph.image(features=LAYERING))) as vm:
        daemon.config = daemon.save_config()
        with frozen(ceph.osd):
            request = scsi.compare_and_write(vm, 0, bytes(512), b"n" * 512)
            wait_until(lambda: scsi.inflight_note(vm, request), "the write")
            daemon.kill()
        daemon.start()
        vm.reconnect()
        assert request.wait().sense_code == REFUSED


def test_a_fence_goes_along_to_an_image_that_has_no_state(host, attach):
    here = host()
    here.rpc("bdev_aio_create", name="local", filename=here.image("local", 16), block_size=512)
    a, identity = attach(here, "a", "local"), here.bdevs()["local"]["uuid"]
    a.command("16").check()
    move(here, "local", "disk")
    assert written(a) and is_fenced(attach(host(uuid=identity), "b"))


def test_a_fence_goes_along_when_its_disk_moves_to_a_file_and_back(ceph, start_daemon):
    image, here, there = ceph.image(features=LAYERING), start_daemon(), start_daemon()
    with ScsiFrontend(serve(here, ceph, image)) as a:
        nblocks, block_size = a.capacity()
        path = here.image("local", nblocks * block_size >> 20)
        here.rpc("bdev_aio_create", name="local", filename=path, block_size=block_size)
        a.write(9, b"1" * 512)
        a.command("16").check()
        move(here, "disk", "local", force=True)
        scsi.compare_and_write(a, 9, b"1" * 512, b"2" * 512).wait().check()
        scsi.write_same(a, 10, 2, b"3" * 512).wait().check()
        move(here, "local", "disk")
        scsi.compare_and_write(a, 9, b"2" * 512, b"4" * 512).wait().check()
        assert a.read(9, 2) == b"4" * 512 + b"3" * 512
        with ScsiFrontend(serve(there, ceph, image)) as b:
            assert is_fenced(b) and not is_fenced(a)

"""One disk under several queues and VMs: atomic commands, and reservations that last."""

import contextlib
import re
import shutil

import pytest
from support import scsi
from support.daemon import wait_until
from support.frontend import ScsiFrontend, wait_all
from support.scsi import is_fenced
from support.vhost import leaving_nothing

BLOCK = b"\x5a" * 512
WRITE_PROTECT = "0a0a 20 10 08 00 0000 ffff 0000"
UUID = "0b5e55ed-0000-4000-8000-000000000001"


@contextlib.contextmanager
def two_vms(daemon, bdev):
    with (
        ScsiFrontend(daemon.controller("a", bdev), queues=2) as a,
        ScsiFrontend(daemon.controller("b", bdev), queues=2) as b,
    ):
        yield a, b


def slow_disk(daemon):
    """Long enough between a read and a write for any other command to get in, if it could."""
    return daemon.rpc(
        "bdev_delay_create",
        base_bdev_name=daemon.malloc("ram"),
        name="slow",
        avg_read_latency=100,
        p99_read_latency=500,
        avg_write_latency=100,
        p99_write_latency=500,
    )


def numbered(number):
    return number.to_bytes(8, "big") * 128


@pytest.mark.threads
def test_one_compare_and_write_wins_each_round(daemon):
    with two_vms(daemon, slow_disk(daemon)) as vms:
        senders = [(vm, queue) for vm in vms for queue in (0, 1)] * 2
        current = numbered(0)
        for turn in range(1, 30):
            offers = [numbered(turn << 8 | i) for i in range(len(senders))]
            replies = wait_all(
                [
                    scsi.compare_and_write(vm, 7, current, offer, queue=queue)
                    for (vm, queue), offer in zip(senders, offers, strict=True)
                ]
            )
            codes = [reply.sense_code for reply in replies]
            assert codes.count(scsi.MISCOMPARE) == len(senders) - 1
            current = offers[codes.index(None)]
            assert vms[0].read(7, 2) == current


@pytest.mark.threads
def test_a_plain_write_is_never_lost_inside_compare_and_write(daemon):
    """In either order the plain write comes out on top, unless it lands between the two halves."""
    with two_vms(daemon, slow_disk(daemon)) as (a, b):
        for turn in range(40):
            plain = numbered(turn + 1)
            swap = scsi.compare_and_write(a, 7, numbered(turn), BLOCK * 2, queue=turn % 2)
            write = b.submit_write(6, BLOCK + plain, queue=turn // 2 % 2)
            assert swap.wait().sense_code in (None, scsi.MISCOMPARE)
            write.wait().check()
            assert a.read(7, 2) == plain


@pytest.mark.threads
def test_orwrite_loses_no_bit(daemon):
    with two_vms(daemon, slow_disk(daemon)) as vms:
        requests = [
            scsi.orwrite(vms[bit % 2], 3, (1 << bit).to_bytes(512, "little"), queue=bit // 2 % 2)
            for bit in range(96)
        ]
        assert all(reply.ok for reply in wait_all(requests))
        assert vms[0].read(3, 1) == b"\xff" * 12 + bytes(500)


def register_and_reserve(vm):
    scsi.reserve_out(vm, scsi.REGISTER, new_key=0xA).wait().check()
    scsi.reserve_out(vm, scsi.RESERVE, key=0xA, kind=1).wait().check()


@pytest.mark.parametrize("kill", [True, False], ids=["SIGKILL", "SIGTERM"])
def test_a_restart_keeps_all_that_guests_have_set(daemon, kill):
    with two_vms(daemon, daemon.malloc("ram")) as (a, b):
        for controller in "ab":
            scsi.add_disk(
                daemon, controller, 1, "old" if controller == "b" else daemon.malloc("old")
            )
        register_and_reserve(a)
        scsi.select_page(a, "0a0a 24 10 08 00 0000 ffff 0000", target=1).wait().check()
        a.command("16", target=1).check()

        daemon.restart(kill=kill)
        a.reconnect()
        b.reconnect()
        assert is_fenced(b) and not is_fenced(a)
        assert scsi.reserve_in(b, 1).hex(" ", 4) == (
            "00000001 00000010 00000000 0000000a 00000000 00010000"
        )
        assert b.submit_read(0, 1, target=1).wait().status == scsi.CONFLICT
        assert a.submit_write(0, BLOCK, target=1).wait().sense.hex() == "7207270200000000"


def test_a_vm_that_goes_away_keeps_only_its_persistent_reservation(daemon):
    with two_vms(daemon, daemon.malloc("ram")) as (a, b):
        a.command("16").check()
        assert is_fenced(b)
        a.hang_up()
        assert not is_fenced(b)
        register_and_reserve(b)
        b.hang_up()
        with ScsiFrontend(daemon.socket("a")) as newcomer:
            assert is_fenced(newcomer)


def test_a_vm_that_stops_a_shared_disk_stops_no_other(daemon):
    with two_vms(daemon, daemon.malloc("ram")) as (a, b):
        a.command("1b 00 00 00 00 00").check()
        assert a.submit_read(0, 1).wait().sense_code == (2, 4, 2)
        assert not is_fenced(b)
        a.hang_up()
        assert not is_fenced(b)
        with ScsiFrontend(daemon.socket("a")) as next_vm:
            assert not is_fenced(next_vm)


def test_removing_a_lun_is_its_vm_going_away(daemon):
    def remove(controller):
        daemon.rpc("vhost_scsi_controller_remove_target", ctrlr=controller, scsi_target_num=0)

    with two_vms(daemon, daemon.malloc("ram")) as (a, b):
        a.command("16").check()
        assert is_fenced(b)
        remove("a")
        assert not is_fenced(b)

        scsi.select_page(b, "0a0a 20 10 08 00 0000 ffff 0000").wait().check()
        b.command("1b 00 00 00 00 00").check()
        remove("b")
        scsi.add_disk(daemon, "a", 0, "ram")
        a.write(0, BLOCK)


def test_reservations_follow_a_migration_through_a_shared_state_folder(start_daemon):
    source = start_daemon()
    destination = start_daemon("--state-dir", source.state_dir)
    for daemon in (source, destination):
        daemon.controller(
            "a", daemon.malloc("ram", uuid=UUID), daemon.malloc("old", uuid=UUID[:-1] + "2")
        )
    destination.controller("b", "ram", "old")

    with ScsiFrontend(source.socket("a")) as a:
        register_and_reserve(a)
        a.command("16", target=1).check()
        a.start_logging()
        a.migrate(destination.socket("a"))
        assert scsi.reserve_in(a, 0).hex(" ", 8) == "0000000100000008 000000000000000a"
        with ScsiFrontend(destination.socket("b")) as b:
            assert is_fenced(b) and not is_fenced(a)
            assert b.submit_read(0, 1, target=1).wait().status == scsi.CONFLICT
        source.stop()
        assert "a is migrating, and its disk ram has reservations" in source.log()
        assert "have ended" not in source.log()


def test_what_a_vm_loses_by_migrating_while_paused_is_logged(daemon):
    """QEMU starts no dirty log for it, so the source sees only a pause and a hang-up."""
    disks = [daemon.malloc(name) for name in ("registered", "reserved", "stopped", "plain")]
    with ScsiFrontend(daemon.controller("a", *disks)) as a:
        register_and_reserve(a)
        a.command("16", target=1).check()
        a.command("1b 00 00 00 00 00", target=2).check()
        a.stop()
        a.hang_up()
    daemon.stop()
    assert re.findall(r"a: .* on disk (\w+) have ended", daemon.log()) == ["reserved", "stopped"]
    assert re.findall(r"a: .* stays registered on disk (\w+)", daemon.log()) == ["registered"]


@pytest.mark.parametrize("hot_plugged", [False, True])
def test_a_fence_fails_while_another_daemon_runs_a_vm_on_the_disk(start_daemon, hot_plugged):
    here = start_daemon()
    there = start_daemon("--state-dir", here.state_dir)
    here.controller("a", here.malloc("ram", uuid=UUID), here.malloc("own"))
    there.malloc("ram", uuid=UUID)
    there.controller("b", *([] if hot_plugged else ["ram"]))

    def preempt():
        return scsi.reserve_out(a, scsi.PREEMPT_AND_ABORT, key=0xA, new_key=0xB, kind=5).wait()

    with leaving_nothing(here), ScsiFrontend(here.socket("a")) as a:
        scsi.reserve_out(a, scsi.REGISTER, new_key=0xA).wait().check()
        scsi.reserve_out(a, scsi.RESERVE, key=0xA, kind=5).wait().check()
        with ScsiFrontend(there.socket("b")) as b:
            if hot_plugged:
                scsi.add_disk(there, "b", 0, "ram")
            assert is_fenced(b)
            scsi.reserve_out(b, scsi.REGISTER, new_key=0xB).wait().check()
            assert preempt().sense_code == (4, 0x44, 0)
            assert scsi.select_page(a, WRITE_PROTECT).wait().sense_code == (4, 0x44, 0)
            assert not is_fenced(b)
            a.command("16", target=1).check()

            b.stop()
            preempt().check()
            b.start()
            assert is_fenced(b)

            scsi.reserve_out(a, scsi.CLEAR, key=0xA).wait().check()
            assert a.command("16").sense_code == (4, 0x44, 0)
            there.rpc("bdev_malloc_delete", name="ram")
            a.command("16").check()
    here.stop()
    assert "Another daemon is running a VM on this disk" in here.log()


def test_no_good_status_for_a_reservation_that_cannot_be_saved(daemon):
    with two_vms(daemon, daemon.malloc("ram")) as (a, b):
        shutil.rmtree(daemon.state_dir, ignore_errors=True)
        daemon.state_dir.write_text("in the way")
        assert a.command("16").sense_code == (4, 0x44, 0)
        assert not is_fenced(b)
        daemon.state_dir.unlink()
        a.command("16").check()
        assert is_fenced(b)


def test_a_copy_honours_reservations_on_the_other_disk(daemon):
    with two_vms(daemon, daemon.malloc("ram")) as (a, b):
        scsi.add_disk(daemon, "b", 1, daemon.malloc("own"))
        shared, own = scsi.designator(b), scsi.designator(b, target=1)
        a.write(0, BLOCK)
        register_and_reserve(a)
        scsi.copy(b, shared, 0, own, 5, 1, target=1).wait().check()
        assert scsi.copy(b, own, 5, shared, 1, 1, target=1).wait().status == scsi.CONFLICT
        assert b.read(5, 1, target=1) == BLOCK and a.read(1, 1) == bytes(512)


def test_a_copy_from_a_null_disk_shows_nothing_of_earlier_commands(start_daemon):
    daemon = start_daemon(reactors=1)
    null = daemon.rpc("bdev_null_create", name="null", num_blocks=64, block_size=512)
    with (
        ScsiFrontend(daemon.controller("a", daemon.malloc("secret"))) as a,
        ScsiFrontend(daemon.controller("b", null, daemon.malloc("own"))) as b,
    ):
        scsi.write_same(a, 0, 64, BLOCK).wait().check()
        scsi.copy(b, scsi.designator(b), 0, scsi.designator(b, target=1), 0, 64).wait().check()
        assert b.read(0, 64, target=1) == bytes(64 * 512)


def test_a_fence_also_sees_a_daemon_that_runs_over_a_thousand_disks(start_daemon):
    calls = [("vhost_create_scsi_controller", {"ctrlr": "b"})]
    for n in range(1100):
        disk = {"name": f"N{n}", "num_blocks": 8, "block_size": 512}
        place = {"ctrlr": "b", "scsi_target_num": n // 256, "lun": n % 256, "bdev_name": f"N{n}"}
        calls += [("bdev_null_create", disk), ("vhost_scsi_controller_add_target", place)]
    there = start_daemon(config=calls, reactors=1)
    here = start_daemon("--state-dir", there.state_dir)
    disks = there.bdevs()
    here.controller("a", *(here.malloc(name, uuid=disks[name]["uuid"]) for name in ["N0", "N1099"]))
    with ScsiFrontend(here.socket("a")) as a:
        with ScsiFrontend(there.socket("b")) as b:
            b.clear_unit_attentions()
            assert [a.command("16", target=n).sense_code for n in range(2)] == [(4, 0x44, 0)] * 2
        for target in range(2):
            wait_until(lambda target=target: a.command("16", target=target).ok)

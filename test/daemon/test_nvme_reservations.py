"""Persistent reservations among daemons, through those of the model target."""

import contextlib
import struct

import pytest
from support import kept, keys, scsi, vhost
from support import nvme_reservations as pr
from support import nvme_target_controller as nvme
from support import nvme_target_reservations as model
from support.daemon import frozen, wait_until
from support.frontend import ScsiFrontend
from support.nvme_paths import DISK, attach, wait_for_paths
from support.nvme_relay import Relay
from support.nvme_reservations import host_id, next_attention, node, out, register
from support.nvme_target import Target
from support.scsi import CONFLICT, REFUSED, is_fenced

A, B = (bytes([letter]) * 4096 for letter in b"ab")
BUSY = 0x08
SHORT_KEEP_ALIVE_MS, LONG_KEEP_ALIVE_MS = 400, 600_000
INTERNAL_ERROR = 0x06


@pytest.fixture
def target():
    """A busy machine delays keep-alives, so they are enforced only once a path is silent."""
    with Target(times_out=False) as made:
        made.add_namespace(reservations=model.Reservations())
        made.add_port()
        yield made


@pytest.fixture
def state(target):
    return target.namespaces[1].reservations


@pytest.fixture
def new_host(target, start_daemon):
    """The daemon ends before the target."""

    def start(*ports, keep_alive_ms=LONG_KEEP_ALIVE_MS, **params):
        daemon = start_daemon("--poll-time", 1, *kept.KEEP)
        daemon.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=keep_alive_ms)
        attach(daemon, target, *(ports or target.ports), **params)
        return daemon

    return start


def controllers_of(target, number):
    return [each for each in target.live_controllers() if each.host_id == host_id(number)]


def last_writer(target):
    return target.namespaces[1].writes[-1].controller.host_id


def wait_for_first_path(target, vm):
    """A VM's own connections open side by side, and it uses whichever is there."""

    def writes_there():
        vm.write(64, A)
        return target.namespaces[1].writes[-1].controller.port is target.ports[0]

    wait_until(writes_there)


def hold(vm, key, kind=1):
    register(vm, key)
    out(vm, scsi.RESERVE, key, kind=kind).check()


# ---- One logical unit ----


@pytest.mark.threads
def test_vms_on_two_daemons_see_what_they_would_on_one(target, new_host):
    target.add_port()
    pr.compare_with_a_local_disk(
        [new_host(), new_host()], seed=15, steps=1500 if vhost.SOAK else 90
    )


@pytest.mark.parametrize("kind", pr.TYPES)
def test_each_type_shuts_out_whom_it_should(new_host, kind):
    here, there = new_host(), new_host()
    with node(here, 1) as a, node(there, 2) as b, ScsiFrontend(here.controller("c", DISK)) as c:
        register(b, 0xB)
        hold(a, 0xA, kind)
        assert not is_fenced(a) and is_fenced(b) == (kind <= 3) and is_fenced(c)
        assert c.submit_read(0, 1).wait().ok == (kind in (1, 5, 7))
        assert pr.reservation(c) == (0xA if kind < 7 else 0, kind)


def test_the_reports_are_the_targets(state, new_host):
    with node(new_host(), 1) as a, node(new_host(), 2) as b:
        hold(a, 0xA, kind=5)
        register(b, 0xB, aptpl=True)
        status = scsi.reserve_in(b, pr.READ_FULL_STATUS)
        assert struct.unpack_from(">II", status) == (state.generation, 2 * 68)
        assert list(struct.iter_unpack(">Q4xBB14x36s4x", status[8:])) == [
            (0xA, 1, 5, str(host_id(1)).encode()),
            (0xB, 0, 0, str(host_id(2)).encode()),
        ]
        assert state.persists
        assert scsi.reserve_in(a, pr.REPORT_CAPABILITIES).hex() == "000805b1ea010000"


def test_only_what_the_namespace_has_is_offered(state, new_host):
    state.capabilities = 1 << 3  # Write Exclusive, Registrants Only
    with node(new_host(), 1) as vm:
        assert scsi.reserve_in(vm, pr.REPORT_CAPABILITIES).hex() == "000804b020000000"
        assert out(vm, scsi.REGISTER, 0, 0xA, aptpl=True).sense_code == (5, 0x26, 0)
        register(vm, 0xA)
        assert out(vm, scsi.RESERVE, 0xA, kind=1).sense_code == (5, 0x24, 0)
        out(vm, scsi.RESERVE, 0xA, kind=5).check()


@pytest.mark.parametrize("aptpl", [False, True])
def test_a_power_cut_of_the_target_keeps_only_what_had_aptpl(target, new_host, aptpl):
    with node(new_host(), 1) as vm:
        register(vm, 0xA, aptpl=aptpl)
        target.cut_power()
        if not aptpl:
            assert next_attention(vm) == pr.RESERVATIONS_PREEMPTED
        assert pr.keys(vm) == ([0xA] if aptpl else [])


def test_a_preemption_that_leaves_nobody_is_not_taken_for_a_clear(new_host):
    with node(new_host(), 1) as a, node(new_host(), 2) as b:
        register(a, 0xA)
        register(b, 0xA)
        # Its new connection makes it read the state again, which must not overtake the notice.
        assert pr.keys(b) == [0xA, 0xA]
        out(a, scsi.PREEMPT, 0xA, 0xA, 1).check()
        assert next_attention(b) == pr.REGISTRATIONS_PREEMPTED and pr.keys(a) == []


def test_a_release_is_announced_though_a_new_reservation_hides_it(new_host):
    there = new_host()
    with node(new_host(), 1) as a, node(there, 2) as b:
        hold(a, 0xA, kind=5)
        register(b, 0xB)
        with frozen(there.process):
            out(a, scsi.RELEASE, 0xA, kind=5).check()
            out(a, scsi.RESERVE, 0xA, kind=5).check()
        assert next_attention(b) == pr.RELEASED


# ---- Host identifiers ----


def test_only_a_vm_that_registers_gets_connections_and_all_its_commands_take_them(target, new_host):
    target.optional_commands &= ~8  # the daemon writes zeroes out
    daemon = new_host(write_back=True)
    with node(daemon, 1) as vm:
        vm.write(0, A)
        assert pr.keys(vm) == [] and len(target.controllers) == 1
        hold(vm, 0xA, kind=3)
        assert not target.namespaces[1].cached
        vm.write(0, A * 64)
        assert vm.read(0, 512) == A * 64
        scsi.write_same(vm, 0, 16, bytes(512)).wait().check()
        scsi.write_same(vm, 0, 16, B[:512]).wait().check()
        scsi.unmap(vm, 0, 8).wait().check()
        scsi.submit_blocks(vm, 0x8E, 0, B).wait().check()  # WRITE AND VERIFY
        name = scsi.designator(vm)
        scsi.copy(vm, name, 0, name, 64, 8).wait().check()
        vm.flush()
        vm.write(0, A)
        vm.stop()
        assert not target.namespaces[1].cached
    wait_until(lambda: not controllers_of(target, 1))
    assert "flush" not in daemon.log()


def test_a_vms_connections_follow_the_paths(target, new_host):
    daemon, first = new_host(), target.ports[0]
    with node(daemon, 1) as vm:
        hold(vm, 0xA)
        second = target.add_port()
        attach(daemon, target, second)
        first.fail()
        wait_until(lambda: [each.port for each in controllers_of(target, 1)] == [second])
        assert pr.keys(vm) == [0xA] and not is_fenced(vm)
        first.listen()
        wait_until(lambda: len(controllers_of(target, 1)) == 2)
        wait_for_paths(daemon, "connected", first, second)  # the daemon's own come back apart
        daemon.rpc("bdev_nvme_detach_controller", name="san", **second.address)
        assert not is_fenced(vm) and [each.port for each in controllers_of(target, 1)] == [first]
        daemon.rpc("bdev_nvme_detach_controller", name="san")
        assert not target.live_controllers()


@pytest.mark.parametrize("how", ["kill", "restart", "migration", "replugging"])
def test_a_reservation_stays_with_its_vm(target, new_host, how):
    daemon = new_host()
    with node(daemon, 1) as vm, node(new_host(), 2) as other:
        hold(vm, 0xA, kind=3)
        if how == "migration":
            vm.migrate(pr.controller(new_host(), 1, "renamed"))
        elif how == "replugging":
            scsi.remove_disk(daemon, "vm", 0)
            scsi.add_disk(daemon, "vm", 0, DISK, hostid=str(host_id(1)))
        else:
            daemon.restart(kill=how == "kill")
            vm.reconnect()
        assert not is_fenced(vm) and last_writer(target) == host_id(1) and is_fenced(other)
        register(other, 0xB)
        assert pr.keys(vm) == [0xA, 0xB]
        out(other, scsi.PREEMPT, 0xB, 0xA, 3).check()
        assert next_attention(vm) == pr.REGISTRATIONS_PREEMPTED and is_fenced(vm)


def test_a_vm_that_starts_with_no_path_is_not_taken_for_a_stranger(target, new_host):
    daemon, port = new_host(), target.ports[0]
    with node(daemon, 1) as vm:
        hold(vm, 0xA)
    port.fail()
    with ScsiFrontend(daemon.socket("vm")) as vm, node(daemon, 2, "other"):
        write = vm.submit_write(0, A)
        port.listen()
        write.wait().check()
        wait_until(
            lambda: any(c.host_id == host_id(2) and c.stopped_at for c in target.controllers)
        )


def test_a_registered_vm_that_finds_no_room_gets_busy_until_there_is(state, new_host):
    daemon = new_host()
    state.keys = {host_id(number): number for number in range(1, 17)}
    state.type = 5
    with contextlib.ExitStack() as stack:
        *others, last, stranger = (
            stack.enter_context(ScsiFrontend(pr.controller(daemon, number, f"vm{number}")))
            for number in range(1, 18)
        )
        assert last.submit_write(0, A).wait().status == BUSY and is_fenced(stranger)
        others[0].close()
        wait_until(lambda: last.submit_write(0, A).wait().status != BUSY, "room")
        assert not is_fenced(last)


def test_a_vm_needs_a_host_identifier_of_its_own(state, new_host):
    daemon = new_host()
    with ScsiFrontend(daemon.controller("nameless", DISK)) as vm:
        assert out(vm, scsi.REGISTER, 0, 0xA).sense_code == REFUSED
        assert scsi.reserve_in(vm, pr.REPORT_CAPABILITIES)[4:6] == bytes(2)
    with node(daemon, 1, readonly=True) as vm:
        assert out(vm, scsi.REGISTER, 0, 0xA).sense_code == (7, 0x27, 0)
    daemon.controller("twin")
    twin = {"ctrlr": "twin", "scsi_target_num": 0, "bdev_name": DISK, "hostid": str(host_id(1))}
    assert "its own" in daemon.error("vhost_scsi_controller_add_target", **twin).message
    daemon.stop()
    assert not state.keys and "hostid" in daemon.log()


def test_a_vm_finds_that_another_has_registered_with_its_host_identifier(new_host):
    here, there = new_host(), new_host()
    with node(here, 1) as a, node(there, 1) as twin:
        hold(a, 0xA, kind=5)
        assert out(twin, scsi.REGISTER_AND_IGNORE, 0, 0xB).sense_code == REFUSED
        assert pr.keys(twin) == [0xA] and is_fenced(twin)

        twin.stop()
        twin.start()  # as a migration's destination does
        out(twin, scsi.REGISTER_AND_IGNORE, 0, 0xB).check()
        assert out(a, scsi.PREEMPT_AND_ABORT, 0xA, 0xB, 5).sense_code == REFUSED

        twin.stop()
        a.stop()
        a.start()  # it has migrated back
        out(a, scsi.RELEASE, 0xB, kind=5).check()
    for daemon in here, there:
        daemon.stop()
        assert "Another VM has registered with its hostid" in daemon.log()


# ---- Faults ----


def test_a_preempted_vms_late_write_never_lands(target, new_host):
    """Its daemon is stopped with the write in the network, and hears of nothing."""
    with Relay(target.ports[0].number) as relay:
        there = new_host(relay)
        with node(new_host(), 1) as a, node(there, 2) as b:
            register(a, 0xA)
            hold(b, 0xB, kind=5)
            relay.hold_at_write()
            late = b.submit_write(0, B)
            assert relay.holds_write.wait(120)
            # A notice that overtook the target's answer would make the daemon abort the write.
            notices = []
            target.inject(nvme.GET_LOG, notices.append, admin=True)
            with frozen(there.process):
                out(a, scsi.PREEMPT_AND_ABORT, 0xA, 0xB, 5).check()
                a.write(0, A)
                relay.release()
            assert late.wait().status == CONFLICT and a.read(0, 8) == A
            target.resume(wait_until(lambda: notices)[0])
            assert next_attention(b) == pr.REGISTRATIONS_PREEMPTED
        there.stop()


def test_a_write_that_waits_in_the_daemon_is_aborted_with_its_registration(target, new_host):
    """Without a reservation the target would take it."""
    daemon = new_host()
    with node(daemon, 1) as a, node(daemon, 2, "b") as b:
        register(a, 0xA)
        register(b, 0xB)
        daemon.rpc("bdev_set_qos_limit", name=DISK, w_mbytes_per_sec=1)
        late = b.submit_write(0, B * 1024)
        vhost.wait_in_flight(daemon, "b", 1)
        out(a, scsi.PREEMPT_AND_ABORT, 0xA, 0xB, 5).check()
        assert not late.wait().ok and not target.namespaces[1].writes


def test_an_unanswered_write_holds_back_those_of_other_hosts(target, new_host):
    with Relay(target.ports[0].number) as relay:
        daemon = new_host(relay, target.add_port(), keep_alive_ms=SHORT_KEEP_ALIVE_MS)
        with node(daemon, 1) as a, node(daemon, 2, "b") as b:
            register(a, 0xA)
            wait_for_first_path(target, a)
            relay.hold_at_write()
            first = a.submit_write(0, A)
            assert relay.holds_write.wait(120)
            target.times_out = True
            relay.cut()
            wait_until(
                lambda: daemon.bdevs()[DISK]["driver_specific"]["unanswered_writes"] or first.done()
            )
            b.write(0, B)
            first.wait().check()
            relay.release()
            assert b.read(0, 8) == B and last_writer(target) != host_id(1)


def lose_answer(target, opcode, executes=True, then=lambda: None):
    def act(command):
        command.answer = lambda *_, **__: None
        if executes:
            target.resume(command)
        then()
        command.connection.controller.disconnect()

    target.inject(opcode, act)


@pytest.mark.parametrize("case", ["done", "not done", "aborts", "overtaken"])
def test_a_command_whose_answer_is_lost_is_not_sent_twice(target, state, new_host, case):
    with node(new_host(keep_alive_ms=SHORT_KEEP_ALIVE_MS), 1) as vm:
        register(vm, 0xA)
        with target.lock:  # the VM's new connection makes it read the state again
            state.keys[host_id(2)] = 0xB

        def register_again():
            state.keys[host_id(2)] = 0xB
            state.generation += 1

        lose_answer(
            target, model.ACQUIRE, case != "not done", *[register_again][: case == "overtaken"]
        )
        reply = out(vm, scsi.PREEMPT_AND_ABORT if case == "aborts" else scsi.PREEMPT, 0xA, 0xB, 1)
        expected = {"done": (0, None), "not done": (BUSY, None)}.get(case, (2, REFUSED))
        assert (reply.status, reply.sense_code) == expected
        assert state.changes.count(model.ACQUIRE) == (case != "not done")


def test_a_killed_daemons_command_is_not_repeated_and_nothing_overtakes_it(target, state, new_host):
    with Relay(target.ports[0].number) as relay:
        daemon, held = new_host(relay, target.add_port(), keep_alive_ms=SHORT_KEEP_ALIVE_MS), []
        with node(daemon, 1) as vm:
            register(vm, 0xA)
            wait_for_first_path(target, vm)
            target.inject(model.REGISTER, held.append)
            request = scsi.reserve_out(vm, scsi.REGISTER_AND_IGNORE, new_key=0xB)
            wait_until(lambda: held)
            relay.silence()
            target.times_out = True
            relay.refuse()
            daemon.restart(kill=True)
            vm.reconnect()
            assert request.wait().sense_code == REFUSED
            assert pr.keys(vm) == [0xA] and held[0].connection.controller.stopped_at
            assert state.changes == [model.REGISTER]


def test_a_target_that_fails_or_ignores_a_preemption_does_not_get_good(target, state, new_host):
    with node(new_host(), 1) as vm:
        hold(vm, 0xA, kind=5)
        state.keys[host_id(2)] = 0xB
        for status in (0, INTERNAL_ERROR):
            target.inject(model.ACQUIRE, status)
            assert out(vm, scsi.PREEMPT_AND_ABORT, 0xA, 0xB, 5).sense_code == REFUSED
        assert pr.keys(vm) == [0xA, 0xB]


def test_a_target_that_ignores_a_reserve_or_a_clear_does_not_get_good(target, state, new_host):
    with node(new_host(), 1) as vm:
        out(vm, scsi.REGISTER, 0, 0xA).check()

        def ignore_while_another_registers(command):
            state.keys[host_id(2)] = 0xB
            state.generation += 1
            command.answer(0)

        target.inject(model.ACQUIRE, ignore_while_another_registers)
        assert out(vm, scsi.RESERVE, 0xA, 0, 5).sense_code == REFUSED
        out(vm, scsi.RESERVE, 0xA, 0, 5).check()
        target.inject(model.RELEASE, ignore_while_another_registers)
        assert out(vm, scsi.CLEAR, 0xA).sense_code == REFUSED
        assert pr.keys(vm) == [0xA, 0xB] and state.type


def test_a_target_that_ignores_a_registration_does_not_get_good(target, new_host):
    with node(new_host(), 1) as vm:
        for key, new_key, aptpl in (0, 1, False), (1, 2, False), (2, 2, True), (2, 0, False):
            target.inject(model.REGISTER, 0)
            assert out(vm, scsi.REGISTER, key, new_key, aptpl=aptpl).sense_code == REFUSED
            out(vm, scsi.REGISTER, key, new_key, aptpl=aptpl).check()

        def hide_the_result(command):
            target.inject(model.REPORT, INTERNAL_ERROR)
            command.answer(0)

        target.inject(model.REGISTER, hide_the_result)
        assert out(vm, scsi.REGISTER, 0, 3).sense_code == REFUSED


@pytest.mark.parametrize("head", [(7, 0), (0, 0xFFFF), (0, 129)])
def test_a_malformed_report_is_an_error(target, new_host, head):
    def answer(command):
        entries = b"".join(struct.pack("<16x16s32x", host_id(n).bytes) for n in range(129))
        command.answer(data=(struct.pack("<4xBH57x", *head) + entries).ljust(command.length, b"\0"))

    with node(new_host(), 1) as vm:
        target.inject(model.REPORT, answer)
        assert vm.command("5e 00 0000000000 0400 00", data_in=1024).sense_code == REFUSED


# ---- Where the target can enforce nothing ----


@pytest.mark.parametrize("kind", ["no reservations", "split", "encrypted"])
def test_a_fence_is_refused(target, new_host, kind):
    if kind == "no reservations":
        target.namespaces[1].reservations = None
    daemon, disk = new_host(), DISK
    if kind == "split":
        disk = daemon.rpc("bdev_split_create", base_bdev=DISK, split_count=2)[0]
    elif kind == "encrypted":
        disk = keys.encrypt(daemon, DISK, bytes(range(64)))
    with node(daemon, 1, disk=disk) as vm:
        register(vm, 0xA)
        assert out(vm, scsi.RESERVE, 0xA, kind=1).sense_code == REFUSED
    daemon.stop()
    assert (
        "has no reservations" if kind == "no reservations" else "whole namespace"
    ) in daemon.log()


def test_fences_that_nvme_lacks_are_not_offered(new_host):
    with node(new_host(), 1) as vm:
        assert vm.command("16").sense_code == (5, 0x20, 0)
        assert scsi.select_page(vm, "0a0a 20 10 08 00 0000 ffff 0000").wait().sense_code == (
            5,
            0x26,
            0,
        )

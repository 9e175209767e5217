"""Rings, interrupts and kicks, and the ways in which guests set their queues up."""

import os
import random
import time

import pytest
from support.calls import wait_vacant
from support.daemon import wait_until
from support.frontend import (
    MIB,
    Connection,
    Disconnected,
    Feature,
    Message,
    Region,
    Response,
    ScsiFrontend,
    Shape,
    wait_all,
)
from support.frontend_protocol import NO_FD, u64
from support.perf import verified_load
from support.vhost import SOAK, delayed, leaving_nothing, pattern, queue_reactors, wait_served

either_notification = pytest.mark.parametrize("event_idx", [True, False], ids=["index", "flags"])


@pytest.fixture
def socket(daemon):
    return daemon.controller("vm", daemon.malloc("disk"))


def round_trip(vm, seed=0, **options):
    vm.write(8, pattern(seed), **options)
    assert vm.read(8, 8, **options) == pattern(seed)


def settle(ring):
    """Once the daemon has gone back to wanting kicks, it owes no interrupt."""
    wait_until(lambda: ring.used_index == ring.next_avail and ring.armed, "the queue to go idle")


@either_notification
def test_a_batch_costs_one_interrupt(socket, event_idx):
    with ScsiFrontend(socket, event_idx=event_idx) as vm:
        ring = vm.queues[0]
        round_trip(vm)
        settle(ring)
        before = ring.interrupts
        with vm.batch():
            reads = [vm.submit_read(8, 8) for _ in range(16)]
        settle(ring)
        assert ring.interrupts - before == 1
        assert [reply.data for reply in wait_all(reads)] == [pattern(0)] * 16


@either_notification
def test_a_polling_guest_gets_no_interrupts(socket, event_idx):
    with ScsiFrontend(socket, event_idx=event_idx, polling=True) as vm:
        ring = vm.queues[0]
        round_trip(vm)
        settle(ring)
        before = ring.interrupts
        for seed in range(10):
            round_trip(vm, seed)
        settle(ring)
        assert ring.interrupts == before


def test_the_interrupt_comes_at_the_event_index(socket):
    with ScsiFrontend(socket) as vm:
        ring = vm.queues[0]
        round_trip(vm)
        settle(ring)
        before, counts = ring.interrupts, []
        ring.avail[-1] = ring.next_used + 2
        for _ in range(4):
            vm.submit_read(0, 1)
            settle(ring)
            counts.append(ring.interrupts - before)
        assert counts == [0, 0, 1, 1]


@either_notification
def test_a_busy_queue_wants_no_kicks_and_an_idle_one_does(socket, event_idx):
    def is_polled_after_a_request():
        vm.read(0, 1)
        return not ring.armed

    with ScsiFrontend(socket, event_idx=event_idx) as vm:
        ring = vm.queues[0]
        wait_until(is_polled_after_a_request, "a busy queue to decline kicks")
        settle(ring)
        kicks = ring.kicks
        vm.read(0, 1)
        assert ring.kicks == kicks + 1


def test_the_poll_time_says_how_long_a_queue_needs_no_kick(start_daemon):
    def kicks(poll_us):
        daemon = start_daemon("--poll-time", poll_us, reactors=1)
        with ScsiFrontend(daemon.controller("vm", daemon.malloc("disk"))) as vm:
            for _ in range(10):
                vm.read(0, 1)
                time.sleep(0.02)
            return vm.queues[0].kicks

    assert kicks(1_000_000) < 5 < kicks(1)


@either_notification
def test_a_daemon_that_always_polls_is_never_kicked(start_daemon, event_idx):
    daemon = start_daemon("--always-poll", reactors=1)
    socket = daemon.controller("vm", daemon.malloc("disk"))
    with verified_load(
        "--rate",
        200,
        "--depth",
        1,
        "--span",
        "16k",
        *([] if event_idx else ["--no-event-idx"]),
        socket,
    ) as load:
        wait_served(daemon, "disk", load, 20)
        assert load.finish()["total"]["kicks"] == 0


@either_notification
@pytest.mark.parametrize("ring_size", [4, 1024])
def test_full_rings_across_the_index_wrap(socket, event_idx, ring_size):
    with ScsiFrontend(socket, event_idx=event_idx, ring_size=ring_size) as vm:
        vm.reset(base=0x10000 - ring_size - 2)
        with vm.batch():
            writes = [vm.submit_write(lba, pattern(lba, 512)) for lba in range(ring_size)]
        assert all(reply.ok for reply in wait_all(writes))
        reads = [vm.submit_read(lba, 1) for lba in range(ring_size)]
        assert [r.data for r in wait_all(reads)] == [pattern(n, 512) for n in range(ring_size)]
        vm.stop()
        assert vm.queues[0].base == ring_size - 2


def test_256_targets_are_separate_disks(daemon):
    daemon.rpc("bdev_split_create", base_bdev=daemon.malloc("disk"), split_count=256)
    socket = daemon.controller("vm", *(f"diskp{target}" for target in range(256)))
    with ScsiFrontend(socket) as vm:
        for target in range(256):
            vm.write(0, pattern(target), target=target)
        for target in range(256):
            assert vm.read(0, 8, target=target) == pattern(target)


def test_a_scan_of_absent_targets_is_answered_and_not_logged(daemon, socket):
    with ScsiFrontend(socket) as vm:
        log = daemon.log()
        for target in range(1, 256):
            reply = vm.command("12 00 00 0024 00", data_in=36, target=target)
            assert reply.response == Response.BAD_TARGET
        assert "target" not in daemon.log()[len(log) :]


@pytest.mark.threads
def test_one_disk_is_served_by_both_reactors(daemon, socket):
    with ScsiFrontend(socket, queues=4) as vm:
        assert len(set(queue_reactors(daemon, "vm"))) == 2
        wait_all([vm.submit_write(8 * queue, pattern(queue), queue=queue) for queue in range(4)])
        for queue in range(4):
            assert vm.read(0, 32, queue=queue) == b"".join(map(pattern, range(4)))


def test_queues_stay_within_their_controllers_mask(daemon):
    core = sorted(os.sched_getaffinity(0))[1]
    socket = daemon.controller("vm", daemon.malloc("disk"), cpumask=hex(1 << core))
    with ScsiFrontend(socket, queues=4) as vm:
        round_trip(vm, queue=3)
        assert queue_reactors(daemon, "vm") == [core] * 4


def test_seabios_uses_queue_2_alone_and_linux_takes_over(socket):
    bios = {"only_rings": [2], "indirect": False, "event_idx": False, "polling": True}
    with ScsiFrontend(socket, queues=2, ring_size=256, **bios) as vm:
        round_trip(vm)
        vm.stop()
        vm.only_rings = None
        vm.wanted_features |= Feature.INDIRECT | Feature.EVENT_IDX
        vm.reset()
        round_trip(vm, 1, queue=1)


def test_a_guest_parked_in_firmware_survives_restarts(daemon, socket):
    with ScsiFrontend(socket, only_rings=[2], indirect=False, event_idx=False) as vm:
        for kill in False, True:
            daemon.restart(kill)
            vm.reconnect()
            round_trip(vm)


def test_queues_that_the_guest_leaves_unused_hold_nothing_up(socket):
    with ScsiFrontend(socket, queues=16, only_rings=[0, 1, 2, 3, 17]) as vm:
        for queue in 0, 1, 15:
            round_trip(vm, queue, queue=queue)


def test_requests_posted_before_the_start_need_no_kick(socket):
    with ScsiFrontend(socket, start=False) as vm:
        write = vm.submit_write(0, pattern(0))
        os.eventfd_read(vm.queues[0].kick_fd)
        vm.start()
        assert write.wait().ok


def test_a_queue_with_no_eventfds_is_polled(socket):
    with ScsiFrontend(socket, polling=True) as vm:
        ring = vm.queues[0]
        ring.kick = lambda: None
        for message in Message.SET_VRING_CALL, Message.SET_VRING_KICK:
            vm.connection.send_acknowledged(message, u64(ring.index | NO_FD))
        round_trip(vm)


def test_a_new_call_eventfd_is_signalled_for_what_the_old_one_got(socket):
    with ScsiFrontend(socket) as vm:
        ring = vm.queues[0]
        vm.submit_read(0, 1)
        settle(ring)
        old_fd, ring.call_fd = ring.call_fd, os.eventfd(0, os.EFD_NONBLOCK)
        os.close(old_fd)
        before = ring.interrupts
        vm.connection.send(Message.SET_VRING_CALL, u64(ring.index), [ring.call_fd])
        wait_until(lambda: ring.interrupts > before, "an interrupt")
        round_trip(vm)


@pytest.mark.soak
@either_notification
def test_no_kick_or_interrupt_is_lost_as_the_front_end_changes_things(start_daemon, event_idx):
    """The reactor sleeps at once, and each change races with requests that are on their way."""
    daemon, chance = start_daemon("--poll-time", 1), random.Random(7)
    socket = daemon.controller("vm", delayed(daemon, daemon.malloc("disk"), 0, 200))

    def new_call_fd():
        old_fd, ring.call_fd = ring.call_fd, os.eventfd(0, os.EFD_NONBLOCK)
        os.close(old_fd)
        vm.connection.send(Message.SET_VRING_CALL, u64(ring.index), [ring.call_fd])

    def firmware_or_linux():
        wait_all(reads)
        vm.stop()
        vm.only_rings = chance.choice([None, [ring.index]])
        vm.reset(chance.choice([0, 0xFFFF]))

    with ScsiFrontend(socket, event_idx=event_idx, regions=[(0, MIB)]) as vm:
        ring = vm.queues[0]
        changes = [
            [new_call_fd],
            [firmware_or_linux],
            [vm.send_features],
            [vm.stop, vm.start],
            [lambda: vm.send_enable(False), lambda: vm.send_enable(True)],
        ]
        for _ in range(10_000 if SOAK else 60):
            reads = []
            for step in chance.choice(changes):
                reads += [vm.submit_read(0, 1) for _ in range(chance.randrange(3))]
                step()
            reads += [vm.submit_read(0, 1) for _ in range(chance.randrange(2))]
            assert all(reply.ok for reply in wait_all(reads))


def test_a_stopped_queue_is_left_alone(socket):
    with ScsiFrontend(socket) as vm:
        round_trip(vm)
        vm.stop()
        assert vm.queues[0].base == 2
        read = vm.submit_read(8, 8)
        vm.queues[0].kick()
        for _ in range(20):
            vm.connection.synchronise()
        assert not read.done()
        vm.start()
        assert read.wait().data == pattern(0)


def test_a_second_connection_is_closed(socket):
    with ScsiFrontend(socket) as vm:
        with Connection.open(socket) as second, pytest.raises(Disconnected):
            second.synchronise()
        round_trip(vm)


@pytest.mark.soak
@pytest.mark.threads
def test_killed_vms_and_reboots_under_load_leave_nothing_behind(daemon):
    socket = daemon.controller("vm", delayed(daemon, daemon.malloc("disk"), 300, 3000))
    with leaving_nothing(daemon):
        for seed in range(200 if SOAK else 10):
            with ScsiFrontend(socket, queues=2) as vm:
                vm.start_logging()
                for _ in range(2):
                    vm.reset()
                    round_trip(vm, seed)
                    for lba in range(16, 48):
                        vm.submit_write(lba, bytes(512), queue=lba % 2)
            wait_vacant(daemon, "vm")


def test_a_vm_may_connect_as_soon_as_the_last_one_has_closed(socket):
    for seed in range(30):
        with ScsiFrontend(socket) as vm:
            round_trip(vm, seed)


# ---- Guest memory ----


@pytest.mark.parametrize("count, mem_slots", [(8, False), (34, True)], ids=["table", "slots"])
def test_buffers_in_many_regions_and_across_them(socket, count, mem_slots):
    sizes = [8 * MIB] + [MIB + 4096 * n for n in range(count - 1)]
    addresses = [(1 << 32) + sum(sizes[:n]) for n in range(count)]
    regions = [Region(*place, offset=8192) for place in zip(addresses, sizes, strict=True)]
    with ScsiFrontend(socket, regions=regions, mem_slots=mem_slots) as vm:
        for border in addresses[1:]:
            round_trip(vm, border, shape=Shape(address=border - 4096, offset=3000))
        vm.write(0, pattern(1, 3 * MIB), shape=Shape(address=addresses[2]))
        assert vm.read(0, 6144, shape=Shape(address=addresses[3])) == pattern(1, 3 * MIB)


def test_buffers_on_both_sides_of_4_gib_and_across_it(socket):
    border = 1 << 32
    regions = [Region(0, 8 * MIB), Region(border - MIB, 2 * MIB), Region(2 * border, MIB)]
    with ScsiFrontend(socket, regions=regions) as vm:
        for seed, page in enumerate([border - 4096, 2 * border, border, border - 8192] * 2):
            round_trip(vm, seed, shape=Shape(address=page, offset=3000))


@pytest.mark.threads
@pytest.mark.parametrize("mem_slots", [False, True], ids=["table", "slots"])
def test_memory_comes_and_goes_under_requests(daemon, mem_slots):
    disk = delayed(daemon, daemon.malloc("disk"), 3000, 6000)
    with ScsiFrontend(daemon.controller("vm", disk), queues=2, mem_slots=mem_slots) as vm:
        round_trip(vm)
        with leaving_nothing(daemon):
            for seed in range(10):
                with vm.batch():
                    reads = [vm.submit_read(8, 8, queue=n % 2) for n in range(16)]
                if seed % 2:
                    vm.memory.regions.pop().close()
                else:
                    vm.memory.regions.append(Region(1 << 32, 2 * MIB))
                vm.send_memory_table()
                assert [reply.data for reply in wait_all(reads)] == [pattern(seed)] * 16
                newest = vm.memory.regions[-1]
                round_trip(vm, seed + 1, shape=Shape(address=newest.address + newest.size - MIB))

"""Sleeping, moving queues, taking turns, rate limits and coalescing."""

import itertools
import os
import time

import pytest
from support.calls import in_flight, limit
from support.daemon import frozen, wait_until
from support.frontend import MIB, ScsiFrontend, Tmf, wait_all
from support.perf import Perf, run_perf, verified_load
from support.vhost import SOAK, delayed, hanging, null_disk, pattern, queue_reactors, wait_served

SLEEPING = "--completion", "sleep", "--warmup", 0


def all_asleep(daemon):
    return all(each["in_interrupt"] for each in daemon.rpc("framework_get_reactors")["reactors"])


# ---- Sleep ----


def test_reactors_sleep_beside_idle_vms_and_wake_for_each(daemon):
    socket = daemon.controller("vm", daemon.malloc("disk"))
    with ScsiFrontend(socket, queues=4) as vm:
        for queue in range(4):
            wait_until(lambda: all_asleep(daemon), "the reactors to sleep")
            vm.write(0, pattern(queue), queue=queue)
        wait_until(lambda: all_asleep(daemon), "the reactors to sleep")
        vm.tmf(Tmf.QUERY_TASK_SET)


@pytest.mark.soak
@pytest.mark.parametrize("flags", [[], ["--no-event-idx"]], ids=["index", "flags"])
def test_no_request_is_missed_as_the_reactor_falls_asleep(start_daemon, flags):
    """A queue is armed 50 us after its last request, so the next is aimed at that moment."""
    daemon = start_daemon("--poll-time", 50, reactors=1)
    socket = daemon.controller("vm", null_disk(daemon, "disk"))
    load = (
        "--depth",
        1,
        "--warmup",
        0,
        "--time",
        10 if SOAK else 0.15,
        "--cpus",
        max(os.sched_getaffinity(0)),
    )
    kicks = 0
    for interval_ns in 50_000, 50_050, 50_100, 50_200, 50_400, 100_000:
        kicks += run_perf(*load, *flags, "--rate", 1e9 / interval_ns, socket)["total"]["kicks"]
    assert kicks


@pytest.mark.threads
@pytest.mark.parametrize("flags", [[], ["--no-event-idx"]], ids=["index", "flags"])
def test_no_interrupt_is_missed_as_the_guest_falls_asleep(daemon, flags):
    socket = daemon.controller("vm", null_disk(daemon, "disk"))
    for depth in 1, 3:
        with Perf("--time", 0, "--depth", depth, *SLEEPING, *flags, socket) as load:
            wait_served(daemon, "disk", load, 5000)
            assert load.finish()["total"]["interrupts"]


# ---- Balance and turns ----


def keep_busy(vm, queues):
    """Starts WRITE SAMEs that take the reactor far longer than the rest of a round takes us."""
    fill, block = "93 00 0000000000001000 00010000 00 00", pattern(0, 512)
    return [vm.submit(fill, data_out=block, queue=q) for q in queues * 16]


def pair_on_one_reactor(daemon):
    placed = queue_reactors(daemon, "vm")
    return [q for q in range(3) if placed.count(placed[q]) >= 2][:2]


def work_until_parted(daemon, vm, pair):
    """Only the first has a backlog, so the second drains in time on a machine of any speed."""

    def work_and_look():
        # So much that the balancer, which goes by bytes, finds either queue worth moving.
        data = {q: pattern(next(seeds), 65536) for q in pair}
        writes = [vm.submit_write(128 * q, data[q], queue=q) for q in pair]
        writes += keep_busy(vm, pair[:1])
        assert all(reply.ok for reply in wait_all(writes))
        assert all(vm.read(128 * q, 128, queue=q) == data[q] for q in pair)
        placed = queue_reactors(daemon, "vm")
        return placed[pair[0]] != placed[pair[1]]

    seeds = itertools.count()
    wait_until(work_and_look, "a queue to move")
    work_and_look()


@pytest.mark.threads
def test_busy_queues_on_one_reactor_are_parted_as_they_run(daemon):
    with ScsiFrontend(daemon.controller("vm", daemon.malloc("disk", 64)), queues=3) as vm:
        work_until_parted(daemon, vm, pair_on_one_reactor(daemon))


@pytest.mark.threads
def test_a_queue_that_cannot_drain_lets_another_move(daemon):
    slow = delayed(daemon, daemon.malloc("hung"))
    socket = daemon.controller("vm", daemon.malloc("disk", 64), slow)
    with ScsiFrontend(socket, queues=3) as vm, hanging(daemon, slow):
        pair = pair_on_one_reactor(daemon)
        held = vm.submit_read(0, 1, target=1, queue=pair[0])
        work_until_parted(daemon, vm, pair)
        assert not held.done()


def test_a_queue_that_cannot_drain_for_a_move_goes_on_serving(daemon):
    slow = delayed(daemon, daemon.malloc("hung"))
    socket = daemon.controller("vm", daemon.malloc("disk", 64), slow)
    with ScsiFrontend(socket, queues=3) as vm, hanging(daemon, slow):
        placed = queue_reactors(daemon, "vm")
        pair = pair_on_one_reactor(daemon)
        held = [vm.submit_read(0, 1, target=1, queue=q) for q in pair]
        three_balancing_periods = time.monotonic() + 1.6
        while time.monotonic() < three_balancing_periods:
            assert all(reply.ok for reply in wait_all(keep_busy(vm, pair)))
        assert queue_reactors(daemon, "vm") == placed
        assert not any(read.done() for read in held)


@pytest.mark.parametrize("blocks, most_ahead", [(8, 32), (2048, 2)], ids=["deep", "large"])
def test_a_full_queue_does_not_keep_another_waiting(start_daemon, blocks, most_ahead):
    """Both queues are filled while the daemon is stopped. The disk shows the order of service."""
    daemon = start_daemon(reactors=1)
    with ScsiFrontend(daemon.controller("vm", daemon.malloc("disk")), queues=2) as vm:
        flood_count = 128 if blocks == 8 else 32
        vm.read(0, 1)
        wait_until(lambda: all_asleep(daemon), "the reactor to sleep")
        with frozen(daemon.process):
            flood = [vm.submit_write(0, bytes([n + 1]) * 512 * blocks) for n in range(flood_count)]
            read = vm.submit_read(0, 1, queue=1)
        assert read.wait().data[0] <= most_ahead
        assert all(reply.ok for reply in wait_all(flood))


# ---- Rate limits. A slow machine can only be under a limit, so only the excess is checked. ----


def assert_takes(seconds, submit, count):
    """Less a little, as a limit lets a guest make up for 10 ms."""
    start = time.monotonic()
    assert all(reply.ok for reply in wait_all([submit(n) for n in range(count)]))
    assert time.monotonic() - start > 0.85 * seconds


@pytest.mark.threads
def test_a_limit_holds_across_reactors(daemon):
    with ScsiFrontend(daemon.controller("vm", null_disk(daemon, "disk")), queues=2) as vm:
        assert len(set(queue_reactors(daemon, "vm"))) == 2
        limit(daemon, "disk", rw_ios_per_sec=1000)
        assert_takes(0.2, lambda n: vm.submit_read(0, 1, queue=n % 2), 200)


@pytest.mark.threads
def test_a_group_shares_one_budget(daemon):
    disks = [null_disk(daemon, name) for name in "abc"]
    with ScsiFrontend(daemon.controller("vm", *disks), queues=2) as vm:
        for disk in disks:
            limit(daemon, disk, group="tenant", rw_ios_per_sec=1000)
        assert_takes(0.2, lambda n: vm.submit_read(0, 1, target=n % 3, queue=n % 2), 200)


@pytest.mark.parametrize("rate", ["rw", "r", "w"])
def test_bandwidth_limits(daemon, rate):
    with ScsiFrontend(daemon.controller("vm", null_disk(daemon, "disk"))) as vm:

        def read(_):
            return vm.submit_read(0, 128)

        def write(_):
            return vm.submit_write(0, bytes(65536))

        def both(n):
            return write(n) if n % 2 else read(n)

        limit(daemon, "disk", **{f"{rate}_mbytes_per_sec": 10})
        assert_takes(0.2, {"rw": both, "r": read, "w": write}[rate], 32)


def test_the_other_direction_is_not_held_back(daemon):
    with ScsiFrontend(daemon.controller("vm", null_disk(daemon, "disk"))) as vm:
        limit(daemon, "disk", w_mbytes_per_sec=1)
        writes = [vm.submit_write(0, bytes(32 * MIB)) for _ in range(3)]
        vm.read(0, 8)
        assert not writes[-1].done()


@pytest.mark.parametrize("paused", [False, True])
def test_held_requests_go_when_the_limit_is_lifted(daemon, paused):
    """At the limit these reads would take over two minutes."""
    with ScsiFrontend(daemon.controller("vm", null_disk(daemon, "disk"))) as vm:
        limit(daemon, "disk", rw_ios_per_sec=1)
        reads = [vm.submit_read(0, 1) for _ in range(128)]
        wait_until(lambda: in_flight(daemon, "vm") + vm.queues[0].used_index >= 128, "the reads")
        assert not reads[-1].done()
        if paused:
            vm.stop()
            vm.start()
            assert not reads[-1].done()
        limit(daemon, "disk", rw_ios_per_sec=0)
        assert all(reply.ok for reply in wait_all(reads))


@pytest.mark.threads
def test_limits_change_under_load(daemon):
    socket = daemon.controller("vm", daemon.malloc("disk"))
    with verified_load("--queues", 2, socket) as load:
        for step, iops in enumerate([1000, 0, 50_000, 2000, 1_000_000, 0] * 2):
            limit(daemon, "disk", rw_ios_per_sec=iops, group="tenant" if step % 4 else "")
            wait_served(daemon, "disk", load, 20)
        assert load.finish()["total"]["verified_reads"]


# ---- Coalescing ----


def coalesce(daemon, delay_us, threshold):
    daemon.rpc(
        "vhost_controller_set_coalescing",
        ctrlr="vm",
        delay_base_us=delay_us,
        iops_threshold=threshold,
    )


def interrupts_under(daemon, depth):
    """A guest that watches its ring, and wants an interrupt for all that it finds there."""
    flags = "--time", 0, "--warmup", 0.05, "--no-event-idx", "--depth", depth
    with Perf(*flags, daemon.socket("vm")) as load:
        wait_served(daemon, "disk", load, 5000 * depth)
        return load.finish()["total"]


def test_coalescing_spaces_interrupts_but_not_at_depth_1_or_below_its_threshold(start_daemon):
    daemon = start_daemon(reactors=1)
    daemon.controller("vm", null_disk(daemon, "disk"))
    coalesce(daemon, 5000, 100)
    deep = interrupts_under(daemon, 64)
    assert 0 < deep["interrupts"] < deep["requests"] / 64
    alone = interrupts_under(daemon, 1)
    assert alone["interrupts"] >= alone["requests"] - 2
    coalesce(daemon, 5000, 1_000_000_000)
    calm = interrupts_under(daemon, 64)
    assert calm["interrupts"] >= calm["requests"] / 64 - 2


def test_a_guest_that_sleeps_gets_its_held_interrupts(daemon):
    socket = daemon.controller("vm", daemon.malloc("disk"))
    coalesce(daemon, 1000, 100)
    with verified_load(socket) as load:
        wait_served(daemon, "disk", load, 5000)
        assert load.finish()["total"]["verified_reads"]

"""Every request completes exactly once, whenever the daemon dies."""

import os
import random
import signal
import time

import pytest
from support.calls import set_delay
from support.frontend import BlkFrontend, Disconnected, ScsiFrontend, Tmf, wait_all
from support.perf import verified_load
from support.vhost import FOREVER_US, SOAK, delayed, file_disk, pattern, wait_in_flight, wait_served


def serve_two_files(daemon, folder):
    """Target 0 can be made to hang, and target 1 cannot. A restart ends the hang."""
    slow = delayed(daemon, file_disk(daemon, "a", folder / "a", shared=True))
    socket = daemon.controller("vm", slow, file_disk(daemon, "b", folder / "b", shared=True))
    daemon.config = daemon.save_config()
    return socket


def crash_and_restart(daemon, vm):
    daemon.kill()
    daemon.start()
    vm.reconnect()


def assert_nothing_is_left(vm):
    vm.stop()
    for ring in vm.queues:
        ring.reap()
        assert (ring.outstanding, ring.base) == ({}, ring.next_avail)


@pytest.mark.parametrize("base", [0, 0xFFF8], ids=["from-0", "across-the-wrap"])
def test_only_unfinished_requests_are_replayed(daemon, tmp_path, base):
    with ScsiFrontend(serve_two_files(daemon, tmp_path), queues=2) as vm:
        vm.reset(base)
        set_delay(daemon, "slow-a", FOREVER_US)
        writes = [
            vm.submit_write(8 * n, pattern(n), target=n % 2, queue=n // 16) for n in range(32)
        ]
        assert all(reply.ok for reply in wait_all(writes[1::2]))
        wait_in_flight(daemon, "vm", 16)
        daemon.kill()
        with pytest.raises(Disconnected):
            writes[0].wait()
        writes.append(vm.submit_write(8 * 32, pattern(32)))
        daemon.start()
        vm.reconnect()

        assert all(reply.ok for reply in wait_all(writes))
        for n in range(33):
            assert vm.read(8 * n, 8, target=n % 2) == pattern(n)
        assert_nothing_is_left(vm)


def test_requests_are_replayed_in_their_order_after_a_second_crash(daemon, tmp_path):
    socket = serve_two_files(daemon, tmp_path)
    set_delay(daemon, "slow-a", FOREVER_US)
    daemon.config = daemon.save_config()
    with ScsiFrontend(socket, ring_size=8) as vm:
        for _ in range(6):
            vm.read(0, 1, target=1)
        reads = [vm.submit_read(0, 1) for _ in range(3)]
        wait_in_flight(daemon, "vm", 3)
        crash_and_restart(daemon, vm)
        reads += [vm.submit_read(0, 1) for _ in range(3)]
        wait_in_flight(daemon, "vm", 6)

        # A RAM disk completes in the order of submission.
        daemon.kill()
        daemon.config = None
        daemon.start().controller("vm", daemon.malloc("disk"))
        vm.reconnect()
        assert all(reply.ok for reply in wait_all(reads))
        assert [read.head for read in reads] == [6, 7, 0, 1, 2, 3]
        assert [read.order for read in reads] == [7, 8, 9, 10, 11, 12]
        assert_nothing_is_left(vm)


@pytest.mark.parametrize("before", [0, 1, 5])
def test_a_kill_before_the_first_completion_after_a_migration(start_daemon, tmp_path, before):
    source, destination = start_daemon(), start_daemon()
    with ScsiFrontend(serve_two_files(source, tmp_path), ring_size=4) as vm:
        for _ in range(before):
            vm.read(0, 1)
        vm.migrate(serve_two_files(destination, tmp_path))
        set_delay(destination, "slow-a", FOREVER_US)
        writes = [vm.submit_write(8 * n, pattern(n)) for n in range(4)]
        wait_in_flight(destination, "vm", 4)
        crash_and_restart(destination, vm)
        assert all(reply.ok for reply in wait_all(writes))
        assert vm.read(0, 32) == b"".join(map(pattern, range(4)))
        assert_nothing_is_left(vm)


def test_a_pause_between_crashes_replays_nothing_twice(daemon, tmp_path):
    with ScsiFrontend(serve_two_files(daemon, tmp_path)) as vm:
        set_delay(daemon, "slow-a", FOREVER_US)
        read = vm.submit_read(0, 1)
        wait_in_flight(daemon, "vm", 1)
        crash_and_restart(daemon, vm)
        assert read.wait().ok
        vm.stop()
        vm.start()
        crash_and_restart(daemon, vm)
        vm.read(0, 1)
        assert_nothing_is_left(vm)


def test_sigterm_finishes_what_is_in_flight(daemon, tmp_path):
    with ScsiFrontend(serve_two_files(daemon, tmp_path), inflight=False) as vm:
        set_delay(daemon, "slow-a", 200_000)
        writes = [vm.submit_write(8 * n, pattern(n)) for n in range(8)]
        vm.read(0, 1, target=1)
        daemon.stop()
        assert all(reply.ok for reply in wait_all(writes))
    assert (tmp_path / "a").read_bytes()[: 8 * 4096] == b"".join(map(pattern, range(8)))


def test_sigterm_hangs_up_only_after_the_last_completion(daemon, tmp_path):
    """QEMU stops reading the dirty log as soon as it sees the hang-up."""
    with ScsiFrontend(serve_two_files(daemon, tmp_path)) as vm:
        set_delay(daemon, "slow-a", 500_000)
        read = vm.submit_read(0, 8)
        vm.read(0, 1, target=1)
        os.kill(daemon.pid, signal.SIGTERM)
        vm.connection.wait_closed()
        assert read.done()


def test_a_replayed_abort_covers_the_replayed_write(daemon, tmp_path):
    socket = serve_two_files(daemon, tmp_path)
    set_delay(daemon, "slow-a", FOREVER_US)
    daemon.config = daemon.save_config()
    with ScsiFrontend(socket, queues=32) as vm:
        write = vm.submit_write(0, pattern(1), queue=31)
        wait_in_flight(daemon, "vm", 1)
        abort = vm.submit_tmf(Tmf.ABORT_TASK, tag=write.tag)
        wait_in_flight(daemon, "vm", 2)
        crash_and_restart(daemon, vm)
        vm.read(0, 1, target=1)
        assert not abort.done()
        set_delay(daemon, "slow-a", 0)
        abort.wait()
        assert write.done()


def test_blk_requests_are_replayed(daemon, tmp_path):
    disk = delayed(daemon, file_disk(daemon, "disk", tmp_path / "disk"))
    daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=disk)
    daemon.config = daemon.save_config()
    with BlkFrontend(daemon.socket("vm"), queues=2) as vm:
        set_delay(daemon, disk, FOREVER_US)
        writes = [vm.submit_write(8 * n, pattern(n), queue=n % 2) for n in range(8)]
        wait_in_flight(daemon, "vm", 8)
        crash_and_restart(daemon, vm)
        assert all(reply.ok for reply in wait_all(writes))
        assert vm.read(0, 64) == b"".join(map(pattern, range(8)))
        assert_nothing_is_left(vm)


@pytest.mark.soak
@pytest.mark.timeout(0 if SOAK else 300)
@pytest.mark.parametrize("seed", range(10 if SOAK else 1))
def test_kills_at_random_points(start_daemon, tmp_path, seed):
    """One VM's completions are out of order, and a null disk keeps a reactor in the ring code."""
    kills, chance = 1000 if SOAK else 12, random.Random(seed)
    daemon = start_daemon("--poll-time", 100)
    slow = delayed(daemon, file_disk(daemon, "a", tmp_path / "a"), 200, 5000)
    scsi = daemon.controller("scsi", slow, file_disk(daemon, "b", tmp_path / "b", "aio"))
    daemon.rpc(
        "vhost_create_blk_controller", ctrlr="blk", dev_name=file_disk(daemon, "c", tmp_path / "c")
    )
    null = daemon.rpc("bdev_null_create", name="null", num_blocks=2048, block_size=512)
    jobs = [
        *("--reconnect", "--queues", 2, "--targets", "0-1", scsi),
        *("--and", "--span", "1m", "--prefill", "--verify", "--writes", 50, daemon.socket("blk")),
        *("--and", "--depth", 128, daemon.controller("null", null)),
    ]
    daemon.config = daemon.save_config()
    start_s = 0.1
    with verified_load(*jobs) as load:
        for _ in range(kills):
            for disk in slow, "c", null:
                wait_served(daemon, disk, load)
            time.sleep(chance.uniform(0, 0.003))
            daemon.stop() if chance.random() < 0.1 else daemon.kill()
            if chance.random() < 0.3:
                # Also while it starts, takes the connections, or replays.
                daemon.spawn()
                time.sleep(chance.uniform(0, start_s))
                daemon.kill()
            began = time.monotonic()
            daemon.start()
            start_s = 1.2 * (time.monotonic() - began)
        wait_served(daemon, slow, load)
        report = load.finish()
    assert all(vm["inflight"] and vm["reconnects"] for vm in report["sockets"])
    assert all(vm["verified_reads"] for vm in report["sockets"][:2])

"""Other front ends than QEMU, as the test front end plays them, and every way to leave."""

import os
import struct

import pytest
from support.calls import iostat, wait_vacant
from support.daemon import wait_until
from support.frontend import MIB, PAGE, BlkFrontend, Message, ScsiFrontend, Shape, wait_all
from support.frontend_memory import pages_of
from support.frontend_protocol import Refused
from support.frontend_vmms import (
    CloudHypervisor,
    CrosvmBlk,
    CrosvmScsi,
    Firecracker,
    Libblkio,
    OldCloudHypervisor,
)
from support.usage import anonymous_kib
from support.vhost import blk_controller, delayed, file_disk, hanging, pattern, wait_in_flight

CLOUD_HYPERVISORS = [CloudHypervisor, OldCloudHypervisor]
FRONT_ENDS = [*CLOUD_HYPERVISORS, CrosvmBlk, CrosvmScsi, Firecracker, Libblkio]


def serve(daemon, front_end, disk):
    is_scsi = issubclass(front_end, ScsiFrontend)
    return daemon.controller("vm", disk) if is_scsi else blk_controller(daemon, disk)


def flushes(daemon):
    return iostat(daemon)["num_flush_ops"]


@pytest.fixture
def two_hosts(start_daemon, tmp_path):
    daemons = start_daemon(), start_daemon()
    for daemon in daemons:
        file_disk(daemon, "disk", tmp_path / "file", shared=True)
    return daemons


@pytest.mark.parametrize("front_end", [*FRONT_ENDS, BlkFrontend, ScsiFrontend])
def test_it_attaches_and_its_disk_is_flushed_when_it_is_killed(daemon, tmp_path, front_end):
    with front_end(serve(daemon, front_end, file_disk(daemon, "disk", tmp_path / "file"))) as vm:
        wait_all([vm.submit_write(8 * n, pattern(n)) for n in range(16)])
        assert vm.read(0, 128) == b"".join(map(pattern, range(16)))
        before = flushes(daemon)
    wait_vacant(daemon, "vm")
    assert flushes(daemon) == before + 1
    assert "error:" not in daemon.log() and "warning:" not in daemon.log()


def test_disabling_the_last_queue_is_acknowledged_only_after_a_flush(daemon, tmp_path):
    socket = blk_controller(daemon, file_disk(daemon, "disk", tmp_path / "file"))
    with CloudHypervisor(socket, queues=2) as vm:
        before = flushes(daemon)
        for pauses in 1, 2:
            vm.write(0, pattern(pauses))
            vm.pause()
            assert flushes(daemon) == before + pauses
            vm.resume()


@pytest.mark.parametrize("front_end", [*CLOUD_HYPERVISORS, CrosvmBlk, CrosvmScsi])
def test_its_guest_reboots(daemon, front_end):
    with front_end(serve(daemon, front_end, daemon.malloc("disk")), queues=2) as vm:
        vm.write(0, pattern(0))
        vm.reset()
        assert vm.read(0, 8, queue=1) == pattern(0)


@pytest.mark.parametrize("front_end", CLOUD_HYPERVISORS)
def test_cloud_hypervisor_migrates_with_requests_that_nobody_has_taken(two_hosts, front_end):
    sockets = [blk_controller(daemon, "disk") for daemon in two_hosts]
    with front_end(sockets[0], queues=2) as vm:
        assert vm.sectors == 32768
        for trip in 1, 2:
            vm.start_logging()
            read = vm.submit_read(0, 8)
            assert read.wait().ok
            assert vm.renew_log() >= pages_of(*read.writable[0].segments[0])
            writes = [vm.submit_write(8 * n, pattern(trip + n), queue=n % 2) for n in range(8)]
            vm.pause()
            writes += [vm.submit_write(8 * n, pattern(trip + n), queue=n % 2) for n in range(8, 16)]
            vm.migrate_out()
            assert not any(write.done() for write in writes[8:])
            vm.migrate_in(sockets[trip % 2])
            assert all(write.wait(20).ok for write in writes)
            assert vm.read(0, 128) == b"".join(pattern(trip + n) for n in range(16))


def test_cloud_hypervisor_goes_on_after_the_daemon_is_killed(daemon, tmp_path):
    disk = delayed(daemon, file_disk(daemon, "disk", tmp_path / "file"))
    with CloudHypervisor(blk_controller(daemon, disk)) as vm:
        daemon.config = daemon.save_config()
        with hanging(daemon, disk):
            writes = [vm.submit_write(0, pattern(0))]
            wait_in_flight(daemon, "vm", 1)
            daemon.kill()
        writes.append(vm.submit_write(8, pattern(1)))
        daemon.start()
        vm.reconnect()
        assert all(reply.ok for reply in wait_all(writes))
        assert vm.read(0, 16) == pattern(0) + pattern(1)


def test_cloud_hypervisor_sends_many_regions_in_one_table(daemon):
    regions = [(0, 8 * MIB), *((n << 30, MIB) for n in range(1, 32))]
    with CloudHypervisor(blk_controller(daemon, daemon.malloc("disk")), regions=regions) as vm:
        vm.write(0, pattern(0), shape=Shape(address=(31 << 30) + PAGE))
        assert vm.read(0, 8) == pattern(0)


@pytest.mark.parametrize("front_end", [CrosvmBlk, CrosvmScsi])
def test_crosvm_moves_by_a_snapshot(two_hosts, front_end):
    sockets = [serve(daemon, front_end, "disk") for daemon in two_hosts]
    with front_end(sockets[0]) as vm:
        writes = [vm.submit_write(8 * n, pattern(n)) for n in range(32)]
        vm.migrate(sockets[1])
        assert all(reply.ok for reply in wait_all(writes))
        assert vm.read(0, 256) == b"".join(map(pattern, range(32)))


def test_the_saved_state_is_empty_and_another_back_ends_is_refused(daemon):
    with CrosvmBlk(blk_controller(daemon, daemon.malloc("disk")), start=False) as vm:
        assert vm.save_state() == b""
        with pytest.raises(Refused):
            vm.load_state(b"{}")
        vm.load_state(b"")


def test_the_largest_rings_cost_little_memory(daemon):
    socket = blk_controller(daemon, daemon.malloc("disk"))
    with CrosvmBlk(socket, queues=32, start=False) as vm:
        before = anonymous_kib(daemon.pid)
        vm.start()
        for queue in range(32):
            vm.read(0, 8, queue=queue)
        assert (anonymous_kib(daemon.pid) - before) / 32 < 256


def test_a_ring_deeper_than_the_daemons_limit_is_served_in_turn(daemon):
    disk = delayed(daemon, daemon.malloc("disk"))
    with CrosvmBlk(blk_controller(daemon, disk), regions=[(0, 256 * MIB)]) as vm:
        with hanging(daemon, disk):
            with vm.batch():
                reads = [vm.submit_read(0, 1) for _ in range(4200)]
            wait_in_flight(daemon, "vm", 4096)
        assert all(reply.ok for reply in wait_all(reads))


def test_a_guest_under_crosvm_may_touch_any_of_its_configuration(daemon):
    with CrosvmBlk(blk_controller(daemon, daemon.malloc("disk"))) as vm:
        assert vm.read_config(20, 4) == struct.pack("<I", 512)
        assert vm.read_config(250, 8) + vm.read_config(4092, 4) == bytes(12)
        assert vm.read_config(0, 4084)[:8] == struct.pack("<Q", 32768)
        vm.write_config(0, b"\xff" * 4)
        vm.write_config(8000, b"\1")
        assert vm.config().sectors == 32768
        vm.read(0, 8)


def test_configuration_that_cannot_be_read_or_written_gets_a_failure_reply(daemon):
    with BlkFrontend(blk_controller(daemon, daemon.malloc("disk"))) as vm:
        for offset in 4090, 2**32 - 4:
            request = struct.pack("<III8x", offset, 8, 0)
            assert vm.connection.ask(Message.GET_CONFIG, request) == (b"", [])
        with pytest.raises(Refused):
            vm.connection.send_acknowledged(Message.SET_CONFIG, struct.pack("<IIIB", 32, 1, 0, 1))
        vm.read(0, 8)


def test_crosvm_asks_for_the_configuration_of_scsi(daemon):
    with CrosvmScsi(daemon.controller("vm", daemon.malloc("disk"))) as vm:
        queues, *limits = struct.unpack("<7IHHI", vm.read_config(0, 36))
        assert queues + 2 == vm.max_rings
        assert limits == [126, 0xFFFF, 128, 16, 96, 32, 0, 255, 16383]
        vm.write_config(20, struct.pack("<II", 96, 32))  # as Linux does
        vm.read(0, 8)
        vm.hang_up()
    wait_until(lambda: "disconnected" in daemon.log(), "the log")
    assert "warning:" not in daemon.log()


@pytest.mark.parametrize("writeback", [False, True])
def test_firecracker_rereads_the_size_when_it_is_told_to(daemon, tmp_path, writeback):
    socket = blk_controller(daemon, file_disk(daemon, "disk", tmp_path / "file"))
    with Firecracker(socket, writeback) as vm:
        os.truncate(tmp_path / "file", 32 * MIB)
        daemon.rpc("bdev_uring_rescan", name="disk")
        assert vm.config().sectors == 65536
        vm.write(65528, pattern(0))


def test_the_log_says_why_large_blocks_do_not_suit_firecracker(daemon):
    with Firecracker(blk_controller(daemon, daemon.malloc("disk", block_size=4096))) as vm:
        wait_until(lambda: "Give it a disk with 512-byte blocks" in daemon.log(), "the cure", 20)
        vm.write(8, pattern(0))
        assert not vm.submit_write(9, bytes(512)).wait().ok
        assert vm.read(8, 8) == pattern(0)
    wait_until(lambda: "not of whole blocks" in daemon.log(), "the cause")
    assert "malformed" not in daemon.log()

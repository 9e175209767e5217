"""vhost-user-blk."""

import os

import pytest
from support.daemon import RpcError
from support.frontend import MIB, POISON, BlkFeature, BlkFrontend, BlkType, wait_all
from support.vhost import blk_controller, file_disk, pattern

IO_ERROR, UNSUPPORTED = 1, 2
MAY_UNMAP = 1


def serve(daemon, disk, **params):
    return blk_controller(daemon, disk, f"vm-{disk}", **params)


@pytest.mark.threads
def test_several_queues_on_a_disk_of_large_blocks(daemon):
    disk = daemon.malloc("disk", block_size=4096, physical_block_size=16384)
    with BlkFrontend(serve(daemon, disk), queues=4) as vm:
        config = vm.config()
        assert (config.sectors, config.block_size) == (32768, 4096)
        assert config.physical_block_exponent == 2
        assert config.queues >= 4 and vm.features & BlkFeature.MQ
        wait_all([vm.submit_write(8 * queue, pattern(queue), queue=queue) for queue in range(4)])
        read = vm.submit_read(0, 32, queue=3)
        assert read.wait().data == b"".join(map(pattern, range(4)))
        assert read.used_bytes == 16385


def test_requests_that_miss_the_blocks_fail_and_move_nothing(daemon):
    with BlkFrontend(serve(daemon, daemon.malloc("disk", block_size=4096))) as vm:
        for sector, sectors in (1, 8), (0, 1), (32760, 16), (32768, 8), (2**64 - 8, 16), (2**55, 8):
            read = vm.submit_read(sector, sectors).wait()
            assert (read.status, read.data) == (IO_ERROR, POISON * 512 * sectors)
            assert vm.submit_write(sector, pattern(0, 512 * sectors)).wait().status == IO_ERROR
        assert vm.read(0, 16) == vm.read(32752, 16) == bytes(8192)
        assert vm.command(99).status == UNSUPPORTED


def test_a_flush_reaches_the_device(daemon, tmp_path):
    daemon.rpc("bdev_error_create", base_name=file_disk(daemon, "file", tmp_path / "file"))
    with BlkFrontend(serve(daemon, "EE_file")) as vm:
        assert vm.features & BlkFeature.FLUSH
        daemon.rpc("bdev_error_inject_error", name="EE_file", io_type="flush", error_type="failure")
        assert vm.command(BlkType.FLUSH).status == IO_ERROR
        vm.flush()


def test_discard_frees_space_and_write_zeroes_zeroes(daemon, tmp_path):
    path = tmp_path / "file"
    with BlkFrontend(serve(daemon, file_disk(daemon, "file", path))) as vm:
        assert vm.features & BlkFeature.DISCARD and vm.features & BlkFeature.WRITE_ZEROES
        data = pattern(0, 2 * MIB)
        vm.write(0, data)
        vm.flush()
        allocated = path.stat().st_blocks
        assert vm.clear(BlkType.DISCARD, [(2048, 2048)]).ok
        assert path.stat().st_blocks <= allocated - 2000
        assert vm.clear(BlkType.WRITE_ZEROES, [(1, 2)]).ok
        assert vm.clear(BlkType.WRITE_ZEROES, [(8, 8)], MAY_UNMAP).ok
        expected = data[:512] + bytes(1024) + data[1536:4096] + bytes(4096) + data[8192:MIB]
        assert vm.read(0, 2048) == expected


def test_bad_ranges_clear_nothing(daemon):
    with BlkFrontend(serve(daemon, daemon.malloc("disk"))) as vm:
        vm.write(0, pattern(0))
        config = vm.config()
        for kind, most in (
            (BlkType.DISCARD, config.max_discard_ranges),
            (BlkType.WRITE_ZEROES, config.max_zero_ranges),
        ):
            assert vm.clear(kind, [(0, 32769)]).status == IO_ERROR
            assert vm.clear(kind, [(2**64 - 1, 2)]).status == IO_ERROR
            assert vm.clear(kind, [(0, 8)], flags=2).status == UNSUPPORTED
            assert not vm.clear(kind, [(0, 8)] * (most + 1)).ok
            assert not vm.command(kind, data_out=bytes(15)).ok
        assert vm.clear(BlkType.DISCARD, [(0, 8)], MAY_UNMAP).status == UNSUPPORTED
        assert vm.read(0, 8) == pattern(0)


def test_a_read_only_controller_refuses_every_change(daemon, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(pattern(0))
    with BlkFrontend(serve(daemon, file_disk(daemon, "file", path), readonly=True)) as vm:
        assert vm.features & BlkFeature.READ_ONLY
        assert vm.submit_write(0, bytes(512)).wait().status == IO_ERROR
        assert not vm.clear(BlkType.DISCARD, [(0, 8)]).ok
        assert not vm.clear(BlkType.WRITE_ZEROES, [(0, 8)]).ok
        assert vm.read(0, 8) == pattern(0)


def test_serials_differ_and_last(daemon):
    def serials():
        with BlkFrontend(sockets[0]) as first, BlkFrontend(sockets[1]) as second:
            return first.serial(), second.serial()

    sockets = [serve(daemon, daemon.malloc(name)) for name in "ab"]
    before = serials()
    assert before[0] != before[1]
    assert before[0].rstrip(b"\0").decode("ascii").isprintable()
    daemon.restart()
    assert serials() == before


def test_the_serial_of_a_uuid_never_changes(daemon):
    disk = daemon.malloc("disk", uuid="00112233-4455-6677-8899-aabbccddeeff")
    with BlkFrontend(serve(daemon, disk)) as vm:
        assert vm.serial() == b"aaaaeeeeaaaa66778899"


@pytest.mark.parametrize("state", ["running", "paused", "disconnected"])
def test_the_guest_hears_of_a_resize(daemon, tmp_path, state):
    path = tmp_path / "file"
    with BlkFrontend(serve(daemon, file_disk(daemon, "file", path))) as vm:
        assert vm.config().sectors == 32768
        if state == "paused":
            vm.stop()
        elif state == "disconnected":
            vm.hang_up()
        os.truncate(path, 32 * MIB)
        daemon.rpc("bdev_uring_rescan", name="file")
        if state == "paused":
            # QEMU ignores what it hears while the device is stopped.
            vm.discard_config_changes()
            vm.start()
        elif state == "disconnected":
            vm.reconnect()
        assert vm.wait_config_change().sectors == 65536
        vm.write(65528, pattern(0))


def test_requests_fail_once_the_disk_is_deleted(daemon):
    with BlkFrontend(serve(daemon, daemon.malloc("disk"))) as vm:
        with pytest.raises(RpcError):
            daemon.rpc("vhost_delete_controller", ctrlr="vm-disk")
        daemon.rpc("bdev_malloc_delete", name="disk")
        assert vm.submit_read(0, 8).wait().status == IO_ERROR
        daemon.rpc("vhost_delete_controller", ctrlr="vm-disk")
        vm.connection.wait_closed()


@pytest.mark.parametrize("header, status", [(15, 1), (16, 0)], ids=["short-header", "no-status"])
def test_a_malformed_request_breaks_the_queue(daemon, header, status):
    with BlkFrontend(serve(daemon, daemon.malloc("disk"))) as vm:
        vm.post(vm.queues[0], [bytes(header)], [status], bytes)
        vm.queues[0].wait_broken()
        vm.reset()
        assert vm.read(0, 1) == bytes(512)

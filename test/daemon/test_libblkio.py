"""The real libblkio as the front end."""

import pytest
from support.calls import iostat, wait_vacant
from support.frontend import MIB
from support.libblkio import FUA, Blkio
from support.vhost import blk_controller, delayed, file_disk, pattern

# A wait inside the library would outlast the signal that the default method sends.
pytestmark = pytest.mark.timeout(method="thread")


@pytest.mark.parametrize("block_size", [512, 4096])
def test_every_kind_of_request(daemon, tmp_path, block_size):
    path, data = tmp_path / "file", pattern(0, 2 * MIB)
    socket = blk_controller(daemon, file_disk(daemon, "disk", path, block_size=block_size))
    with Blkio(socket, queues=2) as disk:
        assert disk.property("capacity", "uint64") == 16 * MIB
        assert disk.property("request-alignment", "int") == block_size
        disk.write(0, data)
        disk.write(4096, pattern(1), queue=1, flags=FUA)
        disk.write_zeroes(8192, 4096)
        disk.discard(MIB, MIB)
        disk.flush()
        expected = data[:4096] + pattern(1) + bytes(4096) + data[12288:MIB] + bytes(MIB)
        assert disk.read(0, 2 * MIB, queue=1) == expected == path.read_bytes()[: 2 * MIB]
        with pytest.raises(OSError):
            disk.read(16 * MIB, 4096)
        flushes = iostat(daemon)["num_flush_ops"]
    wait_vacant(daemon, "vm")
    assert iostat(daemon)["num_flush_ops"] == flushes + 1


def test_it_sleeps_on_its_eventfd_until_a_slow_disk_answers(daemon):
    socket = blk_controller(daemon, delayed(daemon, daemon.malloc("disk"), 50_000, 50_000))
    with Blkio(socket) as disk:
        assert disk.read(0, 4096) == bytes(4096)


def test_a_read_only_controller(daemon):
    socket = blk_controller(daemon, daemon.malloc("disk"), readonly=True)
    with Blkio(socket, read_only=True) as disk:
        assert disk.read(0, 4096) == bytes(4096)

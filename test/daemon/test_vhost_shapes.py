"""The request shapes of other guests than Linux, Windows above all, on each kind of back end."""

import pytest
from support.daemon import Daemon
from support.frontend import MIB, BlkFrontend, Feature, Response, ScsiFrontend, Shape, wait_all
from support.vhost import delayed, file_disk, hanging, pattern, wait_in_flight

SHAPES = {
    **{f"offset-{offset}": (8192, Shape(offset=offset)) for offset in (1, 4, 8, 511)},
    "cut-inside-a-sector": (4096, Shape(segments=[968, 3128], offset=[3128, 0])),
    "single-bytes": (512, Shape(segments=[1] * 512, offset=[0, 1, 4095])),
    "windows-513-pages": (2 * MIB + 4096, Shape(segments=[4096] * 513)),
    **{f"table-of-{n}": (512 * (n - 2), Shape(segments=[512] * n)) for n in (130, 256, 515, 1024)},
    "windows-2649-segments": (2649 * 1024, Shape(segments=[1024] * 2649)),
    "4096-segments": (4096 * 512, Shape(segments=[512] * 4096)),
    "65535-sectors": (65535 * 512, Shape()),
    "direct-126-segments": (126 * 512, Shape(segments=[512] * 126, indirect=False)),
    "headers-joined-to-data": (4096, Shape(merged=True)),
    "headers-cut": (4096, Shape(merged=True, segments=[3, 9, 30, 70, 4000], offset=1)),
}

OLD_KERNELS_PROBES = {
    "a0 00 00 000000 00001000 00 00": 4096,  # REPORT LUNS
    "00 00 00 00 00 00": 0,
    "9e 10 0000000000000000 00000020 00 00": 32,
    "25 00 00000000 0000 00 00": 8,
    "1a 00 3f 00 04 00": 4,  # the header alone, for write protection
    "1a 00 08 00 04 00": 4,
    "1a 00 08 00 20 00": 32,
    **{f"12 01 {page} 00 40 00": 64 for page in ("00", "80", "83", "b0", "b1", "b2")},
    "a3 0c 01 93 0000 00000200 00 00": 512,  # is there WRITE SAME(16)?
}


@pytest.fixture(scope="module")
def sockets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disks")
    with Daemon() as daemon:
        disks = [file_disk(daemon, e, folder / e, e, mib=33) for e in ("aio", "uring")]
        blk_disk = daemon.malloc("blk", mib=33)
        daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=blk_disk)
        yield daemon.controller("scsi", daemon.malloc("ram", mib=33), *disks), daemon.socket("blk")


def check_both_ways(vm, data, shape, **where):
    """Against plain requests, so that a fault in the one direction cannot hide one in the other."""
    vm.write(3, data, shape=shape, **where)
    assert vm.read(3, len(data) // 512, **where) == data
    vm.write(3, data[::-1], **where)
    assert vm.read(3, len(data) // 512, shape=shape, **where) == data[::-1]


@pytest.mark.parametrize("name", SHAPES)
def test_shape(sockets, name):
    size, shape = SHAPES[name]
    data = pattern(name, size)
    with ScsiFrontend(sockets[0]) as vm:
        for target in range(3):
            check_both_ways(vm, data, shape, target=target)
    with BlkFrontend(sockets[1]) as vm:
        check_both_ways(vm, data, shape)


def test_a_whole_ring_of_windows_largest_requests_is_in_flight_at_once(daemon):
    disk, data = delayed(daemon, daemon.malloc("disk")), pattern(0, 513 * 512)
    shape = Shape(segments=[512] * 513)
    with ScsiFrontend(daemon.controller("vm", disk), ring_size=32) as vm:
        with hanging(daemon, disk):
            writes = [vm.submit_write(513 * n, data[n:] + data[:n], shape=shape) for n in range(32)]
            wait_in_flight(daemon, "vm", 32)
        assert all(reply.ok for reply in wait_all(writes))
        assert vm.read(0, 513 * 32) == b"".join(data[n:] + data[:n] for n in range(32))


def test_indirect_tables_work_though_they_were_not_negotiated(sockets):
    with ScsiFrontend(sockets[0], indirect=False) as vm:
        check_both_ways(vm, pattern(0), Shape(segments=[512], indirect=True))


@pytest.mark.parametrize("block_size", [512, 4096])
def test_an_old_kernels_scan_with_two_queues(daemon, block_size):
    """A legacy device, two of its queues in turn, and a probe of every target."""
    socket = daemon.controller("vm", daemon.malloc("disk", block_size=block_size))
    options = {"without": Feature.VERSION_1, "queues": 2, "block_size": block_size}
    with ScsiFrontend(socket, **options) as vm:
        for target in range(256):
            reply = vm.command("12 00 00 00 24 00", data_in=36, target=target, queue=target % 2)
            assert reply.response == (Response.BAD_TARGET if target else Response.OK)
        for queue, (cdb, size) in enumerate(OLD_KERNELS_PROBES.items()):
            assert vm.command(cdb, data_in=size, queue=queue % 2).ok, cdb
        for lun in range(1, 8):
            assert vm.command("12 00 00 00 24 00", data_in=36, lun=lun, queue=1).data[0] == 0x7F
        assert vm.capacity() == (16 * MIB // block_size, block_size)
        assert vm.read(0, 4096 // block_size, queue=1) == bytes(4096)


def test_a_legacy_driver_with_any_layout(sockets):
    with ScsiFrontend(sockets[0], without=Feature.VERSION_1, start=False) as vm:
        vm.wanted_features |= Feature.ANY_LAYOUT
        vm.start()
        assert vm.features & Feature.ANY_LAYOUT
        check_both_ways(vm, pattern(0), Shape(merged=True))

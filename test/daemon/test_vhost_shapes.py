"""The request shapes of other guests than Linux, Windows above all, on each kind of back end."""

import pytest
from support.daemon import Daemon
from support.frontend import MIB, BlkFrontend, Feature, ScsiFrontend, Shape
from support.vhost import file_disk, pattern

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


def test_indirect_tables_work_though_they_were_not_negotiated(sockets):
    with ScsiFrontend(sockets[0], indirect=False) as vm:
        check_both_ways(vm, pattern(0), Shape(segments=[512], indirect=True))


def test_a_legacy_driver_with_any_layout(sockets):
    with ScsiFrontend(sockets[0], without=Feature.VERSION_1, start=False) as vm:
        vm.wanted_features |= Feature.ANY_LAYOUT
        vm.start()
        assert vm.features & Feature.ANY_LAYOUT
        check_both_ways(vm, pattern(0), Shape(merged=True))

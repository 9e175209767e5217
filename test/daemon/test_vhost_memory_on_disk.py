"""A VM with a memory region in an ordinary file, as an NVDIMM or ivshmem may be."""

import os

import pytest
from support.balloon import HIGH, noise
from support.calls import iostat
from support.daemon import BIN, wait_until
from support.frontend import BlkFrontend, ScsiFrontend, Shape
from support.frontend_memory import MIB, PAGE, Region
from support.frontend_protocol import Disconnected

THERE = Shape(address=HIGH + PAGE)


@pytest.fixture
def region_on_ext4(host):
    def make(address):
        fd = os.open(host.ext4() / "nvdimm", os.O_RDWR | os.O_CREAT)
        os.ftruncate(fd, 4 * MIB)
        return Region(address, 4 * MIB, fd)

    return make


def check_that_only_io_to_the_region_fails(daemon, vm):
    data = noise(PAGE)
    vm.write(0, data)
    with vm.batch():
        requests = [
            vm.submit_write(0, noise(PAGE), shape=THERE),
            vm.submit_read(0, 8),
            vm.submit_read(0, 8, shape=THERE),
        ]
    assert [request.wait().ok for request in requests] == [False, True, False]
    assert vm.read(0, 8) == data
    with open(f"/proc/{daemon.pid}/maps") as maps:
        assert "nvdimm" not in maps.read()  # so no reactor can wait for it
    wait_until(lambda: "not on tmpfs or hugetlbfs" in daemon.log(), "the reason")


@pytest.mark.parametrize("mem_slots", [False, True])
def test_scsi_on_nvme_keeps_zero_copy(region_on_ext4, start_daemon, mem_slots):
    daemon = start_daemon(program=BIN.parent / "test/vscsid-on-model")
    [disk] = daemon.rpc("bdev_nvme_attach_controller", name="N", trtype="PCIe", traddr="01:00.0")
    regions = [(0, 4 * MIB), region_on_ext4(HIGH)]
    with ScsiFrontend(daemon.controller("vm", disk), regions=regions, mem_slots=mem_slots) as vm:
        vm.clear_unit_attentions()
        vm.send_memory_table()
        check_that_only_io_to_the_region_fails(daemon, vm)
        assert iostat(daemon, disk)["bytes_bounced"] == 0


def test_blk(region_on_ext4, daemon):
    daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=daemon.malloc("disk"))
    with BlkFrontend(daemon.socket("vm"), regions=[(0, 4 * MIB), region_on_ext4(HIGH)]) as vm:
        check_that_only_io_to_the_region_fails(daemon, vm)


def test_a_request_whose_answer_would_go_there_is_never_completed(region_on_ext4, daemon):
    socket = daemon.controller("vm", daemon.malloc("disk"))
    with ScsiFrontend(socket, regions=[(0, 4 * MIB), region_on_ext4(HIGH)]) as vm:
        request = vm.submit_read(0, 8, shape=Shape(address=HIGH + PAGE, merged=True))
        vm.connection.wait_closed()
        assert request.ring.used_index == 0


def test_rings_in_such_a_file_are_told_their_cure(region_on_ext4, daemon):
    socket = daemon.controller("vm", daemon.malloc("disk"))
    with pytest.raises(Disconnected), ScsiFrontend(socket, regions=[region_on_ext4(0)]) as vm:
        vm.connection.synchronise()
    wait_until(lambda: "memory-backend-memfd" in daemon.log(), "the cure")

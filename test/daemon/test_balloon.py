"""VMs that discard memory, on the model of a drive. DMA to a discarded page kills that daemon."""

import os
import sys

import pytest
from support.balloon import HIGH, STEP, BalloonedVm, ballooned_vm, noise, reuse_discarded_pages
from support.calls import delay_device, in_flight, set_delay
from support.daemon import BIN, wait_until
from support.frontend_memory import MIB, PAGE

pytestmark = pytest.mark.threads

# Runs its arguments under a seccomp filter that answers userfaultfd(2) with EPERM.
WITHOUT_USERFAULTFD = """
import ctypes, os, struct, sys
code = [(0x20, 0, 0, 0), (0x15, 0, 1, 323), (6, 0, 0, 0x50001), (6, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, *map(ctypes.c_long, (1, 0, 0, 0))) == 0  # PR_SET_NO_NEW_PRIVS
assert prctl(22, ctypes.c_long(2), struct.pack("HP", len(code), ctypes.addressof(program))) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


@pytest.fixture
def start_daemon(start_daemon):
    return lambda **options: start_daemon(program=BIN.parent / "test/vscsid-on-model", **options)


def attach(daemon):
    [disk] = daemon.rpc("bdev_nvme_attach_controller", name="N", trtype="PCIe", traddr="01:00.0")
    return disk


def test_a_discarded_page_is_copied_until_it_is_pinned_again(daemon):
    with ballooned_vm(daemon, attach(daemon)) as vm:
        assert not vm.copies(vm.at(PAGE))
        reuse_discarded_pages(vm)


def test_a_discard_costs_only_its_own_step(daemon):
    with ballooned_vm(daemon, attach(daemon), size=STEP + MIB) as vm:
        vm.discard(STEP)
        assert vm.copies(vm.at(STEP - PAGE), 2 * PAGE)
        assert not vm.copies(vm.at(PAGE))
        vm.wait_zero_copy(vm.at(STEP - PAGE), 2 * PAGE)


def test_a_step_stays_mapped_while_an_older_request_is_in_flight(daemon):
    ours, theirs = daemon.rpc("bdev_split_create", base_bdev=attach(daemon), split_count=2)
    slow = delay_device(daemon, daemon.malloc("ram"))
    with (
        ballooned_vm(daemon, ours, slow) as vm,
        ballooned_vm(daemon, theirs, name="other") as other,
    ):
        vm.disk = other.disk = "Nn1"
        vm.clear_unit_attentions(target=1)
        set_delay(daemon, slow, 600_000_000)
        held = vm.submit_read(0, 8, target=1, shape=vm.at(MIB))
        wait_until(lambda: in_flight(daemon, "vm"), "the request to start")
        vm.discard(PAGE)
        for _ in range(3):  # so the daemon has had the time, three times over
            assert vm.copies(vm.at(PAGE))
            other.discard(PAGE)
            other.wait_zero_copy(other.at(PAGE))
        set_delay(daemon, slow, 0)
        held.wait().check()
        vm.wait_zero_copy(vm.at(PAGE))


def test_unplugged_memory_is_not_allocated(daemon):
    """As a virtio-mem device: a large file, of which the guest uses a little."""
    disk = attach(daemon)
    with BalloonedVm(daemon, daemon.controller("vm", disk), disk, (HIGH, 32 * STEP)) as vm:
        assert os.fstat(vm.high.fd).st_blocks == 0
        vm.wait_zero_copy(vm.at(3 * STEP + PAGE))
        assert os.fstat(vm.high.fd).st_blocks * 512 == STEP


def test_a_region_that_the_iommu_has_no_room_for_costs_only_itself(daemon):
    disk = attach(daemon)
    with BalloonedVm(daemon, daemon.controller("vm", disk), disk, (HIGH, 512 << 30)) as vm:
        assert vm.copies(vm.at(PAGE))
        assert not vm.copies(vm.at(-HIGH + MIB - 2 * PAGE))
        wait_until(lambda: "addresses left" in daemon.log(), "the reason")


def test_a_discard_while_there_is_no_drive(daemon):
    with ballooned_vm(daemon, attach(daemon)) as vm:
        daemon.rpc("bdev_nvme_detach_controller", name="N")
        # The file keeps its size, so only the new IOMMU finds the loss.
        vm.discard(MIB)
        vm.high.map[MIB] = 1
        daemon.rpc(
            "vhost_scsi_controller_add_target",
            ctrlr="vm",
            scsi_target_num=0,
            bdev_name=attach(daemon),
        )
        vm.clear_unit_attentions()
        vm.wait_zero_copy(vm.at(PAGE))


def test_without_userfaultfd_everything_is_copied(start_daemon):
    daemon = start_daemon(prefix=[sys.executable, "-c", WITHOUT_USERFAULTFD])
    with ballooned_vm(daemon, attach(daemon)) as vm:
        vm.write(0, noise(PAGE))
        assert vm.bounced() == PAGE
        vm.discard(PAGE)
        assert vm.copies(vm.at(PAGE))
        wait_until(lambda: "Cannot use userfaultfd" in daemon.log(), "the reason")
    daemon.stop()
    assert daemon.log().count("Cannot use userfaultfd") == 1

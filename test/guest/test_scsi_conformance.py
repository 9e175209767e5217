"""libiscsi's suite on each kind of back end."""

import pytest
from support import conformance, scsi, volumes
from support.conformance import DISK_MIB, NOT_ATOMIC, PROTECTED, SMALL_PHYSICAL_BLOCKS
from support.daemon import BIN
from support.qemu import Guest, vhost_scsi
from support.storage import noise


def ram_disk(daemon):
    return daemon.malloc("disk", DISK_MIB)


def aio_file(daemon):
    return daemon.rpc("bdev_aio_create", name="disk", filename=daemon.image("image", DISK_MIB))


def uring_file(daemon):
    """Not 4096-byte blocks: the suite then reads 8 MiB in one SG_IO, which Linux will not send."""
    return daemon.rpc("bdev_uring_create", name="disk", filename=daemon.image("image", DISK_MIB))


def split_of_protected_ram_disk(daemon):
    daemon.malloc("ram", 2 * DISK_MIB, md_size=8, dif_type=1)
    return daemon.rpc("bdev_split_create", base_bdev="ram", split_count=2)[1]


def clone_of_a_volume(daemon):
    volumes.store_on_file(daemon, daemon.dir / "drive", cluster_sz=4 << 20)
    volumes.put(daemon, volumes.volume(daemon, "base", DISK_MIB), noise(DISK_MIB << 20))
    return volumes.clone(daemon, volumes.snapshot(daemon, "pool/base", "snapshot"), "disk")


def nvme_model(daemon):
    return daemon.rpc("bdev_nvme_attach_controller", name="d", trtype="pcie", traddr="00:01.0")[0]


@pytest.mark.timeout(2000)
@pytest.mark.parametrize(
    "make_disk, also_skipped, at_least",
    [
        (ram_disk, {}, 155),
        (aio_file, NOT_ATOMIC, 150),
        (uring_file, NOT_ATOMIC, 150),
        (split_of_protected_ram_disk, PROTECTED, 140),
        (clone_of_a_volume, NOT_ATOMIC, 150),
        (nvme_model, NOT_ATOMIC, 150),
    ],
    ids=["malloc", "aio", "uring", "protected split", "volume", "nvme"],
)
def test_libiscsi_suite(start_daemon, tmp_path, make_disk, also_skipped, at_least):
    program = BIN.parent / "test/vscsid-on-model" if make_disk is nvme_model else None
    daemon = start_daemon(reactors=1, program=program)
    bdev = make_disk(daemon)
    socket = daemon.controller("vm", bdev)
    scsi.add_disk(daemon, "vm", 1, daemon.malloc("read only"), readonly=True)
    with Guest(tmp_path, vhost_scsi(socket), cpus=1, programs=conformance.PROGRAMS) as guest:
        results = conformance.run_suite(guest, conformance.generic_device(guest, 0))
        read_only = conformance.run_suite(guest, conformance.generic_device(guest, 1), ["ReadOnly"])
    passed = conformance.check_results(results, also_skipped | SMALL_PHYSICAL_BLOCKS)
    print(f"{passed} of {conformance.TEST_COUNT} ran and passed")
    assert passed >= at_least
    assert read_only["ReadOnly.ReadOnlySBC"][0] == "passed", read_only

"""vhost-user-blk as Linux sees it. Restarts, migration and queue counts are tested with SCSI's."""

import os
from types import SimpleNamespace

import pytest
from support.calls import iostat
from support.daemon import Daemon
from support.qemu import QEMU_VERSIONS, Guest, vhost_blk
from support.qemu_load import (
    EXT4_PROGRAMS,
    VerifyingLoad,
    cores_serving,
    exercise_ext4,
    sparse_file,
    verifying_fio,
)

# In the order of their PCI slots, which is the order of Linux's names.
DISKS = {"file": "/dev/vda", "ram4096": "/dev/vdb", "sealed": "/dev/vdc"}
MIB = 1 << 20


@pytest.fixture(scope="module", params=QEMU_VERSIONS)
def rig(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("blk")
    (folder / "sealed").write_bytes(b"sealed\n".ljust(MIB, b"\0"))
    with Daemon() as daemon:
        daemon.rpc("bdev_uring_create", name="file", filename=sparse_file(folder / "file", 32))
        daemon.malloc("ram4096", 32, 4096)
        daemon.rpc("bdev_aio_create", name="sealed", filename=str(folder / "sealed"))
        devices = []
        for name in DISKS:
            daemon.rpc(
                "vhost_create_blk_controller", ctrlr=name, dev_name=name, readonly=name == "sealed"
            )
            devices += vhost_blk(daemon.socket(name), id=name)
        programs = [*EXT4_PROGRAMS, "blkdiscard"]
        with Guest(folder, devices, qemu=request.param, programs=programs) as guest:
            yield SimpleNamespace(daemon=daemon, guest=guest, file=folder / "file")


@pytest.fixture
def guest(rig):
    yield rig.guest
    print(rig.guest.console(), rig.guest.messages(), rig.daemon.log())
    rig.guest.assert_no_io_errors()


def fill(guest):
    guest.check("tr '\\0' x </dev/zero | dd of=/dev/vda bs=1M count=4 iflag=fullblock conv=fsync")


@pytest.mark.parametrize(("name", "block_size"), [("file", "512"), ("ram4096", "4096")])
def test_ext4_under_verifying_fio(guest, name, block_size):
    assert guest.disk_attribute(DISKS[name], "queue/logical_block_size") == block_size
    exercise_ext4(guest, DISKS[name])


def test_two_queues_run_on_two_reactors(rig, guest):
    assert len(set(cores_serving(rig.daemon, "ram4096", guest, "/dev/vdb"))) == 2


def test_linux_sends_flushes(guest):
    def flushes():
        return int(guest.disk_attribute("vda", "stat").split()[15])

    assert guest.disk_attribute("vda", "queue/write_cache") == "write back"
    before = flushes()
    guest.check("dd if=/dev/zero of=/dev/vda count=1 conv=fsync")
    assert flushes() > before


def test_discard_frees_space_in_the_file(rig, guest):
    fill(guest)
    guest.check("/usr/bin/blkdiscard --force --offset 1M --length 2M /dev/vda")

    with open(rig.file, "rb") as file:
        assert os.lseek(file.fileno(), 0, os.SEEK_HOLE) == MIB
        assert os.lseek(file.fileno(), MIB, os.SEEK_DATA) == 3 * MIB


def test_write_zeroes_sends_no_data(rig, guest):
    fill(guest)
    before = iostat(rig.daemon, "file")["num_write_ops"]
    assert int(guest.disk_attribute("vda", "queue/write_zeroes_max_bytes")) >= 2 * MIB

    guest.check("/usr/bin/blkdiscard --force --zeroout --offset 512 --length 2M /dev/vda")

    assert iostat(rig.daemon, "file")["num_write_ops"] <= before + 1
    assert rig.file.read_bytes()[: 4 * MIB] == (b"x" * 512 + bytes(2 * MIB)).ljust(4 * MIB, b"x")


def test_a_read_only_disk(guest):
    assert [guest.disk_attribute(disk, "ro") for disk in DISKS.values()] == ["0", "0", "1"]
    assert guest.check("head -n 1 /dev/vdc") == "sealed\n"
    assert guest.run("dd if=/dev/zero of=/dev/vdc count=1 oflag=direct").status != 0


def test_each_disk_has_its_own_serial_number(guest):
    serials = {guest.disk_attribute(disk, "serial") for disk in DISKS.values()}
    assert len(serials) == 3
    assert all(serial.isalnum() for serial in serials), serials


def test_a_grown_file_is_seen_under_load(rig, guest):
    load = VerifyingLoad(guest, "/dev/vda")
    load.wait_progress(rig.daemon, "file")

    sparse_file(rig.file, 48)
    rig.daemon.rpc("bdev_uring_rescan", name="file")

    guest.wait_until("grep -qx 98304 /sys/block/vda/size")
    guest.check(verifying_fio("/dev/vda", options="--offset=44m"))
    load.finish()


def test_a_file_grown_during_a_pause_is_seen_afterwards(rig, guest):
    guest.qmp("stop")
    sparse_file(rig.file, 64)
    rig.daemon.rpc("bdev_uring_rescan", name="file")
    guest.qmp("cont")

    guest.wait_until("grep -qx 131072 /sys/block/vda/size")

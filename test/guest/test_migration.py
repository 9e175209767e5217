"""Live migration between two daemons that serve the same files."""

import contextlib
import hashlib
import random
from types import SimpleNamespace

import pytest
from support.calls import iostat, limit, set_delay, wait_vacant
from support.daemon import wait_until
from support.qemu import QEMU_VERSIONS, Guest, vhost_blk, vhost_scsi
from support.qemu_load import VerifyingLoad, delayed, rounds, sparse_file, wait_in_flight

DISKS = ["scsi-delayed", "blk-delayed"]
CONTROLLERS = ["scsi", "blk"]

# QEMU 7.2's emulated CPUs miss dirty pages of their own in RAM that is a multiple of 256 KiB long.
MEMORY_MIB = 256 + 8 / 1024


@pytest.fixture
def hosts(start_daemon, tmp_path, qemu):
    """Two hosts, each with a daemon and a place for the guest. It runs on the first."""

    def host():
        daemon = start_daemon()
        for name, engine in (("scsi", "aio"), ("blk", "uring")):
            path = sparse_file(tmp_path / name, 16)
            daemon.rpc(f"bdev_{engine}_create", name=name, filename=path, shared=True)
        daemon.controller("scsi", delayed(daemon, "scsi"))
        daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=delayed(daemon, "blk"))
        devices = vhost_scsi(daemon.socket("scsi"), reconnect=qemu == "10.0")
        devices += vhost_blk(daemon.socket("blk"), reconnect=qemu == "10.0")
        guest = Guest(tmp_path, devices, qemu=qemu, memory_mib=MEMORY_MIB)
        return SimpleNamespace(daemon=daemon, guest=guest)

    here, there = host(), host()
    with here.guest, contextlib.closing(there.guest):
        yield here, there


def migrate(source, destination):
    statistics = source.guest.migrate(destination.guest)
    for controller in CONTROLLERS:
        wait_vacant(source.daemon, controller)
    return statistics


def identity(guest):
    return guest.check(
        """echo 1 >/sys/block/sda/device/rescan
        cat /sys/block/sda/device/wwid /sys/block/sda/device/vpd_pg80 /sys/block/vda/serial"""
    )


@pytest.mark.soak
@pytest.mark.parametrize("qemu", QEMU_VERSIONS)
def test_there_and_back_under_load(hosts):
    source, destination = hosts
    first_identity = identity(source.guest)
    load = VerifyingLoad(source.guest, "/dev/sda", "/dev/vda", depth=64)

    for _ in range(2 * rounds(1, 20)):
        load.wait_progress(source.daemon, *DISKS)
        print("downtime in ms:", migrate(source, destination)["downtime"])
        load.follow(destination.guest)
        assert identity(destination.guest) == first_identity
        source, destination = destination, source

    load.wait_progress(source.daemon, *DISKS)
    load.finish()


@pytest.mark.parametrize("qemu", QEMU_VERSIONS)
def test_reads_that_end_after_memory_was_copied_reach_the_destination(hosts, tmp_path):
    """No guest CPU writes the buffers, so only the daemon's dirty log can have them sent again."""
    source, destination = hosts
    readers = []
    for controller, bdev, disk in zip(CONTROLLERS, DISKS, ["/dev/sda", "/dev/vda"], strict=True):
        data = random.Random(disk).randbytes(4 << 20)
        with open(tmp_path / controller, "r+b") as file:
            file.write(data)
        set_delay(source.daemon, bdev, 4_000_000)
        job = source.guest.start(f"dd if={disk} bs=4M count=1 iflag=direct status=none | md5sum")
        readers.append((job, hashlib.md5(data).hexdigest()))
        wait_in_flight(source.daemon, controller)

    migrate(source, destination)

    for job, digest in readers:
        job.guest = destination.guest
        assert job.wait() == (0, f"{digest}  -\n")


@pytest.mark.parametrize("qemu", QEMU_VERSIONS)
def test_writes_that_wait_at_a_limit_outlast_a_pause_and_a_migration(hosts, tmp_path):
    """They go back into the ring, behind a read that was taken after them and has ended."""
    source, destination = hosts
    guest, writers = source.guest, []
    digest = guest.check(f"head -c {15 << 20} /dev/urandom | tee /run/data | md5sum").split()[0]
    for bdev, disk in zip(DISKS, ["/dev/sda", "/dev/vda"], strict=True):
        limit(source.daemon, bdev, group="both", w_mbytes_per_sec=1)
        writers.append(guest.start(f"dd if=/run/data of={disk} bs=15M oflag=direct status=none"))
        wait_until(lambda bdev=bdev: iostat(source.daemon, bdev)["throttled_ops"] > 2, "a queue")
        guest.check(f"dd if={disk} of=/dev/null skip=30720 count=1 iflag=direct status=none")

    guest.qmp("stop")
    guest.qmp("cont")
    migrate(source, destination)

    for job, name in zip(writers, CONTROLLERS, strict=True):
        job.guest = destination.guest
        assert job.wait() == (0, "")
        assert hashlib.md5((tmp_path / name).read_bytes()[: 15 << 20]).hexdigest() == digest
    destination.guest.assert_no_io_errors()


@pytest.mark.parametrize("qemu", QEMU_VERSIONS)
def test_cancelled_migrations_leave_the_guest_running(hosts):
    source, destination = hosts
    guest = source.guest
    load = VerifyingLoad(guest, "/dev/sda", "/dev/vda")

    def cancel():
        guest.qmp("migrate_cancel")
        guest.wait_migration("cancelled")
        destination.guest.kill()
        for controller in CONTROLLERS:
            wait_vacant(destination.daemon, controller)
        load.wait_progress(source.daemon, *DISKS)

    guest.begin_migration(destination.guest, bytes_per_second=100_000)
    load.wait_progress(source.daemon, *DISKS)
    cancel()

    # This time QEMU has already stopped the queues.
    pause = {"capability": "pause-before-switchover", "state": True}
    guest.qmp("migrate-set-capabilities", capabilities=[pause])
    guest.begin_migration(destination.guest)
    guest.wait_migration("pre-switchover")
    cancel()

    guest.qmp("migrate-set-capabilities", capabilities=[pause | {"state": False}])
    migrate(source, destination)
    load.follow(destination.guest)
    load.wait_progress(destination.daemon, *DISKS)
    load.finish()


@pytest.mark.parametrize("qemu", ["10.0"])
def test_the_destination_is_killed_before_its_first_completion(hosts):
    source, destination = hosts
    daemon = destination.daemon
    daemon.config = daemon.save_config()
    for bdev in DISKS:
        set_delay(daemon, bdev, 600_000_000)
    load = VerifyingLoad(source.guest, "/dev/sda", "/dev/vda")
    load.wait_progress(source.daemon, *DISKS)

    try:
        migrate(source, destination)
        load.follow(destination.guest)
        for controller, bdev in zip(CONTROLLERS, DISKS, strict=True):
            wait_in_flight(daemon, controller)
            assert iostat(daemon, bdev)["num_read_ops"] == 0
            assert iostat(daemon, bdev)["num_write_ops"] == 0
    finally:
        daemon.kill()
    daemon.start()

    load.wait_progress(daemon, *DISKS)
    load.finish()

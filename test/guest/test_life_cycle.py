"""Reboots, resets, kills and pauses under load, and what the daemon holds afterwards."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.calls import in_flight, iostat, set_delay, wait_vacant
from support.daemon import wait_until
from support.qemu import KERNEL_ARGUMENTS, QEMU_VERSIONS, Guest, vhost_blk, vhost_scsi
from support.qemu_images import write_boot_disk
from support.qemu_load import (
    FIO,
    Footprint,
    VerifyingLoad,
    delayed,
    rounds,
    sparse_file,
    verifying_fio,
    wait_for_io,
    wait_in_flight,
)

OVMF = "/usr/share/ovmf/OVMF.fd"
ENDLESS_LOAD = (
    f"{FIO} --name=load --filename=/dev/sda --offset=8m --rw=randrw --iodepth=64 --loops=1000000"
)


@pytest.fixture
def disk(daemon, tmp_path):
    """The controller "vm" has this one disk, which always has requests in flight under load."""
    daemon.rpc("bdev_uring_create", name="file", filename=sparse_file(tmp_path / "disk", 16))
    bdev = delayed(daemon, "file")
    daemon.controller("vm", bdev)
    return bdev


class LeakCheck:
    """No descriptor or shared mapping may stay. A heap may keep what one guest has needed."""

    def __init__(self, daemon):
        self.daemon = daemon
        self.unused = Footprint(daemon)
        self.warm = None

    def after_guest(self):
        wait_vacant(self.daemon, "vm")

        def held(footprint):
            extra_sockets = max(footprint.sockets - self.unused.sockets, 0)
            return footprint.descriptors, extra_sockets, footprint.shared_mappings

        with contextlib.suppress(TimeoutError):
            wait_until(lambda: held(Footprint(self.daemon)) == held(self.unused), timeout=30)
        now = Footprint(self.daemon)
        assert held(now) == held(self.unused)

        self.warm = self.warm or now
        assert len(now.mappings) <= len(self.warm.mappings) + 8, now.mappings
        assert now.private_kib <= self.warm.private_kib + 1024


@pytest.mark.soak
@pytest.mark.parametrize("qemu", QEMU_VERSIONS)
def test_reboots_and_resets_under_load(daemon, disk, tmp_path, qemu):
    leaks = LeakCheck(daemon)
    devices = vhost_scsi(daemon.socket("vm"), num_queues=2)
    with Guest(tmp_path, devices, qemu=qemu, cpus=1) as guest:
        first_boot = Footprint(daemon)
        for count in range(rounds(2, 50)):
            guest.check(f"echo boot {count} | dd of=/dev/sda conv=fsync")
            guest.start(ENDLESS_LOAD)
            wait_for_io(daemon, disk)
            guest.assert_no_io_errors()
            guest.reboot() if count % 2 else guest.reset()
            assert guest.check("head -n 1 /dev/sda") == f"boot {count}\n"

        now = Footprint(daemon)
        assert now.descriptors == first_boot.descriptors
        assert len(now.shared_mappings) == len(first_boot.shared_mappings)
        assert now.private_kib <= first_boot.private_kib + 1024
        guest.check(verifying_fio("/dev/sda"))
    leaks.after_guest()


@pytest.mark.soak
@pytest.mark.parametrize("qemu", QEMU_VERSIONS)
def test_qemu_is_killed_under_load(daemon, disk, tmp_path, qemu):
    """Each QEMU resumes a saved guest that is already busy, which is far quicker than a boot."""
    leaks = LeakCheck(daemon)
    saved = tmp_path / "saved-guest"
    with Guest(tmp_path, vhost_scsi(daemon.socket("vm")), qemu=qemu) as guest:
        guest.start(ENDLESS_LOAD)
        wait_for_io(daemon, disk)
        guest.save(saved)

        for _ in range(rounds(4, 50)):
            wait_in_flight(daemon, "vm")
            guest.kill()
            leaks.after_guest()
            guest.restore(saved)
            wait_for_io(daemon, disk)

        guest.check(verifying_fio("/dev/sda"))
        guest.assert_no_io_errors()
    leaks.after_guest()
    assert daemon.rpc("vhost_delete_controller", ctrlr="vm")


@pytest.mark.parametrize("qemu", QEMU_VERSIONS)
def test_pause_and_resume_under_load(daemon, disk, tmp_path, qemu):
    daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=daemon.malloc("ram"))
    devices = vhost_scsi(daemon.socket("vm")) + vhost_blk(daemon.socket("blk"))
    with Guest(tmp_path, devices, qemu=qemu) as guest:
        load = VerifyingLoad(guest, "/dev/sda", "/dev/vda")
        for _ in range(10):
            load.wait_progress(daemon, disk, "ram")
            guest.qmp("stop")
            assert in_flight(daemon, "vm") == 0
            guest.qmp("cont")

        # A pause waits for a slow disk, however long that takes.
        load.wait_progress(daemon, disk)
        set_delay(daemon, disk, 5_000_000)
        wait_until(lambda: in_flight(daemon, "vm") >= 16)
        guest.qmp("stop")
        assert in_flight(daemon, "vm") == 0
        set_delay(daemon, disk, 0)
        guest.qmp("cont")
        load.finish()


@pytest.mark.parametrize(
    ("qemu", "cpus", "options", "queues_used"),
    [("7.2", 2, {"num_queues": 8}, 2), ("10.0", 2, {"num_queues": 8}, 2), ("10.0", 16, {}, 16)],
)
def test_any_number_of_queues_and_cpus(daemon, tmp_path, qemu, cpus, options, queues_used):
    daemon.controller("vm", daemon.malloc("scsi"))
    daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=daemon.malloc("blk"))
    blk_options = {name.replace("_", "-"): value for name, value in options.items()}
    devices = vhost_scsi(daemon.socket("vm"), **options)
    devices += vhost_blk(daemon.socket("blk"), **blk_options)

    with Guest(tmp_path, devices, qemu=qemu, cpus=cpus) as guest:
        for name in ("sda", "vda"):
            assert len(guest.check(f"ls /sys/block/{name}/mq").split()) == queues_used
            written = guest.check(
                f"""for cpu in $(seq 0 {cpus - 1}); do
                    echo $cpu | taskset -c $cpu \
                        dd of=/dev/{name} seek=$cpu conv=sync oflag=direct status=none
                done
                head -c {512 * cpus} /dev/{name} | tr -d '\\0'"""
            )
            assert written.split() == [str(cpu) for cpu in range(cpus)]
        guest.assert_no_io_errors()


@pytest.mark.parametrize("qemu", QEMU_VERSIONS)
def test_ovmf_boots_from_the_disk_and_again_after_a_reset(daemon, tmp_path, qemu):
    write_boot_disk(tmp_path / "boot", KERNEL_ARGUMENTS)
    daemon.rpc("bdev_aio_create", name="boot", filename=str(tmp_path / "boot"))
    socket = daemon.controller("vm", "boot", delayed(daemon, daemon.malloc("data")))
    leaks = LeakCheck(daemon)

    devices = [*vhost_scsi(socket), "-bios", OVMF]
    with Guest(tmp_path, devices, qemu=qemu, boot="firmware", machine="q35") as guest:
        guest.check("test -d /sys/firmware/efi")
        VerifyingLoad(guest, guest.disk(1)).wait_progress(daemon, "data")
        guest.reset()
        guest.check(verifying_fio(guest.disk(1)))
        guest.assert_no_io_errors()
    leaks.after_guest()


def test_disks_come_and_go_while_a_guest_boots(daemon, disk, tmp_path):
    booted = threading.Event()
    daemon.malloc("passing")

    def add_and_remove():
        where = {"ctrlr": "vm", "scsi_target_num": 1}
        while not booted.wait(0.05):
            daemon.rpc("vhost_scsi_controller_add_target", **where, bdev_name="passing")
            booted.wait(0.05)
            daemon.rpc("vhost_scsi_controller_remove_target", **where)

    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        changes = pool.submit(add_and_remove)
        stack.callback(booted.set)
        guest = stack.enter_context(Guest(tmp_path, vhost_scsi(daemon.socket("vm"))))
        booted.set()
        changes.result()

        guest.check(verifying_fio(guest.disk(0)))
        assert iostat(daemon, disk)["bytes_written"] == 4 << 20
        guest.wait_until("[ ! -e /sys/bus/scsi/devices/0:0:1:0 ]")

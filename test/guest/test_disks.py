"""A guest that SeaBIOS starts from one of our disks, with every kind of back end beside it."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.calls import iostat, wait_vacant
from support.daemon import Daemon
from support.qemu import (
    HUGEPAGES,
    KERNEL_ARGUMENTS,
    QEMU_VERSIONS,
    SHARING_CORES,
    Guest,
    vhost_scsi,
)
from support.qemu_images import write_boot_disk
from support.qemu_load import EXT4_PROGRAMS, FIO, cores_serving, exercise_ext4, sparse_file
from support.qemu_packages import output_of

FILES = ["aio512", "aio4096", "uring512", "uring4096"]
STORES = ["malloc512", "malloc4096", *FILES, "wholep1"]
TARGETS = {name: target for target, name in enumerate(["boot", *STORES, "wholep0"])} | {"null": 255}


def create_disks(daemon, folder):
    write_boot_disk(folder / "boot", KERNEL_ARGUMENTS, programs=EXT4_PROGRAMS)
    daemon.rpc("bdev_aio_create", name="boot", filename=str(folder / "boot"))
    for size in (512, 4096):
        daemon.malloc(f"malloc{size}", 32, size)
        for engine in ("aio", "uring"):
            path = sparse_file(folder / f"{engine}{size}", 32)
            daemon.rpc(
                f"bdev_{engine}_create", name=f"{engine}{size}", filename=path, block_size=size
            )
    daemon.malloc("whole", 64)
    daemon.rpc("bdev_split_create", base_bdev="whole", split_count=2)
    daemon.rpc("bdev_null_create", name="null", block_size=512, num_blocks=3 << 31)

    daemon.controller("vm")
    for name, target in TARGETS.items():
        daemon.rpc(
            "vhost_scsi_controller_add_target", ctrlr="vm", scsi_target_num=target, bdev_name=name
        )


@pytest.fixture(scope="module", params=QEMU_VERSIONS)
def rig(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("disks")
    with Daemon(*SHARING_CORES) as daemon:
        create_disks(daemon, folder)
        devices = vhost_scsi(daemon.socket("vm"))
        with Guest(folder, devices, qemu=request.param, boot="firmware") as guest:
            yield SimpleNamespace(daemon=daemon, guest=guest, folder=folder)


@pytest.fixture
def guest(rig):
    yield rig.guest
    print(rig.guest.console(), rig.guest.messages(), rig.daemon.log())
    rig.guest.assert_no_io_errors()


def identities(guest):
    """Each disk's serial number and WWN, by target."""
    listing = guest.check(
        """for disk in /sys/bus/scsi/devices/0:0:*; do
            echo "$disk $(tail -c +5 "$disk/vpd_pg80") $(cat "$disk/wwid")"
        done"""
    )
    found = re.findall(r"0:0:(\d+):0 (\S+) +(\S+)$", listing, re.MULTILINE)
    return {int(target): (serial, wwn) for target, serial, wwn in found}


def test_seabios_boots_from_the_disk(rig, guest):
    assert "BOOT_IMAGE=/linux" in guest.check("cat /proc/cmdline")
    assert iostat(rig.daemon, "boot")["bytes_read"] > 16 << 20
    assert guest.messages() == ""


def test_guest_memory_has_the_page_size_asked_for(rig, guest):
    smaps = Path(f"/proc/{rig.daemon.pid}/smaps").read_text()
    sizes = re.findall(r"memfd:memory-backend.*?KernelPageSize: +(\d+)", smaps, re.DOTALL)
    assert set(sizes) == {"2048" if HUGEPAGES else "4"}


def test_each_disk_has_its_own_serial_number_and_wwn(guest):
    found = identities(guest)

    assert sorted(found) == sorted(TARGETS.values())
    assert len({serial for serial, _ in found.values()}) == len(TARGETS)
    assert len({wwn for _, wwn in found.values()}) == len(TARGETS)
    assert all(re.fullmatch("naa.6[0-9a-f]{31}", wwn) for _, wwn in found.values()), found


@pytest.mark.parametrize("name", STORES)
def test_ext4_under_verifying_fio(rig, guest, name):
    disk = guest.disk(TARGETS[name])
    block_size = "4096" if name.endswith("4096") else "512"
    assert guest.disk_attribute(disk, "queue/logical_block_size") == block_size
    assert guest.disk_attribute(disk, "size") == "65536"

    exercise_ext4(guest, disk, note=f"written through {name}")

    if name in FILES:
        note = output_of("debugfs", "-R", "cat note", rig.folder / name, stdin=subprocess.DEVNULL)
        assert note == f"written through {name}\n"


def test_a_null_disk_past_2_tib_takes_reads_and_writes(rig, guest):
    disk = guest.disk(TARGETS["null"])
    assert guest.disk_attribute(disk, "size") == "6442450944"
    before = iostat(rig.daemon, "null")

    guest.check(
        f"{FIO} --filename={disk} --iodepth=32 --offset=2500g --size=2m "
        "--name=write --rw=randwrite --name=read --rw=randread"
    )

    after = iostat(rig.daemon, "null")
    assert after["bytes_written"] - before["bytes_written"] == 2 << 20
    assert after["bytes_read"] - before["bytes_read"] == 2 << 20


def test_the_queues_of_one_guest_run_on_two_reactors(rig, guest):
    disk = guest.disk(TARGETS["wholep0"])
    assert guest.check(f"ls /sys/block/{Path(disk).name}/mq").split() == ["0", "1"]

    assert len(set(cores_serving(rig.daemon, "vm", guest, disk))) == 2


def test_a_reboot_and_a_new_qemu_find_the_same_disks(rig, guest):
    before = identities(guest)
    target = TARGETS["wholep0"]
    read = "dd if={} bs=512 count=1 iflag=direct status=none | head -c 5".format

    guest.check(f"printf first | dd of={guest.disk(target)} conv=fsync")
    guest.assert_no_io_errors()
    guest.reboot()
    assert guest.check(read(guest.disk(target))) == "first"

    guest.check(f"printf again | dd of={guest.disk(target)} conv=fsync")
    guest.assert_no_io_errors()
    guest.kill()
    wait_vacant(rig.daemon, "vm")
    guest.launch()
    guest.wait_booted()
    assert guest.check(read(guest.disk(target))) == "again"
    assert identities(guest) == before

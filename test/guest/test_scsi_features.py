"""Fencing, protection information, thin provisioning and live changes, as Linux uses them."""

import os
import re
from pathlib import Path

from support import scsi
from support.conformance import generic_device
from support.qemu import Guest, vhost_scsi
from support.qemu_load import VerifyingLoad, verifying_fio

MIB = 1 << 20
PROGRAMS = ["sg_persist", "sg_turs", "sg_xcopy", "mkfs.ext4"]
CONFLICT = 24  # sg3_utils' exit status


def boot(tmp_path, socket, **properties):
    return Guest(tmp_path, vhost_scsi(socket, **properties), programs=PROGRAMS)


def write_block(guest, text):
    return guest.run(f"echo {text} | dd of=/dev/sda bs=512 conv=sync oflag=direct").status == 0


def test_one_guest_fences_another(daemon, tmp_path):
    daemon.malloc("shared")
    with (
        boot(tmp_path, daemon.controller("node1", "shared")) as one,
        boot(tmp_path, daemon.controller("node2", "shared")) as two,
    ):
        one.check("sg_persist --out --register --param-sark=0x1 /dev/sda")
        two.check("sg_persist --out --register --param-sark=0x2 /dev/sda")
        one.check("sg_persist --out --reserve --param-rk=0x1 --prout-type=5 /dev/sda")
        assert write_block(one, "one") and write_block(two, "two")
        status = two.check("sg_persist --in --read-full-status /dev/sda")
        assert re.search(r"Key=0x1\b.*Reservation holder.*node1.*Key=0x2\b.*node2", status, re.S)

        fence = "--out --preempt-abort --param-rk=0x2 --param-sark=0x1 --prout-type=5 /dev/sda"
        two.check(f"sg_persist {fence}")
        assert "Registrations preempted" in one.run("sg_turs -v /dev/sda").output
        assert not write_block(one, "fenced")
        assert "reservation conflict" in one.check("dmesg")
        take_back = "--out --preempt --param-rk=0x1 --param-sark=0x2 --prout-type=5 /dev/sda"
        assert one.run(f"sg_persist {take_back}").status == CONFLICT
        assert one.check("dd if=/dev/sda count=1 iflag=direct 2>/dev/null | head -n 1") == "two\n"

        one.check("sg_persist --out --register --param-sark=0x1 /dev/sda")
        assert write_block(one, "back")
        two.assert_no_io_errors()


def test_protection_information_from_the_block_layer_to_the_medium(daemon, tmp_path):
    daemon.malloc("type1", 16, md_size=8, dif_type=1)
    daemon.malloc("type3", 16, block_size=4096, md_size=8, dif_type=3)
    part = daemon.rpc("bdev_split_create", base_bdev="type1", split_count=2)[1]
    with boot(tmp_path, daemon.controller("vm", part, "type3"), t10_pi=True) as guest:
        disks = [guest.disk(0), guest.disk(1)]
        formats = [guest.disk_attribute(disk, "integrity/format") for disk in disks]
        assert formats == ["T10-DIF-TYPE1-CRC", "T10-DIF-TYPE3-CRC"]
        guest.check(verifying_fio(*disks))
        for disk in disks:
            guest.check(f"blkdiscard -l {MIB} {disk}; dd if={disk} of=/dev/null bs=1M iflag=direct")
        guest.assert_no_io_errors()

        for disk in disks:
            marker = f"marks a block of {disk}"
            guest.check(f"echo {marker} | dd of={disk} bs=4k seek=9 conv=sync oflag=direct")
            scsi.corrupt_ram_disk(daemon, marker.encode(), 16)
            status, output = guest.run(f"dd if={disk} bs=4k skip=9 count=1 iflag=direct")
            assert status != 0 and marker[1:] not in output
        assert guest.check("dmesg").count("Logical block guard check failed") >= 2


def anonymous_bytes(daemon):
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s+(\d+) kB", status)[1]) << 10


def check_space_comes_back(guest, disk, used_bytes):
    """By fstrim after a file is deleted, and by blkdiscard."""
    guest.check(f"modprobe ext4; mkfs.ext4 -q -O ^has_journal {disk}; mount -t ext4 {disk} /mnt")
    guest.check("yes | head -c 25165824 >/mnt/big; sync; rm /mnt/big; sync")
    full = used_bytes()
    guest.check("fstrim /mnt; umount /mnt")
    assert full - used_bytes() >= 20 * MIB

    guest.check(f"yes | dd of={disk} bs=1M count=24 iflag=fullblock oflag=direct")
    full = used_bytes()
    guest.check(f"blkdiscard {disk}")
    assert full - used_bytes() >= 20 * MIB
    guest.check(f"dd if={disk} bs=1M count=2 iflag=direct | cmp -n {2 * MIB} - /dev/zero")


def test_trimming_frees_space_and_copies_are_offloaded(daemon, tmp_path):
    image = daemon.image("image", 64)
    daemon.rpc("bdev_aio_create", name="file", filename=image)
    with boot(tmp_path, daemon.controller("vm", "file", daemon.malloc("ram", 64))) as guest:
        file, ram = guest.disk(0), guest.disk(1)
        check_space_comes_back(guest, file, lambda: os.stat(image).st_blocks * 512)
        assert os.stat(image).st_blocks * 512 < MIB
        check_space_comes_back(guest, ram, lambda: anonymous_bytes(daemon))

        guest.check(f"yes copied | dd of={ram} bs=1M count=1 iflag=fullblock oflag=direct")
        sg_file, sg_ram = generic_device(guest, 0), generic_device(guest, 1)
        guest.check(f"sg_xcopy if={sg_ram} of={sg_file} bs=512 count=2048")
        guest.check(f"sg_xcopy if={sg_file} of={sg_file} bs=512 count=2048 seek=2048")
        with open(image, "rb") as content:
            assert content.read(2 * MIB) == (b"copied\n" * MIB)[:MIB] * 2
        guest.assert_no_io_errors()


def wait_for_disks(guest, count):
    guest.wait_until(f'[ "$(ls /sys/block | grep -c ^sd)" = {count} ]')


def wait_for_size(guest, disk, mib):
    guest.wait_until(f'[ "$(cat /sys/block/{Path(disk).name}/size)" = {mib * 2048} ]')


def test_disks_come_go_and_grow_with_no_rescan(daemon, tmp_path):
    def add_null(target, **params):
        name = f"null{target}.{params.get('lun', 0)}"
        daemon.rpc("bdev_null_create", name=name, num_blocks=2048, block_size=512)
        scsi.add_disk(daemon, "vm", target, name, **params)

    def grow(name, mib):
        daemon.image(name, mib)
        daemon.rpc(f"bdev_{name}_rescan", name=name)

    for engine in ("aio", "uring"):
        daemon.rpc(f"bdev_{engine}_create", name=engine, filename=daemon.image(engine, 8))
    with boot(tmp_path, daemon.controller("vm", "aio", "uring")) as guest:
        aio, uring = guest.disk(0), guest.disk(1)
        load = VerifyingLoad(guest, aio)
        for target in range(2, 66):
            add_null(target)
        grow("aio", 12)
        wait_for_disks(guest, 66)
        wait_for_size(guest, aio, 12)
        for target in range(3, 66):
            scsi.remove_disk(daemon, "vm", target)
        wait_for_disks(guest, 3)

        guest.qmp("stop")
        add_null(0, lun=5, readonly=True, serial="volume-7", wwn="5000000000000007")
        scsi.remove_disk(daemon, "vm", 2)
        grow("uring", 20)
        guest.qmp("cont")
        guest.wait_until("[ -d /sys/bus/scsi/devices/0:0:0:5/block ]")
        guest.wait_until("[ ! -e /sys/bus/scsi/devices/0:0:2:0 ]")
        wait_for_disks(guest, 3)
        wait_for_size(guest, uring, 20)
        added = guest.disk(0, lun=5)
        assert guest.disk_attribute(added, "ro") == "1"
        assert guest.disk_attribute(added, "device/wwid") == "naa.5000000000000007"
        assert guest.disk_attribute(added, "device/vpd_pg80").endswith("volume-7")
        load.finish()

"""A guest's file system, through vhost-user-scsi and the NVMe driver, to an emulated drive.

The guest has a balloon, and discards memory while fio verifies. Another disk of the same daemon
is missing all the while.
"""

import tempfile
from pathlib import Path

import pytest
from support.manual import commands, write_script
from support.nvme_bed import NvmeGuest, image_path, inner_guest
from support.qemu_load import rounds
from support.qemu_packages import output_of


def follow_the_manual(guest):
    """It is done here because this guest has one drive, as the manual's reader does."""
    for pages in ["getting-started.md", "operations.md"], ["nvme.md"]:
        text = "".join(commands(page, "drive") for page in pages)
        with tempfile.TemporaryDirectory() as home:
            guest.check(str(write_script(Path(home), text)))
    with tempfile.TemporaryDirectory() as home:  # last, as it overwrites the first namespace
        text = commands("volumes.md", "drive") + commands("volumes.md")
        guest.check(str(write_script(Path(home), text)), timeout=1200)


ALL_WAYS = [(way, huge) for way in ("inflation", "free_page_reporting") for huge in (False, True)]


@pytest.mark.soak
@pytest.mark.timeout(2400)
@pytest.mark.parametrize(("way", "hugepages"), rounds(ALL_WAYS[:1], ALL_WAYS))
def test_a_guest_inside_a_guest_keeps_ext4_on_the_drive(daemon, tmp_path, way, hugepages):
    outer = NvmeGuest(tmp_path, ["plain"], 48, memory_mib=1280)
    image = image_path(outer.shared, "plain", 3)
    # Booting takes minutes under two layers of emulation, so it is done out here.
    daemon.rpc("bdev_aio_create", name="image", filename=str(image), block_size=4096)
    with inner_guest(tmp_path, daemon.controller("vm", "image"), way != "inflation") as inner:
        inner.check("modprobe virtio_balloon")
        inner.check("mkfs.ext4 -q /dev/sda; modprobe ext4; mount -t ext4 /dev/sda /mnt; sync")
        inner.save(outer.shared / "inner-guest")
    daemon.stop()

    with outer:
        outer.bind("plain")
        outer.check(f"echo {192 * hugepages} >/proc/sys/vm/nr_hugepages")
        scenario = outer.scenario(way, "balloon_scenarios")
        print(outer.check(f"VSCSI_HUGEPAGES={int(hugepages)} {scenario}", timeout=2300))
        assert outer.take_errors() == []
        follow_the_manual(outer)

    output_of("e2fsck", "-fn", image)
    assert output_of("debugfs", "-R", "cat note", image) == "from-the-inner-guest\n"

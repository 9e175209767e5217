"""The NVMe driver through VFIO, on QEMU's emulated drives behind an IOMMU of 39 bits."""

import pytest
from support.daemon import wait_until
from support.nvme_bed import DRIVES, NvmeGuest

SPARE = DRIVES["spare"].address
EXPOSED = DRIVES["exposed"].address


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    with NvmeGuest(tmp_path_factory.mktemp("nvme"), DRIVES, 39, memory_mib=1024) as guest:
        guest.check("echo never >/sys/kernel/mm/transparent_hugepage/shmem_enabled")
        # Its interrupts do not arrive, so the kernel's driver would hang on it.
        guest.check(f"echo none >/sys/bus/pci/devices/{EXPOSED}/driver_override")
        guest.bind(*DRIVES.keys() - {"spare", "exposed"})
        yield guest


@pytest.fixture
def guest(booted):
    booted.take_errors()
    yield booted
    assert booted.take_errors() == []


@pytest.mark.parametrize(
    "scenario",
    ["any_buffer_shape", "namespaces_and_commands", "protection", "striping", "resets_under_load"],
)
def test_io(guest, scenario):
    guest.check(guest.scenario(scenario))


@pytest.mark.parametrize("scenario", ["copying_to_drives", "the_kernels_devices"])
def test_nbd(guest, scenario):
    guest.check(guest.scenario(scenario, "nbd_scenarios"))


def test_a_drive_that_is_ejected_under_load_is_handed_back(guest):
    job = guest.start(guest.scenario("ejection_under_load"))
    wait_until(lambda: (guest.shared / "loaded").exists() or not job.running(), "the load")
    guest.qmp("device_del", id="ejected")
    status, output = job.wait()
    assert status == 0, output


def test_a_drive_that_vanishes_under_load_fails_only_its_own_io(guest):
    guest.check(guest.scenario("removal_under_load"))
    # Until it learns of the loss, the driver cannot help touching registers that are gone.
    assert [line for line in guest.take_errors() if not line.startswith("Invalid ")] == []


@pytest.mark.parametrize("scenario", ["link_reset", "removal_from_the_bus_and_return"])
def test_a_drive_that_drops_out_comes_back(guest, scenario):
    guest.check(guest.scenario(scenario))
    assert [line for line in guest.take_errors() if not line.startswith("Invalid ")] == []


def give_the_spare_to_the_kernel(guest):
    """Returns its disk."""
    guest.check(f"scripts/setup.sh unbind {SPARE}")
    guest.wait_until(f"scripts/setup.sh status {SPARE} | grep -q disks=")
    return "/dev/" + guest.check(f"scripts/setup.sh status {SPARE}").split("disks=")[1].strip()


def test_first_time_mistakes_are_told_their_cure(booted):
    give_the_spare_to_the_kernel(booted)
    booted.check(booted.scenario("mistakes"))


def test_setup_refuses_a_drive_that_is_in_use(booted):
    def refusal(arguments):
        status, output = booted.run(f"scripts/setup.sh {arguments}")
        assert status == 1, output
        return output

    def refusal_during(begin, end):
        booted.check(begin)
        output = refusal(f"bind {SPARE}")
        booted.check(end)
        return output

    def refusal_beside(command):
        job = booted.start(f"{command} && touch /run/begun && exec sleep 600")
        booted.wait_until("rm /run/begun 2>/dev/null")
        output = refusal(f"bind {SPARE}")
        job.signal()
        job.wait()
        return output

    disk = give_the_spare_to_the_kernel(booted)
    part = f"{disk}p1"
    booted.check(f"modprobe -a ext4 loop md_mod; addpart {disk} 1 2048 16384; mkfs.ext4 -q {part}")
    mount = f"mount {part} /mnt"
    assert f"{part} is mounted on /mnt" in refusal_during(mount, "umount /mnt")
    assert f"{disk} is claimed" in refusal_during(
        f"touch /run/other; unshare --mount=/run/other {mount}", "umount /run/other"
    )
    assert f"{part} is swap" in refusal_during(f"mkswap {part}; swapon {part}", f"swapoff {part}")
    assert "held by loop0" in refusal_during(f"losetup /dev/loop0 {disk}", "losetup -d /dev/loop0")
    md = "/sys/block/md0/md"
    assert f"{part} is held by md0" in refusal_during(
        f"""echo md0 >/sys/module/md_mod/parameters/new_array
        echo none >{md}/metadata_version
        cat /sys/class/block/{part.removeprefix("/dev/")}/dev >{md}/new_dev""",
        f"echo clear >{md}/array_state",
    )
    assert f"{disk} is open in process" in refusal_beside(f"exec 5<{disk}")

    assert "Name the drives" in refusal("bind")
    assert "no NVMe drive at 00:00.0" in refusal("bind 00:00.0")
    assert "not behind an IOMMU" in refusal(f"bind {SPARE} {EXPOSED}")
    assert f"{SPARE} driver=nvme" in booted.check("scripts/setup.sh status")
    booted.bind("spare")
    assert f"{SPARE} driver=vfio-pci" in booted.check(f"scripts/setup.sh status {SPARE}")

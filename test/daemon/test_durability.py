"""A flush, and a write with FUA, reach the medium through every stack of devices."""

import shutil
import subprocess

import pytest
from support.calls import delay_device
from support.frontend import Shape
from support.storage import (
    FUA,
    KIB,
    MIB,
    array,
    attach,
    faulty,
    flush_count,
    image,
    noise,
    serve,
    submit_flush,
)

DATA = noise(256 * KIB)


def split(daemon, base):
    return daemon.rpc("bdev_split_create", base_bdev=base, split_count=1)[0]


# Each makes a disk out of "a" (aio) and "b" (uring), and says where a write straddles its devices.
STACKS = {
    "aio": lambda daemon: ("a", [0], 0),
    "uring": lambda daemon: ("b", [1], 0),
    "split": lambda daemon: (split(daemon, "a"), [0], 0),
    "error": lambda daemon: (faulty(daemon, "b"), [1], 0),
    "delay": lambda daemon: (delay_device(daemon, "a", 100, 100), [0], 0),
    "raid0": lambda daemon: (array(daemon, ["a", "b"]), [0, 1], 0),
    "concat": lambda daemon: (array(daemon, ["a", "b"], level="concat"), [0, 1], 7 * MIB - 4096),
    "all": lambda daemon: (
        split(
            daemon,
            array(daemon, [delay_device(daemon, "a", 100), faulty(daemon, split(daemon, "b"))]),
        ),
        [0, 1],
        0,
    ),
}


@pytest.mark.threads
@pytest.mark.parametrize("stack", STACKS)
def test_every_drive_is_told_to_empty_its_cache(host, daemon, stack):
    devices = [host.loop(), host.loop()]
    serve(daemon, "aio", devices[0], "a")
    serve(daemon, "uring", devices[1], "b")
    disk, used, offset = STACKS[stack](daemon)

    def flushed_by(action):
        """A loop device has no FUA, so the kernel gives it a flush after such a write."""
        before = [flush_count(device) for device in devices]
        action()
        return [i for i, device in enumerate(devices) if flush_count(device) > before[i]]

    with attach(daemon, disk, queues=2) as vm:
        lba = offset // 512
        assert flushed_by(lambda: vm.write(lba, DATA)) == []
        assert flushed_by(lambda: vm.flush(queue=1)) == used
        assert flushed_by(lambda: vm.write(lba, DATA, flags=FUA)) == used
        assert flushed_by(lambda: vm.write(lba, DATA, flags=FUA, shape=Shape(offset=1))) == used
        vm.write(lba, DATA)
    assert flushed_by(daemon.stop) == [0, 1]


def after_power_cut(backing, name):
    """The file as it is on the medium now, once the journal has been replayed."""
    copy = shutil.copyfile(backing, backing.with_name("crashed"))
    subprocess.run(["e2fsck", "-y", "-E", "journal_only", copy], capture_output=True, check=True)
    return subprocess.run(
        ["debugfs", "-R", f"cat {name}", copy], capture_output=True, check=True
    ).stdout


@pytest.mark.parametrize("sector_bytes", [512, 4096], ids=["direct", "cached"])
def test_what_was_acknowledged_survives_a_power_cut(host, daemon, engine, sector_bytes):
    backing = image(host.memory / "backing", 16)
    path = image(host.ext4(host.loop(backing, sector_bytes=sector_bytes)) / "disk", 1)
    with attach(daemon, serve(daemon, engine, path), queues=2) as vm:
        vm.write(0, DATA)
        vm.flush(queue=1)
        assert after_power_cut(backing, "disk")[: 256 * KIB] == DATA
        vm.write(512, DATA, flags=FUA)
        assert after_power_cut(backing, "disk")[256 * KIB : 512 * KIB] == DATA


@pytest.mark.threads
def test_flushes_from_many_queues_all_end(host, daemon):
    members = [serve(daemon, "aio", host.loop(), f"member{i}") for i in range(3)]
    with attach(daemon, array(daemon, members), queues=2) as vm:
        with vm.batch():
            flushes = [submit_flush(vm, queue=i % 2) for i in range(100)]
        assert all(flush.wait().ok for flush in flushes)

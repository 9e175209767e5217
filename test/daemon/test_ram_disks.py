"""RAM disks: the memory that they take and give back."""

import os
import re
import uuid
from pathlib import Path

import pytest
from support.scsi import unmap
from support.storage import KIB, MIB, attach, noise, refusal
from support.usage import reactor_work, resident_kib

DISK_BYTES = 8 * MIB
RANGES = [
    (512, 512),
    (3 * KIB, 64 * KIB),
    (100 * KIB, 2 * MIB - 512),
    (MIB + 512, 2 * MIB),
    (2 * MIB - 512, 4 * MIB + KIB),
]


@pytest.mark.parametrize("protection", [{}, {"md_size": 8, "dif_type": 1}], ids=["plain", "type 1"])
def test_unmap_zeroes_its_range_and_nothing_else(daemon, protection):
    """Short, medium and long ranges are cleared in three different ways."""
    data = noise(DISK_BYTES)
    with attach(daemon, daemon.malloc("disk", DISK_BYTES // MIB, **protection)) as vm:
        for start, size in RANGES:
            vm.write(0, data)
            assert unmap(vm, start // 512, size // 512).wait().ok
            assert (
                vm.read(0, DISK_BYTES // 512) == data[:start] + bytes(size) + data[start + size :]
            )


def test_unmapping_what_was_never_written_takes_no_memory(daemon):
    with attach(daemon, daemon.malloc("disk", 512)) as vm:
        before_kib = resident_kib(daemon.pid)
        for start in range(0, 512 * MIB, 4 * MIB):
            assert unmap(vm, start // 512 + 1, MIB // 512).wait().ok
        assert resident_kib(daemon.pid) - before_kib < 32 * KIB


def test_new_memory_is_committed_off_the_reactor_and_locked(start_daemon):
    daemon = start_daemon(reactors=1)
    with attach(daemon, daemon.malloc("disk", 128)) as vm:
        for _ in range(2):
            before = reactor_work(daemon)["faults"]
            for start in range(0, 128 * MIB, 2 * MIB):
                vm.write(start // 512, b"x" * 512)
            faults = reactor_work(daemon)["faults"] - before
            assert locked_kib(daemon.pid) >= 128 * KIB
            assert unmap(vm, 0, 128 * MIB // 512).wait().ok
            assert locked_kib(daemon.pid) < 8 * KIB
        assert faults < 32


def locked_kib(pid):
    return int(re.search(r"Locked: *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text())[1])


def test_disks_that_together_exceed_the_memory_need_overcommit(start_daemon):
    daemon = start_daemon()
    host_mib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // MIB
    limit_mib = int(re.search(r"has (\d+) MiB", refusal(daemon.malloc, "a", host_mib + 1))[1])
    assert limit_mib <= host_mib
    mib = limit_mib * 2 // 5
    daemon.malloc("a", mib)
    daemon.malloc("b", mib)
    assert "pass `overcommit`" in refusal(daemon.malloc, "c", mib)
    daemon.rpc("bdev_malloc_delete", name="b")
    daemon.malloc("c", mib)
    daemon.malloc("d", mib, overcommit=True)

    size = {"num_blocks": mib * 2048, "block_size": 512}
    saved = [("bdev_malloc_create", size | {"name": n, "uuid": str(uuid.uuid4())}) for n in "abc"]
    assert start_daemon(config=saved).bdevs().keys() == {"a", "b", "c"}


def test_the_control_groups_limit_counts(start_daemon):
    """A parent's limit too. The daemon is moved into a group that the test makes under its own."""
    groups = Path("/proc/self/cgroup").read_text()
    if own := re.search(r":memory:/(.*)", groups):
        parent, limit = Path("/sys/fs/cgroup/memory", own[1]), "memory.limit_in_bytes"
    else:
        parent, limit = Path("/sys/fs/cgroup"), "memory.max"
    outer = parent / f"vscsi-test-{os.getpid()}"
    inner = outer / "inner"
    daemon = start_daemon()
    inner.mkdir(parents=True)
    try:
        (outer / limit).write_text(str(1024 * MIB))
        (inner / "cgroup.procs").write_text(str(daemon.pid))
        assert "has 1024 MiB" in refusal(daemon.malloc, "disk", 1025)
        daemon.malloc("disk", 1024)
    finally:
        daemon.stop()
        inner.rmdir()
        outer.rmdir()


def test_md_interleave_means_nothing_without_metadata(daemon):
    daemon.malloc("plain", md_interleave=True)
    assert "md_interleave" in refusal(
        daemon.malloc, "t1", md_interleave=True, md_size=8, dif_type=1
    )

"""A RAM disk clears short, medium and long ranges in three different ways."""

import pytest
from support.scsi import unmap
from support.storage import KIB, MIB, attach, noise
from support.usage import resident_kib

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

"""A front end that discards pages as a balloon does, for a drive behind VFIO or the model."""

import contextlib
import mmap
import os
import random

from support.calls import iostat
from support.daemon import wait_until
from support.frontend import ScsiFrontend, Shape
from support.frontend_memory import MIB, PAGE, Region

HUGEPAGE = 2 * MIB
STEP = 64 * MIB  # the daemon pins this much at a time
HIGH = 1 << 32

noise = random.Random(1).randbytes


def allocated_region(address, size, page_size):
    fd = os.memfd_create("test-guest", os.MFD_HUGETLB if page_size == HUGEPAGE else 0)
    os.posix_fallocate(fd, 0, size)
    return Region(address, size, fd)


class BalloonedVm(ScsiFrontend):
    """Its rings are in low memory, and its data in `high`. `disk` is the drive under target 0."""

    def __init__(self, daemon, socket, disk, high, page_size=PAGE):
        super().__init__(socket, regions=[(0, MIB), high])
        self.daemon, self.disk, self.page_size = daemon, disk, page_size
        self.high = self.memory.regions[1]
        self.clear_unit_attentions()

    def at(self, page, **shape):
        return Shape(address=self.high.address + page, **shape)

    def discard(self, offset):
        self.high.map.madvise(mmap.MADV_REMOVE, offset - offset % self.page_size, self.page_size)

    def bounced(self):
        return iostat(self.daemon, self.disk)["bytes_bounced"]

    def copies(self, shape, size=PAGE):
        """Writes and reads through `shape`. Returns whether the daemon copied any of that."""
        before, data = self.bounced(), noise(size)
        self.write(0, data, shape=shape)
        assert self.read(0, size // 512, shape=shape) == data
        return self.bounced() != before

    def wait_zero_copy(self, shape, size=PAGE):
        wait_until(lambda: not self.copies(shape, size), "zero copy")


@contextlib.contextmanager
def ballooned_vm(daemon, disk, *others, size=8 * MIB, page_size=PAGE, name="vm"):
    high = allocated_region(HIGH, size, page_size)
    socket = daemon.controller(name, disk, *others)
    with BalloonedVm(daemon, socket, disk, high, page_size) as vm:
        yield vm


def reuse_discarded_pages(vm):
    """Each request follows its discard at once. What it moved is checked through low memory."""
    edge = 2 * HUGEPAGE
    for size, shape, discarded in [
        (PAGE, vm.at(edge), edge),
        (512, vm.at(edge - PAGE, offset=PAGE - 4), edge),  # its last bytes
        (16 * PAGE, vm.at(edge - 8 * PAGE), edge),  # the middle of one segment
        (3 * PAGE, vm.at(edge - 4 * PAGE, segments=[PAGE] * 2), edge),  # the last of three
        (64 * PAGE, vm.at(edge - 48 * PAGE), edge),  # of a request that may be split
    ]:
        for writes in True, False:
            vm.wait_zero_copy(shape, size)
            data, before = noise(size), vm.bounced()
            vm.discard(discarded)
            vm.write(0, data, **({"shape": shape} if writes else {}))
            assert vm.read(0, size // 512, **({} if writes else {"shape": shape})) == data
            assert vm.bounced() > before
    vm.wait_zero_copy(vm.at(edge))

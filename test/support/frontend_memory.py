"""A guest's memory, the shapes of buffers in it, and the dirty log over it."""

import bisect
import dataclasses
import itertools
import mmap
import os
import struct

PAGE = 4096
MIB = 1 << 20

POISON = b"\xa5"  # fills a buffer that the device is to write
GUARD = b"\x5aguard\x5a\x5a" * 2  # lies on both sides of every buffer

# Where the front end claims to have mapped guest address 0.
USER_BASE = 0x7F00_0000_0000


def whole_pages(size):
    return -(-size // PAGE) * PAGE


class SharedFile:
    """A mapped memfd, or a mapping of `fd`, which it then owns."""

    def __init__(self, size, fd=None, offset=0):
        if fd is None:
            fd = os.memfd_create("test-guest")
            os.ftruncate(fd, offset + size)
        self.fd = fd
        self.size = size
        self.offset = offset
        self.map = mmap.mmap(fd, size, offset=offset)

    def close(self):
        self.map.close()
        os.close(self.fd)


class Region(SharedFile):
    def __init__(self, address, size, fd=None, offset=0):
        super().__init__(size, fd, offset)
        self.address = address

    def entry(self):
        """As SET_MEM_TABLE carries it."""
        return struct.pack("<4Q", self.address, self.size, USER_BASE + self.address, self.offset)


def memory_table(regions):
    """The payload and descriptors of a SET_MEM_TABLE."""
    payload = struct.pack("<II", len(regions), 0) + b"".join(r.entry() for r in regions)
    return payload, [region.fd for region in regions]


class Memory:
    """Regions, and an allocator of whole pages in the first. Shapes can name the others."""

    def __init__(self, regions):
        self.regions = [r if isinstance(r, Region) else Region(*r) for r in regions]
        # A ring at address 0 would mean that there is none.
        self._free = [(self.regions[0].address + PAGE, self.regions[0].size - PAGE)]

    def close(self):
        for region in self.regions:
            region.close()

    @property
    def end(self):
        return max(region.address + region.size for region in self.regions)

    def locate(self, address):
        for region in self.regions:
            if 0 <= address - region.address < region.size:
                return region, address - region.address
        raise IndexError(f"no guest memory at {address:#x}")

    def read(self, address, size):
        region, offset = self.locate(address)
        data = region.map[offset : offset + size]
        if len(data) < size:
            data += self.read(address + len(data), size - len(data))
        return data

    def write(self, address, data):
        region, offset = self.locate(address)
        fits = min(len(data), region.size - offset)
        region.map[offset : offset + fits] = data[:fits]
        if fits < len(data):
            self.write(address + fits, data[fits:])

    def words(self, address, count):
        """A view whose 16-bit items are each read and written in one access."""
        region, offset = self.locate(address)
        return memoryview(region.map)[offset : offset + 2 * count].cast("H")

    def allocate(self, size):
        size = whole_pages(size)
        for i, (address, room) in enumerate(self._free):
            if room >= size:
                self._free[i : i + 1] = [(address + size, room - size)] if room > size else []
                return address
        raise MemoryError(f"the guest has no room for {size} bytes; give it larger regions")

    def release(self, address, size):
        size = whole_pages(size)
        first = last = bisect.bisect(self._free, (address, 0))
        if last < len(self._free) and self._free[last][0] == address + size:
            size += self._free[last][1]
            last += 1
        if first and sum(self._free[first - 1]) == address:
            first -= 1
            address, size = self._free[first][0], size + self._free[first][1]
        self._free[first:last] = [(address, size)]


@dataclasses.dataclass(frozen=True)
class Shape:
    """How a request's data lies in guest memory. No two segments are adjacent."""

    segments: tuple | list = ()  # their lengths; what is left over makes one more
    offset: int | tuple | list = 0  # of each segment in its page; a list is repeated
    address: int | None = None  # of the first segment's page, outside the allocator's use
    merged: bool = False  # headers and data are one run of bytes, which `segments` cuts
    indirect: bool | None = None  # None: as negotiated

    def cut(self, data):
        pieces, start = [], 0
        for length in self.segments:
            if start >= len(data):
                break
            pieces.append(data[start : start + length])
            start += length
        return pieces + [data[start:]] if start < len(data) else pieces


PLAIN = Shape()


class Buffer:
    """Bytes in guest memory, cut to a shape, with guards around each segment."""

    def __init__(self, memory, content, shape=PLAIN):
        self.memory = memory
        pieces = shape.cut(content)
        offsets = [shape.offset] if isinstance(shape.offset, int) else shape.offset
        places, end = [], PAGE
        for piece, offset in zip(pieces, itertools.cycle(offsets)):
            places.append(end + offset)
            end = whole_pages(end + offset + len(piece) + 2 * len(GUARD))
        self._allocation = (memory.allocate(end), end) if shape.address is None else None
        base = self._allocation[0] if self._allocation else shape.address - PAGE
        self.segments = [(base + at, len(p)) for at, p in zip(places, pieces, strict=True)]
        for (address, _), piece in zip(self.segments, pieces, strict=True):
            memory.write(address - len(GUARD), GUARD + piece + GUARD)

    def read(self):
        pieces = []
        for address, size in self.segments:
            guarded = self.memory.read(address - len(GUARD), size + 2 * len(GUARD))
            assert guarded.startswith(GUARD) and guarded.endswith(GUARD), (
                f"the device wrote outside the {size} bytes at {address:#x}"
            )
            pieces.append(guarded[len(GUARD) : -len(GUARD)])
        return b"".join(pieces)

    def release(self):
        if self._allocation:
            self.memory.release(*self._allocation)


def pages_of(address, size):
    return set(range(address // PAGE, (address + size - 1) // PAGE + 1))


class DirtyLog(SharedFile):
    """One bit for each page of guest memory."""

    def __init__(self, memory):
        super().__init__(-(-memory.end // (PAGE * 64)) * 8)

    def pages(self):
        return {
            8 * index + bit
            for index, byte in enumerate(self.map[:])
            if byte
            for bit in range(8)
            if byte >> bit & 1
        }

    def clear(self):
        self.map[:] = bytes(self.size)

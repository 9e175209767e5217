"""The real libblkio, from Debian 13's package, driven through its C interface."""

import ctypes
import functools
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from .qemu_packages import PrivateApt, cached

FUA = 1


class MemoryRegion(ctypes.Structure):
    _fields_ = (
        ("address", c_void_p),
        ("size", c_size_t),
        ("iova", c_uint64),
        ("file_offset", ctypes.c_int64),
        ("fd", c_int),
        ("flags", c_uint32),
    )


class Completion(ctypes.Structure):
    _fields_ = (
        ("user_data", c_void_p),
        ("message", c_char_p),
        ("result", c_int),
        ("reserved", ctypes.c_uint8 * 12),
    )


def fetch(root):
    """Debian 12 has no libblkio, but Debian 13's needs nothing newer than Debian 12 has."""
    apt = PrivateApt(root / "apt", ["trixie"])
    apt.run("apt-get", "download", "libblkio1/trixie")
    apt.unpack_downloads(root)


@functools.cache
def library():
    loaded = ctypes.CDLL(str(cached("libblkio", fetch) / "usr/lib/x86_64-linux-gnu/libblkio.so.1"))
    loaded.blkio_get_error_msg.restype = c_char_p
    loaded.blkio_get_queue.restype = c_void_p
    return loaded


def call(function, *arguments):
    result = getattr(library(), function)(*arguments)
    if result < 0:
        raise OSError(-result, f"{function}: {library().blkio_get_error_msg().decode()}")
    return result


class Blkio:
    """A started device. Each request has a memory region of its own, and is waited for."""

    def __init__(self, path, queues=1, read_only=False):
        self.handle = c_void_p()
        call("blkio_create", b"virtio-blk-vhost-user", byref(self.handle))
        call("blkio_set_str", self.handle, b"path", bytes(path))
        call("blkio_set_bool", self.handle, b"read-only", read_only)
        call("blkio_connect", self.handle)
        call("blkio_set_int", self.handle, b"num-queues", queues)
        call("blkio_start", self.handle)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        library().blkio_destroy(byref(self.handle))

    def property(self, name, kind):
        value = {"int": c_int, "uint64": c_uint64}[kind]()
        call(f"blkio_get_{kind}", self.handle, name.encode(), byref(value))
        return value.value

    def _run(self, operation, *arguments, queue=0, flags=0):
        handle, completion = c_void_p(library().blkio_get_queue(self.handle, queue)), Completion()
        getattr(library(), f"blkioq_{operation}")(handle, *arguments, None, flags)
        assert call("blkioq_do_io", handle, byref(completion), 1, 1, None) == 1
        if completion.result:
            raise OSError(-completion.result, operation)

    def _transfer(self, operation, offset, data, **options):
        region, size = MemoryRegion(), c_size_t(len(data))
        call("blkio_alloc_mem_region", self.handle, byref(region), size)
        call("blkio_map_mem_region", self.handle, byref(region))
        try:
            ctypes.memmove(region.address, data, len(data))
            self._run(operation, c_uint64(offset), c_void_p(region.address), size, **options)
            return ctypes.string_at(region.address, len(data))
        finally:
            library().blkio_unmap_mem_region(self.handle, byref(region))
            library().blkio_free_mem_region(self.handle, byref(region))

    def read(self, offset, size, **options):
        return self._transfer("read", offset, b"?" * size, **options)

    def write(self, offset, data, **options):
        self._transfer("write", offset, data, **options)

    def write_zeroes(self, offset, size):
        self._run("write_zeroes", c_uint64(offset), c_uint64(size))

    def discard(self, offset, size):
        self._run("discard", c_uint64(offset), c_uint64(size))

    def flush(self):
        self._run("flush")

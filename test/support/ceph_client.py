"""What tests do to a Ceph cluster behind the daemon's back, through librados and librbd."""

import contextlib
import ctypes
import json
import os
import struct
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from .daemon import PATIENCE_S

LAYERING = 1
STRIPING = 2
DEFAULT_FEATURES = 61  # with exclusive-lock, object-map, fast-diff and deep-flatten


class Watcher(ctypes.Structure):
    _fields_ = [("address", c_char_p), ("id", c_uint64), ("cookie", c_uint64)]


class Client:
    def __init__(self, config_file):
        self._library = ctypes.CDLL("librbd.so.1")
        self._cluster, self._pool = c_void_p(), c_void_p()
        self._call("rados_create", byref(self._cluster), "admin")
        self._call("rados_conf_read_file", self._cluster, str(config_file))
        for option in "client_mount_timeout", "rados_mon_op_timeout", "rados_osd_op_timeout":
            self._call("rados_conf_set", self._cluster, option, str(PATIENCE_S))
        self._call("rados_conf_set", self._cluster, "rbd_cache", "false")
        self._call("rados_connect", self._cluster)

    def close(self):
        if self._pool:
            self._library.rados_ioctx_destroy(self._pool)
        self._library.rados_shutdown(self._cluster)

    def _call(self, function, *arguments):
        encoded = (one.encode() if isinstance(one, str) else one for one in arguments)
        result = getattr(self._library, function)(*encoded)
        if result < 0:
            raise OSError(-result, f"{function}: {os.strerror(-result)}")
        return result

    def command(self, prefix, **arguments):
        """A monitor's command, as the `ceph` tool would send it."""
        request = c_char_p(json.dumps({"prefix": prefix, "format": "json"} | arguments).encode())
        reply, length = c_void_p(), c_size_t()
        inputs = byref(request), c_size_t(1), None, c_size_t(0)
        outputs = byref(reply), byref(length), None, None
        self._call("rados_mon_command", self._cluster, *inputs, *outputs)
        text = ctypes.string_at(reply, length.value)
        self._library.rados_buffer_free(reply)
        return json.loads(text or "null")

    def use_pool(self, name):
        self.catch_up()
        self._call("rados_ioctx_create", self._cluster, name, byref(self._pool))

    def create(self, name, size, features):
        """With objects of 4 MiB."""
        self._call(
            "rbd_create2", self._pool, name, c_uint64(size), c_uint64(features), byref(c_int(22))
        )

    def create_striped(self, name, size, order, unit, count):
        """With objects of 2**order bytes."""
        features = c_uint64(DEFAULT_FEATURES | STRIPING)
        layout = byref(c_int(order)), c_uint64(unit), c_uint64(count)
        self._call("rbd_create3", self._pool, name, c_uint64(size), features, *layout)

    def remove(self, name):
        self._call("rbd_remove", self._pool, name)

    def rename(self, name, new_name):
        self._call("rbd_rename", self._pool, name, new_name)

    @contextlib.contextmanager
    def _opened(self, name):
        image = c_void_p()
        self._call("rbd_open", self._pool, name, byref(image), None)
        try:
            yield image
        finally:
            self._call("rbd_close", image)

    def read(self, name, offset, length):
        data = ctypes.create_string_buffer(length)
        with self._opened(name) as image:
            self._call("rbd_read", image, c_uint64(offset), c_size_t(length), data)
        return data.raw

    def write(self, name, offset, data):
        with self._opened(name) as image:
            self._call("rbd_write", image, c_uint64(offset), c_size_t(len(data)), data)

    def set_option(self, name, option, value):
        """As `rbd config image set` does."""
        with self._opened(name) as image:
            self._call("rbd_metadata_set", image, f"conf_{option}", value)

    def clone(self, name):
        """Returns the name of a clone of the image as it is now."""
        with self._opened(name) as image:
            self._call("rbd_snap_create", image, "base")
            self._call("rbd_snap_protect", image, "base")
        child = self._pool, f"{name}-clone", c_uint64(DEFAULT_FEATURES), byref(c_int(22))
        self._call("rbd_clone", self._pool, name, "base", *child)
        return f"{name}-clone"

    def used_objects(self, name, size):
        """The numbers of the objects that exist."""
        found = set()

        @ctypes.CFUNCTYPE(c_int, c_uint64, c_size_t, c_int, c_void_p)
        def note(offset, _length, exists, _):
            found.update([offset >> 22] if exists else [])
            return 0

        with self._opened(name) as image:
            self._call(
                "rbd_diff_iterate2", image, None, c_uint64(0), c_uint64(size), 0, 1, note, None
            )
        return found

    def image_id(self, name):
        text = ctypes.create_string_buffer(64)
        with self._opened(name) as image:
            self._call("rbd_get_id", image, text, c_size_t(len(text)))
        return text.value.decode()

    def watchers(self, name):
        """The addresses of those who have the image open."""
        found, count = (Watcher * 16)(), c_size_t(16)
        with self._opened(name) as image:
            self._call("rbd_watchers_list", image, found, byref(count))
        us = self._library.rados_get_instance_id(self._cluster)
        return list({each.address.decode() for each in found[: count.value] if each.id != us})

    def catch_up(self):
        self._call("rados_wait_for_latest_osdmap", self._cluster)

    def spread_osd_map(self):
        """A listing visits every placement group, and none answers before it has our map."""
        listing, name = c_void_p(), c_char_p()
        self.catch_up()
        self._call("rados_nobjects_list_open", self._pool, byref(listing))
        with contextlib.suppress(FileNotFoundError):
            while True:
                self._call("rados_nobjects_list_next", listing, byref(name), None, None)
        self._library.rados_nobjects_list_close(listing)

    def _header(self, name):
        return f"rbd_header.{self.image_id(name)}"

    def attribute(self, name, attribute):
        """Of the image's header."""
        value = ctypes.create_string_buffer(4096)
        place = self._pool, self._header(name), attribute
        length = self._call("rados_getxattr", *place, value, c_size_t(len(value)))
        return value.raw[:length]

    def set_attribute(self, name, attribute, value):
        place = self._pool, self._header(name), attribute
        self._call("rados_setxattr", *place, value, c_size_t(len(value)))

    def remove_attribute(self, name, attribute):
        self._call("rados_rmxattr", self._pool, self._header(name), attribute)

    def lock(self, name, lock, cookie):
        """Takes a shared advisory lock on the image's header, with an empty tag."""
        self._call(
            "rados_lock_shared", self._pool, self._header(name), lock, cookie, "", "", None, 0
        )

    def own(self, name):
        """Takes the exclusive lock as librbd and the kernel do, but with no watch to answer by."""

        def counted(data):
            return struct.pack("<I", len(data)) + data

        lock = counted(b"rbd_lock") + b"\1" + counted(b"auto 1") + counted(b"internal") + bytes(13)
        request = b"\1\1" + counted(lock)
        place = self._pool, self._header(name), "lock", "lock"
        self._call("rados_exec", *place, request, c_size_t(len(request)), None, c_size_t(0))

    def unlock(self, name, lock, cookie):
        self._call("rados_unlock", self._pool, self._header(name), lock, cookie)

    def lock_cookies(self, name, lock):
        """Of those who hold an advisory lock on the image's header."""
        lists = [(ctypes.create_string_buffer(4096), byref(c_size_t(4096))) for _ in range(4)]
        header = self._header(name)
        count = self._call(
            "rados_list_lockers", self._pool, header, lock, byref(c_int()), *sum(lists, ())
        )
        return lists[2][0].raw.decode().split("\0")[:count]

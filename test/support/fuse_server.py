"""
Serves the file BACKING as `disk`, one request at a time, on the /dev/fuse that is its input.
Usage: fuse_server.py BACKING DELAY_S. The layouts are those of <linux/fuse.h>, version 7.31.
"""

import contextlib
import errno
import os
import stat
import struct
import sys
import time

LOOKUP, FORGET, GETATTR, SETATTR, OPEN, READ, WRITE, STATFS, RELEASE = (
    1,
    2,
    3,
    4,
    14,
    15,
    16,
    17,
    18,
)
FSYNC, INIT, INTERRUPT, BATCH_FORGET = 20, 26, 36, 42
ROOT, DISK = 1, 2
ASYNC_READ, BIG_WRITES, ASYNC_DIO = 1 << 0, 1 << 5, 1 << 15
MOST_BYTES = 128 << 10


def attributes(backing, node):
    mode = stat.S_IFDIR | 0o755 if node == ROOT else stat.S_IFREG | 0o644
    return struct.pack("<QQ44xII12xI4x", node, os.fstat(backing).st_size, mode, 1, 4096)


def answer(backing, delay_s, opcode, node, body):
    """The reply's bytes, or an error number."""
    if opcode == INIT:
        flags = ASYNC_READ | BIG_WRITES | ASYNC_DIO
        return struct.pack("<4I2HI40x", 7, 31, 0, flags, 64, 48, MOST_BYTES)
    if opcode == LOOKUP:
        found = body == b"disk\0"
        return struct.pack("<Q32x", DISK) + attributes(backing, DISK) if found else errno.ENOENT
    if opcode in (GETATTR, SETATTR):
        return bytes(16) + attributes(backing, node)
    if opcode in (READ, WRITE):
        offset, size = struct.unpack_from("<8xQI", body)
        time.sleep(delay_s)
        if opcode == READ:
            return os.pread(backing, size, offset)
        return struct.pack("<I4x", os.pwrite(backing, body[40:], offset))
    if opcode == STATFS:
        return struct.pack("<40x3I28x", 4096, 255, 4096)
    return {OPEN: bytes(16), RELEASE: b"", FSYNC: b""}.get(opcode, errno.ENOSYS)


def main(path, delay_s):
    backing = os.open(path, os.O_RDWR)
    while request := os.read(0, 2 * MOST_BYTES):
        opcode, unique, node = struct.unpack_from("<4xIQQ", request)
        if opcode in (FORGET, BATCH_FORGET, INTERRUPT):
            continue
        reply = answer(backing, float(delay_s), opcode, node, request[40:])
        error, data = (reply, b"") if isinstance(reply, int) else (0, reply)
        with contextlib.suppress(FileNotFoundError):  # its caller was killed
            os.write(0, struct.pack("<IiQ", 16 + len(data), -error, unique) + data)


if __name__ == "__main__":
    main(*sys.argv[1:])

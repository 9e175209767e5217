"""`python no_direct_io.py COMMAND...` runs it as if no file system had direct I/O."""

import ctypes
import errno
import fcntl
import os
import struct
import sys

SYS_FCNTL = 72
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2
LOAD, IF_EQUAL, IF_SET, RETURN = 0x20, 0x15, 0x45, 0x06
NUMBER, SECOND_ARGUMENT, THIRD_ARGUMENT = 0, 24, 32
ALLOW, FAIL = 0x7FFF0000, 0x00050000

# Each is an operation, the steps to skip if true and if false, and an operand.
FILTER = [
    (LOAD, 0, 0, NUMBER),
    (IF_EQUAL, 0, 5, SYS_FCNTL),
    (LOAD, 0, 0, SECOND_ARGUMENT),
    (IF_EQUAL, 0, 3, fcntl.F_SETFL),
    (LOAD, 0, 0, THIRD_ARGUMENT),
    (IF_SET, 0, 1, os.O_DIRECT),
    (RETURN, 0, 0, FAIL | errno.EINVAL),
    (RETURN, 0, 0, ALLOW),
]

PREFIX = [sys.executable, "-IS", __file__]


def main():
    steps = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in FILTER))
    program = struct.pack("HP", len(FILTER), ctypes.addressof(steps))
    prctl, zero = ctypes.CDLL(None).prctl, ctypes.c_ulong(0)
    assert prctl(PR_SET_NO_NEW_PRIVS, ctypes.c_ulong(1), zero, zero, zero) == 0
    assert prctl(PR_SET_SECCOMP, ctypes.c_ulong(MODE_FILTER), program) == 0
    os.execv(sys.argv[1], sys.argv[1:])


if __name__ == "__main__":
    main()

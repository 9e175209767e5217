"""AES-256-XTS on a RAM disk: small requests against the peer, large ones against libgcrypt."""

import ctypes
import os
import time

from support.keys import inline

from .speed import iops
from .workload import Workload, raced

KEY = bytes(range(64))
LARGE_BYTES = 128 << 10
GCRY_CIPHER_AES256, GCRY_CIPHER_MODE_XTS = 9, 13


def encrypted(block_size):
    def make_disk(layout, bed):
        layout.calls = {"accel": []} | layout.calls
        layout.call("accel", "accel_crypto_key_create", **inline(KEY))
        base = layout.ram(bed.disk_mib, block_size)
        return layout.disk("bdev_crypto_create", base_bdev_name=base, key_name="key")

    return make_disk


def bare_cipher(bed, _):
    """The most that libgcrypt does on the reactor's core: one tweak for a buffer in the cache."""
    gcrypt, cipher = ctypes.CDLL("libgcrypt.so.20"), ctypes.c_void_p()
    buffer, size = ctypes.create_string_buffer(LARGE_BYTES), ctypes.c_size_t(LARGE_BYTES)
    gcrypt.gcry_check_version(None)
    assert not gcrypt.gcry_cipher_open(
        ctypes.byref(cipher), GCRY_CIPHER_AES256, GCRY_CIPHER_MODE_XTS, 0
    )
    assert not gcrypt.gcry_cipher_setkey(cipher, KEY, ctypes.c_size_t(len(KEY)))
    cores, count, start = os.sched_getaffinity(0), 0, time.monotonic()
    os.sched_setaffinity(0, bed.cores[:1])
    while (seconds := time.monotonic() - start) < bed.seconds:
        assert not gcrypt.gcry_cipher_encrypt(cipher, buffer, size, buffer, size)
        count += 1
    os.sched_setaffinity(0, cores)
    gcrypt.gcry_cipher_close(cipher)
    return {"IOPS": count / seconds}


WORKLOADS = []
for kind, share in ("read", 0), ("write", 100):
    for block_size, suffix in (512, ""), (4096, "-4k"):
        disk, writes = encrypted(block_size), ("--writes", share)
        name = f"crypto-{kind}{suffix}"
        title = f"encrypted RAM disk of {block_size}-byte blocks, {kind}s"
        large = iops(disk, *writes, "--size", LARGE_BYTES, "--depth", 4)
        WORKLOADS += [
            raced(name, title, iops(disk, *writes)),
            Workload(
                f"{name}-large", f"{title} of 128 KiB", large, baseline=("libgcrypt", bare_cipher)
            ),
        ]

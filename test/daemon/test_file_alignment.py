"""A disk of 512-byte blocks on storage whose direct I/O needs 4096."""

import concurrent.futures
import fcntl
import random
import re
from pathlib import Path

import pytest
from support.daemon import wait_until
from support.frontend import Shape, wait_all
from support.scsi import unmap
from support.storage import FUA, KIB, MIB, attach, flush_count, image, noise, run, serve

DATA = noise(2 * MIB)

LOCKS = Path("/proc/locks")


def cached_bytes(path):
    return int(run("fincore", "--bytes", "--noheadings", "--output", "RES", path))


def folder_on(host, storage):
    return host.ext4(sector_bytes=4096) if storage == "ext4" else host.xfs()


@pytest.mark.parametrize("storage", ["ext4", "xfs"])
def test_no_request_goes_through_the_page_cache(host, daemon, engine, storage):
    """On XFS the file is reflinked while it is served."""
    path = image(folder_on(host, storage) / "disk", 2)
    expected, choose = bytearray(DATA), random.Random(1)
    with attach(daemon, serve(daemon, engine, path)) as vm:
        vm.write(0, DATA)
        for turn in range(50):
            if turn == 20 and storage == "xfs":
                run("cp", "--reflink=always", path, path.with_name("clone"))
                cloned = bytes(expected)
            nblocks = choose.choice([1, 3, 8, 9, 16, 255, 256, 257, 2100])
            lba = choose.randrange(4096 - nblocks) & choose.choice([-1, -8])
            data, shape = noise(nblocks * 512, turn), choose.choice([Shape(), Shape(offset=512)])
            vm.write(lba, data, shape=shape, flags=choose.choice([0, FUA]))
            expected[lba * 512 : lba * 512 + len(data)] = data
            lba = max(lba - choose.randrange(9), 0)
            assert vm.read(lba, nblocks, shape=shape) == expected[lba * 512 :][: len(data)]
        assert cached_bytes(path) == 0
    assert path.read_bytes() == expected
    if storage == "xfs":
        assert path.with_name("clone").read_bytes() == cloned


@pytest.mark.threads
def test_concurrent_changes_to_one_unit_all_take_effect(host, daemon, engine):
    path = image(folder_on(host, "ext4") / "disk", 1)
    with attach(daemon, serve(daemon, engine, path), queues=2) as vm:
        for turn in range(40):
            whole, parts = noise(4096, turn), noise(4096, -turn - 1000)
            vm.write(8, whole)
            with vm.batch():
                changes = [vm.submit_write(0, parts[:512], queue=1), vm.submit_write(0, whole)]
                changes += [
                    vm.submit_write(8 + i, parts[512 * i :][:512], queue=i % 2) for i in range(7)
                ]
                changes.append(unmap(vm, 15, 1))
            assert all(reply.ok for reply in wait_all(changes))
            assert vm.read(1, 15) == whole[512:] + parts[:-512] + bytes(512)


def test_daemons_that_share_a_file_keep_each_others_sectors(host, start_daemon):
    path = image(folder_on(host, "ext4") / "disk", 1)
    daemons = [start_daemon(reactors=1) for _ in range(2)]

    def write_own_sector(lba):
        with attach(daemons[lba], serve(daemons[lba], "aio", path, shared=True)) as vm:
            for turn in range(60):
                writes = [vm.submit_write(8 * i + lba, noise(512, turn)) for i in range(8)]
                assert all(reply.ok for reply in wait_all(writes))
                units = vm.read(lba, 64)
                assert {units[i * 4096 :][:512] for i in range(8)} == {noise(512, turn)}

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(write_own_sector, range(2)))


def test_a_whole_write_waits_for_another_daemons_partial_one(host, daemon, engine):
    path = image(folder_on(host, "ext4") / "disk", 1)
    with attach(daemon, serve(daemon, engine, path, shared=True)) as vm, path.open("r+b") as other:
        fcntl.lockf(other, fcntl.LOCK_EX, 4096, 1 << 41)  # as it locks the first unit
        held = vm.submit_write(0, noise(4096))
        wait_until(
            lambda: re.search(rf"-> OFDLCK.*:{path.stat().st_ino} {1 << 41} ", LOCKS.read_text())
        )
        assert not held.done()
        fcntl.lockf(other, fcntl.LOCK_UN, 4096, 1 << 41)
        held.wait().check()


def test_a_partial_write_with_fua_reaches_the_drive(host, daemon):
    device = host.loop(mib=32, sector_bytes=4096)
    with attach(daemon, serve(daemon, "uring", image(host.ext4(device) / "disk"))) as vm:
        vm.write(0, DATA[:4096], flags=FUA)
        before = flush_count(device)
        vm.write(1, DATA[:512])
        assert flush_count(device) == before
        vm.write(2, DATA[:512], flags=FUA)
        assert flush_count(device) > before


def test_a_file_that_ends_within_a_unit_keeps_its_size(host, daemon):
    path = folder_on(host, "ext4") / "disk"
    path.write_bytes(bytes(9 * KIB + 512))
    with attach(daemon, serve(daemon, "aio", path)) as vm:
        vm.write(7, DATA[: 12 * 512])
        vm.write(17, DATA[:512])
        expected = bytes(7 * 512) + DATA[: 10 * 512] + DATA[:512] + DATA[11 * 512 : 12 * 512]
        assert vm.read(0, 19) == expected
    assert path.read_bytes() == expected

"""The aio and uring drivers: geometry, space, size and hung storage."""

import os
import struct
import time
from pathlib import Path

import pytest
from support.calls import iostat
from support.frontend import Shape, wait_all
from support.storage import (
    FUA,
    KIB,
    MIB,
    NO_SPACE,
    READ_ERROR,
    WRITE_ERROR,
    WRITE_PROTECTED,
    allocated_bytes,
    attach,
    content,
    first_extent,
    frozen,
    image,
    listing,
    noise,
    refusal,
    run,
    serve,
    submit_flush,
    sysfs,
    unmap,
    write_zeroes,
)

file_systems = pytest.mark.parametrize("file_system", ["tmpfs", "ext4"])
DATA = noise(4 * MIB)


def folder_on(host, file_system, mib=16):
    return host.tmpfs(mib) if file_system == "tmpfs" else host.ext4(mib=mib)


def is_direct(daemon, path):
    (fd,) = [fd for fd in Path(f"/proc/{daemon.pid}/fd").iterdir() if fd.resolve() == path]
    flags = (fd.parent.parent / "fdinfo" / fd.name).read_text().split("flags:")[1].split()[0]
    return bool(int(flags, 8) & os.O_DIRECT)


def provisioning(vm):
    """LBPME and LBPRZ, and the logarithm of the blocks in a physical one."""
    data = vm.command("9e 10 0000000000000000 00000020 00 00", data_in=32).check().data
    return bool(data[14] & 0x80), bool(data[14] & 0x40), data[13] & 0xF


def test_bad_files_are_refused_with_the_cure(host, daemon):
    fifo = host.memory / "fifo"
    os.mkfifo(fifo)
    for path, words in [
        (host.memory / "missing", "No such file"),
        (host.memory, "neither a regular file nor a block device"),
        (fifo, "neither a regular file nor a block device"),
        (image(host.memory / "empty", 0), "truncate -s"),
    ]:
        assert words in refusal(serve, daemon, "aio", path)
    device = host.loop(sector_bytes=4096)
    assert "has 4096-byte blocks" in refusal(serve, daemon, "aio", device, block_size=512)
    assert daemon.rpc("bdev_get_bdevs") == []
    serve(daemon, "aio", device)
    assert (listing(daemon)["block_size"], listing(daemon)["num_blocks"]) == (4096, 2048)


@file_systems
def test_unmap_frees_space_and_reads_as_zeroes(host, daemon, engine, file_system):
    path = image(folder_on(host, file_system) / "disk")
    with attach(daemon, serve(daemon, engine, path)) as vm:
        assert provisioning(vm) == (True, True, 0)
        assert first_extent(vm, 0) == (16384, False)
        vm.write(0, DATA)
        vm.flush()
        full = allocated_bytes(path)

        unmap(vm, 2047, 2050).check()
        assert allocated_bytes(path) == full - MIB
        assert [first_extent(vm, lba) for lba in [0, 2048, 4099]] == [
            (2048, True),
            (2048, False),
            (4093, True),
        ]
        write_zeroes(vm, 6144, 1024, may_unmap=True).check()
        write_zeroes(vm, 7169, 1000).check()
        # ext4 may need a block to list the extents.
        assert allocated_bytes(path) - (full - MIB - 512 * KIB) in [0, 4096]

        expected = bytearray(DATA)
        for lba, nblocks in [(2047, 2050), (6144, 1024), (7169, 1000)]:
            expected[lba * 512 : (lba + nblocks) * 512] = bytes(nblocks * 512)
        assert vm.read(0, 8192) == expected


def test_a_file_system_without_holes_promises_none(host, daemon):
    path = image(host.mount("ramfs", "-t", "ramfs") / "disk")
    with attach(daemon, serve(daemon, "aio", path)) as vm:
        assert provisioning(vm)[:2] == (False, False)
        vm.write(0, DATA[:8192])
        write_zeroes(vm, 1, 8).check()
        assert vm.read(0, 16) == DATA[:512] + bytes(4096) + DATA[4608:8192]


def test_block_device(host, daemon, engine):
    backing = image(host.memory / "backing")
    device = host.loop(backing)
    with attach(daemon, serve(daemon, engine, device)) as vm:
        assert is_direct(daemon, device)
        assert provisioning(vm) == (True, False, 0)
        rotation_rate = vm.command("12 01 b1 0040 00", data_in=64).check().data[4:6]
        assert (rotation_rate != b"\0\1") == (sysfs(device, "queue/rotational") == "1")
        vm.write(0, DATA)
        unmap(vm, 0, 2048).check()
        assert allocated_bytes(backing) == 3 * MIB
        write_zeroes(vm, 2049, 2046).check()
        kept = DATA[MIB : MIB + 512], DATA[2 * MIB - 512 :]
        assert vm.read(2048, 6144) == kept[0] + bytes(2046 * 512) + kept[1]


def test_read_only_media_give_read_only_disks(host, daemon):
    folder = host.tmpfs(8)
    path = image(folder / "disk", 4)
    run("mount", "-o", "remount,ro", folder)
    serve(daemon, "aio", path, "file")
    serve(daemon, "uring", host.loop(None, "--read-only"), "device")
    serve(daemon, "aio", image(host.memory / "disk"), "asked", readonly=True)
    with attach(daemon, "file", "device", "asked") as vm:
        for target in range(3):
            assert (
                vm.submit_write(0, DATA[:512], target=target).wait().sense_code == WRITE_PROTECTED
            )
            assert vm.read(0, 1, target=target, flags=FUA) == bytes(512)
            vm.flush(target=target)


@file_systems
def test_a_full_file_system_recovers(host, daemon, engine, file_system):
    folder = folder_on(host, file_system)
    with attach(daemon, serve(daemon, engine, image(folder / "disk", 64))) as vm:
        vm.write(0, DATA[:MIB])
        with (folder / "ballast").open("wb") as ballast:
            room = os.statvfs(folder)
            os.posix_fallocate(ballast.fileno(), 0, room.f_bavail * room.f_bsize - 600 * KIB)
        daemon.rpc("bdev_set_full_timeout", name="disk", timeout_sec=0)
        for flags in [0, FUA]:
            assert vm.submit_write(8192, DATA, flags=flags).wait().sense_code == NO_SPACE
        vm.write(0, DATA[MIB : 2 * MIB])
        vm.flush()

        (folder / "ballast").unlink()
        vm.write(8192, DATA)
        vm.flush()
        assert vm.read(8192, 8192) == DATA
        assert vm.read(0, 2048) == DATA[MIB : 2 * MIB]


@pytest.mark.parametrize("medium", ["tmpfs", "ext4", "device"])
def test_size_changes(host, daemon, engine, medium):
    backing = image((host.ext4() if medium == "ext4" else host.memory) / "disk", 2)
    path = host.loop(backing) if medium == "device" else backing

    def resize(size):
        os.truncate(backing, size)
        if medium == "device":
            run("losetup", "--set-capacity", path)

    with attach(daemon, serve(daemon, engine, path)) as vm:
        resize(4 * MIB)
        assert vm.capacity() == (4096, 512)
        daemon.rpc(f"bdev_{engine}_rescan", name="disk")
        assert vm.clear_unit_attentions() == [(6, 0x2A, 9)]
        assert vm.capacity() == (8192, 512)
        vm.write(0, DATA)

        resize(MIB + 512)
        assert "cannot shrink" in refusal(daemon.rpc, f"bdev_{engine}_rescan", name="disk")
        assert vm.submit_write(6000, DATA[:4096]).wait().sense_code == WRITE_ERROR
        assert not unmap(vm, 4096, 8).ok
        for lba in [2048, 4096]:
            for shape in [Shape(), Shape(offset=1)]:
                assert vm.submit_read(lba, 8, shape=shape).wait().sense_code == READ_ERROR
        assert vm.read(0, 2049) == DATA[: MIB + 512]
        assert backing.stat().st_size == MIB + 512


def test_copy_is_left_to_the_kernel(host, daemon):
    folder = host.ext4()
    serve(daemon, "aio", image(folder / "from"), "from")
    serve(daemon, "uring", image(folder / "to"), "to")
    with attach(daemon, "from", "to") as vm:
        vm.write(0, DATA[:MIB])
        places = b""
        for target in range(2):
            page = vm.command("12 01 83 0100 00", data_in=256, target=target).check().data[4:]
            while page[1] & 0x3F != 3:  # the logical unit's NAA designator
                page = page[4 + page[3] :]
            designator = page[: 4 + page[3]].ljust(20, b"\0")
            places += b"\xe4\0\0\0" + designator + struct.pack(">4xI", 512)
        segment = struct.pack(">BxHHH2xHQQ", 2, 24, 0, 1, 2047, 1, 9)
        header = struct.pack(">BBH4xII", 0, 0x18, len(places), len(segment), 0)
        parameters = header + places + segment
        vm.command(struct.pack(">BB8xI2x", 0x83, 0, len(parameters)), data_out=parameters).check()
    assert content(folder / "to", 8 * 512, MIB + 512) == bytes(512) + DATA[512:MIB] + bytes(512)
    assert iostat(daemon, "from")["bytes_read"] == 0


def test_hung_disks_do_not_hold_up_their_reactor(host, start_daemon, engine):
    """Enough of them to fill the ring that they share with a healthy one."""
    daemon = start_daemon(reactors=1)
    folder = host.ext4(mib=16)
    device = host.loop(image(folder / "backing"))
    hung = [serve(daemon, engine, device, f"hung{i}", shared=True) for i in range(12)]
    serve(daemon, engine, host.loop(), "healthy")
    with attach(daemon, *hung, queues=2, ring_size=1024) as vm, attach(daemon, "healthy") as other:
        with frozen(folder):
            writes = []
            for target, depth in enumerate([300, 300, 300, 150, 80, 40, 20, 10, 8, 8, 8, 8]):
                with vm.batch():
                    writes += [
                        vm.submit_write(8 * i, DATA[:512], target=target, queue=i % 2)
                        for i in range(depth)
                    ]
                for queue in range(2):
                    vm.command(bytes(6), target=target, queue=queue).check()
            with other.batch():
                others = [other.submit_write(i, DATA[512 * i :][:512]) for i in range(64)]
            assert all(reply.ok for reply in wait_all(others))
            other.flush()
            assert other.read(0, 64) == DATA[: 64 * 512]
            assert not any(write.done() for write in writes)
        assert all(reply.ok for reply in wait_all(writes))


@pytest.mark.parametrize("trouble", ["frozen", "on a hung drive"])
def test_a_stuck_file_system_does_not_hold_up_the_reactor(host, start_daemon, engine, trouble):
    daemon = start_daemon(reactors=1)
    under = host.ext4()
    folder = host.ext4(host.loop(image(under / "backing", 16)))
    serve(daemon, engine, image(folder / "disk"))
    with attach(daemon, "disk") as vm, attach(daemon, daemon.malloc("other")) as other:
        vm.write(0, DATA[:MIB], flags=FUA)
        vm.write(4096, DATA[:4096])
        with frozen(folder if trouble == "frozen" else under):
            stuck = []
            for turn in range(8):
                stuck += [vm.submit_write(0, DATA[:4096]), submit_flush(vm)]
                time.sleep(0.02)  # so that the next write has a new modification time to record
                other.write(turn, DATA[:512])
        assert all(reply.ok for reply in wait_all(stuck))

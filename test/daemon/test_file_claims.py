"""Who may open a file or block device, and the identity that it gets."""

import fcntl
import os
import shutil
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.daemon import wait_until
from support.storage import (
    MIB,
    add_partition,
    attach,
    content,
    frozen,
    image,
    listing,
    refusal,
    serve,
    sysfs,
)

files_and_devices = pytest.mark.parametrize("medium", ["file", "device"])


def storage(host, medium):
    return host.loop() if medium == "device" else image(host.memory / "disk")


def partitioned(host, backing=None):
    device = host.loop(backing, "--partscan")
    for number in [1, 2]:
        add_partition(device, number, number << 20, 1 << 20)
    return device, *(device.with_name(f"{device.name}p{number}") for number in [1, 2])


def identity(daemon, path, engine="aio", **params):
    uuid = listing(daemon, serve(daemon, engine, path, "probe", **params))["uuid"]
    daemon.rpc(f"bdev_{engine}_delete", name="probe")
    return uuid


# ---- Locking ----


@files_and_devices
def test_one_writer_at_a_time(host, start_daemon, medium):
    path, first, second = storage(host, medium), start_daemon(), start_daemon()
    serve(first, "aio", path, "owner")
    assert "in use by the disk owner" in refusal(serve, first, "uring", path)
    for readonly in [False, True]:
        message = refusal(serve, second, "uring", path, readonly=readonly)
        assert f"process {first.pid} (vscsid)" in message and "`shared`" in message

    serve(second, "uring", path, shared=True)
    first.rpc("bdev_aio_delete", name="owner")
    assert f"process {second.pid}" in refusal(serve, first, "aio", path)
    second.rpc("bdev_uring_delete", name="disk")
    serve(first, "aio", path)


@files_and_devices
def test_readers_share_and_keep_writers_out(host, start_daemon, medium):
    path, first, second = storage(host, medium), start_daemon(), start_daemon()
    serve(first, "aio", path, "one", readonly=True)
    serve(first, "uring", path, "two", readonly=True)
    assert "locked by another process" in refusal(serve, second, "aio", path)
    serve(second, "aio", path, readonly=True)


@files_and_devices
def test_other_programs_are_noticed(host, daemon, medium):
    path = storage(host, medium)
    with path.open("r+b"):
        assert f"process {os.getpid()}" in refusal(serve, daemon, "aio", path)
    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "locked by another process" in refusal(serve, daemon, "aio", path)
    with path.open("rb") as file:
        serve(daemon, "aio", path)
        with pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def test_qemu_and_the_daemon_keep_each_other_out(host, daemon):
    path = image(host.memory / "disk")
    with subprocess.Popen(
        ["qemu-io", "-f", "raw", path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as qemu:
        assert qemu.stdout.read(8) == b"qemu-io>"
        assert "(qemu-io)" in refusal(serve, daemon, "aio", path)
    serve(daemon, "aio", path)
    done = subprocess.run(["qemu-io", "-f", "raw", "-c", "write 0 512", path], capture_output=True)
    assert b'Failed to get "write" lock' in done.stderr
    assert content(path, 0, 512) == bytes(512)


def test_a_writer_on_another_host_is_known_by_its_lock(host, daemon):
    path = image(host.memory / "disk")
    with path.open("rb") as file:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, 101, 1, 0))
        assert "another process, host or loop device" in refusal(serve, daemon, "aio", path)


def test_what_the_kernel_uses_is_refused(host, daemon):
    backing = image(host.memory / "backing", 16)
    device = host.loop(backing)
    assert "loop device" in refusal(serve, daemon, "aio", backing)
    host.ext4(device)
    for readonly in [False, True]:
        assert "mounted" in refusal(serve, daemon, "aio", device, readonly=readonly)


def test_overlapping_partitions_are_refused(host, daemon):
    whole, first, second = partitioned(host)
    serve(daemon, "aio", first, "first")
    serve(daemon, "uring", second, "second")
    assert "overlaps" in refusal(serve, daemon, "aio", whole)


@pytest.mark.parametrize("shared", [False, True])
def test_no_write_of_a_dead_daemon_lands_after_its_successors(host, daemon, shared):
    folder = host.ext4(mib=16)
    device = host.loop(image(folder / "backing"))
    with ThreadPoolExecutor() as pool:
        with attach(daemon, serve(daemon, "uring", device, shared=shared)) as vm, frozen(folder):
            vm.submit_write(0, b"old." * 128)
            wait_until(lambda: sysfs(device, "inflight").split() == ["0", "1"])
            daemon.kill()
            daemon.start()
            creation = pool.submit(serve, daemon, "aio", device, shared=shared)
            if shared:
                assert "earlier run of this daemon" in refusal(creation.result)
                creation = pool.submit(serve, daemon, "aio", device, shared=shared)
            with pytest.raises(TimeoutError):
                creation.result(timeout=0.3)
        creation.result()
    assert content(folder / "backing", 0, 512) == b"old." * 128


def test_restart_takes_its_disks_back(host, daemon):
    paths = [host.loop(), host.loop(), image(host.ext4() / "disk"), image(host.memory / "disk")]
    for index, path in enumerate(paths):
        serve(daemon, ["aio", "uring"][index % 2], path, f"disk{index}")
    serve(daemon, "aio", paths[3], "twin", shared=True)
    before = daemon.rpc("bdev_get_bdevs")
    for _ in range(3):
        daemon.restart(kill=True)
    assert daemon.rpc("bdev_get_bdevs") == before


# ---- Identity ----


def test_a_file_keeps_its_identity_and_a_copy_gets_another(host, start_daemon):
    folder, daemon, elsewhere = host.ext4(), start_daemon(), start_daemon()
    path = image(folder / "disk", 1)
    uuid = identity(daemon, path, readonly=True)
    path = path.rename(folder / "renamed")
    (folder / "link").symlink_to(path)
    assert identity(elsewhere, folder / "link", "uring") == uuid

    copy = shutil.copy2(path, folder / "disk")
    assert os.getxattr(copy, "user.vscsi.identity") == os.getxattr(path, "user.vscsi.identity")
    copys = identity(daemon, copy)
    assert len({uuid, copys, identity(daemon, image(folder / "another", 1))}) == 3
    assert identity(elsewhere, copy) == copys


def test_the_stored_identity_is_read(host, daemon):
    path = image(host.ext4() / "disk", 1)
    uuid = "6350dc8a-1945-49c4-b7c7-6e0525929e43"
    os.setxattr(path, "user.vscsi.identity", f"1 {uuid} {path.stat().st_ino}".encode())
    assert identity(daemon, path) == uuid
    assert identity(daemon, path, uuid=uuid[:-1] + "4") == uuid[:-1] + "4"
    assert (
        identity(daemon, host.loop(path, "--offset", 4096))
        == "121c89a3-804e-5444-926d-243f4282ea5c"
    )


def test_without_attributes_the_path_is_the_identity(host, daemon):
    folder = host.mount("ramfs", "-t", "ramfs")
    uuid = identity(daemon, image(folder / "disk", 1))
    (folder / "link").symlink_to("disk")
    assert identity(daemon, folder / "link") == uuid != identity(daemon, image(folder / "other", 1))


def test_a_device_is_known_by_what_it_holds_and_not_by_its_number(host, daemon):
    backing = image(host.memory / "backing")
    uuids = [identity(daemon, path) for path in partitioned(host, backing)]
    assert [identity(daemon, path, "uring") for path in partitioned(host, backing)] == uuids
    others = [host.loop(), host.loop(backing, "--offset", MIB)]
    assert len({*uuids, *(identity(daemon, path) for path in others)}) == 5


def test_two_disks_over_one_file_stay_apart(host, daemon):
    path = image(host.memory / "disk")
    first, second = (listing(daemon, serve(daemon, "aio", path, n, shared=True)) for n in "ab")
    assert first["uuid"] != second["uuid"]
    daemon.rpc("bdev_aio_delete", name="a")
    daemon.restart()
    assert listing(daemon, "b")["uuid"] == second["uuid"]

"""No storage makes a reactor wait or work for long, and the operator hears of what is wrong."""

import contextlib
import os
import subprocess
from pathlib import Path

import pytest
from support.daemon import frozen, wait_until
from support.frontend import wait_all
from support.perf import verified_load
from support.storage import (
    KIB,
    MIB,
    allocated_bytes,
    attach,
    image,
    listing,
    noise,
    overwrite,
    run,
    serve,
    sysfs,
)
from support.usage import process_io, reactor_work

DATA = noise(4 * MIB)


def state(daemon, name="disk"):
    return listing(daemon, name)["state"]


def of_threads(daemon, name, read):
    """`read(tid)` of each thread whose name begins so."""
    found = []
    for thread in Path(f"/proc/{daemon.pid}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            if (thread / "comm").read_text().startswith(name):
                found.append(read(int(thread.name)))
    return found


def filled(path):
    with image(path, 4).open("r+b") as file:
        file.write(DATA)
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return path


@pytest.mark.threads
@pytest.mark.parametrize("medium", ["ext4", "xfs", "cached", "device", "fuse"])
def test_more_requests_than_a_hung_drive_takes(host, start_daemon, engine, medium):
    path, server = host.fuse(mib=300 if medium == "xfs" else 32)
    if medium != "fuse":
        path = host.loop(path, "--direct-io=on")
        depth = Path("/sys/class/block", path.name, "queue/nr_requests")
    if medium == "xfs":
        path = filled(host.xfs(path) / "disk")
    elif medium in ("ext4", "cached"):
        # Journalled data has no direct I/O.
        folder = host.ext4(path, data="journal" if medium == "cached" else "ordered")
        path = filled(folder / "disk")
    else:
        overwrite(path, 0, DATA)
    count = 200 if medium == "fuse" else int(depth.read_text()) + 64
    daemon = start_daemon(reactors=1)
    serve(daemon, engine, path)
    assert ("goes through the page cache" in daemon.log()) == (medium == "cached")
    with (
        attach(daemon, "disk", ring_size=1024) as vm,
        attach(daemon, daemon.malloc("ram")) as other,
    ):
        with frozen(server):
            offsets = [4 * MIB - 20 * KIB * (i + 1) for i in range(count)]
            reads = [vm.submit_read(offset // 512, 32) for offset in offsets]
            vm.command(bytes(6)).check()
            other.write(0, DATA[:512])
            assert not any(read.done() for read in reads)
        assert [reply.data for reply in wait_all(reads)] == [
            DATA[at : at + 16 * KIB] for at in offsets
        ]


@pytest.mark.threads
def test_a_drive_hangs_under_a_worker_that_shares_the_reactors_core(host, start_daemon, engine):
    backing, server = host.fuse(mib=32)
    device = host.loop(backing, "--direct-io=on")
    depth = int(sysfs(device, "queue/nr_requests")) + 32
    daemon = start_daemon(reactors=1)
    serve(daemon, engine, filled(host.ext4(device) / "disk"))

    flags = "--writes", 5, "--span", "4m", "--depth", depth

    def bytes_read(tid):
        return process_io(f"{daemon.pid}/task/{tid}")["read_bytes"]

    with attach(daemon, daemon.malloc("ram")) as other:
        with verified_load(*flags, daemon.controller("vm", "disk")) as load:
            wait_until(lambda: any(of_threads(daemon, "bound_worker", bytes_read)))
            with frozen(server):
                for _ in range(50):
                    other.write(0, DATA[:512])
            load.finish()
        wait_until(lambda: not of_threads(daemon, "bound_worker", int))


@pytest.mark.parametrize("medium", ["ext4", "tmpfs", "device"])
def test_the_reactor_leaves_huge_requests_to_other_threads(host, start_daemon, engine, medium):
    path = filled((host.ext4() if medium == "ext4" else host.memory) / "disk")
    daemon = start_daemon(reactors=1)
    with attach(
        daemon, serve(daemon, engine, host.loop(path) if medium == "device" else path)
    ) as vm:
        before = reactor_work(daemon)
        assert vm.read(0, 8192) == DATA
        vm.write(0, DATA)
        after = reactor_work(daemon)
    for count in "rchar", "wchar", "read_bytes", "write_bytes":
        assert after[count] - before[count] < 64 * KIB


def test_the_kernels_workers_keep_off_the_reactors_core(host, start_daemon):
    daemon = start_daemon(reactors=1)
    with attach(daemon, serve(daemon, "uring", filled(host.ext4() / "disk"))) as vm:
        vm.write(0, DATA[:4096])
        core = daemon.rpc("framework_get_reactors")["reactors"][0]["lcore"]
        workers = of_threads(daemon, "iou-wrk", os.sched_getaffinity)
    assert workers
    assert not any(core in cores for cores in workers)


@contextlib.contextmanager
def posing_as(device, attribute):
    """Hides the device's folder in sysfs behind one that has only this attribute."""
    folder = Path("/sys/class/block", device.name).resolve()
    run("mount", "-t", "tmpfs", "tmpfs", folder)
    try:
        (folder / attribute).parent.mkdir()
        (folder / attribute).write_text("raid1\n")
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.mark.parametrize("attribute", ["other/name", "md/level", "dm/name"])
def test_no_write_that_must_not_wait_goes_to_md(host, start_daemon, engine, attribute):
    """Only the reactor's own writes have RWF_NOWAIT. A loop device stands in for the array."""
    device = host.loop()
    daemon = start_daemon(reactors=1)
    with posing_as(device, attribute):
        serve(daemon, engine, device)
    with attach(daemon, "disk") as vm:
        vm.write(0, DATA[:4096])
        assert vm.read(0, 8) == DATA[:4096]
    assert reactor_work(daemon)["write_bytes"] == (4096 if attribute == "other/name" else 0)


@pytest.mark.threads
def test_stalled_and_unlinked_disks_are_reported_while_a_file_system_hangs(host, start_daemon):
    hung, server = host.fuse()
    folder = host.ext4()
    daemon = start_daemon(reactors=1)
    serve(daemon, "aio", hung, "hung")
    lost = ["removed", "replaced", "linked", "moved"]
    for name in *lost, "untouched":
        serve(daemon, "uring", image(folder / name, 1), name)
    with attach(daemon, "hung", "removed") as vm:
        vm.write(0, DATA[:512], target=1)
        with frozen(server):
            read = vm.submit_read(0, 8)
            wait_until(lambda: state(daemon, "hung") == "stalled")
            (folder / "removed").unlink()
            image(folder / "new").rename(folder / "replaced")
            os.link(folder / "linked", folder / "backup")
            image(folder / "new").rename(folder / "linked")
            (folder / "moved").rename(folder / "elsewhere")
            wait_until(lambda: all(state(daemon, name) == "unlinked" for name in lost))
            assert state(daemon, "untouched") == "online"
        assert read.wait().ok
        (folder / "elsewhere").rename(folder / "moved")
        wait_until(lambda: state(daemon, "hung") == state(daemon, "moved") == "online")

    (error,) = [line for line in daemon.log().splitlines() if "error: removed: unlinked" in line]
    assert Path(error.split()[-1].rstrip(".")).read_bytes()[:512] == DATA[:512]


@pytest.mark.threads
def test_tmpfs_is_read_through_a_mapping_that_follows_the_file(host, start_daemon):
    """A hole stands in for a page in swap: neither has an entry in the mapping."""
    path = filled(host.memory / "disk")
    daemon = start_daemon(reactors=1)

    def bytes_read_by_calls(expected):
        before = process_io(daemon.pid)["rchar"]
        for at in range(0, len(expected), 8 * KIB):
            assert vm.read(at // 512, 16) == expected[at : at + 8 * KIB]
        return process_io(daemon.pid)["rchar"] - before

    with attach(daemon, serve(daemon, "aio", path)) as vm:
        assert bytes_read_by_calls(DATA[:MIB]) < 64 * KIB
        vm.write(1, DATA[-512:])
        overwrite(path, 1024, DATA[-1024:-512])
        expected = DATA[:512] + DATA[-512:] + DATA[-1024:-512] + DATA[1536:MIB]
        assert bytes_read_by_calls(expected) < 8 * KIB

        run("fallocate", "--punch-hole", "--offset", 4 * KIB, "--length", 512 * KIB, path)
        holed = expected[: 4 * KIB] + bytes(512 * KIB) + expected[516 * KIB :]
        assert bytes_read_by_calls(holed) >= 512 * KIB
        assert allocated_bytes(path) == 4 * MIB - 512 * KIB
        vm.write(0, DATA[:MIB])
        bytes_read_by_calls(DATA[:MIB])
        assert bytes_read_by_calls(DATA[:MIB]) < 8 * KIB
    assert reactor_work(daemon)["rchar"] < 4 * KIB

"""Storage that has lost completed writes fails every flush, until the operator accepts the loss."""

import contextlib
import errno
import os
import resource
import threading

import pytest
from support import no_direct_io
from support.daemon import Daemon, wait_until
from support.storage import (
    FUA,
    KIB,
    WRITE_ERROR,
    allocated_bytes,
    array,
    attach,
    frozen,
    image,
    listing,
    noise,
    refusal,
    run,
    serve,
    submit_flush,
)
from support.usage import descriptors

DATA = noise(64 * KIB)


@contextlib.contextmanager
def full(folder):
    """The folder must be a small file system of the test's own."""
    filler = folder / "filler"
    with filler.open("wb", buffering=0) as file, pytest.raises(OSError) as refused:
        while True:
            file.write(bytes(4 * KIB))
    assert refused.value.errno == errno.ENOSPC
    yield
    filler.unlink()


class ThinStore:
    """ext4 on a thin loop device."""

    def __init__(self, host):
        self.pool = host.tmpfs(16)
        device = host.loop(image(self.pool / "backing", 64), sector_bytes=4096)
        # With no journal, a failed write leaves the file system writable.
        run(
            "mkfs.ext4",
            "-q",
            "-b",
            4096,
            "-O",
            "^has_journal",
            "-E",
            "nodiscard,lazy_itable_init=0",
            device,
        )
        run("fallocate", "--length", "5M", self.pool / "backing")  # its metadata always has room
        self.folder = host.mount(device, "-o", "errors=continue")
        self.path = self.image("disk")

    def image(self, name):
        path = self.folder / name
        run("fallocate", "--length", "8M", path)
        run("sync", "--file-system", path)
        return path


@pytest.fixture
def store(host):
    return ThinStore(host)


def caching_daemon(*flags):
    return Daemon(*flags, prefix=no_direct_io.PREFIX)


@pytest.fixture
def daemon():
    with caching_daemon() as started:
        yield started


def write_cached(vm, lba=4097):
    vm.write(lba, DATA)


def flush_fails(vm):
    reply = submit_flush(vm).wait()
    assert reply.ok or reply.sense_code == WRITE_ERROR
    return not reply.ok


def restart(daemon, *vms, kill=True):
    daemon.config = daemon.save_config()
    daemon.kill() if kill else daemon.stop(expect=1)
    start_again(daemon, *vms)


def start_again(daemon, *vms):
    daemon.start()
    for vm in vms:
        vm.reconnect()
        vm.clear_unit_attentions()


def is_marked(daemon, vm, name="disk"):
    shown = listing(daemon, name)
    assert (shown["state"] == "lost_writes") == ("bdev_accept_loss" in shown["reason"])
    assert (shown["state"] == "lost_writes") == flush_fails(vm)
    return shown["state"] == "lost_writes"


def lose_writes(store, vm, lba=4097):
    with full(store.pool):
        write_cached(vm, lba)
        assert flush_fails(vm)


def test_a_failed_last_flush_is_remembered(store, daemon):
    with attach(daemon, serve(daemon, "aio", store.path)) as vm:
        daemon.config = daemon.save_config()
        with full(store.pool):
            write_cached(vm)
            daemon.stop(expect=1)
        start_again(daemon, vm)
        assert is_marked(daemon, vm)
        restart(daemon, vm, kill=False)
        assert is_marked(daemon, vm)

        daemon.cli("bdev_accept_loss", "disk")
        assert not is_marked(daemon, vm)
        restart(daemon, vm)
        assert not is_marked(daemon, vm)
    daemon.stop()
    assert not list(daemon.state_dir.glob("writes/*"))


def test_the_mark_outlives_a_kill_and_blames_no_neighbour(store, daemon):
    with (
        attach(daemon, serve(daemon, "uring", store.path)) as vm,
        attach(daemon, serve(daemon, "uring", store.image("other"), "other")) as neighbour,
    ):
        lose_writes(store, vm)
        write_cached(neighbour)
        restart(daemon, vm, neighbour)
        assert is_marked(daemon, vm)
        assert not is_marked(daemon, neighbour, "other")
        daemon.rpc("bdev_accept_loss", name="disk")


def test_the_mark_belongs_to_the_storage(store, daemon):
    with attach(daemon, serve(daemon, "aio", store.path)) as vm:
        lose_writes(store, vm)
    assert "last flush failed" in refusal(daemon.rpc, "bdev_aio_delete", name="disk")
    path = store.path.rename(store.folder / "moved")
    serve(daemon, "uring", path, "new", uuid="6d1c5e0a-92b7-4f33-8c41-0a7e5b2d9f16", shared=True)
    serve(daemon, "uring", path, "twin", shared=True)
    assert [disk["state"] for disk in daemon.bdevs().values()] == ["lost_writes"] * 2
    daemon.rpc("bdev_accept_loss", name="new")
    assert [disk["state"] for disk in daemon.bdevs().values()] == ["online"] * 2


def test_the_mark_follows_a_vm_that_migrates(host, store, start_daemon):
    """The loop device fails one flush, so only the source sees the failure."""
    device, source = host.loop(store.path), start_daemon()
    with Daemon("--state-dir", source.state_dir) as destination:
        for each in source, destination:
            serve(each, "aio", device, shared=True)
            [top] = each.rpc("bdev_split_create", base_bdev="disk", split_count=1)
        with attach(source, top) as vm:
            with full(store.pool):
                write_cached(vm)
                vm.stop()
            assert listing(source)["state"] == "lost_writes"
            vm.forget_inflight()
            vm.reconnect(destination.controller("vm", top))
            vm.clear_unit_attentions()
            assert is_marked(destination, vm)
        for each in source, destination:
            each.rpc("bdev_accept_loss", name="disk")


def test_a_block_device_that_fails_to_empty_its_cache_is_marked(host, store, start_daemon):
    daemon = start_daemon()
    with attach(daemon, serve(daemon, "aio", host.loop(store.path))) as vm:
        lose_writes(store, vm)
        restart(daemon, vm)
        assert is_marked(daemon, vm)
        daemon.rpc("bdev_accept_loss", name="disk")


def test_a_fua_write_whose_flush_fails_marks_the_disk(host, store, start_daemon, engine):
    """A loop device has no FUA, so the kernel follows such a write with a flush."""
    daemon = start_daemon()
    with attach(daemon, serve(daemon, engine, host.loop(store.path))) as vm:
        with full(store.pool):
            write_cached(vm)
            assert not vm.submit_write(8193, DATA, flags=FUA).wait().ok
        assert listing(daemon)["state"] == "lost_writes"
        daemon.rpc("bdev_accept_loss", name="disk")


def test_with_direct_io_a_write_to_a_full_store_fails_itself(store, start_daemon):
    daemon = start_daemon()
    with attach(daemon, serve(daemon, "aio", store.path)) as vm, full(store.pool):
        daemon.rpc("bdev_set_full_timeout", name="disk", timeout_sec=0)
        assert not vm.submit_write(4097, DATA[:512]).wait().ok


def test_a_stack_shows_the_mark_of_its_base(store, daemon):
    members = [serve(daemon, "aio", store.path), serve(daemon, "aio", daemon.image("b"), "b")]
    array(daemon, members, level="concat")
    [top] = daemon.rpc("bdev_split_create", base_bdev="array", split_count=1)
    with attach(daemon, top) as vm:
        lose_writes(store, vm)
        restart(daemon, vm)
        assert is_marked(daemon, vm, top)
        assert "lost by 'disk'" in refusal(daemon.rpc, "bdev_accept_loss", name=top)
        daemon.rpc("bdev_accept_loss", name="disk")
        assert not is_marked(daemon, vm, top)


def take_the_report(path):
    """What a daemon does that is killed inside its fdatasync()."""
    with path.open("rb") as file, pytest.raises(OSError):
        os.fdatasync(file.fileno())


def test_a_kill_inside_the_failing_sync_hides_nothing(store, daemon):
    with (
        attach(daemon, serve(daemon, "aio", store.path)) as vm,
        attach(daemon, serve(daemon, "aio", store.image("other"), "other")) as other,
    ):
        daemon.config = daemon.save_config()
        with full(store.pool):
            write_cached(vm)
            write_cached(other)
            daemon.kill()
            take_the_report(store.path)
            take_the_report(store.folder / "other")
        start_again(daemon, vm, other)
        assert is_marked(daemon, vm) and is_marked(daemon, other, "other")
        for name in daemon.bdevs():
            daemon.rpc("bdev_accept_loss", name=name)


def test_a_start_after_a_kill_flushes(store, daemon):
    with attach(daemon, serve(daemon, "aio", store.path)) as vm:
        write_cached(vm)
        before = allocated_bytes(store.pool / "backing")
        restart(daemon, vm)
        assert allocated_bytes(store.pool / "backing") >= before + len(DATA)
        assert not is_marked(daemon, vm)


def test_accepting_covers_failures_that_no_flush_has_seen(store, daemon):
    with attach(daemon, serve(daemon, "aio", store.path)) as vm:
        lose_writes(store, vm)
        with full(store.pool):
            write_cached(vm, 8193)
            take_the_report(store.path)
        daemon.rpc("bdev_accept_loss", name="disk")
        assert not is_marked(daemon, vm)


def test_a_state_folder_that_has_filled_up_still_takes_the_mark(host, store):
    state = host.tmpfs(1)
    with caching_daemon("--state-dir", state) as daemon:
        with attach(daemon, serve(daemon, "aio", store.path)) as vm, full(state):
            lose_writes(store, vm)
            restart(daemon, vm)
            assert is_marked(daemon, vm)
            daemon.rpc("bdev_accept_loss", name="disk")
        assert "a restart would forget" not in daemon.log()


def test_a_mark_that_cannot_be_saved_is_saved_later(host, store):
    state = host.tmpfs(1)
    with caching_daemon("--state-dir", state) as daemon:
        with full(state):
            vm = attach(daemon, serve(daemon, "aio", store.path))
            lose_writes(store, vm)
            assert "Cannot write" in refusal(daemon.rpc, "bdev_accept_loss", name="disk")
            assert is_marked(daemon, vm)
        with vm:
            wait_until(lambda: "is saved now" in daemon.log(), "the mark to be saved")
            assert "a restart would forget" in daemon.log()
            restart(daemon, vm)
            assert "flush of its storage failed" in listing(daemon)["reason"]
            daemon.rpc("bdev_accept_loss", name="disk")


def test_a_mark_needs_no_descriptor(store, daemon):
    with attach(daemon, serve(daemon, "aio", store.path)) as vm:
        daemon.config = daemon.save_config()
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (5, 5))
        lose_writes(store, vm)
        daemon.kill()
        # Or the next daemon would find the loss by itself.
        run("sh", "-c", 'sync --file-system "$0" || true', store.path)
        start_again(daemon, vm)
        assert is_marked(daemon, vm)
        daemon.rpc("bdev_accept_loss", name="disk")


@pytest.mark.parametrize("in_memory", [False, True])
def test_a_file_disk_takes_one_descriptor(host, start_daemon, in_memory):
    daemon, folder = start_daemon(), host.tmpfs(1) if in_memory else host.ext4()
    serve(daemon, "aio", image(folder / "first", 1), "first")
    before = len(descriptors(daemon.pid))
    for i in range(20):
        serve(daemon, "aio", image(folder / str(i), 1), f"disk{i}", shared=i % 2 == 0)
    assert len(descriptors(daemon.pid)) - before < 25  # RPC's come and go


def test_the_last_user_of_a_file_removes_its_record(daemon):
    path = daemon.image("shared")
    with caching_daemon("--state-dir", daemon.state_dir) as other:
        users = [(daemon, "disk"), (other, "disk"), (daemon, "twin")]
        for user, name in users:
            serve(user, "aio", path, name, shared=True)
        for user, name in users:
            assert len(list(daemon.state_dir.glob("writes/*"))) == 1
            user.rpc("bdev_aio_delete", name=name)
    assert not list(daemon.state_dir.glob("writes/*"))


@pytest.mark.threads
def test_a_hung_state_folder_holds_only_the_flush_that_failed(host, store):
    state = host.ext4()
    with (
        caching_daemon("--state-dir", state) as daemon,
        attach(daemon, serve(daemon, "aio", store.path)) as vm,
        attach(daemon, serve(daemon, "aio", daemon.image("other"), "other")) as neighbour,
    ):
        failed = []
        flusher = threading.Thread(target=lambda: failed.append(flush_fails(vm)))
        with full(store.pool), frozen(state):
            write_cached(vm)
            flusher.start()
            wait_until(lambda: "cannot flush" in daemon.log(), "the sync to fail")
            write_cached(neighbour)
            assert not is_marked(daemon, neighbour, "other")
            assert failed == []
        flusher.join()
        assert failed == [True]
        daemon.rpc("bdev_accept_loss", name="disk")

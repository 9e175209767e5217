"""Writes wait while the storage under their disk is full."""

import os
import time

import pytest
from support import scsi
from support.daemon import wait_until
from support.frontend import MIB, BlkFrontend, Response, ScsiFrontend, Tmf, wait_all
from support.storage import NO_SPACE, array, attach, faulty, image, listing, noise, serve
from support.vhost import pattern, wait_in_flight

DATA = noise(MIB)
HOLE = 16 * MIB // 512
FOREVER = -1


def fill(folder):
    """Returns the file that takes up the room."""
    room = os.statvfs(folder)
    with (folder / "ballast").open("wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, room.f_bavail * room.f_bsize)
    return folder / "ballast"


def state(daemon, disk="disk"):
    return listing(daemon, disk)["state"]


def wait_state(daemon, wanted, disk="disk"):
    wait_until(lambda: state(daemon, disk) == wanted, f"{disk} to be {wanted}")


def set_timeout(daemon, seconds, disk="disk"):
    daemon.rpc("bdev_set_full_timeout", name=disk, timeout_sec=seconds)


def connect(daemon, kind, disk="disk", **options):
    if kind == "scsi":
        return attach(daemon, disk, **options)
    daemon.rpc("vhost_create_blk_controller", ctrlr=f"vm-{disk}", dev_name=disk)
    return BlkFrontend(daemon.socket(f"vm-{disk}"), **options)


@pytest.fixture
def folder(host):
    return host.tmpfs(8)


@pytest.fixture
def disk(folder, daemon):
    """It has its first MiB, and holes after that."""
    (folder / "disk").write_bytes(DATA)
    return serve(daemon, "uring", image(folder / "disk", 32))


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["scsi", "blk"])
def test_writes_wait_until_there_is_room(folder, daemon, disk, kind):
    ballast = fill(folder)
    with connect(daemon, kind, queues=2) as vm:
        writes = [vm.submit_write(HOLE + 8 * n, pattern(n), queue=n % 2) for n in range(16)]
        wait_state(daemon, "full")
        vm.write(0, pattern(99))
        assert vm.read(0, 8) == pattern(99)
        vm.flush()
        assert not any(write.done() for write in writes)
        ballast.unlink()
        assert all(reply.ok for reply in wait_all(writes))
        assert vm.read(HOLE, 128) == b"".join(pattern(n) for n in range(16))
    wait_state(daemon, "online")
    assert daemon.log().count("disk: full: Its storage has no room, so writes wait") == 1


def test_writes_through_a_stack_wait_whole(folder, daemon):
    members = [serve(daemon, "aio", image(folder / name, 16), name) for name in "ab"]
    parts = daemon.rpc("bdev_split_create", base_bdev=array(daemon, members), split_count=2)
    ballast = fill(folder)
    with attach(daemon, parts[1]) as vm:
        write = vm.submit_write(8, DATA)
        wait_state(daemon, "full", parts[1])
        wait_state(daemon, "full", "array")
        ballast.unlink()
        assert write.wait().ok
        assert vm.read(8, 2048) == DATA
    wait_state(daemon, "online", parts[1])


def test_an_unmap_passes_waiting_writes_and_makes_room_for_them(folder, daemon, disk):
    fill(folder)
    with attach(daemon, disk) as vm:
        cdbs = [scsi.cdb_16(0x93, HOLE + 8 * n, 8) for n in range(16)]  # WRITE SAME
        writes = [vm.submit(cdb, data_out=pattern(1, 512)) for cdb in cdbs]
        writes.append(vm.submit_write(2 * HOLE - 8, pattern(2)))
        wait_state(daemon, "full")
        assert all(reply.ok for reply in wait_all([scsi.unmap(vm, 0, 2048), *writes]))


@pytest.mark.parametrize("seconds", [0, 1])
def test_writes_fail_after_the_time_out(folder, daemon, disk, seconds):
    ballast = fill(folder)
    set_timeout(daemon, seconds)
    with attach(daemon, disk) as vm:
        start = time.monotonic()
        assert vm.submit_write(HOLE, DATA).wait().sense_code == NO_SPACE
        assert time.monotonic() - start >= seconds
        wait_until(lambda: "writes fail" in daemon.log(), "the error")
        assert state(daemon) == "full"
        ballast.unlink()
        vm.write(HOLE, DATA)
        wait_state(daemon, "online")


def test_a_shorter_time_out_ends_a_wait(folder, daemon, disk):
    fill(folder)
    set_timeout(daemon, FOREVER)
    with connect(daemon, "blk") as vm:
        write = vm.submit_write(HOLE, DATA)
        wait_state(daemon, "full")
        set_timeout(daemon, 0)
        assert write.wait().status == 1


def test_a_waiting_write_can_be_aborted_and_then_never_lands(folder, daemon, disk):
    ballast = fill(folder)
    with attach(daemon, disk) as vm:
        aborted, kept = vm.submit_write(HOLE, DATA, tag=7), vm.submit_write(2048, DATA)
        wait_state(daemon, "full")
        assert vm.tmf(Tmf.ABORT_TASK, tag=7) == Response.OK
        assert aborted.wait().response == Response.ABORTED
        ballast.unlink()
        assert kept.wait().ok
        assert vm.read(HOLE, 2048) == bytes(MIB)


LOCKING = {
    "compare and write": lambda vm, lba, data: scsi.compare_and_write(
        vm, lba, vm.read(lba, len(data) // 512), data
    ),
    "orwrite": scsi.orwrite,
}


@pytest.mark.threads
@pytest.mark.parametrize("command", LOCKING)
@pytest.mark.parametrize("behind_a_write", [False, True])
def test_a_locking_command_waits_and_holds_nothing_up(
    folder, daemon, disk, command, behind_a_write
):
    fill(folder)
    set_timeout(daemon, FOREVER)
    with attach(daemon, disk, queues=2) as vm:
        waiting = [vm.submit_write(HOLE, bytes(4096), queue=1)] if behind_a_write else []
        if behind_a_write:
            wait_state(daemon, "full")
        waiting.append(LOCKING[command](vm, HOLE, DATA[:4096]))
        wait_state(daemon, "full")
        assert scsi.compare_and_write(vm, 0, DATA[:512], bytes(512)).wait().ok
        assert not any(request.done() for request in waiting)
        assert all(reply.ok for reply in wait_all([scsi.unmap(vm, 0, 2048), *waiting]))
        assert vm.read(HOLE, 8) == DATA[:4096]


@pytest.mark.parametrize("command", LOCKING)
def test_a_locking_command_fails_after_the_time_out(folder, daemon, disk, command):
    fill(folder)
    set_timeout(daemon, FOREVER)
    with attach(daemon, disk) as vm:
        request = LOCKING[command](vm, HOLE, DATA[:512])
        wait_state(daemon, "full")
        set_timeout(daemon, 0)
        assert request.wait().sense_code == NO_SPACE


@pytest.mark.parametrize("command", LOCKING)
def test_a_locking_command_that_is_half_written_fails(folder, daemon, disk, command):
    fill(folder)
    set_timeout(daemon, FOREVER)
    with attach(daemon, disk) as vm:
        vm.write(2040, bytes(4096))  # the last page before the holes
        assert LOCKING[command](vm, 2040, DATA[:8192]).wait().sense_code == NO_SPACE


@pytest.mark.parametrize("behind_a_write", [False, True])
def test_a_waiting_compare_and_write_outlasts_a_pause(folder, daemon, disk, behind_a_write):
    ballast = fill(folder)
    set_timeout(daemon, FOREVER)
    with attach(daemon, disk) as vm, ScsiFrontend(daemon.controller("other", disk)) as other:
        other.clear_unit_attentions()
        waiting = [other.submit_write(HOLE, bytes(512))] if behind_a_write else []
        if behind_a_write:
            wait_state(daemon, "full")
        waiting.append(scsi.compare_and_write(vm, HOLE, bytes(512), DATA[:512]))
        wait_state(daemon, "full")
        vm.read(0, 1)  # the daemon has now taken the command before it
        vm.stop()
        vm.start()
        ballast.unlink()
        assert all(request.wait().ok for request in waiting)
        assert vm.read(HOLE, 1) == DATA[:512]


def test_an_atomic_write_that_finds_no_room_is_tried_again(daemon):
    disk = faulty(daemon, daemon.malloc("disk"))
    with attach(daemon, disk) as vm:
        no_room = {"error_type": "nvme_failure", "nvme_sct": 0, "nvme_sc": 0x81}
        daemon.rpc("bdev_error_inject_error", name=disk, io_type="write", num=2, **no_room)
        assert scsi.submit_blocks(vm, 0x9C, 8, DATA[:4096]).wait().ok
        assert vm.read(8, 8) == DATA[:4096]
        wait_until(lambda: "so writes wait" in daemon.log(), "the warning")


def test_a_reset_of_its_destination_ends_a_waiting_copy(folder, daemon, disk):
    fill(folder)
    with attach(daemon, daemon.malloc("source"), disk) as vm:
        source, destination = (scsi.designator(vm, target=target) for target in (0, 1))
        copy = scsi.copy(vm, source, 0, destination, HOLE, 8)
        wait_state(daemon, "full")
        assert vm.tmf(Tmf.LOGICAL_UNIT_RESET, target=1) == Response.OK
        assert copy.wait().sense_code[0] == 0xA  # COPY ABORTED


@pytest.mark.parametrize("kind", ["scsi", "blk"])
@pytest.mark.parametrize("event", ["pause", "migration", "exit", "exit without records"])
def test_waiting_writes_outlast(folder, daemon, start_daemon, kind, event):
    serve(daemon, "uring", image(folder / "disk", 32), shared=True)
    set_timeout(daemon, FOREVER)
    with connect(daemon, kind, inflight=event != "exit without records") as vm:
        daemon.config = daemon.save_config()
        vm.reset(0xFFF8)
        vm.write(0, DATA)
        ballast = fill(folder)
        # Those in between end first, so the waiting ones are not the last that were taken.
        writes = [vm.submit_write(n % 2 * HOLE + 8 * n, pattern(n)) for n in range(15)]
        assert all(reply.ok for reply in wait_all(writes[::2]))
        wait_state(daemon, "full")
        if event == "pause":
            vm.stop()
            assert vm.queues[0].base == vm.queues[0].used_index
            vm.start()
        elif event == "migration":
            log = vm.start_logging()
            log.clear()
            vm.stop()
            assert vm.queues[0].avail_address // 4096 in log.pages()
            vm.forget_inflight()
            vm.reconnect(start_daemon(config=daemon.config).socket("vm-disk"))
        else:
            daemon.restart()
            vm.reconnect()
        assert not any(write.done() for write in writes[1::2])
        ballast.unlink()
        assert all(reply.ok for reply in wait_all(writes))
        for n in range(15):
            assert vm.read(n % 2 * HOLE + 8 * n, 8) == pattern(n)


def test_a_queue_stops_though_its_commands_are_behind_another_queues(folder, start_daemon):
    daemon = start_daemon(reactors=1)
    set_timeout(daemon, FOREVER, serve(daemon, "uring", image(folder / "disk", 32)))
    ballast = fill(folder)
    with attach(daemon, "disk", queues=2) as vm:
        writes = []
        for queue in 1, 0:
            cdbs = [scsi.cdb_16(0x93, 8 * n, 8) for n in range(8)]  # WRITE SAME
            writes += [vm.submit(cdb, data_out=DATA[:512], queue=queue) for cdb in cdbs]
            wait_in_flight(daemon, "vm-disk", len(writes))
        vm.stop()
        ballast.unlink()
        vm.start()
        assert all(reply.ok for reply in wait_all(writes))


@pytest.mark.parametrize("kind", ["scsi", "blk"])
def test_deleting_the_disk_fails_waiting_writes(folder, daemon, disk, kind):
    fill(folder)
    set_timeout(daemon, FOREVER)
    with connect(daemon, kind) as vm:
        write = vm.submit_write(HOLE, DATA)
        wait_state(daemon, "full")
        daemon.rpc("bdev_uring_delete", name=disk)
        assert not write.wait().ok


def test_a_flush_that_finds_no_room_is_not_tried_again(daemon):
    disk = faulty(daemon, serve(daemon, "uring", daemon.image("disk")))
    with ScsiFrontend(daemon.controller("vm", disk)) as vm:
        no_room = {"error_type": "nvme_failure", "nvme_sct": 0, "nvme_sc": 0x81}
        daemon.rpc("bdev_error_inject_error", name=disk, io_type="flush", **no_room)
        assert vm.command("35 00 00000000 00 0000 00").sense_code == NO_SPACE


def test_the_time_out_is_inherited_and_saved(folder, daemon, disk):
    def timeouts():
        return [listing(daemon, name)["full_timeout_sec"] for name in (disk, *parts)]

    parts = daemon.rpc("bdev_split_create", base_bdev=disk, split_count=2)
    assert timeouts() == [60, 60, 60]
    set_timeout(daemon, FOREVER)
    set_timeout(daemon, 0, parts[1])
    daemon.config = daemon.save_config()
    daemon.restart()
    assert timeouts() == [FOREVER, FOREVER, 0]
    daemon.rpc("bdev_set_full_timeout", name=disk)
    assert timeouts() == [60, 60, 0]
    assert "timeout_sec" in daemon.error("bdev_set_full_timeout", name=disk, timeout_sec=-2).message

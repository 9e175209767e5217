"""The dirty log, and moving a VM between daemons."""

import pytest
from support.daemon import wait_until
from support.frontend import MIB, PAGE, BlkFrontend, BlkType, ScsiFrontend, Shape, Tmf, wait_all
from support.frontend_memory import DirtyLog, pages_of
from support.vhost import delayed, file_disk, pattern

# Not from 0, and with a border for a buffer to cross.
REGIONS = [(1 << 30, 4 * MIB), ((1 << 30) + 4 * MIB, MIB), ((1 << 30) + 5 * MIB, MIB)]
ACROSS = Shape(address=REGIONS[2][0] - PAGE, offset=100)
SCATTERED = Shape(segments=[100, 5000, 1], offset=[4090, 7, 0])


def snapshot(vm):
    return {
        (region.address + offset) // PAGE: region.map[offset : offset + PAGE]
        for region in vm.memory.regions
        for offset in range(0, region.size, PAGE)
    }


def pages_in(buffers):
    return {page for buffer in buffers for at in buffer.segments for page in pages_of(*at)}


def run_and_compare(vm, requests, provoke=lambda: None):
    """Runs what was posted to a stopped VM. Every page that then differs must be in the log."""
    before = snapshot(vm)
    vm.log = DirtyLog(vm.memory)
    vm.start()
    provoke()
    for ring in vm.rings:
        wait_until(lambda ring=ring: ring.used_index == ring.next_avail, "completions")
    vm.stop()
    changed = {page for page, content in snapshot(vm).items() if content != before[page]}
    logged = vm.log.pages()
    assert changed - logged == set()
    assert changed >= {max(pages_in(request.writable[:1])) for request in requests}
    assert not logged & pages_in(buffer for request in requests for buffer in request.readable)


@pytest.mark.parametrize("event_idx", [True, False], ids=["index", "flags"])
def test_every_page_written_for_scsi_is_logged(daemon, tmp_path, event_idx):
    protected = daemon.malloc("protected", md_size=8, dif_type=1)
    socket = daemon.controller("vm", protected, file_disk(daemon, "file", tmp_path / "file"))
    options = {"regions": REGIONS, "ring_size": 1024, "event_idx": event_idx, "t10_pi": True}
    with ScsiFrontend(socket, queues=2, **options) as vm:
        for target in 0, 1:
            vm.write(0, pattern(0, 16384), target=target)
        vm.reset(base=700)
        vm.stop()
        vm.post_event_buffers(1)
        requests = [
            vm.submit_read(0, 32, shape=ACROSS),
            vm.submit_read(0, 32, flags=0x20, pi_in=256, queue=1),
            vm.submit_read(0, 32, target=1, shape=SCATTERED),
            vm.submit_read(0, 32, target=1, queue=1),
            vm.submit_write(64, pattern(1)),
            vm.submit("12 00 00 0024 00", data_in=36),
            vm.submit("ff"),
            vm.submit("00", target=9),
            vm.submit_tmf(Tmf.QUERY_TASK, tag=1),
        ]

        def add_a_disk():
            target = {"scsi_target_num": 2, "bdev_name": daemon.malloc("new")}
            daemon.rpc("vhost_scsi_controller_add_target", ctrlr="vm", **target)

        run_and_compare(vm, requests, add_a_disk)
        assert [reply.data for reply in wait_all(requests[:4])] == [pattern(0, 16384)] * 4
        assert [event.target for event in vm.take_events()] == [2]


def test_every_page_written_for_blk_is_logged(daemon):
    daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=daemon.malloc("disk"))
    with BlkFrontend(daemon.socket("vm"), regions=REGIONS, ring_size=1024, start=False) as vm:
        requests = [
            vm.submit_read(0, 32, shape=ACROSS),
            vm.submit_read(0, 32, shape=SCATTERED),
            vm.submit_write(0, pattern(0)),
            vm.submit(BlkType.GET_ID, data_in=20),
            vm.submit(99),
        ]
        run_and_compare(vm, requests)


def test_a_read_from_before_logging_began_has_ended_or_is_logged(daemon):
    disk = delayed(daemon, daemon.malloc("disk"), 100_000)
    with ScsiFrontend(daemon.controller("vm", disk, daemon.malloc("quick"))) as vm:
        read = vm.submit_read(0, 32, shape=SCATTERED)
        vm.read(0, 1, target=1)
        log = vm.start_logging()
        assert read.done() or (read.wait().ok and log.pages() >= pages_in(read.writable))


def test_a_new_log_replaces_the_old_and_a_cancelled_migration_ends_it(daemon):
    with ScsiFrontend(daemon.controller("vm", daemon.malloc("disk"))) as vm:
        old, new = vm.start_logging(), vm.start_logging()
        old.clear()
        read = vm.submit_read(0, 8)
        assert read.wait().ok
        assert new.pages() >= pages_in(read.writable)

        vm.log = None
        vm.announce_logging()
        new.clear()
        vm.read(0, 8)
        vm.stop()
        assert old.pages() == new.pages() == set()
        old.close()
        new.close()


@pytest.mark.threads
@pytest.mark.parametrize("device", ["scsi", "blk"])
def test_there_and_back_with_requests_in_flight(start_daemon, tmp_path, device):
    daemons = start_daemon(), start_daemon()
    for daemon in daemons:
        disk = delayed(daemon, file_disk(daemon, "f", tmp_path / "f", shared=True), 500, 5000)
        if device == "scsi":
            daemon.controller("vm", disk)
        else:
            daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=disk)
    frontend = ScsiFrontend if device == "scsi" else BlkFrontend
    with frontend(daemons[0].socket("vm"), queues=2) as vm:
        for trip in range(1, 7):
            vm.start_logging()
            blocks = [pattern(trip * 100 + n) for n in range(32)]
            writes = [vm.submit_write(8 * n, data, queue=n % 2) for n, data in enumerate(blocks)]
            vm.migrate(daemons[trip % 2].socket("vm"))
            vm.stop_logging()
            assert all(reply.ok for reply in wait_all(writes))
            assert vm.read(0, 256) == b"".join(blocks)

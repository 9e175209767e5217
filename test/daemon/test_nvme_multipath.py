"""Paths over TCP that fail and return, against the model target."""

import contextlib
import functools
import re
import struct
import time
from pathlib import Path

import pytest
from support import kept, keys, mirrors, scsi, volumes
from support import nvme_target_controller as nvme
from support.calls import in_flight
from support.daemon import RpcError, wait_until
from support.frontend import BlkFrontend, Response, ScsiFrontend, Shape, Tmf, wait_all
from support.nvme_paths import DISK, attach, io_paths, unanswered_writes, wait_for_paths
from support.nvme_relay import Relay
from support.nvme_target import Target

A, B, C = (bytes([letter]) * 4096 for letter in b"abc")
INTERNAL_PATH_ERROR = 0x300
SYNCHRONIZE_CACHE = "35 00 00000000 00 0000 00"
SHORT_KEEP_ALIVE_MS = 400
# No controller provably stops by time during a test, and none is given up on a busy machine.
LONG_KEEP_ALIVE_MS = 600_000


@pytest.fixture
def target():
    """A busy machine delays keep-alives, so they are enforced only once a write is stranded."""
    with Target(times_out=False) as made:
        made.add_namespace()
        yield made


@pytest.fixture
def relay(target):
    with Relay(target.add_port().number) as made:
        yield made


@pytest.fixture
def start_daemon(target, relay, start_daemon):
    """The daemon ends before the target."""

    def start(keep_alive_ms=LONG_KEEP_ALIVE_MS, **options):
        daemon = start_daemon("--poll-time", 1, *kept.KEEP)
        daemon.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=keep_alive_ms, **options)
        return daemon

    return start


def visit(daemon, disk=DISK, name="vm", **options):
    vm = ScsiFrontend(daemon.controller(name, disk), **options)
    vm.clear_unit_attentions()
    return vm


def state(daemon):
    return daemon.bdevs()[DISK]["state"]


def reconnect_now(daemon):
    """Spares the test the delay between two attempts. A path may stay down."""
    with contextlib.suppress(RpcError):
        daemon.rpc("bdev_nvme_reset_controller", name="san")


def bring_back(daemon, port):
    port.listen()
    reconnect_now(daemon)


def reads_by_port(vm, ports, count=12):
    before = [port.executed[nvme.READ] for port in ports]
    for _ in range(count):
        vm.read(0, 1)
    return [port.executed[nvme.READ] - old for port, old in zip(ports, before, strict=True)]


def strand_write(target, relay, vm, lba=0, data=A):
    """Returns a write that is stuck in the relay."""
    vm.read(0, 1)  # connects the I/O queue
    relay.hold_at_write()
    write = vm.submit_write(lba, data)
    assert relay.holds_write.wait(120)
    target.times_out = True
    return write


def deliver_late(relay, target):
    """Returns once the target has seen all that was held back."""
    relay.release()
    wait_until(lambda: not target.ports[0].connections, "the old connections to end")


# ---- Choosing a path ----


def test_active_passive_follows_ana_and_the_operator(target, daemon):
    ports = first, second, third = [
        target.add_port(ana=ana) for ana in (nvme.NON_OPTIMIZED, nvme.OPTIMIZED, nvme.OPTIMIZED)
    ]
    attach(daemon, target, *ports)
    with visit(daemon) as vm:
        assert reads_by_port(vm, ports) == [0, 12, 0]
        daemon.rpc("bdev_nvme_set_preferred_path", name=DISK, cntlid=io_paths(daemon)[2]["cntlid"])
        assert reads_by_port(vm, ports) == [0, 0, 12]

        third.set_ana(nvme.INACCESSIBLE, announce=False)  # the status alone must do
        vm.write(0, A)
        wait_for_paths(daemon, "accessible", first, second)
        second.set_ana(nvme.PERSISTENT_LOSS)
        wait_for_paths(daemon, "current", first)
        assert reads_by_port(vm, ports) == [12, 0, 0]

        first.set_ana(nvme.CHANGE)
        read = vm.submit_read(0, 8)
        wait_until(lambda: state(daemon) == "stalled")
        second.set_ana(nvme.OPTIMIZED)
        assert read.wait().check().data == A
        assert state(daemon) == "online"


def test_the_end_of_an_ana_transition_needs_no_notice(target, start_daemon):
    daemon, port = start_daemon(SHORT_KEEP_ALIVE_MS), target.add_port()
    attach(daemon, target, port)
    port.set_ana(nvme.CHANGE)
    wait_for_paths(daemon, "accessible")
    port.set_ana(nvme.OPTIMIZED, announce=False)
    wait_for_paths(daemon, "accessible", port)


def test_active_active_takes_turns_or_the_least_busy_path(target, daemon):
    ports = [target.add_port(), target.add_port(), target.add_port(ana=nvme.NON_OPTIMIZED)]
    attach(daemon, target, *ports, policy="active_active")
    set_policy = functools.partial(
        daemon.rpc, "bdev_nvme_set_multipath_policy", name=DISK, policy="active_active"
    )
    with visit(daemon) as vm:
        assert reads_by_port(vm, ports) == [6, 6, 0]
        set_policy(rr_min_io=5)
        assert reads_by_port(vm, ports) == [7, 5, 0]
        set_policy(selector="queue_depth")
        held = []
        target.inject(nvme.READ, held.append)
        slow = vm.submit_read(0, 1)
        wait_until(lambda: held)
        assert reads_by_port(vm, ports) == [0, 12, 0]
        target.resume(held[0])
        slow.wait().check()


@pytest.mark.parametrize("fails_back", [True, False])
def test_a_read_fails_over_and_the_path_returns(target, start_daemon, fails_back):
    daemon = start_daemon(disable_auto_failback=not fails_back)
    ports = first, second = target.add_port(), target.add_port()
    attach(daemon, target, *ports)
    with visit(daemon) as vm:
        vm.write(0, A)
        target.inject(nvme.READ, lambda _: first.fail())
        assert vm.read(0, 8) == A
        wait_for_paths(daemon, "connected", second)
        first.listen()
        wait_for_paths(daemon, "connected", *ports)
        if fails_back:  # a path is shunned for a moment after it has failed a request
            wait_until(lambda: reads_by_port(vm, ports, 1) == [1, 0])
        assert reads_by_port(vm, ports) == ([12, 0] if fails_back else [0, 12])


@pytest.mark.parametrize("opcode", [nvme.READ, nvme.WRITE, nvme.FLUSH])
def test_a_path_error_that_lasts_reaches_the_guest(target, start_daemon, opcode):
    """So short a time-out leaves the retry count to decide, and ends no command."""
    daemon = start_daemon(timeout_us=1000, action_on_timeout="none", bdev_retry_count=2)
    attach(daemon, target, target.add_port(), target.add_port())

    def outcome(status, times):
        """Whether the request succeeds, and how often it was refused."""
        fault = target.inject(opcode, lambda command: command.answer(status), count=times)
        if opcode == nvme.FLUSH:
            request = vm.command(SYNCHRONIZE_CACHE)
        else:
            request = (
                vm.submit_read(0, 8) if opcode == nvme.READ else vm.submit_write(0, A)
            ).wait()
        left, fault.count = fault.count, 0
        return request.ok, times - left

    with visit(daemon) as vm:
        assert outcome(INTERNAL_PATH_ERROR, 5) == (True, 5)
        assert outcome(INTERNAL_PATH_ERROR, 100) == (False, 6)
        assert outcome(INTERNAL_PATH_ERROR | nvme.DNR, 100) == (False, 1)
        assert outcome(nvme.ANA_STATUS[nvme.INACCESSIBLE] | nvme.DNR, 1) == (True, 1)
        assert state(daemon) == "online" and unanswered_writes(daemon) == 0


def test_a_vm_stops_while_its_request_keeps_failing_over(target, daemon):
    """The target is so slow that each path is trusted again before the other has failed."""
    attach(daemon, target, target.add_port(), target.add_port())

    def fail_slowly(command):
        time.sleep(0.1)
        command.answer(INTERNAL_PATH_ERROR)

    with visit(daemon) as vm:
        fault = target.inject(nvme.READ, fail_slowly, count=1_000_000)
        read = vm.submit_read(0, 1)
        wait_until(lambda: in_flight(daemon, "vm"))
        vm.stop()
        fault.count = 0
        vm.start()
        read.wait().check()


def test_a_silent_path_holds_up_no_other_disk_and_no_call(target, relay, start_daemon):
    daemon = start_daemon()
    attach(daemon, target, relay)
    with Target(nqn="nqn.2016-06.io.vscsid:other") as other, visit(daemon) as vm:
        other.add_namespace()
        vm.read(0, 1)
        relay.silence()
        read = vm.submit_read(0, 1)
        (disk,) = attach(daemon, other, other.add_port(), name="other")
        with visit(daemon, disk, "neighbour") as neighbour:
            neighbour.write(0, B)
            assert neighbour.read(0, 8) == B
        daemon.rpc("bdev_nvme_detach_controller", name="other")
        assert not read.done()
        relay.release()
        read.wait().check()


# ---- Durability ----


def test_a_completed_write_outlasts_the_targets_cache(target, daemon):
    attach(daemon, target, target.add_port())
    with visit(daemon) as vm:
        vm.write(0, A + B)
        scsi.write_same(vm, 8, 8, bytes(512)).wait().check()
        target.cut_power()
        reconnect_now(daemon)
        vm.flush()
        assert vm.read(0, 16) == A + bytes(4096)


def test_only_a_controller_with_a_cache_gets_fua_and_flushes(target, daemon):
    ports = target.add_port(), target.add_port()
    for port, target.write_cache in zip(ports, (False, True), strict=True):
        attach(daemon, target, port, policy="active_active")
    has_fua = {}

    def note(command):
        has_fua[command.connection.port] = bool(command.control & nvme.FUA)
        target.resume(command)

    with visit(daemon) as vm:
        target.inject(nvme.WRITE, note, count=2)
        vm.write(0, A)
        vm.write(8, B)
        vm.flush()
        assert [has_fua[port] for port in ports] == [False, True]
        assert [port.executed[nvme.FLUSH] for port in ports] == [0, 1]


@pytest.mark.parametrize("write_back", [True, False])
def test_a_flush_follows_every_path_that_has_written(target, daemon, write_back):
    target.honours_fua = write_back
    ports = [target.add_port(), target.add_port(), target.add_port(ana=nvme.NON_OPTIMIZED)]
    attach(daemon, target, *ports, policy="active_active", write_back=write_back)
    with visit(daemon, queues=2) as vm:
        vm.write(0, A)
        vm.write(8, B)
        assert len(target.namespaces[1].cached) == 16
        vm.flush(queue=1)
        assert not target.namespaces[1].cached
        assert ports[2].executed[nvme.FLUSH] == 0


# ---- Writes that were never answered ----


@pytest.mark.threads
@pytest.mark.parametrize("failure, periods", [("cut", 2), ("silence", 3)])
def test_a_held_write_never_lands_after_a_newer_one(target, relay, start_daemon, failure, periods):
    target.traffic_keeps_alive = periods == 3
    daemon = start_daemon(SHORT_KEEP_ALIVE_MS)
    attach(daemon, target, relay, target.add_port())
    namespace, old = target.namespaces[1], target.controllers[0]
    with visit(daemon) as vm:
        write = strand_write(target, relay, vm)
        held_at = time.monotonic()
        relay.cut() if failure == "cut" else relay.refuse()
        write.wait().check()
        vm.write(0, B)
        deliver_late(relay, target)
        assert vm.read(0, 8) == B
    assert old.stopped_at < namespace.writes[0].time
    assert namespace.writes[0].time - held_at > (periods - 0.5) * SHORT_KEEP_ALIVE_MS / 1000


def restart_behind(daemon, relay, target):
    """The relay's path gets its old controller ID again, which proves that controller gone."""
    target.ports[-1].refuse()
    target.cut_power()
    relay.mend()
    reconnect_now(daemon)


@pytest.mark.threads
def test_only_what_overlaps_an_unanswered_write_waits(target, relay, start_daemon):
    daemon = start_daemon()
    attach(daemon, target, relay, target.add_port())
    with visit(daemon, queues=2) as vm:
        write = strand_write(target, relay, vm, lba=8)
        relay.cut()
        wait_until(lambda: unanswered_writes(daemon) == 1)
        newer = vm.submit_write(15, B, queue=1)
        for queue in 0, 1:
            vm.write(0, C, queue=queue)
            vm.write(32, C, queue=queue)
            vm.flush(queue=queue)
            assert vm.read(0, 8, queue=queue) == C
        assert not write.done() and not newer.done()
        assert target.namespaces[1].read(8, 16) == bytes(8192)

        restart_behind(daemon, relay, target)
        assert all(reply.ok for reply in wait_all([write, newer]))
        assert vm.read(8, 15) == A[:3584] + B
        assert unanswered_writes(daemon) == 0


def test_a_killed_daemons_write_never_lands_after_a_newer_one(target, relay, start_daemon):
    daemon = start_daemon(SHORT_KEEP_ALIVE_MS)
    attach(daemon, target, relay, target.add_port())
    with visit(daemon) as vm:
        write = strand_write(target, relay, vm)
        relay.refuse()
        daemon.restart(kill=True)
        vm.reconnect()
        write.wait().check()
        vm.write(0, B)
        deliver_late(relay, target)
        assert vm.read(0, 8) == B
    assert target.controllers[0].stopped_at < target.namespaces[1].writes[0].time


def write_log_of(daemon):
    maps = Path(f"/proc/{daemon.pid}/maps").read_text().split()
    return Path(next(word for word in maps if word.startswith("/dev/shm/vscsid-nvme-1-")))


@pytest.mark.parametrize(
    "options, quiesce_ms", [({}, 2000), ({"command_quiesce_time_ms": 10_000}, 10_000)]
)
def test_the_operator_gives_a_quiesce_time_that_the_target_lacks(
    target, start_daemon, options, quiesce_ms
):
    target.quiesce_ms = 0
    daemon = start_daemon(**options)
    attach(daemon, target, target.add_port())
    with visit(daemon) as vm:
        vm.write(0, A)
    stop_ms = max(
        slot[2] for slot in struct.iter_unpack("<QIIQQ", write_log_of(daemon).read_bytes())
    )
    assert stop_ms == 2 * LONG_KEEP_ALIVE_MS + quiesce_ms + 1


def test_the_write_log_outlasts_two_kills_and_holds_back_nothing_else(target, relay, start_daemon):
    daemon = start_daemon()
    attach(daemon, target, relay, target.add_port())
    log = write_log_of(daemon)
    with visit(daemon) as vm:
        write = strand_write(target, relay, vm, lba=0x1234)
        relay.refuse()
        (slot,) = [each for each in struct.iter_unpack("<QIIQQ", log.read_bytes()) if each[1]]
        assert slot[:3] + slot[4:] == (0x1234, 8, 2 * LONG_KEEP_ALIVE_MS + 51, 0)
        for _ in range(2):
            daemon.restart(kill=True)
            vm.reconnect()
            vm.write(0, C)
            assert unanswered_writes(daemon) == 1 and not write.done()
        restart_behind(daemon, relay, target)
        write.wait().check()
    daemon.stop()
    assert not log.exists()


@pytest.mark.parametrize("killed", [False, True])
def test_a_migration_waits_for_the_sources_unanswered_write(target, relay, start_daemon, killed):
    """The source has no path left. The destination knows nothing of the old controller."""
    source, destination = start_daemon(SHORT_KEEP_ALIVE_MS), start_daemon()
    second = target.add_port()
    attach(source, target, relay, second)
    attach(destination, target, target.add_port())
    with visit(source) as vm:
        write = strand_write(target, relay, vm)
        relay.cut() if not killed else relay.refuse()
        if killed:
            source.restart(kill=True)
            vm.reconnect()
        second.fail()
        vm.migrate(destination.controller("vm", DISK))
        if not write.wait().ok:  # a unit attention
            vm.clear_unit_attentions()
            vm.write(0, A)
        vm.write(0, B)
        deliver_late(relay, target)
        assert vm.read(0, 8) == B
    assert target.controllers[0].stopped_at < target.namespaces[1].writes[0].time


def drop_member_with_unanswered_write(daemon, target, relay):
    """Returns a time at which the member's path still worked."""
    attach(daemon, target, relay, exclusive=True)
    daemon.rpc("bdev_raid_set_options", member_timeout_ms=500)
    daemon.rpc("bdev_aio_create", name="local", filename=daemon.image("local"), block_size=512)
    mirrors.mirror(daemon, [DISK, "local"], labels="create", assume_clean=True)
    with visit(daemon, "mirror") as vm:
        vm.write(0, A)
        connected_at = time.monotonic()
        write = strand_write(target, relay, vm, data=B)
        relay.cut()
        write.wait().check()
    return connected_at


def test_an_exit_waits_for_a_dropped_members_unanswered_write(target, relay, start_daemon):
    """Another host may rebuild that member next, and has no log of the write."""
    keep_alive_ms = 1500
    daemon = start_daemon(keep_alive_ms)
    connected_at = drop_member_with_unanswered_write(daemon, target, relay)
    daemon.stop()
    assert time.monotonic() - connected_at > 2 * keep_alive_ms / 1000


def test_an_exit_says_how_long_it_waits_for_an_unanswered_write(target, relay, start_daemon):
    daemon = start_daemon()
    drop_member_with_unanswered_write(daemon, target, relay)
    write_log = write_log_of(daemon)
    line = re.compile(rf"{DISK}: closing it waits up to (\d+) s")
    daemon.process.terminate()
    try:
        wait_until(lambda: line.search(daemon.log()))
    finally:
        daemon.kill()
        write_log.unlink()
    (seconds,) = line.findall(daemon.log())
    assert LONG_KEEP_ALIVE_MS < int(seconds) * 1000 <= 2 * LONG_KEEP_ALIVE_MS + 1000


def test_more_writes_than_the_log_has_slots(target, daemon):
    attach(daemon, target, target.add_port())
    daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=DISK)
    blocks = [struct.pack("<I", lba) * 128 for lba in range(400)]
    with BlkFrontend(daemon.socket("vm"), ring_size=1024) as vm:
        with target.lock:  # it answers nothing meanwhile
            writes = [vm.submit_write(lba, block) for lba, block in enumerate(blocks)]
            wait_until(lambda: in_flight(daemon, "vm") == len(blocks))
        assert all(reply.ok for reply in wait_all(writes))
    assert target.namespaces[1].read(0, len(blocks)) == b"".join(blocks)


# ---- With no path left ----


def test_requests_wait_through_an_abort_a_pause_and_an_exit(target, daemon):
    port = target.add_port()
    attach(daemon, target, port)
    with visit(daemon) as vm:
        port.fail()
        wait_until(lambda: state(daemon) == "stalled")
        aborted, write = vm.submit_write(8, B), vm.submit_write(0, A)
        wait_until(lambda: in_flight(daemon, "vm") == 2)
        vm.tmf(Tmf.ABORT_TASK, tag=aborted.tag)
        assert aborted.wait().response == Response.ABORTED
        vm.stop()
        vm.start()
        wait_until(lambda: in_flight(daemon, "vm") == 1)

        daemon.restart()
        assert kept.troubles(daemon) == {DISK: "waiting", "vm": "waiting"}
        assert "is down" in daemon.bdevs()[DISK]["reason"]
        bring_back(daemon, port)
        vm.reconnect()
        write.wait().check()
    assert target.namespaces[1].read(0, 16) == A + bytes(4096)


@pytest.mark.parametrize(
    "timeout, outcome",
    [("fast_io_fail_timeout_sec", "failed"), ("ctrlr_loss_timeout_sec", "waiting")],
)
def test_a_time_out_ends_the_wait_until_the_path_returns(target, daemon, timeout, outcome):
    port = target.add_port()
    attach(daemon, target, port, **{timeout: 1})
    with visit(daemon) as vm:
        failed_at = time.monotonic()
        port.fail()
        assert not vm.submit_read(0, 1).wait().ok
        assert time.monotonic() - failed_at >= 1
        wait_until(lambda: state(daemon) == outcome)
        bring_back(daemon, port)
        kept.wait_for_troubles(daemon)
        vm.clear_unit_attentions()
        vm.write(0, A)


def test_detaching_ends_the_requests_that_wait(target, daemon):
    port = target.add_port()
    attach(daemon, target, port)
    with visit(daemon) as vm:
        port.fail()
        read = vm.submit_read(0, 1)
        wait_until(lambda: state(daemon) == "stalled" and in_flight(daemon, "vm"))
        daemon.rpc("bdev_nvme_detach_controller", name="san")
        assert not read.wait().ok


def test_other_storage_at_the_same_address_is_never_used(target, daemon):
    port, original = target.add_port(), target.namespaces[1]
    attach(daemon, target, port)
    with visit(daemon) as vm:
        port.fail()
        wait_until(lambda: state(daemon) == "stalled")
        impostor = target.add_namespace(nsid=1)
        write = vm.submit_write(0, A)
        bring_back(daemon, port)
        wait_until(lambda: "other identifiers" in daemon.bdevs()[DISK]["reason"])
        target.namespaces[1], target.serial = original, "RESTARTED"
        daemon.rpc("bdev_nvme_reset_controller", name="san")
        write.wait().check()
    assert not impostor.writes and original.read(0, 8) == A


# ---- Under other devices ----


def test_encryption_stacks_on_it_through_a_failure(target, daemon):
    first, second = target.add_port(), target.add_port()
    attach(daemon, target, first, second)
    with visit(daemon, keys.encrypt(daemon, DISK, bytes(range(64)))) as vm:
        vm.write(0, A * 40, shape=Shape(segments=[700], offset=1))
        target.inject(nvme.READ, lambda _: first.fail())
        assert vm.read(0, 320) == A * 40
    assert target.namespaces[1].read(0, 8) not in (A, bytes(4096))


def test_a_mirror_goes_on_without_a_member_that_has_no_path(target, daemon):
    port = target.add_port()
    attach(daemon, target, port, exclusive=True)
    daemon.rpc("bdev_raid_set_options", member_timeout_ms=500)
    daemon.rpc("bdev_aio_create", name="local", filename=daemon.image("local"), block_size=512)
    mirrors.mirror(daemon, [DISK, "local"], labels="create", assume_clean=True)
    with visit(daemon, "mirror") as vm:
        vm.write(0, A)
        port.fail()
        wait_until(lambda: state(daemon) == "stalled")  # or the exit awaits an unanswered write
        vm.write(0, B)
        assert vm.read(0, 8) == B
        vm.stop()
        daemon.stop()


@pytest.mark.parametrize("device", ["mirror", "encrypted"])
def test_a_vm_on_a_stacked_device_stops_with_no_path_left(target, daemon, device):
    target.add_namespace()
    port = target.add_port()
    disks = attach(daemon, target, port, exclusive=True)
    if device == "mirror":
        mirrors.mirror(daemon, disks, labels="create", assume_clean=True)
    else:
        device = keys.encrypt(daemon, DISK, bytes(range(64)))
    with visit(daemon, device) as vm:
        port.fail()
        wait_until(lambda: state(daemon) == "stalled")
        write = vm.submit_write(0, A)
        wait_until(lambda: in_flight(daemon, "vm"))
        vm.stop()
        bring_back(daemon, port)
        vm.start()
        write.wait().check()
        assert vm.read(0, 8) == A


@pytest.mark.threads
@pytest.mark.parametrize("last_command", ["flush", "map write"])
def test_a_vm_on_a_volume_stops_while_a_commit_has_no_path(target, start_daemon, last_command):
    target.add_namespace(nsid=1, mib=64)
    daemon, port = start_daemon(), target.add_port()
    attach(daemon, target, port)
    volumes.make_store(daemon, DISK)
    web, db = volumes.volume(daemon, "web"), volumes.volume(daemon, "db")
    with visit(daemon, web) as vm, visit(daemon, db, "neighbour") as neighbour:
        vm.write(0, C)
        neighbour.write(0, C)

        # A first commit is held up, so that both VMs' changes meet in the second.
        held = []
        target.inject(nvme.FLUSH, held.append, count=2)
        first = neighbour.submit_write(2048, C)
        wait_until(lambda: held)
        before = len(target.namespaces[1].writes)
        writes = [vm.submit_write(4096, A), neighbour.submit_write(4096, B)]
        wait_until(lambda: len(target.namespaces[1].writes) == before + 2)
        target.resume(held[0])
        first.wait().check()
        wait_until(lambda: len(held) == 2)
        port.set_ana(nvme.INACCESSIBLE)
        held[1].answer(nvme.ANA_STATUS[nvme.INACCESSIBLE] if last_command == "flush" else 0)
        wait_until(lambda: state(daemon) == "stalled")

        # These wait for a lock, for the next commit, and for the path itself.
        writes.append(vm.submit_write(4096, A))
        writes.append(scsi.unmap(vm, 0, 2048))
        writes.append(scsi.write_same(vm, 6144, 2048, bytes(512)))
        wait_until(lambda: in_flight(daemon, "vm") == 4)
        vm.stop()
        assert not writes[1].done()
        port.set_ana(nvme.OPTIMIZED)
        vm.start()
        for write in writes:
            write.wait().check()
        daemon.restart()
        for each, data in (vm, bytes(4096) + A), (neighbour, C + B):
            each.reconnect()
            assert each.read(0, 8) + each.read(4096, 8) == data


def test_a_second_daemon_leaves_a_store_alone(target, start_daemon):
    namespace = target.add_namespace(nsid=1, mib=64)
    owner, other, port = start_daemon(), start_daemon(), target.add_port()
    attach(owner, target, port)
    volumes.make_store(owner, DISK)
    volumes.put(owner, volumes.volume(owner, "web"), A)

    attach(other, target, port)
    assert (
        "belongs to another daemon"
        in other.error("bdev_lvol_open_lvstore", bdev_name=DISK, lvs_name="pool").message
    )
    other.error("bdev_lvol_create", lvs_name="pool", lvol_name="db", size_in_mib=4)
    other.stop()
    assert {write.controller.host_nqn for write in namespace.writes} == {
        owner.rpc("bdev_nvme_get_host_nqn")
    }


def test_the_daemon_exits_while_a_volume_has_no_path(target, start_daemon):
    target.add_namespace(nsid=1, mib=64)
    daemon, port = start_daemon(), target.add_port()
    attach(daemon, target, port)
    volumes.make_store(daemon, DISK)
    with visit(daemon, volumes.volume(daemon, "web")) as vm:
        vm.write(0, A)
        port.fail()
        wait_until(lambda: state(daemon) == "stalled")
        write = vm.submit_write(4096, B)  # which allocates
        wait_until(lambda: in_flight(daemon, "vm"))
        vm.stop()
        vm.start()
        wait_until(lambda: in_flight(daemon, "vm"))
        daemon.restart()
        bring_back(daemon, port)
        vm.reconnect()
        write.wait().check()
        assert vm.read(0, 8) + vm.read(4096, 8) == A + B

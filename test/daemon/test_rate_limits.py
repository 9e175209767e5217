"""Rate limits against guests that abort, reset, leave and zero."""

import time

import pytest
from support.calls import iostat, limit, wait_vacant
from support.daemon import wait_until
from support.frontend import MIB, BlkFrontend, BlkType, Response, ScsiFrontend, Tmf, wait_all
from support.storage import array, image, serve, write_zeroes
from support.vhost import null_disk, pattern, wait_in_flight

# At 1 MiB/s this waits for half a minute, and a queue of them for longer than any test.
HUGE = bytes(32 * MIB)
ROOMY = {"regions": [(0, 512 * MIB)]}


def connect(daemon, kind, disk, **options):
    if kind == "scsi":
        return ScsiFrontend(daemon.controller("vm", disk), **options)
    daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=disk)
    return BlkFrontend(daemon.socket("vm"), **options)


def wait_held(daemon, disk, count):
    wait_until(lambda: iostat(daemon, disk)["throttled_ops"] >= count, "the limit to be met")


def halves(daemon, base):
    return daemon.rpc("bdev_split_create", base_bdev=base, split_count=2)


def test_waits_are_counted_for_the_disk_that_waited_and_the_device_with_the_limit(daemon):
    busy, idle = halves(daemon, daemon.malloc("base"))
    limit(daemon, "base", w_mbytes_per_sec=1)
    with ScsiFrontend(daemon.controller("vm", busy, idle)) as vm:
        with vm.batch():
            writes = [vm.submit_write(0, bytes(MIB // 2)) for _ in range(2)]
        wait_all(writes)
        vm.read(0, 1, target=1)
    for disk in busy, "base":
        assert iostat(daemon, disk)["throttled_ops"] == 1
        assert iostat(daemon, disk)["throttled_ns"] > 0
    assert iostat(daemon, idle)["throttled_ops"] == iostat(daemon, idle)["throttled_ns"] == 0
    daemon.rpc("bdev_reset_iostat")
    assert iostat(daemon, busy)["throttled_ops"] == iostat(daemon, busy)["throttled_ns"] == 0


def disturb(vm, how):
    if how == "pause":
        vm.stop()
        vm.start()
    elif how == "reboot":
        vm.reset()
    elif how == "reconnect":
        vm.reconnect()
    else:
        assert vm.tmf(how) == Response.OK
        vm.clear_unit_attentions()


@pytest.mark.parametrize(
    "kind, how",
    [("scsi", Tmf.ABORT_TASK_SET), ("scsi", Tmf.LOGICAL_UNIT_RESET)]
    + [(kind, how) for kind in ["scsi", "blk"] for how in ["pause", "reboot", "reconnect"]],
)
def test_the_limit_holds_against(daemon, kind, how):
    """It is on a member of an array, so what waits are pieces of the guest's requests."""
    member = halves(daemon, daemon.malloc("medium"))[0]
    disk = array(daemon, [member, daemon.malloc("other", mib=8)])
    before, start = iostat(daemon, "medium")["bytes_written"], time.monotonic()
    limit(daemon, member, w_mbytes_per_sec=1)
    with connect(daemon, kind, disk) as vm:
        for _ in range(8):
            held = iostat(daemon, disk)["throttled_ops"]
            vm.submit_write(0, bytes(4 * MIB))
            wait_held(daemon, disk, held + 1)
            disturb(vm, how)
        written = iostat(daemon, "medium")["bytes_written"] - before
        assert written <= (time.monotonic() - start + 0.1) * MIB


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["scsi", "blk"])
def test_a_killed_vm_leaves_its_group_no_debt(daemon, kind):
    for disk in "disk", "other":
        limit(daemon, null_disk(daemon, disk), group="tenant", w_mbytes_per_sec=1)
    with connect(daemon, kind, "disk", queues=2, **ROOMY) as vm:
        for n in range(8):
            vm.submit_write(0, HUGE, queue=n % 2)
        wait_held(daemon, "disk", 8)
    wait_vacant(daemon, "vm")
    assert iostat(daemon)["bytes_written"] == 0
    with ScsiFrontend(daemon.controller("neighbour", "other")) as neighbour:
        neighbour.write(0, pattern(0))
    assert iostat(daemon, "other")["throttled_ns"] < 10e9, "the queue was worth 256 s"


def test_an_abort_or_a_pause_frees_nothing_of_another_vm(daemon):
    first, second = halves(daemon, null_disk(daemon))
    limit(daemon, "disk", w_mbytes_per_sec=1)
    with (
        ScsiFrontend(daemon.controller("vm", first)) as vm,
        ScsiFrontend(daemon.controller("other", second)) as other,
    ):
        held, aborted = other.submit_write(0, HUGE), vm.submit_write(0, HUGE)
        wait_held(daemon, "disk", 2)
        assert vm.tmf(Tmf.ABORT_TASK_SET) == Response.OK
        assert aborted.wait().response == Response.ABORTED
        vm.stop()
        wait_in_flight(daemon, "other", 1)
        limit(daemon, "disk", w_mbytes_per_sec=0)
        assert held.wait().ok


def test_a_vm_pauses_without_waiting_for_another_vms_writes(host, start_daemon):
    """The pause flushes a disk that has a cache."""
    daemon = start_daemon(reactors=1)
    first, second = halves(daemon, serve(daemon, "uring", image(host.memory / "disk", 128)))
    limit(daemon, "disk", w_mbytes_per_sec=1)
    with (
        ScsiFrontend(daemon.controller("vm", first)) as vm,
        ScsiFrontend(daemon.controller("other", second)) as other,
    ):
        other.submit_write(0, HUGE)
        wait_held(daemon, "disk", 1)
        vm.stop()
        assert iostat(daemon, second)["throttled_ns"] == 0, "a wait is counted when it ends"


@pytest.mark.parametrize("kind", ["scsi", "blk"])
@pytest.mark.parametrize("zeroed_by", ["the driver", "the core"])
def test_zeroing_counts_as_writing(host, daemon, kind, zeroed_by):
    if zeroed_by == "the core":
        serve(daemon, "uring", image(host.memory / "disk"))  # tmpfs cannot zero a range
    else:
        daemon.malloc("disk")
    limit(daemon, "disk", w_mbytes_per_sec=20)
    with connect(daemon, kind, "disk") as vm:
        start = time.monotonic()
        if kind == "scsi":
            write_zeroes(vm, 0, 5 * MIB // 512).check()
        else:
            vm.clear(BlkType.WRITE_ZEROES, [(0, 5 * MIB // 512)]).check()
        assert time.monotonic() - start > 0.18, "all but the last MiB is paid for beforehand"

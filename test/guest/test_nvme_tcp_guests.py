"""Real guests on Linux's NVMe/TCP target, in another guest, and for reservations on the model."""

import contextlib

import pytest
from support import conformance
from support.calls import wait_vacant
from support.conformance import DISK_MIB, NOT_ATOMIC, SMALL_PHYSICAL_BLOCKS
from support.daemon import wait_until
from support.fencing import fence_scsi_sequence
from support.nvme_paths import DISK, attach, unanswered_writes, wait_for_paths
from support.nvme_reservations import controller, host_id
from support.nvme_target import Target
from support.nvme_target_reservations import Reservations
from support.nvmet import KernelTarget
from support.qemu import Guest, vhost_scsi
from support.qemu_load import VerifyingLoad, rounds

IDENTITY = "cat /sys/block/sda/device/wwid /sys/block/sda/device/vpd_pg80"


@pytest.fixture
def target(tmp_path):
    with KernelTarget(tmp_path, mib=DISK_MIB) as made:
        yield made


@pytest.mark.soak
@pytest.mark.timeout(2000)
def test_a_verifying_load_through_every_failure(target, start_daemon, tmp_path):
    first, second = target.ports

    def host(**options):
        daemon = start_daemon()
        daemon.rpc("bdev_nvme_set_options", keep_alive_timeout_ms=2000)
        socket = daemon.controller("vm", *attach(daemon, target, first, second, **options))
        return daemon, Guest(tmp_path, vhost_scsi(socket, reconnect=True), qemu="10.0", cpus=1)

    daemon, guest = host()
    next_daemon, next_guest = host(policy="active_active", hdgst=True, ddgst=True)

    def change_ana():
        target.set_ana(0, "inaccessible")
        wait_for_paths(daemon, "accessible", second)
        load.wait_progress(daemon, DISK)
        target.set_ana(0, "optimized")

    def cut_path():
        first.hold_at_write()
        wait_until(first.holds_write.is_set, "a write")
        first.cut()
        wait_for_paths(daemon, "connected", second)
        wait_until(lambda: not unanswered_writes(daemon), "the writes to be sent again")
        load.wait_progress(daemon, DISK)
        first.release()
        first.mend()

    def kill_daemon():
        daemon.restart(kill=True)

    with guest, contextlib.closing(next_guest):
        identity = guest.check(IDENTITY)
        load = VerifyingLoad(guest, "/dev/sda", mib=2)
        for _ in range(rounds(1, 6)):
            for failure in change_ana, cut_path, target.restart, kill_daemon:
                load.wait_progress(daemon, DISK)
                failure()
                wait_for_paths(daemon, "accessible", first, second)
            load.wait_progress(daemon, DISK)
            print("downtime in ms:", guest.migrate(next_guest)["downtime"])
            wait_vacant(daemon, "vm")
            daemon, guest, next_daemon, next_guest = next_daemon, next_guest, daemon, guest
            load.follow(guest)
            assert guest.check(IDENTITY) == identity
        load.wait_progress(daemon, DISK)
        load.finish()


@pytest.mark.soak
@pytest.mark.timeout(2000)
def test_libiscsi_suite(target, start_daemon, tmp_path):
    daemon = start_daemon(reactors=1)
    disks = attach(daemon, target, *target.ports, policy="active_active", exclusive=True)
    socket = daemon.controller("vm", *disks)
    with Guest(tmp_path, vhost_scsi(socket), cpus=1, programs=conformance.PROGRAMS) as guest:
        results = conformance.run_suite(guest, conformance.generic_device(guest, 0))
    passed = conformance.check_results(results, NOT_ATOMIC | SMALL_PHYSICAL_BLOCKS)
    print(f"{passed} of {conformance.TEST_COUNT} ran and passed")
    assert passed >= 150


test_libiscsi_suite.__test__ = rounds(False, True)  # it has no short form


@pytest.fixture
def reservable():
    """Linux's target has no reservations before 6.13."""
    with Target() as made:
        made.add_namespace(mib=DISK_MIB, reservations=Reservations())
        made.add_port()
        yield made


def test_fence_scsi_between_two_hosts_one_of_which_is_frozen(reservable, start_daemon, tmp_path):
    daemons = [start_daemon("--poll-time", 1, reactors=1) for _ in range(2)]
    for daemon in daemons:
        attach(daemon, reservable, *reservable.ports)
    fence_scsi_sequence(tmp_path, daemons, lambda node: {"hostid": str(host_id(node))}, DISK)


@pytest.mark.soak
@pytest.mark.timeout(2000)
def test_libiscsi_suite_with_the_targets_reservations(reservable, start_daemon, tmp_path):
    daemon = start_daemon("--poll-time", 1, reactors=1)
    attach(daemon, reservable, *reservable.ports)
    socket = controller(daemon, 1)
    with Guest(tmp_path, vhost_scsi(socket), cpus=1, programs=conformance.PROGRAMS) as guest:
        results = conformance.run_suite(guest, conformance.generic_device(guest, 0))
    skipped = NOT_ATOMIC | SMALL_PHYSICAL_BLOCKS | conformance.ONLY_NVME_FENCES
    print(f"{conformance.check_results(results, skipped)} ran and passed")


test_libiscsi_suite_with_the_targets_reservations.__test__ = rounds(False, True)

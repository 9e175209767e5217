"""Real guests on a namespace of Linux's NVMe/TCP target, which runs in another guest."""

import contextlib

import pytest
from support import conformance
from support.calls import wait_vacant
from support.conformance import DISK_MIB, NOT_ATOMIC, SMALL_PHYSICAL_BLOCKS
from support.daemon import wait_until
from support.nvme_paths import DISK, attach, unanswered_writes, wait_for_paths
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

"""Real guests on a Ceph image."""

import contextlib

import pytest
from support import conformance
from support.calls import wait_vacant
from support.ceph import Cluster
from support.ceph_client import LAYERING
from support.conformance import DISK_MIB, NOT_ATOMIC, SMALL_PHYSICAL_BLOCKS
from support.fencing import fence_scsi_sequence
from support.qemu import Guest, vhost_scsi
from support.qemu_load import VerifyingLoad, rounds

IDENTITY = """echo 1 >/sys/block/sda/device/rescan
cat /sys/block/sda/device/wwid /sys/block/sda/device/vpd_pg80"""


@pytest.fixture
def ceph():
    with Cluster() as cluster:
        yield cluster


def test_fence_scsi_between_two_hosts_one_of_which_is_frozen(ceph, start_daemon, tmp_path):
    params = ceph.disk(ceph.image(features=LAYERING)) | {"timeout_sec": rounds(4, 15)}
    daemons = [start_daemon("--poll-time", 1, reactors=1) for _ in range(2)]
    for daemon in daemons:
        daemon.rpc("bdev_rbd_create", name="disk", **params)
    fence_scsi_sequence(tmp_path, daemons)


@pytest.mark.soak
def test_there_and_back_under_load_and_then_a_kill(ceph, start_daemon, tmp_path):
    """The image has Ceph's exclusive lock, which must follow the guest."""
    params = ceph.disk(ceph.image())

    def host():
        daemon = start_daemon()
        socket = daemon.controller("vm", daemon.rpc("bdev_rbd_create", name="disk", **params))
        return daemon, Guest(tmp_path, vhost_scsi(socket, reconnect=True), qemu="10.0")

    (daemon, guest), (next_daemon, next_guest) = host(), host()
    with guest, contextlib.closing(next_guest):
        identity = guest.check(IDENTITY)
        load = VerifyingLoad(guest, "/dev/sda", depth=32, mib=6)
        for _ in range(2 * rounds(1, 10)):
            load.wait_progress(daemon, "disk")
            print("downtime in ms:", guest.migrate(next_guest)["downtime"])
            wait_vacant(daemon, "vm")
            daemon, guest, next_daemon, next_guest = next_daemon, next_guest, daemon, guest
            load.follow(guest)
            assert guest.check(IDENTITY) == identity
        load.wait_progress(daemon, "disk")
        assert ceph.blocklist() == set()

        daemon.restart(kill=True)
        load.wait_progress(daemon, "disk")
        load.finish()
        assert len(ceph.blocklist()) == 1


@pytest.mark.soak
@pytest.mark.timeout(2000)
def test_libiscsi_suite(ceph, start_daemon, tmp_path):
    daemon = start_daemon(reactors=1)
    socket = daemon.controller(
        "vm", daemon.rpc("bdev_rbd_create", **ceph.disk(ceph.image(DISK_MIB)))
    )
    with Guest(tmp_path, vhost_scsi(socket), cpus=1, programs=conformance.PROGRAMS) as guest:
        results = conformance.run_suite(guest, conformance.generic_device(guest, 0))
    passed = conformance.check_results(results, NOT_ATOMIC | SMALL_PHYSICAL_BLOCKS)
    print(f"{passed} of {conformance.TEST_COUNT} ran and passed")
    assert passed >= 150


test_libiscsi_suite.__test__ = rounds(False, True)  # it has no short form

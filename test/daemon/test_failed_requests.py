"""A controller counts the requests that its VM sees fail, and not a guest's probing."""

from support import scsi
from support.daemon import wait_until
from support.frontend import BlkFrontend, ScsiFrontend
from support.storage import faulty

REGISTER, RESERVE, WRITE_EXCLUSIVE = 0, 1, 1


def failed(daemon, vm):
    return daemon.rpc("vhost_get_controllers", name=vm)[0]["failed_requests"]


def test_each_way_that_a_scsi_command_fails_counts_once(daemon):
    disk = faulty(daemon, daemon.malloc("ram", mib=1))
    socket = daemon.controller("web", disk)
    scsi.add_disk(daemon, "web", 1, daemon.malloc("fixed", mib=1), readonly=True)
    daemon.rpc("log_set_level", level="ERROR")  # what is logged has no bearing on it
    daemon.rpc("bdev_error_inject_error", name=disk, io_type="read", error_type="failure")
    with ScsiFrontend(socket) as vm:
        failures = [
            lambda: vm.submit_read(0, 1),
            lambda: vm.submit_read(2048, 1),
            lambda: vm.submit_write(0, bytes(512), target=1),
            lambda: vm.submit_read(0, 1, lun=3),
            lambda: vm.submit("28 00 00000000 00 0008 00", data_in=512),
            lambda: daemon.rpc("bdev_malloc_delete", name="ram") and vm.submit_read(0, 1),
        ]
        for count, submit in enumerate(failures, 1):
            assert not submit().wait().ok
            assert failed(daemon, "web") == count
    wait_until(lambda: not daemon.rpc("vhost_get_controllers")[0]["sessions"])
    assert failed(daemon, "web") == len(failures)


def test_probing_does_not_count(daemon):
    daemon.rpc("bdev_null_create", name="disk", num_blocks=2048, block_size=512)
    with ScsiFrontend(daemon.controller("web", "disk")) as vm:
        assert not vm.command("12 00 00 0024 00", data_in=36, target=7).ok  # a scan
        assert not vm.command("00 00 00 00 00 00", lun=3).ok
        assert not vm.command("12 01 c7 00ff 00", data_in=255).ok  # a page that it lacks
        assert not vm.command("85" + "00" * 15).ok  # ATA PASS-THROUGH
        daemon.rpc("bdev_null_resize", name="disk", new_size=2)
        assert not vm.submit_read(0, 1).wait().ok  # a unit attention
        vm.read(0, 1)
        vm.command("1b 00 00 00 00 00").check()
        assert not vm.command("00 00 00 00 00 00").ok  # polling a stopped disk
    assert failed(daemon, "web") == 0


def test_a_fenced_write_counts_but_a_lost_contest_does_not(daemon):
    disk = daemon.malloc("both", mib=1)
    with (
        ScsiFrontend(daemon.controller("winner", disk)) as winner,
        ScsiFrontend(daemon.controller("loser", disk)) as loser,
    ):
        for key, vm in enumerate([winner, loser], 1):
            scsi.reserve_out(vm, REGISTER, new_key=key).wait().check()
        scsi.reserve_out(winner, RESERVE, key=1, kind=WRITE_EXCLUSIVE).wait().check()
        assert not scsi.reserve_out(loser, RESERVE, key=2, kind=WRITE_EXCLUSIVE).wait().ok
        assert failed(daemon, "loser") == 0
        assert not loser.submit_write(0, bytes(512)).wait().ok
        assert (failed(daemon, "winner"), failed(daemon, "loser")) == (0, 1)


def test_blk_requests_count_too(daemon):
    disk = faulty(daemon, daemon.malloc("ram", mib=1))
    daemon.rpc("vhost_create_blk_controller", ctrlr="db", dev_name=disk, readonly=True)
    with BlkFrontend(daemon.socket("db")) as vm:
        vm.read(0, 1)
        assert not vm.command(99).ok  # a type that it lacks
        assert failed(daemon, "db") == 0
        daemon.rpc("bdev_error_inject_error", name=disk, io_type="read", error_type="failure")
        failures = [
            lambda: vm.submit_read(0, 1),
            lambda: vm.submit_write(0, bytes(512)),
            lambda: daemon.rpc("bdev_malloc_delete", name="ram") and vm.submit_read(0, 1),
        ]
        for count, submit in enumerate(failures, 1):
            assert not submit().wait().ok
            assert failed(daemon, "db") == count

"""What the log says of the errors that a guest can meet, and how much."""

import re

from support import scsi
from support.daemon import wait_until
from support.frontend import BlkFrontend, ScsiFrontend, Tmf, wait_all
from support.storage import faulty
from support.vhost import delayed, hanging

LINE = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z ((error|warning|notice|info|debug): .*)")


def lines(daemon):
    """Without their times. A line that is still being written is left out."""
    return [LINE.fullmatch(line)[1] for line in daemon.log().split("\n")[:-1]]


def expect(daemon, *wanted):
    wait_until(lambda: wanted[-1] in lines(daemon), wanted[-1], timeout=30)
    assert [line for line in lines(daemon) if line in wanted] == list(wanted)


def fail_next(daemon, disk, op, count=1):
    daemon.rpc("bdev_error_inject_error", name=disk, io_type=op, error_type="failure", num=count)


def test_a_scsi_guests_errors_name_the_vm_the_disk_and_the_cause(daemon):
    disk = faulty(daemon, daemon.malloc("ram", mib=1))
    socket = daemon.controller("web", disk)
    scsi.add_disk(daemon, "web", 1, daemon.malloc("%s%n\u009b", mib=1), readonly=True)
    with ScsiFrontend(socket) as vm:
        fail_next(daemon, disk, "read")
        vm.submit_read(16, 8).wait()
        vm.submit_write(2047, bytes(1024)).wait()
        vm.submit_write(0, bytes(512), target=1).wait()
        vm.submit_read(0, 1, target=5).wait()
        vm.command("28 00 00000000 00 0008 00", data_in=512)
        vm.command("c0 00 00 00 00 00")
        daemon.rpc("log_set_level", level="INFO")
        vm.command("c1 00 00 00 00 00")
        vm.tmf(Tmf.ABORT_TASK)
        vm.tmf(Tmf.LOGICAL_UNIT_RESET)
    expect(
        daemon,
        "notice: web: a VM has connected",
        "error: web: disk EE_ram: READ of 8 blocks at 16 failed: the storage cannot be read "
        "(status 0x02, sense 3/11/00)",
        "warning: web: disk EE_ram: WRITE of 2 blocks at 2047 failed: it is beyond the end of the "
        "disk (status 0x02, sense 5/21/00)",
        r"warning: web: disk %s%n\xc2\x9b: WRITE of 1 block at 0 failed: the disk is read-only "
        "(status 0x02, sense 7/27/00)",
        "warning: web: target 5, LUN 0: READ of 1 block at 0 failed: there is no such disk",
        "warning: web: disk EE_ram: READ of 8 blocks at 0 failed: the guest's buffer is too short",
        "info: web: disk EE_ram: command 0xc1 failed: the disk does not offer it "
        "(status 0x02, sense 5/20/00)",
        "warning: web: disk EE_ram: the guest aborts a command",
        "notice: web: disk EE_ram: the guest resets it",
        "notice: web: the VM has disconnected",
    )
    assert "0xc0" not in daemon.log()


def test_a_blk_guests_errors_do_too(daemon):
    disk = faulty(daemon, daemon.malloc("ram", mib=1))
    daemon.rpc("vhost_create_blk_controller", ctrlr="db", dev_name=disk, readonly=True)
    with BlkFrontend(daemon.socket("db")) as vm:
        fail_next(daemon, disk, "read")
        vm.submit_read(16, 8).wait()
        vm.submit_read(2047, 2).wait()
        vm.submit_write(0, bytes(512)).wait()
        daemon.rpc("bdev_error_delete", name=disk)
        vm.submit_read(0, 1).wait()
    expect(
        daemon,
        "error: db: disk EE_ram: read of 8 blocks at 16 failed: the storage has had an I/O error",
        "warning: db: disk EE_ram: read of 2 blocks at 2047 failed: it is beyond the end of the "
        "disk",
        "warning: db: disk EE_ram: a request of type 1 failed: the disk is read-only",
        "warning: db: a request failed: its disk has been deleted",
    )


def test_a_flood_is_cut_short_and_counted_and_a_stall_is_told(daemon):
    """One test, as both take the same 5 s to show."""
    slow = delayed(daemon, daemon.malloc("ram", mib=1))
    with (
        ScsiFrontend(daemon.controller("noisy", daemon.malloc("a", mib=1))) as noisy,
        ScsiFrontend(daemon.controller("quiet", slow)) as quiet,
    ):
        for _ in range(10):
            wait_all([noisy.submit_read(9999, 1) for _ in range(30)])
        quiet.submit_read(9999, 1).wait()
        with hanging(daemon, slow):
            read = quiet.submit_read(0, 1)
            stall = "queue 2 has had no answer from its disks for 5 s, with 1 in flight"
            expect(daemon, f"warning: quiet: {stall}")
        read.wait().check()
        wait_until(lambda: "notice: quiet: queue 2 goes on after" in daemon.log())
        wait_until(lambda: noisy.submit_read(9999, 1).wait() and "were dropped" in daemon.log())
        failures = daemon.rpc("bdev_get_iostat", names=["a"])["bdevs"][0]["io_error"]["failed"]
    daemon.stop()

    told = [line for line in lines(daemon) if "noisy: disk a: READ" in line]
    dropped = sum(map(int, re.findall(r"\((\d+) more like this were dropped\)", daemon.log())))
    assert told[19].endswith("(more like this are dropped for now)")
    assert len(told) < 100
    assert len(told) + dropped == failures
    assert "quiet: disk slow-ram: READ" in daemon.log()


def test_the_journal_gets_levels_as_numbers_and_no_times(new_daemon):
    daemon = new_daemon()
    daemon.log_path.touch()
    stream = daemon.log_path.stat()
    daemon.env["JOURNAL_STREAM"] = f"{stream.st_dev}:{stream.st_ino}"
    daemon.start().stop()
    assert "\n<5>stopping on SIGTERM\n" in daemon.log()

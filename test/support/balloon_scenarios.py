"""Runs inside an NvmeGuest: `python -m support.balloon_scenarios FUNCTION SHARED_FOLDER`."""

import contextlib
import re
import sys
from pathlib import Path

from support.balloon import HUGEPAGE, STEP, ballooned_vm, reuse_discarded_pages
from support.calls import iostat
from support.daemon import wait_until
from support.frontend_memory import MIB, PAGE
from support.kept import KEEP, troubles, wait_for_troubles
from support.nvme_bed import inner_guest
from support.nvme_scenarios import attach, new_daemon, running, shared
from support.qemu import HUGEPAGES
from support.qemu_load import VerifyingLoad, sparse_file

INNER_MIB = 256
BALLOON_MIB = 32
PATIENCE_S = 600
MISSING = {"other": "waiting", "other-vm": "waiting"}


def pinned_bytes(daemon):
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(re.search(r"VmLck:\s*(\d+)", status)[1]) << 10


def discards():
    with running(new_daemon()) as daemon:
        attach(daemon, "plain")
        for page_size in PAGE, HUGEPAGE:
            options = {"size": STEP + 8 * MIB, "page_size": page_size}
            with ballooned_vm(daemon, "plainn1", **options) as vm:
                assert not vm.copies(vm.at(STEP - PAGE), 2 * PAGE)
                give_back_unused_step(daemon, vm)
                vm.hang_up()
            daemon.rpc("vhost_delete_controller", ctrlr="vm")
            with ballooned_vm(daemon, "plainn1", page_size=page_size) as vm:
                reuse_discarded_pages(vm)
                vm.hang_up()
            daemon.rpc("vhost_delete_controller", ctrlr="vm")


def give_back_unused_step(daemon, vm):
    """No request touches the page, and yet the host gets it back."""
    before = pinned_bytes(daemon)
    vm.discard(STEP + 2 * HUGEPAGE)
    wait_until(lambda: pinned_bytes(daemon) == before - 8 * MIB, "the step to be unpinned")
    vm.wait_zero_copy(vm.at(STEP + PAGE))
    assert pinned_bytes(daemon) == before


# ---- A guest inside the guest ----


def set_balloon(guest, mib):
    wanted = (INNER_MIB - mib) * MIB
    guest.qmp("balloon", value=wanted)
    wait_until(lambda: guest.qmp("query-balloon")["actual"] == wanted, "the balloon", PATIENCE_S)


def inflate_and_deflate(guest):
    set_balloon(guest, BALLOON_MIB)
    set_balloon(guest, 0)


def use_and_free_memory(guest):
    """The guest reports it two seconds later."""
    guest.check(f"dd if=/dev/zero of=/dev/null bs={BALLOON_MIB}M count=1")


def restart_with_a_disk_missing(daemon):
    path = sparse_file("/dev/shm/other", 1)
    daemon.controller("other-vm", daemon.rpc("bdev_aio_create", name="other", filename=path))
    daemon.stop()
    Path(path).unlink()
    daemon.start()
    wait_for_troubles(daemon, **MISSING)


def whole_path(discard, reporting):
    """The saved guest has the namespace's image mounted."""
    daemon = new_daemon(*KEEP, reactors=1)
    guest = inner_guest("/tmp", daemon.socket("vm"), reporting)

    def count(name):
        return iostat(daemon, "plainn3")[name]

    def reads_in_place():
        before = count("bytes_bounced")
        guest.check("dd if=/mnt/a of=/dev/null bs=64k iflag=direct")
        return count("bytes_bounced") == before

    def has_been_copied():
        discard(guest)
        return not reads_in_place() or count("bytes_bounced")

    with running(daemon), contextlib.closing(guest):
        attach(daemon, "plain")
        daemon.controller("vm", "plainn3")
        restart_with_a_disk_missing(daemon)
        guest.restore(shared() / "inner-guest")
        if reporting:  # now, as a busy guest's clock takes minutes over those seconds
            discard(guest)
            wait_until(lambda: pinned_bytes(daemon) < INNER_MIB * MIB, "a report", PATIENCE_S)
        load = VerifyingLoad(guest, "/mnt/a", mib=1)
        wait_until(lambda: count("bytes_written") > MIB / 4, "fio to start", PATIENCE_S)
        assert reporting or count("bytes_bounced") == 0
        if HUGEPAGES and not reporting:
            # QEMU discards a hugepage only if one message lists all of it, and Linux's list 1 MiB.
            assert not has_been_copied()
        else:
            wait_until(has_been_copied, "I/O to meet a discard", PATIENCE_S)
        load.finish()
        wait_until(reads_in_place, "zero copy", PATIENCE_S)
        guest.check("echo from-the-inner-guest >/mnt/note; umount /mnt")
        guest.assert_no_io_errors()
        assert troubles(daemon) == MISSING
        print(count("bytes_bounced"), "bytes were bounced")


def inflation():
    whole_path(inflate_and_deflate, reporting=False)


def free_page_reporting():
    whole_path(use_and_free_memory, reporting=True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()

"""Linux on a mirror whose members fail and are replaced."""

import pytest
from support.daemon import wait_until
from support.kept import KEEP
from support.mirrors import add_member, members, mirror, wait_whole
from support.qemu import Guest, vhost_scsi
from support.qemu_load import VerifyingLoad
from support.storage import MIB, content, faulty, serve


@pytest.mark.soak
def test_a_member_fails_and_is_replaced_across_kills(start_daemon, tmp_path):
    daemon = start_daemon(*KEEP)
    a, b, c = (serve(daemon, "uring", daemon.image(name, 17), name) for name in "abc")
    socket = daemon.controller("vm", mirror(daemon, [faulty(daemon, a), b]))

    with Guest(tmp_path, vhost_scsi(socket, reconnect=True), qemu="10.0") as guest:
        load = VerifyingLoad(guest, guest.disk(0))
        load.wait_progress(daemon, "mirror")
        failure = {"io_type": "all", "error_type": "failure", "num": 1_000_000}
        daemon.rpc("bdev_error_inject_error", name="EE_a", **failure)
        wait_until(lambda: members(daemon)["EE_a"] == "dropped")
        load.wait_progress(daemon, "mirror")

        daemon.rpc("bdev_raid_remove_base_bdev", name="EE_a")
        daemon.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=2)
        add_member(daemon, c)
        load.wait_progress(daemon, "mirror")
        daemon.restart(kill=True)
        load.wait_progress(daemon, "mirror")
        daemon.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=0)
        wait_whole(daemon)

        daemon.restart(kill=True)
        load.wait_progress(daemon, "mirror")
        wait_whole(daemon)
        load.finish()
    assert members(daemon) == {"b": "in_sync", "c": "in_sync"}
    assert content(daemon.dir / b, MIB, 16 * MIB) == content(daemon.dir / c, MIB, 16 * MIB)

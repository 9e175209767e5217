"""Moving a disk while it is in use."""

import contextlib
import json
import os
import struct
from pathlib import Path

import pytest
from support import jobs, scsi, storage
from support.calls import iostat, limit
from support.daemon import PATIENCE_S, wait_until
from support.frontend import BlkFrontend, ScsiFrontend
from support.jobs import move
from support.kept import KEEP, controllers, kept_calls, troubles, visit, wait_for_troubles
from support.monitors import exporter, scrape, top, value
from support.perf import verified_load
from support.storage import MIB, allocated_bytes, content, noise, overwrite
from support.strace import traced

FILE_WRITES = "rename,renameat,renameat2"


def file_disk(daemon, name, mib=8, data=b"", **params):
    path = Path(daemon.image(name + ".img", mib))
    overwrite(path, 0, data)
    daemon.rpc("bdev_aio_create", name=name, filename=str(path), block_size=512, **params)
    return path


def start_move(daemon, name="old", destination="new", **params):
    return daemon.rpc("bdev_move_start", name=name, destination=destination, **params)


def refusal(daemon, name, destination):
    return daemon.error("bdev_move_start", name=name, destination=destination).message


def served_by_kept_file(daemon):
    calls = kept_calls(daemon)
    return [call["params"]["bdev_name"] for call in calls if "bdev_name" in call["params"]]


def fences(path):
    return [name for name in os.listxattr(path) if name.startswith("user.vscsi.fence.")]


@pytest.fixture
def kept(start_daemon):
    return start_daemon(*KEEP)


def test_the_serial_number_reservation_and_limits_follow_and_outlast_a_kill(kept):
    old, new = (
        file_disk(kept, "old", data=noise(MIB)),
        file_disk(kept, "new", data=noise(8 * MIB, 1)),
    )
    limit(kept, "old", rw_ios_per_sec=50000)
    limit(kept, "old", group="tenant", rw_mbytes_per_sec=900)
    before = kept.bdevs()["old"]
    kept.controller("other", "old")
    with ScsiFrontend(kept.controller("vm", "old")) as vm:
        wwn = scsi.designator(vm)
        scsi.reserve_out(vm, scsi.REGISTER_AND_IGNORE, new_key=1).wait().check()
        scsi.reserve_out(vm, scsi.RESERVE, key=1, kind=1).wait().check()
        move(kept)
        vm.write(0, b"x" * 512)  # with no unit attention
    assert content(new, 0, 8 * MIB) == b"x" * 512 + noise(MIB)[512:] + bytes(7 * MIB)
    assert content(old, 0, MIB) == noise(MIB) and allocated_bytes(new) < 2 * MIB
    assert (len(fences(old)), len(fences(new))) == (0, 1)

    for _ in "before", "after the kill":
        after = kept.bdevs()["new"]
        assert all(
            after[key] == before[key] for key in ["uuid", "assigned_rate_limits", "qos_group"]
        )
        with visit(kept, "other") as other:
            assert scsi.designator(other) == wwn and scsi.is_fenced(other)
        assert "has moved to 'new'" in kept.bdevs()["old"]["stale"] and not troubles(kept)
        kept.restart(kill=True)

    jobs.finish(kept, kept.rpc("bdev_wipe", name="old"))
    assert "stale" not in kept.bdevs()["old"]
    move(kept, "new", "old")
    kept.rpc("bdev_aio_delete", name="new")
    kept.restart(kill=True)
    with visit(kept, "vm") as vm:
        assert scsi.designator(vm) == wwn and vm.read(0, 1) == b"x" * 512


def test_a_larger_destination_shows_none_of_its_old_data(daemon):
    daemon.malloc("old", 4)
    file_disk(daemon, "new", data=noise(8 * MIB))
    daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name="old")
    with BlkFrontend(daemon.socket("vm")) as vm:
        serial = vm.serial()
        move(daemon)
        assert vm.config().sectors == 8 * MIB // 512
        assert vm.read(12288, 256) == vm.read(0, 256) == bytes(256 * 512)
    daemon.rpc("bdev_malloc_delete", name="old")
    daemon.malloc("old", 4)  # whose name would give it the UUID that has moved
    saved = json.dumps(daemon.save_config())
    daemon.stop()
    daemon.start()
    daemon.rpc("framework_load_config", text=saved)
    with BlkFrontend(daemon.socket("vm")) as vm:
        assert vm.serial() == serial


def test_a_guest_that_knows_of_no_cache_gets_durable_writes(kept):
    kept.malloc("old", 8)
    file_disk(kept, "new")
    with ScsiFrontend(kept.controller("vm", "old")) as vm:
        move(kept)
        for _ in "before", "after the kill":
            caching = vm.command("1a 08 08 00 ff 00", data_in=255).check().data
            assert not caching[6] & 4
            kept.restart(kill=True)
            vm.reconnect()


@pytest.mark.threads
def test_a_stack_follows_its_base_under_a_verifying_load(kept):
    file_disk(kept, "old")
    kept.rpc("bdev_split_create", base_bdev="old", split_count=2)
    kept.rpc("bdev_error_create", base_name="oldp1")
    limit(kept, "EE_oldp1", rw_ios_per_sec=90000)
    kept.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name="EE_oldp1")
    scsi_socket = kept.controller("scsi", "oldp0")
    file_disk(kept, "new")
    file_disk(kept, "part", 4)
    uuids = [kept.bdevs()[name]["uuid"] for name in ("oldp0", "EE_oldp1")]
    second = "--and", "--span", "1m", "--prefill", "--verify", "--writes", 50, kept.socket("blk")
    with verified_load("--reconnect", "--queues", 2, scsi_socket, *second) as load:
        move(kept)
        move(kept, "newp0", "part")
        kept.restart(kill=True)
        move(kept, "new", "old")
        load.finish()
    kept.restart(kill=True)
    wait_for_troubles(kept)
    disks = kept.bdevs()
    assert [disks[name]["uuid"] for name in ("part", "EE_oldp1")] == uuids
    assert disks["EE_oldp1"]["assigned_rate_limits"]["rw_ios_per_sec"] == 90000
    assert "stale" in disks["oldp0"]


def test_a_kill_at_each_durable_step_leaves_the_disk_whole_in_one_place(kept):
    """strace counts each thread's calls, and the job's thread writes all of these files."""
    names = ["a", "b"]
    for name in names:
        file_disk(kept, name, 2)
    uuid, stays = kept.bdevs()["a"]["uuid"], []
    with verified_load("--reconnect", kept.controller("vm", "a")) as load:
        for step in range(1, 8):
            kill = f"-einject={FILE_WRITES}:signal=KILL:when={step}"
            with traced(kept, f"-etrace={FILE_WRITES}", kill) as strace:
                with contextlib.suppress(ConnectionError):
                    start_move(kept, *names)
                strace.wait(PATIENCE_S)
            kept.restart(kill=True)
            wait_for_troubles(kept)
            (served,) = served_by_kept_file(kept)
            assert kept.bdevs()[served]["uuid"] == uuid
            stays.append(served == names[0])
            names.sort(key=lambda name: name != served)
            before = iostat(kept, served)["num_read_ops"]
            wait_until(lambda: load.check() or iostat(kept, served)["num_read_ops"] > before + 500)  # noqa: B023
        load.finish()
    assert stays[0] and not stays[-1]


def test_a_stop_waits_until_a_switch_is_recorded(kept):
    file_disk(kept, "old")
    file_disk(kept, "new")
    after_the_switch = f"-einject={FILE_WRITES}:error=ENOSPC:when=5+"
    with ScsiFrontend(kept.controller("vm", "old")) as vm:
        vm.write(0, b"x" * 512)
        with traced(kept, f"-etrace={FILE_WRITES}", after_the_switch):
            start_move(kept)
            wait_until(lambda: "until its move can be recorded" in kept.log())
            kept.process.terminate()
            wait_until(lambda: "the exit waits" in kept.log())
        assert kept.wait() == 0
    kept.start()
    assert served_by_kept_file(kept) == ["new"] and not troubles(kept)
    assert "has moved to 'new'" in kept.bdevs()["old"]["stale"]


def test_an_older_configuration_does_not_serve_the_stale_copy(start_daemon, tmp_path):
    def config(served):
        files = [
            ("bdev_aio_create", {"name": name, "filename": str(tmp_path / name)})
            for name in ("old", "new")
        ]
        return [*files, ("vhost_create_blk_controller", {"ctrlr": "vm", "dev_name": served})]

    storage.image(tmp_path / "old")
    storage.image(tmp_path / "new")
    daemon = start_daemon(config=config("old"))
    uuid = daemon.bdevs()["old"]["uuid"]
    move(daemon)
    daemon.kill()
    daemon.start()
    wait_for_troubles(daemon, vm="waiting")
    assert "stale copy of a disk that has moved to 'new'" in controllers(daemon)["vm"]["reason"]

    daemon.stop()
    daemon.config = config("new")
    daemon.start()
    assert daemon.bdevs()["new"]["uuid"] == uuid and not troubles(daemon)
    daemon.rpc("bdev_accept_change", name="old")
    daemon.controller("second", "old")


def test_a_move_is_watched_and_cancelled(kept):
    file_disk(kept, "old", 16, noise(16 * MIB))
    file_disk(kept, "new", 16)
    with ScsiFrontend(kept.controller("vm", "old")) as vm, exporter(kept) as url:
        job_id = start_move(kept, mbytes_per_sec=1)
        jobs.under_way(kept, job_id)
        assert "move old to new" in top(kept)
        metrics = scrape(url)
        assert value(metrics, "vscsi_job_state", kind="move", disk="old", state="running") == 1
        assert 0 < value(metrics, "vscsi_job_done_bytes") < value(metrics, "vscsi_job_size_bytes")
        assert "part of a move" in refusal(kept, "old", "new")
        kept.rpc("job_cancel", id=job_id)
        assert jobs.ended(kept, job_id)["state"] == "cancelled"
        assert vm.read(0, 1) == noise(16 * MIB)[:512] and served_by_kept_file(kept) == ["old"]
    assert "unfinished copy of 'old'" in kept.bdevs()["new"]["stale"]

    job_id = start_move(kept, mbytes_per_sec=1)
    kept.rpc("bdev_aio_delete", name="new")
    assert jobs.job(kept, job_id)["state"] == "cancelled"
    file_disk(kept, "last", 16)
    start_move(kept, "old", "last", mbytes_per_sec=1)
    kept.stop()
    assert served_by_kept_file(kept) == ["old"]


def test_a_move_fails_if_the_configuration_cannot_be_saved(kept):
    file_disk(kept, "old", 16, noise(16 * MIB))
    file_disk(kept, "new", 16)
    with ScsiFrontend(kept.controller("vm", "old")) as vm:
        job_id = start_move(kept, mbytes_per_sec=1)
        (kept.dir / "kept.json").unlink()
        (kept.dir / "kept.json").mkdir()
        kept.rpc("job_set_rate", id=job_id, mbytes_per_sec=0)
        assert "kept.json" in jobs.ended(kept, job_id)["error"]
        (kept.dir / "kept.json").rmdir()
        vm.write(0, bytes(512))
    assert kept.bdevs()["old"]["claimed"] and "failed: move old to new" in top(kept)


def test_protection_information_and_being_read_only_follow(kept):
    for name in "old", "new":
        kept.malloc(name, 1, md_size=8, dif_type=1)
    with ScsiFrontend(kept.controller("vm", "old")) as vm:
        vm.write(5, noise(4096))
        move(kept)
        assert vm.read(5, 8) == noise(4096)
    file_disk(kept, "image", readonly=True)
    file_disk(kept, "copy")
    move(kept, "image", "copy")
    kept.restart()
    assert not kept.bdevs()["copy"]["supported_io_types"]["write"]


def test_an_unfit_destination_is_refused(daemon):
    file_disk(daemon, "old")
    file_disk(daemon, "small", 4)
    file_disk(daemon, "used")
    file_disk(daemon, "shared", shared=True)
    file_disk(daemon, "new")
    daemon.controller("vm", "used")
    daemon.malloc("ram")
    daemon.malloc("wide", block_size=4096)
    daemon.rpc("bdev_null_create", name="null", num_blocks=1 << 16, block_size=512)
    for name, destination, why in [
        ("old", "old", "same storage"),
        ("old", "small", "smaller"),
        ("old", "used", "in use"),
        ("old", "ram", "lose the data"),
        ("ram", "null", "lose the data"),
        ("ram", "wide", "another size"),
        ("old", "none", "no block device"),
        ("shared", "new", "Other hosts"),
    ]:
        assert why in refusal(daemon, name, destination)
    assert daemon.rpc("job_get_jobs") == []
    move(daemon, "shared", "new", force=True)


def test_a_destination_that_holds_something_needs_overwrite_unless_a_move_left_it(daemon):
    swap = bytes(1024) + struct.pack("<II", 1, 2047).ljust(3062, b"\0") + b"SWAPSPACE2"
    file_disk(daemon, "old", data=swap + noise(4 * MIB))
    new = file_disk(daemon, "new", data=swap)
    assert "'new' holds a signature (swap)" in refusal(daemon, "old", "new")
    assert content(new, 0, MIB) == swap.ljust(MIB, b"\0") and "stale" not in daemon.bdevs()["new"]

    job_id = start_move(daemon, overwrite=True, mbytes_per_sec=1)
    jobs.under_way(daemon, job_id)
    daemon.rpc("job_cancel", id=job_id)
    assert jobs.ended(daemon, job_id)["state"] == "cancelled"
    move(daemon)  # to an unfinished copy
    move(daemon, "new", "old")  # to an earlier source

    saved = json.dumps(daemon.save_config())
    daemon.stop()
    for record in daemon.state_dir.glob("*.moved"):
        if record.read_text().startswith("1 M"):
            record.write_text("damaged")
    daemon.start()
    daemon.rpc("framework_load_config", text=saved)
    assert "give `overwrite`" in refusal(daemon, "old", "new")


def test_a_state_folder_that_cannot_be_read_withholds_only_what_could_be_stale(kept):
    file_disk(kept, "old")
    file_disk(kept, "new")
    kept.controller("vm", "old")
    kept.rpc("vhost_create_blk_controller", ctrlr="other", dev_name=kept.malloc("ram"))
    move(kept)
    kept.stop()
    aside = kept.state_dir.rename(kept.dir / "aside")
    kept.state_dir.symlink_to(kept.state_dir)  # which stops root too
    kept.start()
    wait_for_troubles(kept, old="waiting", new="waiting", vm="waiting")

    (kept.dir / "link").symlink_to(aside)
    (kept.dir / "link").replace(kept.state_dir)
    wait_for_troubles(kept)
    assert "stale" in kept.bdevs()["old"]


def test_a_state_folder_that_may_not_be_listed_is_read_by_name(kept):
    file_disk(kept, "old")
    file_disk(kept, "new")
    move(kept)
    kept.stop()
    if os.geteuid() == 0:
        kept.prefix = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"]
    kept.state_dir.chmod(0o300)
    kept.start()
    wait_for_troubles(kept)
    kept.state_dir.chmod(0o700)
    assert [name for name, disk in kept.bdevs().items() if "stale" in disk] == ["old"]

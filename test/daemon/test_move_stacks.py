"""Moving to, from and under volumes, mirrors, encrypted devices and exports."""

import itertools
import subprocess

import pytest
from support.daemon import BIN, wait_until
from support.jobs import move
from support.kept import KEEP, wait_for_troubles
from support.keys import encrypt
from support.mirrors import members, mirror, wait_whole
from support.nvme_paths import attach
from support.nvme_target import Target
from support.perf import verified_load
from support.storage import MIB, content, noise, overwrite, serve
from support.volumes import assert_sound, get, make_store, put, snapshot, used_clusters, volume


@pytest.fixture
def kept(start_daemon):
    return start_daemon(*KEEP)


def files(daemon, *names, mib=32):
    return [serve(daemon, "uring", daemon.image(name, mib), name) for name in names]


def restart(daemon):
    daemon.restart(kill=True)
    wait_for_troubles(daemon)


def test_a_disk_goes_through_every_kind_of_device_under_a_verifying_load(kept):
    make_store(kept, *files(kept, "drive"))
    files(kept, "first", "plain", mib=4)
    mirror(kept, files(kept, "left", "right", mib=5))
    wait_whole(kept)
    encrypt(kept, "plain", noise(64))
    stops = ["first", volume(kept, "a"), volume(kept, "b"), "mirror", "crypt", "first"]
    uuid = kept.bdevs()["first"]["uuid"]
    with verified_load("--reconnect", "--queues", 2, kept.controller("vm", "first")) as load:
        for source, destination in itertools.pairwise(stops):
            move(kept, source, destination, decrypt=source == "crypt")
            restart(kept)
            assert kept.bdevs()[destination]["uuid"] == uuid
        load.finish()
    kept.rpc("bdev_lvol_delete", name="pool/a")
    assert_sound(kept)


@pytest.mark.threads
def test_bases_move_under_a_store_a_mirror_and_encryption(kept):
    mirror(kept, files(kept, "left", "right"))
    wait_whole(kept)
    encrypt(kept, "mirror", noise(64))
    make_store(kept, "crypt")
    socket = kept.controller("vm", volume(kept, "disk"))
    files(kept, "member", "whole", "last", mib=40)
    with verified_load("--reconnect", "--queues", 2, socket) as load:
        snapshot(kept, "pool/disk", "before")
        for source, destination in ("left", "member"), ("mirror", "whole"), ("crypt", "last"):
            move(kept, source, destination, decrypt=source == "crypt")
            restart(kept)
        load.finish()
    assert sorted(members(kept)) == ["member", "right"]
    for method, name in ("crypto", "crypt"), ("raid", "mirror"):
        kept.rpc(f"bdev_{method}_delete", name=name)
    restart(kept)
    assert_sound(kept)


def test_a_record_goes_once_it_says_nothing_or_its_storage_is_destroyed(kept):
    def records():
        return len(list(kept.state_dir.glob("*.moved")))

    make_store(kept, *files(kept, "drive"))
    mirror(kept, files(kept, "left", "right", mib=5))
    files(kept, "home", mib=4)
    stops = ["home", volume(kept, "a"), volume(kept, "b"), "mirror", "home"]
    for source, destination in itertools.pairwise(stops):
        move(kept, source, destination)
    assert records() == 3
    kept.rpc("bdev_lvol_delete", name="pool/a")
    assert records() == 2
    kept.rpc("bdev_lvol_delete_lvstore", lvs_name="pool")
    assert records() == 1
    kept.rpc("bdev_raid_delete", name="mirror", clear_sb=True)
    assert records() == 0


def test_a_volume_that_has_moved_away_gives_no_snapshot(kept):
    make_store(kept, *files(kept, "drive"))
    move(kept, volume(kept, "a"), volume(kept, "b"))
    for method, params in [
        ("bdev_lvol_snapshot", {"lvol_name": "pool/a", "snapshot_name": "s"}),
        ("bdev_lvol_snapshot_group", {"lvol_names": ["pool/a"], "snapshot_names": ["s"]}),
    ]:
        message = kept.error(method, **params).message
        assert "'pool/a' holds a stale copy of a disk that has moved to 'pool/b'" in message
    snapshot(kept, "pool/b", "s")
    assert ["stale" in one for one in kept.rpc("bdev_lvol_get_lvols")] == [True, False, False]
    assert "stale: 'pool/a' holds a stale copy" in kept.cli("bdev_lvol_list").stdout
    wait_until(lambda: "pool/a: job 1 (move) is done" in kept.log(), "the job's log line")


def test_a_thin_volume_stays_thin_and_its_export_follows(kept):
    make_store(kept, *files(kept, "drive"))
    source, destination = volume(kept, "a", 16), volume(kept, "b", 16)
    put(kept, source, noise(MIB), 3 * MIB)
    put(kept, destination, noise(8 * MIB, 1))
    kept.rpc("nbd_export_create", bdev_name="pool/a", path=str(kept.dir / "nbd"))
    move(kept, "pool/a", "pool/b")
    kept.rpc("bdev_lvol_delete", name="pool/a")
    restart(kept)
    copied = subprocess.check_output(["nbdcopy", f"nbd+unix:///?socket={kept.dir}/nbd", "-"])
    assert copied == bytes(3 * MIB) + noise(MIB) + bytes(12 * MIB)
    wait_until(lambda: used_clusters(kept) == 1)


def test_the_base_of_clones_moves(kept):
    make_store(kept, *files(kept, "drive"))
    make_store(kept, *files(kept, "other"), name="images")
    kept.image("image", 4)
    overwrite(kept.dir / "image", 0, noise(4 * MIB))
    serve(kept, "aio", kept.dir / "image", "image", readonly=True)
    kept.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="pool", clone_name="clone")
    larger = {"name": "image", "destination": volume(kept, "large", 8, "images")}
    assert "must keep its size" in kept.error("bdev_move_start", **larger).message

    move(kept, "image", volume(kept, "first", 4, "images"))
    restart(kept)
    move(kept, "images/first", *files(kept, "last", mib=4))
    restart(kept)
    assert get(kept, "pool/clone") == content(kept.dir / "last", 0, 4 * MIB) == noise(4 * MIB)


def test_a_drive_is_emptied_detached_and_attached_again(start_daemon):
    with Target() as target:
        for _ in range(2):
            target.add_namespace(mib=2, shared=False)
        daemon = start_daemon("--poll-time", 1, *KEEP)
        old, new = attach(daemon, target, target.add_port())
        daemon.rpc("bdev_split_create", base_bdev=old, split_count=2)
        put(daemon, f"{old}p1", noise(MIB))
        uuid = daemon.bdevs()[f"{old}p1"]["uuid"]
        move(daemon, old, new, force=True)
        restart(daemon)
        assert get(daemon, uuid) == noise(MIB)

        daemon.rpc("bdev_nvme_detach_controller", name=old[:-2])
        attach(daemon, target, target.add_port())
        daemon.rpc("bdev_split_create", base_bdev=new, split_count=2)
        assert daemon.bdevs()[f"{new}p1"]["uuid"] == uuid and "stale" in daemon.bdevs()[old]
        daemon.stop()


def move_there_and_back(daemon, other, start):
    """Under writes to the first MiB of `start`, which has 4 MiB. The rest must arrive too."""
    data = noise(MIB) + bytes(MIB) + noise(MIB, 1)
    put(daemon, start, data, MIB)
    put(daemon, other, noise(4 * MIB, 2))
    with verified_load("--queues", 2, daemon.controller("vm", start)) as load:
        move(daemon, start, other)
        move(daemon, other, start)
        load.finish()
    daemon.rpc("vhost_delete_controller", ctrlr="vm")
    assert get(daemon, start)[MIB:] == data


@pytest.mark.threads
def test_a_disk_moves_to_a_pcie_drive_and_back(start_daemon):
    daemon = start_daemon(*KEEP, program=BIN.parent / "test/vscsid-on-model")
    (drive,) = daemon.rpc("bdev_nvme_attach_controller", name="N", trtype="PCIe", traddr="01:00.0")
    move_there_and_back(daemon, drive, *files(daemon, "file", mib=4))


def test_a_disk_moves_to_a_kernel_block_device_and_back(host, kept, engine):
    device = serve(kept, engine, host.loop(mib=4), "device")
    move_there_and_back(kept, device, *files(kept, "file", mib=4))


def test_a_member_of_a_mirror_cannot_move_to_shared_storage(daemon):
    mirror(daemon, files(daemon, "left", "right"))
    wait_whole(daemon)
    serve(daemon, "uring", daemon.image("shared", 64), "shared", shared=True)
    error = daemon.error("bdev_move_start", name="left", destination="shared")
    assert "under a device that changes its bases" in error.message

"""The daemon dies while guests write, and while their volumes are snapshotted and inflated."""

import random
import time

import pytest
from support.daemon import wait_until
from support.kept import KEEP, wait_for_troubles
from support.perf import verified_load
from support.storage import MIB, noise, serve
from support.vhost import SOAK, blk_controller, wait_served
from support.volumes import (
    assert_sound,
    get,
    snapshot,
    store_on_file,
    stores,
    used_clusters,
    volumes,
)

IMAGE = noise(6 * MIB)
LOAD = "--span", "2m", "--prefill", "--verify", "--writes", 50, "--unmaps", 2, "--depth", 8
MOST_SNAPSHOTS = 6


def snapshots_of(daemon):
    return [each["uuid"] for each in volumes(daemon).values() if each["is_snapshot"]]


def start_a_change(rpc, daemon, chance, number):
    """It does not wait for the answer."""
    disk, names = chance.choice(["pool/a", "pool/b"]), [f"a{number}", f"b{number}"]
    changes = [
        ("snapshot", {"lvol_name": disk, "snapshot_name": names[0]}),
        ("snapshot_group", {"lvol_names": ["pool/a", "pool/b"], "snapshot_names": names}),
        ("inflate", {"name": disk}),
        ("decouple_parent", {"name": disk}),
        *(("delete", {"name": name}) for name in snapshots_of(daemon)[:2]),
    ]
    method, params = chance.choice(changes)
    rpc.start(f"bdev_lvol_{method}", **params)


@pytest.mark.soak
@pytest.mark.timeout(0 if SOAK else 300)
@pytest.mark.parametrize("seed", range(10 if SOAK else 1))
def test_kills_under_snapshots_and_inflation(host, start_daemon, seed):
    """The load checks what it wrote. Beyond that, each volume must keep the image's data."""
    kills, chance = 100 if SOAK else 8, random.Random(seed)
    daemon = start_daemon(*KEEP, "--poll-time", 100)
    store_on_file(daemon, host.memory / "drive", mib=160)
    (host.memory / "image").write_bytes(IMAGE)
    serve(daemon, "aio", host.memory / "image", "image", readonly=True)
    disks = [
        daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="pool", clone_name=name)
        for name in "ab"
    ]
    scsi, blk = daemon.controller("scsi", disks[0]), blk_controller(daemon, disks[1], "blk")
    with verified_load(*LOAD, "--reconnect", "--queues", 2, scsi, "--and", *LOAD, blk) as load:
        for number in range(kills):
            while len(old := snapshots_of(daemon)) > MOST_SNAPSHOTS:
                daemon.rpc("bdev_lvol_delete", name=chance.choice(old))
            witness = snapshot(daemon, chance.choice(disks), f"witness{number}")
            content = get(daemon, witness)
            assert content[2 * MIB :] == IMAGE[2 * MIB :]
            with daemon.connect() as rpc:
                snapshot(daemon, chance.choice(disks), f"fresh{number}")  # for first writes
                start_a_change(rpc, daemon, chance, number)
                time.sleep(chance.uniform(0, 0.1) ** 2)
                daemon.kill()
            if chance.random() < 0.2:
                daemon.spawn()  # also while it repairs the store
                time.sleep(chance.uniform(0, 0.1))
                daemon.kill()
            wait_for_troubles(daemon.start())
            for disk in disks:
                wait_served(daemon, disk, load)
            assert witness not in snapshots_of(daemon) or get(daemon, witness) == content
        report = load.finish()
    assert all(vm["reconnects"] and vm["verified_reads"] for vm in report["sockets"])

    assert_sound(daemon)
    for name in volumes(daemon):
        daemon.rpc("bdev_lvol_delete", name=name, force=True)
    wait_until(lambda: not stores(daemon)["pool"]["reclaiming"])
    assert used_clusters(daemon) == 0

"""Clients change stores, volumes and their devices at random, all at once."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.daemon import RpcError
from support.kept import KEEP, wait_for_troubles
from support.storage import image, noise, serve
from support.vhost import SOAK
from support.volumes import CLUSTER, stores, volumes


def random_call(chance, folder):
    store, other_store = chance.choices("pq", k=2)
    name, device, vm = (chance.choice(names) for names in ("abc", ["d0", "d1"], ["v0", "v1"]))
    disk, other = (f"{store}/{chance.choice('abc')}" for _ in range(2))
    on_device, force = {"bdev_name": device, "lvs_name": store}, {"force": chance.random() < 0.5}
    common = [
        ("bdev_aio_create", {"name": device, "filename": str(folder / device)}),
        ("bdev_aio_create", {"name": "image", "filename": str(folder / "image"), "readonly": True}),
        ("bdev_lvol_create_lvstore", on_device | {"cluster_sz": CLUSTER, "max_volumes": 16}),
        ("bdev_lvol_create", {"lvs_name": store, "lvol_name": name, "size_in_mib": 1}),
        ("bdev_lvol_snapshot", {"lvol_name": disk, "snapshot_name": name}),
        ("bdev_lvol_clone", {"snapshot_name": disk, "clone_name": name}),
        ("bdev_lvol_clone_bdev", {"bdev": "image", "lvs_name": store, "clone_name": name}),
        ("bdev_lvol_delete", {"name": disk} | force),
        ("bdev_lvol_rename", {"old_name": disk, "new_name": name}),
        ("bdev_lvol_revert", {"lvol_name": disk, "snapshot_name": other}),
        ("bdev_lvol_inflate", {"name": disk}),
        ("bdev_lvol_start_shallow_copy", {"src_lvol_name": disk, "dst_bdev_name": other}),
        ("bdev_lvol_check_lvstore", {"lvs_name": store}),
        ("bdev_lvol_open_lvstore", on_device),
        ("bdev_examine", {"name": device}),
        ("bdev_set_qos_limit", {"name": disk, "rw_ios_per_sec": 100_000}),
        ("vhost_create_blk_controller", {"ctrlr": vm, "dev_name": disk}),
        ("vhost_delete_controller", {"ctrlr": vm}),
        ("bdev_get_bdevs", {}),
        ("bdev_lvol_get_lvols", {}),
        ("bdev_lvol_get_lvstores", {}),
    ]
    rare = [
        ("bdev_aio_delete", {"name": device}),
        ("bdev_aio_delete", {"name": "image"}),
        ("bdev_lvol_close_lvstore", {"lvs_name": store} | force),
        ("bdev_lvol_delete_lvstore", {"lvs_name": store} | force),
        ("bdev_lvol_rename_lvstore", {"old_name": store, "new_name": other_store}),
        ("vhost_create_blk_controller", {"ctrlr": vm, "dev_name": device}),
    ]
    return chance.choice(rare if chance.random() < 0.08 else common)


@pytest.mark.soak
@pytest.mark.threads
@pytest.mark.parametrize("seed", range(20 if SOAK else 1))
def test_what_racing_clients_leave_is_sound_and_starts_again(host, start_daemon, seed):
    daemon = start_daemon(*KEEP, "--poll-time", 20)
    for device in "d0", "d1":
        image(host.memory / device, 12)
    (host.memory / "image").write_bytes(noise(CLUSTER))

    def client(number):
        chance, succeeded = random.Random(f"{seed} {number}"), set()
        with daemon.connect() as rpc:
            for _ in range(1500 if SOAK else 400):
                method, params = random_call(chance, host.memory)
                with contextlib.suppress(RpcError):
                    rpc.call(method, **params)
                    succeeded.add(method)
        return succeeded

    with ThreadPoolExecutor(4) as threads:
        assert len(set().union(*threads.map(client, range(4)))) > 10

    def adopted():
        kept = {name for name, store in stores(daemon).items() if store["adopted"]}
        return {alias for alias, each in volumes(daemon).items() if each["lvs"]["name"] in kept}

    for controller in daemon.rpc("vhost_get_controllers"):
        daemon.rpc("vhost_delete_controller", ctrlr=controller["ctrlr"])
    if "image" not in daemon.bdevs():
        serve(daemon, "aio", host.memory / "image", "image", readonly=True)
    wait_for_troubles(daemon)
    before = adopted()
    daemon.restart(kill=True)
    wait_for_troubles(daemon)
    assert adopted() == before
    for name in stores(daemon):
        assert daemon.rpc("bdev_lvol_check_lvstore", lvs_name=name)["errors"] == 0

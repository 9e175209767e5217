"""Volume stores for tests. Clusters are small, so that a test needs little data."""

import contextlib

from .calls import wait_vacant
from .frontend import BlkFrontend
from .storage import MIB, image, serve
from .vhost import blk_controller

CLUSTER = MIB
CLUSTER_BLOCKS = CLUSTER // 512


def make_store(daemon, device, name="pool", **params):
    params = {"cluster_sz": CLUSTER} | params
    return daemon.rpc("bdev_lvol_create_lvstore", bdev_name=device, lvs_name=name, **params)


def store_on_file(daemon, path, name="pool", device="drive", mib=64, **params):
    return make_store(daemon, serve(daemon, "uring", image(path, mib), device), name, **params)


def volume(daemon, name, mib=4, store="pool", thin=True, **params):
    params |= {"lvol_name": name, "size_in_mib": mib, "thin_provision": thin}
    return daemon.rpc("bdev_lvol_create", lvs_name=store, **params)


def snapshot(daemon, source, name):
    return daemon.rpc("bdev_lvol_snapshot", lvol_name=source, snapshot_name=name)


def clone(daemon, source, name):
    return daemon.rpc("bdev_lvol_clone", snapshot_name=source, clone_name=name)


def stores(daemon):
    return {each["name"]: each for each in daemon.rpc("bdev_lvol_get_lvstores")}


def volumes(daemon):
    return {each["alias"]: each for each in daemon.rpc("bdev_lvol_get_lvols")}


def used_clusters(daemon, store="pool"):
    listed = stores(daemon)[store]
    return listed["total_data_clusters"] - listed["free_clusters"]


def assert_sound(daemon, store="pool"):
    report = daemon.rpc("bdev_lvol_check_lvstore", lvs_name=store)
    assert (report["errors"], report["findings"]) == (0, [])


@contextlib.contextmanager
def passing_vm(daemon, disk):
    """A VM on a controller that lasts only as long as the block."""
    try:
        with BlkFrontend(blk_controller(daemon, disk, "passing")) as vm:
            yield vm
    finally:
        wait_vacant(daemon, "passing")
        daemon.rpc("vhost_delete_controller", ctrlr="passing")


def put(daemon, disk, data, offset=0):
    with passing_vm(daemon, disk) as vm:
        for at in range(0, len(data), MIB):
            vm.write((offset + at) // 512, data[at : at + MIB])


def get(daemon, disk):
    """All of it."""
    with passing_vm(daemon, disk) as vm:
        sectors, step = vm.config().sectors, MIB // 512
        return b"".join(vm.read(at, min(step, sectors - at)) for at in range(0, sectors, step))


def patched(data, offset, patch):
    return data[:offset] + patch + data[offset + len(patch) :]

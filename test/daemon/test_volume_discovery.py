"""How stores are found, distrusted, adopted, saved and waited for."""

import errno
import shutil
import socket

import pytest
from support import scsi
from support.calls import delay_device, iostat, limit, set_delay
from support.daemon import wait_until
from support.kept import (
    KEEP,
    config_of,
    controllers,
    kept_calls,
    troubles,
    visit,
    wait_for_troubles,
)
from support.spdk_client import OUR_RPC, SPDK_RPC
from support.storage import (
    MIB,
    array,
    attach,
    image,
    listing,
    noise,
    overwrite,
    refusal,
    run,
    serve,
)
from support.vhost import FOREVER_US
from support.volumes import (
    get,
    make_store,
    put,
    snapshot,
    store_on_file,
    stores,
    volume,
    volumes,
)

DATA, FORGED = noise(MIB), noise(MIB, 1)
OPEN = "bdev_lvol_open_lvstore"


def prepare(daemon, path, content=DATA, name="pool"):
    """Leaves a file with a store and its volume "a". Returns the volume's UUID."""
    store_on_file(daemon, path, name, "preparing", mib=16)
    uuid = volume(daemon, "a", 1, name)
    put(daemon, uuid, content)
    daemon.rpc("bdev_uring_delete", name="preparing")
    return uuid


def file_call(name, path):
    return "bdev_aio_create", {"name": name, "filename": str(path)}


def blk_call(name, disk):
    return "vhost_create_blk_controller", {"ctrlr": name, "dev_name": disk}


def kept_methods(daemon):
    return [call["method"] for call in kept_calls(daemon)]


@pytest.fixture
def folder(host):
    return host.memory


@pytest.fixture
def kept(folder, start_daemon):
    return start_daemon(*KEEP)


# ---- Finding ----


def test_a_store_is_found_and_not_written_until_it_is_used(folder, kept):
    uuid = prepare(kept, folder / "drive")
    assert stores(kept) == {}
    serve(kept, "aio", folder / "drive", "drive")
    assert listing(kept, "pool/a")["name"] == uuid
    assert not stores(kept)["pool"]["adopted"]
    kept.rpc("bdev_lvol_check_lvstore", lvs_name="pool")
    stats = iostat(kept, "drive")
    assert [stats[f"num_{op}_ops"] for op in ["write", "unmap", "write_zeroes"]] == [0, 0, 0]
    assert "holds the volume store 'pool'" in refusal(make_store, kept, "drive", "new")
    assert OPEN not in kept_methods(kept)

    assert get(kept, "pool/a") == DATA
    assert stores(kept)["pool"]["adopted"] and OPEN in kept_methods(kept)
    assert "in use by" in refusal(kept.controller, "vm", "drive")


def test_a_found_store_can_be_overwritten_or_deleted(folder, kept):
    prepare(kept, folder / "drive")
    serve(kept, "aio", folder / "drive", "drive")
    make_store(kept, "drive", force=True)
    assert (list(stores(kept)), volumes(kept)) == (["pool"], {})
    kept.rpc("bdev_lvol_close_lvstore", lvs_name="pool")
    assert stores(kept) == {}
    kept.rpc("bdev_examine", name="drive")
    kept.rpc("bdev_lvol_delete_lvstore", lvs_name="pool")
    kept.rpc("bdev_examine", name="drive")
    assert stores(kept) == {}
    make_store(kept, "drive")


def test_a_store_is_found_without_its_first_superblock_unless_that_was_replaced(folder, kept):
    prepare(kept, folder / "drive")
    for first_block, found in (b"damage", ["pool"]), (b"SPDKBLOB", []):
        overwrite(folder / "drive", 0, first_block)
        serve(kept, "aio", folder / "drive", "drive")
        assert list(stores(kept)) == found
        kept.rpc("bdev_aio_delete", name="drive")


def test_slow_storage_is_examined_in_the_background(folder, daemon, start_daemon):
    prepare(daemon, folder / "drive")
    latencies = {
        f"{x}_{op}_latency": FOREVER_US for x in ["avg", "p99"] for op in ["read", "write"]
    }
    slow = "bdev_delay_create", {"name": "slow", "base_bdev_name": "drive"} | latencies
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(folder / "manager"))
        manager.settimeout(20)  # a disk that an entry needs is given 30 s
        started = start_daemon(
            config=[file_call("drive", folder / "drive"), slow],
            env={"NOTIFY_SOCKET": str(folder / "manager")},
        )
        assert b"READY=1" in iter(lambda: manager.recv(4096), b"")
    with started.connect() as waiter:
        waiter.start("bdev_wait_for_examine")
        assert stores(started) == {}
        set_delay(started, "slow", 0)
        waiter.receive()
    assert stores(started)["pool"]["base_bdev"] == "slow"


def test_the_search_can_be_turned_off_and_that_is_kept(folder, kept):
    prepare(kept, folder / "drive")
    kept.rpc("bdev_set_options", bdev_auto_examine=False, bdev_io_pool_size=1024)
    serve(kept, "aio", folder / "drive", "drive")
    assert stores(kept) == {}
    kept.restart()
    kept.rpc("bdev_wait_for_examine")
    assert stores(kept) == {}
    kept.rpc("bdev_examine", name="drive")
    assert list(stores(kept)) == ["pool"]
    kept.cli("bdev_examine_set_options", "--auto-examine")
    assert "bdev_examine_set_options" not in kept_methods(kept)


def test_spdks_file_can_name_the_only_devices_to_search(folder, daemon, start_daemon):
    calls = [("bdev_set_options", {"bdev_auto_examine": False}), ("bdev_examine", {"name": "b"})]
    for name in "ab":
        prepare(daemon, folder / name, name=name)
        calls.append(file_call(name, folder / name))
    started = start_daemon(config=calls)
    started.rpc("bdev_wait_for_examine")
    assert list(stores(started)) == ["b"]


# ---- Forged stores ----


@pytest.mark.parametrize("user", ["controller", "split"])
def test_a_found_store_does_not_keep_its_device_from_a_user(folder, kept, user):
    prepare(kept, folder / "raw")
    before = (folder / "raw").read_bytes()
    disk = serve(kept, "aio", folder / "raw", "raw")
    assert list(stores(kept)) == ["pool"]
    if user == "split":
        (disk,) = kept.rpc("bdev_split_create", base_bdev=disk, split_count=1)
    with attach(kept, disk) as vm:
        assert (stores(kept), vm.read(0, 8)) == ({}, before[:4096])
    kept.restart(kill=True)
    kept.rpc("bdev_examine", name=disk)
    assert (stores(kept), troubles(kept), iostat(kept, "raw")["num_read_ops"]) == ({}, {}, 0)
    assert (folder / "raw").read_bytes() == before


@pytest.mark.parametrize("how", ["start", "load"])
def test_a_device_that_a_file_gives_to_a_guest_is_never_read(folder, daemon, start_daemon, how):
    prepare(daemon, folder / "raw", FORGED)
    prepare(daemon, folder / "drive")
    calls = [
        file_call("raw", folder / "raw"),
        file_call("drive", folder / "drive"),
        ("bdev_aio_rescan", {"name": "drive"}),  # a start runs the entries before such a call
        blk_call("victim", "pool/a"),
        blk_call("forger", "raw"),
    ]
    started = start_daemon(config=calls if how == "start" else None)
    if how == "load":
        started.rpc("framework_load_config", text=config_of(*calls))
    wait_for_troubles(started)
    assert stores(started)["pool"]["base_bdev"] == "drive"
    assert iostat(started, "raw")["num_read_ops"] == 0


def test_a_store_inside_a_volume_is_opened_only_when_asked(folder, kept):
    prepare(kept, folder / "inner", name="inner")
    store_on_file(kept, folder / "drive")
    uuid = volume(kept, "outer", 16)
    put(kept, uuid, (folder / "inner").read_bytes())
    kept.restart(kill=True)
    kept.rpc("bdev_examine", name="pool/outer")
    above = delay_device(kept, "pool/outer")
    assert (list(stores(kept)), iostat(kept, uuid)["num_read_ops"]) == (["pool"], 0)
    kept.rpc(OPEN, bdev_name=above, lvs_name="inner")
    kept.restart(kill=True)
    assert get(kept, "inner/a") == DATA


@pytest.mark.parametrize("forgery", ["name", "copy"])
def test_a_forged_store_does_not_stand_in_for_one_that_is_late(folder, kept, forgery):
    uuid = prepare(kept, folder / "drive")
    if forgery == "name":
        prepare(kept, folder / "raw", FORGED)
    else:
        shutil.copy(folder / "drive", folder / "raw")
    serve(kept, "aio", folder / "drive", "drive")
    kept.controller("vm", "pool/a")
    serve(kept, "aio", folder / "raw", "raw")
    assert stores(kept)["pool"]["base_bdev"] == "drive"
    kept.kill()
    (folder / "drive").rename(folder / "away")
    kept.start().rpc("bdev_wait_for_examine")
    assert troubles(kept) == {"drive": "waiting", uuid: "waiting", "vm": "waiting"}
    (folder / "away").rename(folder / "drive")
    wait_for_troubles(kept)
    with visit(kept, "vm") as vm:
        assert vm.read(0, 8) == DATA[:4096]


@pytest.mark.parametrize("choice", ["open", "controller"])
def test_two_found_stores_of_one_name_need_a_choice(folder, kept, choice):
    prepare(kept, folder / "raw", FORGED)
    prepare(kept, folder / "drive")
    for name in "raw", "drive":
        serve(kept, "aio", folder / name, name)
    assert "Both 'raw' and 'drive'" in refusal(kept.controller, "vm", "pool/a")
    assert "Both 'raw' and 'drive'" in refusal(volume, kept, "b")
    if choice == "open":
        kept.rpc(OPEN, bdev_name="drive", lvs_name="pool")
    else:
        kept.controller("forger", "raw")
    assert get(kept, "pool/a") == DATA


def test_a_found_store_does_not_touch_the_device_that_it_names_as_a_base(folder, kept):
    (folder / "image").write_bytes(DATA)
    serve(kept, "aio", folder / "image", "image")
    store_on_file(kept, folder / "drive")
    kept.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="pool", clone_name="a")
    assert "in use by" in refusal(kept.controller, "vm", "image")
    kept.rpc("bdev_uring_delete", name="drive")
    serve(kept, "aio", folder / "drive", "drive")
    assert volumes(kept)["pool/a"]["is_degraded"] and not listing(kept, "image")["claimed"]
    assert get(kept, "pool/a") == DATA


def test_opening_a_store_does_not_take_the_entry_of_another(folder, kept):
    prepare(kept, folder / "other", name="tank")
    serve(kept, "aio", folder / "other", "other")
    store_on_file(kept, folder / "drive")
    before = kept_calls(kept)
    params = {"bdev_name": "other", "lvs_name": "pool", "uuid": stores(kept)["tank"]["uuid"]}
    assert (kept.error(OPEN, **params).code, kept_calls(kept)) == (-errno.EEXIST, before)


def test_a_shared_store_is_used_by_its_owner_alone(folder, daemon, start_daemon):
    other = start_daemon()
    make_store(daemon, serve(daemon, "aio", image(folder / "drive", 16), "drive", shared=True))
    put(daemon, volume(daemon, "a", 1), DATA)
    before = (folder / "drive").read_bytes()
    serve(other, "aio", folder / "drive", "drive", shared=True)
    assert "belongs to another daemon" in refusal(other.controller, "vm", "pool/a")
    assert "belongs to another" in other.error(OPEN, bdev_name="drive", lvs_name="pool").message
    assert (folder / "drive").read_bytes() == before
    daemon.stop()
    other.rpc(OPEN, bdev_name="drive", lvs_name="pool", take_over=True)
    assert get(other, "pool/a") == DATA
    assert "take_over" not in str(other.save_config())


# ---- Configurations ----


def test_a_missing_store_holds_up_only_its_own_vms(folder, kept):
    store_on_file(kept, folder / "drive")
    store_on_file(kept, folder / "other", "tank", "other")
    uuid = volume(kept, "a", 1)
    put(kept, uuid, DATA)
    kept.controller("vm", "pool/a")
    kept.controller("neighbour", volume(kept, "a", store="tank"))
    limit(kept, "pool/a", rw_ios_per_sec=5000)
    kept.kill()
    (folder / "drive").rename(folder / "away")
    kept.start()

    assert troubles(kept) == {"drive": "waiting", uuid: "waiting", "vm": "waiting"}
    assert stores(kept)["pool"]["state"] == "waiting"
    assert "No such file" in listing(kept, "pool/a")["reason"]
    assert "'pool' is waiting" in refusal(volume, kept, "b")
    assert "is waiting" in kept.error("bdev_lvol_delete", name="pool/a").message
    assert "exists already" in refusal(make_store, kept, kept.malloc("ram"))
    assert kept.error("bdev_lvol_delete_lvstore", lvs_name="pool").code == -errno.EBUSY
    limit(kept, "pool/a", r_mbytes_per_sec=70)
    with visit(kept, "neighbour") as vm:
        vm.write(0, DATA[:512])

    (folder / "away").rename(folder / "drive")
    wait_for_troubles(kept)
    limits = listing(kept, uuid)["assigned_rate_limits"]
    assert (limits["rw_ios_per_sec"], limits["r_mbytes_per_sec"]) == (5000, 70)
    with visit(kept, "vm") as vm:
        assert vm.read(0, 8) == DATA[:4096]


def test_a_clone_waits_for_its_image(folder, kept):
    (folder / "image").write_bytes(DATA)
    store_on_file(kept, folder / "drive")
    serve(kept, "aio", folder / "image", "image", readonly=True)
    uuid = kept.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="pool", clone_name="a")
    kept.controller("vm", uuid)
    kept.controller("neighbour", volume(kept, "b"))
    kept.kill()
    (folder / "image").rename(folder / "away")
    kept.start()
    assert troubles(kept) == {"image": "waiting", uuid: "waiting", "vm": "waiting"}
    (folder / "away").rename(folder / "image")
    wait_for_troubles(kept)
    with visit(kept, "vm") as vm:
        assert vm.read(0, 8) == DATA[:4096]


def test_nothing_writes_to_the_image_of_a_missing_stores_clones(folder, kept):
    store_on_file(kept, folder / "drive")
    serve(kept, "aio", image(folder / "image", 4), "image")
    kept.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="pool", clone_name="a")
    kept.kill()
    (folder / "drive").rename(folder / "away")
    kept.start()
    assert "clones in the volume store 'pool'" in refusal(kept.controller, "vm", "image")
    kept.kill()
    (folder / "away").rename(folder / "drive")
    kept.start()
    wait_until(lambda: stores(kept)["pool"]["state"] == "online")
    kept.rpc("bdev_lvol_delete", name="pool/a")
    kept.controller("other", "image")


def test_another_store_in_its_place_is_not_served(folder, kept):
    prepare(kept, folder / "other", FORGED)
    store_on_file(kept, folder / "drive", mib=16)
    kept.controller("vm", volume(kept, "a", 1))
    kept.kill()
    overwrite(folder / "drive", 0, (folder / "other").read_bytes())
    kept.start()
    assert "holds another volume store" in controllers(kept)["vm"]["reason"]
    kept.rpc("bdev_lvol_delete_lvstore", lvs_name="pool", force=True)
    wait_for_troubles(kept)
    assert (folder / "drive").read_bytes() == (folder / "other").read_bytes()


def test_an_older_configuration_follows_the_store(folder, daemon):
    store_on_file(daemon, folder / "drive")
    uuids = {name: volume(daemon, name) for name in ["idle", "gone", "used", "lost", "frozen"]}
    for name in "used", "lost", "frozen":
        daemon.controller(name, uuids[name])
    daemon.config = daemon.save_config()
    scsi.remove_disk(daemon, "frozen", 0)
    for name in "idle", "frozen":
        daemon.rpc("bdev_lvol_set_read_only", name=uuids[name])
    for name in "gone", "lost":
        daemon.rpc("bdev_lvol_delete", name=uuids[name], force=True)
    snapshot(daemon, "pool/used", "new")
    daemon.rpc("bdev_lvol_rename_lvstore", old_name="pool", new_name="tank")
    daemon.kill()
    daemon.start()

    assert set(volumes(daemon)) == {"tank/idle", "tank/used", "tank/frozen", "tank/new"}
    waiting = dict.fromkeys(["lost", "frozen", uuids["lost"]], "waiting")
    assert troubles(daemon) == waiting | {uuids["frozen"]: "withheld"}
    daemon.rpc("bdev_accept_change", name=uuids["frozen"])
    daemon.rpc("bdev_lvol_delete", name=uuids["lost"], force=True)
    wait_for_troubles(daemon)


@pytest.mark.parametrize("client", ["own", "spdk"])
def test_a_saved_configuration_loads(folder, start_daemon, client):
    daemon = start_daemon()
    (folder / "image").write_bytes(DATA)
    store_on_file(daemon, folder / "drive")
    serve(daemon, "aio", folder / "image", "image", readonly=True)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="pool", clone_name="a")
    daemon.controller("vm", array(daemon, [volume(daemon, "b"), volume(daemon, "c")]), "pool/a")
    command = {"own": OUR_RPC, "spdk": SPDK_RPC}[client]
    (folder / "saved").write_text(run(*command, "-s", daemon.rpc_socket, "save_config"))
    before = volumes(daemon)
    daemon.stop()
    run(*command, "-s", daemon.start().rpc_socket, "load_config", "-j", folder / "saved")
    assert (volumes(daemon), troubles(daemon)) == (before, {})
    with visit(daemon, "vm", (1,)) as vm:
        assert vm.read(0, 8, target=1) == DATA[:4096]


def test_a_load_that_fails_leaves_the_store_as_it_was(folder, daemon):
    prepare(daemon, folder / "drive")
    calls = [
        file_call("drive", folder / "drive"),
        (OPEN, {"bdev_name": "drive", "lvs_name": "pool"}),
        ("bdev_lvol_create", {"lvs_name": "pool", "lvol_name": "b", "size_in_mib": 1}),
        blk_call("vm", "pool/none"),
    ]
    assert "pool/none" in daemon.error("framework_load_config", text=config_of(*calls)).message
    assert (daemon.bdevs(), stores(daemon)) == ({}, {})
    serve(daemon, "aio", folder / "drive")
    assert list(volumes(daemon)) == ["pool/a"]


def test_a_file_may_make_a_store_on_a_ram_disk(start_daemon):
    daemon = start_daemon(
        config=[
            ("bdev_malloc_create", {"name": "ram", "num_blocks": 65536, "block_size": 512}),
            ("bdev_lvol_create_lvstore", {"bdev_name": "ram", "lvs_name": "pool"}),
            ("bdev_lvol_create", {"lvs_name": "pool", "lvol_name": "a", "size_in_mib": 4}),
            blk_call("vm", "pool/a"),
        ]
    )
    wait_for_troubles(daemon)
    daemon.rpc("vhost_delete_controller", ctrlr="vm")
    daemon.restart()
    assert (stores(daemon), troubles(daemon)) == ({}, {})


def test_a_store_takes_up_growth_that_it_missed(folder, kept):
    store_on_file(kept, folder / "drive", mib=16)
    before = stores(kept)["pool"]["total_data_clusters"]
    kept.stop()
    image(folder / "drive", 32)
    kept.start()
    wait_until(lambda: stores(kept)["pool"]["total_data_clusters"] >= before + 15)

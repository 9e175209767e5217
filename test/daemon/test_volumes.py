"""Volumes, snapshots and clones, as an operator and a guest see them."""

import errno
import os
import re
import select
import struct

import pytest
from support import jobs, scsi, storage
from support.calls import iostat, limit
from support.daemon import wait_until
from support.frontend import BlkFrontend, BlkType
from support.kept import KEEP, controllers, visit
from support.monitors import check_with_promtool, exporter, scrape, top, value
from support.perf import verified_load
from support.storage import (
    KIB,
    MIB,
    NO_SPACE,
    WRITE_PROTECTED,
    attach,
    first_extent,
    image,
    listing,
    noise,
    refusal,
    serve,
    unmap,
)
from support.vhost import blk_controller, wait_served
from support.volumes import (
    CLUSTER,
    CLUSTER_BLOCKS,
    assert_sound,
    clone,
    get,
    make_store,
    passing_vm,
    patched,
    put,
    snapshot,
    store_on_file,
    stores,
    used_clusters,
    volume,
    volumes,
)

DATA = noise(4 * MIB)
PATCH = noise(4 * KIB, 1)


@pytest.fixture
def drive(host):
    return host.memory / "drive"


@pytest.fixture
def pool(drive, start_daemon):
    """A daemon that has the store "pool"."""
    daemon = start_daemon(*KEEP)
    store_on_file(daemon, drive)
    return daemon


def filled(daemon, name="a"):
    uuid = volume(daemon, name)
    put(daemon, uuid, DATA)
    return uuid


def image_device(daemon, path, name="image"):
    path.write_bytes(DATA)
    return serve(daemon, "aio", path, name, readonly=True)


# ---- Names and listings ----


def test_listings_have_spdks_fields(pool):
    uuid = filled(pool)
    snap = snapshot(pool, "pool/a", "s")
    thick = volume(pool, "thick", 3, thin=False)
    store = stores(pool)["pool"]
    assert store["total_data_clusters"] - store["free_clusters"] == 4 + 3
    assert (store["base_bdev"], store["block_size"], store["cluster_size"]) == ("drive", 512, MIB)

    disk = listing(pool, "pool/a")
    assert (disk["name"], disk["uuid"], disk["aliases"]) == (uuid, uuid, ["pool/a"])
    assert disk["product_name"] == "Logical Volume"
    common = {"lvol_store_uuid": store["uuid"], "base_bdev": "drive", "esnap_clone": False}
    assert disk["driver_specific"]["lvol"] == common | {
        "thin_provision": True,
        "num_allocated_clusters": 0,
        "snapshot": False,
        "clone": True,
        "base_snapshot": "s",
    }
    of_snapshot = listing(pool, snap)["driver_specific"]["lvol"]
    assert (of_snapshot["snapshot"], of_snapshot["clones"]) == (True, ["a"])
    assert of_snapshot["num_allocated_clusters"] == 4

    listed = volumes(pool)["pool/thick"]
    assert (listed["uuid"], listed["lvs"]) == (thick, {"name": "pool", "uuid": store["uuid"]})
    assert not any(listed[f"is_{x}"] for x in ["thin_provisioned", "snapshot", "clone", "degraded"])


def test_sizes_are_rounded_up_to_clusters(daemon):
    daemon.rpc("bdev_lvol_create_lvstore", bdev_name=daemon.malloc("ram", 64), lvs_name="pool")
    assert listing(daemon, volume(daemon, "a", 5))["num_blocks"] == 8 * MIB // 512


def test_the_calls_of_cinders_driver(pool):
    """It gives sizes in bytes, and inflates whatever depends on a snapshot, even another one."""
    store = stores(pool)["pool"]["uuid"]
    uuid = pool.rpc("bdev_lvol_create", uuid=store, lvol_name="a", size=4 * MIB)
    put(pool, uuid, DATA)
    first, _ = (snapshot(pool, uuid, name) for name in ["s0", "s1"])
    copy = clone(pool, first, "b")
    for name in listing(pool, first)["driver_specific"]["lvol"]["clones"]:
        pool.rpc("bdev_lvol_inflate", name=f"pool/{name}")
    assert "clones" not in listing(pool, first)["driver_specific"]["lvol"]
    pool.rpc("bdev_lvol_delete", name=first)
    for _ in range(2):
        pool.rpc("bdev_lvol_inflate", name=uuid)
    pool.rpc("bdev_lvol_resize", name=copy, size=5 * MIB)
    assert [get(pool, name) for name in (uuid, "pool/s1")] == [DATA, DATA]
    assert get(pool, copy) == DATA + bytes(MIB)


def test_mistakes_are_named_and_change_nothing(pool):
    volume(pool, "a")
    snapshot(pool, "pool/a", "s")
    pool.malloc("ram")
    before = volumes(pool), stores(pool)
    new = {"lvs_name": "pool", "lvol_name": "b", "size_in_mib": 1}
    store = {"bdev_name": "ram", "lvs_name": "new"}
    group = {"lvol_names": ["pool/a", "pool/a"], "snapshot_names": ["x", "y"]}
    invalid = -32602
    for method, params, code in [
        ("create", new | {"lvol_name": "a"}, -errno.EEXIST),
        ("create", new | {"lvol_name": "x/y"}, invalid),
        ("create", new | {"lvol_name": "x" * 64}, invalid),
        ("create", new | {"lvs_name": "none"}, -errno.ENODEV),
        ("create", new | {"size_in_mib": 1000}, -errno.ENOSPC),
        ("create", new | {"size_in_mib": 1 << 42, "thin_provision": True}, invalid),
        ("create", {"lvol_name": "b", "size_in_mib": 1}, invalid),
        ("create", new | {"size": MIB}, invalid),
        ("resize", {"name": "pool/a"}, invalid),
        ("create_lvstore", store | {"lvs_name": "pool"}, -errno.EEXIST),
        ("create_lvstore", store | {"cluster_sz": 12345}, invalid),
        ("create_lvstore", store | {"bdev_name": "drive", "force": True}, -errno.EBUSY),
        ("snapshot", {"lvol_name": "pool/a", "snapshot_name": "s"}, -errno.EEXIST),
        ("snapshot", {"lvol_name": "ram", "snapshot_name": "t"}, -errno.ENODEV),
        ("snapshot_group", group, invalid),
        ("snapshot_group", group | {"snapshot_names": ["x"]}, invalid),
        ("rename", {"old_name": "pool/a", "new_name": "s"}, -errno.EEXIST),
        ("resize", {"name": "pool/a", "size_in_mib": 1}, invalid),
        ("delete", {"name": "pool/none"}, -errno.ENODEV),
        ("get_lvols", {"lvs_name": "none"}, -errno.ENODEV),
        ("check_shallow_copy", {"operation_id": 99}, -errno.ENODEV),
    ]:
        error = pool.error(f"bdev_lvol_{method}", **params)
        assert error.code == code and error.message.endswith("."), error
    assert (volumes(pool), stores(pool)) == before


def test_messages_name_a_volume_by_its_alias_and_its_user_by_its_controller(pool):
    volume(pool, "a")
    snapshot(pool, "pool/a", "s")
    pool.controller("vm7", "pool/a")
    revert = {"lvol_name": "pool/a", "snapshot_name": "pool/s"}
    used = "'pool/a' is in use by .* for 'vm7"
    for method, params, expected in [
        ("bdev_lvol_clone", {"snapshot_name": "s", "clone_name": "b"}, "as in 'pool/s'"),
        ("bdev_lvol_revert", revert, used),
        ("bdev_lvol_delete", {"name": "pool/a"}, used),
        ("bdev_wipe", {"name": "pool/a"}, used),
        ("bdev_wipe", {"name": "pool/s"}, "'pool/s' is read-only"),
        ("bdev_split_create", {"base_bdev": "pool/a", "split_count": 2}, "'pool/a' is in use"),
    ]:
        assert re.search(expected, pool.error(method, **params).message)
    inflation = pool.rpc("bdev_lvol_inflate", name="pool/a", background=True)
    assert jobs.finish(pool, inflation)["alias"] == "pool/a"


def identity(vm):
    return vm.command("12 01 80 00ff 00", data_in=255).check().data, scsi.designator(vm)


def test_the_serial_number_and_wwn_outlast_every_change(pool):
    pool.controller("vm", volume(pool, "a"))
    with visit(pool, "vm") as vm:
        first = identity(vm)
    pool.controller("other", clone(pool, snapshot(pool, "pool/a", "s"), "b"))
    pool.rpc("bdev_lvol_rename", old_name="pool/a", new_name="c")
    pool.rpc("bdev_lvol_rename_lvstore", old_name="pool", new_name="tank")
    scsi.remove_disk(pool, "vm", 0)
    pool.rpc("bdev_lvol_revert", lvol_name="tank/c", snapshot_name="tank/s")
    scsi.add_disk(pool, "vm", 0, "tank/c")
    pool.restart(kill=True)
    assert set(volumes(pool)) == {"tank/b", "tank/c", "tank/s"}
    with visit(pool, "vm") as vm, visit(pool, "other") as other:
        assert identity(vm) == first
        assert not set(identity(other)) & set(first)


# ---- Refusals ----


def write_file_system(path):
    storage.run("mkfs.ext4", "-q", path)


def write_partition_table(path):
    storage.overwrite(path, 446, struct.pack("<4xB3xII48x2s", 0x83, 2048, 4096, b"\x55\xaa"))


def write_lvm_label(path):
    storage.overwrite(path, 512, b"LABELONE" + struct.pack("<Q4xI", 1, 32) + b"LVM2 001")


def write_spdk_store(path):
    storage.overwrite(path, 0, b"SPDKBLOB")


@pytest.mark.parametrize(
    ("prepare", "named"),
    [
        (write_file_system, "a file system (ext4)"),
        (write_partition_table, "a partition table (dos)"),
        (write_lvm_label, "LVM2_member"),
        (write_spdk_store, "an SPDK volume store"),
    ],
)
def test_a_device_that_holds_something_needs_force(drive, daemon, prepare, named):
    prepare(image(drive, 32))
    before = drive.read_bytes()
    serve(daemon, "aio", drive, "drive")
    daemon.rpc("bdev_wait_for_examine")
    assert named in refusal(make_store, daemon, "drive")
    assert (drive.read_bytes(), stores(daemon)) == (before, {})
    warning, is_spdks = "holds an SPDK volume store", prepare is write_spdk_store
    wait_until(lambda: (warning in daemon.log()) == is_spdks, "the log to warn of SPDK's alone")
    make_store(daemon, "drive", force=True)
    assert get(daemon, volume(daemon, "a", 8)) == bytes(8 * MIB)


@pytest.mark.parametrize("what", ["volume", "store"])
def test_what_a_controller_uses_is_deleted_only_by_force(pool, what):
    volume(pool, "a")
    method, params = {
        "volume": ("bdev_lvol_delete", {"name": "pool/a"}),
        "store": ("bdev_lvol_delete_lvstore", {"lvs_name": "pool"}),
    }[what]
    with attach(pool, pool.malloc("ram"), "pool/a") as vm:
        error = pool.error(method, **params)
        assert error.code == -errno.EBUSY and "'pool/a' is in use" in error.message
        vm.write(0, PATCH, target=1)
        pool.rpc(method, **params, force=True)
        assert not vm.submit_read(0, 1, target=1).wait().ok
    pool.restart(kill=True)
    assert (volumes(pool), controllers(pool)["vm-ram"]["state"]) == ({}, "online")
    assert list(stores(pool)) == ["pool"] * (what == "volume")


# ---- Data ----


@pytest.mark.parametrize("method", ["none", "unmap", "write_zeroes"])
def test_no_volume_shows_data_that_it_did_not_write(drive, daemon, method):
    drive.write_bytes(b"\xee" * 16 * MIB)
    store_on_file(daemon, drive, mib=16, clear_method=method)
    mib = stores(daemon)["pool"]["free_clusters"]
    expected = (bytes(512) + b"\1" * 512 + bytes(CLUSTER - 1024)) * mib
    for thin in True, False:
        with passing_vm(daemon, volume(daemon, "a", mib, thin=thin, clear_method=method)) as vm:
            for cluster in range(mib):
                vm.write(cluster * CLUSTER_BLOCKS + 1, b"\1" * 512)
        assert get(daemon, "pool/a") == expected
        put(daemon, "pool/a", b"\xdd" * mib * MIB)
        daemon.rpc("bdev_lvol_delete", name="pool/a")


def test_any_snapshot_of_a_chain_can_be_deleted(pool):
    filled(pool)
    contents, now = {}, DATA
    for number in range(4):
        snapshot(pool, "pool/a", f"s{number}")
        contents[f"pool/s{number}"] = now
        now = patched(now, number * 700 * KIB, noise(MIB, number + 2))
        put(pool, "pool/a", noise(MIB, number + 2), number * 700 * KIB)
    clone(pool, "pool/s1", "b")
    contents |= {"pool/a": now, "pool/b": contents["pool/s1"]}
    for doomed in "pool/s2", "pool/s1", "pool/s0", "pool/s3", "pool/b":
        pool.rpc("bdev_lvol_delete", name=doomed)
        del contents[doomed]
        assert [name for name, data in contents.items() if get(pool, name) != data] == []
    wait_until(lambda: used_clusters(pool) == 4)
    assert_sound(pool)


def test_reverting_keeps_the_snapshots_and_frees_the_rest(pool):
    snapshot(pool, filled(pool), "old")
    put(pool, "pool/a", PATCH)
    snapshot(pool, "pool/a", "new")
    put(pool, "pool/a", PATCH, 2 * MIB)
    revert = {"lvol_name": "pool/a", "snapshot_name": "pool/old"}
    with passing_vm(pool, "pool/a"):
        assert pool.error("bdev_lvol_revert", **revert).code == -errno.EBUSY
    pool.rpc("bdev_lvol_revert", **revert)
    assert get(pool, "pool/a") == DATA
    assert get(pool, "pool/new") == patched(DATA, 0, PATCH)
    assert used_clusters(pool) == 5


@pytest.mark.threads
def test_a_group_snapshot_is_of_one_instant(pool):
    """The VM writes a counter to each disk in turn, so the second has the same, or one less."""
    names = [volume(pool, "a", 1), volume(pool, "b", 1)]
    taken, counter = [], 0
    with attach(pool, *names) as vm, pool.connect() as rpc:
        for number in range(6):
            params = {"lvol_names": names, "snapshot_names": [f"a{number}", f"b{number}"]}
            rpc.start("bdev_lvol_snapshot_group", **params)
            while not select.select([rpc.socket], [], [], 0)[0]:
                counter += 1
                for target in 0, 1:
                    vm.write(0, counter.to_bytes(512, "little"), target=target)
            taken.append(rpc.receive()["result"])
    for pair in taken:
        first, second = (int.from_bytes(get(pool, one)[:512], "little") for one in pair)
        assert first - second in (0, 1)


def test_snapshots_and_read_only_volumes_refuse_writes(pool):
    snap = snapshot(pool, filled(pool), "s")
    pool.rpc("bdev_lvol_set_read_only", name="pool/a")
    pool.controller("vm", snap, "pool/a")
    pool.restart(kill=True)
    with visit(pool, "vm", (0, 1)) as vm:
        for target in 0, 1:
            assert vm.submit_write(0, PATCH, target=target).wait().sense_code == WRITE_PROTECTED
    assert get(pool, clone(pool, "pool/a", "b")) == DATA


@pytest.mark.parametrize("method", ["inflate", "decouple_parent"])
def test_a_clone_of_an_image_is_cut_loose_under_load(host, pool, method):
    image_device(pool, host.memory / "image")
    uuid = pool.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="pool", clone_name="a")
    specific = listing(pool, uuid)["driver_specific"]["lvol"]
    assert specific["external_snapshot_name"] == listing(pool, "image")["uuid"]
    with verified_load("--rate", 2000, pool.controller("vm", uuid)) as load:
        assert pool.rpc(f"bdev_lvol_{method}", name="pool/a") is True
        pool.rpc("bdev_aio_delete", name="image")
        wait_served(pool, uuid, load)
        assert load.finish()["total"]["verified_reads"]
    listed = volumes(pool)["pool/a"]
    assert (listed["is_esnap_clone"], listed["is_thin_provisioned"]) == (False, method != "inflate")
    scsi.remove_disk(pool, "vm", 0)
    assert get(pool, uuid)[MIB:] == DATA[MIB:]


def test_a_stop_ends_an_inflation_and_another_goes_on(host, pool):
    image_device(pool, host.memory / "image")
    volume(pool, "a", 8)
    pool.rpc("bdev_lvol_set_parent_bdev", lvol_name="pool/a", parent_name="image")
    with pool.connect() as rpc:
        rpc.start("bdev_lvol_inflate", name="pool/a", mbytes_per_sec=1)
        wait_until(lambda: pool.rpc("job_get_jobs"))
        pool.restart()
    assert volumes(pool)["pool/a"]["is_esnap_clone"]
    jobs.finish(pool, int(pool.cli("bdev_lvol_inflate", "pool/a", "--background").stdout))
    assert not volumes(pool)["pool/a"]["is_esnap_clone"]
    assert get(pool, "pool/a") == DATA + bytes(4 * MIB)


def test_a_chain_is_rebuilt_by_shallow_copies(pool):
    """As Longhorn does it. The zeroes must hide the new parent's data."""
    snapshot(pool, filled(pool), "s0")
    with attach(pool, "pool/a") as vm:
        vm.write(8, PATCH)
        unmap(vm, 2 * CLUSTER_BLOCKS, CLUSTER_BLOCKS).check()
    snapshot(pool, "pool/a", "s1")
    copy = {"src_lvol_name": "pool/s1", "dst_bdev_name": volume(pool, "b")}
    writable = copy | {"src_lvol_name": "pool/a"}
    assert pool.error("bdev_lvol_start_shallow_copy", **writable).code == -errno.EPERM
    started = pool.rpc("bdev_lvol_start_shallow_copy", **copy)
    wait_until(
        lambda: pool.rpc("bdev_lvol_check_shallow_copy", **started)["state"] != "in progress"
    )
    status = pool.rpc("bdev_lvol_check_shallow_copy", **started)
    assert status == {"state": "complete", "copied_clusters": 2, "total_clusters": 2}
    assert get(pool, "pool/b")[MIB:] == bytes(3 * MIB)
    pool.rpc("bdev_lvol_set_parent", lvol_name="pool/b", parent_name="pool/s0")
    assert get(pool, "pool/b") == patched(patched(DATA, 4096, PATCH), 2 * MIB, bytes(MIB))


def test_a_shallow_copy_fails_if_its_source_loses_its_parent(pool):
    """It would lack that parent's data in the clusters that it has passed."""

    def status():
        return pool.rpc("bdev_lvol_check_shallow_copy", **started)

    snapshot(pool, volume(pool, "a", 24), "s0")
    put(pool, "pool/a", bytes([1]) * 24 * MIB)
    snapshot(pool, "pool/a", "s1")
    pool.malloc("copy", 24)
    limit(pool, "copy", w_mbytes_per_sec=1)
    started = pool.rpc(
        "bdev_lvol_start_shallow_copy", src_lvol_name="pool/s1", dst_bdev_name="copy"
    )
    pool.rpc("bdev_lvol_delete", name="pool/s0")
    limit(pool, "copy", w_mbytes_per_sec=0)
    wait_until(lambda: status()["state"] != "in progress")
    assert "parent" in status().get("error", "")


# ---- Commands ----


def test_scsi_commands_work_over_a_snapshot(pool):
    snapshot(pool, filled(pool), "s")
    other = volume(pool, "b")
    old, block = DATA[512:1024], PATCH[:512]
    with attach(pool, "pool/a", other) as vm:
        scsi.compare_and_write(vm, 1, old, block).wait().check()
        assert scsi.compare_and_write(vm, 1, old, block).wait().sense_code == scsi.MISCOMPARE
        scsi.write_same(vm, CLUSTER_BLOCKS - 3, 7, block).wait().check()
        scsi.orwrite(vm, 3000, b"\xff" * 512).wait().check()
        storage.write_zeroes(vm, 5000, 3).check()
        vm.write(6000, block, flags=storage.FUA)
        source, destination = (scsi.designator(vm, target=target) for target in (0, 1))
        scsi.copy(vm, source, 0, destination, 0, 4 * CLUSTER_BLOCKS).wait().check()
        scsi.reserve_out(vm, scsi.REGISTER, new_key=1).wait().check()
        scsi.reserve_out(vm, scsi.RESERVE, key=1, kind=1).wait().check()
        with attach(pool, pool.malloc("ram"), "pool/a") as stranger:
            assert scsi.is_fenced(stranger, target=1)
        expected = DATA
        for lba, data in [
            (1, block),
            (CLUSTER_BLOCKS - 3, block * 7),
            (3000, b"\xff" * 512),
            (5000, bytes(1536)),
            (6000, block),
        ]:
            expected = patched(expected, lba * 512, data)
        for target in 0, 1:
            read = (vm.read(n * CLUSTER_BLOCKS, CLUSTER_BLOCKS, target=target) for n in range(4))
            assert b"".join(read) == expected
    assert get(pool, "pool/s") == DATA


def mapped_ranges(vm):
    """As (start, end) in blocks."""
    ranges, lba = [], 0
    while lba < vm.capacity()[0]:
        nblocks, mapped = first_extent(vm, lba)
        if mapped:
            start = ranges.pop()[0] if ranges and ranges[-1][1] == lba else lba
            ranges.append((start, lba + nblocks))
        lba += nblocks
    return ranges


def test_unmapping_frees_space_and_lba_status_is_true(pool):
    unit = stores(pool)["pool"]["subcluster_size"] // 512
    inherited, own = (CLUSTER_BLOCKS, 2 * CLUSTER_BLOCKS), (5 * unit, 6 * unit)
    with attach(pool, volume(pool, "a")) as vm:
        assert mapped_ranges(vm) == []
        vm.write(CLUSTER_BLOCKS, DATA[:CLUSTER])
        snapshot(pool, "pool/a", "s")
        vm.write(5 * unit + 1, PATCH)
        vm.write(CLUSTER_BLOCKS, PATCH)
        assert (mapped_ranges(vm), used_clusters(pool)) == ([own, inherited], 3)

        unmap(vm, CLUSTER_BLOCKS, CLUSTER_BLOCKS).check()
        assert vm.read(CLUSTER_BLOCKS, CLUSTER_BLOCKS) == bytes(CLUSTER)
        assert mapped_ranges(vm) == [own]
        storage.write_zeroes(vm, 0, CLUSTER_BLOCKS, may_unmap=True).check()
        assert mapped_ranges(vm) == []
        wait_until(lambda: used_clusters(pool) == 1)
    assert get(pool, "pool/s")[CLUSTER : 2 * CLUSTER] == DATA[:CLUSTER]


def test_blk_discards_zeroes_and_grows(pool):
    with BlkFrontend(blk_controller(pool, filled(pool))) as vm:
        vm.clear(BlkType.DISCARD, [(0, CLUSTER_BLOCKS)]).check()
        vm.clear(BlkType.WRITE_ZEROES, [(CLUSTER_BLOCKS, 3)]).check()
        vm.flush()
        assert vm.read(CLUSTER_BLOCKS - 1, 5) == bytes(2048) + DATA[MIB + 1536 : MIB + 2048]
        wait_until(lambda: used_clusters(pool) == 3)
        pool.rpc("bdev_lvol_resize", name="pool/a", size_in_mib=9)
        assert vm.wait_config_change().sectors == 9 * CLUSTER_BLOCKS
        vm.write(9 * CLUSTER_BLOCKS - 8, PATCH)


def test_a_scsi_guest_is_told_that_its_volume_has_grown(pool):
    with attach(pool, filled(pool)) as vm:
        snapshot(pool, "pool/a", "s")
        pool.rpc("bdev_lvol_resize", name="pool/a", size_in_mib=6)
        assert vm.clear_unit_attentions() == [(6, 0x2A, 9)]
        assert vm.capacity() == (6 * CLUSTER_BLOCKS, 512)
        assert vm.read(4 * CLUSTER_BLOCKS - 1, 2) == DATA[-512:] + bytes(512)


def test_a_first_write_after_a_snapshot_writes_at_most_80_kib(drive, daemon):
    store_on_file(daemon, drive, cluster_sz=4 * MIB)
    snapshot(daemon, filled(daemon), "s")
    with attach(daemon, "pool/a") as vm:
        before = iostat(daemon, "drive")["bytes_written"]
        vm.write(800, PATCH)
        assert 4 * KIB < iostat(daemon, "drive")["bytes_written"] - before <= 80 * KIB


# ---- Space ----


@pytest.mark.threads
@pytest.mark.parametrize("cure", ["delete", "trim", "grow"])
def test_a_full_store_holds_writes_until_there_is_room(drive, pool, cure):
    thin, thick = volume(pool, "thin", 100), volume(pool, "thick", 1, thin=False)
    volume(pool, "ballast", stores(pool)["pool"]["free_clusters"] - 2, thin=False)
    with attach(pool, thin, thick) as vm:
        for cluster in range(2):
            vm.write(cluster * CLUSTER_BLOCKS, PATCH)
        assert stores(pool)["pool"]["state"] == "full"
        pool.rpc("bdev_set_full_timeout", name="pool/thin", timeout_sec=0)
        assert vm.submit_write(9 * CLUSTER_BLOCKS, PATCH).wait().sense_code == NO_SPACE
        pool.rpc("bdev_set_full_timeout", name="pool/thin", timeout_sec=-1)

        waiting = vm.submit_write(9 * CLUSTER_BLOCKS, PATCH)
        wait_until(lambda: listing(pool, thin)["state"] == "full")
        vm.write(1000, PATCH)
        vm.write(0, DATA[:CLUSTER], target=1)
        assert not waiting.done()
        if cure == "delete":
            pool.rpc("bdev_lvol_delete", name="pool/ballast")
        elif cure == "trim":
            unmap(vm, CLUSTER_BLOCKS, CLUSTER_BLOCKS).check()
        else:
            os.truncate(drive, 80 * MIB)
            pool.rpc("bdev_uring_rescan", name="drive")
        waiting.wait().check()
        assert vm.read(9 * CLUSTER_BLOCKS, 8) == PATCH
    assert_sound(pool)


def test_use_is_shown_and_warned_of(pool):
    uuid = filled(pool)
    snap = snapshot(pool, uuid, "s")
    put(pool, uuid, PATCH)
    pool.controller("vm", uuid)
    assert stores(pool)["pool"]["state"] == "online" and "% full" not in pool.log()
    pool.rpc("bdev_lvol_set_threshold", lvs_name="pool", warn_percent=5)
    pool.restart(kill=True)
    wait_until(lambda: "pool: this volume store is 8% full" in pool.log())

    lines = [" ".join(line.split()) for line in pool.cli("bdev_lvol_list").stdout.splitlines()]
    assert re.fullmatch(r"pool on drive: 5.00MiB of \S+ used, 4.00MiB promised", lines[0])
    assert {"a thin 4.00MiB 1.00MiB s", "s snapshot 4.00MiB 4.00MiB"} <= set(lines)
    screen = " ".join(top(pool, "--view", "volumes").split())
    assert "store pool: nearly_full: " in screen
    assert re.search(r"a 4.00MiB 1.00MiB .* thin s 4.00MiB 4.00MiB .* snapshot", screen)
    assert "\n  pool/a " in top(pool)
    assert "thin from s, 1.00MiB of its own" in top(pool, "--disk", "pool/a")
    with exporter(pool) as url:
        metrics = scrape(url)
    check_with_promtool(metrics)
    assert value(metrics, "vscsi_store_used_bytes", store="pool") == 5 * MIB
    assert value(metrics, "vscsi_store_state", store="pool", state="nearly_full") == 1
    assert value(metrics, "vscsi_volume_used_bytes", volume="a", disk=uuid) == MIB
    assert value(metrics, "vscsi_volume_used_bytes", kind="snapshot", disk=snap) == 4 * MIB


# ---- Checking ----


def test_the_check_reports_damage_and_changes_nothing(drive, pool):
    filled(pool)
    assert "errors: 0, warnings: 0" in pool.cli("bdev_lvol_check_lvstore", "-l", "pool").stdout
    pool.rpc("bdev_lvol_close_lvstore", lvs_name="pool")
    first_entry = re.compile(b"VCAT.{24}\0{4}", re.DOTALL)
    first, second = (copy.start() for copy in first_entry.finditer(drive.read_bytes()))
    for place, status, severity in (first, 0, "warning: "), (second, 1, "error: "):
        storage.overwrite(drive, place + 100, b"damage")
        before = drive.read_bytes()
        done = pool.cli("bdev_lvol_check_lvstore", "-b", "drive", check=False)
        assert (done.returncode, severity in done.stdout) == (status, True), done
        assert drive.read_bytes() == before


def lose_map_sector(drive, number):
    header = b"VMAP.{24}" + re.escape(number.to_bytes(4, "little"))
    for copy in re.finditer(header, drive.read_bytes(), re.DOTALL):
        storage.overwrite(drive, copy.start() + 100, b"damage")


def test_a_lost_map_sector_withholds_only_the_volumes_in_it(drive, pool):
    filled(pool)
    pool.rpc("bdev_lvol_create", lvs_name="pool", lvol_name="empty", size_in_mib=1)
    lose_map_sector(drive, 0)
    pool.cli("bdev_lvol_repair_lvstore", "-l", "pool")
    assert pool.rpc("bdev_lvol_check_lvstore", lvs_name="pool")["findings"] == []
    pool.rpc("bdev_lvol_close_lvstore", lvs_name="pool")
    lose_map_sector(drive, 0)
    pool.rpc("bdev_lvol_open_lvstore", bdev_name="drive", lvs_name="pool")
    pool.restart()
    assert "Part of its map is lost" in pool.cli("bdev_lvol_list").stdout
    assert [volume["is_degraded"] for volume in pool.rpc("bdev_lvol_get_lvols")] == [True, False]
    pool.rpc("bdev_lvol_snapshot", lvol_name="pool/empty", snapshot_name="s")
    pool.rpc("bdev_lvol_delete", name="pool/a")
    assert "errors: 0, warnings: 0" in pool.cli("bdev_lvol_check_lvstore", "-l", "pool").stdout


def test_a_store_with_a_map_sector_and_its_partner_lost_opens_only_for_salvage(drive, pool):
    filled(pool)
    pool.rpc("bdev_lvol_close_lvstore", lvs_name="pool")
    lose_map_sector(drive, 1)
    lose_map_sector(drive, 9)
    before, params = drive.read_bytes(), {"bdev_name": "drive", "lvs_name": "pool"}
    assert "salvage" in pool.error("bdev_lvol_open_lvstore", **params).message
    pool.rpc("bdev_lvol_open_lvstore", **params, salvage=True)
    pool.restart()
    assert get(pool, "pool/a") == DATA
    assert pool.error("bdev_lvol_delete", name="pool/a").code == -errno.EROFS
    assert drive.read_bytes() == before

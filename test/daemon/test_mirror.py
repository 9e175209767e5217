"""Mirrors: the operator's calls, the kept configuration, real kills, and the stored bytes."""

import os
import random
import struct
import sys
import time
import uuid

import pytest
from support.calls import iostat
from support.daemon import RPC_PY, wait_until
from support.frontend import wait_all
from support.jobs import ended, finish, job
from support.kept import KEEP, kept_calls, troubles, visit, wait_for_troubles
from support.mirrors import add_member, details, members, mirror, wait_whole
from support.monitors import Terminal, exporter, scrape, top, value
from support.perf import verified_load
from support.storage import (
    KIB,
    MIB,
    allocated_bytes,
    array,
    attach,
    content,
    faulty,
    image,
    listing,
    noise,
    overwrite,
    refusal,
    serve,
    unmap,
)
from support.vhost import SOAK, wait_served
from support.volumes import assert_sound, get, make_store, put, snapshot, used_clusters, volume

pytestmark = pytest.mark.threads

DATA = noise(2 * MIB)


def serve_files(daemon, names, mib=5):
    return [serve(daemon, "uring", daemon.image(name, mib), name) for name in names]


def data_of(daemon, name, start=MIB):
    return (daemon.dir / name).read_bytes()[start:]


def inject(daemon, name, io_type, error_type="failure", num=1_000_000):
    params = {"name": name, "io_type": io_type, "error_type": error_type, "num": num}
    daemon.rpc("bdev_error_inject_error", **params)


def kept_mirror(daemon):
    (call,) = (call for call in kept_calls(daemon) if call["method"] == "bdev_raid_create")
    return call["params"]


def restart_without(daemon, *absent):
    daemon.kill()
    for path in daemon.dir.glob("*.away"):
        path.rename(path.with_suffix(""))
    for name in absent:
        (daemon.dir / name).rename(daemon.dir / f"{name}.away")
    daemon.start()


@pytest.fixture
def kept(start_daemon):
    """The controller `vm` has a mirror of the files a and b, which starts with DATA."""
    daemon = start_daemon(*KEEP)
    daemon.controller("vm", mirror(daemon, serve_files(daemon, "ab")))
    with visit(daemon, "vm") as vm:
        vm.write(0, DATA)
    return daemon


# ---- Serving ----


def test_every_member_has_all_the_data_and_reads_spread(daemon):
    with attach(daemon, mirror(daemon, serve_files(daemon, "abc"))) as vm:
        assert vm.capacity() == (4 * 2048, 512)
        sizes = [512, 4 * KIB, 20 * KIB, 128 * KIB, MIB]
        model = bytearray(4 * MIB)
        for turn, size in enumerate(sizes):
            vm.write(turn, DATA[turn : turn + size])
            model[turn * 512 : turn * 512 + size] = DATA[turn : turn + size]
        unmap(vm, 8, 64).check()
        model[4 * KIB : 36 * KIB] = bytes(32 * KIB)
        before = [iostat(daemon, name)["num_read_ops"] for name in "abc"]
        for size in sizes[:3] * 3:
            assert vm.read(3, size // 512) == model[1536 : 1536 + size]
        assert [iostat(daemon, name)["num_read_ops"] - 3 for name in "abc"] == before
    assert all(data_of(daemon, name) == model for name in "abc")


def test_a_member_that_hangs_with_every_buffer_costs_no_error(daemon):
    a, b = serve_files(daemon, "ab")
    with attach(daemon, mirror(daemon, [faulty(daemon, a), b]), ring_size=1024) as vm:
        vm.write(0, DATA[:MIB])
        inject(daemon, "EE_a", "all", "pending")
        daemon.rpc("bdev_raid_set_options", member_timeout_ms=100)
        writes = [vm.submit_write(n, DATA[MIB + 512 * n :][:512]) for n in range(300)]
        assert all(reply.ok for reply in wait_all(writes))
        daemon.rpc("bdev_raid_set_options", member_timeout_ms=15000)
        assert listing(daemon, "mirror")["state"] == "degraded"
        assert "old requests" in refusal(add_member, daemon, "EE_a")
        vm.write(0, DATA)
        inject(daemon, "EE_a", "clear")
        wait_whole(daemon)
    assert data_of(daemon, "a") == data_of(daemon, "b") == DATA + bytes(2 * MIB)


def test_a_member_is_replaced_under_load_at_a_set_rate(start_daemon):
    daemon = start_daemon(*KEEP)
    socket = daemon.controller("vm", mirror(daemon, serve_files(daemon, "ab", 33)))
    (new,) = serve_files(daemon, "c", 33)
    with visit(daemon, "vm") as vm:
        for lba in range(0, 8 * 4096, 4096):
            vm.write(lba, DATA)
    daemon.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=1)
    with verified_load("--queues", 2, socket) as load:
        add_member(daemon, new)
        process = details(daemon)["process"]
        assert (process["type"], process["target"]) == ("rebuild", "c")
        assert job(daemon, process["job"])["mbytes_per_sec"] == 1
        wait_until(lambda: job(daemon, process["job"])["done_bytes"] > MIB)
        daemon.rpc("bdev_raid_remove_base_bdev", name="a")  # which it is being copied from
        assert "only member" in daemon.error("bdev_raid_remove_base_bdev", name="b").message
        daemon.rpc("job_cancel", id=process["job"])
        assert ended(daemon, process["job"])["state"] == "cancelled"
        assert 0 < details(daemon)["base_bdevs_list"][2]["behind_bytes"] < 32 * MIB
        daemon.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=500)
        add_member(daemon, new)
        wait_whole(daemon)
        wait_served(daemon, "mirror", load)
        load.finish()
    assert members(daemon) == {None: "removed", "b": "in_sync", "c": "in_sync"}
    assert kept_mirror(daemon)["base_bdevs"] == ["b", "c"]
    assert data_of(daemon, "b") == data_of(daemon, "c")
    assert allocated_bytes(daemon.dir / "c") < 18 * MIB
    daemon.restart()
    assert troubles(daemon) == {}


def test_a_typed_command_that_adds_a_member_follows_its_rebuild(daemon):
    a, b = serve_files(daemon, "ab")
    put(daemon, mirror(daemon, [faulty(daemon, a)]), DATA)
    inject(daemon, "EE_a", "read", "pending")
    command = f"{sys.executable} {RPC_PY} -s {daemon.rpc_socket} bdev_raid_add_base_bdev mirror {b}"
    with Terminal(daemon.dir, "bash", "--norc", "-i") as terminal:
        terminal.press(command, "Enter")
        terminal.wait_for(r"^job 1 \[.* rebuild mirror to b")
        assert details(daemon)["base_bdevs_list"][1]["job"] == 1
        inject(daemon, "EE_a", "clear")
        terminal.wait_for(r"^job 1 \[#{20}\] 100%")


def test_a_scrub_reports_and_repairs(kept):
    overwrite(kept.dir / "b", MIB + 5 * 512, b"rot")
    finish(kept, kept.rpc("bdev_raid_scrub", name="mirror"))
    assert details(kept)["scrub"]["differences"] == [{"lba": 5, "num_blocks": 1}]
    assert "differ" in listing(kept, "mirror")["reason"]
    finish(kept, kept.rpc("bdev_raid_scrub", name="mirror", repair=True))
    assert troubles(kept) == {}
    assert data_of(kept, "a") == data_of(kept, "b")


def test_protected_members_and_a_failed_read(daemon):
    for name in "ab":
        daemon.malloc(name, 4, md_size=8, dif_type=1)
    with attach(daemon, mirror(daemon, [faulty(daemon, "a"), "b"])) as vm:
        vm.write(0, DATA[:4096])
        inject(daemon, "EE_a", "read", num=1)
        assert vm.read(0, 8) == vm.read(0, 8) == DATA[:4096]
    wait_until(lambda: details(daemon)["base_bdevs_list"][0]["repaired_blocks"] == 8)


def test_refusals_change_nothing(kept):
    small, used, first, second = *serve_files(kept, "s", 2), *serve_files(kept, "uxy")
    overwrite(kept.dir / used, 0, b"data")
    array(kept, [first, second])
    kept.rpc("bdev_split_create", base_bdev=mirror(kept, [kept.malloc("m")], "ram"), split_count=1)
    before = kept.save_config()
    for member, words in [
        (small, "too small"),
        (used, "holds other data"),
        (first, "in use"),
        ("a", "already"),
        ("mirror", "depends on"),
        ("nothing", "no block device"),
    ]:
        assert words in refusal(add_member, kept, member)
    assert "depends on" in refusal(add_member, kept, "ramp0", "ram")
    assert "no redundancy" in refusal(add_member, kept, used, "array")
    assert "not a member" in refusal(kept.rpc, "bdev_raid_remove_base_bdev", name=first)
    assert "nothing to compare" in refusal(kept.rpc, "bdev_raid_scrub", name="ram")
    assert "holds data" in refusal(mirror, kept, [small, used], "new")
    assert "named twice" in refusal(mirror, kept, [small, small], "new")
    assert "1 to 8" in refusal(mirror, kept, [small] * 9, "new")
    assert "no block device" in refusal(mirror, kept, [small, "nothing"], "new")
    assert kept.save_config() == before
    assert not any(data_of(kept, small, 0))


def test_members_are_kept_from_other_arrays_until_they_are_freed(kept):
    kept.rpc("bdev_raid_delete", name="mirror")
    assert "label of a mirror" in refusal(array, kept, ["a", "b"], labels="none")
    assert "label of a mirror" in refusal(mirror, kept, ["a", "b"], labels="none")
    with attach(kept, mirror(kept, ["b", "a"], "again")) as vm:
        assert vm.read(0, 4096) == DATA
    kept.rpc("bdev_raid_delete", name="again", clear_sb=True)
    assert not list((kept.state_dir / "mirrors").iterdir())
    array(kept, ["a", "b"])


def test_top_and_the_exporter_show_a_degraded_mirror(kept):
    kept.rpc("bdev_uring_delete", name="a")
    assert "'a' is missing" in top(kept)
    with exporter(kept) as url:
        assert value(scrape(url), "vscsi_disk_state", disk="mirror", state="degraded") == 1


# ---- Stacks. test_crypto_stacks.py has those with encryption. ----


def test_volumes_on_a_mirror_start_degraded(start_daemon):
    daemon = start_daemon(*KEEP)
    make_store(daemon, mirror(daemon, serve_files(daemon, "ab", 64)))
    volume(daemon, "web", 2)
    put(daemon, "pool/web", DATA)
    restart_without(daemon, "a")
    daemon.rpc("bdev_wait_for_examine")
    assert listing(daemon, "pool/web")["state"] == "degraded"
    snapshot(daemon, "pool/web", "before")
    put(daemon, "pool/web", bytes(512))
    restart_without(daemon)
    wait_whole(daemon)
    daemon.rpc("bdev_raid_remove_base_bdev", name="b")
    restart_without(daemon)
    daemon.rpc("bdev_wait_for_examine")
    assert (get(daemon, "pool/before"), get(daemon, "pool/web")) == (DATA, bytes(512) + DATA[512:])
    assert_sound(daemon)


def test_a_mirror_of_volumes_outlives_a_store(start_daemon):
    daemon = start_daemon(*KEEP)
    for name in serve_files(daemon, "ab", 64):
        make_store(daemon, name, f"pool-{name}")
        volume(daemon, "half", 33, f"pool-{name}")
    put(daemon, mirror(daemon, ["pool-a/half", "pool-b/half"]), DATA)
    restart_without(daemon, "a")
    put(daemon, "mirror", DATA, 2 * MIB)
    restart_without(daemon)
    wait_whole(daemon)
    assert used_clusters(daemon, "pool-a") == used_clusters(daemon, "pool-b") == 5
    restart_without(daemon, "b")
    assert get(daemon, "mirror")[: 4 * MIB] == DATA + DATA


def test_a_member_and_then_the_whole_mirror_are_moved(kept):
    first, second = serve_files(kept, "cd")
    with verified_load(kept.socket("vm")) as load:
        finish(kept, kept.rpc("bdev_move_start", name="a", destination=first))
        wait_served(kept, "mirror", load)
        load.finish()
    kept.restart(kill=True)
    wait_whole(kept)
    assert members(kept) == {"c": "in_sync", "b": "in_sync"}
    assert data_of(kept, "b") == data_of(kept, "c")
    finish(kept, kept.rpc("bdev_move_start", name="mirror", destination=second))
    assert data_of(kept, "d", 0)[: 4 * MIB] == data_of(kept, "b")


# ---- Starting ----


def test_a_degraded_start_and_the_return_of_the_member(kept):
    restart_without(kept, "a")
    assert troubles(kept) == {"a": "waiting", "mirror": "degraded"}
    with visit(kept, "vm") as vm:
        assert vm.read(0, 4096) == DATA
        vm.write(0, DATA[MIB:])
        (kept.dir / "a.away").rename(kept.dir / "a")
        wait_whole(kept)
    assert data_of(kept, "a") == data_of(kept, "b")


def test_a_stale_member_waits_for_the_other_or_for_the_operator(kept):
    restart_without(kept, "a")
    with visit(kept, "vm") as vm:
        vm.write(0, bytes(512))
    restart_without(kept, "b")
    assert troubles(kept) == {"b": "waiting", "mirror": "waiting", "vm": "waiting"}
    assert "stale" in details(kept)["reason"]

    mirror(kept, ["a", "b"], force=True)
    wait_for_troubles(kept, b="waiting", mirror="degraded")
    assert "force" not in kept_mirror(kept)
    with visit(kept, "vm") as vm:
        assert vm.read(0, 4096) == DATA
    restart_without(kept)
    wait_until(lambda: "served apart" in listing(kept, "mirror")["reason"])
    assert content(kept.dir / "b", MIB, 512) == bytes(512)


def test_deleting_a_member_keeps_the_mirror_and_its_vm(kept):
    with visit(kept, "vm") as vm:
        kept.rpc("bdev_uring_delete", name="a")
        vm.write(4096, DATA)
        assert members(kept) == {"a": "missing", "b": "in_sync"}
    assert kept_mirror(kept)["base_bdevs"] == ["b"]
    kept.restart()
    add_member(kept, serve(kept, "aio", kept.dir / "a", "renamed"))
    wait_whole(kept)
    assert members(kept) == {"renamed": "in_sync", "b": "in_sync"}
    assert data_of(kept, "a") == DATA + DATA
    for method, name in ("bdev_aio_delete", "renamed"), ("bdev_uring_delete", "b"):
        kept.rpc(method, name=name)
    assert kept.bdevs() == {}


def test_a_member_in_ram_is_rebuilt_at_each_start(kept):
    add_member(kept, kept.malloc("ram", 5))
    wait_whole(kept)
    kept.rpc("bdev_raid_remove_base_bdev", name="b")
    kept.restart(kill=True)
    wait_whole(kept)
    kept.rpc("bdev_raid_remove_base_bdev", name="a")
    with visit(kept, "vm") as vm:
        assert vm.read(0, 4096) == DATA


def test_spdks_mirror_keeps_its_layout_and_its_record_is_in_the_state_folder(new_daemon):
    daemon = new_daemon()
    for name in "ab":
        overwrite(image(daemon.dir / name, 2), 0, DATA)
    overwrite(daemon.dir / "b", 700, b"SPDK was killed during this write")
    saved = {"name": "mirror", "raid_level": "raid1", "uuid": str(uuid.UUID(int=7))}
    daemon.config = [
        ("bdev_raid_set_options", {"process_window_size_kb": 1024}),
        *(("bdev_aio_create", {"name": n, "filename": n, "block_size": 512}) for n in "ab"),
        ("bdev_raid_create", saved | {"base_bdevs": ["a", "removed_base_bdev_1", "b"]}),
    ]
    daemon.start()
    wait_whole(daemon)
    assert data_of(daemon, "a", 0) == data_of(daemon, "b", 0) == DATA
    own_config = daemon.save_config()

    restart_without(daemon, "a")
    with attach(daemon, "mirror") as vm:
        vm.write(0, bytes(512))
    restart_without(daemon, "b")
    assert troubles(daemon)["mirror"] == "waiting"
    restart_without(daemon)
    wait_whole(daemon)
    assert data_of(daemon, "a", 0) == data_of(daemon, "b", 0) == bytes(512) + DATA[512:]

    daemon.stop()
    daemon.config = own_config
    (daemon.state_dir / "mirrors").rename(daemon.state_dir / "lost")
    daemon.start()
    assert "no record" in details(daemon)["reason"]


def test_force_and_spdks_superblock_are_refused_in_a_configuration(new_daemon):
    daemon = new_daemon()
    overwrite(image(daemon.dir / "a", 2), 0, b"SPDKRAID")
    file = ("bdev_aio_create", {"name": "a", "filename": "a"})
    params = {"name": "mirror", "raid_level": "1", "base_bdevs": ["a"]}
    daemon.config = [file, ("bdev_raid_create", params | {"force": True})]
    assert "`force` is for one call" in daemon.refusal()
    daemon.config = [file, ("bdev_raid_create", params)]
    daemon.start()
    assert "SPDK RAID superblock" in details(daemon)["reason"]


@pytest.mark.soak
@pytest.mark.timeout(0 if SOAK else 300)
@pytest.mark.parametrize("labels", ["auto", "none"])
def test_kills_while_members_fail_and_are_rebuilt(start_daemon, labels):
    chance = random.Random(labels)
    daemon = start_daemon(*KEEP, "--poll-time", 100)
    names = [faulty(daemon, name) for name in serve_files(daemon, "ab", 9)]
    socket = daemon.controller("vm", mirror(daemon, names, labels=labels))
    wait_whole(daemon)
    daemon.rpc("bdev_raid_set_options", process_max_bandwidth_mb_sec=200)
    with verified_load("--reconnect", "--queues", 2, "--span", "8m", socket) as load:
        for _ in range(500 if SOAK else 6):
            wait_served(daemon, "mirror", load)
            if chance.random() < 0.5 and not details(daemon)["degraded"]:
                inject(daemon, chance.choice(names), "write")
            time.sleep(chance.uniform(0, 0.03))
            daemon.restart(kill=True)
        wait_served(daemon, "mirror", load)
        wait_whole(daemon)
        assert load.finish()["sockets"][0]["verified_reads"]
    start = MIB if labels == "auto" else 0
    assert data_of(daemon, "a", start) == data_of(daemon, "b", start)


# ---- The stored format, built here from the manual's table ----

MIRROR_ID = bytes(range(0x10, 0x20))
MIRROR_UUID = bytes(range(0x20, 0x30))
MEMBER_IDS = {"a": b"A" * 16, "b": b"B" * 16}


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def record(member_id, generation, sequence, slots, dirty=b"", missed=b"", version=1):
    body = MIRROR_ID + MIRROR_UUID + bytes(16) + member_id
    body += struct.pack("<3Q4I", generation, sequence, 8192, 512, 11, 1, len(slots))
    for slot in slots:
        body += struct.pack("<16s3Q128s", *slot)
    body = (
        body.ljust(2032, b"\0") + dirty.ljust(2048, b"\0") + (missed and missed.ljust(2048, b"\0"))
    )
    return b"VSCSMIRR" + struct.pack("<II", version, crc32c(body)) + body


def history(ids):
    """First both are in sync. Then a is dropped, and misses region 1, while region 3 is dirty."""
    before = [(ids["a"], 3, 6, 1, b"a"), (ids["b"], 3, 6, 1, b"b")]
    after = [(ids["a"], 3, 7, 2, b"a"), (ids["b"], 4, 8, 1, b"b")]
    return (3, 7, before), (4, 9, after, b"\x08", b"\x02")


def assert_catches_up_as_recorded(daemon, start, **params):
    overwrite(daemon.dir / "b", start, DATA + DATA)
    mirror(daemon, ["a", "b"], **params)
    wait_whole(daemon)
    assert details(daemon)["uuid"] == str(uuid.UUID(bytes=MIRROR_UUID))
    assert content(daemon.dir / "a", start, 4 * MIB) == 2 * (bytes(MIB) + DATA[MIB:])


def test_labels_of_version_1(daemon):
    serve_files(daemon, "ab")
    old, new = history(MEMBER_IDS)
    overwrite(daemon.dir / "a", 0, record(MEMBER_IDS["a"], *old, version=2))
    assert "later version" in refusal(mirror, daemon, ["a", "b"])
    for name in "ab":
        overwrite(daemon.dir / name, 0, record(MEMBER_IDS[name], *old))
    overwrite(daemon.dir / "b", 32 * KIB, record(MEMBER_IDS["b"], *new))
    assert_catches_up_as_recorded(daemon, MIB)


def test_a_record_and_notes_of_version_1_in_the_state_folder(daemon):
    serve_files(daemon, "ab")
    calls = daemon.save_config()["subsystems"][0]["config"]
    storage = {c["params"]["name"]: c["vscsid_disks"][0]["storage"] for c in calls}
    folder = daemon.state_dir / "mirrors"
    os.makedirs(folder)
    _, new = history({name: uuid.UUID(text).bytes for name, text in storage.items()})
    (folder / "10111213-1415-1617-1819-1a1b1c1d1e1f").write_bytes(record(bytes(16), *new))
    for name in storage.values():
        (folder / name).write_text("1 10111213-1415-1617-1819-1a1b1c1d1e1f\n")
    assert_catches_up_as_recorded(daemon, 0, labels="unchecked")

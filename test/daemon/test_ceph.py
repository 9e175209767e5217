"""Disks on a real Ceph cluster: data, two hosts, dead daemons, outages and keys."""

import concurrent.futures
import contextlib
import functools
import json
import os
import random
import socket
import stat
import struct
import subprocess
import time
import uuid
from pathlib import Path

import pytest
from support import scsi, spdk_client
from support.calls import in_flight, iostat
from support.ceph import POOL, USER, Cluster, new_key, unused_port
from support.ceph_client import LAYERING
from support.daemon import RpcError, frozen, wait_until
from support.frontend import MIB, BlkFrontend, BlkType, ScsiFrontend, Shape, Tmf, wait_all
from support.perf import verified_load
from support.qemu_load import rounds, wait_for_io

OBJECT_BLOCKS = 8192
A, B, C = (bytes([letter]) * 512 for letter in b"abc")
MAY_UNMAP = 0x08
NAMESPACE = uuid.UUID("6b1f53c2-0d7e-4a91-9c35-e84277a0b61d")


@pytest.fixture(scope="module")
def ceph():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def start_daemon(start_daemon):
    """With reactors that sleep, so that completions must wake them, and Ceph gets the cores."""
    return functools.partial(start_daemon, "--poll-time", 1)


def create(daemon, params, name="disk", **more):
    return daemon.rpc("bdev_rbd_create", **params | {"name": name} | more)


def create_impatiently(daemon, name, params):
    """With a time-out so short that it may strike a healthy cluster on a busy machine."""

    def attempt():
        try:
            return create(daemon, params, name, timeout_sec=1)
        except RpcError as error:
            assert "timed out" in error.message or "answered in" in error.message

    wait_until(attempt, f"{name} to open")


def on_cluster(name, image):
    return {"cluster_name": name, "pool_name": POOL, "rbd_name": image, "block_size": 512}


def refusal(daemon, params, **more):
    return daemon.error("bdev_rbd_create", **params | more).message


@contextlib.contextmanager
def attached(daemon, *bdevs, **options):
    with ScsiFrontend(daemon.controller(f"vm-{bdevs[0]}", *bdevs), **options) as vm:
        for target in range(len(bdevs)):
            vm.clear_unit_attentions(target=target)
        yield vm


def most_compare_blocks(vm):
    return vm.command("12 01 b0 0040 00", data_in=64).check().data[5]


def test_data_agrees_with_an_array_on_an_image_and_on_its_clone(ceph, daemon):
    """Ranges are ragged and lie about an object's edge, where librbd would skip or cut them."""
    dice = random.Random(7)
    first, blocks = OBJECT_BLOCKS - 256, 512
    model = bytearray(dice.randbytes(blocks * 512))
    parent = ceph.image()
    ceph.admin.write(parent, first * 512, bytes(model))
    for image in ceph.admin.clone(parent), parent:
        expected = model.copy()
        with attached(daemon, create(daemon, ceph.disk(image), image), queues=2) as vm:
            for step in range(48):
                start = dice.randrange(blocks)
                count = dice.randint(1, min(blocks - start, dice.choice([3, 300])))
                lba, block, data = first + start, dice.randbytes(512), bytes(count * 512)
                match step % 6:
                    case 0:
                        request = scsi.unmap(vm, lba, count)
                    case 1:
                        request, data = scsi.write_same(vm, lba, count, block), block * count
                    case 2:
                        flags = dice.choice([0, MAY_UNMAP])
                        request = scsi.write_same(vm, lba, count, bytes(512), flags)
                    case 3:
                        old = bytes(expected[start * 512 :][:512])
                        request, data = scsi.compare_and_write(vm, lba, old, block), block
                    case _:
                        data = dice.randbytes(count * 512)
                        shape = Shape(segments=[7, 300], offset=1)
                        request = vm.submit_write(lba, data, shape=shape, flags=step % 2 * 8)
                request.wait().check()
                expected[start * 512 : start * 512 + len(data)] = data
                assert vm.read(first, blocks, queue=step % 2, shape=Shape([9])) == expected, step
            vm.flush()
            assert ceph.admin.read(image, first * 512, blocks * 512) == expected
        stats = iostat(daemon, image)
        assert (stats["num_read_ops"], stats["num_write_ops"]) == (48, 16)  # Ceph did the rest
        assert stats["num_flush_ops"] == 1


@pytest.mark.parametrize("layout", [(22, 4 * MIB, 1), (24, 16 * MIB, 1), (21, 65536, 3)])
def test_an_export_shows_holes_and_hides_no_data(ceph, daemon, layout):
    def data_mib(disk):
        daemon.rpc("nbd_export_create", bdev_name=disk, path=disk)
        command = "nbdinfo", "--map", "--json", f"nbd+unix:///?socket={daemon.dir / disk}"
        extents = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        daemon.rpc("nbd_export_delete", path=disk)
        ranges = [(one["offset"], one["length"]) for one in extents if one["type"] == 0]
        return {at // MIB for start, length in ranges for at in range(start, start + length, MIB)}

    image, written = f"sparse-{layout[0]}", [5, 37, 130]
    ceph.admin.create_striped(image, 192 * MIB, *layout)
    ceph.admin.write(image, written[0] * MIB + 70000, A)
    clone = ceph.admin.clone(image)
    for mib in written[1:]:
        ceph.admin.write(image, mib * MIB + 70000, A)
    found = data_mib(create(daemon, ceph.disk(image), "image"))
    assert found >= set(written) and not found & {*range(48, 120), *range(144, 192)}
    assert written[0] in data_mib(create(daemon, ceph.disk(clone), "clone"))


def test_unmapping_frees_objects_and_hides_a_parent(ceph, daemon):
    image = ceph.image()
    for index in range(3):
        ceph.admin.write(image, index * 4 * MIB, A)
    clone = ceph.admin.clone(image)
    with attached(daemon, create(daemon, ceph.disk(clone), "clone")) as vm:
        scsi.unmap(vm, 0, OBJECT_BLOCKS).wait().check()
        assert vm.read(0, 1) + vm.read(OBJECT_BLOCKS, 1) == bytes(512) + A

    daemon.rpc("vhost_create_blk_controller", ctrlr="b", dev_name=create(daemon, ceph.disk(image)))
    with BlkFrontend(daemon.socket("b")) as vm:
        vm.clear(BlkType.DISCARD, [(0, OBJECT_BLOCKS)]).check()
        vm.clear(BlkType.WRITE_ZEROES, [(OBJECT_BLOCKS, OBJECT_BLOCKS)]).check()
        assert vm.read(0, 1) + vm.read(OBJECT_BLOCKS, 1) == bytes(1024)
    assert ceph.admin.used_objects(image, 16 * MIB) == {1, 2}


def test_two_hosts_see_one_disk(ceph, start_daemon):
    """The cluster is told to cache, and is not obeyed."""
    image = ceph.image()
    here, there = start_daemon(), start_daemon()
    create(here, ceph.disk(image, rbd_cache="true"))
    ceph.admin.rename(image, "renamed")
    create(there, ceph.disk("renamed", rbd_cache="true"), "other")
    pool_id = ceph.admin.command("osd dump")["pools"][0]["pool"]
    recipe = f"rbd {ceph.fsid} {pool_id} {ceph.admin.image_id('renamed')}"
    assert here.bdevs()["disk"]["uuid"] == str(uuid.uuid5(NAMESPACE, recipe))

    with attached(here, "disk") as one, attached(there, "other") as two:
        assert scsi.designator(one) == scsi.designator(two)
        for data, writer, reader in (A, one, two), (B, two, one), (C, one, two):
            writer.write(0, data)
            assert reader.read(0, 1) == data

        assert here.rpc("bdev_rbd_resize", name="disk", new_size=32) is True
        assert here.bdevs()["disk"]["num_blocks"] == 65536
        wait_until(lambda: there.bdevs()["other"]["num_blocks"] == 65536, "the other to follow")
        assert two.clear_unit_attentions() == [(6, 0x2A, 9)]
        two.write(65535, A)
    assert "can only grow" in here.error("bdev_rbd_resize", name="disk", new_size=31).message
    assert ceph.admin.read("renamed", 32 * MIB - 512, 512) == A


def test_compare_and_write_has_one_winner_among_hosts(ceph, start_daemon):
    params, last = ceph.disk(ceph.image(features=LAYERING)), OBJECT_BLOCKS - 1
    here, there = start_daemon(), start_daemon()
    with attached(here, create(here, params)) as one, attached(there, create(there, params)) as two:
        old = bytes(512)
        for turn in range(1, 11):
            bids = [bytes(300) + bytes([turn, host]) * 106 for host in (1, 2)]
            with frozen(ceph.osd):
                racing = [
                    scsi.compare_and_write(vm, last, old, bid)
                    for vm, bid in zip([one, two], bids, strict=True)
                ]
            replies = wait_all(racing)
            (winner,) = (index for index, reply in enumerate(replies) if reply.ok)
            assert replies[1 - winner].sense_code == scsi.MISCOMPARE
            assert replies[1 - winner].sense[3:7] == struct.pack(">I", 300)
            old = bids[winner]
        assert one.read(last, 1) == old
        assert most_compare_blocks(one) == 1
        assert scsi.compare_and_write(one, 0, A + A, B + B).wait().sense_code == (5, 0x24, 0)
    assert iostat(here, "disk")["io_error"] == {}


def test_compare_and_write_is_offered_only_where_ceph_can_do_it(ceph, daemon):
    members = [create(daemon, ceph.disk(ceph.image()), name) for name in ("m0", "m1", "m2")]
    file = daemon.rpc(
        "bdev_aio_create", name="file", filename=str(daemon.image("file")), block_size=512
    )
    for name, bases in ("pure", members[:2]), ("mixed", [file, members[2]]):
        daemon.rpc(
            "bdev_raid_create", name=name, raid_level="raid0", strip_size_kb=4, base_bdevs=bases
        )
    with attached(
        daemon, daemon.rpc("bdev_split_create", base_bdev="pure", split_count=2)[1]
    ) as vm:
        scsi.write_same(vm, 0, 32, A).wait().check()
        scsi.compare_and_write(vm, 9, A, B).wait().check()
        assert scsi.compare_and_write(vm, 9, A, C).wait().sense_code == scsi.MISCOMPARE
        assert vm.read(0, 32) == A * 9 + B + A * 22

    create(daemon, ceph.disk(ceph.image()), "large", block_size=4096)
    for name, size in ("mixed", 512), ("large", 4096):
        with attached(daemon, name, block_size=size) as vm:
            block = A * (size // 512)
            scsi.write_same(vm, 1, 2, block).wait().check()
            assert vm.read(0, 4) == bytes(size) + block * 2 + bytes(size)
            assert most_compare_blocks(vm) == 0
            assert scsi.compare_and_write(vm, 1, block, block).wait().sense_code == (5, 0x20, 0)


def test_a_predecessor_cannot_write_after_its_successor(ceph, new_daemon, tmp_path_factory):
    """One that is frozen, and has lost its socket, stands for a dead one's writes on their way."""
    image, run = ceph.image(features=LAYERING), tmp_path_factory.mktemp("run") / "now"

    def start():
        run.mkdir()
        daemon = new_daemon()
        daemon.rpc_socket = daemon.base_flags[daemon.base_flags.index("-r") + 1] = run / "rpc"
        return daemon.start()

    old = start()
    with attached(old, create(old, ceph.disk(image))) as ghost:
        ghost.write(0, A)
        machine = Path("/etc/machine-id")
        instance = (machine.exists() and machine.read_text().strip()) or socket.gethostname()
        writer = uuid.uuid5(NAMESPACE, f"writer {instance}:{run}/rpc on {socket.gethostname()}")
        assert ceph.admin.lock_cookies(image, "vscsid.writers.2") == [f"1 {writer}"]

        run.rename(run.with_name("before"))
        new = start()
        create(new, ceph.disk(image))
        ghost.write(0, A)  # a namesake that answers is left alone
        new.rpc("bdev_rbd_delete", name="disk")

        with frozen(old.process):
            late = ghost.submit_write(0, C)
            message = refusal(new, ceph.disk(image, "no-fencing"))
            assert "blocklist a dead daemon" in message and "profile rbd" in message
            with attached(new, create(new, ceph.disk(image))) as vm:
                vm.write(0, B)
        assert late.wait().sense_code == (4, 0x3E, 1)
        assert ceph.admin.read(image, 0, 512) == B
    new.stop()
    old.stop()
    assert "blocklisted this disk's connection" in old.log()
    assert ceph.admin.lock_cookies(image, "vscsid.writers.2") == []


@pytest.mark.soak
def test_a_host_that_takes_over_shuts_out_one_that_hangs(ceph, start_daemon):
    params = ceph.disk(ceph.image())
    hung, heir = start_daemon(), start_daemon()
    with attached(hung, create(hung, params)) as old, attached(heir, create(heir, params)) as new:
        old.write(0, A)
        with frozen(hung.process):
            late = old.submit_write(0, C)
            new.write(0, B)
        assert not late.wait().ok
        assert not old.submit_write(0, C).wait().ok
        assert new.read(0, 1) == B


# It waits half a minute for Ceph, so it has no short form.
test_a_host_that_takes_over_shuts_out_one_that_hangs.__test__ = rounds(False, True)


def test_a_kill_under_load_loses_nothing_and_a_clean_stop_fences_nobody(ceph, start_daemon):
    daemon = start_daemon("--keep-config", "kept.json")
    vhost = daemon.controller("vm", create(daemon, ceph.disk(ceph.image())))
    before = ceph.blocklist()
    with verified_load("--reconnect", vhost) as load:
        for kill in True, False:
            wait_for_io(daemon, "disk")
            daemon.restart(kill)
        wait_for_io(daemon, "disk")
        load.finish()
    assert len(ceph.blocklist() - before) == 1
    assert daemon.log().count("an earlier run of this daemon") == 1


def test_requests_wait_for_a_stopped_osd_while_other_disks_go_on(ceph, start_daemon):
    """One reactor, and a throttle so tight that librbd blocks whoever calls it."""
    daemon = start_daemon(reactors=1)
    create(daemon, ceph.disk(ceph.image(), objecter_inflight_ops="4"))
    rbd, ram = daemon.controller("rbd", "disk"), daemon.controller("ram", daemon.malloc("ram"))
    with verified_load("--depth", 32, rbd) as load:
        wait_for_io(daemon, "disk")
        with ceph.osd_stopped():
            wait_until(lambda: in_flight(daemon, "rbd") == 32, "every request to wait")
            with verified_load(ram) as other:
                wait_for_io(daemon, "ram", 100)
                other.finish()
            assert in_flight(daemon, "rbd") == 32
        wait_for_io(daemon, "disk")
        load.finish()


def test_a_hung_cluster_holds_up_only_those_who_wait_for_it(ceph, daemon):
    """Each way to name a cluster is used, as librados takes up settings differently in each."""
    spare = ceph.disk(ceph.image())
    daemon.rpc("bdev_rbd_register_cluster", name="c", **ceph.files())
    create_impatiently(daemon, "busy", ceph.disk(ceph.image(), rados_osd_op_timeout="1"))
    create_impatiently(daemon, "idle", ceph.disk(ceph.image()))
    create_impatiently(daemon, "growing", on_cluster("c", ceph.image()))

    with attached(daemon, "busy") as vm, concurrent.futures.ThreadPoolExecutor() as calls:
        vm.write(0, A)
        with frozen(ceph.osd):
            write = vm.submit_write(0, B)
            resize = calls.submit(daemon.rpc, "bdev_rbd_resize", name="growing", new_size=32)
            delete = calls.submit(daemon.rpc, "bdev_rbd_delete", name="idle")
            late = calls.submit(refusal, daemon, spare, timeout_sec=2)
            with attached(daemon, daemon.malloc("ram")) as other:
                other.write(0, C)
            assert "timed out" in late.result() or "answered in" in late.result()
            assert delete.result() is True
            assert not resize.done() and not write.done()  # though their time-out has passed
            wait_state(daemon, "stalled", "busy")
        write.wait().check()
        wait_state(daemon, "online", "busy")
        assert resize.result() is True
    assert daemon.bdevs()["growing"]["num_blocks"] == 65536


def wait_state(daemon, state, disk="disk"):
    wait_until(lambda: daemon.bdevs()[disk]["state"] == state, f"{disk} to be {state}")


def test_a_blocklisted_disk_stays_failed(ceph, daemon):
    image = ceph.image(features=LAYERING)
    with attached(daemon, create(daemon, ceph.disk(image))) as vm:
        with ceph.blocklisted(*ceph.admin.watchers(image)):
            wait_until(lambda: vm.submit_write(0, A).wait().sense_code == (4, 0x3E, 1), "the fence")
        wait_state(daemon, "failed")
        ceph.admin.write(image, 0, B)
        assert vm.submit_write(0, C).wait().sense_code == (4, 0x3E, 1)
    assert ceph.admin.read(image, 0, 512) == B


@pytest.mark.parametrize("whom", ["it", "its network", "others"])
def test_a_frozen_daemon_finds_out_whether_it_was_blocklisted_meanwhile(ceph, daemon, whom):
    image = ceph.image(features=LAYERING)
    create_impatiently(daemon, "disk", ceph.disk(image))
    (address,) = ceph.admin.watchers(image)
    entries = {
        "it": [(address, {})],
        "its network": [("127.0.0.0/9", {"range": "range"})],
        "others": [("127.0.0.1:0/5", {}), ("127.128.0.0/9", {"range": "range"})],
    }
    with attached(daemon, "disk") as vm:
        vm.write(0, A)
        with frozen(daemon.process):
            lease_end = time.monotonic() + 1
            for entry, options in entries[whom]:
                with ceph.blocklisted(entry, **options):
                    pass
            late = vm.submit_write(0, C)
            wait_until(lambda: time.monotonic() > lease_end, "the lease to lapse")
        assert late.wait().ok == (whom == "others")
        wait_state(daemon, "online" if whom == "others" else "failed")
    assert ceph.admin.read(image, 0, 512) == (C if whom == "others" else A)


def test_a_read_only_disk_holds_its_image(ceph, daemon):
    image = ceph.image()
    create(daemon, ceph.disk(image), read_only=True)
    with pytest.raises(OSError, match="busy"):
        ceph.admin.remove(image)
    daemon.rpc("bdev_rbd_delete", name="disk")
    ceph.admin.remove(image)


def test_a_disk_whose_key_cannot_hold_its_image_fails_when_that_is_removed(ceph, daemon):
    image = ceph.image()
    ceph.admin.write(image, 0, A)
    with attached(daemon, create(daemon, ceph.disk(image, "reader"), read_only=True)) as vm:
        ceph.admin.rename(image, f"{image}-renamed")
        assert vm.read(0, 1) == A
        ceph.admin.remove(f"{image}-renamed")
        assert vm.submit_read(0, 1).wait().sense_code == (4, 0x3E, 1)
        wait_state(daemon, "failed")


def test_in_a_full_pool_only_writes_that_need_room_wait(ceph, start_daemon):
    daemon = start_daemon("--keep-config", "kept.json")
    create(daemon, ceph.disk(ceph.image(), objecter_inflight_ops="4"))
    assert daemon.bdevs()["disk"]["full_timeout_sec"] == -1
    with attached(daemon, "disk") as vm:
        vm.write(0, A * 256)
        vm.write(OBJECT_BLOCKS, A)
        with ceph.full():
            writes = [vm.submit_write(2 * OBJECT_BLOCKS + n, B) for n in range(8)]
            wait_state(daemon, "full")
            assert vm.read(0, 1) == A
            assert scsi.unmap(vm, OBJECT_BLOCKS, OBJECT_BLOCKS).wait().ok
            assert vm.tmf(Tmf.ABORT_TASK, tag=writes.pop().tag) == 0
            for kill in False, True:
                daemon.restart(kill)
                vm.reconnect()
                vm.clear_unit_attentions()
                assert vm.read(0, 1) == A
            assert not any(write.done() for write in writes)
        assert all(reply.ok for reply in wait_all(writes))
        assert vm.read(2 * OBJECT_BLOCKS, 8) == B * 7 + bytes(512)
        wait_state(daemon, "online")


def test_disks_that_are_created_at_once_get_different_names(ceph, daemon):
    disks = [ceph.disk(ceph.image()) for _ in range(2)]
    with concurrent.futures.ThreadPoolExecutor() as calls:
        with frozen(ceph.osd):
            names = [calls.submit(daemon.rpc, "bdev_rbd_create", **disk) for disk in disks]
            wait_until(lambda: connections(daemon) == 2, "both to be under way")
        assert {name.result() for name in names} == {"Ceph0", "Ceph1"}


def connections(daemon):
    """To Ceph. Each has one thread of this name."""
    names = []
    for comm in Path(f"/proc/{daemon.pid}/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            names.append(comm.read_text())
    return names.count("msgr-worker-0\n")


def test_mistakes_are_named(ceph, daemon):
    image, cached = ceph.image(), ceph.image()
    good = ceph.disk(image)
    ceph.admin.set_option(cached, "rbd_cache", "true")
    with unused_port() as port:
        nowhere = ceph.disk(image, mon_host=f"[v2:127.0.0.1:{port}]")
        assert "No Ceph monitor answered in 1 s" in refusal(daemon, nowhere, timeout_sec=1)
    for params, words in [
        (good | {"pool_name": "nope"}, "Ceph has no pool 'nope'"),
        (good | {"rbd_name": "nope"}, "Ceph has no image vms/nope"),
        (on_cluster("nope", image), "No Ceph cluster is registered as 'nope'"),
        (ceph.disk(image, no_such="1"), "Ceph has no option 'no_such'"),
        (ceph.disk(image, objecter_inflight_ops="many"), "value of its option"),
        (ceph.disk(image, objecter_inflight_ops=4), "must be a string"),
        (ceph.disk(image, "reader"), "profile rbd"),
        (ceph.disk(cached), "has rbd_cache set to true"),
        (ceph.disk(ceph.image(mib=0)), "at least one block"),
    ]:
        assert words in refusal(daemon, params)
    assert daemon.bdevs() == {}

    assert daemon.rpc("bdev_rbd_create", **good) == "Ceph0"
    assert "in use by the block device 'Ceph0'" in refusal(daemon, good, uuid=str(uuid.uuid4()))
    create(daemon, ceph.disk(image, "reader"), read_only=True, uuid=str(uuid.uuid4()))
    with attached(daemon, "Ceph0", "disk") as vm:
        vm.write(0, A)
        assert vm.read(0, 1, target=1) == A
        assert vm.submit_write(0, B, target=1).wait().sense_code == (7, 0x27, 0)
    assert "read-only" in daemon.error("bdev_rbd_resize", name="disk", new_size=32).message


def test_keys_are_never_shown_and_saved_configurations_load(ceph, start_daemon):
    daemon = start_daemon("--keep-config", "kept.json", "-L", "all")
    key, wrong, garbled = ceph.keys[f"client.{USER}"], new_key(), "AQ!garbled"
    params = ceph.disk(ceph.image(), keyring="/dev/null")
    bad = [params["config"] | one for one in ({"key": wrong}, {"key": garbled}, {key: ""})]
    shown = [refusal(daemon, params, config=config) for config in [*bad, f"key={key}"]]
    assert f"Ceph does not admit client.{USER}" in shown[0]
    assert not list(daemon.state_dir.glob("ceph-keys/*"))

    options = [f"mon_host={ceph.monitor}", "keyring=/dev/null", f"key={key}"]
    flags = ["--user", USER, *(f"--config={option}" for option in options)]
    assert daemon.cli("bdev_rbd_create", *flags, POOL, ceph.image(), 512).stdout == "Ceph0\n"
    flags = [flag.replace("--config", "--config-param") for flag in flags]
    daemon.cli("bdev_rbd_register_cluster", "east", *flags)
    daemon.cli("bdev_rbd_create", "-c", "east", POOL, ceph.image(), 4096)
    before = daemon.bdevs()
    shown += [before, daemon.save_config(), daemon.rpc("bdev_rbd_get_clusters_info")]

    (stored,) = daemon.state_dir.glob("ceph-keys/*")
    assert (stored.read_text(), stat.filemode(stored.stat().st_mode)) == (key, "-rw-------")
    assert before["Ceph0"]["driver_specific"]["rbd"]["config"]["keyfile"] == str(stored)
    daemon.restart()
    assert daemon.bdevs() == before
    daemon.stop()
    text = json.dumps(shown) + daemon.log() + (daemon.dir / "kept.json").read_text()
    assert not [secret for secret in (key, wrong, garbled) if secret[:-2] in text]


def name_of(thread):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return (thread / "comm").read_text()
    return ""


def test_registered_clusters(ceph, daemon):
    core = min(os.sched_getaffinity(0))
    files, disk = ceph.files() | {"core_mask": f"[{core}]"}, on_cluster("east", ceph.image())
    missing = files | {"config_file": "missing.conf"}
    assert "Cannot read" in daemon.error("bdev_rbd_register_cluster", name="e", **missing).message
    assert daemon.rpc("bdev_rbd_register_cluster", name="east", **files) == "east"
    assert "already" in daemon.error("bdev_rbd_register_cluster", name="east", **files).message
    assert daemon.rpc("bdev_rbd_get_clusters_info", name="east") == {"cluster_name": "east"} | files
    assert "its own user" in refusal(daemon, disk, user_id="admin")

    create(daemon, disk)
    threads = Path(f"/proc/{daemon.pid}/task").iterdir()
    senders = [int(one.name) for one in threads if name_of(one).startswith("msgr-worker")]
    assert {frozenset(os.sched_getaffinity(one)) for one in senders} == {frozenset([core])}
    assert "Delete it first" in daemon.error("bdev_rbd_unregister_cluster", name="east").message
    daemon.rpc("bdev_rbd_delete", name="disk")
    daemon.rpc("bdev_rbd_unregister_cluster", name="east")
    assert daemon.rpc("bdev_rbd_get_clusters_info") == []


def test_spdks_client_drives_every_call(ceph, daemon):
    places = {"conf": ceph.config_file, "keyring": ceph.keyring, "monitor": ceph.monitor}
    spdk_client.drive(daemon, spdk_client.CEPH.format(image=ceph.image(), **places))


def test_librbd_is_loaded_only_when_it_is_needed(daemon):
    assert "librados" not in Path(f"/proc/{daemon.pid}/maps").read_text()

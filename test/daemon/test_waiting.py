"""Storage that is missing or hangs stops only what needs it, and what was declared stays."""

import os
import signal
import socket

import pytest
from support.daemon import PATIENCE_S, frozen, wait_until
from support.frontend import BlkFrontend
from support.kept import (
    KEEP,
    config_of,
    controllers,
    kept_calls,
    kept_text,
    troubles,
    visit,
    wait_for_troubles,
)
from support.storage import array, noise, serve

pytestmark = pytest.mark.threads

ADD = "vhost_scsi_controller_add_target"
DISK = {"num_blocks": 2048, "block_size": 512}


def take_away(daemon, *names):
    """Kills the daemon, and starts it without these images."""
    daemon.kill()
    for name in names:
        (daemon.dir / name).rename(daemon.dir / f"{name}.away")
    daemon.start()


def bring_back(daemon, *names):
    for name in names:
        (daemon.dir / f"{name}.away").rename(daemon.dir / name)


@pytest.fixture
def pair(start_daemon):
    """The VM `both` has the disks a and b, and the VM `other` has c."""
    daemon = start_daemon(*KEEP)
    for name in "abc":
        serve(daemon, "uring", daemon.image(name, 2), name)
    daemon.controller("both", "a", "b")
    daemon.controller("other", "c")
    with visit(daemon, "both") as vm:
        vm.write(0, noise(512))
    return daemon


def test_two_missing_files_of_twenty_stop_two_vms_until_they_return(start_daemon):
    daemon = start_daemon(*KEEP)
    for n in range(20):
        daemon.controller(f"vm{n}", serve(daemon, "aio", daemon.image(f"d{n}", 1), f"d{n}"))
    before = kept_text(daemon)
    take_away(daemon, "d3", "d17")

    wait_for_troubles(daemon, d3="waiting", d17="waiting", vm3="waiting", vm17="waiting")
    assert [n for n in range(20) if not is_open(daemon.socket(f"vm{n}"))] == [3, 17]
    for name in ["d3", "d17"]:
        assert f"Cannot find {daemon.dir / name}" in daemon.bdevs()[name]["reason"]
        assert daemon.bdevs()[name]["num_blocks"] == 2048
    assert "It needs 'd3'. Cannot find" in controllers(daemon)["vm3"]["reason"]
    assert controllers(daemon)["vm3"]["waiting_luns"][0]["bdev_name"] == "d3"
    assert kept_text(daemon) == before

    bring_back(daemon, "d3", "d17")
    wait_for_troubles(daemon)
    with visit(daemon, "vm17") as vm:
        assert vm.read(0, 1) == bytes(512)
    daemon.stop()
    assert kept_text(daemon) == before
    for name in ["d3", "d17"]:
        assert daemon.log().count(f"error: {name}: waiting: Cannot find") == 1


def is_open(path):
    with socket.socket(socket.AF_UNIX) as client:
        return client.connect_ex(str(path)) == 0


def test_a_stack_waits_and_returns_with_its_settings(start_daemon):
    daemon = start_daemon(*KEEP)
    members = [serve(daemon, "uring", daemon.image(name, 8), name) for name in "ab"]
    daemon.rpc("bdev_split_create", base_bdev=array(daemon, members), split_count=2)
    daemon.rpc("bdev_set_qos_limit", name="arrayp0", rw_ios_per_sec=9000)
    for name in ["arrayp1", daemon.malloc("ram")]:
        daemon.rpc("bdev_set_qos_limit", name=name, group="g", w_mbytes_per_sec=50)
    daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name="arrayp1", serial="S")
    with BlkFrontend(daemon.socket("blk")) as vm:
        vm.write(0, noise(4096))
    take_away(daemon, "b")

    stack = dict.fromkeys(["b", "array", "arrayp0", "arrayp1", "blk"], "waiting")
    wait_for_troubles(daemon, **stack)
    assert "It needs 'array'. It needs 'b'. Cannot find" in daemon.bdevs()["arrayp1"]["reason"]
    (listed,) = daemon.rpc("bdev_raid_get_bdevs", category="configuring")
    assert [each["is_configured"] for each in listed["base_bdevs_list"]] == [True, False]
    # Its other member is running, and is nobody else's to take.
    message = daemon.error("vhost_create_blk_controller", ctrlr="thief", dev_name="a").message
    assert "in use by the entry bdev_raid_create for 'array'" in message

    daemon.rpc("bdev_set_qos_limit", name="ram", group="g", w_mbytes_per_sec=70)
    daemon.rpc("bdev_set_qos_limit", name="arrayp0", r_mbytes_per_sec=30)
    coalescing = {"delay_base_us": 8, "iops_threshold": 900}
    daemon.rpc("vhost_controller_set_coalescing", ctrlr="blk", **coalescing)
    daemon.restart(kill=True)
    bring_back(daemon, "b")
    wait_for_troubles(daemon)
    limits = daemon.bdevs()["arrayp0"]["assigned_rate_limits"]
    assert (limits["rw_ios_per_sec"], limits["r_mbytes_per_sec"]) == (9000, 30)
    assert daemon.bdevs()["arrayp1"]["qos_group"]["w_mbytes_per_sec"] == 70
    assert coalescing.items() <= controllers(daemon)["blk"].items()
    with BlkFrontend(daemon.socket("blk")) as vm:
        assert vm.read(0, 8) == noise(4096)


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("bdev_uring_delete", {"name": "b"}),
        ("vhost_scsi_controller_remove_target", {"ctrlr": "both", "scsi_target_num": 1}),
    ],
)
def test_giving_up_a_waiting_disk_lets_its_vm_go_on(pair, method, params):
    take_away(pair, "b")
    assert not is_open(pair.socket("both"))
    pair.rpc(method, **params)
    wait_until(lambda: controllers(pair)["both"]["state"] == "online")
    with visit(pair, "both") as vm:
        assert vm.read(0, 1) == noise(512)
    assert [c["params"]["bdev_name"] for c in kept_calls(pair) if c["method"] == ADD] == ["a", "c"]
    assert ("b" in pair.bdevs()) == (method != "bdev_uring_delete")


def test_a_waiting_disk_can_be_pointed_at_where_its_file_has_moved(pair):
    uuid = pair.bdevs()["a"]["uuid"]
    take_away(pair, "a")
    before = kept_text(pair)
    assert "Cannot find" in pair.error("bdev_aio_create", name="a", filename="typo").message
    assert kept_text(pair) == before
    serve(pair, "aio", pair.dir / "a.away", "a")
    wait_for_troubles(pair)
    pair.restart(kill=True)
    assert pair.bdevs()["a"]["uuid"] == uuid
    with visit(pair, "both") as vm:
        assert vm.read(0, 1) == noise(512)


def test_what_waits_keeps_its_name_and_its_place(pair):
    take_away(pair, "a")
    assert "is not the disk that it was" in pair.error("bdev_null_create", name="a", **DISK).message
    pair.malloc("ram")
    assert "Remove that first" in (
        pair.error(ADD, ctrlr="both", scsi_target_num=0, bdev_name="ram").message
    )
    assert pair.rpc(ADD, ctrlr="both", scsi_target_num=-1, bdev_name="ram") == 2
    message = pair.error(ADD, ctrlr="other", scsi_target_num=1, bdev_name="a").message
    assert "'a' is waiting. Cannot find" in message
    assert "is waiting" in pair.error("bdev_get_bdevs", name="a", timeout=1).message
    assert "the driver of 'a' is uring" in pair.error("bdev_aio_delete", name="a").message
    pair.rpc("vhost_delete_controller", ctrlr="both")
    pair.restart(kill=True)
    assert troubles(pair) == {"a": "waiting"}


def test_what_waits_keeps_its_uuid(pair):
    uuid = pair.bdevs()["a"]["uuid"]
    take_away(pair, "a")
    for method, params in [
        ("bdev_null_create", {"name": "x", "uuid": uuid, **DISK}),
        ("bdev_uring_create", {"name": "x", "filename": str(pair.dir / "a.away")}),
        ("bdev_set_identity", {"name": pair.malloc("ram"), "uuid": uuid}),
    ]:
        assert "the same UUID as 'a', which is waiting" in pair.error(method, **params).message
    bring_back(pair, "a")
    wait_for_troubles(pair)


def test_a_disk_that_was_never_served_keeps_the_uuid_that_it_was_given(new_daemon):
    uuid = "11111111-2222-3333-4444-555555555555"
    config = [("bdev_uring_create", {"name": "a", "filename": "absent", "uuid": uuid})]
    daemon = new_daemon(config=config).start()
    assert (
        "same UUID as 'a'" in daemon.error("bdev_null_create", name="x", uuid=uuid, **DISK).message
    )
    daemon.rpc("bdev_uring_delete", name="a")
    daemon.rpc("bdev_null_create", name="x", uuid=uuid, **DISK)


def test_a_waiting_lun_keeps_its_serial_number_and_wwn(pair):
    derived = pair.bdevs()["a"]["uuid"].replace("-", "")
    pair.rpc(ADD, ctrlr="both", scsi_target_num=2, bdev_name="c")
    serve(pair, "uring", pair.image("d", 2), "d")
    pair.rpc(ADD, ctrlr="both", scsi_target_num=3, bdev_name="d", serial="D", wwn="5a" + "0" * 14)
    take_away(pair, "a", "d")
    lun = {"scsi_target_num": 4, "bdev_name": pair.malloc("ram")}
    for owner, identity in [
        ("a", {"serial": derived}),
        ("d", {"serial": "D"}),
        ("d", {"wwn": "0x5A" + "0" * 14}),
    ]:
        message = pair.error(ADD, ctrlr="both", **lun, **identity).message
        assert f"'{owner}' on 'both' is waiting, and has that serial number or WWN" in message
    pair.rpc(ADD, ctrlr="both", **lun, serial="E")
    bring_back(pair, "a", "d")
    wait_for_troubles(pair)


def test_storage_that_hangs_at_the_start_holds_up_nothing_else(host, start_daemon):
    daemon = start_daemon(*KEEP)
    hung = [host.fuse() for _ in range(2)]
    for n, (path, _) in enumerate(hung):
        daemon.controller(f"vm{n}", serve(daemon, "uring", path, f"d{n}"))
    daemon.controller("fine", serve(daemon, "uring", daemon.image("file"), "file"))
    daemon.stop()
    with frozen(hung[0][1]), frozen(hung[1][1]):
        daemon.start()
        wait_for_troubles(daemon, d0="waiting", d1="waiting", vm0="waiting", vm1="waiting")
        assert daemon.bdevs()["d0"]["reason"] == "Its storage has not answered yet."
        with visit(daemon, "fine") as vm:
            vm.write(0, noise(512))
        daemon.restart()
        daemon.rpc("bdev_uring_delete", name="d1")
    wait_for_troubles(daemon)
    daemon.restart()
    assert list(daemon.bdevs()) == ["d0", "file"]


def test_drives_and_clusters_wait_too(new_daemon):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monitor = f"v2:127.0.0.1:{silent.getsockname()[1]}"
        options = {"mon_host": monitor, "key": "AQBsecretsecretsecretsecretsecretsecret=="}
        config = [
            ("bdev_nvme_attach_controller", {"name": "D", "trtype": "pcie", "traddr": "ff:1f.7"}),
            ("bdev_split_create", {"base_bdev": "Dn1", "split_count": 2}),
            ("bdev_rbd_register_cluster", {"name": "c", "config_param": options, "timeout_sec": 1}),
            (
                "bdev_rbd_create",
                {"cluster_name": "c", "pool_name": "p", "rbd_name": "i", "block_size": 512},
            ),
            ("vhost_create_blk_controller", {"ctrlr": "vm", "dev_name": "Dn1p1"}),
        ]
        daemon = new_daemon(*KEEP, config=config).start()
        assert troubles(daemon) == dict.fromkeys(["Dn1", "Dn1p1", "Ceph0", "vm"], "waiting")
        (drive,) = daemon.rpc("bdev_nvme_get_controllers")
        assert (drive["state"], drive["traddr"]) == ("waiting", "0000:ff:1f.7")
        assert "It needs the cluster 'c'" in daemon.bdevs()["Ceph0"]["reason"]
        assert "secret" not in kept_text(daemon) + str(daemon.rpc("bdev_rbd_get_clusters_info"))
        assert "Delete it first" in daemon.error("bdev_rbd_unregister_cluster", name="c").message

        daemon.rpc("bdev_nvme_detach_controller", name="D")
        daemon.rpc("bdev_rbd_delete", name="Ceph0")
        daemon.rpc("bdev_rbd_unregister_cluster", name="c")
        assert (troubles(daemon), kept_calls(daemon)) == ({}, [])
        daemon.stop()


def filter_on(base, name):
    latencies = {f"{kind}_{op}_latency": 0 for kind in ["avg", "p99"] for op in ["read", "write"]}
    return "bdev_delay_create", {"name": name, "base_bdev_name": base, **latencies}


@pytest.mark.parametrize(
    ("calls", "words"),
    [
        ([("bdev_null_create", DISK | {"name": "gone"})], "'gone' exists already"),
        ([filter_on("typo", "x")], "No entry makes a block device named 'typo'"),
        ([filter_on("gone", "x"), filter_on("gone", "y")], "'gone' is in use by"),
        ([filter_on("y", "x"), filter_on("x", "y")], "stacked on itself"),
        ([(ADD, {"ctrlr": "typo", "scsi_target_num": 0, "bdev_name": "gone"})], "No earlier entry"),
        ([("bdev_split_create", {"base_bdev": "ram", "split_count": 9999})], "too few for 9999"),
        (
            [
                ("bdev_split_create", {"base_bdev": "ram", "split_count": 2}),
                filter_on("ramp2", "x"),
            ],
            "No entry makes a block device named 'ramp2'",
        ),
        ([("bdev_set_qos_limit", {"name": "ram", "group": "a/b"})], "entry 3 (bdev_set_qos_limit)"),
        (
            [("bdev_raid_create", {"name": "r", "raid_level": "5", "base_bdevs": ["gone"]})],
            "RAID level '5'",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_still_stops_the_start_beside_missing_storage(new_daemon, calls, words):
    daemon = new_daemon(*KEEP)
    missing = ("bdev_aio_create", {"name": "gone", "filename": "nowhere"})
    text = config_of(missing, ("bdev_malloc_create", DISK | {"name": "ram"}), *calls)
    (daemon.dir / "kept.json").write_text(text)
    assert words in daemon.refusal()
    assert kept_text(daemon) == text


def test_a_file_may_name_a_disk_by_uuid_and_may_delete_one(start_daemon):
    uuid = "6350DC8A-1945-49C4-B7C7-6E0525929E43"
    daemon = start_daemon(
        *KEEP,
        config=[
            ("bdev_set_qos_limit", {"name": uuid, "rw_ios_per_sec": 5000}),
            ("bdev_split_create", {"base_bdev": uuid, "split_count": 2}),
            ("vhost_create_blk_controller", {"ctrlr": "vm", "dev_name": "Mp1"}),
            ("bdev_malloc_create", DISK | {"name": "M", "uuid": uuid}),
            ("bdev_malloc_create", DISK),
            ("bdev_malloc_delete", {"name": "Malloc0"}),
        ],
    )
    for _ in range(2):
        assert (list(daemon.bdevs()), troubles(daemon)) == (["M", "Mp0", "Mp1"], {})
        assert daemon.bdevs()["M"]["assigned_rate_limits"]["rw_ios_per_sec"] == 5000
        daemon.restart(kill=True)


@pytest.mark.parametrize("kill", [True, False], ids=["killed", "stopped"])
def test_a_full_folder_keeps_no_disk_from_its_vm(host, new_daemon, kill):
    folder = host.mount("tmpfs", "-t", "tmpfs", "-o", "size=64k,nr_inodes=8")
    daemon = new_daemon("--keep-config", folder / "kept.json").start()
    daemon.controller("vm", serve(daemon, "aio", daemon.image("disk", 1)))
    daemon.kill() if kill else daemon.stop()
    with pytest.raises(OSError, match="No space"):
        for n in range(8):
            (folder / f"filler{n}").touch()
    daemon.image("disk", 2)  # so that there is something new to record

    with visit(daemon.start(), "vm") as vm:
        assert vm.read(4095, 1) == bytes(512)
    wait_until(lambda: "the configuration is not saved" in daemon.log())
    for filler in folder.glob("filler*"):
        filler.unlink()
    wait_until(lambda: '"num_blocks": 4096' in (folder / "kept.json").read_text())


def test_a_kill_keeps_none_of_a_load_that_has_not_ended(start_daemon):
    daemon = start_daemon(*KEEP)
    daemon.controller("old", daemon.malloc("old"))
    before = daemon.save_config()
    text = config_of(
        ("bdev_malloc_create", DISK | {"name": "new"}),
        ("vhost_create_scsi_controller", {"ctrlr": "new"}),
        (ADD, {"ctrlr": "old", "scsi_target_num": 1, "bdev_name": "new"}),
        ("bdev_set_qos_limit", {"name": "old", "rw_ios_per_sec": 1000}),
        ("bdev_get_bdevs", {"name": "never", "timeout": 100_000}),
    )
    with daemon.connect() as loader:
        loader.send({"id": 1, "method": "framework_load_config", "params": {"text": text}})
        wait_until(lambda: daemon.bdevs()["old"]["assigned_rate_limits"]["rw_ios_per_sec"])
        daemon.malloc("meanwhile")
        message = daemon.error(ADD, ctrlr="new", scsi_target_num=0, bdev_name="meanwhile").message
        assert "A load_config is making or changing 'new'" in message
        daemon.restart(kill=True)
    daemon.rpc("bdev_malloc_delete", name="meanwhile")
    assert daemon.save_config() == before


def test_load_config_does_not_wait_for_missing_storage(daemon):
    text = config_of(
        ("bdev_malloc_create", DISK), ("bdev_aio_create", {"name": "A", "filename": "x"})
    )
    assert "Cannot find" in daemon.error("framework_load_config", text=text).message
    assert daemon.bdevs() == {}


def test_a_blk_controller_takes_another_disk_under_its_vm(start_daemon):
    daemon = start_daemon(*KEEP)
    create = "vhost_create_blk_controller"
    daemon.rpc(create, ctrlr="vm", dev_name=daemon.malloc("first"), serial="S")
    with BlkFrontend(daemon.socket("vm")) as vm:
        daemon.rpc("bdev_malloc_delete", name="first")
        assert troubles(daemon) == {"vm": "degraded"}
        small = daemon.malloc("small", 1)
        assert "is smaller" in daemon.error(create, ctrlr="vm", dev_name=small).message
        daemon.rpc(create, ctrlr="vm", dev_name=daemon.malloc("second"))
        vm.write(0, noise(512))
        assert (vm.read(0, 1), troubles(daemon)) == (noise(512), {})
        daemon.restart(kill=True)
    block = controllers(daemon)["vm"]["backend_specific"]["block"]
    assert (block["bdev"], block["serial"]) == ("second", "S")
    with BlkFrontend(daemon.socket("vm")):
        assert "A VM is connected" in daemon.error("vhost_delete_controller", ctrlr="vm").message
        daemon.rpc("bdev_malloc_delete", name="second")
        daemon.rpc("vhost_delete_controller", ctrlr="vm")
    assert controllers(daemon) == {}


def test_a_blk_controller_keeps_its_coalescing_with_another_disk(start_daemon):
    daemon = start_daemon(*KEEP)
    coalescing = {"delay_base_us": 8, "iops_threshold": 900}
    daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=daemon.malloc("first"))
    daemon.rpc("vhost_controller_set_coalescing", ctrlr="vm", **coalescing)
    daemon.rpc("bdev_malloc_delete", name="first")
    daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=daemon.malloc("second"))
    daemon.restart(kill=True)
    wait_for_troubles(daemon)
    assert coalescing.items() <= controllers(daemon)["vm"].items()


def test_a_blk_controller_that_refuses_a_disk_keeps_its_serial_number(daemon):
    create = "vhost_create_blk_controller"
    daemon.rpc(create, ctrlr="vm", dev_name=daemon.malloc("first"), serial="S")
    daemon.rpc(create, ctrlr="other", dev_name=daemon.malloc("used"))
    daemon.rpc("bdev_malloc_delete", name="first")
    assert "is in use" in daemon.error(create, ctrlr="vm", dev_name="used", serial="T").message
    assert (
        "printable"
        in daemon.error(create, ctrlr="vm", dev_name=daemon.malloc("x"), serial="").message
    )
    block = controllers(daemon)["vm"]["backend_specific"]["block"]
    assert (block["bdev"], block["serial"]) == (None, "S")


def test_systemd_hears_what_is_waiting(pair):
    pair.env["NOTIFY_SOCKET"] = str(pair.dir / "manager")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(pair.env["NOTIFY_SOCKET"])
        manager.settimeout(PATIENCE_S)
        take_away(pair, "b")
        heard = iter(lambda: manager.recv(4096).decode(), "")
        assert "READY=1" in heard
        start = "STATUS=2 of 3 disks and 1 of 2 controllers online. b: waiting (Cannot find "
        assert next(line for line in heard if line.startswith(start)).endswith("; both: waiting")
        bring_back(pair, "b")
        assert "STATUS=3 of 3 disks and 2 of 2 controllers online" in heard
        pair.stop()


def test_sighup_changes_nothing(pair):
    os.kill(pair.pid, signal.SIGHUP)
    with visit(pair, "both") as vm:
        assert vm.read(0, 1) == noise(512)
    pair.stop()
    assert "stopping on SIGTERM" in pair.log()

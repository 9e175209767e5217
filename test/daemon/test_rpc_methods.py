"""What the methods take, do and return."""

import os

import pytest
from support.daemon import Daemon, wait_until
from support.frontend import ScsiFrontend

UUID = "6350dc8a-1945-49c4-b7c7-6e0525929e43"
DISK = {"num_blocks": 2048, "block_size": 512}
ADD = "vhost_scsi_controller_add_target"
REMOVE = "vhost_scsi_controller_remove_target"


@pytest.fixture(scope="module")
def furnished():
    with Daemon() as daemon:
        daemon.controller("vm", daemon.malloc("used"))
        daemon.malloc("free")
        daemon.rpc("bdev_null_create", name="null", num_blocks=4096, block_size=4096, uuid=UUID)
        daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=daemon.malloc("block"))
        yield daemon


def luns(daemon, controller):
    (listing,) = daemon.rpc("vhost_get_controllers", name=controller)
    return {
        (target["scsi_dev_num"], lun["id"]): lun["bdev_name"]
        for target in listing["backend_specific"]["scsi"]
        for lun in target["luns"]
    }


@pytest.mark.parametrize(
    ("method", "params", "words"),
    [
        ("bdev_malloc_create", {"block_size": 512}, "needs the parameter 'num_blocks'"),
        ("bdev_malloc_create", DISK | {"size": 1}, "no parameter 'size'. It takes num_blocks"),
        ("bdev_malloc_create", DISK | {"num_blocks": "8"}, 'a whole number, not "8"'),
        ("bdev_malloc_create", DISK | {"num_blocks": 1.5}, "a whole number, not 1.5"),
        ("bdev_malloc_create", DISK | {"num_blocks": True}, "a whole number, not true"),
        ("bdev_malloc_create", DISK | {"num_blocks": 0}, "must be from 1 to"),
        ("bdev_malloc_create", DISK | {"num_blocks": -1}, "must be from 1 to"),
        ("bdev_malloc_create", DISK | {"num_blocks": 2**64 - 1}, "must be from 1 to"),
        ("bdev_malloc_create", DISK | {"block_size": 520}, "one of [512,1024,2048,4096]"),
        ("bdev_malloc_create", DISK | {"physical_block_size": 2**32 + 512}, "to 4294967295"),
        ("bdev_malloc_create", DISK | {"uuid": "abc"}, "must be a UUID"),
        ("bdev_malloc_create", DISK | {"uuid": UUID}, "null"),
        ("bdev_malloc_create", DISK | {"name": "a\0b"}, "must be a string"),
        ("bdev_malloc_create", DISK | {"name": "a/b"}, "must not hold '/'"),
        ("bdev_malloc_create", DISK | {"name": "free"}, "free"),
        ("bdev_malloc_create", DISK | {"md_size": 8}, "both md_size 8 and dif_type"),
        ("bdev_malloc_create", DISK | {"md_size": 8, "dif_type": 2}, "'dif_type'"),
        ("bdev_malloc_create", DISK | {"dif_pi_format": 1}, "not support 'dif_pi_format'"),
        ("bdev_malloc_delete", {"name": "null"}, "driver of 'null' is null"),
        ("bdev_malloc_delete", {"name": "nonesuch"}, "nonesuch"),
        ("bdev_null_resize", {"name": "null", "new_size": 1}, "null"),
        ("bdev_aio_create", {"name": "A", "filename": "missing.img"}, "missing.img"),
        ("bdev_split_create", {"base_bdev": "used", "split_count": 2}, "used"),
        ("bdev_split_create", {"base_bdev": "free", "split_count": 2**32 - 1}, "4294967295"),
        ("bdev_split_delete", {"base_bdev": "free"}, "free"),
        ("bdev_get_iostat", {"names": ["free", 1]}, "a list of strings"),
        ("bdev_get_iostat", {"per_channel": True}, "one device"),
        ("bdev_set_qos_limit", {"name": "free"}, "No limit is given"),
        ("bdev_set_qos_limit", {"name": "free", "group": "g" * 128}, "1 to 127 bytes"),
        ("vhost_create_scsi_controller", {"ctrlr": "vm"}, "vm"),
        ("vhost_create_scsi_controller", {"ctrlr": "../vm"}, "must not hold '/'"),
        ("vhost_create_scsi_controller", {"ctrlr": "log"}, "is not a socket"),
        ("vhost_create_scsi_controller", {"ctrlr": "rpc.sock"}, "Another running process"),
        ("vhost_create_scsi_controller", {"ctrlr": "x" * 120}, "shorter"),
        ("vhost_create_scsi_controller", {"ctrlr": "c", "cpumask": "zz"}, "not a set of cores"),
        ("vhost_create_scsi_controller", {"ctrlr": "c", "cpumask": "[999]"}, "reactor"),
        ("vhost_create_blk_controller", {"ctrlr": "log", "dev_name": "free"}, "not a socket"),
        ("vhost_create_blk_controller", {"ctrlr": "c", "dev_name": "used"}, "used"),
        (ADD, {"ctrlr": "vm", "scsi_target_num": 256, "bdev_name": "free"}, "from -1 to 255"),
        (ADD, {"ctrlr": "vm", "scsi_target_num": 0, "bdev_name": "free"}, "arget 0"),
        (ADD, {"ctrlr": "blk", "scsi_target_num": 0, "bdev_name": "free"}, "a blk controller"),
        (REMOVE, {"ctrlr": "vm", "scsi_target_num": 1}, "arget 1"),
        ("framework_get_config", {"name": "nvmf"}, "no subsystem 'nvmf'"),
        ("log_set_level", {"level": "LOUD"}, "Use ERROR"),
    ],
)
def test_a_bad_call_is_explained_and_changes_nothing(furnished, method, params, words):
    def state():
        return furnished.save_config(), furnished.bdevs(), sorted(os.listdir(furnished.dir))

    before = state()
    assert words in furnished.error(method, **params).message
    assert state() == before


def test_error_codes_are_spdks(furnished):
    assert furnished.error("bdev_get_bdevs", name="nonesuch").code == -19
    assert furnished.error("bdev_malloc_create", name="free", **DISK).code == -17
    assert furnished.error("vhost_delete_controller", ctrlr="nonesuch").code == -32602


def test_listings(furnished):
    (null,) = furnished.rpc("bdev_get_bdevs", name=UUID)
    expected = {"name": "null", "aliases": [UUID], "product_name": "Null disk", "claimed": False}
    assert null.items() >= (expected | {"block_size": 4096, "num_blocks": 4096}).items()
    assert furnished.bdevs()["used"]["claimed"] is True

    scsi, blk = furnished.rpc("vhost_get_controllers")
    target = {"scsi_dev_num": 0, "id": 0, "target_name": "Target 0"}
    assert scsi == {
        "state": "online",
        "reason": "",
        "ctrlr": "vm",
        "cpumask": furnished.mask,
        "delay_base_us": 0,
        "iops_threshold": 0,
        "socket": str(furnished.socket("vm").resolve()),
        "failed_requests": 0,
        "sessions": [],
        "backend_specific": {"scsi": [target | {"luns": [{"id": 0, "bdev_name": "used"}]}]},
    }
    block = {"readonly": False, "bdev": "block", "transport": "vhost_user_blk"}
    assert blk["backend_specific"] == {"block": block}
    assert furnished.rpc("scsi_get_devices") == [{"id": 0, "device_name": "Target 0"}]


def test_generated_names_and_the_defaults_that_spdk_sends(daemon):
    unasked = {"md_interleave": False, "dif_is_head_of_md": False, "numa_id": -1, "uuid": None}
    assert daemon.rpc("bdev_malloc_create", **DISK, **unasked) == "Malloc0"
    daemon.malloc("Malloc1")
    assert daemon.rpc("bdev_malloc_create", num_blocks=8192.0, block_size=512) == "Malloc2"

    parts = daemon.rpc("bdev_split_create", base_bdev="Malloc2", split_count=2, split_size_mb=1)
    assert parts == ["Malloc2p0", "Malloc2p1"]
    second = daemon.bdevs()["Malloc2p1"]
    assert second["num_blocks"] == 2048
    assert second["driver_specific"] == {"split": {"base_bdev": "Malloc2", "offset_blocks": 2048}}


def test_targets_and_luns(daemon):
    daemon.controller("vm", delay=True)
    for name, target, lun, given in [
        ("a", 1, 0, 1),
        ("b", -1, 0, 0),
        ("c", 1, 7, 1),
        ("d", -1, 0, 2),
    ]:
        disk = daemon.malloc(name)
        assert daemon.rpc(ADD, ctrlr="vm", scsi_target_num=target, lun=lun, bdev_name=disk) == given
    assert luns(daemon, "vm") == {(0, 0): "b", (1, 0): "a", (1, 7): "c", (2, 0): "d"}

    assert not daemon.socket("vm").exists()
    daemon.rpc("vhost_start_scsi_controller", ctrlr="vm")
    assert daemon.socket("vm").is_socket()

    daemon.rpc(REMOVE, ctrlr="vm", scsi_target_num=1, lun=0)
    daemon.rpc("bdev_malloc_delete", name="d")
    assert luns(daemon, "vm") == {(0, 0): "b", (1, 7): "c"}
    daemon.rpc(REMOVE, ctrlr="vm", scsi_target_num=1)
    assert luns(daemon, "vm") == {(0, 0): "b"}

    daemon.rpc("vhost_delete_controller", ctrlr="vm")
    assert not daemon.socket("vm").exists()
    assert daemon.bdevs()["b"]["claimed"] is False


def test_a_full_controller_has_no_free_target(daemon):
    parts = daemon.rpc("bdev_split_create", base_bdev=daemon.malloc("M"), split_count=257)
    daemon.controller("vm", *parts[:256])
    error = daemon.error(ADD, ctrlr="vm", scsi_target_num=-1, bdev_name=parts[256])
    assert "All 256 targets" in error.message


def test_groups_share_limits_and_end_with_their_last_member(daemon):
    def limit(name, **params):
        daemon.rpc("bdev_set_qos_limit", name=name, **params)
        return daemon.bdevs()[name]

    daemon.malloc("a")
    daemon.malloc("b")
    limit("a", rw_ios_per_sec=20000, r_mbytes_per_sec=5)
    limit("a", group="tenant", rw_mbytes_per_sec=100)
    assert limit("a", r_mbytes_per_sec=0, w_mbytes_per_sec=7)["assigned_rate_limits"] == {
        "rw_ios_per_sec": 20000,
        "rw_mbytes_per_sec": 0,
        "r_mbytes_per_sec": 0,
        "w_mbytes_per_sec": 7,
    }
    assert limit("b", group="tenant")["qos_group"]["rw_mbytes_per_sec"] == 100
    daemon.rpc("bdev_malloc_delete", name="a")
    assert "qos_group" not in limit("b", group="")
    assert limit("b", group="tenant")["qos_group"]["rw_mbytes_per_sec"] == 0


@pytest.mark.threads
def test_statistics_follow_a_guests_requests(daemon):
    def stats(**params):
        return daemon.rpc("bdev_get_iostat", names=["M"], **params)

    with ScsiFrontend(daemon.controller("vm", daemon.malloc("M")), queues=2) as vm:
        vm.clear_unit_attentions()
        daemon.rpc("bdev_reset_iostat")
        vm.write(0, bytes(1024))
        for _ in range(3):
            vm.read(0, 8)

        (session,) = daemon.rpc("vhost_get_controllers")[0]["sessions"]
        assert (session["started"], session["max_queues"], session["name"]) == (True, 4, "vms0")
        reactors = daemon.rpc("framework_get_reactors")["reactors"]
        queues = [queue for reactor in reactors for queue in reactor["queues"]]
        assert {queue["queue"] for queue in queues if queue["ctrlr"] == "vm"} >= {2, 3}
        assert sum(reactor["busy"] for reactor in reactors) > 0
        assert "vm" in daemon.error("vhost_delete_controller", ctrlr="vm").message

    assert sum(channel["num_read_ops"] for channel in stats(per_channel=True)["channels"]) == 3
    (disk,) = stats(reset_mode="all")["bdevs"]
    counted = {"num_read_ops": 3, "bytes_read": 12288, "num_write_ops": 1, "bytes_written": 1024}
    assert disk.items() >= counted.items()
    assert stats()["bdevs"][0]["bytes_read"] == 0


def test_log_levels_and_flags(daemon):
    daemon.rpc("log_set_level", level="ERROR")
    assert daemon.rpc("log_get_level") == "ERROR"
    daemon.rpc("log_set_flag", flag="rpc")
    daemon.error("bdev_get_bdevs", name="two\nlines")
    wait_until(lambda: r"two\x0alines" in daemon.log())
    daemon.rpc("log_clear_flag", flag="all")
    assert set(daemon.rpc("log_get_flags").values()) == {False}


def test_a_number_beyond_64_bits_does_not_wrap(daemon):
    """json-c 0.16 makes it the largest number, and 0.18 refuses it."""
    message = daemon.error("bdev_malloc_create", **DISK | {"num_blocks": 2**64 + 8}).message
    assert "must be from 1 to" in message or "number expected" in message
    assert daemon.bdevs() == {}

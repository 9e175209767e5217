"""Saving, keeping and loading configurations."""

import json
import os
import socket

import pytest
from support.calls import delay_device
from support.daemon import Daemon, cpu_mask, wait_until
from support.frontend import ScsiFrontend
from support.kept import config_of, kept_text

ADD = "vhost_scsi_controller_add_target"
DISK = {"num_blocks": 2048, "block_size": 512}

# Every later version must load this as it is.
FORMAT_1 = """{
  "subsystems": [
    {"subsystem": "bdev", "config": [
      {"method": "bdev_null_create", "params": {"name": "disk é", "num_blocks": 2048,
        "block_size": 512, "uuid": "6350dc8a-1945-49c4-b7c7-6e0525929e43"}},
      {"method": "bdev_set_qos_limit", "params": {"name": "disk é", "rw_ios_per_sec": 500,
        "rw_mbytes_per_sec": 0, "r_mbytes_per_sec": 0, "w_mbytes_per_sec": 0, "group": "g"}}]},
    {"subsystem": "scsi", "config": []},
    {"subsystem": "vhost_scsi", "config": [
      {"method": "vhost_create_scsi_controller", "params": {"ctrlr": "vm", "delay": true}},
      {"method": "vhost_scsi_controller_add_target", "params": {"ctrlr": "vm",
        "scsi_target_num": 3, "bdev_name": "disk é", "lun": 2, "readonly": true, "serial": "S1"}},
      {"method": "vhost_start_scsi_controller", "params": {"ctrlr": "vm"}}]},
    {"subsystem": "vhost_blk", "config": []}
  ],
  "vscsid_format": 1
}
"""
SAVED_AGAIN = [*json.loads(FORMAT_1)["subsystems"], {"subsystem": "nbd", "config": []}]


def listings(daemon):
    return daemon.bdevs(), daemon.rpc("vhost_get_controllers")


def furnish(daemon):
    daemon.malloc("ram", md_size=8, dif_type=1, physical_block_size=4096)
    daemon.rpc("bdev_split_create", base_bdev="ram", split_count=2)
    daemon.rpc("bdev_split_create", base_bdev="ramp1", split_count=2, split_size_mb=1)
    daemon.rpc("bdev_null_create", name="null", **DISK)
    daemon.rpc("bdev_null_resize", name="null", new_size=5)
    for engine in ["aio", "uring"]:
        daemon.image(engine)
        daemon.rpc(f"bdev_{engine}_create", name=engine, filename=engine, shared=True)
        daemon.image(engine, 32)
        daemon.rpc(f"bdev_{engine}_rescan", name=engine)
    daemon.rpc("bdev_set_qos_limit", name="aio", rw_ios_per_sec=2000)
    daemon.rpc("bdev_set_qos_limit", name="aio", group="g", w_mbytes_per_sec=9)
    daemon.rpc("bdev_set_qos_limit", name="ramp0", group="g")

    daemon.controller("one", "ramp0", "aio", "ramp1p1", cpumask=cpu_mask(1))
    daemon.rpc("vhost_controller_set_coalescing", ctrlr="one", delay_base_us=8, iops_threshold=900)
    daemon.controller("later", "aio", delay=True)
    options = {"lun": 5, "readonly": True, "serial": "S-1", "wwn": "5000c50012345678"}
    daemon.rpc(ADD, ctrlr="one", scsi_target_num=200, bdev_name="null", **options)
    daemon.rpc(
        "vhost_create_blk_controller", ctrlr="blk", dev_name="uring", readonly=True, serial="B"
    )


def test_a_saved_configuration_makes_the_same_daemon(start_daemon):
    first = start_daemon()
    furnish(first)
    disks, controllers = listings(first)
    assert (disks["null"]["num_blocks"], disks["uring"]["num_blocks"]) == (10240, 65536)
    saved = first.cli("save_config").stdout
    first.stop()

    # Elsewhere, so that a relative path or an identity that was not pinned would show.
    by_flag, by_call = start_daemon(config=json.loads(saved)), start_daemon()
    by_call.cli("load_config", stdin=saved)
    for second in [by_flag, by_call]:
        for controller in controllers:
            controller["socket"] = str(second.socket(controller["ctrlr"]).resolve())
        assert listings(second) == (disks, controllers)
        assert second.save_config() == json.loads(saved)
        assert second.socket("one").exists() and not second.socket("later").exists()


@pytest.mark.parametrize(("count", "blocks_each"), [(2, 16384), (3, 10922)])
def test_parts_stay_in_place_when_their_base_grows(daemon, count, blocks_each):
    daemon.rpc("bdev_aio_create", name="A", filename=daemon.image("file", 16))
    daemon.rpc("bdev_split_create", base_bdev="A", split_count=count)
    daemon.image("file", 64)
    daemon.restart()
    assert daemon.bdevs()["Ap1"]["driver_specific"]["split"]["offset_blocks"] == blocks_each


def test_what_vanishes_with_a_deleted_device_is_not_saved(daemon):
    furnish(daemon)
    daemon.rpc("bdev_malloc_delete", name="ram")
    daemon.rpc("bdev_uring_delete", name="uring")
    text = json.dumps(daemon.save_config())
    assert '"ram' not in text and "uring" not in text
    daemon.restart()
    assert list(daemon.bdevs()) == ["null", "aio"]


def test_a_hung_deletion_blocks_no_call_and_spoils_no_save(daemon):
    latencies = {f"{kind}_{op}_latency": 0 for kind in ["avg", "p99"] for op in ["read", "write"]}
    latencies["avg_read_latency"] = 3600 * 10**6
    daemon.rpc("bdev_delay_create", name="slow", base_bdev_name=daemon.malloc("M"), **latencies)
    daemon.rpc("bdev_error_create", base_name="slow")
    middle = "EE_slow"
    daemon.controller("vm", *daemon.rpc("bdev_split_create", base_bdev=middle, split_count=2))
    with ScsiFrontend(daemon.socket("vm")) as vm, daemon.connect() as deleter:
        vm.clear_unit_attentions(target=1)
        vm.submit_read(0, 1, target=1)
        vm.command("00 00 00 00 00 00")  # so the read has been taken
        deleter.send({"id": 1, "method": "bdev_error_delete", "params": {"name": middle}})
        wait_until(lambda: list(daemon.bdevs()) == ["M", "slow", "EE_slowp0"])
        meanwhile = json.dumps(daemon.save_config())
        release = {"latency_type": "avg_read", "latency_us": 0}
        daemon.rpc("bdev_delay_update_latency", delay_bdev_name="slow", **release)
        assert deleter.receive()["result"] is True
    assert '"slow"' in meanwhile and "EE_slow" not in meanwhile


def test_format_1(new_daemon):
    daemon = new_daemon("--keep-config", "kept.json")
    (daemon.dir / "kept.json").write_text(FORMAT_1)
    assert daemon.start().save_config()["subsystems"] == SAVED_AGAIN
    migrated = {"subsystems": SAVED_AGAIN, "vscsid_format": 2}
    wait_until(lambda: json.loads(kept_text(daemon)) == migrated)


def test_a_kept_configuration_follows_every_change(start_daemon):
    daemon = start_daemon("--keep-config", "kept.json", config=[("bdev_malloc_create", DISK)])
    furnish(daemon)
    daemon.rpc("bdev_malloc_delete", name="Malloc0")  # which -c must not bring back
    before = listings(daemon)
    daemon.restart(kill=True)
    assert listings(daemon) == before
    daemon.restart()
    assert listings(daemon) == before


def test_a_change_that_cannot_be_kept_is_reported(new_daemon):
    daemon = new_daemon("--keep-config", "folder/kept.json")
    (daemon.dir / "folder").mkdir()
    daemon.start()
    (daemon.dir / "folder").rename(daemon.dir / "away")
    assert "a restart would lose it" in daemon.error("bdev_malloc_create", **DISK).message
    (daemon.dir / "away").rename(daemon.dir / "folder")
    daemon.malloc("second")
    daemon.restart(kill=True)
    assert list(daemon.bdevs()) == ["Malloc0", "second"]


def test_no_socket_opens_before_the_last_entry(start_daemon):
    daemon = start_daemon("-L", "rpc")
    text = config_of(
        ("vhost_create_scsi_controller", {"ctrlr": "vm"}),
        ("vhost_start_scsi_controller", {"ctrlr": "vm"}),
        ("bdev_malloc_create", DISK),
        ("vhost_create_blk_controller", {"ctrlr": "blk", "dev_name": "Malloc0"}),
        ("bdev_get_bdevs", {"name": "gate", "timeout": 100_000}),
        (ADD, {"ctrlr": "vm", "scsi_target_num": 0, "bdev_name": "gate"}),
    )
    with daemon.connect() as loader:
        loader.send({"id": 1, "method": "framework_load_config", "params": {"text": text}})
        wait_until(lambda: len(daemon.rpc("vhost_get_controllers")) == 2)
        assert not daemon.socket("vm").exists() and not daemon.socket("blk").exists()
        daemon.malloc("gate")
        assert loader.receive()["result"] == []
    for name in ["vm", "blk"]:
        with socket.socket(socket.AF_UNIX) as vm:
            vm.connect(str(daemon.socket(name)))


def test_a_configuration_in_spdks_order_with_its_tuning(start_daemon):
    tuning = {"method": "iobuf_set_options", "params": {"small_pool_count": 8192}}
    zeroes = {"optimal_io_boundary": 0, "md_size": 0, "dif_type": 0, "dif_pi_format": 0}
    devices = [
        {"method": "bdev_set_options", "params": {"bdev_auto_examine": True}},
        {"method": "bdev_split_create", "params": {"base_bdev": "Mp0", "split_count": 1}},
        {"method": "bdev_split_create", "params": {"base_bdev": "M", "split_count": 2}},
        [{"method": "bdev_malloc_create", "params": DISK | zeroes | {"name": "M"}}],
        {"method": "bdev_wait_for_examine"},
    ]
    subsystems = {"iobuf": [tuning, tuning], "bdev": devices, "nbd": [], "scsi": None}
    config = [{"subsystem": name, "config": calls} for name, calls in subsystems.items()]
    daemon = start_daemon(config={"subsystems": config})
    assert list(daemon.bdevs()) == ["M", "Mp0", "Mp1", "Mp0p0"]
    daemon.stop()
    (notice,) = [line for line in daemon.log().splitlines() if "passed over" in line]
    assert "iobuf_set_options" in notice and "bdev_set_options" in notice


@pytest.fixture(scope="module")
def in_use():
    with Daemon() as daemon:
        daemon.controller("old", daemon.malloc("old"))
        yield daemon


@pytest.mark.parametrize(
    ("last", "words"),
    [
        (("bdev_ocf_create", {}), "entry 6 (bdev_ocf_create): Method not found"),
        (("bdev_malloc_create", {}), "entry 6 (bdev_malloc_create): bdev_malloc_create needs"),
        (("bdev_malloc_create", DISK | {"name": "old"}), "entry 6 (bdev_malloc_create)"),
        ((ADD, {"ctrlr": "new", "scsi_target_num": 1, "bdev_name": "lvs/vol"}), "lvs/vol"),
        (("vhost_create_scsi_controller", {"ctrlr": "log"}), "is not a socket"),
        (("framework_load_config", {"text": "{}"}), "cannot load another"),
        (("bdev_malloc_delete", {"name": "old"}), "could not be undone"),
    ],
)
def test_a_failed_load_leaves_nothing_half_made(in_use, last, words):
    before = listings(in_use), sorted(os.listdir(in_use.dir))
    text = config_of(
        ("bdev_malloc_create", DISK),
        ("bdev_null_create", DISK | {"name": "N"}),
        ("bdev_split_create", {"base_bdev": "N", "split_count": 2}),
        ("vhost_create_scsi_controller", {"ctrlr": "new"}),
        (ADD, {"ctrlr": "old", "scsi_target_num": 0, "lun": 1, "bdev_name": "Np0"}),
        last,
    )
    assert words in in_use.error("framework_load_config", text=text).message
    assert (listings(in_use), sorted(os.listdir(in_use.dir))) == before


def test_a_failed_load_restores_the_settings_of_older_objects(daemon):
    furnish(daemon)
    delay_device(daemon, daemon.malloc("base"), average_us=5)
    daemon.rpc("bdev_set_qos_limit", name="null", group="alone", rw_ios_per_sec=7000)
    before = listings(daemon), daemon.save_config()
    text = config_of(
        ("bdev_set_qos_limit", {"name": "aio", "rw_ios_per_sec": 1, "r_mbytes_per_sec": 2}),
        ("bdev_set_qos_limit", {"name": "null", "group": "g", "w_mbytes_per_sec": 3}),
        ("bdev_set_qos_limit", {"name": "uring", "group": "new", "w_mbytes_per_sec": 4}),
        ("bdev_set_qos_limit", {"name": "ramp0", "group": ""}),
        ("bdev_nvme_set_options", {"action_on_timeout": "abort", "bdev_retry_count": 9}),
        (
            "bdev_delay_update_latency",
            {"delay_bdev_name": "slow", "latency_type": "avg_read", "latency_us": 6},
        ),
        (
            "vhost_controller_set_coalescing",
            {"ctrlr": "one", "delay_base_us": 0, "iops_threshold": 0},
        ),
        ("vhost_start_scsi_controller", {"ctrlr": "later"}),
        ("bdev_null_create", DISK | {"name": "null"}),
    )
    assert "entry 9 (bdev_null_create)" in daemon.error("framework_load_config", text=text).message
    assert (listings(daemon), daemon.save_config()) == before


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + FORMAT_1.replace("\n", "\r\n"),
        "// first\n" + FORMAT_1.replace('"config": []', '/* none */ "config": []') + "// last",
        FORMAT_1.replace("}}]}", "},},],}"),
    ],
    ids=["windows", "comments", "commas"],
)
def test_files_as_people_save_them(new_daemon, text):
    daemon = new_daemon("-c", "edited.json")
    (daemon.dir / "edited.json").write_bytes(text.encode())
    assert daemon.start().save_config()["subsystems"] == SAVED_AGAIN
    daemon.rpc("vhost_delete_controller", ctrlr="vm")
    daemon.rpc("bdev_null_delete", name="disk é")
    daemon.cli("load_config", "-j", daemon.dir / "edited.json")
    assert daemon.save_config()["subsystems"] == SAVED_AGAIN


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (FORMAT_1.replace('"scsi",', '"scsi"').encode(), "line 8: object value separator"),
        (FORMAT_1.encode()[:60], "line 4: the text ends before the JSON does"),
        (FORMAT_1.encode() * 2, "line 18: more text follows"),
        (FORMAT_1.encode("latin-1"), "line 4: the text is not UTF-8"),
        (FORMAT_1.encode("utf-16"), "line 1: the text is not UTF-8"),
        (b"", "line 1: the text ends"),
        (b"[]", "not an object"),
        (b"```json\n{}\n```", "line 1: unexpected character at '```json'"),
        (b"{\n  # my disks\n}", "line 2: quoted object property name expected at '# my disks'"),
        ("{\n\n\u201csubsystems\u201d: []}".encode(), "at '\u201csubsystems"),
        (b'{"subsystem": "bdev"}', 'must have a "config"'),
        (b'{"subsystem": "bdev", "config": [{}]}', "entry 1: It must be an object with"),
        (b'{"Subsystems": []}', 'no "subsystems" list'),
        (FORMAT_1.replace('format": 1', 'format": 3').encode(), "A later vscsid"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_the_same_words_by_every_way_in(in_use, new_daemon, content, words):
    checker = new_daemon("--check-config", "bad.json")
    (checker.dir / "bad.json").write_bytes(content)
    assert words in checker.refusal()
    assert words in in_use.cli("load_config", "-j", checker.dir / "bad.json", check=False).stderr


def test_a_name_that_only_looks_the_same_is_pointed_out(daemon):
    daemon.malloc("disk \u00e9")
    for name in ["disk e\u0301", "Disk \u00e9", "disk\u00a0\u00e9", "disk \u00e9 "]:
        text = config_of(("vhost_create_blk_controller", {"ctrlr": "vm", "dev_name": name}))
        assert (
            "'disk \u00e9' differs only" in daemon.error("framework_load_config", text=text).message
        )


def test_checking_a_file_starts_nothing(new_daemon):
    daemon = new_daemon("--check-config", "good.json")
    (daemon.dir / "good.json").write_text(FORMAT_1)
    daemon.spawn()
    assert daemon.wait() == 0
    assert sorted(os.listdir(daemon.dir)) == ["good.json", "log"]


def test_five_thousand_disks_on_five_hundred_controllers(start_daemon):
    daemon = start_daemon(reactors=1)
    calls = [("vhost_create_scsi_controller", {"ctrlr": f"vm{n}"}) for n in range(500)]
    for n in range(5000):
        calls.append(("bdev_null_create", DISK | {"name": f"N{n}"}))
        calls.append((ADD, {"ctrlr": f"vm{n % 500}", "scsi_target_num": -1, "bdev_name": f"N{n}"}))
    daemon.rpc("framework_load_config", text=config_of(*calls))
    assert len(daemon.bdevs()) == len(daemon.rpc("scsi_get_devices")) == 5000

    # What it saves is within the limits of a request: it is refused only for its first name.
    again = daemon.cli("load_config", stdin=daemon.cli("save_config").stdout, check=False)
    assert "'N0' exists already" in again.stderr

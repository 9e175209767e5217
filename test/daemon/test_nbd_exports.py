"""Making and deleting NBD exports, who may share their devices, and their configuration."""

import json
import stat

import pytest
from support.daemon import wait_until
from support.exports import client, export, exports, failure, uri, wait_connections
from support.kept import KEEP, config_of, kept_calls, visit
from support.storage import noise
from support.vhost import blk_controller, file_disk

MIB = 1 << 20


def refusal(daemon, disk, path="other.nbd", **params):
    return daemon.error("nbd_export_create", bdev_name=disk, path=path, **params).message


def test_a_writer_is_refused_beside_a_vm_and_a_reader_is_not(daemon):
    parts = daemon.rpc("bdev_split_create", base_bdev=daemon.malloc("base"), split_count=3)
    export(daemon, parts[0], "early.nbd")
    daemon.controller("scsi", parts[0])
    blk_controller(daemon, parts[1], "blk")
    assert "in use by the SCSI disk" in refusal(daemon, parts[0], writable=True)
    assert "in use by the blk controller 'blk'" in refusal(daemon, parts[1], writable=True)
    assert "in use by the parts of 'base'" in refusal(daemon, "base", writable=True)
    with visit(daemon, "scsi") as vm, client(export(daemon, "base")) as reader:
        vm.write(1, noise(512, 1))
        assert reader.pread(512, 512) == noise(512, 1)

    export(daemon, parts[2], "writer.nbd", writable=True)
    for method, params in [
        ("nbd_export_create", {"bdev_name": parts[2], "path": "second.nbd", "writable": True}),
        ("vhost_create_blk_controller", {"ctrlr": "late", "dev_name": parts[2]}),
        ("bdev_split_create", {"base_bdev": parts[2], "split_count": 1}),
        (
            "vhost_scsi_controller_add_target",
            {"ctrlr": "scsi", "scsi_target_num": 1, "bdev_name": parts[2]},
        ),
    ]:
        assert "in use by the NBD export" in daemon.error(method, **params).message
    daemon.rpc("nbd_export_delete", path="writer.nbd")
    blk_controller(daemon, parts[2], "late")


def test_the_socket_is_private_and_bad_calls_change_nothing(start_daemon, tmp_path):
    daemon = start_daemon("--socket-mode", "666")
    export(daemon, daemon.malloc("disk"))
    path = daemon.dir / "disk.nbd"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    (daemon.dir / "precious").write_text("data")
    file_disk(daemon, "image", tmp_path / "image", readonly=True)
    before = daemon.save_config()

    assert "serves 'disk' already" in refusal(daemon, "disk", "disk.nbd")
    assert "serves 'disk' already" in refusal(daemon, "disk", str(path))
    assert "Another running process" in refusal(daemon, "disk", "rpc.sock")
    assert "is not a socket" in refusal(daemon, "disk", "precious")
    assert "Use a folder that exists" in refusal(daemon, "disk", "missing/x")
    assert "Linux allows 107" in refusal(daemon, "disk", "x" * 200)
    assert "socket's name" in refusal(daemon, "disk", "")
    assert "nothing" in refusal(daemon, "nothing")
    assert "is read-only" in refusal(daemon, "image", writable=True)
    assert "not a snapshot" in refusal(daemon, "disk", changed_since="image")
    assert "Nothing is exported" in daemon.error("nbd_export_delete", path="precious").message
    assert "Nothing is exported" in daemon.error("nbd_stop_disk", nbd_device=str(path)).message
    error = daemon.error("nbd_start_disk", bdev_name="disk", nbd_device="precious")
    assert "not an NBD device" in error.message

    assert daemon.save_config() == before and (daemon.dir / "precious").read_text() == "data"
    assert not daemon.bdevs()["image"]["claimed"]
    daemon.rpc("nbd_export_delete", path=str(path))
    assert not exports(daemon) and not list(daemon.dir.glob("disk.nbd*"))


@pytest.mark.threads
def test_an_export_grows_and_ends_with_its_device(daemon):
    daemon.rpc("bdev_null_create", name="disk", num_blocks=2048, block_size=512)
    address = export(daemon, "disk", writable=True)
    with client(address) as old:
        daemon.rpc("bdev_null_resize", name="disk", new_size=2)
        with client(address) as new:
            assert (old.get_size(), new.get_size()) == (MIB, 2 * MIB)
            new.pwrite(bytes(512), 2 * MIB - 512)
            wait_connections(daemon, 2)
        daemon.rpc("bdev_null_delete", name="disk")
        failure(old.pread, 512, 0)
    assert not exports(daemon) and not (daemon.dir / "disk.nbd").exists()


def test_exports_are_kept_and_wait_for_their_device(start_daemon, tmp_path):
    daemon = start_daemon(*KEEP)
    image, away = tmp_path / "image", tmp_path / "away"
    export(daemon, file_disk(daemon, "disk", image), "reader.nbd")
    export(daemon, "disk", "dropped.nbd")
    with client(export(daemon, "disk", writable=True)) as writer:
        writer.pwrite(noise(4096, 1), 0)
        daemon.kill()
    image.rename(away)
    daemon.start()
    assert [each["state"] for each in exports(daemon).values()] == ["waiting"] * 3
    assert "It needs 'disk'" in exports(daemon)["disk.nbd"]["reason"]
    export(daemon, daemon.malloc("other"), str(daemon.dir / "dropped.nbd"))
    assert len(daemon.rpc("nbd_get_exports")) == 3
    daemon.rpc("nbd_export_delete", path="dropped.nbd")

    away.rename(image)
    wait_until(lambda: [each["state"] for each in exports(daemon).values()] == ["online"] * 2)
    with client(uri(daemon, "reader.nbd")) as reader:
        assert reader.is_read_only() and reader.pread(4096, 0) == noise(4096, 1)
        assert [call["params"] for call in kept_calls(daemon)[-2:]] == [
            {"bdev_name": "disk", "path": "reader.nbd"},
            {"bdev_name": "disk", "path": "disk.nbd", "writable": True},
        ]
        daemon.stop()
    assert not list(daemon.dir.glob("*.nbd*"))


def test_a_reader_starts_beside_a_vm_and_a_failed_load_is_undone(daemon):
    export(daemon, daemon.malloc("disk"))
    daemon.controller("vm", "disk")
    daemon.restart()
    assert exports(daemon)["disk.nbd"]["state"] == "online"
    text = config_of(
        ("nbd_export_create", {"bdev_name": "disk", "path": "good.nbd"}),
        ("nbd_export_create", {"bdev_name": "disk", "path": "bad.nbd", "writable": True}),
    )
    assert "in use" in daemon.error("framework_load_config", text=text).message
    assert list(exports(daemon)) == ["disk.nbd"] and not (daemon.dir / "good.nbd").exists()


def test_spdks_entry_waits_while_the_host_lacks_its_device(start_daemon, tmp_path):
    entry = {"nbd_device": str(tmp_path / "nbd0"), "bdev_name": "disk"}
    disk = {"name": "disk", "num_blocks": 2048, "block_size": 512}
    text = config_of(("bdev_malloc_create", disk), ("nbd_start_disk", entry))
    daemon = start_daemon(config=json.loads(text))
    (listed,) = daemon.rpc("nbd_get_disks", nbd_device=entry["nbd_device"])
    assert listed.items() >= (entry | {"state": "waiting"}).items()
    assert "modprobe nbd" in listed["reason"]
    assert daemon.rpc("framework_get_config", name="nbd") == [
        {"method": "nbd_start_disk", "params": entry}
    ]
    error = daemon.error("vhost_create_blk_controller", ctrlr="vm", dev_name="disk")
    assert "in use by the entry nbd_start_disk" in error.message
    daemon.rpc("nbd_stop_disk", nbd_device=entry["nbd_device"])
    assert daemon.rpc("nbd_get_disks") == []

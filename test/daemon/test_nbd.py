"""What NBD clients get from an export: libnbd's tools and bindings, and QEMU's."""

import json
import os
import random
import socket
import struct
from pathlib import Path

import pytest
from support.calls import iostat, limit
from support.daemon import Daemon, wait_until
from support.exports import client, export, exports, extents, failure, nbd, run, wait_connections
from support.keys import encrypt
from support.storage import noise
from support.vhost import delayed, file_disk, hanging, leaving_nothing, neighbour

KIB, MIB = 1 << 10, 1 << 20
DATA, HOLE = 0, nbd.STATE_HOLE | nbd.STATE_ZERO


@pytest.fixture(scope="module")
def shared_daemon():
    with Daemon() as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon):
    yield shared_daemon
    for controller in shared_daemon.rpc("vhost_get_controllers"):
        wait_until(lambda: not shared_daemon.rpc("vhost_get_controllers")[0]["sessions"])
        shared_daemon.rpc("vhost_delete_controller", ctrlr=controller["ctrlr"])
    for name, disk in shared_daemon.bdevs().items():
        method = {"Malloc disk": "bdev_malloc_delete", "URING bdev": "bdev_uring_delete"}
        if disk["product_name"] in method:
            shared_daemon.rpc(method[disk["product_name"]], name=name)
    assert not exports(shared_daemon)


def make_disk(daemon, kind, folder):
    """Each has at least 8 MiB, and reads as zeroes."""
    if kind == "file":
        return file_disk(daemon, "file", folder / "disk.img", mib=8)
    if kind == "split":
        return daemon.rpc("bdev_split_create", base_bdev=daemon.malloc("base"), split_count=2)[1]
    if kind in ("raid0", "concat"):
        members = [daemon.malloc(name, mib=mib) for name, mib in [("a", 4), ("b", 6)]]
        daemon.rpc(
            "bdev_raid_create", name="raid", raid_level=kind, strip_size_kb=64, base_bdevs=members
        )
        return "raid"
    protection = {"md_size": 8, "dif_type": 1} if kind == "protected" else {}
    return daemon.malloc("ram", mib=8, block_size=4096 if kind == "4k" else 512, **protection)


def raw_client(daemon, path="disk.nbd"):
    """A socket that has been through the oldest handshake, by the export's name."""
    raw = socket.socket(socket.AF_UNIX)
    raw.connect(str(daemon.dir / path))
    assert raw.recv(18, socket.MSG_WAITALL) == b"NBDMAGICIHAVEOPT\0\3"
    raw.sendall(struct.pack(">I8sII", 1, b"IHAVEOPT", 1, 0))
    assert raw.recv(134, socket.MSG_WAITALL)[10:] == bytes(124)
    return raw


def command(kind, offset, length, flags=0):
    return struct.pack(">IHHQQI", 0x25609513, flags, kind, 7, offset, length)


def simple_reply(raw):
    """Returns its error."""
    magic, error, cookie = struct.unpack(">IIQ", raw.recv(16, socket.MSG_WAITALL))
    assert (magic, cookie) == (0x67446698, 7)
    return error


# ---- Tools ----


@pytest.mark.parametrize("writable", [False, True])
def test_what_an_export_offers(daemon, writable):
    address = export(daemon, daemon.malloc("disk"), writable=writable)
    (info,) = json.loads(run("nbdinfo", "--json", "--list", address))["exports"]
    changing = ["can_flush", "can_fua", "can_trim", "can_zero", "can_fast_zero"]
    offered = {name for name, value in info.items() if value is True}
    assert offered == {"can_multi_conn", *(changing if writable else ["is_read_only"])}
    assert (info["export-size"], info["contexts"]) == (16 * MIB, ["base:allocation"])
    sizes = [info[f"block_size_{which}"] for which in ["minimum", "preferred", "maximum"]]
    assert sizes == [1, 4096, 32 * MIB]
    assert failure(nbd.NBD().connect_uri, address.replace("///", "///other")) == "ENOENT"


@pytest.mark.parametrize("kind", ["4k", "file", "protected"])
def test_an_image_is_imported_and_backed_up(daemon, tmp_path, kind):
    disk = make_disk(daemon, kind, tmp_path)
    address = export(daemon, disk, writable=True)
    raw, old, qcow2 = tmp_path / "os.raw", tmp_path / "old.raw", tmp_path / "os.qcow2"
    content = noise(3 * MIB + 512, 1) + bytes(4 * MIB) + noise(MIB - 512, 2)
    raw.write_bytes(content)
    old.write_bytes(noise(8 * MIB - 77, 3))
    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", raw, qcow2)

    run("nbdcopy", "--flush", old, address)
    run("nbdcopy", address, tmp_path / "old.copy")
    assert (tmp_path / "old.copy").read_bytes() == old.read_bytes() + bytes(77)

    run("qemu-img", "convert", "-n", "-W", "-f", "qcow2", "-O", "raw", qcow2, address)
    run("qemu-img", "convert", "-f", "raw", "-O", "qcow2", address, tmp_path / "backup.qcow2")
    run("qemu-img", "compare", "-F", "raw", tmp_path / "backup.qcow2", raw)
    assert (tmp_path / "backup.qcow2").stat().st_size < 5 * MIB
    assert any(state == HOLE and length > 3 * MIB for _, length, state in extents(address))


@pytest.mark.parametrize("kind", ["ram", "file", "split", "raid0", "concat", "protected"])
def test_the_map_shows_what_was_written_and_trimmed(daemon, tmp_path, kind):
    address = export(daemon, make_disk(daemon, kind, tmp_path), writable=True)
    with client(address) as handle:
        handle.pwrite(noise(3 * MIB, 1), 2 * MIB + 4096)
        handle.trim(MIB, 3 * MIB)
        end = handle.get_size()
        first = []
        handle.block_status(
            end - 100, 100, lambda *args: first.extend(args[2]), nbd.CMD_FLAG_REQ_ONE
        )
    edges = [0, 2 * MIB + 4096, 3 * MIB, 4 * MIB, 5 * MIB + 4096, end]
    states = [HOLE, DATA, HOLE, DATA, HOLE]
    expected = [(edges[i], edges[i + 1] - edges[i], states[i]) for i in range(5)]
    assert extents(address) == expected
    assert first == [edges[1] - 100, HOLE]


def test_a_hole_under_encryption_is_not_taken_for_zeroes(daemon, tmp_path):
    disk = encrypt(daemon, make_disk(daemon, "file", tmp_path), noise(64, 1))
    address, image, copy = export(daemon, disk, writable=True), tmp_path / "os", tmp_path / "copy"
    image.write_bytes(noise(MIB, 2))
    os.truncate(image, 2 * MIB)
    run("nbdcopy", "--flush", image, address)
    assert extents(address) == [(0, 2 * MIB, DATA), (2 * MIB, 6 * MIB, nbd.STATE_HOLE)]
    with client(address) as handle:
        content = handle.pread(8 * MIB, 0)
        assert failure(handle.zero, MIB, 0, nbd.CMD_FLAG_FAST_ZERO) == "ENOTSUP"
    assert content[: 2 * MIB] == image.read_bytes() and any(content[-512:])
    for tool in ["nbdcopy"], ["qemu-img", "convert", "-f", "raw"]:
        run(*tool, address, copy)
        assert copy.read_bytes() == content
        copy.unlink()


def test_a_device_that_cannot_tell_is_all_data_and_never_zeroes_fast(daemon):
    daemon.rpc("bdev_null_create", name="null", num_blocks=2048, block_size=512)
    address = export(daemon, "null", writable=True)
    assert extents(address) == [(0, MIB, DATA)]
    with client(address) as handle:
        assert failure(handle.zero, MIB, 0, nbd.CMD_FLAG_FAST_ZERO) == "ENOTSUP"
    daemon.rpc("bdev_null_delete", name="null")


# ---- Commands ----


@pytest.mark.parametrize("structured", [True, False])
def test_commands_of_any_alignment_and_size_agree_with_a_model(daemon, structured):
    address = export(daemon, daemon.malloc("disk", mib=6, block_size=4096), writable=True)
    model, pool, chance = bytearray(6 * MIB), noise(6 * MIB, 0), random.Random(structured)
    with client(address, structured) as handle:
        for _ in range(150):
            length = chance.randint(1, chance.choice([100, 9000, 600 * KIB, 5 * MIB]))
            offset = chance.randint(0, len(model) - length)
            where, flags = slice(offset, offset + length), chance.choice([0, nbd.CMD_FLAG_FUA])
            action = chance.choice(["read", "write", "write", "zero", "trim"])
            if action == "read":
                assert handle.pread(length, offset) == model[where]
            elif action == "write":
                model[where] = pool[:length]
                handle.pwrite(pool[:length], offset, flags)
            elif action == "zero":
                model[where] = bytes(length)
                more = [0, nbd.CMD_FLAG_NO_HOLE, nbd.CMD_FLAG_FAST_ZERO]
                handle.zero(length, offset, flags | chance.choice(more))
            else:
                first, end = -(-offset // 4096) * 4096, (offset + length) // 4096 * 4096
                model[first:end] = bytes(max(end - first, 0))
                handle.trim(length, offset, flags)
        assert handle.pread(len(model), 0) == model


@pytest.mark.threads
def test_writes_to_parts_of_one_block_keep_each_other(daemon):
    address = export(daemon, delayed(daemon, daemon.malloc("disk"), 500), writable=True)
    with client(address) as even, client(address) as odd:
        for i in range(1, 33):
            (even, odd)[i % 2].aio_pwrite(nbd.Buffer.from_bytearray(bytearray([i])), i)
        for handle in even, odd:
            while handle.aio_in_flight():
                handle.poll(-1)
        assert even.pread(33, 0) == bytes(range(33))


def test_zeroing_with_no_hole_keeps_the_space(daemon, tmp_path):
    with client(export(daemon, make_disk(daemon, "file", tmp_path), writable=True)) as handle:
        handle.pwrite(noise(2 * MIB, 1), 0)
        handle.zero(MIB, 0, nbd.CMD_FLAG_NO_HOLE)
        handle.zero(MIB, MIB)
        assert handle.pread(2 * MIB, 0) == bytes(2 * MIB)
    assert (tmp_path / "disk.img").stat().st_blocks * 512 // MIB == 1


@pytest.mark.parametrize("structured", [True, False])
def test_bad_commands_fail_and_change_nothing(daemon, structured):
    disk = daemon.malloc("disk", mib=64)
    writing, reading = export(daemon, disk, writable=True), export(daemon, disk, "reader.nbd")
    end, data = 64 * MIB, noise(MIB, 1)
    with client(writing, structured) as writer, client(reading, structured) as reader:
        assert failure(writer.pwrite, data, end - 512) == "ENOSPC"
        assert failure(writer.pwrite, data, 2**64 - 512) == "ENOSPC"
        assert failure(writer.zero, 1024, end - 512) == "ENOSPC"
        assert failure(writer.pread, 1024, end - 512) == "EINVAL"
        assert failure(writer.trim, 1, end) == "EINVAL"
        assert failure(writer.pread, 0, 0) == "EINVAL"
        assert failure(writer.pread, 32 * MIB + 1, 0) == "EINVAL"
        assert failure(writer.cache, 512, 0) == "EINVAL"
        assert failure(writer.pwrite, data, 0, nbd.CMD_FLAG_NO_HOLE) == "EINVAL"
        slow_and_fast = nbd.CMD_FLAG_NO_HOLE | nbd.CMD_FLAG_FAST_ZERO
        assert failure(writer.zero, 512, 0, slow_and_fast) == "ENOTSUP"
        for call, what in [(reader.pwrite, data), (reader.zero, 512), (reader.trim, 512)]:
            assert failure(call, what, 0) == "EPERM"
        assert reader.pread(512, 0) == writer.pread(512, end - 512) == bytes(512)
    assert iostat(daemon)["num_write_ops"] == iostat(daemon)["num_unmap_ops"] == 0


@pytest.mark.parametrize("structured", [True, False])
def test_a_failure_of_the_disk_is_reported(daemon, structured):
    daemon.rpc("bdev_error_create", base_name=daemon.malloc("disk"))
    with client(export(daemon, "EE_disk", writable=True), structured) as handle:
        for io_type, call, *args in [
            ("read", handle.pread, MIB, 0),
            ("write", handle.pwrite, noise(MIB, 1), 0),
            ("read", handle.pwrite, b"part of a block", 3),
            ("flush", handle.flush),
            ("flush", handle.zero, 4096, 0, nbd.CMD_FLAG_FUA),
        ]:
            daemon.rpc(
                "bdev_error_inject_error", name="EE_disk", io_type=io_type, error_type="failure"
            )
            assert failure(call, *args) == "EIO"
            call(*args)


@pytest.mark.parametrize(
    "sent",
    [b"x" * 28, command(1, 0, 32 * MIB + 1), command(1, 0, 8192) + b"\1" * 5000],
    ids=["no command", "too long", "cut short"],
)
def test_a_broken_client_is_dropped_and_leaves_nothing(daemon, sent):
    export(daemon, daemon.malloc("disk", mib=64), writable=True)
    with leaving_nothing(daemon), raw_client(daemon) as raw:
        raw.sendall(command(7, 0, 512) + sent)
        raw.shutdown(socket.SHUT_WR)
        assert simple_reply(raw) == 22  # it has chosen no context
        while raw.recv(4096):
            pass
    assert iostat(daemon)["num_write_ops"] == 0


# ---- Isolation ----


def test_connections_are_limited_for_each_export(daemon):
    disk = daemon.malloc("disk")
    crowded, other = export(daemon, disk), export(daemon, disk, "other.nbd")
    crowd = [raw_client(daemon) for _ in range(16)]
    assert failure(nbd.NBD().connect_uri, crowded) is None  # it is closed before the greeting
    assert extents(other)
    crowd.pop().close()
    assert extents(crowded)
    for raw in crowd:
        raw.close()
    wait_connections(daemon, 0)


@pytest.mark.threads
def test_a_client_that_floods_and_never_reads_holds_up_nobody(daemon):
    disk = daemon.malloc("disk", mib=32)
    address = export(daemon, disk, writable=True)
    with client(address) as handle, raw_client(daemon) as flooder, raw_client(daemon) as staller:
        handle.pwrite(noise(MIB, 1), 0)
        flooder.sendall(command(0, 0, 32 * MIB) * 100)
        staller.sendall(command(1, 0, 4096) + b"unfinished")
        wait_until(lambda: iostat(daemon)["bytes_read"] >= 4 * MIB)
        with neighbour(daemon) as check_served:
            check_served()
        handle.pwrite(b"!", 5)
        assert handle.pread(1, 5) == b"!"
        assert iostat(daemon)["bytes_read"] < 8 * MIB
        daemon.rpc("nbd_export_delete", path="disk.nbd")


def test_a_hung_disk_holds_up_only_its_own_clients(daemon):
    slow = delayed(daemon, daemon.malloc("disk"))
    export(daemon, slow)
    others = [export(daemon, "disk", f"{reactor}.nbd") for reactor in range(2)]
    with raw_client(daemon) as raw:
        with hanging(daemon, slow):
            raw.sendall(command(0, 0, 512) * 100)
            for address in others:
                with client(address) as handle:
                    assert handle.pread(512, 0) == bytes(512)
            assert iostat(daemon, slow)["num_read_ops"] == 0
        assert simple_reply(raw) == 0


@pytest.mark.threads
def test_deleting_an_export_does_not_wait_for_a_rate_limit(daemon):
    export(daemon, daemon.malloc("disk", mib=32))
    limit(daemon, "disk", rw_ios_per_sec=1)
    with raw_client(daemon) as raw:
        raw.sendall(command(0, 0, 512) * 1000)
        assert simple_reply(raw) == 0
        daemon.rpc("nbd_export_delete", path="disk.nbd")
    assert iostat(daemon)["num_read_ops"] < 16
    assert not Path(daemon.dir / "disk.nbd").exists()

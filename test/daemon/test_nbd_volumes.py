"""Backing up volumes by NBD: their maps, and the blocks that changed between two snapshots."""

import json
import random

import pytest
from support.daemon import wait_until
from support.exports import CHANGES, client, export, exports, extents, nbd, run
from support.keys import encrypt
from support.storage import KIB, MIB, noise
from support.volumes import make_store, put, snapshot, store_on_file, volume

UNIT = 16 * KIB  # a subcluster


@pytest.fixture
def writer(daemon):
    """A client of the volume pool/vm."""
    make_store(daemon, daemon.malloc("drive", mib=128))
    with client(export(daemon, volume(daemon, "vm", mib=8), "vm.nbd", writable=True)) as handle:
        yield handle


def dirty(address):
    return [(offset, length) for offset, length, state in extents(address, CHANGES) if state]


def dirty_for_qemu(daemon):
    options = f"driver=nbd,server.type=unix,server.path={daemon.dir}/disk.nbd"
    listed = run(
        "qemu-img", "map", "--output=json", "--image-opts", f"{options},x-dirty-bitmap={CHANGES}"
    )
    return [(each["start"], each["length"]) for each in json.loads(listed) if not each["data"]]


def test_both_tools_list_what_changed_across_several_snapshots(daemon, writer):
    writer.pwrite(noise(4 * MIB, 1), 0)
    snapshot(daemon, "pool/vm", "mon")
    writer.pwrite(b"x", UNIT + 5)
    writer.trim(MIB, MIB)
    snapshot(daemon, "pool/vm", "tue")
    writer.zero(UNIT, 3 * MIB)
    writer.pwrite(noise(UNIT, 2), 6 * MIB)
    daemon.rpc("bdev_lvol_resize", name="pool/vm", size_in_mib=9)
    snapshot(daemon, "pool/vm", "wed")
    writer.pwrite(b"too late", 7 * MIB)

    address = export(daemon, "pool/wed", changed_since="pool/mon")
    expected = [(UNIT, UNIT), (MIB, MIB), (3 * MIB, UNIT), (6 * MIB, UNIT), (8 * MIB, MIB)]
    assert dirty(address) == dirty_for_qemu(daemon) == expected
    data = [(at, length) for at, length, state in extents(address) if not state & nbd.STATE_ZERO]
    assert data == [(0, MIB), (2 * MIB, MIB), (3 * MIB + UNIT, MIB - UNIT), (6 * MIB, UNIT)]
    daemon.rpc("bdev_lvol_delete", name="pool/tue")
    assert dirty(address) == expected

    for newer, older in [("pool/mon", "pool/wed"), ("pool/vm", "pool/mon"), ("pool/wed", "drive")]:
        error = daemon.error("nbd_export_create", bdev_name=newer, path="x", changed_since=older)
        assert "not a snapshot" in error.message


@pytest.mark.parametrize("encrypted", [False, True])
def test_the_changed_blocks_bring_a_backup_up_to_date(daemon, writer, encrypted):
    chance, key = random.Random(1), noise(64, 1)

    def change_and_snapshot(day):
        for _ in range(12):
            length = chance.randint(1, 200 * KIB)
            offset = chance.randrange(8 * MIB - length)
            call, what = chance.choice(
                [
                    (writer.pwrite, noise(length, offset)),
                    (writer.zero, length),
                    (writer.trim, length),
                ]
            )
            call(what, offset)
        taken = snapshot(daemon, "pool/vm", day)
        return encrypt(daemon, taken, key, f"plain-{day}") if encrypted else taken

    with client(export(daemon, change_and_snapshot("0"), "0.nbd")) as reader:
        backup = bytearray(reader.pread(8 * MIB, 0))
    for day in 1, 2, 3:
        disk = change_and_snapshot(str(day))
        address = export(daemon, disk, f"{day}.nbd", changed_since=f"pool/{day - 1}")
        changes = dirty(address)
        assert 0 < sum(length for _, length in changes) < 3 * MIB
        with client(address) as reader:
            for offset, length in changes:
                backup[offset : offset + length] = reader.pread(length, offset)
            assert backup == reader.pread(8 * MIB, 0)


def test_an_export_of_changes_is_saved_and_comes_back(daemon, tmp_path):
    store_on_file(daemon, tmp_path / "store", "kept", "file")
    volume(daemon, "vm", store="kept")
    snapshot(daemon, "kept/vm", "mon")
    put(daemon, "kept/vm", noise(UNIT, 1), MIB)
    address = export(daemon, snapshot(daemon, "kept/vm", "tue"), changed_since="kept/mon")
    daemon.restart(kill=True)
    wait_until(lambda: exports(daemon)["disk.nbd"]["state"] == "online", "the export")
    assert dirty(address) == [(MIB, UNIT)]

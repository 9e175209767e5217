"""RAID0 and concatenation: the layout, and the labels that guard it."""

import json
import random

import pytest
from support.calls import iostat
from support.storage import (
    KIB,
    MIB,
    WRITE_ERROR,
    allocated_bytes,
    array,
    attach,
    content,
    faulty,
    first_extent,
    image,
    listing,
    noise,
    overwrite,
    refusal,
    serve,
    submit_flush,
    unmap,
    write_zeroes,
)

STRIP = 64 * KIB
DATA = noise(6 * MIB)
ABC = ["a", "b", "c"]


@pytest.fixture
def files(host, daemon):
    """The disks a to f, of 3 MiB each."""
    paths = {name: image(host.memory / name, 3) for name in "abcdef"}
    for name, path in paths.items():
        serve(daemon, "aio", path, name, shared=True)
    return paths


def dismantle(daemon, **params):
    daemon.rpc("bdev_raid_delete", name="array", **params)


def strips(data, first, step):
    return b"".join(data[at : at + STRIP] for at in range(first * STRIP, len(data), step * STRIP))


def test_raid0_layout(files, daemon):
    with attach(daemon, array(daemon, ABC)) as vm:
        assert vm.capacity() == (12288, 512)
        vm.write(0, DATA)
        assert [content(files[name], MIB, 2 * MIB) for name in ABC] == [
            strips(DATA, index, 3) for index in range(3)
        ]
        before = [iostat(daemon, name)["num_read_ops"] for name in ABC]
        assert vm.read(4 * 128, 128) == DATA[4 * STRIP : 5 * STRIP]
        after = [iostat(daemon, name)["num_read_ops"] for name in ABC]
        assert after == [before[0], before[1] + 1, before[2]]


def test_concat_layout_uses_all_of_unequal_members(host, files, daemon):
    files["large"] = image(host.memory / "large", 5)
    serve(daemon, "uring", files["large"], "large")
    with attach(daemon, array(daemon, ["large", "a"], level="concat")) as vm:
        assert vm.capacity() == (12288, 512)
        vm.write(0, DATA[:512])
        vm.write(1, DATA[512:])
    assert content(files["large"], MIB, 4 * MIB) + content(files["a"], MIB, 2 * MIB) == DATA


@pytest.mark.threads
@pytest.mark.parametrize(("level", "strip_kib"), [("raid0", 4), ("raid0", 256), ("concat", 64)])
def test_random_requests_match_a_plain_array(files, daemon, level, strip_kib):
    model, dice = bytearray(DATA), random.Random(strip_kib)
    with attach(daemon, array(daemon, ABC, level=level, strip_size_kb=strip_kib), queues=2) as vm:
        vm.write(0, DATA)
        for turn in range(45):
            nblocks = dice.randint(1, dice.choice([20, 600, 5000]))
            lba = dice.randint(0, 12288 - nblocks)
            data = bytes(nblocks * 512) if turn % 3 else DATA[turn : turn + nblocks * 512]
            if turn % 3 == 0:
                vm.write(lba, data, queue=turn % 2)
            else:
                (unmap if turn % 3 == 1 else write_zeroes)(vm, lba, nblocks).check()
            model[lba * 512 : lba * 512 + len(data)] = data
            first, end = max(lba - 8, 0), min(lba + nblocks + 8, 12288)
            assert vm.read(first, end - first, queue=1) == model[first * 512 : end * 512]
        assert vm.read(0, 12288) == model


def test_a_large_unmap_is_one_request_for_each_member(files, daemon):
    with attach(daemon, array(daemon, ABC)) as vm:
        vm.write(0, DATA)
        unmap(vm, 0, 12288).check()
        assert not first_extent(vm, 0)[1]
    assert [iostat(daemon, name)["num_unmap_ops"] for name in ABC] == [1, 1, 1]
    assert all(allocated_bytes(files[name]) <= MIB for name in ABC)


def test_one_members_failure_is_the_arrays(files, daemon):
    with attach(daemon, array(daemon, ["a", faulty(daemon, "b"), "c"])) as vm:
        daemon.rpc("bdev_error_inject_error", name="EE_b", io_type="all", error_type="failure")
        assert vm.submit_write(0, DATA[:MIB]).wait().sense_code == WRITE_ERROR
        assert not submit_flush(vm).wait().ok
        assert not unmap(vm, 0, 4096).ok
        vm.flush()


def test_protection_information_crosses_strips(daemon):
    for name in "ab":
        daemon.malloc(name, 2, md_size=8, dif_type=1)
    with attach(daemon, array(daemon, ["a", "b"], strip_size_kb=4), t10_pi=True) as vm:
        tuples = b"".join(b"\0\0\x12\x34" + lba.to_bytes(4, "big") for lba in range(5, 25))
        vm.write(5, bytes(20 * 512), flags=0x20, pi_out=tuples)
        assert vm.submit_read(5, 20, flags=0x20, pi_in=160).wait().check().pi == tuples


def test_a_failed_load_takes_back_only_the_labels_that_it_wrote(files, daemon):
    with attach(daemon, array(daemon, ["a", "b"])) as vm:
        vm.write(0, DATA[:MIB])
    dismantle(daemon)
    shape = {"raid_level": "raid0", "labels": "auto"}
    calls = [
        {"method": "bdev_raid_create", "params": shape | {"name": name, "base_bdevs": list(name)}}
        for name in ["ab", "cd", "ez"]
    ]
    text = json.dumps({"subsystem": "bdev", "config": calls})
    assert "'z'" in daemon.error("framework_load_config", text=text).message

    array(daemon, ["d", "c"], name="other")
    assert "member 2" in refusal(array, daemon, ["b", "a"])
    with attach(daemon, array(daemon, ["a", "b"], name="again")) as vm:
        assert vm.read(0, MIB // 512) == DATA[:MIB]


def test_only_the_same_array_assembles(files, daemon):
    array(daemon, ["d", "e"], name="other")
    daemon.rpc("bdev_raid_delete", name="other")
    with attach(daemon, array(daemon, ABC)) as vm:
        vm.write(0, DATA)
    uuid = listing(daemon, "array")["uuid"]
    dismantle(daemon)
    before = [path.read_bytes() for path in files.values()]

    for members, params, words in [
        (["a", "c", "b"], {}, "'c' is given as member 2 of the array, but it is member 3"),
        (ABC, {"strip_size_kb": 128}, "raid0 array of 3 members with 64 KiB strips"),
        (ABC, {"level": "concat"}, "raid0 array of 3 members"),
        (["a", "b"], {}, "raid0 array of 3 members"),
        (["a", "e", "c"], {}, "'a' and 'e' belong to different arrays"),
        (["f", "b", "c"], {}, "'f' is blank"),
        (ABC, {"labels": "none"}, "has a RAID label"),
    ]:
        assert words in refusal(array, daemon, members, **params)
    assert [path.read_bytes() for path in files.values()] == before

    # Neither names nor later growth matter.
    daemon.rpc("bdev_aio_delete", name="a")
    serve(daemon, "uring", image(files["a"], 9), "renamed")
    array(daemon, ["renamed", "b", "c"], name="again")
    assert listing(daemon, "again")["uuid"] == uuid
    with attach(daemon, "again") as vm:
        assert vm.read(0, vm.capacity()[0]) == DATA


@pytest.mark.parametrize("offset", [0, 3 * MIB - 512])
def test_data_is_overwritten_only_on_request(files, daemon, offset):
    overwrite(files["b"], offset, b"precious")
    assert "'b' holds data but no RAID label" in refusal(array, daemon, ABC, superblock=True)
    assert allocated_bytes(files["a"]) == 0
    with attach(daemon, array(daemon, ABC, labels="overwrite")) as vm:
        vm.write(0, DATA[:MIB])
    assert "overwrite" not in str(daemon.save_config())
    daemon.restart(kill=True)
    assert "in use by the RAID device 'array'" in refusal(array, daemon, ["a", "d"], name="second")

    dismantle(daemon, clear_sb=True)
    array(daemon, ["c", "a", "d"], strip_size_kb=16)


def test_an_array_without_labels_has_spdks_layout(files, daemon):
    for index, name in enumerate("ab"):
        overwrite(files[name], 0, strips(DATA, index, 2))
    assert '"none"' in refusal(array, daemon, ["a", "b"])
    array(daemon, ["a", "b"], labels="none")
    daemon.restart()
    with attach(daemon, "array") as vm:
        assert vm.read(0, vm.capacity()[0]) == DATA


def test_a_guest_cannot_forge_a_label_that_stops_the_next_start(files, daemon):
    forged = b"VSCSRAID".ljust(512, b"\x01")
    with attach(daemon, array(daemon, ["a", "b"], labels="none")) as vm:
        vm.write(0, forged)
        daemon.restart()
        vm.reconnect()
        assert vm.read(0, 1) == forged


def stored_label(index, in_use, checksum):
    """Of a raid0 array of two members, each with 1,024 blocks in 4 KiB strips."""
    return b"VSCSRAID" + bytes.fromhex(
        f"01000000 {checksum} 000102030405060708090a0b0c0d0e0f 6350dc8a194549c4b7c76e0525929e43"
        f"0004000000000000 00020000 08000000 00000000 02000000 0{index}000000 0{in_use}000000"
    )


def test_stored_labels(files, daemon):
    first, second = stored_label(0, 1, "6759c6eb"), stored_label(1, 1, "4024faa2")
    for label, words in [
        (second[:60] + b"\x10" + second[61:], "is damaged"),
        (second[:8] + b"\x02" + second[9:], "later version"),
        (b"SPDKRAID", "SPDK RAID superblock"),
    ]:
        overwrite(files["b"], 0, label)
        assert words in refusal(array, daemon, ["a", "b"], strip_size_kb=4)

    # As a crash leaves them, between one member's finished label and the next.
    overwrite(files["a"], 0, first)
    overwrite(files["b"], 0, stored_label(1, 0, "f88ebf7f"))
    disk = listing(daemon, array(daemon, ["a", "b"], strip_size_kb=4))
    assert (disk["uuid"], disk["num_blocks"]) == ("6350dc8a-1945-49c4-b7c7-6e0525929e43", 2048)
    assert content(files["b"], 0, 512) == second.ljust(512, b"\0")


def test_bad_arrays_are_refused(files, daemon):
    daemon.malloc("coarse", block_size=4096)
    daemon.malloc("tiny", 1)
    for members, params, words in [
        (ABC, {"level": "raid5f"}, "'raid5f' is not supported"),
        (ABC, {"level": "5f"}, "'5f' is not supported"),
        (ABC, {"strip_size_kb": 48}, "power of two"),
        (ABC, {"name": "d"}, "exists already"),
        ([], {}, "1 to 255 members"),
        (["a"] * 256, {}, "1 to 255 members"),
        (["a", "b", "a"], {}, "named twice"),
        (["a", "nothing"], {}, "no block device named 'nothing'"),
        (["a", "coarse"], {}, "4096"),
        (["a", "tiny"], {}, "too small"),
    ]:
        assert words in refusal(array, daemon, members, **params)
    assert not any(allocated_bytes(path) for path in files.values())
    assert not any(disk["claimed"] for disk in daemon.rpc("bdev_get_bdevs"))


def test_listing_restart_and_loss_of_a_member(daemon):
    for name in ABC:
        daemon.malloc(name, 2)
    daemon.cli("bdev_raid_create", "-n", "array", "-z", 32, "-r", "0", "-b", "a b c")
    (entry,) = daemon.rpc("bdev_raid_get_bdevs", category="online")
    assert (entry["raid_level"], entry["strip_size_kb"], entry["num_base_bdevs"]) == (
        "raid0",
        32,
        3,
    )
    assert [(m["name"], m["data_offset"], m["data_size"]) for m in entry["base_bdevs_list"]] == [
        (name, 2048, 2048) for name in ABC
    ]
    daemon.restart()
    assert daemon.rpc("bdev_raid_get_bdevs", category="all") == [entry]
    assert daemon.rpc("bdev_raid_get_bdevs", category="offline") == []

    with attach(daemon, "array") as vm:
        daemon.rpc("bdev_malloc_delete", name="b")
        assert not vm.submit_read(0, 1).wait().ok
    assert [(d["name"], d["claimed"]) for d in daemon.rpc("bdev_get_bdevs")] == [
        ("a", False),
        ("c", False),
    ]

"""Encryption with volumes, mirrors and moves, across a kill."""

import shutil

import pytest
from support.jobs import finish, move
from support.kept import KEEP, visit, wait_for_troubles
from support.keys import QUICK_KDF, cryptsetup, encrypt, unlock
from support.mirrors import add_member, mirror, wait_whole
from support.storage import KIB, MIB, attach, noise, refusal, serve, unmap
from support.volumes import assert_sound, get, make_store, put, snapshot, volume

KEY = noise(64, seed=1)
OLD, NEW = noise(MIB, seed=2), noise(20 * KIB, seed=3)


def drive(daemon, name, mib):
    return serve(daemon, "uring", daemon.image(name, mib), name, block_size=512)


def assert_no_plaintext(daemon, *files):
    for name in files:
        stored = (daemon.dir / name).read_bytes()
        assert any(stored) and OLD[:64] not in stored and NEW[:64] not in stored


def test_a_volume_under_encryption(start_daemon):
    daemon = start_daemon(*KEEP)
    make_store(daemon, drive(daemon, "drive", 32))
    put(daemon, encrypt(daemon, volume(daemon, "vm"), KEY), OLD)
    encrypt(daemon, snapshot(daemon, "pool/vm", "old"), KEY, "backup")
    put(daemon, "crypt", NEW)
    daemon.rpc("bdev_lvol_resize", name="pool/vm", size_in_mib=6)
    daemon.restart(kill=True)
    wait_for_troubles(daemon)
    now = get(daemon, "crypt")
    assert (len(now), now[:MIB]) == (6 * MIB, NEW + OLD[len(NEW) :])
    assert get(daemon, "backup")[:MIB] == OLD
    assert_no_plaintext(daemon, "drive")


def test_volumes_over_encryption_still_begin_as_zeroes(start_daemon):
    daemon = start_daemon(*KEEP)
    make_store(daemon, encrypt(daemon, drive(daemon, "drive", 32), KEY))
    for name, thin in ("thin", True), ("thick", False):
        put(daemon, volume(daemon, name, thin=thin), NEW, 512)
    daemon.restart(kill=True)
    wait_for_troubles(daemon)
    for name in "thin", "thick":
        assert get(daemon, f"pool/{name}") == (bytes(512) + NEW).ljust(4 * MIB, b"\0")
    assert_sound(daemon)
    assert_no_plaintext(daemon, "drive")


@pytest.mark.parametrize("order", ["over", "under"])
def test_a_mirror_is_rebuilt_with_encryption(start_daemon, order):
    """Members with keys of their own differ on the drives, also where nothing was written."""
    daemon = start_daemon(*KEEP)
    members = [drive(daemon, name, 8) for name in "abc"]
    if order == "under":
        members = [encrypt(daemon, name, noise(64, ord(name)), name.upper()) for name in members]
    disk = mirror(daemon, members[:2], labels="overwrite")
    wait_whole(daemon)
    disk = encrypt(daemon, disk, KEY) if order == "over" else disk
    put(daemon, disk, OLD)
    before = get(daemon, disk)
    daemon.rpc("bdev_raid_remove_base_bdev", name=members[0])
    add_member(daemon, members[2], overwrite=True)
    wait_whole(daemon)
    daemon.rpc("bdev_raid_remove_base_bdev", name=members[1])
    daemon.restart(kill=True)
    daemon.rpc("bdev_wait_for_examine")
    assert get(daemon, disk) == before and before[:MIB] == OLD
    assert_no_plaintext(daemon, *"abc")


def test_the_base_of_a_luks_volume_moves_under_its_vm(start_daemon):
    daemon = start_daemon(*KEEP)
    options = "--sector-size=4096", "--luks2-keyslots-size=1m", "--offset=4096"
    cryptsetup("luksFormat", *QUICK_KDF, *options, daemon.image("old", 4))
    with attach(daemon, unlock(daemon, drive(daemon, "old", 4)), block_size=4096) as vm:
        vm.write(0, OLD)
        finish(
            daemon, daemon.rpc("bdev_move_start", name="old", destination=drive(daemon, "new", 4))
        )
        vm.write(0, NEW)
    daemon.kill()
    (daemon.dir / "old").unlink()
    daemon.start().rpc("bdev_wait_for_examine")
    with visit(daemon, "vm-luks") as vm:
        vm.block_size = 4096
        assert vm.read(0, 256) == NEW + OLD[len(NEW) :]
    assert_no_plaintext(daemon, "new")


def test_a_move_encrypts_a_disk_and_decrypts_it_only_if_asked(daemon):
    def move(name, destination, **params):
        finish(daemon, daemon.rpc("bdev_move_start", name=name, destination=destination, **params))

    with attach(daemon, drive(daemon, "first", 2)) as vm:
        vm.write(0, OLD)
        move("first", encrypt(daemon, drive(daemon, "second", 2), KEY))
        assert vm.read(0, 4096) == OLD + bytes(MIB)
        assert_no_plaintext(daemon, "second")
        unmap(vm, 2048, 2048).check()  # the VM was told that this gives zeroes
        assert vm.read(2048, 2048) == bytes(MIB)
        assert "in clear" in refusal(move, "crypt", drive(daemon, "third", 2))
        move("crypt", "third", decrypt=True)
        vm.flush()
    assert (daemon.dir / "third").read_bytes() == OLD + bytes(MIB)


def test_moving_a_luks_volume_leaves_a_copy_of_its_image_in_use(start_daemon):
    """Clones of one image have the same UUID in their headers."""
    daemon = start_daemon(*KEEP)
    first = daemon.image("first", 3)
    cryptsetup("luksFormat", "--type=luks1", *QUICK_KDF, "--offset", 4096, first)
    for name in "first", "second", "third":
        path = first if name == "first" else shutil.copyfile(first, daemon.dir / name)
        unlock(daemon, serve(daemon, "uring", path, name, block_size=512), f"{name}-open")
    daemon.controller("vm", "second-open")
    move(daemon, "first-open", drive(daemon, "plain", 1), decrypt=True)
    daemon.restart(kill=True)
    assert [name for name, disk in daemon.bdevs().items() if "stale" in disk] == ["first-open"]
    move(daemon, "second-open", "third-open")
    wait_for_troubles(daemon)


def test_a_plain_member_joins_encrypted_ones_only_if_asked(daemon):
    members = [encrypt(daemon, drive(daemon, name, 2), KEY, name.upper()) for name in "ab"]
    mirror(daemon, members, labels="overwrite")
    assert "in clear" in refusal(add_member, daemon, drive(daemon, "plain", 2))
    add_member(daemon, "plain", decrypt=True)
    wait_whole(daemon)


def test_an_encrypted_clone_of_a_plain_image_is_decrypted_only_if_asked(daemon):
    make_store(daemon, encrypt(daemon, drive(daemon, "drive", 32), KEY))
    serve(daemon, "uring", daemon.image("image", 4), "image", block_size=512, readonly=True)
    daemon.rpc("bdev_lvol_clone_bdev", bdev="image", lvs_name="pool", clone_name="clone")
    assert "in clear" in refusal(move, daemon, "pool/clone", drive(daemon, "plain", 4))

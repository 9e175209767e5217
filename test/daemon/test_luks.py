"""LUKS volumes that qemu-img and cryptsetup have made, and that they read afterwards."""

import contextlib
import hashlib
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.daemon import wait_until
from support.frontend import Shape
from support.kept import KEEP, visit, wait_for_troubles
from support.keys import PASSPHRASE, QUICK_KDF, cryptsetup, encrypt, key_file, unlock
from support.storage import (
    KIB,
    MIB,
    allocated_bytes,
    attach,
    content,
    first_extent,
    image,
    listing,
    noise,
    overwrite,
    refusal,
    serve,
    unmap,
    write_zeroes,
)

OLD, NEW = noise(MIB, seed=1), noise(300 * KIB, seed=2)
SMALL_HEADER = "--luks2-keyslots-size", "1m", "--offset", 4096
METADATA_BYTES = 16 * KIB


def volume(daemon, *options, name="disk", mib=4):
    path = image(daemon.dir / name, mib)
    cryptsetup("luksFormat", *QUICK_KDF, *SMALL_HEADER, "--sector-size", 512, *options, path)
    return path


def edit_metadata(path, edit):
    """Both copies of a LUKS2 header's JSON, with their checksums."""
    for start in 0, METADATA_BYTES:
        binary = bytearray(content(path, start, 4096))
        metadata = json.loads(content(path, start + 4096, METADATA_BYTES - 4096).rstrip(b"\0"))
        edit(metadata)
        text = json.dumps(metadata).encode().ljust(METADATA_BYTES - 4096, b"\0")
        binary[448:512] = bytes(64)
        binary[448:480] = hashlib.sha256(binary + text).digest()
        overwrite(path, start, binary + text)


def read_then_rewrite(daemon, path, block_size=512, base_block_size=512):
    """Returns what the volume should now hold."""
    disk = unlock(daemon, serve(daemon, "uring", path, block_size=base_block_size))
    assert listing(daemon, disk)["block_size"] == block_size
    with attach(daemon, disk, block_size=block_size) as vm:
        assert vm.read(0, MIB // block_size, shape=Shape(segments=[700, 5000])) == OLD
        vm.write(4096 // block_size, NEW, shape=Shape(segments=[700, 5000]))
        write_zeroes(vm, 0, 4096 // block_size).check()
    daemon.rpc("bdev_uring_delete", name="disk")
    return bytes(4096) + NEW + OLD[4096 + len(NEW) :]


@pytest.mark.threads
@pytest.mark.parametrize("cipher", ["aes-128", "aes-256"])
def test_luks1_both_ways_with_qemu_img(daemon, cipher):
    def qemu_img(*words):
        secret = f"secret,id=s,file={key_file(daemon.dir / 'secret', PASSPHRASE)}"
        subprocess.run(["qemu-img", words[0], "--object", secret, *words[1:]], check=True)

    raw, path = daemon.dir / "raw", daemon.dir / "disk"
    # cryptsetup makes the header, as qemu-img would spend seconds on timing its key derivation.
    path.write_bytes(bytes(3 * MIB))
    bits = 2 * int(cipher[4:])
    cryptsetup("luksFormat", "--type=luks1", *QUICK_KDF, "-s", bits, "--offset", 4096, path)
    options = f"driver=luks,key-secret=s,file.filename={path}"
    raw.write_bytes(OLD)
    qemu_img("convert", "-n", "-f", "raw", raw, "--target-image-opts", options)
    header = content(path, 0, 2 * MIB)
    expected = read_then_rewrite(daemon, path)
    qemu_img("convert", "--image-opts", options, "-O", "raw", raw)
    assert raw.read_bytes() == expected and content(path, 0, 2 * MIB) == header


@pytest.mark.parametrize(("sector", "base_block"), [(512, 512), (4096, 512), (4096, 4096)])
def test_luks2_both_ways_with_cryptsetup(daemon, sector, base_block):
    """cryptsetup encrypts a plain file in place. With one key, the same data must give the same."""
    data, header, path = (daemon.dir / name for name in ["data", "header", "disk"])
    options = "--force-offline-reencrypt", "--header", header, "--sector-size", sector
    options += "--pbkdf", "argon2id", "--pbkdf-memory", 64, "--pbkdf-force-iterations", 4
    options += "--volume-key-file", key_file(daemon.dir / "key", noise(64)), *SMALL_HEADER

    def encrypted(plain):
        data.write_bytes(bytes(2 * MIB) + plain)
        header.write_bytes(bytes(2 * MIB))
        cryptsetup("reencrypt", "--encrypt", *options, data)
        return content(data, 2 * MIB, MIB)

    old = encrypted(OLD)
    path.write_bytes(content(header, 0, 2 * MIB) + old)
    expected = read_then_rewrite(daemon, path, sector, base_block)
    assert content(path, 2 * MIB, MIB) == encrypted(expected)


def test_discards_growth_and_a_far_key_slot(daemon):
    def move_slot(metadata):
        metadata["keyslots"]["0"]["area"]["offset"] = str(12 * MIB)

    path = image(daemon.dir / "disk", 20)
    cryptsetup("luksFormat", *QUICK_KDF, "--sector-size", 4096, path)
    overwrite(path, 12 * MIB, content(path, 2 * METADATA_BYTES, 256 * KIB))
    edit_metadata(path, move_slot)
    base = serve(daemon, "uring", path, block_size=512)
    assert not listing(daemon, unlock(daemon, base))["supported_io_types"]["unmap"]
    daemon.rpc("bdev_luks_delete", name="luks")
    with attach(daemon, unlock(daemon, base, allow_discards=True), block_size=4096) as vm:
        vm.write(0, OLD)
        before, header = allocated_bytes(path), content(path, 0, 16 * MIB)
        unmap(vm, 0, 128).check()
        assert allocated_bytes(path) < before and content(path, 0, 16 * MIB) == header
        assert (first_extent(vm, 0), vm.read(128, 128)) == ((128, False), OLD[MIB // 2 :])
    daemon.image("disk", 24)
    daemon.rpc("bdev_uring_rescan", name=base)
    assert listing(daemon, "luks")["num_blocks"] == 8 * MIB // 4096


def test_what_cannot_be_served_is_refused_by_name(daemon):
    def segment(**changes):
        return lambda metadata: metadata["segments"]["0"].update(changes)

    def greedy(metadata):
        kdf = metadata["keyslots"]["0"]["kdf"]
        costs = {"type": "argon2id", "time": 4, "memory": 2**31 - 1, "cpus": 1}
        metadata["keyslots"]["0"]["kdf"] = costs | {"salt": kdf["salt"]}

    def faults_of_children():
        return Path(f"/proc/{daemon.pid}/stat").read_text().split()[10]

    def refused(path, block_size=512, **params):
        base = serve(daemon, "uring", path, block_size=block_size)
        message = refusal(unlock, daemon, base, **params)
        assert not listing(daemon, base)["claimed"]
        daemon.rpc("bdev_uring_delete", name=base)
        return message

    path = volume(daemon)
    sound = path.read_bytes()
    integrity = {"type": "hmac(sha256)", "journal_encryption": "none", "journal_integrity": "none"}
    for edit, words in [
        (segment(encryption="serpent-xts-plain64"), "serpent-xts-plain64"),
        (segment(encryption="aes-xts-plain"), "uses aes-xts-plain with"),
        (segment(integrity=integrity), "integrity"),
        (segment(size=str(8 * MIB)), "too small"),
        (segment(offset="0"), "data on another device"),
        (lambda m: m["config"].update(requirements={"mandatory": ["novelty"]}), "requires novelty"),
        (greedy, "needs 2097151 MiB of memory"),
    ]:
        edit_metadata(path, edit)
        assert words in refused(path)
        path.write_bytes(sound)
    assert "line break" in refused(path, passphrase=PASSPHRASE + b"\n")
    before = faults_of_children()
    assert "line break" in refused(path, passphrase=PASSPHRASE + b"\n")
    assert faults_of_children() == before, "a retry derived the same key again"
    assert "not whole 4096-byte blocks" in refused(path, block_size=4096)
    assert "no valid LUKS header" in refused(daemon.image("blank"))
    cryptsetup("reencrypt", "--init-only", "--force-offline-reencrypt", *QUICK_KDF, path)
    assert "requires online-reencrypt" in refused(path)
    base = serve(daemon, "uring", path)
    assert "is a LUKS volume" in refusal(encrypt, daemon, base, noise(64))


def test_a_restart_needs_only_the_right_passphrase_and_volume(start_daemon):
    daemon = start_daemon(*KEEP)
    path = volume(daemon)
    with attach(daemon, unlock(daemon, serve(daemon, "aio", path, block_size=512))) as vm:
        vm.write(0, NEW)
    assert "'luks' needs the key" in daemon.error("keyring_file_remove_key", name="pass").message
    key_file(daemon.dir / "passphrase", b"wrong")
    daemon.restart(kill=True)
    wait_until(lambda: "opens none of its key slots" in listing(daemon, "luks")["reason"])
    key_file(daemon.dir / "passphrase", PASSPHRASE)
    wait_for_troubles(daemon)
    with visit(daemon, "vm-luks") as vm:
        assert vm.read(0, len(NEW) // 512) == NEW

    daemon.stop()
    volume(daemon)
    wait_for_troubles(daemon.start(), luks="withheld", **{"vm-luks": "waiting"})


@pytest.mark.threads
@pytest.mark.parametrize("ending", ["deletion", "stop"])
def test_an_endless_key_derivation_holds_up_nothing(daemon, ending):
    def unlockers():
        tasks = Path(f"/proc/{daemon.pid}/task")
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread has ended
            return "".join(path.read_text() for path in tasks.glob("*/children")).split()

    path = volume(daemon, name="slow")
    edit_metadata(path, lambda m: m["keyslots"]["0"]["kdf"].update(iterations=2**31 - 1))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(refusal, unlock, daemon, serve(daemon, "aio", path, "slow"), "never")
        (unlocker,) = wait_until(unlockers)
        limits = Path(f"/proc/{unlocker}/limits")
        wait_until(lambda: limits.read_text().splitlines()[1].split()[3] == "60")
        base = serve(daemon, "aio", volume(daemon), block_size=512)
        daemon.rpc("bdev_luks_create", name="luks", base_bdev_name=base, key_name="pass")
        with attach(daemon, "luks") as vm:
            vm.write(0, NEW)
        daemon.rpc("bdev_aio_delete", name="slow") if ending == "deletion" else daemon.stop()
        assert ("being deleted" if ending == "deletion" else "called off") in slow.result()
    assert not limits.exists()

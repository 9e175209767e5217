"""Linux's dm-crypt reads what the daemon has encrypted, and the other way round."""

from support.keys import PASSPHRASE, QUICK_KDF, cryptsetup, encrypt, unlock
from support.qemu import DISK_MODULES, Guest, vhost_scsi
from support.storage import KIB, attach, listing, noise, serve

KEY = noise(64, seed=1)
OURS, THEIRS = noise(256 * KIB, seed=2), noise(256 * KIB, seed=3)
FORMATS = {
    "luks1": ["--type=luks1"],
    "luks2": ["--sector-size=512", "--key-size=256", "--luks2-keyslots-size=1m"],
    "luks2-4k": ["--sector-size=4096", "--luks2-keyslots-size=1m"],
    "plain": None,
}


def through_the_daemon(daemon, base, action):
    if FORMATS[base]:
        disk, delete = unlock(daemon, base), "bdev_luks_delete"
    else:
        disk, delete = encrypt(daemon, base, KEY, tweak_layout="plain64"), "bdev_crypto_delete"
    with attach(daemon, disk, block_size=listing(daemon, disk)["block_size"]) as vm:
        result = action(vm)
    daemon.rpc("vhost_delete_controller", ctrlr=f"vm-{disk}")
    daemon.rpc(delete, name=disk)
    if not FORMATS[base]:
        daemon.rpc("accel_crypto_key_destroy", key_name=disk)
    return result


def test_both_ways(daemon, tmp_path):
    for name, options in FORMATS.items():
        path = daemon.image(name, 4)
        if options:
            cryptsetup("luksFormat", *QUICK_KDF, "--offset=4096", *options, path)
        serve(daemon, "uring", path, name, block_size=512)
        through_the_daemon(daemon, name, lambda vm: vm.write(0, OURS))

    devices = vhost_scsi(daemon.controller("raw", *FORMATS))
    modules = *DISK_MODULES, "dm_crypt", "xts", "ecb"
    with Guest(tmp_path, devices, root="host", modules=modules) as guest:
        files = {"key": KEY, "passphrase": PASSPHRASE, "ours": OURS, "theirs": THEIRS}
        for name, content in files.items():
            (guest.shared / name).write_bytes(content)
        for target, options in enumerate(FORMATS.values()):
            how = "-d passphrase" if options else "--type plain -c aes-xts-plain64 -s 512 -d key"
            guest.check(
                f"""set -e; cd {guest.shared}; export DM_DISABLE_UDEV=1
                /sbin/cryptsetup -q --disable-locks --disable-keyring open {how} \
                    {guest.disk(target)} clear{target}
                cmp -n {len(OURS)} ours /dev/dm-{target}
                dd if=theirs of=/dev/dm-{target} bs={len(OURS)} seek=1 conv=fsync"""
            )
        guest.assert_no_io_errors()
    daemon.rpc("vhost_delete_controller", ctrlr="raw")

    for name in FORMATS:
        read = through_the_daemon(daemon, name, lambda vm: vm.read(0, 512 * KIB // vm.block_size))
        assert read == OURS + THEIRS, name

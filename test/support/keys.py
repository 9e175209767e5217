"""Key files, and encrypted devices."""

import subprocess

PASSPHRASE = b"correct horse battery staple"
QUICK_KDF = "--pbkdf", "pbkdf2", "--pbkdf-force-iterations", "1000"


def key_file(path, content, mode=0o600):
    path.write_bytes(content)
    path.chmod(mode)
    return str(path)


def inline(key, name="key"):
    """The parameters of accel_crypto_key_create, as SPDK takes them."""
    half = len(key) // 2
    return {"name": name, "cipher": "AES_XTS", "key": key[:half].hex(), "key2": key[half:].hex()}


def encrypt(daemon, base, key, name="crypt", **params):
    """A device like SPDK's, whose key is in the file NAME.key."""
    path = key_file(daemon.dir / f"{name}.key", key)
    daemon.rpc("accel_crypto_key_create", name=name, cipher="AES_XTS", path=path, **params)
    return daemon.rpc("bdev_crypto_create", name=name, base_bdev_name=base, key_name=name)


def cryptsetup(*words, passphrase=PASSPHRASE):
    command = ["/sbin/cryptsetup", "--batch-mode", "--disable-locks", "--key-file=-", *words]
    return subprocess.check_output(list(map(str, command)), input=passphrase)


def unlock(daemon, base, name="luks", passphrase=PASSPHRASE, **params):
    """Opens a LUKS volume, with the passphrase in the file `passphrase`."""
    path = key_file(daemon.dir / "passphrase", passphrase)
    if not daemon.rpc("keyring_get_keys"):
        daemon.rpc("keyring_file_add_key", name="pass", path=path)
    return daemon.rpc("bdev_luks_create", name=name, base_bdev_name=base, key_name="pass", **params)

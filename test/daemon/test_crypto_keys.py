"""Where keys rest, what a missing or wrong one does, and that none leaks."""

import hashlib
import json
import re
from pathlib import Path

import pytest
from support.daemon import frozen, wait_until
from support.kept import KEEP, config_of, kept_calls, kept_text, visit, wait_for_troubles
from support.keys import (
    PASSPHRASE,
    QUICK_KDF,
    cryptsetup,
    encrypt,
    inline,
    key_file,
    unlock,
)
from support.storage import attach, listing, noise, serve

CREATE = "accel_crypto_key_create"
KEY = noise(64, seed=1)
BLOCK = noise(512)
DPDK = ("dpdk_cryptodev_scan_accel_module", {})
MLX5 = ("mlx5_scan_accel_module", {"qp_size": 256, "enable_driver": False})


def assigned(module, ops=("encrypt", "decrypt")):
    return [("accel_assign_opc", {"opname": op, "module": module}) for op in ops]


def stored_keys(daemon):
    return sorted(daemon.state_dir.glob("keys/*/*"))


def layouts(daemon):
    return [key["tweak_layout"] for key in daemon.rpc("accel_crypto_keys_get")]


def test_an_inline_key_rests_in_the_state_folder_until_it_is_destroyed(start_daemon):
    daemon = start_daemon(*KEEP)
    daemon.rpc(CREATE, **inline(KEY))
    base = serve(daemon, "aio", daemon.image("disk"), block_size=512)
    daemon.rpc("bdev_crypto_create", name="crypt", base_bdev_name=base, key_name="key")
    with attach(daemon, "crypt") as vm:
        vm.write(1, BLOCK)
    (stored,) = stored_keys(daemon)
    assert (stored.read_text(), stored.stat().st_mode & 0o777) == (KEY.hex(), 0o600)
    check = hashlib.sha256(b"vscsid key check 1 software" + KEY).hexdigest()[:16]
    assert f'"key_check": "{check}"' in kept_text(daemon)

    daemon.restart(kill=True)
    with visit(daemon, "vm-crypt") as vm:
        assert vm.read(1, 1) == BLOCK
    assert (
        "'crypt' needs the key" in daemon.error("accel_crypto_key_destroy", key_name="key").message
    )
    assert "exists already" in daemon.error(CREATE, **inline(KEY[::-1])).message
    daemon.rpc("bdev_crypto_delete", name="crypt")
    daemon.rpc("accel_crypto_key_destroy", key_name="key")
    assert stored_keys(daemon) == []


@pytest.mark.parametrize("name, status", [("key", 0), ("kye", 1)])
def test_a_check_finds_a_misspelt_key(new_daemon, name, status):
    checker = new_daemon("--check-config", "config.json")
    (checker.dir / "config.json").write_text(
        config_of(
            (CREATE, inline(KEY)),
            ("bdev_malloc_create", {"name": "ram", "num_blocks": 8, "block_size": 512}),
            ("bdev_crypto_create", {"name": "crypt", "base_bdev_name": "ram", "key_name": name}),
        )
    )
    checker.spawn()
    assert checker.wait() == status
    assert ("entry 3 (bdev_crypto_create): There is no key" in checker.log()) == bool(status)


def test_only_a_copy_that_nothing_needs_is_deleted(daemon):
    path = key_file(daemon.dir / "mine", KEY)
    daemon.rpc(CREATE, name="mine", cipher="AES_XTS", path=path)
    daemon.rpc("accel_crypto_key_destroy", key_name="mine")
    daemon.rpc(CREATE, **inline(KEY, "old"))
    daemon.rpc("accel_crypto_key_destroy", key_name="old", keep_file=True)
    (old,) = stored_keys(daemon)
    failing = config_of(
        DPDK,
        (CREATE, inline(KEY, "old")),
        (CREATE, inline(KEY, "new")),
        (CREATE, {"name": "saved", "cipher": "AES_XTS", "path": str(old)}),
        ("bdev_crypto_create", {"name": "c", "base_bdev_name": "none", "key_name": "new"}),
    )
    before = daemon.save_config()
    daemon.error("framework_load_config", text=failing)
    assert (stored_keys(daemon), Path(path).exists(), daemon.save_config()) == ([old], True, before)


def test_a_missing_or_wrong_key_stops_only_its_disks(start_daemon, tmp_path):
    daemon = start_daemon(*KEEP, env={"CREDENTIALS_DIRECTORY": str(tmp_path)})
    key_file(tmp_path / "other", KEY[::-1].hex().encode() + b"\n", mode=0o440)
    daemon.rpc(CREATE, name="other", cipher="AES_XTS", credential="other")
    daemon.rpc("bdev_crypto_create", name="c", base_bdev_name=daemon.malloc("m"), key_name="other")
    daemon.controller("bystander", "c")
    base = serve(daemon, "aio", daemon.image("disk"), block_size=512)
    with attach(daemon, encrypt(daemon, base, KEY)) as vm:
        vm.write(1, BLOCK)
    path = daemon.dir / "crypt.key"
    path.unlink()
    daemon.restart(kill=True)
    wait_for_troubles(daemon, crypt="waiting", **{"vm-crypt": "waiting"})
    assert "crypt.key: No such file" in listing(daemon, "crypt")["reason"]

    key_file(path, KEY[::-1])
    again = daemon.error("bdev_crypto_create", name="crypt", base_bdev_name=base, key_name="crypt")
    assert "is not the one that 'crypt' was served with" in again.message
    wait_until(lambda: "is not the one" in listing(daemon, "crypt")["reason"])
    key_file(path, KEY.hex().encode())
    wait_for_troubles(daemon)
    with visit(daemon, "vm-crypt") as vm:
        assert vm.read(1, 1) == BLOCK


def test_what_cannot_be_reproduced_is_refused_by_name(daemon):
    good = inline(KEY)
    for changes, words in [
        ({"cipher": "AES_CBC"}, "not AES_CBC"),
        ({"tweak_mode": "INCR_512_FULL_LBA"}, "not INCR_512_FULL_LBA"),
        ({"key2": None}, "hex digits"),
        ({"key2": good["key2"][:32]}, "hex digits"),
        ({"key": good["key"][:48], "key2": good["key2"][:48]}, "hex digits"),
        ({"key": good["key"] * 9}, "hex digits"),
        ({"key": "x" + good["key"][1:]}, "hex digits"),
        ({"key2": good["key"]}, "must differ"),
        ({"path": "file"}, "not both"),
        ({"name": "../key"}, "must not hold '/'"),
        (
            {"key": None, "key2": None, "path": key_file(daemon.dir / "k", KEY * 2)},
            "32 or 64 bytes",
        ),
    ]:
        assert words in daemon.error(CREATE, **good | changes).message
    for calls, words in [
        ([MLX5], "module 'mlx5'"),
        ([DPDK, *assigned("software", ["decrypt"])], "Assign both to one"),
    ]:
        text = config_of(*calls, (CREATE, good))
        assert words in daemon.error("framework_load_config", text=text).message
    late = config_of((CREATE, good), DPDK)
    assert "must come before" in daemon.error("framework_load_config", text=late).message
    assert (layouts(daemon), stored_keys(daemon)) == ([], [])


@pytest.mark.parametrize(
    ("modules", "layout"),
    [
        (assigned("ioat", ["copy"]), "software"),
        ([DPDK], "plain64"),
        ([DPDK, *assigned("software")], "software"),
        ([DPDK, MLX5, *assigned("dpdk_cryptodev")], "plain64"),
    ],
)
def test_the_layout_follows_spdks_accel_module_for_good(start_daemon, modules, layout):
    config = [
        ("accel_set_options", {"task_count": 2048}),
        *modules,
        (CREATE, inline(KEY) | {"tweak_mode": "SIMPLE_LBA"}),
        ("bdev_set_options", {}),
        ("bdev_crypto_create", {"base_bdev_name": "m", "name": "c", "key_name": "key"}),
        ("bdev_malloc_create", {"name": "m", "num_blocks": 8, "block_size": 512}),
    ]
    daemon = start_daemon(*KEEP, config=config, reactors=1)
    daemon.restart()
    daemon.rpc(CREATE, **inline(KEY, "later"))
    assert (layouts(daemon), listing(daemon, "c")["state"]) == ([layout] * 2, "online")
    assert not any("key2" in call["params"] for call in kept_calls(daemon))


def dumpable_memory(pid):
    """What a debugger would put in a core file, less the pages that hold nothing."""
    regions = re.findall(
        r"^(\w+)-(\w+) rw.*?^Rss: +(\d+).*?^VmFlags:([^\n]*)",
        Path(f"/proc/{pid}/smaps").read_text(),
        re.MULTILINE | re.DOTALL,
    )
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for start, end, resident, flags in regions:
            if (
                int(resident)
                and "dd" not in flags.split()
                and int(end, 16) - int(start, 16) < 2**28
            ):
                memory.seek(int(start, 16))
                yield memory.read(int(end, 16) - int(start, 16))


def test_no_key_is_in_any_output_or_in_memory_that_is_dumped(new_daemon):
    keys = [noise(64, seed) for seed in range(10, 18)]
    daemon = new_daemon(*KEEP, "-L", "all")
    (daemon.dir / "kept.json").write_text(config_of((CREATE, inline(keys[0], "first"))))
    daemon.start()
    volume, volume_key = daemon.image("volume", 20), key_file(daemon.dir / "volume.key", keys[1])
    cryptsetup(
        "luksFormat", *QUICK_KDF, "--sector-size=512", "--volume-key-file", volume_key, volume
    )
    unlock(daemon, serve(daemon, "aio", volume, block_size=512))
    encrypt(daemon, daemon.malloc("a"), keys[2])
    padded = config_of((CREATE, inline(keys[3], "loaded"))) + " " * 100_000
    daemon.rpc("framework_load_config", text=padded)
    unquoted = config_of((CREATE, inline(keys[4]))).replace('"key2": "', '"key2": e')
    with daemon.connect() as open_connection, daemon.connect() as broken:
        open_connection.call(CREATE, **inline(keys[5]))
        for name in "first", "loaded", "key":
            params = {"base_bdev_name": daemon.malloc(f"{name}-base"), "key_name": name}
            open_connection.call("bdev_crypto_create", name=name, **params)
        broken.send(json.dumps({"method": CREATE, "params": inline(keys[6])})[:-2].encode() + b"]")
        outputs = [
            broken.receive(),
            daemon.error("framework_load_config", text=unquoted).message,
            daemon.error(CREATE, **inline(keys[7]) | {"unknown": 1}).message,
            daemon.error(CREATE, **inline(keys[7]) | {"key": [keys[7].hex()]}).message,
            daemon.error("bdev_crypto_create", base_bdev_name="a", **inline(keys[7])).message,
            *map(daemon.rpc, ["accel_crypto_keys_get", "keyring_get_keys", "bdev_get_bdevs"]),
            daemon.save_config(),
            kept_text(daemon),
        ]
        with attach(daemon, "luks", "crypt", "first", "loaded", "key") as vm:
            for target in range(5):
                vm.write(0, noise(4096), target=target)
        with frozen(daemon.process):
            places = [repr([*outputs, daemon.log()]).encode(), *dumpable_memory(daemon.pid)]

    everything = b"".join(place.strip(b"\0") for place in places)
    assert b"loaded-base" in b"".join(places[1:])
    pieces = [key[at : at + 8] for key in keys for at in (0, 16, 32, 56)]
    forms = [PASSPHRASE, *pieces, *(piece.hex().encode() for piece in pieces)]
    assert [form for form in forms if form in everything] == []


@pytest.mark.parametrize("has_key", [False, True])
def test_a_daemon_that_has_had_a_key_dumps_no_core(start_daemon, has_key):
    """The kernel says whether it would, by the owner of the process's files."""
    daemon = start_daemon(prefix=["setpriv", "--regid=60001", "--clear-groups"], reactors=1)
    if has_key:
        daemon.rpc(CREATE, **inline(KEY))
    assert Path(f"/proc/{daemon.pid}/mem").stat().st_gid == (0 if has_key else 60001)

"""Names for key files and systemd credentials."""

import os

from support.kept import KEEP
from support.keys import key_file

ADD = "keyring_file_add_key"


def test_keys_are_listed_kept_and_removed(start_daemon, tmp_path):
    key_file(tmp_path / "b", b"second", mode=0o440)
    daemon = start_daemon(*KEEP, env={"CREDENTIALS_DIRECTORY": str(tmp_path)})
    path = key_file(daemon.dir / "a", b"first")
    daemon.cli(ADD, "a", "a")
    daemon.rpc(ADD, name="b", credential="b")
    assert "exists already" in daemon.error(ADD, name="a", credential="b").message
    os.unlink(path)
    daemon.restart(kill=True)
    common = {"module": "keyring_file", "removed": False, "probed": False, "refcnt": 1}
    first, second = {"name": "a", "path": path} | common, {"name": "b", "credential": "b"} | common
    assert daemon.rpc("keyring_get_keys") == [first, second]
    daemon.rpc("keyring_file_remove_key", name="a")
    assert daemon.rpc("keyring_get_keys") == [second]
    assert "no key of that name" in daemon.error("keyring_file_remove_key", name="a").message


def test_a_bad_key_is_explained_and_not_added(daemon):
    os.mkfifo(daemon.dir / "pipe", 0o600)
    for params, words in [
        ({}, "either"),
        ({"path": "a", "credential": "a"}, "either"),
        ({"path": "missing"}, "No such file"),
        ({"path": "pipe"}, "plain file"),
        ({"path": key_file(daemon.dir / "empty", b"")}, "1 byte to 64 KiB"),
        ({"path": key_file(daemon.dir / "long", bytes(65537))}, "1 byte to 64 KiB"),
        ({"path": key_file(daemon.dir / "open", b"x", mode=0o640)}, "mode 0600"),
        ({"credential": "../a"}, "must not hold '/'"),
        ({"credential": "a"}, "LoadCredential="),
    ]:
        assert words in daemon.error(ADD, name="k", **params).message
    assert daemon.rpc("keyring_get_keys") == []

"""NBD exports, and libnbd's and QEMU's clients for them."""

import contextlib
import importlib
import json
import subprocess
import sys
from unittest import mock

from .daemon import PATIENCE_S, wait_until

# libnbd's bindings come from Debian, and the tests' own environment does not see those.
with mock.patch.object(sys, "path", [*sys.path, "/usr/lib/python3/dist-packages"]):
    nbd = importlib.import_module("nbd")

ALLOCATION = "base:allocation"
CHANGES = "qemu:dirty-bitmap:changes"


def uri(daemon, path="disk.nbd"):
    return f"nbd+unix:///?socket={daemon.dir / path}"


def export(daemon, disk, path="disk.nbd", **params):
    """Returns its URI."""
    daemon.rpc("nbd_export_create", bdev_name=disk, path=path, **params)
    return uri(daemon, path)


def exports(daemon):
    return {each["path"].rpartition("/")[2]: each for each in daemon.rpc("nbd_get_exports")}


def wait_connections(daemon, count, path="disk.nbd"):
    wait_until(lambda: exports(daemon)[path]["connections"] == count, f"{count} connections")


@contextlib.contextmanager
def client(address, structured=True, contexts=(ALLOCATION,)):
    """A libnbd handle that sends whatever it is told to, valid or not."""
    handle = nbd.NBD()
    handle.set_strict_mode(0)
    handle.set_request_structured_replies(structured)
    for context in contexts:
        handle.add_meta_context(context)
    handle.connect_uri(address)
    try:
        yield handle
    finally:
        with contextlib.suppress(nbd.Error):
            handle.shutdown()


def failure(call, *args):
    """The name of the errno with which it fails, such as "EINVAL"."""
    try:
        call(*args)
    except nbd.Error as error:
        return error.errno
    raise AssertionError("it succeeded")


def run(*command):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE_S
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def extents(address, context=ALLOCATION):
    """The offset, length and state of each, as nbdinfo sees them."""
    listed = json.loads(run("nbdinfo", "--json", f"--map={context}", address))
    return [(each["offset"], each["length"], each["type"]) for each in listed]

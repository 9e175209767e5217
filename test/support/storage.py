"""Storage of a test's own: images, loop devices and small file systems. The last two need root."""

import contextlib
import ctypes
import fcntl
import os
import random
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from .daemon import RpcError
from .frontend import ScsiFrontend

KIB, MIB = 1 << 10, 1 << 20
FUA = 0x08
READ_ERROR, WRITE_ERROR = (3, 0x11, 0), (3, 0x0C, 0)
NO_SPACE, WRITE_PROTECTED = (7, 0x27, 7), (7, 0x27, 0)


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    assert done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
    return done.stdout.strip()


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def image(path, mib=8):
    """Makes a sparse file."""
    path.touch()
    os.truncate(path, mib * MIB)
    return path


def allocated_bytes(path):
    return path.stat().st_blocks * 512


def content(path, offset, size):
    with path.open("rb") as file:
        return os.pread(file.fileno(), size, offset)


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def sysfs(device, attribute):
    return Path("/sys/class/block", device.name, attribute).read_text().strip()


def flush_count(device):
    return int(sysfs(device, "stat").split()[15])


def add_partition(device, number, start_bytes, size_bytes):
    """With no partition table, as `addpart` does, which Debian 13 does not have."""
    blkpg, add = 0x1269, 1
    partition = ctypes.create_string_buffer(struct.pack("qqi132x", start_bytes, size_bytes, number))
    with open(device, "rb") as file:
        fcntl.ioctl(file, blkpg, struct.pack("iiiP", add, 0, 152, ctypes.addressof(partition)))


class Host:
    """Makes storage, and removes all of it on close(). `memory` is a folder on tmpfs."""

    def __init__(self):
        self._undo = contextlib.ExitStack()
        self.memory = self._folder("/dev/shm")

    def close(self):
        self._undo.close()

    def _folder(self, parent=None):
        return Path(self._undo.enter_context(tempfile.TemporaryDirectory(dir=parent)))

    def loop(self, backing=None, *options, mib=8, sector_bytes=512):
        backing = backing or image(self._folder(self.memory) / "backing", mib)
        # Two at once would both open the first free device, and a daemon would see the loser.
        find = "flock", "/dev/loop-control", "losetup", "--find", "--show"
        device = run(*find, "-b", sector_bytes, *options, backing)
        self._undo.callback(run, "losetup", "--detach", device)
        return Path(device)

    def mount(self, source, *options):
        folder = self._folder()
        run("mount", *options, source, folder)
        self._undo.callback(run, "umount", "--lazy", folder)
        return folder

    def tmpfs(self, mib):
        return self.mount("tmpfs", "-t", "tmpfs", "-o", f"size={mib}m")

    def xfs(self, device=None):
        device = device or self.loop(mib=300)  # the least that mkfs.xfs takes
        run("mkfs.xfs", "-q", "-m", "reflink=1", device)
        return self.mount(device)

    def fuse(self, mib=8, delay_s=0):
        """The one file of a FUSE file system, and its server. Stopping that makes the file hang."""
        backing, folder = image(self._folder(self.memory) / "backing", mib), self._folder()
        with open("/dev/fuse", "r+b", buffering=0) as channel:
            options = "fd=0,rootmode=40000,user_id=0,group_id=0"
            mount = ["mount", "-i", "-t", "fuse", "-o", options, "test", folder]
            subprocess.run(mount, stdin=channel, check=True)
            self._undo.callback(run, "umount", "--lazy", "--no-canonicalize", folder)
            command = [sys.executable, "-I", Path(__file__).with_name("fuse_server.py")]
            server = subprocess.Popen([*command, backing, str(delay_s)], stdin=channel)
        self._undo.callback(server.wait)
        self._undo.callback(server.kill)
        return folder / "disk", server

    def ext4(self, device=None, mib=32, sector_bytes=512, data="ordered"):
        """A fresh one, whose journal is committed only when somebody asks."""
        device = device or self.loop(mib=mib, sector_bytes=sector_bytes)
        run("mkfs.ext4", "-q", "-b", 4096, "-m", 0, "-E", "lazy_itable_init=0", device)
        return self.mount(device, "-o", f"commit=3600,data={data}")


@contextlib.contextmanager
def frozen(folder):
    """Writes to this file system, which must be the test's own, hang meanwhile."""
    assert folder.is_mount()
    run("fsfreeze", "--freeze", folder)
    try:
        yield
    finally:
        run("fsfreeze", "--unfreeze", folder)


# ---- The daemon's side ----


def serve(daemon, engine, path, name="disk", **params):
    return daemon.rpc(f"bdev_{engine}_create", name=name, filename=str(path), **params)


def array(daemon, members, name="array", level="raid0", **params):
    params = {"strip_size_kb": 64} | params
    daemon.rpc("bdev_raid_create", name=name, raid_level=level, base_bdevs=members, **params)
    return name


def faulty(daemon, base):
    daemon.rpc("bdev_error_create", base_name=base)
    return f"EE_{base}"


def listing(daemon, name="disk"):
    return daemon.rpc("bdev_get_bdevs", name=name)[0]


def refusal(call, *args, **params):
    """The message with which the daemon refuses that."""
    try:
        result = call(*args, **params)
    except RpcError as error:
        return error.message
    raise AssertionError(f"the call succeeded with {result}")


def attach(daemon, *disks, **options):
    """A VM that has these disks as targets 0 and on."""
    vm = ScsiFrontend(daemon.controller(f"vm-{disks[0]}".replace("/", "-"), *disks), **options)
    for target in range(len(disks)):
        vm.clear_unit_attentions(target=target)
    return vm


# ---- Commands ----


def unmap(vm, lba, nblocks):
    ranges = struct.pack(">HH4xQI4x", 22, 16, lba, nblocks)
    return vm.command("42 00 00000000 00 0018 00", data_out=ranges)


def write_zeroes(vm, lba, nblocks, may_unmap=False):
    cdb = struct.pack(">BBQIxx", 0x93, 0x08 if may_unmap else 0, lba, nblocks)
    return vm.command(cdb, data_out=bytes(vm.block_size))


def first_extent(vm, lba):
    """(blocks, whether they are mapped), from GET LBA STATUS."""
    data = vm.command(struct.pack(">BBQIxx", 0x9E, 0x12, lba, 24), data_in=24).check().data
    start, nblocks, state = struct.unpack_from(">QIB", data, 8)
    assert start == lba
    return nblocks, state & 0xF == 0


def submit_flush(vm, **options):
    return vm.submit("35 00 00000000 00 0000 00", **options)

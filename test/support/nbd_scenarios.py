"""NBD inside an NvmeGuest: `python -m support.nbd_scenarios FUNCTION SHARED_FOLDER`."""

import fcntl
import os
import struct
import subprocess
import sys
from pathlib import Path

from support import spdk_client
from support.calls import iostat
from support.daemon import wait_until
from support.nvme_bed import MIB
from support.nvme_scenarios import (
    attach,
    corrupt,
    expect,
    image,
    new_daemon,
    noise,
    refusal,
    running,
    unprivileged_daemon,
)

BLKSSZGET = 0x1268


def run(*command):
    subprocess.run(list(map(str, command)), check=True)


def export(daemon, disk):
    daemon.rpc("nbd_export_create", bdev_name=disk, path=f"{disk}.nbd", writable=True)
    return f"nbd+unix:///?socket={daemon.dir}/{disk}.nbd"


def copying_to_drives():
    with running(new_daemon()) as daemon:
        attach(daemon, "plain")
        attach(daemon, "guarded")
        source, data = daemon.dir / "source", noise(MIB + 1000)
        source.write_bytes(data)
        os.truncate(source, 8 * MIB)

        run("nbdcopy", "--flush", source, export(daemon, "plainn3"))
        assert image("plain", 3, 0, len(data)) == data
        assert iostat(daemon, "plainn3")["bytes_bounced"] == 0

        guarded = export(daemon, "guardedn1")
        run("nbdcopy", "--flush", source, guarded)
        assert subprocess.check_output(["nbdcopy", guarded, "-"])[: len(data)] == data
        corrupt("guarded", 1, 5000)
        assert subprocess.run(["nbdcopy", guarded, "null:"]).returncode
        corrupt("guarded", 1, 5000)


def sectors(device):
    return int(Path(f"/sys/block/{Path(device).name}/size").read_text())


def the_kernels_devices():
    run("modprobe", "nbd", "nbds_max=2")
    with running(new_daemon("--keep-config", "kept.json")) as daemon:
        spdk_client.drive(daemon, spdk_client.KERNEL_NBD)
        path, data = Path(daemon.image("disk.img", 4)), noise(MIB)
        daemon.rpc("bdev_aio_create", name="disk", filename=str(path), block_size=4096)

        # The manual's way, for a daemon with no privilege.
        export(daemon, "disk")
        run("nbd-client", "-unix", daemon.dir / "disk.nbd", "/dev/nbd0", "-block-size", 4096)
        with open("/dev/nbd0", "r+b", buffering=0) as device:
            device.write(data[::-1])
            os.fsync(device.fileno())
        assert path.read_bytes()[:MIB] == data[::-1]
        taken = {"bdev_name": "disk", "nbd_device": "/dev/nbd0", "readonly": True}
        expect("is in use", refusal(daemon.rpc, "nbd_start_disk", **taken))
        daemon.rpc("nbd_export_delete", path="disk.nbd")

        assert daemon.rpc("nbd_start_disk", bdev_name="disk") == "/dev/nbd1"
        expect("no free /dev/nbd", refusal(daemon.rpc, "nbd_start_disk", bdev_name="disk"))
        run("nbd-client", "-d", "/dev/nbd0")
        daemon.image("disk.img", 8)
        daemon.rpc("bdev_aio_rescan", name="disk")
        wait_until(lambda: sectors("/dev/nbd1") == 8 * MIB // 512, "the kernel to see the size")
        daemon.restart(kill=True)
        wait_until(lambda: daemon.rpc("nbd_get_disks")[0]["state"] == "online", "the device")
        with open("/dev/nbd1", "r+b", buffering=0) as device:
            assert struct.unpack("I", fcntl.ioctl(device, BLKSSZGET, bytes(4))) == (4096,)
            assert device.read(MIB) == data[::-1]
            os.pwrite(device.fileno(), data, 7 * MIB)  # which stays in the kernel's cache
            daemon.rpc("nbd_stop_disk", nbd_device="/dev/nbd1")
        assert path.read_bytes()[7 * MIB :] == data

        daemon.rpc("nbd_start_disk", bdev_name="disk", nbd_device="/dev/nbd1", readonly=True)
        assert Path("/sys/block/nbd1/ro").read_text() == "1\n"
    assert sectors("/dev/nbd1") == 0

    with running(unprivileged_daemon(locked_kib=64)) as daemon:
        disk = daemon.malloc("disk", mib=1)
        expect("takes CAP_SYS_ADMIN", refusal(daemon.rpc, "nbd_start_disk", bdev_name=disk))


if __name__ == "__main__":
    globals()[sys.argv[1]]()

"""What runs inside an NvmeGuest: `python -m support.nvme_scenarios FUNCTION SHARED_FOLDER`."""

import contextlib
import functools
import itertools
import os
import random
import re
import shutil
import struct
import subprocess
import sys
import threading
from pathlib import Path

from support.daemon import BIN, Daemon, RpcError, wait_until
from support.frontend import Response, ScsiFrontend, Shape, wait_all
from support.nvme_bed import DRIVES, MIB, WIDE_UUID, image_path
from support.qemu import SHARING_CORES

FUA, PROTECT = 0x08, 0x20
NOBODY = 65534

noise = random.Random(1).randbytes
new_daemon = functools.partial(Daemon, *SHARING_CORES)


def shared():
    return Path(sys.argv[2])


@contextlib.contextmanager
def running(daemon):
    try:
        yield daemon.start()
    finally:
        print(daemon.log())
        daemon.close()


def pci_device(name):
    return Path("/sys/bus/pci/devices") / DRIVES[name].address


def attach(daemon, name, **params):
    params = {"trtype": "PCIe", "traddr": DRIVES[name].address} | params
    return daemon.rpc("bdev_nvme_attach_controller", name=name, **params)


def refusal(call, *args, **params):
    try:
        call(*args, **params)
    except RpcError as error:
        return error.message
    raise AssertionError(f"{args} was not refused")


def expect(words, message):
    assert words in message, message


def connect(daemon, *bdevs, mib=16, **options):
    vm = ScsiFrontend(daemon.controller(bdevs[0], *bdevs), regions=[(0, mib * MIB)], **options)
    for target in range(len(bdevs)):
        vm.clear_unit_attentions(target=target)
    return vm


def image(drive, nsid, offset, size):
    with image_path(shared(), drive, nsid).open("rb") as file:
        return os.pread(file.fileno(), size, offset)


def corrupt(drive, nsid, offset):
    with image_path(shared(), drive, nsid).open("r+b") as file:
        os.pwrite(file.fileno(), bytes([image(drive, nsid, offset, 1)[0] ^ 1]), offset)


def bdev(daemon, name):
    return daemon.rpc("bdev_get_bdevs", name=name)[0]


def controller(daemon, name):
    return daemon.rpc("bdev_nvme_get_controllers", name=name)[0]


# ---- Data ----

SHAPES = [
    (4096, Shape()),
    (512, Shape(offset=1)),
    (8192, Shape(offset=4)),
    (4096, Shape(segments=[968])),
    (4096, Shape(segments=[968], offset=[3128, 0])),
    (12288, Shape(segments=[1, 511, 4095, 3], offset=[7, 4095, 1, 2])),
    (4096, Shape(merged=True)),
    (512 * 1024, Shape(offset=512)),
    (MIB, Shape(segments=[4096] * 255)),
    (2 * MIB, Shape(segments=[512] * 4095, offset=3)),
    (32 * MIB, Shape()),
]


def any_buffer_shape():
    with running(new_daemon()) as daemon:
        assert attach(daemon, "plain") == ["plainn1", "plainn3"]
        with connect(daemon, "plainn1", mib=128, queues=2) as vm:
            assert vm.capacity() == (196608, 512)
            for index, (size, shape) in enumerate(SHAPES):
                lba, data = 8192 * index + 1, noise(size)
                vm.write(lba, data, shape=shape, queue=index % 2)
                assert image("plain", 1, 512 * (lba - 1), size + 1024) == (
                    bytes(512) + data + bytes(512)
                ), size
                assert vm.read(lba, size // 512, shape=shape, queue=1 - index % 2) == data, size
            stats = daemon.rpc("bdev_get_iostat", names=["plainn1"])["bdevs"][0]
            assert stats["bytes_bounced"] == 0, stats


def unmap(vm, lba, nblocks):
    ranges = struct.pack(">HH4xQI4x", 22, 16, lba, nblocks)
    vm.command("42 00 00000000 00 0018 00", data_out=ranges).check()


def namespaces_and_commands():
    with running(new_daemon()) as daemon:
        address = DRIVES["plain"].address.removeprefix("0000:")
        done = daemon.cli("bdev_nvme_attach_controller", "-b", "N", "-t", "pcie", "-a", address)
        assert done.stdout == "Nn1 Nn3\n"
        assert bdev(daemon, "Nn3")["uuid"] == WIDE_UUID
        [details] = bdev(daemon, "Nn3")["driver_specific"]["nvme"]
        assert (details["ns_data"], details["ctrlr_data"]["serial_number"]) == ({"id": 3}, "plain")
        [path] = controller(daemon, "N")["ctrlrs"]
        assert path["trid"] == {"trtype": "PCIe", "traddr": "0000:01:00.0"}
        assert (path["state"], path["num_io_queues"]) == ("enabled", 2)

        with connect(daemon, "Nn3", block_size=4096) as vm:
            assert vm.capacity() == (4096, 4096)
            data = bytearray(noise(MIB))
            vm.write(0, data, flags=FUA)
            vm.command("93 00 0000000000000002 00000003 00 00", data_out=bytes(4096)).check()
            unmap(vm, 128, 64)
            vm.flush()
            data[2 * 4096 : 5 * 4096] = bytes(3 * 4096)
            data[128 * 4096 : 192 * 4096] = bytes(64 * 4096)
            assert image("plain", 3, 0, MIB) == data

            health = daemon.rpc("bdev_nvme_get_controller_health_info", name="N")
            assert (health["model_number"], health["temperature_celsius"]) == ("QEMU NVMe Ctrl", 50)
            assert health["host_write_commands"] >= 2

            # The guest's memory was mapped for a drive that has since gone, and it was the last.
            daemon.rpc("bdev_nvme_detach_controller", name="N")
            assert daemon.rpc("bdev_get_bdevs") == []
            attach(daemon, "plain", num_io_queues=1)
            daemon.rpc(
                "vhost_scsi_controller_add_target",
                ctrlr="Nn3",
                scsi_target_num=0,
                bdev_name="plainn3",
            )
            vm.clear_unit_attentions()
            assert vm.read(0, 256) == data

            identity = bdev(daemon, "plainn1")["uuid"]
            daemon.restart(kill=True)
            vm.reconnect()
            vm.clear_unit_attentions()
            assert vm.read(0, 256) == data
            assert bdev(daemon, "plainn1")["uuid"] == identity
            assert controller(daemon, "plain")["ctrlrs"][0]["num_io_queues"] == 1


def protection():
    with running(new_daemon()) as daemon:
        assert attach(daemon, "guarded") == ["guardedn1", "guardedn2"]
        expect("interleaved", controller(daemon, "guarded")["namespaces"][2]["unusable"])
        daemon.rpc("bdev_split_create", base_bdev="guardedn1", split_count=2)

        # The guard of a block that ends in its only set bit is the CRC's polynomial.
        block, tuples_at = bytes(4095) + b"\1", 8 * MIB + 8 * 1024
        tuples = b"".join(bytes.fromhex("8bb7 1234") + struct.pack(">I", i) for i in range(5, 25))
        with connect(daemon, "guardedn1p1", block_size=4096, t10_pi=True, queues=2) as vm:
            vm.write(5, 20 * block, flags=PROTECT, pi_out=tuples, queue=1)
            assert image("guarded", 1, tuples_at + 8 * 24, 8).hex() == "8bb7123400000418"
            reply = vm.submit_read(5, 20, flags=PROTECT, pi_in=160).wait().check()
            assert (reply.data, reply.pi) == (20 * block, tuples)
            wrong_place = vm.submit_write(6, block, flags=PROTECT, pi_out=tuples[:8]).wait()
            assert wrong_place.sense_code[1:] == (0x10, 3), wrong_place

            vm.command("93 00 0000000000000006 00000002 00 00", data_out=bytes(4096)).check()
            assert vm.read(5, 4) == block + bytes(8192) + block
            assert vm.read(500, 1) == bytes(4096)
            corrupt("guarded", 1, 4096 * (1024 + 17))
            assert vm.submit_read(5, 20).wait().sense_code[1:] == (0x10, 1)
            corrupt("guarded", 1, tuples_at + 8 * 18 + 7)
            assert vm.submit_read(18, 1).wait().sense_code[1:] == (0x10, 3)

        with connect(daemon, "guardedn2") as vm:
            data = noise(128 * 1024)
            vm.write(8, data, shape=Shape(segments=[968], offset=1))
            assert vm.read(8, 256) == image("guarded", 2, 4096, len(data)) == data
            corrupt("guarded", 2, 512 * 100)
            assert vm.submit_read(100, 1).wait().sense_code[1:] == (0x10, 1)


def striping():
    members = [f"member{i}" for i in range(4)]
    with running(new_daemon()) as daemon:
        disks = [attach(daemon, name)[0] for name in members]
        daemon.rpc(
            "bdev_raid_create", name="R", raid_level="raid0", strip_size_kb=64, base_bdevs=disks
        )
        [raid] = daemon.rpc("bdev_raid_get_bdevs", category="all")
        start = 512 * raid["base_bdevs_list"][0]["data_offset"]
        strips = [noise(65536) for _ in range(16)]
        with connect(daemon, "R") as vm:
            vm.write(0, b"".join(strips), shape=Shape(offset=512))
            vm.flush()
            assert vm.read(127, 258) == b"".join(strips)[127 * 512 : 385 * 512]
        for index, name in enumerate(members):
            assert image(name, 1, start, 4 * 65536) == b"".join(strips[index::4]), name


# ---- Faults ----


def verified_round(vm, number):
    """Writes 32 blocks from two queues and reads them back. Returns the replies that failed."""
    blocks = [struct.pack("<II", number, index) * 512 for index in range(32)]
    writes = wait_all([vm.submit_write(8 * i, b, queue=i % 2) for i, b in enumerate(blocks)])
    reads = wait_all([vm.submit_read(8 * i, 8, queue=i % 2) for i in range(32)])
    for block, write, read in zip(blocks, writes, reads, strict=True):
        assert not (write.ok and read.ok) or read.data == block
    return [reply for reply in writes + reads if not reply.ok]


def resets_under_load():
    with running(new_daemon()) as daemon:
        attach(daemon, "plain")

        def reset_often():
            for _ in range(20):
                daemon.rpc("bdev_nvme_reset_controller", name="plain")

        with connect(daemon, "plainn1", queues=2) as vm:
            resetter = threading.Thread(target=reset_often)
            resetter.start()
            for number in itertools.takewhile(lambda _: resetter.is_alive(), itertools.count()):
                assert verified_round(vm, number) == []
            vm.flush()
        assert controller(daemon, "plain")["ctrlrs"][0]["resets"] == 20


def lose_under_load(name, take_away, once_noticed=lambda: None):
    with running(new_daemon()) as daemon:
        attach(daemon, "plain")
        [disk] = attach(daemon, name)
        with connect(daemon, disk, queues=2) as vm, connect(daemon, "plainn1", queues=2) as other:
            assert verified_round(vm, 0) == []
            threading.Thread(target=take_away).start()
            for number in itertools.count(1):
                assert verified_round(other, number) == []
                if verified_round(vm, number):
                    break
            wait_until(
                lambda: vm.submit_read(0, 1).wait().response == Response.BAD_TARGET, "the unplug"
            )
            once_noticed()
            wait_until(lambda: f"{name}: detached" in daemon.log(), "the drive's release")
            assert verified_round(other, 0) == []
        return daemon.log()


def ejection_under_load():
    """The test outside ejects the drive when it sees the file."""
    expect("wants the drive back", lose_under_load("ejected", (shared() / "loaded").touch))
    wait_until(lambda: not pci_device("ejected").exists(), "the kernel to let go")


def switch_slot(on):
    port = pci_device("pulled").resolve().parent
    with (port / "config").open("r+b", buffering=0) as file:
        config = file.read(256)
        at = config[0x34]
        while config[at] != 0x10:  # the PCI Express capability
            at = config[at + 1]
        [control] = struct.unpack_from("<H", config, at + 0x18)
        os.pwrite(file.fileno(), struct.pack("<H", control & ~0x400 | 0x400 * (not on)), at + 0x18)


def removal_under_load():
    """Power comes back in the end, or the kernel waits 65 s for the drive to finish a reset."""
    log = lose_under_load("pulled", lambda: switch_slot(on=False), lambda: switch_slot(on=True))
    expect("has been removed", log)


def reset_link(name):
    """By the bridge's Secondary Bus Reset bit, so that the kernel restores nothing."""
    bridge_control, bus_reset = 0x3E, 0x40
    with (pci_device(name).resolve().parent / "config").open("r+b", buffering=0) as file:
        [control] = os.pread(file.fileno(), 1, bridge_control)
        for value in control | bus_reset, control:
            os.pwrite(file.fileno(), bytes([value]), bridge_control)


def link_reset():
    with running(new_daemon()) as daemon:
        [disk] = attach(daemon, "member3")
        with connect(daemon, disk, queues=2) as vm:
            assert verified_round(vm, 0) == []
            vm.flush()
            reset_link("member3")
            wait_until(lambda: "has been reset" in daemon.log(), "the recovery")
            assert verified_round(vm, 1) == []
            vm.flush()

            assert verified_round(vm, 2) == []
            reset_link("member3")
            wait_until(lambda: bdev(daemon, disk)["state"] == "lost_writes", "the mark")
            daemon.rpc("bdev_accept_loss", name=disk)
            vm.flush()


def shell(command):
    subprocess.run(command, shell=True, check=True)


@contextlib.contextmanager
def udev():
    """With none of the distribution's rules, which would load drivers for other tests' drives."""
    hide_rules = "mount -t tmpfs none /lib/udev/rules.d && exec /lib/systemd/systemd-udevd"
    with subprocess.Popen(
        ["unshare", "--mount", "--propagation=unchanged", "sh", "-c", hide_rules]
    ) as udevd:
        try:
            wait_until(Path("/run/udev/control").exists, "udev")
            yield
        finally:
            udevd.terminate()


def removal_from_the_bus_and_return():
    device = pci_device("member3")
    with udev(), running(new_daemon()) as daemon:
        attach(daemon, "member3")
        (device / "remove").write_text("1")
        wait_until(lambda: "member3: detached" in daemon.log(), "the drive's release")
        assert re.search("error: member3: .*removed from the bus", daemon.log())
        wait_until(lambda: "no PCI device" in daemon.log(), "an attempt to attach it again")

        Path("/sys/bus/pci/rescan").write_text("1")
        wait_until(lambda: (device / "d3cold_allowed").read_text() == "0\n", "udev to bind it")
        assert (device / "driver").resolve().name == "vfio-pci"
        wait_until(lambda: daemon.log().count("attached the drive") == 2, "the drive's return")
        wait_until(lambda: bdev(daemon, "member3n1")["state"] == "online", "its disk")
        with connect(daemon, "member3n1", queues=2) as vm:
            assert verified_round(vm, 0) == []


# ---- First-time mistakes ----


def unprivileged_daemon(locked_kib):
    limit = ["prlimit", f"--memlock={locked_kib * 1024}"]
    user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    daemon = new_daemon(prefix=limit + user)
    daemon.program = shutil.copy(BIN / "vscsid", daemon.dir)
    os.chown(daemon.dir, NOBODY, NOBODY)
    return daemon


def rebind(name, driver):
    address, device = DRIVES[name].address, pci_device(name)
    (device / "driver_override").write_text(driver)
    if (device / "driver").exists():
        (device / "driver/unbind").write_text(address)
    Path("/sys/bus/pci/drivers_probe").write_text(address)


def mistakes():
    """The kernel's driver has "spare"."""
    with running(new_daemon()) as daemon:
        expect("driver nvme, not to vfio-pci. Run 'vscsi-setup", refusal(attach, daemon, "spare"))
        expect("no NVMe drive at", refusal(attach, daemon, "spare", traddr="0000:00:00.0"))
        expect("intel_iommu=on", refusal(attach, daemon, "exposed"))
        # Debian's kernel has no no-IOMMU mode, so its mark on a group is made by hand.
        group = (pci_device("plain") / "iommu_group").resolve().name
        shell(f"touch /dev/vfio/noiommu-{group}")
        expect("no-IOMMU mode is unsafe", refusal(attach, daemon, "plain"))
        shell(f"rm /dev/vfio/noiommu-{group}")

        rebind("member1", "nvme")
        expect("shares its IOMMU group", refusal(attach, daemon, "member0"))
        rebind("member1", "vfio-pci")

        attach(daemon, "plain")
        expect("attached already, as 'plain'", refusal(attach, daemon, "spare", traddr="01:00.0"))
        with running(new_daemon()) as rival:
            expect("Another process uses the drive", refusal(attach, rival, "plain"))
        unbind = ["scripts/setup.sh", "unbind", DRIVES["plain"].address]
        done = subprocess.run(unbind, capture_output=True, text=True)
        expect(f"is open in process {daemon.pid}", done.stderr)

    with running(unprivileged_daemon(locked_kib=64)) as daemon:
        expect("vscsi-setup bind --user", refusal(attach, daemon, "member2"))
        shell("chmod 666 /dev/vfio/vfio; scripts/setup.sh bind --user nobody 04:00.0")
        expect("locked-memory limit is 64 KiB", refusal(attach, daemon, "member2"))
    with running(unprivileged_daemon(locked_kib=64 * 1024)) as daemon:
        [disk] = attach(daemon, "member2")
        with connect(daemon, disk) as vm:
            assert vm.read(0, 2048) == image("member2", 1, 0, MIB)


if __name__ == "__main__":
    globals()[sys.argv[1]]()

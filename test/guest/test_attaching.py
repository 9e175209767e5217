"""Guests booted from what `qemu_args` prints, and from a first-timer's own arguments."""

import re
import shlex

import pytest
from support.daemon import wait_until
from support.libvirt import libvirt_guest
from support.qemu import Guest, vhost_blk, vhost_scsi
from support.storage import content

WRITE_TO_BOTH = "for disk in sda vda; do echo to $disk | dd of=/dev/$disk conv=fsync; done"
SCSI, BLK = "my vm,1", "b&lk"  # each needs escaping


def serve_both(daemon):
    for name in ["Malloc0p0", "Malloc0p1"]:
        daemon.rpc("bdev_aio_create", name=name, filename=daemon.image(name))
    daemon.controller(SCSI, "Malloc0p0")
    daemon.rpc("vhost_create_blk_controller", ctrlr=BLK, dev_name="Malloc0p1")


def written(daemon):
    return [content(daemon.dir / name, 0, 7) for name in ["Malloc0p0", "Malloc0p1"]]


def test_qemu_arguments_and_the_names_that_udev_gave_under_spdk(start_daemon, tmp_path):
    daemon = start_daemon("--spdk-defaults", reactors=1)
    serve_both(daemon)
    printed = (
        daemon.cli("qemu_args", SCSI, "-m", "256M", "--qemu-version", "10.0").stdout
        + daemon.cli("qemu_args", BLK, "--no-memory", "--qemu-version", "10.0").stdout
    )
    options = {"qemu": "10.0", "cpus": 1, "memory_mib": None, "programs": ["/lib/udev/scsi_id"]}
    with Guest(tmp_path, shlex.split(printed), **options) as guest:
        assert {
            "ID_SERIAL=32bc8000347ac24e8",
            "ID_WWN_WITH_EXTENSION=0x2bc8000347ac24e8",
            "ID_SCSI_SERIAL=Malloc0p0",
        } <= set(guest.check("scsi_id --export --whitelisted --device /dev/sda").split())
        assert guest.disk_attribute("vda", "serial") == "Malloc0p1"
        daemon.restart()
        guest.check(WRITE_TO_BOTH)
        guest.assert_no_io_errors()
    assert written(daemon) == [b"to sda\n", b"to vda\n"]
    assert "not shared" not in daemon.log()


def test_libvirt_xml(start_daemon):
    daemon = start_daemon(reactors=1)
    serve_both(daemon)
    printed = (
        daemon.cli("qemu_args", SCSI, "--libvirt").stdout
        + daemon.cli("qemu_args", BLK, "--libvirt", "--no-memory").stdout
    )
    parts = {"domain": "", "devices": ""}
    for parent, element in re.findall(r"<!-- inside <(\w+)> -->(.*?)(?=<!--|\Z)", printed, re.S):
        parts[parent] += element
    assert "memballoon" not in printed
    with libvirt_guest(daemon.dir, parts["domain"], parts["devices"]) as run:
        run(WRITE_TO_BOTH)
    assert written(daemon) == [b"to sda\n", b"to vda\n"]


@pytest.mark.parametrize("qemu", ["7.2", "10.0"])
def test_memory_that_is_not_shared_gets_its_cure(start_daemon, tmp_path, qemu):
    daemon = start_daemon(reactors=1)
    serve_both(daemon)
    private = ["-object", "memory-backend-memfd,id=ram,size=64M,share=off"]
    for name, device, memory in [
        (BLK, vhost_blk(daemon.socket(BLK)), []),
        ("vm", vhost_scsi(daemon.controller("vm")), [*private, "-machine", "memory-backend=ram"]),
    ]:
        arguments = ["-m", "64M", *memory, *device]
        guest = Guest(tmp_path, arguments, qemu=qemu, boot="firmware", cpus=1, memory_mib=None)
        guest.launch()
        try:
            wait_until(lambda name=name: re.search(f"{name}: .*share=on", daemon.log()), "the cure")
        finally:
            guest.close()

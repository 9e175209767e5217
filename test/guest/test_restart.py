"""The daemon dies or is replaced under a running guest."""

import random
import time

import pytest
from support.calls import sessions
from support.daemon import wait_until
from support.qemu import Guest, vhost_blk, vhost_scsi
from support.qemu_load import VerifyingLoad, delayed, rounds, sparse_file, wait_in_flight


def file_disk(daemon, folder, engine, name):
    daemon.rpc(f"bdev_{engine}_create", name=name, filename=sparse_file(folder / name, 16))
    return delayed(daemon, name)


def restart_under_load(daemon, load, bdevs, controller, kills):
    """Kills it `kills` times, and between those stops it in good order now and then."""
    chance = random.Random(4)
    for kill in range(kills):
        for hard in (True, False) if kill % 4 == 0 else (True,):
            load.wait_progress(daemon, *bdevs)
            time.sleep(chance.uniform(0, 0.05))
            wait_in_flight(daemon, controller)
            daemon.restart(kill=hard)
    load.wait_progress(daemon, *bdevs)
    load.finish()


@pytest.mark.soak
def test_qemu_10_loses_no_request_over_restarts(daemon, tmp_path):
    bdevs = [file_disk(daemon, tmp_path, engine, engine) for engine in ("aio", "uring")]
    devices = vhost_scsi(daemon.controller("vm", *bdevs), reconnect=True)

    with Guest(tmp_path, devices, qemu="10.0") as guest:
        load = VerifyingLoad(guest, guest.disk(0), guest.disk(1))
        restart_under_load(daemon, load, bdevs, "vm", kills=rounds(8, 200))


@pytest.mark.parametrize(("qemu", "reconnect"), [("7.2", "reconnect=1"), ("10.0", True)])
def test_blk_loses_no_request_over_restarts(daemon, tmp_path, qemu, reconnect):
    bdev = file_disk(daemon, tmp_path, "uring", "disk")
    daemon.rpc("vhost_create_blk_controller", ctrlr="vm", dev_name=bdev)

    with Guest(tmp_path, vhost_blk(daemon.socket("vm"), reconnect=reconnect), qemu=qemu) as guest:
        restart_under_load(daemon, VerifyingLoad(guest, "/dev/vda"), [bdev], "vm", kills=3)


def test_qemu_7_waits_for_ever_after_a_restart_and_a_new_one_finds_the_data(daemon, tmp_path):
    socket = daemon.controller("vm", file_disk(daemon, tmp_path, "aio", "disk"))

    with Guest(tmp_path, vhost_scsi(socket), qemu="7.2") as guest:
        guest.check("printf kept | dd of=/dev/sda conv=fsync")
        daemon.restart(kill=True)
        guest.start("dd if=/dev/sda of=/dev/null count=1 iflag=direct")
        guest.wait_until("grep -q '^ *1 ' /sys/block/sda/inflight")

        guest.qmp("stop")
        assert sessions(daemon, "vm") == []
        guest.monitor.send_line('{"execute": "cont"}')
        assert guest.process.wait(guest.timeout) == 1

        guest.kill()
        guest.launch()
        guest.wait_booted()
        assert guest.check("head -c 4 /dev/sda") == "kept"


def test_a_guest_parked_in_its_firmware_survives_restarts(daemon, tmp_path):
    """SeaBIOS sets up the request queue alone, without the control and event queues."""
    socket = daemon.controller("vm", file_disk(daemon, tmp_path, "aio", "blank"))
    firmware_log = tmp_path / "firmware.log"
    devices = [*vhost_scsi(socket, reconnect=True), "-chardev", f"file,id=log,path={firmware_log}"]
    devices += ["-device", "isa-debugcon,iobase=0x402,chardev=log"]
    guest = Guest(tmp_path, devices, qemu="10.0", boot="firmware")

    def wait_parked(times):
        wait_until(lambda: firmware_log.read_text().count("not a bootable disk") >= times)

    try:
        guest.launch()
        wait_parked(1)
        for boots, kill in enumerate((False, True), start=2):
            daemon.restart(kill=kill)
            wait_until(lambda: any(session["started"] for session in sessions(daemon, "vm")))
            guest.qmp("system_reset")
            wait_parked(boots)
    finally:
        guest.close()

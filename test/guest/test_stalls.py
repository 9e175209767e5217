"""A guest that times out reports enough to tell whose stall it is."""

import re
import signal

import pytest
from support import libvirt, qemu_stall
from support.daemon import wait_until
from support.qemu import Guest, vhost_scsi
from support.qemu_channels import GuestTimeout
from support.qemu_load import delayed, wait_in_flight
from support.vhost import hanging

READ = "dd if=/dev/sda of=/dev/null count=1 iflag=direct"


def sections(capsys):
    parts = re.split(r"^---- (.*) ----$", capsys.readouterr().out, flags=re.M)
    return list(zip(parts[1::2], parts[2::2], strict=True))


def texts(report, title):
    return [text for heading, text in report if heading.startswith(f"stall: {title}")]


def unanswered(text):
    indexes = re.findall(r"avail_index=(\d+) used_index=(\d+)", text)
    return [int(avail) - int(used) for avail, used in indexes]


def test_a_kernel_that_stops_in_its_boot(daemon, tmp_path, capsys):
    socket = daemon.controller("vm", daemon.malloc("disk"))
    guest = Guest(tmp_path, vhost_scsi(socket), kernel_arguments="rdinit=/missing")
    try:
        guest.launch()
        wait_until(lambda: "end Kernel panic" in guest.console(), "the kernel to stop")
        with pytest.raises(GuestTimeout, match="the guest to boot"):
            guest.shell.wait_ready(0.1)
    finally:
        guest.close()
    report = sections(capsys)
    assert [text.count("\nRIP=ffffffff8") for text in texts(report, "registers")] == [2, 2]
    assert [unanswered(text) for text in texts(report, "queues")] == [[0], [0]]  # the firmware's
    assert texts(report, "local APICs")[0].count("\nTimer") == 2


@pytest.mark.parametrize("qemu", ["7.2", "10.0"])
def test_a_request_that_the_daemon_holds(daemon, tmp_path, capsys, qemu):
    disk = delayed(daemon, daemon.malloc("disk"), 0, 0)
    with Guest(tmp_path, vhost_scsi(daemon.controller("vm", disk)), qemu=qemu) as guest:
        with hanging(daemon, disk):
            read = guest.start(READ)
            wait_in_flight(daemon, "vm")
            with pytest.raises(GuestTimeout):
                read.wait(0.1)
        report = sections(capsys)
        first, second = texts(report, "queues")
        assert first.count("in_flight=1") == 1
        assert sum(unanswered(first)[2:]) == sum(unanswered(second)[2:]) == 1
        if qemu == "10.0":
            assert unanswered(*texts(report, "QEMU's virtio")) == unanswered(second)

        assert read.wait().status == 0, "the report has harmed the guest"
        guest.check(f"taskset -c 0 {READ}; taskset -c 1 {READ}")


def test_a_qemu_that_hangs_while_the_test_waits_for_something_else(
    daemon, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(qemu_stall, "MONITOR_PATIENCE_S", 0.1)
    guest = Guest(tmp_path, vhost_scsi(daemon.controller("vm", daemon.malloc("disk"))))
    with pytest.raises(TimeoutError), guest:
        guest.process.send_signal(signal.SIGSTOP)
        wait_until(lambda: False, timeout=0)
    report = sections(capsys)
    assert ["no answer" in text for text in texts(report, "registers")] == [True, True]
    assert "vm: 4 queues run" in texts(report, "queues")[0]


def test_a_guest_under_libvirt(daemon, capsys, monkeypatch):
    with libvirt.libvirt_guest(daemon.dir, "", "") as run:
        monkeypatch.setattr(libvirt, "PATIENCE_S", 0.1)
        with pytest.raises(GuestTimeout):
            run("sleep 1000")
    assert ["CR3=" in text for text in texts(sections(capsys), "registers")] == [True, True]

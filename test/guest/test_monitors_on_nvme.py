"""What the tools show of a drive, on the model drive that this stage builds."""

import re
import signal
import sys
from pathlib import Path

import pytest
from support.daemon import BIN, RPC_PY, wait_until
from support.frontend import ScsiFrontend
from support.monitors import Terminal, check_with_promtool, exporter, scrape, series, top, value


@pytest.fixture
def daemon(start_daemon):
    started = start_daemon("-A", "01:00.0", reactors=1, program=BIN.parent / "test/vscsid-on-model")
    started.rpc("bdev_nvme_attach_controller", name="N", trtype="PCIe", traddr="01:00.0")
    started.rpc("bdev_split_create", base_bdev="Nn1", split_count=2)
    return started


def test_a_drives_state_and_health_are_shown(daemon):
    daemon.rpc("bdev_nvme_reset_controller", name="N")
    with exporter(daemon) as url:
        wait_until(lambda: series(scrape(url), "vscsi_drive_wear_ratio"))
        text = scrape(url)
    check_with_promtool(text)
    assert value(text, "vscsi_drive_state", drive="N", state="online") == 1
    assert value(text, "vscsi_drive_resets_total") == 1
    assert value(text, "vscsi_drive_temperature_celsius") == 37
    assert value(text, "vscsi_drive_wear_ratio") == 0.07
    health = r"^Drive +N: resets: 1, online\n.* at 0000:01:00.0\n +37 C, 7% worn"
    wait_until(lambda: re.search(health, top(daemon, "--disk", "Nn1p0"), re.M))


def test_a_hung_drive_holds_up_no_scrape(daemon):
    daemon.rpc("bdev_nvme_set_options", timeout_admin_us=3600 * 10**6)
    daemon.process.send_signal(signal.SIGUSR2)
    wait_until(lambda: re.search(r"ShdPnd:\s+0+\n", Path(f"/proc/{daemon.pid}/status").read_text()))
    with exporter(daemon) as url:
        for _ in range(3):
            text = scrape(url)
            assert value(text, "vscsi_disk_size_bytes", disk="Nn1") > 0
            assert not series(text, "vscsi_drive_temperature_celsius")
        assert "It has not reported its health." in top(daemon, "--disk", "Nn1")
    daemon.kill()


def test_detaching_under_a_vm_asks_and_warns(daemon):
    command = sys.executable, RPC_PY, "-s", daemon.rpc_socket, "bdev_nvme_detach_controller", "N"
    with (
        ScsiFrontend(daemon.controller("web", "Nn1p1")),
        Terminal(daemon.dir, "bash", "-mc", '"$@"; exit', "bash", *command) as terminal,
    ):
        terminal.wait_for("web loses Nn1p1\nGo ahead")
        terminal.press("y", "Enter")
        terminal.wait_for("exit status 0")
    wait_until(lambda: "warning: web: disk Nn1p1 is deleted while" in daemon.log())

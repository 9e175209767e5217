"""vscsi-top and the Prometheus exporter."""

import gzip
import re
import sys

import pytest
from support import scsi
from support.daemon import BIN, RPC_PY, wait_until
from support.frontend import BlkFrontend, ScsiFrontend
from support.monitors import (
    EXPORTER,
    TOP,
    Terminal,
    check_with_promtool,
    exporter,
    get,
    run,
    scrape,
    series,
    top,
    value,
)
from support.perf import Perf
from support.qemu_packages import output_of
from support.storage import faulty

SETUP = RPC_PY.with_name("setup.sh")
ODD_NAME = 'a"b\\c{}%s 盘\u009b2J'
TIME = r"[\d.]+(ns|us|ms|s)"
RATE = r"[1-9][\d.]*k?"


def light_load(socket):
    flags = "--time 0 --warmup 0 --completion sleep --timeout 120 --rate 500 --depth 1"
    return Perf(*flags.split(), socket)


def test_top_in_a_terminal(daemon):
    daemon.rpc("bdev_null_create", name="pool", num_blocks=300 * 2048, block_size=512)
    daemon.rpc("bdev_split_create", base_bdev="pool", split_count=300)
    daemon.controller("busy", "poolp0")
    daemon.controller("idle", daemon.malloc(ODD_NAME, mib=1))
    command = sys.executable, TOP, "-s", daemon.rpc_socket, "-d", 0.2
    with Terminal(daemon.dir, *command) as terminal:
        terminal.wait_for("VMs: 0 of 2 connected +disks: 302")
        terminal.wait_for(re.escape(r'  a"b\c{}%s 盘\x9b2J') + " +0 +0B +0B")
        with light_load(daemon.socket("busy")):
            terminal.wait_for(rf"^busy +{RATE} +\S+iB +0B +{TIME} .*\n  poolp0 +{RATE} ")
            terminal.wait_for(rf"^core +\d+ \[.{{10}}\] +\d+% +{RATE} IOPS +p99 {TIME}")
            terminal.press("v", "v")
            terminal.wait_for(rf"^busy queue 2 +{RATE} .* core \d+$")

        terminal.press("v", "v", "s", "s", "s")
        terminal.wait_for(r"view: disks +s sort: name +rows: 1-\d+ of 302")
        terminal.press("End")
        terminal.wait_for(r"^poolp298 .*\npoolp299 .*\nq quit")
        terminal.resize(30, 3)
        terminal.wait_for(r"\ADISK +IOPS +P99\npoolp\d+ +0 +-\nq quit")
        terminal.resize(2, 1)
        terminal.wait_for(r"\A~$")
        terminal.resize(120, 40)
        terminal.wait_for("-302 of 302")

        daemon.kill()
        terminal.wait_for("Waiting for the daemon")
        daemon.start()
        terminal.wait_for("VMs: 0 of 0 connected")
        terminal.press("q")
        terminal.wait_for("exit status 0")


def test_top_as_plain_text(daemon):
    socket = daemon.controller("vm1", daemon.malloc("both", mib=1))
    daemon.controller("vm2")
    scsi.add_disk(daemon, "vm2", 0, "both", readonly=True)
    with light_load(socket):
        report = run(TOP, "-s", daemon.rpc_socket, "-n", 2, "-d", 0.3).stdout
    assert report.count("VMs: 1 of 2 connected") == 2
    assert re.search(
        rf"^vm1 +{RATE} +- +- +{TIME}.*\n  both +{RATE} +\S+iB .* shared$", report, re.M
    )
    assert re.search(r"^vm2 +0 .* no VM$", report, re.M)

    refused = run(TOP, "-s", daemon.dir / "absent")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "Cannot connect" in refused.stderr


def test_the_exporter(daemon):
    disk = faulty(daemon, daemon.malloc("ram", mib=1))
    daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=daemon.malloc(ODD_NAME, mib=1))
    with exporter(daemon) as url:
        assert url.startswith("http://127.0.0.1:")
        with (
            ScsiFrontend(daemon.controller("web", disk)) as web,
            BlkFrontend(daemon.socket("blk")) as blk,
        ):
            daemon.rpc("bdev_error_inject_error", name=disk, io_type="write", error_type="failure")
            web.submit_write(0, bytes(512)).wait()
            for _ in range(3):
                web.read(0, 8)
            blk.write(0, bytes(1024))
            wait_until(lambda: value(scrape(url), "vscsi_reactor_requests_total") == 5)
            text = scrape(url)

        check_with_promtool(text)
        assert value(text, "vscsi_up") == value(text, "vscsi_vm_connected", vm="web") == 1
        assert value(text, "vscsi_vm_disk_info", vm="blk", disk=ODD_NAME) == 1
        assert value(text, "vscsi_disk_bytes_total", disk=ODD_NAME, op="write") == 1024
        assert value(text, "vscsi_disk_requests_total", disk=disk, op="read") == 3
        assert value(text, "vscsi_disk_errors_total", disk=disk) == 1
        assert value(text, "vscsi_vm_errors_total", vm="web") == 1
        assert value(text, "vscsi_reactor_latency_seconds_count") == 5
        assert value(text, "vscsi_disk_latency_seconds_bucket", op="read", le="+Inf") == 3
        assert value(text, "vscsi_disk_requests_total", disk=disk, op="flush") == 0
        assert value(text, "vscsi_disk_size_bytes", disk=ODD_NAME) == 1 << 20
        assert value(text, "vscsi_disk_state", disk=disk, state="online") == 1
        assert value(text, "vscsi_vm_state", vm="web", state="online") == 1
        assert value(text, "vscsi_queue_requests_total", vm="web", queue="2") == 4
        assert value(text, "vscsi_reactor_busy_seconds_total") > 0
        # The one write is in the bucket of its own time.
        took_s = value(text, "vscsi_queue_latency_seconds_sum", vm="blk")
        bounds = re.findall(r'queue_latency_seconds_bucket\{vm="blk".*le="([^"]+)"\} (\S+)', text)
        assert len(bounds) == 26
        assert all(float(count) == (took_s < float(bound)) for bound, count in bounds)

        assert b"vscsi_up 1\n" in gzip.decompress(get(url, **{"Accept-Encoding": "gzip"}))
        second = run(EXPORTER, "--port", re.search(r":(\d+)/", url)[1], "-s", daemon.rpc_socket)
        assert second.returncode == 1
        assert "Choose another --address or --port" in second.stderr
        daemon.kill()
        assert scrape(url).endswith("vscsi_up 0\n")
        daemon.start()
        assert value(scrape(url), "vscsi_up") == 1


def test_beyond_its_limit_the_exporter_is_brief_about_disks(daemon):
    socket = daemon.controller("web", daemon.malloc("used", mib=1))
    daemon.malloc("idle", mib=1)
    with exporter(daemon, "--detail-limit", "2") as url, ScsiFrontend(socket) as vm:
        vm.read(0, 8)
        wait_until(lambda: series(scrape(url), "vscsi_disk_latency_seconds_bucket"))
        full = scrape(url)
        daemon.malloc("third", mib=1)
        brief = scrape(url)
    check_with_promtool(brief)
    assert not series(brief, "vscsi_disk_latency_seconds_bucket")
    assert len(series(brief, "vscsi_disk_requests_total")) == 1
    assert value(brief, "vscsi_disk_errors_total", disk="idle") == 0
    for name in "requests_total", "bytes_total", "latency_seconds_count", "latency_seconds_sum":
        assert value(brief, f"vscsi_disk_{name}") == value(full, f"vscsi_disk_{name}") > 0
    assert value(brief, "vscsi_queue_latency_seconds_bucket", le="+Inf") == 1


def test_errors_that_never_reach_a_disk_are_shown(daemon):
    daemon.rpc("vhost_create_blk_controller", ctrlr="db", dev_name=daemon.malloc("gone", mib=1))
    daemon.controller("web")
    scsi.add_disk(daemon, "web", 0, daemon.malloc("fixed", mib=1), readonly=True)
    with ScsiFrontend(daemon.socket("web")) as web, BlkFrontend(daemon.socket("db")) as db:
        daemon.rpc("bdev_malloc_delete", name="gone")
        db.submit_read(0, 1).wait()
        for _ in range(2):
            web.submit_write(0, bytes(512)).wait()
        report = top(daemon)
    assert "errors: 3" in report
    assert re.search(r"^web( +\S+){6} +2$", report, re.M)


def test_a_vm_that_its_limit_holds_back_is_shown(daemon):
    daemon.rpc("bdev_split_create", base_bdev=daemon.malloc("pool"), split_count=2)
    daemon.rpc("bdev_set_qos_limit", name="pool", rw_ios_per_sec=100)
    daemon.rpc("bdev_set_qos_limit", name="poolp0", r_mbytes_per_sec=50, group="gold")
    with (
        light_load(daemon.controller("held", "poolp0")),
        light_load(daemon.controller("free", daemon.malloc("own"))),
        exporter(daemon) as url,
    ):
        held = r"^held .* limited\n  poolp0 .* limited$"
        report = wait_until(lambda: re.search(held, top(daemon), re.M)).string
        assert report.count("limited") == 2
        waits = rf"^Limited +{RATE} requests a second wait for a limit, {TIME} on average$"
        page = wait_until(lambda: re.search(waits, top(daemon, "--disk", "poolp0"), re.M)).string
        text = scrape(url)
    assert re.search(r"Limits +50 MiB/s read, shared by the group gold\n +100 IOPS on pool\n", page)
    for name in "vscsi_disk_throttled_requests_total", "vscsi_disk_throttled_seconds_total":
        assert value(text, name, disk="poolp0") > value(text, name, disk="own") == 0


def test_the_view_of_one_disk(daemon):
    daemon.rpc("bdev_aio_create", name="file", filename=daemon.image("file.img"), block_size=512)
    daemon.rpc("bdev_split_create", base_bdev=faulty(daemon, "file"), split_count=2)
    daemon.controller("a", daemon.malloc(ODD_NAME, mib=1))
    socket = daemon.controller("b", "EE_filep1")
    command = sys.executable, TOP, "-s", daemon.rpc_socket, "-d", 0.2, "--sort", "name"
    with Terminal(daemon.dir, *command) as terminal, light_load(socket):
        terminal.wait_for("rows: 1-4 of 4")
        terminal.press("Down", "Down", "Down", "Enter")
        terminal.wait_for(rf"^Latency +read +{RATE} IOPS +p50 {TIME} +p99 {TIME} +max {TIME}")
        terminal.wait_for(r"disk EE_filep1\n\nState +online\nKind .* 8.00MiB in blocks of 512")
        terminal.wait_for(r"^Stacked on  EE_file: online.*\n {14}file: online, AIO disk, 16.0MiB")
        terminal.wait_for(r"^VMs +b: connected, errors: 0\nLimits +none")
        terminal.resize(20, 4)
        # End goes to the end of the page as it was last drawn.
        terminal.wait_for(r"\Avscsi-top .*\n\nState .*\nq quit")
        terminal.press("End")
        terminal.wait_for(r"^Errors +0\nq quit")
        terminal.resize(80, 24)
        terminal.press("Escape")
        terminal.wait_for("rows: 1-4 of 4")
        terminal.press("Home", "Enter")
        terminal.wait_for(re.escape(r'disk a"b\c{}%s 盘\x9b2J'))
        daemon.rpc("bdev_malloc_delete", name=ODD_NAME)
        terminal.wait_for("There is no disk named")

    page = top(daemon, "--disk", daemon.bdevs()["file"]["uuid"])
    assert "file.img" in page and "through EE_filep1" in page
    refused = run(TOP, "-s", daemon.rpc_socket, "-d", 0.01, "--disk", "none")
    assert refused.returncode == 1 and "There is no disk named 'none'" in refused.stderr


@pytest.mark.parametrize("script", [RPC_PY, TOP, EXPORTER, SETUP], ids=lambda path: path.stem)
def test_each_tool_has_the_daemons_version(script):
    version = output_of(BIN / "vscsid", "--version").removeprefix("vscsid v")
    assert output_of(script, "--version") == f"vscsi-{script.stem} {version}"


def test_a_disks_state_and_reason_are_shown(daemon):
    daemon.rpc("bdev_aio_create", name="file", filename=daemon.image("file.img"), block_size=512)
    daemon.rpc("bdev_split_create", base_bdev="file", split_count=8)
    daemon.controller("web", "filep0")
    (daemon.dir / "file.img").unlink()
    wait_until(lambda: daemon.bdevs()["file"]["state"] == "unlinked")
    reason = daemon.bdevs()["filep0"]["reason"]
    report = top(daemon)
    assert f"\ndisk filep0: unlinked: {reason}\n" in report
    assert re.search(r"^  filep0 .* unlinked$", report, re.M)
    assert re.search(r"^State +unlinked: Under it", top(daemon, "--disk", "filep0"), re.M)
    with Terminal(daemon.dir, sys.executable, TOP, "-s", daemon.rpc_socket) as terminal:
        terminal.wait_for(r"^disk file: unlinked: .*\n.*\n.*\n6 more are not online")
    with exporter(daemon) as url:
        (state,) = series(scrape(url), "vscsi_disk_state", disk="filep0")
    assert state.labels == {"disk": "filep0", "state": "unlinked", "reason": reason}


def test_what_waits_or_is_withheld_is_shown(start_daemon):
    daemon = start_daemon("--keep-config", "kept.json")
    for name in "lost", "shrunk":
        daemon.rpc("bdev_aio_create", name=name, filename=daemon.image(name), block_size=512)
    daemon.rpc("bdev_split_create", base_bdev="lost", split_count=2)
    daemon.controller("web", "lostp0", daemon.malloc("ram"))
    daemon.rpc("vhost_create_blk_controller", ctrlr="db", dev_name="shrunk")
    daemon.stop()
    (daemon.dir / "lost").unlink()
    daemon.image("shrunk", mib=8)
    daemon.start()
    wait_until(lambda: daemon.bdevs()["shrunk"]["state"] == "withheld")

    report = top(daemon)
    for trouble in "disk lost: waiting: ", "disk shrunk: withheld: ", "VM db: waiting: ":
        assert trouble in report
    for row in "web .* waiting", "  lostp0 .* waiting", "  shrunk .* withheld", "  ram .* 0":
        assert re.search(f"^{row}$", report, re.M)
    page = top(daemon, "--disk", "lostp0")
    assert re.search(r"^Stacked on +lost: waiting.*\nVMs +web: no VM", page, re.M)

    with exporter(daemon) as url:
        text = scrape(url)
    check_with_promtool(text)
    assert value(text, "vscsi_disk_state", state="waiting") == 3
    assert value(text, "vscsi_disk_state", state="withheld", disk="shrunk") == 1
    assert value(text, "vscsi_vm_state", state="waiting") == 2
    assert value(text, "vscsi_vm_disk_info", vm="web") == 2
    assert value(text, "vscsi_disk_size_bytes", disk="lost") == 16 << 20
    assert "no socket" in daemon.cli("qemu_args", "db", "--qemu-version", 10, check=False).stderr

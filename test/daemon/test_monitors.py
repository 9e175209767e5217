"""vscsi-top and the Prometheus exporter."""

import re
import subprocess
import sys
import urllib.request

from prometheus_client.parser import text_string_to_metric_families
from support import scsi
from support.daemon import wait_until
from support.frontend import BlkFrontend, ScsiFrontend
from support.monitors import EXPORTER, TOP, Terminal, check_with_promtool, exporter
from support.perf import Perf
from support.storage import faulty

ODD_NAME = 'a"b\\c{}%s 盘\u009b2J'
TIME = r"[\d.]+(ns|us|ms|s)"
RATE = r"[1-9][\d.]*k?"


def run(program, *arguments):
    command = [sys.executable, program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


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


def scrape(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
        return reply.read().decode()


def value(text, name, **labels):
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return sum(s.value for s in samples if s.name == name and s.labels.items() >= labels.items())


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
            wait_until(lambda: value(scrape(url), "vscsi_reactor_latency_seconds_count") == 5)
            text = scrape(url)

        check_with_promtool(text)
        assert value(text, "vscsi_up") == value(text, "vscsi_vm_connected", vm="web") == 1
        assert value(text, "vscsi_vm_disk_info", vm="blk", disk=ODD_NAME) == 1
        assert value(text, "vscsi_disk_bytes_total", disk=ODD_NAME, op="write") == 1024
        assert value(text, "vscsi_disk_requests_total", disk=disk, op="read") == 3
        assert value(text, "vscsi_disk_errors_total", disk=disk) == 1
        assert value(text, "vscsi_queue_requests_total", vm="web", queue="2") == 4
        assert value(text, "vscsi_reactor_busy_seconds_total") > 0
        # The one write is in the bucket of its own time.
        took_s = value(text, "vscsi_queue_latency_seconds_sum", vm="blk")
        bounds = re.findall(r'queue_latency_seconds_bucket\{le="([^"]+)".*"blk"\} (\S+)', text)
        assert len(bounds) == 26
        assert all(float(count) == (took_s < float(bound)) for bound, count in bounds)

        second = run(EXPORTER, "--port", re.search(r":(\d+)/", url)[1], "-s", daemon.rpc_socket)
        assert second.returncode == 1
        assert "Choose another --address or --port" in second.stderr
        daemon.kill()
        assert scrape(url).endswith("vscsi_up 0.0\n")
        daemon.start()
        assert value(scrape(url), "vscsi_up") == 1

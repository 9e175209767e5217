"""vscsi-perf."""

import re
import subprocess

import pytest
from support.calls import iostat
from support.daemon import BIN, PATIENCE_S, wait_until
from support.perf import Perf, PerfFailed, run_perf, verified_load
from support.storage import content, overwrite
from support.vhost import delayed, file_disk, hanging, transfers, wait_served

BRIEF = "--time", 0.05, "--warmup", 0


def run_text(*arguments):
    command = [str(part) for part in (BIN / "vscsi-perf", *arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def run_until(daemon, disk, count, *arguments):
    with Perf("--time", 0, "--warmup", 0, *arguments) as perf:
        wait_served(daemon, disk, perf, count)
        return perf.finish()


@pytest.fixture
def socket(daemon):
    return daemon.controller("vm", daemon.malloc("disk"))


@pytest.fixture
def image(daemon, tmp_path):
    """A file, served on the controller "vm", whose first 64 KiB vscsi-perf has written."""
    path = tmp_path / "image"
    daemon.controller("vm", file_disk(daemon, "disk", path))
    run_perf(*BRIEF, "--span", "64k", "--depth", 4, "--prefill", daemon.socket("vm"))
    return path


def test_by_default_it_only_reads_and_its_figures_agree(daemon, socket):
    report = run_until(daemon, "disk", 1000, socket)
    total, stats, latency = report["total"], iostat(daemon, "disk"), report["total"]["latency_us"]
    assert stats["num_write_ops"] == stats["num_unmap_ops"] == 0
    assert stats["bytes_read"] == 4096 * stats["num_read_ops"]
    assert 0 < total["reads"] == total["requests"] <= stats["num_read_ops"]
    assert total["mib_per_s"] == pytest.approx(total["iops"] / 256)
    ranks = [latency[key] for key in ("p50", "p90", "p99", "p99.9", "p99.99", "max")]
    assert ranks[0] > 0 and ranks == sorted(ranks)
    (vm,) = report["sockets"]
    assert vm["device"] == "scsi" and vm["indirect"] and vm["event_idx"] and vm["inflight"]


def test_latency_and_iops_are_those_of_a_disk_of_known_speed(daemon):
    socket = daemon.controller("vm", delayed(daemon, daemon.malloc("disk"), 5000))
    total = run_until(daemon, "disk", 80, "--depth", 4, "--completion", "sleep", socket)["total"]
    assert total["latency_us"]["p50"] >= 4950
    # Little's law.
    assert 2 < total["iops"] * total["latency_us"]["mean"] / 1e6 < 5


@pytest.mark.parametrize(
    "flags",
    [
        "--direct --no-event-idx --no-inflight --segments 4 --completion poll",
        "--queues 3 --threads 2 --sequential --dirty-log --depth 5",
        "--scatter 64m --batch 1 --size 16k --buffers 3 --depth 8",
        "--scatter 1m --direct --size 8k --unmaps 10",
        "--size 128k --segments 256 --depth 8",
        "--size 512 --depth 256 --unmaps 10 --flushes 10 --completion spin",
    ],
)
def test_shapes_verify_on_scsi_and_blk(daemon, socket, flags):
    daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=daemon.malloc("blk"))
    with verified_load(*flags.split(), socket, daemon.socket("blk")) as load:
        for disk in "disk", "blk":
            wait_served(daemon, disk, load, 400)
        report = load.finish()
    assert [vm["device"] for vm in report["sockets"]] == ["scsi", "blk"]
    assert all(vm["verified_reads"] and vm["writes"] for vm in report["sockets"])
    assert report["total"]["requests"] == sum(vm["requests"] for vm in report["sockets"])
    assert bool(report["total"]["interrupts"] > 2) == ("poll" not in flags)


def test_the_mix_is_as_asked_and_reaches_every_target(daemon):
    disks = [daemon.malloc(name, block_size=size) for name, size in (("a", 512), ("b", 4096))]
    mix = "--depth", 256, "--writes", 40, "--fua", 25, "--flushes", 10, "--unmaps", 20
    total = run_until(daemon, "b", 5000, "--targets", "0-1", *mix, daemon.controller("vm", *disks))[
        "total"
    ]
    shares = [
        total[op] / total["requests"]
        for op in ("reads", "writes", "fua_writes", "flushes", "unmaps")
    ]
    assert shares == pytest.approx([0.3, 0.3, 0.1, 0.1, 0.2], abs=0.03)
    assert all(iostat(daemon, disk)["num_unmap_ops"] for disk in disks)


@pytest.mark.parametrize("pi_type, block_size", [(1, 512), (3, 4096)])
def test_protection_tuples(daemon, pi_type, block_size):
    disk = daemon.malloc("disk", block_size=block_size, md_size=8, dif_type=pi_type)
    socket = daemon.controller("vm", disk)
    with verified_load("--protection", "--segments", 2, socket) as load:
        wait_served(daemon, disk, load, 1000)
        assert load.finish()["total"]["verified_reads"]
    assert run_until(daemon, disk, 1000, "--protection", "--writes", 50, socket)["total"]["writes"]


def write_with(daemon, command):
    """Over the first 8 KiB of the image."""
    flags = "--span", "8k", "--depth", 1, "--sequential", "--writes", 100, "--write-with", command
    before = iostat(daemon, "disk")
    with Perf("--time", 0, "--warmup", 0, *flags, daemon.socket("vm")) as perf:
        wait_until(lambda: perf.check() or changes(before, iostat(daemon, "disk")) > 20, "writes")
        assert perf.finish()["total"]["writes"] == 0


def changes(before, after):
    return sum(after[key] - before[key] for key in after if key.endswith("_ops"))


def test_the_other_commands_that_write(daemon, image):
    old = content(image, 0, 12288)
    write_with(daemon, "copy")
    assert content(image, 0, 12288) == old[4096:8192] * 2 + old[8192:]
    with pytest.raises(PerfFailed, match="COMPARE AND WRITE at block 0 .* sense e/1d/00"):
        run_perf(
            *["-d", "1", "-w", "100", "--sequential", "--write-with", "compare"],
            daemon.socket("vm"),
        )
    write_with(daemon, "same")
    assert content(image, 0, 8192) == content(image, 0, 512) * 16 != bytes(8192)
    write_with(daemon, "zeroes")
    write_with(daemon, "compare")
    assert content(image, 0, 12288) == bytes(8192) + old[8192:]


def test_a_sequential_load_keeps_all_its_disks_busy(daemon):
    socket = daemon.controller("vm", daemon.malloc("a"), daemon.malloc("b", mib=1))
    run_until(daemon, "b", 1000, "--sequential", "--targets", "0-1", socket)
    assert transfers(daemon, "a") - transfers(daemon, "b") in (0, 1)


def test_jobs_have_their_own_loads(daemon):
    sockets = [daemon.controller(name, daemon.malloc(name)) for name in "abc"]
    jobs = "--rate", 500, sockets[0], "--and", "-w", 100, sockets[1], "--and", "-d", 0, sockets[2]
    with Perf("--time", 0, "--depth", 4, *jobs) as perf:
        for disk in "ab":
            wait_served(daemon, disk, perf, 100)
        capped, writer, idle = perf.finish()["sockets"]
    assert capped["reads"] == capped["requests"] and capped["iops"] < 2.5 * 500
    assert 0 < writer["writes"] == writer["requests"]
    assert idle["requests"] == transfers(daemon, "c") == 0


def test_the_text_report(socket):
    done = run_text(*BRIEF, socket)
    assert done.returncode == 0, done.stderr
    assert re.match(r"IOPS +\d+\nbandwidth +[\d.]+ MiB/s\nlatency, us +mean", done.stdout)


# ---- It finds faults ----


def verify_image(daemon, *flags):
    flags = "--span", "64k", "--depth", 1, "--verify", "--sequential", *flags
    return run_until(daemon, "disk", 64, *flags, daemon.socket("vm"))


def test_prefill_covers_the_span_and_no_more(daemon, image):
    assert image.read_bytes()[65536:] == bytes((16 << 20) - 65536)
    assert verify_image(daemon, "--size", "16k")["total"]["verified_reads"]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda sector: sector[:300] + bytes([sector[300] ^ 1]) + sector[301:], "damaged"),
        (lambda sector: bytes(512), "never written"),
    ],
    ids=["one-bit", "zeroes"],
)
def test_damage_is_caught(daemon, image, damage, message):
    overwrite(image, 77 * 512, damage(content(image, 77 * 512, 512)))
    with pytest.raises(PerfFailed, match=f"sector 77 .*{message}"):
        verify_image(daemon)


def test_a_misplaced_sector_is_caught(daemon, image):
    overwrite(image, 77 * 512, content(image, 78 * 512, 512))
    with pytest.raises(PerfFailed, match="sector 77 holds the data of sector 78"):
        verify_image(daemon)


def test_a_lost_write_is_caught(daemon, image):
    old = content(image, 0, 65536)
    flags = "--span", "64k", "--depth", 1, "--writes", 0
    with verified_load(*flags, daemon.socket("vm")) as load:
        overwrite(image, 0, old)
        with pytest.raises(PerfFailed, match="is not from its last write"):
            load.wait(PATIENCE_S)


def test_a_disk_that_returns_no_data_is_caught(daemon):
    disk = daemon.rpc("bdev_null_create", name="disk", num_blocks=4096, block_size=512)
    with pytest.raises(PerfFailed, match="never written"):
        run_perf("--prefill", "--verify", daemon.controller("vm", disk))


def test_one_failed_request_fails_the_run(daemon):
    daemon.rpc("bdev_error_create", base_name=daemon.malloc("disk"))
    with Perf("--time", 0, daemon.controller("vm", "EE_disk")) as perf:
        daemon.rpc("bdev_error_inject_error", name="EE_disk", io_type="read", error_type="failure")
        with pytest.raises(
            PerfFailed, match=r"status 1: .*read at block \d+ of target 0: sense 3/11/00"
        ):
            perf.wait(PATIENCE_S)


def test_a_unit_attention_is_retried(daemon):
    disk = daemon.rpc("bdev_null_create", name="disk", num_blocks=2048, block_size=512)
    with Perf("--time", 0, "--warmup", 0, daemon.controller("vm", disk)) as perf:
        wait_served(daemon, disk, perf)
        daemon.rpc("bdev_null_resize", name=disk, new_size=2)
        wait_served(daemon, disk, perf, 100)
        assert perf.finish()["total"]["retries"] == 1


def test_a_stuck_queue_fails_the_run(daemon):
    disk = delayed(daemon, daemon.malloc("disk"))
    with hanging(daemon, disk), pytest.raises(PerfFailed, match="waited over 1 s for 32 requests"):
        run_perf(*BRIEF, "--timeout", 1, "--completion", "sleep", daemon.controller("vm", disk))


def test_a_back_end_that_goes_away_fails_the_run(daemon, socket):
    with Perf("--time", 0, socket) as perf, pytest.raises(PerfFailed, match="closed the conn"):
        daemon.kill()
        perf.wait(PATIENCE_S)


def test_requests_lost_in_a_restart_are_caught(daemon):
    """With no in-flight records, those that later ones overtook are lost and others repeated."""
    daemon.rpc("bdev_error_create", base_name=daemon.malloc("disk"))
    socket = daemon.controller("vm", "EE_disk")
    with Perf("--time", 0, "--reconnect", "--no-inflight", "--timeout", 5, socket) as perf:
        daemon.rpc(
            "bdev_error_inject_error", name="EE_disk", io_type="read", error_type="pending", num=4
        )
        wait_served(daemon, "disk", perf, 1000)
        daemon.restart(kill=True)
        with pytest.raises(PerfFailed, match="not in flight|no status|waited|took them"):
            wait_served(daemon, "disk", perf, 1000)
            perf.finish()


def test_requests_that_a_disk_cannot_take_are_refused(daemon):
    socket = daemon.controller("vm", daemon.malloc("disk", mib=1, block_size=4096))
    for flags, message in {
        "--size 512": "multiple of the block size, 4096",
        "--size 2m --depth 1": "smaller than one request",
        "--size 64k --verify": "lower --depth",
        "--targets 0,7": "target 7, LUN 0: there is no such target",
        "--protection": "needs a disk of protection type",
        "--direct --depth 512": "1536 descriptors do not fit",
        "--size 1m -w 100 --write-with compare": "at most 255 blocks",
        "--size 1m -w 100 --write-with copy": "half the disk",
        "--device blk": "no vhost-user-blk device",
        "--cpus 1023": "core 1023",
    }.items():
        done = run_text(*flags.split(), socket)
        assert (done.returncode, done.stdout) == (1, "") and message in done.stderr, flags
    assert "cannot connect" in run_text(daemon.socket("absent")).stderr


@pytest.mark.parametrize(
    "flags, message",
    [
        ("", "name a controller's socket"),
        ("s --and", "in each job"),
        ("--depth -1 s", "--depth takes a whole number from 0 to 1024"),
        ("--size 4x s", "--size takes a size"),
        ("--size 99999999999t s", "--size takes a size"),
        ("--size 64m s", "at most 32m"),
        ("--segments 3 s", "multiple of 512"),
        ("--time nan s", "--time takes a number"),
        ("--targets 3-1 s", "--targets takes numbers below 256"),
        ("--writes 60 --unmaps 50 s", "over 100 percent"),
        ("--scatter 2t s", "at most 1t"),
        ("--buffers 2 --protection s", "drop --buffers"),
        ("--fua 10 s", "--fua needs --writes"),
        ("--write-with same s", "--write-with needs --writes"),
        ("-w 9 --write-with xor s", "write, same, zeroes, compare or copy"),
        ("-w 9 --write-with copy --verify s", "need plain writes"),
        ("--completion busy s", "spin, sleep or poll"),
        ("--colour s", "unrecognized option"),
    ],
)
def test_mistakes_in_the_options(flags, message):
    done = run_text(*flags.split())
    assert done.returncode == 2 and message in done.stderr

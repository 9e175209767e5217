"""Counters and latency histograms of disks, queues and reactors."""

import base64
import json
import struct

import pytest
from support.calls import iostat
from support.daemon import wait_until
from support.frontend import ScsiFrontend, wait_all
from support.storage import attach, faulty
from support.vhost import delayed, hanging, wait_in_flight


def buckets(histogram):
    """(start, end, requests) of each used one, as SPDK's histogram.py reads them."""
    assert histogram["tsc_rate"] == 10**9
    raw, bits = base64.b64decode(histogram["histogram"]), histogram["granularity"]
    least, ranges = histogram["min_range"], histogram["max_range"] - histogram["min_range"]
    counts = struct.unpack(f"<{(ranges + 1) << bits}Q", raw)
    found, end = [], 0
    for index, requests in enumerate(counts[: ranges << bits]):
        row, step = divmod(index, 1 << bits)
        start, end = end, ((1 << bits) + step + 1 << row + least - 1 if row else step + 1 << least)
        if requests:
            found.append((start, end, requests))
    return found


def counted(histogram):
    return sum(requests for _, _, requests in buckets(histogram))


def wait_counted(daemon, requests, **params):
    """A guest may see its answer just before the pass ends that enters it."""
    wait_until(lambda: counted(daemon.rpc("bdev_get_histogram", **params)) >= requests)
    assert counted(daemon.rpc("bdev_get_histogram", **params)) == requests


def assert_agree(histogram, total, least, greatest):
    used = buckets(histogram)
    assert sum(start * n for start, _, n in used) <= total < sum(end * n for _, end, n in used)
    assert used[0][0] <= least < used[0][1]
    assert used[-1][0] <= greatest < used[-1][1]


@pytest.mark.threads
def test_disks_queues_and_reactors_time_every_request(daemon):
    disk = delayed(daemon, daemon.malloc("ram"))
    with ScsiFrontend(daemon.controller("vm", disk), queues=2) as vm:
        wait_all([vm.submit_read(lba, 8, queue=lba % 2) for lba in range(40)])
        with hanging(daemon, disk):
            write = vm.submit_write(0, bytes(512), queue=1)
            wait_in_flight(daemon, "vm", 1)
            first, second = (daemon.rpc("bdev_get_iostat")["ticks"] for _ in range(2))
            held_ns = second - first
        write.wait().check()

        def threads():
            return daemon.rpc("thread_get_stats", histograms=True)["threads"]

        wait_until(lambda: sum(thread["requests"] for thread in threads()) == 41)
        daemon.rpc("bdev_reset_iostat", name="ram")  # waits for the end of each reactor's pass
        after, reactors = threads(), daemon.rpc("framework_get_reactors")["reactors"]

    (stats,) = daemon.rpc("bdev_get_iostat", names=[disk], histograms=True)["bdevs"]
    by_op = stats["latency_histograms"]
    assert {op: counted(by_op[op]) for op in by_op} == {"read": 40, "write": 1}
    for op in by_op:
        assert_agree(by_op[op], *(stats[f"{x}{op}_latency_ticks"] for x in ["", "min_", "max_"]))
    assert stats["min_read_latency_ticks"] > 0
    assert stats["write_latency_ticks"] >= held_ns
    wait_counted(daemon, 41, name=disk)
    wait_counted(daemon, 1, name=disk, opc="write")

    queues = {queue["queue"]: queue for thread in after for queue in thread["queues"]}
    assert [queues[index]["requests"] for index in (2, 3)] == [20, 21]
    assert queues[3]["max_latency_ticks"] >= held_ns
    for entry in filter(lambda entry: entry["requests"], [*after, queues[2], queues[3]]):
        histogram = entry["latency_histogram"]
        assert counted(histogram) == entry["requests"]
        assert_agree(histogram, *(entry[f"{x}latency_ticks"] for x in ["", "min_", "max_"]))

    channels = daemon.rpc("bdev_get_iostat", names=[disk], per_channel=True)["channels"]
    for thread, reactor, channel in zip(after, reactors, channels, strict=True):
        (shown,) = reactor["lw_threads"]
        assert all(shown[key] == thread[key] for key in ("name", "id", "cpumask"))
        assert int(thread["cpumask"], 16) == 1 << reactor["lcore"]
        assert 0 < thread["busy"] <= reactor["busy"]
        assert thread["requests"] == reactor["requests"]
        assert channel["thread_id"] == thread["id"]
        assert channel["num_read_ops"] + channel["num_write_ops"] == thread["requests"]


@pytest.mark.threads
def test_histograms_are_reshaped_reset_turned_off_and_saved(daemon):
    disk = faulty(daemon, daemon.malloc("ram"))
    shape = {"opc": "read", "granularity": 7, "min_nsec": 1000, "max_nsec": 120_000_000_000}
    with attach(daemon, disk) as vm:
        vm.read(0, 1)
        daemon.rpc("bdev_enable_histogram", name=disk, enable=True, **shape)
        daemon.rpc("bdev_error_inject_error", name=disk, io_type="read", error_type="failure")
        assert not vm.submit_read(0, 1).wait().ok
        vm.write(0, vm.read(0, 1))
        wait_counted(daemon, 1, name=disk)
        assert iostat(daemon, disk)["io_error"] == {"failed": 1}
        assert (
            "of write requests"
            in daemon.error("bdev_get_histogram", name=disk, opc="write").message
        )
        daemon.rpc("bdev_reset_iostat")
        wait_counted(daemon, 0, name=disk)

        daemon.rpc("bdev_enable_histogram", name="ram", enable=False)
        refusal = daemon.error("bdev_enable_histogram", name=disk, enable=True, min_nsec=10**12)
        assert "less than max_nsec" in refusal.message
    calls = [("bdev_enable_histogram", {"name": disk, "enable": False})]
    calls.append(("bdev_split_create", {"base_bdev": "ram", "split_count": 2}))  # it is in use
    config = [{"method": method, "params": params} for method, params in calls]
    text = json.dumps({"subsystem": "bdev", "config": config})
    assert "in use" in daemon.error("framework_load_config", text=text).message
    daemon.restart()
    histogram = daemon.rpc("bdev_get_histogram", name=disk)
    assert [histogram[key] for key in ("granularity", "min_range", "max_range")] == [7, 3, 31]
    assert "bdev_enable_histogram" in daemon.error("bdev_get_histogram", name="ram").message

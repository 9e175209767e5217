"""Rate limits against guests that abort, reset, leave and zero."""

from support.calls import iostat
from support.frontend import MIB, ScsiFrontend, wait_all


def limit(daemon, disk, **rates):
    daemon.rpc("bdev_set_qos_limit", name=disk, **rates)


def halves(daemon, base):
    return daemon.rpc("bdev_split_create", base_bdev=base, split_count=2)


def test_waits_are_counted_for_the_disk_that_waited_and_the_device_with_the_limit(daemon):
    busy, idle = halves(daemon, daemon.malloc("base"))
    limit(daemon, "base", w_mbytes_per_sec=1)
    with ScsiFrontend(daemon.controller("vm", busy, idle)) as vm:
        with vm.batch():
            writes = [vm.submit_write(0, bytes(MIB // 2)) for _ in range(2)]
        wait_all(writes)
        vm.read(0, 1, target=1)
    for disk in busy, "base":
        assert iostat(daemon, disk)["throttled_ops"] == 1
        assert iostat(daemon, disk)["throttled_ns"] > 0
    assert iostat(daemon, idle)["throttled_ops"] == iostat(daemon, idle)["throttled_ns"] == 0
    daemon.rpc("bdev_reset_iostat")
    assert iostat(daemon, busy)["throttled_ops"] == iostat(daemon, busy)["throttled_ns"] == 0

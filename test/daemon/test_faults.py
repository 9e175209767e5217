"""The error and delay devices."""

import time

import pytest
from support.calls import delay_device, iostat
from support.frontend import wait_all
from support.storage import (
    NO_SPACE,
    READ_ERROR,
    WRITE_ERROR,
    attach,
    faulty,
    listing,
    noise,
    refusal,
    submit_flush,
    unmap,
)

DATA = noise(4096)
HOUR_US = 3600 * 10**6


def inject(daemon, io_type, error_type="failure", name="EE_base", **params):
    daemon.rpc(
        "bdev_error_inject_error", name=name, io_type=io_type, error_type=error_type, **params
    )


def set_latency(daemon, latency_type, us):
    daemon.rpc(
        "bdev_delay_update_latency",
        delay_bdev_name="slow",
        latency_type=latency_type,
        latency_us=us,
    )


def taken(vm, *requests):
    """Returns them once the daemon has, as it answers a later command on each queue."""
    for queue in range(len(vm.queues)):
        vm.command(bytes(6), queue=queue).check()
    return requests


@pytest.fixture
def vm(daemon):
    with attach(daemon, faulty(daemon, daemon.malloc("base")), queues=2) as vm:
        yield vm


@pytest.mark.threads
def test_failures_strike_their_type_as_often_as_asked(daemon, vm):
    inject(daemon, "write", num=3)
    assert vm.read(0, 8) == bytes(4096)
    writes = [vm.submit_write(0, DATA, queue=i % 2) for i in range(8)]
    assert [reply.sense_code for reply in wait_all(writes)].count(WRITE_ERROR) == 3

    inject(daemon, "all")
    assert vm.submit_read(0, 8).wait().sense_code == READ_ERROR
    assert not unmap(vm, 0, 8).ok
    assert not submit_flush(vm).wait().ok
    inject(daemon, "clear")
    vm.write(8, DATA)
    assert vm.read(0, 16) == DATA * 2

    daemon.rpc("bdev_set_full_timeout", name="EE_base", timeout_sec=0)
    inject(daemon, "write", "nvme_failure", nvme_sct=0, nvme_sc=0x81)
    assert vm.submit_write(0, DATA).wait().sense_code == NO_SPACE
    inject(daemon, "read", "nomem", num=100)
    assert vm.read(0, 8) == DATA


def test_corruption_changes_one_byte_and_never_the_writers_buffer(daemon, vm):
    changed = DATA[:700] + bytes([DATA[700] ^ 0x81]) + DATA[701:]
    assert "corrupt_value" in refusal(inject, daemon, "read", "corrupt_data")
    inject(daemon, "write", "corrupt_data", corrupt_offset=700, corrupt_value=0x81)
    write = vm.submit_write(0, DATA)
    address, size = write.readable[-1].segments[0]
    write.wait().check()
    assert vm.memory.read(address, size) == DATA
    assert vm.read(0, 8) == changed
    inject(daemon, "read", "corrupt_data", corrupt_offset=700, corrupt_value=0x81)
    assert [vm.read(0, 8), vm.read(0, 8)] == [DATA, changed]


@pytest.mark.threads
def test_pending_requests_wait_for_clear(daemon, vm):
    inject(daemon, "write", "pending", num=2)
    writes = taken(vm, *(vm.submit_write(8 * i, DATA, queue=i) for i in range(2)))
    vm.write(16, DATA)
    assert vm.read(0, 24) == bytes(8192) + DATA
    assert not any(write.done() for write in writes)
    inject(daemon, "clear")
    assert all(reply.ok for reply in wait_all(writes))
    assert vm.read(0, 24) == DATA * 3


@pytest.mark.parametrize("ending", ["delete", "stop"])
def test_pending_requests_do_not_block_the_end(daemon, vm, ending):
    inject(daemon, "read", "pending")
    (read,) = taken(vm, vm.submit_read(0, 1))
    daemon.stop() if ending == "stop" else daemon.rpc("bdev_malloc_delete", name="base")
    assert read.done()


def test_faults_can_wait_for_a_depth(daemon):
    disk = faulty(daemon, delay_device(daemon, daemon.malloc("base"), HOUR_US))
    inject(daemon, "read", name=disk, queue_depth=3, num=100)
    with attach(daemon, disk) as vm:
        reads = [vm.submit_read(0, 1) for _ in range(4)]
        assert reads[3].wait().sense_code == READ_ERROR
        set_latency(daemon, "avg_read", 0)
        assert all(reply.ok for reply in wait_all(reads[:3]))


def test_delay_holds_a_request_for_its_latency_and_reorders(daemon):
    with attach(daemon, delay_device(daemon, daemon.malloc("base"), 20_000, 20_000)) as vm:
        start = time.monotonic()
        vm.write(0, DATA)
        assert time.monotonic() - start >= 0.02

        for p99_us, in_order in [(20_000, True), (40_000, False)]:
            set_latency(daemon, "p99_read", p99_us)
            with vm.batch():
                reads = [vm.submit_read(0, 8) for _ in range(16)]
            assert all(reply.data == DATA for reply in wait_all(reads))
            order = [read.order for read in reads]
            assert (order == sorted(order)) == in_order


@pytest.mark.threads
def test_a_change_of_latency_reaches_held_requests(daemon):
    with attach(daemon, delay_device(daemon, daemon.malloc("base"), HOUR_US), queues=2) as vm:
        write, read = taken(vm, vm.submit_write(0, DATA), vm.submit_read(0, 8, queue=1))
        set_latency(daemon, "avg_read", 0)
        assert read.wait().data == bytes(4096)
        assert not write.done()
        daemon.rpc("bdev_delay_delete", name="slow")
        assert write.done()
    assert iostat(daemon, "base")["bytes_written"] == 4096


def test_both_follow_their_base_and_are_saved(daemon):
    daemon.rpc("bdev_null_create", name="base", num_blocks=2048, block_size=512)
    daemon.cli("bdev_error_create", "base")
    daemon.cli(
        "bdev_delay_create",
        "-b",
        "EE_base",
        "-d",
        "slow",
        "-r",
        "1",
        "-t",
        "2",
        "-w",
        "3",
        "-n",
        "4",
    )
    daemon.cli("bdev_delay_update_latency", "slow", "p99_write", 9)
    daemon.rpc("bdev_null_resize", name="base", new_size=2)
    before = daemon.rpc("bdev_get_bdevs")
    assert [disk["num_blocks"] for disk in before] == [4096] * 3
    assert len({disk["uuid"] for disk in before}) == 3
    daemon.restart()
    assert daemon.rpc("bdev_get_bdevs") == before
    assert listing(daemon, "slow")["driver_specific"]["delay"]["p99_write_latency"] == 9
    assert "is for error devices" in refusal(inject, daemon, "read", name="slow")
    daemon.rpc("bdev_null_delete", name="base")
    assert daemon.rpc("bdev_get_bdevs") == []

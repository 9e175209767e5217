"""One VM's hung disk does not stall the others, and its data does not reach them."""

import concurrent.futures
import os
import time

import pytest
from support.calls import iostat, wait_vacant
from support.daemon import RpcError, wait_until
from support.frontend import MIB, POISON, ScsiFrontend, Shape, Tmf, transfer_cdb, wait_all
from support.usage import shared_mappings
from support.vhost import (
    SOAK,
    delayed,
    file_disk,
    hanging,
    leaving_nothing,
    neighbour,
    pattern,
    wait_in_flight,
)

HANG_S = 30 if SOAK else 0.3
SECRET = b"secret!!"

WAITS_FOR_THE_DISK = {
    "pause": lambda vm: vm.stop(),
    "abort": lambda vm: vm.tmf(Tmf.ABORT_TASK_SET),
    "reset": lambda vm: vm.tmf(Tmf.LOGICAL_UNIT_RESET),
    "reconnect": lambda vm: (vm.disconnect(), vm.reconnect()),
}


def check_others_during_a_hang(daemon, check_neighbour):
    """They are served, can come and go, and can be managed."""
    end = time.monotonic() + HANG_S
    while True:
        check_neighbour()
        with ScsiFrontend(daemon.controller("newcomer", daemon.malloc("new")), queues=2) as vm:
            vm.write(0, pattern(1))
            assert vm.read(0, 8, queue=1) == pattern(1)
            vm.tmf(Tmf.LOGICAL_UNIT_RESET)
        wait_vacant(daemon, "newcomer")
        daemon.rpc("vhost_delete_controller", ctrlr="newcomer")
        daemon.rpc("bdev_malloc_delete", name="new")
        if time.monotonic() > end:
            return


@pytest.mark.soak
@pytest.mark.threads
@pytest.mark.parametrize("action", WAITS_FOR_THE_DISK)
def test_a_hung_disk_is_waited_for_by_its_own_vm_alone(daemon, action):
    disk = delayed(daemon, daemon.malloc("disk"))
    with (
        neighbour(daemon) as check_neighbour,
        ScsiFrontend(daemon.controller("vm", disk), queues=2) as vm,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        with hanging(daemon, disk):
            writes = [vm.submit_write(8 * n, pattern(n), queue=n) for n in range(2)]
            wait_in_flight(daemon, "vm", 2)
            waiting = pool.submit(WAITS_FOR_THE_DISK[action], vm)
            check_others_during_a_hang(daemon, check_neighbour)
            assert not waiting.done()
            assert not any(write.done() for write in writes)
        waiting.result()
        assert all(write.done() and write.result.ok for write in writes)


@pytest.mark.soak
def test_a_killed_vms_memory_stays_until_its_disk_answers(daemon):
    disk = delayed(daemon, daemon.malloc("disk"))
    socket = daemon.controller("vm", disk)
    with neighbour(daemon) as check_neighbour, leaving_nothing(daemon):
        before = len(shared_mappings(daemon.pid))
        with hanging(daemon, disk):
            with ScsiFrontend(socket) as vm:
                vm.submit_write(0, pattern(0))
                wait_in_flight(daemon, "vm", 1)
            check_others_during_a_hang(daemon, check_neighbour)
            assert len(shared_mappings(daemon.pid)) > before
        with ScsiFrontend(socket) as vm:
            assert vm.read(0, 8) == pattern(0)


@pytest.mark.threads
def test_deleting_a_controller_races_with_its_vm(daemon):
    def come_and_go():
        try:
            with ScsiFrontend(daemon.socket("vm")) as vm:
                vm.read(0, 1)
        except OSError:
            pass

    def delete():
        try:
            return daemon.rpc("vhost_delete_controller", ctrlr="vm")
        except RpcError as error:
            assert "connected" in error.message

    daemon.malloc("disk")
    with (
        neighbour(daemon) as check_neighbour,
        leaving_nothing(daemon),
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        for lead_ms in range(20):
            daemon.controller("vm", "disk")
            visit = pool.submit(come_and_go)
            time.sleep(lead_ms / 10_000)
            wait_until(delete, "the controller to go")
            visit.result()
        check_neighbour()


@pytest.mark.threads
def test_targets_come_and_go_while_vms_start(daemon):
    def boot(name):
        for _ in range(5):
            with ScsiFrontend(daemon.socket(name), queues=2) as vm:
                vm.post_event_buffers()
                probes = [vm.submit("12 00 00 0024 00", data_in=36, target=t) for t in range(4)]
                assert wait_all(probes)[0].ok

    names = [f"vm{n}" for n in range(4)]
    for name in names:
        daemon.controller(name, daemon.malloc(name, mib=1))
    daemon.malloc("extra")
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        boots = [pool.submit(boot, name) for name in names]
        while not all(future.done() for future in boots):
            for name in names:
                target = {"ctrlr": name, "scsi_target_num": 1}
                daemon.rpc("vhost_scsi_controller_add_target", bdev_name="extra", **target)
                daemon.rpc("vhost_scsi_controller_remove_target", **target)
        for future in boots:
            future.result()


@pytest.mark.threads
def test_targets_added_at_once_each_get_a_number_of_their_own(daemon):
    def add(part):
        target = {"ctrlr": "vm", "scsi_target_num": -1, "bdev_name": part}
        return daemon.rpc("vhost_scsi_controller_add_target", **target)

    parts = daemon.rpc("bdev_split_create", base_bdev=daemon.malloc("disk"), split_count=32)
    with ScsiFrontend(daemon.controller("vm")), concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(add, parts)) == list(range(32))


def test_the_last_controller_that_a_daemon_allows_is_served(start_daemon):
    calls = [("vhost_create_scsi_controller", {"ctrlr": f"vm{n}"}) for n in range(999)]
    daemon = start_daemon(config=calls)
    with ScsiFrontend(daemon.controller("last", daemon.malloc("disk"))) as vm:
        assert "at most 1000" in daemon.error("vhost_create_scsi_controller", ctrlr="more").message
        assert vm.read(0, 1) == bytes(512)


# ---- Data ----


@pytest.fixture
def one_reactor(start_daemon):
    """So that all VMs use the same pools."""
    return start_daemon(reactors=1)


@pytest.mark.parametrize("engine", ["aio", "uring"])
def test_bounce_buffers_carry_nothing_over(one_reactor, tmp_path, engine):
    daemon, odd = one_reactor, Shape(offset=1)
    rich = daemon.controller("rich", file_disk(daemon, "a", tmp_path / "a", engine))
    daemon.rpc("bdev_error_create", base_name=file_disk(daemon, "b", tmp_path / "b", engine))
    with ScsiFrontend(rich) as owner, ScsiFrontend(daemon.controller("vm", "EE_b")) as vm:

        def read_after_the_secret(lba):
            wait_all([owner.submit_write(0, SECRET * 8192, shape=odd) for _ in range(16)])
            return vm.submit_read(lba, 128, shape=odd).wait()

        assert read_after_the_secret(0).data == bytes(65536)
        daemon.rpc("bdev_error_inject_error", name="EE_b", io_type="read", error_type="failure")
        failed = read_after_the_secret(0)
        assert not failed.ok and SECRET not in failed.buffer
        # The file ends in the middle of this read, so the kernel fills only half the buffer.
        os.truncate(tmp_path / "b", 32768)
        assert SECRET not in read_after_the_secret(0).buffer
    assert iostat(daemon, "a")["bytes_bounced"]


def test_a_reply_holds_nothing_but_its_own_answer(one_reactor):
    with ScsiFrontend(one_reactor.controller("vm", one_reactor.malloc("disk"))) as vm:
        vm.write(0, SECRET * 512)
        assert vm.command("ff").sense
        inquiry = vm.command("12 01 80 1000 00", data_in=4096).check()
        assert inquiry.raw[12:] == POISON * 96
        assert len(inquiry.data) == 4 + inquiry.data[3]
        assert inquiry.buffer[len(inquiry.data) :] == POISON * inquiry.residual
        absent = vm.submit_read(0, 8, target=1).wait()
        assert absent.raw[:12] == bytes.fromhex("00000000 00100000 0000 00 03")
        assert absent.raw[12:] + absent.buffer == POISON * (96 + 4096)


def test_a_new_ram_disk_is_blank_and_a_null_disk_gives_nothing(one_reactor):
    daemon = one_reactor
    with ScsiFrontend(daemon.controller("vm", daemon.malloc("old", mib=4))) as vm:
        vm.write(0, SECRET * (MIB // 2))
        daemon.rpc("bdev_malloc_delete", name="old")
    null = daemon.rpc("bdev_null_create", name="null", num_blocks=8192, block_size=512)
    with ScsiFrontend(daemon.controller("next", daemon.malloc("new", mib=4), null)) as vm:
        assert vm.read(0, 8192) == bytes(4 * MIB)
        assert SECRET not in vm.read(0, 8192, target=1, shape=Shape(offset=1))


def test_nothing_crosses_the_edge_of_a_split(daemon):
    daemon.rpc("bdev_split_create", base_bdev=daemon.malloc("disk", mib=3), split_count=3)
    outer, inner = daemon.controller("outer", "diskp0", "diskp2"), daemon.controller("vm", "diskp1")
    with ScsiFrontend(outer) as owner, ScsiFrontend(inner) as vm:
        for target in 0, 1:
            owner.write(0, SECRET * (MIB // 8), target=target)
        for lba in 2047, 2048, 2**64 - 1, 2**64 - 2048:
            read = vm.command(transfer_cdb(False, lba, 2), data_in=1024)
            assert (read.sense_code, read.buffer) == ((5, 0x21, 0), POISON * 1024)
            assert not vm.submit_write(lba, bytes(1024)).wait().ok
        vm.command("93 08 0000000000000000 00000800 00 00", data_out=bytes(512)).check()
        assert vm.read(0, 2048) == bytes(MIB)
        for target in 0, 1:
            assert owner.read(0, 2048, target=target) == SECRET * (MIB // 8)

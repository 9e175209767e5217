"""Task management and errors, against disks that hang, fail or hold wrong data."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import scsi
from support.daemon import wait_until
from support.frontend import Response, ScsiFrontend, Tmf, wait_all
from support.strace import traced

BLOCK = b"\x5a" * 512
FAULTY = "EE_ram"

pytestmark = pytest.mark.threads


def inject(daemon, io_type, error_type, **params):
    daemon.rpc(
        "bdev_error_inject_error", name=FAULTY, io_type=io_type, error_type=error_type, **params
    )


def let_go(daemon):
    inject(daemon, "clear", "failure")


@pytest.fixture
def vm(daemon):
    """Has a disk that can be made to fail as target 0, and a sound one as target 1."""
    daemon.rpc("bdev_error_create", base_name=daemon.malloc("ram"))
    with ScsiFrontend(daemon.controller("a", FAULTY, daemon.malloc("sound")), queues=2) as vm:
        yield vm
        let_go(daemon)


@pytest.fixture
def peer(daemon, vm):
    with ScsiFrontend(daemon.controller("b", FAULTY)) as peer:
        yield peer


def is_known(vm, request, **options):
    return vm.tmf(Tmf.QUERY_TASK, tag=request.tag, **options) == Response.FUNCTION_SUCCEEDED


def hold_a_write(daemon, vm, **options):
    inject(daemon, "write", "pending")
    request = vm.submit_write(0, BLOCK, **options)
    assert is_known(vm, request)
    return request


def stays_pending(vm, *requests):
    """Meanwhile the sound disk is served on both queues, with commands of every weight."""
    for turn in range(20):
        vm.write(0, BLOCK, target=1, queue=turn % 2)
        scsi.compare_and_write(vm, 0, BLOCK, BLOCK, target=1, queue=turn % 2).wait().check()
    return not any(request.done() for request in requests)


@pytest.mark.parametrize(
    "function, response, attentions",
    [
        (Tmf.ABORT_TASK_SET, Response.ABORTED, []),
        (Tmf.CLEAR_TASK_SET, Response.ABORTED, []),
        (Tmf.LOGICAL_UNIT_RESET, Response.RESET, [scsi.RESET_OCCURRED]),
        (Tmf.I_T_NEXUS_RESET, Response.RESET, [(6, 0x29, 7)]),
    ],
)
def test_the_reply_waits_for_the_device_and_waiting_commands_never_run(
    daemon, vm, function, response, attentions
):
    held = hold_a_write(daemon, vm, queue=1)
    swaps = [scsi.compare_and_write(vm, 0, BLOCK, b"\1" * 512) for _ in range(12)]
    reply = vm.submit_tmf(function)
    assert swaps[-1].wait().response == response  # it had not begun
    assert stays_pending(vm, reply, held)

    let_go(daemon)
    assert reply.wait() == Response.OK
    assert all(request.done() for request in [held, *swaps])
    assert held.result.ok and {swap.result.response for swap in swaps} == {response}
    assert vm.clear_unit_attentions() == attentions
    assert vm.read(0, 1) == BLOCK


def test_abort_task_takes_only_its_own(daemon, vm):
    held = hold_a_write(daemon, vm)
    swaps = [scsi.compare_and_write(vm, 0, BLOCK, BLOCK) for _ in range(8)]
    assert vm.tmf(Tmf.ABORT_TASK, tag=swaps[6].tag) == Response.OK
    assert swaps[6].done() and swaps[6].result.response == Response.ABORTED
    assert not is_known(vm, swaps.pop(6))
    assert vm.tmf(Tmf.QUERY_TASK_SET) == Response.FUNCTION_SUCCEEDED

    let_go(daemon)
    assert all(reply.ok for reply in wait_all([held, *swaps]))
    assert vm.tmf(Tmf.QUERY_TASK_SET) == Response.OK
    assert vm.tmf(Tmf.ABORT_TASK, tag=held.tag) == Response.OK
    assert vm.tmf(Tmf.CLEAR_ACA) == Response.FUNCTION_REJECTED
    assert vm.tmf(Tmf.ABORT_TASK_SET, lun=1) == Response.INCORRECT_LUN
    assert vm.tmf(Tmf.ABORT_TASK_SET, target=2) == Response.BAD_TARGET


def test_only_a_unit_reset_reaches_the_other_initiator(daemon, vm, peer):
    held = hold_a_write(daemon, peer)
    for function in (Tmf.ABORT_TASK_SET, Tmf.CLEAR_TASK_SET, Tmf.I_T_NEXUS_RESET):
        assert vm.tmf(function) == Response.OK
    assert peer.clear_unit_attentions() == []
    reply = vm.submit_tmf(Tmf.LOGICAL_UNIT_RESET)
    assert stays_pending(vm, reply, held)
    let_go(daemon)
    assert reply.wait() == Response.OK and held.wait().ok
    assert peer.clear_unit_attentions() == [scsi.RESET_OCCURRED]


def test_a_reset_leaves_the_rest_of_the_drive_alone(daemon):
    daemon.rpc("bdev_error_create", base_name=daemon.malloc("ram"))
    halves = daemon.rpc("bdev_split_create", base_bdev=FAULTY, split_count=2)
    with (
        ScsiFrontend(daemon.controller("a", halves[0])) as a,
        ScsiFrontend(daemon.controller("b", halves[1])) as b,
    ):
        held = hold_a_write(daemon, b)
        assert a.tmf(Tmf.LOGICAL_UNIT_RESET) == Response.OK
        assert is_known(b, held)
        let_go(daemon)
        assert held.wait().ok and b.clear_unit_attentions() == []


def test_preempt_and_abort_returns_after_the_losers_last_write(daemon, vm, peer):
    scsi.reserve_out(vm, scsi.REGISTER, new_key=0xA).wait().check()
    scsi.reserve_out(peer, scsi.REGISTER, new_key=0xB).wait().check()
    scsi.reserve_out(peer, scsi.RESERVE, key=0xB, kind=5).wait().check()
    held = hold_a_write(daemon, peer)
    swap = scsi.compare_and_write(peer, 0, BLOCK, b"\1" * 512)
    assert is_known(peer, swap)

    fence = scsi.reserve_out(vm, scsi.PREEMPT_AND_ABORT, key=0xA, new_key=0xB, kind=5)
    assert wait_until(peer.clear_unit_attentions) == [(6, 0x2A, 5)]
    revenge = scsi.reserve_out(peer, scsi.PREEMPT_AND_ABORT, key=0xB, new_key=0xA, kind=5)
    assert peer.submit_write(9, BLOCK).wait().status == scsi.CONFLICT
    assert stays_pending(vm, fence)

    let_go(daemon)
    assert fence.wait().ok and held.wait().ok
    assert not swap.wait().ok and not revenge.wait().ok
    assert vm.read(0, 1) == BLOCK


def test_a_flood_on_a_hung_disk_starves_no_other(daemon, vm):
    inject(daemon, "all", "pending", num=1000)
    flood = [scsi.write_same(vm, 0, 4096, BLOCK, queue=i % 2) for i in range(120)]
    assert stays_pending(vm, *flood)
    let_go(daemon)
    assert all(reply.ok for reply in wait_all(flood))


def test_removing_a_disk_waits_for_the_copy_that_reads_it_and_ends_that(daemon, vm):
    source, destination = scsi.designator(vm), scsi.designator(vm, target=1)
    vm.write(0, BLOCK * 2048)
    inject(daemon, "read", "pending")
    copy = scsi.copy(vm, source, 0, destination, 8, 2048, target=1)
    wait_until(lambda: is_known(vm, copy))
    with ThreadPoolExecutor() as pool:
        removal = pool.submit(scsi.remove_disk, daemon, "a", 0)
        wait_until(lambda: vm.command("00").response == Response.BAD_TARGET)
        pending = stays_pending(vm, copy, removal)
        let_go(daemon)
    assert pending and removal.result() is None
    assert copy.wait().sense_code[0] == 0xA
    assert vm.read(8 + 2047, 1, target=1) == bytes(512)


def test_each_failure_has_its_sense_code(daemon, vm):
    sound, faulty = scsi.designator(vm, target=1), scsi.designator(vm)
    writers = [
        lambda: vm.submit_write(0, bytes(512)),
        lambda: scsi.write_same(vm, 8, 8, BLOCK),
        lambda: scsi.compare_and_write(vm, 0, bytes(512), bytes(512)),
        lambda: scsi.copy(vm, sound, 0, faulty, 0, 8, target=1),
    ]
    daemon.rpc("bdev_set_full_timeout", name=FAULTY, timeout_sec=0)
    for write in writers:
        inject(daemon, "write", "nvme_failure", nvme_sct=0, nvme_sc=0x81)  # capacity exceeded
        assert write().wait().sense_code == (7, 0x27, 7)
        inject(daemon, "write", "failure")
        assert write().wait().sense_code == (3, 0x0C, 0)
        write().wait().check()
    inject(daemon, "read", "failure")
    reply = vm.submit_read(0, 8).wait()
    assert (reply.sense_code, reply.residual) == ((3, 0x11, 0), 4096)
    log = vm.command("4d 00 43 00 00 0006 00ff 00", data_in=255).data
    assert log.hex(" ", 4) == "8300000c 00062008 00000000 00000001"


def test_with_the_cache_off_nothing_is_good_until_it_is_flushed(daemon):
    daemon.rpc("bdev_aio_create", name="ram", filename=daemon.image("image"), block_size=512)
    daemon.rpc("bdev_error_create", base_name="ram")
    with ScsiFrontend(daemon.controller("a", FAULTY)) as vm:
        assert vm.command("1a 08 08 00 ff 00", data_in=255).data[6] == 0x04
        inject(daemon, "flush", "failure", num=3)
        scsi.write_same(vm, 0, 8, BLOCK).wait().check()
        assert scsi.select_page(vm, "0812" + "00" * 18).wait().sense_code == (3, 0x0C, 0)
        assert scsi.write_same(vm, 0, 8, BLOCK).wait().sense_code == (3, 0x0C, 0)
        assert scsi.unmap(vm, 0, 8).wait().sense_code == (3, 0x0C, 0)
        assert vm.tmf(Tmf.LOGICAL_UNIT_RESET) == Response.OK
        vm.clear_unit_attentions()
        assert vm.command("1a 08 08 00 ff 00", data_in=255).data[6] == 0


@pytest.mark.parametrize("dif_type", [1, 3])
def test_a_block_corrupted_in_a_ram_disk_is_an_error_and_not_data(daemon, dif_type):
    daemon.malloc("ram", md_size=8, dif_type=dif_type)
    second = daemon.rpc("bdev_split_create", base_bdev="ram", split_count=2)[1]
    marker = b"only block 9 says this"
    with ScsiFrontend(daemon.controller("a", second), t10_pi=True) as vm:
        vm.write(8, BLOCK + marker.ljust(512))
        tuples = vm.submit_read(8, 2, flags=0x20, pi_in=16).wait().check().pi
        assert dif_type == 3 or tuples[12:] == b"\0\0\0\x09"

        scsi.corrupt_ram_disk(daemon, marker, 16)
        for options in ({}, {"flags": 0x20, "pi_in": 16}):
            reply = vm.submit_read(8, 2, **options).wait()
            assert reply.sense[:14].hex() == "f0000b000000090a000000001001"
            assert reply.data == b""
        assert vm.read(8, 1) == BLOCK


def test_many_sequences_at_once_map_no_memory_and_delay_no_other_disk(daemon, vm):
    disks = [f"EE_ram{number}" for number in range(12)]
    for disk in disks:
        daemon.rpc("bdev_error_create", base_name=daemon.malloc(disk[3:], 1))
        daemon.rpc(
            "bdev_error_inject_error", name=disk, io_type="write", error_type="pending", num=4
        )
    socket = daemon.controller("many", *disks)
    with ScsiFrontend(socket) as many, traced(daemon, "-etrace=mmap"):
        requests = [
            scsi.write_same(many, 0, 8, BLOCK, target=target)
            for target in range(len(disks))
            for _ in range(5)
        ]
        assert is_known(many, requests[-1], target=len(disks) - 1)
        assert stays_pending(vm, *requests)
        for disk in disks:
            daemon.rpc("bdev_error_inject_error", name=disk, io_type="clear", error_type="failure")
        assert all(reply.ok for reply in wait_all(requests))
    # TSan maps pieces of the same size for itself, but at fixed addresses.
    sizes = re.findall(r"mmap\(NULL, (\d+)", (daemon.dir / "trace").read_text())
    assert not [size for size in sizes if 260 << 10 < int(size) < 280 << 10]  # as a sequence is

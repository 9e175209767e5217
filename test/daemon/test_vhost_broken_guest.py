"""A guest with a broken driver harms only itself. A neighbour runs verified I/O throughout."""

import struct

import pytest
from support.daemon import Daemon, wait_until
from support.frontend import (
    MIB,
    POISON,
    Response,
    ScsiFrontend,
    Shape,
    Tmf,
    transfer_cdb,
    wait_all,
)
from support.frontend_ring import DESCRIPTOR, INDIRECT, NEXT, WRITE, link
from support.frontend_scsi import lun_address
from support.vhost import delayed, file_disk, hanging, neighbour, pattern, wait_in_flight

RAM, SLOW, PROTECTED, FILE = range(4)

# Places beyond the allocator's reach, in 8 MiB of memory.
END = 8 * MIB
HEADER, RESPONSE, DATA, TABLE = (4 * MIB + 0x10000 * n for n in range(4))
GOOD = [(HEADER, 51, 0), (RESPONSE, 108, WRITE), (DATA, 512, WRITE)]


def chain(*segments):
    return link(segments, range(len(segments)))


def raw(*descriptors):
    return [DESCRIPTOR.pack(*descriptor) for descriptor in descriptors]


def table_of(size, flags=INDIRECT, address=TABLE):
    return raw((address, size, flags, 0))


# Each is the ring's descriptors, and the indirect table.
MALFORMED = {
    "loop": (raw((HEADER, 51, NEXT, 1), (RESPONSE, 108, WRITE | NEXT, 1)), []),
    "loop-of-empty-descriptors": (raw((HEADER, 0, NEXT, 1), (HEADER, 0, NEXT, 0)), []),
    "loop-in-a-table": (table_of(32), raw((HEADER, 0, NEXT, 1), (HEADER, 0, NEXT, 0))),
    "next-beyond-the-ring": (raw((HEADER, 51, NEXT, 128)), []),
    "next-beyond-the-table": (table_of(32), chain(*GOOD)),
    "nested-table": (table_of(16), table_of(16)),
    "table-with-a-successor": (table_of(48, INDIRECT | NEXT), chain(*GOOD)),
    "empty-table": (table_of(0), chain(*GOOD)),
    "table-of-odd-length": (table_of(49), chain(*GOOD)),
    "table-outside-memory": (table_of(48, address=END), []),
    "table-that-leaves-memory": (table_of(48, address=END - 16), []),
    "table-of-4-gib": (table_of(2**32 - 16), chain(*GOOD)),
    "65536-segments": (table_of(16 << 16), chain(*GOOD, *[(DATA, 1, WRITE)] * 65533)),
    "header-outside-memory": (chain((END, 51, 0), *GOOD[1:]), []),
    "data-outside-memory": (chain(*GOOD[:2], (1 << 40, 512, WRITE)), []),
    "data-that-leaves-memory": (chain(*GOOD[:2], (END - 511, 512, WRITE)), []),
    "address-that-wraps": (chain(*GOOD[:2], (2**64 - 256, 512, WRITE)), []),
    "lengths-that-wrap": (table_of(16 * 1026), chain(*GOOD[:2], *[(0, 4 * MIB, WRITE)] * 1024)),
    "readable-after-writable": (chain(*GOOD, (DATA, 512, 0)), []),
    "short-header": (chain((HEADER, 18, 0), *GOOD[1:]), []),
    "no-header": (chain(*GOOD[1:]), []),
    "short-response": (chain(GOOD[0], (RESPONSE, 11, WRITE)), []),
    "no-response": (chain(GOOD[0]), []),
}
TOO_SHORT = "short-header", "no-header", "short-response", "no-response"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    with Daemon() as daemon, neighbour(daemon) as check_neighbour:
        daemon.controller(
            "vm",
            daemon.malloc("ram"),
            delayed(daemon, daemon.malloc("base")),
            daemon.malloc("protected", md_size=8, dif_type=1),
            file_disk(daemon, "file", tmp_path_factory.mktemp("disk") / "file", mib=1024),
        )
        yield daemon, check_neighbour


@pytest.fixture
def daemon(host):
    daemon, check_neighbour = host
    yield daemon
    check_neighbour()


@pytest.fixture
def vm(daemon):
    with ScsiFrontend(daemon.socket("vm"), queues=2, regions=[(0, END)]) as vm:
        yield vm
        vm.hang_up()


def offer_raw(vm, descriptors, table=(), head=0):
    ring = vm.queues[0]
    vm.memory.write(HEADER, lun_address(RAM, 0) + bytes(11) + transfer_cdb(False, 0, 1))
    vm.memory.write(DATA, POISON * 512)
    vm.memory.write(TABLE, b"".join(table))
    vm.memory.write(ring.desc_address, b"".join(descriptors))
    ring.offer(head)
    ring.publish()


def assert_broken_until_restarted(vm, completions=0):
    ring = vm.queues[0]
    ring.wait_broken()
    offer_raw(vm, chain(*GOOD))
    ring.kick()
    vm.read(0, 1, queue=1)
    vm.stop()
    assert ring.used_index == completions
    assert vm.memory.read(DATA, 512) == POISON * 512
    vm.reset()
    vm.read(0, 1)


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "indirect"])
def test_the_chain_that_the_others_are_made_from_is_served(vm, direct):
    offer_raw(vm, chain(*GOOD) if direct else table_of(48), chain(*GOOD))
    wait_until(lambda: vm.queues[0].used_index == 1, "a completion")
    assert vm.memory.read(DATA, 512) != POISON * 512
    assert not vm.queues[0].broken


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_chain_breaks_its_queue_alone(vm, name):
    offer_raw(vm, *MALFORMED[name])
    # A chain that is sound, but too short for a command, is handed back empty.
    assert_broken_until_restarted(vm, completions=int(name in TOO_SHORT))


@pytest.mark.parametrize("head", [128, 0xFFFF])
def test_a_head_beyond_the_ring(vm, head):
    offer_raw(vm, chain(*GOOD), head=head)
    assert_broken_until_restarted(vm)


@pytest.mark.parametrize("index", [129, 0xFFFF])
def test_an_available_index_far_ahead(vm, index):
    vm.queues[0].avail[1] = index
    vm.queues[0].kick()
    vm.queues[0].next_avail = index - 1
    vm.queues[0].wait_broken()
    vm.stop()
    assert vm.queues[0].used_index == 0


def test_a_head_that_is_already_in_flight(daemon, vm):
    ring = vm.queues[0]
    with hanging(daemon, "slow-base"):
        read = vm.submit_read(0, 1, target=SLOW)
        wait_in_flight(daemon, "vm", 1)
        ring.offer(read.head)
        ring.publish()
        ring.wait_broken()
    vm.stop()
    assert ring.reap() == [read]


@pytest.mark.parametrize(
    "content, room", [(bytes(3), 1), (bytes(23), 1), (bytes(24), 0)], ids=["type", "tmf", "reply"]
)
def test_a_short_control_request(vm, content, room):
    vm.submit_control(content, room)
    vm.rings[0].wait_broken()
    vm.read(0, 1)


def test_changes_to_a_request_that_was_taken_have_no_effect(daemon, vm):
    vm.write(0, bytes(8192), target=SLOW)
    with hanging(daemon, "slow-base"):
        write = vm.submit_write(0, pattern(0), target=SLOW)
        wait_in_flight(daemon, "vm", 1)
        vm.memory.write(write.readable[0].segments[0][0] + 19, transfer_cdb(True, 8, 8))
        vm.memory.write(write.table.segments[0][0], b"\xff" * 48)
        vm.queues[0].write_descriptor(write.head, 2**63, 2**31, INDIRECT)
    assert write.wait().ok
    assert vm.read(0, 16, target=SLOW) == pattern(0) + bytes(4096)


def test_data_that_changes_during_a_protected_write_is_stored_with_its_own_guard(vm):
    for _ in range(10):
        write = vm.submit_write(0, bytes(MIB), target=PROTECTED)
        start, size = write.readable[1].segments[0]
        changed = memoryview(vm.memory.regions[0].map)[start : start + size : 512]
        with changed:
            while vm.queues[0].used_index != vm.queues[0].next_avail:
                changed[:] = bytes([changed[0] % 255 + 1]) * len(changed)
        assert write.wait().ok
        vm.read(0, 2048, target=PROTECTED)


@pytest.mark.parametrize("lba", [32768, 32761, 2**64 - 1, 2**64 - 8, 2**55])
def test_ranges_beyond_the_disk(vm, lba):
    read = vm.submit_read(lba, 8).wait()
    assert (read.sense_code, read.buffer) == ((5, 0x21, 0), POISON * 4096)
    assert vm.submit_write(lba, bytes(4096)).wait().sense_code == (5, 0x21, 0)


def test_no_more_moves_than_both_the_command_and_the_buffer_allow(vm):
    vm.write(0, pattern(0, 1024))
    roomy = vm.command(transfer_cdb(False, 0, 1), data_in=1024)
    assert (roomy.residual, roomy.buffer) == (512, pattern(0, 512) + POISON * 512)
    tight = vm.command(transfer_cdb(False, 0, 2), data_in=1000)
    assert (tight.response, tight.buffer) == (Response.OVERRUN, POISON * 1000)
    assert vm.command(transfer_cdb(True, 0, 2), data_out=bytes(1000)).response == Response.OVERRUN
    assert not vm.command(transfer_cdb(True, 0, 1), data_in=512).ok
    assert not vm.command(transfer_cdb(False, 0, 1), data_out=bytes(512)).ok
    assert not vm.command(transfer_cdb(True, 0, 1), data_out=bytes(512), data_in=512).ok
    assert vm.command(transfer_cdb(True, 0, 1), data_out=bytes(1024)).residual == 512
    assert vm.read(0, 2) == bytes(512) + pattern(0, 1024)[512:]


def test_protection_lengths_beyond_the_buffers(daemon):
    with ScsiFrontend(daemon.socket("vm"), t10_pi=True) as vm:
        for pi_bytes in 521, 2**32 - 8:
            header = lun_address(PROTECTED, 0) + bytes(11) + struct.pack("<II", 0, pi_bytes)
            header += transfer_cdb(False, 0, 1, 0x20).ljust(32, b"\0")
            written = vm.post(vm.queues[0], [header], [108, 520], bytes).wait()
            assert (written[11], written[108:]) == (Response.FAILURE, POISON * 520)


def test_floods_of_heavy_commands(host, vm):
    unmap_all = bytes.fromhex("0016 0010 00000000 0000000000000000 00200000 00000000")
    flood = []
    for _ in range(16):
        flood += [
            vm.submit("42 00 00000000 00 0018 00", data_out=unmap_all, target=FILE),
            vm.submit("93 00 0000000000000000 00008000 00 00", data_out=pattern(0, 512), queue=1),
            vm.submit("35 00 00000000 00 0000 00", target=FILE),
        ]
    resets = [vm.submit_tmf(Tmf.LOGICAL_UNIT_RESET, target=SLOW) for _ in range(64)]
    host[1]()
    assert all(reply.ok or reply.sense_code[0] == 5 for reply in wait_all(flood))
    assert set(wait_all(resets)) <= {Response.OK, Response.FUNCTION_SUCCEEDED}
    vm.clear_unit_attentions(target=SLOW)


def test_a_full_ring_of_requests_that_must_be_bounced(daemon):
    with ScsiFrontend(daemon.socket("vm"), ring_size=256) as vm:
        odd, data = {"target": FILE, "shape": Shape(offset=1)}, pattern(0, 128 << 10)
        with vm.batch():
            writes = [vm.submit_write(256 * n, data, **odd) for n in range(256)]
        assert all(reply.ok for reply in wait_all(writes))
        assert vm.read(256 * 255, 256, **odd) == data


def test_a_broken_queue_costs_one_log_line(start_daemon):
    daemon = start_daemon()
    with ScsiFrontend(daemon.controller("noisy", daemon.malloc("disk"))) as vm:
        for _ in range(10):
            offer_raw(vm, *MALFORMED["loop"])
            vm.queues[0].wait_broken()
    daemon.stop()
    (line,) = [line for line in daemon.log().splitlines() if "error" in line]
    assert "noisy: queue 2" in line


def test_a_flood_of_broken_queues_is_not_a_flood_of_lines(start_daemon):
    daemon = start_daemon()
    with ScsiFrontend(daemon.controller("noisy", daemon.malloc("disk")), queues=250) as vm:
        with vm.batch():
            for ring in vm.queues:
                ring.offer(0xFFFF)
        for ring in vm.queues:
            ring.wait_broken()
    daemon.stop()
    assert 0 < daemon.log().count("noisy: queue") < 250

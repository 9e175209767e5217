"""A broken QEMU harms only itself. A neighbour runs verified I/O throughout."""

import contextlib
import os
import random
import socket
import struct
import tempfile

import pytest
from support.calls import wait_vacant
from support.daemon import BIN, Daemon, wait_until
from support.frontend import (
    MIB,
    PAGE,
    Connection,
    Disconnected,
    Message,
    Region,
    ScsiFrontend,
    Shape,
    wait_all,
)
from support.frontend_device import INFLIGHT
from support.frontend_memory import USER_BASE, SharedFile
from support.frontend_protocol import HEADER, NO_FD, VERSION, u64, vring_state
from support.usage import is_asleep
from support.vhost import leaving_nothing, neighbour, pattern

SIZE = 8 * MIB
MEMORY = object()  # stands for the descriptor of the VM's memory
EVENT = object()  # and for one of its eventfds


def table(*regions, count=None):
    """Each region is a guest address, a size and a file offset."""
    entries = (struct.pack("<4Q", at, size, USER_BASE, offset) for at, size, offset in regions)
    return struct.pack("<II", len(regions) if count is None else count, 0) + b"".join(entries)


def addresses(descriptors=PAGE, used=2 * PAGE, available=3 * PAGE):
    rings = (USER_BASE + at for at in (descriptors, used, available))
    return struct.pack("<II4Q", 2, 0, *rings, 0)


# Each is sent to a running device: the message, its payload, and its descriptors.
MALFORMED = {
    "message-0": (0, b""),
    "unknown-message": (1000, b""),
    "message-of-a-network-device": (19, u64(0)),
    "payload-of-over-a-page": (Message.SET_FEATURES, bytes(4097)),
    **{
        f"short-{name.lower()}": (Message[name], bytes(3))
        for name in (
            *("SET_FEATURES", "SET_PROTOCOL_FEATURES", "SET_MEM_TABLE", "GET_CONFIG"),
            *("SET_VRING_NUM", "SET_VRING_ADDR", "SET_VRING_BASE", "GET_VRING_BASE"),
            *("SET_VRING_KICK", "SET_VRING_CALL", "SET_VRING_ERR", "SET_VRING_ENABLE"),
            *("GET_INFLIGHT_FD", "REM_MEM_REG"),
        )
    },
    **{
        f"short-{name.lower()}": (Message[name], bytes(8), MEMORY)
        for name in ("SET_LOG_BASE", "ADD_MEM_REG")
    },
    "short-set_inflight_fd": (Message.SET_INFLIGHT_FD, INFLIGHT.pack(0, 0, 3, 128)[:18], MEMORY),
    "packed-rings": (Message.SET_FEATURES, u64(1 << 34)),
    "postcopy": (Message.SET_PROTOCOL_FEATURES, u64(1 << 8)),
    "uncalled-for-descriptors": (Message.GET_FEATURES, b"", *[EVENT] * 8),
    "too-many-descriptors": (Message.SET_MEM_TABLE, table((0, SIZE, 0)), *[MEMORY] * 40),
    "channel-that-is-no-socket": (Message.SET_BACKEND_REQ_FD, b"", EVENT),
    "queue-1000": (Message.SET_VRING_NUM, vring_state(1000, 128)),
    "descriptors-for-queue-1000": (Message.SET_VRING_NUM, vring_state(1000, 128), *[EVENT] * 8),
    "records-of-1000-queues": (Message.SET_INFLIGHT_FD, INFLIGHT.pack(MIB, 0, 1000, 8), MEMORY),
    "base-of-queue-1000": (Message.GET_VRING_BASE, vring_state(1000, 0)),
    "ring-of-0": (Message.SET_VRING_NUM, vring_state(2, 0)),
    "ring-of-100": (Message.SET_VRING_NUM, vring_state(2, 100)),
    "ring-of-65536": (Message.SET_VRING_NUM, vring_state(2, 65536)),
    "ring-larger-than-its-records": (Message.SET_VRING_NUM, vring_state(2, 256)),
    "descriptors-outside-memory": (Message.SET_VRING_ADDR, addresses(descriptors=SIZE)),
    "used-ring-that-leaves-memory": (Message.SET_VRING_ADDR, addresses(used=SIZE - 1024)),
    "misaligned-ring": (Message.SET_VRING_ADDR, addresses(available=3 * PAGE + 1)),
    "call-without-its-descriptor": (Message.SET_VRING_CALL, u64(2)),
    "call-with-one-it-denies": (Message.SET_VRING_CALL, u64(2 | NO_FD), EVENT),
    "call-that-is-a-file": (Message.SET_VRING_CALL, u64(2), MEMORY),
    "kick-that-is-always-readable": (Message.SET_VRING_KICK, u64(2), MEMORY),
    "no-memory": (Message.SET_MEM_TABLE, table()),
    "regions-without-descriptors": (Message.SET_MEM_TABLE, table((0, SIZE, 0))),
    "regions-beyond-the-payload": (Message.SET_MEM_TABLE, table(count=1), MEMORY),
    "empty-region": (Message.SET_MEM_TABLE, table((0, 0, 0)), MEMORY),
    "enormous-region": (Message.SET_MEM_TABLE, table((0, 1 << 62, 0)), MEMORY),
    "region-that-wraps": (Message.SET_MEM_TABLE, table((2**64 - PAGE, SIZE, 0)), MEMORY),
    "region-beyond-its-file": (Message.SET_MEM_TABLE, table((0, SIZE, PAGE)), MEMORY),
    "file-offset-that-wraps": (Message.SET_MEM_TABLE, table((0, SIZE, 2**64 - PAGE)), MEMORY),
    "region-that-is-no-file": (Message.SET_MEM_TABLE, table((0, SIZE, 0)), EVENT),
    "overlap": (Message.SET_MEM_TABLE, table((0, SIZE, 0), (MIB, MIB, 0)), MEMORY, MEMORY),
    "the-same-region-again": (Message.ADD_MEM_REG, table((0, SIZE, 0), count=0), MEMORY),
    "removal-of-no-region": (Message.REM_MEM_REG, table((MIB, MIB, 0), count=0)),
    "log-without-a-file": (Message.SET_LOG_BASE, u64(PAGE) + u64(0)),
    "log-beyond-its-file": (Message.SET_LOG_BASE, u64(2 * SIZE) + u64(0), MEMORY),
    "records-for-no-queue": (Message.GET_INFLIGHT_FD, INFLIGHT.pack(0, 0, 0, 128)),
    "enormous-records": (Message.GET_INFLIGHT_FD, INFLIGHT.pack(0, 0, 65535, 32768)),
    "short-records": (Message.SET_INFLIGHT_FD, INFLIGHT.pack(64, 4 * MIB, 3, 128), MEMORY),
    "records-for-too-few": (Message.SET_INFLIGHT_FD, INFLIGHT.pack(MIB, 4 * MIB, 2, 128), MEMORY),
    "configuration-cut-short": (Message.GET_CONFIG, struct.pack("<III", 0, 200, 0) + bytes(8)),
}


@pytest.fixture(scope="module")
def host():
    with Daemon() as daemon, neighbour(daemon) as check_neighbour:
        daemon.controller("vm", daemon.malloc("disk"))
        daemon.controller("newcomer", daemon.malloc("new"))
        yield daemon, check_neighbour


def assert_serves(path):
    with ScsiFrontend(path, regions=[(0, SIZE)]) as vm:
        vm.read(0, 1)
        vm.hang_up()


@pytest.fixture
def daemon(host):
    """Afterwards nothing is left over, and the controller serves the next VM."""
    daemon, check_neighbour = host
    with leaving_nothing(daemon):
        yield daemon
        check_neighbour()
        assert_serves(daemon.socket("vm"))


@pytest.fixture
def vm(daemon):
    with ScsiFrontend(daemon.socket("vm"), regions=[(0, SIZE), (1 << 32, MIB)]) as vm:
        vm.read(0, 1)
        yield vm


@pytest.mark.parametrize("name", MALFORMED)
def test_a_malformed_message_ends_the_connection(vm, name):
    message, payload, *descriptors = MALFORMED[name]
    real = {MEMORY: vm.memory.regions[0].fd, EVENT: vm.queues[0].call_fd}
    vm.connection.send(message, payload, [real[descriptor] for descriptor in descriptors])
    vm.connection.wait_closed()


def test_another_version_of_the_protocol(vm):
    vm.connection.send(Message.GET_FEATURES, flags=2)
    vm.connection.wait_closed()


def test_notifiers_that_are_pipes(vm):
    reader, writer = os.pipe()
    vm.connection.send(Message.SET_VRING_CALL, u64(2), [writer])
    vm.connection.wait_closed()
    os.close(reader)
    os.close(writer)


def test_a_call_eventfd_that_is_full_and_blocks(vm):
    full = os.eventfd(0)
    os.eventfd_write(full, 2**64 - 2)
    vm.connection.send_acknowledged(Message.SET_VRING_CALL, u64(2), [full])
    vm.queues[0].polling = True
    vm.read(0, 1)
    os.close(full)


def test_a_call_eventfd_that_is_made_to_block_later(host, vm):
    ring = vm.queues[0]
    wait_until(lambda: ring.armed, "the last interrupt")
    assert ring.interrupts
    os.eventfd_write(ring.call_fd, 2**64 - 2)
    os.set_blocking(ring.call_fd, True)
    vm.submit_read(0, 1)
    wait_until(lambda: ring.used_index == 2, "the completion")
    with ScsiFrontend(host[0].socket("newcomer"), queues=4) as other:
        for queue in range(4):
            other.read(0, 1, queue=queue)
        other.hang_up()
    vm.hang_up()


def test_a_kick_that_is_never_taken_back_does_not_keep_the_reactor_awake(start_daemon):
    daemon = start_daemon(reactors=1)  # with no neighbour to keep it awake
    (reactor,) = daemon.rpc("framework_get_reactors")["reactors"]
    with ScsiFrontend(daemon.controller("vm", daemon.malloc("disk"))) as vm:
        vm.read(0, 1)
        for _ in range(1000):
            vm.queues[0].kick()
        wait_until(lambda: is_asleep(reactor["tid"]), "the reactor to sleep")
        assert vm.queues[0].armed
        vm.read(0, 1)


def test_memory_in_a_file_on_disk(daemon):
    with tempfile.TemporaryFile(dir=BIN) as file:
        file.truncate(SIZE)
        with pytest.raises(Disconnected):
            ScsiFrontend(daemon.socket("vm"), regions=[Region(0, SIZE, os.dup(file.fileno()))])


def test_more_regions_than_were_offered(vm):
    with pytest.raises(Disconnected):
        for index in range(vm.max_regions):
            region = struct.pack("<4Q", (2 << 32) + index * PAGE, PAGE, index * PAGE, 0)
            vm.connection.send_acknowledged(
                Message.ADD_MEM_REG, u64(0) + region, [vm.memory.regions[1].fd]
            )
    assert index == vm.max_regions - 2


@pytest.mark.parametrize("write", [False, True], ids=["read", "write"])
def test_memory_that_shrinks_under_a_buffer(vm, write):
    far = Shape(address=(1 << 32) + PAGE)
    with vm.batch():
        vm.submit_write(0, bytes(PAGE), shape=far) if write else vm.submit_read(0, 8, shape=far)
        os.ftruncate(vm.memory.regions[1].fd, 0)
    vm.connection.wait_closed()
    assert vm.queues[0].used_index == 1, "it was answered, though its data was gone"


def test_memory_that_shrinks_under_the_rings(vm):
    os.ftruncate(vm.memory.regions[0].fd, 0)
    vm.queues[0].kick()
    vm.connection.wait_closed()


def test_a_dirty_log_that_shrinks(vm):
    os.ftruncate(vm.start_logging().fd, 0)
    vm.submit_read(0, 8)
    vm.connection.wait_closed()


def test_a_dirty_log_that_is_too_short_breaks_the_queue(vm):
    log = vm.start_logging()
    log.size = 8
    vm.send_log()
    log.map[8:] = bytes(len(log.map) - 8)
    vm.submit_read(0, 8, shape=Shape(address=4 * MIB))
    vm.queues[0].wait_broken()
    vm.stop()
    assert not any(log.map[8:])


def test_records_that_shrink(vm):
    with pytest.raises(PermissionError):
        os.ftruncate(vm.inflight.fd, 0)
    vm.stop()
    size = vm.inflight.size
    vm.forget_inflight()
    vm.inflight = SharedFile(size)
    vm.start()
    os.ftruncate(vm.inflight.fd, 0)
    vm.submit_read(0, 8)
    vm.connection.wait_closed()


def corrupt_records(vm, chance, version):
    vm.inflight.map[:] = chance.randbytes(vm.inflight.size)
    for ring in range(3):
        struct.pack_into("<H", vm.inflight.map, ring * (vm.inflight.size // 3) + 8, version)


def test_corrupt_records_cost_no_more_than_a_reset(vm):
    chance = random.Random(1)
    for _ in range(10):
        vm.hang_up()
        corrupt_records(vm, chance, version=1)
        vm.reconnect()
        vm.inflight.map[:] = chance.randbytes(vm.inflight.size)
        vm.reset()
        vm.read(0, 1)


def test_records_of_an_unknown_version(start_daemon):
    daemon = start_daemon()  # the shared one may have used up its rate of log lines
    with ScsiFrontend(daemon.controller("vm", daemon.malloc("disk"))) as vm:
        vm.hang_up()
        corrupt_records(vm, random.Random(2), version=3)
        with pytest.raises(Disconnected):
            vm.reconnect()
    wait_until(lambda: "records have the unknown version 3" in daemon.log(), "the reason")


@pytest.mark.parametrize("sent", [5, HEADER.size, HEADER.size + 3])
def test_a_half_sent_message_holds_up_nobody_else(daemon, vm, sent):
    message = HEADER.pack(Message.SET_FEATURES, VERSION, 8) + u64(vm.features)
    vm.connection.send_bytes(message[:sent])
    assert_serves(daemon.socket("newcomer"))
    vm.read(0, 1)
    vm.connection.send_bytes(message[sent:])
    vm.connection.synchronise()


@pytest.mark.parametrize("count", [5, HEADER.size + 8])
def test_descriptors_that_come_with_every_byte(vm, count):
    for byte in (HEADER.pack(Message.SET_LOG_FD, VERSION, 8) + u64(0))[:count]:
        vm.connection.send_bytes(bytes([byte]), [vm.queues[0].call_fd] * 3)
    vm.hang_up() if count < HEADER.size else vm.connection.wait_closed()


def test_replies_that_are_never_read(daemon, vm):
    with pytest.raises(Disconnected):
        for _ in range(100_000):
            vm.connection.send(Message.GET_FEATURES)
    assert_serves(daemon.socket("newcomer"))


def test_a_crowd_of_connections(daemon, vm):
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            extra = stack.enter_context(socket.socket(socket.AF_UNIX))
            extra.connect(str(daemon.socket("vm")))
        assert_serves(daemon.socket("newcomer"))
        vm.read(0, 1)


def test_messages_in_any_order(daemon, vm):
    """Each is sound by itself, so it must be served or end the connection."""
    chance, ring = random.Random(6), vm.queues[0]
    steps = [
        vm.send_features,
        vm.send_inflight,
        vm.send_memory_table,
        vm.stop,
        lambda: vm.send_ring(chance.choice(vm.rings)),
        lambda: vm.send_enable(chance.random() < 0.7),
        lambda: vm.connection.send(Message.RESET_OWNER),
        lambda: vm.connection.send(Message.SET_FEATURES, u64(vm.features & chance.getrandbits(64))),
        lambda: vm.connection.send(Message.SET_VRING_NUM, vring_state(2, 1 << chance.randrange(8))),
        lambda: vm.connection.send(Message.SET_VRING_BASE, vring_state(2, chance.randrange(3))),
        lambda: vm.connection.send(Message.SET_VRING_KICK, u64(2), [ring.kick_fd]),
        ring.kick,
    ]
    for _ in range(20):
        vm.hang_up()
        vm.connect()
        with contextlib.suppress(Disconnected):
            for step in chance.choices(steps, k=20):
                step()
    vm.hang_up()
    wait_vacant(daemon, "vm")


def test_reset_owner_stops_the_device(vm):
    vm.connection.send(Message.RESET_OWNER)
    vm.connection.synchronise()
    writes = [vm.submit_write(0, pattern(0))]
    for _ in range(20):
        vm.connection.synchronise()
    assert not writes[0].done()
    vm.queues[0].base = 1
    vm.start()
    assert wait_all(writes)[0].ok


def test_a_connection_that_says_nothing_keeps_nobody_out(daemon):
    with Connection.open(daemon.socket("vm")):
        assert_serves(daemon.socket("vm"))

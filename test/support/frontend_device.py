"""What QEMU 10 does for any vhost-user device, in its order."""

import contextlib
import os
import socket
import struct

from .frontend_memory import MIB, PLAIN, POISON, Buffer, DirtyLog, Memory, SharedFile, memory_table
from .frontend_protocol import (
    TIMEOUT_S,
    Connection,
    Feature,
    Message,
    ProtocolFeature,
    u64,
    vring_state,
)
from .frontend_ring import Request, Ring

INFLIGHT = struct.Struct("<QQHH4x")


class Device:
    """A VM with one device. It connects and starts at once, unless told not to.

    `queues` counts request queues. `regions` holds (guest address, size) pairs, or Regions.
    `only_rings` names the rings that the guest sets up. `without` holds feature bits to decline.
    """

    FIRST_REQUEST_RING = 0
    DATA_IN_PART = -1  # which of a request's writable parts is its data
    PROTOCOL_FEATURES = (
        ProtocolFeature.MQ
        | ProtocolFeature.LOG_SHMFD
        | ProtocolFeature.REPLY_ACK
        | ProtocolFeature.BACKEND_REQ
    )

    def __init__(
        self,
        path,
        device_features,
        *,
        queues=1,
        ring_size=128,
        regions=((0, 128 * MIB),),
        indirect=True,
        event_idx=True,
        polling=False,
        inflight=True,
        mem_slots=True,
        only_rings=None,
        without=0,
        start=True,
    ):
        self.path = path
        self.wanted_features = ~int(without) & int(
            device_features
            | Feature.VERSION_1
            | Feature.PROTOCOL_FEATURES
            | (Feature.INDIRECT if indirect else 0)
            | (Feature.EVENT_IDX if event_idx else 0)
        )
        self.wanted_protocol_features = (
            self.PROTOCOL_FEATURES
            | (ProtocolFeature.INFLIGHT_SHMFD if inflight else 0)
            | (ProtocolFeature.MEM_SLOTS if mem_slots else 0)
        )
        self.memory = Memory(regions)
        self.rings = [
            Ring(self.memory, index, ring_size, event_idx, polling)
            for index in range(self.FIRST_REQUEST_RING + queues)
        ]
        self.queues = self.rings[self.FIRST_REQUEST_RING :]
        self.only_rings = only_rings
        self.connection = self.backend_channel = self.inflight = self.log = None
        self.started = self._batching = self._closed = False
        # Where interrupts go while QEMU has a vector masked.
        self._masked_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        try:
            self.connect()
            if start:
                self.start()
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Goes away with no notice, as a killed QEMU does."""
        if self._closed:
            return
        self._closed = True
        self.disconnect()
        for part in filter(None, [*self.rings, self.memory, self.inflight, self.log]):
            part.close()
        os.close(self._masked_fd)

    @property
    def live_rings(self):
        return [r for r in self.rings if self.only_rings is None or r.index in self.only_rings]

    # ---- The connection ----

    def connect(self, patience_s=0.0):
        wire = self.connection = Connection.open(self.path, patience_s)
        self.offered_features = wire.ask_u64(Message.GET_FEATURES)
        self.offered_protocol_features = wire.ask_u64(Message.GET_PROTOCOL_FEATURES)
        self.protocol_features = self.offered_protocol_features & self.wanted_protocol_features
        wire.send(Message.SET_PROTOCOL_FEATURES, u64(self.protocol_features))
        self.max_rings = wire.ask_u64(Message.GET_QUEUE_NUM)
        self._sent_regions = []
        if self.protocol_features & ProtocolFeature.MEM_SLOTS:
            self.max_regions = wire.ask_u64(Message.GET_MAX_MEM_SLOTS)
        if self.protocol_features & ProtocolFeature.BACKEND_REQ:
            ours, theirs = socket.socketpair()
            self.backend_channel = Connection(ours)
            with theirs:
                wire.send_acknowledged(Message.SET_BACKEND_REQ_FD, fds=[theirs.fileno()])
        wire.send(Message.SET_OWNER)
        wire.synchronise()
        for ring in self.rings:
            ring.connection = wire
            wire.send(Message.SET_VRING_CALL, u64(ring.index), [self._masked_fd])
            wire.send(Message.SET_VRING_ERR, u64(ring.index), [ring.error_fd])

    def disconnect(self):
        for connection in filter(None, [self.connection, self.backend_channel]):
            connection.close()

    def hang_up(self):
        """Disconnects, and waits until the back end has let go of the connection too."""
        with contextlib.suppress(OSError):
            self.connection.socket.shutdown(socket.SHUT_WR)
            self.connection.wait_closed()
        self.disconnect()

    def reconnect(self, path=None):
        """Waits for a back end to listen, and resumes with the requests that are in flight."""
        self.hang_up()
        self.path = path or self.path
        if self.started:
            for ring in self.rings:
                ring.base = ring.used_index
        self.connect(TIMEOUT_S)
        self.start()

    # ---- Starting and stopping ----

    @property
    def features(self):
        return self.offered_features & self.wanted_features

    def send_features(self):
        logging = Feature.LOG_ALL if self.log else 0
        self.connection.send(Message.SET_FEATURES, u64(self.features | logging))

    def send_memory_table(self):
        """The whole table, or only what has changed if the back end takes single regions."""
        send, regions = self.connection.send_acknowledged, self.memory.regions
        if not self.protocol_features & ProtocolFeature.MEM_SLOTS:
            send(Message.SET_MEM_TABLE, *memory_table(regions))
            return
        for region in self._sent_regions:
            if region not in regions:
                send(Message.REM_MEM_REG, u64(0) + region.entry())
        for region in regions:
            if region not in self._sent_regions:
                send(Message.ADD_MEM_REG, u64(0) + region.entry(), [region.fd])
        self._sent_regions = list(regions)

    def send_inflight(self):
        geometry = len(self.rings), self.rings[0].size
        if not self.inflight:
            reply, fds = self.connection.ask(
                Message.GET_INFLIGHT_FD, INFLIGHT.pack(0, 0, *geometry)
            )
            size, offset, _, _ = INFLIGHT.unpack(reply)
            self.inflight = SharedFile(size, fds[0], offset)
        payload = INFLIGHT.pack(self.inflight.size, self.inflight.offset, *geometry)
        self.connection.send(Message.SET_INFLIGHT_FD, payload, [self.inflight.fd])

    def send_ring(self, ring):
        ring.event_idx = bool(self.features & Feature.EVENT_IDX)
        ring.say_when_to_interrupt()
        self.connection.send(Message.SET_VRING_NUM, vring_state(ring.index, ring.size))
        self.connection.send(Message.SET_VRING_BASE, vring_state(ring.index, ring.base))
        self.connection.send(Message.SET_VRING_ADDR, ring.addresses(bool(self.log)))
        self.connection.send(Message.SET_VRING_KICK, u64(ring.index), [ring.kick_fd])

    def send_enable(self, enabled):
        for ring in self.rings:
            state = vring_state(ring.index, enabled)
            self.connection.send_acknowledged(Message.SET_VRING_ENABLE, state)

    def start(self):
        self.send_features()
        if self.protocol_features & ProtocolFeature.INFLIGHT_SHMFD:
            self.send_inflight()
        self.send_features()
        self.send_memory_table()
        for ring in self.live_rings:
            self.send_ring(ring)
        if self.log:
            self.send_log()
        self.started = True
        self.send_enable(True)
        for ring in self.rings:
            self.connection.send(Message.SET_VRING_CALL, u64(ring.index), [ring.call_fd])
        self.connection.synchronise()

    def stop(self):
        """Pauses the VM. The back end first finishes the requests that it has taken."""
        self.send_enable(False)
        for ring in self.live_rings:
            reply, _ = self.connection.ask(Message.GET_VRING_BASE, vring_state(ring.index, 0))
            ring.base = struct.unpack("<II", reply)[1]
        self.started = False

    def forget_inflight(self):
        if self.inflight:
            self.inflight.close()
        self.inflight = None

    def reset(self, base=0):
        """Reboots the guest. Change `wanted_features` or `only_rings` after a stop() if need be."""
        if self.started:
            self.stop()
        self.forget_inflight()
        for ring in self.rings:
            ring.reset(base)
        self.start()

    # ---- Migration ----

    def send_log(self):
        self.connection.ask(Message.SET_LOG_BASE, u64(self.log.size) + u64(0), [self.log.fd])

    def announce_logging(self):
        self.send_features()
        for ring in self.live_rings:
            self.connection.send(Message.SET_VRING_ADDR, ring.addresses(bool(self.log)))
        self.connection.synchronise()

    def start_logging(self):
        self.log = DirtyLog(self.memory)
        self.send_log()
        self.announce_logging()
        return self.log

    def stop_logging(self):
        log, self.log = self.log, None
        self.announce_logging()
        log.close()

    def migrate(self, path):
        """Stops here and starts at `path`. The ring bases travel; the in-flight region does not."""
        self.stop()
        self.forget_inflight()
        self.reconnect(path)

    # ---- Requests ----

    def post(self, ring, readable, writable, decode, shape=PLAIN):
        """Submits a chain of parts: bytes in `readable`, which ends with the data, and sizes."""

        def lay_out(parts, data_part):
            if shape.merged:
                parts, data_part = [b"".join(parts)], 0
            shapes = [PLAIN] * len(parts)
            shapes[data_part] = shape
            return [Buffer(self.memory, *p) for p in zip(parts, shapes, strict=True) if p[0]]

        blank = [POISON * size for size in writable]
        request = Request(ring, lay_out(readable, -1), lay_out(blank, self.DATA_IN_PART), decode)
        negotiated = bool(self.features & Feature.INDIRECT)
        ring.add(request, negotiated if shape.indirect is None else shape.indirect)
        if not self._batching:
            ring.publish()
        return request

    @contextlib.contextmanager
    def batch(self):
        """The device sees the requests submitted inside only at the end, all at once."""
        self._batching = True
        try:
            yield
        finally:
            self._batching = False
        for ring in self.rings:
            if ring.avail[1] != ring.next_avail:
                ring.publish()


def wait_all(requests):
    return [request.wait() for request in requests]

"""What other front ends than QEMU send, and in which order. All are read from their source."""

import os
import socket
import struct

from .frontend_blk import CONFIG_BYTES, BlkFeature, BlkFrontend
from .frontend_memory import DirtyLog, memory_table
from .frontend_protocol import (
    NEED_REPLY,
    NO_FD,
    VERSION,
    Connection,
    Feature,
    Message,
    ProtocolFeature,
    Refused,
    u64,
    vring_state,
)
from .frontend_scsi import ScsiFrontend

SAVE, LOAD = 0, 1


class Vmm:
    """The steps that they share. Goes before a Device among a class's bases."""

    ASKS_FOR_REPLIES = True  # to every message, once REPLY_ACK is negotiated

    def open(self, patience_s):
        self.connection = Connection.open(self.path, patience_s)
        self.flags = VERSION
        for ring in self.rings:
            ring.connection = self.connection
        self.tell(Message.SET_OWNER)
        self.offered_features = self.ask_u64(Message.GET_FEATURES)

    def ask(self, message, payload=b"", fds=()):
        return self.connection.ask(message, payload, fds, self.flags)[0]

    def ask_u64(self, message, payload=b"", fds=()):
        return self.connection.ask_u64(message, payload, fds, self.flags)

    def tell(self, message, payload=b"", fds=()):
        if self.flags & NEED_REPLY:
            self.connection.send_acknowledged(message, payload, fds)
        else:
            self.connection.send(message, payload, fds)

    def negotiate(self):
        self.protocol_features = self.ask_u64(Message.GET_PROTOCOL_FEATURES) & self.WANTED
        self.send_protocol_features()

    def send_protocol_features(self):
        self.tell(Message.SET_PROTOCOL_FEATURES, u64(self.protocol_features))
        if self.ASKS_FOR_REPLIES and self.protocol_features & ProtocolFeature.REPLY_ACK:
            self.flags |= NEED_REPLY

    def read_config(self, offset=0, size=CONFIG_BYTES):
        request = struct.pack("<III", offset, size, 1)
        reply = self.ask(Message.GET_CONFIG, request + bytes(size))
        assert reply[:8] == request[:8] and len(reply) == len(request) + size
        return reply[len(request) :]

    def send_features(self):
        self.tell(Message.SET_FEATURES, u64(self.features | (Feature.LOG_ALL if self.log else 0)))

    def send_memory_table(self):
        self.tell(Message.SET_MEM_TABLE, *memory_table(self.memory.regions))

    def send_size(self, ring):
        ring.event_idx = bool(self.features & Feature.EVENT_IDX)
        ring.say_when_to_interrupt()
        self.tell(Message.SET_VRING_NUM, vring_state(ring.index, ring.size))

    def send_ring_from(self, ring, base):
        self.tell(Message.SET_VRING_ADDR, ring.addresses())
        self.tell(Message.SET_VRING_BASE, vring_state(ring.index, base))
        self.tell(Message.SET_VRING_CALL, u64(ring.index), [ring.call_fd])
        self.tell(Message.SET_VRING_KICK, u64(ring.index), [ring.kick_fd])

    def enable(self, ring, enabled):
        self.tell(Message.SET_VRING_ENABLE, vring_state(ring.index, enabled))

    def take_base(self, ring):
        reply = self.ask(Message.GET_VRING_BASE, vring_state(ring.index, 0))
        ring.base = struct.unpack("<II", reply)[1]

    def stop(self):
        for ring in self.rings:
            self.enable(ring, False)
            self.take_base(ring)
        self.started = False

    def _transfer(self, direction, theirs):
        request = struct.pack("<II", direction, 0)
        reply = self.ask_u64(Message.SET_DEVICE_STATE_FD, request, [theirs])
        os.close(theirs)
        assert reply == NO_FD

    def _check_transfer(self):
        if self.ask_u64(Message.CHECK_DEVICE_STATE):
            raise Refused(Message.CHECK_DEVICE_STATE.name)

    def save_state(self):
        assert self.protocol_features & ProtocolFeature.DEVICE_STATE
        reader, writer = self.state_channel()
        self._transfer(SAVE, writer)
        with open(reader, "rb") as stream:
            state = stream.read()
        self._check_transfer()
        return state

    def load_state(self, state):
        reader, writer = self.state_channel()
        self._transfer(LOAD, reader)
        with open(writer, "wb") as stream:
            stream.write(state)
        self._check_transfer()


class CloudHypervisor(Vmm, BlkFrontend):
    """As of August 2026."""

    CONFIG_OFFSET = 0
    WANTED = (
        ProtocolFeature.CONFIG
        | ProtocolFeature.MQ
        | ProtocolFeature.MEM_SLOTS
        | ProtocolFeature.REPLY_ACK
        | ProtocolFeature.INFLIGHT_SHMFD
        | ProtocolFeature.LOG_SHMFD
        | ProtocolFeature.DEVICE_STATE
    )

    @staticmethod
    def state_channel():
        return [end.detach() for end in socket.socketpair()]

    def connect(self, patience_s=0.0):
        again = self.connection is not None
        self.open(patience_s)
        if again:
            self.send_protocol_features()
            return
        self.negotiate()
        assert self.ask_u64(Message.GET_QUEUE_NUM) >= len(self.rings)
        (self.sectors,) = struct.unpack_from("<Q", self.read_config(self.CONFIG_OFFSET))

    def start(self, saved_bases=False):
        self.send_features()
        self.send_memory_table()
        for ring in self.rings:
            self.send_size(ring)
        self.send_inflight()
        for ring in self.rings:
            self.send_ring_from(ring, ring.base if saved_bases else ring.avail[1])
        self.resume()
        self.started = True

    def pause(self):
        for ring in self.rings:
            self.enable(ring, False)

    def resume(self):
        for ring in self.rings:
            self.enable(ring, True)

    def renew_log(self):
        """It fetches dirty pages by sending a new log. Returns those of the old one."""
        old, self.log = self.log, DirtyLog(self.memory)
        request = u64(self.log.size) + u64(0)
        assert self.ask(Message.SET_LOG_BASE, request, [self.log.fd]) == request
        if not old:
            return set()
        pages = old.pages()
        old.close()
        return pages

    def start_logging(self):
        self.renew_log()
        self.send_features()
        for ring in self.rings:
            self.tell(Message.SET_VRING_ADDR, ring.addresses(logged=True))

    def migrate_out(self):
        """After pause(). Returns the last dirty pages."""
        self.state = None
        if self.protocol_features & ProtocolFeature.DEVICE_STATE:
            for ring in self.rings:
                self.take_base(ring)
            self.state = self.save_state()
        pages = self.renew_log()
        self.hang_up()
        self.log.close()
        self.log = None
        self.forget_inflight()
        return pages

    def migrate_in(self, path):
        self.path = path
        self.connect()
        if self.state is not None:
            self.load_state(self.state)
        self.start(saved_bases=self.state is not None)


class OldCloudHypervisor(CloudHypervisor):
    """As of 2025. It never asks for a ring's base, and gives the guest's index instead."""

    CONFIG_OFFSET = 0x100
    WANTED = CloudHypervisor.WANTED & ~ProtocolFeature.DEVICE_STATE


class Crosvm(Vmm):
    """It passes on each of its guest's accesses to the configuration, and never reconnects."""

    ASKS_FOR_REPLIES = False
    WANTED = (
        ProtocolFeature.CONFIG
        | ProtocolFeature.MQ
        | ProtocolFeature.BACKEND_REQ
        | ProtocolFeature.DEVICE_STATE
        | ProtocolFeature.REPLY_ACK
    )
    state_channel = staticmethod(os.pipe)

    def __init__(self, path, **options):
        super().__init__(path, **{"ring_size": 32768} | options)

    def connect(self, patience_s=0.0):
        self.open(patience_s)
        self.negotiate()
        if self.protocol_features & ProtocolFeature.BACKEND_REQ:
            ours, theirs = socket.socketpair()
            self.backend_channel = Connection(ours)
            with theirs:
                self.tell(Message.SET_BACKEND_REQ_FD, fds=[theirs.fileno()])
        self.max_rings = self.ask_u64(Message.GET_QUEUE_NUM)

    def write_config(self, offset, data):
        self.tell(Message.SET_CONFIG, struct.pack("<III", offset, len(data), 0) + data)

    def start(self):
        self.send_features()
        self.send_memory_table()
        for ring in self.rings:
            self.send_size(ring)
            self.send_ring_from(ring, ring.base)
            self.enable(ring, True)
        self.started = True

    def migrate(self, path):
        """By a snapshot, which is its only way."""
        self.stop()
        state = self.save_state()
        self.hang_up()
        self.path = path
        self.connect()
        self.send_features()
        self.load_state(state)
        self.start()


class CrosvmBlk(Crosvm, BlkFrontend):
    pass


class CrosvmScsi(Crosvm, ScsiFrontend):
    pass


class Firecracker(Vmm, BlkFrontend):
    """One queue and few features. It cannot stop the device, and leaves by exiting."""

    WANTED = ProtocolFeature.CONFIG

    def __init__(self, path, writeback=False, **options):
        kept = BlkFeature.READ_ONLY | (BlkFeature.FLUSH if writeback else 0)
        without = sum(BlkFeature) & ~int(kept)
        super().__init__(path, ring_size=256, indirect=False, without=without, **options)

    def connect(self, patience_s=0.0):
        self.open(patience_s)
        self.negotiate()
        self.read_config()

    def start(self):
        (ring,) = self.rings
        self.send_features()
        self.send_memory_table()
        self.send_size(ring)
        self.send_ring_from(ring, ring.avail[1])
        self.enable(ring, True)
        self.started = True


class Libblkio(Vmm, BlkFrontend):
    """Features first, and memory a region at a time. It leaves by closing."""

    WANTED = (
        ProtocolFeature.REPLY_ACK
        | ProtocolFeature.CONFIG
        | ProtocolFeature.MEM_SLOTS
        | ProtocolFeature.MQ
    )

    def __init__(self, path, **options):
        super().__init__(path, ring_size=256, indirect=False, **options)

    def connect(self, patience_s=0.0):
        self.open(patience_s)
        self.send_features()
        self.negotiate()
        assert self.protocol_features == self.WANTED
        self.ask_u64(Message.GET_QUEUE_NUM)
        self.ask_u64(Message.GET_MAX_MEM_SLOTS)
        self.read_config()

    def start(self):
        for region in self.memory.regions:
            self.tell(Message.ADD_MEM_REG, u64(0) + region.entry(), [region.fd])
        for ring in self.rings:
            self.send_size(ring)
            self.tell(Message.SET_VRING_BASE, vring_state(ring.index, 0))
            self.tell(Message.SET_VRING_ADDR, ring.addresses())
            self.tell(Message.SET_VRING_KICK, u64(ring.index), [ring.kick_fd])
            self.tell(Message.SET_VRING_CALL, u64(ring.index), [ring.call_fd])
            self.enable(ring, True)
        self.started = True

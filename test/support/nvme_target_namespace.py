"""A namespace of the model target, in RAM, with a volatile cache."""

import collections
import struct
import time
import uuid

from support import nvme_target_controller as nvme
from support import nvme_target_reservations
from support.nvme_target_wire import require

Write = collections.namedtuple("Write", "time controller lba nblocks")


class Namespace:
    """
    Set an identifier to b"" to leave it out. `writes` lists all that have landed. A flush saves
    only what its own controller has written, or one that has stopped.
    """

    def __init__(
        self, mib=16, block_size=512, ana_group=1, shared=True, reservations=None, **identifiers
    ):
        self.reservations = reservations
        self.block_size, self.nblocks = block_size, (mib << 20) // block_size
        self.ana_group, self.shared = ana_group, shared
        self.uuid = identifiers.get("uuid", uuid.uuid4().bytes)
        self.nguid, self.eui64 = identifiers.get("nguid", b""), identifiers.get("eui64", b"")
        self.saved = {}  # blocks, by LBA
        self.cached = {}  # (block, the controller that wrote it), by LBA
        self.writes = []

    def identity(self, ana_state):
        hidden = ana_state in (nvme.INACCESSIBLE, nvme.PERSISTENT_LOSS)
        return nvme.structure(
            4096,
            (0, "QQQ", self.nblocks, self.nblocks, 0 if hidden else self.nblocks),
            (30, "BB", self.shared, self.reservations.capabilities if self.reservations else 0),
            (33, "B", 9),  # deallocated blocks read as zeroes, and Write Zeroes can deallocate
            (92, "I", self.ana_group),
            (104, "16s8s", self.nguid, self.eui64),
            (130, "B", self.block_size.bit_length() - 1),
        )

    def descriptors(self):
        identifiers = enumerate([self.eui64, self.nguid, self.uuid], start=1)
        listed = [bytes([kind, len(value), 0, 0]) + value for kind, value in identifiers if value]
        return b"".join(listed).ljust(4096, b"\0")

    def read(self, lba, nblocks=1):
        zeroes = bytes(self.block_size)
        return b"".join(
            self.cached[at][0] if at in self.cached else self.saved.get(at, zeroes)
            for at in range(lba, lba + nblocks)
        )

    def _write(self, controller, lba, data, wants_durable):
        target, size = controller.target, self.block_size
        durable = not target.write_cache or (wants_durable and target.honours_fua)
        self.writes.append(Write(time.monotonic(), controller, lba, len(data) // size))
        for at, offset in enumerate(range(0, len(data), size), start=lba):
            self.cached[at] = data[offset : offset + size], controller
            if durable:
                self.saved[at] = self.cached.pop(at)[0]

    def _flush(self, controller):
        for lba, (_, writer) in list(self.cached.items()):
            if writer is controller or writer.stopped_at:
                self.saved[lba] = self.cached.pop(lba)[0]

    def _deallocate(self, controller, command):
        count = (command.dwords[10] & 0xFF) + 1
        require(command.length == 16 * count, "Dataset Management's ranges and SGL differ")
        for nblocks, lba in struct.iter_unpack("<4xIQ", command.data):
            if lba + nblocks > self.nblocks:
                return nvme.OUT_OF_RANGE
            if command.dwords[11] & 4:
                self._write(controller, lba, bytes(nblocks * self.block_size), False)
        return 0

    def execute(self, controller, command):
        opcode, size = command.opcode, command.nblocks * self.block_size
        offered = controller.target.optional_commands
        if self.reservations and opcode in nvme_target_reservations.OPCODES:
            return self.reservations.execute(controller, command)
        if self.reservations and self.reservations.forbids(controller.host_id, opcode):
            return command.answer(nvme_target_reservations.CONFLICT)
        if opcode == nvme.DEALLOCATE and offered & 4:
            return command.answer(self._deallocate(controller, command))
        known = opcode <= nvme.READ or (opcode == nvme.WRITE_ZEROES and offered & 8)
        require(known, f"the I/O command {opcode:#x} was not offered")
        expected = size if opcode in (nvme.READ, nvme.WRITE) else 0
        require(command.length == expected, f"an SGL of {command.length} for {expected} bytes")
        if opcode == nvme.FLUSH:
            self._flush(controller)
        elif command.lba + command.nblocks > self.nblocks:
            return command.answer(nvme.OUT_OF_RANGE)
        elif opcode == nvme.READ:
            return command.answer(data=self.read(command.lba, command.nblocks))
        else:
            data = command.data or bytes(size)
            self._write(controller, command.lba, data, command.control & nvme.FUA)
        return command.answer()

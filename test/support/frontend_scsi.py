"""A virtio-scsi driver."""

import dataclasses
import enum
import itertools
import struct

from .frontend_device import Device
from .frontend_memory import PLAIN

HOTPLUG, CHANGE, T10_PI = 1 << 1, 1 << 2, 1 << 3
RESPONSE_BYTES = 108
EVENTS_MISSED = 0x8000_0000


class Response(enum.IntEnum):
    OK = 0
    OVERRUN = 1
    ABORTED = 2
    BAD_TARGET = 3
    RESET = 4
    BUSY = 5
    TRANSPORT_FAILURE = 6
    TARGET_FAILURE = 7
    NEXUS_FAILURE = 8
    FAILURE = 9
    FUNCTION_SUCCEEDED = 10
    FUNCTION_REJECTED = 11
    INCORRECT_LUN = 12


class Tmf(enum.IntEnum):
    ABORT_TASK = 0
    ABORT_TASK_SET = 1
    CLEAR_ACA = 2
    CLEAR_TASK_SET = 3
    I_T_NEXUS_RESET = 4
    LOGICAL_UNIT_RESET = 5
    QUERY_TASK = 6
    QUERY_TASK_SET = 7


@dataclasses.dataclass
class ScsiReply:
    response: int
    status: int
    sense: bytes
    residual: int
    buffer: bytes = dataclasses.field(repr=False)  # all of it; 0xA5 where nothing was written
    pi: bytes = dataclasses.field(repr=False)
    raw: bytes = dataclasses.field(repr=False)  # the response structure

    @classmethod
    def decode(cls, written, pi_bytes):
        sense_bytes, residual, _, status, response = struct.unpack_from("<IIHBB", written)
        raw, rest = written[:RESPONSE_BYTES], written[RESPONSE_BYTES:]
        sense = raw[12 : 12 + sense_bytes]
        return cls(response, status, sense, residual, rest[pi_bytes:], rest[:pi_bytes], raw)

    @property
    def data(self):
        """The buffer, less the residual."""
        return self.buffer[: max(len(self.buffer) - self.residual, 0)]

    @property
    def ok(self):
        return self.response == Response.OK and self.status == 0

    @property
    def sense_code(self):
        """(key, ASC, ASCQ) from either sense format, or None."""
        if not self.sense:
            return None
        key, asc, ascq = (1, 2, 3) if self.sense[0] & 0x7F >= 0x72 else (2, 12, 13)
        return self.sense[key] & 0xF, self.sense[asc], self.sense[ascq]

    def check(self):
        assert self.ok, self
        return self


@dataclasses.dataclass
class ScsiEvent:
    event: int  # 1: transport reset, 3: parameter change
    missed: bool
    target: int
    lun: int  # not masked, as Linux takes it
    reason: int

    @classmethod
    def decode(cls, written):
        event, address, reason = struct.unpack("<I8sI", written)
        lun = int.from_bytes(address[2:4], "big")
        return cls(event & ~EVENTS_MISSED, bool(event & EVENTS_MISSED), address[1], lun, reason)


def lun_address(target, lun):
    return struct.pack(">BBH4x", 1, target, 0x4000 | lun)


def transfer_cdb(write, lba, nblocks, flags=0):
    """READ or WRITE, in 10 bytes where they suffice and else in 16. `flags` is byte 1."""
    if lba < 1 << 32 and nblocks < 1 << 16:
        return struct.pack(">BBIxHx", 0x2A if write else 0x28, flags, lba, nblocks)
    return struct.pack(">BBQIxx", 0x8A if write else 0x88, flags, lba, nblocks)


class ScsiFrontend(Device):
    """A VM with a vhost-user-scsi device. See Device for the other options."""

    FIRST_REQUEST_RING = 2

    def __init__(self, path, *, t10_pi=False, block_size=512, **options):
        self.block_size = block_size
        self._tags = itertools.count(0xFFFF_8880_0000_0000, 0x100)
        self._event_buffers = []
        super().__init__(path, HOTPLUG | CHANGE | (T10_PI if t10_pi else 0), **options)

    def submit(
        self,
        cdb,
        *,
        data_out=b"",
        data_in=0,
        pi_out=b"",
        pi_in=0,
        target=0,
        lun=0,
        queue=0,
        tag=None,
        shape=PLAIN,
    ):
        """Starts a command, given as bytes or in hex. Returns a Request, which has a `tag`."""
        cdb = bytes.fromhex(cdb) if isinstance(cdb, str) else bytes(cdb)
        tag = next(self._tags) if tag is None else tag
        header = lun_address(target, lun) + struct.pack("<Q3x", tag)
        if self.features & T10_PI:
            header += struct.pack("<II", len(pi_out), pi_in)
        request = self.post(
            self.queues[queue],
            [header + cdb.ljust(32, b"\0"), bytes(pi_out), bytes(data_out)],
            [RESPONSE_BYTES, pi_in, data_in],
            lambda written: ScsiReply.decode(written, pi_in),
            shape,
        )
        request.tag = tag
        return request

    def command(self, cdb, **options):
        return self.submit(cdb, **options).wait()

    def submit_read(self, lba, nblocks, *, flags=0, **options):
        cdb = transfer_cdb(False, lba, nblocks, flags)
        return self.submit(cdb, data_in=nblocks * self.block_size, **options)

    def submit_write(self, lba, data, *, flags=0, **options):
        cdb = transfer_cdb(True, lba, len(data) // self.block_size, flags)
        return self.submit(cdb, data_out=data, **options)

    def read(self, lba, nblocks, **options):
        return self.submit_read(lba, nblocks, **options).wait().check().data

    def write(self, lba, data, **options):
        assert self.submit_write(lba, data, **options).wait().check().residual == 0

    def flush(self, **options):
        self.command("35 00 00000000 00 0000 00", **options).check()

    def capacity(self, **options):
        """(blocks, block size)"""
        cdb = "9e 10 0000000000000000 00000020 00 00"
        data = self.command(cdb, data_in=32, **options).check().data
        last_lba, block_size = struct.unpack_from(">QI", data)
        return last_lba + 1, block_size

    def clear_unit_attentions(self, **options):
        """Sends TEST UNIT READY until it reports none, and returns the sense codes that it met."""
        codes = []
        while (code := self.command(bytes(6), **options).sense_code) and code[0] == 6:
            codes.append(code)
            assert len(codes) < 32, codes
        return codes

    # ---- The control queue ----

    def submit_control(self, content, response_bytes, decode=bytes):
        return self.post(self.rings[0], [content], [response_bytes], decode)

    def submit_tmf(self, function, *, target=0, lun=0, tag=0):
        content = struct.pack("<II8sQ", 0, function, lun_address(target, lun), tag)
        return self.submit_control(content, 1, lambda written: written[0])

    def tmf(self, function, **options):
        """Returns the Response."""
        return self.submit_tmf(function, **options).wait()

    # ---- The event queue ----

    def post_event_buffers(self, count=8):
        for _ in range(count):
            self._event_buffers.append(self.post(self.rings[1], [b""], [16], ScsiEvent.decode))

    def take_events(self):
        """The events that have come, in order. Their buffers are not posted again."""
        self.rings[1].reap()
        filled = [buffer for buffer in self._event_buffers if buffer.order]
        self._event_buffers = [buffer for buffer in self._event_buffers if not buffer.order]
        return [buffer.result for buffer in sorted(filled, key=lambda buffer: buffer.order)]

    def wait_event(self, repost=True):
        """The next event. As Linux does, it posts the buffer again."""
        self.rings[1].wait_until(lambda: any(buffer.order for buffer in self._event_buffers))
        oldest = min((b for b in self._event_buffers if b.order), key=lambda b: b.order)
        self._event_buffers.remove(oldest)
        if repost:
            self.post_event_buffers(1)
        return oldest.result

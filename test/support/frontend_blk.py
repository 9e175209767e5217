"""A virtio-blk driver. Addresses count 512-byte sectors, whatever the block size."""

import dataclasses
import enum
import select
import struct

from .frontend_device import Device
from .frontend_memory import PLAIN
from .frontend_protocol import Message, ProtocolFeature

SECTOR = 512
CONFIG_BYTES = 60
CONFIG_CHANGED = 2


class BlkFeature(enum.IntFlag):
    SIZE_MAX = 1 << 1
    SEG_MAX = 1 << 2
    READ_ONLY = 1 << 5
    BLOCK_SIZE = 1 << 6
    FLUSH = 1 << 9
    TOPOLOGY = 1 << 10
    CONFIG_WCE = 1 << 11
    MQ = 1 << 12
    DISCARD = 1 << 13
    WRITE_ZEROES = 1 << 14


class BlkType(enum.IntEnum):
    READ = 0
    WRITE = 1
    FLUSH = 4
    GET_ID = 8
    DISCARD = 11
    WRITE_ZEROES = 13


@dataclasses.dataclass
class BlkReply:
    status: int  # 0: OK, 1: I/O error, 2: unsupported
    data: bytes = dataclasses.field(repr=False)

    @property
    def ok(self):
        return self.status == 0

    def check(self):
        assert self.ok, self
        return self


@dataclasses.dataclass
class BlkConfig:
    sectors: int
    size_max: int
    seg_max: int
    block_size: int
    physical_block_exponent: int
    alignment_offset: int
    min_io_size: int
    opt_io_size: int
    writeback: int
    queues: int
    max_discard_sectors: int
    max_discard_ranges: int
    discard_alignment: int
    max_zero_sectors: int
    max_zero_ranges: int
    zeroes_may_unmap: int


class BlkFrontend(Device):
    """A VM with a vhost-user-blk device. See Device for the options."""

    PROTOCOL_FEATURES = Device.PROTOCOL_FEATURES | ProtocolFeature.CONFIG
    DATA_IN_PART = 0
    block_size = SECTOR

    def __init__(self, path, **options):
        super().__init__(path, sum(BlkFeature), **options)

    def config(self):
        payload = struct.pack("<III", 0, CONFIG_BYTES, 0) + bytes(CONFIG_BYTES)
        reply, _ = self.connection.ask(Message.GET_CONFIG, payload)
        return BlkConfig(*struct.unpack("<12xQII4xIBBHIBxH5IB3x", reply))

    def wait_config_change(self):
        assert self.backend_channel.receive()[0] == CONFIG_CHANGED
        return self.config()

    def discard_config_changes(self):
        while select.select([self.backend_channel.socket], [], [], 0)[0]:
            self.backend_channel.receive()

    def submit(self, kind, sector=0, *, data_out=b"", data_in=0, queue=0, shape=PLAIN):
        return self.post(
            self.queues[queue],
            [struct.pack("<IIQ", kind, 0, sector), bytes(data_out)],
            [data_in, 1],
            lambda written: BlkReply(written[-1], written[:-1]),
            shape,
        )

    def command(self, kind, sector=0, **options):
        return self.submit(kind, sector, **options).wait()

    def submit_read(self, sector, sectors, **options):
        return self.submit(BlkType.READ, sector, data_in=sectors * SECTOR, **options)

    def submit_write(self, sector, data, **options):
        return self.submit(BlkType.WRITE, sector, data_out=data, **options)

    def read(self, sector, sectors, **options):
        return self.submit_read(sector, sectors, **options).wait().check().data

    def write(self, sector, data, **options):
        self.submit_write(sector, data, **options).wait().check()

    def flush(self, **options):
        self.command(BlkType.FLUSH, **options).check()

    def serial(self):
        return self.command(BlkType.GET_ID, data_in=20).check().data

    def clear(self, kind, ranges, flags=0, **options):
        """DISCARD or WRITE_ZEROES of (sector, sectors) ranges. Returns the reply."""
        content = b"".join(struct.pack("<QII", *extent, flags) for extent in ranges)
        return self.command(kind, data_out=content, **options)

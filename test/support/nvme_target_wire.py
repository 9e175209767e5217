"""The model target's side of one NVMe/TCP connection: PDUs, and the rules that a host must keep."""

import contextlib
import itertools
import struct

from support.listener import reset

IC_REQ, IC_RESP, H2C_TERM, C2H_TERM, CAPSULE, RESPONSE, H2C_DATA, C2H_DATA = range(8)
R2T = 9
HDGST, DDGST, LAST, SUCCESS = 1, 2, 4, 8
HEADER_BYTES = {IC_REQ: 128, H2C_TERM: 24, CAPSULE: 72, H2C_DATA: 24}
SGL_IN_CAPSULE, SGL_TRANSPORT = 0x01, 0x5A
FABRICS = 0x7F
ADMIN_CAPSULE_DATA_BYTES = 8192


class Violation(Exception):
    pass


def require(condition, rule):
    if not condition:
        raise Violation(rule)


def _crc_of_byte(value):
    for _ in range(8):
        value = value >> 1 ^ (0x82F63B78 if value & 1 else 0)
    return value


CRC_TABLE = [_crc_of_byte(value) for value in range(256)]


def digest(data):
    """CRC-32C, as it is sent."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc = crc >> 8 ^ CRC_TABLE[crc & 0xFF ^ byte]
    return struct.pack("<I", crc ^ 0xFFFFFFFF)


class Command:
    """`data` is what the host has sent with it, and `length` what its SGL describes."""

    def __init__(self, connection, entry):
        self.connection, self.entry = connection, entry
        self.opcode, self.flags, self.id, self.nsid = struct.unpack_from("<BBHI", entry)
        self.offset, self.length, self.sgl_type = struct.unpack_from("<QI3xB", entry, 24)
        self.dwords = struct.unpack("<16I", entry)
        self.lba, last_block, self.control = struct.unpack_from("<QHH", entry, 40)
        self.nblocks = last_block + 1
        self.sends_data = (entry[4] if self.opcode == FABRICS else self.opcode) & 3 == 1
        self.data = b""
        self.asked_end = 0  # of the data, by R2T
        self.transfer_tag = None

    def answer(self, status=0, result=0, data=b""):
        self.connection.answer(self, status, result, data)


class Connection:
    """One queue. `port.target` executes its commands, and has its settings."""

    def __init__(self, port, socket):
        self.port, self.target, self.socket = port, port.target, socket
        self.stream = socket.makefile("rb")
        self.digests = 0
        self.host_alignment = 4
        self.controller = self.qid = self.authentication = None
        self.entries = 2  # until Connect
        self.head = 0
        self.outstanding = {}
        self.closed = False
        self._transfer_tags = itertools.cycle(range(0x100, 0xFFFF))

    def close(self):
        self.closed = True
        reset(self.socket)

    def serve(self):
        with self.stream, contextlib.suppress(EOFError, OSError):
            self._initialize(*self._receive())
            while True:
                pdu = self._receive()
                with self.target.lock:
                    if self.closed:
                        return
                    self._dispatch(*pdu)

    # ---- Receiving ----

    def _read(self, count):
        data = self.stream.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def _receive(self):
        header = self._read(8)
        kind, flags, header_bytes, data_offset, total = struct.unpack("<BBBBI", header)
        require(HEADER_BYTES.get(kind) == header_bytes, f"a bad type or HLEN: {header.hex()}")
        header += self._read(header_bytes - 8)
        if kind in (IC_REQ, H2C_TERM):
            require(not flags and not data_offset, "FLAGS or PDO is set where it is reserved")
            require(header_bytes <= total <= 152, f"PLEN is {total} in a PDU of type {kind}")
            return header, self._read(total - header_bytes)
        allowed = HDGST | DDGST | (LAST if kind == H2C_DATA else 0)
        require(not flags & ~allowed, f"reserved flags in {flags:#x}")
        require(flags & HDGST == self.digests & HDGST, "HDGSTF is not as negotiated")
        if flags & HDGST:
            require(self._read(4) == digest(header), "a wrong header digest")
            header_bytes += 4
        if total == header_bytes:
            require(not data_offset and not flags & DDGST, "PDO or DDGSTF is set with no data")
            return header, b""
        return header, self._receive_data(flags, header_bytes, data_offset, total)

    def _receive_data(self, flags, header_bytes, data_offset, total):
        require(flags & DDGST == self.digests & DDGST, "DDGSTF is not as negotiated")
        require(data_offset >= header_bytes, "PDO is inside the header")
        require(data_offset % self.target.data_alignment == 0, "PDO ignores CPDA")
        require(not any(self._read(data_offset - header_bytes)), "the padding is not zero")
        data_bytes = total - data_offset - (4 if flags & DDGST else 0)
        require(0 < data_bytes <= 1 << 24, f"PLEN is {total} with PDO {data_offset}")
        data = self._read(data_bytes)
        require(not flags & DDGST or self._read(4) == digest(data), "a wrong data digest")
        return data

    def _initialize(self, header, data):
        require(header[0] == IC_REQ and not data, "the first PDU is not an ICReq")
        version, alignment, digests = struct.unpack_from("<HBB", header, 8)
        require(version == 0 and alignment < 32 and digests < 4, "a bad field in the ICReq")
        require(not any(header[16:]), "reserved bytes of the ICReq are set")
        granted = digests if self.target.grants_digests else 0
        fields = (0, self.target.data_alignment // 4 - 1, granted, self.target.max_h2c_bytes)
        self.send_raw(struct.pack("<BBBBIHBBI112x", IC_RESP, 0, 128, 0, 128, *fields))
        self.digests, self.host_alignment = granted, (alignment + 1) * 4

    def _dispatch(self, header, data):
        require(header[0] != IC_REQ, "a second ICReq")
        if header[0] == H2C_TERM:
            self.target.terminations.append(struct.unpack_from("<H", header, 8)[0])
            self.close()
        elif header[0] == CAPSULE:
            self._take_command(Command(self, header[8:]), data)
        else:
            self._take_data(header, data)

    def _take_command(self, command, data):
        require(command.flags == 0x40, f"PSDT and FUSE are {command.flags:#x}")
        require(command.id not in self.outstanding, f"command ID {command.id} is in use")
        require(len(self.outstanding) < self.entries - 1, "the queue has overflowed")
        self.outstanding[command.id] = command
        self.head = (self.head + 1) % self.entries
        if data:
            room = self.target.capsule_data_bytes if self.qid else ADMIN_CAPSULE_DATA_BYTES
            require(command.sends_data, "data in the capsule of a command that sends none")
            require(len(data) <= room, f"{len(data)} bytes in a capsule that takes {room}")
            described = (command.sgl_type, command.offset, command.length)
            require(described == (SGL_IN_CAPSULE, 0, len(data)), f"in-capsule SGL {described}")
            command.data = data
        elif command.length:
            require(command.sgl_type == SGL_TRANSPORT, f"SGL type {command.sgl_type:#x}")
            require(command.length <= self.target.max_transfer_bytes, "a transfer exceeds MDTS")
        self._ask_or_execute(command)

    def _ask_or_execute(self, command):
        missing = command.length - len(command.data) if command.sends_data else 0
        if not missing:
            self.target.execute(command)
            return
        asked = min(missing, self.target.r2t_bytes)
        command.transfer_tag = next(self._transfer_tags)
        command.asked_end = len(command.data) + asked
        fields = (command.id, command.transfer_tag, len(command.data), asked)
        self.send(R2T, struct.pack("<HHII4x", *fields))

    def _take_data(self, header, data):
        command_id, tag, offset, length = struct.unpack_from("<HHII", header, 8)
        command = self.outstanding.get(command_id)
        require(command and command.transfer_tag == tag, "H2CData that no R2T has asked for")
        require(length == len(data) > 0 and length % 4 == 0, f"DATAL is {length}")
        require(length <= self.target.max_h2c_bytes, "H2CData exceeds MAXH2CDATA")
        require(offset == len(command.data), "H2CData is out of order")
        require(offset + length <= command.asked_end, "H2CData exceeds its R2T")
        is_last = offset + length == command.asked_end
        require(bool(header[1] & LAST) == is_last, "LAST_PDU is wrong")
        command.data += data
        if is_last:
            command.transfer_tag = None
            self._ask_or_execute(command)

    # ---- Sending ----

    def encode(self, kind, fields, data=b"", flags=0):
        """A PDU with the negotiated digests and alignment. `fields` follow the common header."""
        flags |= self.digests & (HDGST | DDGST if data else HDGST)
        header_end = 8 + len(fields) + (4 if flags & HDGST else 0)
        padding = bytes(-header_end % self.host_alignment if data else 0)
        body = padding + data + (digest(data) if flags & DDGST else b"")
        data_offset = header_end + len(padding) if data else 0
        common = (kind, flags, 8 + len(fields), data_offset, header_end + len(body))
        header = struct.pack("<BBBBI", *common) + fields
        return header + (digest(header) if flags & HDGST else b"") + body

    def send_raw(self, data):
        with contextlib.suppress(OSError):
            self.socket.sendall(data)

    def send(self, kind, fields, data=b"", flags=0):
        self.send_raw(self.target.tamper(self.encode(kind, fields, data, flags)))

    def answer(self, command, status, result, data):
        with self.target.lock:
            del self.outstanding[command.id]
            for offset in range(0, len(data), self.target.c2h_bytes):
                piece = data[offset : offset + self.target.c2h_bytes]
                flags = LAST if offset + len(piece) == len(data) else 0
                fields = struct.pack("<HxxII4x", command.id, offset, len(piece))
                self.send(C2H_DATA, fields, piece, flags)
            completion = (result, self.head, self.qid or 0, command.id, status << 1)
            self.send(RESPONSE, struct.pack("<QHHHH", *completion))

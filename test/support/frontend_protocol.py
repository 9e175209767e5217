"""The vhost-user wire protocol, from the front end's side."""

import enum
import socket
import struct
import time

TIMEOUT_S = 60.0

VERSION = 0x1
NEED_REPLY = 0x8
NO_FD = 0x100

HEADER = struct.Struct("<III")


class Message(enum.IntEnum):
    GET_FEATURES = 1
    SET_FEATURES = 2
    SET_OWNER = 3
    RESET_OWNER = 4
    SET_MEM_TABLE = 5
    SET_LOG_BASE = 6
    SET_LOG_FD = 7
    SET_VRING_NUM = 8
    SET_VRING_ADDR = 9
    SET_VRING_BASE = 10
    GET_VRING_BASE = 11
    SET_VRING_KICK = 12
    SET_VRING_CALL = 13
    SET_VRING_ERR = 14
    GET_PROTOCOL_FEATURES = 15
    SET_PROTOCOL_FEATURES = 16
    GET_QUEUE_NUM = 17
    SET_VRING_ENABLE = 18
    SET_BACKEND_REQ_FD = 21
    GET_CONFIG = 24
    SET_CONFIG = 25
    GET_INFLIGHT_FD = 31
    SET_INFLIGHT_FD = 32
    GET_MAX_MEM_SLOTS = 36
    ADD_MEM_REG = 37
    REM_MEM_REG = 38
    SET_DEVICE_STATE_FD = 42
    CHECK_DEVICE_STATE = 43


class Feature(enum.IntFlag):
    LOG_ALL = 1 << 26
    ANY_LAYOUT = 1 << 27
    INDIRECT = 1 << 28
    EVENT_IDX = 1 << 29
    PROTOCOL_FEATURES = 1 << 30
    VERSION_1 = 1 << 32


class ProtocolFeature(enum.IntFlag):
    MQ = 1 << 0
    LOG_SHMFD = 1 << 1
    REPLY_ACK = 1 << 3
    BACKEND_REQ = 1 << 5
    CONFIG = 1 << 9
    INFLIGHT_SHMFD = 1 << 12
    MEM_SLOTS = 1 << 15
    DEVICE_STATE = 1 << 19


class Disconnected(ConnectionError):
    """The back end closed the connection, or died."""


class Refused(Exception):
    """The back end answered a message with a failure."""


def u64(value):
    return struct.pack("<Q", value)


def vring_state(index, value):
    return struct.pack("<II", index, value)


class Connection:
    """One socket. It sends whatever it is given, so it also serves for malformed messages."""

    def __init__(self, connected_socket):
        self.socket = connected_socket
        self.socket.settimeout(TIMEOUT_S)

    @classmethod
    def open(cls, path, patience_s=0.0):
        """Connects, trying again for `patience_s` while nobody listens."""
        deadline = time.monotonic() + patience_s
        while True:
            attempt = socket.socket(socket.AF_UNIX)
            try:
                attempt.connect(str(path))
                return cls(attempt)
            except (FileNotFoundError, ConnectionRefusedError):
                attempt.close()
                if time.monotonic() >= deadline:
                    raise
                time.sleep(0.002)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.socket.close()

    def send_bytes(self, data, fds=()):
        try:
            if fds:
                socket.send_fds(self.socket, [data], list(fds))
            else:
                self.socket.sendall(data)
        except ConnectionError as error:
            raise Disconnected from error

    def send(self, message, payload=b"", fds=(), flags=VERSION):
        self.send_bytes(HEADER.pack(message, flags, len(payload)) + payload, fds)

    def receive(self):
        """The next message, as (number, payload, descriptors)."""
        header, fds = self._receive_exactly(HEADER.size)
        message, _, size = HEADER.unpack(header)
        return message, self._receive_exactly(size)[0], fds

    def _receive_exactly(self, size):
        data, fds = b"", []
        while len(data) < size:
            try:
                more, more_fds, _, _ = socket.recv_fds(self.socket, size - len(data), 8)
            except ConnectionError as error:
                raise Disconnected from error
            if not more:
                raise Disconnected
            data += more
            fds += more_fds
        return data, fds

    def ask(self, message, payload=b"", fds=(), flags=VERSION):
        """Sends a message and returns its reply, as (payload, descriptors)."""
        self.send(message, payload, fds, flags)
        answered, reply, reply_fds = self.receive()
        assert answered == message, f"message {message} got a reply to message {answered}"
        return reply, reply_fds

    def ask_u64(self, message, payload=b"", fds=(), flags=VERSION):
        return struct.unpack("<Q", self.ask(message, payload, fds, flags)[0])[0]

    def send_acknowledged(self, message, payload=b"", fds=()):
        if self.ask_u64(message, payload, fds, VERSION | NEED_REPLY):
            raise Refused(Message(message).name)

    def synchronise(self):
        """Returns once the back end has handled all earlier messages."""
        self.ask(Message.GET_FEATURES)

    def wait_closed(self):
        """Discards replies until the back end closes the connection."""
        try:
            while True:
                self._receive_exactly(4096)
        except Disconnected:
            pass

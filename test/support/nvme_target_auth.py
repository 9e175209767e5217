"""The model target's side of DH-HMAC-CHAP, for one queue."""

import base64
import functools
import hashlib
import hmac
import math
import os
import secrets
import struct
import zlib

from support.nvme_target_wire import require

HASHES = {1: "sha256", 2: "sha384", 3: "sha512"}
# By group ID: the bits and the offset X of RFC 7919's formula for the prime.
GROUPS = {
    1: (2048, 560316),
    2: (3072, 2625351),
    3: (4096, 5736041),
    4: (6144, 15705020),
    5: (8192, 10965728),
}
NEGOTIATE, CHALLENGE, REPLY, SUCCESS1, SUCCESS2 = ((0, 0), (1, 1), (1, 2), (1, 3), (1, 4))
FAILURE2, FAILURE1 = (0, 0xF0), (0, 0xF1)
FAILED, HASH_UNUSABLE, GROUP_UNUSABLE = 1, 4, 5


def new_secret(length=32, transform=0):
    key = os.urandom(length)
    encoded = base64.b64encode(key + struct.pack("<I", zlib.crc32(key))).decode()
    return f"DHHC-1:{transform:02x}:{encoded}:"


def key_of(secret, nqn):
    _, transform, encoded, _ = secret.split(":")
    key, name = base64.b64decode(encoded)[:-4], HASHES.get(int(transform, 16))
    return hmac.digest(key, nqn + b"NVMe-over-Fabrics", name) if name else key


@functools.cache
def prime(group):
    bits, offset = GROUPS[group]
    scaled_e = sum((1 << bits) // math.factorial(n) for n in range(1100))
    return (1 << bits) - (1 << bits - 64) + ((scaled_e >> 130) + offset << 64) - 1


class Authentication:
    """send() and receive() are named for the host's commands."""

    def __init__(self, target, host_nqn, subsystem_nqn):
        self.target = target
        self.nqns = host_nqn.encode(), subsystem_nqn.encode()
        self.hash, self.group = HASHES[target.auth_hash], target.auth_group
        self.length = hashlib.new(self.hash).digest_size
        self.value_bytes = GROUPS[self.group][0] // 8 if self.group else 0
        self.expected, self.message, self.transaction = NEGOTIATE, None, None
        self.succeeded = False

    def receive(self):
        require(self.message, "Authentication Receive with no message due")
        message, self.message = self.message, None
        self.succeeded = self.expected is None and tuple(message[:2]) == SUCCESS1
        return message

    def send(self, message):
        kind, transaction = tuple(message[:2]), message[4:6]
        require(not self.message, "Authentication Send before the last message was read")
        require(kind in (self.expected, FAILURE2), f"the authentication message {kind}")
        require(self.transaction in (None, transaction), "T_ID has changed")
        self.transaction, self.expected = transaction, None
        if kind == NEGOTIATE:
            self._challenge(message)
        elif kind == REPLY:
            self._check_reply(message)
        else:
            self.succeeded = kind == SUCCESS2

    def _post(self, kind, body):
        self.message = bytes(kind) + bytes(2) + self.transaction + body

    def _challenge(self, message):
        require(message[6:9] == b"\0\1\1" and len(message) == 72, "a bad AUTH_Negotiate")
        if self.target.auth_hash not in message[12 : 12 + message[10]]:
            return self._post(FAILURE1, bytes([1, HASH_UNUSABLE]))
        if self.group not in message[42 : 42 + message[11]]:
            return self._post(FAILURE1, bytes([1, GROUP_UNUSABLE]))
        self.challenge, self.private = os.urandom(self.length), secrets.randbits(400)
        self.sequence = struct.pack("<I", 1 + secrets.randbits(31))
        fields = (self.length, self.target.auth_hash, self.group, self.value_bytes)
        head = struct.pack("<BxBBH", *fields) + self.sequence
        self.expected = REPLY
        return self._post(CHALLENGE, head + self.challenge + self._raise(2))

    def _raise(self, base):
        if not self.group:
            return b""
        return pow(base, self.private, prime(self.group)).to_bytes(self.value_bytes, "big")

    def _response(self, secret, challenge, sequence, role, own_nqn, other_nqn):
        if self.group:
            challenge = hmac.digest(
                hashlib.new(self.hash, self.shared).digest(), challenge, self.hash
            )
        text = challenge + sequence + self.transaction + b"\0" + role + own_nqn + b"\0" + other_nqn
        return hmac.digest(key_of(secret, own_nqn), text, self.hash)

    def _check_reply(self, message):
        length, both_ways, value_bytes, sequence = struct.unpack_from("<BxBxH4s", message, 6)
        require((length, value_bytes) == (self.length, self.value_bytes), "a bad HL or DHVLEN")
        require(len(message) == 16 + 2 * length + value_bytes, "a DH-HMAC-CHAP_Reply's length")
        response, challenge, value = struct.unpack_from(
            f"{length}s{length}s{value_bytes}s", message, 16
        )
        self.shared = self._raise(int.from_bytes(value, "big"))
        host = (self.target.host_secret, self.challenge, self.sequence, b"HostHost", *self.nqns)
        if response != self._response(*host) or (both_ways and not self.target.controller_secret):
            return self._post(FAILURE1, bytes([1, FAILED]))
        proof = b""
        if both_ways:
            require(any(sequence) and challenge != self.challenge, "a bad challenge from the host")
            own = (self.target.controller_secret, challenge, sequence, b"Controller")
            proof = self._response(*own, *reversed(self.nqns))
            self.expected = SUCCESS2
        return self._post(SUCCESS1, struct.pack("<BxB7x", length, both_ways) + proof)

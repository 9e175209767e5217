"""A split virtqueue, from the driver's side."""

import collections
import contextlib
import os
import select
import struct
import threading
import time

from .frontend_memory import USER_BASE, Buffer, whole_pages
from .frontend_protocol import TIMEOUT_S, Disconnected

NEXT, WRITE, INDIRECT = 1, 2, 4
NO_INTERRUPT = NO_NOTIFY = 1

DESCRIPTOR = struct.Struct("<QIHH")


class QueueBroken(Exception):
    """The back end signalled the queue's error eventfd."""


def fence():
    """Orders an earlier store before a later load, as taking a lock does."""
    with threading.Lock():
        pass


def drain_eventfd(fd):
    with contextlib.suppress(BlockingIOError):
        return os.eventfd_read(fd)
    return 0


def link(segments, indexes):
    """The packed descriptors that chain (address, length, flags) segments through `indexes`."""
    following = [*indexes[1:], None]
    return [
        DESCRIPTOR.pack(address, length, flags | (0 if after is None else NEXT), after or 0)
        for (address, length, flags), after in zip(segments, following, strict=True)
    ]


class Request:
    """A chain in flight. `decode` turns the bytes of its writable buffers into its result."""

    def __init__(self, ring, readable, writable, decode):
        self.ring = ring
        self.readable = readable
        self.writable = writable
        self.descriptors = []
        self.table = None
        self.result = None
        self.used_bytes = None
        self.order = None  # its place among this ring's completions
        self._decode = decode

    @property
    def head(self):
        return self.descriptors[0]

    def segments(self):
        return [(*s, 0) for buffer in self.readable for s in buffer.segments] + [
            (*s, WRITE) for buffer in self.writable for s in buffer.segments
        ]

    def finish(self, used_bytes, order):
        self.used_bytes, self.order = used_bytes, order
        self.result = self._decode(b"".join(buffer.read() for buffer in self.writable))
        self.release()

    def release(self):
        for buffer in filter(None, [*self.readable, *self.writable, self.table]):
            buffer.release()

    def done(self):
        self.ring.reap()
        return self.order is not None

    def wait(self, timeout_s=TIMEOUT_S):
        self.ring.wait_until(lambda: self.order is not None, timeout_s)
        return self.result


class Ring:
    """Unless it is `polling`, it waits on the call eventfd alone, so a lost interrupt shows."""

    def __init__(self, memory, index, size, event_idx, polling):
        self.memory = memory
        self.index = index
        self.size = size
        self.event_idx = event_idx
        self.polling = polling
        self.connection = None
        self.desc_address = memory.allocate(16 * size + whole_pages(6 + 2 * size) + 6 + 8 * size)
        self.avail_address = self.desc_address + 16 * size
        self.used_address = whole_pages(self.avail_address + 6 + 2 * size)
        self.avail = memory.words(self.avail_address, 3 + size)  # flags, idx, ring, used_event
        self.used = memory.words(self.used_address, 3 + 4 * size)  # flags, idx, ring, avail_event
        self.kick_fd, self.call_fd, self.error_fd = (
            os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in range(3)
        )
        self.kicks = self._interrupts = 0
        self.outstanding = {}
        self.reset()

    def close(self):
        self.avail.release()
        self.used.release()
        for fd in self.kick_fd, self.call_fd, self.error_fd:
            os.close(fd)

    def reset(self, base=0):
        """Forgets all requests, and counts from `base`. The queue must be stopped."""
        for request in self.outstanding.values():
            request.release()
        self.outstanding = {}
        # The oldest free head is reused first, so that a second completion finds it still free.
        self._free = collections.deque(range(self.size))
        self.base = self.next_avail = self.next_used = base
        self.completions = 0
        self.avail[0] = self.used[0] = 0
        self.avail[1] = self.used[1] = self.used[-1] = base
        drain_eventfd(self.error_fd)
        self.say_when_to_interrupt()

    def addresses(self, logged=False):
        """The payload of a SET_VRING_ADDR."""
        rings = self.desc_address, self.used_address, self.avail_address
        return struct.pack(
            "<II4Q", self.index, logged, *(USER_BASE + at for at in rings), self.used_address
        )

    # ---- Submitting ----

    def write_descriptor(self, index, address, length, flags=0, following=0):
        descriptor = DESCRIPTOR.pack(address, length, flags, following)
        self.memory.write(self.desc_address + 16 * index, descriptor)

    def offer(self, head):
        """Puts any number in the available ring, for publish() to show."""
        self.avail[2 + self.next_avail % self.size] = head
        self.next_avail = (self.next_avail + 1) & 0xFFFF

    def add(self, request, indirect):
        segments = request.segments()
        if indirect:
            table = b"".join(link(segments, range(len(segments))))
            request.table = Buffer(self.memory, table)
            segments = [(*request.table.segments[0], INDIRECT)]
        assert len(segments) <= len(self._free), f"queue {self.index} is full"
        request.descriptors = [self._free.popleft() for _ in segments]
        chain = link(segments, request.descriptors)
        for index, descriptor in zip(request.descriptors, chain, strict=True):
            self.memory.write(self.desc_address + 16 * index, descriptor)
        self.outstanding[request.head] = request
        self.offer(request.head)

    def publish(self):
        """Shows the device all that was offered, and kicks if the device asks for that."""
        old, new = self.avail[1], self.next_avail
        self.avail[1] = new
        fence()
        if self._wants_kick(old, new):
            self.kick()

    def _wants_kick(self, old, new):
        if self.event_idx:
            return (new - self.used[-1] - 1) & 0xFFFF < (new - old) & 0xFFFF
        return not self.used[0] & NO_NOTIFY

    @property
    def armed(self):
        """Whether one more request would need a kick."""
        return self._wants_kick(self.avail[1], self.avail[1] + 1)

    def kick(self):
        self.kicks += 1
        os.eventfd_write(self.kick_fd, 1)

    # ---- Completing ----

    @property
    def used_index(self):
        return self.used[1]

    @property
    def interrupts(self):
        self._interrupts += drain_eventfd(self.call_fd)
        return self._interrupts

    @property
    def broken(self):
        return bool(self._readable([self.error_fd], 0))

    def wait_broken(self):
        assert self._readable([self.error_fd], TIMEOUT_S), f"queue {self.index} reports no error"

    def say_when_to_interrupt(self):
        if self.event_idx:
            self.avail[-1] = (self.next_used + 0x8000 * self.polling) & 0xFFFF
        else:
            self.avail[0] = NO_INTERRUPT * self.polling
        fence()

    def reap(self):
        """Finishes and returns the requests that the device has completed since the last call."""
        finished = []
        while self.next_used != self.used_index:
            entry = self.used_address + 4 + 8 * (self.next_used % self.size)
            head, used_bytes = struct.unpack("<II", self.memory.read(entry, 8))
            assert head in self.outstanding, (
                f"queue {self.index} completed head {head}, which is not in flight"
            )
            request = self.outstanding.pop(head)
            self._free.extend(request.descriptors)
            self.next_used = (self.next_used + 1) & 0xFFFF
            self.completions += 1
            request.finish(used_bytes, self.completions)
            finished.append(request)
            self.say_when_to_interrupt()
        return finished

    @staticmethod
    def _readable(fds, timeout_s):
        watch = select.poll()
        for fd in fds:
            watch.register(fd, select.POLLIN)
        return [fd for fd, _ in watch.poll(max(timeout_s, 0) * 1000)]

    def wait_until(self, condition, timeout_s=TIMEOUT_S):
        deadline = time.monotonic() + timeout_s
        socket_fd = self.connection.socket.fileno()
        ready = []
        while True:
            self.reap()
            if condition():
                return
            if self.error_fd in ready:
                raise QueueBroken(f"queue {self.index}")
            if socket_fd in ready or socket_fd < 0:
                raise Disconnected
            left_s = deadline - time.monotonic()
            fds = [self.call_fd, self.error_fd, socket_fd]
            ready = self._readable(fds, min(left_s, 0.001) if self.polling else left_s)
            self._interrupts += drain_eventfd(self.call_fd)
            if left_s <= 0 or not (ready or self.polling):
                unannounced = (self.used_index - self.next_used) & 0xFFFF
                raise TimeoutError(
                    f"queue {self.index} has {len(self.outstanding)} requests in flight, "
                    f"{unannounced} of them complete with no interrupt"
                )

"""A network between an NVMe/TCP host and any target, which a test can make fail.

with Relay(port.number) as relay:
    daemon.rpc("bdev_nvme_attach_controller", name="a", subnqn=NQN, **relay.address)
    relay.hold_at_write()
    ...
    relay.release()
"""

import contextlib
import socket
import threading

from support.listener import Listener, in_background, reset

CAPSULE, WRITING_OPCODES = 4, (0x01, 0x08, 0x09)
FABRICS, CONNECT = 0x7F, 1


class Link:
    """One connection through the relay."""

    def __init__(self, relay, host):
        self.relay, self.host = relay, host
        self.target = socket.create_connection(("127.0.0.1", relay.target_port))
        self.target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.flowing = threading.Event()
        self.qid = None

    def run(self):
        with self.target:
            answers = in_background(self._carry, self._from_target(), self.host)
            self._carry(self._from_host(), self.target)
            answers.join()

    def _from_target(self):
        while data := self.target.recv(1 << 18):
            yield data

    def _from_host(self):
        with self.host.makefile("rb") as stream:
            while len(pdu := stream.read(8)) == 8:
                pdu += stream.read(int.from_bytes(pdu[4:], "little") - 8)
                if pdu[0] == CAPSULE and len(pdu) >= 72:
                    self._note_command(pdu[8:72])
                yield pdu

    def _note_command(self, command):
        if command[0] == FABRICS and command[4] == CONNECT:
            self.qid = int.from_bytes(command[42:44], "little")
        elif self.qid and command[0] in WRITING_OPCODES:
            self.relay.note_write()

    def _carry(self, pieces, to):
        with contextlib.suppress(OSError):
            for piece in pieces:
                self.flowing.wait()
                to.sendall(piece)
        self.flowing.wait()  # the end of a connection is delayed like its data
        reset(to)


class Relay(Listener):
    def __init__(self, target_port):
        self.target_port = target_port
        self.links = []
        self.holds_write = threading.Event()
        self._lock = threading.RLock()
        self._silent = self._awaits_write = False
        super().__init__(self._link)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        super().close()
        self.cut()
        self.release()

    def _link(self, host):
        with contextlib.suppress(OSError):
            link = Link(self, host)
            with self._lock:
                self.links.append(link)
                if not self._silent:
                    link.flowing.set()
            link.run()

    def note_write(self):
        with self._lock:
            if self._awaits_write:
                self._awaits_write = False
                self.silence()
                self.holds_write.set()

    def cut(self):
        """
        Resets the host's connections, and refuses new ones. If the relay is silent, the target
        learns nothing until release(), and then first gets what was held back.
        """
        self.refuse()
        for link in list(self.links):
            reset(link.host)

    def silence(self):
        """Nothing passes either way, and neither side is told. Nothing is lost."""
        with self._lock:
            self._silent = True
            for link in self.links:
                link.flowing.clear()

    def hold_at_write(self):
        """Falls silent with the next write inside it, and then sets `holds_write`."""
        self.holds_write.clear()
        self._awaits_write = True

    def mend(self):
        """New connections work. What is held back stays so."""
        self._silent = False
        self.listen()

    def release(self):
        """Delivers all that is held back."""
        with self._lock:
            self._silent = False
            for link in self.links:
                link.flowing.set()

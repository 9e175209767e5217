"""A loopback TCP port that stays the test's own, also while it refuses connections."""

import contextlib
import socket
import struct
import threading


def reset(connection):
    """Ends a connection as a failure would, and wakes a thread that reads it."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        connection.shutdown(socket.SHUT_RDWR)


def in_background(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


class Listener:
    """Calls `serve(socket)` on a new thread for each connection, and then closes the socket."""

    def __init__(self, serve, host="127.0.0.1"):
        self.host = host
        self._serve = serve
        self._holder = self._bind(0)
        self.number = self._holder.getsockname()[1]
        self._socket = None
        self.listen()

    def _bind(self, number):
        bound = socket.socket(socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.bind((self.host, number))
        return bound

    def _accept(self, listening):
        with contextlib.suppress(OSError):
            while True:
                in_background(self._serve_and_close, listening.accept()[0])

    def _serve_and_close(self, connection):
        with connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._serve(connection)

    def listen(self):
        if not self._socket:
            self._socket = self._bind(self.number)
            self._socket.listen(64)
            self._acceptor = in_background(self._accept, self._socket)

    def refuse(self):
        if self._socket:
            self._socket.shutdown(socket.SHUT_RDWR)
            self._acceptor.join()
            self._socket.close()
            self._socket = None

    def close(self):
        self.refuse()
        self._holder.close()

    @property
    def address(self):
        """As the daemon's calls take it."""
        family = "IPv6" if ":" in self.host else "IPv4"
        return {"trtype": "TCP", "adrfam": family, "traddr": self.host, "trsvcid": str(self.number)}

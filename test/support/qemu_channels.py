"""The two ways to talk to a test guest: QEMU's monitor, and the shell of qemu_init.sh."""

import json
import re
import socket
import time
from typing import NamedTuple


class GuestError(AssertionError):
    pass


class GuestTimeout(GuestError):
    pass


class Result(NamedTuple):
    status: int
    output: str  # standard output and standard error together


class Channel:
    """A socket pair. QEMU inherits one end, so there is no path and nothing to wait for."""

    def __init__(self, on_timeout):
        self.on_timeout = on_timeout
        self.socket, self.qemu_end = socket.socketpair()
        self.received = b""

    def close(self):
        self.socket.close()
        self.qemu_end.close()

    def send_line(self, line):
        try:
            self.socket.sendall(line.encode() + b"\n")
        except ConnectionError:
            raise GuestError(f"QEMU exited before {line}") from None

    def expect(self, pattern, timeout, what):
        """Waits for `pattern`, and drops all up to its end."""
        deadline = time.monotonic() + timeout
        while not (match := re.search(pattern, self.received, re.DOTALL)):
            self.socket.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                data = self.socket.recv(1 << 20)
            except TimeoutError:
                self.on_timeout()
                raise GuestTimeout(f"waited {timeout} s for {what}") from None
            except ConnectionError:
                data = b""
            if not data:
                raise GuestError(f"QEMU exited during the wait for {what}")
            self.received += data
        self.received = self.received[match.end() :]
        return match


class Monitor(Channel):
    def __init__(self, on_timeout):
        super().__init__(on_timeout)
        self.events = []
        self.commands_sent = 0

    def next_message(self, timeout, what):
        message = json.loads(self.expect(rb"[^\n]*\n", timeout, what)[0])
        if "event" in message:
            self.events.append(message)
        return message

    def execute(self, command, arguments, timeout):
        self.commands_sent += 1
        number = self.commands_sent
        self.send_line(json.dumps({"execute": command, "arguments": arguments, "id": number}))
        while True:
            message = self.next_message(timeout, f"the monitor's answer to {command}")
            if message.get("id") != number:  # an event, or the answer to one that timed out
                continue
            if "error" in message:
                raise GuestError(f"{command}: {message['error']['desc']}")
            return message["return"]

    def wait_event(self, name, timeout):
        while not (matches := [event for event in self.events if event["event"] == name]):
            self.next_message(timeout, f"the event {name}")
        self.events.remove(matches[0])
        return matches[0].get("data")


class Shell(Channel):
    def __init__(self, on_timeout):
        super().__init__(on_timeout)
        self.commands_sent = 0

    def wait_ready(self, timeout):
        self.expect(rb"\n@ready\n", timeout, "the guest to boot")

    def send(self, command):
        self.commands_sent += 1
        escaped = command.replace("\\", "\\\\").replace("\n", "\\n")
        self.send_line(f"{self.commands_sent} {escaped}")
        return self.commands_sent

    def receive(self, number, timeout, what):
        match = self.expect(rb"@begin %d\n(.*)@end %d (\d+)\n" % (number, number), timeout, what)
        return Result(int(match[2]), match[1].decode(errors="replace"))

    def run(self, command, timeout, what):
        number = self.send(command)
        try:
            return self.receive(number, timeout, what)
        except GuestTimeout as error:
            report = self.send(f"cat /run/output.{number}; dmesg | tail -n 20")
            so_far = self.receive(report, 20, f"a sign of life, having {error}").output
            raise GuestTimeout(f"{error}. Its output and the kernel's:\n{so_far}") from None

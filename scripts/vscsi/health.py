"""Drives' health logs, read so that a drive that hangs holds nobody up."""

import threading
import time

from .client import Client, Failure, Json

FRESH_S = 10  # a drive is asked no more often
STALE_S = 60  # and an older answer is not shown
REPLY_TIMEOUT_S = 3600  # giving up would not end the call in the daemon


class HealthReader:
    """Each drive has at most one question outstanding, on a thread of its own."""

    def __init__(self, socket: str | None) -> None:
        self.socket = socket
        self.askers: dict[str, threading.Thread] = {}
        self.answers: dict[str, tuple[float, Json | None]] = {}  # when, and what

    def _ask(self, drive: str) -> None:
        try:
            client = Client(self.socket, REPLY_TIMEOUT_S)
            log = client.call("bdev_nvme_get_controller_health_info", {"name": drive})
        except Failure:
            log = None
        self.answers[drive] = time.monotonic(), log

    def _is_younger(self, drive: str, seconds: float) -> bool:
        return drive in self.answers and time.monotonic() - self.answers[drive][0] < seconds

    def _is_due(self, drive: str) -> bool:
        asker = self.askers.get(drive)
        return not (asker and asker.is_alive()) and not self._is_younger(drive, FRESH_S)

    def read(self, drives: list[str], patience_s: float) -> dict[str, Json]:
        """The logs of those that have answered. Only a new question is waited for."""
        deadline = time.monotonic() + patience_s
        due = list(filter(self._is_due, drives))
        for drive in due:
            self.askers[drive] = threading.Thread(target=self._ask, args=[drive], daemon=True)
            self.askers[drive].start()
        for drive in due:
            self.askers[drive].join(max(deadline - time.monotonic(), 0))
        recent = (drive for drive in drives if self._is_younger(drive, STALE_S))
        return {drive: log for drive in recent if (log := self.answers[drive][1])}

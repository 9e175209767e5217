"""Runs vscsi-perf."""

import json
import signal
import subprocess

from .daemon import BIN, PATIENCE_S


class PerfFailed(Exception):
    pass


class Perf:
    """A run in the background. The `with` block begins when the measurement does."""

    def __init__(self, *arguments):
        command = [str(part) for part in (BIN / "vscsi-perf", "--json", *arguments)]
        self.process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    def __enter__(self):
        first_line = self.process.stderr.readline()
        if "measuring" not in first_line:
            raise PerfFailed(first_line + self.process.communicate()[1])
        return self

    def __exit__(self, *_):
        if self.process.returncode is None:
            self.process.kill()
            self.process.communicate()

    def wait(self, timeout_s=None):
        """Returns the report."""
        report, errors = self.process.communicate(timeout=timeout_s)
        if self.process.returncode:
            raise PerfFailed(f"exit status {self.process.returncode}: {errors}")
        return json.loads(report)

    def check(self):
        """Raises if it has ended."""
        if self.process.poll() is not None:
            raise PerfFailed(f"it ended early: {self.wait()}")

    def finish(self):
        """Ends the measurement, and returns the report."""
        self.process.send_signal(signal.SIGINT)
        return self.wait(PATIENCE_S)


def run_perf(*arguments):
    with Perf(*arguments) as perf:
        return perf.wait()


def verified_load(*arguments):
    """Checked reads and writes until finish(), from a thread that leaves the cores to others."""
    return Perf(
        *("--time", 0, "--warmup", 0, "--completion", "sleep", "--timeout", PATIENCE_S),
        *("--span", "1m", "--prefill", "--verify", "--writes", 50),
        *arguments,
    )

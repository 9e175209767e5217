"""Watches a daemon's system calls, or kills it at one."""

import contextlib
import subprocess

from .daemon import PATIENCE_S


@contextlib.contextmanager
def traced(daemon, *options):
    """Yields strace, attached to every thread. Its output is in `daemon.dir / "trace"`."""
    command = ["strace", "-f", "-o", daemon.dir / "trace", "-p", daemon.pid, *options]
    with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as strace:
        try:
            line = strace.stderr.readline()
            assert "attached" in line, line
            yield strace
        finally:
            strace.terminate()


@contextlib.contextmanager
def killed_at(daemon, syscall, path=None):
    """The block must lead the daemon to that call, on `path` if given. It dies before making it."""
    only = ["-P", path] if path else []
    with traced(daemon, f"-etrace={syscall}", f"-einject={syscall}:signal=KILL", *only) as strace:
        yield
        strace.wait(PATIENCE_S)
    daemon.kill()

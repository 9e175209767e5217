"""Runs vscsi-top in a terminal, the exporter, and promtool."""

import contextlib
import os
import re
import subprocess
import sys
import time

from .daemon import ROOT, wait_until
from .qemu_packages import cached, output_of

TOP, EXPORTER = ROOT / "scripts/top.py", ROOT / "scripts/exporter.py"


class Terminal:
    """A tmux server of its own that runs one command, and keeps its screen when that ends."""

    def __init__(self, folder, *command):
        self._tmux = "tmux", "-u", "-f", os.devnull, "-S", folder / "tmux"
        report = 'LC_ALL=C.UTF-8 "$@"; echo "exit status $?"; read -r _'
        self._run("new-session", "-d", "-x", 80, "-y", 24, "sh", "-c", report, "sh", *command)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._run("kill-server")

    def _run(self, *words):
        command = list(map(str, [*self._tmux, *words]))
        return subprocess.check_output(command, encoding="utf-8")

    def screen(self):
        time.sleep(0.03)  # each look costs a process
        return self._run("capture-pane", "-p")

    def press(self, *keys):
        self._run("send-keys", *keys)

    def resize(self, width, height):
        self._run("resize-window", "-x", width, "-y", height)

    def wait_for(self, pattern):
        """Returns the match. ^ and $ are those of a line."""
        try:
            return wait_until(lambda: re.search(pattern, self.screen(), re.MULTILINE), pattern)
        except TimeoutError:
            print(self.screen())
            raise


@contextlib.contextmanager
def exporter(daemon):
    """Gives its URL."""
    command = [sys.executable, EXPORTER, "-s", daemon.rpc_socket, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process.stderr.readline().split()[-1]
        finally:
            process.kill()


def fetch_promtool(root):
    """Unpacked, as installing Prometheus would start it. Debian 13 has a package of its own."""
    separate = output_of("apt-cache", "search", "--names-only", "^promtool$")
    output_of("apt-get", "download", "promtool" if separate else "prometheus", cwd=root)
    (package,) = root.glob("*.deb")
    output_of("dpkg-deb", "--extract", package, root)
    package.unlink()


def check_with_promtool(metrics):
    promtool = cached("promtool", fetch_promtool) / "usr/bin/promtool"
    output_of(promtool, "check", "metrics", input=metrics)

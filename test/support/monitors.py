"""Runs vscsi-top in a terminal, the exporter, and promtool."""

import contextlib
import os
import re
import subprocess
import sys
import time
import urllib.request

from .daemon import PATIENCE_S, ROOT, wait_until
from .qemu_packages import cached, output_of

TOP, EXPORTER = ROOT / "scripts/top.py", ROOT / "scripts/exporter.py"


def run(program, *arguments):
    command = [sys.executable, program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def top(daemon, *flags):
    """One report, as plain text."""
    done = run(TOP, "-s", daemon.rpc_socket, "-d", 0.2, *flags)
    assert done.returncode == 0, done.stderr
    return done.stdout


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
def exporter_process(daemon, *flags):
    """Gives the process and its URL."""
    command = [sys.executable, EXPORTER, "-s", daemon.rpc_socket, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process, process.stderr.readline().split()[-1]
        finally:
            process.kill()


@contextlib.contextmanager
def exporter(daemon, *flags):
    with exporter_process(daemon, *flags) as (_, url):
        yield url


def get(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, headers=headers), timeout=PATIENCE_S) as reply:
        return reply.read()


def scrape(url):
    return get(url).decode()


def series(text, name, **labels):
    """Those with these labels, as Prometheus's own library reads them."""
    # Not above, as the benchmarks use this module with the system's Python.
    from prometheus_client.parser import text_string_to_metric_families

    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return [s for s in samples if s.name == name and s.labels.items() >= labels.items()]


def value(text, name, **labels):
    found = series(text, name, **labels)
    assert found, f"there is no {name} with {labels}"
    return sum(sample.value for sample in found)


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

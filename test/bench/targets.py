"""The daemons that race."""

import contextlib
import signal

from support.daemon import RPC_PY, Daemon

# Core locks would keep two of its programs apart, and a killed one leaves its trace file behind.
SPDK_FLAGS = "--disable-cpumask-locks", "--num-trace-entries", 0


def spdk_environment(daemon):
    """So that DPDK's files go with the daemon's folder."""
    return daemon.env | {"RUNTIME_DIRECTORY": str(daemon.dir)}


class Ours:
    """With its default options."""

    client = RPC_PY

    def __init__(self, cores, program=None):
        self.cores = cores
        self.program = program
        self._kept = contextlib.ExitStack()
        self._kept_key = self._kept_daemon = None

    def mask(self, reactors):
        return hex(sum(1 << core for core in self.cores[:reactors]))

    def daemon(self, layout, reactors=1):
        return Daemon(config=layout.config(), mask=self.mask(reactors), program=self.program)

    @contextlib.contextmanager
    def kept(self, key, start):
        """
        The daemon that the context manager `start` gives, or the last one if its `key` was the
        same. Between uses it is stopped with SIGSTOP, as it may spin.
        """
        if key != self._kept_key:
            self.end_kept()
            self._kept_daemon = self._kept.enter_context(start)
            self._kept.callback(self._kept_daemon.process.send_signal, signal.SIGCONT)
            self._kept_key = key
        self._kept_daemon.process.send_signal(signal.SIGCONT)
        try:
            yield self._kept_daemon
        except BaseException:
            self.end_kept()
            raise
        self._kept_daemon.process.send_signal(signal.SIGSTOP)

    def end_kept(self):
        self._kept_key = None
        self._kept.close()


class PeerDaemon(Daemon):
    def spawn(self):
        self.env = spdk_environment(self)
        super().spawn()

    def stop(self):
        """How it ends is no part of the race."""
        self.kill()


class Peer(Ours):
    """At its best: on hugepages, and with buffer pools that last for all its controllers."""

    def __init__(self, cores, program, client, huge_dir):
        super().__init__(cores, program.resolve())
        self.client = client
        self.flags = *SPDK_FLAGS, "--huge-dir", huge_dir, "--huge-unlink"

    def daemon(self, layout, reactors=1):
        config = layout.config(ours=False)
        if (count := len(layout.controllers)) > 16:
            pools = {"small_pool_count": 8192 + 384 * count, "large_pool_count": 1024 + 48 * count}
            call = {"method": "iobuf_set_options", "params": pools}
            config["subsystems"].insert(0, {"subsystem": "iobuf", "config": [call]})
        drives = [f"--pci-allowed={address}" for address in layout.drives] or ["--no-pci"]
        if layout.simulated:
            drives.append("--iova-mode=va")
        return PeerDaemon(
            *self.flags, *drives, config=config, mask=self.mask(reactors), program=self.program
        )

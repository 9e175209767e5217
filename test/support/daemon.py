"""Starts a daemon in a folder of its own, talks to it, and checks that it ends well."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("VSCSI_BIN", ROOT / "build/bin")).resolve()
RPC_PY = ROOT / "scripts/rpc.py"
PATIENCE_S = 120
SANITIZER_REPORT = re.compile(r"(ERROR|WARNING|SUMMARY): \w+Sanitizer|runtime error:")


def wait_until(condition, what="the condition", timeout=PATIENCE_S):
    """Returns the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.005)
    return value


@contextlib.contextmanager
def frozen(process):
    """What is sent to it meanwhile waits in its sockets."""
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def cpu_mask(reactors):
    """The first cores that this process may use, as a hex mask."""
    return hex(sum(1 << cpu for cpu in sorted(os.sched_getaffinity(0))[:reactors]))


class RpcError(Exception):
    def __init__(self, method, error):
        super().__init__(f"{method}: {error['message']}")
        self.code = error["code"]
        self.message = error["message"]


class Connection:
    """One connection to an RPC socket. Every reply ends with a line break."""

    def __init__(self, path, timeout=PATIENCE_S):
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.connect(str(path))
        except OSError:
            self.socket.close()
            raise
        self.socket.settimeout(timeout)
        self.replies = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.replies.close()
        self.socket.close()

    def send(self, message):
        self.socket.sendall(message if isinstance(message, bytes) else json.dumps(message).encode())

    def receive(self):
        line = self.replies.readline()
        if not line:
            raise ConnectionError("the daemon closed the connection")
        return json.loads(line)

    def start(self, method, /, **params):
        """Sends a call, and does not wait for its reply."""
        request = {"jsonrpc": "2.0", "id": 1, "method": method}
        self.send(request | {"params": params} if params else request)

    def call(self, method, /, **params):
        self.start(method, **params)
        reply = self.receive()
        if "error" in reply:
            raise RpcError(method, reply["error"])
        return reply["result"]


class Daemon:
    """
    `with Daemon("--always-poll") as daemon: daemon.rpc("bdev_get_bdevs")`

    `config` is a configuration (a dict, a path, or a list of `(method, params)`) to start from.
    `program` may be any daemon that takes SPDK's flags. `mask` overrides `reactors`. `prefix` goes
    before the command, and must exec it. Leaving the `with` block calls close().
    """

    def __init__(
        self, *flags, config=None, reactors=2, mask=None, program=None, prefix=(), env=None
    ):
        # Not pytest's tmp_path: a socket's path must fit in 107 bytes.
        self.dir = Path(tempfile.mkdtemp(prefix="vscsi."))
        self.rpc_socket = self.dir / "rpc.sock"
        self.state_dir = self.dir / "state"
        self.log_path = self.dir / "log"
        self.program = program or BIN / "vscsid"
        self.prefix = list(prefix)
        self.flags = list(flags)
        self.mask = mask or cpu_mask(reactors)
        self.base_flags = ["-m", self.mask, "-r", self.rpc_socket, "-S", self.dir]
        self.config = config
        self.env = {
            **os.environ,
            **dict.fromkeys(["HOME", "TMPDIR", "XDG_RUNTIME_DIR"], str(self.dir)),
            "STATE_DIRECTORY": str(self.state_dir),
            "TSAN_OPTIONS": f"suppressions={ROOT}/test/support/tsan.supp",
            **(env or {}),
        }
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    @property
    def pid(self):
        return self.process.pid

    def socket(self, controller):
        """The path of a controller's vhost-user socket."""
        return self.dir / controller

    def log(self):
        """All that it has logged, over every restart."""
        wait_until(lambda: not self._is_copying_log(), "the log")
        return self.log_path.read_text(errors="replace") if self.log_path.exists() else ""

    def _is_copying_log(self):
        """Lines reach the file through a thread, which sleeps only when it has none left."""
        for stat in Path(f"/proc/{self.pid}/task").glob("*/stat") if self.process else ():
            with contextlib.suppress(OSError):  # it has ended
                if state := re.search(r" \(log\) (.)", stat.read_text()):
                    return state[1] in "RD"
        return False

    def _config_flags(self):
        config = self.config
        if isinstance(config, list):
            calls = [{"method": method, "params": params} for method, params in config]
            config = {"subsystems": [{"subsystem": "bdev", "config": calls}]}
        if isinstance(config, dict):
            (self.dir / "config.json").write_text(json.dumps(config))
            config = self.dir / "config.json"
        return ["-c", config] if config else []

    def spawn(self):
        """Starts it, and does not wait."""
        command = [*self.prefix, self.program, *self.base_flags, *self._config_flags(), *self.flags]
        with self.log_path.open("ab") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.dir,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def _answers(self):
        if self.process.poll() is not None:
            status = self.wait()
            raise RuntimeError(f"the daemon exited with {status} as it started:\n{self.log()}")
        try:
            return self.rpc("framework_wait_init")
        except (FileNotFoundError, ConnectionError):
            return False

    def start(self):
        """Starts it, and waits until its configuration is loaded."""
        self.spawn()
        wait_until(self._answers, "the daemon to start")
        return self

    def wait(self):
        """Waits for it to end, and returns its exit status."""
        process, self.process = self.process, None
        try:
            return process.wait(PATIENCE_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
            raise AssertionError(f"the daemon did not exit:\n{self.log()}") from None

    def refusal(self):
        """Starts it, expecting it to refuse to run. Returns what it has printed."""
        self.spawn()
        status = self.wait()
        assert status in (1, 2), f"the daemon exited with {status}:\n{self.log()}"
        return self.log()

    def stop(self, expect=0):
        self.process.send_signal(signal.SIGTERM)
        status = self.wait()
        assert status == expect, f"the daemon exited with {status}:\n{self.log()}"

    def kill(self):
        self.process.kill()
        status = self.wait()
        assert status == -signal.SIGKILL, f"the daemon had exited with {status}:\n{self.log()}"

    def restart(self, kill=False):
        """Ends it and starts it again, with the configuration that it has now."""
        if "--keep-config" not in self.flags:
            self.config = self.save_config()
        self.kill() if kill else self.stop()
        self.start()

    def close(self):
        """Stops it if it runs, requires a clean exit and no sanitizer report, and tidies up."""
        try:
            if self.process:
                self.stop()
            assert not SANITIZER_REPORT.search(self.log()), self.log()
        finally:
            shutil.rmtree(self.dir)

    def connect(self, timeout=PATIENCE_S):
        return Connection(self.rpc_socket, timeout)

    def rpc(self, method, /, **params):
        """Returns the result or raises RpcError. Any thread may call it."""
        with self.connect() as connection:
            return connection.call(method, **params)

    def error(self, method, /, **params):
        """Returns the RpcError of a call that must fail."""
        try:
            result = self.rpc(method, **params)
        except RpcError as error:
            return error
        raise AssertionError(f"{method} succeeded with {result}")

    def cli(self, *args, stdin="", check=True):
        """Runs rpc.py, and returns the finished process."""
        command = [sys.executable, RPC_PY, "-s", self.rpc_socket, *args]
        done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def save_config(self):
        return self.rpc("framework_save_config")

    def bdevs(self):
        """The listing of each block device, by name."""
        return {bdev["name"]: bdev for bdev in self.rpc("bdev_get_bdevs")}

    def image(self, name, mib=16):
        """Makes or resizes a sparse file in the daemon's folder, and returns its path."""
        with (self.dir / name).open("ab") as file:
            file.truncate(mib << 20)
        return str(self.dir / name)

    def malloc(self, name, mib=16, block_size=512, **params):
        """Makes a RAM disk."""
        blocks = (mib << 20) // block_size
        return self.rpc(
            "bdev_malloc_create", name=name, num_blocks=blocks, block_size=block_size, **params
        )

    def controller(self, name, *bdevs, **params):
        """Makes a SCSI controller with these disks as targets 0 and on. Returns its socket."""
        self.rpc("vhost_create_scsi_controller", ctrlr=name, **params)
        for target, bdev in enumerate(bdevs):
            self.rpc(
                "vhost_scsi_controller_add_target",
                ctrlr=name,
                scsi_target_num=target,
                bdev_name=bdev,
            )
        return self.socket(name)

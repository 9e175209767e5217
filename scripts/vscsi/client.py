"""Calls to the daemon, over its RPC socket."""

import json
import os
import socket
import stat
import sys
import time
from typing import Any

Json = dict[str, Any]

RETRY_S = 0.2
SERVICE_FOLDER = "/run/vscsid"  # only root can make it


class Failure(Exception):
    """A sentence for the user."""


def default_socket() -> str:
    """This user's own daemon, if its folder is private, or else the system's service."""
    if named := os.environ.get("VSCSI_RPC_SOCKET"):
        return named
    runtime, temporary = (os.environ.get(name, "") for name in ("XDG_RUNTIME_DIR", "TMPDIR"))
    folders = [f"{runtime}/vscsid"] if os.path.isabs(runtime) else []
    folders.append(f"{temporary if os.path.isabs(temporary) else '/tmp'}/vscsid-{os.geteuid()}")
    for folder in folders:
        if os.path.exists(f"{folder}/rpc.sock"):
            status = os.lstat(folder)
            if status.st_uid == os.geteuid() and stat.filemode(status.st_mode) == "drwx------":
                return f"{folder}/rpc.sock"
            raise OSError(f"{folder} is not a private folder of this user's")
    if os.path.isdir(SERVICE_FOLDER):
        return f"{SERVICE_FOLDER}/rpc.sock"
    raise FileNotFoundError(f"there is no rpc.sock in a private folder at {' or '.join(folders)}")


def cure_for(error: OSError, path: str | None) -> str:
    if isinstance(error, PermissionError):
        return "Only the daemon's user and root may. Use sudo."
    if path and os.path.dirname(path) == SERVICE_FOLDER:
        return "'systemctl status vscsid' says why the service is not running."
    return "Start vscsid as this user, or name its RPC socket with -s."


def result_of(reply: Json | None) -> Any:
    if reply is None:
        raise Failure("The daemon hung up without a reply. See its log.")
    if "error" in reply:
        raise Failure(f"{reply['error']['message']} (error {reply['error']['code']})")
    return reply["result"]


class Client:
    def __init__(
        self,
        path: str | None = None,
        timeout_s: float = 60,
        retries: int = 0,
        verbose: bool = False,
    ) -> None:
        self.path = path
        self.timeout_s = timeout_s
        self.retries = retries
        self.verbose = verbose
        self.last_id = 0

    def connect(self) -> socket.socket:
        retries = self.retries
        while True:
            connection = socket.socket(socket.AF_UNIX)
            connection.settimeout(self.timeout_s)
            path = self.path
            try:
                connection.connect(path := path or default_socket())
                return connection
            except OSError as error:
                connection.close()
                if retries <= 0:
                    raise Failure(
                        f"Cannot connect to {path or 'the daemon'}: {error.strerror or error}. "
                        + cure_for(error, path)
                    ) from None
            retries -= 1
            time.sleep(RETRY_S)

    def exchange(self, request: Json | list[Json]) -> bytes:
        """A connection for each call, as piped commands may come hours apart."""
        with self.connect() as connection, connection.makefile("rb") as replies:
            try:
                try:
                    connection.sendall(json.dumps(request).encode())
                except ConnectionError:
                    return replies.readline()  # it was refused part way, with a reason
                return replies.readline()
            except ConnectionError:
                return b""
            except TimeoutError:
                raise Failure(
                    f"No reply in {self.timeout_s:g} s. The call may yet take effect. "
                    "Wait longer with -t."
                ) from None

    def request(self, method: str, params: Json | None) -> Json:
        self.last_id += 1
        request = {"jsonrpc": "2.0", "id": self.last_id, "method": method}
        return request | {"params": params} if params else request

    def ask(self, request: Json | list[Json]) -> Any:
        """The reply, or None if the daemon hung up."""
        if self.verbose:
            print("request:", json.dumps(request), file=sys.stderr)
        line = self.exchange(request).decode(errors="replace")
        if self.verbose:
            print("response:", line.strip(), file=sys.stderr)
        try:
            return json.loads(line)
        except ValueError:
            return None

    def call(self, method: str, params: Json | None = None) -> Any:
        reply = self.ask(self.request(method, params))
        return True if reply is None and method == "spdk_kill_instance" else result_of(reply)

    def call_batch(self, calls: list[tuple[str, Json]]) -> list[Any]:
        """Every call is made, even after one has failed."""
        replies = self.ask([self.request(*call) for call in calls])
        return [result_of(reply) for reply in (replies if isinstance(replies, list) else [replies])]


class DryRun(Client):
    def call(self, method: str, params: Json | None = None) -> Any:
        print("Request:\n" + json.dumps({"method": method, "params": params or {}}, indent=2))

    def call_batch(self, calls: list[tuple[str, Json]]) -> list[Any]:
        return [self.call(*call) for call in calls]

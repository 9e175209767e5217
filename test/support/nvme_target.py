"""A strict model of an NVMe/TCP target: one subsystem, with any number of ports.

with Target(capsule_data_bytes=0) as target:
    namespace, port = target.add_namespace(), target.add_port()
    daemon.rpc("bdev_nvme_attach_controller", name="a", subnqn=target.nqn, **port.address)

Leaving the block fails if a host has broken a rule of the protocol. Each port offers discovery too.
"""

import collections
import dataclasses
import itertools
import struct
import threading
import traceback
import uuid
from collections.abc import Callable

from support import nvme_target_controller as nvme
from support.listener import Listener, in_background
from support.nvme_target_auth import Authentication
from support.nvme_target_namespace import Namespace
from support.nvme_target_wire import FABRICS, Connection, require

PROPERTY_SET, CONNECT, PROPERTY_GET, AUTH_SEND, AUTH_RECEIVE = 0, 1, 4, 5, 6
CONNECT_INVALID_PARAMETERS, CONNECT_INVALID_HOST = nvme.DNR | 0x182, nvme.DNR | 0x184
NEEDS_AUTHENTICATION = 1 << 17


def text_of(field):
    text, end, rest = field.partition(b"\0")
    require(end and not any(rest) and len(text) <= 223, f"a badly ended NQN: {field!r}")
    require(text.startswith(b"nqn."), f"{text!r} is no NQN")
    return text.decode()


class Port(Listener):
    """`executed` counts its I/O commands by opcode."""

    def __init__(self, target, host, ana_state):
        self.target = target
        self.ana_states = collections.defaultdict(lambda: ana_state)
        self.connections = set()
        self.executed = collections.Counter()
        super().__init__(self._serve_queue, host)

    def _serve_queue(self, socket):
        connection = Connection(self, socket)
        self.connections.add(connection)
        try:
            connection.serve()
        except Exception:
            self.target.violations.append(traceback.format_exc())
        with self.target.lock:
            connection.close()
            self.connections.remove(connection)
            if connection.qid == 0:
                connection.controller.disconnect()

    def set_ana(self, state, group=1, announce=True):
        with self.target.lock:
            self.ana_states[group] = state
            self.target.announce(nvme.ANA_LOG, ports=[self] if announce else [])

    def drop_connections(self):
        with self.target.lock:
            for connection in list(self.connections):
                connection.close()

    def fail(self):
        """Until listen()."""
        self.refuse()
        self.drop_connections()


@dataclasses.dataclass
class Fault:
    opcode: int
    action: Callable
    count: float
    admin: bool
    port: Port | None

    def applies_to(self, command):
        queue = command.connection
        is_wanted = (self.opcode, self.admin) == (command.opcode, not queue.qid)
        return self.count > 0 and is_wanted and self.port in (None, queue.port)


@dataclasses.dataclass(eq=False)
class Target:
    """Any of these settings may change while it runs."""

    nqn: str = "nqn.2016-06.io.vscsid:model"
    model: str = "vscsid model target"
    serial: str = "MODEL1"
    multi_controller: bool = True
    reports_ana: bool = True
    write_cache: bool = True
    honours_fua: bool = True
    optional_commands: int = 4 | 8 | 32  # Dataset Management, Write Zeroes and reservations
    traffic_keeps_alive: bool = False
    times_out: bool = True  # whether a controller stops when its keep-alive is overdue
    quiesce_ms: int = 50
    io_queues: int = 8
    queue_entries: int = 128
    max_transfer_bytes: int = 128 << 10
    capsule_data_bytes: int = 4096
    max_h2c_bytes: int = 16 << 10
    r2t_bytes: int = 48 << 10  # the most that one R2T asks for
    c2h_bytes: int = 24 << 10
    data_alignment: int = 4
    grants_digests: bool = True
    allowed_hosts: list | None = None
    host_secret: str | None = None  # with one, hosts must authenticate
    controller_secret: str | None = None
    auth_hash: int = 1
    auth_group: int = 1
    tamper: Callable = bytes  # sees each PDU after the ICResp, and returns what to send instead

    def __post_init__(self):
        self.lock = threading.RLock()
        self.ports, self.namespaces, self.controllers = [], {}, []
        self.advertised = []  # (NQN, address) in the discovery log
        self.violations, self.faults = [], []
        self.terminations = []  # the status of each H2CTermReq
        self.changes, self.power_cycles = 1, 1
        self._controller_ids = itertools.count(1)
        self._closed = threading.Event()
        in_background(self._watch_keep_alives)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._closed.set()
        for port in self.ports:
            port.close()
            port.drop_connections()
        assert not self.violations, "\n".join(self.violations)

    def _watch_keep_alives(self):
        while not self._closed.wait(0.05):
            with self.lock:
                for controller in self.controllers:
                    controller.check_keep_alive()

    # ---- What a test does to it ----

    def add_port(self, host="127.0.0.1", ana=nvme.OPTIMIZED):
        self.ports.append(Port(self, host, ana))
        return self.ports[-1]

    def add_namespace(self, nsid=None, **options):
        with self.lock:
            added = self.namespaces[nsid or len(self.namespaces) + 1] = Namespace(**options)
            self.announce(nvme.NAMESPACE_LOG)
        return added

    def remove_namespace(self, nsid):
        with self.lock:
            del self.namespaces[nsid]
            self.announce(nvme.NAMESPACE_LOG)

    def advertise(self, *listeners, nqn=None):
        """Sets the whole discovery log."""
        with self.lock:
            self.advertised = [(nqn or self.nqn, each.address) for each in listeners]
            self.announce(nvme.DISCOVERY_LOG)

    def announce(self, log, ports=None):
        with self.lock:
            self.changes += 1
            for controller in self.live_controllers(discovery=log == nvme.DISCOVERY_LOG):
                if ports is None or controller.port in ports:
                    controller.notify(log)

    def live_controllers(self, discovery=False):
        return [c for c in self.controllers if c.is_ready and c.is_discovery == discovery]

    def cut_power(self):
        """It loses its cache and its controllers, and is back at once."""
        with self.lock:
            for controller in self.controllers:
                controller.disconnect()
            for namespace in self.namespaces.values():
                namespace.cached.clear()
                if namespace.reservations:
                    namespace.reservations.lose_power()
            self.power_cycles += 1
            self._controller_ids = itertools.count(1)

    def inject(self, opcode, action, count=1, admin=False, port=None):
        """
        The next such commands fail with the status `action`. Or they go to `action(command)`, which
        may keep one unanswered, give it to resume(), or send anything on its `connection`.
        """
        act = action if callable(action) else lambda command: command.answer(action)
        self.faults.append(Fault(opcode, act, count, admin, port))
        return self.faults[-1]

    # ---- Commands ----

    def execute(self, command):
        fault = next((each for each in self.faults if each.applies_to(command)), None)
        if fault:
            fault.count -= 1
            fault.action(command)
        else:
            self.resume(command)

    def resume(self, command):
        queue = command.connection
        with self.lock:
            if command.opcode == FABRICS and command.entry[4] == CONNECT:
                return self._connect(queue, command)
            require(queue.controller, "a command before Connect")
            if command.opcode == FABRICS and command.entry[4] in (AUTH_SEND, AUTH_RECEIVE):
                return self._authenticate(queue, command)
            trusted = not queue.authentication or queue.authentication.succeeded
            require(trusted, "a command before authentication has succeeded")
            if command.opcode == FABRICS:
                return self._access_property(queue, command)
            if queue.qid:
                return queue.controller.execute_io(command)
            return queue.controller.execute_admin(command)

    def _access_property(self, queue, command):
        require(queue.qid == 0, "a property is used on an I/O queue")
        require(command.entry[4] in (PROPERTY_GET, PROPERTY_SET), "an unknown fabrics command")
        if command.entry[4] == PROPERTY_GET:
            queue.controller.get_property(command)
        else:
            queue.controller.set_property(command)

    def _authenticate(self, queue, command):
        require(queue.authentication, "authentication that Connect did not ask for")
        require(command.entry[41:44] == b"\1\1\xe9", "the security protocol is not NVMe's")
        require(command.dwords[11] == command.length, "an authentication length and SGL differ")
        if command.entry[4] == AUTH_SEND:
            queue.authentication.send(command.data)
            return command.answer()
        message = queue.authentication.receive()
        require(len(message) <= command.length, "no room for the authentication message")
        return command.answer(data=message.ljust(command.length, b"\0"))

    def _connect(self, queue, command):
        record_format, qid, last_entry, keep_alive_ms = struct.unpack_from(
            "<HHH2xI", command.entry, 40
        )
        require(not queue.controller, "a second Connect")
        require(record_format == 0 and len(command.data) == 1024, "Connect's format or length")
        require(0 < last_entry < (self.queue_entries if qid else 4096), f"SQSIZE is {last_entry}")
        require(qid or last_entry >= 31, "an admin queue of fewer than 32 entries")
        host_id, number, nqn, host_nqn = struct.unpack_from("<16sH238x256s256s", command.data)
        nqn, host_nqn, host_id = text_of(nqn), text_of(host_nqn), uuid.UUID(bytes=host_id)
        require(host_id.int, "the host identifier is zero")
        if nqn not in (self.nqn, nvme.DISCOVERY_NQN):
            return command.answer(CONNECT_INVALID_PARAMETERS, 1 << 16 | 256)
        if self.allowed_hosts is not None and host_nqn not in self.allowed_hosts:
            return command.answer(CONNECT_INVALID_HOST)
        if qid:
            controller = self._join(queue, qid, number, (nqn, host_nqn, host_id))
        else:
            require(number == 0xFFFF, "a static controller is asked for")
            require(keep_alive_ms or nqn == nvme.DISCOVERY_NQN, "TCP needs a keep-alive timer")
            number = next(self._controller_ids)
            controller = nvme.Controller(queue.port, number, nqn, host_nqn, host_id, keep_alive_ms)
            self.controllers.append(controller)
        if not controller:
            return command.answer(CONNECT_INVALID_PARAMETERS, 1 << 16 | 16)
        controller.queues[qid] = queue
        queue.controller, queue.qid, queue.entries = controller, qid, last_entry + 1
        if self.host_secret and not controller.is_discovery:
            queue.authentication = Authentication(self, host_nqn, nqn)
        return command.answer(result=number | (NEEDS_AUTHENTICATION if queue.authentication else 0))

    def _join(self, queue, qid, number, names):
        """The controller of a new I/O queue, or None if it has stopped."""
        controller = next((each for each in self.controllers[::-1] if each.id == number), None)
        require(controller and controller.port is queue.port, f"there is no controller {number}")
        if controller.stopped_at:
            return None
        require(controller.is_ready and not controller.is_discovery, "an I/O queue too early")
        own = (controller.nqn, controller.host_nqn, controller.host_id)
        require(names == own, f"an I/O queue for {names} on a controller for {own}")
        require(qid <= controller.io_queue_count, f"queue {qid} was not granted")
        earlier = controller.queues.get(qid)
        require(not earlier or earlier.closed, f"queue {qid} exists")
        return controller

    def discovery_log(self):
        log = struct.pack("<QQ1008x", self.changes, len(self.advertised))
        for index, (nqn, address) in enumerate(self.advertised):
            family = 2 if address["adrfam"] == "IPv6" else 1
            log += nvme.structure(
                1024,
                (0, "BBBBHHH", 3, family, 2, 0, index + 1, 0xFFFF, 32),
                (32, "32s", address["trsvcid"].ljust(32).encode()),
                (256, "256s256s", nqn.encode(), address["traddr"].ljust(256).encode()),
            )
        return log

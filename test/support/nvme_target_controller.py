"""A controller of the model target: its properties, and its admin and I/O commands."""

import struct
import time

from support.nvme_target_wire import require

DISCOVERY_NQN = "nqn.2014-08.org.nvmexpress.discovery"
FLUSH, WRITE, READ, WRITE_ZEROES, DEALLOCATE = 0x00, 0x01, 0x02, 0x08, 0x09
GET_LOG, IDENTIFY, ABORT, SET_FEATURES, GET_FEATURES = 0x02, 0x06, 0x08, 0x09, 0x0A
EVENT_REQUEST, KEEP_ALIVE = 0x0C, 0x18
FUA = 1 << 14

DNR = 0x4000
INVALID_OPCODE, INVALID_FIELD, INVALID_NAMESPACE = DNR | 0x01, DNR | 0x02, DNR | 0x0B
OUT_OF_RANGE, INVALID_LOG = DNR | 0x80, DNR | 0x109

OPTIMIZED, NON_OPTIMIZED, INACCESSIBLE, PERSISTENT_LOSS, CHANGE = 1, 2, 3, 4, 15
ANA_STATUS = {PERSISTENT_LOSS: 0x301, INACCESSIBLE: 0x302, CHANGE: 0x303}
ANA_GROUPS = 4

ERROR_LOG, HEALTH_LOG, NAMESPACE_LOG, ANA_LOG, DISCOVERY_LOG = 0x01, 0x02, 0x04, 0x0C, 0x70
RESERVATION_LOG = 0x80
# By log page: the notice that announces it, and the bit that enables that.
NOTICES = {NAMESPACE_LOG: (0x00, 1 << 8), ANA_LOG: (0x03, 1 << 11), DISCOVERY_LOG: (0xF0, 1 << 31)}
QUEUE_COUNT, EVENT_MASK, KEEP_ALIVE_TIMER, WRITE_CACHE = 0x07, 0x0B, 0x0F, 0x06
CAP, VS, CC, CSTS = 0x00, 0x08, 0x14, 0x1C
VERSION = 0x10400


def structure(size, *fields):
    """Each field is (offset, format, values...)."""
    data = bytearray(size)
    for offset, layout, *values in fields:
        struct.pack_into(f"<{layout}", data, offset, *values)
    return bytes(data)


class Controller:
    def __init__(self, port, number, nqn, host_nqn, host_id, keep_alive_ms):
        self.port, self.target, self.id = port, port.target, number
        self.nqn, self.host_nqn, self.host_id = nqn, host_nqn, host_id
        self.is_discovery = nqn == DISCOVERY_NQN
        self.queues = {}
        self.configuration = 0
        self.features = {EVENT_MASK: 0, KEEP_ALIVE_TIMER: keep_alive_ms, WRITE_CACHE: 1}
        self.io_queue_count = self.target.io_queues
        self.event_request, self.due_logs, self.unread_logs = None, [], set()
        self.reservation_notices, self.notice_count = [], 0
        self.alive_at = time.monotonic()
        self.stopped_at = None  # from then on it executes no I/O
        self.timed_out = False

    @property
    def is_ready(self):
        return self.configuration & 1 and not self.stopped_at

    def stop(self):
        self.stopped_at = self.stopped_at or time.monotonic()

    def disconnect(self):
        self.stop()
        for queue in self.queues.values():
            queue.close()

    def check_keep_alive(self):
        limit_ms = self.target.times_out and self.features[KEEP_ALIVE_TIMER]
        if limit_ms and not self.stopped_at and time.monotonic() > self.alive_at + limit_ms / 1000:
            self.timed_out = True
            self.disconnect()

    # ---- Properties ----

    def get_property(self, command):
        offset, is_wide = command.dwords[11], command.dwords[10] & 7
        require(is_wide == (offset == CAP), f"the wrong size for the property {offset:#x}")
        shutdown = 8 if self.configuration >> 14 & 3 else 0
        values = {
            CAP: self.target.queue_entries - 1 | 1 << 16 | 15 << 24 | 1 << 37,
            VS: VERSION,
            CC: self.configuration,
            CSTS: self.configuration & 1 | shutdown,
        }
        require(offset in values, f"fabrics have no property {offset:#x}")
        command.answer(result=values[offset])

    def set_property(self, command):
        value = command.dwords[12]
        require(command.dwords[10:12] == (0, CC), "only CC can be set")
        if value & 1 and not self.configuration & 1:
            require(not self.stopped_at, "the model cannot be enabled a second time")
            require(value & 0x3FF0 == 0, f"CC is {value:#x}")
            require(self.is_discovery or value >> 16 == 0x46, f"the entry sizes in CC {value:#x}")
        elif self.configuration & 1 and (not value & 1 or value >> 14 & 3):
            self.stop()
        self.configuration = value
        command.answer()

    # ---- Events ----

    def notify(self, log):
        is_enabled = log == RESERVATION_LOG or self.features[EVENT_MASK] & NOTICES[log][1]
        if is_enabled and log not in self.unread_logs:
            self.unread_logs.add(log)
            self.due_logs.append(log)
            self._report_event()

    def add_reservation_notice(self, nsid, kind):
        self.notice_count += 1
        self.reservation_notices.append((self.notice_count, kind, nsid))
        self.notify(RESERVATION_LOG)

    def _report_event(self):
        if self.event_request and self.due_logs:
            request, log, self.event_request = self.event_request, self.due_logs.pop(0), None
            event = 6 if log == RESERVATION_LOG else 2 | NOTICES[log][0] << 8
            request.answer(result=event | log << 16)

    def _request_event(self, command):
        require(not self.event_request, "more event requests than AERL allows")
        self.event_request = command
        self._report_event()

    # ---- Admin commands ----

    def execute_admin(self, command):
        require(self.configuration & 1, f"the admin command {command.opcode:#x} while disabled")
        require(command.opcode not in (0, 1, 4, 5), "fabrics do not create or delete queues")
        handlers = {
            GET_LOG: self._get_log,
            IDENTIFY: self._identify,
            ABORT: lambda command: command.answer(result=1),
            SET_FEATURES: self._set_feature,
            GET_FEATURES: self._get_feature,
            EVENT_REQUEST: self._request_event,
            KEEP_ALIVE: self._keep_alive,
        }
        handlers.get(command.opcode, lambda command: command.answer(INVALID_OPCODE))(command)

    def _keep_alive(self, command):
        self.alive_at = time.monotonic()
        command.answer()

    def _set_feature(self, command):
        feature, value = command.dwords[10] & 0xFF, command.dwords[11]
        if feature == QUEUE_COUNT:
            require(len(self.queues) == 1, "Number of Queues is set after one was connected")
            self.io_queue_count = min(self.target.io_queues, (value & 0xFFFF) + 1)
            return command.answer(result=(self.io_queue_count - 1) * 0x10001)
        if feature not in self.features:
            return command.answer(INVALID_FIELD)
        self.features[feature] = value
        return command.answer()

    def _get_feature(self, command):
        value = self.features.get(command.dwords[10] & 0xFF)
        command.answer(INVALID_FIELD if value is None else 0, value or 0)

    def _identify(self, command):
        require(command.length == 4096, f"Identify into {command.length} bytes")
        what, namespace = command.dwords[10] & 0xFF, self.target.namespaces.get(command.nsid)
        if what == 1:
            command.answer(data=self._identity())
        elif self.is_discovery or what > 3:
            command.answer(INVALID_FIELD)
        elif what == 2:
            active = sorted(nsid for nsid in self.target.namespaces if nsid > command.nsid)
            command.answer(data=structure(4096, (0, f"{len(active)}I", *active)))
        elif not namespace:
            command.answer(data=bytes(4096)) if what == 0 else command.answer(INVALID_NAMESPACE)
        elif what == 0:
            command.answer(data=namespace.identity(self.ana_state(namespace.ana_group)))
        else:
            command.answer(data=namespace.descriptors())

    def _identity(self):
        target = self.target
        names = (target.serial.ljust(20), target.model.ljust(40), "1".ljust(8))
        transfer_shift = (target.max_transfer_bytes // 4096).bit_length() - 1
        sharing = (2 if target.multi_controller else 0) | (8 if target.reports_ana else 0)
        notices = 1 << 31 if self.is_discovery else 1 << 8 | target.reports_ana << 11
        return structure(
            4096,
            (4, "68s", "".join(names).encode()),
            (76, "BBHI", sharing, transfer_shift, self.id, VERSION),
            (92, "II", notices, 1 | target.traffic_keeps_alive << 6),
            (111, "B", 2 if self.is_discovery else 1),
            (261, "B", 4),  # logs can be read in pieces
            (320, "H", 1),  # the keep-alive timer counts in 100 ms
            (342, "BBII", 10, 0x1F, ANA_GROUPS, ANA_GROUPS) if target.reports_ana else (0, ""),
            (386, "H", target.quiesce_ms),
            (512, "BBHIH", 0x66, 0x44, target.queue_entries, 1024, target.optional_commands),
            (525, "B", target.write_cache),
            (536, "II", 1 | 1 << 20 | 1 << 21, 1024),
            (768, "256s", self.nqn.encode()),
            (1792, "IIHBB", 4 + target.capsule_data_bytes // 16, 1, 0, 0, 1),
        )

    def ana_state(self, group):
        return self.port.ana_states[group] if self.target.reports_ana else OPTIMIZED

    def _ana_log(self, groups_only):
        log = struct.pack("<QH6x", self.target.changes, ANA_GROUPS)
        for group in range(1, ANA_GROUPS + 1):
            namespaces = {} if groups_only else self.target.namespaces
            ids = sorted(nsid for nsid, each in namespaces.items() if each.ana_group == group)
            head = (group, len(ids), self.target.changes, self.ana_state(group))
            log += struct.pack(f"<IIQB15x{len(ids)}I", *head, *ids)
        return log

    def _log(self, log, specific):
        if self.is_discovery:
            return self.target.discovery_log() if log == DISCOVERY_LOG else None
        if log == ANA_LOG and self.target.reports_ana:
            return self._ana_log(specific & 1)
        if log == RESERVATION_LOG:
            count, kind, nsid = (self.reservation_notices or [(0, 0, 0)]).pop(0)
            return struct.pack(
                "<QBB2xI", count, kind, min(len(self.reservation_notices), 255), nsid
            )
        health = structure(512, (1, "HB", 300, 100), (112, "Q", self.target.power_cycles))
        return {ERROR_LOG: bytes(64), HEALTH_LOG: health, NAMESPACE_LOG: b"\xff" * 4}.get(log)

    def _get_log(self, command):
        first, second, offset = command.dwords[10:13]
        length = 4 * ((first >> 16 | (second & 0xFFFF) << 16) + 1)
        require(length == command.length and offset % 4 == 0, "Get Log Page's length or offset")
        content = self._log(first & 0xFF, first >> 8 & 0x7F)
        if content is None:
            return command.answer(INVALID_LOG)
        if not first & 1 << 15:
            self.unread_logs.discard(first & 0xFF)
        return command.answer(data=content[offset : offset + length].ljust(length, b"\0"))

    # ---- I/O commands ----

    def execute_io(self, command):
        self.check_keep_alive()
        if self.stopped_at:
            return
        if self.target.traffic_keeps_alive:
            self.alive_at = time.monotonic()
        namespace = self.target.namespaces.get(command.nsid)
        status = ANA_STATUS.get(self.ana_state(namespace.ana_group)) if namespace else None
        if status or not namespace:
            command.answer(status or INVALID_NAMESPACE)
            return
        self.port.executed[command.opcode] += 1
        namespace.execute(self, command)

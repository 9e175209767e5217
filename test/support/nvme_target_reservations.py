"""The reservations of a namespace of the model target."""

import struct

from support import nvme_target_controller as nvme
from support.nvme_target_wire import require

REGISTER, REPORT, ACQUIRE, RELEASE = OPCODES = 0x0D, 0x0E, 0x11, 0x15
CONFLICT = 0x83  # without DNR, as SPDK's target sends it
ALL_TYPES, CAN_PERSIST = 0x7E, 0x01
REGISTRATION_PREEMPTED, RELEASED, RESERVATION_PREEMPTED = 1, 2, 3


class Reservations:
    """`keys` is by host identifier. `changes` lists the opcodes of the commands that succeeded."""

    def __init__(self, capabilities=ALL_TYPES | CAN_PERSIST):
        self.capabilities = capabilities
        self.keys, self.changes = {}, []
        self.type, self.holder = 0, None
        self.generation, self.persists = 0, False

    def holds(self, host):
        return host in self.keys if self.type >= 5 else bool(self.type) and host == self.holder

    def forbids(self, host, opcode):
        if not self.type or self.holds(host) or (self.type >= 3 and host in self.keys):
            return False
        return opcode != nvme.READ or self.type % 2 == 0

    def lose_power(self):
        self.generation = 0
        if not self.persists:
            self.keys, self.type = {}, 0

    def execute(self, controller, command):
        if command.opcode == REPORT:
            return self._report(command)
        require(command.length == (8 if command.opcode == RELEASE else 16), "the keys' length")
        control = command.dwords[10]
        allowed = 0xC000_000F if command.opcode == REGISTER else 0xFF07
        require(not control & ~allowed and not command.dwords[11], f"reserved bits in {control:#x}")
        require(control & 7 <= (1 if command.opcode == RELEASE else 2), "a reserved action")
        handler = {REGISTER: self._register, ACQUIRE: self._acquire, RELEASE: self._release}
        self._tell = lambda hosts, notice: self._notify(controller, command.nsid, hosts, notice)
        keys = struct.unpack(f"<{command.length // 8}Q", command.data)
        status = handler[command.opcode](controller.host_id, control, *keys)
        if not status:
            self.changes.append(command.opcode)
        return command.answer(status or 0)

    def _notify(self, sender, nsid, hosts, notice):
        for controller in sender.target.live_controllers():
            if controller.host_id in hosts and controller.host_id != sender.host_id:
                controller.add_reservation_notice(nsid, notice)

    def _report(self, command):
        require(command.dwords[11] == 1, "a report without the extended data structure")
        require(command.length == 4 * (command.dwords[10] + 1), "a report's length and SGL differ")
        data = struct.pack("<IBH2xB54x", self.generation, self.type, len(self.keys), self.persists)
        for host, key in self.keys.items():
            data += struct.pack("<HB5xQ16s32x", 0xFFFF, self.holds(host), key, host.bytes)
        command.answer(data=data[: command.length].ljust(command.length, b"\0"))

    def _end_reservation(self):
        if self.type >= 3:
            self._tell(self.keys, RELEASED)
        self.type = 0

    def _register(self, host, control, key, new_key):
        action, ignores_key, persistence = control & 7, control & 8, control >> 30
        require(persistence != 1, "a reserved value of CPTPL")
        if persistence == 3 and not self.capabilities & CAN_PERSIST:
            return nvme.INVALID_FIELD
        if action == 0 and self.keys.get(host, new_key) != new_key:
            return CONFLICT
        if action and (host not in self.keys or (self.keys[host] != key and not ignores_key)):
            return CONFLICT
        if action == 1:
            if self.holds(host) and (self.type < 5 or len(self.keys) == 1):
                self._end_reservation()
            del self.keys[host]
        else:
            self.keys[host] = new_key
        self.persists = persistence == 3 if persistence else self.persists
        self.generation += 1
        return None

    def _acquire(self, host, control, key, victim_key):
        kind = control >> 8
        if not 1 <= kind <= 6:
            return nvme.INVALID_FIELD
        if self.keys.get(host) != key:
            return CONFLICT
        if control & 7:
            return self.preempt(host, kind, victim_key)
        if not self.capabilities >> kind & 1:
            return nvme.INVALID_FIELD
        if not self.type:
            self.type, self.holder = kind, host
        return None if self.holds(host) and self.type == kind else CONFLICT

    def preempt(self, host, kind, victim_key):
        takes = self.type and victim_key == (0 if self.type >= 5 else self.keys[self.holder])
        victims = [each for each, key in self.keys.items() if victim_key in (0, key)]
        if not takes and not victim_key:
            return nvme.INVALID_FIELD
        if not victims:
            return CONFLICT
        victims = [each for each in victims if not takes or each != host]
        for victim in victims:
            del self.keys[victim]
        self._tell(victims, REGISTRATION_PREEMPTED)
        if takes and kind != self.type:
            self._tell(self.keys, RELEASED)
        if takes:
            self.type, self.holder = kind, host
        elif not self.keys:
            self.type = 0
        self.generation += 1
        return None

    def _release(self, host, control, key):
        if self.keys.get(host) != key:
            return CONFLICT
        if control & 7:
            self._tell(self.keys, RESERVATION_PREEMPTED)
            self.keys, self.type = {}, 0
            self.generation += 1
        elif self.holds(host):
            if control >> 8 != self.type:
                return nvme.INVALID_FIELD
            self._end_reservation()
        return None

"""VMs that share a namespace's reservations, on any target."""

import contextlib
import random
import struct
import uuid

from support import scsi
from support.daemon import wait_until
from support.frontend import ScsiFrontend
from support.nvme_paths import DISK

TYPES = (1, 3, 5, 6, 7, 8)
READ_KEYS, READ_RESERVATION, REPORT_CAPABILITIES, READ_FULL_STATUS = range(4)
RESERVATIONS_PREEMPTED, RELEASED, REGISTRATIONS_PREEMPTED = ((6, 0x2A, n) for n in (3, 4, 5))


def host_id(number):
    return uuid.UUID(int=0xAB << 120 | number)


def controller(daemon, number, name="vm", disk=DISK, **params):
    """Returns its socket."""
    socket = daemon.controller(name)
    scsi.add_disk(daemon, name, 0, disk, hostid=str(host_id(number)), **params)
    return socket


def node(daemon, number, name="vm", disk=DISK, **params):
    vm = ScsiFrontend(controller(daemon, number, name, disk, **params))
    vm.clear_unit_attentions()
    return vm


def out(vm, action, key=0, new_key=0, kind=0, **options):
    return scsi.reserve_out(vm, action, key=key, new_key=new_key, kind=kind, **options).wait()


def register(vm, key, **options):
    out(vm, scsi.REGISTER, 0, key, **options).check()


def keys(vm):
    return sorted(key for (key,) in struct.iter_unpack(">Q", scsi.reserve_in(vm, READ_KEYS)[8:]))


def reservation(vm):
    """(key, type), or None."""
    descriptor = scsi.reserve_in(vm, READ_RESERVATION)[8:]
    return struct.unpack(">Q5xB2x", descriptor) if descriptor else None


def next_attention(vm):
    """It comes some time after the command that causes it, and with no command to the target."""
    return wait_until(lambda: vm.command(bytes(6)).sense_code, "a unit attention")


def _access(vm):
    requests = vm.submit_read(0, 1), vm.submit_write(0, bytes(512))
    return [request.wait().status for request in requests]


def _random_command(choose, own_key):
    action = choose.choice([0, 0, 1, 1, 1, 2, 2, 3, 4, 4, 5, 6, 6] if own_key else [0, 0, 1, 6])
    key = own_key if choose.random() < 0.9 else choose.randrange(4)
    return action, key, choose.choice([0, 1, 2, 3, 1, 2, 3]), choose.choice(TYPES)


def _own_key(vm, name):
    status = scsi.reserve_in(vm, READ_FULL_STATUS)[8:]
    entries = struct.iter_unpack(">Q20x20s", status)
    return next((key for key, each in entries if each.rstrip(b"\0") == name.encode()), 0)


def compare_with_a_local_disk(daemons, seed, steps):
    """
    Three VMs on the daemons' namespace, and three on a RAM disk, send the same commands. They must
    get the same answers, unit attentions, reports and access.
    """
    choose, names = random.Random(seed), ["a", "b", "c"]
    daemons[0].malloc("local", mib=1)
    with contextlib.ExitStack() as stack:
        pairs = [
            (
                stack.enter_context(node(daemons[number % 2], number + 1, f"remote-{name}")),
                stack.enter_context(ScsiFrontend(daemons[0].controller(name, "local"))),
            )
            for number, name in enumerate(names)
        ]
        for step in range(steps):
            name, pair = choose.choice(list(zip(names, pairs, strict=True)))
            own_key, held = _own_key(pair[1], name), reservation(pair[1])
            action, key, new_key, kind = _random_command(choose, own_key)
            kind = held[1] if held and choose.random() < 0.5 else kind
            where = f"step {step}: {name} sends {action, key, new_key, kind} under {held}"
            got, wanted = (out(vm, action, key, new_key, kind) for vm in pair)
            assert (got.status, got.sense_code) == (wanted.status, wanted.sense_code), where
            for remote, local in pairs:
                for attention in local.clear_unit_attentions():
                    assert next_attention(remote) == attention, where
                for observe in (keys, reservation, _access):
                    assert observe(remote) == observe(local), where

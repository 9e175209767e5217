"""
What fence_scsi 4.12 does, between two real guests whose daemons share only the storage. These are
its commands and checks, without the reports that it repeats.
"""

import contextlib

from .daemon import frozen
from .qemu import Guest, vhost_scsi

PROGRAMS = ["sg_persist", "sg_turs", "sg_xcopy", "mkfs.ext4"]  # shares another test's initramfs
DISK = "/dev/sda"
SETTLE = f"sg_turs {DISK}; sg_turs {DISK}"  # for unit attentions


def _write(text, block=0):
    return f"printf {text} | dd of={DISK} bs=512 seek={block} conv=sync oflag=direct"


def _read(guest):
    return guest.check(f"dd if={DISK} bs=512 count=1 iflag=direct 2>/dev/null | tr -d '\\0'")


def _persist(guest, arguments):
    return guest.check(f"{SETTLE}; sg_persist -n {arguments} -d {DISK}")


def _unfence(guest, key):
    """The action `on`."""
    _persist(guest, f"-o -I -S {key}")
    if "Key=" not in _persist(guest, "-i -r"):
        _persist(guest, f"-o -R -T 5 -K {key}")
    assert key in _persist(guest, "-i -k")


def fence_scsi_sequence(folder, daemons, target_args=lambda node: {}, disk="disk"):
    """
    Each of the two daemons has the storage as the device `disk`. `target_args(0 or 1)` gives more
    parameters for adding it to that node's controller. Node 0 holds the reservation, and is fenced
    while its daemon is stopped with a write waiting for it.
    """
    with contextlib.ExitStack() as stack:
        guests = []
        for node, daemon in enumerate(daemons):
            name = f"node{node}"
            socket = daemon.controller(name)
            target = {"ctrlr": name, "scsi_target_num": 0, "bdev_name": disk}
            daemon.rpc("vhost_scsi_controller_add_target", **target, **target_args(node))
            guest = Guest(folder, vhost_scsi(socket), cpus=1, programs=PROGRAMS)
            guests.append(stack.enter_context(guest))
        victim, survivor = guests
        _unfence(victim, "0xa1")
        assert survivor.run(_write("early")).status != 0
        _unfence(survivor, "0xb2")
        victim.check(_write("victim"))
        assert _read(survivor) == "victim"

        with frozen(daemons[0].process):
            late = victim.start(_write("late"))
            victim.wait_until("[ $(awk '{ print $2 }' /sys/block/sda/inflight) = 1 ]")
            _persist(survivor, "-o -A -T 5 -K 0xb2 -S 0xa1")  # the action `off`
            assert "0xa1" not in _persist(survivor, "-i -k")
            assert "Key=0xb2" in _persist(survivor, "-i -r")
            survivor.check(_write("survivor"))
        assert late.wait().status != 0
        assert victim.run(_write("again")).status != 0
        assert "0xa1" not in _persist(victim, "-i -k")
        assert _read(victim) == _read(survivor) == "survivor"

        _unfence(victim, "0xa1")
        victim.check(_write("back"))
        assert _read(survivor) == "back"

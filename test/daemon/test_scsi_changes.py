"""Disks that come, go and grow under a VM, and a model of all that it may do to them."""

import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import scsi
from support.frontend import Response, ScsiFrontend, Tmf, wait_all

RESCAN, REMOVED = 1, 2
SOAK = os.environ.get("VSCSI_SOAK") == "1"


def add_null_disks(daemon, targets):
    for target in targets:
        name = daemon.rpc("bdev_null_create", name=f"null{target}", num_blocks=2048, block_size=512)
        scsi.add_disk(daemon, "a", target, name)


def test_no_disk_of_a_burst_is_missed_for_want_of_event_buffers(daemon):
    with ScsiFrontend(daemon.controller("a")) as vm:
        add_null_disks(daemon, range(64))
        daemon.rpc("bdev_null_resize", name="null5", new_size=2)
        vm.post_event_buffers(8)
        unseen, resized = set(range(64)), False
        while unseen or not resized:
            event = vm.wait_event()
            if event.missed:  # on which Linux scans everything
                unseen.clear()
            if (event.event, event.reason) == (1, RESCAN):
                unseen.discard(event.target)
            resized |= (event.event, event.target, event.reason) == (3, 5, 0x092A)
        assert vm.clear_unit_attentions(target=5) == [(6, 0x2A, 9)]
        assert [vm.capacity(target=t)[0] for t in range(64)] == [2048] * 5 + [4096] + [2048] * 58


@pytest.mark.threads
def test_exactly_one_queue_reports_an_attention(daemon):
    with ScsiFrontend(daemon.controller("a"), queues=4) as vm:
        add_null_disks(daemon, [0])
        for mib in range(2, 20):
            daemon.rpc("bdev_null_resize", name="null0", new_size=mib)
            with vm.batch():
                reads = [vm.submit_read(0, 1, queue=i % 4) for i in range(8)]
            assert [r.sense_code for r in wait_all(reads) if not r.ok] == [(6, 0x2A, 9)]


def test_deleting_a_device_unplugs_it_from_every_vm(daemon):
    daemon.malloc("ram")
    with ScsiFrontend(daemon.controller("a")) as a, ScsiFrontend(daemon.controller("b")) as b:
        for vm, controller, lun in ((a, "a", 0), (b, "b", 7)):
            vm.post_event_buffers(8)
            scsi.add_disk(daemon, controller, 3, "ram", lun=lun, readonly=vm is b)
            event = vm.wait_event()
            assert (event.target, event.lun, event.reason) == (3, lun, RESCAN)
        a.write(0, b"\1" * 512, target=3)
        assert b.submit_write(0, bytes(512), target=3, lun=7).wait().sense_code == (7, 0x27, 0)
        assert b.read(0, 1, target=3, lun=7) == b"\1" * 512

        daemon.rpc("bdev_malloc_delete", name="ram")
        for vm, lun in ((a, 0), (b, 7)):
            event = vm.wait_event()
            assert (event.target, event.lun, event.reason) == (3, lun, REMOVED)
            assert vm.command("00", target=3, lun=lun).response == Response.BAD_TARGET


class Model:
    """Disks as plain arrays. Each has lanes, and a round sends one command down each lane."""

    LANES, LANE_BLOCKS, QUEUES = 4, 1024, 4

    def __init__(self, vm, disk_count, seed):
        self.vm = vm
        self.random = random.Random(seed)
        self.disks = [bytearray(self.LANES * self.LANE_BLOCKS * 512) for _ in range(disk_count)]
        self.names = [scsi.designator(vm, target=target) for target in range(disk_count)]

    def place(self, lane, nblocks):
        lba = lane * self.LANE_BLOCKS + self.random.randint(0, self.LANE_BLOCKS - nblocks)
        return lba, slice(lba * 512, (lba + nblocks) * 512)

    def start(self, lane, target):
        """Returns a request, its blocks, what they hold if it works, and the sense if it cannot."""
        vm, rng = self.vm, self.random
        to = {"target": target, "queue": rng.randrange(self.QUEUES)}
        kind = rng.choice(
            ["read", "write", "same", "unmap", "or", "swap", "miss", "verify", "copy"]
        )
        nblocks = rng.randint(1, 16 if kind in ("or", "swap", "miss") else rng.choice([16, 600]))
        lba, span = self.place(lane, nblocks)
        old, new = bytes(self.disks[target][span]), rng.randbytes(nblocks * 512)
        match kind:
            case "read":
                return vm.submit_read(lba, nblocks, **to), span, old, None
            case "write":
                return vm.submit_write(lba, new, **to), span, new, None
            case "same":
                request = scsi.write_same(vm, lba, nblocks, new[:512], **to)
                return request, span, new[:512] * nblocks, None
            case "unmap":
                return scsi.unmap(vm, lba, nblocks, **to), span, bytes(len(old)), None
            case "or":
                merged = bytes(x | y for x, y in zip(old, new, strict=True))
                return scsi.orwrite(vm, lba, new, **to), span, merged, None
            case "swap":
                return scsi.compare_and_write(vm, lba, old, new, **to), span, new, None
            case "miss":
                return scsi.compare_and_write(vm, lba, new, new, **to), span, old, scsi.MISCOMPARE
            case "verify":
                return scsi.submit_blocks(vm, 0x8F, lba, old, flags=2, **to), span, old, None
        source = rng.randrange(len(self.disks))
        source_lba, source_span = self.place(lane, nblocks)
        request = scsi.copy(
            vm, self.names[source], source_lba, self.names[target], lba, nblocks, **to
        )
        if source == target and abs(source_lba - lba) < nblocks:
            return request, span, old, (5, 0x26, 0)
        return request, span, bytes(self.disks[source][source_span]), None

    def settle(self, target, command, disturbed):
        request, span, new, expected_sense = command
        reply, disk = request.wait(), self.disks[target]
        if reply.ok or (expected_sense and reply.sense_code == expected_sense):
            assert reply.sense_code == expected_sense
            assert reply.data in (b"", new)
            disk[span] = new
            return
        assert disturbed, reply
        if reply.response == Response.OK:
            assert reply.sense_code[0] in (0x6, 0xA), reply
        # It may have stopped part of the way, but each block is either old or new.
        self.vm.clear_unit_attentions(target=target)
        found = self.vm.read(span.start // 512, len(new) // 512, target=target)
        for at in range(0, len(new), 512):
            assert found[at : at + 512] in (new[at : at + 512], disk[span][at : at + 512])
        disk[span] = found


@pytest.mark.soak
@pytest.mark.threads
def test_random_commands_resets_and_hot_plugs_match_a_plain_array(daemon):
    daemon.rpc("bdev_uring_create", name="file", filename=daemon.image("image", 2), block_size=512)
    latencies = {
        f"{k}_{op}_latency": us
        for k, us in (("avg", 200), ("p99", 2000))
        for op in ("read", "write")
    }
    daemon.rpc(
        "bdev_delay_create", base_bdev_name=daemon.malloc("ram", 2), name="slow", **latencies
    )
    bdevs = [daemon.malloc("guarded", 2, md_size=8, dif_type=1), "file", "slow"]

    def replug(target):
        scsi.remove_disk(daemon, "a", target)
        scsi.add_disk(daemon, "a", target, bdevs[target])

    with (
        ScsiFrontend(daemon.controller("a", *bdevs), queues=Model.QUEUES) as vm,
        ThreadPoolExecutor() as pool,
    ):
        model = Model(vm, len(bdevs), int(os.environ.get("VSCSI_SEED", "1")))
        rng = model.random
        for _ in range(20_000 if SOAK else 250):
            targets = [rng.randrange(len(bdevs)) for _ in range(Model.LANES)]
            upset = rng.choice([None] * 6 + ["replug", *set(Tmf) - {Tmf.CLEAR_ACA}])
            plugging = pool.submit(replug, targets[0]) if upset == "replug" else None
            with vm.batch():
                commands = [model.start(lane, target) for lane, target in enumerate(targets)]
            if plugging:
                plugging.result()
            elif upset is not None:
                answer = vm.tmf(upset, target=targets[0], tag=commands[0][0].tag)
                assert answer in (Response.OK, Response.FUNCTION_SUCCEEDED)
                assert answer != Response.OK or commands[0][0].done()
            wait_all([command[0] for command in commands])
            for target, command in zip(targets, commands, strict=True):
                model.settle(target, command, disturbed=upset is not None)
            vm.clear_unit_attentions(target=targets[0])
        for target, disk in enumerate(model.disks):
            assert vm.read(0, len(disk) // 512, target=target) == disk

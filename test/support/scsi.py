"""SCSI commands beyond READ and WRITE, for the test front end. Each returns its Request."""

import struct

CONFLICT = 0x18
MISCOMPARE = (0xE, 0x1D, 0)
RESET_OCCURRED = (6, 0x29, 3)
REFUSED = (4, 0x44, 0)
REGISTER, RESERVE, RELEASE, CLEAR, PREEMPT, PREEMPT_AND_ABORT, REGISTER_AND_IGNORE = range(7)


def cdb_16(opcode, lba, nblocks, flags=0):
    return struct.pack(">BBQIxx", opcode, flags, lba, nblocks)


def submit_blocks(vm, opcode, lba, data, flags=0, **options):
    cdb = cdb_16(opcode, lba, len(data) // vm.block_size, flags)
    return vm.submit(cdb, data_out=data, **options)


def compare_and_write(vm, lba, old, new, **options):
    return vm.submit(cdb_16(0x89, lba, len(new) // vm.block_size), data_out=old + new, **options)


def orwrite(vm, lba, data, **options):
    return submit_blocks(vm, 0x8B, lba, data, **options)


def write_same(vm, lba, nblocks, block, flags=0, **options):
    return vm.submit(cdb_16(0x93, lba, nblocks, flags), data_out=block, **options)


def unmap(vm, lba, nblocks, **options):
    descriptors = struct.pack(">HH4xQI4x", 22, 16, lba, nblocks)
    return vm.submit("42 00 00000000 00 0018 00", data_out=descriptors, **options)


def designator(vm, **options):
    """The NAA designator by which a copy names a disk."""
    page = vm.command("12 01 83 00ff 00", data_in=255, **options).check().data
    return page[4 : 8 + page[7]]


def copy(vm, source, source_lba, destination, destination_lba, nblocks, **options):
    disks = b"".join(b"\xe4\0\0\0" + name.ljust(28, b"\0") for name in (source, destination))
    segment = struct.pack(">BxHHH2xHQQ", 2, 24, 0, 1, nblocks, source_lba, destination_lba)
    parameters = struct.pack(">xBH4xI4x", 0x18, len(disks), len(segment)) + disks + segment
    return vm.submit(cdb_16(0x83, 0, len(parameters)), data_out=parameters, **options)


def reserve_out(vm, action, *, key=0, new_key=0, kind=0, aptpl=False, **options):
    parameters = struct.pack(">QQ4xB3x", key, new_key, aptpl)
    return vm.submit(
        struct.pack(">BBB2xIx", 0x5F, action, kind, 24), data_out=parameters, **options
    )


def reserve_in(vm, action, **options):
    """Returns the reply, not the request."""
    return vm.command(f"5e {action:02x} 0000000000 0400 00", data_in=1024, **options).check().data


def is_fenced(vm, **options):
    """Writes block 0, and requires either GOOD or a conflict."""
    reply = vm.submit_write(0, b"\x5a" * vm.block_size, **options).wait()
    assert reply.ok or reply.status == CONFLICT, reply
    return not reply.ok


def select_page(vm, page_hex, **options):
    parameters = bytes(4) + bytes.fromhex(page_hex)
    return vm.submit(f"15 10 0000 {len(parameters):02x} 00", data_out=parameters, **options)


def queue_records(vm):
    """Where the in-flight records of a VM's only request queue start."""
    return 2 * (vm.inflight.size // 3)


def note_offset(vm, request):
    return queue_records(vm) + 16 + 16 * request.head + 2


def inflight_note(vm, request):
    """Not 0 once the command has begun to take effect."""
    return struct.unpack_from("<H", vm.inflight.map, note_offset(vm, request))[0]


def add_disk(daemon, controller, target, bdev, **params):
    daemon.rpc(
        "vhost_scsi_controller_add_target",
        ctrlr=controller,
        scsi_target_num=target,
        bdev_name=bdev,
        **params,
    )


def remove_disk(daemon, controller, target):
    daemon.rpc("vhost_scsi_controller_remove_target", ctrlr=controller, scsi_target_num=target)


def corrupt_ram_disk(daemon, marker, disk_mib):
    """Flips a bit where a RAM disk of that size holds `marker`, which it must hold once."""
    with open(f"/proc/{daemon.pid}/smaps") as maps:
        lines = maps.read().splitlines()
    starts = [line.split()[0] for line in lines if "-" in line.split()[0]]
    flags = [line.split() for line in lines if line.startswith("VmFlags:")]
    found = 0
    with open(f"/proc/{daemon.pid}/mem", "r+b", buffering=0) as memory:
        for span, traits in zip(starts, flags, strict=True):
            start, end = (int(address, 16) for address in span.split("-"))
            # Only RAM disks are private, left out of core dumps, and meant for hugepages.
            if {"dd", "hg"} <= set(traits) and "sh" not in traits and end - start >= disk_mib << 20:
                memory.seek(start)
                offset = memory.read(end - start).find(marker)
                if offset >= 0:
                    memory.seek(start + offset)
                    found += memory.write(bytes([marker[0] ^ 1]))
    assert found == 1

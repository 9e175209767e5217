"""AES-XTS devices: what reaches the base, judged by another implementation of the cipher."""

import struct

import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from support import scsi
from support.calls import iostat
from support.daemon import wait_until
from support.frontend import BlkFrontend, Shape, wait_all
from support.frontend_blk import BlkType
from support.keys import encrypt
from support.storage import (
    KIB,
    MIB,
    allocated_bytes,
    array,
    attach,
    content,
    faulty,
    first_extent,
    flush_count,
    image,
    listing,
    noise,
    serve,
    unmap,
    write_zeroes,
)

KEY = noise(64, seed=1)
DATA = noise(MIB + 1) * 4
SHAPES = [
    (4 * KIB, Shape()),
    (4 * KIB, Shape(segments=[968], offset=1)),
    (8 * KIB, Shape(segments=[1] * 700, offset=3)),
    (260 * KIB, Shape(segments=[64 * KIB, 100, 412, 64 * KIB - 513, 7])),
    (MIB, Shape(segments=[255] * 4095, offset=[1, 0, 511])),
    (3 * MIB, Shape(segments=[4 * KIB] * 700)),
]


def ciphertext(data, lba, block_size=512, key=KEY, layout="software"):
    blocks = []
    for at in range(0, len(data), block_size):
        number = struct.pack("<Q", lba + at // block_size)
        tweak = number + bytes(8) if layout == "plain64" else bytes(8) + number
        cipher = Cipher(algorithms.AES(key), modes.XTS(tweak)).encryptor()
        blocks.append(cipher.update(data[at : at + block_size]))
    return b"".join(blocks)


def on_file(daemon, mib=8):
    path = image(daemon.dir / "disk", mib)
    return path, encrypt(daemon, serve(daemon, "uring", path, block_size=512), KEY)


@pytest.mark.threads
@pytest.mark.parametrize(
    ("layout", "key_bytes", "block_size"),
    [("software", 64, 512), ("software", 32, 4096), ("plain64", 32, 512), ("plain64", 64, 4096)],
)
def test_every_shape_stores_the_known_answer(daemon, layout, key_bytes, block_size):
    far, key = 2**32 * 512 // block_size - 3, KEY[:key_bytes]
    path = image(daemon.dir / "disk", (far * block_size >> 20) + 8)
    base = serve(daemon, "aio", path, block_size=block_size)
    disk = encrypt(daemon, base, key, tweak_layout=layout)
    with attach(daemon, disk, queues=2, block_size=block_size) as vm:
        for turn, (size, shape) in enumerate(SHAPES):
            data, lba = DATA[turn : turn + size], far if turn % 2 else turn
            vm.write(lba, data, shape=shape, queue=turn % 2)
            stored = content(path, lba * block_size, size)
            assert stored == ciphertext(data, lba, block_size, key, layout)
            assert vm.read(lba, size // block_size, shape=shape, queue=1 - turn % 2) == data


@pytest.mark.threads
def test_more_requests_than_buffers_all_end(daemon):
    waits = {f"{kind}_{op}_latency": 300 for kind in ["avg", "p99"] for op in ["read", "write"]}
    daemon.rpc("bdev_delay_create", name="slow", base_bdev_name=daemon.malloc("ram", 128), **waits)
    disk = encrypt(daemon, encrypt(daemon, "slow", KEY[::-1], "lower"), KEY)
    sizes = [[512, 4 * KIB, 4 * KIB, 8 * KIB, 36 * KIB, 132 * KIB][i % 6] for i in range(420)]
    pieces = [DATA[i : i + size] for i, size in enumerate(sizes)]
    with attach(daemon, disk, ring_size=1024) as vm:
        with vm.batch():
            writes = [vm.submit_write(300 * i, piece) for i, piece in enumerate(pieces)]
        assert all(reply.ok for reply in wait_all(writes))
        with vm.batch():
            reads = [vm.submit_read(300 * i, size // 512) for i, size in enumerate(sizes)]
        assert [reply.check().data for reply in wait_all(reads)] == pieces


def test_no_command_stores_plaintext(daemon):
    path, disk = on_file(daemon)
    clear = serve(daemon, "uring", daemon.image("clear"), "clear", block_size=512)
    block, other = DATA[:512], DATA[512:1024]

    def holds(lba, data):
        return content(path, lba * 512, len(data)) == ciphertext(data, lba)

    with attach(daemon, disk, clear) as vm:
        for lba, may_unmap in (0, False), (1000, True):
            write_zeroes(vm, lba, 600, may_unmap).check()
            assert holds(lba, bytes(600 * 512))
        scsi.write_same(vm, 2000, 300, block).wait().check()
        assert holds(2000, block * 300)
        scsi.compare_and_write(vm, 2000, block, other).wait().check()
        assert not scsi.compare_and_write(vm, 2000, block, block).wait().ok
        assert holds(2000, other)

        secret, plain = scsi.designator(vm), scsi.designator(vm, target=1)
        vm.write(0, DATA[:MIB], target=1)
        scsi.copy(vm, plain, 0, secret, 4096, 2048).wait().check()
        scsi.copy(vm, secret, 4096, secret, 8192, 2048).wait().check()
        scsi.copy(vm, secret, 8192, plain, 4096, 2048, target=1).wait().check()
        assert holds(4096, DATA[:MIB]) and holds(8192, DATA[:MIB])
        assert vm.read(4096, 2048, target=1) == DATA[:MIB]


def test_a_hole_is_freed_and_never_said_to_read_as_zeroes(daemon):
    path, disk = on_file(daemon)
    with attach(daemon, disk) as vm:
        vm.write(0, DATA[:MIB])
        unmap(vm, 0, 2048).check()
        assert allocated_bytes(path) < MIB and not first_extent(vm, 0)[1]
        assert vm.read(0, 1) != bytes(512)
        capacity = vm.command("9e 10 0000000000000000 00000020 00 00", data_in=32).check().data
        provisioning = vm.command("12 01 b2 0040 00", data_in=64).check().data
        assert (capacity[14] & 0xC0, provisioning[5] & 0x1C) == (0x80, 0)
    daemon.rpc("vhost_delete_controller", ctrlr=f"vm-{disk}")
    daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=disk)
    with BlkFrontend(daemon.socket("blk")) as vm:
        vm.clear(BlkType.WRITE_ZEROES, [(0, 2048)], flags=1).check()
        assert vm.read(0, 2048) == bytes(MIB)


def test_protection_below_covers_ciphertext_and_is_not_offered(daemon):
    disk = encrypt(daemon, daemon.malloc("ram", 4, md_size=8, dif_type=1), KEY)
    assert listing(daemon, disk).get("dif_type", 0) == 0
    with attach(daemon, disk) as vm:
        vm.write(5, DATA[:MIB], shape=Shape(segments=[100]))
        assert vm.read(5, 2048) == DATA[:MIB]
        scsi.corrupt_ram_disk(daemon, ciphertext(DATA[:512], 5)[:64], 4)
        assert vm.submit_read(5, 1).wait().sense_code == (3, 0x11, 0)


def test_a_buffer_is_neither_changed_nor_read_again_while_the_base_has_the_write(daemon):
    path = image(daemon.dir / "disk")
    waits = {f"{kind}_{op}_latency": 0 for kind in ["avg", "p99"] for op in ["read", "write"]}
    waits["avg_write_latency"] = 10**9
    base = serve(daemon, "aio", path, block_size=512)
    slow = daemon.rpc("bdev_delay_create", name="slow", base_bdev_name=base, **waits)
    with attach(daemon, encrypt(daemon, slow, KEY)) as vm:
        write = vm.submit_write(8, DATA[:4096])
        vm.read(0, 1)  # so the write has reached the delay
        vm.read(0, 1)
        memory = vm.memory.regions[0].map
        at = memory.find(DATA[:4096], 0)
        memory[at : at + 4096] = bytes(4096)
        for latency in "avg_write", "p99_write":
            params = {"delay_bdev_name": slow, "latency_type": latency, "latency_us": 0}
            daemon.rpc("bdev_delay_update_latency", **params)
        wait_until(lambda: iostat(daemon, "crypt")["num_write_ops"] == 1)
        memory[at : at + 4096] = DATA[:4096]
        write.wait().check()
        assert content(path, 4096, 4096) == ciphertext(DATA[:4096], 8)


def test_errors_flushes_and_growth_pass_through(host, daemon):
    device = host.loop()
    disk = encrypt(daemon, faulty(daemon, serve(daemon, "aio", device)), KEY)
    with attach(daemon, disk) as vm:
        for op, submit in [
            ("write", lambda: vm.submit_write(0, DATA[:MIB])),
            ("read", lambda: vm.submit_read(0, 2048)),
        ]:
            daemon.rpc("bdev_error_inject_error", name="EE_disk", io_type=op, error_type="failure")
            assert not submit().wait().ok
            submit().wait().check()
        for durable in vm.flush, lambda: vm.write(0, DATA[:512], flags=0x08):
            before = flush_count(device)
            durable()
            assert flush_count(device) > before

    daemon.rpc("bdev_null_create", name="null", num_blocks=2048, block_size=512)
    encrypt(daemon, "null", KEY, "growing")
    daemon.rpc("bdev_null_resize", name="null", new_size=3)
    assert listing(daemon, "growing")["num_blocks"] == 6144


def test_a_write_waits_for_room_on_a_full_base(host, daemon):
    folder = host.tmpfs(2)
    (folder / "filler").write_bytes(bytes(3 * MIB // 2))
    path = image(folder / "disk", 8)
    with attach(daemon, encrypt(daemon, serve(daemon, "uring", path, block_size=512), KEY)) as vm:
        write = vm.submit_write(0, DATA[:MIB])
        wait_until(lambda: listing(daemon, "crypt")["state"] == "full")
        (folder / "filler").unlink()
        write.wait().check()
        assert content(path, 0, MIB) == ciphertext(DATA[:MIB], 0)


def test_it_stacks_under_and_over_other_devices(daemon):
    lower = encrypt(daemon, array(daemon, [daemon.malloc(name) for name in "ab"]), KEY)
    parts = daemon.rpc("bdev_split_create", base_bdev=lower, split_count=2)
    with attach(daemon, parts[0], encrypt(daemon, parts[1], KEY[::-1], "upper")) as vm:
        for target in 0, 1:
            vm.write(3, DATA[target : target + MIB], target=target)
        for target in 0, 1:
            assert vm.read(3, 2048, target=target) == DATA[target : target + MIB]
        daemon.rpc("bdev_crypto_delete", name=lower)
    assert set(daemon.bdevs()) == {"a", "b", "array"}

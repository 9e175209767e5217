"""Any buffer that a guest may send works on every driver, and is copied only if it must be."""

import pytest
from support.calls import iostat
from support.frontend import Shape, wait_all
from support.kept import config_of
from support.storage import KIB, MIB, attach, content, image, noise, serve

DISK_MIB = 36

SHAPES = {
    **{f"at byte {offset}": (16 * KIB, Shape(offset=offset)) for offset in [1, 4, 8, 511, 4095]},
    "968 + 3128": (4 * KIB, Shape(segments=[968])),
    "single bytes": (4 * KIB, Shape(segments=[1] * 700, offset=3)),
    "aligned, then ragged": (256 * KIB, Shape(segments=[64 * KIB, 100, 412, 64 * KIB, 7])),
    "513 pages": (2 * MIB + 4 * KIB, Shape(segments=[4 * KIB] * 512)),
    "4096 sectors": (2 * MIB, Shape(segments=[512] * 4095)),
    "4096 ragged segments": (MIB, Shape(segments=[255] * 4095, offset=[1, 0, 511])),
    "32 MiB, a quarter at an odd address": (32 * MIB, Shape(segments=[24 * MIB], offset=[0, 1])),
}
DATA = noise(MIB + 1) * 33


class Disk:
    """One driver's disk. `leaves` are the devices that could bounce."""

    def __init__(self, daemon, host, kind, block_size):
        driver, _, medium = kind.partition(" on ")
        self.file = None
        self.leaves = ["leaf"]
        self.name = "leaf"
        if driver == "malloc":
            daemon.malloc("leaf", DISK_MIB, block_size)
        elif driver in ["aio", "uring"]:
            self.file = self._medium(host, medium, block_size)
            serve(daemon, driver, self.file, "leaf", block_size=block_size)
        elif driver == "split":
            serve(daemon, "aio", host.loop(mib=2 * DISK_MIB, sector_bytes=block_size), "leaf")
            self.name = daemon.rpc("bdev_split_create", base_bdev="leaf", split_count=2)[1]
        else:
            serve(daemon, "uring", host.loop(mib=DISK_MIB // 2, sector_bytes=block_size), "leaf")
            daemon.malloc("ram", DISK_MIB // 2, block_size)
            # Only a configuration may mix RAM with storage, and their shapes differ the most.
            self.name = "array"
            mixed = {"name": self.name, "raid_level": "raid0", "base_bdevs": ["leaf", "ram"]}
            daemon.rpc("framework_load_config", text=config_of(("bdev_raid_create", mixed)))
            self.leaves += ["ram", self.name]

    @staticmethod
    def _medium(host, medium, block_size):
        if medium == "a device":
            return host.loop(mib=DISK_MIB, sector_bytes=block_size)
        folder = host.memory if medium == "tmpfs" else host.ext4(mib=64, sector_bytes=block_size)
        return image(folder / "disk", DISK_MIB)


@pytest.mark.threads
@pytest.mark.parametrize("block_size", [512, 4096])
@pytest.mark.parametrize(
    "kind",
    [
        "malloc",
        "aio on ext4",
        "uring on tmpfs",
        "uring on a device",
        "split",
        "raid0",
    ],
)
def test_every_shape(host, daemon, kind, block_size):
    disk = Disk(daemon, host, kind, block_size)
    with attach(daemon, disk.name, queues=2, block_size=block_size) as vm:
        pages = Shape(segments=[4 * KIB] * 1500)
        vm.write(8, DATA[: 6 * MIB], shape=pages)
        assert vm.read(8, 6 * MIB // block_size, shape=pages, queue=1) == DATA[: 6 * MIB]
        assert not any(iostat(daemon, leaf)["bytes_bounced"] for leaf in disk.leaves)

        for turn, (name, (size, shape)) in enumerate(SHAPES.items()):
            data, lba, nblocks = DATA[turn : turn + size], 3 + turn, size // block_size
            vm.write(lba, data, shape=shape, queue=turn % 2)
            if disk.file:
                assert content(disk.file, lba * block_size, size) == data, name
            # Read plainly too, as a fault in cutting could undo itself on the way back.
            elif size < 32 * MIB:
                assert vm.read(lba, nblocks) == data, name
            assert vm.read(lba, nblocks, shape=shape, queue=1 - turn % 2) == data, name


@pytest.mark.threads
@pytest.mark.parametrize("block_size", [512, 4096])
def test_every_shape_on_null(daemon, block_size):
    blocks = DISK_MIB * MIB // block_size
    daemon.rpc("bdev_null_create", name="disk", num_blocks=blocks, block_size=block_size)
    with attach(daemon, "disk", queues=2, block_size=block_size) as vm:
        for size, shape in SHAPES.values():
            vm.write(3, DATA[:size], shape=shape)
            assert len(vm.read(3, size // block_size, shape=shape, queue=1)) == size
    stats = iostat(daemon)
    total = sum(size for size, _ in SHAPES.values())
    assert (stats["bytes_written"], stats["bytes_read"], stats["bytes_bounced"]) == (
        total,
        total,
        0,
    )


@pytest.mark.threads
@pytest.mark.parametrize("kind", ["aio on ext4", "uring on ext4", "raid0"])
def test_deep_queues_of_neighbouring_sectors(host, daemon, kind):
    """More than a disk's share of the ring, into holes, several to each file system block."""
    disk = Disk(daemon, host, kind, 512)
    with attach(daemon, disk.name, queues=2, ring_size=1024) as vm:
        pieces = [DATA[at : at + 1536] for at in range(0, 800 * 1536, 1536)]
        with vm.batch():
            writes = [
                vm.submit_write(3 * i, piece, queue=i % 2, shape=Shape(offset=i % 5 == 0))
                for i, piece in enumerate(pieces)
            ]
        assert all(reply.ok for reply in wait_all(writes))
        with vm.batch():
            reads = [vm.submit_read(3 * i, 3, queue=i // 400) for i in range(800)]
        assert [reply.check().data for reply in wait_all(reads)] == pieces

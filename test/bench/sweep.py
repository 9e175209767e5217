"""One thing varied at a time, from 4 KiB random reads at depth 32 on a RAM disk."""

import functools

from . import cells, layouts
from .cells import DEPTHS, SIZES, bytes_text, load, several
from .speed import iops

cell = functools.partial(cells.cell, "sweep")

KINDS = {"read": (), "write": ("--writes", 100)}
SOME_SIZES = "4k", "64k", "1m"


def on(make_disk, vms=1, **properties):
    return lambda bed: layouts.serving(bed, make_disk, vms, **properties)


RAM = on(layouts.ram)


def shapes():
    for kind, flags in KINDS.items():
        for size in SIZES:
            measure = load(RAM, *flags, "--size", size)
            yield cell("size", kind, size, f"{kind}s of {bytes_text(size)}", measure)
        for depth in DEPTHS:
            yield cell(
                "depth", kind, depth, f"{kind}s at depth {depth}", load(RAM, *flags, "-d", depth)
            )
        for count in 4, 16, 64, 126:  # the most that Linux sends
            measure = load(RAM, *flags, "--segments", count, "--size", 4096 * count)
            yield cell("segments", kind, count, f"{kind}s of {count} separate pages", measure)
    for depth in 1, 32:
        for count in 1, 2, 4, 8:
            measure = load(RAM, "--queues", count, "--depth", depth)
            yield cell(
                "queues",
                f"depth{depth}",
                count,
                f"{several(count, 'queue')} at depth {depth}",
                measure,
            )


def guests():
    for kind, flags in {
        "4k": (),
        "4k-depth1": ("--depth", 1),
        "4k-write": KINDS["write"],
        "64k-in-16": ("--size", "64k", "--segments", 16),
    }.items():
        title = f"{kind}, with no indirect descriptors"
        yield cell("guest", "direct", kind, title, load(RAM, "--direct", *flags))
    for size in SOME_SIZES:
        for pages, huge in ("small", False), ("huge", True):
            measure = load(RAM, "--size", size, huge_pages=huge)
            yield cell("guest", f"{pages}-pages", size, f"{size} reads, {pages} pages", measure)
    for size in SOME_SIZES:
        measure = load(RAM, "--size", size, "--dirty-log")
        yield cell("guest", "dirty-log", size, f"{size} reads with the dirty log on", measure)


def writing(command, size):
    return "--writes", 100, "--write-with", command, "--size", size


def flushing(share):
    return "--writes", 100 - share, "--flushes", share


def commands():
    for size in "64k", "1m":
        measure = load(RAM, *writing("same", size))
        yield cell("command", "write-same", size, f"WRITE SAME of {size}", measure)
    for size in SOME_SIZES:
        measure = load(RAM, *writing("copy", size))
        yield cell("command", "copy", size, f"EXTENDED COPY of {size}", measure, peer_measure=None)
    yield cell("command", "flush", "ram", "half writes, half flushes", load(RAM, *flushing(50)))

    # These leave holes or need zeroes, so they have daemons of their own.
    for size in "4k", "1m":
        mix = "--writes", 50, "--unmaps", 50, "--size", size
        measure = load(on(layouts.ram, purpose=f"unmap {size}"), *mix)
        yield cell("command", "unmap", size, f"half writes, half UNMAPs of {size}", measure)
    zeroes = on(layouts.zeroes)
    for depth in 1, 32:
        measure = load(zeroes, *writing("compare", 512), "--span", "16m", "--depth", depth)
        title = f"COMPARE AND WRITE of a block at depth {depth}"
        yield cell("command", "compare", f"depth{depth}", title, measure)
    measure = load(zeroes, *writing("zeroes", "1m"))
    yield cell("command", "write-zeroes", "1m", "WRITE SAME of 1m of zeroes", measure)
    measure = load(on(layouts.file("aio", "disk")), *flushing(20))
    yield cell("command", "flush", "file", "a flush for four writes, aio on the disk", measure)


def features():
    for unit, limit, amount in (
        ("iops", "rw_ios_per_sec", 10**8),
        ("bytes", "rw_mbytes_per_sec", 10**6),
    ):
        limited = on(layouts.ram, limits={limit: amount})
        for depth in 1, 32:
            title = f"depth {depth}, under a limit on {unit} that is never reached"
            yield cell(
                "feature", f"limit-{unit}", f"depth{depth}", title, load(limited, "-d", depth)
            )
    protected = on(layouts.protected())
    for kind, flags in KINDS.items():
        for size in "4k", "64k":
            yield cell(
                "feature",
                f"protected-{kind}",
                size,
                f"protected {kind}s of {size}; the peer's are unprotected",
                load(protected, *flags, "--size", size, "--protection"),
                peer_measure=load(RAM, *flags, "--size", size),
            )


def files():
    for place in "tmpfs", "disk":
        for engine in "aio", "uring":
            # Fresh daemons, as only one at a time may write the file.
            measure = iops(layouts.file(engine, place), *KINDS["write"])
            yield cell("file", engine, place, f"writes to a file on {place}, {engine}", measure)


def other_layouts():
    for depth in DEPTHS:
        measure = load(on(layouts.null), "--depth", depth)
        yield cell("depth", "null", depth, f"null disk at depth {depth}", measure)
    for count in 1, 2, 8, 24, 48, 96:
        for depth in 1, 32:
            measure = load(on(layouts.ram, count), "--depth", depth)
            yield cell(
                "vms", f"depth{depth}", count, f"{several(count, 'VM')} at depth {depth}", measure
            )


WORKLOADS = [*shapes(), *guests(), *commands(), *features(), *files(), *other_layouts()]

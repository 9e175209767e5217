"""From a virtqueue to a simulated drive's queue and back: 4 KiB random reads, unless stated."""

import time

from . import layouts, simulated
from .cells import bytes_text, several, size_name
from .workload import raced


def reactor_times(daemon):
    (reactor,) = daemon.rpc("framework_get_reactors")["reactors"]
    return reactor["busy"], reactor["busy"] + reactor["idle"]


def reactor_busy_share(bed, daemon):
    """Over most of a measurement that has just begun."""
    end_s = time.monotonic() + 0.9 * bed.seconds
    busy_before, all_before = reactor_times(daemon)
    bed.record_profile()
    time.sleep(max(end_s - time.monotonic(), 0))
    busy_after, all_after = reactor_times(daemon)
    return (busy_after - busy_before) / max(all_after - all_before, 1)


def require_zero_copy(daemon):
    """The drive is given a guest's page only once the balloon's check has passed."""
    bounced = sum(disk["bytes_bounced"] for disk in daemon.rpc("bdev_get_iostat")["bdevs"])
    if bounced:
        raise RuntimeError(f"{bounced} bytes went through bounce buffers:\n{daemon.log()}")


def whole_drive(layout, bed):
    return layout.nvme(simulated.ADDRESS)


def on_simulated_drive(
    vms,
    *flags,
    latency_us=10,
    small_pages=False,
    realistic=True,
    make_disk=whole_drive,
    zero_copy=True,
):
    """With `small_pages` the peer's guests stay on hugepages, as it cannot do without."""

    def measure(bed, target):
        ours = target is bed.ours
        layout = layouts.serving(bed, make_disk, vms)
        layout.simulated = True
        huge_pages = False if small_pages and ours else None
        bed.end_kept_daemons()
        with simulated.give_drive(target.daemon(layout), latency_us, bed.load_cores[0]) as daemon:
            arguments = *bed.load_flags(huge_pages, realistic), "--cpus", bed.load_cores[0], *flags
            with simulated.Guests(daemon, *arguments, *layout.sockets(daemon)) as guests:
                busy_share = reactor_busy_share(bed, daemon)
                report = guests.wait()
            if ours and zero_copy:
                require_zero_copy(daemon)
        if not ours:
            simulated.PEERS_LOCK.unlink(missing_ok=True)
        total = report["total"]
        if not 0 < total["requests"] <= report["drive_commands"]:
            raise RuntimeError(f"the drive saw {report['drive_commands']} commands: {total}")
        return {
            "IOPS": total["iops"],
            "mean latency, us": total["latency_us"]["mean"],
            "interrupts an I/O": total["interrupts_per_io"],
            "reactor busy, %": 100 * busy_share,
            "guests and drive busy, %": 100 * report["busiest_thread_share"],
        }

    return measure


def row(vms, depth, suffix="", detail="", *flags, **properties):
    name = "-".join(filter(None, ("nvme", f"{vms}x{depth}", suffix)))
    title = ", ".join(
        filter(None, (f"simulated NVMe, {several(vms, 'VM')} at depth {depth}", detail))
    )
    return raced(name, title, on_simulated_drive(vms, "--depth", depth, *flags, **properties))


def on_small_pages(vms, depth):
    return row(vms, depth, "small-pages", "only our guests on 4 KiB pages", small_pages=True)


def of_size(size, *flags, suffix="", detail=""):
    return row(8, 8, size_name(size) + suffix, bytes_text(size) + detail, "--size", size, *flags)


TABLE = [
    row(1, 128),
    row(8, 32),
    row(48, 32),
    row(48, 8),
    row(48, 8, "write", "writes", "--writes", 100),
    row(48, 8, "batched", "batched and compact", realistic=False),
    on_small_pages(48, 8),
    row(48, 1),
    of_size(64 << 10),
]

BETWEEN = [
    *(
        row(*shape)
        for shape in ((1, 1), (1, 8), (1, 32), (8, 1), (8, 8), (24, 4), (48, 2), (48, 4))
    ),
    *(of_size(size << 10) for size in (8, 16, 32, 128)),
    of_size(64 << 10, "--segments", 1, suffix="-whole", detail=" in one piece"),
    *(row(vms, 8, f"{n}-queues", f"{n} queues each", "--queues", n) for vms, n in ((1, 8), (8, 4))),
    row(48, 8, "mixed", "70% reads", "--writes", 30),
    row(48, 8, "cold", "a different page for each request", "--buffers", 512),
    *(on_small_pages(*shape) for shape in ((1, 128), (48, 32), (48, 1))),
    *(
        row(*shape, "80us", "a drive of 80 us", latency_us=80)
        for shape in ((1, 128), (8, 32), (48, 32), (48, 8), (48, 1))
    ),
]

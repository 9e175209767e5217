"""NVMe over TCP on loopback, against SPDK's target: 4 KiB random reads, unless stated."""

import contextlib
import socket

from . import layouts
from .cells import several
from .nvme_path import reactor_busy_share
from .targets import PeerDaemon
from .workload import raced

NQN = "nqn.2016-06.io.spdk:bench"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextlib.contextmanager
def nvmf_target(bed, latency_us=0):
    """It has a null disk and the last core, where the load may preempt it."""
    address = {
        "trtype": "tcp",
        "adrfam": "ipv4",
        "traddr": "127.0.0.1",
        "trsvcid": str(free_port()),
    }
    layout = layouts.Layout()
    disk = layout.null(bed.disk_mib)
    if latency_us:
        kinds = "avg_read", "p99_read", "avg_write", "p99_write"
        latencies = {f"{kind}_latency": latency_us for kind in kinds}
        disk = layout.disk("bdev_delay_create", base_bdev_name=disk, **latencies)
    layout.calls["nvmf"] = []
    layout.call("nvmf", "nvmf_create_transport", trtype="tcp")
    layout.call("nvmf", "nvmf_create_subsystem", nqn=NQN, allow_any_host=True)
    layout.call("nvmf", "nvmf_subsystem_add_ns", nqn=NQN, namespace={"bdev_name": disk})
    layout.call("nvmf", "nvmf_subsystem_add_listener", nqn=NQN, listen_address=address)
    target = PeerDaemon(
        *bed.peer.flags,
        "--no-pci",
        *(["--interrupt-mode"] if bed.cores[-1] in bed.load_cores else []),
        config=layout.config(),
        mask=hex(1 << bed.cores[-1]),
        program=bed.options.peer.with_name("nvmf_tgt"),
    )
    target.base_flags = ["-m", target.mask, "-r", target.rpc_socket]  # it has no vhost sockets
    with target:
        yield address


def over_tcp(vms, *flags, latency_us=0, **params):
    def measure(bed, side):
        bed.end_kept_daemons()
        with nvmf_target(bed, latency_us) as address:
            layout = layouts.Layout()
            disk = layout.disk("bdev_nvme_attach_controller", subnqn=NQN, **address, **params)
            layout.scsi(*layout.split(disk + "n1", vms))
            with (
                bed.fresh_daemon(side, layout) as daemon,
                bed.start_load("--completion", "sleep", *flags, *layout.sockets(daemon)) as load,
            ):
                reactor_share = reactor_busy_share(bed, daemon)
                total = load.wait()["total"]
        return {
            "IOPS": total["iops"],
            "reactor's busy cycles an I/O": reactor_share * bed.hertz / total["iops"],
            "mean latency, us": total["latency_us"]["mean"],
            "reactor busy, %": 100 * reactor_share,
            "interrupts an I/O": total["interrupts_per_io"],
        }

    return measure


def row(vms, depth, suffix="", detail="", *flags, **params):
    name = "-".join(filter(None, ("tcp", f"{vms}x{depth}", suffix)))
    title = ", ".join(filter(None, (f"NVMe/TCP, {several(vms, 'VM')} at depth {depth}", detail)))
    return raced(name, title, over_tcp(vms, "--depth", depth, *flags, **params), needs=("peer",))


WORKLOADS = [
    row(1, 1),
    row(1, 32),
    row(1, 128),
    row(8, 32),
    row(48, 8),
    row(48, 1),
    row(1, 32, "slow", "a disk that takes 100 us", latency_us=100),
    row(8, 32, "slow", "a disk that takes 100 us", latency_us=100),
    row(1, 32, "write", "writes", "--writes", 100),
    row(48, 8, "write", "writes", "--writes", 100),
    row(8, 32, "digests", "70% reads, both digests", "--writes", 30, hdgst=True, ddgst=True),
    row(1, 32, "64k", "64 KiB", "--size", "64k"),
    row(8, 8, "64k", "64 KiB", "--size", "64k"),
    row(8, 8, "64k-write", "64 KiB writes", "--size", "64k", "--writes", 100),
]

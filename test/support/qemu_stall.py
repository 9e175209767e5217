"""What a stalled guest's CPUs and queues are doing, to tell whose stall it is."""

import re
import time
from pathlib import Path

from support.daemon import Connection, RpcError
from support.qemu_channels import GuestError, GuestTimeout

MONITOR_PATIENCE_S = DAEMON_PATIENCE_S = 20
BETWEEN_SAMPLES_S = 0.5
FLOATING_POINT = re.compile(r"^(FCW|FPR|[XYZ]MM|Opmask).*\n", re.M)
QUEUE_FIGURES = "avail_index", "used_index", "used_event", "in_flight", "interrupts", "broken"


def monitor_text(qmp, command):
    return qmp("human-monitor-command", {"command-line": command}).replace("\r", "").strip()


def registers(qmp):
    yield f"the VM is {qmp('query-status', {})['status']}"
    yield FLOATING_POINT.sub("", monitor_text(qmp, "info registers -a") + "\n")


def interrupt_controllers(qmp):
    for cpu in qmp("query-cpus-fast", {}):
        arguments = {"command-line": "info lapic", "cpu-index": cpu["cpu-index"]}
        yield qmp("human-monitor-command", arguments).replace("\r", "")


def ring_index(qmp, address):
    return int(monitor_text(qmp, f"xp /1hx {address + 2:#x}").split()[-1], 16)


def vhost_rings(qmp, path, count):
    """Not from x-query-virtio-queue-status, which stops the ring to ask for its index."""
    for queue in range(count):
        ring = qmp("x-query-virtio-vhost-queue-status", {"path": path, "queue": queue})
        if ring["num"]:
            avail, used = (ring_index(qmp, ring[f"{name}-phys"]) for name in ("avail", "used"))
            yield f"  ring {queue}: avail_index={avail} used_index={used}"


def virtio_devices(qmp):
    old = qmp("query-version", {})["qemu"]["major"] < 10
    for device in qmp("x-query-virtio", {}):
        name = f"{device['name']} at {device['path']}"
        if old and device["name"] == "virtio-scsi":
            yield f"{name}: not asked, as QEMU 7.2 would crash"
            continue
        status = qmp("x-query-virtio-status", {"path": device["path"]})
        yield f"{name}: {figures(status, ('started', 'vhost-started', 'broken', 'isr'))}"
        if "vhost-dev" in status:
            yield from vhost_rings(qmp, device["path"], status["vhost-dev"]["nvqs"])


def figures(entry, names):
    return " ".join(f"{name}={entry[name]}" for name in names if name in entry)


def daemon_queues(rpc_socket):
    with Connection(rpc_socket, DAEMON_PATIENCE_S) as daemon:
        for controller in daemon.call("vhost_get_controllers"):
            queues = [queue for session in controller["sessions"] for queue in session["queues"]]
            yield f"{controller['ctrlr']}: {len(queues)} queues run"
            for queue in queues:
                yield f"  queue {queue['queue']}: {figures(queue, QUEUE_FIGURES)}"


def rpc_sockets(vm_description):
    """A test's daemon has its RPC socket beside those that the VM's arguments or XML name."""
    paths = re.findall(r"""path=["']?(/[^\s,"']+)""", vm_description)
    return sorted(filter(Path.exists, {Path(path).with_name("rpc.sock") for path in paths}))


def print_section(title, lines):
    """QEMU or the daemon may be what has stalled, and then that is the finding."""
    print(f"---- stall: {title} ----")
    try:
        for line in lines:
            print(line)
    except (GuestError, RpcError, OSError) as error:
        print(f"no answer: {error}")


def report_stall(execute, vm_description):
    """`execute(command, arguments, timeout)` runs a command of QEMU's monitor."""
    hung = False

    def qmp(command, arguments):
        nonlocal hung
        try:
            return execute(command, arguments, 0 if hung else MONITOR_PATIENCE_S)
        except GuestTimeout:
            hung = True
            raise

    for sample in "first", "second":
        print_section(f"registers, {sample} sample", registers(qmp))
        for path in rpc_sockets(vm_description):
            print_section(f"queues of the daemon at {path}, {sample} sample", daemon_queues(path))
        time.sleep(BETWEEN_SAMPLES_S)
    print_section("local APICs", interrupt_controllers(qmp))
    print_section("QEMU's virtio devices", virtio_devices(qmp))

"""I/O for real guests to do, and what the daemon shows of it."""

import contextlib
import os
import re
from pathlib import Path

from support import usage
from support.calls import delay_device, in_flight, iostat, sessions
from support.daemon import PATIENCE_S, wait_until
from support.qemu_channels import GuestTimeout

FIO = "fio --thread --ioengine=libaio --direct=1 --eta=never"
EXT4_PROGRAMS = ["mkfs.ext4", "e2fsck"]


def rounds(short, soak):
    return soak if os.environ.get("VSCSI_SOAK") == "1" else short


def sparse_file(path, mib):
    with open(path, "ab") as file:
        file.truncate(mib << 20)
    return str(path)


def verifying_fio(*files, mib=4, depth=16, tag="0x5a", options=""):
    """A command that writes blocks marked with `tag` and their offset, and reads each back."""
    jobs = " ".join(f"--name=job{i} --filename={file}" for i, file in enumerate(files))
    return (
        f"{FIO} --rw=randwrite --bsrange=4k-32k --size={mib}m --iodepth={depth} --randrepeat=0 "
        f"--verify=pattern --verify_pattern=%o{tag} --verify_fatal=1 --verify_state_save=0 "
        f"{options} {jobs}"
    )


def exercise_ext4(guest, disk, note=""):
    """Makes a file system, uses it and checks it. Leaves `note` in a file of that name."""
    guest.check(
        f"""mkfs.ext4 -q -F {disk}
        modprobe ext4
        mount -t ext4 {disk} /mnt
        trap 'umount /mnt' EXIT
        {verifying_fio("/mnt/a", "/mnt/b", options="--fsync=64")}
        echo {note} >/mnt/note"""
    )
    guest.check(f"e2fsck -fn {disk}")


class VerifyingLoad:
    """
    Reads and writes on each disk until finish(). Every pass has a tag of its own, so a write that
    is lost, or that lands late, is found just as one that is damaged.
    """

    def __init__(self, guest, *disks, depth=16, mib=8):
        self.guest = guest
        options = "--verify_backlog=64 --output=$log"
        guest.check("rm -f /run/finish")
        self.jobs = [
            guest.start(
                f"""log=$(mktemp)
                while tag=$(printf 0x%08x $((RANDOM << 15 | RANDOM))); do
                    {verifying_fio(disk, mib=mib, depth=depth, tag="$tag", options=options)} ||
                        {{ cat $log; exit 1; }}
                    [ ! -e /run/finish ] || exit 0
                done"""
            )
            for disk in disks
        ]

    def follow(self, guest):
        """After a migration."""
        self.guest = guest
        for job in self.jobs:
            job.guest = guest

    def wait_progress(self, daemon, *bdevs):
        """Until the daemon has completed new reads and writes on each of `bdevs`."""
        for bdev in bdevs:
            for _ in range(12):
                with contextlib.suppress(TimeoutError):
                    wait_for_io(daemon, bdev, timeout=10)
                    break
                self.guest.assert_no_io_errors()
                for job in self.jobs:
                    assert job.running(), job.output()
            else:
                self.guest.report_stall()
                raise GuestTimeout(f"I/O on {bdev} hangs")

    def finish(self):
        self.guest.check("touch /run/finish")
        for job in self.jobs:
            status, output = job.wait()
            assert status == 0, output
        self.guest.assert_no_io_errors()


def wait_for_io(daemon, bdev, count=16, timeout=PATIENCE_S):
    before = iostat(daemon, bdev)

    def progressed():
        now = iostat(daemon, bdev)
        return all(now[key] >= before[key] + count for key in ("num_read_ops", "num_write_ops"))

    wait_until(progressed, f"reads and writes on {bdev}", timeout)


def cores_serving(daemon, controller, guest, disk):
    """Has each of the guest's two CPUs use `disk`. Returns the core that served each one."""

    def queues():
        return sessions(daemon, controller)[0]["queues"]

    cores = []
    for cpu in (0, 1):
        before = {queue["queue"]: queue["requests"] for queue in queues()}
        guest.check(f"taskset -c {cpu} {verifying_fio(disk, mib=1, tag=f'0x1{cpu}')}")
        busiest = max(queues(), key=lambda queue: queue["requests"] - before[queue["queue"]])
        cores.append(busiest["lcore"])
    return cores


def wait_in_flight(daemon, controller):
    wait_until(lambda: in_flight(daemon, controller), f"requests in flight on {controller}")


def delayed(daemon, base, usual_us=2000, rare_us=50000):
    """A device over `base` on which one request in a hundred is overtaken by many others."""
    return delay_device(daemon, base, usual_us, rare_us, name=f"{base}-delayed")


def files_at_rest(pid):
    """None if a bound worker was there: it has a ring, and lingers after the last read."""
    threads = usage.thread_names(pid)
    files = usage.descriptors(pid).values()
    return None if "bound_worker" in threads + usage.thread_names(pid) else files


class Footprint:
    """What an idle daemon's process holds."""

    def __init__(self, daemon):
        process = Path(f"/proc/{daemon.pid}")
        files = wait_until(lambda: files_at_rest(daemon.pid), "the bound workers to leave")
        # Apart, as an RPC connection that has just ended may still be among them.
        self.sockets = sum(file.startswith("socket:") for file in files)
        self.descriptors = len(files) - self.sockets
        self.mappings = (process / "maps").read_text().splitlines()
        self.shared_mappings = usage.shared_mappings(daemon.pid)
        self.private_kib = int(re.search(r"RssAnon:\s*(\d+)", (process / "status").read_text())[1])

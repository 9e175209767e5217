"""A real Linux guest under QEMU's software emulation. It has no network.

with Guest(tmp_path, vhost_scsi(socket_path)) as guest:
    guest.check("dd if=/dev/sda of=/dev/null count=1")
    guest.assert_no_io_errors()
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from shlex import quote

from support.qemu_channels import GuestError, GuestTimeout, Monitor, Shell
from support.qemu_images import initramfs
from support.qemu_packages import CACHE, Kernel, qemu_command
from support.qemu_stall import report_stall

CHECKOUT = Path(__file__).resolve().parents[2]
HUGEPAGES = os.environ.get("VSCSI_HUGEPAGES") == "1"
QEMU_VERSIONS = ("7.2", "10.0")
DISK_MODULES = ("virtio_scsi", "sd_mod", "sg", "virtio_blk")

# Not "max": with ERMS a guest copies memory a byte at a time, which is slow to emulate.
CPU = "Westmere,rdrand=on"

# For the daemon. A reactor that polled through an emulated guest's long gaps would take its core.
SHARING_CORES = ("--poll-time", 20)

KERNEL_ARGUMENTS = " ".join(
    [
        "console=ttyS0 loglevel=5 scsi_mod.scan=sync memhp_default_state=online_movable",
        # A busy host must not look like broken hardware.
        "no_timer_check tsc=reliable nowatchdog rcupdate.rcu_cpu_stall_suppress=1",
        # The rest only saves time.
        "mitigations=off nokaslr rodata=off init_on_alloc=0 audit=0 apparmor=0 lsm=capability",
        "norandmaps",  # or QEMU translates a program anew each time that it runs
        "cryptomgr.notests ipv6.disable=1 i8042.nokbd i8042.noaux noreplace-smp",
        "initcall_blacklist=init_kprobe_trace,cubictcp_register,btf_module_init,slab_sysfs_init,"
        "tracer_init_tracefs,trace_eval_init,crypto_kdf108_init",
    ]
)

KERNEL_ERRORS = re.compile(
    r".*(I/O error|error, dev |FAILED Result|EXT4-fs error|is not a head|BUG:|Oops).*"
)


def device(driver, **properties):
    """QEMU's arguments for a device. True and False become on and off."""
    words = {True: "on", False: "off"}
    settings = [f"{k}={words[v] if isinstance(v, bool) else v}" for k, v in properties.items()]
    return ["-device", ",".join([driver, *settings])]


def vhost_device(driver, socket_path, id, reconnect=False, **properties):
    """`reconnect` may be True, for QEMU 10, or the socket's option in full."""
    option = {False: "", True: ",reconnect-ms=100"}.get(reconnect, f",{reconnect}")
    chardev = f"socket,id={id}-socket,path={socket_path}{option}"
    return ["-chardev", chardev, *device(driver, id=id, chardev=f"{id}-socket", **properties)]


def vhost_scsi(socket_path, id="scsi0", **options):
    return vhost_device("vhost-user-scsi-pci", socket_path, id, **options)


def vhost_blk(socket_path, id="blk0", **options):
    return vhost_device("vhost-user-blk-pci", socket_path, id, **options)


def shared_folder(tag, path, options=""):
    fsdev = f"local,id={tag},path={path},security_model=none,multidevs=remap{options}"
    return ["-fsdev", fsdev, *device("virtio-9p-pci", fsdev=tag, mount_tag=tag)]


class Job:
    """A command in the background of a guest. After a migration, set `guest` to the new one."""

    def __init__(self, guest, command):
        self.guest = guest
        self.command = command
        self.folder = guest.check(
            f"""cd "$(mktemp -d /run/job.XXXXXX)"
            (
                set +e
                (cd "$OLDPWD" && exec setsid sh -c {quote(command)}) &
                echo $! >pid
                wait $!
                echo $? >status
            ) >output 2>&1 &
            until [ -s pid ]; do sleep 0.01; done
            pwd"""
        ).strip()

    def running(self):
        return self.guest.run(f"test -s {self.folder}/status").status != 0

    def output(self):
        return self.guest.check(f"cat {self.folder}/output")

    def signal(self, name="TERM"):
        self.guest.run(f"kill -{name} -$(cat {self.folder}/pid)")

    def wait(self, timeout=None):
        return self.guest.run(
            f"cd {self.folder}; until [ -s status ]; do sleep 0.1; done  # {self.command!r}\n"
            'cat output; exit "$(cat status)"',
            timeout,
        )


class Guest:
    """
    One virtual machine, with its logs under `folder`. `arguments` go to QEMU, and must
    include the memory if `memory_mib` is None.

    root="initramfs" is self-contained: BusyBox, fio and the host's `programs`. It can migrate.
    root="host" sees the host's files at their own paths, and so has all of its programs. What it
    writes stays in its RAM, except under `guest.shared`, which is a folder on both sides.

    boot="kernel" has QEMU load the kernel. With boot="firmware" the firmware looks for a disk.
    `modules` are loaded at each boot. `timeout` is the default for each wait, in seconds.
    """

    def __init__(
        self,
        folder,
        arguments=(),
        *,
        qemu="7.2",
        root="initramfs",
        boot="kernel",
        machine="pc",
        cpus=2,
        memory_mib=256,
        memory_options="",
        kernel_arguments="",
        modules=DISK_MODULES,
        programs=(),
        timeout=120,
    ):
        assert root in ("initramfs", "host") and boot in ("kernel", "firmware")
        self.folder = Path(tempfile.mkdtemp(prefix="guest", dir=folder))
        self.shared = self.folder / "shared"
        self.root = root
        self.modules = modules
        self.timeout = timeout
        self.process = None
        self.launches = 0
        self.show_logs = True
        self.reporting = False

        memory = f"memory-backend-memfd,id=ram,size={memory_mib}M,share=on"
        memory_arguments = [
            *("-machine", "memory-backend=ram", "-m", f"{memory_mib}M{memory_options}"),
            *("-object", memory + (",hugetlb=on" if HUGEPAGES else "")),
        ]
        self.command = [
            *qemu_command(qemu),
            *("-nodefaults", "-no-user-config", "-display", "none", "-nic", "none"),
            *("-accel", "tcg,tb-size=256", "-cpu", CPU, "-smp", cpus),
            *("-machine", machine),
            *(memory_arguments if memory_mib else ()),
            *arguments,  # first, as an IOMMU must come before other devices
            *device("virtio-serial-pci", max_ports=2),
            *device("virtserialport", chardev="shell"),
        ]
        if boot == "kernel":
            self.command += ["-kernel", Kernel().elf, "-initrd", initramfs(programs)]
            self.command += ["-append", f"{KERNEL_ARGUMENTS} {kernel_arguments}"]
        if root == "host":
            self.shared.mkdir()
            self.command += shared_folder("host", "/", ",readonly=on")
            self.command += shared_folder("shared", self.shared)

    def __enter__(self):
        try:
            self.launch()
            self.wait_booted()
        except BaseException:
            self.__exit__(*sys.exc_info())
            raise
        return self

    def __exit__(self, _kind, error, _traceback):
        try:
            # The test's own waits, and pytest's limit on the whole test.
            if isinstance(error, TimeoutError) or "from pytest-timeout" in str(error):
                self.report_stall()
        finally:
            self.close()

    # ---- QEMU's process ----

    def launch(self, *more_arguments):
        """Starts QEMU, and does not wait for the guest to boot."""
        self.monitor, self.shell = Monitor(self.report_stall), Shell(self.report_stall)
        self.launches += 1
        self.console_path = self.folder / f"console{self.launches}.log"
        monitor_fd, shell_fd = self.monitor.qemu_end.fileno(), self.shell.qemu_end.fileno()
        command = [
            *self.command,
            *("-chardev", f"socket,id=monitor,fd={monitor_fd}", "-mon", "monitor,mode=control"),
            *("-chardev", f"socket,id=shell,fd={shell_fd}", "-serial", f"file:{self.console_path}"),
            *more_arguments,
        ]
        with open(self.folder / "qemu.log", "a") as log:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=(monitor_fd, shell_fd),
            )
        self.monitor.qemu_end.close()
        self.shell.qemu_end.close()
        self.qmp("qmp_capabilities")

    def kill(self):
        """SIGKILL. The guest can be launched again."""
        if self.process:
            self.process.kill()
            self.process.wait()
            self.monitor.close()
            self.shell.close()

    def close(self):
        """Kills QEMU and prints its logs, which pytest shows if the test has failed."""
        self.kill()
        logs = sorted(self.folder.glob("*.log"), key=os.path.getmtime) if self.show_logs else []
        for log in logs[-3:]:
            print(f"---- {log} ----\n{log.read_text(errors='replace')[-6000:]}")

    def report_stall(self):
        if self.reporting or not self.process or self.process.poll() is not None:
            return
        self.reporting = True  # as the monitor may time out in its turn
        try:
            report_stall(self.monitor.execute, " ".join(map(str, self.process.args)))
        finally:
            self.reporting = False

    def console(self):
        return self.console_path.read_text(errors="replace")

    def messages(self):
        """What QEMU itself has printed."""
        return (self.folder / "qemu.log").read_text(errors="replace")

    def qmp(self, command, arguments=None, /, **keywords):
        return self.monitor.execute(command, (arguments or {}) | keywords, self.timeout)

    def wait_event(self, name):
        """Takes the oldest such event of the monitor's, and returns its data."""
        return self.monitor.wait_event(name, self.timeout)

    # ---- Booting ----

    def wait_booted(self):
        self.shell.wait_ready(self.timeout)
        if self.root == "host":
            result = self.shell.run(self.host_root_script(), self.timeout, "the host's files")
            assert result.status == 0, result.output
        if self.modules:
            self.check(f"modprobe -a {' '.join(self.modules)}")

    def host_root_script(self):
        kernel = Kernel()
        mount_9p = "mount -t 9p -o trans=virtio,version=9p2000.L,msize=512000"
        return f"""set -e
            modprobe -a 9pnet_virtio 9p overlay
            mkdir /lower /changes /host
            {mount_9p},ro,cache=loose host /lower
            mount -t tmpfs -o size=90% changes /changes
            mkdir /changes/upper /changes/work
            mount -t overlay -o lowerdir=/lower,upperdir=/changes/upper,workdir=/changes/work \
                root /host
            mkdir /dev/shm /dev/pts
            ln -s /proc/self/fd /dev/fd
            for name in dev proc sys; do mount --bind /$name /host/$name; done
            mount -t devpts devpts /host/dev/pts
            mount -t tmpfs shm /host/dev/shm
            mkdir -p /host/usr/lib/modules/{kernel.version} /host{quote(str(self.shared))}
            mount --bind /lower{quote(str(kernel.modules))} /host/usr/lib/modules/{kernel.version}
            {mount_9p},cache=mmap shared /host{quote(str(self.shared))}
            if [ ! -e /host{quote(str(CHECKOUT))} ]; then
                mkdir -p /host{quote(str(CHECKOUT))}
                mount --bind /lower{quote(str(CHECKOUT))} /host{quote(str(CHECKOUT))}
            fi
            ip link set lo up"""

    def reboot(self):
        """The guest restarts itself, without waiting for its disks."""
        self.shell.send("reboot -nf")
        self.wait_booted()

    def reset(self):
        self.qmp("system_reset")
        self.wait_booted()

    # ---- Commands ----

    def in_root(self, command):
        if self.root == "initramfs":
            return command
        environment = {name: value for name, value in os.environ.items() if "VSCSI" in name} | {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "PYTHONPATH": CHECKOUT / "test",
            "XDG_CACHE_HOME": CACHE.parent,
            "HOME": "/root",
        }
        settings = " ".join(f"{name}={quote(str(value))}" for name, value in environment.items())
        script = f"cd {quote(str(CHECKOUT))}\n{command}"
        return f"{settings} exec chroot /host /bin/sh -c {quote(script)}"

    def run(self, command, timeout=None):
        """Runs a shell command as root, and returns its `status` and `output`."""
        return self.shell.run(self.in_root(command), timeout or self.timeout, f"`{command}`")

    def check(self, command, timeout=None):
        """The output of a shell command, every line of which must succeed."""
        status, output = self.run(f"set -e\n{command}", timeout)
        if status != 0:
            raise GuestError(f"`{command}` ended with status {status}:\n{output}")
        return output

    def start(self, command):
        return Job(self, command)

    def wait_until(self, condition, timeout=None):
        self.check(f"until {condition}; do sleep 0.1; done", timeout)

    def disk(self, target, lun=0, host=0):
        """The path of a SCSI disk. Linux hands out the letters in no fixed order."""
        name = self.check(f"ls /sys/bus/scsi/devices/{host}:0:{target}:{lun}/block")
        return f"/dev/{name.strip()}"

    def disk_attribute(self, disk, name):
        return self.check(f"cat /sys/block/{Path(disk).name}/{name}").strip()

    def assert_no_io_errors(self):
        errors = [match[0] for match in KERNEL_ERRORS.finditer(self.check("dmesg"))]
        assert not errors, "the guest's kernel logged:\n" + "\n".join(errors[:20])

    # ---- Migration ----

    def migration_progress(self):
        """QEMU says "completed" a moment before it takes a `cont` again."""
        progress = self.qmp("query-migrate")
        is_early = (
            progress.get("status") == "completed"
            and self.qmp("query-status")["status"] == "finish-migrate"
        )
        return progress | {"status": "finishing"} if is_early else progress

    def wait_migration(self, *states):
        deadline = time.monotonic() + self.timeout
        while (progress := self.migration_progress()).get("status") not in states:
            if progress.get("status") == "failed":
                raise GuestError(f"the migration failed: {progress}")
            if time.monotonic() > deadline:
                self.report_stall()
                raise GuestTimeout(f"the migration is not {states}: {progress}")
            time.sleep(0.02)
        return progress

    def begin_migration(self, destination, bytes_per_second=1 << 40):
        """`destination` is a Guest with the same devices that is not running."""
        with tempfile.TemporaryDirectory() as short_path:
            destination.launch("-incoming", "defer")
            destination.qmp("migrate-incoming", uri=f"unix:{short_path}/migration")
            self.qmp("migrate-set-parameters", {"max-bandwidth": bytes_per_second})
            self.qmp("migrate", uri=f"unix:{short_path}/migration")
            self.wait_migration("active", "pre-switchover", "completed")

    def migrate(self, destination):
        """Ends this QEMU once `destination` runs the guest. Returns QEMU's statistics."""
        self.begin_migration(destination)
        statistics = self.wait_migration("completed")
        destination.wait_migration("completed")
        self.kill()
        return statistics

    def save(self, path):
        """Writes the guest to a file, and lets it run on."""
        self.qmp("stop")
        self.qmp("migrate-set-parameters", {"max-bandwidth": 1 << 40})
        self.qmp("migrate", uri=f"exec:cat >{quote(str(path))}")
        self.wait_migration("completed")
        self.qmp("cont")

    def restore(self, path):
        """Launches QEMU with the guest that save() wrote."""
        self.launch("-incoming", f"exec:cat {quote(str(path))}")
        self.wait_migration("completed")
        self.qmp("cont")

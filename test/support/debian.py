"""Debian roots: a bare one, one with the checkout built as a package, and a guest that boots it."""

import shutil
from shlex import quote

from support.daemon import ROOT
from support.nvme_bed import drive_arguments
from support.qemu import Guest, device, shared_folder
from support.qemu_packages import Kernel, cached, debian_mirror, output_of

CHECKOUT = "root/vscsid"
PACKAGES = "systemd udev kmod qemu-system-x86 cryptsetup-bin"
QUICK_BOOT = "systemd.condition_needs_update=0 systemd.mask=timers.target systemd.mask=getty.target"


def chroot(root, script):
    """Its mounts and processes end with it."""
    private = ["unshare", "--pid", "--fork", f"--root={root}", "--mount-proc"]
    environment = ["env", "-i", "PATH=/usr/sbin:/usr/bin", "DEBIAN_FRONTEND=noninteractive"]
    return output_of(*environment, *private, "sh", "-ec", script)


def bootstrapped(release):
    """A minimal root, in the cache."""

    def bootstrap(root):
        output_of("debootstrap", "--variant=minbase", release, root, debian_mirror())

    return cached(f"debian-{release}", bootstrap)


def copy_checkout(target):
    """What was built last time stays."""
    target.mkdir(exist_ok=True)
    for old in set(target.iterdir()) - {target / "build"}:
        shutil.rmtree(old) if old.is_dir() else old.unlink()
    names = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    output_of("cp", "--archive", "--parents", *names.splitlines(), target, cwd=ROOT)


def built_root():
    root = bootstrapped("trixie")
    copy_checkout(root / CHECKOUT)
    chroot(
        root,
        f"""printf '#!/bin/sh\\nexit 101\\n' >/usr/sbin/policy-rc.d  # start no service
        chmod +x /usr/sbin/policy-rc.d
        cd /{CHECKOUT}
        scripts/install-packages.sh deb
        apt-get install --yes --no-install-recommends {PACKAGES}
        apt-get clean
        rm /usr/sbin/policy-rc.d
        ./configure --enable-werror
        make -j$(nproc) deb""",
    )
    return root


class SystemdGuest(Guest):
    """systemd is process 1. It has an IOMMU, and a drive whose images are in `folder`."""

    def __init__(self, folder, root, arguments=()):
        disk = folder / "root.img"
        output_of("mkfs.ext4", "-q", "-d", root, disk, "16G")
        # The command channel starts in the background, and is asked to mount the root.
        first = (
            "mknod /dev/null c 1 3; /init & until [ -e /run/boot ]; do sleep 0.1; done; . /run/boot"
        )
        super().__init__(
            folder,
            [
                *device("intel-iommu", intremap=True),
                *drive_arguments(folder, "plain"),
                *("-drive", f"file={disk},if=virtio,format=raw,cache=unsafe"),
                *shared_folder("modules", Kernel().modules, ",readonly=on"),
                *arguments,
            ],
            machine="q35,kernel-irqchip=split",
            memory_mib=2048,
            kernel_arguments=f'intel_iommu=on {QUICK_BOOT} rdinit=/bin/sh -- -c "{first}"',
            modules=(),
            timeout=600,
        )

    def wait_booted(self):
        super().wait_booted()
        modules = f"/mnt/usr/lib/modules/{Kernel().version}"
        script = f"""set -e
            modprobe -a virtio_blk ext4 9pnet_virtio 9p
            mount /dev/vda /mnt
            rm -f /mnt/var/lib/apt/lists/*_* /mnt/var/lib/man-db/auto-update  # both cost minutes
            mkdir -p {modules}
            mount -t 9p -o trans=virtio,ro,cache=loose modules {modules}
            echo 'cd /mnt; mount --move . /; exec chroot . /usr/lib/systemd/systemd' >/run/next
            mv /run/next /run/boot
            until [ -e /proc/1/root/run/systemd/private ]; do sleep 0.2; done"""
        result = self.shell.run(script, self.timeout, "systemd")
        assert result.status == 0, result.output
        self.run("systemctl is-system-running --wait")

    def in_root(self, command):
        return f"exec chroot /proc/1/root bash -c {quote(f'cd /{CHECKOUT}; {command}')}"

    def reboot(self):
        self.shell.send(self.in_root("systemctl reboot"))
        self.wait_booted()

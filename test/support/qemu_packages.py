"""Debian packages that the guest tests unpack instead of installing: a kernel, and QEMU 10."""

import fcntl
import lzma
import os
import shutil
import subprocess
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "vscsid"
RELEASE = "bookworm"
BACKPORTS = f"{RELEASE}-backports"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
XZ_MAGIC = b"\xfd7zXZ\0"


def output_of(*command, **options):
    """Runs a host program, which may be in sbin, and raises with its messages if it fails."""
    environment = os.environ | {"PATH": os.environ["PATH"] + ":/usr/sbin:/sbin", "LC_ALL": "C"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, **options)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def cached(name, fill):
    """The cache's folder `name`, which `fill(folder)` makes once, however many processes ask."""
    folder = CACHE / name
    if folder.exists():
        return folder
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            partial = CACHE / f"{name}.partial"
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            fill(partial)
            partial.rename(folder)
    return folder


def debian_mirror():
    selection = ["Origin: Debian", f"Codename: {RELEASE}", "Identifier: Packages"]
    mirrors = output_of("apt-get", "indextargets", "--format", "$(REPO_URI)", *selection).split()
    if not mirrors:
        raise RuntimeError(f"apt knows no source of Debian {RELEASE}; run apt-get update")
    return mirrors[0]


class PrivateApt:
    """apt with its lists and downloads in `folder`. It needs no root and changes no system file."""

    def __init__(self, folder, suites=(RELEASE, BACKPORTS)):
        self.folder = folder
        self.archives = folder / "archives"
        (self.archives / "partial").mkdir(parents=True)
        (folder / "lists/partial").mkdir(parents=True)
        source = f"deb [signed-by={KEYRING}] {debian_mirror()}"
        (folder / "sources.list").write_text(
            "".join(f"{source} {suite} main\n" for suite in suites)
        )
        self.run("apt-get", "update", "--error-on=any")

    def run(self, program, *arguments):
        settings = {
            "Dir::Etc::SourceList": self.folder / "sources.list",
            "Dir::Etc::SourceParts": "-",
            "Dir::State::Lists": self.folder / "lists",
            "Dir::Cache": self.folder,
            "Debug::NoLocking": 1,
            "Acquire::Retries": 3,
        }
        options = [f"-o{key}={value}" for key, value in settings.items()]
        return output_of(program, *options, *arguments, cwd=self.archives)

    def unpack_downloads(self, root):
        for package in self.archives.glob("*.deb"):
            output_of("dpkg-deb", "--extract", package, root)
        shutil.rmtree(self.folder)


def fetch_kernel(root):
    apt = PrivateApt(root / "apt")
    dependencies = apt.run("apt-cache", "depends", f"linux-image-amd64/{RELEASE}").split()
    apt.run("apt-get", "download", dependencies[dependencies.index("Depends:") + 1])
    apt.unpack_downloads(root)

    (compressed,) = root.glob("boot/vmlinuz-*")
    output_of("depmod", "--basedir", root, compressed.name.removeprefix("vmlinuz-"))
    # Given the plain ELF file, an emulated CPU is spared seconds of decompression at every boot.
    image = compressed.read_bytes()
    (root / "vmlinux").write_bytes(
        lzma.LZMADecompressor().decompress(image[image.index(XZ_MAGIC) :])
    )


def fetch_qemu_10(root):
    apt = PrivateApt(root / "apt")
    names = ["qemu-system-x86", "qemu-system-common", "qemu-system-data", "seabios"]
    apt.run("apt-get", "download", *(f"{name}/{BACKPORTS}" for name in names))
    apt.unpack_downloads(root)


class Kernel:
    def __init__(self):
        self.root = cached("kernel", fetch_kernel)
        (self.modules,) = self.root.glob("lib/modules/*")
        self.version = self.modules.name
        self.elf = self.root / "vmlinux"
        self.compressed = self.root / f"boot/vmlinuz-{self.version}"


def qemu_command(version):
    """The start of a command line that runs QEMU "7.2" (the system's) or "10.0"."""
    if version == "7.2":
        return ["qemu-system-x86_64"]
    assert version == "10.0", f"there is no QEMU {version}"
    usr = cached("qemu-10.0", fetch_qemu_10) / "usr"
    return [usr / "bin/qemu-system-x86_64", "-L", usr / "share/qemu", "-L", usr / "share/seabios"]

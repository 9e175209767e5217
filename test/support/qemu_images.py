"""What a test guest boots: its initramfs, and disks that firmware can start it from."""

import hashlib
import re
import shutil
from pathlib import Path

from support.qemu_packages import Kernel, cached, output_of

INIT = Path(__file__).with_name("qemu_init.sh")
MODULES = """virtio_pci virtio_console virtio_scsi sd_mod sg virtio_blk virtio_mem ext4
    virtio_balloon 9p 9pnet_virtio overlay virtio_net crc32c_generic nvmet_tcp"""

# fio links these for engines that no test uses. With what they pull in they are 75 MB, which a
# guest would unpack at each boot and relocate at each start of fio.
UNUSED_LIBRARIES = re.compile(r"lib(gfapi|nbd|ibverbs|rdmacm|rados|rbd|pmemblk|pmem)\.so")


def copy_into(root, path):
    target = root / Path(path).relative_to("/")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(path, target)


def symbols(path, which):
    return set(output_of("nm", "--dynamic", which, "--format=just-symbols", path).split())


def write_empty_library(target, real_library, program):
    """Defines what `program` takes from the library, as functions that trap."""
    offered = {name.replace("@@", "@") for name in symbols(real_library, "--defined-only")}
    source, versions = "", {}
    for symbol in symbols(program, "--undefined-only") & offered:
        name, _, version = symbol.partition("@")
        source += f"void {name}(void) {{ __builtin_trap(); }}\n"
        if version:
            versions[version] = versions.get(version, "") + f"{name};"
    script = target.with_suffix(".map")
    script.write_text("".join(f"{v} {{ {names} }};" for v, names in versions.items()) or "{ *; };")
    link = ["-shared", "-nostdlib", f"-Wl,--version-script={script}", "-o", target]
    output_of("gcc", *link, "-xc", "-", input=source)
    script.unlink()


def add_program(root, program):
    shutil.copy(program, root / "usr/bin")
    listing = output_of("ldd", program)
    if program.name == "fio":  # others get the real ones, which the loader finds first
        for name, path in re.findall(r"(\S+) => (/\S+)", listing):
            if UNUSED_LIBRARIES.match(name) and name in output_of("readelf", "--dynamic", program):
                write_empty_library(root / "lib" / name, path, program)
        listing = output_of("env", f"LD_LIBRARY_PATH={root}/lib", "ldd", program)
    for path in re.findall(r"(/\S+) \(0x", listing):
        if not Path(path).is_relative_to(root):
            copy_into(root, path)


def add_modules(root, kernel):
    """BusyBox's modprobe knows no soft dependencies, so they are listed as plain ones."""
    folder = root / "lib/modules" / kernel.version
    folder.mkdir(parents=True)
    modprobe = ["modprobe", "-C/dev/null", "-d", kernel.root, "-S", kernel.version]
    dependencies = {}
    for module in MODULES.split():
        order = re.findall(r"insmod (\S+)", output_of(*modprobe, "--show-depends", module))
        names = list(dict.fromkeys(Path(shutil.copy(path, folder)).name for path in order))
        dependencies |= {name: [] for name in names if name not in dependencies}
        dependencies[names[-1]] = names[-2::-1]
    lines = [f"{name}: {' '.join(needs)}\n" for name, needs in dependencies.items()]
    (folder / "modules.dep").write_text("".join(lines))


def initramfs(programs=()):
    """BusyBox, fio, disk drivers and the host's `programs`. It is built once and cached."""
    kernel = Kernel()
    paths = [Path(output_of("which", name).strip()) for name in ("fio", *programs)]

    def build(folder):
        root = folder / "root"
        for name in ("bin", "dev", "etc", "lib", "mnt", "proc", "run", "sys", "tmp", "usr/bin"):
            (root / name).mkdir(parents=True)
        shutil.copy("/bin/busybox", root / "bin")
        for applet in set(output_of("/bin/busybox", "--list").split()) - {"busybox"}:
            (root / "bin" / applet).symlink_to("busybox")
        Path(shutil.copy(INIT, root / "init")).chmod(0o755)
        add_modules(root, kernel)
        for path in paths:
            add_program(root, path)
        names = output_of("find", ".", cwd=root)
        output_of("cpio", "-o", "-Hnewc", "-R0:0", "-O../initramfs", input=names, cwd=root)
        shutil.rmtree(root)

    recipe = hashlib.sha256(kernel.version.encode())
    for path in (Path(__file__), INIT, *paths):
        recipe.update(path.read_bytes())
    return cached(f"initramfs-{recipe.hexdigest()[:16]}", build) / "initramfs"


def write_boot_disk(path, kernel_arguments, programs=()):
    """A FAT disk with the test guest on it: SYSLINUX for a BIOS, and systemd-boot for UEFI."""

    def put(name, source="-", text=None):
        output_of("mcopy", "-i", path, source, f"::{name}", input=text)

    output_of("mkfs.fat", "-C", path, str(64 * 1024))
    output_of("mmd", "-i", path, "EFI", "EFI/BOOT", "loader", "loader/entries")
    put("linux", Kernel().compressed)
    put("initrd", initramfs(programs))
    put("syslinux.cfg", text=f"default /linux initrd=/initrd {kernel_arguments}\n")
    put("EFI/BOOT/BOOTX64.EFI", "/usr/lib/systemd/boot/efi/systemd-bootx64.efi")
    put(
        "loader/entries/linux.conf",
        text=f"linux /linux\ninitrd /initrd\noptions {kernel_arguments}\n",
    )
    output_of("syslinux", "--install", path)

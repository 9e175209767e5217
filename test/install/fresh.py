"""`make test-fresh`: the README's commands, on a Debian 12 that has nothing installed."""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.debian import CHECKOUT, bootstrapped, copy_checkout
from support.manual import PROLOGUE, commands, write_program, write_stand_ins
from support.qemu_packages import CACHE, RELEASE, output_of

# All that a root takes from this machine: how to reach the mirrors of apt and pip.
NETWORK_FILES = "etc/hosts", "etc/resolv.conf", "etc/pip.conf", "usr/local/share/ca-certificates"
NETWORK_VARIABLES = "http_proxy", "https_proxy", "no_proxy", "PIP_INDEX_URL"

# Not chroot, in which tests could make no namespace of their own.
ENTER = """root=$1; shift
mount --bind "$root" "$root"
cd "$root"
mount --rbind /dev dev
mount --rbind /sys sys
mount -t proc proc proc
mount -t tmpfs shm dev/shm
pivot_root . mnt
umount --lazy /mnt
exec "$@"
"""

BUILD = """apt-get update --quiet
advice=$(./configure 2>&1 | grep 'apt-get install' || true)
DEBIAN_FRONTEND=noninteractive ${advice:?} --quiet --yes --no-install-recommends
./configure
make -j"$(nproc)"
"""


def scripts(stages):
    """Each has a root of its own, so that none can lean on what another has installed."""
    # In a subshell, which stops the block's daemon as it ends.
    serve = f"(PATH=/opt:$PATH\n{PROLOGUE}{commands('README.md')})"
    bench = "make bench PAIRS=1 DURATION=0.1 BENCH_FLAGS='--guest-mib 128'"
    return {
        "build": BUILD,
        "demo": f"scripts/demo.sh\n{serve}\n{bench}",
        "test": shlex.join(["scripts/test.sh", *stages]),
    }


def make_root(root):
    output_of("cp", "--archive", bootstrapped(RELEASE), root)
    present = [name for name in NETWORK_FILES if Path("/", name).exists()]
    output_of("cp", "--recursive", "--dereference", "--parents", *present, root, cwd="/")
    (root / "etc/apt/apt.conf.d/99network").write_text(output_of("apt-config", "dump", "Acquire"))
    write_program(root / "usr/sbin/policy-rc.d", "#!/bin/sh\nexit 101\n")  # start no service
    (root / "etc/dpkg/dpkg.cfg.d/quick").write_text("force-unsafe-io\n")
    write_stand_ins(root / "opt", qemu=["/usr/bin/qemu-system-x86_64"])
    copy_checkout(root / CHECKOUT)
    output_of("git", "init", root / CHECKOUT)


def passes(script):
    """Its mounts and processes end with it."""
    environment = {name: os.environ[name] for name in NETWORK_VARIABLES if name in os.environ}
    environment |= {"PATH": "/usr/sbin:/usr/bin", "HOME": "/root", "LANG": "C.UTF-8"}
    with tempfile.TemporaryDirectory(prefix="fresh.", dir=CACHE) as folder:
        root = Path(folder, "root")
        make_root(root)
        private = ["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", ENTER, "sh", root]
        # With `exit`, the shell stays as process 1 and reaps orphans.
        shell = ["bash", "-exc", f"cd /{CHECKOUT}\n{script}\nexit"]
        done = subprocess.run([*private, *shell], env=environment, stdin=subprocess.DEVNULL)
    return done.returncode == 0


def main():
    parser = argparse.ArgumentParser(prog="make test-fresh", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help="for scripts/test.sh")
    stages = parser.parse_args().stages
    if os.geteuid() or not shutil.which("debootstrap"):
        return "make test-fresh needs root, and the package debootstrap"
    CACHE.mkdir(parents=True, exist_ok=True)
    failed = []
    for name, script in scripts(stages).items():
        print(f"==== fresh root: {name}", flush=True)
        if not passes(script):
            failed.append(name)
    if failed:
        return f"FAILED in a fresh root: {' '.join(failed)}"
    print("The README's commands work in a fresh root.")
    return 0


if __name__ == "__main__":
    sys.exit(main())

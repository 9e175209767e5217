"""Checks that includes run one way, as doc/architecture.md says. Prints each that does not."""

import graphlib
import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SEARCHED = ["include", "lib", "src/vscsid"]

BASE = ["lib/util", "lib/mem", "lib/reactor"]
DRIVERS = [f"lib/bdev/{path.name}" for path in ROOT.glob("lib/bdev/*") if path.is_dir()]
LIBRARIES = [*BASE, "lib/rpc", "lib/nvme", "lib/bdev", *DRIVERS, "lib/scsi", "lib/vhost"]
LIBRARIES += ["lib/nbd"]
VHOST = [*BASE, "lib/bdev", "lib/scsi", "lib/vhost"]
DAEMON = [*LIBRARIES, "src/vscsid/host", "src/vscsid/spdk", "src/vscsid/config"]

# What each folder, or a file that is a layer by itself, may include besides its own files.
USES = {
    "lib/util": [],
    "lib/mem": ["lib/util"],
    "lib/reactor": ["lib/util", "lib/mem"],
    "lib/rpc": BASE,
    "lib/nvme": BASE,
    "lib/nvme/pcie": [*BASE, "lib/nvme"],
    "lib/nvme/tcp": [*BASE, "lib/nvme"],
    "lib/bdev": BASE,
    **{driver: [*BASE, "lib/bdev"] for driver in DRIVERS},
    "lib/bdev/nvme": [*BASE, "lib/bdev", "lib/nvme"],
    "lib/bdev/mirror": [*BASE, "lib/bdev", "lib/bdev/raid"],
    "lib/bdev/null": [*BASE, "lib/bdev", "lib/bdev/ram"],
    "lib/nbd": [*BASE, "lib/bdev"],
    "lib/scsi": [*BASE, "lib/bdev"],
    "lib/vhost": [*BASE, "lib/bdev", "lib/scsi"],
    "lib/vhost/ring": [*BASE, "lib/vhost"],
    "lib/vhost/user": [*VHOST, "lib/vhost/ring"],
    "lib/vhost/scsi": [*VHOST, "lib/vhost/ring", "lib/vhost/user"],
    "lib/vhost/blk": [*VHOST, "lib/vhost/ring", "lib/vhost/user"],
    "lib/frontend": ["lib/util"],
    "src/vscsi-perf": ["lib/util", "lib/frontend"],
    "src/vscsi-unlock": ["lib/util", "lib/mem", "lib/bdev/crypto"],
    "src/vscsid/host": LIBRARIES,
    "src/vscsid/spdk": [*BASE, "lib/rpc"],
    "src/vscsid/config": [*BASE, "lib/rpc", "lib/bdev", "src/vscsid/host", "src/vscsid/spdk"],
    "src/vscsid/spdk/replay": [*BASE, "lib/rpc", "src/vscsid/spdk", "src/vscsid/config"],
    "src/vscsid/rpc": DAEMON,
    "src/vscsid": [*DAEMON, "src/vscsid/spdk/replay"],
}

# A public header is named after its folder, or after a file in it. These are not.
OWNERS = {
    "bdev/hosts": "lib/bdev",
    "version": "lib/util",
    "bdev/memory": "lib/bdev/ram",
    "bdev/nvme_tcp": "lib/bdev/nvme",
    "bdev/luks_unlock": "lib/bdev/crypto",
}


def owner_of(public):
    if public in OWNERS or (ROOT / "lib" / public).is_dir():
        return OWNERS.get(public, f"lib/{public}")
    (source,) = ROOT.glob(f"lib/{public}.c" if "/" in public else f"lib/*/{public}.c")
    return str(source.parent.relative_to(ROOT))


def folder_of(path):
    name = str(path.relative_to(ROOT))
    if public := re.fullmatch(r"include/vscsi/(.*)\.h", name):
        return owner_of(public[1])
    stem = str(Path(name).with_suffix(""))
    return stem if stem in USES else str(Path(name).parent)


def library_of(folder):
    return folder.split("/")[:2]


def objection(source, header):
    user, owner = folder_of(source), folder_of(header)
    if user not in USES:
        return f"{user} is not among the layers of {Path(__file__).name}"
    if owner != user and owner not in USES[user]:
        return f"{user} may not use {owner}"
    is_public = header.is_relative_to(ROOT / "include")
    if not is_public and (
        library_of(owner) != library_of(user) or source.is_relative_to(ROOT / "include")
    ):
        return f"that header is private to {owner}"
    if header.name == "core.h" and owner != user:
        return "a driver has only driver.h and its like"
    return None


def objections():
    graphlib.TopologicalSorter(USES).prepare()  # raises if the table has a circle
    for top in ["include", "lib", "src"]:
        for source in sorted((ROOT / top).rglob("*.[ch]")):
            for name in re.findall(r'^#include "(.*)"', source.read_text(), re.MULTILINE):
                places = [source.parent, *(ROOT / folder for folder in SEARCHED)]
                header = next(p / name for p in places if (p / name).exists()).resolve()
                if reason := objection(source, header):
                    yield f"{source.relative_to(ROOT)}: includes {name}, but {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(objections()) or 0)

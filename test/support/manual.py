"""The shell blocks of the README and doc/, as scripts. doc/testing.md gives the markers."""

import dataclasses
import re
import shlex
from pathlib import Path

from support.daemon import BIN, ROOT
from support.qemu_packages import qemu_command

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("doc/*.md"))]}
MARKERS = ("", "drive", "root", "peer", "slow")
PIECE = re.compile(
    r"^<!-- given: (?P<given>[^\n]*) -->$|^```(?P<info>[^\n]*)\n(?P<text>.*?)^```$", re.M | re.S
)
STARTS_DAEMON = re.compile(r"^\S*vscsid .*&$|systemctl", re.M)

PROLOGUE = r"""set -e -o pipefail
trap 'status=$?; kill $(jobs -p) 2>/dev/null || true; wait; exit $status' EXIT
PS4='+ ${SECONDS}s '
set -x
"""
START_DAEMON = "vscsid &\nvscsi-rpc -r 600 framework_wait_init\n"

# It takes the arguments, connects to the sockets, and quits before the guest runs.
QEMU = """#!/bin/bash
[[ $1 == --version ]] && exec {qemu} --version
words=()
for word; do [[ $word == ... ]] || words+=("${{word/#kvm/tcg}}"); done
echo quit | {qemu} "${{words[@]}}" -S -display none -monitor stdio >/dev/null
"""


@dataclasses.dataclass
class Block:
    marker: str
    text: str


def blocks(page):
    """Each has the hidden commands that it takes for granted at its start."""
    given = ""
    for piece in PIECE.finditer(PAGES[page].read_text()):
        if piece["given"]:
            given += piece["given"] + "\n"
        elif piece["info"].split()[:1] == ["sh"]:
            yield Block(piece["info"].removeprefix("sh").strip(), given + piece["text"])
            given = ""


def commands(page, marker=""):
    return "".join(block.text for block in blocks(page) if block.marker == marker)


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


def write_stand_ins(folder, qemu=None):
    """Tests run as root, and a guest that the manual starts has nothing to boot."""
    qemu = shlex.join(map(str, qemu or qemu_command("10.0")))
    write_program(folder / "qemu-system-x86_64", QEMU.format(qemu=qemu))
    write_program(folder / "sudo", '#!/bin/sh\nexec "$@"\n')


def write_script(home, text, checkout=None):
    """
    A script that runs `text` with all of its files and sockets under the empty folder `home`.
    It runs in `checkout`, or else in a folder that looks like one that is built.
    """
    tools, work = home / "tools", Path(checkout or home / "work")
    tools.mkdir()
    write_stand_ins(tools)
    for path in (ROOT / "scripts").glob("*.*"):
        (tools / f"vscsi-{path.stem}").symlink_to(path)
    if not checkout:
        (work / "build").mkdir(parents=True)
        (work / "build/bin").symlink_to(BIN)
        (work / "scripts").symlink_to(ROOT / "scripts")
    script = home / "page.sh"
    write_program(
        script,
        f"""#!/bin/bash
        unset STATE_DIRECTORY XDG_STATE_HOME
        export HOME={home} TMPDIR={home} XDG_RUNTIME_DIR={home} USER=root
        export VSCSI_RPC_SOCKET={home}/vscsid/rpc.sock # never the service of this machine
        PATH={home}/.local/bin:{tools}:{BIN}:$PATH
        cd {work} || exit
        {PROLOGUE}{"" if STARTS_DAEMON.search(text) else START_DAEMON}{text}""",
    )
    return script

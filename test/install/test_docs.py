"""The commands that the manual shows. doc/testing.md says where those with a marker run."""

import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
from support.daemon import PATIENCE_S, ROOT
from support.manual import MARKERS, PAGES, PIECE, blocks, commands, write_script

sys.path.append(str(ROOT / "scripts"))
from vscsi.shell import main_parser  # noqa: E402
from vscsi.syntax import Command, load_groups  # noqa: E402

GROUPS = load_groups()
METHODS = {method["name"]: method for group in GROUPS for method in group["methods"]}
CLIENT_CALL = re.compile(r"(?:^|sudo |\$\()(?:vscsi-rpc|scripts/rpc\.py) ([^|<>)\n]*)", re.M)


def run(script):
    log = script.with_suffix(".log")
    with log.open("w") as output:
        shell = subprocess.Popen(
            script, stdin=subprocess.DEVNULL, stdout=output, stderr=output, process_group=0
        )
    try:
        return shell.wait(2 * PATIENCE_S)
    finally:
        if shell.returncode is None:
            os.killpg(shell.pid, signal.SIGKILL)
        print(log.read_text(errors="replace")[-6000:])


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_a_page_runs(page, home, request):
    text = commands(page)
    builds = re.search(r"^[^#]*\bmake\b", text, re.M)
    assert run(write_script(home, text, builds and request.getfixturevalue("clone"))) == 0


def test_a_command_that_fails_fails_its_page(home):
    assert run(write_script(home, "vscsi-rpc bdev_get_bdevs -b missing | cat\ntrue\n")) == 1


@pytest.mark.parametrize("page", PAGES)
def test_blocks_that_cannot_run_here_are_well_formed(page):
    for block in blocks(page):
        assert block.marker in MARKERS
        subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)
        for line in CLIENT_CALL.findall(block.text.replace("\\\n", "") if block.marker else ""):
            words = main_parser(GROUPS).parse_args(shlex.split(line, comments=True)).words
            if words:
                Command(METHODS[words[0]]).parse(words[1:])


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = PIECE.sub("", PAGES[page].read_text())
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / (name or page)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", one).replace(" ", "-") for one in headings]

"""What a new user starts from: a clone, built once for all of these tests."""

import os
import tempfile
from pathlib import Path

import pytest
from support.daemon import ROOT
from support.qemu_packages import output_of


@pytest.fixture(scope="session")
def clone(tmp_path_factory):
    """Of a repository that has the files as they are now, committed or not."""
    origin, folder = tmp_path_factory.mktemp("origin"), tmp_path_factory.mktemp("clone")
    git = ["git", f"--git-dir={origin}", f"--work-tree={ROOT}"]
    output_of("git", "init", "--bare", origin)
    output_of(*git, "add", "--all")
    output_of(*git, "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-mtest")
    output_of("git", "clone", origin.as_uri(), folder)
    output_of("./configure", cwd=folder)
    output_of("make", f"-j{len(os.sched_getaffinity(0))}", cwd=folder)
    return folder


@pytest.fixture(scope="session")
def open_folder():
    """Unlike pytest's own, other users can enter it, and its path is short enough for sockets."""
    with tempfile.TemporaryDirectory(prefix="vscsi.") as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)


@pytest.fixture
def home(open_folder):
    return Path(tempfile.mkdtemp(dir=open_folder))

"""What `configure` tells someone whose machine lacks packages."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture
def configure(tmp_path):
    """Runs a copy, so that the checkout's own build stays as it is."""
    script = shutil.copy(CHECKOUT / "configure", tmp_path)

    def run(*options, **environment):
        return subprocess.run(
            [script, *options], capture_output=True, text=True, env=os.environ | environment
        )

    return run


def test_missing_libraries_are_all_named(configure, tmp_path):
    done = configure(PKG_CONFIG_LIBDIR=str(tmp_path), PKG_CONFIG_PATH="")

    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == (
        "  apt-get install libdpdk-dev liburing-dev libjson-c-dev uuid-dev libblkid-dev"
        " libisal-dev libsystemd-dev libgcrypt20-dev libcryptsetup-dev"
    )
    assert not (tmp_path / "build").exists()


def test_missing_headers_are_all_named(configure):
    done = configure(CC="gcc -nostdinc")

    assert done.returncode == 1
    assert done.stderr.splitlines()[-1] == "  apt-get install libaio-dev libnvme-dev libcunit1-dev"


def test_a_bare_machine_is_told_the_list_that_the_scripts_install(configure, tmp_path):
    (tmp_path / "dirname").symlink_to(shutil.which("dirname"))

    needed = configure("--list-packages", PATH=str(tmp_path))
    done = configure(PATH=str(tmp_path))

    assert needed.stdout.startswith("build-essential make pkg-config python3 libdpdk-dev ")
    assert done.stderr.endswith(f"  apt-get install {needed.stdout}")


@pytest.mark.parametrize(
    ("options", "flavour"),
    [([], "release"), (["--enable-debug"], "debug"), (["--enable-asan"], "asan")],
)
def test_the_chosen_flavour_is_recorded(configure, tmp_path, options, flavour):
    assert configure(*options).returncode == 0
    assert f"DEFAULT_FLAVOUR := {flavour}\n" in (tmp_path / "build/config.mk").read_text()


@pytest.mark.parametrize(("options", "recorded"), [([], "yes"), (["--without-rbd"], "")])
def test_ceph_is_built_unless_it_is_declined(configure, tmp_path, options, recorded):
    assert configure(*options).returncode == 0
    assert f"WITH_RBD := {recorded}\n" in (tmp_path / "build/config.mk").read_text()


def test_ceph_is_required_only_when_it_is_asked_for(configure, tmp_path):
    (tmp_path / "rbd").mkdir()
    (tmp_path / "rbd/librbd.h").write_text("#error as if it were missing\n")

    assert "without Ceph" in configure(CPATH=str(tmp_path)).stdout
    assert configure("--with-rbd", CPATH=str(tmp_path)).stderr.endswith("install librbd-dev\n")


def test_an_unknown_option_is_refused(configure):
    done = configure("--with-everything")

    assert done.returncode == 2
    assert "'--with-everything'" in done.stderr

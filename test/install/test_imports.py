"""The README's commands run on a Python with no package added, whatever this machine has."""

import subprocess

import pytest
from support.daemon import ROOT

LEFT_OUT = {
    *("bench.plots", "bench.report", "vscsi.metrics"),  # the manual names the packages they need
    *("bench.__main__", "bench.test_bench"),  # the one runs as it is imported; the other runs it
}


def bare_python(*arguments):
    """-S leaves out every folder of packages."""
    command = ["/usr/bin/python3", "-B", "-S", *arguments]
    environment = {"PYTHONPATH": "test:scripts"}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize("package", ["test/support", "test/bench", "scripts/vscsi"])
def test_a_package_needs_only_the_standard_library(package):
    modules = {f"{path.parent.name}.{path.stem}" for path in (ROOT / package).glob("*.py")}
    done = bare_python("-c", f"import {', '.join(sorted(modules - LEFT_OUT))}")
    assert done.returncode == 0, done.stderr


def test_an_installed_package_is_out_of_reach():
    assert "No module named 'matplotlib'" in bare_python("-c", "import matplotlib").stderr

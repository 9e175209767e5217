"""The Debian package and `make install`, used from outside the clone that made them."""

import contextlib
import os
import re
import subprocess

import pytest
from support.daemon import Daemon
from support.qemu import Guest, vhost_scsi
from support.qemu_packages import output_of

PROGRAMS = {
    "vscsid",
    "vscsi-exporter",
    "vscsi-perf",
    "vscsi-rpc",
    "vscsi-setup",
    "vscsi-top",
    "vscsi-unlock",
}
DAEMON_USER, QEMU_USER, VM_GROUP = 60001, 60002, 60003


def as_user(user, *groups):
    membership = f"--groups={','.join(map(str, groups))}" if groups else "--clear-groups"
    return ["setpriv", f"--reuid={user}", f"--regid={user}", membership]


@pytest.fixture(scope="module")
def package(clone):
    if not list(clone.glob("build/*.deb")):  # as install.md has, if it has run
        output_of("make", "deb", cwd=clone)
    (path,) = clone.glob("build/*.deb")
    return path


@pytest.fixture(scope="module")
def prefixes(clone, package, open_folder):
    """The package's, and that of `make install`. The clone is out of the way meanwhile."""
    output_of("dpkg-deb", "--extract", package, open_folder / "deb")
    output_of("make", "install", f"prefix={open_folder}/made", cwd=clone, umask=0o077)
    hidden = clone.rename(clone.with_name("hidden"))
    yield open_folder / "deb/usr", open_folder / "made"
    hidden.rename(clone)


def test_uninstall_removes_all_that_install_stages(clone, home):
    settings = [f"DESTDIR={home}/a stage", "prefix=/opt/vscsid"]
    output_of("make", "install", *settings, cwd=clone)
    unit = (home / "a stage/opt/vscsid/lib/systemd/system/vscsid.service").read_text()
    assert "\nExecStart=/opt/vscsid/bin/vscsid " in unit
    output_of("make", "uninstall", *settings, cwd=clone)
    assert [path for path in home.rglob("*") if not path.is_dir()] == []


def test_the_package_has_the_programs_version_and_leaves_the_clone_clean(clone, package):
    version = output_of("dpkg-deb", "--field", package, "Version")
    assert output_of(clone / "build/bin/vscsid", "--version") == f"vscsid v{version}"
    assert output_of("git", "status", "--porcelain", cwd=clone) == ""


def test_each_serves_a_guest_whose_qemu_is_another_user(prefixes, tmp_path):
    def serve(daemon, prefix):
        image = daemon.image("image")
        for path in (daemon.dir, image):
            os.chown(path, DAEMON_USER, DAEMON_USER)
        daemon.dir.chmod(0o755)
        daemon.start()
        calls = f"""bdev_aio_create {image} disk
            vhost_create_scsi_controller vm
            vhost_scsi_controller_add_target vm 0 disk"""
        client = [prefix / "bin/vscsi-rpc", "-s", daemon.rpc_socket]
        output_of(*as_user(DAEMON_USER), *client, input=calls, cwd="/")
        daemon.restart(kill=True)

        load = [prefix / "bin/vscsi-perf", "--time=0.1", "--warmup=0", daemon.socket("vm")]
        output_of(*as_user(QEMU_USER, VM_GROUP), *load)
        with pytest.raises(RuntimeError, match="Permission denied"):
            output_of(*as_user(QEMU_USER), *load)

    flags = ["--socket-group", VM_GROUP, "--keep-config", "kept.json"]
    user = as_user(DAEMON_USER, VM_GROUP)
    with contextlib.ExitStack() as stack:
        daemons, devices = [], []
        for host, prefix in enumerate(prefixes):
            daemons.append(Daemon(*flags, program=prefix / "bin/vscsid", prefix=user, reactors=1))
            stack.callback(daemons[host].close)
            serve(daemons[host], prefix)
            devices += vhost_scsi(daemons[host].socket("vm"), id=f"scsi{host}")

        guest = Guest(tmp_path, devices)
        os.chown(guest.folder, QEMU_USER, QEMU_USER)
        # It may read the kernel in root's cache. Connecting takes the right to write.
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        guest.command = [*as_user(QEMU_USER, VM_GROUP), *reading, *guest.command]
        with guest:
            for host, daemon in enumerate(daemons):
                guest.check(f"echo for-{host} | dd of={guest.disk(0, host=host)} conv=fsync")
                assert (daemon.dir / "image").read_bytes().startswith(f"for-{host}\n".encode())
            guest.assert_no_io_errors()


@pytest.mark.parametrize("program", sorted(PROGRAMS))
def test_a_man_page_has_all_of_the_help(prefixes, program):
    shown = output_of(prefixes[1] / "bin" / program, "--help")
    for prefix in prefixes:
        assert set(os.listdir(prefix / "bin")) == PROGRAMS
        command = [*as_user(QEMU_USER), "man", "--warnings", "-M", prefix / "share/man", program]
        page = subprocess.run(command, capture_output=True, text=True, env={"PATH": os.defpath})
        assert (page.returncode, page.stderr) == (0, "")
        names = re.compile(r"(?<!\S)--?[a-z][\w-]*|(?<=^  )\w+_\w+", re.M)
        assert set(names.findall(shown)) <= set(re.findall(r"[\w-]+", page.stdout))


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("vscsid -m 1 --socket-", ["--socket-dir", "--socket-group", "--socket-mode"]),
        ("vscsid -c ", []),  # so that bash offers files
        ("vscsi-perf --que", ["--queues"]),
        ("vscsi-setup ", ["bind", "status", "unbind"]),
        ("vscsi-rpc -s sock vhost_create_s", ["vhost_create_scsi_controller"]),
        ("vscsi-rpc vhost_create_scsi_controller vm --cpu", ["--cpumask"]),
    ],
)
def test_completion(prefixes, line, offered):
    script = """. "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        read -r _ _ _ _ function _ < <(complete -p "$1")
        "$function" "$1" "${@: -1}"; echo "${COMPREPLY[@]}" """
    words = line.split(" ")
    path = prefixes[0] / "share/bash-completion/completions" / words[0]
    assert sorted(output_of("bash", "-c", script, path, *words).split()) == offered

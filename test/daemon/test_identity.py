"""A disk comes back as the same disk, or not at all."""

import json
import os
import random
import shutil

import pytest
from support.daemon import BIN, wait_until
from support.frontend import BlkFrontend
from support.kept import KEEP, config_of, kept_calls, kept_text, troubles, visit, wait_for_troubles
from support.mirrors import mirror, wait_whole
from support.storage import MIB, array, content, image, noise, overwrite, refusal, run, serve

SOAK = bool(os.environ.get("VSCSI_SOAK"))


def swap(one, other):
    spare = one.with_name("spare")
    one.rename(spare)
    other.rename(one)
    spare.rename(other)


@pytest.fixture
def kept(start_daemon):
    """The VM has the second half of the file `disk`, and has written to it."""
    daemon = start_daemon(*KEEP)
    base = serve(daemon, "uring", daemon.image("disk", 4))
    daemon.controller("vm", daemon.rpc("bdev_split_create", base_bdev=base, split_count=2)[1])
    with visit(daemon, "vm") as vm:
        vm.write(0, noise(512))
    daemon.stop()
    return daemon


WITHHELD = {"disk": "withheld", "diskp0": "waiting", "diskp1": "waiting", "vm": "waiting"}


def test_renumbered_drives_are_withheld_until_they_are_back(host, start_daemon):
    daemon = start_daemon(*KEEP)
    for name in "ab":
        (daemon.dir / name).symlink_to(host.loop())
        daemon.controller(f"vm_{name}", serve(daemon, "aio", daemon.dir / name, name))
    daemon.stop()
    swap(daemon.dir / "a", daemon.dir / "b")
    daemon.start()
    wait_for_troubles(daemon, a="withheld", b="withheld", vm_a="waiting", vm_b="waiting")
    reason = daemon.bdevs()["a"]["reason"]
    assert "other storage is in its place" in reason and "bdev_accept_change" in reason
    wait_until(lambda: f"error: a: withheld: {reason}" in daemon.log())

    # The operator follows one drive to its new name, and gives the other its old one.
    serve(daemon, "aio", (daemon.dir / "b").readlink(), "a")
    (daemon.dir / "a").replace(daemon.dir / "b")
    wait_for_troubles(daemon)


def test_a_copy_is_served_once_it_is_accepted(kept):
    path = kept.dir / "disk"
    shutil.copy(path, kept.dir / "copy")
    (kept.dir / "copy").replace(path)
    before = kept_calls(kept)
    wait_for_troubles(kept.start(), **WITHHELD)
    # Neither another restart nor a client that makes its calls again accepts it.
    kept.restart(kill=True)
    assert "bdev_accept_change" in refusal(serve, kept, "uring", path)
    assert (troubles(kept), kept_calls(kept)) == (WITHHELD, before)

    kept.cli("bdev_accept_change", "disk")
    kept.restart(kill=True)
    wait_for_troubles(kept)
    assert kept.bdevs()["disk"]["uuid"] == before[0]["params"]["uuid"]
    with visit(kept, "vm") as vm:
        assert vm.read(0, 1) == noise(512)
    assert "nothing to accept" in kept.error("bdev_accept_change", name="disk").message


def test_accepting_a_member_leaves_the_record_of_its_running_mirror(start_daemon):
    daemon = start_daemon(*KEEP)
    mirror(daemon, [serve(daemon, "uring", daemon.image(name, 8), name) for name in "ab"])
    wait_whole(daemon)
    daemon.rpc("bdev_split_create", base_bdev="mirror", split_count=2)
    daemon.stop()
    shutil.copy(daemon.dir / "b", daemon.dir / "copy")
    (daemon.dir / "copy").replace(daemon.dir / "b")
    daemon.start()
    wait_until(lambda: troubles(daemon).get("mirrorp1") == "degraded")
    daemon.rpc("bdev_accept_change", name="b")
    recorded = {
        disk["name"] for call in kept_calls(daemon) for disk in call.get("vscsid_disks", [])
    }
    assert recorded == {"a", "b", "mirror", "mirrorp0", "mirrorp1"}


def test_a_drive_with_none_of_the_recorded_namespaces_is_withheld(start_daemon):
    def restart_with(nsids):
        daemon.env["MODEL_NSIDS"] = nsids
        daemon.restart()

    def attach(method, address):
        return method("bdev_nvme_attach_controller", name="D", trtype="pcie", traddr=address)

    program = BIN.parent / "test/vscsid-on-model"
    daemon = start_daemon(*KEEP, program=program, env={"MODEL_NSIDS": "2"})
    attach(daemon.rpc, "01:00.0")
    before = kept_text(daemon)
    restart_with("3")
    wait_for_troubles(daemon, Dn2="withheld")
    assert "none of the namespaces" in daemon.bdevs()["Dn2"]["reason"]
    assert "none of the namespaces" in attach(daemon.error, "02:00.0").message
    assert (list(daemon.bdevs()), kept_text(daemon)) == (["Dn2"], before)

    restart_with("12")
    wait_until(lambda: (sorted(daemon.bdevs()), troubles(daemon)) == (["Dn1", "Dn2"], {}))

    restart_with("3")
    daemon.rpc("bdev_accept_change", name="Dn1")
    assert daemon.bdevs()["Dn3"]["state"] == "online"


def test_a_backup_elsewhere_is_accepted_with_its_path(kept):
    shutil.copy(kept.dir / "disk", kept.dir / "backup")
    (kept.dir / "disk").unlink()
    before = kept_text(kept.start())
    for params, words in [
        ({}, "Cannot find"),
        ({"name": "x"}, "leave the name"),
        ({"a": 1}, "'a'"),
    ]:
        assert words in kept.error("bdev_accept_change", name="disk", params=params).message
    assert kept_text(kept) == before
    kept.cli("bdev_accept_change", "disk", "--params", '{"filename": "backup"}')
    wait_for_troubles(kept)
    with visit(kept, "vm") as vm:
        assert vm.read(0, 1) == noise(512)


def test_growth_is_accepted_and_recorded_and_shrinking_is_not(kept):
    kept.image("disk", 6)
    wait_for_troubles(kept.start())
    with visit(kept, "vm") as vm:
        assert vm.read(0, 1) == noise(512)
    kept.image("disk", 8)
    kept.rpc("bdev_uring_rescan", name="disk")
    kept.kill()
    kept.image("disk", 3)
    wait_for_troubles(kept.start(), **WITHHELD)
    assert "shrunk from 16384 to 6144 blocks" in kept.bdevs()["disk"]["reason"]

    # The parts stay where they were, so they no longer fit.
    kept.rpc("bdev_accept_change", name="disk")
    wait_until(lambda: "too few for 2 parts of 4096" in kept.bdevs()["diskp1"]["reason"])


def test_a_drive_that_has_become_read_only_is_withheld(host, start_daemon):
    daemon, drive = start_daemon(*KEEP), host.loop()
    serve(daemon, "aio", drive)
    daemon.stop()
    run("blockdev", "--setro", drive)
    try:
        assert troubles(daemon.start()) == {"disk": "withheld"}
        assert "it has become read-only" in daemon.bdevs()["disk"]["reason"]
    finally:
        run("blockdev", "--setrw", drive)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"block_size": 512', '"block_size": 4096', "it had 512-byte blocks"),
        ('"split_size_mb": 2', '"split_size_mb": 1', "'diskp0' is not the disk that it was"),
    ],
)
def test_an_edit_that_would_move_data_is_withheld(kept, old, new, words):
    (kept.dir / "kept.json").write_text(kept_text(kept).replace(old, new, 1))
    assert "withheld" in troubles(kept.start()).values()
    assert words in str(kept.bdevs())
    assert troubles(kept)["vm"] == "waiting"


def test_load_config_refuses_other_storage_and_makes_nothing(kept, daemon):
    (kept.dir / "disk").unlink()
    kept.image("disk", 4)
    message = daemon.error("framework_load_config", text=kept_text(kept)).message
    assert "other storage is in its place" in message and '"vscsid_disks"' in message
    assert daemon.bdevs() == {}


@pytest.mark.parametrize(
    ("old", "new"),
    [('"storage": "', '"storage": "x'), ('"num_blocks": 8192', '"num_blocks": -1')],
)
def test_a_damaged_record_is_a_mistake_in_the_file(kept, old, new):
    (kept.dir / "kept.json").write_text(kept_text(kept).replace(old, new, 1))
    assert 'entry 1 (bdev_uring_create): Its "vscsid_disks" is damaged' in kept.refusal()


def test_a_file_of_format_1_starts_and_gains_records(new_daemon):
    daemon = new_daemon(*KEEP)
    disk = {"name": "disk", "filename": daemon.image("disk"), "block_size": 512}
    config = json.loads(config_of(("bdev_aio_create", disk))) | {"vscsid_format": 1}
    (daemon.dir / "kept.json").write_text(json.dumps(config))
    assert troubles(daemon.start()) == {}
    wait_until(lambda: "vscsid_disks" in kept_text(daemon))
    daemon.kill()
    daemon.image("disk", 1)
    assert troubles(daemon.start()) == {"disk": "withheld"}


# Every later version must load this as it is. The storage is that of the attribute below.
FORMAT_2 = """{
  "subsystems": [
    { "subsystem": "bdev", "config": [
      { "method": "bdev_aio_create", "params": { "name": "disk", "filename": "PATH", "block_size": 512, "format": "raw", "uuid": "6350dc8a-1945-49c4-b7c7-6e0525929e43" }, "vscsid_disks": [ { "name": "disk", "storage": "0b0e4f0c-7d5a-4c57-8a43-5f6f1c2d3e4f", "uuid": "6350dc8a-1945-49c4-b7c7-6e0525929e43", "block_size": 512, "num_blocks": 2048, "dif_type": 0, "readonly": false } ] } ] },
    { "subsystem": "scsi", "config": [ ] },
    { "subsystem": "vhost_scsi", "config": [ ] },
    { "subsystem": "vhost_blk", "config": [
      { "method": "vhost_create_blk_controller", "params": { "ctrlr": "vm", "dev_name": "disk", "readonly": false } } ] }
  ],
  "vscsid_format": 2
}
"""  # noqa: E501


def test_format_2(host, new_daemon):
    daemon, path = new_daemon(*KEEP), image(host.ext4() / "disk", 1)
    identity = f"1 0b0e4f0c-7d5a-4c57-8a43-5f6f1c2d3e4f {path.stat().st_ino}"
    os.setxattr(path, "user.vscsi.identity", identity.encode())
    text = FORMAT_2.replace("PATH", str(path))
    (daemon.dir / "kept.json").write_text(text)
    assert troubles(daemon.start()) == {}
    daemon.malloc("passing")
    daemon.rpc("bdev_malloc_delete", name="passing")
    no_exports = ' },\n    { "subsystem": "nbd", "config": [ ] }\n  ],'
    assert kept_text(daemon) == text.replace(" }\n  ],", no_exports)


# ---- Arrays ----


@pytest.mark.parametrize("level", ["concat", "raid0"])
def test_an_array_without_labels_keeps_its_layout_when_members_grow(start_daemon, level):
    daemon = start_daemon(*KEEP)
    members = [serve(daemon, "aio", daemon.image(name, 16), name) for name in "ab"]
    daemon.controller("vm", array(daemon, members, level=level, labels="none"))
    with visit(daemon, "vm") as vm:
        vm.write(20 * MIB // 512, noise(4096))
    daemon.image("a", 24)
    daemon.restart()
    with visit(daemon, "vm") as vm:
        assert vm.read(20 * MIB // 512, 8) == noise(4096)
    assert daemon.bdevs()["array"]["num_blocks"] == 32 * MIB // 512


def test_an_array_that_could_not_come_back_is_refused(daemon):
    members = [serve(daemon, "aio", daemon.image("file")), daemon.malloc("ram")]
    assert "'ram' is emptied by a restart and 'disk' is not" in refusal(array, daemon, members)


def test_members_with_data_between_blank_ends_are_not_labelled(daemon):
    paths = [image(daemon.dir / name, 4096) for name in "ab"]
    overwrite(paths[1], 3000 * MIB, noise(512))
    members = [serve(daemon, "aio", path, path.name) for path in paths]
    assert "'b' holds data but no RAID label" in refusal(array, daemon, members)
    assert content(paths[0], 0, 512) == bytes(512)
    array(daemon, members, superblock=True)
    assert content(paths[0], 0, 8) == b"VSCSRAID"


def test_drives_too_large_to_scan_are_labelled_only_when_asked(host, daemon):
    members = [serve(daemon, "aio", host.loop(mib=300))]
    assert "is too large to scan, and may hold data" in refusal(array, daemon, members)
    array(daemon, members, labels="create")


# ---- A model ----


class Fleet:
    """Files, and VMs on them directly, on parts of one, and on arrays. It knows all their data."""

    FILES = "abcdefg"
    NEEDS = {"a": "a", "b": "b", "cp0": "c", "cp1": "c", "striped": "de", "joined": "fg"}

    def __init__(self, daemon, rng):
        self.daemon, self.rng = daemon, rng
        self.paths = {name: image(daemon.dir / name, 2) for name in self.FILES}
        for name, path in self.paths.items():
            serve(daemon, rng.choice(["aio", "uring"]), path, name)
        daemon.rpc("bdev_split_create", base_bdev="c", split_count=2)
        array(daemon, ["d", "e"], "striped")
        array(daemon, ["f", "g"], "joined", level="concat", labels="none")
        self.data = {}
        for disk in self.NEEDS:
            daemon.rpc("vhost_create_blk_controller", ctrlr=f"vm-{disk}", dev_name=disk)
            self.data[disk] = bytearray(daemon.bdevs()[disk]["num_blocks"] * 512)
        self.mend = {}  # for each file that is not as it was served, how to put it back

    def set_aside(self, name):
        path, aside = self.paths[name], self.daemon.dir / f"{name}.aside"
        path.rename(aside)
        self.mend[name] = lambda: aside.replace(path)
        return aside

    def shrink(self, name):
        path = self.paths[name]
        whole = path.read_bytes()
        os.truncate(path, len(whole) - 4096 * self.rng.randint(1, 64))
        self.mend[name] = lambda: overwrite(path, 0, whole)

    def exchange(self, name, other):
        one, two = self.set_aside(name), self.set_aside(other)
        self.paths[name].symlink_to(two)
        self.paths[other].symlink_to(one)

    def upset(self):
        """While the daemon is down."""
        sound = [name for name in self.FILES if name not in self.mend]
        name, other = self.rng.sample(sound, 2)
        match self.rng.choice(["vanish", "grow", "shrink", "swap", "old copy", "blank"]):
            case "vanish":
                self.set_aside(name)
            case "grow":
                os.truncate(self.paths[name], self.paths[name].stat().st_size + MIB // 4)
            case "shrink":
                self.shrink(name)
            case "swap":
                self.exchange(name, other)
            case "old copy":
                shutil.copy2(self.set_aside(name), self.paths[name])
                overwrite(self.paths[name], MIB, b"stale")
            case "blank":
                self.set_aside(name)
                image(self.paths[name], 64)

    def mend_some(self):
        # Only with both of a swapped pair does neither path lead to a file that another has open.
        count = len(self.mend) if len(self.mend) > 2 else self.rng.randint(0, len(self.mend))
        if any(self.paths[name].is_symlink() for name in self.mend) and count:
            count = len(self.mend)
        for name in self.rng.sample(sorted(self.mend), count):
            self.mend.pop(name)()

    def check(self):
        sound = {disk for disk, files in self.NEEDS.items() if not set(files) & set(self.mend)}
        wait_until(lambda: not {f"vm-{disk}" for disk in sound} & set(troubles(self.daemon)))
        for disk, data in self.data.items():
            if disk not in sound:
                assert troubles(self.daemon)[f"vm-{disk}"] == "waiting"
                continue
            with BlkFrontend(self.daemon.socket(f"vm-{disk}")) as vm:
                for at in range(0, len(data), MIB // 2):
                    assert vm.read(at // 512, 1024) == data[at : at + MIB // 2], (disk, at)
                for _ in range(4):
                    at, new = self.rng.randrange(0, len(data), 4096), self.rng.randbytes(4096)
                    vm.write(at // 512, new)
                    data[at : at + 4096] = new


@pytest.mark.soak
def test_no_restart_brings_back_the_wrong_data(start_daemon):
    daemon, rng = start_daemon(*KEEP), random.Random(int(os.environ.get("VSCSI_SEED", "1")))
    fleet = Fleet(daemon, rng)
    for _ in range(1000 if SOAK else 30):
        fleet.check()
        daemon.rpc("bdev_set_qos_limit", name="a", rw_ios_per_sec=0)  # so that growth is saved
        daemon.kill() if rng.random() < 0.7 else daemon.stop()
        fleet.mend_some()
        for _ in range(rng.randint(0, 2) if len(fleet.mend) < 3 else 0):
            fleet.upset()
        daemon.start()
        if rng.random() < (0.2 if SOAK else 0.05):
            fleet.check()
            fleet.mend_some()

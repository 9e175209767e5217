"""What SPDK's users bring along: saved configurations, flags, and guests that know their disks."""

import json
import re
import subprocess

import pytest
from support.daemon import ROOT, wait_until
from support.frontend import BlkFrontend, ScsiFrontend
from support.spdk_client import SPDK_RPC
from support.storage import KIB, MIB, noise, overwrite

ADD = "vhost_scsi_controller_add_target"
LONG = "a-name-that-is-longer-than-thirty-one-characters"
STRIP = 64 * KIB

# Each device's serial number and WWN, as SPDK v26.05 gave them to a front end.
IDENTITIES = {
    "Raid0": (b"Raid0", "25ac0003477f7fba"),
    "Malloc0p0": (b"Malloc0p0", "2bc8000347ac24e8"),
    LONG: (b"a-name-that-is-longer-than-thir", "2851000347aef905"),
    "my disk": (b"my disk", "2610000347ccd961"),
}


def call(method, **params):
    return {"method": method, "params": params}


def null(name):
    return call("bdev_null_create", name=name, num_blocks=64, block_size=512, md_size=0)


def devices_and_controllers():
    """In an order that works as a script too, but for the first."""
    return [
        call("bdev_split_create", base_bdev="Malloc0", split_count=9, split_size_mb=4),
        call("bdev_malloc_create", name="Malloc0", num_blocks=16384, block_size=512, numa_id=0),
        *(call("bdev_aio_create", name=name, filename=name, block_size=512) for name in "ab"),
        call(
            "bdev_raid_create",
            name="Raid0",
            strip_size_kb=64,
            raid_level="raid0",
            base_bdevs=["a", "b"],
        ),
        null(LONG),
        null("my disk"),
    ], [
        call("vhost_create_scsi_controller", ctrlr="vm", delay=True),
        *(call(ADD, ctrlr="vm", scsi_target_num=n, bdev_name=d) for n, d in enumerate(IDENTITIES)),
        call("vhost_start_scsi_controller", ctrlr="vm"),
        call("vhost_create_blk_controller", ctrlr="blk", dev_name="Malloc0p1"),
    ]


def saved_by_spdk(devices, controllers):
    tuning = [
        call("bdev_set_options", bdev_auto_examine=True),
        call("bdev_nvme_set_options", action_on_timeout="none", timeout_us=0),
        call("bdev_nvme_set_hotplug", enable=False),
    ]
    subsystems = {
        "fsdev": [call("fsdev_set_opts", fsdev_io_pool_size=65535)],
        "iobuf": [call("iobuf_set_options", small_pool_count=8192)],
        "sock": [call("sock_impl_set_options", impl_name=name) for name in ["posix", "ssl"]],
        "bdev": [*tuning, *devices, {"method": "bdev_wait_for_examine"}],
        "nbd": [],
        "scsi": None,
        "scheduler": [call("framework_set_scheduler", name="static")],
        "vhost_scsi": controllers,
    }
    return {"subsystems": [{"subsystem": key, "config": one} for key, one in subsystems.items()]}


def load_with_spdks_client(daemon, config):
    command = [*SPDK_RPC, "-s", daemon.rpc_socket, "load_config"]
    return subprocess.run(command, input=json.dumps(config), capture_output=True, text=True)


def identity(vm, target):
    serial, designators = (
        vm.command(f"12 01 {page} 0400 00", data_in=1024, target=target).check().data
        for page in ["80", "83"]
    )
    return serial[4:], designators[8 : 8 + designators[7]].hex()


@pytest.mark.parametrize("way", ["-c", "spdk-rpc load_config", "script"])
def test_guests_find_the_same_disks_and_data(new_daemon, way):
    daemon = new_daemon(*["--spdk-defaults"] * (way == "script"), reactors=1)
    # Data in the middle only, so that the members look blank at both ends.
    data, members = noise(4 * STRIP), [daemon.dir / name for name in "ab"]
    for index, member in enumerate(members):
        daemon.image(member.name, 4)
        for row in range(2):
            start = (2 * row + index) * STRIP
            overwrite(member, 2 * MIB + row * STRIP, data[start : start + STRIP])
    before = [member.read_bytes() for member in members]

    devices, controllers = devices_and_controllers()
    daemon.config = saved_by_spdk(devices, controllers) if way == "-c" else None
    daemon.start()
    if way == "script":
        for one in [*devices[1:], devices[0], *controllers]:
            daemon.rpc(one["method"], **one["params"])
    elif way != "-c":
        done = load_with_spdks_client(daemon, saved_by_spdk(devices, controllers))
        assert (done.returncode, done.stdout) == (0, ""), done.stderr

    def check():
        with ScsiFrontend(daemon.socket("vm")) as vm, BlkFrontend(daemon.socket("blk")) as blk:
            assert [identity(vm, target) for target in range(4)] == list(IDENTITIES.values())
            assert blk.serial() == b"Malloc0p1           "
            vm.clear_unit_attentions()
            assert vm.capacity() == (16384, 512)
            assert vm.read(8192, 512) == data

    check()
    daemon.flags = []  # what vscsid saves must be enough
    daemon.restart()
    check()
    daemon.stop()
    assert [member.read_bytes() for member in members] == before
    assert daemon.log().count("passed over") == (way != "script")


def test_an_array_in_a_file_is_labelled_only_if_the_file_says_so(start_daemon):
    disk = {"num_blocks": 8192, "block_size": 512}
    calls = [("bdev_malloc_create", disk | {"name": name}) for name in "abcdef"]
    for members, more in [("ab", {}), ("cd", {"labels": "auto"}), ("ef", {"superblock": True})]:
        array = {"name": members, "raid_level": "0", "base_bdevs": list(members)}
        calls.append(("bdev_raid_create", array | more))
    daemon = start_daemon(config=calls, reactors=1)
    for _ in range(2):
        assert [daemon.bdevs()[name]["num_blocks"] for name in ["ab", "cd", "ef"]] == [
            16384,
            12288,
            12288,
        ]
        daemon.restart()


def test_the_flag_changes_no_disk_that_vscsid_saved(start_daemon):
    daemon = start_daemon(reactors=1)
    daemon.controller("vm", daemon.malloc("Raid0"))
    with ScsiFrontend(daemon.socket("vm")) as vm:
        ours = identity(vm, 0)
    daemon.flags = ["--spdk-defaults"]
    daemon.restart()
    with ScsiFrontend(daemon.socket("vm")) as vm:
        assert identity(vm, 0) == ours != IDENTITIES["Raid0"]

    successor = start_daemon("--spdk-defaults", reactors=1)
    for part in "bdev", "vhost_scsi":
        saved = daemon.cli("save_subsystem_config", "-n", part).stdout
        successor.cli("load_subsystem_config", stdin=saved)
    with ScsiFrontend(successor.socket("vm")) as vm:
        assert identity(vm, 0) == ours


@pytest.mark.parametrize("volume", ["0e1f6f34-7c8e-4c0b-9d6e-3a1c5b7d9f20", "Np1"])
def test_a_disk_that_spdk_finds_by_itself_stops_the_load(new_daemon, volume):
    controller = call("vhost_create_blk_controller", ctrlr="vm", dev_name=volume)
    config = saved_by_spdk([null("N")], [controller])
    loader, checker = new_daemon(config=config), new_daemon("--check-config", "spdk.json")
    (checker.dir / "spdk.json").write_text(json.dumps(config))
    for log in [loader.refusal(), checker.refusal()]:
        assert f"block device named '{volume}'" in log and "logical volumes, GPT" in log


def test_spdks_client_is_told_of_a_base_that_never_comes(daemon):
    split = call("bdev_split_create", base_bdev="lvs/volume", split_count=2)
    done = load_with_spdks_client(daemon, saved_by_spdk([split], []))
    assert done.returncode == 1 and "no block device named 'lvs/volume'" in done.stdout
    assert "lvs/volume" in daemon.error(split["method"], **split["params"]).message


def test_a_call_that_still_waits_when_its_client_leaves_is_logged(daemon):
    with daemon.connect() as client:
        client.call("bdev_set_options")
        client.call("bdev_split_create", base_bdev="never", split_count=2)
    wait_until(lambda: "bdev_split_create was put off" in daemon.log(), "the log line")


def test_checking_knows_the_names_that_entries_make(new_daemon):
    devices, controllers = devices_and_controllers()
    devices += [
        call("bdev_nvme_attach_controller", name="Nvme0", trtype="PCIe", traddr="0000:01:00.0"),
        call("bdev_split_create", base_bdev="Nvme0n12", split_count=20),
        call("bdev_error_create", base_name="Nvme0n12p19"),
        call("bdev_set_qos_limit", name="EE_Nvme0n12p19", rw_ios_per_sec=1000),
    ]
    checker = new_daemon("--check-config", "spdk.json")
    (checker.dir / "spdk.json").write_text(json.dumps(saved_by_spdk(devices, controllers)))
    checker.spawn()
    assert checker.wait() == 0 and "spdk.json: no mistake found" in checker.log()


def documented_flags(heading):
    """Each spelling of each flag in a row of the manual's table, with a value if it takes one."""
    page = (ROOT / "doc/from-spdk.md").read_text()
    (row,) = re.findall(rf"^\| {heading}.*", page, re.MULTILINE)
    return [text.split() for text in re.findall(r"`(-[^`]+)`", row.split("|")[2])]


def test_flags_that_only_tune_spdk_get_one_notice(start_daemon):
    flags = documented_flags("No effect")
    daemon = start_daemon(*sum(flags, []), reactors=1)
    (notice,) = [line for line in daemon.log().splitlines() if "have no effect" in line]
    assert set(notice.split("effect:")[1].split()) == {f[0] for f in flags if f[0][1] == "-"}
    assert len(flags) == 20


@pytest.mark.parametrize("flag", documented_flags("Refused"), ids=" ".join)
def test_the_other_flags_are_refused_by_name(new_daemon, flag):
    assert re.search(f"SPDK's .*{flag[0]}.* is not supported", new_daemon(*flag).refusal())


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["-u"], "--no-pci"),
        (["-A", "ffff:fe:00.0"], "--pci-allowed"),
        (["-B", "ffff:fe:00.0", "-B", "FFFF:FF:1F.7", "--silence-noticelog"], "--pci-blocked"),
    ],
)
def test_flags_keep_it_off_drives(start_daemon, flags, words):
    daemon = start_daemon(*flags, reactors=1)
    drive = {"name": "N", "trtype": "PCIe", "traddr": "ffff:ff:1f.7"}
    assert f"{words} keeps it off" in daemon.error("bdev_nvme_attach_controller", **drive).message
    daemon.stop()
    assert ("notice" in daemon.log()) != ("--silence-noticelog" in flags)

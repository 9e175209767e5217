"""Attaching, listing, saving and discovering subsystems over TCP, against the model target."""

import json
import math
import os
import socket
import uuid
from pathlib import Path

import pytest
from support import kept, keys, monitors, scsi, spdk_client
from support import nvme_target_controller as nvme
from support.daemon import wait_until
from support.frontend import ScsiFrontend, Shape, wait_all
from support.nvme_paths import DISK, attach, path_params, ports_that_are, refusal, wait_for_paths
from support.nvme_relay import Relay
from support.nvme_target import AUTH_SEND, Target
from support.nvme_target_auth import new_secret
from support.nvme_target_wire import FABRICS

ATTACH, DETACH = "bdev_nvme_attach_controller", "bdev_nvme_detach_controller"
DATA = bytes(range(256)) * 1200
RESERVE_6 = "16 00 0000 00 00"


@pytest.fixture
def target():
    with Target() as made:
        made.add_namespace()
        yield made


@pytest.fixture
def start_daemon(target, start_daemon):
    """The daemon ends before the target."""
    return lambda *flags, **options: start_daemon("--poll-time", 1, *flags, **options)


def check_io(daemon, controller="vm"):
    with kept.visit(daemon, controller) as vm:
        vm.write(3, DATA, shape=Shape(segments=[7, 5000], offset=1))
        vm.write(3, DATA[:512])
        assert vm.read(3, len(DATA) // 512, shape=Shape([9])) == DATA


def attached_paths(daemon):
    return {
        drive["name"]: [int(path["trid"]["trsvcid"]) for path in drive["ctrlrs"]]
        for drive in daemon.rpc("bdev_nvme_get_controllers")
    }


def test_data_and_listings_over_ipv6_with_digests(target, daemon):
    port, namespace = target.add_port("::1"), target.namespaces[1]
    words = ["-t", "tcp", "-a", "0:0::1", "-s", port.number, "-n", target.nqn, "-e", "-d"]
    assert daemon.cli(ATTACH, "-b", "san", *words).stdout.split() == [DISK]
    daemon.controller("vm", DISK)
    check_io(daemon)
    assert namespace.read(3, len(DATA) // 512) == DATA
    with kept.visit(daemon, "vm") as vm:
        scsi.unmap(vm, 3, 8).wait().check()
    assert namespace.read(3, 9) == bytes(4096) + DATA[:512]

    disk, (drive,) = daemon.bdevs()[DISK], daemon.rpc("bdev_nvme_get_controllers")
    (path,) = disk["driver_specific"]["nvme"]
    assert disk["uuid"] == str(uuid.UUID(bytes=namespace.uuid))
    assert disk["driver_specific"]["mp_policy"] == "active_passive"
    assert path["trid"] == drive["ctrlrs"][0]["trid"] == port.address | {"subnqn": target.nqn}
    assert path["ns_data"] == {"id": 1, "ana_state": "optimized", "can_share": True}
    assert drive["ctrlrs"][0]["state"] == "enabled"
    health = daemon.rpc("bdev_nvme_get_controller_health_info", name="san")
    assert (health["serial_number"], health["temperature_celsius"]) == (target.serial, 27)


@pytest.mark.parametrize("limit, connections", [({}, 4), ({"num_io_queues": 1}, 1)])
def test_a_busy_reactor_spreads_over_more_connections(target, start_daemon, limit, connections):
    daemon = start_daemon(reactors=1)  # or the queue could move, and its new reactor open more
    target.queue_entries = 3
    attach(daemon, target, target.add_port(), **limit)
    daemon.controller("vm", DISK)
    (controller,) = target.controllers
    with kept.visit(daemon, "vm") as vm:

        def burst():
            blocks = [os.urandom(8192) for _ in range(24)]
            writes = [vm.submit_write(16 * i, block) for i, block in enumerate(blocks)]
            assert all(reply.ok for reply in wait_all(writes))
            reads = [vm.submit_read(16 * i, 16) for i in range(len(blocks))]
            assert [reply.data for reply in wait_all(reads)] == blocks
            return len(controller.queues) - 1

        wait_until(lambda: burst() == connections)
        assert burst() == burst() == connections


def test_bad_calls_change_nothing(target, daemon):
    port, dead = target.add_port(), target.add_port()
    dead.refuse()
    for changes, words in [
        ({"psk": "key"}, "psk asks for TLS"),
        ({"trtype": "rdma"}, "PCIe or TCP"),
        ({"traddr": "127.1"}, "in digits"),
        ({"adrfam": "ipv6"}, "must agree"),
        ({"trsvcid": f"{port.number}x"}, "must be a port"),
        ({"subnqn": "x"}, "begin with 'nqn.'"),
        ({"subnqn": nvme.DISCOVERY_NQN}, "bdev_nvme_start_discovery"),
        ({"ctrlr_loss_timeout_sec": 2, "fast_io_fail_timeout_sec": 3}, "must not exceed"),
        ({"multipath_opts": {"policy": "both"}}, "active_passive or active_active"),
        ({"dhchap_ctrlr_key": "key"}, "needs dhchap_key"),
        ({"dhchap_key": "absent"}, "no key of that name"),
        (dead.address, "refused"),
    ]:
        assert words in refusal(daemon, target, port, **changes)
    assert not target.controllers and not attached_paths(daemon)

    target.allowed_hosts = []
    assert daemon.rpc("bdev_nvme_get_host_nqn") in refusal(daemon, target, port)
    target.allowed_hosts = None
    attach(daemon, target, port)
    saved = daemon.save_config()
    for changes, words in [
        ({}, "has a path to"),
        ({"name": "twin"}, "attached there already"),
        (dead.address, "refused"),
        (dead.address | {"multipath": "disable"}, "attached already"),
        (dead.address | {"subnqn": "nqn.other"}, "same subnqn"),
        (dead.address | {"write_back": True}, "same write_back"),
    ]:
        assert words in refusal(daemon, target, port, **changes)
    assert "no such path" in daemon.error(DETACH, name="san", trsvcid=str(dead.number)).message
    assert daemon.save_config() == saved and attached_paths(daemon) == {"san": [port.number]}


@pytest.mark.parametrize(
    "settings, namespace, words",
    [
        ({"serial": "OTHER"}, {}, "another subsystem"),
        ({"multi_controller": False}, {}, "only one controller"),
        ({"max_transfer_bytes": 8192}, {}, "smaller or fewer commands"),
        ({}, {"uuid": bytes(range(16))}, "other identifiers"),
        ({}, {"eui64": b"12345678"}, "other identifiers"),
        ({}, {"shared": False}, "private"),
        ({}, {"block_size": 4096}, "another block size"),
    ],
)
def test_a_path_to_a_look_alike_is_refused(target, daemon, settings, namespace, words):
    first = target.add_port()
    attach(daemon, target, first)
    with Target(**settings) as other:
        other.add_namespace(**{"uuid": target.namespaces[1].uuid} | namespace)
        port = other.add_port()
        # Its first controller has the ID of the first path's.
        assert "subsystem" in refusal(daemon, other, port)
        assert words in refusal(daemon, other, port)
    assert attached_paths(daemon) == {"san": [first.number]}


def test_a_namespace_without_identifiers_has_one_path(target, daemon):
    target.add_namespace(nsid=1, uuid=b"")
    attach(daemon, target, target.add_port())
    assert "no UUID, NGUID or EUI-64" in refusal(daemon, target, target.add_port())
    daemon.rpc("bdev_nvme_reset_controller", name="san")


def test_namespaces_come_grow_and_go(target, daemon):
    attach(daemon, target, target.add_port(), target.add_port())
    added = target.add_namespace(nsid=7, block_size=4096)
    wait_for_paths(daemon, "accessible", *target.ports, disk="sann7")
    added.nblocks *= 2
    target.announce(nvme.NAMESPACE_LOG)
    wait_until(lambda: daemon.bdevs()["sann7"]["num_blocks"] == added.nblocks)
    target.remove_namespace(7)
    kept.wait_for_troubles(daemon, sann7="waiting")


def test_paths_are_kept_and_a_start_withholds_only_what_it_must(target, start_daemon):
    daemon, direct = start_daemon(*kept.KEEP), target.add_port()
    with Relay(direct.number) as relay:
        ports = [target.add_port(), relay, target.add_port()]
        attach(daemon, target, *ports, fabrics_connect_timeout_us=600_000_000)
        daemon.rpc("bdev_nvme_set_multipath_policy", name=DISK, policy="active_active")
        daemon.controller("vm", DISK)
        daemon.rpc(DETACH, name="san", **ports.pop(0).address)
        saved = [call for call in kept.kept_calls(daemon) if call["method"] == ATTACH]
        assert [int(call["params"]["trsvcid"]) for call in saved] == [p.number for p in ports]

        daemon.kill()
        relay.silence()
        daemon.start()
        assert kept.troubles(daemon) == {}
        check_io(daemon)
        relay.release()
        wait_for_paths(daemon, "current", *ports)
        hosts = {(each.host_nqn, each.host_id) for each in target.controllers}
        assert [nqn for nqn, _ in hosts] == [daemon.rpc("bdev_nvme_get_host_nqn")]

        daemon.stop()
        target.add_namespace(nsid=1)
        daemon.start()
        kept.wait_for_troubles(daemon, sann1="withheld", vm="waiting")
        daemon.rpc("bdev_accept_change", name=DISK)
        kept.wait_for_troubles(daemon)
        daemon.stop()


def test_the_host_nqn_comes_from_the_machine_and_the_socket(daemon):
    machine = "".join(path.read_text().strip() for path in Path("/etc").glob("machine-id"))
    text = f"nvme host {machine or socket.gethostname()}:{daemon.rpc_socket.resolve()}"
    derived = uuid.uuid5(uuid.UUID("6b1f53c2-0d7e-4a91-9c35-e84277a0b61d"), text)
    assert daemon.rpc("bdev_nvme_get_host_nqn") == f"nqn.2014-08.org.nvmexpress:uuid:{derived}"


def test_a_failed_load_takes_back_only_its_own_path(target, daemon):
    first, second, dead = target.add_port(), target.add_port(), target.add_port()
    dead.refuse()
    attach(daemon, target, first)
    config = kept.config_of(*[(ATTACH, path_params(target, port)) for port in (second, dead)])
    assert daemon.cli("load_config", stdin=config, check=False).returncode
    assert attached_paths(daemon) == {"san": [first.number]}


@pytest.mark.parametrize("client", [spdk_client.SPDK_RPC, spdk_client.OUR_RPC], ids=["spdk", "own"])
def test_both_clients_drive_the_commands(target, daemon, client):
    first, second = target.add_port(), target.add_port()
    target.advertise(second)
    script = spdk_client.NVME_TCP.format(first=first.number, second=second.number, nqn=target.nqn)
    spdk_client.drive(daemon, script, client)


def test_spdks_saved_controllers_load_with_their_keys(target, start_daemon, tmp_path):
    target.host_secret, target.controller_secret = new_secret(), new_secret(48, transform=2)
    secrets = {"host": target.host_secret, "target": target.controller_secret}
    files = {
        name: keys.key_file(tmp_path / name, f"{secrets[name]}\n".encode()) for name in secrets
    }
    defaults = {
        "ctrlr_loss_timeout_sec": 0,
        "reconnect_delay_sec": 0,
        "fast_io_fail_timeout_sec": 0,
    }
    saved = defaults | {
        "prchk_reftag": False,
        "prchk_guard": False,
        "hostnqn": "nqn.2014-08.org.nvmexpress:uuid:38d966b4-0a51-4e13-9205-ca902cd8d398",
        "hdgst": False,
        "ddgst": False,
        "multipath": "multipath",
        "fabrics_connect_timeout_us": 500000,
        "num_io_queues": 1024,
        "multipath_opts": {"policy": "active_passive"},
        "dhchap_key": "host",
    }
    first, second = target.add_port(), target.add_port()
    daemon = start_daemon(
        config=[
            *[("keyring_file_add_key", {"name": name, "path": files[name]}) for name in files],
            ("bdev_nvme_set_options", defaults | {"dhchap_dhgroups": ["null", "ffdhe2048"]}),
            (ATTACH, path_params(target, first, **saved)),
            (ATTACH, path_params(target, second, **saved, dhchap_ctrlr_key="target")),
            (
                "bdev_nvme_set_multipath_policy",
                {"name": DISK, "policy": "active_active", "selector": "queue_depth"},
            ),
        ]
    )
    wait_for_paths(daemon, "current", first, second)
    daemon.controller("vm", DISK)
    check_io(daemon)
    assert {each.host_nqn for each in target.controllers} == {saved["hostnqn"]}
    assert "needs the key" in daemon.error("keyring_file_remove_key", name="target").message

    target.controller_secret = new_secret()
    daemon.error("bdev_nvme_reset_controller", name="san")
    assert ports_that_are(daemon, "connected") == [first.number]
    shown = json.dumps([daemon.save_config(), daemon.bdevs()]) + daemon.log()
    assert not any(secret.split(":")[2] in shown for secret in secrets.values())


@pytest.mark.parametrize("exclusive", [False, True])
def test_a_fence_that_other_hosts_would_ignore_is_refused(target, daemon, exclusive):
    attach(daemon, target, target.add_port(), exclusive=exclusive)
    with ScsiFrontend(daemon.controller("vm", DISK)) as vm:
        vm.clear_unit_attentions()
        assert vm.command(RESERVE_6).ok == exclusive
        assert scsi.compare_and_write(vm, 0, bytes(512), DATA[:512]).wait().ok == exclusive


def test_the_monitors_show_each_path(target, daemon):
    ports = [target.add_port(ana=ana) for ana in (nvme.OPTIMIZED,) * 3 + (nvme.INACCESSIBLE,)]
    attach(daemon, target, *ports)
    ports[0].fail()
    wait_for_paths(daemon, "connected", *ports[1:])
    with monitors.exporter(daemon) as url:
        metrics = monitors.scrape(url)
    page = monitors.top(daemon, "--disk", DISK)
    for port, use in zip(ports, ["down", "active", "standby", "inaccessible"], strict=True):
        path = f"127.0.0.1:{port.number}"
        assert monitors.value(metrics, "vscsi_disk_path_state", path=path, state=use) == 1
        assert monitors.value(metrics, "vscsi_path_connected", path=path) == (use != "down")
        assert f"{path}: {use}" in page
    assert monitors.value(metrics, "vscsi_drive_state", drive="san", state="degraded") == 1


# ---- Discovery ----


def test_discovery_follows_the_log_and_its_disks_start_without_it(target, start_daemon):
    daemon = start_daemon(*kept.KEEP)
    service, first, second = target.add_port(), target.add_port(), target.add_port()
    second.refuse()
    target.advertise(second, first)
    daemon.rpc("bdev_nvme_start_discovery", name="san", wait_for_attach=True, **service.address)
    daemon.controller("vm", "san0n1")
    second.listen()
    wait_for_paths(daemon, "connected", first, second, disk="san0n1")
    wait_until(lambda: kept.kept_text(daemon).count(ATTACH) == 2)

    target.advertise()
    first.fail()
    wait_until(lambda: attached_paths(daemon) == {"san0": [second.number]})
    check_io(daemon)

    service.fail()
    daemon.restart()
    check_io(daemon)
    assert [each["connected"] for each in daemon.rpc("bdev_nvme_get_discovery_info")] == [False]
    daemon.rpc("bdev_nvme_stop_discovery", name="san")
    assert not attached_paths(daemon) and "bdev_nvme" not in kept.kept_text(daemon)


def test_discovery_takes_a_limited_number_of_subsystems(target, daemon):
    service, dead = target.add_port(), target.add_port()
    dead.refuse()

    def advertise_after(count):
        with target.lock:
            target.advertised = [(f"nqn.{count}:{i}", dead.address) for i in range(count)]
            target.advertised.append((target.nqn, service.address))
            target.announce(nvme.DISCOVERY_LOG)

    advertise_after(256)
    daemon.rpc("bdev_nvme_start_discovery", name="san", reconnect_delay_sec=1, **service.address)
    wait_until(lambda: "at most 256" in daemon.rpc("bdev_nvme_get_discovery_info")[0]["reason"])
    assert not attached_paths(daemon)
    advertise_after(255)
    wait_until(lambda: attached_paths(daemon) == {"san255": [service.number]})


def test_a_discovered_path_must_prove_what_the_operators_does(target, daemon, tmp_path):
    target.host_secret, target.controller_secret = new_secret(), new_secret()
    for name, secret in ("host", target.host_secret), ("array", target.controller_secret):
        path = keys.key_file(tmp_path / name, secret.encode())
        daemon.rpc("keyring_file_add_key", name=name, path=path)
    first, second = target.add_port(), target.add_port()
    attach(daemon, target, first, dhchap_key="host", dhchap_ctrlr_key="array")
    target.advertise(second)
    daemon.rpc("bdev_nvme_start_discovery", name="found", **first.address)
    wait_for_paths(daemon, "connected", first, second)

    # As an impostor would, it now asks for no authentication and offers none.
    target.host_secret, third = None, target.add_port()

    def refuse_authentication(command):
        if command.entry[4] == AUTH_SEND:
            command.answer(nvme.INVALID_OPCODE)
        else:
            target.resume(command)

    target.inject(FABRICS, refuse_authentication, count=math.inf, admin=True, port=third)
    target.advertise(second, third)
    wait_until(lambda: "Authentication" in daemon.rpc("bdev_nvme_get_discovery_info")[0]["reason"])
    assert ports_that_are(daemon, "connected") == [first.number, second.number]


def test_a_configuration_may_use_disks_that_discovery_has_yet_to_find(target, start_daemon):
    service = target.add_port()
    start = {"name": "san", **service.address}
    daemon = start_daemon(
        config=[
            ("bdev_nvme_start_discovery", start | {"wait_for_attach": False}),
            ("vhost_create_scsi_controller", {"ctrlr": "vm"}),
            (
                "vhost_scsi_controller_add_target",
                {"ctrlr": "vm", "scsi_target_num": 0, "bdev_name": "san0n1"},
            ),
        ]
    )
    target.advertise(service)
    kept.wait_for_troubles(daemon)
    check_io(daemon)

    copy = start_daemon()
    copy.cli("load_config", stdin=json.dumps(daemon.save_config()))
    assert attached_paths(copy) == {"san0": [service.number]}
    service.refuse()
    error = copy.error("bdev_nvme_start_discovery", **start | {"name": "b"}, attach_timeout_ms=50)
    assert "in time" in error.message and len(copy.rpc("bdev_nvme_get_discovery_info")) == 1

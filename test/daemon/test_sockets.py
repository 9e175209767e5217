"""Listening and accepting, and what DPDK brings into the process."""

import re
import resource
import time
from pathlib import Path

from support.daemon import wait_until
from support.frontend import Connection, Message
from support.usage import cpu_seconds, descriptors


def test_no_driver_of_dpdk_is_loaded(daemon):
    assert "librte_" not in Path(f"/proc/{daemon.pid}/maps").read_text()


def test_the_first_controller_adds_no_socket_but_its_own(daemon):
    def sockets():
        return sum(target.startswith("socket:") for target in descriptors(daemon.pid).values())

    with daemon.connect() as rpc:
        rpc.call("framework_wait_init")
        before = sockets()
        rpc.call("vhost_create_scsi_controller", ctrlr="vm")
        assert sockets() <= before + 1


def test_with_no_descriptor_left_callers_wait_and_each_socket_logs_one_error(daemon):
    path = daemon.controller("vm")
    limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
    # Not 0, as poll() refuses more descriptors than the limit.
    resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (5, limits[1]))
    with Connection.open(path) as vm, daemon.connect() as rpc:
        vm.send(Message.GET_FEATURES)
        rpc.send({"jsonrpc": "2.0", "id": 1, "method": "framework_wait_init"})
        wait_until(lambda: daemon.log().count("Too many open files") >= 2, "both errors", 20)
        before_s = cpu_seconds(daemon.pid)
        time.sleep(0.5)  # in which a thread that spins uses its core
        assert cpu_seconds(daemon.pid) - before_s < 0.1
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)
        assert vm.receive()[0] == Message.GET_FEATURES
        assert rpc.receive()["result"]
    blamed = re.findall(r"error: \S*/(\S+): .*Too many open files", daemon.log())
    assert sorted(blamed) == ["rpc.sock", "vm"]


def test_sockets_can_come_and_go_more_often_than_the_library_has_slots(daemon):
    with daemon.connect() as rpc:
        for _ in range(1100):
            rpc.call("vhost_create_scsi_controller", ctrlr="vm")
            rpc.call("vhost_delete_controller", ctrlr="vm")
    with Connection.open(daemon.controller("vm")) as vm:
        assert vm.ask_u64(Message.GET_FEATURES)

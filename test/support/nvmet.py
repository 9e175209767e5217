"""Linux's NVMe/TCP target, in a guest whose only network is a loopback port for each of its own.

with KernelTarget(tmp_path) as target:
    address = target.ports[0].address
    daemon.rpc("bdev_nvme_attach_controller", name="a", subnqn=target.nqn, **address)
"""

import contextlib
import re
import uuid

from support.nvme_relay import Relay
from support.qemu import Guest, device
from support.qemu_load import sparse_file

CONFIGFS = "/sys/kernel/config/nvmet"
GUEST_ADDRESS, FIRST_PORT = "10.0.2.15", 4420


class KernelTarget:
    """One subsystem with one namespace, kept in `image`. Each of `ports` is a Relay."""

    nqn = "nqn.2016-06.io.vscsid:nvmet"

    def __init__(self, folder, ports=2, mib=16):
        self.image = sparse_file(folder / "namespace", mib)
        self.uuid = uuid.uuid4()
        self.stack = contextlib.ExitStack()
        self.ports = [self.stack.enter_context(Relay(None)) for _ in range(ports)]
        forwards = "".join(f",hostfwd=tcp:127.0.0.1:0-:{FIRST_PORT + i}" for i in range(ports))
        arguments = [
            *("-netdev", f"user,id=net,restrict=on,ipv6=off{forwards}"),
            *device("virtio-net-pci", netdev="net", romfile=""),
            *("-drive", f"if=none,id=disk,format=raw,cache=unsafe,file={self.image}"),
            *device("virtio-blk-pci", drive="disk"),
        ]
        self.guest = Guest(
            folder,
            arguments,
            cpus=1,
            modules=("virtio_blk", "virtio_net", "crc32c_generic", "nvmet_tcp"),
        )

    def __enter__(self):
        with self.stack:
            self.stack.enter_context(self.guest)
            self._serve()
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *error):
        return self.stack.__exit__(*error)

    def _serve(self):
        self.guest.check(
            f"""ip address add {GUEST_ADDRESS}/24 dev eth0
            ip link set eth0 up
            mount -t configfs configfs /sys/kernel/config
            mkdir {CONFIGFS}/subsystems/{self.nqn}
            cd {CONFIGFS}/subsystems/{self.nqn}
            echo 1 >attr_allow_any_host
            echo NVMET1 >attr_serial
            mkdir namespaces/1
            echo -n /dev/vda >namespaces/1/device_path
            echo {self.uuid} >namespaces/1/device_uuid
            echo 1 >namespaces/1/enable
            for number in $(seq 0 {len(self.ports) - 1}); do
                mkdir {CONFIGFS}/ports/$number
                cd {CONFIGFS}/ports/$number
                echo tcp >addr_trtype
                echo ipv4 >addr_adrfam
                echo {GUEST_ADDRESS} >addr_traddr
                echo $(({FIRST_PORT} + number)) >addr_trsvcid
                ln -s {CONFIGFS}/subsystems/{self.nqn} subsystems/
            done"""
        )
        table = self.guest.qmp("human-monitor-command", {"command-line": "info usernet"})
        for outer, inner in re.findall(r"HOST_FORWARD\]\s+\d+\s+\S+\s+(\d+)\s+\S+\s+(\d+)", table):
            port = self.ports[int(inner) - FIRST_PORT]
            port.target_port = int(outer)
            port.listen()

    def set_ana(self, port, state):
        """`state` is optimized, non-optimized, inaccessible, persistent-loss or change."""
        self.guest.check(f"echo {state} >{CONFIGFS}/ports/{port}/ana_groups/1/ana_state")

    def restart(self):
        """As after a crash of its host."""
        for port in self.ports:
            port.cut()
        self.guest.kill()
        self.guest.launch()
        self.guest.wait_booted()
        self._serve()

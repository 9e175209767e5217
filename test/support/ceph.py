"""A Ceph cluster of one monitor and one OSD, on loopback and in RAM, with authentication.

with Cluster() as ceph:
    daemon.rpc("bdev_rbd_create", name="disk", **ceph.disk(ceph.image(mib=16)))
"""

import base64
import contextlib
import itertools
import os
import re
import shutil
import socket
import struct
import subprocess
import tempfile
import uuid
from pathlib import Path

from .ceph_client import DEFAULT_FEATURES, Client
from .daemon import PATIENCE_S, wait_until
from .qemu_packages import cached, output_of

POOL = "vms"
USER = "vscsid"
SERVERS = ["ceph-mon", "ceph-osd", "ceph-base"]

SETTINGS = """
[global]
fsid = {fsid}
mon_host = {monitor}
keyring = {dir}/keyring
public_addr = 127.0.0.1
cluster_addr = 127.0.0.1
ms_bind_msgr1 = false
run_dir = {dir}
crash_dir = {dir}
admin_socket =
log_file = {dir}/$name.log
mon_cluster_log_to_file = false
erasure_code_dir = {libraries}/ceph/erasure-code
plugin_dir = {libraries}/ceph
osd_class_dir = {libraries}/rados-classes
osd_pool_default_size = 1
osd_pool_default_pg_autoscale_mode = off
osd_crush_chooseleaf_type = 0

[mon]
public_addr = {address}
mon_data = {dir}/mon
mon_data_avail_crit = 0
paxos_propose_interval = 0.01
paxos_min_wait = 0.001

[osd]
osd_data = {dir}/osd
osd_objectstore = memstore
memstore_device_bytes = 17179869184
osd_crush_update_on_start = true
osd_class_update_on_start = false
crush_location = root=default host=here
osd_fast_shutdown = false
osd_op_num_shards = 1
osd_heartbeat_interval = 1
"""

CAPABILITIES = {
    "mon.": {"mon": "allow *"},
    "osd.0": {"mon": "allow profile osd", "osd": "allow *"},
    "client.admin": {"mon": "allow *", "osd": "allow *"},
    f"client.{USER}": {"mon": "profile rbd", "osd": f"profile rbd pool={POOL}"},
    "client.reader": {"mon": "profile rbd", "osd": f"profile rbd-read-only pool={POOL}"},
    "client.no-fencing": {"mon": "allow r", "osd": f"profile rbd pool={POOL}"},
}


def unpacked_servers():
    """Installing them would add users and services. They must match the installed librados."""
    version = output_of("dpkg-query", "--show", "--showformat=${Version}", "librados2")

    def fetch(root):
        servers = [f"{name}={version}" for name in SERVERS]
        plan = output_of("apt-get", "--simulate", "--no-install-recommends", "install", *servers)
        libraries = re.findall(r"^Inst (lib\S+)", plan, re.M)
        output_of("apt-get", "download", *servers, *libraries, cwd=root)
        for package in root.glob("*.deb"):
            output_of("dpkg-deb", "--extract", package, root)
            package.unlink()

    return cached(f"ceph-{version}", fetch)


def new_key():
    """An AES key, in Ceph's encoding."""
    return base64.b64encode(struct.pack("<HIIH", 1, 1, 0, 16) + os.urandom(16)).decode()


@contextlib.contextmanager
def unused_port():
    """A loopback port that refuses connections, and that only a server told of it can take."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


class Cluster:
    def __init__(self):
        self.root = unpacked_servers()
        self.keys = {entity: new_key() for entity in CAPABILITIES}
        self._names = (f"image{number}" for number in itertools.count())

    def __enter__(self):
        with contextlib.ExitStack() as self._stack:
            self.dir = Path(tempfile.mkdtemp(prefix="vscsi-ceph."))
            self._stack.callback(shutil.rmtree, self.dir)
            self._configure(self._stack.enter_context(unused_port()))
            self._start()
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _configure(self, port):
        self.fsid = uuid.uuid4()
        self.monitor = f"[v2:127.0.0.1:{port}]"
        self.config_file = self.dir / "ceph.conf"
        self.keyring = self.dir / "keyring"
        libraries = self.root / "usr/lib/x86_64-linux-gnu"
        self._env = os.environ | {
            "LD_LIBRARY_PATH": f"{libraries}:{self.root}/lib/x86_64-linux-gnu",
            "CEPH_CONF": str(self.config_file),
        }
        self.config_file.write_text(
            SETTINGS.format(**vars(self), libraries=libraries, address=f"v2:127.0.0.1:{port}")
        )
        with self.keyring.open("w") as file:
            for entity, capabilities in CAPABILITIES.items():
                print(f"[{entity}]\nkey = {self.keys[entity]}", file=file)
                for service, allowed in capabilities.items():
                    print(f'caps {service} = "{allowed}"', file=file)

    def _spawn(self, program, *arguments):
        with (self.dir / "output").open("a") as output:
            process = subprocess.Popen(
                [self.root / "usr/bin" / program, *map(str, arguments)],
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _run(self, *command):
        assert self._spawn(*command).wait(PATIENCE_S) == 0, (self.dir / "output").read_text()

    def _start(self):
        monmap, osd_uuid = self.dir / "monmap", str(uuid.uuid4())
        self._run(
            "monmaptool", "--create", "--fsid", self.fsid, "--addv", "a", self.monitor, monmap
        )
        self._run("ceph-mon", "-i", "a", "--mkfs", "--monmap", monmap)
        self.mon = self._spawn("ceph-mon", "-i", "a", "-f")
        (self.dir / "osd").mkdir()
        self._run("ceph-osd", "-i", 0, "--mkfs", "--osd-uuid", osd_uuid, "--no-mon-config")
        self.admin = self._stack.enter_context(contextlib.closing(Client(self.config_file)))
        self.admin.command("osd create", uuid=osd_uuid)
        self.admin.command("osd pool create", pool=POOL, pg_num=4)
        self.start_osd()
        self.admin.use_pool(POOL)

    @contextlib.contextmanager
    def client(self):
        """Another connection, with an address of its own."""
        with contextlib.closing(Client(self.config_file)) as client:
            client.use_pool(POOL)
            yield client

    def _osd_is_up(self):
        assert self.osd.poll() is None, (self.dir / "output").read_text()
        return self.admin.command("osd dump")["osds"][0]["up"]

    def start_osd(self):
        self.osd = self._spawn("ceph-osd", "-i", 0, "-f", "--no-mon-config")
        wait_until(self._osd_is_up, "the OSD to start")

    @contextlib.contextmanager
    def osd_stopped(self):
        """It saves its objects and exits, and is then started again."""
        self.osd.terminate()
        self.osd.wait(PATIENCE_S)
        try:
            yield
        finally:
            self.start_osd()

    def _set_full_ratio(self, ratio, full):
        def is_full():
            return "full" in self.admin.command("osd dump")["pools"][0]["flags_names"].split(",")

        for level in "nearfull", "backfillfull", "full":
            self.admin.command(f"osd set-{level}-ratio", ratio=ratio)
        wait_until(lambda: is_full() == full, "the pool's flags to follow")
        self.admin.spread_osd_map()

    @contextlib.contextmanager
    def full(self):
        """The OSD must hold some data already."""
        self._set_full_ratio(1e-6, True)
        try:
            yield
        finally:
            self._set_full_ratio(0.95, False)

    @contextlib.contextmanager
    def blocklisted(self, address, **options):
        """The entry's end stands for its expiry."""
        self.admin.command("osd blocklist", blocklistop="add", addr=address, **options)
        try:
            yield
        finally:
            self.admin.command("osd blocklist", blocklistop="rm", addr=address, **options)
            self.admin.spread_osd_map()

    def image(self, mib=16, features=DEFAULT_FEATURES):
        """Makes an image, and returns its name."""
        name = next(self._names)
        self.admin.create(name, mib << 20, features)
        return name

    def blocklist(self):
        return set(self.admin.command("osd dump")["blocklist"])

    def disk(self, image, user=USER, **config):
        """The parameters of bdev_rbd_create. They leave librados nothing to look for."""
        return {
            "pool_name": POOL,
            "rbd_name": image,
            "block_size": 512,
            "user_id": user,
            "config": {"mon_host": self.monitor, "keyring": str(self.keyring)} | config,
        }

    def files(self):
        """The parameters of bdev_rbd_register_cluster."""
        return {
            "user_id": USER,
            "config_file": str(self.config_file),
            "key_file": str(self.keyring),
        }

"""The package under systemd: `make test-service`. These are the steps of one story, in order."""

import json
import re
from shlex import quote

import pytest
from support.ceph import Cluster
from support.debian import SystemdGuest, built_root
from support.keys import QUICK_KDF
from support.manual import PROLOGUE, blocks, write_stand_ins
from support.qemu import device

pytestmark = pytest.mark.timeout(3000)

RELAY = "10.0.2.100"
SOCKETS = "/run/vscsid/vhost"
VERIFIED_LOAD = "vscsi-perf --prefill --span 64k --verify --writes 50 --depth 4 --completion sleep"


@pytest.fixture(scope="module")
def ceph():
    with Cluster() as cluster:
        yield cluster


def ports_of(ceph):
    osd = ceph.admin.command("osd dump")["osds"][0]["public_addr"]
    return re.findall(r"127\.0\.0\.1:(\d+)", ceph.monitor + osd)


@pytest.fixture(scope="module")
def guest(tmp_path_factory, ceph):
    root = built_root()
    write_stand_ins(root / "usr/local/bin", qemu=["/usr/bin/qemu-system-x86_64"])
    # Its network leads to the cluster's ports, and nowhere else.
    forwards = [f"guestfwd=tcp:{RELAY}:{n}-cmd:busybox nc 127.0.0.1 {n}" for n in ports_of(ceph)]
    network = ["-netdev", f"user,id=net,restrict=on,{','.join(forwards)}"]
    network += device("virtio-net-pci", netdev="net", romfile="")
    with SystemdGuest(tmp_path_factory.mktemp("systemd"), root, network) as booted:
        yield booted
        print(booted.run("journalctl -u vscsid -n 40").output)


def follow(guest, page):
    text = "".join(block.text for block in blocks(page) if block.marker in ("root", "drive"))
    guest.check(f"PATH=/usr/local/bin:$PATH bash -c {quote(PROLOGUE + text)}")


def unit_property(guest, name):
    return guest.check(f"systemctl show --value -p {name} vscsid").strip()


def configuration(guest):
    return json.loads(guest.check("vscsi-rpc save_config"))


def test_the_package_installs_and_starts(guest):
    assert guest.check("cat /proc/1/comm") == "systemd\n"
    follow(guest, "install.md")
    status = guest.check(f"cat /proc/{unit_property(guest, 'MainPID')}/status")
    assert f"Uid:\t{guest.check('id -u vscsid').strip()}\t" in status
    assert {"CapBnd:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"} < set(status.split("\n"))


def test_systemd_finds_the_units_sound_and_hardened(guest):
    assert (
        guest.check("systemd-analyze verify --man=no vscsid.service vscsi-exporter.service") == ""
    )
    print(guest.check("systemd-analyze security --no-pager --threshold=25 vscsid.service"))


def test_getting_started(guest):
    follow(guest, "getting-started.md")
    assert guest.check(f"stat -c '%a %U %G' {SOCKETS}/vm1") == "660 vscsid vscsi-vms\n"
    assert "Use sudo" in guest.run("runuser -u libvirt-qemu vscsi-rpc bdev_get_bdevs").output


def test_io_goes_on_through_a_kill_and_an_upgrade(guest):
    guest.check("vscsi-rpc vhost_create_blk_controller vm2 web")
    before = configuration(guest)
    load = guest.start(
        f"exec setpriv --reuid libvirt-qemu --init-groups {VERIFIED_LOAD} --time 0 --rate 20 "
        f"--reconnect --timeout 300 {SOCKETS}/vm1 {SOCKETS}/vm2"
    )

    def wait_for_io():
        for name in ("Nvme0n1", "web"):
            guest.check(f"vscsi-rpc -r 1000 bdev_reset_iostat -b {name}")
            guest.wait_until(
                f"vscsi-rpc bdev_get_iostat -b {name} | grep -q 'num_read_ops.: [1-9]'"
            )

    wait_for_io()
    for event in ("kill -9 {pid}", "dpkg --install build/vscsid_*.deb; systemctl restart vscsid"):
        pid = unit_property(guest, "MainPID")
        guest.check(event.format(pid=pid))
        guest.wait_until(f"systemctl show --value -p MainPID vscsid | grep -qvx -e 0 -e {pid}")
        wait_for_io()
        assert configuration(guest) == before

    pinned = guest.check(f"grep VmLck /proc/{unit_property(guest, 'MainPID')}/status")
    assert int(pinned.split()[1]) > 0
    load.signal()
    status, output = load.wait()
    assert status == 0, output


def test_ceph_works_under_the_hardening(guest, ceph):
    guest.check(
        f"""printf '[Match]\\nType=ether\\n[Network]\\nAddress=10.0.2.15/24\\n' >/run/net
        install -D -m 644 /run/net /run/systemd/network/ceph.network
        systemctl start systemd-networkd
        for port in {" ".join(ports_of(ceph))}; do
            systemd-run --socket-property ListenStream=127.0.0.1:$port \\
                /usr/lib/systemd/systemd-socket-proxyd {RELAY}:$port
        done
        mkdir -p /etc/ceph
        printf '[global]\\nmon_host = {ceph.monitor}\\n' >/etc/ceph/ceph.conf
        echo {quote(ceph.keyring.read_text())} >/etc/ceph/ceph.client.vscsid.keyring
        vscsi-rpc -t 300 bdev_rbd_create -b remote --user vscsid vms {ceph.image()} 512
        vscsi-rpc vhost_create_blk_controller vm3 remote
        {VERIFIED_LOAD} --time 1 --timeout 300 {SOCKETS}/vm3
        vscsi-rpc vhost_delete_controller vm3
        vscsi-rpc bdev_rbd_delete remote"""
    )


def test_keys_volumes_and_mirrors_work_under_the_hardening(guest):
    follow(guest, "encryption.md")
    load = f"{VERIFIED_LOAD} --time 1 --timeout 300 {SOCKETS}/vm4"
    guest.check(
        f"""set -e
        cd /var/lib/vscsid
        truncate -s 128M a.img b.img
        (umask 077 && head -c 32 /dev/urandom >a.key)
        cryptsetup luksFormat -q {" ".join(QUICK_KDF)} --sector-size 512 --key-file a.key a.img
        chown vscsid a.img b.img a.key
        vscsi-rpc -t 300 <<END
keyring_file_add_key a $PWD/a.key
bdev_uring_create $PWD/a.img a-image 512
bdev_uring_create $PWD/b.img b-image 512
bdev_luks_create a-image a -n a
bdev_crypto_create b-image b -n db
bdev_raid_create -n pair -r raid1 -b "a b" --labels overwrite
bdev_lvol_create_lvstore pair pool
bdev_lvol_create -l pool -t thin 16
vhost_create_blk_controller vm4 pool/thin
END
        {load}
        systemctl restart vscsid
        {load}"""
    )
    (pair,) = json.loads(guest.check("vscsi-rpc bdev_raid_get_bdevs online"))
    assert pair["num_base_bdevs_discovered"] == 2


def test_the_exporter_reaches_the_daemon(guest):
    assert guest.run("systemctl is-active vscsi-exporter").output == "inactive\n"
    guest.check("systemctl start vscsi-exporter")
    guest.wait_until("journalctl -u vscsi-exporter | grep -q http://")
    url = re.search(r"http://127\.0\.0\.1:\d+", guest.check("journalctl -u vscsi-exporter"))[0]
    fetch = f"from urllib.request import urlopen; print(urlopen('{url}/metrics').read())"
    assert "Nvme0n1" in guest.check(f"python3 -c {quote(fetch)}")


def test_everything_comes_back_after_a_reboot(guest):
    before = configuration(guest)
    guest.reboot()
    guest.wait_until("systemctl is-active vscsid")
    assert configuration(guest) == before
    guest.check(f"{VERIFIED_LOAD} --time 1 {SOCKETS}/vm1")


def test_operations(guest):
    follow(guest, "operations.md")
    assert "driver=nvme" in guest.check("vscsi-setup status")


def test_purging_stops_it_and_keeps_its_state(guest):
    guest.check("dpkg --purge vscsid")
    assert guest.run("systemctl is-active vscsid").output == "inactive\n"
    assert "/srv/web.img" in guest.check("cat /var/lib/vscsid/config.json")
    guest.check("test ! -e /usr/share/vscsid")

"""Fences among daemons that share nothing but a Ceph image."""

import re

import pytest
from support import scsi
from support.ceph import Cluster
from support.ceph_client import LAYERING
from support.daemon import frozen, wait_until
from support.frontend import ScsiFrontend
from support.jobs import move
from support.scsi import REFUSED, is_fenced


@pytest.fixture(scope="module")
def ceph():
    with Cluster() as cluster:
        yield cluster


def serve(daemon, ceph, image):
    daemon.rpc("bdev_rbd_create", name="disk", **ceph.disk(image))
    return daemon.controller("vm", "disk")


def test_a_fence_is_refused_beside_a_stranger_and_shuts_out_a_later_one(ceph, start_daemon):
    image, here, there = ceph.image(features=LAYERING), start_daemon(), start_daemon()
    with ScsiFrontend(serve(here, ceph, image)) as a, ScsiFrontend(serve(there, ceph, image)) as b:
        scsi.reserve_out(a, scsi.REGISTER, new_key=1).wait().check()
        assert scsi.reserve_out(a, scsi.RESERVE, key=1, kind=1).wait().sense_code == REFUSED
        assert not is_fenced(b)

        there.config, here.config = there.save_config(), here.save_config()
        there.kill()  # its writes may still be on their way
        assert scsi.reserve_out(a, scsi.RESERVE, key=1, kind=1).wait().sense_code == REFUSED
        there.start()
        there.stop()
        scsi.reserve_out(a, scsi.RESERVE, key=1, kind=1).wait().check()

        here.kill()
        there.start()
        b.reconnect()
        assert is_fenced(b)
        here.start()
        a.reconnect()
        assert not is_fenced(a)
        scsi.reserve_out(a, scsi.RELEASE, key=1, kind=1).wait().check()
        wait_until(lambda: not is_fenced(b))
    here.stop()
    mark = r"[0-9a-f-]{36}\.0\.f{16}"
    assert re.search(
        rf"rmxattr rbd_header\.\w+ vscsid\.user\.1\.{mark}\.[0-9a-f-]+$", here.log(), re.M
    )
    assert re.search(rf"rmxattr rbd_header\.\w+ vscsid\.fence\.1\.{mark}$", there.log(), re.M)


def test_a_reservation_follows_its_vm_through_a_common_state_folder(ceph, start_daemon):
    image, source = ceph.image(), start_daemon()
    destination = start_daemon("--state-dir", source.state_dir)
    with ScsiFrontend(serve(source, ceph, image)) as vm:
        vm.command("16").check()
        vm.start_logging()
        vm.migrate(serve(destination, ceph, image))
        with ScsiFrontend(destination.controller("other", "disk")) as other:
            assert is_fenced(other) and not is_fenced(vm)
            vm.command("17").check()
            other.command("16").check()


def test_a_compare_and_write_that_ceph_had_at_a_kill_is_an_error(ceph, daemon):
    with ScsiFrontend(serve(daemon, ceph, ceph.image(features=LAYERING))) as vm:
        daemon.config = daemon.save_config()
        with frozen(ceph.osd):
            request = scsi.compare_and_write(vm, 0, bytes(512), b"n" * 512)
            wait_until(lambda: scsi.inflight_note(vm, request), "the write")
            daemon.kill()
        daemon.start()
        vm.reconnect()
        assert request.wait().sense_code == REFUSED


def test_a_fence_goes_along_when_its_disk_moves_to_a_file_and_back(ceph, start_daemon):
    image, here, there = ceph.image(features=LAYERING), start_daemon(), start_daemon()
    with ScsiFrontend(serve(here, ceph, image)) as a:
        nblocks, block_size = a.capacity()
        path = here.image("local", nblocks * block_size >> 20)
        here.rpc("bdev_aio_create", name="local", filename=path, block_size=block_size)
        a.write(9, b"1" * 512)
        a.command("16").check()
        move(here, "disk", "local", force=True)
        scsi.compare_and_write(a, 9, b"1" * 512, b"2" * 512).wait().check()
        scsi.write_same(a, 10, 2, b"3" * 512).wait().check()
        move(here, "local", "disk")
        scsi.compare_and_write(a, 9, b"2" * 512, b"4" * 512).wait().check()
        assert a.read(9, 2) == b"4" * 512 + b"3" * 512
        with ScsiFrontend(serve(there, ceph, image)) as b:
            assert is_fenced(b)

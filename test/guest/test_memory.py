"""Guest memory that changes under load, or that has an unusual shape."""

import pytest
from support.calls import iostat
from support.qemu import Guest, device, vhost_blk, vhost_scsi
from support.qemu_load import (
    FIO,
    Footprint,
    VerifyingLoad,
    delayed,
    rounds,
    sparse_file,
    verifying_fio,
)

DIMM_MIB = 128  # the least that Linux takes


@pytest.fixture
def devices(daemon, tmp_path):
    daemon.rpc("bdev_aio_create", name="file", filename=sparse_file(tmp_path / "disk", 64))
    daemon.controller("scsi", delayed(daemon, "file"))
    daemon.rpc("vhost_create_blk_controller", ctrlr="blk", dev_name=daemon.malloc("ram", 64))
    return vhost_scsi(daemon.socket("scsi")) + vhost_blk(daemon.socket("blk"))


def shared_memory(name, mib):
    return ["-object", f"memory-backend-memfd,id={name},size={mib}M,share=on"]


def wait_for_movable_mib(guest, mib):
    """Added memory is movable, which Linux prefers for programs, and so for fio's buffers."""
    present = "awk '/zone/ { zone = $4 } zone == \"Movable\" && /present/ { print $2 }'"
    guest.wait_until(f'[ "$({present} /proc/zoneinfo)" = {mib * 256} ]')


def plug(guest, number):
    memory = {"qom-type": "memory-backend-memfd", "size": DIMM_MIB << 20, "share": True}
    guest.qmp("object-add", memory, id=f"memory{number}")
    guest.qmp("device_add", driver="pc-dimm", id=f"dimm{number}", memdev=f"memory{number}")


def unplug(guest, number):
    guest.qmp("device_del", id=f"dimm{number}")
    assert guest.wait_event("DEVICE_DELETED")["device"] == f"dimm{number}"
    guest.qmp("object-del", id=f"memory{number}")


@pytest.mark.soak
@pytest.mark.parametrize(("qemu", "dimms", "depth"), [("7.2", 2, 1), ("10.0", rounds(10, 32), 128)])
def test_dimms_come_and_go_under_load(daemon, devices, tmp_path, qemu, dimms, depth):
    slots = ",slots=32,maxmem=8G"
    with Guest(tmp_path, devices, qemu=qemu, memory_mib=512, memory_options=slots) as guest:
        before = Footprint(daemon)
        load = VerifyingLoad(guest, "/dev/sda", "/dev/vda", depth=depth, mib=2)
        for number in range(dimms):
            plug(guest, number)
            if number < 2:
                load.wait_progress(daemon, "file", "ram")
        wait_for_movable_mib(guest, dimms * DIMM_MIB)
        guest.check(verifying_fio("/dev/sda", "/dev/vda", options="--offset=8m"))

        for number in range(dimms):
            unplug(guest, number)
        load.wait_progress(daemon, "file", "ram")
        load.finish()

        after = Footprint(daemon)
        assert len(after.shared_mappings) == len(before.shared_mappings)
        assert after.descriptors == before.descriptors


def test_an_odd_size_an_nvdimm_and_virtio_mem(daemon, devices, tmp_path):
    devices += shared_memory("persistent", 17) + device("nvdimm", memdev="persistent")
    devices += shared_memory("elastic", 512) + device("virtio-mem-pci", id="mem", memdev="elastic")
    options = {"machine": "pc,nvdimm=on", "memory_options": ",slots=2,maxmem=4G"}

    with Guest(tmp_path, devices, qemu="10.0", memory_mib=257, **options) as guest:
        guest.check("modprobe virtio_mem")
        load = VerifyingLoad(guest, "/dev/sda", "/dev/vda", mib=2)
        for mib in (256, 0):
            guest.qmp("qom-set", path="mem", property="requested-size", value=mib << 20)
            wait_for_movable_mib(guest, mib)
            guest.check(verifying_fio("/dev/sda", "/dev/vda", mib=2, options="--offset=8m"))
        load.finish()


def test_the_longest_request_that_linux_sends(daemon, devices, tmp_path):
    """That is 126 segments of 64 KiB, which takes the guest's own huge pages."""
    with Guest(tmp_path, devices, kernel_arguments="hugepages=8") as guest:
        guest.check("cd /sys/block/sda/queue; cat max_hw_sectors_kb >max_sectors_kb")
        guest.check(
            f"{FIO} --name=long --filename=/dev/sda --rw=write --size=8064k --bs=8064k "
            "--iomem=shmhuge --verify=crc32c --verify_state_save=0"
        )
        assert iostat(daemon, "file-delayed")["num_write_ops"] == 1
        guest.assert_no_io_errors()

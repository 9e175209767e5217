"""Linux on volumes: a file system through snapshots, growth, trimming and a kill."""

from support.daemon import wait_until
from support.kept import KEEP
from support.qemu import Guest, vhost_scsi
from support.qemu_load import EXT4_PROGRAMS
from support.scsi import add_disk
from support.volumes import assert_sound, clone, snapshot, store_on_file, volume, volumes


def test_ext4_on_a_volume(start_daemon, tmp_path):
    daemon = start_daemon(*KEEP)
    store_on_file(daemon, tmp_path / "drive", mib=128)
    socket = daemon.controller("vm", volume(daemon, "a", 48))

    def own():
        return volumes(daemon)["pool/a"]

    programs = [*EXT4_PROGRAMS, "fstrim"]
    with Guest(
        tmp_path, vhost_scsi(socket, reconnect=True), qemu="10.0", programs=programs
    ) as guest:
        guest.check("mkfs.ext4 -q /dev/sda; modprobe ext4; mount -t ext4 /dev/sda /mnt")
        guest.check("head -c 8000000 /dev/urandom >/mnt/file; sync")
        checksum = guest.check("md5sum </mnt/file")
        snapshot(daemon, "pool/a", "s")
        guest.check("dd if=/dev/urandom of=/mnt/file bs=1M count=7 conv=notrunc,fsync")
        daemon.restart(kill=True)

        before = own()
        guest.check("rm /mnt/file; sync; fstrim /mnt")
        wait_until(lambda: own()["num_allocated_clusters"] < before["num_allocated_clusters"])
        assert own()["written_bytes"] < 1 << 20 < 7 << 20 <= before["written_bytes"]

        daemon.rpc("bdev_lvol_resize", name="pool/a", size_in_mib=64)
        guest.wait_until(f"test $(cat /sys/block/sda/size) = {64 * 2048}")

        add_disk(daemon, "vm", 1, clone(daemon, "pool/s", "b"))
        guest.wait_until("test -b /dev/sdb")
        guest.check("umount /mnt; mount -t ext4 /dev/sdb /mnt")
        assert guest.check("md5sum </mnt/file") == checksum
        guest.assert_no_io_errors()
    assert_sound(daemon)

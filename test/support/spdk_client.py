"""Scripts for SPDK's own client, by what they need. Between them they use every shared command.

After `=>` comes a pattern for what the command prints, on one line. Without one it prints nothing.
"""

import re
import subprocess
import sys
from pathlib import Path

from support.daemon import RPC_PY

SPDK_RPC = [Path(sys.executable).with_name("spdk-rpc")]
OUR_RPC = [sys.executable, RPC_PY]

PLAIN = r"""
framework_wait_init
rpc_get_methods -c -i                                   => .*"bdev_get_bdevs".*
spdk_get_version                                        => .*"version": "vscsid v.*
log_set_level INFO
log_get_level                                           => "INFO"
log_set_print_level NOTICE
log_get_print_level                                     => "NOTICE"
log_set_flag vhost
log_get_flags                                           => .*"vhost": true.*
log_clear_flag vhost
log_get_flags                                           => .*"vhost": false.*
bdev_malloc_create 16 512 -b M -p 4096 -u 6350dc8a-1945-49c4-b7c7-6e0525929e43 => M
bdev_malloc_create 8 512                                => Malloc0
bdev_null_create N 4 4096                               => N
bdev_null_resize N 8                                    => true
bdev_get_bdevs -b N -t 1000                             => .*"num_blocks": 2048,.*
bdev_aio_create aio.img A 512                           => A
bdev_aio_rescan A                                       => true
bdev_uring_create uring.img U                           => U
bdev_uring_rescan U                                     => true
bdev_split_create M 4 -s 4                              => Mp0 Mp1 Mp2 Mp3
bdev_raid_create -n R -z 64 -r 0 -b "Mp2 Mp3"
bdev_raid_get_bdevs online                              => .*"raid_level": "raid0".*
bdev_malloc_create 4 512 -b Half0                       => Half0
bdev_malloc_create 4 512 -b Half1                       => Half1
bdev_malloc_create 4 512 -b Half2                       => Half2
bdev_raid_set_options -w 512 -b 100
bdev_raid_create -n Mirror -r 1 -b "Half0 Half1"
bdev_raid_add_base_bdev Mirror Half2
bdev_raid_remove_base_bdev Half0
bdev_raid_get_bdevs all                                 => .*"raid1".*"name": null.*"Half2".*
bdev_raid_delete Mirror
bdev_malloc_delete Half0
bdev_malloc_delete Half1
bdev_malloc_delete Half2
bdev_error_create Malloc0                               => true
bdev_error_inject_error EE_Malloc0 read failure -n 2
bdev_delay_create -b Mp1 -d D -r 1 -t 2 -w 3 -n 4       => D
bdev_delay_update_latency D avg_write 77                => true
bdev_get_bdevs -b D                                     => .*"avg_write_latency": 77,.*
bdev_set_qos_limit A --rw-ios-per-sec 20000
bdev_get_bdevs -b A                                     => .*"rw_ios_per_sec": 20000,.*
keyring_file_add_key K key
keyring_get_keys                                        => .*"name": "K",.*
keyring_file_remove_key K
dpdk_cryptodev_scan_accel_module
mlx5_scan_accel_module -q 256
accel_assign_opc -o encrypt -m software
accel_assign_opc -o decrypt -m software
accel_crypto_key_create -n X -c AES_XTS -k KEY1 -e KEY2  => true
accel_crypto_keys_get -k X                              => .*"name": "X",.*
bdev_crypto_create N C -n X                             => C
bdev_crypto_delete C
accel_crypto_key_destroy -n X                           => true
bdev_wait_for_examine
bdev_reset_iostat -b A -m all
bdev_get_iostat --names A                               => .*"name": "A",.*"bytes_read": 0,.*
bdev_enable_histogram A --histogram -o read --granularity 7 --min-nsec 1000 --max-nsec 9000000
bdev_get_histogram A                                    => .*"granularity": 7,.*"min_range": 3,.*
bdev_enable_histogram A --no-histogram
thread_get_stats                                        => .*"name": "reactor_.*"busy": .*
vhost_create_scsi_controller vm --delay
vhost_scsi_controller_add_target vm 3 R                 => 3
vhost_scsi_controller_add_target vm -1 A                => 0
vhost_start_scsi_controller vm
vhost_controller_set_coalescing vm 80 100000
vhost_create_blk_controller blk U -r
vhost_get_controllers -n vm                             => .*"delay_base_us": 80,.*"R".*
scsi_get_devices                                        => .*"Target 0".*"Target 3".*
framework_get_reactors                                  => .*"lcore": .*
framework_get_subsystems                                => .*"vhost_scsi".*
framework_get_config vhost_blk                          => .*"dev_name": "U".*
save_subsystem_config -n vhost_blk                      => .*"subsystem": "vhost_blk".*"U".*
save_config                                             => .*"bdev_raid_create".*"ctrlr": "vm".*
vhost_scsi_controller_remove_target vm 3
vhost_delete_controller vm
vhost_delete_controller blk
vhost_get_controllers                                   => \[\]
bdev_delay_delete D
bdev_error_delete EE_Malloc0
bdev_raid_delete R
bdev_split_delete M
bdev_uring_delete U
bdev_aio_delete A
bdev_null_delete N
bdev_malloc_delete M
bdev_malloc_delete Malloc0
bdev_get_bdevs                                          => \[\]
load_subsystem_config -j part.json
load_config -j whole.json
bdev_get_bdevs                                          => .*"name": "part".*"name": "whole".*
spdk_kill_instance SIGTERM
""".replace("KEY1", "1" * 32).replace("KEY2", "2" * 32)

VOLUMES = r"""
bdev_malloc_create 96 512 -b M                          => M
bdev_malloc_create 8 512 -b I                           => I
bdev_lvol_create_lvstore M lvs -c 1048576 --clear-method none -m 100 -s 4096 => [0-9a-f-]{36}
bdev_examine -b M
bdev_lvol_rename_lvstore lvs p
bdev_lvol_grow_lvstore -l p                             => true
bdev_lvol_get_lvstores -l p                             => .*"base_bdev": "M".*"free_clusters".*
bdev_lvol_create -l p -t -c unmap thin 4                => [0-9a-f-]{36}
bdev_lvol_rename p/thin a
bdev_lvol_resize p/a 8
bdev_lvol_snapshot p/a s                                => [0-9a-f-]{36}
bdev_lvol_clone p/s b                                   => [0-9a-f-]{36}
bdev_lvol_decouple_parent p/b
bdev_lvol_set_parent p/b p/s
bdev_get_bdevs -b p/s                                   => .*"clones": \[ "a", "b" \].*
bdev_lvol_set_parent_bdev p/b I
bdev_lvol_clone_bdev I p c                              => [0-9a-f-]{36}
bdev_lvol_inflate p/c
bdev_lvol_set_read_only p/c
bdev_malloc_create 8 512 -b D                           => D
bdev_lvol_start_shallow_copy p/s D                      => { "operation_id": 3 }
bdev_lvol_check_shallow_copy 3                          => .*"total_clusters": 0, "state": .*
bdev_malloc_delete D
bdev_lvol_delete p/b
bdev_lvol_get_lvols -l p                                => .*"p/a".*"p/s".*"p/c".*
bdev_lvol_delete_lvstore -l p
bdev_lvol_get_lvstores                                  => \[\]
"""

NVME = r"""
bdev_nvme_set_options -a abort -t 5000000
bdev_nvme_attach_controller -b Nvme0 -t PCIe -a 0000:01:00.0 => Nvme0n1
save_config                                             => .*"timeout_us": 5000000,.*"Nvme0".*
bdev_nvme_reset_controller Nvme0
bdev_nvme_get_controllers -n Nvme0                      => .*"0000:01:00.0".*"resets": 1.*
bdev_nvme_get_controller_health_info -c Nvme0           => .*"temperature_celsius".*
bdev_nvme_detach_controller Nvme0
bdev_nvme_get_controllers                               => \[\]
"""

NVME_TCP = r"""
bdev_nvme_set_options -k 60000 --dhchap-digests sha256,sha512 --policy active_passive
bdev_nvme_attach_controller -b T -t tcp -f ipv4 -a 127.0.0.1 -s {first} -n {nqn} -l 9 -o 2 => Tn1
bdev_nvme_attach_controller -b T -t tcp -a 127.0.0.1 -s {second} -n {nqn} -x multipath => Tn1
bdev_nvme_set_preferred_path -b Tn1 -c 2
bdev_nvme_get_io_paths -n Tn1                           => .*"cntlid": 2, "current": true.*
bdev_nvme_detach_controller T -t tcp -f ipv4 -a 127.0.0.1 -s {first} -n {nqn}
bdev_nvme_get_controllers -n T                          => .*"trsvcid": "{second}".*
bdev_nvme_detach_controller T
bdev_nvme_set_options --policy active_active --selector round_robin --min-io 4
bdev_nvme_start_discovery -b D -t tcp -a 127.0.0.1 -s {first} -f ipv4 -w
bdev_nvme_get_discovery_info                            => .*"name": "D".*
bdev_get_bdevs                                          => .*"name": "D0n1".*"rr_min_io": 4,.*
bdev_nvme_stop_discovery -b D
bdev_nvme_get_controllers                               => \[\]
"""

CEPH = r"""
bdev_rbd_register_cluster east --user vscsid --config-file {conf} --key-file {keyring} => east
bdev_rbd_get_clusters_info -b east                      => .*"cluster_name": "east".*
bdev_rbd_create vms {image} 512 -c east                 => Ceph0
bdev_rbd_resize Ceph0 32                                => true
bdev_rbd_delete Ceph0
bdev_rbd_unregister_cluster east
bdev_rbd_create vms {image} 4096 -b R -r --config mon_host={monitor} --config keyring={keyring} => R
bdev_get_bdevs -b R                                     => .*"num_blocks": 8192,.*"write": false.*
bdev_rbd_delete R
"""

KERNEL_NBD = r"""
bdev_malloc_create 16 512 -b M                          => M
nbd_start_disk M /dev/nbd1                              => /dev/nbd1
nbd_get_disks -n /dev/nbd1                              => .*"bdev_name": "M".*
nbd_stop_disk /dev/nbd1
nbd_get_disks                                           => \[\]
bdev_malloc_delete M
"""

SCRIPTS = [PLAIN, VOLUMES, NVME, NVME_TCP, KERNEL_NBD, CEPH]


def steps(script):
    """(command line, pattern) pairs."""
    parts = [line.partition("=>") for line in script.strip().splitlines()]
    return [(line.strip(), pattern.strip()) for line, _, pattern in parts]


def drive(daemon, script, client=SPDK_RPC):
    """Runs the script in the daemon's folder, in one process, and checks each line's output."""
    lines = "".join(f"-s {daemon.rpc_socket} {line}\n" for line, _ in steps(script))
    done = subprocess.run(
        [*client, "--server"], input=lines, cwd=daemon.dir, capture_output=True, text=True
    )
    answers = re.findall(r"(.*?)\*\*STATUS=(\d)\n", done.stdout, re.DOTALL)
    assert len(answers) == len(steps(script)), done.stdout[-2000:] + done.stderr
    wrong = [
        (line, output)
        for (line, pattern), (output, status) in zip(steps(script), answers, strict=True)
        if status != "0" or not re.fullmatch(pattern, " ".join(output.split()))
    ]
    assert not wrong, wrong

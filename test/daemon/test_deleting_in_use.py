"""Deleting a disk under a running VM: the log's warning, and the client's question."""

import re

from support.daemon import wait_until
from support.frontend import BlkFrontend, ScsiFrontend


def serve_parts_of_a_pool(daemon):
    """Two VMs share a part, one has a part as blk, and one part's controller has no VM."""
    daemon.rpc("bdev_split_create", base_bdev=daemon.malloc("pool"), split_count=3)
    daemon.controller("web", "poolp0")
    daemon.controller("twin", "poolp0")
    daemon.rpc("vhost_create_blk_controller", ctrlr="db", dev_name="poolp1")
    daemon.controller("off", "poolp2")


def test_the_log_names_each_vm_that_loses_a_disk(daemon):
    serve_parts_of_a_pool(daemon)
    with (
        ScsiFrontend(daemon.socket("web")),
        ScsiFrontend(daemon.socket("twin")),
        BlkFrontend(daemon.socket("db")),
        ScsiFrontend(daemon.controller("other", daemon.malloc("own"))),
    ):
        daemon.rpc("vhost_scsi_controller_remove_target", ctrlr="other", scsi_target_num=0)
        daemon.rpc("bdev_malloc_delete", name="own")
        daemon.rpc("bdev_malloc_delete", name="pool")
    wait_until(lambda: "web: the VM has disconnected" in daemon.log())
    warned = re.findall(r"warning: (\w+): disk (\w+) is deleted while", daemon.log())
    assert sorted(warned) == [("db", "poolp1"), ("twin", "poolp0"), ("web", "poolp0")]

"""The test front end: plays QEMU and a guest's driver. It needs only the standard library.

with ScsiFrontend(socket_path, queues=2) as vm:
    vm.write(0, bytes(4096), shape=Shape(segments=[968], offset=1))
    reply = vm.command("12 00 00 0024 00", data_in=36, target=1)
    replies = wait_all([vm.submit_read(lba, 8, queue=1) for lba in range(32)])
"""

from .frontend_blk import BlkFeature, BlkFrontend, BlkType
from .frontend_device import wait_all
from .frontend_memory import MIB, PAGE, POISON, Region, Shape
from .frontend_protocol import Connection, Disconnected, Feature, Message, ProtocolFeature
from .frontend_ring import QueueBroken
from .frontend_scsi import Response, ScsiFrontend, Tmf, transfer_cdb

__all__ = [
    "MIB",
    "PAGE",
    "POISON",
    "BlkFeature",
    "BlkFrontend",
    "BlkType",
    "Connection",
    "Disconnected",
    "Feature",
    "Message",
    "ProtocolFeature",
    "QueueBroken",
    "Region",
    "Response",
    "ScsiFrontend",
    "Shape",
    "Tmf",
    "transfer_cdb",
    "wait_all",
]

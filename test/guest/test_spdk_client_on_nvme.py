"""The NVMe commands, on the model drive that this stage builds."""

import pytest
from support import spdk_client
from support.daemon import BIN


@pytest.mark.parametrize("client", [spdk_client.SPDK_RPC, spdk_client.OUR_RPC], ids=["spdk", "own"])
def test_both_clients_drive_the_nvme_commands(start_daemon, client):
    daemon = start_daemon("-A", "01:00.0", reactors=1, program=BIN.parent / "test/vscsid-on-model")
    spdk_client.drive(daemon, spdk_client.NVME, client)

"""The NVMe methods, as far as they go without a drive."""

import pytest
from support.daemon import RpcError


def saved_options(daemon):
    calls = daemon.rpc("framework_get_config", name="bdev")
    return [call["params"] for call in calls if call["method"] == "bdev_nvme_set_options"]


def test_options_are_saved_and_spdks_defaults_keep_ours(daemon):
    assert saved_options(daemon) == []
    daemon.cli("bdev_nvme_set_options", "-t", 5000000, "-a", "abort", "-r", -1, "--enable-flush")
    daemon.restart()
    assert saved_options(daemon) == [
        {
            "action_on_timeout": "abort",
            "timeout_us": 5000000,
            "timeout_admin_us": 60000000,
            "bdev_retry_count": -1,
        }
    ]
    daemon.rpc("bdev_nvme_set_options", action_on_timeout="none", timeout_us=0, bdev_retry_count=3)
    assert saved_options(daemon) == []


def test_bad_calls_are_refused_in_words(daemon):
    attach = {"name": "N", "trtype": "PCIe", "traddr": "ffffffff:ff:1f.7"}
    for method, params, words in [
        ("attach_controller", attach | {"trtype": "rdma"}, "must be PCIe or TCP"),
        ("attach_controller", attach | {"traddr": "../../x"}, "not a PCI address"),
        ("attach_controller", attach | {"traddr": "01:00.0\n"}, "not a PCI address"),
        ("attach_controller", attach | {"name": "a/b"}, "must not hold '/'"),
        ("attach_controller", attach | {"name": "n" * 120}, "at most 116 bytes"),
        ("attach_controller", attach, "no PCI device at ffffffff:ff:1f.7"),
        ("detach_controller", {"name": "N"}, "no drive named 'N'"),
        ("get_controllers", {"name": "N"}, "no drive named 'N'"),
        ("reset_controller", {"name": "N"}, "no drive named 'N'"),
        ("get_controller_health_info", {"name": "N"}, "no drive named 'N'"),
    ]:
        with pytest.raises(RpcError, match=words):
            daemon.rpc(f"bdev_nvme_{method}", **params)
    assert daemon.rpc("bdev_nvme_get_controllers") == []

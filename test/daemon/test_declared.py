"""Whatever calls the daemon has accepted or refused, what it keeps starts again."""

import pytest
from support.kept import KEEP, kept_calls, kept_text, troubles, visit, wait_for_troubles
from support.storage import serve

ADD = "vhost_scsi_controller_add_target"
LATENCIES = {f"{kind}_{op}_latency": 0 for kind in ["avg", "p99"] for op in ["read", "write"]}


def test_a_device_on_itself_is_refused(start_daemon):
    daemon = start_daemon(*KEEP)
    daemon.error("bdev_delay_create", name="x", base_bdev_name="x", **LATENCIES)
    daemon.error("bdev_raid_create", name="x", base_bdevs=["x", "x"], raid_level="concat")
    assert (daemon.bdevs(), kept_calls(daemon)) == ({}, [])


def test_a_stack_is_no_deeper_than_a_start_allows(start_daemon):
    daemon = start_daemon(*KEEP)
    top = daemon.malloc("ram", 1)
    for layer in range(63):
        top = daemon.rpc("bdev_delay_create", name=f"d{layer}", base_bdev_name=top, **LATENCIES)
    error = daemon.error("bdev_delay_create", name="x", base_bdev_name=top, **LATENCIES)
    assert "more than 64 layers" in error.message
    daemon.restart(kill=True)
    assert (len(daemon.bdevs()), troubles(daemon)) == (64, {})


@pytest.mark.parametrize("misfit", ["setting", "serial", "fewer parts", "socket"])
def test_what_turns_out_not_to_fit_stops_no_other_vm(start_daemon, misfit):
    daemon = start_daemon(*KEEP)
    daemon.controller("other", daemon.malloc("other", 1))
    daemon.rpc(
        "bdev_split_create", base_bdev=serve(daemon, "aio", daemon.image("disk", 4)), split_count=2
    )
    daemon.controller("vm")
    daemon.rpc(ADD, ctrlr="vm", scsi_target_num=0, bdev_name="diskp1", serial="S")
    daemon.stop()
    disk, away = daemon.dir / "disk", daemon.dir / "away"
    disk.rename(away)
    daemon.start()
    if misfit == "setting":
        daemon.rpc(
            "bdev_delay_update_latency",
            delay_bdev_name="disk",
            latency_type="avg_read",
            latency_us=1,
        )
    elif misfit == "serial":
        daemon.rpc(ADD, ctrlr="vm", scsi_target_num=1, bdev_name=daemon.malloc("m", 1), serial="T")
    elif misfit == "fewer parts":
        daemon.image("disk", 2)
        daemon.rpc("bdev_accept_change", name="disk")
        daemon.rpc("bdev_split_create", base_bdev="disk", split_count=1)
    else:
        daemon.socket("vm").touch()
    daemon.kill()
    (daemon.dir / "kept.json").write_text(kept_text(daemon).replace('"T"', '"S"'))
    if not disk.exists():
        away.rename(disk)

    with visit(daemon.start(), "other") as vm:
        assert vm.read(0, 1) == bytes(512)
    assert troubles(daemon).get("vm") == (None if misfit == "setting" else "waiting")


@pytest.mark.parametrize("through", ["disk", None])
def test_a_group_has_one_limit_whichever_member_comes_last(start_daemon, through):
    daemon = start_daemon(*KEEP)
    serve(daemon, "aio", daemon.image("disk", 1))
    daemon.rpc("bdev_set_qos_limit", name="disk", group="g", rw_ios_per_sec=2000)
    daemon.stop()
    (daemon.dir / "disk").rename(daemon.dir / "away")
    daemon.start().rpc("bdev_set_qos_limit", name=daemon.malloc("ram", 1), group="g")
    limit = 7000 if through else 2000
    if through:
        daemon.rpc("bdev_set_qos_limit", name=through, group="g", rw_ios_per_sec=limit)
    assert daemon.bdevs()["ram"]["qos_group"]["rw_ios_per_sec"] == limit
    settings = [call["params"] for call in kept_calls(daemon) if "group" in call["params"]]
    assert {params["rw_ios_per_sec"] for params in settings} == {limit}

    (daemon.dir / "away").rename(daemon.dir / "disk")
    wait_for_troubles(daemon)
    assert daemon.bdevs()["disk"]["qos_group"]["rw_ios_per_sec"] == limit

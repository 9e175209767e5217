"""Whatever calls the daemon has accepted or refused, what it keeps starts again."""

from support.kept import KEEP, kept_calls, troubles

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

"""Following the daemon's jobs."""

import contextlib

from .daemon import RpcError, wait_until


def job(daemon, job_id):
    return daemon.rpc("job_get_jobs", id=job_id)[0]


def ended(daemon, job_id):
    """Waits for its end, and returns its listing."""
    wait_until(lambda: job(daemon, job_id)["state"] != "running", f"job {job_id} to end")
    return job(daemon, job_id)


def finish(daemon, job_id):
    """Lets it run at its default pace, and requires it to succeed."""
    with contextlib.suppress(RpcError):  # it may have ended already
        daemon.rpc("job_set_rate", id=job_id, mbytes_per_sec=0)
    result = ended(daemon, job_id)
    assert result["state"] == "done", result
    return result


def under_way(daemon, job_id):
    wait_until(lambda: job(daemon, job_id)["done_bytes"], f"job {job_id} to make progress")


def move(daemon, name="old", destination="new", **params):
    """At a rate, since yielding to a load on a busy machine takes long."""
    params |= {"name": name, "destination": destination, "mbytes_per_sec": 1000}
    result = ended(daemon, daemon.rpc("bdev_move_start", **params))
    assert result["state"] == "done", result

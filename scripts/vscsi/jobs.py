"""Jobs as text, and waiting for one."""

import shutil
import sys
import time

from .client import Client, Failure, Json
from .text import clip, printable, size

RUNNING, DONE, FAILED = "running", "done", "failed"
BAR_WIDTH = 20
FIRST_POLL_S, LONGEST_POLL_S = 0.01, 0.25
CLEAR_LINE = "\r\x1b[K"


def title(job: Json) -> str:
    what = f"{job['kind']} {job.get('alias', job['name'])}"
    destination = job.get("destination_alias", job.get("destination"))
    return printable(f"{what} to {destination}" if destination else what)


def progress_line(job: Json) -> str:
    if job["state"] == FAILED:
        return f"job {job['id']} failed: {title(job)}: {printable(job['error'])}"
    bar = "#" * (job["percent"] * BAR_WIDTH // 100)
    rate = size(job["done_bytes"] * 1000 / max(job["elapsed_ms"], 1))
    return (
        f"job {job['id']} [{bar:<{BAR_WIDTH}}]{job['percent']:4d}% "
        f"of {size(job['total_bytes'])}  {rate}/s  {title(job)}"
    )


def draw(job: Json) -> None:
    line = clip(progress_line(job), shutil.get_terminal_size().columns - 1)
    print(CLEAR_LINE + line, end="", file=sys.stderr, flush=True)


def poll_until_ended(client: Client, job_id: int, with_bar: bool) -> Json:
    pause_s, elapsed_ms = FIRST_POLL_S, 0
    while True:
        job: Json = client.call("job_get_jobs", {"id": job_id})[0]
        if job["elapsed_ms"] < elapsed_ms:
            raise Failure(f"The daemon has restarted, which ended job {job_id}.")
        if with_bar and job["state"] != FAILED:
            draw(job)
        if job["state"] != RUNNING:
            return job
        time.sleep(pause_s)
        pause_s, elapsed_ms = min(2 * pause_s, LONGEST_POLL_S), job["elapsed_ms"]


def wait(client: Client, params: Json) -> None:
    """Raises a Failure unless the job is done."""
    job_id, with_bar = params["id"], sys.stderr.isatty()
    if client.call("job_get_jobs", {"id": job_id}) is None:  # a dry run
        return
    try:
        job = poll_until_ended(client, job_id, with_bar)
    except KeyboardInterrupt:
        print(f"\nThe job goes on. job_cancel {job_id} stops it.", end="", file=sys.stderr)
        with_bar = True
        raise
    finally:
        if with_bar:
            print(file=sys.stderr)
    if job["state"] != DONE:
        outcome = f"failed: {printable(job['error'])}" if "error" in job else "was cancelled."
        raise Failure(f"Job {job_id} ({title(job)}) {outcome}")


def worth_showing(jobs: list[Json]) -> list[Json]:
    """Those that run, and each failure that no later job of its kind on its disk has followed."""
    latest = {(job["kind"], job["name"]): job for job in jobs}.values()
    failed = [job for job in latest if job["state"] == FAILED]
    return [job for job in jobs if job["state"] == RUNNING] + failed

"""The benchmarks run and report, and what they count is as it should be. Nothing is timed."""

import json
import subprocess

from support.daemon import ROOT

from bench import results, tables


def make(*arguments):
    command = ["make", "--silent", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def bench(folder, workloads, seconds=0.02):
    """The figures of each workload's run."""
    brief = "PAIRS=1", f"DURATION={seconds}", "BENCH_FLAGS=--disk-mib 16 --guest-mib 128"
    done = make("bench", f"WORKLOADS={workloads}", f"RESULTS={folder}/results.json", *brief)
    assert done.returncode == 0, done.stdout + done.stderr
    kept = json.loads((folder / "results.json").read_text())
    return {name: result["runs"]["vscsid"][0] for name, result in kept.items()}


def test_results_become_tables_and_plots(tmp_path):
    bench(tmp_path, "nvme-8x32 sweep-depth-read-1 sweep-command-copy-4k", seconds=0.2)
    figures = bench(tmp_path, "study-eight-disks-4k-write-4", seconds=0.2)
    assert len(figures) == 4 and "cycles an I/O" in figures["study-eight-disks-4k-write-4"]

    page = tmp_path / "page.md"
    page.write_text("Before\n<!-- bench: table -->\nstale\n<!-- end -->\nAfter\n")
    done = make("bench-report", f"RESULTS={tmp_path}/results.json", f"BENCH_FLAGS=--page {page}")
    assert done.returncode == 0, done.stderr
    text = page.read_text()
    assert "| `nvme-8x32`: simulated NVMe, 8 VMs at depth 32 |" in text and "stale" not in text
    assert text.startswith("Before\n") and text.endswith("<!-- end -->\nAfter\n")
    assert "| eight disks, 4 KiB sequential, 4 queues, write |" in done.stdout
    for name in "race", "sweep", "studies":
        assert (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_requests_pass_through_the_nvme_driver_to_the_simulated_drive(tmp_path):
    """The harness fails a run that bounced a byte, or whose requests the drive did not see."""
    figures = bench(tmp_path, "nvme-8x8-64k nvme-1x128-80us", seconds=0.2)
    assert all(run["IOPS"] and 0 <= run["reactor busy, %"] <= 100 for run in figures.values())
    assert figures["nvme-1x128-80us"]["mean latency, us"] >= 80


def test_copies_by_nbd_are_raced_and_run_beside_a_vm(tmp_path):
    figures = bench(tmp_path, "nbd-nbdcopy-in-tmpfs nbd-qemu-img-out-tmpfs nbd-busy-vm-out", 0.2)
    beside = figures.pop("nbd-busy-vm-out")
    assert beside["IOPS"] and beside["the copy, MiB/s"]
    assert [run["MiB/s"] > 0 for run in figures.values()] == [True, True]


def test_volumes_are_read_from_the_drive_and_first_writes_are_small(tmp_path):
    figures = bench(tmp_path, "lvol-48x8 lvol-first-write", seconds=0.2)
    assert figures["lvol-48x8"]["IOPS"]
    assert 64 <= figures["lvol-first-write"]["KiB written for each"] <= 80


def test_a_ratio_is_the_median_of_the_pairs_and_the_worst_cell_is_first():
    def cell(ours, theirs):
        sides = {"vscsid": ours, "peer": theirs}
        runs = {side: [{"IOPS": iops} for iops in values] for side, values in sides.items()}
        return {"title": "title", "runs": runs}

    cells = {"good": cell([10, 20, 90], [5, 40, 10]), "bad": cell([1, 1, 1], [2, 2, 2])}
    assert [name for name, _ in results.worst_first(cells)] == ["bad", "good"]
    assert "| `good`: title | 20 | 10 | 2.00 | 0.50 to 9.00 |" in tables.main_figures(cells, "")


def test_every_goal_names_a_workload():
    done = make("bench", "WORKLOADS=goals", "BENCH_FLAGS=--list")
    assert done.returncode == 0 and "kept-change" in done.stdout, done.stderr


def test_a_drive_is_written_only_when_asked():
    done = make("bench", "WORKLOADS=study-*-write-* study-*-mixed-*", "BENCH_FLAGS=--nvme none")
    assert done.returncode and "needs --overwrite-drives" in done.stderr


def test_a_batch_of_nvme_reads_rings_one_doorbell(tmp_path):
    figures = bench(tmp_path, "nvme-cost")["nvme-cost"]
    assert 1 <= figures["doorbell writes a batch"] < 1.1  # and now and then the completion queue's
    assert figures["I/Os a batch"] >= 8
    assert all(figures[f"in {layer}"] > 10 for layer in ("vhost", "scsi", "bdev", "nvme"))


def test_two_reactors_share_no_written_cache_line_but_a_rate_limit(tmp_path):
    figures = bench(tmp_path, "sharing")
    for disk in "ram", "nvme":
        counts = figures[f"sharing-{disk}"]
        assert counts.pop("lines written") > 100
        assert not any(counts.values()), counts
    assert any("throttle.c" in name for name in figures["sharing-limited"])

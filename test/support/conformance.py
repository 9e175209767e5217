"""libiscsi's SCSI suite, run in a guest on a disk that it may overwrite.

results = run_suite(guest, generic_device(guest, target=0))
passed = check_results(results, NOT_ATOMIC | SMALL_PHYSICAL_BLOCKS)
"""

import re

PROGRAMS = ["iscsi-test-cu"]
LEFT_OUT = ("Sanitize", "MultipathIO")  # one needs a flag of its own, and the other two paths
TEST_COUNT = 200
# From 65,536 blocks on, WriteSame16.Unmap reads 32 MiB in one SG_IO, which Linux will not send.
DISK_MIB = 16

# Patterns for the names of tests that skip themselves, each with the reason.
ALWAYS_SKIPPED = {
    r"ProutReserve\.(Access|Ownership).*|ProutPreempt\..*": "it logs in again over iSCSI",
    r"Reserve6\.(?!Simple).*": "it logs in again or resets over iSCSI",
    r"(Read|Write)10\.Async": "it needs iSCSI",
    r"PreventAllow\..*|StartStopUnit\..*|NoMedia\..*": "the medium is not removable",
    r"WriteSame1[06]\.ZeroBlocks": "a length of zero is refused, which is all that it checks",
    r"ReadOnly\..*": "the disk is writable",
}
SMALL_PHYSICAL_BLOCKS = {
    r".*\.(InvalidDataOutSize|UnmapUnaligned)": "a physical block is one logical block"
}
NOT_ATOMIC = {r"WriteAtomic16\.(?!VPD).*": "the device promises no atomic writes"}
ONLY_NVME_FENCES = {
    r"Reserve6\.Simple|ModeSense6\.Control-SWP|CompareAndWrite\..*": "other hosts would not obey"
}
PROTECTED = {r".*\.(Read|Write|Verify|)Protect": "it has no checks for a disk with protection"}

SKIP_NOTE = re.compile(
    r"\[SKIPPED\]|No tests for devices that support protection|SWP is not changeable"
)
# These skip themselves without a word.
SILENT_SKIPS = re.compile(r"StartStopUnit\.(PwrCnd|NoLoej)|NoMedia\..*|.*\.Async")
# This one checks that the limits agree with the command's absence, of which it makes a note.
RUNS_DESPITE_NOTE = ("WriteAtomic16.VPD",)


def generic_device(guest, target, host=0):
    name = guest.check(f"ls /sys/bus/scsi/devices/{host}:0:{target}:0/scsi_generic")
    return f"/dev/{name.strip()}"


def outcome_of(name, text):
    """The suite counts a test that skips itself as passed, so its notes decide."""
    if not re.search(r"(^|\n)passed\b", text):
        return "failed"
    noted = SKIP_NOTE.search(text) and name not in RUNS_DESPITE_NOTE
    return "skipped" if noted or SILENT_SKIPS.fullmatch(name) else "passed"


def sections(heading, text):
    parts = re.split(heading, text, flags=re.M)
    return zip(parts[1::2], parts[2::2], strict=True)


def run_suite(guest, device, suites=None, timeout=1800):
    """Returns {"Suite.Test": (outcome, its output)}, for all suites unless some are named."""
    listed = re.findall(r"^SCSI\.(\w+)$", guest.check("iscsi-test-cu --list"), re.M)
    # It runs them from the last to the first.
    chosen = ",".join(f"SCSI.{s}" for s in reversed(suites or listed) if s not in LEFT_OUT)
    _, output = guest.run(f"iscsi-test-cu --dataloss --test {chosen} {device}", timeout)
    results = {
        f"{suite}.{test}": (outcome_of(f"{suite}.{test}", text), text)
        for suite, body in sections(r"^Suite: (\w+)", output)
        for test, text in sections(r"^  Test: (\S+) \.\.\.", body)
    }
    assert suites or len(results) == TEST_COUNT, output
    return results


def check_results(results, also_skipped):
    """Requires that none failed and just the expected ones skipped. Returns how many passed."""
    patterns = ALWAYS_SKIPPED | also_skipped
    surprises = [
        f"{name} {outcome}: {text[:600]}"
        for name, (outcome, text) in results.items()
        if outcome != ("skipped" if any(re.fullmatch(p, name) for p in patterns) else "passed")
    ]
    assert not surprises, "\n".join(surprises)
    return sum(outcome == "passed" for outcome, _ in results.values())

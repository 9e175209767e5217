"""scripts/rpc.py, and the reference that is made from the same declarations."""

import json
import shlex
import shutil
import subprocess
import sys

import pytest
from support.daemon import ROOT, RPC_PY

GROUPS = {path.stem: json.loads(path.read_text()) for path in ROOT.glob("src/vscsid/rpc/*.json")}
METHODS = {method["name"]: method for group in GROUPS.values() for method in group["methods"]}


def client(*args, stdin=""):
    command = [sys.executable, RPC_PY, *map(str, args)]
    return subprocess.run(command, input=stdin, capture_output=True, text=True)


def test_every_command_has_help_with_its_example():
    overview = client("--help").stdout
    pages = client(stdin="".join(f"{name} --help\n" for name in METHODS)).stdout
    for name, method in METHODS.items():
        assert method["example"].startswith(name)
        assert f"  {method['example']}\n" in overview
        assert f"rpc.py {method['example']}\n" in pages


def test_every_example_is_a_call_that_the_daemon_accepts(new_daemon):
    calls = [method for method in METHODS.values() if not method.get("client")]
    shown = client("--dry-run", stdin="".join(method["example"] + "\n" for method in calls))
    requests = [json.loads(text) for text in shown.stdout.split("Request:")[1:]]
    assert len(requests) == len(calls), shown.stderr

    checker = new_daemon("--check-config", "examples.json")
    entries = [request for request in requests if request["method"] != "framework_load_config"]
    (checker.dir / "examples.json").write_text(json.dumps({"subsystem": "", "config": entries}))
    checker.spawn()
    assert checker.wait() == 0, checker.log()


def test_the_examples_work_together(daemon):
    daemon.image("aio.img")
    daemon.image("uring.img")
    daemon.malloc("Malloc1")
    order = ["memory", "file", "split", "bdev", "vhost", "framework"]
    examples = [method["example"] for group in order for method in GROUPS[group]["methods"]]
    for last in ["remove", "vhost_delete", "_delete ", "kill"]:
        examples.sort(key=lambda example, last=last: last in example)
    daemon.cli(stdin="\n".join(examples))
    assert daemon.wait() == 0


def test_the_examples_of_saving_and_loading(daemon):
    program = shlex.join([sys.executable, str(RPC_PY), "-s", str(daemon.rpc_socket)])
    daemon.malloc("M")
    for save, load in [(f"save_{what}", f"load_{what}") for what in ["config", "subsystem_config"]]:
        lines = [METHODS[save]["example"], "bdev_malloc_delete M", METHODS[load]["example"]]
        script = " && ".join(f"{program} {line}" for line in lines)
        subprocess.run(script, shell=True, cwd=daemon.dir, check=True)
        assert list(daemon.bdevs()) == ["M"]
    part = json.loads(daemon.cli("save_config", "-s", "vhost_blk", "-i", "-1").stdout)
    assert [entry["subsystem"] for entry in part["subsystems"]] == ["bdev", "vhost_blk"]


def test_the_daemon_has_the_declared_methods(daemon):
    declared = {name for name, method in METHODS.items() if not method.get("client")}
    declared |= set(GROUPS["config"]["ignored"])
    assert set(daemon.rpc("rpc_get_methods", current=False, include_aliases=False)) == declared


@pytest.mark.parametrize(
    ("line", "params"),
    [
        ("bdev_malloc_create 64 512", {"num_blocks": 131072, "block_size": 512}),
        (
            "bdev_aio_create f A -r 4096",
            {"filename": "f", "name": "A", "block_size": 4096, "readonly": True},
        ),
        (
            "vhost_scsi_controller_add_target c -1 d",
            {"ctrlr": "c", "scsi_target_num": -1, "bdev_name": "d"},
        ),
        ("bdev_get_iostat --names=a_b,c", {"names": ["a_b", "c"]}),
        ("bdev_get_bdevs -t 5", {"timeout": 5}),
        ("bdev_set_qos_limit d --rw_ios_per_sec 0", {"name": "d", "rw_ios_per_sec": 0}),
    ],
)
def test_syntax(line, params):
    words = line.split()
    shown = client("--dry-run", *words).stdout
    assert json.loads(shown.removeprefix("Request:")) == {"method": words[0], "params": params}


def test_output_is_spdks(daemon):
    script = """\ufeff# Saved on Windows\r
        bdev_malloc_create -b 'my disk' 8 512\r

        bdev_split_create 'my disk' 2
        vhost_create_scsi_controller vm
        vhost_scsi_controller_add_target vm -1 'my diskp0'
        scsi_get_devices
    """
    listing = '[\n  {\n    "id": 0,\n    "device_name": "Target 0"\n  }\n]\n'
    assert daemon.cli(stdin=script).stdout == "my disk\n'my diskp0' 'my diskp1'\n0\n" + listing


def test_a_script_stops_at_its_first_failure(daemon):
    script = "bdev_null_create A 1 512\nbdev_null_delete B\nbdev_null_create C 1 512\n"
    done = daemon.cli(stdin=script, check=False)
    assert (done.returncode, done.stdout) == (1, "A\n")
    assert done.stderr.startswith("rpc.py: line 2: ")
    assert list(daemon.bdevs()) == ["A"]

    slow = daemon.cli("-t", 0.05, "bdev_get_bdevs", "-b", "never", "-t", 10**6, check=False)
    assert "No reply in 0.05 s" in slow.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("bdev_get_bdevs", "Start vscsid"),
        ("bdev_get_bdev", "Did you mean bdev_get_bdevs?"),
        ("bdev_malloc_create 64 0", "block_size must be"),
        ("bdev_malloc_create 64M 512", "invalid int value: '64M'"),
        ("load_config -j nonesuch.json", "Cannot load nonesuch.json: No such file"),
    ],
)
def test_mistakes_get_a_sentence(new_daemon, line, words):
    done = new_daemon().cli(*line.split(), check=False)
    assert done.returncode != 0
    assert words in done.stderr and "Traceback" not in done.stderr


def test_a_suggestion_only_mends_spelling():
    meanings = {
        "bdev_maloc_create": "bdev_malloc_create",
        "bdev_rdb_create": "bdev_rbd_create",
        "bdev-nvme-attach-controler": "bdev_nvme_attach_controller",
        "log_get_flag": "log_get_flags",
        "bdev_nbd_create": None,
        "bdev_ubi_create": None,
        "bdev_rad_create": None,
        "bdev_malloc_resize": None,
        "bdev_set_iostat": None,
        "bdev_ocf_creat": None,
    }
    answers = client("--server", stdin="\n".join(meanings)).stdout.splitlines()[::2]
    hints = [f"Did you mean {one}?" if one else "--help lists them." for one in meanings.values()]
    assert [answer.partition("'. ")[2] for answer in answers] == hints


def test_retries_wait_for_the_daemon(new_daemon):
    daemon = new_daemon()
    command = [sys.executable, RPC_PY, "-s", daemon.rpc_socket, "-r", "600", "-v", "log_get_level"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as waiting:
        assert waiting.stderr.readline().startswith(b"request:")  # just before it connects
        daemon.start()
        assert waiting.stdout.read() == b'"NOTICE"\n'


def test_the_reference_is_current(tmp_path):
    fresh = shutil.copy(ROOT / "doc/rpc.md", tmp_path)
    subprocess.run([sys.executable, ROOT / "scripts/rpc_reference.py", fresh], check=True)
    current = (tmp_path / "rpc.md").read_text() == (ROOT / "doc/rpc.md").read_text()
    assert current, "run `make rpc-reference`"

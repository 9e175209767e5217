"""Only raw images are served, and what a guest wrote never decides whether its disk starts."""

import shutil

import pytest
from support.storage import attach, content, image, refusal, run, serve


def container(path, kind="qcow2"):
    run("qemu-img", "create", "-f", kind, path, "4M")
    return path


def test_containers_are_refused_with_the_command_that_converts_them(host, daemon):
    for kind in "qcow", "qcow2", "qed", "vmdk", "vdi", "vhdx", "vpc", "parallels":
        path = container(host.memory / kind, kind)
        for engine in "aio", "uring":
            assert f"qemu-img convert -f {kind} -O raw" in refusal(serve, daemon, engine, path)
    assert "is a qcow2 image" in refusal(serve, daemon, "aio", host.loop(host.memory / "qcow2"))
    assert not daemon.bdevs()


def test_the_user_may_say_that_it_is_raw(host, daemon):
    with attach(
        daemon, serve(daemon, "uring", container(host.memory / "disk"), format="raw")
    ) as vm:
        assert vm.read(0, 1).startswith(b"QFI\xfb")


@pytest.mark.parametrize("medium", ["file", "device"])
def test_a_guests_header_does_not_stop_its_disk(host, start_daemon, medium):
    daemon = start_daemon()
    path = image(host.ext4() / "disk") if medium == "file" else host.loop()
    header = content(container(host.memory / "qcow2"), 0, 512)
    with attach(daemon, serve(daemon, "aio", path)) as vm:
        vm.write(0, header)
    calls = [call for part in daemon.save_config()["subsystems"] for call in part["config"]]
    (saved,) = [call["params"] for call in calls if call["method"] == "bdev_aio_create"]
    daemon.rpc("bdev_aio_delete", name="disk")

    daemon.rpc("bdev_aio_create", **saved)
    daemon.rpc("bdev_aio_delete", name="disk")
    del saved["format"]  # as 0.1.0 saved it
    if medium == "file":
        serve(daemon, "aio", path)
        daemon.rpc("bdev_aio_delete", name="disk")
        assert "qcow2" in refusal(serve, daemon, "aio", shutil.copy2(path, path.with_name("copy")))
    with daemon.connect() as replay:
        replay.call("bdev_set_options")
        replay.call("bdev_aio_create", **saved)
    daemon.stop()
    assert start_daemon(config=[("bdev_aio_create", saved)]).bdevs().keys() == {"disk"}

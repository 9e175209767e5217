"""Making mirrors, and following their members."""

from .daemon import wait_until


def mirror(daemon, members, name="mirror", **params):
    daemon.rpc("bdev_raid_create", name=name, raid_level="raid1", base_bdevs=members, **params)
    return name


def details(daemon, name="mirror"):
    return {each["name"]: each for each in daemon.rpc("bdev_raid_get_bdevs", category="all")}[name]


def members(daemon, name="mirror"):
    return {each["name"]: each.get("state") for each in details(daemon, name)["base_bdevs_list"]}


def wait_whole(daemon, name="mirror"):
    def is_whole():
        listed = details(daemon, name)
        return listed["state"] == "online" and not listed["degraded"] and "process" not in listed

    try:
        wait_until(is_whole)
    except TimeoutError:
        raise AssertionError(details(daemon, name)) from None


def add_member(daemon, member, name="mirror", **params):
    daemon.rpc("bdev_raid_add_base_bdev", raid_bdev=name, base_bdev=member, **params)

"""Discarded memory and real VFIO, whose drive would go on using the old pages."""

from support.nvme_bed import NvmeGuest


def test_discards_on_small_pages_and_hugepages(tmp_path):
    with NvmeGuest(tmp_path, ["plain"], 39, memory_mib=1024) as guest:
        guest.check("echo 48 >/proc/sys/vm/nr_hugepages")
        guest.bind("plain")
        guest.check(guest.scenario("discards", "balloon_scenarios"))
        assert guest.take_errors() == []

"""Volume stores and the space in them, for vscsi-rpc, vscsi-top and the exporter."""

import dataclasses
from collections.abc import Iterator

from .client import Client, Failure, Json
from .text import printable, size, width_of


@dataclasses.dataclass
class Store:
    listing: Json  # as bdev_lvol_get_lvstores has it
    volumes: list[Json]  # as bdev_lvol_get_lvols has them, oldest first

    def bytes_in(self, clusters: int) -> int:
        return clusters * int(self.listing["cluster_size"])

    @property
    def size(self) -> int:
        return self.bytes_in(self.listing["total_data_clusters"])

    @property
    def used(self) -> int:
        return self.size - self.bytes_in(self.listing["free_clusters"])

    @property
    def promised(self) -> int:
        """The sum of the sizes of its writable volumes."""
        return sum(one["size_bytes"] for one in self.volumes if not one["is_read_only"])

    def used_by(self, volume: Json) -> int:
        return self.bytes_in(volume["num_allocated_clusters"])


def take_stores(client: Client, only: Json | None = None) -> dict[str, Store]:
    stores = {one["name"]: Store(one, []) for one in client.call("bdev_lvol_get_lvstores", only)}
    for volume in client.call("bdev_lvol_get_lvols") if stores else []:
        if store := stores.get(volume["lvs"]["name"]):
            store.volumes.append(volume)
    return stores


def kind_of(volume: Json) -> str:
    if volume["is_snapshot"]:
        return "snapshot"
    return "thin" if volume["is_thin_provisioned"] else "thick"


def origin_of(volume: Json) -> str:
    return str(volume.get("parent") or volume.get("base_bdev", ""))


# ---- vscsi-rpc ----


def store_lines(store: Store) -> Iterator[str]:
    listing = store.listing
    use = f"{size(store.used)} of {size(store.size)} used, {size(store.promised)} promised"
    yield f"{listing['name']} on {listing['base_bdev']}" + f": {use}" * bool(store.size)
    if listing["reason"]:
        yield f"  {listing['state']}: {listing['reason']}"
    rows = [
        [
            printable(one["name"]),
            kind_of(one),
            size(one["size_bytes"]),
            size(store.used_by(one)),
            printable(origin_of(one)),
            f"stale: {one['stale']}" if "stale" in one else one.get("reason", ""),
        ]
        for one in store.volumes
    ]
    rows[:0] = [["NAME", "KIND", "SIZE", "USED", "PARENT", ""]] * bool(rows)
    widths = [max(map(width_of, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, widths, strict=True)
        yield "".join(f"  {cell}{' ' * (width - width_of(cell))}" for cell, width in cells)


def list_volumes(client: Client, params: Json) -> None:
    for store in take_stores(client, params).values():
        for line in store_lines(store):
            print(printable(line).rstrip())


def print_check(report: Json) -> None:
    for finding in report["findings"]:
        print(printable(f"{finding['severity']}: {finding['text']}"))
    summary = (
        "{name} on {base_bdev}: volumes: {volumes}, clusters in use: {used_clusters} of "
        "{total_data_clusters}, errors: {errors}, warnings: {warnings}"
    )
    print(printable(summary.format_map(report)), flush=True)
    if report["errors"]:
        raise Failure("The store is damaged.")

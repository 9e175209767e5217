"""What is measured, and how two sides take turns at it."""

import dataclasses
from collections.abc import Callable

OURS, PEER = "vscsid", "peer"


@dataclasses.dataclass
class Workload:
    """`measure(bed, target)` does one run, and returns its figures by name, the main one first."""

    name: str
    title: str
    measure: Callable
    peer_measure: Callable | None = None
    baseline: tuple[str, Callable] | None = None  # compared with in place of the peer
    counted: bool = False  # not timed, so one run is enough
    most_runs: int | None = None  # if each is long
    needs: tuple[str, ...] = ()  # options without which it cannot run
    point: dict | None = None  # where it is in a plot: its `panel`, `curve` and `x`

    def sides(self, bed):
        """What is measured in turn, by name. Ours is the first."""
        sides = {OURS: lambda: self.measure(bed, bed.ours)}
        if self.baseline:
            name, measure = self.baseline
            sides[name] = lambda: measure(bed, bed.ours)
        elif bed.peer and self.peer_measure:
            sides[PEER] = lambda: self.peer_measure(bed, bed.peer)
        return sides

    def run(self, bed):
        """Each side goes first in every other pair, so that a drift favours neither."""
        sides = self.sides(bed)
        runs = {name: [] for name in sides}
        pairs = 1 if self.counted else bed.options.pairs
        for pair in range(min(pairs, self.most_runs or pairs)):
            for name in reversed(sides) if pair % 2 else sides:
                bed.side = name
                runs[name].append(sides[name]())
        return runs


def raced(name, title, measure, **properties):
    return Workload(name, title, measure, peer_measure=measure, **properties)

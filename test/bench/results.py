"""
Results by workload, as they are kept in JSON. Each has a `title`, a `group`, its `rank` in the
list, a `point`, how it was taken, and `runs`: for each side, the figures of each run.
"""

import dataclasses
import json
import statistics

from .workload import OURS


@dataclasses.dataclass
class Figure:
    """Medians. A ratio is ours over theirs, within one pair."""

    ours: float
    rival: str | None = None
    theirs: float | None = None
    ratios: list[float] = dataclasses.field(default_factory=list)

    @property
    def ratio(self):
        return statistics.median(self.ratios)

    @property
    def spread(self):
        return f"{min(self.ratios):.2f} to {max(self.ratios):.2f}"


def figure_names(result):
    return list(result["runs"][OURS][0])


def figure(result, name=None):
    """The main one, unless another is named."""
    name = name or figure_names(result)[0]
    values = {side: [run[name] for run in runs] for side, runs in result["runs"].items()}
    ours = values.pop(OURS)
    if not values:
        return Figure(statistics.median(ours))
    ((rival, theirs),) = values.items()
    ratios = [a / b for a, b in zip(ours, theirs, strict=True) if b]
    return Figure(statistics.median(ours), rival, statistics.median(theirs), ratios)


def in_group(results, group):
    return {name: result for name, result in results.items() if result["group"] == group}


def worst_first(results):
    """The names and IOPS of those that were raced."""
    rates = {name: figure(results[name]) for name in results}
    raced = [name for name in rates if rates[name].ratios and "IOPS" in figure_names(results[name])]
    return sorted(((name, rates[name]) for name in raced), key=lambda cell: cell[1].ratio)


def number(value):
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:.3g}"


def short(value):
    """To three digits or so."""
    return f"{value / 1e6:.3g} M" if value >= 999_500 else number(float(f"{value:.3g}"))


def line(label, value):
    text = f"    {label:<44}{number(value.ours):>12}"
    if value.rival:
        text += f"   {value.rival} {number(value.theirs)}"
    if value.ratios:
        text += f"   ratio {value.ratio:.2f} ({value.spread})"
    return text


def load(path):
    return json.loads(path.read_text())


def add_to_file(path, name, result):
    """In place of an earlier result of that workload."""
    results = load(path) if path.exists() else {}
    path.write_text(json.dumps(results | {name: result}, indent=1) + "\n")

"""Markdown tables of results."""

import statistics

from .results import figure, figure_names, in_group, number, short, worst_first
from .workload import OURS, PEER

WORST_LISTED = 5
DETAILS = "mean latency, us", "p99 latency, us", "cycles an I/O"


def markdown(header, rows):
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def comparison(value):
    """Ours, theirs, the ratio, and the lowest and highest pair."""
    theirs = short(value.theirs) if value.rival else ""
    if value.rival not in (None, PEER):
        theirs += f" ({value.rival})"
    ratios = (f"{value.ratio:.2f}", value.spread) if value.ratios else ("", "")
    return [short(value.ours), theirs, *ratios]


def main_figures(results, peer):
    rows = [[f"`{name}`: {r['title']}", *comparison(figure(r))] for name, r in results.items()]
    return markdown(["Workload, IOPS", OURS, peer, "Ratio", "Pairs"], rows)


def all_figures(results, peer):
    rows = []
    for name, result in results.items():
        label = f"`{name}`: {result['title']}"
        for figure_name in figure_names(result):
            rows.append([label, figure_name, *comparison(figure(result, figure_name))])
            label = ""
    return markdown(["Workload", "Figure", OURS, peer, "Ratio", "Pairs"], rows)


def side_by_side(results, _peer):
    """Of counts, without the breakdown by function."""
    names = dict.fromkeys(name for r in results.values() for name in figure_names(r))
    rows = [
        [name, *(number(r["runs"][OURS][0].get(name, 0)) for r in results.values())]
        for name in names
        if not name.startswith(" ")
    ]
    return markdown(["", *(f"`{name}`" for name in results)], rows)


def sweep_summary(results, _peer):
    panels = {}
    for name, value in worst_first(results):
        panels.setdefault(results[name]["point"]["panel"], []).append(value.ratio)
    rows = [
        [f"`sweep-{panel}-*`", str(len(ratios))]
        + [f"{pick(ratios):.2f}" for pick in (min, statistics.median, max)]
        for panel, ratios in sorted(panels.items())
    ]
    return markdown(["Cells", "Count", "Lowest ratio", "Median", "Highest"], rows)


def sweep_worst(results, peer):
    worst = worst_first(results)[:WORST_LISTED]
    return main_figures({name: results[name] for name, _ in worst}, peer)


def in_panels(results, *prefixes):
    return {n: r for n, r in results.items() if r["point"]["panel"].startswith(prefixes)}


def sweep_commands(results, peer):
    return main_figures(in_panels(results, "command"), peer)


def study_row(result):
    def both(value):
        return short(value.ours) + (f" ({short(value.theirs)})" if value.rival else "")

    rate = figure(result)
    ratio = f"{rate.ratio:.2f}" if rate.ratios else ""
    return [result["title"], both(rate), ratio, *(both(figure(result, n)) for n in DETAILS)]


def studies_of(*panels):
    def table(results, peer):
        header = [f"Study ({peer} in brackets)", "IOPS", "ratio", *DETAILS]
        return markdown(header, map(study_row, in_panels(results, *panels).values()))

    return table


TABLES = {
    "table": ("table", main_figures),
    "between": ("between", main_figures),
    "disks": ("disks", main_figures),
    "bdevperf": ("bdevperf", main_figures),
    "cost": ("cost", side_by_side),
    "drive": ("drive", all_figures),
    "sweep": ("sweep", sweep_summary),
    "sweep-worst": ("sweep", sweep_worst),
    "sweep-commands": ("sweep", sweep_commands),
    "control": ("control", all_figures),
    "study-vms": ("studies", studies_of("cores", "maximum", "held", "halves")),
    "study-eight-disks": ("studies", studies_of("eight-disks")),
    "encryption": ("encryption", main_figures),
    "mirrors": ("mirrors", main_figures),
    "tcp": ("tcp", all_figures),
    "nbd": ("nbd", all_figures),
    "volumes": ("volumes", all_figures),
    "jobs": ("jobs", all_figures),
    "protection": ("protection", main_figures),
    "ceph": ("ceph", main_figures),
    "density": ("density", all_figures),
    "scale": ("scale", all_figures),
    "sharing": ("sharing", side_by_side),
}


def make_all(results, peer):
    """By name, those for which there are results."""
    return {
        name: make(chosen, peer)
        for name, (group, make) in TABLES.items()
        if (chosen := in_group(results, group))
    }

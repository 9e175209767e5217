"""Plots of results: a colour for each side, and a line style for each curve."""

import io

from matplotlib import pyplot, rcParams
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import EngFormatter, FuncFormatter, MaxNLocator, NullLocator
from PIL import Image

from .cells import bytes_text
from .results import figure, in_group, short, worst_first
from .workload import OURS, PEER

BLUE, ORANGE, INK = "#1565c0", "#ef8a17", "#444444"
STYLES = [("-", "o"), ("--", "s"), (":", "^")]
CURVE_NAMES = {"depth1": "depth 1", "depth32": "depth 32", "mixed": "70/30", "null": "null disk"}
WIDTH_INCHES = 10
BAR_LABEL = {"xytext": (3, 0), "textcoords": "offset points", "va": "center", "fontsize": 7.5}

pyplot.switch_backend("agg")
rcParams.update(
    {
        "font.size": 8.5,
        "axes.titlesize": 9.5,
        "axes.titleweight": "bold",
        "axes.titlelocation": "left",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.edgecolor": "#999999",
        "axes.axisbelow": True,
        "grid.color": "#e6e6e6",
        "legend.frameon": False,
        "lines.markersize": 3.5,
        "figure.constrained_layout.use": True,
    }
)


def sides(value):
    yield BLUE, value.ours
    if value.rival:
        yield ORANGE, value.theirs


def curves_of(results, panel):
    curves = {}
    for result in results.values():
        if (point := result["point"])["panel"] == panel:
            curves.setdefault(point["curve"], []).append((point["x"], result))
    return {CURVE_NAMES.get(c, c): sorted(cells, key=lambda x: x[0]) for c, cells in curves.items()}


def label_axes(axes, title, x_label, y_label):
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(EngFormatter(sep=" "))
    axes.grid(axis="y")


# ---- Panels ----


def lines(axes, results, panel, title, x_label):
    """IOPS, or bandwidth where the size varies."""
    curves, keys = curves_of(results, panel), []
    unit_bytes = {"size": 1, "segments": 4096}.get(panel)
    for (name, cells), (style, marker) in zip(curves.items(), STYLES, strict=False):
        points = {}
        for x, result in cells:
            for colour, iops in sides(figure(result)):
                y = iops * x * unit_bytes / 2**30 if unit_bytes else iops
                points.setdefault(colour, []).append((x, y))
        for colour, pairs in points.items():
            axes.plot(*zip(*pairs, strict=True), color=colour, linestyle=style, marker=marker)
        keys.append(Line2D([], [], color=INK, linestyle=style, marker=marker, label=name))
    ticks = sorted({x for cells in curves.values() for x, _ in cells})
    axes.set_xscale("log")
    if panel == "size":
        ticks = [512 << shift for shift in range(0, 13, 3)]  # all would not fit
    axes.set_xticks(ticks, [bytes_text(x) if panel == "size" else x for x in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    label_axes(axes, title, x_label, "GiB/s" if unit_bytes else "IOPS")
    axes.set_ylim(top=1.18 * axes.get_ylim()[1])
    axes.legend(handles=keys, ncol=3, loc="upper left", columnspacing=1, borderaxespad=0)


def bars(axes, groups, title, x_label, name="IOPS"):
    """`groups` holds the cells of each cluster, by its name."""
    ticks, x = {}, 0
    for group, cells in groups.items():
        middle = x + (len(cells) - 1) / 2
        axes.text(middle, 1, group, transform=axes.get_xaxis_transform(), ha="center", va="top")
        for label, result in cells:
            for offset, (colour, y) in zip((-0.2, 0.2), sides(figure(result, name)), strict=False):
                axes.bar(x + offset, y, 0.4, color=colour)
            ticks[x] = label
            x += 1
        x += 0.6
    axes.set_xticks(list(ticks), list(ticks.values()))
    label_axes(axes, title, x_label, name)
    axes.set_ylim(top=1.12 * axes.get_ylim()[1])


def ranking(axes, results):
    ratios = [value.ratio for _, value in worst_first(results)]
    colours = [BLUE if ratio >= 1 else ORANGE for ratio in ratios]
    axes.bar(range(1, len(ratios) + 1), [r - 1 for r in ratios], 1, bottom=1, color=colours)
    axes.axhline(1, color=INK, linewidth=0.8)
    axes.set(title="Every cell of the sweep", xlabel="cells, worst first", ylabel="ratio of IOPS")
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:g}×"))
    axes.grid(axis="y")


# ---- Figures ----


def is_raced(result):
    """With the peer or alone, and not with a baseline of its own."""
    return result["runs"].keys() <= {OURS, PEER}


def race(results, peer):
    rows = {result["title"]: figure(result) for result in results.values() if is_raced(result)}
    size = WIDTH_INCHES, 1 + 0.27 * len(rows)
    picture, (rates, ratios) = pyplot.subplots(1, 2, figsize=size, sharey=True)
    for y, value in enumerate(rows.values()):
        for offset, (colour, iops) in zip((-0.19, 0.19), sides(value), strict=False):
            rates.barh(y + offset, iops, 0.38, color=colour)
        if value.ratios:
            ratios.plot(value.ratios, [y] * len(value.ratios), "o", color=BLUE, alpha=0.25, mew=0)
            ratios.plot(value.ratio, y, "D", color=BLUE, markersize=5.5)
            where = {"transform": ratios.get_yaxis_transform(), "va": "center", "ha": "right"}
            ratios.text(1.12, y, f"{value.ratio:.2f}×", weight="bold", **where)
        rates.annotate(short(value.ours), (value.ours, y - 0.19), **BAR_LABEL)
    rates.set_yticks(range(len(rows)), rows)
    rates.set(title="IOPS from one reactor", ylim=(len(rows) - 0.4, -0.6))
    rates.set_xlim(right=1.12 * rates.get_xlim()[1])
    rates.xaxis.set_major_formatter(EngFormatter(sep=" "))
    ratios.set_title(f"Ratio to {peer}: pairs and median")
    ratios.axvline(1, color=ORANGE)
    ratios.set_xlim(left=0)
    ratios.xaxis.set_major_formatter(FuncFormatter(lambda x, _: f"{x:g}×"))
    rates.grid(axis="x")
    ratios.grid()
    return picture


def sweep(results, _peer):
    picture, grid = pyplot.subplots(2, 3, figsize=(WIDTH_INCHES, 5.6))
    panels = grid.flat
    lines(next(panels), results, "size", "Request size", "size of a request")
    lines(next(panels), results, "depth", "Depth", "requests in flight")
    lines(next(panels), results, "segments", "Segments", "separate 4 KiB pages in a request")
    lines(next(panels), results, "queues", "Queues", "queues of one VM")
    lines(next(panels), results, "vms", "VMs", "VMs on splits of one disk")
    ranking(next(panels), results)
    return picture


def studies(results, _peer):
    picture, grid = pyplot.subplots(3, 3, figsize=(WIDTH_INCHES, 8))
    panels = grid.flat
    scaling = curves_of(results, "cores")
    if any(len(cells) > 3 for cells in scaling.values()):
        lines(next(panels), results, "cores", "Core scaling, 48 VMs", "reactors")
    else:
        bars(next(panels), scaling, "Core scaling, 48 VMs", "reactors")
    bars(next(panels), curves_of(results, "maximum"), "The maximum with 48 VMs", "depth")
    bars(next(panels), curves_of(results, "held"), "Held to 20,000 IOPS each, depth 1", "VMs")
    bars(next(panels), curves_of(results, "halves"), "Two VMs on the halves of a disk", "depth")
    lines(next(panels), results, "size", "Bandwidth against request size", "size of a request")
    lines(next(panels), results, "depth", "IOPS against depth", "requests in flight")
    eight = {
        f"{size}\n{mix}": cells
        for size in ("4k", "64k")
        for mix, cells in curves_of(results, f"eight-disks-{size}").items()
    }
    for title, name in {
        "bandwidth": "MiB/s",
        "latency": "mean latency, us",
        "CPU": "cycles an I/O",
    }.items():
        bars(axes := next(panels), eight, f"Eight disks, sequential: {title}", "queues", name)
        axes.set_ylim(top=1.08 * axes.get_ylim()[1])
    return picture


def save(picture, path):
    """With a palette, which makes the file a third as large."""
    picture.savefig(full := io.BytesIO(), dpi=110)
    pyplot.close(picture)
    Image.open(full).convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(
        path, optimize=True
    )


def draw_all(results, peer, folder):
    """Yields the path of each for which there are results."""
    for group, draw in ("table", race), ("sweep", sweep), ("studies", studies):
        if chosen := in_group(results, group):
            picture, names = draw(chosen, peer), {BLUE: OURS}
            if any(PEER in result["runs"] for result in chosen.values()):
                names[ORANGE] = peer
            keys = [Patch(color=colour, label=name) for colour, name in names.items()]
            picture.get_layout_engine().set(rect=(0, 0, 1, 1 - 0.3 / picture.get_figheight()))
            picture.legend(handles=keys, ncol=2, loc="upper center", fontsize=10, borderaxespad=0)
            save(picture, path := folder / f"{draw.__name__}.png")
            yield path

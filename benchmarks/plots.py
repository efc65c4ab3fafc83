"""The plots of the manual."""

from itertools import product

from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from benchmarks import trials
from benchmarks.als import als_results
from benchmarks.tables import mean
from bundlerec.models import HEURISTICS


def _label(axes, points):
    """Each name goes to the nearest place that no other name or point has."""
    axes.figure.draw_without_rendering()
    taken = [Bbox([axes.transData.transform(point)] * 2).padded(4) for point in points.values()]
    for name, point in points.items():
        for rise, (side, align) in product((0, 8, -8, 16, -16, 24, -24), ((6, "left"), (-6, "right"))):
            style = {"textcoords": "offset points", "fontsize": 8, "ha": align, "va": "center"}
            label = axes.annotate(name, point, (side, rise), **style)
            box = label.get_window_extent()
            label.remove()
            if not box.count_overlaps(taken):
                break
        line = {"arrowstyle": "-", "color": "#b9bfc9", "shrinkA": 0} if rise else None
        axes.annotate(name, point, (side, rise), arrowprops=line, **style)
        taken.append(box)


def draw_against_time(results, root, folder):
    """Every model that has run, with implicit's ALS."""
    figure = Figure(figsize=(12, 6), layout="constrained")
    for axes, data in zip(figure.subplots(1, 2), ("youshu", "spotify"), strict=True):
        runs = {name: results[trial] for name, trial in trials.PAPERS[data].items() if results[trial]}
        points = {}
        for name, found in (runs | {"implicit's ALS": [als_results(data, root)]}).items():
            point = mean(found, "cpu_seconds"), mean(found, "test", "recall@20")
            simple = name in (*HEURISTICS, "implicit's ALS")
            axes.scatter(*point, color="#1f5fbf" if name == "joint" else "#c77700" if simple else "#8a94a3")
            points[name.removesuffix("partite")] = point
        axes.set(
            title=data,
            xscale="log",
            xlabel="CPU seconds of a whole run",
            ylabel="test Recall@20",
            xmargin=0.15,
        )
        axes.spines[["top", "right"]].set_visible(False)
        _label(axes, points)
    figure.savefig(folder / "accuracy-and-time.png", dpi=100)


def draw_orders(recalls, file):
    """`recalls` has, for each title, each ranker's Recall@10."""
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    for axes, (title, found) in zip(
        figure.subplots(1, len(recalls), sharex=True), recalls.items(), strict=True
    ):
        names = sorted(found, key=found.get)
        colours = [
            "#1f5fbf" if name == "model" else "#9dbbe6" if "generator" in name else "#b9bfc9"
            for name in names
        ]
        bars = axes.barh(
            [name.replace("model", "bundlerec") for name in names],
            [found[name] for name in names],
            color=colours,
        )
        axes.bar_label(bars, fmt="%.3f", padding=3)
        axes.set(title=title, xlabel="Recall@10 on later orders", xmargin=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=110)


PLOTS = {"papers": draw_against_time}  # by the table whose runs they show

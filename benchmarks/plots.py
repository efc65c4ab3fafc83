"""The plots of docs/results.md."""

from matplotlib.figure import Figure

from benchmarks import trials
from benchmarks.tables import mean
from bundlerec.evaluation.slices import ACTIVITY


def draw_plots(results, folder):
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    learning, activity = figure.subplots(1, 2)
    width = 0.8 / len(trials.YOUSHU)
    for place, (name, trial) in enumerate(trials.YOUSHU.items()):
        curve = results[trial][0]["curve"]
        learning.plot(
            [epoch["seconds"] for epoch in curve], [epoch["recall@20"] for epoch in curve], label=name
        )
        heights = [mean(results[trial], "slices", part, "recall@20") for part in ACTIVITY]
        activity.bar([group - 0.4 + (place + 0.5) * width for group in range(len(ACTIVITY))], heights, width)
    learning.set(
        xscale="log",
        ylim=(0.15, None),
        xlabel="seconds of training, one thread",
        ylabel="validation Recall@20",
    )
    activity.set_xticks(range(len(ACTIVITY)), [name.removeprefix("users with ") for name in ACTIVITY])
    activity.set(xlabel="user's training history", ylabel="test Recall@20")
    figure.legend(loc="outside upper center", ncols=len(trials.YOUSHU), frameon=False)
    folder.mkdir(exist_ok=True)
    figure.savefig(folder / "youshu.png", dpi=100)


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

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

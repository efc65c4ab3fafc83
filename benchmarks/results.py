"""Train every trial, rewrite the tables and plots of docs/results.md, and check the accuracy targets.

python -m benchmarks.results [--out runs/results] [--jobs N]

It takes about an hour on two cores. Finished runs in the output folder are reused, so delete it after a
change to a model.
"""

import argparse
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import tables, trials
from benchmarks.plots import draw_plots
from benchmarks.support import Targets
from benchmarks.tables import mean
from bundlerec.evaluation.slices import AMONG_NEVER_BOUGHT

DOCS = Path(__file__).parent.parent / "docs"


def measure_all(root, jobs):
    """Each trial's results by seed. A job has one thread, so the figures do not depend on `jobs`."""
    wanted = dict.fromkeys((trial, seed) for trial in trials.TRIALS for seed in range(trial.seeds))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, context, torch.set_num_threads, (1,)) as pool:
        by_folder = {}  # two tables can share a run
        for trial, seed in wanted:
            if trial.folder(root, seed) not in by_folder:
                by_folder[trial.folder(root, seed)] = pool.submit(trials.measure, trial, root, seed)
        return {
            trial: [by_folder[trial.folder(root, seed)].result() for seed in range(trial.seeds)]
            for trial in trials.TRIALS
        }


def rewrite_page(results, root):
    def fill(match):
        return f"{match[1]}\n{getattr(tables, match[2])(results, root)}\n{match[3]}"

    page = DOCS / "results.md"
    text = re.sub(r"(<!-- table: (\w+) -->).*?(<!-- end -->)", fill, page.read_text("utf-8"), flags=re.DOTALL)
    page.write_text(text, "utf-8")


def check_targets(results):
    targets, youshu = Targets(), {name: results[trial] for name, trial in trials.YOUSHU.items()}
    least = {
        "bgcn": (0.255, 0.150),
        "pooled": (0.305, 0.180),
        "joint": (0.310, 0.185),
        "bridge": (0.26,),
        "crosscbr": (0.272,),
    }
    for name, values in least.items():
        for metric, value in zip(("recall@20", "ndcg@20"), values, strict=False):
            targets.check(f"youshu {name} {metric}", mean(youshu[name], "test", metric), at_least=value)
    for head in ("bgcn", "bridge"):
        kept = mean(youshu["joint"], "heads", f"{head} alone", "recall@20") / mean(
            youshu[head], "test", "recall@20"
        )
        targets.check(f"share of its recall that {head} keeps inside joint", kept, at_least=0.95)
    bridge, joint = (
        mean(youshu[name], "generation", "default", "in_held_out") for name in ("bridge", "joint")
    )
    targets.check("bridge's generated items in held-out bundles", bridge, at_least=0.26)
    targets.check("joint's", joint, at_least=round(bridge, 4))
    for name in ("pooled", "joint"):
        targets.check(
            f"meal {name} recall@20", mean(results[trials.MEAL[name]], "test", "recall@20"), at_least=0.39
        )
        among = mean(results[trials.COLD[name]], "slices", AMONG_NEVER_BOUGHT, "recall@20")
        targets.check(f"youshu-cold {name} recall@20, among bundles never bought", among, at_least=0.19)
    for data, rows in trials.LEAKED.items():
        authors, joint = results[rows["authors' targets"]], results[rows["joint"]]
        for metric, published in zip(tables.TOP_TWO, tables.BRIDGE_PAPER[data], strict=True):
            targets.check(
                f"{data} authors' targets {metric}",
                mean(authors, "test", metric),
                at_least=round(published - 0.02, 4),
            )
        for metric in (*tables.TOP_TWO, "recall@20"):
            gap = mean(joint, "test", metric) - mean(joint, "baselines", "overlap", "test", metric)
            targets.check(f"{data} joint less overlap, {metric}", gap, at_least=-0.01)
    targets.finish()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    results = measure_all(options.out, options.jobs)
    rewrite_page(results, options.out)
    draw_plots(results, DOCS / "plots")
    check_targets(results)


if __name__ == "__main__":
    main()

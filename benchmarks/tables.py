"""The tables of docs/results.md, in Markdown. Each function fills the marker that has its name."""

from functools import reduce
from operator import getitem

import numpy as np

import bundlerec
from benchmarks import trials
from bundlerec.evaluation.slices import AMONG_NEVER_BOUGHT

AT_20 = ("recall@20", "ndcg@20")
TOP_TWO = ("recall@1", "recall@2", "ndcg@1", "ndcg@2")
BRIDGE_PAPER = {
    "clothing": (0.8511, 0.9871, 0.9248, 0.9653),
    "electronic": (0.8451, 0.9673, 0.9055, 0.9464),
    "food": (0.8335, 0.9465, 0.9041, 0.9466),
}
BRIDGE_PAPER_TABLE_3 = {
    "BRIDGE": (0.845, 0.967, 0.905, 0.946),
    "w/o Inst": (0.702, 0.829, 0.762, 0.804),
    "w/o Gen": (0.394, 0.439, 0.428, 0.434),
}
# About how many runs went into choosing each model's defaults, with prototypes, on all data together.
TUNING_RUNS = {"joint": 20, "pooled": 60, "bridge": 10, "crosscbr": 2, "bgcn": 50, "lightgcn": 3, "mfbpr": 3}


def values(runs, *path):
    return [reduce(getitem, path, run) for run in runs]


def mean(runs, *path):
    return float(np.mean(values(runs, *path)))


def cell(runs, *path):
    found = values(runs, *path)
    return f"{np.mean(found):.4f}" + (f" ± {np.std(found, ddof=1):.4f}" if np.ptp(found) else "")


def cells(runs, metrics, *path):
    return [cell(runs, *path, metric) for metric in metrics]


def markdown(headers, rows):
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [headers, ["---"] * len(headers), *rows])


def with_rules(results, table, metrics):
    rows = [[name, *cells(results[trial], metrics, "test")] for name, trial in table.items()]
    runs = results[next(iter(table.values()))]
    return rows + [
        [rule, *cells(runs, metrics, "baselines", rule, "test")] for rule in ("overlap", "popularity")
    ]


def youshu(results, root):
    runs = [trial.folder(root, seed) for trial in trials.YOUSHU.values() for seed in range(trial.seeds)]
    compared, rows = {row["group"]: row for row in bundlerec.compare(runs)}, []
    for name, *figures in with_rules(results, trials.YOUSHU, AT_20):
        p_value = compared.get(name, {}).get("p_value")
        rows.append([name, *figures, "" if p_value is None else f"{p_value:.2g}", TUNING_RUNS.get(name, "")])
    return markdown(["model", *AT_20, "p, against the best recall", "tuning runs"], rows)


def slices(results, root):
    runs = {name: results[trial] for name, trial in trials.YOUSHU.items()}
    rows = [
        [
            part,
            found["users"],
            *(f"{mean(seeds, 'slices', part, 'recall@20'):.4f}" for seeds in runs.values()),
        ]
        for part, found in runs["joint"][0]["slices"].items()
    ]
    coverage = ["catalogue coverage", "", *(f"{mean(seeds, 'coverage@20'):.0%}" for seeds in runs.values())]
    return markdown(["recall@20", "users", *runs], [*rows, coverage])


def heads(results, root):
    runs = results[trials.YOUSHU["joint"]]
    rows = [[name, *cells(runs, AT_20, "heads", name)] for name in runs[0]["heads"]]
    return markdown(["", *AT_20], [["joint", *cells(runs, AT_20, "test")], *rows])


def retrieval(results, root):
    runs = results[trials.YOUSHU["bridge"]]
    rows = [
        ["learned (default)", *cells(runs, AT_20, "test")],
        ["Jaccard and cosine", *cells(runs, AT_20, "similarity")],
    ]
    return markdown(["retrieval", *AT_20], rows)


def generation(results, root):
    def row(label, model, kind):
        share, items, bundles = (
            mean(results[trials.YOUSHU[model]], "generation", kind, key)
            for key in ("in_held_out", "distinct_items", "distinct_bundles")
        )
        return [label, f"{share:.1%}", f"{items:,.0f}", f"{bundles:,.0f}"]

    kinds = {"default": "", "unguided": ", `guidance=0`"}
    rows = [row(model + label, model, kind) for model in ("joint", "bridge") for kind, label in kinds.items()]
    rows.append(row("the most popular new items", "bridge", "popular"))
    return markdown(["", "in a held-out bundle", "distinct items", "distinct bundles"], rows)


def meal(results, root):
    return markdown(["model", *AT_20], with_rules(results, trials.MEAL, AT_20))


def cold(results, root):
    rows = [
        [
            name,
            *cells(results[trial], AT_20, "slices", AMONG_NEVER_BOUGHT),
            *cells(results[trial], AT_20, "test"),
        ]
        for name, trial in trials.COLD.items()
    ]
    return markdown(
        ["model", *(f"{metric}, {among}" for among in ("never bought", "all") for metric in AT_20)], rows
    )


def leaked(results, root):
    rows = []
    for data, table in trials.LEAKED.items():
        rows.append([data, "BRIDGE's paper", *(f"{value:.4f}" for value in BRIDGE_PAPER[data])])
        rows += [["", *row] for row in with_rules(results, table, TOP_TWO)]
    return markdown(["leaked data", "model", *TOP_TWO], rows)


def rebuilt(results, root):
    rows = [
        [data if place == 0 else "", *row]
        for data, table in trials.HONEST.items()
        for place, row in enumerate(with_rules(results, table, TOP_TWO))
    ]
    return markdown(["rebuilt data", "model", *TOP_TWO], rows)


def bgcn_table_3(results, root):
    metrics = ("recall@40", "ndcg@40")
    rows = [
        [
            name,
            f"`{switch}`" if switch else "",
            *cells(results[trials.BGCN_TABLE_3[name]], metrics, "test"),
            f"{recall:.4f} / {ndcg:.4f}",
        ]
        for name, (switch, recall, ndcg) in trials.BGCN_ROWS.items()
    ]
    return markdown(["row", "settings", *metrics, "paper"], rows)


def bridge_table_3(results, root):
    rows = [
        [
            form,
            name,
            *cells(results[trial], TOP_TWO, "test"),
            " / ".join(f"{v:.3f}" for v in BRIDGE_PAPER_TABLE_3[name]),
        ]
        for (form, name), trial in trials.BRIDGE_TABLE_3.items()
    ]
    return markdown(["preset", "row", *TOP_TWO, "paper"], rows)

"""A run's report: one HTML file that loads nothing and runs nothing."""

from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from bundlerec.evaluation.inspection import summary
from bundlerec.randomness import generator
from bundlerec.serving.recommender import Recommender
from bundlerec.storage import drafted

SHOWN_USERS, SHOWN_BUNDLES, SHOWN_ITEMS = 4, 5, 5
SHOWN_PROPOSALS = 6
PLOTTED = ("recall@20", "ndcg@20")
WIDTH, HEIGHT = 380, 160


def _samples(model: Recommender) -> list[dict[str, Any]]:
    dataset, now = model.dataset, model.dataset.at("now")
    buyers = np.flatnonzero(dataset.interactions.user_bundle.lengths)
    rows = generator("report").choice(buyers, min(SHOWN_USERS, len(buyers)), replace=False)
    samples = []
    for row, user in zip(rows, dataset.ids["user"].ids_of(rows).to_pylist(), strict=True):
        had = now.bundles_of(row[None]).indices
        size = min(SHOWN_ITEMS, now.items)
        tables: dict[str, Any] = {"offered": model.recommend(user, SHOWN_BUNDLES)}
        tables |= {"composed": model.generate(user, size=size)} if model.scorer.generates else {}
        labels = {
            name: [
                line.get("title") or line["item" if name == "composed" else "bundle"]
                for line in table.to_pylist()
            ]
            for name, table in tables.items()
        }
        samples.append(
            {
                "user": user,
                "count": len(had),
                "had": dataset.ids["bundle"].labels(had[:SHOWN_BUNDLES]),
                **labels,
            }
        )
    return samples


def _proposals(model: Recommender) -> list[dict[str, Any]]:
    if not model.learned_orders:
        return []
    bundles: dict[str, Any] = {}
    table: Any = model.propose(SHOWN_PROPOSALS)
    for line in table.to_pylist():
        bundles.setdefault(line["bundle"], line | {"labels": []})["labels"].append(
            line.get("title") or line["item"]
        )
    return list(bundles.values())


def _plot(metrics: dict[str, Any], name: str) -> dict[str, Any]:
    """A validation curve and the baselines' levels, in the coordinates of its picture."""
    values = [epoch[name] for epoch in metrics["curve"]]
    heuristics = {
        heuristic: found["valid"][name]
        for heuristic, found in metrics["baselines"].items()
        if heuristic != "chance"
    }
    top = 1.1 * max(*values, *heuristics.values(), 1e-9)
    xs = np.linspace(0, WIDTH, len(values))

    def height(value: float) -> float:
        return round(HEIGHT * (1 - value / top), 1)

    return {
        "name": name,
        "points": [(round(x, 1), height(value)) for x, value in zip(xs, values, strict=True)],
        "baselines": [(heuristic, value, height(value)) for heuristic, value in heuristics.items()],
        "ticks": [(value, height(value)) for value in np.linspace(0, top / 1.1, 3)],
    }


def write_report(file: Path, model: Recommender, metrics: dict[str, Any]) -> None:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True
    )
    page = pages.get_template("report.html").render(
        metrics=metrics,
        data=summary(model.dataset),
        plots=[_plot(metrics, name) for name in PLOTTED if metrics["curve"] and "baselines" in metrics],
        samples=_samples(model),
        proposals=_proposals(model),
        width=WIDTH,
        height=HEIGHT,
    )
    with drafted(file) as draft:
        draft.write_text(page, encoding="utf-8")

"""Test metrics as the mean of several seeds, beside the rules and the targets.

python -m benchmarks.accuracy [SUITE ...] [--out runs/accuracy]

Finished runs in the output folder are reused, so delete it after a change to a model.
"""

import argparse
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import bundlerec
from benchmarks.support import Targets

RULES = ("popularity", "overlap")


@dataclass(frozen=True)
class Trial:
    data: str
    settings: str
    targets: dict[str, float] = field(default_factory=dict)
    seeds: int = 3
    shown: tuple[str, ...] = ("recall@20", "ndcg@20")

    def folder(self, root, seed):
        return root / self.data / (self.settings.replace(" ", ",") + f",seed={seed}")

    def train(self, root):
        return [
            bundlerec.train(*self.settings.split(), data=self.data, out=self.folder(root, seed), seed=seed)
            for seed in range(self.seeds)
        ]


SUITES = {
    "bgcn": [
        Trial("youshu", "model=bgcn", {"recall@20": 0.255, "ndcg@20": 0.150}),
        Trial("meal", "model=bgcn"),
    ],
    "bgcn-presets": [Trial("youshu", f"experiment=bgcn_{name}", seeds=1) for name in ("authors", "paper")],
}


def summary(results, names):
    columns = [[result["test"][name] for result in results] for name in names]
    spreads = [f" ± {np.std(values, ddof=1):.4f}" if len(values) > 1 else "" for values in columns]
    return "  ".join(f"{n} {np.mean(v):.4f}{s}" for n, v, s in zip(names, columns, spreads, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES), help=", ".join(SUITES))
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    options, targets = parser.parse_args(), Targets()
    for trial in (trial for suite in options.suites for trial in SUITES[suite]):
        results = trial.train(options.out)
        print(f"\n{trial.data}  {trial.settings}  ({trial.seeds} seeds)\n  {summary(results, trial.shown)}")
        for rule in RULES:
            print(f"  {summary([results[0]['baselines'][rule]], trial.shown)}  {rule}", flush=True)
        for name, least in trial.targets.items():
            targets.check(name, np.mean([result["test"][name] for result in results]), at_least=least)
    targets.finish()


if __name__ == "__main__":
    main()

"""CrossCBR's step beside the usual COO form, whole runs of each model, and cached beside uncached decoding.

python -m benchmarks.model_speed [--data youshu]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import bundlerec
from benchmarks.steps import our_steps, step_seconds, usual_steps
from benchmarks.support import Targets, describe_machine, in_new_process
from benchmarks.usual_crosscbr import UsualCrossCbr
from bundlerec.data.prepare import open_dataset

DECODED_USERS = 500


def whole_process(model, data, out):
    command = [sys.executable, "-m", "bundlerec", "train", f"model={model}", f"data={data}", f"out={out}"]
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began, json.loads((out / "metrics.json").read_text())


def time_decoding(run):
    model = bundlerec.load(run)
    users = model.shop.ids["user"].ids[:DECODED_USERS].to_pylist()
    model.generate(users[0])
    for size in (10, 50):
        seconds, tables = [], []
        for cached in (False, True):
            model.scorer.heads["bridge"].decoder.cached = cached
            began = time.perf_counter()
            tables.append(model.generate(users, size=size)["item"].to_numpy())
            seconds.append(time.perf_counter() - began)
        print(
            f"{len(users)} bundles of {size}: {seconds[0]:.2f} s uncached, {seconds[1]:.2f} s cached; "
            f"{(tables[0] == tables[1]).mean():.2%} of the items equal"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="youshu")
    data, targets = parser.parse_args().data, Targets()
    describe_machine()
    open_dataset(data)

    usual, _ = in_new_process(step_seconds, data, usual_steps, UsualCrossCbr, ["model=crosscbr"])
    ours, _ = in_new_process(step_seconds, data, our_steps, ["model=crosscbr"])
    print(f"crosscbr: {usual * 1000:.0f} ms a step in the usual form, {ours * 1000:.0f} ms in bundlerec")
    targets.check("crosscbr step, times as fast", usual / ours, at_least=3)

    with tempfile.TemporaryDirectory() as folder:
        runs = {
            model: whole_process(model, data, Path(folder, model))
            for model in ("crosscbr", "pooled", "joint")
        }
        for model, (seconds, metrics) in runs.items():
            print(
                f"{model}: {seconds:.1f} s, {seconds / runs['crosscbr'][0]:.2f} of crosscbr's; "
                f"{metrics['epochs']} epochs, {metrics['peak_memory']['host_mb']:.0f} MB"
            )
        targets.check("pooled, seconds", runs["pooled"][0], at_most=20)
        targets.check("joint, seconds", runs["joint"][0], at_most=600)
        time_decoding(Path(folder, "joint"))
    targets.finish()


if __name__ == "__main__":
    main()

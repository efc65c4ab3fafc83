"""How often the host waits for the device. A CPU counts the calls that would read a result back."""

import warnings

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

import bundlerec
from benchmarks.serving_speed import trained
from benchmarks.steps import learner_of
from bundlerec.data.prepare import open_dataset
from bundlerec.data.stream import batches
from bundlerec.evaluation.topk import Ranker
from bundlerec.models.base import Step
from bundlerec.models.scoring import Query
from bundlerec.parallel.world import World, choose_device

READS = {"__bool__", "__float__", "__index__", "__int__", "cpu", "item", "nonzero", "tolist", "unique"}
USERS = 64


class _Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, arguments=(), options=None):
        index = arguments[1] if function.__name__ in ("__getitem__", "__setitem__") else ()
        kinds = [getattr(part, "dtype", None) for part in (index if isinstance(index, tuple) else [index])]
        self.count += function.__name__ in READS or any(kind is torch.bool for kind in kinds)
        return function(*arguments, **options or {})


def count_waits(work):
    work()  # the first time also copies what stays on the device
    if not torch.cuda.is_available():
        with _Reads() as reads:
            work()
        return reads.count
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def waits_in_a_step(*settings):
    dataset, step = open_dataset("youshu"), Step(0, 0, "")
    learner = learner_of(dataset, World(choose_device("auto")), settings)
    records = next(batches(dataset.streams[learner.model.stream], USERS, 0, 0)).records
    plan = learner.prepare(records, step)
    return count_waits(lambda: learner.step(plan, step))


def waits(options, targets):
    for name in options.models:
        targets.check(f"waits in a whole-graph step of {name}", waits_in_a_step(f"model={name}"), at_most=0)
    model = bundlerec.load(trained(options, "model=joint")[0])
    now, users = model.shop.at("now"), np.arange(USERS)
    ranker = Ranker(model.scorer, now)
    counts = {
        "a sampled step": waits_in_a_step("model=joint", "model.graph=sampled"),
        "ranking a chunk of users": count_waits(lambda: ranker.rank(Query.for_users(users, now), 20)),
        "generating 10 items for a chunk": count_waits(lambda: model.generate(users.tolist(), size=10)),
        "generating bundles of their own size": count_waits(lambda: model.generate(users.tolist())),
    }
    print("\n".join(f"joint, {work}: {count}" for work, count in counts.items()))

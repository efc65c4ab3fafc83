"""A step's floor: what its equations must compute and move, at the rates that this machine reaches.

It is the sum of three times. Dense products take their operations. Sparse products fetch one row for each
edge. Memory takes one write and one read of each value that the backward pass needs, and the optimizer's
reads and writes. Sampling, elementwise arithmetic and Python count for nothing.
"""

import timeit

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from bundlerec.data.stream import batches
from bundlerec.models.base import Step

# Adam reads a weight, its gradient and two moments, and writes three back. Adagrad keeps no moments by value.
OPTIMIZER_PASSES = {True: 7, False: 3}
LOOKUPS = (torch.ops.aten._embedding_bag.default, torch.ops.aten._embedding_bag_forward_only.default)


def machine_rates():
    """Operations a second in a dense product, and bytes a second in a lookup and in a copy."""
    square, table, large = torch.randn(1024, 1024), torch.randn(2**15, 64), torch.randn(2**25)
    ids, copy = torch.randint(len(table), (2**14, 32)), torch.empty_like(large)
    work = {
        "operations": (2 * 1024**3, lambda: square @ square),
        "looked up": (ids.numel() * 64 * 4, lambda: F.embedding_bag(ids, table, mode="sum")),
        "moved": (2 * large.nbytes, lambda: copy.copy_(large)),
    }
    return {
        name: amount / min(timeit.repeat(run, number=1, repeat=9)) for name, (amount, run) in work.items()
    }


class _Lookups(TorchDispatchMode):
    bytes = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function in LOOKUPS:
            self.bytes += len(arguments[1]) * arguments[0][0].nbytes
        return function(*arguments, **options or {})


def work_of_a_step(learner, dataset):
    shards, step, kept = dataset.streams[learner.model.stream], Step(0, 0, ""), {}
    plan = learner.prepare(
        next(batches(shards, learner.config.batch_size_for(shards.records), 0, 0)).records, step
    )

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.nbytes
        return tensor

    saving = torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor)
    with FlopCounterMode(display=False) as dense, _Lookups() as lookups, saving:
        learner.step(plan, step)
    tables = learner.model.tables
    stepped = sum(
        4 * t.width * (t.rows if plan.rows[n] is None else len(plan.rows[n])) for n, t in tables.items()
    )
    moved = 2 * sum(kept.values()) + stepped * OPTIMIZER_PASSES[learner.tables.adam is not None]
    return {"operations": dense.get_total_flops(), "looked up": lookups.bytes, "moved": moved}

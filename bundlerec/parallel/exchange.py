"""Asking the owners of rows for them: all tables of a step in one exchange.

A plan's ids are on the host, so who sends what is worked out there and the device is never waited for.
TorchRec's own exchange needs tables of one width, and reads its sizes back from the device.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from bundlerec.data.csr import offsets_of
from bundlerec.graph.sampling import renumbered
from bundlerec.parallel.world import World


def _all_to_all(values: Tensor, sending: list[int], receiving: list[int], group: Any) -> Tensor:
    if len(sending) == 1:
        return values
    received = values.new_empty(sum(receiving))
    dist.all_to_all_single(received, values.contiguous(), receiving, sending, group=group)
    return received


class _Rows(torch.autograd.Function):
    """Rows go to the ranks that asked, and the mean of the ranks' gradients comes back."""

    @staticmethod
    def forward(ctx: Any, exchange: "Exchange", group: Any, *rows: Tensor) -> tuple[Tensor, ...]:
        ctx.route = exchange, group
        return _moved(rows, exchange.answering, exchange.asking, group)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        exchange, group = ctx.route
        returned = _moved(gradients, exchange.asking, exchange.answering, group)
        return None, None, *(gradient / len(exchange.asking) for gradient in returned)


def _moved(
    tables: Sequence[Tensor], sending: np.ndarray, receiving: np.ndarray, group: Any
) -> tuple[Tensor, ...]:
    """Each table's rows are in the order of the ranks. The counts are [ranks, tables]."""
    if len(sending) == 1:
        return tuple(table.view_as(table) for table in tables)
    widths = [table.shape[1] for table in tables]
    by_rank = zip(*(t.split(c.tolist()) for t, c in zip(tables, sending.T, strict=True)), strict=True)
    flat = torch.cat([rows.flatten() for parts in by_rank for rows in parts])
    flat = _all_to_all(flat, (sending @ widths).tolist(), (receiving @ widths).tolist(), group)
    parts = flat.split((receiving * widths).ravel().tolist())
    return tuple(torch.cat(parts[n :: len(widths)]).view(-1, width) for n, width in enumerate(widths))


class Exchange:
    """Making one is collective.

    `ids` are each table's rows wanted, and `shard_rows` the rows that a rank owns.

    Attributes:
        asking, answering: [ranks, tables] counts of the rows that this rank gets from, and sends to, each.
        owned: for each table, the sorted rows of this rank's shard that any rank wants.
        indices: for each table, the index in `owned` of every row to send.
        orders: for each table, the index of each of `ids` among the rows received; None if they were sorted.
    """

    def __init__(self, ids: Sequence[np.ndarray], shard_rows: Sequence[int], world: World) -> None:
        self.orders = [None if (i[1:] > i[:-1]).all() else i.argsort().argsort() for i in ids]
        ids = [i if order is None else np.sort(i) for i, order in zip(ids, self.orders, strict=True)]
        ranks, tables = range(world.size), range(len(ids))
        cuts = [
            np.searchsorted(i, np.arange(world.size + 1) * n) for i, n in zip(ids, shard_rows, strict=True)
        ]
        self.asking = np.diff(cuts).T.copy()
        local = np.concatenate(
            [ids[t][cuts[t][r] : cuts[t][r + 1]] - r * shard_rows[t] for r in ranks for t in tables]
        )

        def swapped(values: np.ndarray, sending: list[int], receiving: list[int]) -> np.ndarray:
            return _all_to_all(torch.from_numpy(values), sending, receiving, world.host_group).numpy()

        each = [len(ids)] * world.size
        self.answering = swapped(self.asking.ravel(), each, each).reshape(self.asking.shape)
        asked = swapped(local.astype(np.int32), self.asking.sum(1).tolist(), self.answering.sum(1).tolist())
        parts = np.split(asked, offsets_of(self.answering.ravel())[1:-1])
        # A row that several ranks want is looked up, and stepped, once.
        found = [renumbered(asked=np.concatenate(parts[t :: len(ids)])) for t in tables]
        self.owned, self.indices = [owned for owned, _ in found], [indices["asked"] for _, indices in found]

    def __call__(self, rows: Sequence[Tensor], group: Any) -> tuple[Tensor, ...]:
        """From each table's rows to send, [len(indices), width], to those received."""
        return _Rows.apply(self, group, *rows)

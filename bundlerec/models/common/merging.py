"""One plan from several: those of the heads of `joint`, or of the micro-batches of a step."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from bundlerec.graph.sampling import renumbered
from bundlerec.models.base import Plan


class Part(NamedTuple):
    """One of the merged plans. `indices` find its rows among those fetched, for each table; None is all."""

    inputs: Any
    indices: dict[str, Any]


def merged(plans: Mapping[str, Plan]) -> Plan:
    """A plan that fetches each row once. Its inputs are a `Part` for each of `plans`."""
    rows: dict[str, np.ndarray | None] = {}
    parts = {name: Part(plan.inputs, {}) for name, plan in plans.items()}
    for table in dict.fromkeys(table for plan in plans.values() for table in plan.rows):
        wanted = {name: plan.rows[table] for name, plan in plans.items() if table in plan.rows}
        if any(ids is None for ids in wanted.values()):
            rows[table], found = None, wanted
        elif len(wanted) == 1:
            rows[table], found = next(iter(wanted.values())), dict.fromkeys(wanted)
        else:
            rows[table], found = renumbered(**wanted)
        for name, indices in found.items():
            parts[name].indices[table] = indices
    return Plan(rows, parts)

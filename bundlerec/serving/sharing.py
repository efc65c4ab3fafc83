"""Making a table of results on all ranks, a chunk of users each, while rank 0 delivers it in order."""

import os
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from bundlerec.errors import UserError
from bundlerec.parallel.world import World
from bundlerec.serving.output import deliver


def deliver_together(
    world: World,
    schema: pa.Schema,
    chunks: Sequence[np.ndarray],
    make: Callable[[np.ndarray], pa.Table],
    out: str | os.PathLike[str] | None,
    least_rows: int = 0,
) -> pa.Table | None:
    """As `deliver`. The other ranks return None."""
    all_know = False

    def tables() -> Iterator[pa.Table]:
        nonlocal all_know
        for first in range(0, len(chunks), world.size):
            all_know = True  # of an error in this block
            with world.together():
                mine = [make(chunk) for chunk in chunks[first + world.rank : first + world.rank + 1]]
            all_know = False
            yield from (table for theirs in world.collect(mine) for table in theirs)

    try:
        result = deliver(schema, tables(), out if world.is_main else None, least_rows)
    except UserError as error:
        if not all_know:  # writing failed, and the others are waiting in a `together`
            world.gather(error)
        raise
    with world.together():
        return result if world.is_main else None

"""usage: bundlerec compare runs=[A,B,...] [metric=recall@20] [split=test]

Runs that differ only in their seed form a group. Each group is tested against the best.

example:
  bundlerec train --multirun model=pooled,bgcn seed=0,1,2 data=youshu out=runs/both
  bundlerec compare runs=[runs/both]
"""

from typing import Any

import bundlerec
from bundlerec.cli.arguments import Arguments
from bundlerec.cli.printing import print_table, say
from bundlerec.requests import CompareRequest

HEADERS = ["group", "seeds", "mean", "spread", "95% by seed", "95% by user", "to the best", "95% paired", "p"]


REQUESTS = [CompareRequest]


def _shown(key: str, value: Any) -> Any:
    if isinstance(value, list):
        return "{:.4f} to {:.4f}".format(*value)
    return f"{value:.2g}" if key == "p_value" and value is not None else value


def run(arguments: Arguments) -> None:
    settings = arguments.request(*REQUESTS)
    rows = bundlerec.compare(**settings)
    print_table(HEADERS, [[_shown(*cell) for cell in row.items() if cell[0] != "leaks"] for row in rows])
    if rows[0]["leaks"]:
        say("\nLEAKED: the item history gives the held-out bundles away, so these figures measure copying.")

"""What can be offered: bundles or items."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.interactions import Interactions
from bundlerec.ranking.query import Query


def sales_of(interactions: Interactions) -> Tensor:
    """[B]: each bundle's buyers, weighted towards the latest where there are timestamps."""
    recent = interactions.recent_sales
    return torch.from_numpy(interactions.bundle_user.lengths if recent is None else recent).float()


class Catalogue(NamedTuple):
    """The B bundles or items that a pipeline chooses from.

    Attributes:
        sales: [B], the scores for a user whom the model does not know.
        masked: For a query, what not to offer each of its users.
        offered: [B] flags of what is on sale, or None if all is.
    """

    sales: Tensor
    masked: Callable[[Query], Csr]
    offered: np.ndarray | None = None

    @classmethod
    def of_bundles(cls, interactions: Interactions) -> "Catalogue":
        return cls(
            sales_of(interactions), lambda query: interactions.masked(query.bundles), interactions.offered
        )

"""A question about some users, and what answers it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.shop import Relations
from bundlerec.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    """One row for each user: their row number (-1 if unknown) and what they are known to have."""

    users: np.ndarray
    bundles: Csr
    items: Csr

    @classmethod
    def for_users(cls, users: np.ndarray, relations: Relations, *more_bundles: Csr) -> Self:
        """Training histories, and the user-bundle pairs of `more_bundles`."""
        bundles = relations.user_bundle[users]
        for pairs in more_bundles:
            bundles |= pairs[users]
        return cls(users, bundles, relations.user_item[users])

    def __getitem__(self, rows: np.ndarray | slice) -> "Query":
        return Query(self.users[rows], self.bundles[rows], self.items[rows])

    def all_items(self, relations: Relations) -> Csr:
        """Items had alone or in a bundle."""
        return self.remembered("items", lambda: self.items | self.bundles @ relations.bundle_item)

    def remembered(self, name: str, make: Callable[[], T]) -> T:
        """What several heads work out from one query is worked out once. They must not overwrite it."""
        made = self.__dict__.setdefault("_made", {})
        if name not in made:
            made[name] = make()
        return made[name]


@dataclass(frozen=True)
class Wishes:
    """What to compose for each row of a query."""

    banned: Csr
    include: tuple[int, ...] = ()
    size: int | None = None  # None lets the model end the bundle
    count: int = 1
    sample: bool = False
    temperature: float = 1.0
    guidance: float = 0.0  # below 1


class Scorer(ABC):
    serves_unseen_users = True  # from their histories alone
    generates = False

    @abstractmethod
    def scores(self, query: Query) -> Tensor:
        """A new float32 matrix of users by bundles, which the caller may overwrite."""

    def knows(self, query: Query) -> np.ndarray:
        """For which users the scores mean something. The others get popular bundles."""
        return query.bundles.lengths + query.items.lengths > 0

    def compose(self, query: Query, wishes: Wishes, keys: np.ndarray) -> np.ndarray:
        """New bundles as users by `wishes.count` by items, padded with -1. `keys` decide what is sampled."""
        raise UserError("this run's model only ranks bundles; to generate them, train model=joint or bridge")


class VectorScorer(Scorer):
    serves_unseen_users = False

    def __init__(self, relations: Relations, users: Tensor, bundles: Tensor) -> None:
        self._relations, self._users, self._bundles = relations, users, bundles

    def scores(self, query: Query) -> Tensor:
        return self._users[torch.from_numpy(query.users)].to(self._bundles.device) @ self._bundles.T

    def knows(self, query: Query) -> np.ndarray:
        # The vector of a user with no training history is its random start.
        return self._relations.has_history(query.users)

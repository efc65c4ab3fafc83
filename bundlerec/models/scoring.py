"""A question about some users, and what answers it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from bundlerec.data.csr import Csr
from bundlerec.data.relations import Relations
from bundlerec.errors import UserError

T = TypeVar("T")


@dataclass(frozen=True)
class Query:
    """One row for each user: their row number (-1 if unknown) and what they are known to have."""

    users: np.ndarray
    bundles: Csr
    items: Csr

    @classmethod
    def for_users(cls, users: np.ndarray, relations: Relations) -> Self:
        return cls(users, relations.bundles_of(users), relations.items_of(users))

    def __getitem__(self, rows: np.ndarray | slice) -> "Query":
        return Query(self.users[rows], self.bundles[rows], self.items[rows])

    def all_items(self, relations: Relations) -> Csr:
        """Items had alone or in a bundle."""
        return self.remembered("items", lambda: self.items | self.bundles @ relations.bundle_item)

    def remembered(self, name: Hashable, make: Callable[[], T]) -> T:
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
    tie_breaks: Tensor | None = None  # for each bundle: of equal scores, the higher of these goes first

    @abstractmethod
    def scores(self, query: Query) -> Tensor:
        """A new float32 matrix of users by bundles, which the caller may overwrite."""

    def knows(self, query: Query) -> np.ndarray:
        """For which users the scores mean something. The others get popular bundles."""
        return query.bundles.lengths + query.items.lengths > 0

    def vectors(self, kind: Literal["bundle", "item"]) -> Tensor:
        """One row for each bundle or item, such that like ones point the same way."""
        raise UserError(f"this run's model has no {kind} vectors; pooled, bridge and joint have")

    def factors(self, query: Query) -> tuple[Tensor, Tensor]:
        """Vectors of the query's users and of all bundles, whose inner products are the scores."""
        raise UserError(
            "this run's score is not an inner product; train model=pooled model.overlap=false, or model=bgcn"
        )

    def compose(self, query: Query, wishes: Wishes, keys: np.ndarray) -> np.ndarray:
        """New bundles as users by `wishes.count` by items, padded with -1. `keys` decide what is sampled."""
        raise UserError("this run's model only ranks bundles; to generate them, train model=joint or bridge")


class VectorScorer(Scorer):
    serves_unseen_users = False

    def __init__(self, relations: Relations, users: Tensor, bundles: Tensor, biases: int = 0) -> None:
        """The last `biases` columns say how popular a bundle is, and not what it is like."""
        self._width = bundles.shape[1] - biases
        self._relations, self._users, self._bundles = relations, users, bundles
        if len(bundles) < relations.bundles:
            raise UserError("this run's model cannot score new bundles; pooled, bridge and joint can")

    def vectors(self, kind: Literal["bundle", "item"]) -> Tensor:
        return self._bundles[:, : self._width] if kind == "bundle" else super().vectors(kind)

    def factors(self, query: Query) -> tuple[Tensor, Tensor]:
        return self._users[torch.from_numpy(query.users)].to(self._bundles.device), self._bundles

    def scores(self, query: Query) -> Tensor:
        users, bundles = self.factors(query)
        return users @ bundles.T

    def knows(self, query: Query) -> np.ndarray:
        # The vector of a user with no training history is its random start.
        return self._relations.has_history(query.users)

"""How a model is evaluated. A saved model keeps this, so that `evaluate` measures as its run did."""

import re
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator

from bundlerec.settings import Settings

CUTOFFS, HEADLINE_CUTOFF, MAX_K = (1, 2, 5, 10, 20, 40, 80), 20, 10_000
# Ranking costs users times bundles. This covers every published benchmark whole.
TEST_USERS = 100_000
# With fewer, the standard error of a recall is about as large as the differences between models.
MIN_RETURNING_USERS = 30
Cutoffs = list[Annotated[int, Field(ge=1, le=MAX_K)]]


def cutoff_of(metric: str) -> int:
    if not (found := re.fullmatch(r"(?:recall|ndcg)@([1-9]\d*)", metric)) or int(found[1]) > MAX_K:
        raise ValueError("choose among recall@K and ndcg@K, such as recall@20")
    return int(found[1])


class EvaluationConfig(Settings):
    cutoffs: Cutoffs = Field(list(CUTOFFS), description="the K of Recall@K and NDCG@K; 20 is always measured")
    monitor: list[str] = Field(
        ["recall@20", "ndcg@20"],
        min_length=1,
        description="the validation metrics whose sum picks the best epoch",
    )
    repeats: bool = Field(False, description="offer, and count, bundles that a user already has")
    test_users: PositiveInt | None = Field(
        TEST_USERS, description="size of the fixed sample of users for the final figures; null for all"
    )
    min_valid_users: NonNegativeInt = Field(
        MIN_RETURNING_USERS, description="imported data is refused if fewer held-out users have a history"
    )

    @field_validator("monitor")
    @classmethod
    def _known_metrics(cls, names: list[str]) -> list[str]:
        return [name for name in names if cutoff_of(name)]

    @property
    def all_cutoffs(self) -> list[int]:
        return sorted({*self.cutoffs, HEADLINE_CUTOFF, *map(cutoff_of, self.monitor)})

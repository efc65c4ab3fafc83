"""A loaded model, and the verbs that use one."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import PositiveInt

from bundlerec.evaluation.evaluator import report
from bundlerec.evaluation.topk import Ranker
from bundlerec.models.scoring import Query
from bundlerec.parallel.world import Device, World, choose_device, join_world
from bundlerec.serving.output import deliver
from bundlerec.serving.saved_model import load_model
from bundlerec.settings import Settings

log = logging.getLogger(__name__)

PathName = str | os.PathLike[str]
History = Literal["all", "train"]
TEXT = pa.large_string()
RECOMMENDATIONS = pa.schema(
    {"user": TEXT, "rank": pa.int32(), "bundle": TEXT, "score": pa.float32(), "source": TEXT}
)
SOURCES = pa.array(["model", "fallback"], TEXT)


class _Placement(Settings):
    device: Device


class _Request(Settings):
    k: PositiveInt
    history: History


class Recommender:
    def __init__(self, run: PathName, device: Device = "auto") -> None:
        self._world = World(choose_device(_Placement.checked({"device": device}).device))
        self.config, self._scorer, self.shop = load_model(Path(run).expanduser(), self._world.device)
        self._ranker = Ranker(self._scorer, self.shop.relations)

    def evaluate(self, world: World | None = None) -> dict[str, Any]:
        """Validation and test metrics, beside those of chance and the rules."""
        return {"model": self.config.name, **report(self._scorer, self.shop, world or self._world)}

    def recommend(
        self,
        users: Iterable[str | int] | None = None,
        k: int = 20,
        history: History = "all",
        out: PathName | None = None,
    ) -> pa.Table | None:
        """The best `k` bundles that each user does not have, as an Arrow table or in the file `out`.

        `history="train"` forgets validation and test pairs, which gives the lists that were evaluated.
        A user who is unknown or has no history gets popular bundles, with "fallback" as their source.
        """
        _Request.checked({"k": k, "history": history})
        return deliver(RECOMMENDATIONS, self._recommendations(users, k, history), out)

    def _find_users(self, users: Iterable[str | int] | None) -> tuple[pa.Array, np.ndarray]:
        vocabulary = self.shop.ids["user"]
        if users is None:
            return vocabulary.ids, np.arange(len(vocabulary))
        names = list(dict.fromkeys(map(str, [users] if isinstance(users, str | int) else users)))
        rows = vocabulary.rows_of(names)
        if len(unknown := np.flatnonzero(rows < 0)):
            log.warning("%d of the users are unknown, such as %r", len(unknown), names[unknown[0]])
        return pa.array(names, TEXT), rows

    def _query(self, rows: np.ndarray, history: History) -> Query:
        return Query.for_users(
            rows, self.shop.relations, *(self.shop.held_out.values() if history == "all" else ())
        )

    def _recommendations(
        self, users: Iterable[str | int] | None, k: int, history: History
    ) -> Iterator[pa.Table]:
        names, rows = self._find_users(users)
        for chunk in self._ranker.chunks(np.arange(len(rows))):
            ranking = self._ranker.rank(self._query(rows[chunk], history), k)
            user, place = np.nonzero(ranking.bundles >= 0)
            columns = [
                names.take(chunk[user]),
                (place + 1).astype(np.int32),
                self.shop.ids["bundle"].ids_of(ranking.bundles[user, place]),
                ranking.scores[user, place],
                SOURCES.take(ranking.fallback[user].astype(np.int8)),
            ]
            yield pa.table(columns, schema=RECOMMENDATIONS)


def load(run: PathName, device: Device = "auto") -> Recommender:
    """Open a run folder, or a copy of its `model/` folder."""
    return Recommender(run, device)


def evaluate(run: PathName, device: Device = "auto") -> dict[str, Any]:
    """`load(run).evaluate()`. Under torchrun the ranks share the users."""
    with join_world(_Placement.checked({"device": device}).device) as world:
        with world.together():
            recommender = load(run, device)
        return recommender.evaluate(world)


def recommend(run: PathName, device: Device = "auto", **request: Any) -> pa.Table | None:
    """`load(run).recommend(**request)`."""
    return load(run, device).recommend(**request)

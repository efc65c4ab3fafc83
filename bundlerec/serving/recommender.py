"""A loaded model, and the verbs that use one."""

import logging
import os
from collections.abc import Iterator
from itertools import starmap
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import PositiveInt

from bundlerec.data.csr import Csr
from bundlerec.data.vocabulary import Ids, id_list
from bundlerec.errors import UserError
from bundlerec.evaluation.evaluator import report
from bundlerec.evaluation.slices import by_head, by_slice
from bundlerec.evaluation.topk import Ranker, chunks
from bundlerec.models.mixture import Mixture
from bundlerec.models.scoring import Query
from bundlerec.parallel.world import Device, World, choose_device, join_world
from bundlerec.serving.generation import GENERATED, Composer, GenerateRequest, item_rows
from bundlerec.serving.output import TEXT, deliver
from bundlerec.serving.saved_model import load_model
from bundlerec.settings import Settings

log = logging.getLogger(__name__)

PathName = str | os.PathLike[str]
History = Literal["all", "train"]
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
        self.config, self.scorer, self.shop = load_model(Path(run).expanduser(), self._world.device)
        self._ranker = Ranker(self.scorer, self.shop.relations)

    def evaluate(self, world: World | None = None) -> dict[str, Any]:
        """Validation and test metrics beside chance and the rules; test metrics by slice and by head."""
        given = self.scorer, self.shop, world or self._world
        results = {"model": self.config.name, **report(*given), **by_slice(*given)}
        if isinstance(self.scorer, Mixture):
            results["heads"] = by_head(self.scorer, *given[1:])
        return results

    def recommend(
        self,
        users: Ids | None = None,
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

    def generate(
        self,
        users: Ids | None = None,
        items: Ids | None = None,
        include: Ids = (),
        exclude: Ids = (),
        out: PathName | None = None,
        **options: Any,
    ) -> pa.Table | None:
        """New bundles for some users, for all, or for a history of `items` that belongs to no user.

        `options` are the fields of `GenerateRequest`: size, count, method, new_only and so on.
        """
        request = GenerateRequest.checked(options)
        if users is not None and items is not None:
            raise UserError("give users= or items=, not both")
        composer = Composer(self.scorer, self.shop, request, include, exclude)
        return deliver(GENERATED, starmap(composer.compose, self._histories(users, items, request)), out)

    def _histories(
        self, users: Ids | None, items: Ids | None, request: GenerateRequest
    ) -> Iterator[tuple[pa.Array, Query]]:
        if items is not None:
            relations = self.shop.relations
            had = Csr.from_padded(item_rows(self.shop, "items", items)[None], relations.items)
            yield pa.nulls(1, TEXT), Query(np.array([-1]), Csr.empty(1, relations.bundles), had)
            return
        names, rows = self._find_users(users)
        for chunk in chunks(np.arange(len(rows)), self.shop.relations.bundles * request.count):
            yield names.take(chunk), self._query(rows[chunk], request.history)

    def _find_users(self, users: Ids | None) -> tuple[pa.Array, np.ndarray]:
        vocabulary = self.shop.ids["user"]
        if users is None:
            return vocabulary.ids, np.arange(len(vocabulary))
        names = id_list(users)
        rows = vocabulary.rows_of(names)
        if len(unknown := np.flatnonzero(rows < 0)):
            log.warning("%d of the users are unknown, such as %r", len(unknown), names[unknown[0]])
        return pa.array(names, TEXT), rows

    def _query(self, rows: np.ndarray, history: History) -> Query:
        return Query.for_users(
            rows, self.shop.relations, *(self.shop.held_out.values() if history == "all" else ())
        )

    def _recommendations(self, users: Ids | None, k: int, history: History) -> Iterator[pa.Table]:
        names, rows = self._find_users(users)
        for chunk in chunks(np.arange(len(rows)), self.shop.relations.bundles):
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


def generate(run: PathName, device: Device = "auto", **request: Any) -> pa.Table | None:
    """`load(run).generate(**request)`."""
    return load(run, device).generate(**request)

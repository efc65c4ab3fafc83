"""A loaded model, and the verbs that use one."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
from pydantic import PositiveInt

from bundlerec.data.csr import Csr
from bundlerec.data.vocabulary import Ids, id_list
from bundlerec.errors import UserError
from bundlerec.evaluation.evaluator import TEST_USERS, report, sampled
from bundlerec.evaluation.slices import by_head, by_slice
from bundlerec.evaluation.topk import Ranker, chunks
from bundlerec.models.mixture import Mixture
from bundlerec.models.scoring import Query
from bundlerec.parallel.world import Device, World, choose_device, join_world
from bundlerec.serving.generation import GENERATED, Composer, GenerateRequest, item_rows
from bundlerec.serving.output import TEXT
from bundlerec.serving.saved_model import load_model
from bundlerec.serving.sharing import deliver_together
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


class _Sample(Settings):
    test_users: PositiveInt | None


class _Request(Settings):
    k: PositiveInt
    history: History


class Recommender:
    """Given a `world`, its ranks share the users. All make the same calls, and rank 0 gets the tables."""

    def __init__(self, run: PathName, world: World) -> None:
        self._world = world
        self.config, self.scorer, self.shop = load_model(Path(run).expanduser(), self._world.device)
        self._ranker = Ranker(self.scorer, self.shop.relations)

    def evaluate(self, test_users: int | None = TEST_USERS) -> dict[str, Any]:
        """Validation and test metrics beside chance and the rules; test metrics by slice and by head."""
        given = (
            self.scorer,
            sampled(self.shop, _Sample.checked({"test_users": test_users}).test_users),
            self._world,
        )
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
        names, rows = self._find_users(users)
        parts = list(chunks(np.arange(len(rows)), self.shop.relations.bundles))
        make = lambda part: self._recommendations(names.take(part), self._query(rows[part], history), k)  # noqa: E731
        return deliver_together(self._world, RECOMMENDATIONS, parts, make, out)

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
        relations = self.shop.relations
        if items is not None:
            had = Csr.from_padded(item_rows(self.shop, "items", items)[None], relations.items)
            query = Query(np.array([-1]), Csr.empty(1, relations.bundles), had)
            return deliver_together(
                self._world,
                GENERATED,
                [np.arange(1)],
                lambda _: composer.compose(pa.nulls(1, TEXT), query),
                out,
            )
        names, rows = self._find_users(users)
        parts = list(chunks(np.arange(len(rows)), relations.bundles * request.count))
        return deliver_together(
            self._world,
            GENERATED,
            parts,
            lambda part: composer.compose(names.take(part), self._query(rows[part], request.history)),
            out,
        )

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

    def _recommendations(self, names: pa.Array, query: Query, k: int) -> pa.Table:
        ranking = self._ranker.rank(query, k)
        user, place = np.nonzero(ranking.bundles >= 0)
        columns = [
            names.take(user),
            (place + 1).astype(np.int32),
            self.shop.ids["bundle"].ids_of(ranking.bundles[user, place]),
            ranking.scores[user, place],
            SOURCES.take(ranking.fallback[user].astype(np.int8)),
        ]
        return pa.table(columns, schema=RECOMMENDATIONS)


def load(run: PathName, device: Device = "auto") -> Recommender:
    """Open a run folder, or a copy of its `model/` folder."""
    return Recommender(run, World(choose_device(_Placement.checked({"device": device}).device)))


@contextmanager
def _shared(run: PathName, device: Device) -> Iterator[Recommender]:
    with join_world(_Placement.checked({"device": device}).device) as world:
        with world.together():
            recommender = Recommender(run, world)
        yield recommender


def evaluate(run: PathName, device: Device = "auto", **request: Any) -> dict[str, Any]:
    """`load(run).evaluate(**request)`. Under torchrun the ranks share the users."""
    with _shared(run, device) as recommender:
        return recommender.evaluate(**request)


def recommend(run: PathName, device: Device = "auto", **request: Any) -> pa.Table | None:
    """`load(run).recommend(**request)`. Under torchrun the ranks share the users."""
    with _shared(run, device) as recommender:
        return recommender.recommend(**request)


def generate(run: PathName, device: Device = "auto", **request: Any) -> pa.Table | None:
    """`load(run).generate(**request)`. Under torchrun the ranks share the users."""
    with _shared(run, device) as recommender:
        return recommender.generate(**request)

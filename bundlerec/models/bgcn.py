"""BGCN (Chang et al., SIGIR 2020). Equation numbers are the paper's."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from bundlerec.data.relations import Relations
from bundlerec.data.shards import Records
from bundlerec.graph import adjacency
from bundlerec.graph.adjacency import BundleLinks, Normalisation
from bundlerec.graph.operator import SparseOperator, product
from bundlerec.graph.sampling import renumbered
from bundlerec.models.base import TUNED_PAIRS, Loss, Plan, Step, Store, default, rows_at
from bundlerec.models.bgcn_level import Columns, Level, LevelSettings
from bundlerec.models.layers import bar, log_sum_exp, unit_parts, widened
from bundlerec.models.negatives import Draws, HardNegatives, draw_negatives
from bundlerec.models.pairs import PairConfig, PairModel, PairSettings
from bundlerec.models.scale import GraphChoice, SamplingSettings


class BgcnSettings(LevelSettings, PairSettings, SamplingSettings):
    levels: Literal["both", "item", "bundle"] = Field("both", description="which levels propagate")
    bundle_links: BundleLinks = Field("weighted", description="messages between bundles that share items")
    normalisation: Normalisation = Field("symmetric", description="of the graph; the paper prints mean")
    loss: Literal["softmax", "bpr"] = default(PairSettings, "loss", "softmax")
    temperature: float = default(PairSettings, "temperature", 1.3)
    negatives: int = default(PairSettings, "negatives", 32)
    fanout: int | None = default(SamplingSettings, "fanout", 10)


class BgcnConfig(BgcnSettings, GraphChoice, PairConfig):
    hard_negatives: HardNegatives = Field("both", description="the second phase's sampler; none skips it")
    hard_share: float = Field(0.1, ge=0, le=1, description="share of that phase's negatives that are hard")
    weight_decay: float = default(PairConfig, "weight_decay", 3e-5)
    decay_pairs: int | None = default(PairConfig, "decay_pairs", TUNED_PAIRS)


class Bgcn(PairModel):
    Config = BgcnConfig

    def __init__(self, config: BgcnConfig, relations: Relations) -> None:
        others = {"both": ("items", "bundles"), "item": ("items",), "bundle": ("bundles",)}[config.levels]
        super().__init__(config, relations, ("users", *others))
        self.sampled = sampled = config.is_sampled(relations)
        # On a sampled graph each negative brings its neighbourhood, so a batch shares one set of them. Most
        # rows are then seldom stepped, too seldom to learn popularity, so the score starts from it.
        shared = sampled and config.bundle_samples and config.loss == "softmax" and not config.l2
        self.sampler = config.bundle_sampler(relations) if shared else None
        self.phases = ["uniform"] if shared or config.hard_negatives == "none" else ["uniform", "hard"]
        self.levels: dict[str, Level] = {}
        if "items" in self.tables:
            graph = adjacency.item_level(relations, config.normalisation)
            self.levels["items"] = self.item_level = Level("item", graph, config, config.dim, sampled)
            self.contents = adjacency.contents(relations)
            if not sampled:
                self.pool = SparseOperator(self.contents.rows(np.arange(relations.bundles)))
        if "bundles" in self.tables:
            graph = adjacency.bundle_level(relations, config.normalisation, config.bundle_links)
            self.levels["bundles"] = self.bundle_level = Level("bundle", graph, config, config.dim, sampled)

    def vectors(self, rows: Mapping[str, Tensor], step: Step | None = None) -> tuple[Tensor, Tensor]:
        return self._vectors(rows, step, {})

    def _vectors(
        self, rows: Mapping[str, Tensor], step: Step | None, inputs: Mapping[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """(4) for the users and scope of `inputs`, or all. Side by side, the levels make (5) one product."""
        users, bundles, scope = [], [], inputs.get("scope", {})
        for table, level in self.levels.items():
            senders = rows_at(rows["users"], scope.get("users", {}).get(table))
            own, others = level(senders, rows[table], step, scope.get(table), inputs.get("users"))
            users += own
            bundles.append([*map(scope.get("pool") or self.pool, others)] if table == "items" else others)
        return torch.cat(users, 1), self._joined(bundles)

    def _joined(self, by_level: Sequence[Columns]) -> Tensor:
        parts: Columns = []
        for table, columns in zip(self.levels, by_level, strict=True):
            parts += unit_parts(columns) if table == "items" and self.config.unit_length else columns
        return torch.cat(parts, 1)

    def plan(self, records: Records, step: Step) -> Plan:
        if not self.sampled:
            return super().plan(records, step)
        if self.sampler is None:  # the rows to fetch depend on the negatives, so the host draws them
            negatives = draw_negatives(
                self.relations, records["user"], records["bundle"], step, self._draws(step)
            )
            inputs: dict[str, Any] = {"usable": negatives >= 0}
            bundles, places = renumbered(bundles=np.column_stack([records["bundle"], negatives.clip(min=0)]))
        else:
            drawn, log_counts = self.sampler.draw(step)
            inputs = {
                "log_weights": log_counts + self.sampler.prior[drawn],
                "log_priors": self.sampler.prior[records["bundle"]],
                "had": self.relations.user_bundle[records["user"]].among(drawn),
            }
            bundles, places = renumbered(positives=records["bundle"], negatives=drawn)
        users, user_places = renumbered(users=records["user"])
        rows, scope = self._neighbourhood(users, bundles, step)
        return Plan(rows, inputs | places | user_places | {"scope": scope})

    def _neighbourhood(
        self, users: np.ndarray, bundles: np.ndarray, step: Step
    ) -> tuple[Any, dict[str, Any]]:
        """The rows of each table that the vectors of these users and bundles need, and how."""
        first, rows, senders = self.relations.users, {}, {}
        scope: dict[str, Any] = {}
        for table, level in self.levels.items():
            others = bundles
            if table == "items":
                others, pool = renumbered(
                    pool=self.contents.rows(bundles, self.config.fanout_at(step, "pool"))
                )
                scope["pool"] = pool["pool"]
            nodes, scope[table] = level.graph.blocks(
                np.concatenate([users, first + others]),
                self.config.layers,
                self.config.fanout_at(step, table),
            )
            senders[table], rows[table] = nodes[nodes < first], nodes[nodes >= first] - first
        rows["users"], scope["users"] = renumbered(**senders)
        return rows, scope

    def losses(self, rows: Mapping[str, Tensor], inputs: Mapping[str, Any], step: Step) -> dict[str, Loss]:
        users, bundles = self._vectors(rows, step, inputs)
        if not self.sampled:
            return self.ranking_losses(users, bundles, *self.compared(inputs, step))
        if self.sampler is None:
            return self.ranking_losses(users, bundles, inputs["bundles"], inputs["usable"])
        users = users / self.config.temperature
        positives, negatives = (bundles.index_select(0, inputs[side]) for side in ("positives", "negatives"))
        others = widened(torch.addmm(inputs["log_weights"], users, negatives.T))
        bar(others, inputs["had"])
        margins = log_sum_exp(others)[:, 0] - (users * positives).sum(1) - inputs["log_priors"]
        return {"softmax": Loss(F.softplus(margins).sum(), len(users))}

    def export(self, store: Store) -> dict[str, Tensor]:
        if not self.sampled:
            return super().export(store)
        first = self.relations.users
        outputs = {table: level.exactly(store, table) for table, level in self.levels.items()}
        by_level: list[Any] = [partial(_shifted, compute, first) for compute in outputs.values()]
        if "items" in outputs:
            items = store.rows(self.relations.items, partial(_shifted, outputs["items"], first))
            by_level[0] = lambda ids: product(self.contents.rows(ids), items)

        def users(ids: np.ndarray) -> Tensor:
            vectors = torch.cat([of(ids) for of in outputs.values()], 1)
            return F.pad(vectors, (0, 1), value=self.config.temperature) if self.sampler else vectors

        def bundles(ids: np.ndarray) -> Tensor:
            vectors = self._joined([[of(ids)] for of in by_level])
            prior = [torch.from_numpy(self.sampler.prior[ids, None]).to(vectors)] if self.sampler else []
            return torch.cat([vectors, *prior], 1)

        return {
            "users": store.rows(first, users, store.users),
            "bundles": store.rows(self.relations.bundles, bundles),
            **({"biases": torch.tensor(1)} if self.sampler else {}),
        }

    def _draws(self, step: Step) -> Draws:
        config = self.config
        return Draws(
            config.negatives, config.hard_negatives if step.phase == "hard" else "none", config.hard_share
        )


def _shifted(compute: Any, first: int, ids: np.ndarray) -> Tensor:
    return compute(first + ids)

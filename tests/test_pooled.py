"""`pooled` and the baselines against dense transcriptions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bundlerec.data.interactions import Interactions
from bundlerec.graph.operator import SparseOperator
from bundlerec.models import MODELS
from bundlerec.models.base import Step
from bundlerec.models.common.tower import INITIAL_ITEM_WEIGHT, OVERLAP_GAIN, SCALE_GAIN, expected_sales
from bundlerec.ranking import overlap
from bundlerec.ranking.query import Query
from bundlerec.tensors.operations import as_tensors
from bundlerec.tensors.tables import Store
from bundlerec.training.composing import compose_config
from tests.support import awkward_relations, dense, records_of, scrambled, sparse

STEP = Step(0, 1, "training")
RELATIONS = awkward_relations(2, users=6)
X, Y, Z = (
    torch.tensor(dense(r)).float()
    for r in (RELATIONS.user_bundle, RELATIONS.user_item, RELATIONS.bundle_item)
)


def build(name, *settings):
    return scrambled(
        MODELS[name], compose_config([f"model={name}", "model.dim=5", *settings]).model, RELATIONS
    )


def over_root(matrix):
    return matrix / matrix.sum(1, keepdim=True).clamp(min=1).sqrt()


def pooled_by_hand(model, rows, x, y):
    """Users' vectors, and the scores without the prior."""
    sharpness, item_weight = (SCALE_GAIN * model.tower.log_scales).exp()
    bundles = over_root(Z) @ rows["items"] + rows["bundles"] * (X.sum(0) >= 2)[:, None]
    users = sharpness * F.normalize(
        over_root(x) @ bundles + INITIAL_ITEM_WEIGHT * item_weight * over_root(y) @ rows["items"]
    )
    had = (y + x @ Z > 0).float()
    share, weights = had @ Z.T / Z.sum(1).clamp(min=1), OVERLAP_GAIN * model.tower.overlap_weights
    return users, users @ bundles.T + weights[0] * share + weights[1] * share**2 + weights[2] * over_root(
        had
    ) @ over_root(Z).T


@pytest.mark.parametrize("path_cost", [0, 10**9], ids=["sparse", "dense"])
def test_pooled_scores(monkeypatch, path_cost):
    monkeypatch.setattr(overlap, "PATH_COST", path_cost)
    monkeypatch.setattr(overlap, "VALUES_PER_CHUNK", 1)
    monkeypatch.setattr(overlap, "COLUMN_GROUP", 4)
    model, rows = build("pooled")
    with torch.no_grad():
        scorer = model.scorer(model.config, RELATIONS, model.export(Store(rows.get)))
    prior = torch.tensor(expected_sales(RELATIONS.bundle_user.lengths)).float().log()
    torch.testing.assert_close(
        scorer.scores(Query.for_users(np.arange(6), RELATIONS)), pooled_by_hand(model, rows, X, Y)[1] + prior
    )


@pytest.mark.parametrize("group", [2, 3, 64])
def test_pooled_losses_and_no_push_on_a_bundle_never_bought(monkeypatch, group):
    monkeypatch.setattr(overlap, "VALUES_PER_CHUNK", 1)
    monkeypatch.setattr(overlap, "COLUMN_GROUP", group)
    model, rows = build("pooled", "model.own_dropout=0", "model.item_share=0.5")
    plan = model.plan(records_of(RELATIONS), STEP).inputs
    y, x, hidden_items = (
        torch.zeros_like(like).index_put_((bags.rows, bags.indices), torch.tensor(1.0))
        for bags, like in zip([*plan.history, plan.hidden_items], [Y, X, Y], strict=True)
    )
    users, scores = pooled_by_hand(model, rows, x, y)
    assert (X.sum(0) == 0).any() and (X - x).any() and x.any() and hidden_items.any()

    chances = (scores + X.sum(0).log1p()).masked_fill((x > 0) | (X.sum(0) == 0), -torch.inf).log_softmax(1)
    logits = users @ rows["items"].T + model.item_prior
    items = (torch.logaddexp(logits, logits.logsumexp(1, keepdim=True)) - logits)[hidden_items > 0].sum()
    expected = -chances[X - x > 0].sum() + model.config.item_weight * items
    loss = sum(term.total for term in model.losses(rows, as_tensors(plan, "cpu"), STEP).values())
    torch.testing.assert_close(loss, expected)
    weights = [*rows.values(), *model.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("size", [2048, 2049, 9999])
def test_shares_of_a_large_bundle_are_exact(monkeypatch, size):
    monkeypatch.setattr(overlap, "PATH_COST", 10**9)
    had = sparse(np.arange(size) < np.array([[size], [size - 2], [0]]))
    relations = Interactions.build(sparse(np.zeros((3, 1))), had, sparse(np.ones((1, size))))
    share = overlap.catalogue_shares(
        Query.for_users(np.arange(3), relations), relations, torch.device("cpu")
    ).share
    assert torch.equal(share[:, 0], torch.tensor([size, size - 2, 0]) / size)


def test_one_of_a_kind_bundles_are_not_expected_to_sell_again():
    assert expected_sales(np.array([0] * 300 + [1] * 699))[[0, -1]] == pytest.approx([1, 2 / 700])
    assert expected_sales(np.array([0, 1, 1, 2, 2, 2, 9])).tolist() == [1, 2, 2, 3, 3, 3, 10]


def test_lightgcn():
    model, rows = build("lightgcn")
    edges = X / (X.sum(1, keepdim=True) * X.sum(0)).clamp(min=1).sqrt()
    u, b = rows["users"], rows["bundles"]
    expected = (u + edges @ b + edges @ edges.T @ u) / 3, (b + edges.T @ u + edges.T @ edges @ b) / 3
    torch.testing.assert_close(model.vectors(rows), expected)


def test_edge_dropout_has_the_right_gradient():
    torch.manual_seed(0)
    operator, kept = SparseOperator(RELATIONS.bundle_item.to_scipy()), torch.rand(RELATIONS.bundle_item.pairs)
    x = torch.randn(12, 3, requires_grad=True)
    found, expected = operator(x, kept).sin().sum(), (Z.masked_scatter(Z > 0, kept) @ x).sin().sum()
    torch.testing.assert_close(
        (found, torch.autograd.grad(found, x)), (expected, torch.autograd.grad(expected, x))
    )

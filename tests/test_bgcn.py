"""BGCN against a dense float64 transcription of its equations."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bundlerec import UserError
from bundlerec.graph import adjacency
from bundlerec.models.base import Step
from bundlerec.models.bgcn.config import BgcnConfig
from bundlerec.models.bgcn.model import Bgcn
from bundlerec.models.common.layers import Dropout
from bundlerec.tensors.tables import Store
from tests.support import awkward_relations, dense

PRINTED = {"normalisation": "mean", "carry": False, "unit_length": False}
STEP = Step(seed=0, number=3, phase="hard")
pytestmark = pytest.mark.usefixtures("float64")


def mean_of(matrix):
    return matrix / matrix.sum(1, keepdim=True).clamp(min=1e-30)


def unit(x):
    return x / x.square().sum(1, keepdim=True).clamp(min=1e-12).sqrt()


def level(module, config, users, others, edges, links):
    """Equation (2) when `links` is zero and (3) otherwise. The dropout masks are taken as given."""
    count = len(users)
    whole = torch.eye(count + len(others))
    whole[:count, count:] += edges
    whole[count:, :count] += edges.T
    whole[count:, count:] += links
    x = torch.cat([users, others])
    outputs = [x]
    for depth, layer in enumerate(module.layers):
        sent = x * module.node_dropout(torch.ones(len(x), 1), STEP, f"{module.name} nodes")
        if config.normalisation == "mean":
            p, r = sent[:count], sent[count:]
            total = torch.cat([p + mean_of(edges) @ r, r + mean_of(edges.T) @ p + mean_of(links) @ r])
        else:
            total = whole / torch.outer(whole.sum(1), whole.sum(0)).sqrt() @ sent
        hidden = F.leaky_relu(total @ layer.weight.T + layer.bias)
        x = torch.cat([hidden, x], 1) if config.carry else hidden
        x = x * module.message_dropout(torch.ones_like(x), STEP, f"{module.name} {depth}")
        outputs.append(unit(x) if config.unit_length else x)
    joined = torch.cat(outputs, 1)  # (4)
    return joined[:count], joined[count:]


def transcription(model, rows, inputs):
    config, relations = model.config, model.relations
    x, y, z = (
        torch.tensor(dense(r)) for r in (relations.user_bundle, relations.user_item, relations.bundle_item)
    )
    sides = []
    if config.levels != "bundle":
        p, q = level(
            model.item_level, config, rows["users"], rows["items"], y, torch.zeros(y.shape[1], y.shape[1])
        )
        sides.append((p, unit(mean_of(z) @ q) if config.unit_length else mean_of(z) @ q))
    if config.levels != "item":
        cosine = (unit(z) @ unit(z).T).fill_diagonal_(0)
        links = {"weighted": cosine, "unweighted": (cosine > 0).double(), "none": 0 * cosine}[
            config.bundle_links
        ]
        sides.append(level(model.bundle_level, config, rows["users"], rows["bundles"], x, links))
    scores = sum(p @ r.T for p, r in sides)  # (5)

    loss = 0
    for user, (positive, *negatives) in zip(
        inputs.users, model.compared(inputs, STEP)[0].tolist(), strict=True
    ):
        if config.loss == "softmax":
            loss = loss - (scores[user, [positive, *negatives]] / config.temperature).log_softmax(0)[0]
        for negative in negatives:
            if config.loss == "bpr":  # (6)
                loss = loss - (scores[user, positive] - scores[user, negative]).sigmoid().log() / len(
                    negatives
                )
            for p, r in sides:
                squares = torch.cat([p[user], r[positive], p[user], r[negative]]).square().sum()
                loss = loss + config.l2 * squares / len(negatives)
    return scores, loss


SWITCHES = [
    {},
    {"layers": 1},
    {"layers": 3},
    {"levels": "item"},
    {"levels": "bundle"},
    {"bundle_links": "unweighted"},
    {"bundle_links": "none"},
    {"loss": "softmax", "temperature": 2},
    {"negatives": 1},
    {"message_dropout": 0.3, "node_dropout": 0.2},
]


@pytest.mark.parametrize("form", [{}, PRINTED, {"carry": False}, {"unit_length": False}], ids=str)
@pytest.mark.parametrize("switch", SWITCHES, ids=str)
def test_scores_loss_and_gradients(form, switch):
    torch.manual_seed(0)
    base = {
        "dim": 5,
        "layers": 2,
        "message_dropout": 0.0,
        "loss": "bpr",
        "negatives": 3,
        "l2": 0.01,
        "temperature": 1,
    }
    relations = awkward_relations()
    model = Bgcn(BgcnConfig(name="bgcn", **base | form | switch), relations)
    rows = {
        name: torch.randn(spec.rows, spec.width, requires_grad=True) for name, spec in model.tables.items()
    }
    records = {"user": relations.user_bundle.row_ids(), "bundle": relations.user_bundle.indices}
    inputs = model.plan(records, STEP).inputs

    scores, expected = transcription(model, rows, inputs)
    loss = sum(term.total for term in model.losses(rows, inputs, STEP).values())
    torch.testing.assert_close(loss, expected)
    weights = [*rows.values(), *model.parameters()]
    torch.testing.assert_close(torch.autograd.grad(loss, weights), torch.autograd.grad(expected, weights))
    if "message_dropout" not in switch:
        vectors = model.export(Store(rows.get))
        torch.testing.assert_close(vectors["users"] @ vectors["bundles"].T, scores)


def test_unweighted_links_past_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr(adjacency, "MAX_EXPLICIT_PAIRS", 10)
    with pytest.raises(UserError, match="bundle_links=unweighted"):
        Bgcn(BgcnConfig(name="bgcn", bundle_links="unweighted"), awkward_relations())


def test_dropout_masks_are_fair_and_follow_from_the_step():
    dropout, ones = Dropout(0.3), torch.ones(200, 100)
    masks = np.stack([dropout(ones, Step(0, number, ""), "a").flatten() for number in range(100)])
    assert np.unique(masks) == pytest.approx([0, 1 / 0.7])
    assert masks.mean() == pytest.approx(1, abs=0.005)
    assert (masks == 0).mean(0).std() == pytest.approx((0.3 * 0.7 / 100) ** 0.5, rel=0.05)
    assert np.abs(np.corrcoef(masks) - np.eye(100)).max() < 0.05

    grown = Dropout(0.3)
    grown(torch.ones(999, 99), STEP, "b")
    assert torch.equal(grown(ones, STEP, "a"), dropout(ones, STEP, "a"))
    assert torch.equal(dropout(ones, None, "a"), ones)

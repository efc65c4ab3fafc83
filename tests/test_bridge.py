"""BRIDGE's parts against dense transcriptions of its equations."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bundlerec.graph import cooccurrence as cooccurrence_module
from bundlerec.graph.cooccurrence import cooccurrence
from bundlerec.models.base import Step
from bundlerec.models.bridge.clusters import nearest_items
from bundlerec.models.bridge.model import Bridge
from bundlerec.models.bridge.similarity import Similarity
from bundlerec.models.common.history import hide_bundles, sample_rows
from bundlerec.models.common.layers import unit_rows
from bundlerec.ranking.query import Query
from bundlerec.tensors.operations import as_tensors
from bundlerec.tensors.tables import Store
from bundlerec.training.composing import compose_config
from tests.support import awkward_relations, dense, records_of, scrambled, sparse

STEP = Step(0, 3, "training")
FORMS = {
    "default": ["model=bridge", "model.instruction_share=0.3"],
    "authors": ["experiment=bridge_authors"],
    "printed": ["experiment=bridge_paper"],
}


def prepared(form, *settings, relations=None, step=STEP):
    relations = relations or awkward_relations()
    config = compose_config([*FORMS[form], "model.dim=8", "model.dropout=0", "model.beta=0", *settings]).model
    model, rows = scrambled(Bridge, config, relations)
    return model, rows, as_tensors(model.plan(records_of(relations), step).inputs, "cpu")


def light_gcn(relations, items, layers):
    """(2) and (3)."""
    z = torch.tensor(dense(relations.user_item))
    edges = (z.T @ z + torch.eye(relations.items) > 0).to(items)
    graph = edges / torch.outer(edges.sum(1), edges.sum(1)).sqrt()
    mean = sum(torch.linalg.matrix_power(graph, n) @ items for n in range(layers + 1)) / (layers + 1)
    return mean / mean.norm(dim=1, keepdim=True), z.T @ z


def test_clustering_is_the_printed_equations():
    model, rows, inputs = prepared("printed")
    unit, counts = light_gcn(model.relations, rows["items"], 2)
    i, j, other = inputs.clusters.triples.T
    assert (
        len(i)
        and (counts[i, j] > 0).all()
        and (counts[i, other] == 0).all()
        and (i != j).all()
        and (i != other).all()
    )
    distance = 1 / (unit @ unit.T).exp()
    expected = -((1 / distance[i, j]).log() - (1 / distance[i, other]).log()).sigmoid().log().sum()
    torch.testing.assert_close(model.losses(rows, inputs, STEP)["clustering"].total, expected)
    assert torch.equal(nearest_items(unit, i, 4), distance[i].argsort(1)[:, :4])


def test_instructions_are_clusters_round_an_item_of_the_history():
    model, rows, inputs = prepared("printed")
    unit = light_gcn(model.relations, rows["items"], 2)[0]
    targets = model._targets(model.clusters.summed(rows["items"]), inputs)
    for target, context in zip(targets.tolist(), inputs.examples.context.tolist(), strict=True):
        cluster, history = [i for i in target if i >= 0], [i for i in context if i >= 0]
        assert cluster[0] in history
        assert 1 < len(cluster) < max(len(history), 3)
        assert cluster == (unit @ unit[cluster[0]]).argsort(descending=True)[: len(cluster)].tolist()


def chances_by_hand(model, rows, inputs, row, prefix):
    """The chance of each item, and last of the end token, after one row's prefix. No batching or padding."""
    network, items = model.network, rows["items"]
    bundles = network.tower and model.softmax.vectors(network.tower, rows, None, None, None)
    memory = network.encode(
        items, bundles, inputs.examples.context, items[inputs.examples.context], inputs.history
    )
    memory = memory.select(torch.tensor([row]))
    query, pointers, stop = (x[0, -1] for x in network.generator.decode(items[prefix][None], memory))
    weights = list((items @ query + network.prior).exp())
    for item, pointer in zip(memory.ids[0].tolist(), pointers, strict=True):
        weights[item] = weights[item] + (item >= 0) * pointer.exp()
    weights = torch.stack([*(w * (item not in prefix) for item, w in enumerate(weights)), stop.exp()])
    return weights / weights.sum()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("max_size", [3, 20])
def test_the_generation_loss_is_the_cross_entropy_of_each_step(form, max_size):
    model, rows, inputs = prepared(form, f"model.max_size={max_size}", "model.own_dropout=0")
    targets, expected = model._targets(model.clusters.summed(rows["items"]), inputs), 0
    for row, (padded, size) in enumerate(zip(targets.tolist(), inputs.examples.sizes.tolist(), strict=True)):
        target, steps = [item for item in padded if item >= 0], []
        for done in range(len(target)):
            wanted = target[done : done + 1] if model.config.ordered_targets else target[done:]
            steps.append(chances_by_hand(model, rows, inputs, row, target[:done])[wanted].log().mean())
        if target and size == len(target):
            steps.append(chances_by_hand(model, rows, inputs, row, target)[-1].log())
        expected = expected - sum(steps) / max(len(steps), 1)
    loss = model.losses(rows, inputs, STEP)["generation"].total
    torch.testing.assert_close(loss, expected * model.config.generation_weight)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, rows["items"]) for x in (loss, expected * model.config.generation_weight)),
        rtol=1e-3,
        atol=1e-4,
    )


def test_the_relaxed_ranking_loss():
    model, rows, inputs = prepared("authors")
    unit, size, expected = light_gcn(model.relations, rows["items"], 2)[0], model.network.usual_size, 0
    for row in inputs.examples.comparable.nonzero()[:, 0]:
        first, scores = chances_by_hand(model, rows, inputs, row, [])[:-1], []
        for ids in inputs.examples.compared[row].chunk(2):
            shared = (1 - (1 - first[ids[ids >= 0]]) ** size).sum()
            cosine = torch.cosine_similarity(first @ unit, unit[ids[ids >= 0]].sum(0), 0)
            scores.append(0.6 * shared / (size + (ids >= 0).sum() - shared) + 0.4 * cosine)
        expected = expected - (scores[0] - scores[1]).sigmoid().log()
    torch.testing.assert_close(model.losses(rows, inputs, STEP)["ranking"].total, expected)


@pytest.mark.parametrize("form", FORMS)
def test_each_of_the_three_losses_has_a_gradient(form):
    model, rows, inputs = prepared(form)
    losses, generator = model.losses(rows, inputs, STEP), model.network.generator
    assert list(losses) == ["clustering", "generation", "ranking"]
    for name, loss in losses.items():
        blocks = [] if name == "clustering" else [generator.encoder[0], generator.decoder[0]]
        weights = [rows["items"], *(block.attention.key_value.weight for block in blocks)]
        for gradient in torch.autograd.grad(loss.total, weights, retain_graph=True):
            assert gradient.isfinite().all() and gradient.abs().max() > 1e-6


def test_a_sampled_softmax_approaches_the_full_one(shop):
    def loss(*settings):
        model, rows, inputs = prepared("default", *settings, relations=shop.interactions)
        return model.losses(rows, inputs, STEP)["generation"].total.item(), len(inputs.sample.ids)

    (full, every), (sampled, some) = (
        loss("model.softmax=full"),
        loss("model.softmax=sampled", "model.softmax_samples=150"),
    )
    assert some < 150 < every
    assert sampled == pytest.approx(full, rel=0.01)
    assert loss("model.beta=1")[0] > full


def test_jaccard_and_cosine():
    relations, rng = awkward_relations(), np.random.default_rng(0)
    unit, sets = unit_rows(torch.tensor(rng.normal(size=(12, 5))).float()), rng.random((6, 12)) < 0.3
    scores = Similarity(relations, unit, alpha=0.7)(sparse(sets))
    for row, made in enumerate(sets):
        for bundle, held in enumerate(dense(relations.bundle_item) > 0):
            cosine = torch.cosine_similarity(unit[made].sum(0), unit[held].sum(0), 0).item()
            jaccard = (made & held).sum() / max((made | held).sum(), 1)
            assert scores[row, bundle].item() == pytest.approx(0.7 * jaccard + 0.3 * cosine, abs=1e-6)


def test_the_encoder_ignores_order_and_padding():
    model, rows, _ = prepared("default")
    generator, items = model.network.generator, rows["items"]

    def propose(ids):
        memory = generator.encode(torch.tensor([ids]), items[ids][None], items[:1])
        return generator.decode(items[[2, 5]][None], memory).query

    torch.testing.assert_close(propose([3, 7, 9]), propose([9, 3, 7, -1, -1]))
    assert not torch.allclose(propose([3, 7, 9]), propose([3, 7, 8]))


def test_ranking_by_similarity_goes_through_the_generator():
    model, rows, _ = prepared("authors")
    query = Query.for_users(np.arange(1, 9), model.relations)

    def scores():
        with torch.no_grad():
            return Bridge.scorer(model.config, model.relations, model.export(Store(rows.get))).scores(query)

    before = scores()
    model.network.generator.stop_offsets.data -= 10
    assert not torch.allclose(before, scores())


@given(st.integers(0, 99), st.integers(1, 12))
def test_cooccurrence_keeps_the_strongest_neighbours(seed, limit):
    z = dense(awkward_relations(seed).user_item)
    counts = z.T @ z * (1 - np.eye(12))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cooccurrence_module, "PATHS_PER_CHUNK", 20)
        kept = dense(cooccurrence(awkward_relations(seed), limit)) > 0
    for row, chosen in zip(counts, kept, strict=True):
        assert sorted(row[chosen]) == sorted(row[row > 0])[-limit:]


def test_a_long_history_is_sampled_evenly():
    sampled = sample_rows(sparse(np.ones((2000, 100))), 10, np.arange(2000), "context")
    assert all(len(set(row)) == 10 for row in sampled)
    assert 150 < np.bincount(sampled.ravel()).min() <= np.bincount(sampled.ravel()).max() < 260


@given(st.integers(0, 99))
def test_a_hidden_bundle_takes_its_items_unless_a_seen_one_holds_them(seed):
    relations = awkward_relations(seed)
    x, y, z = map(dense, (relations.user_bundle, relations.user_item, relations.bundle_item))
    seen, hidden = hide_bundles(records_of(relations), relations, STEP, 0.5, with_items=1)
    assert (dense(seen.bundles) + dense(hidden) == x).all()
    assert (dense(seen.items) == y * ((dense(hidden) @ z == 0) | (dense(seen.bundles) @ z > 0))).all()

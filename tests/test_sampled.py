"""The sampled path against the whole-graph path, which the other tests hold to the equations."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import bundlerec
from bundlerec.data.generated import ShopShape, generate_shop
from bundlerec.data.shards import select
from bundlerec.graph import adjacency
from bundlerec.graph import cooccurrence as cooccurrence_module
from bundlerec.graph.sampling import Fanout, renumbered
from bundlerec.models import MODELS
from bundlerec.models.base import Step
from bundlerec.models.common import scale
from bundlerec.parallel import store
from bundlerec.parallel.layout import Layout
from bundlerec.parallel.world import World
from bundlerec.tensors.operations import as_tensors, rows_at
from bundlerec.tensors.tables import Store
from bundlerec.training.composing import compose_config
from bundlerec.training.learner import Learner
from tests.support import SAMPLED, awkward_relations, dense, for_heads, records_of, scrambled

STEP = Step(0, 3, "hard")
ALONE = World(torch.device("cpu"))
EXACT = {"fanout": "null", "bundle_samples": "null", "message_dropout": 0, "own_dropout": 0, "dropout": 0}
FORMS = [
    *([name] for name in SAMPLED),
    ["bgcn", "model.layers=2", "model.normalisation=mean", "model.carry=false", "model.l2=0.01"],
    ["bgcn", "model.layers=3", "model.bundle_links=unweighted", "model.unit_length=false"],
    ["bgcn", "model.levels=bundle"],
    ["bgcn", "model.levels=item"],
    ["bridge", "model.instruction_share=0.5", "model.graph_layers=2", "model.overlap=false"],
]


def batch_for(model, rows):
    relations = model.relations
    pairs = {"user": relations.user_bundle.row_ids(), "bundle": relations.user_bundle.indices}
    return select(pairs if model.stream == "pairs" else records_of(relations), rows)


def built(name, relations, *settings):
    return scrambled(
        MODELS[name], compose_config([f"model={name}", "model.dim=8", *settings]).model, relations
    )


def losses_of(model, tables, batch, step=STEP):
    plan = as_tensors(model.plan(batch, step), "cpu")
    rows = {name: rows_at(tables[name], ids) for name, ids in plan.rows.items()}
    return {name: loss.total for name, loss in model.losses(rows, plan.inputs, step).items()}


@pytest.mark.parametrize("form", FORMS, ids=" ".join)
@pytest.mark.parametrize("awkward", [False, True])
def test_with_unlimited_fanout_it_equals_the_whole_graph(shop, form, awkward):
    name, *settings = form
    relations, results = awkward_relations() if awkward else shop.interactions, []
    for graph in ("whole", "sampled"):
        model, tables = built(name, relations, f"model.graph={graph}", *settings, *for_heads(name, EXACT))
        assert model.sampled == (graph == "sampled")
        losses = losses_of(model, tables, batch_for(model, slice(0, 7)))
        gradients = torch.autograd.grad(sum(losses.values()), [*tables.values(), *model.parameters()])
        with torch.no_grad():
            results.append((losses, gradients, model.export(Store(tables.get))))
    torch.testing.assert_close(*results, rtol=1e-3, atol=2e-4)


def with_sampled_negatives(name, relations, samples):
    model, tables = built(
        name, relations, "model.graph=sampled", *for_heads(name, EXACT | {"bundle_samples": samples})
    )
    batch = batch_for(model, slice(0, 200))
    losses = [sum(losses_of(model, tables, batch, Step(0, n, "")).values()).item() for n in range(8)]
    return np.mean(losses), model, tables, batch


def test_pooleds_sampled_softmax_approaches_the_full_one(shop):
    sampled, full = (
        with_sampled_negatives("pooled", shop.interactions, samples)[0] for samples in (60, "null")
    )
    assert sampled != full and sampled == pytest.approx(full, rel=0.03)


def test_bgcns_shared_negatives_approach_a_full_softmax_of_its_exported_scores(shop):
    sampled, model, tables, batch = with_sampled_negatives("bgcn", shop.interactions, 60)
    with torch.no_grad():
        vectors = model.export(Store(tables.get))
    logits = vectors["users"][batch["user"]] @ vectors["bundles"].T / model.config.temperature
    positives = logits[np.arange(200), batch["bundle"]]
    others = logits - 1e9 * torch.tensor(dense(shop.interactions.user_bundle)[batch["user"]])
    assert sampled == pytest.approx(
        (others.logsumexp(1).logaddexp(positives) - positives).sum().item(), rel=0.03
    )


@given(st.integers(0, 99), st.integers(1, 5))
def test_sampled_neighbours_are_distinct_members(seed, limit):
    relation, rows = awkward_relations(seed).user_item, np.array([-1, *range(9)])
    kept, stands_for = Fanout(limit, seed).neighbours(relation, rows)
    assert (dense(kept) <= dense(relation[rows])).all()
    assert (dense(kept).sum(1) == np.minimum(relation.lengths_of(rows), limit)).all()
    assert kept.lengths * stands_for == pytest.approx(relation.lengths_of(rows))


def test_a_sampled_block_is_unbiased():
    graph = adjacency.bundle_level(awkward_relations(), "symmetric", "weighted")
    nodes, identity = np.arange(len(graph)), torch.eye(len(graph)).tensor_split(graph.cuts)
    mean = sum(torch.cat(graph.block(nodes, Fanout(2, key))[1](identity)) for key in range(600)) / 600
    torch.testing.assert_close(mean, torch.cat(graph.whole()(identity)), rtol=0, atol=0.03)


@given(st.lists(st.integers(-1, 2**31 - 1)), st.lists(st.integers(-1, 5)))
def test_renumbering_names_the_same_ids(first, second):
    ids, places = renumbered(first=np.array(first, int), second=np.array(second, int))
    assert ids.tolist() == sorted({*first, *second} - {-1})
    assert [np.append(ids, -1)[part].tolist() for part in places.values()] == [first, second]


def test_walked_neighbours_share_a_user(shop, monkeypatch):
    monkeypatch.setattr(cooccurrence_module, "MAX_COUNTED_PATHS", 0)
    z, kept = (
        dense(shop.interactions.user_item),
        dense(cooccurrence_module.cooccurrence(shop.interactions, 5)) > 0,
    )
    counts = z.T @ z * (1 - np.eye(len(kept)))
    assert counts[kept].min() > 0 and 3 < kept.sum(1).mean() <= 5
    assert counts[kept].mean() > 1.3 * counts[counts > 0].mean()


def test_an_instruction_is_the_nearest_of_its_anchors_surroundings(shop):
    model, tables = built("bridge", shop.interactions, "model.graph=sampled", "model.instruction_share=1")
    inputs = as_tensors(model.plan(batch_for(model, slice(0, 20)), STEP).inputs, "cpu")
    summed = model.clusters.summed(
        tables["items"][inputs.item_ids][inputs.clusters.senders], inputs.clusters.blocks
    )
    rows = zip(
        inputs.examples.surroundings.tolist(),
        inputs.clusters.surroundings,
        inputs.examples.sizes,
        strict=True,
    )
    for target, (near, places, size) in zip(model._targets(summed, inputs).tolist(), rows, strict=True):
        likeness = torch.cosine_similarity(summed[places[places >= 0]], summed[places[:1]])
        assert [i for i in target if i >= 0] == [near[n] for n in likeness.argsort(descending=True)[:size]]


class LargestMatrix(TorchDispatchMode):
    rows = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        made = not function.is_view and not function._schema.is_mutable
        if made and isinstance(result, torch.Tensor) and result.dim() == 2 and min(result.shape) > 1:
            self.rows = max(self.rows, *result.shape)
        return result


@pytest.mark.parametrize("name", SAMPLED)
def test_neither_a_step_nor_an_export_makes_a_matrix_as_long_as_a_table(name, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "ROWS_PER_CHUNK", 2000)
    relations = generate_shop(ShopShape(9000, 9000, 9000, 20_000, 30_000, 3)).interactions
    settings = [
        f"model={name}",
        "model.graph=sampled",
        "model.dim=8",
        *for_heads(name, {"bundle_samples": 9}),
    ]
    learner = Learner(compose_config(settings).model, relations, Layout().resolved(), 0, ALONE)
    before = {piece.name: piece.tensor.clone() for piece in learner.weights() if piece.rows}
    plan = learner.prepare(batch_for(learner.model, slice(0, 8)), STEP)
    with LargestMatrix() as largest:
        learner.step(plan, STEP)
        exported, _ = learner.export(relations, tmp_path / "scratch")
    assert 0 < largest.rows < 9000

    for table, ids in plan.rows.items():
        changed = (learner.tables.read(table, None) != before[f"tables/{table}/weight"]).any(1)
        assert changed.nonzero()[:, 0].tolist() == ids.on_host().tolist()
    with torch.no_grad():
        torch.testing.assert_close(
            exported, learner.model.export(Store(lambda t: learner.tables.read(t, None)))
        )


def test_a_large_shop_is_sampled_unasked_and_validated_on_a_fixed_sample(shop, data, tmp_path, monkeypatch):
    monkeypatch.setattr(scale, "MAX_WHOLE_IDS", 100)
    settings = {"model": "bgcn", "epochs": 2, "epoch_steps": 3, "valid_users": 40, "test_users": 40}
    metrics = bundlerec.train(data=data, out=tmp_path, **settings)
    assert metrics["users"] == {"valid": 40, "test": 40}
    assert metrics["valid"].items() <= metrics["curve"][metrics["best_epoch"] - 1].items()
    assert max(tmp_path.glob("checkpoints/*")).name.endswith("06")
    assert (tmp_path / "model/users.rows.safetensors").exists() and not (tmp_path / ".scratch").exists()
    assert bundlerec.load(tmp_path).scorer.vectors("bundle").shape[1] == 384  # without the prior
    assert bundlerec.evaluate(tmp_path, test_users=40)["test"] == metrics["test"]


@pytest.mark.parametrize("graph", ["whole", "sampled"])
@pytest.mark.parametrize("name", SAMPLED)
def test_bf16_stays_close_to_fp32(shop, name, graph):
    config, curves = compose_config([f"model={name}", f"model.graph={graph}"]).model, []
    for precision in ("fp32", "bf16"):
        learner = Learner(config, shop.interactions, Layout(precision=precision).resolved(), 0, ALONE)
        steps = [replace(STEP, number=number) for number in range(4)]
        batch = batch_for(learner.model, slice(0, 30))
        curves.append([learner.step(learner.prepare(batch, step), step).read() for step in steps])
        assert {piece.tensor.dtype for piece in learner.shards()} == {torch.float32}
    assert curves[0] != curves[1]
    torch.testing.assert_close(*curves, rtol=0.03, atol=0.003)


@pytest.mark.parametrize("optimizer", ["adam", "adagrad"])
@pytest.mark.parametrize("graph", ["whole", "sampled"])
@pytest.mark.parametrize("name", SAMPLED)
def test_accumulation_equals_one_large_batch(shop, name, graph, optimizer, float64):
    quiet = for_heads(name, {"message_dropout": 0, "own_dropout": 0, "dropout": 0, "fanout": 3})
    settings = [f"model={name}", f"model.graph={graph}", f"model.table_optimizer={optimizer}", "model.dim=8"]
    config, results = compose_config([*settings, *quiet]).model, []
    for parts in (1, 3):
        learner = Learner(config, shop.interactions, Layout(accumulate=parts).resolved(), 0, ALONE)
        losses = []
        for number, size in enumerate([40, 2, 25]):
            step, batch = replace(STEP, number=number), batch_for(learner.model, slice(number, number + size))
            losses.append(learner.step(learner.prepare(batch, step), step).read())
        results.append((losses, [piece.tensor for piece in learner.shards()]))
    torch.testing.assert_close(*results, rtol=1e-8, atol=1e-9)


def test_weight_decay_shrinks_on_large_data_and_the_optimizer_follows_the_graph():
    config = compose_config(["model=pooled", "model.weight_decay=0.01"]).model
    small, large = config.settled(49_000, sampled=False), config.settled(5_000_000, sampled=True)
    assert (small.weight_decay, small.dense_weight_decay, small.table_optimizer) == (0.01, 0.01, "adam")
    assert (large.weight_decay, large.dense_weight_decay) == pytest.approx((1e-4, 1e-4))
    assert large.table_optimizer == "adagrad"

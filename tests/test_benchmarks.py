import torch

from benchmarks.usual_bgcn import UsualBgcn
from bundlerec.models.base import Step
from bundlerec.models.bgcn import Bgcn
from bundlerec.training.config import compose_config


def test_the_baseline_computes_the_same_model(shop):
    config = compose_config(["experiment=bgcn_authors", "model.message_dropout=0", "model.l2=0.01"]).model
    usual, ours = UsualBgcn(shop.relations, config), Bgcn(config, shop.relations)
    ours.item_level.layers, ours.bundle_level.layers = usual.item_layers, usual.bundle_layers
    rows = {"users": usual.users, "items": usual.items, "bundles": usual.bundles}
    torch.testing.assert_close(ours.vectors(rows), usual())

    sales, step = shop.relations.user_bundle, Step(0, 0, "uniform")
    plan = ours.plan({"user": sales.row_ids(), "bundle": sales.indices}, step)
    inputs = {name: torch.as_tensor(array) for name, array in plan.inputs.items()}
    loss = sum(total / terms for total, terms in ours.losses(rows, inputs, step).values())
    torch.testing.assert_close(loss, usual.loss(inputs["users"], *inputs["bundles"].T))

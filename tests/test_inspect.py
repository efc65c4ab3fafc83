from dataclasses import replace

import pytest

import bundlerec
from bundlerec.data.dataset import write_dataset
from bundlerec.data.interactions import Interactions
from bundlerec.data.opening import open_dataset
from tests.support import dense, public_data


@pytest.fixture(scope="module")
def leaky(shop, tmp_path_factory):
    """A shop that logs the sale of a bundle as sales of its items."""
    train, contents = shop.interactions.user_bundle, shop.interactions.bundle_item
    items = (train | shop.held_out["valid"] | shop.held_out["test"]) @ contents
    return write_dataset(
        replace(shop, interactions=Interactions.build(train, items, contents)),
        tmp_path_factory.mktemp("leaky") / "data",
    )


@pytest.mark.parametrize("item_history", ["published", "rebuilt"])
def test_the_leak_equals_a_dense_count(leaky, item_history):
    shop = open_dataset(str(leaky), item_history).dataset
    x, y, z = map(
        dense, (shop.interactions.user_bundle, shop.interactions.user_item, shop.interactions.bundle_item)
    )
    held_out, covered = sum(map(dense, shop.held_out.values())), y @ z.T == z.sum(1)
    leak = bundlerec.inspect(leaky, item_history)["leak"]
    assert leak["share"] == pytest.approx((held_out * covered).sum() / held_out.sum())
    assert leak["chance"] == pytest.approx(
        held_out.sum(1) @ ((covered * (1 - x)).sum(1) / (1 - x).sum(1)) / held_out.sum()
    )
    unexplained = held_out * covered * ((x @ z > 0) @ z.T < z.sum(1))
    assert leak["unexplained"] == pytest.approx(unexplained.sum() / held_out.sum())
    assert leak["leaks"] == (item_history == "published")
    assert (y == (x @ z > 0)).all() == (item_history == "rebuilt")


def test_sizes_and_cold_shares(data, shop):
    found, x, test = (
        bundlerec.inspect(data),
        dense(shop.interactions.user_bundle),
        dense(shop.held_out["test"]),
    )
    assert (found["users"], found["bundles"], found["items"]) == (301, 97, 203)
    assert found["relations"]["train"] == pytest.approx(
        {"pairs": x.sum(), "per_row": x.sum(1).mean(), "density": x.mean()}
    )
    assert found["support"]["test"]["bundles_seen"] == (test.any(0) & x.any(0)).sum()
    assert not found["leak"]["leaks"]


def test_every_verb_that_prints_metrics_labels_a_leak(cli, leaky, tmp_path):
    for history, labelled in {"published": True, "rebuilt": False}.items():
        data, out = [f"data={leaky}", f"item_history={history}"], tmp_path / history
        for words in (
            ["inspect", *data],
            ["train", "model=overlap", *data, f"out={out}"],
            ["evaluate", f"run={out}"],
            ["train", "--multirun", "model=overlap", "seed=0,1", *data, f"out={out}s"],
            ["compare", f"runs={out}s"],
        ):
            status, printed, _ = cli(*words)
            assert (status, "LEAKED" in printed) == (0, labelled)


@pytest.mark.parametrize(
    ("name", "overlap"),
    [("clothing", [0.8534, 0.354]), ("electronic", [0.8406, 0.382]), ("food", [0.8365, 0.447])],
)
def test_the_amazon_sets_leak_until_they_are_rebuilt(name, overlap):
    both = [bundlerec.inspect(public_data(name), history) for history in ("published", "rebuilt")]
    assert both[0]["leak"]["share"] == 1
    assert [found["leak"]["leaks"] for found in both] == [True, False]
    # From a separate measurement with other tie-breaks.
    assert [found["baselines"]["overlap"]["test"]["recall@1"] for found in both] == pytest.approx(
        overlap, abs=0.025
    )

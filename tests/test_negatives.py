import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare

from bundlerec.data.interactions import Interactions
from bundlerec.models.base import Step
from bundlerec.models.common.negatives import WALK_ATTEMPTS, Draws, NegativeSampler, draw_negatives
from bundlerec.randomness import uniform, uniform_on_device
from tests.support import awkward_relations, dense, sparse

STEP = Step(seed=1, number=7, phase="hard")
DRAWS = 20_000


def brute_force(relations, user, positive, hard, share):
    lacks, contents = 1 - dense(relations.user_bundle)[user], dense(relations.bundle_item)
    uniform = lacks / lacks.sum()

    def walk(items):
        overlap = contents @ items
        if not (overlap * lacks).any():
            return uniform
        gives_up = (1 - overlap @ lacks / overlap.sum()) ** WALK_ATTEMPTS
        return (1 - gives_up) * overlap * lacks / (overlap @ lacks) + gives_up * uniform

    by_item, by_bundle = walk(dense(relations.user_item)[user]), walk(contents[positive])
    harder = {"none": uniform, "item": by_item, "bundle": by_bundle, "both": (by_item + by_bundle) / 2}[hard]
    return share * harder + (1 - share) * uniform


@pytest.mark.parametrize("hard", ["none", "item", "bundle", "both"])
@pytest.mark.parametrize("share", [0.8, 1.0])
def test_draws_match_brute_force(hard, share):
    relations = awkward_relations()
    users, positives = relations.user_bundle.row_ids(), relations.user_bundle.indices
    drawn = draw_negatives(relations, users, positives, STEP, Draws(DRAWS, hard, share))
    for user, positive, negatives in zip(users, positives, drawn, strict=True):
        expected = DRAWS * brute_force(relations, user, positive, hard, share)
        counts = np.bincount(negatives, minlength=relations.bundles)
        assert not counts[expected == 0].any()
        assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-4


def test_a_pair_gets_the_same_negatives_in_any_batch_and_others_at_another_step():
    relations = awkward_relations()
    users, positives = relations.user_bundle.row_ids(), relations.user_bundle.indices

    def draw(rows, step=STEP):
        return draw_negatives(relations, users[rows], positives[rows], step, Draws(5, "both", 0.8))

    assert (draw(slice(None))[[9, 2]] == draw([9, 2])).all()
    assert (draw(slice(None)) != draw(slice(None), Step(1, 8, "hard"))).mean() > 0.5
    assert draw(slice(0)).shape == (0, 5)


def test_a_user_with_every_bundle_has_no_negative():
    everything = sparse(np.ones((2, 2)))
    relations = Interactions.build(everything, everything, everything)
    assert (draw_negatives(relations, np.array([0]), np.array([1]), STEP, Draws(4, "both", 0.8)) == -1).all()


@pytest.mark.parametrize("on_cpu", [True, False], ids=["only the hard slots walk", "all slots walk"])
@pytest.mark.parametrize("seed", range(5))
def test_the_sampler_on_a_device_draws_what_the_host_does(monkeypatch, on_cpu, seed):
    relations, draws = awkward_relations(seed), Draws(50, "both", 0.6)
    pairs = relations.user_bundle.row_ids(), relations.user_bundle.indices.astype(np.int64)
    expected = draw_negatives(relations, *pairs, STEP, draws)
    monkeypatch.setattr(torch.Tensor, "is_cpu", on_cpu)
    sampler = NegativeSampler.for_all(relations, torch.device("cpu"))
    assert (sampler.draw(*map(torch.tensor, pairs), STEP, draws).numpy() == expected).all()


def split_mix(*words):
    state = 0
    for word in words:
        state = (state + word + 0x9E3779B97F4A7C15) % 2**64
        state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        state = (state ^ state >> 27) * 0x94D049BB133111EB % 2**64
        state ^= state >> 31
    return (state >> 11) / 2**53


@given(
    st.integers(0, 2**64 - 1), st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1), st.integers(0, 2**32)
)
def test_host_and_device_numbers_are_split_mix(seed, ids, last):
    expected = [split_mix(seed, word, last) for word in ids]
    assert uniform(seed, np.array(ids), last).tolist() == expected
    assert uniform_on_device(seed, torch.tensor(ids), last).tolist() == expected

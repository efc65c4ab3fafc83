import numpy as np
import pytest
from scipy.stats import chisquare

from bundlerec.data.relations import Relations
from bundlerec.models.base import Step
from bundlerec.models.negatives import WALK_ATTEMPTS, draw_negatives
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
    drawn = draw_negatives(relations, users, positives, DRAWS, STEP, hard, share)
    for user, positive, negatives in zip(users, positives, drawn, strict=True):
        expected = DRAWS * brute_force(relations, user, positive, hard, share)
        counts = np.bincount(negatives, minlength=relations.bundles)
        assert not counts[expected == 0].any()
        assert chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-4


def test_a_pair_gets_the_same_negatives_in_any_batch_and_others_at_another_step():
    relations = awkward_relations()
    users, positives = relations.user_bundle.row_ids(), relations.user_bundle.indices

    def draw(rows, step=STEP):
        return draw_negatives(relations, users[rows], positives[rows], 5, step, "both", 0.8)

    assert (draw(slice(None))[[9, 2]] == draw([9, 2])).all()
    assert (draw(slice(None)) != draw(slice(None), Step(1, 8, "hard"))).mean() > 0.5
    assert draw(slice(0)).shape == (0, 5)


def test_a_user_with_every_bundle_has_no_negative():
    everything = sparse(np.ones((2, 2)))
    relations = Relations.build(everything, everything, everything)
    assert (draw_negatives(relations, np.array([0]), np.array([1]), 4, STEP, "both", 0.8) == -1).all()

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bundlerec.data.csr import Csr
from bundlerec.models.bridge.decoding import Decoder
from bundlerec.models.bridge.generator import Generator, GeneratorSettings
from bundlerec.ranking.scorer import Constraints
from tests.support import sparse

ITEMS, HISTORIES = 9, 4
CONTEXT = torch.tensor([[1, 4, 7], [0, -1, -1], [-1, -1, -1], [8, 2, -1]])
NONE_BANNED = Csr.empty(HISTORIES, ITEMS)


@pytest.fixture(scope="module")
def parts():
    torch.manual_seed(0)
    generator = (
        Generator(GeneratorSettings(depth=2, max_size=5), 8, np.arange(9)).double().requires_grad_(False)
    )
    for name, weight in generator.named_parameters():
        weight.normal_(std=0.01 if name in ("scalars", "stop_offsets") else 0.4)
    generator.stop_offsets += 0.035
    items = torch.randn(ITEMS, 8).double()
    return (
        generator,
        items,
        torch.randn(ITEMS).double(),
        generator.encode(CONTEXT, items[CONTEXT], items[:HISTORIES]),
    )


def search(parts, constraints, cached=True, keys=None):
    found = Decoder(*parts[:3], cached).search(
        parts[3], constraints, np.arange(HISTORIES) if keys is None else keys
    )
    return [
        [[item for item in bundle if item >= 0] for bundle in bundles if bundle[0] >= 0]
        for bundles in found.tolist()
    ]


def next_chances(parts, row, prefix):
    """Of each item given that the bundle goes on, and of its ending."""
    generator, items, prior, memory = parts
    query, pointers, stop = (
        x[0, -1] for x in generator.decode(items[prefix][None], memory.select(torch.tensor([row])))
    )
    weights = (items @ query + prior).exp()
    weights[CONTEXT[row][CONTEXT[row] >= 0]] += pointers[CONTEXT[row] >= 0].exp()
    weights[prefix] = 0
    return weights / weights.sum(), stop.exp() / (stop.exp() + weights.sum())


@st.composite
def any_wishes(draw):
    include = tuple(draw(st.lists(st.integers(0, ITEMS - 1), unique=True, max_size=2)))
    banned = np.random.default_rng(draw(st.integers(0, 99))).random((HISTORIES, ITEMS)) < draw(
        st.floats(0, 0.7)
    )
    banned[:, include] = False
    size = draw(st.none() | st.integers(len(include) + 1, 7))
    return Constraints(sparse(banned), include, size, draw(st.integers(1, 5)), draw(st.booleans()))


@given(any_wishes())
def test_cached_decoding_equals_uncached_decoding(parts, constraints):
    assert search(parts, constraints) == search(parts, constraints, cached=False)


@given(any_wishes())
def test_bundles_are_different_sets_that_meet_the_constraints(parts, constraints):
    for row, bundles in enumerate(search(parts, constraints)):
        banned = set(constraints.banned[np.array([row])].indices)
        assert len({frozenset(bundle) for bundle in bundles}) == len(bundles) <= constraints.count
        assert bool(bundles) == (ITEMS - len(banned) >= (constraints.size or 1))
        for bundle in bundles:
            assert len(set(bundle)) == len(bundle) == (constraints.size or len(bundle))
            assert set(constraints.include) <= set(bundle)
            assert not banned & set(bundle)


def test_greedy_decoding_by_hand(parts):
    found = search(parts, Constraints(NONE_BANNED))
    for row in range(HISTORIES):
        bundle, going_on = [], 1
        while len(bundle) < 5:
            items, end = next_chances(parts, row, bundle)
            going_on *= 1 - end * (len(bundle) >= 2)
            if going_on < 0.5:
                break
            bundle.append(items.argmax().item())
        assert found[row] == [bundle]
    assert min(len(bundles[0]) for bundles in found) < 5


def test_beam_search_by_hand(parts):
    for row, found in enumerate(search(parts, Constraints(NONE_BANNED, size=4, count=3))):
        beam = [(1.0, [])]
        for _ in range(4):
            longer = [
                (chance * p, [*bundle, item])
                for chance, bundle in beam
                for item, p in enumerate(next_chances(parts, row, bundle)[0].tolist())
            ]
            best_order = {frozenset(bundle): (chance, bundle) for chance, bundle in sorted(longer)}
            beam = sorted(best_order.values(), reverse=True)[:3]
        assert found == [bundle for _, bundle in beam]


def test_sampling_follows_the_models_chances(parts):
    copies = (*parts[:3], parts[3].select(torch.zeros(4000, dtype=torch.long)))
    found = search(copies, Constraints(Csr.empty(4000, ITEMS), size=1, sample=True), keys=np.arange(4000))
    assert np.bincount(np.ravel(found), minlength=ITEMS) / 4000 == pytest.approx(
        next_chances(parts, 0, [])[0].numpy(), abs=0.025
    )

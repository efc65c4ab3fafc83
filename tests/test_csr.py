import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from bundlerec.data.csr import Csr
from bundlerec.models.common.negatives import draw_non_members
from tests.support import dense, sparse

matrices = arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=20))


@given(matrices)
def test_membership(matrix):
    rows, columns = np.arange(-1, len(matrix)), np.arange(-1, matrix.shape[1])
    assert (sparse(matrix).contains(rows[:, None], columns) == np.pad(matrix, (1, 0))).all()


@given(matrices)
def test_evenly_spaced_draws_reach_each_missing_column_once(matrix):
    for row, present in enumerate(matrix):
        missing = np.flatnonzero(~present).tolist() or [-1]
        chances = (np.arange(len(missing)) + 0.5) / len(missing)
        assert draw_non_members(sparse(matrix)[np.full(len(missing), row)], chances).tolist() == missing


@given(matrices, st.data())
def test_algebra(matrix, data):
    other = data.draw(arrays(bool, matrix.shape))
    rows = np.array(data.draw(st.lists(st.integers(0, len(matrix) - 1))), int)
    assert (dense(sparse(matrix)[rows]) == matrix[rows]).all()
    assert (dense(sparse(matrix) | sparse(other)) == matrix | other).all()
    assert (dense(sparse(matrix) @ sparse(other).transposed()) == matrix @ other.T).all()
    assert (sparse(matrix).within(sparse(other)) == other[matrix]).all()
    assert (dense(Csr.stack([sparse(matrix), sparse(other)])) == np.vstack([matrix, other])).all()


def test_a_pair_repeated_256_times_is_kept_once():
    assert Csr.from_pairs(np.zeros(256, int), np.ones(256, int), (1, 2)).indices.tolist() == [1]


@given(st.integers(26, 30), st.integers(1, 40))
def test_sets_whose_keys_just_fit_32_bits_or_just_do_not(bits, rows):
    last, every_row = 2**bits - 2, np.arange(rows)
    low, high = (Csr.from_pairs(every_row, np.full(rows, column), (rows, last + 1)) for column in (0, last))
    both = high | low
    assert (both.indptr.tolist(), both.indices.tolist()) == (
        list(range(0, 2 * rows + 1, 2)),
        [0, last] * rows,
    )
    assert both.within(high).tolist() == [False, True] * rows

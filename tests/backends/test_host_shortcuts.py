"""The host's quick forms of two primitives, against sorting and exact lengths."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from gpupca.backends import HOST
from gpupca.backends.base import unit_vectors


@pytest.mark.parametrize(("width", "count"), [(30, 10), (641, 10), (5003, 1), (5003, 40)])
@pytest.mark.parametrize("kind", ["random", "tied", "rising", "falling", "with NaN"])
def test_the_smallest_entries_are_those_of_a_sort(width, count, kind):
    block = np.random.default_rng(0).normal(size=(7, width))
    block = {
        "random": block,
        "tied": block.round(),
        "rising": np.sort(block),
        "falling": -np.sort(block),
        "with NaN": np.where(block > 1, np.nan, block),
    }[kind]
    found = HOST.smallest(block, count)
    assert all(len(set(row)) == count for row in found)
    assert_array_equal(np.sort(np.take_along_axis(block, found, 1)), np.sort(block)[:, :count])


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("power", [0, 0.52, 0.9, -0.9, np.inf])
def test_unit_vectors_beside_one_of_any_size(axis, dtype, power):
    scale, rtol = float(np.finfo(dtype).tiny) ** power, 4 * np.finfo(dtype).eps
    rows = (np.random.default_rng(0).normal(size=(3, 5)) * [[1], [scale], [1]]).astype(dtype)
    expected = np.array([math.hypot(*row) for row in rows])
    unit, lengths = unit_vectors(np, rows if axis else rows.T, axis)
    assert unit.dtype == lengths.dtype == dtype
    assert_allclose(lengths, expected, rtol)
    assert_allclose((unit if axis else unit.T) * expected[:, None], rows, rtol)

import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from gpupca.estimators.sample import Sample
from gpupca.select import by_cross_validation, by_recall

ROWS = np.arange(3000.0).reshape(1000, 3)


def test_a_sample_is_distinct_rows_from_all_over():
    rows = Sample.of(ROWS, 200, 0).rows
    numbers = (rows[:, 0] // 3).astype(int)
    np.testing.assert_array_equal(rows, ROWS[numbers])
    assert len(set(numbers)) == 200
    assert np.bincount(numbers // 250).min() > 30
    assert not np.array_equal(rows, Sample.of(ROWS, 200, 1).rows)


@pytest.mark.parametrize(
    "container",
    [
        lambda: ROWS.reshape(10, 100, 3),
        lambda: ROWS.astype(int),
        lambda: scipy.sparse.csr_array(ROWS),
        lambda: iter(np.array_split(ROWS, 77)),
        lambda: pytest.importorskip("pandas").DataFrame(ROWS),
        lambda: pytest.importorskip("polars").DataFrame(ROWS),
        lambda: pytest.importorskip("dask.array").from_array(ROWS, (300, 2)),
        lambda: pytest.importorskip("torch").tensor(ROWS, requires_grad=True),
    ],
)
def test_every_container_gives_the_same_sample(container):
    np.testing.assert_array_equal(Sample.of(container(), 50, 0).rows, Sample.of(ROWS, 50, 0).rows)


@pytest.mark.parametrize("rule", [by_cross_validation, lambda X, **o: by_recall(X, 0.1, **o)])
def test_memory_does_not_follow_the_rows(rule):
    base = np.random.default_rng(0).standard_normal((5000, 16)) * np.geomspace(1, 0.1, 16)
    X = np.broadcast_to(base, (2000, 5000, 16))  # A copy would take 1.3 GB.
    tracemalloc.start()
    try:
        rule(X, max_rows=300)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


def test_refusals_name_the_place_in_the_input():
    X = ROWS.copy()
    X[700, 1] = np.nan
    with pytest.raises(ValueError, match="NaN at row 700, column 1"):
        by_cross_validation(X)
    with pytest.raises(ValueError, match="batch 1 has 2 features"):
        by_cross_validation([ROWS, ROWS[:, :2]])
    with pytest.raises(ValueError, match="0 sample"):
        by_cross_validation(ROWS[:0])

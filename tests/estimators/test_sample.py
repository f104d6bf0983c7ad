import tracemalloc

import numpy as np
import pytest
import scipy.sparse

from gpupca.estimators.sample import Sample, Sampler
from gpupca.select import by_cross_validation, recall_curve

ROWS = np.arange(3000.0).reshape(1000, 3)


def test_a_sample_is_distinct_rows_from_all_over():
    rows = Sample.of(ROWS, 200, 0).rows
    numbers = (rows[:, 0] // 3).astype(int)
    np.testing.assert_array_equal(rows, ROWS[numbers])
    assert len(set(numbers)) == 200
    assert np.bincount(numbers // 250).min() > 30
    assert not np.array_equal(rows, Sample.of(ROWS, 200, 1).rows)


@pytest.mark.parametrize("batches", [3, 100])
def test_the_sample_is_the_same_however_the_rows_are_batched(library, batches):
    parts = map(library.array, np.array_split(ROWS.astype(np.float32), batches))
    sample = Sample.of(parts, 40, seed=7)
    np.testing.assert_array_equal(sample.backend.to_host(sample.rows), Sample.of(ROWS, 40, 7).rows)


def test_a_row_s_chance_goes_by_its_weight():
    rows = np.arange(90_000.0)[:, None]
    sample = Sampler(rows, rows[:, 0] % 3, max_rows=3000).sample()
    shares = np.bincount(sample.rows[:, 0].astype(int) % 3) / 3000
    assert shares == pytest.approx([0, 1 / 3, 2 / 3], abs=0.03)
    assert (shares[0], sample.total) == (0, 60_000)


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


@pytest.mark.parametrize("rule", [by_cross_validation, lambda X, **o: recall_curve(X, [4], **o)])
def test_memory_does_not_follow_the_rows(rule):
    base = np.random.default_rng(0).standard_normal((5000, 16)) * np.geomspace(1, 0.1, 16)
    X = np.broadcast_to(base, (400, 5000, 16))  # A copy would take 256 MB.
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

"""The first seeds of the search. `python -m tests.contract.search 10000` runs more."""

import numpy as np
import pytest

from gpupca import PCA
from tests.contract import search
from tests.contract.cases import Case


@pytest.mark.parametrize("seed", [*range(360), 3888, 5118, 9753])
def test_a_random_case_is_within_the_contract(seed):
    assert search.run(seed)[1] <= 1


@pytest.mark.parametrize("rows", [2000, 55_000])
@pytest.mark.parametrize("seed", range(8))
def test_long_sparse_sums_of_equal_terms(rows, seed):
    rng = np.random.default_rng(seed)
    X = (rng.random((rows, 6)) < 0.7) * rng.random(6)
    X[:, 0] = 0.7 * X[:, 1] + 6e-3 * X[:, 0]
    case = Case(X, rng.integers(0, 5, rows) if seed % 2 else None, is_sparse=True)
    pca = PCA(standardize=True).fit(search.given(case), sample_weight=case.weights)
    assert search.of_model(pca, case) <= 1


@pytest.mark.parametrize("seed", range(3))
def test_qr_of_two_rows_repeated_many_times(seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 10, (2, 64)).astype(float)[rng.integers(0, 2, 400_000)]
    values = PCA().fit(X).singular_values_
    assert values[1] <= 1e-13 * values[0]

"""The sample, against a sort of all the rows by their random keys."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from gpupca.estimators.sample import Sample


@pytest.mark.parametrize("batches", [1, 3, 100])
def test_the_sample_is_the_same_however_the_rows_are_batched(library, batches):
    X = np.arange(2000, dtype=np.float32).reshape(1000, 2)
    expected = X[np.argsort(np.random.default_rng(7).random(len(X)))[:40]]
    sample = Sample.of(map(library.array, np.array_split(X, batches)), 40, seed=7)
    assert_array_equal(sample.backend.to_host(sample.rows), expected)

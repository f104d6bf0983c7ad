"""The base of KernelPCA and ClassicalMDS, which get coordinates from an n x n matrix."""

from typing import Any

import numpy as np

from gpupca.backends import Array, HostArray
from gpupca.data.inputs import as_matrix
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.schema import Schema
from gpupca.estimators.attributes import fitted
from gpupca.estimators.base import Estimator, ExplainMixin
from gpupca.model.attempts import Attempt
from gpupca.pairwise.double_center import require_square
from gpupca.pairwise.embedding import Embedding


def _check_finite_first(matrix: Matrix, width: int) -> None:
    """Report a NaN before a wrong shape, which is the order that scikit-learn's checks expect."""
    if matrix.width != width:
        with matrix.scope():
            matrix.refuse_non_finite()


class Embedder(ExplainMixin, Estimator):
    """The base of `KernelPCA` and `ClassicalMDS`. Its model has `embedding` and `place`."""

    @property
    def _embedding(self) -> Embedding:
        embedding: Embedding = self.model_.embedding
        return embedding

    @property
    def _is_pairwise(self) -> bool:
        """Whether X is expected to be the n x n matrix itself."""
        raise NotImplementedError

    def _fit(self, X: Any) -> Matrix:
        raise NotImplementedError

    def _place(self, matrix: Matrix) -> Array:
        return self.model_.place(matrix)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is_pairwise
        tags.input_tags.three_d_array = not self._is_pairwise
        return tags

    def _read_training_data(self, X: Any) -> tuple[Matrix, Schema]:
        self._validate_params()
        matrix, schema = self._read_to_fit(X)
        Options(ddof=0).check_size(matrix.rows, matrix.rows, matrix.width)
        if self._is_pairwise:
            _check_finite_first(matrix, matrix.rows)
            require_square(matrix, "'precomputed' takes an entry for each pair of rows.")
        return matrix, schema

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and return the coordinates of X's rows, (..., k)."""
        matrix, embedding = self._fit(X), self._embedding
        if getattr(X, "requires_grad", False):
            return self._place(self._read(X))
        scores = embedding.scores.reshape(*matrix.shape[:-1], embedding.size)
        return matrix.home.put(scores, embedding.precision.result)

    def transform(self, X: Any) -> Any:
        """Return the coordinates of new rows, (..., k), in their library and on their device.

        With "precomputed", a row holds its n entries against the fitted rows.
        """
        if self._is_pairwise:
            _check_finite_first(as_matrix(X), self.n_features_in_)
        return self._place(self._read(X))

    @property
    def _attempts(self) -> tuple[Attempt, ...]:
        return self._embedding.attempts

    def _result(self, values: HostArray) -> Array:
        return self._expose(np.asarray(values), self._embedding.precision.result)

    @fitted
    def eigenvalues_(self) -> Array:
        """The squared norm of each column of coordinates, from the largest down."""
        return self._result(self._embedding.values)

    @fitted
    def rank_(self) -> int:
        """The number of columns of coordinates that are more than rounding noise."""
        return self._embedding.rank

    @property
    def _n_features_out(self) -> int:
        return self._embedding.size

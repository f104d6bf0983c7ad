"""The ClassicalMDS estimator."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, ClassVar, Self

from sklearn.utils._param_validation import Interval

from gpupca.backends import Array
from gpupca.data.containers import holds_vectors
from gpupca.data.inputs import is_sparse
from gpupca.data.matrix import Matrix
from gpupca.data.warning import warn_user
from gpupca.estimators.attributes import fitted
from gpupca.estimators.base import Stored
from gpupca.estimators.embedder import Embedder
from gpupca.model.ties import warn_of_tie
from gpupca.pairwise.embedding import Embedding
from gpupca.pairwise.mds import Scaling, fit_scaling
from gpupca.pairwise.metrics import Metric

# A negative eigenvalue over this share of the largest draws a warning. It was chosen to be far
# above rounding, so that the warning means that the distances are not Euclidean.
CLEARLY_NEGATIVE = 0.01
COMPUTED_WHEN_READ = ("dissimilarity_matrix_", "min_eigenvalue_", "strain_", "stress_")


class ClassicalMDS(Embedder):
    """Classical multidimensional scaling: coordinates whose distances match the given ones.

    It has every parameter and attribute of scikit-learn's ClassicalMDS, and places new points.
    It takes the largest positive eigenvalues of `-H @ D**2 @ H / 2`. Columns past those are zeros.

    Parameters
    ----------
    n_components : int
        The number of coordinates.
    metric : str or callable
        "precomputed" for a matrix of distances, or a metric that `pairwise_distances` takes.
        With "euclidean" this is PCA, and forms no n x n matrix.
    metric_params : dict or None
        Keyword arguments for the metric.
    device : str or None
        None computes where the data is. "cuda", "mps" or "auto" sends host data there in blocks.

    Examples
    --------
    >>> mds = ClassicalMDS(1, metric="precomputed")
    >>> mds.fit_transform([[0, 1, 5], [1, 0, 4], [5, 4, 0]]).round(9)
    array([[-2.],
           [-1.],
           [ 3.]])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_components": [Interval(Integral, 1, None, closed="left")],
        "metric": [str, callable],
        "metric_params": [dict, None],
        "device": "no_validation",
    }

    def __init__(
        self,
        n_components: int = 2,
        *,
        metric: str | Callable[..., float] = "euclidean",
        metric_params: dict[str, Any] | None = None,
        device: Any = None,
    ) -> None:
        self.n_components = n_components
        self.metric = metric
        self.metric_params = metric_params
        self.device = device

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = not self._is_pairwise
        tags.input_tags.positive_only = self._is_pairwise
        return tags

    def __dir__(self) -> list[str]:
        # To complete a name or draw a notebook's cell, scikit-learn reads every listed attribute.
        names = (name for name in object.__dir__(self) if name not in COMPUTED_WHEN_READ)
        return [name for name in names if hasattr(self, name)]

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit points of shape (..., p), or with "precomputed" their n x n distances."""
        self._fit(X)
        return self

    def _fit(self, X: Any) -> Matrix:
        if self._is_pairwise:
            _refuse_sparse(is_sparse(X))
            if getattr(X, "ndim", None) == 1 and not holds_vectors(X):
                raise ValueError(
                    "Expected a 2D array of n x n distances, got a 1D array. Reshape your data: "
                    "for the result of pdist, pass scipy.spatial.distance.squareform(X)."
                )
        matrix, schema = self._read_all(X)
        metric = Metric(self.metric, dict(self.metric_params or {}))
        scaling, lowest = fit_scaling(matrix, metric, int(self.n_components))
        if lowest < -CLEARLY_NEGATIVE:
            warn_user(
                "The distances are not Euclidean: they give a negative eigenvalue of at least "
                f"{-lowest:.1%} of the largest, so no coordinates can match them exactly. See "
                "min_eigenvalue_ and stress_.",
            )
        if scaling.embedding.is_tied:
            warn_of_tie(scaling.embedding.size, scaling.embedding.values[-1])
        self._keep(scaling)
        self._record(schema, matrix.home)
        return matrix

    def _keep(self, scaling: Scaling) -> None:
        self._kept = scaling
        self._measures: dict[str, float] = {}

    @property
    def _scaling(self) -> Scaling:
        self._fitted_schema()
        return self._kept

    @property
    def _embedding(self) -> Embedding:
        return self._scaling.embedding

    @property
    def _is_pairwise(self) -> bool:
        return self.metric == "precomputed"

    def _place(self, matrix: Matrix) -> Array:
        if self._scaling.metric.name == "precomputed":
            _refuse_sparse(matrix.is_sparse)
        return self._scaling.place(matrix)

    def _measured(self, measure: Callable[[Scaling, Any], float]) -> float:
        scaling, name = self._scaling, measure.__name__
        if name not in self._measures:
            self._measures[name] = float(measure(scaling, self.device))
        return self._measures[name]

    @fitted
    def embedding_(self) -> Array:
        """The coordinates of the fitted points, n x k."""
        return self._result(self._embedding.scores)

    @property
    def dissimilarity_matrix_(self) -> Array:
        """The n x n distances. From points, they are computed each time that this is read."""
        return self._scaling.distances(self.device).exposed(self._home)

    @fitted
    def min_eigenvalue_(self) -> float:
        """The most negative eigenvalue, or 0 if the distances are Euclidean to their rounding."""
        return self._measured(Scaling.lowest_value)

    @fitted
    def strain_(self) -> float:
        """`norm(B - Z @ Z.T) / norm(B)`, for B the centred products and Z the coordinates."""
        return self._measured(Scaling.strain)

    @fitted
    def stress_(self) -> float:
        """`norm(D - E) / norm(D)`, for D the given distances and E those of the coordinates."""
        return self._measured(Scaling.stress)

    def _stored(self) -> Stored:
        return self._scaling.stored()

    def _restore(self, stored: Stored) -> None:
        self._keep(Scaling.restored(stored))


def _refuse_sparse(is_sparse: bool) -> None:
    if is_sparse:
        raise TypeError(
            "Sparse distances are not supported: an absent entry could be 0 or unknown. Pass "
            "X.toarray(), X.to_dense() for a tensor, or for a graph "
            "scipy.sparse.csgraph.shortest_path(X, directed=False)."
        )

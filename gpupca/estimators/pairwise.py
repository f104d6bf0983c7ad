"""KernelPCA and ClassicalMDS, which get coordinates from an n x n matrix."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import NotFittedError

from gpupca.backends import HOST, Array
from gpupca.data.containers import holds_vectors
from gpupca.data.inputs import as_matrix, is_sparse
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.warning import warn_user
from gpupca.estimators.attributes import fitted
from gpupca.estimators.base import (
    NON_NEGATIVE,
    NON_NEGATIVE_INT,
    POSITIVE_INT,
    Estimator,
    ExplainMixin,
    Interval,
    Stored,
    StrOptions,
)
from gpupca.model.attempts import Attempt
from gpupca.model.fitted import warn_of_tie
from gpupca.pairwise.embedding import Embedding
from gpupca.pairwise.functions import Kernel, Metric
from gpupca.pairwise.kernel_pca import KernelModel, fit_kernel
from gpupca.pairwise.mds import MdsModel, fit_mds
from gpupca.pairwise.pairs import KeptRows
from gpupca.pairwise.precomputed import require_square
from gpupca.pairwise.preimage import fit_preimage
from gpupca.pairwise.spectral import EigenOptions

KERNELS = {"linear", "poly", "rbf", "sigmoid", "cosine", "precomputed"}
EIGEN_SOLVERS = {"auto": "auto", "dense": "dense", "arpack": "krylov", "randomized": "krylov"}
# Warn of a negative eigenvalue over this fraction of the largest, which is far above rounding.
CLEARLY_NEGATIVE = 0.01
COMPUTED_WHEN_READ = ("dissimilarity_matrix_", "min_eigenvalue_", "strain_", "stress_")


def _check_finite_first(matrix: Matrix, width: int) -> None:
    """Report a NaN before a wrong shape, which is the order that scikit-learn's checks expect."""
    if matrix.width != width:
        with matrix.scope():
            matrix.check_finite()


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

    def _fit_model(self, matrix: Matrix) -> KernelModel | MdsModel:
        raise NotImplementedError

    def _check_type(self, X: Any) -> None:
        """Refuse a kind of input that the fitted model cannot place."""

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.pairwise = self._is_pairwise
        tags.input_tags.three_d_array = not self._is_pairwise
        return tags

    def _fit(self, X: Any) -> Matrix:
        self._validate_params()
        matrix, schema = self._read_to_fit(X)
        Options(ddof=0).check_size(matrix.rows, matrix.rows, matrix.width)
        if self._is_pairwise:
            _check_finite_first(matrix, matrix.rows)
            require_square(matrix, "'precomputed' takes an entry for each pair of rows.")
        model = self._fit_model(matrix)
        if model.embedding.is_tied:
            warn_of_tie(model.embedding.size, model.embedding.values[-1])
        self._model = model
        self._record(schema, matrix.output_backend)
        return matrix

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit rows of shape (..., p), dense or sparse, or with "precomputed" their n x n matrix."""
        self._fit(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Fit, and return the coordinates of X's rows, (..., k)."""
        matrix, embedding = self._fit(X), self._embedding
        if getattr(X, "requires_grad", False):
            return self.model_.place(self._read(X))
        scores = embedding.scores.reshape(*matrix.shape[:-1], embedding.size)
        return matrix.output_backend.asarray(scores, embedding.precision.result)

    def transform(self, X: Any) -> Any:
        """Return the coordinates of new rows, (..., k), in their library and on their device.

        With "precomputed", a row holds its n entries against the fitted rows.
        """
        self._check_type(X)
        if self._is_pairwise:
            _check_finite_first(as_matrix(X), self.n_features_in_)
        return self.model_.place(self._read(X))

    @property
    def _attempts(self) -> tuple[Attempt, ...]:
        return self._embedding.attempts

    def _result(self, values: Array) -> Array:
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

    def _stored(self) -> Stored:
        return dict(self.model_.stored())


class KernelPCA(Embedder):
    """PCA in a kernel's feature space, in the data's own library and on its device.

    It has every parameter, attribute and method of scikit-learn's KernelPCA. The kernel is computed
    in float64, in tiles: those that do not fit in memory are computed again when they are needed.

    Parameters
    ----------
    n_components : int or None
        None keeps every component that is more than rounding noise.
    kernel : "linear", "poly", "rbf", "sigmoid", "cosine", "precomputed" or callable
        A callable takes two rows, as NumPy arrays.
    gamma, degree, coef0 : float
        The kernel's parameters. `gamma=None` is 1 over the number of columns.
    kernel_params : dict or None
        Keyword arguments for a callable kernel.
    alpha : float
        The ridge of the regression that learns pre-images.
    fit_inverse_transform : bool
        Learn pre-images, for `inverse_transform`.
    eigen_solver : "auto", "dense", "arpack" or "randomized"
        The solver to start from: the last two are block Krylov. All are equally accurate.
    tol : float
        The relative error allowed in the eigenvalues, where that is looser than the default.
    max_iter : int or None
        The Krylov passes after which the dense solver takes over, if it fits in memory.
    iterated_power : int or "auto"
        An integer stops "randomized" after that many passes and two more, converged or not.
    remove_zero_eig : bool
        Drop the columns that are not components, in place of filling them with zeros.
    random_state : int or None
        An integer seeds the Krylov start. Results repeat without one.
    copy_X : bool
        Keep a copy of the fitted rows, which `transform` needs, and not a reference.
    n_jobs : int or None
        The workers for a callable kernel.
    device : str or None
        None computes where the data is. "cuda", "mps" or "auto" sends host data there in blocks.

    Examples
    --------
    >>> KernelPCA(1, kernel="rbf", gamma=1).fit_transform([[0], [1]]).round(3)
    array([[ 0.562],
           [-0.562]])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_components": [POSITIVE_INT, None],
        "kernel": [StrOptions(KERNELS), callable],
        "gamma": [NON_NEGATIVE, None],
        "degree": [NON_NEGATIVE],
        "coef0": [Interval(Real, None, None, closed="neither")],
        "kernel_params": [dict, None],
        "alpha": [NON_NEGATIVE],
        "fit_inverse_transform": ["boolean"],
        "eigen_solver": [StrOptions(set(EIGEN_SOLVERS))],
        "tol": [NON_NEGATIVE],
        "max_iter": [POSITIVE_INT, None],
        "iterated_power": [NON_NEGATIVE_INT, StrOptions({"auto"})],
        "remove_zero_eig": ["boolean"],
        "random_state": ["random_state"],
        "copy_X": ["boolean"],
        "n_jobs": [None, Integral],
        "device": "no_validation",
    }
    model_: KernelModel

    def __init__(
        self,
        n_components: int | None = None,
        *,
        kernel: str | Callable[..., float] = "linear",
        gamma: float | None = None,
        degree: float = 3,
        coef0: float = 1,
        kernel_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        fit_inverse_transform: bool = False,
        eigen_solver: str = "auto",
        tol: float = 0,
        max_iter: int | None = None,
        iterated_power: int | str = "auto",
        remove_zero_eig: bool = False,
        random_state: Any = None,
        copy_X: bool = True,
        n_jobs: int | None = None,
        device: Any = None,
    ) -> None:
        self.n_components = n_components
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.kernel_params = kernel_params
        self.alpha = alpha
        self.fit_inverse_transform = fit_inverse_transform
        self.eigen_solver = eigen_solver
        self.tol = tol
        self.max_iter = max_iter
        self.iterated_power = iterated_power
        self.remove_zero_eig = remove_zero_eig
        self.random_state = random_state
        self.copy_X = copy_X
        self.n_jobs = n_jobs
        self.device = device

    def _options(self) -> Options:
        stops = self.eigen_solver == "randomized" and self.iterated_power != "auto"
        return Options(
            solver=EIGEN_SOLVERS[self.eigen_solver],
            tol=float(self.tol),
            fixed_passes=int(self.iterated_power) + 2 if stops else None,
            seed=int(self.random_state) if isinstance(self.random_state, Integral) else 0,
        )

    def _kernel(self, width: int) -> Kernel:
        gamma = 1 / width if self.gamma is None else float(self.gamma)
        settings = gamma, float(self.degree), float(self.coef0), dict(self.kernel_params or {})
        return Kernel(self.kernel, *settings, self.n_jobs)

    def _fit(self, X: Any) -> Matrix:
        if self.fit_inverse_transform and self._is_pairwise:
            raise ValueError(
                "Cannot fit_inverse_transform with a precomputed kernel: there are no rows to "
                "go back to. Pass the rows, and name the kernel."
            )
        return super()._fit(X)

    def _fit_model(self, matrix: Matrix) -> KernelModel:
        count = min(int(self.n_components or matrix.rows), matrix.rows)
        rows, kernel = KeptRows.of(matrix, bool(self.copy_X)), self._kernel(matrix.width)
        wanted = EigenOptions(count, matrix.precision, self._options(), self.max_iter)
        model = fit_kernel(matrix, rows, kernel, wanted)
        padded = self.n_components is not None and not self.remove_zero_eig
        model = replace(model, embedding=model.embedding.finished(count if padded else None))
        if self.fit_inverse_transform:
            model = replace(model, dual_coef=fit_preimage(matrix, model, float(self.alpha)))
        return model

    @property
    def inverse_transform(self) -> Callable[[Any], Array]:
        """`inverse_transform(X)` gives approximate rows for the scores X.

        It exists only with `fit_inverse_transform=True`: otherwise `hasattr` gives False.
        """
        if not self.fit_inverse_transform:
            self._invertible_model()
        return self._inverse_transform

    def _inverse_transform(self, X: Any) -> Array:
        return self._invertible_model().preimages(self._read_scores(X))

    def _invertible_model(self) -> KernelModel:
        if self.model_.dual_coef is None:
            raise NotFittedError(
                "No pre-images were learned. Fit again with fit_inverse_transform=True."
            )
        return self.model_

    @property
    def _is_pairwise(self) -> bool:
        return self.kernel == "precomputed"

    @fitted
    def eigenvectors_(self) -> Array:
        """The centred kernel's n x k eigenvectors, with zeros where the eigenvalue is 0."""
        return self._result(self._embedding.vectors)

    @fitted
    def gamma_(self) -> float:
        """The `gamma` that was used."""
        return self.model_.kernel.gamma

    @fitted
    def X_fit_(self) -> Array:
        """The fitted rows."""
        return self.model_.rows.exposed(self._output_backend)

    @fitted
    def X_transformed_fit_(self) -> Array:
        """The scores of the fitted rows, if pre-images were learned."""
        return self._result(self._invertible_model().embedding.scores)

    @fitted
    def dual_coef_(self) -> Array:
        """The coefficients of the regression that gives pre-images, n x p."""
        return self._result(self._invertible_model().dual_coef)

    def _pickled(self) -> Stored:
        kernel = self.model_.kernel  # A file holds no callable, and so none of its arguments.
        return self._stored() | {"kernel_params": kernel.parameters, "n_jobs": kernel.jobs}

    def _restore(self, stored: Stored) -> None:
        self._model = KernelModel.restored(stored)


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
        "n_components": [POSITIVE_INT],
        "metric": [str, callable],
        "metric_params": [dict, None],
        "device": "no_validation",
    }
    model_: MdsModel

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
        # scikit-learn's `__dir__` and HTML repr read every attribute, and these take n x n work.
        names = (name for name in object.__dir__(self) if name not in COMPUTED_WHEN_READ)
        return [name for name in names if hasattr(self, name)]

    def _check_type(self, X: Any) -> None:
        if self.model_.metric.name == "precomputed":
            _check_dense(X)

    def _fit(self, X: Any) -> Matrix:
        if self._is_pairwise:
            _check_dense(X)
            if getattr(X, "ndim", None) == 1 and not holds_vectors(X):
                raise ValueError(
                    "Expected a 2D array of n x n distances, got a 1D array. Reshape your data: "
                    "for the result of pdist, pass scipy.spatial.distance.squareform(X)."
                )
        return super()._fit(X)

    def _fit_model(self, matrix: Matrix) -> MdsModel:
        metric = Metric(self.metric, dict(self.metric_params or {}))
        model, lowest = fit_mds(matrix, metric, int(self.n_components))
        if lowest < -CLEARLY_NEGATIVE:
            warn_user(
                "The distances are not Euclidean: they give a negative eigenvalue of at least "
                f"{-lowest:.1%} of the largest, so no coordinates can match them exactly. See "
                "min_eigenvalue_ and stress_.",
            )
        return model

    @property
    def _is_pairwise(self) -> bool:
        return self.metric == "precomputed"

    def _measured(self, measure: Callable[[MdsModel, Any], float]) -> float:
        return HOST.cached(self.model_, measure, lambda: float(measure(self.model_, self.device)))

    @fitted
    def embedding_(self) -> Array:
        """The coordinates of the fitted points, n x k."""
        return self._result(self._embedding.scores)

    @property
    def dissimilarity_matrix_(self) -> Array:
        """The n x n distances. From points, they are computed each time that this is read."""
        return self.model_.distances(self.device).exposed(self._output_backend)

    @fitted
    def min_eigenvalue_(self) -> float:
        """The most negative eigenvalue, or 0 if the distances are Euclidean to their rounding."""
        return self._measured(MdsModel.lowest_value)

    @fitted
    def strain_(self) -> float:
        """`norm(B - Z @ Z.T) / norm(B)`, for the centred Gram matrix B and coordinates Z."""
        return self._measured(MdsModel.strain)

    @fitted
    def stress_(self) -> float:
        """`norm(D - E) / norm(D)`, for D the given distances and E those of the coordinates."""
        return self._measured(MdsModel.stress)

    def _restore(self, stored: Stored) -> None:
        self._model = MdsModel.restored(stored)


def _check_dense(distances: Any) -> None:
    if is_sparse(distances):
        raise TypeError(
            "Sparse distances are not supported: an absent entry could be 0 or unknown. Pass "
            "X.toarray(), X.to_dense() for a tensor, or for a graph "
            "scipy.sparse.csgraph.shortest_path(X, directed=False)."
        )

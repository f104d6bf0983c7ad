"""The PCA estimator, and the attributes and methods that it shares with IncrementalPCA."""

import copy
from dataclasses import replace
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np

from gpupca.backends import HOST, Array, HostArray, backend_of
from gpupca.data.batches import (
    Batches,
    check_no_mask,
    check_no_weights,
    data_of,
)
from gpupca.data.inputs import is_array, is_dask, kind_of
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import overflow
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
    check_y_is_not_mask,
    described,
)
from gpupca.estimators.sample import Sample
from gpupca.model import diagnostics
from gpupca.model.attempts import Attempt
from gpupca.model.fitted import Model, SummaryTable
from gpupca.model.projection import project
from gpupca.model.rotation import alignment, itq, random_rotation, varimax
from gpupca.model.stored import model_from, stored_model
from gpupca.passes.blocks import Affine
from gpupca.solvers.fit import fit_pca
from gpupca.solvers.step import Parts
from gpupca.solvers.stream import BatchParts

SOLVERS = {
    **{name: name for name in ("auto", "covariance", "gram", "krylov", "qr")},
    "covariance_eigh": "covariance",
    "arpack": "krylov",
    "randomized": "krylov",
    "full": "qr",
}
ARPACK_MARGIN = 200  # scikit-learn's programs expect ARPACK's agreement to nearly all digits.


class PCABase(ExplainMixin, Estimator):
    """The attributes and methods that `PCA` and `IncrementalPCA` share."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_components": [
            NON_NEGATIVE_INT,
            Interval(Real, 0, 1, closed="neither"),
            StrOptions({"mle"}),
            None,
        ],
        "copy": ["boolean"],
        "whiten": ["boolean"],
        "center": ["boolean"],
        "standardize": ["boolean"],
        "normalize": ["boolean"],
        "ddof": [NON_NEGATIVE],
        "device": "no_validation",
    }

    n_components: int | float | str | None
    whiten: bool
    center: bool
    standardize: bool
    normalize: bool
    ddof: float
    model_: Model

    def _set_model(self, model: Model) -> None:
        self._model = model

    def _options(self) -> Options:
        self._validate_params()
        count = self.n_components
        if count is not None and not isinstance(count, (int, str)):
            count = int(count) if isinstance(count, Integral) else float(count)
        return Options(count, bool(self.center), bool(self.standardize), float(self.ddof))

    def _batches(self, X: Any, sample_weight: Any) -> Batches:
        check_no_weights(sample_weight)
        return Batches(X, self.device, type(self).__name__)

    @fitted
    def components_(self) -> Array:
        """The principal directions, k x p, orthonormal and ordered by variance, or rotated."""
        model, output = self.model_, self._output_backend
        self._check_orthogonal("components_")
        is_on_device = output is not HOST and backend_of(model.directions) is output
        if not is_on_device or model.rotation is not None:
            return self._result(model.rotated(model.components))
        dtype = output.dtype(model.columns.precision.result)
        with output.scope():
            return output.xp.astype(model.directions, dtype, copy=True)

    def _check_orthogonal(self, what: str) -> None:
        """Raise if the model both whitens and rotates, as its directions are then oblique."""
        if self.whiten:
            remedy = "After whitening their directions are not orthogonal: see loadings_."
            self.model_.check_not_rotated(what, remedy)

    @fitted
    def singular_values_(self) -> Array:
        """The singular values of the centred, scaled and weighted rows."""
        self.model_.check_not_rotated("singular_values_", "See explained_variance_.")
        return self._result(self.model_.singular_values)

    @fitted
    def explained_variance_(self) -> Array:
        """The variance of each score, before any whitening."""
        return self._result(self.model_.of_each_score(self.model_.variances))

    @fitted
    def explained_variance_ratio_(self) -> Array:
        """Each variance as a fraction of the total variance."""
        return self._result(self.model_.of_each_score(self.model_.ratios))

    @fitted
    def loadings_(self) -> Array:
        """Each column's covariance with each score scaled to unit variance, p x k.

        With `standardize=True` these are correlations. Without a rotation, they are the components
        times their standard deviations.
        """
        return self._result(self.model_.loadings(self.whiten))

    @fitted
    def mean_(self) -> Array:
        """The mean that is subtracted from rows. It is zeros with `center=False`."""
        return self._result(self.model_.columns.centre)

    @fitted
    def scale_(self) -> Array:
        """Each column's divisor: its standard deviation with `standardize=True`, and else 1."""
        return self._result(self.model_.columns.scale)

    @fitted
    def noise_variance_(self) -> float:
        """The mean of the dropped variances."""
        return self.model_.noise_deviation**2

    @fitted
    def n_components_(self) -> int:
        """The number of components that were kept."""
        return self.model_.size

    @fitted
    def n_samples_(self) -> int:
        """The total weight, or the number of rows of non-zero weight if that is more."""
        return self.model_.columns.samples

    @fitted
    def rank_(self) -> int:
        """How many of the kept components are more than the input's rounding noise."""
        return int(self.model_.is_signal.sum())

    @fitted
    def solver_(self) -> str:
        """The last solver: "covariance", "gram", "krylov", "qr" or "autoencoder"."""
        return self.model_.solver

    @fitted
    def attempts_(self) -> tuple[Attempt, ...]:
        """Each solver and precision that the fit tried, its passes, and why it fell back."""
        return self._attempts

    @fitted
    def arithmetic_(self) -> str | None:
        """The precision of the products that gave the result, or None if not recorded."""
        return self._attempts[-1].arithmetic if self._attempts else None

    @fitted
    def n_passes_(self) -> int:
        """The passes over the data, in all attempts together."""
        return sum(attempt.passes for attempt in self._attempts)

    @property
    def _attempts(self) -> tuple[Attempt, ...]:
        return self.model_.attempts

    @fitted
    def device_(self) -> str:
        """The device that read the data."""
        return self._device_name

    def affine_map(self, inverse: bool = False) -> Affine:
        """Return the map of `transform` before any normalising, or that of `inverse_transform`.

        Its fields may change between releases. `gpupca.export.to_affine` gives plain arrays.
        """
        if inverse and self.normalize:
            raise ValueError(
                "Scores of a model with normalize=True have lost their lengths, so they cannot be "
                "inverted. Use set_params(normalize=False), and transform again."
            )
        return self.model_.affine(bool(self.whiten), inverse)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, then transform X. Batches are read twice, so a generator is refused."""
        self._check_rereadable(X)
        with self._undone_on_failure():
            return self.fit(X, y, sample_weight)._transform(X, sample_weight)

    def transform(self, X: Any) -> Any:
        """Return X's scores (..., k), in its library and on its device. Batches map lazily."""
        return self._transform(X)

    def _transform(self, X: Any, sample_weight: Any = None) -> Any:
        scores_of = partial(project, affine=self.affine_map(), normalize=self.normalize)
        return self._by_batches(X, scores_of, sample_weight)

    def inverse_transform(self, X: Any) -> Array:
        """Return the rows that have these scores, with whitening and standardising undone."""
        rows_of = partial(project, affine=self.affine_map(inverse=True))
        return self._by_rows(X, rows_of, Estimator._read_scores)

    def remove(self, X: Any, components: Any) -> Array:
        """Return X without the components at these indices, with its mean and dtype kept."""
        model, size = self.model_, self.n_components_
        self._check_orthogonal("remove")
        indices = np.atleast_1d(HOST.asarray(components) if is_array(components) else components)
        if indices.size and (indices.dtype.kind not in "iu" or indices.ndim > 1):
            raise TypeError(f"components={components!r} are not indices. Pass, say, [0, 1].")
        if ((indices < -size) | (indices >= size)).any():
            raise ValueError(
                f"components={components!r} is out of range: the model has {size} components, "
                "numbered from 0."
            )
        chosen = sorted({int(index) % size for index in indices})
        return self._by_rows(
            X, lambda matrix: diagnostics.remove(matrix, model, chosen, matrix.precision.name)
        )

    def reconstruction_error(self, X: Any) -> Array:
        """Return each row's squared distance to the subspace, after any standardising."""
        return self._by_rows(X, partial(diagnostics.reconstruction_error, model=self.model_))

    def hotelling_t2(self, X: Any) -> Array:
        """Return each row's squared Mahalanobis distance from the mean, inside the subspace."""
        return self._by_rows(X, partial(diagnostics.hotelling_t2, model=self.model_))

    def score_samples(self, X: Any) -> Array:
        """Return each row's log-likelihood under probabilistic PCA (Tipping and Bishop 1999)."""
        return self._by_rows(X, partial(diagnostics.log_likelihood, model=self.model_))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean log-likelihood of the rows."""
        if is_dask(X):
            from gpupca.distributed.dask_fit import ChunkParts

            rows, _ = self._read_dask(X, y, sample_weight, Estimator._read)
            return ChunkParts(rows).mean_log_likelihood(self.model_)
        matrix = self._read(X, sample_weight)
        check_y_is_not_mask(y, matrix)
        return diagnostics.mean_log_likelihood(matrix, self.model_)

    def get_covariance(self) -> Array:
        """Return the covariance that probabilistic PCA gives the data, in the data's own units."""
        return self._covariance(inverse=False)

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance()`."""
        return self._covariance(inverse=True)

    def _covariance(self, inverse: bool) -> Array:
        model, output = self.model_, self._output_backend
        with output.scope():
            result = diagnostics.model_covariance(model, output.f64, inverse)
            result = output.asarray(result, model.columns.precision.result)
            # The largest entry of a positive semi-definite matrix is on its diagonal.
            if output.non_finite(output.xp.linalg.diagonal(result)[None, :]) is not None:
                raise overflow("The entries", output.dtype_name(result))
        return result

    def truncate(self, k: int) -> Self:
        """Return a new model with the first k components, without fitting again."""
        if isinstance(k, bool) or not isinstance(k, Integral):
            raise TypeError(f"k={k!r} is not a count. Pass an integer.")
        if not 0 <= k <= self.n_components_:
            raise ValueError(
                f"k={k} must be between 0 and the {self.n_components_} components that were "
                "fitted. For more, fit again."
            )
        model = self.model_.truncate(int(k))
        model.warn_if_tied()
        return self._copy_with(model, n_components=int(k))

    def _copy_with(self, model: Model, **parameters: Any) -> Self:
        new = copy.copy(self)
        new.__dict__.update(parameters)
        new._set_model(model)
        return new

    def summary(self) -> SummaryTable:
        """Return a printable table of each component's standard deviation, variance and ratio."""
        return SummaryTable.of(self.model_)


class PCA(PCABase):
    """Exact principal component analysis, in the data's own library and on its device.

    It has every parameter, attribute and method of scikit-learn's PCA.

    Parameters
    ----------
    n_components : int, float, "mle" or None
        A count, a fraction of the variance to exceed, Minka's estimate, or all components.
    whiten : bool
        Give each score unit variance. A direction that is only rounding noise gives 0.
    center : bool
        Subtract the mean. False keeps angles about the origin, as cosine search needs.
    standardize : bool
        Divide each column by its standard deviation.
    ddof : float
        Variances divide by the total weight minus this.
    normalize : bool
        Give each row of scores unit length.
    device : str or None
        None computes where the data is. "cuda", "mps" or "auto" sends host data there in blocks.
    svd_solver : str
        The solver to start from: "auto", "covariance" ("covariance_eigh"), "gram",
        "krylov" ("randomized", "arpack") or "qr" ("full"). Each meets the accuracy contract.
        Batches are summarised in one pass whatever this is.
    tol : float
        The relative error allowed in the variances, where that is looser than the contract.
    iterated_power : int or "auto"
        An integer stops the Krylov solver after that many passes and two more, converged or not.
    n_oversamples : int
        The number of vectors in the Krylov block beyond `n_components`. At least 8 are used.
    random_state : int or None
        An integer seeds the Krylov start. Results repeat without one.
    copy, power_iteration_normalizer : bool, str
        Accepted for scikit-learn programs, and ignored. The input is never changed.

    Examples
    --------
    >>> pca = PCA(1).fit([[2, 3], [3, 4], [4, 5], [5, 6], [6, 5]])
    >>> pca.components_.round(3)
    array([[0.828, 0.561]])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **PCABase._parameter_constraints,
        "svd_solver": [StrOptions(set(SOLVERS))],
        "tol": [NON_NEGATIVE],
        "iterated_power": [StrOptions({"auto"}), NON_NEGATIVE_INT],
        "n_oversamples": [POSITIVE_INT],
        "power_iteration_normalizer": [StrOptions({"auto", "QR", "LU", "none"})],
        "random_state": ["random_state"],
    }

    def __init__(
        self,
        n_components: int | float | str | None = None,
        *,
        whiten: bool = False,
        center: bool = True,
        standardize: bool = False,
        ddof: float = 1,
        normalize: bool = False,
        device: Any = None,
        svd_solver: str = "auto",
        tol: float = 0.0,
        iterated_power: int | str = "auto",
        n_oversamples: int = 10,
        power_iteration_normalizer: str = "auto",
        random_state: Any = None,
        copy: bool = True,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.center = center
        self.standardize = standardize
        self.ddof = ddof
        self.normalize = normalize
        self.device = device
        self.svd_solver = svd_solver
        self.tol = tol
        self.iterated_power = iterated_power
        self.n_oversamples = n_oversamples
        self.power_iteration_normalizer = power_iteration_normalizer
        self.random_state = random_state
        self.copy = copy

    def _options(self) -> Options:
        return replace(
            super()._options(),
            solver=SOLVERS[self.svd_solver],
            tol=float(self.tol),
            fixed_passes=None if self.iterated_power == "auto" else int(self.iterated_power) + 2,
            margin=ARPACK_MARGIN if self.svd_solver == "arpack" else Options.margin,
            oversamples=int(self.n_oversamples),
            seed=int(self.random_state) if isinstance(self.random_state, Integral) else 0,
        )

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the components, and return this estimator.

        Parameters
        ----------
        X : array of shape (..., p), table, column of vectors or iterable of batches
            The rows. An array may be sparse, Dask's, or in a store such as h5py or zarr.
        y : None
            Ignored.
        sample_weight : array of shape `X.shape[:-1]`, optional
            How many times each row counts. A row of weight 0 is ignored whatever it holds.
        """
        return self._fit(X, y, sample_weight, self._options())

    def _fit(self, X: Any, y: Any, sample_weight: Any, options: Options) -> Self:
        kind, is_single = kind_of(X), isinstance(X, list | tuple) and len(X) == 1
        if kind == "batches" and is_single and sample_weight is None:
            check_no_mask(X[0], "Batch 0")
            X = data_of(X[0])  # As an array, a single batch can take every solver.
            kind = kind_of(X)
        data: Matrix | Parts
        if kind == "dask":
            from gpupca.distributed.dask_fit import ChunkParts

            rows, schema = self._read_dask(X, y, sample_weight)
            if rows.weights is None and rows.count is not None:  # Refuse before a pass is spent.
                options.check_size(rows.count, rows.count, rows.empty.width)
            data = ChunkParts(rows)
        elif kind == "batches":
            data = BatchParts(batches := self._batches(X, sample_weight))
            assert batches.schema is not None
            schema = batches.schema
        else:
            data, schema = self._read_to_fit(X, y, sample_weight)
        model = fit_pca(data, options)
        output = data.output_backend if isinstance(data, Matrix) else data.head.output_backend
        if self.svd_solver == "arpack" and self.n_components is None:
            model = model.truncate(model.size - 1)  # scikit-learn's ARPACK keeps one fewer.
        self._model = model.checked(self.whiten)
        self._record(schema, output, data.device_name)
        return self

    def rotate(self, method: str, X: Any = None) -> Self:
        """Return a new model whose scores are the unrotated ones times its `rotation_`.

        Parameters
        ----------
        method : "random", "itq" or "varimax"
            "random" evens out the scores' variances, for integer quantization. "itq" (iterative
            quantization) makes their signs good binary codes. "varimax" makes each loading of a
            whitening model large or near 0. All keep lengths and angles.
        X : array or iterable of batches, optional
            The rows from a sample of which "itq" learns.
        """
        if not isinstance(method, str) or method not in ("random", "itq", "varimax"):
            raise ValueError(f"method={method!r} is not known. Use 'random', 'itq' or 'varimax'.")
        model, seed = self._unrotated(), self._options().seed
        if method == "varimax":
            return self._rotated_by(varimax(model))
        if method == "random":
            return self._rotated_by(random_rotation(model.size, seed))
        if X is None:
            raise ValueError("ITQ learns from rows. Pass some, as in rotate('itq', X).")
        sample = Sample.of(X, seed=seed, device=self.device)
        self.schema_.check(sample.schema, type(self).__name__)
        with sample.backend.scope():
            scores = sample.scores(model, bool(self.whiten), bool(self.normalize))
            return self._rotated_by(itq(sample.backend, scores, seed))

    def align(self, reference: Any) -> Self:
        """Return a new model, rotated so that its scores are closest to those of `reference`.

        A refitted model then goes on serving an index of the earlier model's scores.
        """
        model = self._unrotated()
        reference = reference.pca_ if hasattr(type(reference), "pca_") else reference
        if isinstance(reference, type) or not hasattr(reference, "affine_map"):
            raise TypeError(
                f"The reference is {described(reference)}, whose scores are not a known linear "
                "map. Pass a fitted gpupca PCA, IncrementalPCA or Compressor."
            )
        self.schema_.check(reference.schema_, "this model", "The reference")
        target = reference.affine_map()
        if (size := len(target.linear)) != model.size:
            raise ValueError(
                f"The reference gives {size} scores and this model {model.size}, so no rotation "
                f"turns these into those. Fit with n_components={size}."
            )
        return self._rotated_by(alignment(model, bool(self.whiten), target))

    def _unrotated(self) -> Model:
        if self.model_.size == 0:
            raise ValueError("The model has 0 components to rotate. Fit at least one.")
        return replace(self.model_, rotation=None)

    def _rotated_by(self, rotation: HostArray) -> Self:
        return self._copy_with(replace(self.model_, rotation=rotation))

    @fitted
    def rotation_(self) -> Array | None:
        """The orthogonal k x k matrix that `rotate` or `align` gave this model, or else None."""
        rotation = self.model_.rotation
        return None if rotation is None else self._result(rotation)

    def _accept_edit(self, name: str, before: HostArray, after: HostArray) -> bool:
        """Accept negated components, since a component's sign is a free choice."""
        if name != "components_" or after.shape != before.shape:
            return False
        model, flips = self._model, np.where((after == -before).all(axis=1, keepdims=True), -1, 1)
        if not np.array_equal(after, before * flips):
            return False
        if model.rotation is None:
            self._model = replace(model, directions=model.components * flips)
        else:
            self._model = replace(model, rotation=model.rotation * flips.T)
        return True

    def _stored(self) -> Stored:
        return stored_model(self.model_)

    def _restore(self, stored: Stored) -> None:
        self._model = model_from(stored)


def pca_from(model: Model, source: Estimator, **parameters: Any) -> PCA:
    """Return a `PCA` that holds `model`, with the columns, library and device of `source`'s fit."""
    pca = PCA(**parameters)
    pca._model = model
    pca._record(source.schema_, source._output_backend, source._device_name)
    return pca

"""The attributes and methods of a fitted PCA, however it was fitted."""

import copy
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np

from gpupca.backends import HOST, Array, HostArray, backend_of
from gpupca.data.batches import Batches, refuse_weights
from gpupca.data.inputs import is_array, is_dask
from gpupca.data.options import Options
from gpupca.data.precision import overflow
from gpupca.estimators.attributes import fitted
from gpupca.estimators.base import (
    NON_NEGATIVE,
    NON_NEGATIVE_INT,
    Estimator,
    ExplainMixin,
    Interval,
    StrOptions,
    check_y_is_not_mask,
)
from gpupca.model import diagnostics
from gpupca.model.affine import Affine
from gpupca.model.attempts import Attempt
from gpupca.model.fitted import Model
from gpupca.model.projection import project
from gpupca.model.table import SummaryTable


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
        refuse_weights(sample_weight)
        return Batches(X, self.device, type(self).__name__)

    def _result(self, values: HostArray) -> Array:
        return self._expose(values, self.model_.columns.precision.result)

    @fitted
    def components_(self) -> Array:
        """The principal directions, k x p, orthonormal and ordered by variance, or rotated."""
        model, home = self.model_, self._home
        self._check_orthogonal("components_")
        if home is HOST or backend_of(model.directions) is not home or model.rotation is not None:
            return self._result(model.rotated(model.components))
        dtype = home.dtype(model.columns.precision.result)
        with home.scope():
            return home.xp.astype(model.directions, dtype, copy=True)

    def _check_orthogonal(self, what: str) -> None:
        """Raise if the model both whitens and rotates, as its directions are then oblique."""
        if self.whiten:
            remedy = "After whitening their directions are not orthogonal: see loadings_."
            self.model_.refuse_rotated(what, remedy)

    @fitted
    def singular_values_(self) -> Array:
        """The singular values of the centred, scaled and weighted rows."""
        self.model_.refuse_rotated("singular_values_", "See explained_variance_.")
        return self._result(self.model_.singular_values)

    @fitted
    def explained_variance_(self) -> Array:
        """The variance of each score, before any whitening."""
        return self._result(self.model_.of_each_score(self.model_.variances))

    @fitted
    def explained_variance_ratio_(self) -> Array:
        """Each variance as a fraction of the total variance."""
        return self._result(self.model_.of_each_score(self.model_.shares))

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
        return self.model_.route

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
        self._check_fitted()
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
        return self._by_rows(X, rows_of, partial(Estimator._read_scores, width=self.n_components_))

    def remove(self, X: Any, components: Any) -> Array:
        """Return X without the components at these indices, with its mean and dtype kept."""
        model, size = self.model_, self.n_components_
        self._check_orthogonal("remove")
        indices = np.atleast_1d(HOST.put(components) if is_array(components) else components)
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
            from gpupca.distributed.dask_fit import score_chunks

            rows, _ = self._read_dask(X, y, sample_weight, Estimator._read)
            return score_chunks(rows, self.model_)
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
        model, home = self.model_, self._home
        with home.scope():
            result = diagnostics.model_covariance(model, home.f64, inverse)
            result = home.put(result, model.columns.precision.result)
            # The largest entry of a positive semi-definite matrix is on its diagonal.
            if home.non_finite(home.xp.linalg.diagonal(result)[None, :]) is not None:
                raise overflow("The entries", home.dtype_name(result))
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

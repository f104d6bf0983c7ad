"""The attributes and methods of a fitted PCA, however it was fitted."""

import copy
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils._param_validation import Interval, RealNotInt, StrOptions

from gpupca.backends import HOST, Array, HostArray, backend_of
from gpupca.data.batches import Batches, check_no_weights
from gpupca.data.inputs import is_array, is_dask
from gpupca.data.options import Options
from gpupca.data.precision import overflow
from gpupca.estimators.attributes import fitted
from gpupca.estimators.base import Estimator, refuse_mask_as_y
from gpupca.estimators.explains import Explains
from gpupca.model import diagnostics
from gpupca.model.affine import Affine
from gpupca.model.attempts import Attempt
from gpupca.model.fitted import Model
from gpupca.model.projection import project
from gpupca.model.table import SummaryTable


class PCABase(Explains, Estimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_components": [
            Interval(Integral, 0, None, closed="left"),
            Interval(RealNotInt, 0, 1, closed="neither"),
            StrOptions({"mle"}),
            None,
        ],
        "copy": ["boolean"],
        "whiten": ["boolean"],
        "center": ["boolean"],
        "standardize": ["boolean"],
        "normalize": ["boolean"],
        "ddof": [Interval(Real, 0, None, closed="left")],
        "device": "no_validation",
    }

    n_components: int | float | str | None
    whiten: bool
    center: bool
    standardize: bool
    normalize: bool
    ddof: float

    @property
    def _model(self) -> Model:
        raise NotImplementedError

    def _keep(self, model: Model) -> None:
        raise NotImplementedError

    def _options(self) -> Options:
        self._validate_params()
        count = self.n_components
        if isinstance(count, Real):
            count = int(count) if isinstance(count, Integral) else float(count)
        return Options(count, bool(self.center), bool(self.standardize), float(self.ddof))

    def _batches(self, X: Any, sample_weight: Any) -> Batches:
        check_no_weights(sample_weight)
        return Batches(X, self.device, type(self).__name__)

    def _result(self, values: HostArray) -> Array:
        return self._expose(values, self._model.columns.precision.result)

    @fitted
    def components_(self) -> Array:
        """The principal directions, k x p, orthonormal and ordered by variance, or rotated."""
        model, home = self._model, self._home
        self._refuse_slanted("components_")
        if home is HOST or backend_of(model.directions) is not home or model.rotation is not None:
            return self._result(model.rotated(model.components))
        dtype = home.dtype(model.columns.precision.result)
        with home.scope():
            return home.xp.astype(model.directions, dtype, copy=True)

    def _refuse_slanted(self, what: str) -> None:
        """Refuse what needs orthogonal directions, which whitened scores lose in a rotation."""
        if self.whiten:
            remedy = "After whitening their directions are not orthogonal: see loadings_."
            self._model.refuse_rotated(what, remedy)

    @fitted
    def singular_values_(self) -> Array:
        self._model.refuse_rotated("singular_values_", "See explained_variance_.")
        return self._result(self._model.singular_values)

    @fitted
    def explained_variance_(self) -> Array:
        return self._result(self._model.of_each_score(self._model.variances))

    @fitted
    def explained_variance_ratio_(self) -> Array:
        return self._result(self._model.of_each_score(self._model.shares))

    @fitted
    def loadings_(self) -> Array:
        """The components scaled by their standard deviations, p x k, and then rotated."""
        return self._result(self._model.loadings)

    @fitted
    def mean_(self) -> Array:
        """The mean that is subtracted from rows. It is zeros with `center=False`."""
        return self._result(self._model.columns.centre)

    @fitted
    def scale_(self) -> Array:
        """The divisor of each column: its deviation with `standardize=True`, and otherwise 1."""
        return self._result(self._model.columns.scale)

    @fitted
    def noise_variance_(self) -> float:
        """The mean of the dropped variances."""
        return self._model.noise_deviation**2

    @fitted
    def n_components_(self) -> int:
        return self._model.size

    @fitted
    def n_samples_(self) -> int:
        return self._model.columns.samples

    @fitted
    def rank_(self) -> int:
        """How many of the kept components are more than the input's rounding noise."""
        return int(self._model.is_signal.sum())

    @fitted
    def solver_(self) -> str:
        """The route that was used: "covariance", "gram", "krylov", "qr" or "autoencoder"."""
        return self._model.route

    @fitted
    def attempts_(self) -> tuple[Attempt, ...]:
        """Each route and arithmetic that the fit took, with its passes and why it moved on."""
        return self._attempts

    @fitted
    def arithmetic_(self) -> str | None:
        """How the rows that gave the result were multiplied, or None if that was not recorded."""
        return self._attempts[-1].arithmetic if self._attempts else None

    @fitted
    def n_passes_(self) -> int:
        """The passes over the data, in all attempts together."""
        return sum(attempt.passes for attempt in self._attempts)

    @property
    def _attempts(self) -> tuple[Attempt, ...]:
        return self._model.attempts

    @fitted
    def device_(self) -> str:
        """The device that read the data."""
        self._fitted_schema()
        return self._device_name

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _affine(self, inverse: bool = False) -> Affine:
        """Return the map of `transform` before any normalising, or that of `inverse_transform`."""
        if inverse and self.normalize:
            raise ValueError(
                "Scores of a model with normalize=True have lost their lengths, so they cannot be "
                "inverted. Use set_params(normalize=False), and transform again."
            )
        return self._model.affine(bool(self.whiten), inverse)

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, then transform X. Batches are read twice, so a generator is refused."""
        self._refuse_single_reading(X)
        with self._undone_on_failure():
            return self.fit(X, y, sample_weight)._transform(X, sample_weight)

    def transform(self, X: Any) -> Any:
        """Return X's scores (..., k), in its library and on its device. Batches map lazily."""
        self._refuse_lazy_table(X)
        return self._transform(X)

    def _transform(self, X: Any, sample_weight: Any = None) -> Any:
        scores_of = partial(project, affine=self._affine(), normalize=self.normalize)
        return self._by_batches(X, scores_of, sample_weight)

    def inverse_transform(self, X: Any) -> Array:
        """Return the rows that have these scores, with whitening and standardising undone."""
        rows_of = partial(project, affine=self._affine(inverse=True))
        return self._by_rows(X, rows_of, partial(Estimator._read_scores, width=self.n_components_))

    def remove(self, X: Any, components: Any) -> Array:
        """Return X without the components at these indices, with its mean and dtype kept."""
        model, size = self._model, self.n_components_
        self._refuse_slanted("remove")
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
        return self._by_rows(X, partial(diagnostics.reconstruction_error, model=self._model))

    def hotelling_t2(self, X: Any) -> Array:
        """Return each row's squared Mahalanobis distance from the mean, inside the subspace."""
        return self._by_rows(X, partial(diagnostics.hotelling_t2, model=self._model))

    def score_samples(self, X: Any) -> Array:
        """Return each row's log-likelihood under probabilistic PCA (Tipping and Bishop 1999)."""
        return self._by_rows(X, partial(diagnostics.log_likelihood, model=self._model))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean log-likelihood of the rows."""
        if is_dask(X):
            from gpupca.distributed.dask_fit import score_chunks

            rows, _ = self._read_dask(X, y, sample_weight, Estimator._read)
            return score_chunks(rows, self._model)
        matrix = self._read(X, sample_weight)
        refuse_mask_as_y(y, matrix)
        return diagnostics.mean_log_likelihood(matrix, self._model)

    def get_covariance(self) -> Array:
        """Return the covariance that probabilistic PCA gives the data, in the data's own units."""
        return self._square_matrix(inverse=False)

    def get_precision(self) -> Array:
        """Return the inverse of `get_covariance()`."""
        return self._square_matrix(inverse=True)

    def _square_matrix(self, inverse: bool) -> Array:
        model, home = self._model, self._home
        with home.scope():
            result = diagnostics.model_covariance(model, home.f64, inverse)
            result = home.put(result, model.columns.precision.result)
            # No entry of a covariance or its inverse is larger than all of the diagonal.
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
        smaller = self._copy_with(self._model.truncate(int(k)), n_components=int(k))
        smaller._model.warn_if_tied()
        return smaller

    def _copy_with(self, model: Model, **parameters: Any) -> Self:
        new = copy.copy(self)
        if hasattr(self, "_sklearn_output_config"):
            new._sklearn_output_config = dict(self._sklearn_output_config)
        new.__dict__.update(parameters)
        new._keep(model)
        return new

    def summary(self) -> SummaryTable:
        """Return a printable table of each component's deviation, variance and share."""
        return SummaryTable.of(self._model)

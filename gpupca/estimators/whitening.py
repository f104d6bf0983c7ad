"""The Whitening estimator."""

from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, ClassVar, Self

from sklearn.base import OneToOneFeatureMixin

from gpupca.backends import Array, HostArray
from gpupca.data.inputs import batches_error, kind_of
from gpupca.estimators.attributes import fitted
from gpupca.estimators.base import (
    NON_NEGATIVE,
    Estimator,
    ExplainMixin,
    Interval,
    Stored,
    StrOptions,
)
from gpupca.estimators.pca import PCA
from gpupca.model.attempts import Attempt
from gpupca.model.stored import model_from, stored_model
from gpupca.model.whitener import Whitener
from gpupca.passes.blocks import Affine


class Whitening(ExplainMixin, Estimator):
    """A linear map that gives the rows the identity as their covariance. It keeps all p columns.

    Parameters
    ----------
    method : "zca" or "pca"
        "zca" stays as near the original columns as whitening can. "pca" orders them by variance.
    standardize : bool
        Whiten the correlation matrix, so that the columns' units do not matter.
    shrinkage : float
        From 0 to 1: whiten `(1 - shrinkage) * C + shrinkage * mean(diag(C)) * I` in place of the
        covariance C. At 0, a direction in which the rows vary only by rounding whitens to 0.
    ddof : float
        Variances divide by the total weight minus this.
    device : str or None
        None computes where the data is. "cuda", "mps" or "auto" sends host data there in blocks.

    Examples
    --------
    >>> import numpy as np
    >>> white = Whitening().fit_transform([[2, 3], [3, 4], [4, 5], [5, 6], [6, 5]])
    >>> abs(np.cov(white.T)).round(9)
    array([[1., 0.],
           [0., 1.]])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "method": [StrOptions({"zca", "pca"})],
        "standardize": ["boolean"],
        "shrinkage": [Interval(Real, 0, 1, closed="both")],
        "ddof": [NON_NEGATIVE],
        "device": "no_validation",
    }
    model_: Whitener

    def __init__(
        self,
        method: str = "zca",
        *,
        standardize: bool = False,
        shrinkage: float = 0.0,
        ddof: float = 1,
        device: Any = None,
    ) -> None:
        self.method = method
        self.standardize = standardize
        self.shrinkage = shrinkage
        self.ddof = ddof
        self.device = device

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit an array of shape (..., p), a DataFrame, a sparse matrix, Dask data or batches.

        `sample_weight` has shape `X.shape[:-1]` and counts repeats. `y` is ignored.
        """
        self._validate_params()
        pca = PCA(whiten=not self.shrinkage, standardize=self.standardize, ddof=self.ddof)
        pca.device = self.device
        # Find no more components than there are rows, whatever their weights.
        pca._fit(X, y, sample_weight, replace(pca._options(), counts_repeats=False))
        self._model = Whitener(pca.model_, self.method, float(self.shrinkage))
        self._record(pca.schema_, pca._output_backend)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, then whiten X."""
        if kind_of(X) == "batches":
            raise batches_error(X)
        with self._undone_on_failure():
            whiten = self.fit(X, y, sample_weight).model_.apply
            return self._by_rows(X, whiten, sample_weight=sample_weight)

    def transform(self, X: Any) -> Any:
        """Return X whitened, in its library and on its device."""
        return self._by_rows(X, self.model_.apply)

    def inverse_transform(self, X: Any) -> Array:
        """Return the rows that whiten to X. Directions that whiten to 0 come back at their mean."""
        return self._by_rows(X, partial(self.model_.apply, inverse=True), Estimator._read_scores)

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Return the input's names under "zca", whose columns match them, or else new names."""
        if self.model_.method == "zca":
            names = self._input_names(input_features)
            return OneToOneFeatureMixin.get_feature_names_out(self, names)
        return super().get_feature_names_out(input_features)

    def affine_map(self, inverse: bool = False) -> Affine:
        """Return the map of `transform`, or of `inverse_transform`, as `PCA.affine_map` does."""
        return self.model_.affine(inverse)

    @property
    def _attempts(self) -> tuple[Attempt, ...]:
        return self.model_.model.attempts

    def _result(self, values: HostArray) -> Array:
        return self._expose(values, self.model_.model.columns.precision.result)

    def whitening_matrix(self) -> Array:
        """Return the p x p matrix W for which `transform(X)` is `(X - mean_) @ W.T`."""
        return self._result(self.affine_map().linear)

    def coloring_matrix(self) -> Array:
        """Return the p x p matrix A for which `inverse_transform(Z)` is `Z @ A.T + mean_`."""
        return self._result(self.affine_map(inverse=True).linear)

    @fitted
    def mean_(self) -> Array:
        """The mean that is subtracted from rows."""
        return self._result(self.model_.model.columns.centre)

    @fitted
    def scale_(self) -> Array:
        """Each column's divisor: its standard deviation with `standardize=True`, and else 1."""
        return self._result(self.model_.model.columns.scale)

    @fitted
    def components_(self) -> Array:
        """The principal directions, min(n, p) x p."""
        return self._result(self.model_.model.components)

    @fitted
    def explained_variance_(self) -> Array:
        """The variance along each component, before shrinkage."""
        return self._result(self.model_.model.variances)

    @fitted
    def rank_(self) -> int:
        """The number of directions in which the rows vary by more than their rounding noise."""
        return int(self.model_.model.is_signal.sum())

    @property
    def _n_features_out(self) -> int:
        return self.n_features_in_

    def _stored(self) -> Stored:
        fit = self.model_
        return {**stored_model(fit.model), "method": fit.method, "shrinkage": fit.shrinkage}

    def _restore(self, stored: Stored) -> None:
        self._model = Whitener(model_from(stored), stored["method"], stored["shrinkage"])

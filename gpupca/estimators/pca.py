"""The PCA estimator."""

from dataclasses import replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils._param_validation import Interval, StrOptions

from gpupca.backends import HOST, Array, Backend, HostArray
from gpupca.data.batches import check_no_mask, data_of
from gpupca.data.inputs import kind_of
from gpupca.data.options import Options
from gpupca.data.schema import Schema
from gpupca.estimators.attributes import fitted
from gpupca.estimators.base import Stored
from gpupca.estimators.naming import described
from gpupca.estimators.pca_base import PCABase
from gpupca.estimators.sample import Sample
from gpupca.model.fitted import Model
from gpupca.model.rotation import alignment, itq, random_rotation, varimax
from gpupca.model.stored import model_from, stored_model
from gpupca.solvers.fit import fit_matrix
from gpupca.solvers.streamed import fit_batches

ROUTES = {
    **{route: route for route in ("auto", "covariance", "gram", "krylov", "qr")},
    "covariance_eigh": "covariance",
    "arpack": "krylov",
    "randomized": "krylov",
    "full": "qr",
}


class PCA(PCABase):
    """Exact principal component analysis, in the data's own library and on its device.

    It has every parameter, attribute and method of scikit-learn's PCA.

    Parameters
    ----------
    n_components : int, float, "mle" or None
        A count, a share of the variance to exceed, Minka's estimate, or all components.
    whiten : bool
        Give each score unit variance. A direction that is only rounding noise gives 0.
    center : bool
        Subtract the mean. False keeps angles about the origin, as cosine search needs.
    standardize : bool
        Divide each column by its standard deviation.
    ddof : float
        Variances divide by the total weight less this.
    normalize : bool
        Give each row of scores unit length.
    device : str or None
        None computes where the data is. "cuda", "mps" or "auto" sends host data there in blocks.
    svd_solver : str
        The route to start from: "auto", "covariance" ("covariance_eigh"), "gram",
        "krylov" ("randomized", "arpack") or "qr" ("full"). Each meets the accuracy contract.
    tol : float
        The relative error allowed in the variances, where that is looser than the contract.
    iterated_power : int or "auto"
        An integer stops the Krylov route after that many passes and two more, converged or not.
    n_oversamples : int
        The number of vectors in the Krylov block beyond `n_components`. At least 8 are used.
    random_state : int or None
        An integer seeds the Krylov start. Results repeat without one.
    copy, power_iteration_normalizer
        These are accepted from scikit-learn programs and ignored. The input is never changed.

    Examples
    --------
    >>> pca = PCA(1).fit([[2, 3], [3, 4], [4, 5], [5, 6], [6, 5]])
    >>> pca.components_.round(3)
    array([[0.828, 0.561]])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **PCABase._parameter_constraints,
        "svd_solver": [StrOptions(set(ROUTES))],
        "tol": [Interval(Real, 0, None, closed="left")],
        "iterated_power": [StrOptions({"auto"}), Interval(Integral, 0, None, closed="left")],
        "n_oversamples": [Interval(Integral, 1, None, closed="left")],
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
            route=ROUTES[self.svd_solver],
            tol=float(self.tol),
            passes=None if self.iterated_power == "auto" else int(self.iterated_power) + 2,
            oversamples=int(self.n_oversamples),
            seed=int(self.random_state) if isinstance(self.random_state, Integral) else 0,
        )

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit an array or store of shape (..., p), a table, a column of vectors or batches.

        The array may be sparse, or Dask's. `sample_weight` has shape `X.shape[:-1]` and counts
        repeats. `y` is ignored.
        """
        options = self._options()
        kind, is_single = kind_of(X), isinstance(X, list | tuple) and len(X) == 1
        if kind == "batches" and is_single and sample_weight is None:
            check_no_mask(X[0], "Batch 0")
            X = data_of(X[0])  # As an array, a single batch can take every solver.
            kind = kind_of(X)
        home: Backend
        if kind == "dask":
            from gpupca.distributed.dask_fit import fit_chunks

            rows, schema = self._read_dask(X, y, sample_weight)
            model, device_name = fit_chunks(rows, options)
            home = HOST
        elif kind == "batches":
            batches = self._batches(X, sample_weight)
            model, matrix = fit_batches(batches, options)
            assert batches.schema is not None
            schema, home, device_name = batches.schema, matrix.home, matrix.backend.f64.name
        else:
            matrix, schema = self._read_to_fit(X, y, sample_weight)
            model = fit_matrix(matrix, options)
            home, device_name = matrix.home, matrix.backend.name
        if self.svd_solver == "arpack" and self.n_components is None:
            model = model.truncate(model.size - 1)  # scikit-learn's ARPACK keeps one fewer.
        return self._accept(model, schema, home, device_name)

    def _accept(self, model: Model, schema: Schema, home: Backend, device_name: str) -> Self:
        """Take a model that has just been solved, after the checks that every fit makes."""
        if self.whiten:
            model.refuse_hidden_column()
        model.warn_if_tied()
        return self._take(model, schema, home, device_name)

    def _take(self, model: Model, schema: Schema, home: Backend, device_name: str) -> Self:
        self._keep(model)
        self._record(schema, home)
        self._device_name = device_name
        return self

    def rotate(self, method: str, X: Any = None) -> Self:
        """Return a new model whose scores are the unrotated ones times its `rotation_`.

        Lengths and angles stay as they are. "random" evens out the scores' variances, for rounding
        them to integers. "itq" suits their signs to serve as bits, and learns that from a sample of
        X. "varimax" makes each column of `loadings_` simple to read.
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
        self._fitted_schema().check(sample.schema, type(self).__name__)
        with sample.backend.scope():
            scores = sample.scores(model, bool(self.whiten), bool(self.normalize))
            return self._rotated_by(itq(sample.backend, scores, seed))

    def align(self, reference: Any) -> Self:
        """Return a new model, rotated so that its scores are closest to those of `reference`.

        A refitted model then goes on serving an index of the earlier model's scores.
        """
        model = self._unrotated()
        reference = reference.pca_ if hasattr(type(reference), "pca_") else reference
        if isinstance(reference, type) or not hasattr(reference, "_affine"):
            raise TypeError(
                f"The reference is {described(reference)}, whose scores are not a known linear "
                "map. Pass a fitted gpupca PCA, IncrementalPCA or Compressor."
            )
        self._fitted_schema().check(reference._fitted_schema(), "this model", "The reference")
        target = reference._affine()
        if (size := len(target.linear)) != model.size:
            raise ValueError(
                f"The reference gives {size} scores and this model {model.size}, so no rotation "
                f"turns these into those. Fit with n_components={size}."
            )
        return self._rotated_by(alignment(model, bool(self.whiten), target))

    def _unrotated(self) -> Model:
        if self._model.size == 0:
            raise ValueError("The model has 0 components to rotate. Fit at least one.")
        return replace(self._model, rotation=None)

    def _rotated_by(self, rotation: HostArray) -> Self:
        return self._copy_with(replace(self._model, rotation=rotation))

    @fitted
    def rotation_(self) -> Array | None:
        """The orthogonal k x k matrix that `rotate` or `align` gave this model, or else None."""
        rotation = self._model.rotation
        return None if rotation is None else self._result(rotation)

    @property
    def _model(self) -> Model:
        self._fitted_schema()
        return self._kept

    def _keep(self, model: Model) -> None:
        self._kept = model

    def _adopt(self, name: str, values: HostArray, before: HostArray) -> bool:
        """Adopt flipped components, since a component's sign is a free choice."""
        if name != "components_" or values.shape != before.shape:
            return False
        flips = np.where((values == -before).all(axis=1, keepdims=True), -1, 1)
        if not np.array_equal(values, before * flips):
            return False
        if (rotation := self._kept.rotation) is None:
            self._keep(replace(self._kept, directions=self._kept.components * flips))
        else:
            self._keep(replace(self._kept, rotation=rotation * flips.T))
        return True

    def _stored(self) -> Stored:
        return stored_model(self._model)

    def _restore(self, stored: Stored) -> None:
        self._keep(model_from(stored))

"""The PCA estimator."""

from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from gpupca.backends import HOST, Array, Backend, HostArray
from gpupca.data.batches import data_of, is_stream, refuse_mask
from gpupca.data.inputs import is_dask
from gpupca.data.options import Options
from gpupca.data.schema import Schema
from gpupca.estimators.attributes import fitted
from gpupca.estimators.base import (
    NON_NEGATIVE,
    NON_NEGATIVE_INT,
    POSITIVE_INT,
    Estimator,
    Stored,
    StrOptions,
    described,
)
from gpupca.estimators.pca_base import PCABase
from gpupca.estimators.sample import Sample
from gpupca.model.fitted import Model
from gpupca.model.rotation import alignment, itq, random_rotation, varimax
from gpupca.model.stored import model_from, stored_model
from gpupca.solvers.fit import fit_matrix
from gpupca.solvers.streamed import fit_batches

SOLVERS = {
    **{name: name for name in ("auto", "covariance", "gram", "krylov", "qr")},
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
            route=SOLVERS[self.svd_solver],
            tol=float(self.tol),
            passes=None if self.iterated_power == "auto" else int(self.iterated_power) + 2,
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
        if is_stream(X) and isinstance(X, list | tuple) and len(X) == 1 and sample_weight is None:
            refuse_mask(X[0], "Batch 0")
            X = data_of(X[0])  # As an array, a single batch can take every solver.
        home: Backend
        if is_dask(X):
            from gpupca.distributed.dask_fit import fit_chunks

            rows, schema = self._read_dask(X, y, sample_weight)
            model, device_name = fit_chunks(rows, options)
            home = HOST
        elif is_stream(X):
            batches = self._batches(X, sample_weight)
            model, matrix = fit_batches(batches, options)
            assert batches.schema is not None
            schema, home, device_name = batches.schema, matrix.home, matrix.backend.name
        else:
            matrix, schema = self._read_to_fit(X, y, sample_weight)
            model = fit_matrix(matrix, options)
            home, device_name = matrix.home, matrix.backend.name
        if self.svd_solver == "arpack" and self.n_components is None:
            model = model.truncate(model.size - 1)  # scikit-learn's ARPACK keeps one fewer.
        return self._accept(model, schema, home, device_name)

    def _accept(self, model: Model, schema: Schema, home: Backend, device_name: str) -> Self:
        """Check a model that has just been solved, and make it this estimator's fit."""
        if self.whiten:
            model.refuse_hidden_column()
        model.warn_if_tied()
        self._model = model
        self._record(schema, home, device_name)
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
    pca._record(source.schema_, source._home, source._device_name)
    return pca

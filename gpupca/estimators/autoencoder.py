"""The linear autoencoder estimator."""

import copy
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from gpupca.autoencoder.gradient import Config
from gpupca.autoencoder.training import DDOF_0, Network, train, train_on_batch
from gpupca.backends import Array, backend_on
from gpupca.data.inputs import Schema, kind_of
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.validation import check_not_collated
from gpupca.data.warning import warn_user
from gpupca.estimators.attributes import fitted, local_state
from gpupca.estimators.base import NON_NEGATIVE, POSITIVE_INT, Estimator, Interval, Stored
from gpupca.estimators.pca import PCA, pca_from
from gpupca.model.projection import project
from gpupca.model.stored import statistics_from, stored_statistics
from gpupca.passes.blocks import Affine

_WEIGHTS = ("encoder", "decoder", "spread")


class LinearAutoencoder(Estimator):
    """Reconstruct rows from `n_components` codes, with weights learnt by gradient descent.

    From random weights and with no eigensolver, `fit` comes within 0.1% of PCA's loss at any
    scale of the data, or gives a `ConvergenceWarning`.

    Parameters
    ----------
    n_components : int
        The number of codes.
    tied : bool
        Make the encoder the decoder's transpose.
    ordered : bool
        Learn the principal components themselves, largest first (Bao et al. 2020). False is the
        plain loss, whose weights are a rotation (tied) or an invertible mixing (untied) of them.
    batch_size : int or None
        The rows in a step of `fit`, or all of them. When an epoch of mini-batches no longer
        lowers the loss by 0.1%, their gradients are summed into one step an epoch.
    learning_rate : float
        The fraction, up to 1, of the natural-gradient step. It has no units.
    max_iter : int
        The most epochs that `fit` runs.
    tol : float
        `fit` goes on until a full step would rotate no code by more than this many radians, or
        1e-4 if that is less. The loss comes within 0.1% whatever it is.
    random_state : int, RandomState or None
        Seeds the first weights and the shuffling. Results repeat without one.
    device : str or None
        None computes where the data is. "cuda", "mps" or "auto" sends host data there in blocks.

    Examples
    --------
    >>> model = LinearAutoencoder(1).fit([[2, 3], [3, 4], [4, 5], [5, 6], [6, 5]])
    >>> model.encoder_.round(3)
    array([[0.828, 0.561]])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_components": [POSITIVE_INT],
        "tied": ["boolean"],
        "ordered": ["boolean"],
        "batch_size": [POSITIVE_INT, None],
        "learning_rate": [Interval(Real, 0, 1, closed="right")],
        "max_iter": [POSITIVE_INT],
        "tol": [NON_NEGATIVE],
        "random_state": ["random_state"],
        "device": "no_validation",
    }
    _fit_attributes = (*Estimator._fit_attributes, "_losses", "_steps")
    _losses: list[float]
    _steps: int
    model_: Network

    def __init__(
        self,
        n_components: int,
        *,
        tied: bool = False,
        ordered: bool = True,
        batch_size: int | None = None,
        learning_rate: float = 1.0,
        max_iter: int = 2000,
        tol: float = 1e-6,
        random_state: Any = None,
        device: Any = None,
    ) -> None:
        self.n_components = n_components
        self.tied = tied
        self.ordered = ordered
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.max_iter = max_iter
        self.tol = tol
        self.random_state = random_state
        self.device = device

    def _config(self) -> Config:
        self._validate_params()
        seed = self.random_state or 0
        if isinstance(seed, np.random.RandomState):
            seed = copy.deepcopy(seed).randint(2**31)  # It may be NumPy's global generator.
        tied, ordered, rate = bool(self.tied), bool(self.ordered), float(self.learning_rate)
        epochs = self.batch_size, self.max_iter, self.tol
        return Config(int(self.n_components), tied, ordered, rate, int(seed), *epochs)

    def _read_array(self, X: Any, y: Any, sample_weight: Any) -> tuple[Matrix, Schema]:
        if kind_of(X) == "batches":
            raise TypeError(
                "LinearAutoencoder takes one array at a time, but got an iterable of batches. "
                "Pass each batch to partial_fit."
            )
        return self._read_to_fit(X, y, sample_weight)

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train from random weights on an array of shape (..., p), a DataFrame or a sparse matrix.

        `sample_weight` has shape `X.shape[:-1]` and counts repeats. `y` is ignored.
        """
        config = self._config()
        matrix, schema = self._read_array(X, y, sample_weight)
        Options(config.codes, ddof=0).check_size(matrix.weight, matrix.count, matrix.width)
        network, losses, converged = train(matrix, config)
        if not converged:
            warn_user(
                f"LinearAutoencoder stopped at max_iter={self.max_iter} epochs before it "
                "converged, so its loss may be more than 0.1% above PCA's. Raise max_iter, or use "
                "gpupca.PCA.",
                ConvergenceWarning,
            )
        self._model, self._losses, self._steps = network, losses, len(losses) - 1
        self._record(schema, matrix.output_backend)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, then encode X."""
        with self._undone_on_failure():
            matrix = self.fit(X, y, sample_weight)._read(X, sample_weight)
            return project(matrix, self.affine_map())

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one step on a batch of any number of rows, toward the best fit to all rows seen."""
        config = self._config()
        check_not_collated(X, "X")
        matrix, schema = self._read_array(X, y, sample_weight)
        self._apply_edits()
        with local_state(self).lock:
            self._step(matrix, schema, config)
        return self

    def _step(self, matrix: Matrix, schema: Schema, config: Config) -> None:
        network = None if self._fit_schema is None else self._model
        if self._fit_schema is None:
            DDOF_0.check_size(matrix.weight, matrix.count, matrix.width)
        else:
            self._fit_schema.check(schema, type(self).__name__)
        if (k := config.codes) > matrix.width:
            raise ValueError(
                f"n_components={k} invalid for n_features={matrix.width}. Ask for fewer."
            )
        if network is not None and k != len(network.encoder):
            raise ValueError(
                f"n_components={k}, but the weights have {len(network.encoder)} codes. "
                "Set it back to go on training, or call fit to start again."
            )
        if matrix.count == 0:
            return
        self._model, loss = train_on_batch(network, matrix, config)
        if network is None:
            self._losses, self._steps = [], 0
        self._losses.append(loss)
        self._steps += 1
        self._record(self._fit_schema or schema, matrix.output_backend)

    @fitted
    def encoder_(self) -> Array:
        """The k x p weights for which the codes are `(X - mean_) @ encoder_.T`."""
        return self._result(self.model_.encoder)

    @fitted
    def decoder_(self) -> Array:
        """The p x k weights, with unit columns. Rows decode as `codes @ decoder_.T + mean_`."""
        return self._result(self.model_.decoder)

    @fitted
    def mean_(self) -> Array:
        """The mean of all the rows seen."""
        return self._result(self.model_.columns.mean)

    @fitted
    def loss_curve_(self) -> list[float]:
        """The mean squared distance from a row to its reconstruction, as training went on.

        `fit` records it at the start and after each epoch, `partial_fit` for each batch before
        its step.
        """
        return list(self._losses)

    @fitted
    def n_iter_(self) -> int:
        """The epochs of `fit`, plus the steps of `partial_fit`."""
        return self._steps

    @fitted
    def n_components_(self) -> int:
        """The number of codes."""
        return len(self.model_.encoder)

    def affine_map(self, inverse: bool = False) -> Affine:
        """Return the map of `transform`, or of `inverse_transform`, as `PCA.affine_map` does."""
        return self.model_.decoding if inverse else self.model_.encoding

    def transform(self, X: Any) -> Any:
        """Return the codes of X, (..., k), in its library and on its device."""
        return project(self._read(X), self.affine_map())

    def inverse_transform(self, X: Any) -> Array:
        """Return the rows that these codes decode to."""
        return project(self._read_scores(X), self.affine_map(inverse=True))

    def to_pca(self, *, ddof: float = 1) -> PCA:
        """Return a fitted `PCA` of the learnt subspace, whose axes make the codes uncorrelated.

        It is as near the exact PCA as the training came. After `partial_fit`, its variances are
        running estimates, which can be a little low.
        """
        columns, k = self.model_.columns, self.n_components_
        PCA(k, ddof=ddof)._options().check_size(columns.weight, columns.count, columns.width)
        model = self.model_.to_model(float(ddof))
        pca = pca_from(model, self, n_components=k, ddof=ddof, device=self.device)
        pca._device_name = backend_on(self.device, self._output_backend).name
        return pca

    def _stored(self) -> Stored:
        network = self.model_
        return {
            **{name: getattr(network, name) for name in _WEIGHTS},
            **stored_statistics(network.columns),
            "loss_curve": np.asarray(self._losses),
            "n_iter": self._steps,
            "final_loss": network.loss,
        }

    def _restore(self, stored: Stored) -> None:
        columns = statistics_from(stored, center=True, standardize=False, ddof=DDOF_0.ddof)
        weights = {name: stored[name] for name in _WEIGHTS}
        self._model = Network(columns, **weights, loss=stored["final_loss"])
        self._losses, self._steps = stored["loss_curve"].tolist(), stored["n_iter"]

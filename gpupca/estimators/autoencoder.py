"""The linear autoencoder estimator."""

import copy
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils._param_validation import Interval

from gpupca.autoencoder.gradient import Rule
from gpupca.autoencoder.network import Network
from gpupca.autoencoder.rows import BY_WEIGHT
from gpupca.autoencoder.training import Schedule, train, train_on_batch
from gpupca.backends import Array, HostArray, backend_on
from gpupca.data.inputs import kind_of
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.schema import Schema
from gpupca.data.validation import check_not_collated
from gpupca.data.warning import warn_user
from gpupca.estimators.attributes import fitted
from gpupca.estimators.base import Estimator, Stored
from gpupca.estimators.identity import identity_of
from gpupca.estimators.pca import PCA
from gpupca.model.affine import Affine
from gpupca.model.projection import project
from gpupca.model.stored import statistics_from, stored_statistics

_WEIGHTS = ("encoder", "decoder", "spread")


class LinearAutoencoder(Estimator):
    """Rebuild rows from `n_components` codes, with weights learnt by gradient descent.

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
        The share, up to 1, of the step that the curvature asks for. It has no units.
    max_iter : int
        The most epochs that `fit` runs.
    tol : float
        `fit` goes on until a whole step would turn no code by more than this many radians, or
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
        "n_components": [Interval(Integral, 1, None, closed="left")],
        "tied": ["boolean"],
        "ordered": ["boolean"],
        "batch_size": [Interval(Integral, 1, None, closed="left"), None],
        "learning_rate": [Interval(Real, 0, 1, closed="right")],
        "max_iter": [Interval(Integral, 1, None, closed="left")],
        "tol": [Interval(Real, 0, None, closed="left")],
        "random_state": ["random_state"],
        "device": "no_validation",
    }

    _trained: Network
    _losses: list[float]
    _steps: int
    _final_loss: float | None  # Only `fit` knows the loss of the last weights on all the rows.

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

    def _rule(self) -> Rule:
        self._validate_params()
        seed = self.random_state or 0
        if isinstance(seed, np.random.RandomState):
            seed = copy.deepcopy(seed).randint(2**31)  # It may be NumPy's global generator.
        tied, ordered, rate = bool(self.tied), bool(self.ordered), float(self.learning_rate)
        return Rule(int(self.n_components), tied, ordered, rate, int(seed))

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
        rule = self._rule()
        matrix, schema = self._read_array(X, y, sample_weight)
        Options(rule.codes, ddof=0).check_size(matrix.weight, matrix.count, matrix.width)
        training = train(matrix, rule, Schedule(self.batch_size, self.max_iter, self.tol))
        if not training.converged:
            warn_user(
                f"LinearAutoencoder stopped at max_iter={self.max_iter} epochs before it "
                "converged, so its loss may be more than 0.1% above PCA's. Raise max_iter, or use "
                "gpupca.PCA.",
                ConvergenceWarning,
            )
        self._trained, self._losses = training.network, training.losses
        self._steps, self._final_loss = len(training.losses) - 1, training.losses[-1]
        self._record(schema, matrix.home)
        return self

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Fit, then encode X."""
        with self._undone_on_failure():
            matrix = self.fit(X, y, sample_weight)._read(X, sample_weight)
            return project(matrix, self._affine())

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Take one step on a batch of any number of rows, toward the best fit to all rows seen."""
        rule = self._rule()
        check_not_collated(X, "X")
        matrix, schema = self._read_array(X, y, sample_weight)
        with identity_of(self).lock:
            self._step(matrix, schema, rule)
        return self

    def _step(self, matrix: Matrix, schema: Schema, rule: Rule) -> None:
        network = None if self._schema is None else self._trained
        if self._schema is None:
            BY_WEIGHT.check_size(matrix.weight, matrix.count, matrix.width)
        else:
            self._schema.check(schema, type(self).__name__)
        if rule.codes > matrix.width:
            raise ValueError(
                f"n_components={rule.codes} invalid for n_features={matrix.width}. Ask for fewer."
            )
        if network is not None and rule.codes != len(network.encoder):
            raise ValueError(
                f"n_components={rule.codes}, but the weights have {len(network.encoder)} codes. "
                "Set it back to go on training, or call fit to start again."
            )
        if matrix.count == 0:
            return
        self._trained, loss = train_on_batch(network, matrix, rule)
        if network is None:
            self._losses, self._steps = [], 0
        self._losses.append(loss)
        self._steps, self._final_loss = self._steps + 1, None
        self._record(self._schema or schema, matrix.home)

    @property
    def _network(self) -> Network:
        self._fitted_schema()
        return self._trained

    def _result(self, values: HostArray) -> Array:
        return self._expose(values, self._network.columns.precision.result)

    @fitted
    def encoder_(self) -> Array:
        """The k x p weights for which the codes are `(X - mean_) @ encoder_.T`."""
        return self._result(self._network.encoder)

    @fitted
    def decoder_(self) -> Array:
        """The p x k weights, with unit columns. Rows decode as `codes @ decoder_.T + mean_`."""
        return self._result(self._network.decoder)

    @fitted
    def mean_(self) -> Array:
        """The mean of all the rows seen."""
        return self._result(self._network.columns.mean)

    @fitted
    def loss_curve_(self) -> list[float]:
        """The mean squared distance from a row to its reconstruction, as training went on.

        `fit` records it at the start and after each epoch, `partial_fit` for each batch before
        its step.
        """
        self._fitted_schema()
        return list(self._losses)

    @fitted
    def n_iter_(self) -> int:
        """The epochs of `fit`, plus the steps of `partial_fit`."""
        self._fitted_schema()
        return self._steps

    @fitted
    def n_components_(self) -> int:
        return len(self._network.encoder)

    @property
    def _n_features_out(self) -> int:
        return self.n_components_

    def _affine(self, inverse: bool = False) -> Affine:
        return self._network.decoding if inverse else self._network.encoding

    def transform(self, X: Any) -> Any:
        """Return the codes of X, (..., k), in its library and on its device."""
        return project(self._read(X), self._affine())

    def inverse_transform(self, X: Any) -> Array:
        """Return the rows that these codes decode to."""
        return project(self._read_scores(X, self.n_components_), self._affine(inverse=True))

    def to_pca(self, *, ddof: float = 1) -> PCA:
        """Return a fitted `PCA` of the learnt subspace, whose axes make the codes uncorrelated.

        It is as near the exact PCA as the training came. After `partial_fit`, its variances are
        running estimates, which can be a little low.
        """
        columns = self._network.columns
        pca = PCA(self.n_components_, ddof=ddof, device=self.device)
        pca._options().check_size(columns.weight, columns.count, columns.width)
        model = self._network.to_model(float(ddof), self._final_loss)
        device_name = backend_on(self.device, self._home).name
        return pca._take(model, self._fitted_schema(), self._home, device_name)

    def _stored(self) -> Stored:
        network = self._network
        return {
            **{name: getattr(network, name) for name in _WEIGHTS},
            **stored_statistics(network.columns),
            "loss_curve": np.asarray(self._losses),
            "n_iter": self._steps,
            "final_loss": self._final_loss,
        }

    def _restore(self, stored: Stored) -> None:
        columns = statistics_from(stored, center=True, standardize=False, ddof=BY_WEIGHT.ddof)
        self._trained = Network(columns, **{name: stored[name] for name in _WEIGHTS})
        self._losses = stored["loss_curve"].tolist()
        self._steps, self._final_loss = stored["n_iter"], stored["final_loss"]

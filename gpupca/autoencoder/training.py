"""The training loops: epochs over one matrix, and single steps on batches as they come."""

from dataclasses import dataclass, replace

import numpy as np

from gpupca.autoencoder.gradient import RESOLUTION, Gradient, Rule, frame_of, normalised
from gpupca.autoencoder.network import Network
from gpupca.autoencoder.rows import UnitRows, columns_of, pooled_columns, unit_of
from gpupca.backends import HOST, Array, Backend
from gpupca.backends.norms import norm
from gpupca.data.matrix import Matrix
from gpupca.data.memory import require
from gpupca.moments.columns import Columns
from gpupca.solvers.eigen.orthonormal import orthonormalise, random_columns

PROMISED_EXCESS = 1e-3  # The manual promises a loss within this share of the least possible.
MARGIN = 10  # The excess is only estimated, so this safety factor was chosen.
SPARE_DIRECTIONS = 16  # Batches remember 2k directions and these, chosen to get past close ties.
LOOSEST_TOL = 1e-4  # This was chosen because a looser one can take a saddle for the optimum.
SHAKE = 0.03  # This turn, in radians, was chosen to leave a saddle and undo little training.
LEAST_EPOCHS = 3  # The axes of random weights take two steps to sort out small variances.
ARRAYS_HELD = 32  # Training is taken to hold at most this many arrays of the decoder's size.
LOSS_ROUNDING = 1e-9  # A loss may rise by this share, which is float64's accuracy contract.


@dataclass(frozen=True)
class Schedule:
    batch_size: int | None
    epochs: int
    tol: float


@dataclass(frozen=True)
class Training:
    network: Network
    losses: list[float]  # The loss of the random start comes first, and then one for each epoch.
    converged: bool


@dataclass(frozen=True)
class _Weights:
    decoder: Array
    spread: Array  # This is `Network.spread` in the units of `UnitRows`.

    @classmethod
    def random(cls, backend: Backend, width: int, rule: Rule) -> "_Weights":
        what = f"Training {rule.codes} codes of {width} columns"
        require(backend, ARRAYS_HELD * width * rule.codes, what, "Ask for fewer components.")
        decoder = normalised(backend, random_columns(backend, width, rule.codes, rule.seed), rule)
        return cls(decoder, backend.zeros((width, rule.codes)))

    def network(self, columns: Columns, rule: Rule) -> Network:
        spread = HOST.put(self.spread) * unit_of(columns)
        return Network.of(columns, HOST.put(self.decoder), spread, rule)


class _Descent:
    """The best weights so far, with their gradient over all the rows, and each epoch's loss."""

    def __init__(self, rows: UnitRows, total: float, rule: Rule, schedule: Schedule) -> None:
        self.rows, self.total, self.rule, self.schedule = rows, total, rule, schedule
        self.backend = rows.backend
        self.gradient, loss = self._measure(_Weights.random(self.backend, rows.matrix.width, rule))
        self.losses = [loss]

    @property
    def weights(self) -> _Weights:
        return _Weights(self.gradient.decoder, self.gradient.spread)

    @property
    def converged(self) -> bool:
        tol, excess = min(self.schedule.tol, LOOSEST_TOL), PROMISED_EXCESS / MARGIN
        return self.gradient.has_converged(self.losses[-1], self.rule, tol, excess)

    @property
    def epochs_left(self) -> int:
        return self.schedule.epochs + 1 - len(self.losses)

    def _measure(self, weights: _Weights) -> tuple[Gradient, float]:
        frame = frame_of(self.backend, weights.decoder, weights.spread, self.rule)
        cross, squares = self.rows.products(frame)
        covariance = self.backend.to_host(squares)
        loss = self.rows.loss(frame, self.total, float(covariance.trace()))
        return Gradient(self.backend, weights.decoder, frame, cross, covariance), loss

    def end_epoch(self, weights: _Weights, surely_better: bool = False) -> bool:
        """Move to these weights and return True, unless the loss rises by more than rounding."""
        gradient, loss = self._measure(weights)
        last = self.losses[-1]
        accepted = surely_better or loss <= last * (1 + LOSS_ROUNDING) + RESOLUTION * np.sqrt(last)
        if accepted:
            self.gradient = gradient
        self.losses.append(loss if accepted else last)
        return bool(accepted)

    def shake(self) -> None:
        """Turn the weights a little, as mini-batches can end on a saddle, which has no gradient."""
        weights, backend, rule = self.weights, self.backend, self.rule
        noise = random_columns(backend, self.rows.matrix.width, rule.codes, rule.seed + 1)
        decoder = normalised(backend, weights.decoder + SHAKE * noise, rule)
        self.gradient = self._measure(_Weights(decoder, weights.spread))[0]


def train(matrix: Matrix, rule: Rule, schedule: Schedule) -> Training:
    with matrix.scope():
        columns = columns_of(matrix)
        rows, unit = UnitRows.of(matrix, columns), unit_of(columns)
        total = (norm(columns.deviation) / unit) ** 2
        descent = _Descent(rows.condensed(rule.codes), total, rule, schedule)
        if schedule.batch_size is not None and schedule.batch_size < matrix.count:
            _mini_batch_epochs(descent, rows, schedule.batch_size)
        converged = _full_batch_epochs(descent)
        losses = [loss * unit * unit for loss in descent.losses]
        return Training(descent.weights.network(columns, rule), losses, converged)


def _full_batch_epochs(descent: _Descent) -> bool:
    """Step with Nesterov's momentum, dropped when it points uphill. Return whether it converged."""
    backend, rule, xp = descent.backend, descent.rule, descent.backend.xp
    previous, run = descent.gradient.decoder, 0
    for epoch in range(1, descent.epochs_left + 1):
        gradient = descent.gradient
        stepped = normalised(backend, gradient.decoder + gradient.step(rule), rule)
        velocity, previous = stepped - previous, stepped
        if float(xp.sum((stepped - gradient.decoder) * velocity)) < 0:
            run = 0
        ahead = normalised(backend, stepped + run / (run + 3) * velocity, rule) if run else stepped
        accepted = descent.end_epoch(_Weights(ahead, gradient.spread), surely_better=run == 0)
        run = run + 1 if accepted else 0
        if epoch >= LEAST_EPOCHS and descent.converged:
            return True
    return False


def _mini_batch_epochs(descent: _Descent, rows: UnitRows, batch_size: int) -> None:
    """Step through shuffled batches, until their noise is larger than what is left to gain."""
    matrix, rule = rows.matrix, descent.rule
    counted = np.flatnonzero(matrix.host_weights())
    shuffler, weights, seen = np.random.default_rng(rule.seed), descent.weights, 0.0
    while descent.epochs_left:
        order = shuffler.permutation(counted)
        for start in range(0, len(order), batch_size):
            batch = rows.batch(np.sort(order[start : start + batch_size]))
            seen += batch.matrix.weight
            weights = _noisy_step(batch, weights, batch.matrix.weight / seen, rule)[0]
        descent.end_epoch(weights)
        if descent.losses[-1] >= (1 - PROMISED_EXCESS) * descent.losses[-2]:
            break
    if descent.epochs_left:
        descent.shake()


def _noisy_step(
    batch: UnitRows, weights: _Weights, share: float, rule: Rule
) -> tuple[_Weights, Array, float]:
    """Take a step on a batch that is `share` of the rows seen.

    The batch's gradient is averaged with that of the earlier rows, for which `spread` stands. It
    remembers more directions than there are codes, or close variances at the cut would stall it.
    Return the new weights, the frame that the step started from, and the batch's variance in it.
    """
    backend, xp, codes = batch.backend, batch.backend.xp, rule.codes
    frame = frame_of(backend, weights.decoder, weights.spread, rule)
    # The probe has the axes of what is remembered, and random axes where nothing is yet.
    width, known = weights.spread.shape
    size = min(width, 2 * codes + SPARE_DIRECTIONS)
    padded = xp.concat([weights.spread, backend.zeros((width, size - known))], axis=1)
    noise = random_columns(backend, width, size, rule.seed + 2)
    probe = orthonormalise(backend, padded + RESOLUTION * noise)
    both = xp.concat([frame, probe], axis=1)
    cross, squares = batch.products(both)
    remembered = weights.spread.T @ both
    kept = float(xp.linalg.trace(squares[:codes, :codes]))
    cross = share * cross + (1 - share) * (weights.spread @ remembered)
    squares = backend.to_host(share * squares + (1 - share) * (remembered.T @ remembered))
    gradient = Gradient(backend, weights.decoder, frame, cross[:, :codes], squares[:codes, :codes])
    memory = Gradient(backend, probe, probe, cross[:, codes:], squares[codes:, codes:])
    decoder = normalised(backend, weights.decoder + gradient.step(rule), rule)
    return _Weights(decoder, memory.spread), frame, kept


def train_on_batch(network: Network | None, matrix: Matrix, rule: Rule) -> tuple[Network, float]:
    """Return the network after one step, and the batch's loss before that step."""
    with matrix.scope():
        backend, own = matrix.backend.f64, columns_of(matrix)
        columns, between = (own, 0.0) if network is None else pooled_columns(network.columns, own)
        share, unit = own.weight / columns.weight, unit_of(columns)
        # With its centre moved by this, the batch's scatter includes the term between the means.
        apart = between / np.sqrt(own.weight)
        batch = UnitRows.of(matrix, columns)
        batch = replace(batch, centre=own.mean, centre_rest=own.mean_rest - apart)
        if network is None:
            weights = _Weights.random(backend, matrix.width, rule)
        else:
            decoder = normalised(backend, backend.put(network.decoder), rule)
            weights = _Weights(decoder, backend.put(network.spread / unit))
        weights, frame, kept = _noisy_step(batch, weights, share, rule)
        total = (norm(np.hypot(own.deviation, apart)) / unit) ** 2
        return weights.network(columns, rule), batch.loss(frame, total, kept) * unit * unit

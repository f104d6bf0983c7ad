"""The trained network, and its training loops: epochs over a matrix, and one step per batch."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from gpupca.autoencoder.gradient import (
    RESOLUTION,
    Config,
    Gradient,
    ScaledRows,
    basis_of,
    normalised,
    scale_of,
)
from gpupca.backends import HOST, Array, Backend, HostArray
from gpupca.backends.base import column_norms, norm, require
from gpupca.backends.checks import AccuracyError
from gpupca.data.matrix import Matrix
from gpupca.data.options import Options
from gpupca.data.precision import coarser
from gpupca.model.fitted import Model, sign_flips
from gpupca.moments.moments import ColumnStats, pooled
from gpupca.passes.blocks import Affine
from gpupca.passes.stream import exact_moments
from gpupca.solvers.accuracy import checked_columns
from gpupca.solvers.eigen.subspace import orthonormalise, random_columns

DDOF_0 = Options(ddof=0)
MAX_EXCESS = 1e-3  # the documented bound on the loss above PCA's, relative
SAFETY_FACTOR = 10  # on the estimate of that excess
OVERSAMPLING = 16  # steps on batches track 2k + 16 directions, to get past close variances
MAX_TOL = 1e-4  # a looser `tol` can take a saddle point for the optimum
PERTURBATION = 0.03  # radians: enough to leave a saddle point, and little training is lost
MIN_EPOCHS = 3  # from random weights, small variances take two steps to separate
WORKSPACE_ARRAYS = 32  # an allowance, in arrays of the decoder's size
LOSS_RTOL = 1e-9  # a loss may rise by this from rounding, as in the float64 contract
RUNNING_RESOLUTION = 1e-9  # a running covariance keeps the rounding of its first, random basis


@dataclass(frozen=True)
class Network:
    """A trained autoencoder, on the host in float64."""

    columns: ColumnStats
    encoder: HostArray  # (k, p)
    decoder: HostArray  # (p, k)
    spread: HostArray  # (p, k or more): `spread @ spread.T` is the covariance's leading part
    loss: float | None = None  # on all the rows, which only `train` measures

    @cached_property
    def encoding(self) -> Affine:
        return Affine.about(self.columns, self.encoder)

    @cached_property
    def decoding(self) -> Affine:
        return Affine.to_rows(self.decoder, self.columns.mean)

    def to_model(self, ddof: float) -> Model:
        """Return a PCA model, by orthogonalising the decoder and decorrelating the codes."""
        columns, root_weight = replace(self.columns, ddof=ddof), np.sqrt(self.columns.weight)
        basis, total, loss = orthonormalise(HOST, self.decoder), columns.total_norm, self.loss
        values, rotation = HOST.svd(self.spread.T @ basis * root_weight)
        left = total * np.sqrt(max(1 - (norm(values) / (total or 1.0)) ** 2, 0))
        dropped = np.sqrt(loss) * root_weight if loss else left  # A tiny loss underflows to 0.
        resolution = np.asarray(total * (RUNNING_RESOLUTION if loss is None else RESOLUTION))
        components = (basis @ rotation).T
        model = Model.of(columns, components, values, resolution, float(dropped), "autoencoder")
        model.check_no_overflow()
        return model


def _column_stats(matrix: Matrix) -> ColumnStats:
    """Return the column statistics at any scale of the data, and refuse NaN."""
    moments = exact_moments(matrix, diagonal=True)
    with suppress(AccuracyError):
        return checked_columns(matrix, moments, DDOF_0)
    columns, f64 = moments.columns(DDOF_0), matrix.backend.f64
    mean = f64.asarray(columns.mean)
    norms = (column_norms(matrix.weighted_block(rows, mean)) for rows in matrix.dense_blocks())
    return replace(columns, norms=reduce(np.hypot, norms))


def _pooled_stats(first: ColumnStats, second: ColumnStats) -> tuple[ColumnStats, HostArray]:
    """Return the statistics of both sets of rows, and the `pooled` term between their means."""
    step, between = pooled(first.weight, second.weight, second.mean_from(first))
    norms = np.hypot(np.hypot(first.norms, second.norms), between)
    weight, count = first.weight + second.weight, first.count + second.count
    offset, precision = first.mean_rest + step, coarser(first.precision, second.precision)
    return ColumnStats.of(first.mean, offset, norms, weight, count, precision, DDOF_0), between


@dataclass(frozen=True)
class _Weights:
    decoder: Array
    spread: Array  # `Network.spread`, in the units of `ScaledRows`

    @classmethod
    def random(cls, backend: Backend, width: int, config: Config) -> "_Weights":
        what = f"Training {config.codes} codes of {width} columns"
        require(backend, WORKSPACE_ARRAYS * width * config.codes, what, "Ask for fewer components.")
        start = random_columns(backend, width, config.codes, config.seed)
        return cls(normalised(backend, start, config), backend.zeros((width, config.codes)))

    def network(self, columns: ColumnStats, config: Config) -> Network:
        decoder, spread = HOST.asarray(self.decoder), HOST.asarray(self.spread) * scale_of(columns)
        if config.ordered:
            decoder = decoder * sign_flips(np, decoder.T).T
        encoder = decoder.T
        if not config.is_orthonormal:
            basis, mixing = np.linalg.qr(decoder)
            encoder = np.linalg.solve(mixing, basis.T)
        encoder, decoder, spread = map(np.ascontiguousarray, (encoder, decoder, spread))
        return Network(columns, encoder, decoder, spread)


class _Descent:
    """The best weights so far, with their gradient over all the rows, and each epoch's loss."""

    def __init__(self, rows: ScaledRows, total: float, config: Config) -> None:
        self.rows, self.total, self.config, self.backend = rows, total, config, rows.backend
        self.gradient, loss = self._measure(
            _Weights.random(self.backend, rows.matrix.width, config)
        )
        self.losses = [loss]

    @property
    def weights(self) -> _Weights:
        return _Weights(self.gradient.decoder, self.gradient.spread)

    @property
    def converged(self) -> bool:
        tol, excess = min(self.config.tol, MAX_TOL), MAX_EXCESS / SAFETY_FACTOR
        return self.gradient.has_converged(self.losses[-1], self.config, tol, excess)

    @property
    def epochs_left(self) -> int:
        return self.config.max_epochs + 1 - len(self.losses)

    def _measure(self, weights: _Weights) -> tuple[Gradient, float]:
        basis = basis_of(self.backend, weights.decoder, weights.spread, self.config)
        cross, squares = self.rows.products(basis)
        covariance = self.backend.to_host(squares)
        loss = self.rows.loss(basis, self.total, float(covariance.trace()))
        return Gradient(self.backend, weights.decoder, basis, cross, covariance), loss

    def end_epoch(self, weights: _Weights, force: bool = False) -> bool:
        """Move to these weights and return True, unless the loss rises by more than rounding."""
        gradient, loss = self._measure(weights)
        last = self.losses[-1]
        accepted = force or loss <= last * (1 + LOSS_RTOL) + RESOLUTION * np.sqrt(last)
        if accepted:
            self.gradient = gradient
        self.losses.append(loss if accepted else last)
        return bool(accepted)

    def perturb(self) -> None:
        """Add noise to the weights, since mini-batches can end at a saddle point."""
        weights, backend, config = self.weights, self.backend, self.config
        noise = random_columns(backend, self.rows.matrix.width, config.codes, config.seed + 1)
        decoder = normalised(backend, weights.decoder + PERTURBATION * noise, config)
        self.gradient = self._measure(_Weights(decoder, weights.spread))[0]


def train(matrix: Matrix, config: Config) -> tuple[Network, list[float], bool]:
    """Return the network, the loss at the start and after each epoch, and whether it converged."""
    with matrix.scope():
        columns = _column_stats(matrix)
        rows, scale = ScaledRows.of(matrix, columns), scale_of(columns)
        total = (norm(columns.deviation) / scale) ** 2
        descent = _Descent(rows.reduced(config.codes), total, config)
        if config.batch_size is not None and config.batch_size < matrix.count:
            _mini_batch_epochs(descent, rows, config.batch_size)
        converged = _full_batch_epochs(descent)
        losses = [loss * scale * scale for loss in descent.losses]
        network = descent.weights.network(columns, config)
        return replace(network, loss=losses[-1]), losses, converged


def _full_batch_epochs(descent: _Descent) -> bool:
    """Step with Nesterov's momentum and adaptive restarts. Return whether it converged."""
    backend, config, xp = descent.backend, descent.config, descent.backend.xp
    previous, run = descent.gradient.decoder, 0
    for epoch in range(1, descent.epochs_left + 1):
        gradient = descent.gradient
        stepped = normalised(backend, gradient.decoder + gradient.step(config), config)
        velocity, previous = stepped - previous, stepped
        if float(xp.sum((stepped - gradient.decoder) * velocity)) < 0:
            run = 0
        ahead = (
            normalised(backend, stepped + run / (run + 3) * velocity, config) if run else stepped
        )
        accepted = descent.end_epoch(_Weights(ahead, gradient.spread), force=run == 0)
        run = run + 1 if accepted else 0
        if epoch >= MIN_EPOCHS and descent.converged:
            return True
    return False


def _mini_batch_epochs(descent: _Descent, rows: ScaledRows, batch_size: int) -> None:
    """Step through shuffled batches, until their noise is larger than what is left to gain."""
    matrix, config = rows.matrix, descent.config
    counted = np.flatnonzero(matrix.host_weights())
    shuffler, weights, seen = np.random.default_rng(config.seed), descent.weights, 0.0
    while descent.epochs_left:
        order = shuffler.permutation(counted)
        for start in range(0, len(order), batch_size):
            batch = rows.batch(np.sort(order[start : start + batch_size]))
            seen += batch.matrix.weight
            weights = _batch_step(batch, weights, batch.matrix.weight / seen, config)[0]
        descent.end_epoch(weights)
        if descent.losses[-1] >= (1 - MAX_EXCESS) * descent.losses[-2]:
            break
    if descent.epochs_left:
        descent.perturb()


def _batch_step(
    batch: ScaledRows, weights: _Weights, fraction: float, config: Config
) -> tuple[_Weights, Array, float]:
    """Take a step on a batch that has `fraction` of the weight seen so far.

    Its products are averaged with the earlier rows', whose covariance is `spread @ spread.T`.
    Return the new weights, the basis before the step, and the batch's variance in that basis.
    """
    backend, xp, codes = batch.backend, batch.backend.xp, config.codes
    basis = basis_of(backend, weights.decoder, weights.spread, config)
    # The sketch spans `spread`, padded with random directions.
    width, known = weights.spread.shape
    size = min(width, 2 * codes + OVERSAMPLING)
    padded = xp.concat([weights.spread, backend.zeros((width, size - known))], axis=1)
    noise = random_columns(backend, width, size, config.seed + 2)
    sketch = orthonormalise(backend, padded + RESOLUTION * noise)
    both = xp.concat([basis, sketch], axis=1)
    cross, squares = batch.products(both)
    earlier = weights.spread.T @ both
    kept = float(xp.linalg.trace(squares[:codes, :codes]))
    cross = fraction * cross + (1 - fraction) * (weights.spread @ earlier)
    squares = backend.to_host(fraction * squares + (1 - fraction) * (earlier.T @ earlier))
    gradient = Gradient(backend, weights.decoder, basis, cross[:, :codes], squares[:codes, :codes])
    running = Gradient(backend, sketch, sketch, cross[:, codes:], squares[codes:, codes:])
    decoder = normalised(backend, weights.decoder + gradient.step(config), config)
    return _Weights(decoder, running.spread), basis, kept


def train_on_batch(
    network: Network | None, matrix: Matrix, config: Config
) -> tuple[Network, float]:
    """Return the network after one step, and the batch's loss before that step."""
    with matrix.scope():
        backend, own = matrix.backend.f64, _column_stats(matrix)
        columns, between = (own, 0.0) if network is None else _pooled_stats(network.columns, own)
        fraction, scale = own.weight / columns.weight, scale_of(columns)
        # With its centre moved by this, the batch's scatter includes the term between the means.
        apart = between / np.sqrt(own.weight)
        batch = ScaledRows.of(matrix, columns)
        batch = replace(batch, centre=own.mean, centre_rest=own.mean_rest - apart)
        if network is None:
            weights = _Weights.random(backend, matrix.width, config)
        else:
            decoder = normalised(backend, backend.asarray(network.decoder), config)
            weights = _Weights(decoder, backend.asarray(network.spread / scale))
        weights, basis, kept = _batch_step(batch, weights, fraction, config)
        total = (norm(np.hypot(own.deviation, apart)) / scale) ** 2
        return weights.network(columns, config), batch.loss(basis, total, kept) * scale * scale

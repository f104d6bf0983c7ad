"""Choosing k by the likelihood of held-out rows under probabilistic PCA."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gpupca.backends import Array, Backend, HostArray
from gpupca.backends.base import norm
from gpupca.data.validation import as_count
from gpupca.estimators.sample import Sample
from gpupca.model.diagnostics import reconstruction_error
from gpupca.model.fitted import Model
from gpupca.select.spectrum import Curve, Spectrum

FOLDS = 5


def by_cross_validation(
    X: Any,
    *,
    folds: int = FOLDS,
    center: bool = True,
    standardize: bool = False,
    max_rows: int | None = None,
    seed: int = 0,
) -> int:
    """Return the number of components that stand above the noise, or 0 if there is only noise.

    It is the least k whose held-out likelihood is within a standard error of the best. Unlike
    reconstruction error, which always falls with k, the likelihood charges for fitting noise.
    Noise is taken to be of one size in every direction.

    Parameters
    ----------
    X : array of shape (..., p), DataFrame, sparse matrix or iterable of batches
    folds : int
        Each row is held out in one of this many fits.
    center, standardize : bool
        As in `PCA`.
    max_rows : int, optional
        The size of the sample. By default 20,000 rows, and fewer past 1,677 columns.
    seed : int
        It seeds the sample and the folds.
    """
    model, k, _ = cross_validate(Sample.of(X, max_rows, seed), folds, center, standardize)
    return Spectrum.of_model(model).cut(k)


def cross_validation_curve(
    X: Any,
    *,
    folds: int = FOLDS,
    center: bool = True,
    standardize: bool = False,
    max_rows: int | None = None,
    seed: int = 0,
) -> Curve:
    """Return the held-out log-likelihood per row that `by_cross_validation` sees at each k."""
    means = cross_validate(Sample.of(X, max_rows, seed), folds, center, standardize)[2]
    name = "centred" if center else "uncentred"
    return Curve(np.arange(len(means)), means, "held-out log-likelihood", name)


def cross_validate(
    sample: Sample, folds: int, center: bool, standardize: bool
) -> tuple[Model, int, HostArray]:
    """Return the whole sample's model, the chosen k, and the mean log-likelihood at each k."""
    folds = as_count(folds, "folds", least=2)
    if len(sample) < max(folds, 4):
        raise ValueError(
            f"Cross-validation with {folds} folds needs {max(folds, 4)} rows, and there are "
            f"{len(sample)}. Pass more rows."
        )
    backend, fold_of = sample.backend, np.arange(len(sample)) % folds
    with backend.scope():
        model = sample.fit(center, standardize)
        rank = int(model.is_signal.sum())
        width = int(np.count_nonzero(model.columns.fitted_norms))  # Constant columns have no noise.
        if rank == 0:
            return model, 0, np.zeros(1)
        parts = [_Fold.of(sample, fold_of == fold, center, standardize) for fold in range(folds)]
        # Dependent columns leave directions with no noise at all. They are set aside too,
        # unless they outnumber the noisy ones: then the data is of exactly low rank.
        if rank < min(width, len(sample) - center):
            k, means = _choose(parts, rank, backend)
            if rank - k > width - rank:
                return model, k, means
        return model, *_choose(parts, width, backend)


@dataclass(frozen=True)
class _Fold:
    """Held-out rows under the model of the other rows, in units of that model's total deviation."""

    variances: HostArray  # (r,), for the r components above rounding noise
    rounding: float  # the variance that rounding alone gives a direction
    squares: Array  # (n, r), the squared scores
    outside: Array  # (n, 1), the squared distances from the span of those components
    log_unit: float

    @classmethod
    def of(cls, sample: Sample, is_held: HostArray, center: bool, standardize: bool) -> "_Fold":
        held = sample.take(np.flatnonzero(is_held))
        model = sample.take(np.flatnonzero(~is_held)).fit(center, standardize)
        model = model.truncate(int(model.is_signal.sum()))
        columns = model.columns
        total = columns.total_norm or 1.0
        unit = float(total / np.sqrt(columns.divisor))
        rounding = (norm(columns.noise) / total) ** 2 / columns.width or columns.precision.eps**2
        outside = reconstruction_error(held.exact, model)[:, None] / unit / unit
        log_unit = np.log(unit) + np.log(columns.scale).mean()
        return cls(model.ratios, rounding, (held.scores(model) / unit) ** 2, outside, log_unit)

    def log_likelihoods(self, most: int, dimension: int, backend: Backend) -> Array:
        """Return each row's log-likelihood at every k from 0 to `most`: (n, most + 1)."""
        xp, ks = backend.xp, np.arange(most + 1)
        dropped = np.cumsum(np.append(self.variances, 0.0)[::-1])[::-1][ks]
        noise = np.maximum(dropped / (dimension - ks), self.rounding)
        log_volume = np.cumsum(np.log(np.append(1.0, self.variances)))[ks]
        log_volume += (dimension - ks) * np.log(noise)
        log_volume += dimension * (np.log(2 * np.pi) + 2 * self.log_unit)
        whitened = self.squares / backend.asarray(self.variances)
        inside = xp.cumulative_sum(whitened, axis=1, include_initial=True)
        backwards = xp.concat([self.outside, xp.flip(self.squares, axis=1)], axis=1)
        rest = xp.flip(xp.cumulative_sum(backwards, axis=1), axis=1)
        distances = inside[:, : most + 1] + rest[:, : most + 1] / backend.asarray(noise)
        return -0.5 * (distances + backend.asarray(log_volume))


def _choose(folds: list[_Fold], dimension: int, backend: Backend) -> tuple[int, HostArray]:
    """Return the least k within a standard error of the best, and the mean at each k."""
    xp = backend.xp
    most = min(dimension - 1, *(len(fold.variances) for fold in folds))
    each = xp.concat([fold.log_likelihoods(most, dimension, backend) for fold in folds])
    means = backend.to_host(xp.mean(each, axis=0))
    best = int(means.argmax())
    spreads = backend.to_host(xp.std(each - each[:, best : best + 1], axis=0))
    errors = spreads / np.sqrt(each.shape[0])
    return int(np.argmax(means + errors >= means[best])), means

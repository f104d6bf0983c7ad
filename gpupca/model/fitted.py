"""The fitted PCA, immutable and in float64, with its conventions for signs, counts and ties."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from math import hypot
from typing import Any

import numpy as np

from gpupca.backends import HOST, Array, HostArray, backend_of
from gpupca.backends.base import norm, unit_vectors
from gpupca.data.options import Options
from gpupca.data.precision import LOST_FRACTION, Precision, inverse_variances, is_noise, overflow
from gpupca.data.warning import warn_user
from gpupca.model.attempts import Attempt
from gpupca.moments.moments import ColumnStats
from gpupca.passes.blocks import Affine

FURTHEST_DEVIATIONS = 4.5  # The furthest of 100,000 normal values is about this far out.
NEAR_TIE = 1e-4  # relative: far above float32's rounding


class RotatedError(ValueError, AttributeError):
    """A rotated model lacks what was asked for. As with `NotFittedError`, `hasattr` gives False."""


@dataclass(frozen=True, eq=False)
class Model:
    """A fitted PCA. It is on the host, but large directions stay on their device until needed."""

    columns: ColumnStats
    directions: Array  # (k, p), with orthonormal rows
    singular_values: HostArray
    is_signal: HostArray  # False where a component's spread is only rounding noise
    dropped_norm: float  # the Euclidean norm of the dropped singular values
    solver: str
    first_dropped: float = 0.0  # the next singular value, if the solver found it
    attempts: tuple[Attempt, ...] = ()
    hidden_column: int | None = None  # one that the input resolves and the solver could not
    rotation: HostArray | None = None  # (k, k), orthogonal. The scores are multiplied by it last.

    @classmethod
    def of(
        cls,
        columns: ColumnStats,
        components: Array,
        singular_values: HostArray,
        resolution: HostArray,
        dropped_norm: float,
        solver: str,
        noise: HostArray | None = None,
    ) -> "Model":
        """Build a model from a solver's result, and apply the rules for signs and noise.

        The solver cannot tell a value under `resolution` from 0. There may be more
        `singular_values` than components. `noise` is `columns.noise_along(components)`, if known.
        """
        backend, kept = backend_of(components), components.shape[0]
        padded, known = np.zeros(kept + 1), singular_values[: min(kept + 1, columns.rank_bound)]
        padded[: len(known)] = known
        singular_values, first_dropped = padded[:kept], float(padded[kept])
        noise = columns.noise_along(components) if noise is None else noise
        is_signal, hidden = singular_values > np.maximum(noise, resolution), None
        if not is_signal[: columns.rank_bound].all():
            is_signal, hidden = _signal(
                columns, HOST.asarray(components), singular_values, resolution
            )
        components = np.ascontiguousarray(components) if backend is HOST else components
        components = components * sign_flips(backend.xp, components)
        dropped_norm = dropped_norm if kept < columns.rank_bound else 0.0
        fit = components, singular_values, is_signal, dropped_norm, solver, first_dropped
        return cls(columns, *fit, hidden_column=hidden)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out whatever is cached or on a device."""
        names = [field.name for field in fields(self) if field.name != "directions"]
        return {name: getattr(self, name) for name in [*names, "components"]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, directions=state["components"])

    @cached_property
    def components(self) -> HostArray:
        """The directions, on the host."""
        return np.ascontiguousarray(HOST.asarray(self.directions))

    @property
    def size(self) -> int:
        return len(self.singular_values)

    @cached_property
    def deviations(self) -> HostArray:
        return np.asarray(self.singular_values / np.sqrt(self.columns.divisor))

    @property
    def variances(self) -> HostArray:
        return self.deviations**2

    @property
    def ratios(self) -> HostArray:
        return variance_ratios(self.singular_values, self.columns)

    def rotated(self, rows: HostArray) -> HostArray:
        """Apply any rotation to an array that has a row for each principal component."""
        return rows if self.rotation is None else self.rotation.T @ rows

    def of_each_score(self, variances: HostArray) -> HostArray:
        """Return the variance (or ratio) of each rotated score, from those of the components."""
        return variances if self.rotation is None else variances @ self.rotation**2

    def loadings(self, whiten: bool) -> HostArray:
        """Return each column's covariance with each score scaled to unit variance, (p, k)."""
        loadings, mixing = self.components.T * self.deviations, self.rotation
        if mixing is not None and not whiten:  # Each score as a mix of the whitened components.
            mixing = unit_vectors(np, self.deviations[:, None] * mixing, 0)[0]
        return loadings if mixing is None else loadings @ mixing

    @property
    def noise_deviation(self) -> float:
        """The root of the mean dropped variance."""
        dropped = min(self.columns.samples, self.columns.width) - self.size
        return float(dropped and self.dropped_norm / (self.columns.divisor * dropped) ** 0.5)

    @cached_property
    def whitening(self) -> HostArray:
        """The factor by which whitening multiplies each score. It is 0 for noise."""
        self.check_no_hidden_column()
        return np.asarray(self.is_signal / np.where(self.is_signal, self.deviations, 1.0))

    @property
    def longest_row(self) -> float:
        """About the length of the longest of many centred rows, if they are normal."""
        columns = self.columns
        first = self.deviations[:1, None] * self.components[:1] * columns.scale
        return hypot(norm(columns.deviation), FURTHEST_DEVIATIONS * norm(first))

    def affine(self, whiten: bool = False, inverse: bool = False) -> Affine:
        """Return the map from rows to scores, or back. It is made once and then kept."""
        return HOST.cached(self, (whiten, inverse), lambda: self._affine(whiten, inverse))

    def _affine(self, whiten: bool, inverse: bool) -> Affine:
        columns = self.columns
        if inverse:
            linear = self.components * columns.scale
            linear = linear * self.deviations[:, None] if whiten else linear
            return Affine.to_rows(self.rotated(linear).T, columns.centre)
        linear = self.components / columns.scale if columns.standardize else self.components
        linear = linear * self.whitening[:, None] if whiten else linear
        return Affine.about(columns, self.rotated(linear), self.longest_row if whiten else 0.0)

    def truncate(self, size: int) -> "Model":
        self.check_not_rotated("Truncating", "Truncate the model first, and then rotate it.")
        return replace(
            self,
            directions=self.components[:size].copy(),
            singular_values=self.singular_values[:size],
            is_signal=self.is_signal[:size],
            first_dropped=float(np.append(self.singular_values, self.first_dropped)[size]),
            dropped_norm=norm(np.append(self.singular_values[size:], self.dropped_norm)),
        )

    def check_not_rotated(self, what: str, remedy: str) -> None:
        if self.rotation is not None:
            raise RotatedError(
                f"{what} has no meaning for this rotated model, each of whose scores mixes all "
                f"the principal components. {remedy}"
            )

    def check_no_hidden_column(self) -> None:
        """Refuse to whiten where that would erase a column which the input resolves."""
        if self.hidden_column is not None and not self.is_signal.all():
            raise ValueError(
                f"Column {self.hidden_column} is too small beside the others for the {self.solver} "
                "solver to resolve, so whitening would erase it. Pass standardize=True."
            )

    def checked(self, whiten: bool) -> "Model":
        """Return a model that has just been fitted, unless it cannot serve to `whiten`."""
        if whiten:
            self.check_no_hidden_column()
        self.warn_if_tied()
        return self

    def warn_if_tied(self) -> None:
        last = self.singular_values[-1] if self.size and self.is_signal[-1] else 0.0
        if last and are_tied(last, self.first_dropped, self.columns.precision):
            warn_of_tie(self.size, self.variances[-1])

    def check_no_overflow(self) -> None:
        dtype = self.columns.precision.result
        largest = float(np.finfo(dtype).max)
        first = float(self.singular_values[0]) if self.size else 0.0
        deviation = max(first / self.columns.divisor**0.5, self.noise_deviation)
        size = max(first, self.columns.scale.max()) if self.columns.standardize else first
        if not (deviation <= largest**0.5 and size <= largest):
            raise overflow("The variances", dtype)


def _signal(
    columns: ColumnStats, components: HostArray, values: HostArray, resolution: HostArray
) -> tuple[HostArray, int | None]:
    """Return which components are more than noise, and any column that the solver's error hides."""
    unit = columns.total_norm or 1.0  # In this unit, no square overflows.
    of_columns = columns.fitted_norms / unit, columns.noise / unit
    is_resolved = values > resolution
    count, clearly = columns.count, columns.precision.clearly_resolved
    is_signal = is_resolved & ~is_noise(np, values / unit, components, *of_columns, count, clearly)
    is_hidden = ~is_resolved & (np.arange(len(values)) < columns.rank_bound)
    fractions = components**2 * inverse_variances(np, *of_columns, clearly)
    lost = (is_hidden * resolution / unit) ** 2 @ fractions
    held = (is_signal * values / unit) ** 2 @ fractions
    # A column that the other components explain has lost nothing.
    lost[(lost <= LOST_FRACTION) | (np.abs(held - 1) < LOST_FRACTION)] = 0
    return is_signal, int(lost.argmax()) if lost.any() else None


def sign_flips(xp: Any, components: Any) -> Any:
    """Return the +1 or -1, (..., k, 1), that makes each row's largest entry positive.

    The first wins among entries within `NEAR_TIE` of the largest, so rounding cannot flip a sign.
    """
    size = xp.abs(components)
    near_largest = size >= (1 - NEAR_TIE) * xp.max(size, axis=-1, keepdims=True)
    first = xp.argmax(xp.astype(near_largest, xp.int8), axis=-1, keepdims=True)
    leading = xp.take_along_axis(components, first, axis=-1)
    return 1 - 2 * xp.astype(leading < 0, components.dtype)


def variance_ratios(singular_values: HostArray, columns: ColumnStats) -> HostArray:
    return np.asarray((singular_values / (columns.total_norm or 1.0)) ** 2)


def count_to_keep(singular_values: HostArray, columns: ColumnStats, options: Options) -> int:
    """Return how many components to keep. For "mle" it is all, which `most_likely_count` needs."""
    most = options.most_components(columns.weight, columns.count, columns.width)
    if not isinstance(options.n_components, float):
        return most
    reached = np.cumsum(variance_ratios(singular_values, columns))
    needed = int(np.searchsorted(reached, options.n_components, side="right")) + 1
    return max(1, min(needed, most, columns.rank_bound))


class TiedVariancesWarning(UserWarning):
    """The last component kept has the same variance as the first one dropped."""


def are_tied(kept: float, dropped: float, precision: Precision) -> bool:
    """Tell whether two singular values are closer than the accuracy contract can separate."""
    return bool(kept - dropped < precision.rtol * kept)


def warn_of_tie(k: int, variance: float) -> None:
    warn_user(
        f"k={k} cuts through tied variances (both {variance:.4g}), so the subspace is not unique. "
        "Keep all the tied components, or none of them.",
        TiedVariancesWarning,
    )


class Printable(str):
    """Text that shows as its lines at a prompt, too."""

    def __repr__(self) -> str:
        return str(self)


class SummaryTable(Printable):
    @classmethod
    def of(cls, model: Model) -> "SummaryTable":
        lines = ["component   deviation    variance    share cumulative"]
        ratios, is_rotated = model.of_each_score(model.ratios), model.rotation is not None
        deviations = model.of_each_score(model.variances) ** 0.5 if is_rotated else model.deviations
        rows = zip(deviations, ratios, accumulate(ratios), strict=True)
        for index, (deviation, ratio, cumulative) in enumerate(rows):
            note = "" if model.is_signal[index] or is_rotated else "  rounding noise"
            spread = f"{deviation:11.4g} {deviation**2:11.4g}"
            lines.append(f"{index:9} {spread} {ratio:8.2%} {cumulative:10.2%}{note}")
        return cls("\n".join(lines))

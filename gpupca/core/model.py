"""A fitted PCA: immutable, on the host, in float64."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpupca.backends import HostArray
from gpupca.core.columns import Columns, norm
from gpupca.core.counts import shares
from gpupca.core.signs import sign_flips
from gpupca.core.ties import are_tied, warn_of_tie


@dataclass(frozen=True)
class Model:
    columns: Columns
    components: HostArray  # k x p, orthonormal
    singular_values: HostArray
    is_signal: HostArray  # False where a component's spread is only rounding noise
    dropped_norm: float  # the root of the dropped singular values' summed squares
    route: str
    first_dropped: float = 0.0  # the next singular value, where the solver found it

    @classmethod
    def of(
        cls,
        columns: Columns,
        components: HostArray,
        singular_values: HostArray,
        resolution: HostArray,
        dropped_norm: float,
        route: str,
    ) -> "Model":
        """Apply the conventions. Under `resolution`, the solver cannot tell a value from 0.

        `singular_values` may go on past the components.
        """
        kept = len(components)
        padded = np.append(singular_values, np.zeros(kept + 1))[: kept + 1]
        padded[columns.rank_bound :] = 0
        singular_values, first_dropped = padded[:kept], float(padded[kept])
        is_signal = singular_values > np.maximum(columns.noise_along(components), resolution)
        components = np.ascontiguousarray(components * sign_flips(np, components))
        dropped_norm = dropped_norm if kept < columns.rank_bound else 0.0
        return cls(
            columns, components, singular_values, is_signal, dropped_norm, route, first_dropped
        )

    @property
    def size(self) -> int:
        return len(self.components)

    @cached_property
    def deviations(self) -> HostArray:
        return np.asarray(self.singular_values / np.sqrt(self.columns.divisor))

    @property
    def variances(self) -> HostArray:
        return self.deviations**2

    @property
    def shares(self) -> HostArray:
        return shares(self.singular_values, self.columns)

    @property
    def noise_deviation(self) -> float:
        """The root of the mean dropped variance."""
        dropped = min(self.columns.samples, self.columns.width) - self.size
        return float(dropped and self.dropped_norm / np.sqrt(self.columns.divisor * dropped))

    @cached_property
    def whitening(self) -> HostArray:
        """What whitening multiplies each score by: 0 where there is only noise."""
        return np.asarray(self.is_signal / np.where(self.is_signal, self.deviations, 1.0))

    def encoder(self, whiten: bool) -> HostArray:
        """The k x p matrix A for which scores are `(X - centre) @ A.T`."""
        encoder = self.components
        if self.columns.standardize:
            encoder = encoder / self.columns.scale
        return encoder * self.whitening[:, None] if whiten else encoder

    def decoder(self, whiten: bool) -> HostArray:
        """The p x k matrix B for which rows are rebuilt as `scores @ B.T + centre`."""
        decoder = self.components * self.columns.scale
        return np.asarray((decoder * self.deviations[:, None] if whiten else decoder).T)

    def truncate(self, size: int) -> "Model":
        return replace(
            self,
            components=self.components[:size].copy(),
            singular_values=self.singular_values[:size],
            is_signal=self.is_signal[:size],
            first_dropped=float(np.append(self.singular_values, self.first_dropped)[size]),
            dropped_norm=norm(np.append(self.singular_values[size:], self.dropped_norm)),
        )

    def warn_if_tied(self) -> None:
        last = self.singular_values[-1] if self.size and self.is_signal[-1] else 0.0
        if last and are_tied(last, self.first_dropped, self.columns.precision):
            warn_of_tie(self.size, self.variances[-1])

    def refuse_overflow(self) -> None:
        dtype = self.columns.precision.result
        largest = float(np.finfo(dtype).max)
        deviation = max(self.deviations.max(initial=0), self.noise_deviation)
        size = max(self.singular_values.max(initial=0), self.columns.scale.max())
        if not (deviation <= np.sqrt(largest) and size <= largest):
            raise overflow("The variances", dtype)


def overflow(what: str, dtype: str) -> ValueError:
    wider = "" if dtype == "float64" else "convert it to float64, or "
    return ValueError(f"{what} overflow {dtype}. The data is too large: {wider}scale it down.")

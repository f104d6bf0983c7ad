"""How many components a share of the variance, or the likelihood, asks for."""

import numpy as np
from scipy.special import gammaln

from gpupca.backends import HostArray
from gpupca.data.options import Options
from gpupca.moments.columns import Columns


def shares(singular_values: HostArray, columns: Columns) -> HostArray:
    return np.asarray((singular_values / (columns.total_norm or 1.0)) ** 2)


def count_to_keep(singular_values: HostArray, columns: Columns, options: Options) -> int:
    """Return how many components to keep. For "mle" it is all, which `most_likely_count` needs."""
    most = options.most_components(columns.weight, columns.count, columns.width)
    if not isinstance(options.n_components, float):
        return most
    reached = np.cumsum(shares(singular_values, columns))
    needed = int(np.searchsorted(reached, options.n_components, side="right")) + 1
    return max(1, min(needed, most, columns.rank_bound))


def most_likely_count(singular_values: HostArray, samples: int) -> int:
    """Return the count with the most evidence, by Minka's Laplace approximation.

    See "Automatic choice of dimensionality for PCA" (2000). Values that are only noise must be 0.
    """
    width = len(singular_values)
    spectrum = np.sort(singular_values / (singular_values.max() or 1.0))[::-1] ** 2
    eps = np.finfo(np.float64).eps
    best, best_evidence = 1, -np.inf
    per_kept = 0.0  # This sums the terms of each kept value that do not depend on the rank.
    for rank in range(1, min(width - 1, int(np.count_nonzero(spectrum))) + 1):
        kept, dropped, newest = spectrum[:rank], spectrum[rank:], spectrum[rank - 1]
        noise = max(dropped.mean(), eps * newest)
        half = (width - rank + 1) / 2
        gaps = np.log(np.maximum(newest - dropped, eps * newest)).sum()
        inverse_gaps = np.log(np.maximum(1 / newest - 1 / kept[:-1], eps / newest)).sum()
        per_kept += gammaln(half) - half * np.log(np.pi) - np.log(2)
        per_kept -= (samples * np.log(newest) + gaps + inverse_gaps) / 2
        parameters = width * rank - rank * (rank + 1) / 2 + rank
        to_noise = np.log(np.maximum(1 / noise - 1 / kept, eps / noise)).sum()
        evidence = per_kept - len(dropped) * (samples * np.log(noise) + to_noise) / 2
        evidence += parameters * np.log(2 * np.pi / samples) / 2
        if evidence > best_evidence:
            best, best_evidence = rank, evidence
    return best

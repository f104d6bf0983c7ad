"""What the rounding of the rows does to a function of their pairs, such as a kernel."""

import numpy as np

from gpupca.backends import HOST, HostArray, Products
from gpupca.backends.integers import LARGEST_EXACT
from gpupca.backends.norms import column_norms, norm
from gpupca.data.matrix import Matrix
from gpupca.data.noise import column_noise
from gpupca.data.options import Options
from gpupca.moments.moments import Moments
from gpupca.pairwise.embedding import Embedding
from gpupca.pairwise.pairs import Pairs

MOVED_ROWS = 64  # This was chosen as a cheap sample, whose standard error is about a tenth.


def signal_of_points(matrix: Matrix, pairs: Pairs, embedding: Embedding) -> HostArray:
    """Return whether each column of scores is larger than the rounding of the rows could make it.

    This is the noise rule in the kernel's own space. A direction there is not a vector of
    columns, so the noise along it is measured, by moving some rows as far as rounding could have.
    """
    if embedding.size == 0:
        return embedding.is_signal
    f64, levels, sample = pairs.backend, matrix.precision.noise, matrix.sample(MOVED_ROWS)
    rows = HOST.put(sample.block(slice(0, MOVED_ROWS), Products.DOUBLE))
    deviations = column_norms(rows - rows.mean(axis=0)) / MOVED_ROWS**0.5
    noise = column_noise(np, levels, rows, deviations)
    # Rounding moves a zero or a small entry less than the others, and a cosine would show that.
    noise = np.minimum(noise, (levels.of_mean + levels.of_spread) * np.abs(rows))
    moved = rows + noise * np.random.default_rng(0).choice([-1.0, 1.0], rows.shape)
    weights = f64.put(np.ascontiguousarray(embedding.linear.T))
    scores = f64.to_host(pairs.times(f64.put(np.vstack([rows, moved])), weights))
    moves = np.nan_to_num(scores[:MOVED_ROWS] - scores[MOVED_ROWS:])
    # Count the columns that carry noise as `noise_along` does for a direction through them all.
    sizes = noise.max(axis=0)
    edge = matrix.rows**0.5 + sizes.sum() / (norm(sizes) or 1.0)
    return np.asarray(embedding.roots > edge * column_norms(moves) / MOVED_ROWS**0.5)


def refuse_rounded_integers(matrix: Matrix) -> None:
    """Refuse integers whose differences float64 would blur, since pairs are computed in it."""
    if not any(matrix.precision.long_integers):
        return
    columns = Moments.of(matrix, diagonal=True).columns(Options(ddof=0))
    is_rounded = (np.abs(columns.mean) >= LARGEST_EXACT) & matrix.precision.long_integers
    steps = np.spacing(np.abs(columns.mean)) * is_rounded * (columns.norms > 0)
    if steps.max() > matrix.precision.rtol * norm(columns.deviation):
        raise ValueError(
            f"Column {int(steps.argmax())} of {matrix.name} holds integers too large for float64 "
            "to tell them apart accurately. Subtract one of its values from it first."
        )

"""Rows to codes, a span at a time, so that the scores of all the rows are never held."""

from gpupca.backends import Array
from gpupca.compress.codes import Rounding
from gpupca.data.matrix import Matrix
from gpupca.data.spans import in_spans
from gpupca.model.projection import project
from gpupca.passes.affine import Affine

_SPAN_ENTRIES = 2**25  # This was chosen to keep a span's float32 scores under 128 MiB.


def encode(matrix: Matrix, affine: Affine, normalize: bool, rounding: Rounding | None) -> Array:
    """Return the codes of the rows, or without a `rounding` the very scores that they come from."""
    home = matrix.home

    def encoded(part: Matrix) -> Array:
        scores = project(part, affine, normalize)
        with home.scope():
            return scores if rounding is None else rounding.codes(home, scores)

    try:
        first, *rest = map(encoded, in_spans(matrix, _SPAN_ENTRIES))
    except ValueError:
        with matrix.scope():
            matrix.refuse_non_finite()
        raise
    joined = home.xp.concat([first, *rest]) if rest else first
    return home.xp.reshape(joined, (*matrix.shape[:-1], joined.shape[1]))

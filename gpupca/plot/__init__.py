"""Pictures of a PCA, from arrays on any device. Each function takes `ax=` and returns it."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError(
        'Pictures need the plot extra: run pip install ".[plot]" in the gpupca clone.'
    ) from error

from gpupca.plot.components import biplot, eigenimages, loadings, reconstructions
from gpupca.plot.curves import recall, scree
from gpupca.plot.points import scores

__all__ = ["biplot", "eigenimages", "loadings", "recall", "reconstructions", "scores", "scree"]

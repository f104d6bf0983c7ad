"""PCA and whitening as layers that behave as BatchNorm does."""

from gpupca.nn.layers.pca import PCA
from gpupca.nn.layers.whitening import Whitening

__all__ = ["PCA", "Whitening"]

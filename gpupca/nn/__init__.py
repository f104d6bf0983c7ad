"""PCA and whitening inside PyTorch models: layers, functions, `collect` and `low_rank`."""

import sys

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'gpupca.nn needs the "torch" extra: run pip install ".[torch]" in a clone.', name="torch"
    ) from error

from gpupca.nn import functional, layers
from gpupca.nn.activations import collect
from gpupca.nn.compression import LowRank, low_rank
from gpupca.nn.layers import PCA, Whitening

__all__ = ["PCA", "LowRank", "Whitening", "collect", "functional", "low_rank"]

# New pickles name the public path. Those of release 8121698 name one module for each layer.
PCA.__module__ = Whitening.__module__ = LowRank.__module__ = __name__
sys.modules["gpupca.nn.layers.pca"] = sys.modules["gpupca.nn.layers.whitening"] = layers

"""PCA and whitening inside PyTorch models: layers, differentiable functions and `collect`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'gpupca.nn needs the "torch" extra: run pip install ".[torch]" in a clone.', name="torch"
    ) from error

from gpupca.nn import functional
from gpupca.nn.activations import collect
from gpupca.nn.layers import PCA, Whitening

__all__ = ["PCA", "Whitening", "collect", "functional"]

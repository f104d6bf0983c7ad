"""Exact PCA at the speed of approximate, on NumPy, PyTorch and CuPy arrays."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpupca.estimators.pca import PCA as PCA

__version__ = "0.1.0"

# Names load on first use, so that importing the package loads no array library.
_HOMES = {
    "PCA": "estimators.pca",
    "IncrementalPCA": "estimators.incremental",
    "Whitening": "estimators.whitening",
    "ClassicalMDS": "estimators.mds",
    "KernelPCA": "estimators.kernel_pca",
    "LinearAutoencoder": "estimators.autoencoder",
    "Compressor": "compress.compressor",
    "compare": "select.spectrum",
    "load": "estimators.storage",
    "double_center": "pairwise.double_center",
    "read": "io",
}
_SUBMODULES = ("export", "nn", "plot", "select")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"gpupca.{name}")
    if name in _HOMES:
        return getattr(import_module(f"gpupca.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'gpupca' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_SUBMODULES]

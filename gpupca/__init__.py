"""Exact PCA at the speed of approximate, on NumPy, PyTorch and CuPy arrays."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gpupca.estimators.pca import PCA as PCA

__version__ = "0.1.0"

# Names load on first use, so that importing the package loads no array library.
_MODULES = {
    "PCA": "estimators.pca",
    "IncrementalPCA": "estimators.incremental",
    "Whitening": "estimators.whitening",
    "ClassicalMDS": "estimators.pairwise",
    "KernelPCA": "estimators.pairwise",
    "LinearAutoencoder": "estimators.autoencoder",
    "Compressor": "compress.compressor",
    "compare": "select.comparison",
    "load": "estimators.storage",
    "double_center": "pairwise.precomputed",
    "read": "io",
}
_SUBMODULES = ("export", "nn", "plot", "select")

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"gpupca.{name}")
    if name in _MODULES:
        globals()[name] = getattr(import_module(f"gpupca.{_MODULES[name]}"), name)
        return globals()[name]
    raise AttributeError(f"module 'gpupca' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_MODULES, *_SUBMODULES]


_UPGRADE_HINT = (
    "If it comes from a pickle of an earlier gpupca, convert that file with "
    "tools/upgrade_pickle.py, under the release that wrote it."
)


class _MissingModuleHint:
    """The last import finder. Old pickles name modules that are gone, so it says what to do."""

    def find_spec(self, name: str, *_: Any) -> None:
        if name.startswith("gpupca."):
            raise ModuleNotFoundError(f"No module named {name!r}. {_UPGRADE_HINT}", name=name)


sys.meta_path.append(_MissingModuleHint())

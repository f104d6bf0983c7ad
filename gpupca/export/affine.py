"""The matrix and bias that every export starts from."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from gpupca.backends import HostArray, backend_of
from gpupca.backends.norms import norm
from gpupca.compress.compressor import Compressor
from gpupca.estimators.base import described
from gpupca.model.affine import Affine

# Libraries do not normalise a very short row: scikit-learn's float32 limit is 1e-6. This range of
# typical lengths was chosen to stay far from that limit, and from overflow.
SAFE_LENGTHS = (2.0**-6, 2.0**20)


def to_affine(model: Any, *, inverse: bool = False) -> tuple[HostArray, HostArray]:
    """Return float64 NumPy arrays (A, b), for which `X @ A.T + b` is `model.transform(X)`.

    With `inverse=True` the map is `inverse_transform`. A model with `normalize=True` is refused.
    """
    exported = Exported.of(model, inverse)
    exported.refuse_normalising(
        "a matrix and bias",
        "Export copy.copy(model).set_params(normalize=False), and divide each row of results by "
        "its length.",
    )
    return exported.arrays("float64")


@dataclass(frozen=True)
class Exported:
    affine: Affine
    normalize: bool
    dtype: str  # This is the dtype of the model's fitted arrays.

    @classmethod
    def of(cls, model: Any, inverse: bool = False) -> "Exported":
        if isinstance(model, Compressor):
            raise TypeError(
                "A Compressor rounds its scores, which of the exports only to_faiss can do. Export "
                "its pca_, which gives the scores before they are rounded."
            )
        if isinstance(model, type) or not hasattr(model, "affine_map"):
            raise TypeError(
                f"The model is {described(model)}, which cannot be exported as a linear map. "
                "Pass a fitted gpupca PCA, IncrementalPCA, Whitening or LinearAutoencoder, or a "
                "trained gpupca.nn layer."
            )
        affine, mean = model.affine_map(inverse=inverse), model.mean_
        if affine.linear.size == 0:
            raise ValueError("The model has 0 components, so it maps nothing. Fit at least one.")
        normalize = bool(getattr(model, "normalize", False))
        return cls(affine, normalize, backend_of(mean).dtype_name(mean))

    @property
    def gain(self) -> float:
        """The factor that brings scores to a length at which they can be normalised safely."""
        if not self.normalize:
            return 1.0
        length = norm(self.affine.linear * self.affine.deviation) or 1.0
        return 1.0 if SAFE_LENGTHS[0] <= length <= SAFE_LENGTHS[1] else 1 / length

    def arrays(self, dtype: str) -> tuple[HostArray, HostArray]:
        """Return a new matrix and bias. If `normalize`, their results must still be normalised."""
        linear = self.affine.linear * self.gain
        bias = self.affine.bias * self.gain - linear @ self.affine.centre
        return narrowed(linear, dtype), narrowed(bias, dtype)

    def refuse_normalising(self, target: str, remedy: str) -> None:
        if self.normalize:
            raise ValueError(f"The model has normalize=True, which {target} cannot do. {remedy}")


def narrowed(values: HostArray, dtype: str) -> HostArray:
    """Return a C-ordered copy in that dtype, and refuse values that would overflow it."""
    limits, largest = np.finfo(dtype), float(np.abs(values).max())
    if not largest <= float(limits.max):
        raise ValueError(
            f"The exported weights reach {largest:.3g}, which overflows {dtype}. "
            "Scale the data nearer to 1 and fit again."
        )
    return np.array(values, dtype, order="C")


def require(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This export needs the "{extra}" extra: run pip install ".[{extra}]" in a clone.',
            name=error.name,
        ) from None

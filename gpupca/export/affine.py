"""A model as a matrix and bias: in NumPy, PyTorch or sentence-transformers."""

from dataclasses import dataclass
from importlib import import_module
from itertools import count
from typing import Any

import numpy as np

from gpupca.backends import HostArray, backend_of
from gpupca.backends.base import norm
from gpupca.compress.compressor import Compressor
from gpupca.estimators.base import described
from gpupca.passes.blocks import Affine

# Rows to normalise are rescaled into this range: scikit-learn leaves float32 rows under 1e-6 as
# they are, and long ones overflow.
SAFE_LENGTHS = (2.0**-6, 2.0**20)


def to_affine(model: Any, *, inverse: bool = False) -> tuple[HostArray, HostArray]:
    """Return float64 NumPy arrays (A, b), for which `X @ A.T + b` is `model.transform(X)`.

    With `inverse=True` the map is `inverse_transform`. A model with `normalize=True` is refused.
    """
    exported = Exported.of(model, inverse)
    exported.check_not_normalising(
        "a matrix and bias",
        "Export copy.copy(model).set_params(normalize=False), and divide each row of results by "
        "its length.",
    )
    return exported.arrays("float64")


def to_torch(model: Any, *, inverse: bool = False) -> Any:
    """Return a trainable `torch.nn.Linear` that starts as `model.transform`, or as its inverse.

    It has the dtype of the fitted arrays, and their device if they are tensors. With
    `normalize=True` it is a `torch.nn.Sequential` of the Linear and a layer that normalises.
    """
    torch, exported = require("torch", "torch"), Exported.of(model, inverse)
    matrix, bias = exported.arrays(exported.dtype)
    device = model.mean_.device if torch.is_tensor(model.mean_) else "cpu"
    with torch.inference_mode(False):
        linear = torch.nn.Linear(*matrix.shape[::-1], device="meta")  # draws no random numbers
        linear.weight = torch.nn.Parameter(torch.tensor(matrix, device=device))
        linear.bias = torch.nn.Parameter(torch.tensor(bias, device=device))
    if not exported.normalize:
        return linear
    from gpupca.export.unit_length import UnitLength

    return torch.nn.Sequential(linear, UnitLength())


def to_sentence_transformers(model: Any, encoder: Any = None) -> Any:
    """Return a sentence-transformers `Dense` module that computes `model.transform`.

    Given a `SentenceTransformer`, it appends the module to that `encoder` and returns the encoder.
    Only that form can include `normalize=True`, as a `Normalize` module after it.
    """
    modules = require("sentence_transformers.sentence_transformer.modules", "sentence-transformers")
    import torch

    exported = Exported.of(model)
    with torch.inference_mode(False):
        matrix, bias = map(torch.from_numpy, exported.arrays("float32"))
        size, width = matrix.shape
        with torch.device("meta"):  # The meta device draws no random numbers.
            dense = modules.Dense(
                width, size, activation_function=None, init_weight=matrix, init_bias=bias
            )
        if encoder is None:
            remedy = "Pass the encoder too: to_sentence_transformers(model, encoder)."
            exported.check_not_normalising("one Dense module", remedy)
            return dense
        if encoder.truncate_dim is not None:
            raise ValueError(
                f"The encoder has truncate_dim={encoder.truncate_dim}, which would cut the model's "
                "output and not its input. Set it to None, and fit the model on whole embeddings."
            )
        if (given := encoder.get_embedding_dimension()) not in (None, width):
            raise ValueError(
                f"The encoder gives {given} dimensions, but the model takes {width}. Pass the "
                "encoder whose embeddings were fitted, and append the model only once."
            )
        added = [dense.to(encoder.device, encoder.dtype)]
    for module in added + [modules.Normalize()] * exported.normalize:
        # `append` names a module by its position, and would replace one that has that name.
        name = next(name for name in map(str, count(len(encoder))) if not hasattr(encoder, name))
        encoder.add_module(name, module)
    return encoder


@dataclass(frozen=True)
class Exported:
    """What every export reads from an estimator or a `gpupca.nn` layer."""

    affine: Affine
    normalize: bool
    dtype: str  # of the model's fitted arrays

    @classmethod
    def of(cls, model: Any, inverse: bool = False) -> "Exported":
        if isinstance(model, Compressor):
            raise TypeError(
                "A Compressor quantizes its scores, and only to_faiss can export that. Export its "
                "pca_, which gives the scores before quantization."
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

    def check_not_normalising(self, target: str, remedy: str) -> None:
        if self.normalize:
            raise ValueError(f"The model has normalize=True, which {target} cannot do. {remedy}")


def narrowed(values: HostArray, dtype: str) -> HostArray:
    """Return a C-ordered copy in that dtype, or raise if the values would overflow it."""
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

"""Low-rank layers that are fitted to their inputs."""

from typing import Any, cast

import torch
from torch import Tensor, nn

from gpupca.nn.functional import svd
from gpupca.nn.moments import check_count
from gpupca.nn.operators import float64_device, matmul, to_float64, to_input_dtype


class LowRank(nn.Sequential):
    """Two linear layers in place of one, as `low_rank` returns them."""

    __jit_unused_properties__ = ("weight", "bias")  # TorchScript cannot compile them.

    @property
    def weight(self) -> Tensor:
        """Their product, for a parent that reads it, as T5 and torch's attention layers do."""
        return cast(Tensor, self[1].weight) @ cast(Tensor, self[0].weight)

    @property
    def bias(self) -> Any:
        """The second layer's bias, or None."""
        return self[1].bias


def low_rank(layer: nn.Module, fit: Any, rank: int) -> LowRank:
    """Return two linear layers with the least squared error in `layer`'s outputs, on given inputs.

    For `y = x @ W + b` they compute `x @ (W @ V) @ V.T + b`, where V holds the top right singular
    vectors of `X @ W` for the inputs X. Nothing is inverted, so the inputs may be singular.

    Parameters
    ----------
    layer : torch.nn.Linear, or GPT-2's Conv1D
        It is left as it is. The result has its bias, dtype, device and `requires_grad`.
    fit : PCA or IncrementalPCA
        A fit of the layer's inputs with all its components, as from `collect(..., inputs=True)`.
        Centred and uncentred fits give the same result.
    rank : int
        The width between the two layers. They have fewer weights than `layer` if it is under
        `in_features * out_features / (in_features + out_features)`.

    Examples
    --------
    >>> from gpupca import PCA
    >>> low_rank(nn.Linear(8, 6), PCA().fit(torch.randn(50, 8)), 2)[1].weight.shape
    torch.Size([6, 2])
    """
    weight, bias = getattr(layer, "weight", None), getattr(layer, "bias", None)
    # A subclass with its own `forward` may compute anything.
    is_linear = isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward
    is_known = is_linear or type(layer).__name__ == "Conv1D"
    if not (is_known and weight is not None and weight.is_floating_point() and not weight.is_meta):
        raise TypeError(
            "layer must be a plain torch.nn.Linear or GPT-2's Conv1D with floating-point weights "
            f"in memory, not {type(layer).__name__} with {getattr(weight, 'dtype', None)}."
        )
    matrix = to_float64(weight.detach().T if is_linear else weight.detach())
    if (rank := check_count("rank", rank)) > min(matrix.shape):
        raise ValueError(f"rank must be at most the layer's smaller side, {min(matrix.shape)}.")
    root = _second_moment_root(fit, len(matrix), rank, float64_device(weight.device))
    dtype = torch.promote_types(weight.dtype, torch.float32)
    outputs = matmul(dtype, root, matrix)
    if not outputs.isfinite().all():
        raise ValueError("The layer's weight holds NaN or infinity.")
    basis = svd(outputs.to(dtype), rank).Vh.double()
    first = _linear(matmul(dtype, basis, matrix.T), weight, None)
    return LowRank(first, _linear(basis.T, weight, bias)).train(layer.training)


def _second_moment_root(fit: Any, width: int, rank: int, device: torch.device) -> Tensor:
    """Return R for which `R.T @ R` is the mean of `x.T @ x` over the fitted rows."""
    from gpupca import PCA, IncrementalPCA  # These load scikit-learn.

    if not isinstance(fit, PCA | IncrementalPCA):
        raise TypeError(f"fit must be one PCA or IncrementalPCA, not {type(fit).__name__}.")
    model = fit.model_
    if (columns := model.columns).width != width:
        raise ValueError(
            f"The fit has {columns.width} features, but the layer takes {width}. Fit the layer's "
            "inputs, as collect(..., inputs=True) does."
        )
    if model.size < columns.rank_bound and model.is_signal.all():
        raise ValueError(
            f"The fit has only {model.size} of its {columns.rank_bound} components, and the layer "
            "may depend on the others. Fit with n_components=None."
        )
    if columns.count < rank:
        raise ValueError(f"The fit has only {columns.count} rows. Fit more rows than the rank.")
    scaled = model.components * columns.scale * model.singular_values[:, None] / columns.weight**0.5
    return torch.cat([torch.tensor(part, device=device) for part in (scaled, columns.centre[None])])


def _linear(values: Tensor, like: Tensor, bias: Tensor | None) -> nn.Linear:
    linear = nn.Linear(values.shape[1], len(values), False, "meta")  # It draws no random numbers.
    with torch.inference_mode(False):
        weight = to_input_dtype(values.contiguous(), like, copy=True)
        linear.weight = nn.Parameter(weight, like.requires_grad)
        if bias is not None:
            linear.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
    return linear

"""Export to PyTorch."""

from typing import Any

from gpupca.export.affine import Exported, require


def to_torch(model: Any, *, inverse: bool = False) -> Any:
    """Return a trainable `torch.nn.Linear` that starts as `model.transform`, or as its inverse.

    It has the dtype of the fitted arrays, and their device if they are tensors. With
    `normalize=True` it is a `torch.nn.Sequential` of the Linear and a layer that normalises.
    """
    torch, exported = require("torch", "torch"), Exported.of(model, inverse)
    matrix, bias = exported.arrays(exported.dtype)
    device = model.mean_.device if torch.is_tensor(model.mean_) else "cpu"
    with torch.inference_mode(False):
        linear = torch.nn.Linear(*matrix.shape[::-1], device="meta")  # This draws no random number.
        linear.weight = torch.nn.Parameter(torch.tensor(matrix, device=device))
        linear.bias = torch.nn.Parameter(torch.tensor(bias, device=device))
    if not exported.normalize:
        return linear
    from gpupca.export.unit_length import UnitLength

    return torch.nn.Sequential(linear, UnitLength())

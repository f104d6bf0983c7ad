"""Which axis of a layer's output or input holds its features."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

# Each key is the axis of the channels, as torch documents it. One that is counted from the end
# also holds for an input without a batch axis.
_CHANNEL_AXES: dict[int, tuple[type[nn.Module], ...]] = {
    1: (
        nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, nn.GroupNorm,
        nn.LocalResponseNorm,
    ),
    -2: (nn.Conv1d, nn.ConvTranspose1d, nn.InstanceNorm1d),
    -3: (
        nn.Conv2d, nn.ConvTranspose2d, nn.InstanceNorm2d, nn.MaxPool2d, nn.AvgPool2d, nn.LPPool2d,
        nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d, nn.FractionalMaxPool2d, nn.MaxUnpool2d,
    ),
    -4: (
        nn.Conv3d, nn.ConvTranspose3d, nn.InstanceNorm3d, nn.MaxPool3d, nn.AvgPool3d, nn.LPPool3d,
        nn.AdaptiveMaxPool3d, nn.AdaptiveAvgPool3d, nn.FractionalMaxPool3d, nn.MaxUnpool3d,
    ),
}  # fmt: skip
# These have channels only with a batch axis. On a matrix, they are used to pool a row's features.
_POOLS_1D = (
    nn.MaxPool1d, nn.AvgPool1d, nn.LPPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d,
    nn.MaxUnpool1d,
)  # fmt: skip


class FeatureAxes:
    """The feature axis of each named layer, which its first batch settles."""

    def __init__(self, given: Mapping[str, int], of_inputs: bool) -> None:
        self._axes, self._of_inputs = dict(given), of_inputs
        self._channels_first: set[tuple[int, ...]] = set()

    def observe(self, module: nn.Module, inputs: Any, output: Any) -> None:
        """Record the shape that a layer with channels gives. This is a forward hook."""
        if isinstance(output, Tensor) and channel_axis(module, output.ndim) is not None:
            self._channels_first.add(tuple(output.shape))

    def features_last(self, name: str, module: nn.Module, values: Tensor) -> Tensor:
        """Return a view of `values` with its features on the last axis."""
        if name not in self._axes:
            self._axes[name] = self._infer(module, tuple(values.shape))
        axis = self._axes[name]
        if not -values.ndim <= axis < values.ndim:
            raise ValueError(f"its values have shape {tuple(values.shape)}, and no axis {axis}.")
        return values.movedim(axis, -1)

    def _infer(self, module: nn.Module, shape: tuple[int, ...]) -> int:
        # A subclass with a `forward` of its own may rearrange the axes.
        is_torchs = type(module).forward.__module__.startswith("torch.nn.")
        if is_torchs and (axis := channel_axis(module, len(shape))) is not None:
            return axis
        is_linear = is_torchs and isinstance(module, nn.Linear)
        # An output with the length or the channels of an earlier layer may have channels first.
        is_ambiguous = any(
            (len(seen) == len(shape) and seen[-1] == shape[-1])
            or (len(shape) == 3 and seen[1] == shape[1])
            for seen in self._channels_first
        )
        if self._of_inputs and len(shape) == 3:  # The layers inside it have not yet been observed.
            is_ambiguous |= any(channel_axis(inner, 3) is not None for inner in module.modules())
        if len(shape) < 4 and (is_linear or not is_ambiguous):
            return -1
        raise ValueError(
            f"its values have shape {shape}, which does not tell where the features are. Pass "
            "axis=1 for channels first, axis=-1 for features last, or a dict with an axis for "
            "each layer that needs one."
        )


def channel_axis(module: nn.Module, ndim: int) -> int | None:
    """Return the axis of the channels in an output of `ndim` axes, unless it is last or absent."""
    if isinstance(module, _POOLS_1D):
        return 1 if ndim == 3 else None
    axis = next((axis for axis, kinds in _CHANNEL_AXES.items() if isinstance(module, kinds)), None)
    return None if axis == ndim - 1 else axis

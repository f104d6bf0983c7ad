"""Errors that a step which never waits records on the device, for a later call to raise."""

import torch
from torch import Tensor

from gpupca.nn.runtime import BAD_MASK, warn_of_few_rows

KINDS = 3
MASK, SCALE, FEW_ROWS = range(KINDS)
# A record holds this arbitrary number and not 1, so that the uninitialised memory which `to_empty`
# and model loaders leave in a buffer reports nothing.
_MARK = 0x6770757063
_HIDDEN = (
    "Its features were too far apart in scale for the solver, so whitening would have erased or "
    "distorted one. Standardise the features first, as BatchNorm does."
)


def record(records: Tensor, kind: int, happened: Tensor) -> None:
    """Mark a kind of fault in `records` (KINDS,) if it `happened`, with no read."""
    records[kind].masked_fill_(happened, _MARK)


def report(records: Tensor, group_size: int, warned: Tensor) -> None:
    """Clear the `records`, and give the warning or the error that a step on the CPU would have."""
    if records.is_meta or _MARK not in (found := records.tolist()):
        return
    records.zero_()
    if found[FEW_ROWS] == _MARK:
        warn_of_few_rows(torch.full((), group_size, device="cpu"), group_size, warned)
    for kind, cause in ((MASK, f"Its {BAD_MASK}"), (SCALE, _HIDDEN)):
        if found[kind] == _MARK:
            raise ValueError(
                "Since the last eval(), a batch of a gpupca.nn.Whitening layer gave NaN and was "
                f"left out of the statistics. {cause}"
            )

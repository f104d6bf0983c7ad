"""Telling export from compilation. Importing this loads torch's compiler, which takes a second."""

import torch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Return `torch.compiler.is_exporting()`, which torch 2.10 would trace as always true."""
    return torch.compiler.is_exporting()

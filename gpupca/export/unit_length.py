"""The layer for `normalize=True`. Users' pickles name it by this path, so it must not move."""

import torch


class UnitLength(torch.nn.Module):
    """Divide each row by its length. A zero row stays zero, in 16 bits too."""

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        lengths = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
        unit: torch.Tensor = rows / torch.where(lengths > 0, lengths, 1.0)
        return unit

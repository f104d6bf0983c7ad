"""The GPU benchmark's data, made on the card, and its float64 answer."""

import numpy as np
import torch

DEVICE = "cuda"
BLOCK_ENTRIES = 2**26
TEXT_LENGTH = 64


def decaying(rows, width, dtype):
    """The CPU benchmark's data: variances 1/i along random directions, and a mean of 0.1."""
    torch.manual_seed(0)
    rank = min(rows, width)
    mix = torch.linalg.qr(torch.randn(width, rank, device=DEVICE)).Q.T
    mix *= torch.arange(1, rank + 1, device=DEVICE)[:, None] ** -0.5
    X = torch.empty(rows, width, dtype=dtype, device=DEVICE)
    for block in X.split(BLOCK_ENTRIES // width):
        block.copy_(torch.randn(len(block), rank, device=DEVICE) @ mix + 0.1)
    return X


def hidden_states(rows, path=None):
    """Rows in bfloat16 and their mask: the texts in that file drawn again, or else an imitation.

    As in distilgpt2, the imitation's first tokens are 40 times as long as the others, in a few
    columns. Its texts are padded to 64 tokens.
    """
    torch.manual_seed(0)
    if path is not None:
        with np.load(path) as stored:
            hidden, mask = (
                torch.from_numpy(stored[name]).to(DEVICE) for name in ("hidden", "mask")
            )
        texts = torch.randint(len(hidden), (-(-rows // hidden.shape[1]),), device=DEVICE)
        return hidden.bfloat16()[texts].flatten(0, 1)[:rows], mask[texts].flatten()[:rows].bool()
    X = decaying(rows, 768, torch.bfloat16)
    X[::TEXT_LENGTH, [138, 378, 447]] += 80
    lengths = torch.randint(16, TEXT_LENGTH + 1, (-(-rows // TEXT_LENGTH), 1), device=DEVICE)
    return X, (torch.arange(TEXT_LENGTH, device=DEVICE) < lengths).flatten()[:rows]


def true_variances(X, k):
    blocks = X.split(BLOCK_ENTRIES // X.shape[1])
    mean = sum(block.double().sum(0) for block in blocks) / len(X)
    if len(X) >= X.shape[1]:
        square = sum((centred := block - mean).T @ centred for block in blocks)
    else:
        square = (centred := X - mean) @ centred.T
    return torch.linalg.eigvalsh(square).flip(0)[:k] / (len(X) - 1)

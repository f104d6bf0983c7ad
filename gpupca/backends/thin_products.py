"""A block times a few vectors, in slices that OpenBLAS multiplies without first packing them.

Packing costs a thin product about as much as its arithmetic.
"""

import numpy as np

from gpupca.backends.base import PRODUCT_ROWS, THIN, Array

SMALL_PRODUCT = 10**6  # Up to this many multiply-adds, OpenBLAS has a kernel that does not pack.
LEAST_PRODUCT = SMALL_PRODUCT // 16  # A smaller slice would not repay its call.
# These are the lengths of the slices that measured fastest.
ROWS, STRIDED_ROWS, COLUMNS = 64, 48, 256


def product(block: Array, vectors: Array) -> Array:
    """Return `block @ vectors`. The block may be sparse, or in either order."""
    (rows, width), count = block.shape, vectors.shape[1]

    def suits(entries: int) -> bool:
        return bool(LEAST_PRODUCT < entries * count <= SMALL_PRODUCT)

    if not isinstance(block, np.ndarray):
        return block @ vectors
    is_small, is_strided = rows * width * count <= SMALL_PRODUCT, block.strides[1] != block.itemsize
    # That kernel adds in one run, which biases a long sum of equal terms.
    if is_strided and width > PRODUCT_ROWS:
        return _by_columns(block, vectors) if is_small else block @ vectors
    if is_small or count > THIN:
        return block @ vectors
    if suits((length := STRIDED_ROWS if is_strided else ROWS) * width):
        return _by_rows(block, vectors, length)
    if width > 2 * COLUMNS and suits(rows * COLUMNS):
        return _by_columns(block, vectors)
    return block @ vectors


def _by_columns(block: Array, vectors: Array) -> Array:
    slices, whole = block.shape[1] // COLUMNS, block.shape[1] // COLUMNS * COLUMNS
    stack = block[:, :whole].reshape(len(block), slices, COLUMNS).transpose(1, 0, 2)
    parts = stack @ vectors[:whole].reshape(slices, COLUMNS, vectors.shape[1])
    return parts.sum(axis=0) + block[:, whole:] @ vectors[whole:]


def _by_rows(block: Array, vectors: Array, length: int) -> Array:
    whole = len(block) - len(block) % length
    stack = block[:whole].reshape(-1, length, block.shape[1])
    # With 16 float32 values to a register, a strided block is quicker as the right factor.
    is_turned = block.itemsize == 4 and block.strides[1] != 4
    parts = (vectors.T @ stack.mT).mT if is_turned else stack @ vectors
    found = parts.reshape(whole, vectors.shape[1])
    return found if whole == len(block) else np.concatenate([found, block[whole:] @ vectors])

"""Export to faiss.

faiss undoes `A @ x + b` as `A.T @ (y - b)`, which restores only the part of the mean that lies
along the rows of A, and undoes no scaling. So an index computes one score more than the model and
then drops it. That score changes no search, and decides what `reconstruct` gives.
"""

from typing import Any

import numpy as np

from gpupca.backends import HostArray
from gpupca.export.affine import Exported, narrowed, require


def to_faiss(model: Any, index: Any = None) -> Any:
    """Return a trained `faiss.LinearTransform` that computes `model.transform`.

    Given an `index` of the reduced vectors, it returns a `faiss.IndexPreTransform` around it, which
    takes full vectors. Only that form can include `normalize=True`. Its `reconstruct` is the
    model's `inverse_transform`, or fails if the model whitens, standardises or normalises.
    """
    faiss, exported = require("faiss", "faiss"), Exported.of(model)
    matrix, bias = exported.arrays("float32")
    centre = exported.affine.centre
    size, width = matrix.shape
    is_projection = not exported.normalize and np.allclose(
        Exported.of(model, inverse=True).affine.linear, matrix.T, rtol=1e-6, atol=1e-9
    )
    loses_mean = size < width and bool(centre.any())
    if index is None:
        remedy = f"Pass the index too: to_faiss(model, faiss.IndexFlatIP({size}))."
        exported.refuse_normalising("a faiss LinearTransform", remedy)
        return _linear(faiss, matrix, bias, can_undo=is_projection and not loses_mean)
    if index.d != size:
        raise ValueError(
            f"The index holds vectors of {index.d} dimensions, but the model gives {size}. "
            f"Build the index with d={size}."
        )
    if not is_projection:
        # A saved index forgets that it cannot reconstruct, so make it give infinities instead.
        matrix, bias = np.vstack([matrix, np.ones(width)]), np.append(bias, np.inf)
    elif loses_mean:
        # faiss's CenteringTransform would do, but an index that has one cannot be cloned.
        rest = np.linalg.qr(np.column_stack([exported.affine.linear.T, centre]))[0][:, -1]
        matrix = np.vstack([matrix, rest])
        bias = narrowed(np.append(bias, -rest @ centre), "float32")
    chain = faiss.IndexPreTransform(index)
    if exported.normalize:
        chain.prepend_transform(faiss.NormalizationTransform(size, 2.0))
    if len(matrix) > size:
        chain.prepend_transform(faiss.RemapDimensionsTransform(size + 1, size, False))
    chain.prepend_transform(_linear(faiss, matrix, bias, can_undo=is_projection))
    return chain


def _linear(faiss: Any, matrix: HostArray, bias: HostArray, can_undo: bool) -> Any:
    linear = faiss.LinearTransform(matrix.shape[1], matrix.shape[0], True)
    faiss.copy_array_to_vector(matrix.astype(np.float32).ravel(), linear.A)
    faiss.copy_array_to_vector(bias.astype(np.float32), linear.b)
    linear.is_trained, linear.is_orthonormal = True, can_undo
    return linear

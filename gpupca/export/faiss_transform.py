"""Export to faiss.

faiss undoes `A @ x + b` as `A.T @ (y - b)`, which restores only the part of the mean that lies
along the rows of A, and undoes no scaling. So an index computes one score more than the model and
then drops it. That score changes no search, and decides what `reconstruct` gives.
"""

from typing import Any

import numpy as np

from gpupca.backends import HostArray
from gpupca.compress.codes import code_metric
from gpupca.compress.compressor import Compressor
from gpupca.export.affine import Exported, narrowed, require


def to_faiss(model: Any, index: Any = None) -> Any:
    """Return a trained `faiss.LinearTransform` that computes `model.transform`.

    Given an `index` of the reduced vectors, it returns a `faiss.IndexPreTransform` around it, which
    takes full vectors. Only that form can include `normalize=True`. Its `reconstruct` is the
    model's `inverse_transform`, or fails if the model whitens, standardises or normalises.

    A `Compressor` always gives an index, by default one that holds its codes and searches them all.
    """
    faiss = require("faiss", "faiss")
    if isinstance(index, faiss.IndexBinary):
        raise TypeError(
            "A binary index takes codes, and faiss cannot put a transform before it. Add "
            "compressor.transform(X) to it, or call to_faiss(compressor) with no index."
        )
    if isinstance(model, Compressor):
        model, index = model.pca_, _index_of_codes(faiss, model) if index is None else index
    exported = Exported.of(model)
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


def _index_of_codes(faiss: Any, compressor: Compressor) -> Any:
    """Return an empty, trained index that rounds scores as the compressor does."""
    size, dtype, kinds = compressor.n_components_, compressor.dtype_, faiss.ScalarQuantizer
    is_by_dot = code_metric(dtype, compressor._metric) == "dot"
    metric = faiss.METRIC_INNER_PRODUCT if is_by_dot else faiss.METRIC_L2
    if dtype == "binary":
        return faiss.IndexLSH(size, size, False, False)
    if dtype == "float32":
        return faiss.IndexFlat(size, metric)
    if dtype == "float16":
        return faiss.IndexScalarQuantizer(size, kinds.QT_fp16, metric)
    index = faiss.IndexScalarQuantizer(size, kinds.QT_8bit_uniform, metric)
    # faiss stores floor(255 * (x - least) / span), which is then the int8 code plus 128.
    least_and_span = np.array([-128.5, 255]) / compressor.scale_
    faiss.copy_array_to_vector(narrowed(least_and_span, "float32"), index.sq.trained)
    index.is_trained = True
    return index


def _linear(faiss: Any, matrix: HostArray, bias: HostArray, can_undo: bool) -> Any:
    linear = faiss.LinearTransform(matrix.shape[1], matrix.shape[0], True)
    faiss.copy_array_to_vector(matrix.astype(np.float32).ravel(), linear.A)
    faiss.copy_array_to_vector(bias.astype(np.float32), linear.b)
    linear.is_trained, linear.is_orthonormal = True, can_undo
    return linear

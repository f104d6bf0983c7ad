"""Export to faiss."""

from itertools import product
from math import gcd
from typing import Any

import numpy as np

from gpupca.backends import HostArray
from gpupca.backends.base import norm
from gpupca.compress.compressor import Compressor
from gpupca.export.affine import Exported, require, to_dtype

# The most |mean| / deviation. faiss computes `A @ x + b` in float32, with an error of about
# 1e-7 * |mean|, which is then 1e-3 of the deviation.
_LARGEST_MEAN = 1e4
_TINY_BIAS = 1e-15  # It changes only a zero row's scores. Its square is still a normal float32.


def to_faiss(model: Any, index: Any = None) -> Any:
    """Return a trained `faiss.LinearTransform` that computes `model.transform`.

    Given an `index` of the reduced vectors, it returns a `faiss.IndexPreTransform` around it, which
    takes full vectors. Only that form can include `normalize=True`. Its `reconstruct` fails unless
    faiss's inverse, `A.T @ (y - b)`, is the model's `inverse_transform`.

    A `Compressor` always gives an index, by default one that holds its codes and searches them all.
    """
    faiss, quantizer = require("faiss", "faiss"), None
    if isinstance(index, faiss.IndexBinary):
        raise TypeError(
            "A binary index takes codes, and faiss cannot put a transform before it. Add "
            "compressor.transform(X) to it, or call to_faiss(compressor) with no index."
        )
    if isinstance(model, Compressor):
        index = _index_of_codes(faiss, model) if index is None else index
        model, quantizer = model.pca_, model._quantizer
    exported = Exported.of(model)
    matrix, bias = exported.arrays("float32")
    affine, (size, width) = exported.affine, matrix.shape
    deviation = norm(affine.linear * affine.deviation)
    if norm(affine.linear * affine.centre) > _LARGEST_MEAN * deviation > 0:
        raise ValueError(
            "The mean is so far above the spread that faiss's float32 transform would blur the "
            "scores. Add the results of transform to a plain index, or subtract a typical row "
            "from the data before you fit and search."
        )
    if quantizer is not None and quantizer.zero is not None:
        bias = bias + _TINY_BIAS * quantizer.zero
    takes_unit_rows = bool(quantizer and quantizer.metric == "cosine" and not quantizer.normalize)
    loses_mean = size < width and affine.centre.any()  # faiss restores only its kept part.
    reversible = not (exported.normalize or takes_unit_rows or loses_mean) and np.allclose(
        Exported.of(model, inverse=True).affine.linear, matrix.T, rtol=1e-6, atol=1e-9
    )
    if index is None:
        remedy = f"Pass the index too: to_faiss(model, faiss.IndexFlatIP({size}))."
        exported.check_not_normalising("a faiss LinearTransform", remedy)
        return _linear(faiss, matrix, bias, reversible)
    if index.d != size:
        raise ValueError(
            f"The index holds vectors of {index.d} dimensions, but the model gives {size}. "
            f"Build the index with d={size}."
        )
    chain = [faiss.NormalizationTransform(width, 2.0)] if takes_unit_rows else []
    chain.append(_linear(faiss, matrix, bias, reversible))
    if exported.normalize:
        chain.append(faiss.NormalizationTransform(size, 2.0))
    if not reversible:
        # `read_index` marks every linear transform as reversible. So an infinite score is added
        # and dropped again, which makes a saved index reconstruct no finite rows.
        identity = np.vstack([np.eye(size), np.ones(size)])
        chain.append(_linear(faiss, identity, np.append(np.zeros(size), np.inf), False))
        chain.append(faiss.RemapDimensionsTransform(size + 1, size, False))
    wrapped = faiss.IndexPreTransform(index)
    for transform in reversed(chain):
        wrapped.prepend_transform(transform)
    return wrapped


def _index_of_codes(faiss: Any, compressor: Compressor) -> Any:
    """Return an empty, trained index that rounds scores as the compressor does.

    faiss cannot rank by the cosine of decoded rows, so int4 and int2 are then ranked by distance.
    """
    size, quantizer, kinds = compressor.n_components_, compressor._quantizer, faiss.ScalarQuantizer
    dtype, step, offset = quantizer.dtype, 1 / quantizer.scale, quantizer.offset
    metric = faiss.METRIC_INNER_PRODUCT if quantizer.distance == "dot" else faiss.METRIC_L2
    if dtype == "binary":
        return faiss.IndexLSH(size, size, False, False)
    if dtype == "float32":
        return faiss.IndexFlat(size, metric)
    if dtype == "float16":
        return faiss.IndexScalarQuantizer(size, kinds.QT_fp16, metric)
    if offset is None:
        # faiss stores floor(255 * (x - least) / range), which is then the int8 code plus 128.
        index = faiss.IndexScalarQuantizer(size, kinds.QT_8bit_uniform, metric)
        trained, values = index.sq.trained, np.array([-128.5, 255]) * step
    elif dtype == "int4":
        index = faiss.IndexScalarQuantizer(size, kinds.QT_4bit, metric)
        trained, values = index.sq.trained, np.append(offset - 8.5 * step, [15 * step] * size)
    else:  # A product quantizer whose centroids are all the combinations of up to four levels
        group = gcd(size, 4)
        index = faiss.IndexPQ(size, size // group, 2 * group, metric)
        levels = np.array(list(product(range(-2, 2), repeat=group)))[:, ::-1]
        trained, values = index.pq.centroids, offset.reshape(-1, 1, group) + step * levels
    faiss.copy_array_to_vector(to_dtype(values, "float32").ravel(), trained)
    index.is_trained = True
    return index


def _linear(faiss: Any, matrix: HostArray, bias: HostArray, reversible: bool) -> Any:
    linear = faiss.LinearTransform(matrix.shape[1], matrix.shape[0], True)
    faiss.copy_array_to_vector(matrix.astype(np.float32).ravel(), linear.A)
    faiss.copy_array_to_vector(bias.astype(np.float32), linear.b)
    linear.is_trained, linear.is_orthonormal = True, reversible
    return linear

"""faiss."""

from typing import Any

from gpupca.export.affine import Exported, require


def to_faiss(model: Any, index: Any = None) -> Any:
    """A trained `faiss.LinearTransform` that computes `model.transform`.

    Given an `index` of the reduced vectors, it returns a `faiss.IndexPreTransform` around it, which
    takes full vectors. Only that form can include `normalize=True`.
    """
    faiss, exported = require("faiss", "faiss"), Exported.of(model)
    matrix, bias = exported.arrays("float32")
    size, width = matrix.shape
    linear = faiss.LinearTransform(width, size, True)
    faiss.copy_array_to_vector(matrix.ravel(), linear.A)
    faiss.copy_array_to_vector(bias, linear.b)
    linear.is_trained = True
    linear.set_is_orthonormal()
    if index is None:
        remedy = f"Pass the index too: to_faiss(model, faiss.IndexFlatIP({size}))."
        exported.refuse_normalising("a faiss LinearTransform", remedy)
        return linear
    if index.d != size:
        raise ValueError(
            f"The index holds vectors of {index.d} dimensions, but the model gives {size}. "
            f"Build the index with d={size}."
        )
    chain = faiss.IndexPreTransform(index)
    if exported.normalize:
        chain.prepend_transform(faiss.NormalizationTransform(size, 2.0))
    chain.prepend_transform(linear)
    return chain

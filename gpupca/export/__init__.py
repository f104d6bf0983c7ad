"""Exports of a fitted model to objects of other libraries, which serve it without gpupca.

An export either includes the model's `normalize` or is refused. Each library loads on first use.
"""

from gpupca.export.affine import to_affine, to_sentence_transformers, to_torch
from gpupca.export.faiss_transform import to_faiss
from gpupca.export.scikit_learn import to_sklearn

__all__ = ["to_affine", "to_faiss", "to_sentence_transformers", "to_sklearn", "to_torch"]

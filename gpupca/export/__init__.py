"""A fitted model as an object of another library, which serves it without gpupca.

An export includes the model's `normalize` or refuses. Each target's library loads on first use.
"""

from gpupca.export.affine import to_affine
from gpupca.export.faiss_transform import to_faiss
from gpupca.export.pytorch import to_torch
from gpupca.export.scikit_learn import to_sklearn
from gpupca.export.sentence_encoder import to_sentence_transformers

__all__ = ["to_affine", "to_faiss", "to_sentence_transformers", "to_sklearn", "to_torch"]

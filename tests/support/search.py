"""Real embeddings, and exact search in plain NumPy."""

from functools import cache
from importlib.resources import files

import numpy as np
from scipy.spatial.distance import cdist


@cache
def embeddings():
    """1,000 MiniLM rows to index, and 200 others as queries."""
    rows = np.load(files("gpupca.cli") / "sample" / "minilm.npy").astype(np.float32)
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    return rows[:1000], rows[1000:]


def decaying(rows, width, seed=0, dtype=np.float32):
    """Rows whose variances fall off smoothly along mixed axes, with a small mean."""
    mixing = np.linalg.qr(np.random.default_rng(99).normal(size=(width, width)))[0]
    scores = np.random.default_rng(seed).normal(size=(rows, width)) * 0.88 ** np.arange(width)
    return (scores @ mixing + 0.05).astype(dtype)


def neighbours(queries, rows, metric="cosine"):
    queries, rows = np.asarray(queries, float), np.asarray(rows, float)
    distances = -queries @ rows.T if metric == "dot" else cdist(queries, rows, metric)
    return np.argsort(distances, axis=1, kind="stable")[:, :10]


def recall(found, true):
    return (
        np.mean([len(set(one) & set(other)) for one, other in zip(found, true, strict=True)]) / 10
    )


def neighbours_by_codes(compressor, queries, rows):
    asking, codes = compressor.transform(queries), compressor.transform(rows)
    if compressor.dtype_ == "binary":
        return neighbours(np.unpackbits(asking, axis=1), np.unpackbits(codes, axis=1), "hamming")
    is_by_length = compressor.metric == "cosine" and compressor.dtype_ == "int8"
    return neighbours(asking, codes, "euclidean" if is_by_length else compressor.metric)


def recall_of(compressor, queries, rows):
    true = neighbours(queries, rows, compressor.metric)
    return recall(neighbours_by_codes(compressor, queries, rows), true)

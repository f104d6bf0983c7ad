"""Real embeddings, and exact search in plain NumPy."""

from functools import cache
from importlib.resources import files

import numpy as np
from sklearn.preprocessing import normalize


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


def clustered(rows, width, seed=0):
    """Rows about 100 centres, whose neighbours get closer the more rows there are."""
    sizes, random = np.arange(1, width + 1) ** -0.5, np.random.default_rng(seed)
    centres = np.random.default_rng(99).normal(size=(100, width))[random.integers(100, size=rows)]
    return ((centres + 0.4 * random.normal(size=(rows, width))) * sizes).astype(np.float32)


def nearly_parallel(rows, width):
    """Unit rows like e5's, with a large mean and a part beside it whose length varies."""
    random, sizes = np.random.default_rng(0), np.arange(1, width + 1) ** -0.3
    values = random.normal(size=(rows, width)) * sizes * random.uniform(0.8, 1.2, (rows, 1)) + 1
    return (values / np.linalg.norm(values, axis=1, keepdims=True)).astype(np.float32)


def neighbours(queries, rows, metric="cosine", count=10):
    """Return the nearest rows in float64, in order. Hamming distance is that of rows of 0 and 1."""
    queries, rows = np.asarray(queries, float), np.asarray(rows, float)
    if metric == "cosine":
        rows = normalize(rows)
    if metric in ("cosine", "dot"):
        distances = -queries @ rows.T
    else:
        origin = rows[0]
        distances = ((rows - origin) ** 2).sum(axis=1) - 2 * (queries - origin) @ (rows - origin).T
    best = np.argpartition(distances, count - 1, axis=1)[:, :count]
    return np.take_along_axis(best, np.take_along_axis(distances, best, 1).argsort(axis=1), 1)


def recall(found, true):
    return np.mean([np.isin(one, other) for one, other in zip(true, found, strict=True)])


def neighbours_by_codes(compressor, queries, rows, count=10):
    """Search the codes as the manual says."""
    asking, codes = compressor.transform(queries), compressor.transform(rows)
    if compressor.dtype_ in ("int2", "int4"):
        asking, codes = queries, compressor.inverse_transform(codes)
    if compressor.dtype_ == "binary":
        asking, codes = (np.unpackbits(each, axis=1) for each in (asking, codes))
    return neighbours(asking, codes, compressor.distance_, count)


def recall_of(compressor, queries, rows):
    """Rescoring keeps every true neighbour that is among the candidates."""
    found = neighbours_by_codes(compressor, queries, rows, compressor.rescore or 10)
    return recall(found, neighbours(queries, rows, compressor.metric))

"""The benchmark's data, and its float64 answer."""

import sysconfig
from itertools import islice
from pathlib import Path

import numpy as np
import scipy.linalg
import scipy.sparse

BLOCK_ENTRIES = 2**23


def spans(rows, width):
    step = max(1, BLOCK_ENTRIES // width)
    return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]


def mixing(rows, width):
    """Takes white noise to variances 1/i along random directions."""
    rank = min(rows, width)
    directions = np.linalg.qr(np.random.default_rng(0).standard_normal((width, rank)))[0]
    return (directions.T * np.arange(1, rank + 1)[:, None] ** -0.5).astype(np.float32)


def decaying(rows, width, mean=0.1, dtype=np.float32):
    rng, mix = np.random.default_rng(1), mixing(rows, width)
    X = np.empty((rows, width), dtype)
    for span in spans(rows, width):
        X[span] = rng.standard_normal((span.stop - span.start, len(mix)), np.float32) @ mix + mean
    return X


def scattered(rows, width, entries=60):
    """Sparse rows with entries in random places, whose spectrum is flat."""
    return scipy.sparse.random_array(
        (rows, width), density=entries / width, format="csr", dtype=np.float32, rng=0
    )


def tf_idf(rows, width, length=150, ngrams=1):
    """Real sparse rows: runs of `length` words of the standard library's source, 50 words apart."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    words, root = [], Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        if len(words) < 50 * rows + length and "site-packages" not in path.parts:
            words += path.read_text("latin-1").split()
    texts = (" ".join(words[at : at + length]) for at in range(0, len(words) - length, 50))
    vectorizer = TfidfVectorizer(max_features=width, ngram_range=(1, ngrams), dtype=np.float32)
    return vectorizer.fit_transform(islice(texts, rows))


def hidden_states(rows):
    """Real embeddings: distilgpt2's third block, on the standard library's documentation."""
    from pydoc_data.topics import topics

    import torch
    from transformers import AutoModel, AutoTokenizer

    name, length = "distilbert/distilgpt2", 32
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(" ".join(topics.values()).split()))
    ids = torch.tensor(tokens["input_ids"][:rows]).reshape(-1, length)
    model = AutoModel.from_pretrained(name, n_layer=4)
    with torch.no_grad():
        states = [model(part, output_hidden_states=True).hidden_states[3] for part in ids.split(64)]
    return torch.cat(states).reshape(rows, -1).numpy()


def sentence_embeddings(rows, name="sentence-transformers/all-MiniLM-L6-v2", prefix=""):
    """Real embeddings, on overlapping phrases of the same documentation."""
    from pydoc_data.topics import topics

    from sentence_transformers import SentenceTransformer

    words = " ".join(topics.values()).split()
    phrases = [prefix + " ".join(words[start : start + 6]) for start in range(0, 2 * rows, 2)]
    model = SentenceTransformer(name, device="cpu")
    return model.encode(phrases, batch_size=256)


class Truth:
    """The top variances, from float64 products of the centred values as stored."""

    def __init__(self, X, k):
        self.X, (rows, width) = X, X.shape
        self.mean = sum(X[span].sum(0, np.float64) for span in spans(rows, width)) / rows
        if rows >= width:
            square = sum(block.T @ block for block in self.centred())
        else:
            square = (centred := X - self.mean) @ centred.T
        top = (len(square) - k, len(square) - 1)
        self.variances = scipy.linalg.eigvalsh(square, subset_by_index=top)[::-1] / (rows - 1)

    def centred(self):
        return (self.X[span] - self.mean for span in spans(*self.X.shape))

    def error(self, result):
        """The worst relative error of a variance. Components count for the variance along them."""
        result = np.asarray(result, np.float64)
        if result.ndim == 2:
            unit = result / np.linalg.norm(result, axis=1, keepdims=True)
            result = sum(((block @ unit.T) ** 2).sum(0) for block in self.centred())
            result /= len(self.X) - 1
        return float(np.abs(result / self.variances - 1).max())

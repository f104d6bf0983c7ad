"""Compressor against faiss's own codes: the time to fit and to encode, and the recall.

    python benchmarks/codes.py [small medium large]

Each input holds out 500 queries. Both libraries' codes are searched by the queries' codes.
"""

import argparse
from functools import partial

import faiss
import numpy as np
from data import decaying, sentence_embeddings
from measure import describe_machine, measure

from gpupca import Compressor

QUERIES = 500
CODES = {"128 int8": (128, "int8", "PCAR128,SQ8"), "256 bits": (256, "binary", "ITQ256,LSH")}


def nearest(index, queries, rows):
    index.add(rows)
    return index.search(queries, 10)[1]


def by_codes(encode, queries, rows, dtype):
    if dtype == "binary":
        return nearest(faiss.IndexBinaryFlat(256), encode(queries), encode(rows))
    return nearest(faiss.IndexFlatL2(128), *(encode(x).astype(np.float32) for x in (queries, rows)))


def trained(factory, rows):
    index = faiss.index_factory(rows.shape[1], factory)
    index.train(rows)
    return index


def decoded(index):
    """faiss gives each column its own scale, so its int8 codes are compared once decoded."""
    return lambda rows: faiss.downcast_index(index.index).sa_decode(index.sa_encode(rows))


def compare(name, rows):
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    faiss.normalize_L2(rows)
    queries, rows = rows[:QUERIES], rows[QUERIES:]
    true = nearest(faiss.IndexFlatIP(rows.shape[1]), queries, rows)
    work = f"{name}, {len(rows):,} x {rows.shape[1]}"

    def recall(encode, dtype):
        found = by_codes(encode, queries, rows, dtype)
        return np.mean([np.isin(one, other) for one, other in zip(true, found, strict=True)])

    for codes, (size, dtype, factory) in CODES.items():
        fits = [partial(trained, factory, rows), partial(Compressor(size, dtype=dtype).fit, rows)]
        (their_fit, _, index), (our_fit, _, ours) = measure(fits, rounds=3)
        encodings = [partial(index.sa_encode, rows), partial(ours.transform, rows)]
        (their_encoding, _, _), (our_encoding, _, _) = measure(encodings, rounds=3)
        theirs = index.sa_encode if dtype == "binary" else decoded(index)
        print(
            f"| {work} | {codes} | {our_fit:.2f} | {their_fit / our_fit:.2f} "
            f"| {their_encoding / our_encoding:.2f} | {recall(ours.transform, dtype):.3f} "
            f"| {ours.recall_:.3f} | {recall(theirs, dtype):.3f} |",
            flush=True,
        )


INPUTS = {
    "small": ("MiniLM", lambda: sentence_embeddings(20_000 + QUERIES)[::8][: 2000 + QUERIES]),
    "medium": ("MiniLM", lambda: sentence_embeddings(20_000 + QUERIES)),
    "large": ("Synthetic", lambda: decaying(200_000 + QUERIES, 768, mean=0.02)),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", nargs="*", default=list(INPUTS), help=", ".join(INPUTS))
    chosen = parser.parse_args().inputs
    describe_machine("numpy", "faiss-cpu")
    print("| Input | Codes | Fit (s) | Fit against faiss | Encoding against faiss ", end="")
    print("| Recall@10 | `recall_` | faiss's recall@10 |\n|---|---|--:|--:|--:|--:|--:|--:|")
    for name, make in map(INPUTS.__getitem__, chosen):
        compare(name, make())

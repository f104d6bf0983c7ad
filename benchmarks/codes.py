"""Compressor against faiss's own codes: the recall, and the time to fit and to encode.

    python benchmarks/codes.py [minilm e5 small large] [--bytes 32 48 ...]

Each input holds out 500 queries. gpupca's codes are searched as docs/codes.md says, and faiss's by
their own index, with float queries but for ITQ.
"""

import argparse
from functools import partial

import faiss
import numpy as np
from data import decaying, sentence_embeddings
from measure import describe_machine, measure

from gpupca import Compressor

QUERIES = 500
# bytes: (size, dtype, faiss's codes of about as many bytes)
CODES = {
    32: [(256, "binary", ["ITQ256,LSH"]), (128, "int2", ["OPQ32,PQ32np", "PQ32np"])],
    48: [(192, "int2", ["OPQ48,PQ48np", "PCAR96,SQ4", "RR,RaBitQ"])],
    96: [(192, "int4", ["PQ96np", "PCAR192,SQ4"])],
    128: [(128, "int8", ["PCAR128,SQ8"])],
}
INPUTS = {
    "minilm": ("MiniLM", lambda: sentence_embeddings(20_000 + QUERIES)),
    "e5": ("e5", lambda: sentence_embeddings(20_000 + QUERIES, "intfloat/e5-small-v2", "query: ")),
    "small": ("MiniLM", lambda: sentence_embeddings(20_000 + QUERIES)[::8][: 2000 + QUERIES]),
    "large": ("Synthetic", lambda: decaying(200_000 + QUERIES, 768, mean=0.02)),
}


def nearest(index, queries, rows):
    index.add(rows)
    return index.search(queries, 10)[1]


def by_codes(compressor, queries, rows):
    codes, size = compressor.transform(rows), compressor.n_components_
    if compressor.dtype_ == "binary":
        return nearest(faiss.IndexBinaryFlat(size), compressor.transform(queries), codes)
    if compressor.dtype_ == "int8":
        flat = faiss.IndexFlatIP if compressor.distance_ == "dot" else faiss.IndexFlatL2
        return nearest(flat(size), compressor.transform(queries), codes)
    return nearest(faiss.IndexFlatIP(rows.shape[1]), queries, compressor.inverse_transform(codes))


def trained(factory, rows):
    index = faiss.index_factory(rows.shape[1], factory)
    index.train(rows)
    return index


def compare(name, rows, codes):
    rows = rows[np.random.default_rng(0).permutation(len(rows))]
    faiss.normalize_L2(rows)
    queries, rows = rows[:QUERIES], rows[QUERIES:]
    true = nearest(faiss.IndexFlatIP(rows.shape[1]), queries, rows)
    work = f"{name}, {len(rows):,} x {rows.shape[1]}"

    def recall(found):
        return np.mean([np.isin(one, other) for one, other in zip(true, found, strict=True)])

    for size, dtype, factories in codes:
        fits = [partial(trained, factory, rows) for factory in factories]
        (fit, _, ours), *peers = measure([partial(Compressor(size, dtype=dtype).fit, rows), *fits])
        encodings = [partial(index.sa_encode, rows) for _, _, index in peers]
        (encoding, _, _), *others = measure([partial(ours.transform, rows), *encodings], rounds=3)
        found = recall(by_codes(ours, queries, rows))
        own = f"{work} | {size} {dtype} | {ours.bytes_per_row_} | {found:.3f} | {ours.recall_:.3f}"
        for factory, (slow, _, index), (other, _, _) in zip(factories, peers, others, strict=True):
            print(
                f"| {own} | `{factory}` | {index.sa_code_size()} "
                f"| {recall(nearest(index, queries, rows)):.3f} "
                f"| {slow / fit:.2f} | {other / encoding:.2f} |",
                flush=True,
            )
            own = " |" * 4


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("inputs", nargs="*", default=list(INPUTS), help=", ".join(INPUTS))
    parser.add_argument("--bytes", nargs="+", type=int, choices=CODES, default=list(CODES))
    args = parser.parse_args()
    describe_machine("numpy", "faiss-cpu")
    print(
        "| Input | Codes | Bytes | Recall@10 | `recall_` | faiss | Its bytes | Its recall@10 ",
        end="",
    )
    print("| Fit against it | Encoding against it |\n|---|---|--:|--:|--:|---|--:|--:|--:|--:|")
    for key in args.inputs:
        sizes = args.bytes if key in ("minilm", "e5") else [128]  # The others time int8 alone.
        compare(INPUTS[key][0], INPUTS[key][1](), [row for size in sizes for row in CODES[size]])

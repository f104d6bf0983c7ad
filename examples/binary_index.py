"""From Parquet shards to a binary faiss index of a 48th the size, with rescoring.

Needs the faiss extra. The rows are the real sentence embeddings that ship with gpupca.
"""

import tempfile
from importlib.resources import files
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import gpupca

BITS, NEIGHBOURS, CANDIDATES, SHARD_ROWS = 256, 10, 40, 250

embeddings = np.load(files("gpupca.cli") / "sample" / "minilm.npy").astype(np.float32)
np.random.default_rng(0).shuffle(embeddings)
queries, documents = embeddings[:200], embeddings[200:]

with tempfile.TemporaryDirectory() as folder:
    for start in range(0, len(documents), SHARD_ROWS):
        table = pa.table({"embedding": list(documents[start : start + SHARD_ROWS])})
        pq.write_table(table, Path(folder, f"shard-{start:04}.parquet"))
    shards = gpupca.read(folder)

    # The bits are searched. The int8 codes only rank the candidates, and so can stay on disk.
    bits = gpupca.Compressor(BITS, dtype="binary").fit(shards)
    fine = gpupca.Compressor(dtype="int8", recall=0.97).fit(shards)
    index = faiss.IndexBinaryFlat(BITS)
    for codes in bits.transform(shards):
        index.add(codes)
    stored = np.concatenate(list(fine.transform(shards)))

_, candidates = index.search(bits.transform(queries), CANDIDATES)
offsets = stored[candidates] / fine.scale_ - fine.project(queries)[:, None]
order = np.argsort(np.linalg.norm(offsets, axis=2))
rescored = np.take_along_axis(candidates, order, axis=1)

true = np.argsort(-queries @ documents.T)[:, :NEIGHBOURS]
alone, together = (
    np.mean([np.isin(wanted, got[:NEIGHBOURS]) for wanted, got in zip(true, found, strict=True)])
    for found in (candidates, rescored)
)
print(f"{bits.bytes_per_row_} bytes a row, from {documents[0].nbytes}: recall@10 is {alone:.3f}")
print(f"Rescoring {CANDIDATES} candidates by {fine.bytes_per_row_} int8 values: {together:.3f}")
assert together > 0.9

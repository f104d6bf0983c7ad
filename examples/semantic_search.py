"""Shrink a search index to a third: embed text into shards, fit them, and deploy the model.

Needs the sentence-transformers and faiss extras, and downloads a 90 MB encoder. The texts are the
first lines of the Python standard library's docstrings.
"""

import importlib
import inspect
import tempfile
from pathlib import Path

import faiss
import numpy as np
from sentence_transformers import SentenceTransformer

import gpupca

MODULES = """argparse asyncio calendar collections datetime decimal difflib ftplib inspect ipaddress
itertools logging math os pathlib random re shutil socket statistics tarfile threading zipfile"""
DIMENSIONS, NEIGHBOURS, SHARD_ROWS = 128, 10, 250


def docstring_lines():
    for module in map(importlib.import_module, MODULES.split()):
        for item in vars(module).values():
            for member in [item, *(vars(item).values() if inspect.isclass(item) else [])]:
                if inspect.isroutine(member) and member.__doc__:
                    yield member.__doc__.strip().partition("\n")[0]


texts = sorted(set(docstring_lines()))
np.random.default_rng(0).shuffle(texts)
queries, documents = texts[:50], texts[50:1050]
encoder = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")

with tempfile.TemporaryDirectory() as folder:
    for start in range(0, len(documents), SHARD_ROWS):
        embeddings = encoder.encode(documents[start : start + SHARD_ROWS])
        np.save(Path(folder, f"shard-{start}.npy"), embeddings)
    shards = gpupca.read(folder)

    # One pass. Cosine search needs angles about the origin, and rows of unit length.
    model = gpupca.PCA(DIMENSIONS, center=False, normalize=True).fit(shards)

    full, reduced = faiss.IndexFlatIP(shards.width), faiss.IndexFlatIP(DIMENSIONS)
    for embeddings in shards:
        full.add(embeddings)
        reduced.add(model.transform(embeddings))

_, true = full.search(encoder.encode(queries), NEIGHBOURS)

# From here the encoder itself gives reduced vectors, and encoder.save() would keep that.
gpupca.export.to_sentence_transformers(model, encoder)
_, found = reduced.search(encoder.encode(queries), NEIGHBOURS)

recall = np.mean([np.isin(wanted, got) for wanted, got in zip(true, found, strict=True)])
print(f"{len(documents)} texts, {full.d} -> {reduced.d} dimensions: recall@10 is {recall:.3f}")
_, [[best]] = reduced.search(encoder.encode(["delete a folder and everything in it"]), 1)
print(f"delete a folder and everything in it -> {documents[best]}")
assert recall > 0.85

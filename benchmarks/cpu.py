"""Time, peak memory and error of gpupca and its peers: `python -m benchmarks.cpu`."""

import argparse
import subprocess
import sys
from functools import partial

import numpy as np
import torch
from sklearn import decomposition

import gpupca
from benchmarks import data, peers
from benchmarks.chart import draw
from benchmarks.measure import Row, describe_machine, measure, print_header, print_rows

ONLY_SCIKIT_LEARN = ("scikit-learn",)


def compare(work, calls, error):
    """A row for each named call. `error(name, result)` judges what it returned."""
    rows = []
    for name, (seconds, size, result) in zip(calls, measure(list(calls.values())), strict=True):
        found = getattr(result, "explained_variance_", result)
        route = getattr(result, "solver_", "")
        rows.append(Row(work, name, seconds, size / 1e6, error(name, found), route))
    return rows


def fits(label, make, k, names, convert=np.asarray):
    X = make()
    work, truth = f"{len(X):,} x {X.shape[1]:,}{label}, k = {k}", data.Truth(X, k)
    baseline, *others = ((name, partial(peers.PEERS[name], convert(X), k)) for name in names)
    calls = dict([baseline, ("gpupca", lambda: gpupca.PCA(k).fit(convert(X))), *others])
    return compare(work, calls, lambda _, found: truth.error(found))


def sparse_fits(label, make, k=50):
    X = make()
    work = f"Sparse {X.shape[0]:,} x {X.shape[1]:,}{label}, {X.nnz // X.shape[0]} a row, k = {k}"
    truth = decomposition.PCA(k).fit(X.astype(np.float64)).explained_variance_  # ARPACK, to 1e-16
    kinds = {"scikit-learn": decomposition.PCA, "gpupca": gpupca.PCA}
    calls = {name: partial(kind(k).fit, X) for name, kind in kinds.items()}
    return compare(work, calls, lambda _, found: np.abs(found / truth - 1).max())


def transforms(rows):
    X = data.decaying(200_000, 768)
    models = {"scikit-learn": decomposition.PCA(128).fit(X), "gpupca": gpupca.PCA(128).fit(X)}

    def error(name, scores):
        exact = (X[: min(rows, 5000)] - X.mean(0, np.float64)) @ models[name].components_.T
        return np.abs(scores[:5000] - exact).max() / np.abs(exact).max()

    calls = {name: partial(model.transform, X[:rows]) for name, model in models.items()}
    return compare(f"transform, {rows:,} x 768, k = 128", calls, error)


def streams():
    X = data.decaying(100_000, 384)
    batches, truth = np.split(X, 50), data.Truth(X, 64)

    def ours(batches, k):
        model = gpupca.IncrementalPCA(k)
        for batch in batches:
            model.partial_fit(batch)
        return model.explained_variance_

    contenders = {
        "scikit-learn IncrementalPCA": peers.scikit_learn_incremental,
        "gpupca": ours,
        "TorchDR ExactIncrementalPCA": peers.torchdr_exact_incremental,
    }
    work = "100,000 x 384 in batches of 2,000, k = 64"
    calls = {name: partial(fit, batches, 64) for name, fit in contenders.items()}
    return compare(work, calls, lambda _, found: truth.error(found))


def start_up():
    commands = {
        "import sklearn.decomposition": ["-c", "import sklearn.decomposition"],
        "import gpupca": ["-c", "import gpupca"],
        "gpupca --help": ["-m", "gpupca", "--help"],
    }
    run = partial(subprocess.run, check=True, capture_output=True)
    calls = {name: partial(run, [sys.executable, *command]) for name, command in commands.items()}
    return compare("starting Python", calls, lambda *_: 0)


def cases(names):
    def shape(rows, width, k, label="", names=names, convert=np.asarray, **options):
        make = partial(data.decaying, rows, width, **options)
        return partial(fits, label, make, k, names, convert)

    few = ONLY_SCIKIT_LEARN
    return {
        "tall": shape(200_000, 768, 128),
        "two": shape(200_000, 768, 2, names=few),
        "half": shape(200_000, 768, 128, " float16", few, dtype=np.float16),
        "tensor": shape(200_000, 768, 128, " tensor", ["torch_pca"], torch.from_numpy),
        "transform": partial(transforms, 200_000),
        "row": partial(transforms, 1),
        "narrow": shape(2_000_000, 64, 16),
        "square": shape(20_000, 4096, 64),
        "wide": shape(1000, 30_000, 50),
        "small": shape(256, 128, 16),
        "mean": shape(200_000, 768, 128, " with mean 100", few, mean=100),
        "sentences": partial(fits, " MiniLM", partial(data.sentence_embeddings, 20_000), 128, few),
        "states": partial(fits, " distilgpt2", partial(data.hidden_states, 32_000), 64, few),
        "sparse": partial(sparse_fits, "", partial(data.scattered, 100_000, 2000)),
        "sparse-wide": partial(sparse_fits, "", partial(data.scattered, 40_000, 20_000)),
        "text": partial(sparse_fits, " tf-idf", partial(data.tf_idf, 50_000, 2000)),
        "text-wide": partial(sparse_fits, " tf-idf", partial(data.tf_idf, 40_000, 20_000)),
        "bigrams": partial(sparse_fits, " tf-idf", partial(data.tf_idf, 12_500, 60_000, 9, 2), 100),
        "longer": shape(2_000_000, 768, 128, names=few),
        "stream": streams,
        "start": start_up,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases(())))
    parser.add_argument("--quick", action="store_true", help="against scikit-learn alone")
    parser.add_argument("--chart", metavar="PNG", help="draw time against error")
    arguments = parser.parse_args()
    available = cases(ONLY_SCIKIT_LEARN if arguments.quick else tuple(peers.PEERS))
    describe_machine("numpy", "scikit-learn", "torch", "torch_pca", "faiss-cpu", "torchdr")
    print_header("the first")
    tables = []
    for name in arguments.cases or available:
        tables.append(available[name]())
        print_rows(tables[-1])
    if arguments.chart:
        draw([rows for rows in tables if len(rows) > len(peers.PEERS)], arguments.chart)


if __name__ == "__main__":
    main()

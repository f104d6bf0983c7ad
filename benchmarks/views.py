"""Kernel PCA, MDS, the autoencoder, `select` and `rotate`, each against its usual recipe.

    python benchmarks/views.py [pairs placing autoencoder select rotate]

Each piece of work is a peer's call, gpupca's, and a function that judges the result of either.
"""

import argparse
import warnings
from bisect import bisect_left
from functools import partial

import faiss
import numpy as np
import scipy.linalg
import sklearn.decomposition
import sklearn.manifold
import torch
from data import decaying
from measure import describe_machine, measure
from scipy.spatial.distance import cdist
from sklearn.decomposition._factor_analysis import _ortho_rotation
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.model_selection import cross_val_score

import gpupca
from gpupca import select


def shape(X):
    return f"{len(X):,} x {X.shape[1]:,} {X.dtype}"


def fits(work, X, matrix, kinds, k, **settings):
    """The error is the worst relative one of an eigenvalue, against a dense float64 solve."""
    centred = matrix - matrix.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    true = scipy.linalg.eigvalsh(centred, subset_by_index=(len(X) - k, len(X) - 1))[::-1]
    calls = [partial(kind(k, **settings).fit, X) for kind in kinds]

    def error(model):
        return f"error {np.abs(model.eigenvalues_ / true - 1).max():.0e}"

    return f"{work}, {shape(X)}, k = {k}", "scikit-learn", calls, error


def pairs():
    scaling = sklearn.manifold.ClassicalMDS, gpupca.ClassicalMDS
    kernel = sklearn.decomposition.KernelPCA, gpupca.KernelPCA
    for points in (150, 3000):
        X = decaying(points, 64, dtype=np.float64)
        D = cdist(X, X)
        yield fits("MDS from distances", D, -0.5 * D**2, scaling, 2, metric="precomputed")
        blocks = -0.5 * cdist(X, X, "cityblock") ** 2
        yield fits("MDS by city blocks", X, blocks, scaling, 3, metric="cityblock")
        for k in (2, 20):
            yield fits("RBF kernel PCA", X, np.exp(-(D**2) / 64), kernel, k, kernel="rbf")


def placed(kernel, fitted, new, width, dtype):
    """The error is the worst one over the largest score, against float64 and the same vectors."""
    rows = decaying(fitted + new, width, dtype=dtype)
    X, Y = rows[:fitted], rows[fitted:]
    kinds = sklearn.decomposition.KernelPCA, gpupca.KernelPCA
    models = [kind(8, kernel=kernel, random_state=0).fit(X) for kind in kinds]
    wide = X.astype(float), Y[:500].astype(float)
    means = pairwise_kernels(wide[0], metric=kernel).mean(axis=0)
    entries = pairwise_kernels(wide[1], wide[0], metric=kernel) - means
    entries -= entries.mean(axis=1, keepdims=True)

    def error(result):
        model, scores = result
        true = entries @ (model.eigenvectors_ / np.sqrt(model.eigenvalues_))
        return f"error {np.abs(scores[:500] - true).max() / np.abs(true).max():.0e}"

    calls = [lambda model=model: (model, model.transform(Y)) for model in models]
    return f"{kernel} `transform`, {shape(Y)}, {fitted:,} fitted", "scikit-learn", calls, error


def placing():
    yield placed("rbf", 3000, 1, 50, np.float64)
    yield placed("rbf", 300, 200, 10, np.float64)
    yield placed("rbf", 3000, 10_000, 50, np.float64)
    yield placed("rbf", 3000, 10_000, 50, np.float32)
    yield placed("rbf", 3000, 5000, 784, np.float32)
    yield placed("poly", 3000, 10_000, 50, np.float64)
    yield placed("cosine", 3000, 5000, 384, np.float32)


def adam(X, k, goal, most_steps=3000):
    """Train two linear layers on all the rows at once, and stop at the goal, which it is told."""
    torch.manual_seed(0)
    rows = torch.from_numpy(X - X.mean(axis=0))
    sizes = (X.shape[1], k), (k, X.shape[1])
    network = torch.nn.Sequential(*(torch.nn.Linear(*size, bias=False) for size in sizes))
    optimizer = torch.optim.Adam(network.parameters(), 0.02)
    for _ in range(most_steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(network(rows), rows) * X.shape[1]
        if loss <= goal:
            break
        loss.backward()
        optimizer.step()
    return loss.item()


def trained(rows, width, k):
    X = decaying(rows, width)
    least = np.linalg.eigvalsh(np.cov(X.T, ddof=0))[:-k].sum()
    ours = gpupca.LinearAutoencoder(k)
    calls = [partial(adam, X, k, 1.001 * least), lambda: ours.fit(X).loss_curve_[-1]]
    work = f"`LinearAutoencoder`, {shape(X)}, k = {k}"
    return work, "torch, Adam", calls, lambda loss: f"excess loss {abs(loss / least - 1):.0e}"


def autoencoder():
    yield trained(500, 20, 3)
    yield trained(20_000, 256, 16)
    yield trained(3000, 2000, 8)


def recall_by_faiss(X, target):
    """Fit once, and bisect on k with exact searches."""
    held = min(1000, len(X) // 5)
    queries, rows = X[:held], X[held:]

    def neighbours(*parts):
        unit = [part / np.linalg.norm(part, axis=1, keepdims=True) for part in parts]
        return faiss.knn(*unit, 10, faiss.METRIC_INNER_PRODUCT)[1]

    true, pca = neighbours(queries, rows), sklearn.decomposition.PCA().fit(rows)
    scores = pca.transform(queries), pca.transform(rows)

    def recall(k):
        found = neighbours(*(part[:, :k] for part in scores))
        return (found[:, :, None] == true[:, None, :]).sum() / true.size

    return bisect_left(range(1, X.shape[1]), target, key=recall) + 1


def best_by_cross_val_score(X, ks):
    return max(ks, key=lambda k: cross_val_score(sklearn.decomposition.PCA(k), X).mean())


def selection():
    for rows, width in [(1000, 64), (20_000, 384)]:
        X = decaying(rows, width, mean=0)
        calls = [partial(function, X, 0.8) for function in (recall_by_faiss, select.by_recall)]
        yield f"`by_recall`, {shape(X)}", "scikit-learn, faiss", calls, "k = {}".format
    for rows, width in [(300, 20), (20_000, 200)]:
        random = np.random.default_rng(0)
        X = random.normal(size=(rows, 6)) @ random.normal(size=(6, width))
        X += random.normal(size=X.shape)
        theirs = partial(best_by_cross_val_score, X, range(2, 18, 2))
        calls = [theirs, partial(select.by_cross_validation, X)]
        yield f"`by_cross_validation`, {shape(X)}", "scikit-learn, 8 ks", calls, "k = {}".format


def itq_by_faiss(pca, X):
    scores = pca.transform(X)
    itq = faiss.ITQMatrix(scores.shape[1])
    itq.train(scores)
    return faiss.vector_to_array(itq.A).reshape(scores.shape[1], -1).T


def rotations(rows, width, k):
    X = decaying(rows, width)
    pca = gpupca.PCA(k).fit(X)
    scores, loadings = pca.transform(X), pca.loadings_.astype(float)

    def kept_by_signs(rotation):
        cosine = np.abs(scores @ rotation).sum() / np.linalg.norm(scores) / scores.size**0.5
        return f"cosine to signs {cosine:.3f}"

    calls = [partial(itq_by_faiss, pca, X), lambda: pca.rotate("itq", X).rotation_]
    yield f"ITQ, {shape(X)}, k = {k}", "faiss", calls, kept_by_signs

    def simplicity(turned):
        return f"criterion {(turned**2).var(axis=0).sum() / (loadings**2).var(axis=0).sum():.4f}"

    calls = [lambda: _ortho_rotation(loadings).T, lambda: pca.rotate("varimax").loadings_]
    yield f"Varimax, {width} columns, k = {k}", "scikit-learn", calls, simplicity


def rotate():
    yield from rotations(1000, 30, 8)
    yield from rotations(20_000, 384, 64)


GROUPS = {
    "pairs": pairs,
    "placing": placing,
    "autoencoder": autoencoder,
    "select": selection,
    "rotate": rotate,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("groups", nargs="*", default=list(GROUPS), help=", ".join(GROUPS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "The distances are not Euclidean")
    describe_machine("numpy", "scikit-learn", "torch", "faiss-cpu")
    print("| Work | Time (ms) | Peer | Speed against it | Result | The peer's |")
    print("|---|--:|---|--:|---|---|")
    for group in args.groups:
        for work, peer, calls, judge in GROUPS[group]():
            (theirs, _, their_result), (ours, _, result) = measure(calls, args.rounds)
            cells = work, f"{1e3 * ours:,.{1 if ours < 0.1 else 0}f}", peer, f"{theirs / ours:.2f}"
            print("|", " | ".join([*cells, judge(result), judge(their_result)]), "|", flush=True)


if __name__ == "__main__":
    main()

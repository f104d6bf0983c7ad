"""Classical MDS and RBF kernel PCA against scikit-learn's defaults, with the error of each.

The error is the worst relative one in the eigenvalues, against a dense float64 eigensolve.
"""

import argparse
import statistics
import time

import numpy as np
import scipy.linalg
import sklearn.decomposition
import sklearn.manifold
from scipy.spatial.distance import cdist

import gpupca


def tasks(points, features, dtype):
    """Each task's name, input, matrix before centring, two estimators and target speed-up."""
    noise = np.random.default_rng(0).standard_normal((points, features))
    X = (noise / np.sqrt(np.arange(1, features + 1))).astype(dtype)
    distances = cdist(X, X).astype(dtype)
    kinds = sklearn.manifold.ClassicalMDS, gpupca.ClassicalMDS
    pair = [kind(2, metric="precomputed") for kind in kinds]
    yield "MDS from distances, k=2", distances, -0.5 * distances.astype(float) ** 2, pair, 15
    kernel = np.exp(-cdist(X, X, "sqeuclidean") / features)
    for k, target in [(20, 4), (2, 1)]:
        kinds = sklearn.decomposition.KernelPCA, gpupca.KernelPCA
        pair = [kind(k, kernel="rbf", random_state=0) for kind in kinds]
        yield f"RBF kernel PCA, k={k}", X, kernel, pair, target


def true_eigenvalues(matrix, count):
    centred = matrix - matrix.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    wanted = (len(matrix) - count, len(matrix) - 1)
    return scipy.linalg.eigvalsh(centred, subset_by_index=wanted)[::-1]


def median_seconds(estimators, X, repeats, clock):
    """The estimators take turns, so that a busy spell slows both alike."""
    times = [[] for _ in estimators]
    for _ in range(repeats):
        for estimator, each in zip(estimators, times, strict=True):
            start = clock()
            estimator.fit_transform(X)
            each.append(clock() - start)
    return [statistics.median(each) for each in times]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=4000)
    parser.add_argument("--features", type=int, default=64)
    parser.add_argument("--dtype", choices=["float64", "float32"], default="float64")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument(
        "--cpu-time", action="store_true", help="for one thread on a busy machine: not wall time"
    )
    options = parser.parse_args()
    clock = time.process_time if options.cpu_time else time.perf_counter
    print(f"{options.points:,} points, {options.features} features, {options.dtype}\n")
    print("| Task | scikit-learn | gpupca | Speed-up | Target | Their error | Our error |")
    print("|---|---|---|---|---|---|---|")
    for name, X, matrix, pair, target in tasks(options.points, options.features, options.dtype):
        theirs, ours = median_seconds(pair, X, options.repeats, clock)
        expected = true_eigenvalues(matrix, pair[0].n_components)
        errors = [f"{np.abs(each.eigenvalues_ / expected - 1).max():.0e}" for each in pair]
        cells = name, f"{theirs:.2f} s", f"{ours:.2f} s", f"{theirs / ours:.1f}x", f"{target}x"
        print("|", " | ".join([*cells, *errors]), "|", flush=True)


if __name__ == "__main__":
    main()

"""Hold each estimator to the accuracy contract on random inputs, against float64.

    python -m tests.contract.search 10000 [FIRST_SEED] [--int8]

Each check gives its worst error as a multiple of what the contract allows, so 1 or less passes.
`--int8` draws only float32 and narrower rows, and fits them by int8 digits on a simulated GPU.
"""

import sys
import warnings

import ml_dtypes
import numpy as np
import pytest
import scipy.sparse
from scipy.spatial.distance import cdist

from gpupca import PCA, ClassicalMDS, IncrementalPCA, KernelPCA, Whitening
from gpupca.backends import backend_of
from tests.contract.cases import batch_ends, draw
from tests.support.libraries import LIBRARIES
from tests.support.reference import excess, reference

# The rounding of an n x n matrix, in its eigenvalues over its norm: the manual's, and as much
# again for the reference's own.
MATRIX_ROUNDING = 8e-15


def given(case, rows=slice(None)):
    return scipy.sparse.csr_array(case.X[rows]) if case.is_sparse else case.X[rows]


def about_first_row(X):
    """The rows less the first, which is exact for the integers that float64 cannot hold."""
    if X.dtype.itemsize == 8 and X.dtype.kind in "iu":
        return X.astype(np.int64) - X[0].astype(np.int64)
    return X


def expected_of(case, center=True, standardize=False):
    """Repeated rows become weights, as an SVD of them all would round by more than we may."""
    X = about_first_row(case.X) if center else case.X
    distinct, places = np.unique(X.astype(np.float64), axis=0, return_inverse=True)
    weights = np.bincount(places, case.weights).astype(np.float64)
    if center and np.count_nonzero(weights) == 1:
        return None  # Every singular value is exactly 0.
    if np.count_nonzero(weights) < min(X.shape):  # Some are split, to give every singular value.
        missing = np.resize(np.flatnonzero(weights), min(X.shape) - np.count_nonzero(weights))
        halved = 1 + np.bincount(missing, minlength=len(distinct))
        weights /= halved
        distinct, weights = (
            np.vstack([distinct, distinct[missing]]),
            np.r_[weights, weights[missing]],
        )
    return reference(distinct, weights, center, standardize)


def may_standardize(case):
    """A column that differs only in its last bit is a constant."""
    X = case.X if case.weights is None else case.X[case.weights > 0]
    if X.dtype.kind in "iub":
        return np.abs(X.astype(np.float64)).max() < 2**53
    X = X.astype(np.float64)
    weights = None if case.weights is None else case.weights[case.weights > 0]
    spread = np.sqrt(np.average((X - np.average(X, 0, weights)) ** 2, 0, weights))
    limits = ml_dtypes.finfo(case.X.dtype)
    least = float(limits.eps) * np.maximum(np.abs(X).max(axis=0), float(limits.tiny))
    return bool(np.all((np.ptp(X, axis=0) == 0) | (spread > least)))


def settings_of(rng, case):
    rows = len(case.X) if case.weights is None else np.count_nonzero(case.weights)
    side = min(rows, case.X.shape[1])
    count = [side, int(rng.integers(1, side + 1)), int(rng.integers(1, min(side, 8) + 1))]
    return {
        "n_components": count[rng.integers(3)],
        "center": bool(rng.random() < 0.85),
        "standardize": bool(rng.random() < 0.25) and may_standardize(case),
    }


def of_model(pca, case):
    expected = expected_of(case, pca.center, pca.standardize)
    if expected is None or not expected.singular_values.any():
        return np.inf if pca.singular_values_.any() else 0.0
    worst = excess(expected, pca.singular_values_, pca.components_, case.is_low_precision)
    rows = (about_first_row(case.X) if pca.center else case.X).astype(np.float64)
    scores = (rows - expected.mean - expected.mean_rest) / expected.scale @ pca.model_.components.T
    # The model holds the mean of floats to float64's precision.
    of_mean = np.finfo(np.float64).eps * np.linalg.norm(expected.mean / expected.scale)
    allowed = 1e-5 * np.abs(scores).max() + of_mean
    return max(worst, np.abs(pca.transform(given(case)) - scores).max() / allowed)


def check_pca(rng):
    case = draw(rng)
    route = str(rng.choice(["auto", "auto", "covariance", "gram", "krylov", "qr"]))
    if (route, max(case.X.shape) > 700) in (("covariance", True), ("gram", True)):
        route = "covariance" if len(case.X) > case.X.shape[1] else "gram"
    pca = PCA(svd_solver=route, **settings_of(rng, case))
    return of_model(pca.fit(given(case), sample_weight=case.weights), case)


def check_incremental(rng):
    case = draw(rng)
    case.X = case.X[:, :300]
    settings = settings_of(rng, case)
    parts = [IncrementalPCA(**settings) for _ in range(rng.integers(1, 4))]
    for rows in np.split(np.arange(len(case.X)), batch_ends(rng, len(case.X))):
        weights = None if case.weights is None else case.weights[rows]
        parts[rng.integers(len(parts))].partial_fit(given(case, rows), sample_weight=weights)
    for part in parts[1:]:
        parts[0].merge(part)
    return of_model(parts[0], case)


def check_whitening(rng):
    """The variances are PCA's, the scores are white, and no resolved column is lost."""
    case = draw(rng)
    model = Whitening("pca", standardize=bool(rng.random() < 0.3) and may_standardize(case))
    white = model.fit_transform(given(case), sample_weight=case.weights).astype(np.float64)
    expected = expected_of(case, standardize=model.standardize)
    if expected is None:
        return np.inf if white.any() else 0.0
    weights = np.ones(len(white)) if case.weights is None else case.weights.astype(np.float64)
    roots = np.sqrt(model.explained_variance_.astype(np.float64) * (weights.sum() - 1))
    worst = excess(expected, roots, model.components_, case.is_low_precision)

    shares = (weights / (weights.sum() - 1))[:, None]
    white = white[:, : model.rank_] - np.average(white[:, : model.rank_], 0, weights)
    # A score's variance is as accurate as that of its component, and no less than the transform.
    relative, absolute = (5e-5, 1e-7) if case.is_low_precision else (5e-10, 1e-13)
    values = np.maximum(roots[model.model_.model.is_signal], 1e-300)
    allowed = 2 * np.minimum(relative + absolute * roots[0] / values, 0.25)
    allowed += 2e-5 * np.abs(white[weights > 0]).max(initial=0)
    errors = np.abs((shares * white**2).sum(axis=0) - 1)
    worst = max(worst, (errors / allowed).max(initial=0))

    rows = about_first_row(case.X).astype(np.float64)
    centred = rows - expected.mean - expected.mean_rest
    variances = (shares * centred**2).sum(axis=0)
    eps = 2.0 ** -{"float16": 10, "bfloat16": 7, "float32": 23}.get(case.X.dtype.name, 52)
    least = 2.0**-14 * (case.X.dtype == np.float16)  # Smaller values are no finer.
    is_resolved = (
        variances > (100 * eps * np.abs(rows[weights > 0]).max(axis=0, initial=least)) ** 2
    )
    held = (((shares * white).T @ centred) ** 2).sum(axis=0)
    return worst if np.all(held[is_resolved] > 0.9 * variances[is_resolved]) else np.inf


def of_points(model, case):
    """Euclidean distances and the linear kernel have PCA's own contract."""
    expected, count = expected_of(case), len(model.fit(given(case)).eigenvalues_)
    roots = np.append(expected.singular_values if expected else 0, np.zeros(count))[:count]
    relative, absolute = (5e-5, 1e-7) if case.is_low_precision else (5e-10, 1e-13)
    errors = np.abs(np.sqrt(model.eigenvalues_.astype(np.float64)) - roots)
    return (errors / (relative * roots + absolute * roots[0] + 1e-300)).max()


def of_matrix(model, matrix, is_low_precision, of_entries=0):
    centred = matrix - matrix.mean(axis=0)
    centred -= centred.mean(axis=1, keepdims=True)
    found = model.eigenvalues_.astype(np.float64)
    values = np.append(np.linalg.eigvalsh(centred)[::-1], np.zeros(len(found)))
    values = np.maximum(values[: len(found)], 0)
    relative, absolute = (5e-5, 1e-7) if is_low_precision else (5e-10, 1e-13)
    allowed = 2 * np.sqrt(values) * (relative * np.sqrt(values) + absolute * np.sqrt(values[0]))
    allowed += MATRIX_ROUNDING * np.linalg.norm(matrix) + np.finfo(model.eigenvalues_.dtype).tiny
    return (np.abs(found - values) / (allowed + of_entries)).max()


def moderate_case(rng):
    """Rows whose kernels and distances fit float32, and whose differences fit float64."""
    case = draw(rng, most_rows=700)
    peak = np.abs(case.X.astype(np.float64)).max()
    if peak > 2**53:
        case.X = about_first_row(case.X)
    elif peak > 1e5 and case.is_low_precision:
        case.X = (case.X / 2.0 ** np.ceil(np.log2(peak / 1e5))).astype(case.X.dtype)
    return case, case.X.astype(np.float64)


def as_given(matrix, case):
    """A precomputed matrix in the case's float dtype, scaled into its range."""
    dtype = case.X.dtype if case.is_low_precision else np.float64
    return (matrix / (np.abs(matrix).max() or 1.0)).astype(dtype)


def unit_rows(A):
    lengths = np.linalg.norm(A, axis=1, keepdims=True)
    return A / np.where(lengths > 0, lengths, 1)


def check_mds(rng):
    metric = str(rng.choice(["euclidean", "precomputed", "manhattan", "cosine"]))
    model = ClassicalMDS(int(rng.integers(1, 8)), metric=metric)
    if metric == "euclidean":
        return of_points(model, draw(rng, most_rows=700))
    case, A = moderate_case(rng)
    if metric == "cosine":
        is_zero = ~A.any(axis=1)
        distances = cdist(unit_rows(A), unit_rows(A), "sqeuclidean") / 2
        distances[is_zero[:, None] != is_zero] = 1
    else:
        distances = cdist(A, A, "cityblock" if metric == "manhattan" else "euclidean")
    if metric == "precomputed":
        distances = as_given(distances, case)
    model.fit(distances if metric == "precomputed" else given(case))
    # Rounding two directions to float64 moves the angle between them by about eps.
    of_angles = 8e-16 * len(A) * distances.max() ** 1.5 if metric == "cosine" else 0
    return of_matrix(
        model, -(distances.astype(np.float64) ** 2) / 2, case.is_low_precision, of_angles
    )


def check_kernel_pca(rng):
    kernel = str(rng.choice(["linear", "rbf", "cosine", "poly", "precomputed"]))
    case, A = moderate_case(rng)
    model = KernelPCA(int(rng.integers(1, min(len(A), 10) + 1)), kernel=kernel)
    if kernel == "linear" and not (case.is_sparse and A.shape[1] > len(A)):
        return of_points(model, case)
    squares = cdist(A, A, "sqeuclidean")
    if kernel == "rbf":
        model.gamma = 10 ** rng.uniform(-2, 1) / (squares.mean() or 1.0)
        matrix = np.exp(-model.gamma * squares)
    elif kernel == "poly":
        model.gamma = 1 / ((A**2).sum(axis=1).mean() or 1.0)
        matrix = (model.gamma * A @ A.T + 1) ** 3
    else:
        matrix = unit_rows(A) @ unit_rows(A).T if kernel == "cosine" else A @ A.T
    if kernel == "precomputed":
        matrix = as_given(matrix, case)
    model.fit(matrix if kernel == "precomputed" else given(case))
    return of_matrix(model, matrix.astype(np.float64), case.is_low_precision)


CHECKS = [check_pca, check_pca, check_incremental, check_whitening, check_mds, check_kernel_pca]


def run(seed):
    """The name of the seed's check, and its result."""
    check = CHECKS[seed % len(CHECKS)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # of ties, and of distances that are not flat
        return check.__name__.removeprefix("check_"), float(check(np.random.default_rng(seed)))


def send_to_int8(monkeypatch, draw_any=draw):
    def draw_low_precision(rng, **options):
        cases = iter(lambda: draw_any(rng, **options), None)
        return next(case for case in cases if case.is_low_precision)

    monkeypatch.setitem(globals(), "draw", draw_low_precision)
    card = LIBRARIES["simulated-int8"]("", monkeypatch).array(np.zeros(1))
    monkeypatch.setattr("gpupca.data.inputs.backend_on", lambda *_: backend_of(card))
    monkeypatch.setattr("gpupca.solvers.plan.low_precision_passes", lambda _: [])


def main(count, first=0):
    worst = {}
    for seed in range(first, first + count):
        try:
            name, ratio = run(seed)
        except ValueError as refusal:
            print(f"seed {seed} was refused: {refusal}", flush=True)
            continue
        if not ratio <= 1:
            print(f"seed {seed}: {name} is at {ratio:.3g} of the allowance", flush=True)
        worst[name] = max(worst.get(name, (0.0, seed)), (ratio, seed))
    for name, (ratio, seed) in worst.items():
        print(f"{name}: at worst {ratio:.3g} of the allowance, at seed {seed}")


if __name__ == "__main__":
    if "--int8" in sys.argv:
        sys.argv.remove("--int8")
        send_to_int8(pytest.MonkeyPatch())
    main(*map(int, sys.argv[1:]))

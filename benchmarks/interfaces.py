"""Time each way of calling a PCA beside its fastest peer: `python -m benchmarks.interfaces`.

Every peer is run and judged first. Then gpupca takes turns with scikit-learn, with the fastest peer
that is within the contract, and with the fastest of all. dask-ml takes part where it is installed.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.util import find_spec

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import scipy.linalg
import torch
import torch_pca
from sklearn import datasets, decomposition, preprocessing

import gpupca
from benchmarks import data, peers
from benchmarks.measure import describe_machine, measure, median_seconds

OURS, SCIKIT_LEARN, RECIPE = "gpupca", "scikit-learn", "NumPy"
SCORE_TOLERANCE = 1e-5  # The contract of `transform` judges every result that is not a spectrum.
JUDGED_ROWS = 2000
SHAPES = {
    "tall": (120_000, 300),
    "thin": (1_000_000, 20),
    "wide": (500, 9000),
    "long": (9000, 1100),
}
ROW_METHODS = "inverse_transform", "reconstruction_error", "hotelling_t2", "score_samples", "remove"
SVD_ENTRIES = 2_000_000  # On more entries, a peer's full SVD is too slow to be the fastest.


@dataclass
class Case:
    calls: dict[str, Callable]
    excess: Callable  # It takes a call's name and result to its error over the allowance.


@cache
def rows_of(name, dtype="float64"):
    if dtype != "float64":
        return (rows_of(name) * (40 if dtype == "int64" else 1)).astype(dtype)
    if name in SHAPES:
        return data.decaying(*SHAPES[name], dtype=np.float64)
    return np.ascontiguousarray(getattr(datasets, f"load_{name}")().data)


def as_numpy(result):
    return result.numpy() if isinstance(result, torch.Tensor) else np.asarray(result)


# Spectra


def spectrum_judge(X, weights=None, standardize=False):
    """Judge variances, or components by the variance along them, against a float64 solve."""
    rtol, atol = (5e-5, 1e-7) if X.dtype == np.float32 else (5e-10, 1e-13)
    divisor = (len(X) if weights is None else weights.sum()) - 1
    Y = X - np.average(X.astype(np.float64, copy=False), 0, weights)
    if weights is not None:
        Y *= np.sqrt(weights)[:, None]
    if standardize:
        Y /= np.sqrt(np.einsum("ij,ij->j", Y, Y) / divisor)
    if Y.size <= SVD_ENTRIES:
        exact = scipy.linalg.svdvals(Y)
    else:  # The large inputs are well-conditioned, so their squares lose nothing.
        square = Y.T @ Y if len(Y) > Y.shape[1] else Y @ Y.T
        exact = np.sqrt(np.abs(np.linalg.eigvalsh(square)[::-1]))

    def excess(_, result):
        result = as_numpy(result).astype(np.float64)
        if result.ndim == 2:
            found = np.linalg.norm(Y @ result.T, axis=0) / np.linalg.norm(result, axis=1)
        else:
            found = np.sqrt(np.abs(result) * divisor)
        wanted = exact[: len(found)]
        return np.max(np.abs(found - wanted) / (rtol * wanted + atol * exact[0]))

    return excess


def centred(X, weights=None, standardize=False):
    X = np.asarray(X)
    if weights is None:
        Y = X - X.mean(0)
    else:
        weights = weights.astype(X.dtype)
        Y = X - weights @ X / weights.sum()
        Y *= np.sqrt(weights)[:, None]
    if standardize:
        Y /= np.sqrt(np.einsum("ij,ij->j", Y, Y) / (len(X) - 1))
    return Y, (len(X) if weights is None else weights.sum()) - 1


def by_eigh(X, k, scores=False, **options):
    """The usual recipe: centre, multiply along the longer side, and call `eigh`."""
    Y, divisor = centred(X, **options)
    is_tall = len(Y) > Y.shape[1]
    values, vectors = np.linalg.eigh(Y.T @ Y if is_tall else Y @ Y.T)
    values, vectors = values[::-1][:k], vectors[:, ::-1][:, :k].copy()
    if not is_tall:
        vectors = Y.T @ (vectors / np.sqrt(np.abs(values)))
    if scores:
        Y @ vectors
    return values / divisor


def by_svd(X, k, **options):
    Y, divisor = centred(X, **options)
    return np.linalg.svd(Y, full_matrices=False)[1][:k] ** 2 / divisor


def fit(name, k, dtype, convert=np.asarray, method="fit", **options):
    """A fit of these rows in the container that `convert` makes."""
    rows = rows_of(name, dtype)
    X, standardize = convert(rows), options.get("standardize", False)
    if options.pop("weighted", False):
        options["weights"] = np.random.default_rng(0).uniform(0.5, 2, len(rows))

    def variances(model, X, **arguments):
        getattr(model, method)(X, **arguments)
        return model.explained_variance_

    def scikit_learn():
        if not standardize:
            return variances(decomposition.PCA(k), X)
        scaled = preprocessing.StandardScaler().fit_transform(X)
        return variances(decomposition.PCA(k), scaled) * (1 - 1 / len(rows))

    def ours():
        model = gpupca.PCA(k, standardize=standardize)
        return variances(model, X, sample_weight=options.get("weights"))

    calls = {OURS: ours, RECIPE: partial(by_eigh, X, k, method != "fit", **options)}
    if "weights" not in options:
        calls[SCIKIT_LEARN] = scikit_learn
    if rows.size <= SVD_ENTRIES:
        calls["NumPy's SVD"] = partial(by_svd, X, k, **options)
    if not options and isinstance(X, np.ndarray | torch.Tensor) and rows.dtype.kind == "f":
        calls["torch_pca"] = lambda: variances(torch_pca.PCA(k), torch.as_tensor(X))
        if rows.size <= SVD_ENTRIES:
            calls["TorchDR"] = partial(peers.torchdr_pca, X, k)
    return Case(calls, spectrum_judge(rows, **options))


def stream(name, k, dtype, batch_rows):
    rows = rows_of(name, dtype)
    batches = np.array_split(rows, len(rows) // batch_rows)

    def ours():
        model = gpupca.IncrementalPCA(k)
        for batch in batches:
            model.partial_fit(batch)
        return model.explained_variance_

    calls = {
        OURS: ours,
        SCIKIT_LEARN: partial(peers.scikit_learn_incremental, batches, k),
        "TorchDR": partial(peers.torchdr_exact_incremental, batches, k),
    }
    return Case(calls, spectrum_judge(rows))


def dask_fit(name, k, dtype, chunks):
    rows = rows_of(name, dtype)
    X = da.from_array(rows, chunks=(-(-len(rows) // chunks), -1))

    def recipe():
        return np.linalg.eigh(da.cov(X, rowvar=False).compute())[0][::-1][:k]

    calls = {OURS: lambda: gpupca.PCA(k).fit(X).explained_variance_, "dask.array.cov": recipe}
    if find_spec("dask_ml"):
        from dask_ml.decomposition import PCA

        calls["dask-ml"] = lambda: PCA(k).fit(X).explained_variance_
    return Case(calls, spectrum_judge(rows))


# Fitted models


def relative_excess(found, exact):
    found, exact = as_numpy(found)[:JUDGED_ROWS], exact[:JUDGED_ROWS]
    return np.abs(found - exact).max() / np.abs(exact).max() / SCORE_TOLERANCE


def squares(rows):
    return np.einsum("ij,ij->i", rows, rows)


class Formulas:
    """A fitted PCA's methods as plain NumPy, in the dtype of its arrays."""

    def __init__(self, model, dtype):
        self.mean, self.V = (as_numpy(a).astype(dtype) for a in (model.mean_, model.components_))
        self.variances = as_numpy(model.explained_variance_).astype(dtype)
        self.noise = float(model.noise_variance_)

    def inverse_transform(self, Z):
        rows = Z @ self.V
        rows += self.mean
        return rows

    def reconstruction_error(self, X):
        Y = X - self.mean
        Y -= (Y @ self.V.T) @ self.V
        return squares(Y)

    def hotelling_t2(self, X):
        return squares((X - self.mean) @ (self.V.T / np.sqrt(self.variances)))

    def score_samples(self, X):
        Y, (k, width) = X - self.mean, self.V.shape
        scores = Y @ self.V.T
        Y -= scores @ self.V
        distances = squares(scores / np.sqrt(self.variances)) + squares(Y) / self.noise
        volume = np.log(self.variances).sum() + (width - k) * np.log(self.noise)
        return -0.5 * (distances + volume + width * np.log(2 * np.pi))

    def remove(self, X, components):
        return X - ((X - self.mean) @ self.V[components].T) @ self.V[components]

    def get_covariance(self):
        return self._square(self.variances, self.noise)

    def get_precision(self):
        return self._square(1 / self.variances, 1 / self.noise)

    def _square(self, along, across):
        matrix = (self.V.T * (along - across)) @ self.V
        matrix[np.diag_indices_from(matrix)] += across
        return matrix


def fitted(name, k, dtype, method):
    """A method of a fitted model. Each library is judged by its own model's formula in float64."""
    X = rows_of(name, dtype)
    some = X[: 10 * JUDGED_ROWS]
    models = {OURS: gpupca.PCA(k).fit(some), SCIKIT_LEARN: decomposition.PCA(k).fit(some)}
    models["torch_pca"] = torch_pca.PCA(k).fit(torch.from_numpy(some))
    if method == "inverse_transform":
        X = models[OURS].transform(X)
    rest = ([0, 1],) if method == "remove" else ()

    def arguments(X):
        return () if method.startswith("get") else (X, *rest)

    calls = {RECIPE: partial(getattr(Formulas(models[OURS], dtype), method), *arguments(X))}
    for library, model in models.items():
        if hasattr(model, method):
            given = torch.from_numpy(X) if library == "torch_pca" else X
            calls[library] = partial(getattr(model, method), *arguments(given))

    def excess(library, found):
        formulas = Formulas(models.get(library, models[OURS]), np.float64)
        return relative_excess(found, getattr(formulas, method)(*arguments(X[:JUDGED_ROWS])))

    return Case(calls, excess)


def whitening(name, _, dtype):
    """`fit_transform`, judged by how far the result's covariance is from the identity."""
    X = rows_of(name, dtype)

    def recipe():
        Y, divisor = centred(X)
        values, vectors = np.linalg.eigh(Y.T @ Y / divisor)
        return Y @ ((vectors / np.sqrt(values)) @ vectors.T)

    def excess(_, white):
        errors = np.abs(np.linalg.eigvalsh(np.cov(as_numpy(white).T)) - 1)
        return errors.max() / (1e-4 if dtype == "float32" else 1e-9)

    calls = {
        OURS: lambda: gpupca.Whitening().fit_transform(X),
        SCIKIT_LEARN: lambda: decomposition.PCA(whiten=True).fit_transform(X),
        "torch_pca": lambda: torch_pca.PCA(whiten=True).fit_transform(torch.from_numpy(X)),
        RECIPE: recipe,
    }
    return Case(calls, excess)


def pandas_frame(rows):
    return pd.DataFrame(rows).add_prefix("x")


def cases():
    """Return the function that sets up each piece of work, by its name."""
    named = {}

    def add(title, make, *inputs, **options):
        for name, k, dtype in inputs:
            label = "{:,} x {:,}".format(*SHAPES[name]) if name in SHAPES else name
            work = f"{title}, {label.replace('_', ' ')} {dtype}" + (f", k = {k}" if k else "")
            named[work] = partial(make, name, k, dtype, **options)

    digits, cancer = ("digits", 10, "float64"), ("breast_cancer", 5, "float64")
    tall, tall32, thin = ("tall", 20, "float64"), ("tall", 20, "float32"), ("thin", 3, "float64")
    digits32, long32 = ("digits", 10, "float32"), ("long", 40, "float32")
    add("fit", fit, digits, tall, thin, ("wide", 20, "float64"), ("long", 40, "float64"))
    add("fit", fit, ("digits", 10, "uint8"), ("tall", 20, "int64"))
    add("Fortran order", fit, tall32, convert=np.asfortranarray)
    add("pandas", fit, cancer, tall, convert=pandas_frame)
    add("Polars", fit, cancer, thin, convert=pl.DataFrame)
    add("tensor", fit, digits32, tall32, convert=torch.from_numpy)
    add("weights", fit, digits, tall32, weighted=True)
    add("standardize", fit, cancer, tall32, standardize=True)
    every = [("digits", "float64"), ("tall", "float64"), ("long", "float32"), ("wide", "float32")]
    add("all components", fit, *((name, None, dtype) for name, dtype in every))
    add("fit_transform", fit, digits, tall, method="fit_transform")
    for method in ROW_METHODS:
        add(method, fitted, digits, tall32, method=method)
    for method in ("get_covariance", "get_precision"):
        add(method, fitted, digits, long32, method=method)
    add("Whitening", whitening, ("diabetes", None, "float64"), ("tall", None, "float32"))
    add("partial_fit by 32", stream, digits32, batch_rows=32)
    add("partial_fit by 2,000", stream, tall32, tall, batch_rows=2000)
    add("Dask in 8 chunks", dask_fit, digits, tall32, tall, thin, chunks=8)
    return named


def tried(case):
    """Return each call's rough time, and its error over the allowance."""
    seconds, excess = {}, {}
    for name, call in case.calls.items():
        start = time.perf_counter()
        result = call()
        seconds[name] = time.perf_counter() - start
        if seconds[name] < 2:  # A first call may load a library, or map new memory.
            seconds[name] = min(seconds[name], median_seconds(call, budget=0.02, least=1))
        excess[name] = np.nan_to_num(case.excess(name, result), nan=np.inf)
    return seconds, excess


def short(excess):
    return f"{excess:.0e}".replace("e-0", "e-").replace("e+0", "e") if excess else "0"


def line(work, case, rounds):
    rough, excess = tried(case)
    ranked = sorted(rough.keys() - {OURS}, key=rough.get)
    within = [name for name in ranked if excess[name] <= 1]
    library = [name for name in (SCIKIT_LEARN, "dask-ml") if name in rough]
    names = list(dict.fromkeys([OURS, *library, *within[:1], ranked[0]]))
    found = measure([case.calls[name] for name in names], rounds)
    seconds = {name: each[0] for name, each in zip(names, found, strict=True)}

    def speed(name):
        return f"{seconds[name] / seconds[OURS]:.2f} ({short(excess[name])})"

    timed = sorted(names[1:], key=seconds.get)
    best = next((name for name in timed if name in within), None)
    cells = [
        work,
        f"{float(f'{1e3 * seconds[OURS]:.3g}'):,g} ({short(excess[OURS])})",
        speed(library[0]) if library else "",
        f"{best} {speed(best)}" if best else "none",
        "" if timed[0] == best else f"{timed[0]} {speed(timed[0])}",
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("only", nargs="*", help="time the work whose name has one of these in it")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    describe_machine("numpy", "scikit-learn", "torch", "torch_pca", "torchdr", "dask")
    print("| Work | gpupca (ms) | scikit-learn or dask-ml | Fastest within | Faster, but outside |")
    print("|---|--:|--:|--:|--:|")
    for work, make in cases().items():
        if any(part in work for part in arguments.only or [""]):
            print(line(work, make(), arguments.rounds), flush=True)


if __name__ == "__main__":
    main()

"""gpupca on an NVIDIA GPU, against FlashLib and cuML's recipe: `python -m benchmarks.gpu`."""

import argparse
import os
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from unittest.mock import patch

import cupy
import ml_dtypes
import torch

import gpupca
from benchmarks import gpu_data, peers
from benchmarks.measure import Row, median_seconds, print_header, print_rows

# The faster of these is the baseline. FlashLib with a `tol` is approximate, and is only shown.
BASELINES = ("FlashLib", "cuML's recipe in CuPy", "(X - mean) @ W.T", "plain float32 torch")

FIRST_CALL = """
import time, torch, gpupca.estimators.pca
from benchmarks.gpu_data import decaying
X = decaying(1_000_000, 768, torch.float32)
for _ in range(4):
    torch.cuda.synchronize()
    start = time.perf_counter()
    gpupca.PCA(128).fit_transform(X)
    torch.cuda.synchronize()
    print(1e3 * (time.perf_counter() - start))
"""


def as_cupy(X):
    if X is None:
        return None
    if X.dtype == torch.bfloat16:
        return cupy.from_dlpack(X.view(torch.int16)).view(ml_dtypes.bfloat16)
    return cupy.from_dlpack(X)


def cuml_recipe(X, k):
    """The steps of cuML's dense PCA. Its mean and centring kernels differ, so it is not cuML."""
    X = as_cupy(X).astype(cupy.float32, order="F", copy=False)
    if not cupy.isfinite(X.sum()):
        raise ValueError("NaN or infinity")
    mean = X.mean(axis=0)
    X -= mean
    values, vectors = cupy.linalg.eigh(X.T @ X / (len(X) - 1))
    components = vectors[:, ::-1][:, :k].T
    X += mean
    components *= cupy.sign(components[cupy.arange(k), abs(components).argmax(axis=1)])[:, None]
    return values[::-1][:k].copy()  # torch takes no negative stride


def cuml_itself(X, k):
    from cuml import PCA

    return PCA(n_components=k).fit(as_cupy(X.float())).explained_variance_


def flashlib(X, k, tol=None):
    """It divides by n, and with a `tol` it may leave TF32 on for the libraries after it."""
    from flashlib import PCA

    try:
        return PCA(k, tol=tol).fit(X.float()).explained_variance_ * len(X) / (len(X) - 1)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def on_float32(peer, X, k):
    return peer(X.float(), k)


def with_kernels(mode, call):
    def run():
        with patch.dict(os.environ, GPUPCA_KERNELS=mode):
            return call()

    return run


def with_digits(is_taken, call):
    """Take int8 digits, or float64 products, whichever is predicted to be faster."""

    def run():
        with patch("gpupca.backends.digits._is_faster", lambda *_: is_taken):
            return call()

    return run


def release():
    cupy.get_default_memory_pool().free_all_blocks()
    torch.cuda.empty_cache()


def peak_bytes(call):
    """What the call makes either library's pool take from the card."""
    release()
    torch.cuda.reset_peak_memory_stats()
    pool = cupy.get_default_memory_pool()
    before = torch.cuda.memory_allocated() + pool.total_bytes()
    result = call()
    return torch.cuda.max_memory_allocated() + pool.total_bytes() - before, result


def compare(work, calls, error_of):
    table = []
    for name, call in calls.items():
        try:
            call()  # the first use of a kernel compiles and checks it
            size, result = peak_bytes(call)
        except Exception as error:  # A peer that fails must not end the run.
            if name.startswith("gpupca") and "Memory" not in type(error).__name__:
                raise
            print(f"| {work} | {name} | {type(error).__name__} | | | |")
            continue
        seconds = median_seconds(call, 0.5, torch.cuda.synchronize)
        route = "; ".join(result.explain().splitlines()) if hasattr(result, "explain") else ""
        found = getattr(result, "explained_variance_", result)
        found = torch.as_tensor(found, device=gpu_data.DEVICE)
        table.append(Row(work, name, seconds, size / 1e6, error_of(found), route))
        del result, found
    if not table:
        return
    baseline = min(table, key=lambda row: (row.name not in BASELINES, row.seconds))
    print_rows([baseline, *(row for row in table if row is not baseline)])


def fits(make, k, label=""):
    X, mask = make()
    dtype = str(X.dtype).removeprefix("torch.")
    work = f"{len(X):,} x {X.shape[1]:,} {dtype}{label}, k = {k}"
    truth = gpu_data.true_variances(X if mask is None else X[mask], k)
    others = {
        "FlashLib": find_spec("flashlib") and flashlib,
        "FlashLib, tol=1e-3": find_spec("flashlib") and partial(flashlib, tol=1e-3),
        # Its p x p matrix would not fit for the widest case.
        "cuML's recipe in CuPy": X.shape[1] <= 16_384 and cuml_recipe,
        "cuML": find_spec("cuml") and X.shape[1] <= 16_384 and cuml_itself,
        "torch.pca_lowrank": partial(on_float32, peers.pca_lowrank),
        "torch_pca": find_spec("torch_pca") and partial(on_float32, peers.torch_pca),
    }

    def of_peer(peer):  # none takes a mask, so each gathers the rows itself
        return peer(X if mask is None else X[mask], k)

    array, weights = as_cupy(X), as_cupy(mask)
    calls = {
        "gpupca, torch": lambda: gpupca.PCA(k).fit(X, sample_weight=mask),
        "gpupca, CuPy": lambda: gpupca.PCA(k).fit(array, sample_weight=weights),
        "gpupca, no kernels": with_kernels(
            "never", lambda: gpupca.PCA(k).fit(X, sample_weight=mask)
        ),
        **{name: partial(of_peer, peer) for name, peer in others.items() if peer},
    }
    compare(work, calls, lambda variances: (variances / truth - 1).abs().max().item())


def transforms(make, k, rows):
    X, _ = make()
    pca, X = gpupca.PCA(k).fit(X), X[:rows]
    mean, W, array = pca.mean_, pca.components_, as_cupy(X)
    exact = (X[:5000].double() - mean.double()) @ W.double().T
    calls = {
        "(X - mean) @ W.T": lambda: (X - mean) @ W.T,
        "gpupca, torch": partial(pca.transform, X),
        "gpupca, CuPy": partial(pca.transform, array),
    }
    work = f"transform, {len(X):,} x {X.shape[1]:,} float32, k = {k}"
    compare(
        work, calls, lambda scores: ((scores[:5000] - exact).abs().max() / exact.abs().max()).item()
    )


def streams(make, k, batch_rows):
    X, _ = make()
    batches, truth = X.split(batch_rows), gpu_data.true_variances(X, k)

    def plain():
        total, sums = X.new_zeros((X.shape[1],) * 2).float(), 0
        for batch in batches:
            total.addmm_(batch.float().T, batch.float())
            sums = sums + batch.sum(0, dtype=torch.float32)
        values, _ = torch.linalg.eigh(total - torch.outer(sums, sums) / len(X))
        return values.flip(0)[:k] / (len(X) - 1)

    def ours(batches):
        return gpupca.IncrementalPCA(k).fit(iter(batches))

    calls = {"plain float32 torch": plain}
    for library, given in (("torch", batches), ("CuPy", list(map(as_cupy, batches)))):
        for name, is_taken in (("float64", False), ("int8", True)):
            calls[f"gpupca, {library}, {name}"] = with_digits(is_taken, partial(ours, given))
    work = f"{len(batches)} batches of {batch_rows:,} x {X.shape[1]:,}, k = {k}"
    compare(work, calls, lambda variances: (variances / truth - 1).abs().max().item())


def first_calls():
    """Time a first fit_transform in a fresh process, with an empty Triton cache, and a warm one."""
    print("\n| GPUPCA_KERNELS | First fit_transform of 1,000,000 x 768 (ms) | Warm (ms) |")
    print("|---|--:|--:|")
    for mode in ("auto", "always"):
        with TemporaryDirectory() as cache:
            settings = os.environ | {"GPUPCA_KERNELS": mode, "TRITON_CACHE_DIR": cache}
            printed = subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=settings)
        first, *warm = map(float, printed.split())
        print(f"| {mode} | {first:,.0f} | {min(warm):,.1f} |", flush=True)


def cases(states_file):
    def shape(rows, width, dtype=torch.float32):
        return lambda: (gpu_data.decaying(rows, width, dtype), None)

    tall, states = shape(1_000_000, 768), partial(gpu_data.hidden_states, 1_000_000, states_file)
    kind = "resampled" if states_file else "imitated"
    return {
        "tall": partial(fits, tall, 128),
        "half": partial(fits, shape(4_000_000, 1024, torch.bfloat16), 128),
        "states": partial(fits, states, 128, f" {kind} language-model states with a mask"),
        "square": partial(fits, shape(100_000, 8192), 64),
        "wide": partial(fits, shape(2000, 200_000), 50),
        "small": partial(fits, shape(4096, 768), 16),
        "transform": partial(transforms, tall, 128, None),
        "row": partial(transforms, tall, 128, 1),
        "stream": partial(streams, shape(262_144, 768), 128, 8192),
        "activations": partial(streams, shape(49_152, 2048, torch.bfloat16), 64, 4096),
        "first": first_calls,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases(None)))
    parser.add_argument("--states", metavar="NPZ", help="real states: arrays `hidden` and `mask`")
    arguments = parser.parse_args()
    available = cases(arguments.states)
    names = ["torch", *(name for name in ("triton", "flashlib") if find_spec(name))]
    versions = ", ".join(f"{name} {version(name)}" for name in names)
    print(f"{torch.cuda.get_device_name()}; {versions}, CuPy {cupy.__version__}\n")
    os.environ["GPUPCA_KERNELS"] = "always"  # The rows are of a process that is warm.
    print_header("the first")
    for name in arguments.cases or available:
        release()
        try:
            available[name]()
        except torch.OutOfMemoryError:
            print(f"| {name} | too large for this card | | | | |")


if __name__ == "__main__":
    main()

"""gpupca on an NVIDIA GPU, against FlashLib and cuML's recipe: `python -m benchmarks.gpu`."""

import argparse
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

import cupy
import ml_dtypes
import torch

import gpupca
from benchmarks import gpu_data, peers
from benchmarks.measure import Row, median_seconds, print_header, print_rows

# The faster of these is the baseline. FlashLib with a `tol` is approximate, and is only shown.
BASELINES = ("FlashLib", "cuML's recipe in CuPy", "(X - mean) @ W.T")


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


def compare(work, calls, error):
    table = []
    for name, call in calls.items():
        try:
            call()  # the first use of a kernel compiles and checks it
            size, result = peak_bytes(call)
        except (MemoryError, torch.OutOfMemoryError):
            print(f"| {work} | {name} | out of memory | | | |")
            continue
        seconds = median_seconds(call, 0.5, torch.cuda.synchronize)
        route = "; ".join(result.explain().splitlines()) if hasattr(result, "explain") else ""
        found = getattr(result, "explained_variance_", result)
        found = torch.as_tensor(found, device=gpu_data.DEVICE)
        table.append(Row(work, name, seconds, size / 1e6, error(found), route))
        del result, found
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
    print_header("the first")
    for name in arguments.cases or available:
        release()
        try:
            available[name]()
        except torch.OutOfMemoryError:
            print(f"| {name} | too large for this card | | | | |")


if __name__ == "__main__":
    main()

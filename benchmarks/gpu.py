"""gpupca on an NVIDIA GPU, against cuML's recipe written in CuPy: `python -m benchmarks.gpu`."""

from functools import partial
from importlib.util import find_spec

import cupy
import ml_dtypes
import torch

import gpupca
from benchmarks import peers
from benchmarks.measure import Row, median_seconds, print_header, print_rows

CASES = [
    (1_000_000, 768, torch.float32, 128),
    (10_000_000, 1024, torch.bfloat16, 128),
    (100_000, 8192, torch.float32, 64),
    (2000, 200_000, torch.float32, 50),
]


def decaying(rows, width, dtype):
    """The CPU benchmark's data, made on the card."""
    torch.manual_seed(0)
    rank = min(rows, width)
    mix = torch.linalg.qr(torch.randn(width, rank, device="cuda")).Q.T
    mix *= torch.arange(1, rank + 1, device="cuda")[:, None] ** -0.5
    X = torch.empty(rows, width, dtype=dtype, device="cuda")
    for block in X.split(2**26 // width):
        block.copy_(torch.randn(len(block), rank, device="cuda") @ mix + 0.1)
    return X


def true_variances(X, k):
    blocks = X.split(2**26 // X.shape[1])
    mean = sum(block.double().sum(0) for block in blocks) / len(X)
    if len(X) >= X.shape[1]:
        square = sum((centred := block - mean).T @ centred for block in blocks)
    else:
        square = (centred := X - mean) @ centred.T
    return torch.linalg.eigvalsh(square).flip(0)[:k] / (len(X) - 1)


def as_cupy(X):
    if X.dtype == torch.bfloat16:
        return cupy.from_dlpack(X.view(torch.int16)).view(ml_dtypes.bfloat16)
    return cupy.from_dlpack(X)


def cuml_recipe(X, k):
    """The steps of cuML's dense PCA. Its mean and centring kernels differ, so it is not cuML."""
    X = X.astype(cupy.float32, order="F", copy=False)
    if not cupy.isfinite(X.sum()):
        raise ValueError("NaN or infinity")
    mean = X.mean(axis=0)
    X -= mean
    values, vectors = cupy.linalg.eigh(X.T @ X / (len(X) - 1))
    components = vectors[:, ::-1][:, :k].T
    X += mean
    components *= cupy.sign(components[cupy.arange(k), abs(components).argmax(axis=1)])[:, None]
    return values[::-1][:k]


def cuml_itself(X, k):
    from cuml import PCA

    return PCA(n_components=k).fit(X.astype(cupy.float32, copy=False)).explained_variance_


def ours(X, k):
    return gpupca.PCA(k).fit(X).explained_variance_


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


def compare(rows, width, dtype, k):
    work = f"{rows:,} x {width:,} {str(dtype).removeprefix('torch.')}, k = {k}"
    X = decaying(rows, width, dtype)
    truth, array = true_variances(X, k), as_cupy(X)
    calls = {
        "cuML's recipe in CuPy": partial(cuml_recipe, array, k),
        "gpupca, torch": partial(ours, X, k),
        "gpupca, CuPy": partial(ours, array, k),
        "torch.pca_lowrank": partial(on_float32, peers.pca_lowrank, X, k),
    }
    if find_spec("torch_pca"):
        calls["torch_pca"] = partial(on_float32, peers.torch_pca, X, k)
    if find_spec("cuml"):
        calls["cuML"] = partial(cuml_itself, array, k)
    table = []
    for name, call in calls.items():
        try:
            size, result = peak_bytes(call)
        except (MemoryError, torch.OutOfMemoryError):
            print(f"| {work} | {name} | out of memory | | | |")
            continue
        error = (torch.as_tensor(result, device="cuda") / truth - 1).abs().max().item()
        seconds = median_seconds(call, 1.0, torch.cuda.synchronize)
        table.append(Row(work, name, seconds, size / 1e6, error))
    print_rows(table)


def main():
    print(f"{torch.cuda.get_device_name()}; torch {torch.__version__}, CuPy {cupy.__version__}\n")
    print_header("the first that ran")
    for rows, width, dtype, k in CASES:
        release()
        if 1.5 * rows * width * dtype.itemsize > torch.cuda.mem_get_info()[0]:
            print(f"| {rows:,} x {width:,} | too large for this card | | | | |")
        else:
            compare(rows, width, dtype, k)


if __name__ == "__main__":
    main()

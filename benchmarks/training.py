"""Forward plus backward through a fit, against plain float64 `eigh` autograd.

On a GPU the whitening layer takes its iteration, and `functional` shows the same step with `eigh`.
Then the truncated SVD against torch's two, and many masked problems at once against a loop.
Last, 1,000 training steps on rank-deficient batches, counting those with a non-finite gradient.
"""

import argparse
import statistics
import time
import warnings

import torch
from threadpoolctl import threadpool_limits

import gpupca.nn
from gpupca.nn import functional

EPS = 1e-5
SHAPES = [(256, 128, 200), (4096, 512, 9)]  # Rows, features, repeats.
SVD_SHAPE, SVD_K, SVD_REPEATS = (4096, 1024), 64, 5
HEADS_SHAPE, HEADS_K, HEADS_REPEATS = (8, 12, 256, 64), 8, 5  # Sequences, heads, tokens, features.


def plain_fit(x, dtype=torch.float64):
    centred = x.to(dtype)
    centred = centred - centred.mean(0)
    return centred, *torch.linalg.eigh(centred.T @ centred / (len(x) - 1))


def plain_whiten(x, dtype=torch.float64):
    centred, values, vectors = plain_fit(x, dtype)
    return (centred @ (vectors * (values + EPS).rsqrt() @ vectors.T)).to(x.dtype)


def plain_pca(x, k):
    centred, _, vectors = plain_fit(x)
    return (centred @ vectors[:, -k:]).to(x.dtype)


def contenders(p, k, device):
    """For each task, its ways to run, the baseline first."""
    return {
        "whiten": {
            "plain eigh": plain_whiten,
            "functional": functional.whiten,
            "layer": gpupca.nn.Whitening(p, device=device),
            "affine": gpupca.nn.Whitening(p, affine=True, device=device),
        },
        f"pca, k={k}": {
            "plain eigh": lambda x: plain_pca(x, k),
            "functional": lambda x: functional.pca(x, k).scores,
            "layer": gpupca.nn.PCA(p, k, device=device),
            "not steady": gpupca.nn.PCA(p, k, steady=False, device=device),
        },
    }


def timed_whiteners(x):
    """Return the ways to whiten that are only timed: float32 `eigh`, and a graph of the layer."""
    functions = {"plain f32": lambda x: plain_whiten(x, torch.float32)}
    if x.is_cuda:
        layer = gpupca.nn.Whitening(x.shape[1], device=x.device)
        sample = x.detach().clone().requires_grad_()
        functions["CUDA graph"] = torch.cuda.make_graphed_callables(layer, (sample,))
    return functions


def median_seconds(functions, x, repeats, clock):
    """The functions take turns, so that a busy spell slows all alike.

    The backward pass is included if `x` requires a gradient.
    """
    grads = {name: torch.randn_like(function(x)) for name, function in functions.items()}
    times = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            start = clock()
            result = function(x)
            if x.requires_grad:
                (result,) = torch.autograd.grad(result, x, grads[name])
            result[(0,) * result.ndim].item()  # Waits for the device.
            times[name].append(clock() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def report_svd(device, dtype, clock):
    """Time the top singular values and vectors, and measure the values against a float64 SVD."""
    (n, p), k = SVD_SHAPE, SVD_K
    wide_enough = torch.promote_types(dtype, torch.float32)  # torch has no 16-bit SVD.
    solvers = {
        "linalg.svd": lambda A: torch.linalg.svd(A.to(wide_enough), full_matrices=False)[1:],
        "svd_lowrank": lambda A: low_rank(A.to(wide_enough), k),
        "svd": lambda A: functional.svd(A, k)[1:],
    }
    functions = {name: lambda A, f=f: f(A)[1][:k] for name, f in solvers.items()}
    functions["pca"] = lambda A: functional.pca(A, k, center=False).components
    for spectrum, power in [("flat", 0.0), ("1/i", -0.5)]:
        A = (torch.randn(n, p) * torch.arange(1, p + 1) ** power).to(device, dtype)
        exact = torch.linalg.svdvals(A.cpu().double())[:k]
        values = {name: solve(A)[0][:k] for name, solve in solvers.items()}
        values["pca"] = (functional.pca(A, k, center=False).variances.double() * (n - 1)).sqrt()
        forward = median_seconds(functions, A, SVD_REPEATS, clock)
        both = median_seconds(functions, A.requires_grad_(), SVD_REPEATS, clock)
        for name, each in forward.items():
            error = (values[name].cpu() / exact - 1).abs().max()
            print(
                f"{n:>5} x {p}  k={k}, {spectrum:<4}  {name:<11} {1e3 * each:8.2f} ms  "
                f"{each / forward['linalg.svd']:.2f}x  error {error:.0e}  "
                f"with backward {1e3 * both[name]:8.2f} ms"
            )


def low_rank(A, k):
    """Return S and Vh from torch's randomised SVD, with 10 extra vectors and its default steps."""
    _, S, V = torch.svd_lowrank(A, q=k + 10)
    return S, V.mT


def report_heads(device, dtype, clock):
    """Time each head of each padded sequence, in one masked call and in one call a sequence."""
    sequences, _, tokens, _ = HEADS_SHAPE
    x = torch.randn(HEADS_SHAPE, device=device).to(dtype).requires_grad_()
    lengths = torch.linspace(tokens / 2, tokens, sequences).long()
    mask = (torch.arange(tokens) < lengths[:, None, None]).to(device)
    tasks = {
        "whiten": functional.whiten,
        f"pca, k={HEADS_K}": lambda x, mask=None: functional.pca(x, HEADS_K, mask=mask).scores,
    }
    for task, f in tasks.items():
        functions = {
            "loop": lambda x, f=f: torch.cat(
                [f(heads[:, :n]) for heads, n in zip(x, lengths.tolist(), strict=True)], dim=1
            ),
            "mask": lambda x, f=f: f(x, mask=mask),
        }
        seconds = median_seconds(functions, x, HEADS_REPEATS, clock)
        for name, each in seconds.items():
            ratio = each / seconds["loop"]
            print(f"padded heads  {task:<10} {name:<11} {1e3 * each:8.2f} ms  {ratio:.2f}x")


def report_variances(device, clock):
    """Time the reading of a PCA layer's running variances, as a training loop logs them."""
    n, p, repeats = SHAPES[-1]
    layer = gpupca.nn.PCA(p, p // 8, device=device)
    layer(torch.randn(n, p, device=device))
    functions = {"eigvalsh": torch.linalg.eigvalsh, "variances": lambda _: layer.variances}
    seconds = median_seconds(functions, layer.running_covariance, repeats, clock)
    for name, each in seconds.items():
        print(f"{p} features  {name:<11} {1e3 * each:8.2f} ms  {each / seconds['eigvalsh']:.2f}x")


def non_finite_steps(function, steps, device):
    """Train on 32 rows of rank 8, through 64 features of which some are dead."""
    torch.manual_seed(0)
    linear = torch.nn.Linear(8, 64, device=device)
    optimiser = torch.optim.SGD(linear.parameters(), lr=1e-2)
    alive = torch.arange(64, device=device) >= 8
    failures = 0
    for _ in range(steps):
        x = torch.randn(32, 8, device=device)
        optimiser.zero_grad()
        (function(linear(x) * alive)[:, -8:] - x).square().mean().backward()
        if all(parameter.grad.isfinite().all() for parameter in linear.parameters()):
            optimiser.step()
        else:
            failures += 1
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32", choices=["bfloat16", "float32", "float64"])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--cpu-time", action="store_true", help="time one thread, on a busy host")
    args = parser.parse_args()
    if args.cpu_time:
        torch.set_num_threads(1)
        threadpool_limits(1)  # Large products on a CPU go to NumPy.
    clock = time.process_time if args.cpu_time else time.perf_counter
    print(
        f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads, {args.dtype}"
    )

    torch.manual_seed(0)
    for n, p, repeats in SHAPES:
        x = torch.randn(n, p, device=args.device).to(getattr(torch, args.dtype)).requires_grad_()
        for task, functions in contenders(p, p // 8, args.device).items():
            if task == "whiten":
                functions |= timed_whiteners(x)
            seconds = median_seconds(functions, x, repeats, clock)
            for name, each in seconds.items():
                ratio = each / seconds["plain eigh"]
                print(f"{n:>5} x {p}  {task:<10} {name:<11} {1e3 * each:8.2f} ms  {ratio:.2f}x")

    report_svd(args.device, getattr(torch, args.dtype), clock)
    report_heads(args.device, getattr(torch, args.dtype), clock)
    report_variances(args.device, clock)

    warnings.filterwarnings("ignore", ".*group_size")
    for task, functions in contenders(64, 16, args.device).items():
        for name, function in functions.items():
            failures = non_finite_steps(function, args.steps, args.device)
            print(f"rank-deficient  {task:<10} {name:<11} {failures} of {args.steps} not finite")


if __name__ == "__main__":
    main()

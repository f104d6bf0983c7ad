"""Forward plus backward through a fit, against plain float64 `eigh` autograd.

On a GPU the whitening layer takes its iteration, and `functional` shows the same step with `eigh`.
Then 1,000 training steps on rank-deficient batches, counting those with a non-finite gradient.
"""

import argparse
import statistics
import time
import warnings

import torch

import gpupca.nn
from gpupca.nn import functional

EPS = 1e-5
SHAPES = [(256, 128, 200), (4096, 512, 9)]  # Rows, features, repeats.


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
    """The functions take turns, so that a busy spell slows all alike."""
    grads = {name: torch.randn_like(function(x)) for name, function in functions.items()}
    times = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            start = clock()
            (grad,) = torch.autograd.grad(function(x), x, grads[name])
            grad[0, 0].item()  # Waits for the device.
            times[name].append(clock() - start)
    return {name: statistics.median(each) for name, each in times.items()}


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

    warnings.filterwarnings("ignore", ".*group_size")
    for task, functions in contenders(64, 16, args.device).items():
        for name, function in functions.items():
            failures = non_finite_steps(function, args.steps, args.device)
            print(f"rank-deficient  {task:<10} {name:<11} {failures} of {args.steps} not finite")


if __name__ == "__main__":
    main()

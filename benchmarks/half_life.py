"""`IncrementalPCA(half_life=...)` beside a moving average of the covariance in plain float32 torch.

Each takes a run of training batches, and reads its variances every 100 steps. The error is that of
the last variances, against a float64 fit with the decayed weights.
"""

import argparse
from functools import partial

import torch

from benchmarks.measure import median_seconds
from gpupca import IncrementalPCA

LOG_EVERY, HALF_LIFE_STEPS = 100, 20


def plain(batches, dtype=torch.float32):
    decay, width = 0.5 ** (1 / HALF_LIFE_STEPS), batches[0].shape[1]
    squares, sums = (batches[0].new_zeros(shape, dtype=dtype) for shape in ((width, width), width))
    weight = 0.0
    for step, batch in enumerate(batches, 1):
        batch = batch.to(dtype)
        squares.addmm_(batch.T, batch, beta=decay)
        sums, weight = decay * sums + batch.sum(0), decay * weight + len(batch)
        if step % LOG_EVERY == 0:
            scatter = squares - torch.outer(sums, sums) / weight
            variances = torch.linalg.eigvalsh(scatter).flip(0).cpu() / (weight - 1)
    return variances


def ours(batches):
    model = IncrementalPCA(half_life=HALF_LIFE_STEPS * len(batches[0]))
    for step, batch in enumerate(batches, 1):
        model.partial_fit(batch)
        if step % LOG_EVERY == 0:
            variances = model.explained_variance_.cpu()
    return variances


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    print("| Batches | Plain torch (ms) | Error | gpupca (ms) | Error | Speed |")
    print("|---|--:|--:|--:|--:|--:|")
    for size, width in ((128, 128), (256, 768), (4096, 512)):
        scale = torch.arange(1, width + 1, device=device) ** -1.0
        draw = partial(torch.randn, size, width, device=device)
        batches = [draw() * scale + 0.1 for _ in range(LOG_EVERY if size > 1000 else 300)]
        exact, cells, seconds = plain(batches, torch.float64), [], []
        for run in (plain, ours):
            error = (run(batches) / exact - 1).abs().max().item()
            seconds.append(median_seconds(partial(run, batches), budget=1))
            cells.append(f"{1e3 * seconds[-1]:,.0f} | {error:.0e}")
        work, speed = f"{len(batches)} of {size:,} x {width}", seconds[0] / seconds[1]
        print(f"| {work} | {' | '.join(cells)} | {speed:.2f} |", flush=True)


if __name__ == "__main__":
    main()

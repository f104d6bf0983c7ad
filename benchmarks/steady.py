"""Held-out accuracy on digits of a network whose narrowest layer is `nn.PCA`, over several seeds.

`steady` changes only the basis of the scores, and not the subspace or the distances between rows.
So what it gains is what a turning basis costs. The last column shows that turning: it is the mean
cosine between one output's direction in two training steps in a row, during the last epoch.
"""

import argparse
import itertools
import statistics

import torch
from sklearn.datasets import load_digits
from torch import nn

from gpupca.nn import PCA

WIDTH, K, TRAINING_ROWS = 64, 8, 1280
BOTTLENECKS = {
    "Linear": lambda: nn.Linear(WIDTH, K),
    "PCA, steady=False": lambda: PCA(WIDTH, K, steady=False),
    "PCA": lambda: PCA(WIDTH, K),
    "whitened PCA, steady=False": lambda: PCA(WIDTH, K, whiten=True, steady=False),
    "whitened PCA": lambda: PCA(WIDTH, K, whiten=True),
}


def directions(rows, outputs):
    """Return the unit directions (p, k) of the linear map that took centred rows to outputs."""
    rows, outputs = rows.detach().double(), outputs.detach().double()
    matrix = torch.linalg.pinv(rows - rows.mean(0), rtol=1e-6) @ (outputs - outputs.mean(0))
    return nn.functional.normalize(matrix, dim=0)


def trial(make, batch_size, epochs, seed):
    """Return the held-out accuracy, and the mean cosine from step to step."""
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels = pixels.float() / 16
    torch.manual_seed(seed)
    train, test = torch.randperm(len(labels)).tensor_split([TRAINING_ROWS])
    encoder, head = nn.Sequential(nn.Linear(64, WIDTH), nn.ReLU()), nn.Linear(K, 10)
    model = nn.Sequential(encoder, bottleneck := make(), head)
    optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
    maps = []
    for epoch in range(epochs):
        for batch in train[torch.randperm(len(train))].split(batch_size):
            outputs = bottleneck(rows := encoder(pixels[batch]))
            optimiser.zero_grad()
            nn.functional.cross_entropy(head(outputs), labels[batch]).backward()
            optimiser.step()
            if epoch == epochs - 1 and isinstance(bottleneck, PCA):
                maps.append(directions(rows, outputs))
    accuracy = (model.eval()(pixels[test]).argmax(1) == labels[test]).double().mean().item()
    cosines = [(a * b).sum(0).mean().item() for a, b in itertools.pairwise(maps)]
    return accuracy, statistics.mean(cosines or [torch.nan])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=10)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for batch_size, (name, make) in itertools.product([32, 128], BOTTLENECKS.items()):
        trials = [trial(make, batch_size, args.epochs, seed) for seed in range(args.seeds)]
        accuracies, cosines = zip(*trials, strict=True)
        turning = "" if name == "Linear" else f"  cosine {statistics.mean(cosines):.2f}"
        print(
            f"batches of {batch_size:<4} {name:<27} accuracy {statistics.mean(accuracies):.3f} "
            f"({min(accuracies):.3f} to {max(accuracies):.3f}){turning}",
            flush=True,
        )


if __name__ == "__main__":
    main()

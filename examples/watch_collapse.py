"""Log the effective rank of a network's embeddings while it trains, and see it collapse.

The loss pulls two noisy views of each digit together. A decorrelation term keeps the embeddings
spread out, until it is switched off after step 400.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

from gpupca import IncrementalPCA
from gpupca.select import effective_rank

torch.manual_seed(0)
pixels = torch.tensor(load_digits().data).float() / 16
model = nn.Sequential(
    nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32), nn.BatchNorm1d(32, affine=False)
)
optimiser = torch.optim.Adam(model.parameters(), lr=1e-2)
recent = IncrementalPCA(half_life=10 * 128)  # in rows: ten steps
whole_run = IncrementalPCA()

print("step  effective rank: recent  whole run")
for step in range(1, 601):
    batch = pixels[torch.randint(len(pixels), (128,))]
    first, second = (model(batch + 0.1 * torch.randn_like(batch)) for _ in range(2))
    loss = (first - second).square().mean()
    if step <= 400:
        loss = loss + (first.T.cov() - torch.eye(32)).square().sum() / 32
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()

    for monitor in (recent, whole_run):
        monitor.partial_fit(first)  # It keeps no graph, and solves only when a result is read.
    if step % 100 == 0:
        ranks = [effective_rank(monitor.explained_variance_) for monitor in (recent, whole_run)]
        print(f"{step:4}  {ranks[0]:22.1f}  {ranks[1]:9.1f}")

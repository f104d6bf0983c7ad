"""Where PCA stops: one linear code cannot follow a curve, and a nonlinear one can.

Draws curve.png. Needs the torch extra.
"""

import matplotlib.pyplot as plt
import torch
from torch import nn

import gpupca

torch.manual_seed(0)
angle = torch.empty(1000).uniform_(-1.8, 1.8)
X = torch.stack([angle.sin(), angle.cos()], dim=1) + 0.03 * torch.randn(1000, 2)
train, test = X.split(500)


def layers(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, outputs))


network = nn.Sequential(layers(2, 1), layers(1, 2))
optimiser = torch.optim.Adam(network.parameters(), lr=0.01)
for _ in range(1000):
    optimiser.zero_grad()
    nn.functional.mse_loss(network(train), train).backward()
    optimiser.step()

linear = gpupca.LinearAutoencoder(1).fit(train)
rebuilt = {
    "Linear autoencoder": linear.inverse_transform(linear.transform(test)),
    "Nonlinear autoencoder": network(test).detach(),
}

figure, ax = plt.subplots(layout="constrained")
ax.scatter(*test.T, s=8, color="lightgrey", label="Held-out rows")
errors = []
for name, rows in rebuilt.items():
    errors.append((rows - test).square().sum(dim=1).mean())
    print(f"{name}: mean squared distance {errors[-1]:.4f}")
    ax.scatter(*rows.T, s=4, label=name)
ax.set(title="Rows rebuilt from one code", aspect="equal")
ax.legend(loc="lower center", markerscale=2)
figure.savefig("curve.png")
assert errors[1] < errors[0] / 10

"""Inputs with a known spectrum, and NumPy references for what the layers compute."""

import math

import numpy as np
import torch
from scipy.linalg import fractional_matrix_power


def normal(*shape, seed=0, dtype=torch.float64):
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(shape)).to(dtype)


def with_spreads(n, spreads, *, seed=0, rotation_seed=100):
    """n rows about a mean of 1, whose principal standard deviations are exactly `spreads`."""
    p = len(spreads)
    noise = normal(n, p, seed=seed)
    scores = torch.linalg.qr(noise - noise.mean(0)).Q * (n - 1) ** 0.5
    rotation = torch.linalg.qr(normal(p, p, seed=rotation_seed)).Q
    return scores * torch.tensor(spreads, dtype=torch.float64) @ rotation + 1


def with_dead_features(n, p):
    x = normal(n, p)
    x[:, 1], x[:, 3], x[:, 4] = 0, 0, 0.1
    return x


def turned(x, angle):
    cos, sin = math.cos(angle), math.sin(angle)
    return x @ torch.tensor([[cos, sin], [-sin, cos]], dtype=x.dtype)


def svd_pca(x, k):
    """Mean, components, variances and scores, by a float64 SVD."""
    x = x.detach().double().numpy()
    mean = x.mean(0)
    _, singular, axes = np.linalg.svd(x - mean, full_matrices=False)
    axes = axes[:k] * np.sign(axes[range(k), np.abs(axes[:k]).argmax(1)])[:, None]
    parts = mean, axes, singular[:k] ** 2 / (len(x) - 1), (x - mean) @ axes.T
    return [torch.from_numpy(part) for part in parts]


def zca(x, eps=1e-5, *, fitted_on=None):
    x = x.detach().double().numpy()
    rows = x if fitted_on is None else fitted_on.double().numpy()
    root = fractional_matrix_power(np.cov(rows.T) + eps * np.eye(x.shape[1]), -0.5).real
    return torch.from_numpy((x - rows.mean(0)) @ root)


def gradient(loss, x):
    x = x.detach().clone().requires_grad_()
    loss(x).backward()
    return x.grad


def central_differences(loss, x, step=1e-6):
    x = x.double()
    steps = step * torch.eye(x.numel(), dtype=x.dtype).view(-1, *x.shape)
    return torch.stack([loss(x + s) - loss(x - s) for s in steps]).view_as(x) / (2 * step)


def weighted_sum(y):
    """A loss with no symmetry."""
    return (y.double() * normal(*y.shape, seed=7)).sum()


def assert_near(actual, expected, tolerance):
    """Agreement to `tolerance` of the largest expected entry."""
    limit = tolerance * expected.abs().max().item()
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=limit)

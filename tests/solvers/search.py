"""A seeded search for an input that a narrow arithmetic gets wrong and its error estimate accepts.

`python -m tests.solvers.search SPLIT 2000` tries that many inputs. The prediction is switched off,
so each input meets the arithmetic whether or not a fit would have offered it.
"""

import os
import sys
from collections import Counter
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest

from gpupca.backends import MatmulPrecision
from gpupca.backends.checks import AccuracyError
from gpupca.data.inputs import as_matrix
from gpupca.data.options import Options
from gpupca.passes.blocks import Passes
from gpupca.passes.dispatch import load_kernels
from gpupca.solvers import accuracy
from gpupca.solvers.fit import SOLVERS
from gpupca.solvers.sample import predict_step, sample_stats
from gpupca.solvers.step import Scan
from tests.support import tensor_cores
from tests.support.libraries import pytorch
from tests.support.reference import excess, reference

ROUTES = {
    MatmulPrecision.STORED: ["covariance"],
    MatmulPrecision.ROUNDED: ["covariance"] * 3 + ["gram"],
    MatmulPrecision.SPLIT: ["covariance"] * 7 + ["gram"] * 2 + ["krylov"],
    MatmulPrecision.FLOAT32: ["covariance"] * 7 + ["gram"] * 2 + ["krylov"],
}


def random_rows(rng, length, width):
    """Spectra from flat to steep, in values that round alike, repeat, or are rarely large."""
    place = np.arange(1, width + 1)
    spectra = [
        place ** -rng.uniform(0, 1.2),
        np.geomspace(1, 10 ** -rng.uniform(0.3, 3), width),
        np.where(place <= rng.integers(1, 4), 10 ** rng.uniform(0.3, 2), 1.0),
        np.repeat(np.geomspace(1, 0.1, width // 4), 4),
    ]
    X = rng.standard_normal((length, width)) * spectra[rng.integers(4)]
    if rng.random() < 0.8:
        X = X @ np.linalg.qr(rng.standard_normal((width, width)))[0]
    kinds = [
        lambda: X,
        lambda: X,
        lambda: np.sign(X) * rng.uniform(0.1, 2),
        lambda: np.sign(X) * rng.uniform(0.5, 2, width),
        lambda: (X.std() * rng.uniform(0, 2) < X) * 1.0,
        lambda: np.maximum(X, 0),
        lambda: np.round(X / X.std() * 3) * 0.37,
        lambda: X[rng.integers(0, rng.integers(width, 10 * width), length)],
        lambda: X * rng.lognormal(0, 1, (length, 1)),
        lambda: X * 10 ** rng.uniform(-3, 1, width),
        lambda: X[np.argsort(X[:, 0])],
    ]
    X = kinds[rng.integers(len(kinds))]()
    size = X.std()
    if rng.random() < 0.2:  # first tokens
        X[:: rng.integers(10, 300), rng.integers(width)] += size * 10 ** rng.uniform(1, 3)
    if rng.random() < 0.15:  # a rare column
        X[:, 3] = (rng.random(length) < 3 / length) * size * 10 ** rng.uniform(-1, 2.5)
    if rng.random() < 0.1:
        X[:, 5] = size * 0.731
    return X + size * rng.choice([0, 0, 0.3, 2, 100]) * rng.standard_normal(width)


def random_problem(seed, products):
    rng = np.random.default_rng([seed, list(MatmulPrecision).index(products)])
    solver, is_stored = rng.choice(ROUTES[products]), products is MatmulPrecision.STORED
    width = int(rng.choice([16, 32, 48] if is_stored else [16, 20, 28, 40]))
    longest = {MatmulPrecision.ROUNDED: 40_000, MatmulPrecision.FLOAT32: 100_000}.get(
        products, 10_000
    )
    length = int(np.exp(rng.uniform(np.log(longest / 10), np.log(longest))))
    X = random_rows(rng, length // 4 if solver == "krylov" else length, width)
    X = np.ascontiguousarray(X.T) if solver == "gram" else X
    dtypes = [np.float16, ml_dtypes.bfloat16] + [np.float32] * (0 if is_stored else 6)
    dtype = dtypes[rng.integers(len(dtypes))]
    X = (
        X
        / np.abs(X).max()
        * 10 ** (rng.uniform(-1, 4) if dtype == np.float16 else rng.uniform(-9, 9))
    )
    weights = None
    if not is_stored and rng.random() < 0.3:
        weights = rng.random(len(X)) < 0.8 if rng.random() < 0.5 else rng.lognormal(0, 1, len(X))
    options = Options(
        n_components=int(
            rng.integers(1, width // (4 if products is MatmulPrecision.ROUNDED else 2) + 1)
        ),
        center=rng.random() < 0.8,
        standardize=rng.random() < 0.2
        and products is not MatmulPrecision.ROUNDED
        and dtype == np.float32,
        # A looser contract brings more of these short inputs to the edge of what is accepted.
        tol=rng.choice([0, 5e-4]) if products is MatmulPrecision.ROUNDED else 0.0,
    )
    return X.astype(dtype), weights, options, solver


@dataclass
class Finding:
    is_accepted: bool = False
    excess: float = 0.0  # the worst error of a singular value or angle, over the contract's
    dropped_excess: float = 0.0  # that of the dropped variance, where the fit would have stopped
    score_excess: float = 0.0  # that of the scores, where the projection's own check passed
    has_heavy_rows: bool = False


def examine(seed, products, monkeypatch):
    """What that arithmetic makes of one input, or None where it does not apply."""
    X, weights, options, solver = random_problem(seed, products)
    if products is MatmulPrecision.FLOAT32:
        matrix = as_matrix(X, weights)
        passes = Passes(matrix.backend, products)
    else:
        from tests.support.simulated_card import A100, H100, install

        capability, core = [(H100, tensor_cores.HOPPER), (A100, tensor_cores.AMPERE)][seed % 2]
        card = install(capability, monkeypatch, has_triton=True, core=core)
        matrix = as_matrix(pytorch("", "cpu").array(X), weights)
        passes = type(load_kernels(card).split)(card, products, is_self_test=True)
    verdicts, judge = [], accuracy.meets_contract
    monkeypatch.setattr("gpupca.solvers.sample._is_enough", lambda *_: True)
    monkeypatch.setattr(accuracy, "meets_contract", lambda *a: verdicts.append(judge(*a)) or True)
    with matrix.scope():
        step = predict_step(matrix, options, sample_stats(matrix, options, True), solver, passes)
        if step is None:
            return None
        try:
            model, has_failed = SOLVERS[solver](Scan(matrix, step), options), False
        except AccuracyError as error:
            model, has_failed = error.model, True
        if model is None:
            return Finding()
        expected, looseness = (
            reference(X, weights, options.center, options.standardize),
            max(options.tol / 1e-4, 1),
        )
        found = excess(expected, model.singular_values, model.components, narrow=True)
        finding = Finding(verdicts[0], found / looseness, has_heavy_rows=step.heavy_rows > 0)
        dropped = np.sum(expected.singular_values[model.size :] ** 2)
        if verdicts[0] and not has_failed and model.size < model.columns.rank_bound:
            noise = np.sum(model.columns.noise**2)  # under which the dropped variance means nothing
            error = abs(model.dropped_norm**2 - dropped)
            finding.dropped_excess = error / (1e-4 * looseness * dropped) if dropped > noise else 0
        if products in (MatmulPrecision.SPLIT, MatmulPrecision.FLOAT32):
            affine, some = model.affine(), as_matrix(matrix.reader.whole[:1000])
            scores, stated = passes.project(some, passes.prepare(affine), False, "float32")
            exact = (X[:1000].astype(np.float64) - affine.centre) @ affine.linear.T
            error = np.abs(np.asarray(scores) - exact).max() / np.abs(exact).max()
            finding.score_excess = error / 1e-5 if stated <= 1e-5 else 0.0
    return finding


def search(products, count, first_seed=0):
    """The findings on `count` inputs to which the arithmetic applies, by seed."""
    findings, seed = {}, first_seed
    while len(findings) < count:
        with pytest.MonkeyPatch.context() as monkeypatch:
            if (finding := examine(seed, products, monkeypatch)) is not None:
                findings[seed] = finding
        seed += 1
    return findings


def main():
    os.environ["TRITON_INTERPRET"] = "1"
    findings = search(MatmulPrecision[sys.argv[1]], *map(int, sys.argv[2:]))
    accepted = {seed: finding for seed, finding in findings.items() if finding.is_accepted}
    kinds = Counter((f.is_accepted, f.excess > 1) for f in findings.values())
    heavy = sum(finding.has_heavy_rows for finding in accepted.values())
    print(f"{len(accepted)} of {len(findings)} accepted, {heavy} of them with heavy rows apart")
    print(f"outside the contract: {kinds[False, True]} refused, {kinds[True, True]} accepted")
    for name, among in [
        ("excess", accepted),
        ("dropped_excess", accepted),
        ("score_excess", findings),
    ]:
        seed = max(among, key=lambda seed: getattr(among[seed], name))
        print(f"worst {name}: {getattr(among[seed], name):.3f}, at seed {seed}")


if __name__ == "__main__":
    main()

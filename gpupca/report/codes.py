"""The recall of each kind of code, at each number of bytes."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gpupca.compress.choice import Request, with_fewest_bytes
from gpupca.compress.codes import BITS, Recipe
from gpupca.compress.trials import Trials
from gpupca.estimators.sample import Sample
from gpupca.select.curve import Curve

MOST_LEARNED_BITS = 512  # ITQ is left out past this, which was chosen to bound the time.
_FEWEST_BYTES = 4


@dataclass(frozen=True)
class CodeCurves:
    """A curve for each dtype, whose `ks` are bytes a row."""

    curves: list[Curve]
    metric: str
    cheapest: Recipe | None  # These are the smallest codes that reach the target.

    @classmethod
    def of(cls, sample: Sample, metric: str, neighbors: int, target: float) -> "CodeCurves":
        if metric == "cosine":
            sample = sample.at_unit_length()
        trials, curves = Trials(sample, metric, neighbors=neighbors), []
        most = min(len(trials.search.rows), sample.schema.width)
        for dtype, bits in BITS.items():
            sizes = [8 * _FEWEST_BYTES // bits << power for power in range(most.bit_length())]
            recipes = [Recipe(dtype, size) for size in [*(k for k in sizes if k < most), most]]
            best = [trials.best(r) if r.size <= MOST_LEARNED_BITS else r.unlearned for r in recipes]
            recalls = np.array([trials.recall(recipe) for recipe in best])
            sizes_in_bytes = np.array([recipe.bytes for recipe in best])
            curves.append(Curve(sizes_in_bytes, recalls, f"recall@{neighbors}", dtype))
        cheapest = None
        with suppress(ValueError):  # No codes reach the target.
            candidates = Request(None, list(BITS), target, None).candidates(most)
            cheapest = with_fewest_bytes(candidates, trials, target)
        return cls(curves, metric, cheapest)

"""The choice of a dtype and a number of components, by recall and by bytes."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import sqrt

from gpupca.compress.codes import BITS, Recipe, bytes_per_row
from gpupca.compress.trials import Trials
from gpupca.select.neighbours import TooFewRows

# ITQ is slow, and is tried only where its random start misses at most this many times the
# neighbours that the target allows. On MiniLM, it took a sixth off the misses.
_HOPELESS = 2


@dataclass(frozen=True)
class Request:
    """What the user fixed. The `dtypes` are those still open."""

    size: int | None
    dtypes: list[str]
    recall: float | None
    max_bytes: int | None

    def candidates(self, most: int) -> list[list[Recipe]]:
        """Return the recipes of each dtype that are allowed, from small to large."""
        found = [
            [Recipe(dtype, size) for size in self._sizes(dtype, most)] for dtype in self.dtypes
        ]
        if not any(found):
            least = Recipe(self.dtypes[0], self.size or 1)
            raise ValueError(
                f"max_bytes={self.max_bytes} is too few: {least.size} {least.dtype} components "
                f"take {least.bytes} bytes. Allow more bytes, or ask for less."
            )
        return [recipes for recipes in found if recipes]

    def _sizes(self, dtype: str, most: int) -> list[int]:
        step = max(1, 8 // BITS[dtype])  # Bits that would not fill their last byte save nothing.
        sizes = [*range(step, most, step), most] if self.size is None else [self.size]
        return [k for k in sizes if not self.max_bytes or bytes_per_row(dtype, k) <= self.max_bytes]


def choose(request: Request, most: int, start: Callable[[], Trials]) -> tuple[Recipe, float | None]:
    """Return the recipe, and its recall unless the rows are too few and there was no choice."""
    candidates = request.candidates(most)
    try:
        trials = start()
    except TooFewRows:
        if request.recall is not None or len(candidates) > 1:
            raise
        return candidates[0][-1], None
    if request.recall is None:
        recipe = with_best_recall(candidates, trials)
    else:
        recipe = with_fewest_bytes(candidates, trials, float(request.recall))
    return recipe, trials.recall(recipe)


def with_best_recall(candidates: list[list[Recipe]], trials: Trials) -> Recipe:
    """Return the best of each dtype's largest recipe, and of equally good ones the cheapest."""
    largest = [trials.best(recipes[-1]) for recipes in candidates]
    return max(largest, key=lambda recipe: (trials.recall(recipe), -recipe.bytes))


def with_fewest_bytes(candidates: list[list[Recipe]], trials: Trials, target: float) -> Recipe:
    """Return the cheapest recipe whose recall reaches `target`, if possible with a margin.

    The margin is twice the standard error, so that other queries are likely to reach it too.
    """
    margin = 2 * sqrt(target * (1 - target) / trials.search.trials)
    for wanted in (min(target + margin, 1.0), target):
        if (found := _cheapest(candidates, trials, wanted)) is not None:
            return found
    best = with_best_recall(candidates, trials)
    if trials.recall(best) >= target:
        return best
    raise ValueError(
        f"No allowed codes reach a recall@{trials.search.neighbors} of {target:g}. The best is "
        f"{trials.recall(best):.3f}, from {best.size} {best.dtype} components in {best.bytes} "
        "bytes a row. Lower the target, or allow more bytes, more components or another dtype."
    )


def _cheapest(candidates: list[list[Recipe]], trials: Trials, wanted: float) -> Recipe | None:
    found, reaches = None, partial(_reaches, trials, wanted)
    for recipes in candidates:
        cheaper = [recipe for recipe in recipes if found is None or recipe.bytes < found.bytes]
        if cheaper and reaches(cheaper[-1]):
            found = cheaper[bisect_left(cheaper, True, hi=len(cheaper) - 1, key=reaches)]
    return found and trials.best(found)


def _reaches(trials: Trials, wanted: float, recipe: Recipe) -> bool:
    if recipe.dtype == "binary":
        start = trials.recall(recipe.unlearned)
        if start >= wanted or 1 - start > _HOPELESS * (1 - wanted):
            return start >= wanted
    return trials.recall(recipe) >= wanted

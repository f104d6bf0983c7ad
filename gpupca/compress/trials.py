"""The recall of each kind of code, measured on queries that are not among the searched rows."""

from collections.abc import Iterable

from gpupca.backends import Array, HostArray
from gpupca.backends.base import unit_vectors
from gpupca.compress.codes import Recipe, Rounding, code_metric
from gpupca.data.matrix import Matrix
from gpupca.estimators.sample import Sample
from gpupca.model.fitted import Model
from gpupca.select.nearest import Nearest
from gpupca.select.neighbours import Search

NEIGHBORS = 10
# A rotation is learned from the sample's first so many rows, and its last so many are searched.
# As in a real index, few of the searched rows are then ones that ITQ has fitted, unless the data
# is small.
LEARNED_ROWS = 10_000


def learned(
    recipe: Recipe, sample: Sample, scores: Array, metric: str
) -> tuple[HostArray | None, Rounding]:
    """Return the rotation and rounding of this recipe, from these scores of a sample's rows."""
    backend = sample.backend
    with backend.scope():
        scores = _leading(sample, scores, recipe.size, metric)
        rotation = recipe.rotation(backend, scores)
        return rotation, recipe.rounding(backend, _rotated(sample, scores, rotation))


def _leading(sample: Sample, scores: Array, size: int, metric: str) -> Array:
    """Return the first `size` scores. A fit of fewer rows than that lacks some, which are 0."""
    xp, (rows, fitted) = sample.backend.xp, scores.shape
    scores = scores[:, : min(size, fitted)]
    if size > fitted:
        scores = xp.concat([scores, sample.backend.zeros((rows, size - fitted))], axis=1)
    return unit_vectors(xp, scores, 1)[0] if metric == "cosine" else scores


def _rotated(sample: Sample, scores: Array, rotation: HostArray | None) -> Array:
    return scores if rotation is None else scores @ sample.backend.put(rotation)


class Trials:
    """Codes of a sample, searched by the codes of queries. Each recipe is measured at most once.

    Without a `model`, one of up to `most` components is fitted on the rows that are not queries.
    Given the `whole` input, the search is as hard as one of all its rows.
    """

    def __init__(
        self,
        sample: Sample,
        metric: str,
        queries: Sample | None = None,
        model: Model | None = None,
        neighbors: int = NEIGHBORS,
        most: int | None = None,
        whole: Iterable[Matrix] | None = None,
    ) -> None:
        search = Search(
            sample,
            neighbors,
            metric=metric,
            queries=queries,
            most=LEARNED_ROWS,
            with_zeros=True,
            whole=whole,
        )
        self.search, self.metric = search, metric
        self.measured: dict[Recipe, float] = {}
        model = model or search.fit(metric == "euclidean", False, most)
        with search.backend.scope():
            self._taught = search.rows.part(slice(LEARNED_ROWS)).scores(model)
            self._scores = search.queries.scores(model), search.searched.scores(model)

    def recall(self, recipe: Recipe) -> float:
        if recipe not in self.measured:
            with self.search.backend.scope():
                self.measured[recipe] = self._measure(recipe)
        return self.measured[recipe]

    def best(self, recipe: Recipe) -> Recipe:
        """Return the recipe, or for bits its unlearned form if that does better."""
        if recipe.dtype != "binary":
            return recipe
        return max(recipe, recipe.unlearned, key=self.recall)

    def _measure(self, recipe: Recipe) -> float:
        search, backend = self.search, self.search.backend
        rotation, rounding = learned(recipe, search.rows, self._taught, self.metric)
        leading = (_leading(search.rows, part, recipe.size, self.metric) for part in self._scores)
        codes = [rounding.searched(backend, _rotated(search.rows, s, rotation)) for s in leading]
        if any(backend.non_finite(part) is not None for part in codes):
            return 0.0  # float16 cannot hold these scores.
        metric = code_metric(recipe.dtype, self.metric)
        return search.recall(Nearest(backend, codes[0], codes[1], metric), recipe.size)
